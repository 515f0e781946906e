name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  # The tests of processes and signals are written for Linux. Here the rest run, and the commands.
  others:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install torch==2.13.0 --editable ".[test]"
      - run: python -m revformer.train trainer.steps=5 model.memory=auto hydra.run.dir=run
      - run: python -m revformer.train resume=run trainer.steps=10 trainer.nproc=2
      - run: python -m revformer.evaluate run --tokens 5000
      - run: python -m revformer.generate run --max-new-tokens 20
      - run: pytest -m "not slow" tests/attention/test_twins.py tests/models tests/data/test_formats.py
