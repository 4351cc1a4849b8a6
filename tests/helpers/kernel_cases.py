"""Running `trivet kernel` on sources and specs that a test writes."""

import json
from pathlib import Path

from tests.helpers import C_SOURCES
from tests.helpers.small_models import command

DIALECTS = C_SOURCES / "kernel_dialects.cu"
STYLES = """
import numpy as np
kernel = "styles<float, BLOCK>"
sizes = [1, 70]
def case(n, rng):
    x = rng.random(n, np.float32)
    scale = np.array((0.5,), [("by", "f4")])
    args = [x, np.empty_like(x), np.zeros(1, np.float32), n, scale, 1, True, np.float16(0.25), 1, None]
    symbols = {"weights": np.float32([4, 0.5])}
    return dict(grid=(n + 63) // 64, block=64, shared=128, args=args, symbols=symbols, expect={1: x, 2: x.sum()})
"""


def spec(args="[x, np.empty_like(x), n]", expect="{1: x}", launch="grid=(n + 63) // 64, block=64", kernel="k"):
    return f"""
import numpy as np
kernel = "{kernel}"
def case(n, rng):
    x = rng.random(n, np.float32)
    return dict({launch}, args={args}, expect={expect})
"""


def kernel(body, before=""):
    """A kernel's source, with `body` on line 3."""
    head = "__global__ void k(const float *in, float *out, int n) {"
    return f"{before}{head}\n  int t = threadIdx.x, i = blockIdx.x * 64 + t;\n  {body}\n}}\n"


class KernelCommand:
    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys

    def run(self, action, source, spec, *options):
        """A source or a spec is a path, or the text of one."""
        files = [self._file("k.cu", source), *(["--spec", self._file("spec.py", spec)] if spec else [])]
        return command(self._capsys, "kernel", action, *files, *options)

    def report(self, action, source, spec, *options):
        outcome = self.run(action, source, spec, "--json", *options)
        assert outcome.out, outcome.err
        return outcome.status, json.loads(outcome.out)

    def _file(self, name, given):
        if isinstance(given, Path):
            return given
        (self.folder / name).write_text(given)
        return self.folder / name


def sizes(*numbers):
    return [word for number in numbers for word in ("--size", number)]


def by_kind(findings):
    return {finding["kind"]: finding for finding in findings}
