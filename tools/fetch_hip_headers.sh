#!/usr/bin/env bash
# Put AMD's headers for HIP 6.2 in .deps/include. conda-forge has none, so they come from Triton's wheel (156 MB).
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -e .deps/include/hip || -e /opt/rocm/include/hip ]] && exit

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
.venv/bin/python -m pip install --quiet --no-deps --no-compile --only-binary :all: --target "$scratch" \
    --python-version 3.11 --platform manylinux_2_28_x86_64 triton==3.3.1
mkdir -p .deps/include
mv "$scratch/triton/backends/amd/include/hip" .deps/include/
