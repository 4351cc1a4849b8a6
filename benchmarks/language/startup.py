"""The time to the first token from an empty cache and from a warm one, and the memory that a model takes.

python -m benchmarks.language.startup 8b-int4 --device cuda

Each is a new `trivet generate`, timed from its start until its first piece. The model's files are in the system's page
cache. The device's memory is what NVIDIA's driver says is in use, so nothing else may use the card meanwhile.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pynvml

from benchmarks.language import common, shapes

MAX_LENGTH = 4096


def device_bytes():
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used
    except pynvml.NVMLError:
        return 0


def watch(process, peaks):
    """The resident memory includes the pages of mapped files, which the system can take back. The private does not."""
    idle, asked = peaks.pop("idle"), 0
    while process.poll() is None:
        with contextlib.suppress(OSError, KeyError):
            status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
            for name, key in ("resident", "VmHWM"), ("private", "RssAnon"):
                peaks[name] = max(peaks[name], 1024 * int(status[key].split()[0]))
        if time.monotonic() > asked + 0.1:
            peaks["device"], asked = max(peaks["device"], device_bytes() - idle), time.monotonic()
        time.sleep(0.02)


def run_once(command, cache):
    peaks, started = dict(idle=device_bytes(), resident=0, private=0, device=0), time.perf_counter()
    environment = os.environ | {"TRIVET_CACHE": str(Path(cache, "trivet")), "CUDA_CACHE_PATH": str(Path(cache, "cuda"))}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        (watcher := threading.Thread(target=watch, args=(process, peaks))).start()
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    watcher.join()
    if process.returncode:
        raise SystemExit(process.returncode)
    return seconds, peaks


def main(arguments=None):
    parser = common.parser_for(__doc__)
    parser.add_argument("shape", nargs="?", default="8b-int4", choices=shapes.SHAPES | shapes.SMALL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cache", help="An empty folder to leave the cache in.")
    common.add_model_options(parser)
    options = parser.parse_args(arguments)

    folder, precision = common.resolve(options.shape, options, options.device)
    config, weights = shapes.shape_of(options.shape).config, shapes.weight_bytes(folder)
    keys = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    cache_bytes = 2 * config["num_hidden_layers"] * keys * MAX_LENGTH * (2 if precision in ("fp16", "bf16") else 4)
    command = [sys.executable, "-m", "trivet", "generate", folder, shapes.prompt(32, config["vocab_size"]), "--raw"]
    command += ["--max-tokens=256", f"--max-length={MAX_LENGTH}", f"--device={options.device}"]
    command += [f"--precision={precision}"] * bool(precision)

    print(f"{options.shape}: {weights / 1e6:,.0f} MB of weights, {cache_bytes / 1e6:,.0f} MB of keys and values")
    with tempfile.TemporaryDirectory() as scratch:
        for state in "empty", "warm":
            seconds, peaks = run_once(command, options.cache or scratch)
            line = f"  {state} cache: ready in {seconds:.1f} s; host memory is {peaks['resident'] / weights:.2f}x "
            line += f"the weights ({peaks['private'] / weights:.2f}x without mapped files)"
            if used := peaks["device"]:
                line += f"; the device's, with its driver's, is {used / 1e6:,.0f} MB, "
                line += f"{used / (weights + cache_bytes):.2f}x the weights, keys and values"
            print(line, flush=True)


if __name__ == "__main__":
    main()
