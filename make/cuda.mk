.PHONY: check-cuda test-cuda bench-cuda

CUDA_JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CUDA_PROGRAMS ?= 300
CUDA_PY = OMP_NUM_THREADS=1 PYTHONPATH=src:tests:$$PYTHONPATH $(PY)

check-cuda: $(VENV)  ## Build and interpret the CUDA back end's kernels, with no GPU
	$(CUDA_PY) -m devices.cuda.check_without_gpu --programs $(CUDA_PROGRAMS) --jobs $(CUDA_JOBS)

test-cuda: $(VENV)  ## Run the CUDA tests, the lowering tests and the fuzzer on a GPU
	@if $(PY) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		status=0; \
		$(CUDA_PY) -m pytest tests/devices/cuda || status=1; \
		$(CUDA_PY) -m pytest -p devices.cuda.as_cuda tests/loops/test_loop_lowerings.py || status=1; \
		$(CUDA_PY) -m sweeps.fuzz --device cuda --programs $(CUDA_PROGRAMS) --jobs $(CUDA_JOBS) || status=1; \
		exit $$status; \
	else echo "No CUDA GPU was found, so no test ran. 'make check-cuda' checks the back end without one."; fi

bench-cuda: $(VENV)  ## Time float8 training steps on a GPU, beside torch.compile and torchao
	PYTHONPATH=src:$$PYTHONPATH $(PY) -m benchmarks.cuda $(ARGS)
