# This workflow has never run on GitHub. The project's CI is .ci/run, which the first job also calls.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  pinned:
    name: lint and tests, with constraints.txt
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  versions:
    name: tests, Python ${{ matrix.python }}, torch ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.12", torch: "2.11.0" }
          - { python: "3.13", torch: "2.16.0" }
          - { python: "3.14", torch: "2.13.0" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Pin this torch, and let it choose its Triton
        run: sed -i -e 's/^torch==.*/torch==${{ matrix.torch }}/' -e '/^triton==/d' constraints.txt
      # mypy's verdict depends on torch's annotations, so only the first job lints.
      - run: make test --assume-old=lint

  interpreter:
    name: interpreter, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    strategy:
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14", "3.15"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install pytest && pip install --no-deps .
      - run: python -m pytest tests/interpreter

  systems:
    name: portability, ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install --constraint constraints.txt . pytest
      - run: python -m pytest tests/test_portability.py tests/runtime/test_threads.py
