name: wheels

on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      python:
        description: The Python to build for. 3.14 needs torch 2.9, and 3.15 needs torch 2.15
        type: choice
        options: ["3.11", "3.12", "3.13", "3.14", "3.15"]

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.7.1", "2.8.0", "2.9.1", "2.10.0", "2.11.0", "2.12.1", "2.13.0", "2.14.1", "2.15.0", "2.16.0"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ inputs.python || '3.11' }}
      - run: pip install --upgrade pip
      - run: pip install --group smoke torch==${{ matrix.torch }}
      - run: pip wheel --no-deps --wheel-dir dist .
      - run: pip install dist/*.whl
      - name: Test the wheel, with no sources to fall back on
        run: rm -r torch_npu_sim npu_sim_tools && pytest @test/smoke.txt
      - uses: actions/upload-artifact@v4
        with:
          name: torch-${{ matrix.torch }}
          path: dist/*.whl
          if-no-files-found: error
