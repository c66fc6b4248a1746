# Builds a wheel and a plain binary for each platform. A version tag attaches them to a draft release.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          # jemalloc fixes its page size at build time, and some Arm kernels use 64 KiB pages.
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu, docker_options: -e JEMALLOC_SYS_WITH_LG_PAGE=16 }
          - { runner: macos-15, target: aarch64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x"
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          rust-toolchain: "1.100"
          manylinux: 2_28
          docker-options: ${{ matrix.docker_options }}
          args: --release --out dist
      - name: Test the wheel, and archive its binary
        env:
          TARGET: ${{ matrix.target }}
        run: |
          python -m venv venv
          venv/bin/pip install dist/*.whl pandas polars pytest
          venv/bin/pytest --ignore tests/python/test_session.py
          cp venv/bin/spillbench .
          tar -czf "spillbench-$TARGET.tar.gz" spillbench LICENSE README.md
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.target }}
          path: |
            dist/*.whl
            spillbench-*.tar.gz

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --title "$GITHUB_REF_NAME" dist/*.whl spillbench-*.tar.gz
