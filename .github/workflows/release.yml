name: Release

on:
  push:
    tags: ["*-v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      TAG: ${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Test the package
        run: tools/nox -s tests -- "packages/${TAG%-v*}"
        env:
          UV_TORCH_BACKEND: cpu
      - name: Build and test the Swift package that bundles carry
        if: startsWith(github.ref_name, 'coreml-')
        run: tools/nox -s swift
        env:
          UV_TORCH_BACKEND: cpu
      - name: Install it alone, in each way, and run its jobs
        run: tools/nox -s install -- -k "${TAG%-v*}"
        env:
          UV_TORCH_BACKEND: cpu
      - name: Build the package that the tag names
        run: tools/nox -s dist -- "$TAG"
      - name: Attach its sdist and wheel to a release
        run: gh release create "$TAG" dist/*.whl dist/*.tar.gz --verify-tag --title "$TAG" --notes ""
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
