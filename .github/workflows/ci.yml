name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  UV_TORCH_BACKEND: cpu # the runners have no GPU, and little disk

jobs:
  nox:
    name: ${{ matrix.sessions }} (${{ matrix.os }}, ${{ matrix.python }})
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, macos-26]
        python: ["3.11"]
        sessions: [lint tests, install, demo macos, swift]
        include:
          - { os: ubuntu-24.04, python: "3.13", sessions: tests }
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: hub-${{ matrix.os }}-${{ matrix.sessions }}
      - run: tools/nox -s ${{ matrix.sessions }}

  conformance:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: tools/nox -s conformance
