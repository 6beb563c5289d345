name: CI

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11", cache: pip}
      - run: ./run lint
      - run: ./run nox -s package

  matrix:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        release: ["2.0", "2.1", "2.2", "2.3", "2.4", "2.5", "2.6"]
        namespace: [lightning.pytorch, pytorch_lightning]
    env:
      CELL: (release='${{ matrix.release }}', namespace='${{ matrix.namespace }}')
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11", cache: pip}
      - run: ./run nox -s "cases$CELL" "tests$CELL"
