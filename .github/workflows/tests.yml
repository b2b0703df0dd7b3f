name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - system: ubuntu-latest
            command: make lint test
          - system: macos-latest
            command: make test ARGS='tests/native_kernels tests/llvm tests/runtime tests/exporting tests/report'
          - system: windows-latest
            command: .\make.bat test
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: ${{ matrix.command }}
