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
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Pin this torch, and let it choose its Triton
        run: sed -i -e 's/^torch==.*/torch==${{ matrix.torch }}/' -e '/^triton==/d' constraints.txt
      # mypy's verdict depends on torch's annotations, so only the first job lints.
      - run: make test --assume-old=lint
