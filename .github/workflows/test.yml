name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - {torch: "2.7.1", python: "3.10", compiler: g++}
          - {torch: "2.10.0", python: "3.11", compiler: g++}
          - {torch: "2.13.0", python: "3.12", compiler: g++}
          - {torch: "2.14.1", python: "3.13", compiler: clang++}
          - {torch: "2.16.0", python: "3.14", compiler: g++}
          - {torch: "2.16.0", python: "3.15", compiler: g++}
    env:
      CXX: ${{ matrix.compiler }}
      NPU_SIM_VENV: .venv
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update && sudo apt-get install -y libomp-dev
        if: matrix.compiler == 'clang++'
      - run: scripts/test-torch ${{ matrix.torch }}
      - run: scripts/lint
        if: matrix.python == '3.14'
