.PHONY: bench-varying
bench-varying: $(VENV)  ## Time training and decoding with sizes that vary
	$(PY) -m benchmarks.varying $(ARGS)
