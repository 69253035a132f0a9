# Runs the checks that need no cluster or VM. `.ci/run` also runs the kernel and cluster tests.
name: checks

on:
  pull_request:
  push:
    branches: [main]
  # A new advisory can affect an unchanged Cargo.lock.
  schedule:
    - cron: "17 5 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # xtask downloads Debian packages, and the eBPF object requires exactly this Rust version.
    container: docker.io/library/rust:1.95.0-bookworm
    env:
      CARGO_INCREMENTAL: "0"
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Prepare the toolchain
        # The lints run `git grep`, and the container's user does not own the checkout.
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          rustup component add clippy rustfmt
          cargo fetch --locked
      - name: Run the lints, the unit tests and the checks of generated files
        run: cargo xtask test lint,ebpf,unit,generated

  dependencies:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          arguments: --locked
          command: check advisories licenses sources
