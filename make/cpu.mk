.PHONY: ulps
ulps: $(VENV) ## Measure the inline float32 functions on every float32 (some minutes each)
	PYTHONPATH=tests $(PY) -m devices.cpu.every_float32
