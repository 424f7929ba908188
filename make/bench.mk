# `make bench` runs every benchmark; `make bench ARGS="mlp roofline --no-peer"` runs some.
.PHONY: bench
bench: $(VENV)
	$(PY) -m benchmarks $(ARGS)
