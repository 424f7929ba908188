# `make help` lists the targets. Each sets up what it needs, in .venv. ARGS goes to the target's program.
PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
VENV := .venv/.installed
PY := .venv/bin/python
# Runs a module of tests/ with one thread, since the sweeps start JOBS processes.
SWEEP = OMP_NUM_THREADS=1 PYTHONPATH=src:tests:$$PYTHONPATH $(PY) -m

.DEFAULT_GOAL := test
.PHONY: $(shell sed -n 's/^\([a-z-]*\):.* \#\# .*/\1/p' Makefile)

# An editable install writes no bytecode, and under PYTHONDONTWRITEBYTECODE every start would compile the source again.
$(VENV): pyproject.toml constraints.txt
	test -x $(PY) || $(PYTHON) -m venv .venv
	$(PY) -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(PY) -m compileall -q src
	touch $@

## Every day

help: ## List the targets
	@awk -F ':.* ## ' '/^## / { print "\n" substr($$0, 4) } /^[a-z-]+:.* ## / { printf "  %-17s %s\n", $$1, $$2 }' Makefile

test: $(VENV) lint ## Lint, then run the test suite in up to 4 processes (the default, and what CI runs)
	$(PY) -m pytest --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(VENV) ## Run ruff and mypy
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

format: $(VENV) ## Let ruff fix and format the code
	$(PY) -m ruff check --fix-only --quiet .
	$(PY) -m ruff format .

kernel-diff: $(VENV) ## Show how generated code differs from that of a revision (ARGS, by default HEAD)
	$(PY) tools/kernel_diff.py $(ARGS)

walkthrough: $(VENV) ## Rewrite the dumps in docs/walkthrough.md
	$(PY) tools/walkthrough.py

demo: $(VENV) ## Train a small transformer in float8
	$(PY) -m firesteel demo

clean: ## Delete .venv, build outputs and the tools' caches
	rm -rf .venv build dist .mypy_cache .pytest_cache .ruff_cache

## Long checks

# Every supported Python that pyenv has. Each needs its `test` package.
PYENV_PYTHONS = $(wildcard $(foreach version,3.11 3.12 3.13 3.14 3.15,$(shell pyenv root 2>/dev/null)/versions/$(version).*/bin/python))
CONFORMANCE_PYTHONS ?= $(or $(PYENV_PYTHONS),$(PYTHON))
conformance: ## Run CPython's own tests through the interpreter
	status=0; for python in $(CONFORMANCE_PYTHONS); do \
		PYTHONPATH=tests $$python tests/interpreter/conformance.py $(ARGS) || status=1; \
	done; exit $$status

STRICT = --samples 1 --seed 2 --layouts --inputs strided --dynamic
operators: $(VENV) ## Compare PyTorch's operator samples with eager, in four dtypes and with symbolic sizes
	@status=0; for run in float32 bfloat16 float64 int64 "float64 $(STRICT)"; do \
		$(SWEEP) sweeps.operators --dtype $$run --jobs $(JOBS) $(ARGS) || status=1; \
	done; exit $$status

exports: $(VENV) ## Export every transformers architecture, then save, unflatten and package it
	$(SWEEP) sweeps.exported_architectures --jobs $(JOBS) $(ARGS)

transforms: $(VENV) ## Compare PyTorch's operator samples with eager under vmap and under jvp
	@status=0; for transform in vmap jvp; do \
		$(SWEEP) sweeps.operators --transform $$transform --samples 1 --jobs $(JOBS) $(ARGS) || status=1; \
	done; exit $$status

fuzz: $(VENV) ## Compare random programs with eager: 20,000 plain, 4,000 with bounds checks, 5,000 stateful
	$(SWEEP) sweeps.fuzz --jobs $(JOBS)
	$(SWEEP) sweeps.fuzz --jobs $(JOBS) --first 20000 --programs 4000 --check-bounds
	$(SWEEP) sweeps.fuzz --jobs $(JOBS) --stateful --programs 5000

fuzz-edits: $(VENV) ## Edit a program between 1,000 pairs of processes that share a cache, and compare each with eager
	$(SWEEP) store.edits $(ARGS)

