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
        torch: ["2.7.1", "2.10.0", "2.13.0", "2.16.0"]
        compiler: [g++]
        include:
          - {torch: "2.14.1", compiler: clang++}
    env:
      CXX: ${{ matrix.compiler }}
      NPU_SIM_VENV: .venv
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y libomp-dev
        if: matrix.compiler == 'clang++'
      - run: scripts/test-torch ${{ matrix.torch }}
      - run: scripts/lint
        if: matrix.torch == '2.13.0'
