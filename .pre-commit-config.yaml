# The hooks run the tools in .venv, which `make lint` sets up, so their versions are those of constraints.txt.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/python -m ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/python -m ruff format
        language: system
        types: [python]
      - id: architecture
        name: imports and class names
        entry: .venv/bin/python -m pytest tests/test_architecture.py
        language: system
        files: ^src/
        pass_filenames: false
