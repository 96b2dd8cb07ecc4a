# NEVER RUN: it has only passed actionlint.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  xtask:
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        # The wide run takes hours, so it is weekly and on request.
        command: >-
          ${{ fromJSON((github.event_name == 'push' || github.event_name == 'pull_request')
          && '[".ci/run", "cargo xtask audit"]'
          || '["cargo xtask test --wide", "cargo xtask audit"]') }}
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade test builds the first release.
          fetch-depth: 0
          persist-credentials: false
      - name: Make room for the wide run
        if: contains(matrix.command, '--wide')
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift /opt/hostedtoolcache
      - run: rustup default 1.95.0 && rustup component add clippy rustfmt
      - run: ${{ matrix.command }}
