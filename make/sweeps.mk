.PHONY: fuzz operators

JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
SWEEP = OMP_NUM_THREADS=1 PYTHONPATH=tests $(PY) -m
STRICT = --samples 1 --seed 2 --layouts --inputs strided --dynamic

fuzz: $(VENV)  ## Compare random programs with eager: 20,000 plain, 4,000 with their bounds checked, 5,000 stateful
	$(SWEEP) sweeps.fuzz --jobs $(JOBS)
	$(SWEEP) sweeps.fuzz --jobs $(JOBS) --first 20000 --programs 4000 --check-bounds
	$(SWEEP) sweeps.fuzz --jobs $(JOBS) --stateful --programs 5000

operators: $(VENV)  ## Compare PyTorch's operator samples with eager, in four dtypes and with symbolic sizes
	@status=0; for run in float32 bfloat16 float64 int64 "float64 $(STRICT)"; do \
		$(SWEEP) sweeps.operators --dtype $$run --jobs $(JOBS) $(ARGS) || status=1; \
	done; exit $$status
