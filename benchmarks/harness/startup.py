"""How long a new process takes from before `import trivet` until a model is ready to run."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

_LOAD = """
import json, sys, time
path, options = sys.argv[1], json.loads(sys.argv[2])
start = time.perf_counter()
import trivet
trivet.load(path, **options).executable({name: tuple(shape) for name, shape in json.loads(sys.argv[3]).items()})
print(time.perf_counter() - start)
"""


def startup_seconds(
    model: Path, artifact: Path, shapes: Mapping[str, tuple[int, ...]], device: str, precision: str | None
) -> dict[str, float]:
    def load(path: Path, cache: str, **options: str | None) -> float:
        command = [sys.executable, "-c", _LOAD, path, json.dumps({"device": device, **options}), json.dumps(shapes)]
        environment = os.environ | {"TRIVET_CACHE": cache}
        return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as empty:
        return {
            "cold compile": load(model, cache, precision=precision),
            "warm cache": load(model, cache, precision=precision),
            "artifact": load(artifact, empty),
        }
