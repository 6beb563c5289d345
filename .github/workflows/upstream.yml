name: Upstream

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        lightning:
          - lightning
          - git+https://github.com/Lightning-AI/pytorch-lightning.git@master
    env:
      LIGHTNING: ${{ matrix.lightning }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: python -m pip install --editable ".[dev]"
      - run: python -m pip install --force-reinstall --no-deps "$LIGHTNING"
      - run: python -m lightning_logfix check
      - run: python -m pytest --numprocesses 2
