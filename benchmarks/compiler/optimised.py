"""Do the models that ONNX Runtime's own tools write agree with it?

python -m benchmarks.compiler.optimised export models   # Needs optimum-onnx[onnxruntime] and onnxruntime-genai.
python -m benchmarks.compiler.optimised check models --device cpu
python -m benchmarks.compiler.optimised strip models outlines   # For an offline machine, as in `agreement`.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import trivet
from benchmarks.compiler.agreement import load, reference, strip, with_given_quantisers
from benchmarks.models.check import TOLERANCES, Arrays, relative_errors
from benchmarks.speech.kokoro import ANGLE, PHASE
from trivet.runtime.artifact.extents import Extents

LEVELS = "O1", "O2", "O3"
FILES = {
    "cross-encoder": ["plain/model.onnx", *(f"{level}/model_optimized.onnx" for level in LEVELS)],
    "smollm2-int4": ["model.onnx"],
    "kokoro": ["model_quantized.onnx"],
}

_THANK_YOU = [0, 119, 156, 72, 112, 53, 16, 52, 63, 158, 4, 0]  # Kokoro's phonemes.

Findings = Iterator[tuple[str, bool, str]]  # What was checked, whether it passed, and the figures.


def export(name: str, folder: Path) -> None:
    def run(module: str, *arguments: object) -> None:
        subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True)

    if name == "cross-encoder":
        optimum, model, plain = "optimum.commands.optimum_cli", "cross-encoder/ms-marco-MiniLM-L6-v2", folder / "plain"
        run(optimum, "export", "onnx", "-m", model, "--task", "text-classification", plain)
        for level in LEVELS:
            run(optimum, "onnxruntime", "optimize", "--onnx_model", plain, f"-{level}", "-o", folder / level)
    elif name == "smollm2-int4":
        with tempfile.TemporaryDirectory() as cache:
            options = "-p", "int4", "-e", "cpu", "-c", cache, "--extra_options", "hf_token=false"
            run("onnxruntime_genai.models.builder", "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", folder, *options)
    else:
        from huggingface_hub import hf_hub_download

        folder.mkdir(parents=True, exist_ok=True)
        path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")
        (folder / FILES[name][0]).write_bytes(Path(path).read_bytes())


def _error(actual: Arrays, expected: Arrays) -> float:
    return float(np.max(list(relative_errors(actual, expected).values())))


def _pairs(batch: int, length: int) -> Arrays:
    """Seeded queries and passages, padded on the right."""
    rng, positions = np.random.default_rng(length), np.arange(length)
    mask = positions < np.array([length, *rng.integers(length // 2, length, batch - 1)])[:, None]
    ids, kinds = rng.integers(2000, 20000, mask.shape), positions > length // 4
    return {"input_ids": ids * mask, "attention_mask": mask * 1, "token_type_ids": (kinds & mask) * 1}


def cross_encoder(paths: list[Path], device: str) -> Findings:
    """One plan serves all the sizes. The launches are counted for an exact plan too, and for a chip that is absent."""
    batches, counts = [_pairs(8, 64), _pairs(1, 9), _pairs(3, 37)], []
    shapes = {name: x.shape for name, x in batches[0].items()}
    for path in paths:
        model = load(path).SerializeToString()
        with trivet.load(model, device, max_shapes=shapes) as session:
            expected = reference(model)
            error = float(np.max([_error(session.run(feeds), expected(feeds)) for feeds in batches]))
        yield path.parent.name, error <= TOLERANCES["fp32"], f"error {error:.1e}"
        if path in (paths[0], paths[-1]):
            counts.append(dict(_launches(model, shapes)))
    for kind, plain in counts[0].items():
        yield f"launches, {kind}", counts[1][kind] <= plain, f"{counts[1][kind]} after O3, {plain} before"


def _launches(model: bytes, shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, int]]:
    for target, precision in ("cpu", None), ("sm_90", "fp16"):
        for kind, given in ("exact", {"shapes": shapes}), ("run-time axes", {"max_shapes": shapes}):
            (plan,) = trivet.compile(model, target, precision=precision, **given).plans
            extents = Extents(plan, shapes)  # Of a task's kernels for different sizes, all but one get no workgroups.
            yield f"{target}, {kind}", sum(extents[launch.grid] > 0 for launch in plan.launches)


def decoder(paths: list[Path], device: str) -> Findings:
    """Each engine feeds on its own cache, and both take the reference's token."""
    proto = load(paths[0])
    for attribute in (each for node in proto.graph.node for each in node.attribute if each.name == "accuracy_level"):
        attribute.i = 0  # Else ONNX Runtime rounds each matmul's input to int8.
    model, pasts = proto.SerializeToString(), [value.name for value in proto.graph.input[2:]]
    largest = {"input_ids": (2, 32), "attention_mask": (2, 64), **dict.fromkeys(pasts, (2, 3, 64, 64))}
    with trivet.load(model, device, max_shapes=largest) as session:
        engines = session.run, reference(model)
        for label, lengths, capacity in ("a cache that grows", [19], 0), ("a fixed cache, two rows", [23, 11], 64):
            caches = [dict.fromkeys(pasts, np.zeros((len(lengths), 3, capacity, 64), np.float32))] * 2
            error, alike, count = _decode(engines, caches, np.array(lengths), steps=16)
            passed = error <= TOLERANCES["fp32"] and alike == count
            yield label, passed, f"error {error:.1e}, {alike} of {count} tokens alike"


