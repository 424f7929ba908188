.PHONY: fuzz-fusion

fuzz-fusion: $(VENV)  ## Compare long random programs of reshapes, reductions and writes with eager
	OMP_NUM_THREADS=1 PYTHONPATH=tests $(PY) -m loops.fusion_fuzz
