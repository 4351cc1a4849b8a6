"""Tokens a second through `generate`, for 128 tokens after 1,024 and for a prompt of 2,048, beside the peers.

python -m benchmarks.language.speed --device cuda
python -m benchmarks.language.speed --device vulkan --llama-bench path/to/llama-bench
python -m benchmarks.language.speed smollm2-int4 --device cpu   # A builder's folder, beside ONNX Runtime.

Each figure is the median of the runs, by the clock of the caller that reads the pieces. No run reuses a prefix.
"""

import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.harness.machine import keep_awake
from benchmarks.language import common, shapes

SAMPLINGS = {
    "greedy": dict(temperature=0),
    "top-k 40, top-p 0.95": dict(temperature=0.8, top_k=40, top_p=0.95),
    "top-p 0.9": dict(temperature=0.6, top_k=0, top_p=0.9),
}

_rng = np.random.default_rng(0)


def fresh_prompt(model, length):
    return _rng.integers(0, model.conventions.vocabulary_size, length).tolist()


def decoding_speed(model, depth, count, sampling):
    answer = model.generate(fresh_prompt(model, depth), max_tokens=count + 1, **sampling)
    next(answer)
    started, before = time.perf_counter(), len(answer.token_ids)
    for _ in answer:
        pass
    return (len(answer.token_ids) - before) / (time.perf_counter() - started)


def prompt_speed(model, length):
    prompt, started = fresh_prompt(model, length), time.perf_counter()
    list(model.generate(prompt, max_tokens=1, temperature=0))
    return length / (time.perf_counter() - started)


def medians(runs, *contenders):
    """They take turns, after one run each that is not counted."""
    rounds = [[contender() for contender in contenders] for _ in range(runs + 1)]
    return [statistics.median(speeds) for speeds in zip(*rounds[1:] or rounds, strict=True)]


def measure(name, options):
    source, precision = common.resolve(name, options, options.device)
    started, depth, new = time.perf_counter(), options.depth, options.new
    with common.endless(source, options.device, precision=precision, quantize=options.quantize) as model:
        print(f"{name} on {model.device}, loaded in {time.perf_counter() - started:.1f} s", flush=True)
        with keep_awake([model.device]):
            decoding = {}
            for label in options.sampling or SAMPLINGS:
                ours = lambda label=label: decoding_speed(model, depth, new, SAMPLINGS[label])
                (decoding[label],) = medians(options.runs, ours)
                report(f"decoding, {label}", decoding[label])
            report("prompt", *medians(options.runs, lambda: prompt_speed(model, options.prompt)))
            if model.device.backend == "cpu" and Path(source, "model.onnx").exists():
                beside_onnx_runtime(model, source, options)
            if options.llama_bench:
                beside_llama_cpp(name, next(iter(decoding.values())), options)


def beside_onnx_runtime(model, source, options):
    from benchmarks.language.peers import OnnxRuntime

    peer, depth, new = OnnxRuntime(source), options.depth, options.new
    ours, theirs = medians(
        options.runs,
        lambda: decoding_speed(model, depth, new, SAMPLINGS["greedy"]),
        lambda: peer.decoding_speed(fresh_prompt(model, depth), new),
    )
    report("ONNX Runtime: decoding", theirs, f"taking turns with it, Trivet has {ours:,.1f}, or {ours / theirs:.2f}x")


def beside_llama_cpp(name, ours, options):
    from benchmarks.language.peers import gguf_file, llama_bench

    program, path, runs = options.llama_bench, gguf_file(options.folder, name), max(options.runs, 1)
    backend, theirs = llama_bench(program, path, prompt=0, new=options.new, depth=options.depth, runs=runs)
    report("llama.cpp: decoding", theirs, f"{backend}; Trivet has {ours / theirs:.2f}x")
    report("llama.cpp: prompt", llama_bench(program, path, prompt=options.prompt, new=0, depth=0, runs=runs)[1])


def report(label, speed, note=""):
    print(f"  {label:<32}{speed:>11,.1f} tokens/s  {note}".rstrip(), flush=True)


def main(arguments=None):
    parser = common.parser_for(__doc__)
    parser.add_argument("models", nargs="*", default=shapes.SHAPES, help="Seeded shapes, folders or hf:// addresses.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--quantize")
    parser.add_argument("--llama-bench", help="llama.cpp's program, to run seeded models of the same shapes.")
    parser.add_argument("--sampling", action="append", choices=SAMPLINGS, help="Repeatable. By default, all.")
    parser.add_argument("--runs", type=int, default=5, help="0 only compiles, and gives the figures of a first run.")
    parser.add_argument("--depth", type=int, default=1024)
    parser.add_argument("--new", type=int, default=128)
    parser.add_argument("--prompt", type=int, default=2048)
    common.add_model_options(parser)
    options = parser.parse_args(arguments)
    for name in options.models:
        measure(name, options)


if __name__ == "__main__":
    main()