reloaded: $(VENV) ## Run the tests of capture and autodiff with each segment stored, dropped and loaded before its use
	FIRESTEEL_STORE=reload $(PY) -m pytest --numprocesses $(JOBS) --dist loadfile tests/capture tests/tracing/autodiff $(ARGS)

fuzz-fusion: $(VENV) ## Compare long random programs of reshapes, reductions and writes with eager
	$(SWEEP) loops.fusion_fuzz

fuzz-convolution: $(VENV) ## Compare random chains of convolutions with eager: 500 plain, 100 with bounds checks
	PYTHONPATH=tests $(PY) -m sweeps.convolutions
	PYTHONPATH=tests $(PY) -m sweeps.convolutions --first 500 --programs 100 --check-bounds

ulps: $(VENV) ## Measure the vector maths on every float32 (some minutes a function)
	PYTHONPATH=tests $(PY) -m devices.cpu.every_float32

soak: $(VENV) ## Run the leak tests at full length, and 1,000 random Python programs
	FIRESTEEL_TEST_SOAK=1 $(PY) -m pytest -s tests/runtime/test_leaks.py
	FIRESTEEL_TEST_PROGRAMS=1000 $(PY) -m pytest tests/capture/test_random_programs.py

test-distributed: $(VENV) ## Run every float8 check on two ranks (`make test` runs a few)
	FLOAT8_ALL_RANK_CHECKS=1 $(PY) -m pytest tests/float8/test_float8_distributed.py

test-ecosystem: $(VENV) ## Install Lightning, diffusers and einops, test among them, and run the pretrained examples
	$(PY) -m pip install --quiet --constraint constraints.txt --editable '.[ecosystem]'
	FIRESTEEL_TEST_ECOSYSTEM=1 $(PY) -m pytest tests/ecosystem $(ARGS)

FINETUNE_RECIPES ?= float32 tensorwise delayed rowwise mxfp8 blockwise rowwise_with_gw_hp static
FINETUNE_RESULTS ?= build/finetune.jsonl
finetune: $(VENV) ## Fine-tune distilgpt2 for 200 steps in each float8 recipe
	mkdir -p $(dir $(FINETUNE_RESULTS))
	for recipe in $(FINETUNE_RECIPES); do \
		$(PY) examples/finetune.py --recipe $$recipe --length 32 --freeze-embeddings \
			--results $(FINETUNE_RESULTS) $(FINETUNE_FLAGS) || exit; \
	done

## CUDA

CUDA_JOBS ?= $(JOBS)
CUDA_PROGRAMS ?= 300
check-cuda: $(VENV) ## Build and interpret the CUDA kernels, with no GPU
	$(SWEEP) devices.cuda.check_without_gpu --programs $(CUDA_PROGRAMS) --jobs $(CUDA_JOBS) $(ARGS)

test-cuda: $(VENV) ## Run the CUDA tests, the lowering tests and the fuzzer on a GPU
	@if $(PY) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		status=0; \
		$(SWEEP) pytest tests/devices/cuda || status=1; \
		$(SWEEP) pytest -p devices.cuda.as_cuda tests/operators/test_lowerings.py || status=1; \
		$(SWEEP) sweeps.fuzz --device cuda --programs $(CUDA_PROGRAMS) --jobs $(CUDA_JOBS) || status=1; \
		exit $$status; \
	else echo "No CUDA GPU was found, so no test ran. 'make check-cuda' checks the back end without one."; fi

## Benchmarks

# OpenVINO's other dependency only reports its use.
.venv/.runtimes: $(VENV)
	$(PY) -m pip install --quiet --constraint constraints.txt onnxruntime onnxscript
	$(PY) -m pip install --quiet --no-deps openvino
	touch $@

bench: .venv/.runtimes ## Time the workloads beside eager, torch.compile, ONNX Runtime and OpenVINO (ARGS="serving mlp" runs some)
	$(PY) -m benchmarks $(ARGS)

bench-varying: $(VENV) ## Time training and decoding with sizes that vary
	$(PY) -m benchmarks.varying $(ARGS)

bench-cuda: $(VENV) ## Time float8 training steps on a GPU, beside torch.compile and torchao
	PYTHONPATH=src:$$PYTHONPATH $(PY) -m benchmarks.cuda $(ARGS)
