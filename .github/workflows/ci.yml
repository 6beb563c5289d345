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
    timeout-minutes: 45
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

  engines:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11", cache: pip}
      - run: ./run nox -s engines

  ends:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - {session: oldest, python: "3.10"}
          - {session: newest_python, python: "3.14"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "${{ matrix.python }}"}  # so that the session never skips
      # Not `./run`, whose .venv would download a torch that these sessions do not use.
      - run: python -m pip install nox
      - run: python -m nox -s ${{ matrix.session }}
