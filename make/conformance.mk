# CPython's own tests through the interpreter, on every supported Python that is installed with its `test` package.
PYENV_PYTHONS = $(wildcard $(foreach version,3.11 3.12 3.13,$(shell pyenv root 2>/dev/null)/versions/$(version).*/bin/python))
CONFORMANCE_PYTHONS ?= $(or $(PYENV_PYTHONS),$(PYTHON))

.PHONY: conformance
conformance:
	status=0; for python in $(CONFORMANCE_PYTHONS); do \
		PYTHONPATH=tests $$python tests/interpreter/conformance.py $(ARGS) || status=1; \
	done; exit $$status
