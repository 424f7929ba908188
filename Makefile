# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV := .venv/.installed
PY := .venv/bin/python

.PHONY: test lint format clean
.DEFAULT_GOAL := test

$(VENV): pyproject.toml constraints.txt
	test -x $(PY) || $(PYTHON) -m venv .venv
	$(PY) -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: lint
	$(PY) -m pytest

lint: $(VENV)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

format: $(VENV)
	$(PY) -m ruff check --fix-only --quiet .
	$(PY) -m ruff format .

clean:
	rm -rf .venv build dist .mypy_cache .pytest_cache .ruff_cache

include $(wildcard make/*.mk)
