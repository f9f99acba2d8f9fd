# Builds the wheel and the source package, and tests the wheel. A tag such as v0.1.0 also publishes them, once the
# repository's `pypi` environment has been made a trusted publisher of the project.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
          rust-toolchain: stable
      - uses: PyO3/maturin-action@v1
        with:
          target: x86_64
          # In a container with glibc 2.28, so that it runs on RHEL 8 and Ubuntu 20.04.
          manylinux: "2_28"
          args: --release --out dist
          rust-toolchain: stable
          # Another user owns the checkout there, and the binary records its commit.
          before-script-linux: git config --global --add safe.directory "$PWD"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  test:
    needs: build
    runs-on: ubuntu-latest
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - run: pip install "$(echo dist/*.whl)[cuda]" --requirement python/tests/requirements.txt
      - run: pytest
      - name: Compile every kernel with the extra's NVRTC
        run: flashover selftest --compile_only

  publish:
    needs: test
    if: github.ref_type == 'tag'
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
