"""Do optimum's merged decoders, which branch on whether they have a cache, generate what ONNX Runtime does?

optimum-cli export onnx -m openai/whisper-tiny --task automatic-speech-recognition-with-past whisper-tiny
optimum-cli export onnx -m google-t5/t5-small --task text2text-generation-with-past t5-small
python -m benchmarks.compiler.decoders whisper-tiny t5-small --device cpu
python -m benchmarks.compiler.decoders whisper-tiny t5-small --strip outlines  # Without their large weights.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx

import trivet
from benchmarks.compiler.agreement import draw_weights, strip
from benchmarks.models.check import TOLERANCES, Arrays, relative_errors
from benchmarks.models.reference import onnx_runtime
from trivet import api
from trivet.runtime.artifact import TensorSpec

ENCODER, DECODER, CONFIG = "encoder_model.onnx", "decoder_model_merged.onnx", "config.json"
_BATCH, _SOURCE_LENGTH = 2, 13

Run = Callable[[Arrays], Arrays]


def first_feeds(encoder: Path, inputs: tuple[TensorSpec, ...], start: int) -> Arrays:
    """The decoder's inputs at the first step, after the reference has encoded a seeded source."""
    rng, mask = np.random.default_rng(0), np.ones((_BATCH, _SOURCE_LENGTH), np.int64)
    mask[1:, -3:] = 0
    if any(spec.name == "encoder_attention_mask" for spec in inputs):
        source = {"input_ids": rng.integers(2, 1000, mask.shape), "attention_mask": mask}
    else:
        source = {"input_features": rng.standard_normal((_BATCH, 80, 3000), np.float32)}
    feeds = {
        "input_ids": np.full((_BATCH, 1), start),
        "encoder_hidden_states": onnx_runtime(encoder, 1)(source)["last_hidden_state"],
        "encoder_attention_mask": mask,
        "use_cache_branch": np.array([False]),
    }
    empty = {spec.name: (_BATCH, spec.shape[1], 0, spec.shape[3]) for spec in inputs if spec.name not in feeds}
    return {x.name: feeds[x.name] if x.name in feeds else np.zeros(empty[x.name], np.float32) for x in inputs}


def generate(run: Run, feeds: Arrays, steps: int) -> Iterator[Arrays]:
    """The outputs at each step of a greedy generation. The encoder's keys and values are those of the first."""
    for step in range(steps):
        yield (outputs := run(feeds))
        fresh = (name for name in outputs if name.startswith("present.") and (step == 0 or ".decoder." in name))
        feeds = {**feeds, **{name.replace("present", "past_key_values"): outputs[name] for name in fresh}}
        feeds |= {"input_ids": outputs["logits"][:, -1:].argmax(2), "use_cache_branch": np.array([True])}


def compare(run: Run, feeds: Arrays, expected: list[Arrays]) -> tuple[bool, float]:
    """Whether all the tokens are the same, and the largest error in any output."""
    same, errors = True, []
    for actual, wanted in zip(generate(run, feeds, len(expected)), expected, strict=True):
        same &= np.array_equal(actual["logits"].argmax(2), wanted["logits"].argmax(2))
        same &= all(actual[name].shape == array.shape for name, array in wanted.items())
        errors += relative_errors(actual, {name: array for name, array in wanted.items() if array.size}).values()
    return same, float(np.max(errors))


def check(folder: Path, scratch: Path, device: str, steps: int) -> bool:
    for name in ENCODER, DECODER:
        draw_weights(model := onnx.load(folder / name))
        onnx.save(model, scratch / name)
    decoder, artifact = scratch / DECODER, scratch / "decoder.trivet"
    with trivet.load(decoder, device) as session:
        start = json.loads((folder / CONFIG).read_text())["decoder_start_token_id"]
        feeds = first_feeds(scratch / ENCODER, session.inputs, start)
        expected = list(generate(onnx_runtime(decoder, 1), feeds, steps))
        results = {"model": compare(session.run, feeds, expected)}
        target = session.device.targets[0].name
    largest = {name: array.shape for name, array in feeds.items() if name != "use_cache_branch"}
    # The encoder's cache shares its axis's name with the source, yet starts empty. Another capacity parts the two.
    room = {"decoder": steps, "encoder": feeds["encoder_hidden_states"].shape[1] + 1}
    largest |= {name: (*x[:2], room[name.split(".")[2]], x[3]) for name, x in largest.items() if "past" in name}
    branches = [{name: [taken] for name in api.read(decoder).deciding} for taken in (False, True)]
    trivet.compile(decoder, target, max_shapes=largest, values=branches).save(artifact)
    with trivet.load(artifact, device) as session:
        results["artifact"] = compare(session.run, feeds, expected)
    for source, (same, error) in results.items():
        tokens = "the same" if same else "OTHER"
        print(f"{folder.name:13} {device:7} {source:9} {tokens} tokens in {steps} steps, error {error:.1e}", flush=True)
    return all(same and error <= TOLERANCES["fp32"] for same, error in results.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--strip", type=Path, metavar="FOLDER", help="only copy them there, without large weights")
    options, passed = parser.parse_args(), True
    for folder in options.folders:
        if options.strip:
            (copy := options.strip / folder.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / CONFIG, copy)
            for name in ENCODER, DECODER:
                strip(folder / name, copy)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                passed &= check(folder, Path(scratch), options.device, options.steps)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