def _decode(
    engines: tuple[Callable[[Arrays], Arrays], ...], caches: list[Arrays], lengths: np.ndarray, steps: int
) -> tuple[float, int, int]:
    """The greatest error in the logits, how many greedy tokens are alike, and how many there are."""
    ids, errors, alike = np.random.default_rng(0).integers(200, 4000, (len(lengths), lengths.max())), [], []
    for step in range(1 + steps):
        mask = np.arange(lengths.max() + step) < lengths[:, None] + step
        feeds = {"input_ids": ids, "attention_mask": mask * 1}
        results = [run(feeds | cache) for run, cache in zip(engines, caches, strict=True)]
        caches = [{name: each[name.replace("past_key_values", "present")] for name in caches[0]} for each in results]
        actual, expected = (each["logits"][mask] if step == 0 else each["logits"][:, 0] for each in results)
        errors.append(_error({"logits": actual}, {"logits": expected}))
        rows = lengths.cumsum() - 1 if step == 0 else ...
        ids = expected[rows].argmax(1)[:, None]
        alike += list(actual[rows].argmax(1) == ids[:, 0])
    return float(np.max(errors)), sum(alike), len(alike)


def kokoro(paths: list[Path], device: str) -> Findings:
    """Its waveform is chaotic, so the model is cut wherever an error would be magnified, and each piece is compared.

    No cut reaches the quantiser inside an LSTM's loop. An LSTM's output may be off by one step of that quantiser.
    """
    model, rng = load(paths[0]), np.random.default_rng(0)
    feeds = {"input_ids": np.int64([_THANK_YOU]), "style": rng.normal(0, 0.15, (1, 256)).astype(np.float32)}
    lstms = [node.output[0] for node in model.graph.node if node.op_type == "DynamicQuantizeLSTM"]
    with tempfile.TemporaryDirectory() as scratch:
        given = [*lstms, ANGLE, PHASE]
        cut = with_given_quantisers(model, feeds | {"speed": np.float32([1])}, Path(scratch, "cut.onnx"), given)
        path, feeds, expected = cut
        with trivet.load(path, device) as session:
            errors = relative_errors(session.run(feeds), expected)
    recurrent = [errors.pop(name) for name in lstms]
    del errors[PHASE]  # It is noise wherever a bin of the spectrum is empty.
    yield (
        f"{len(lstms)} LSTMs",
        np.max(recurrent) <= 1 / 255,
        f"errors {np.min(recurrent):.1e} to {np.max(recurrent):.1e}",
    )
    error = np.max(list(errors.values()))
    yield f"{len(errors)} other pieces", error <= TOLERANCES["fp32"], f"error {error:.1e}"


CHECKS = {"cross-encoder": cross_encoder, "smollm2-int4": decoder, "kokoro": kokoro}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["export", "strip", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("outlines", type=Path, nargs="?", default="outlines", help="where `strip` writes")
    parser.add_argument("--models", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--device", default="cpu")
    args, failed = parser.parse_args(), False
    for name in args.models:
        paths = [args.folder / name / file for file in FILES[name]]
        if args.action == "export":
            export(name, args.folder / name)
        elif missing := [path for path in paths if not path.exists()]:
            parser.error(f"{missing[0]} is missing. Run `export` first.")
        elif args.action == "strip":
            for path, file in zip(paths, FILES[name], strict=True):
                (folder := (args.outlines / name / file).parent).mkdir(parents=True, exist_ok=True)
                strip(path, folder)
        else:
            for label, passed, figures in CHECKS[name](paths, args.device):
                print(f"{name:14} {label:36} {'ok    ' if passed else 'FAILED'}  {figures}", flush=True)
                failed |= not passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
