#!/usr/bin/env bash
# Run the back-end suite on this machine's AMD GPU, after the versions that a report needs. `make check-rocm` starts it.
set -euo pipefail
cd "$(dirname "$0")/.."

git describe --always --dirty 2>/dev/null || true
uname -srm
.venv/bin/python - <<'PYTHON'
import sys
from contextlib import closing

import trivet
from trivet.compiler.codegen.hip_clang import HipClang
from trivet.errors import TrivetError
from trivet.runtime import open_device
from trivet.runtime.backends.gpu.driver import Driver
from trivet.runtime.backends.gpu.rocm import ROCM

try:  # The suite would only skip.
    print(f"Trivet {trivet.__version__}, Python {sys.version.split()[0]}\n{HipClang().identity}")
    print(f"HIP {Driver(ROCM).version}")
    with closing(open_device("rocm")) as device:
        print(f"{device.info.description} ({device.info.targets[0].name}), {device.info.memory_bytes >> 20} MiB")
except TrivetError as error:
    sys.exit(str(error))
PYTHON
# In workers, because HIP ends the whole process when a kernel faults.
.venv/bin/pytest -m gpu -k rocm --numprocesses 4 --quiet --tb=short
