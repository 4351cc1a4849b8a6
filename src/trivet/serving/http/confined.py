"""Compiling a client's shape into the cache, in a process with limits on its time and memory."""

import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
from dataclasses import dataclass

from trivet.compiler.frontend import Model
from trivet.compiler.plans import PlanCompiler
from trivet.errors import OutOfMemoryError, ToolchainError, TrivetError
from trivet.runtime import host
from trivet.runtime.artifact import tensor_bytes
from trivet.runtime.signature import Variant
from trivet.serving.threads import in_background
from trivet.targets import Target

MOST_SECONDS = 180
MOST_PLAN_BYTES = 1 << 30

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


@dataclass(frozen=True)
class Compiler:
    model: Model
    target: Target
    precision: str | None
    keep_fp32: tuple[str, ...]

    async def build(self, variant: Variant) -> None:
        """Raises the compiler's error, or one that names the limit."""
        process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # With the native compilers that it starts.
        )
        try:
            reply, _ = await in_background(lambda: process.communicate(pickle.dumps((self, variant))))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode == -signal.SIGALRM:
            raise OutOfMemoryError(f"Compiling it took more than {MOST_SECONDS} seconds.")
        if process.returncode:
            raise ToolchainError(f"The compiler ended with status {process.returncode}.")
        if error := pickle.loads(reply):
            raise error

    def build_here(self, variant: Variant) -> None:
        try:
            (plan,) = PlanCompiler(self.model, self.target, self.precision, self.keep_fp32).build(variant).plans
        except MemoryError:
            raise OutOfMemoryError("Compiling it takes more than half of the free memory.") from None
        if plan.arena_bytes + sum(map(tensor_bytes, plan.inputs + plan.outputs)) > MOST_PLAN_BYTES:
            raise OutOfMemoryError(f"Running it takes more than {MOST_PLAN_BYTES >> 20} MiB.")


def main() -> None:
    """The process. Its limits are its own, so they hold even if the server is killed."""
    signal.alarm(MOST_SECONDS)
    os.nice(10)
    with contextlib.suppress(ValueError):  # It is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (host.free_memory() // 2,) * 2)
    compiler, variant = pickle.load(sys.stdin.buffer)
    failure = None
    try:
        compiler.build_here(variant)
    except TrivetError as error:
        failure = error
    pickle.dump(failure, sys.stdout.buffer)
