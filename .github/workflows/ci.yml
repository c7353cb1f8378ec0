name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0  # some tests compare with the released commit
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - uses: actions/cache@v6
        with:
          path: ~/.cache/huggingface/hub
          key: hub-smollm2-distilgpt2
      - run: .ci/run

  # What a reader does, with nothing but requirements.txt. Then the lessons.
  reader:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
          cache: pip
      - run: python scripts/install.py
      - run: python -m course ladder
      - run: python -m pytest
      - run: python scripts/install.py requirements-dev.txt
      - run: python -m pytest --nbval-lax --nbval-current-env phase*/lesson.ipynb electives/lessons/*.ipynb
