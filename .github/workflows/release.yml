name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-source
          path: dist/

  # cibuildwheel tests each wheel as pyproject.toml says, and keeps it only if that passes.
  wheels:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        python: [cp310, cp311, cp312, cp313, cp314]
        system:
          - { runner: ubuntu-24.04, platform: manylinux_x86_64 }
          - { runner: ubuntu-24.04-arm, platform: manylinux_aarch64 }
          - { runner: windows-2025, platform: win_amd64 }
          - { runner: macos-15, platform: macosx_arm64 }
    runs-on: ${{ matrix.system.runner }}
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: dist-source
          path: source/
      - run: pip install "cibuildwheel>=4,<5"
      # Building the wheels from the sdist shows that it is complete.
      - run: cibuildwheel --only ${{ matrix.python }}-${{ matrix.system.platform }} --output-dir dist source/*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}-${{ matrix.system.platform }}
          path: dist/
          if-no-files-found: error

  github:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist/
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}

  # Off until the repository's variable PUBLISH_TO_PYPI is `true`. docs/install.md has the steps.
  pypi:
    if: github.ref_type == 'tag' && vars.PUBLISH_TO_PYPI == 'true'
    needs: wheels
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
