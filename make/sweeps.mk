.PHONY: fuzz operators

JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
SWEEP = OMP_NUM_THREADS=1 PYTHONPATH=tests $(PY) -m

fuzz: $(VENV)  ## Compare 20,000 random programs with eager, and 4,000 more with their bounds checked
	$(SWEEP) sweeps.fuzz --jobs $(JOBS)
	$(SWEEP) sweeps.fuzz --jobs $(JOBS) --first 20000 --programs 4000 --check-bounds

operators: $(VENV)  ## Compare PyTorch's operator samples with eager, in four dtypes
	@status=0; for dtype in float32 bfloat16 float64 int64; do \
		$(SWEEP) sweeps.operators --dtype $$dtype --jobs $(JOBS) || status=1; \
	done; exit $$status
