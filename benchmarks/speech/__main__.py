"""Piper, Kokoro-82M and Silero VAD, checked against ONNX Runtime and timed beside it on the CPU.

python -m benchmarks.speech [--device cpu] [--models piper kokoro silero] [--steps time artifact] [--folder FOLDER]

time      A synthesiser warms up on four sentences. Then both engines speak ten others, once each, in turn. Silero is
          compiled with an empty cache for 2 s of sound, and again for 10 minutes. Every output is checked.
artifact  One plan for all sizes is saved and loaded, and its outputs are checked.
cut       Kokoro is checked with its two ill-conditioned values given. Its whole waveform is only checked for its length
          and for NaN, and its error is shown beside ONNX Runtime's own, for a style that is one rounding away.

FOLDER gets whichever it lacks of piper.onnx, piper.json, kokoro.onnx, kokoro.json, kokoro-voice.bin, silero.onnx.
"""

import argparse
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import trivet
from benchmarks.models.check import TOLERANCES, Arrays, CheckError, relative_errors, require_agreement
from benchmarks.models.reference import onnx_runtime
from benchmarks.shapes.workloads import Cost
from benchmarks.speech import kokoro
from benchmarks.speech.models import fetch, kokoro_feeds, piper_feeds, silero_feeds
from benchmarks.speech.sentences import UNSEEN, WARM_UP
from trivet.runtime.host import cores

Errors = dict[str, float]

_SHORT_AND_LONG = 2, 600  # Seconds of sound.
_CHECKED_SECONDS = 0.04, 0.5, 7, 60


@dataclass
class Bench:
    name: str
    folder: Path
    device: str
    sentences: int

    @property
    def model(self) -> Path:
        return fetch(self.folder, f"{self.name}.onnx")

    def feeds(self, sentences: Sequence[str] = UNSEEN) -> list[Arrays]:
        if self.name == "silero":
            return list(map(silero_feeds, _CHECKED_SECONDS))
        make = piper_feeds if self.name == "piper" else kokoro_feeds
        return [make(self.folder, sentence) for sentence in sentences[: self.sentences]]

    def check(self, outputs: Arrays, expected: Arrays) -> Errors:
        if self.name != "kokoro":
            return _agreeing(outputs, expected)
        relative_errors(outputs, expected)
        if not np.isfinite(outputs["waveform"]).all():
            raise CheckError("the waveform is not finite")
        return relative_errors(*map(kokoro.with_spectrogram, (outputs, expected)))

    def time(self) -> str:
        return self._time_compiling() if self.name == "silero" else self._time_speaking()

    def _time_speaking(self) -> str:
        warming, ours, theirs, errors, peer = Cost(), Cost(), Cost(), [], onnx_runtime(self.model, cores())
        with warming.add(partial(trivet.load, self.model, self.device)) as session:
            for feeds in self.feeds(WARM_UP):
                warming.add(partial(session.run, feeds))
                peer(feeds)
            for feeds in self.feeds():
                errors.append(self.check(ours.add(partial(session.run, feeds)), theirs.add(partial(peer, feeds))))
        return (
            f"{ours.seconds:.2f} s with {ours.compiles} compiles, and ONNX Runtime {theirs.seconds:.2f} s: a ratio of "
            f"{ours.seconds / theirs.seconds:.2f}. Warming up took {warming.seconds:.0f} s with {warming.compiles} "
            f"compiles. {_largest(errors)}"
        )

    def _time_compiling(self) -> str:
        peer, results, errors = onnx_runtime(self.model, cores()), [], []
        for seconds in (_SHORT_AND_LONG[0], *_SHORT_AND_LONG):  # The first also imports the compiler.
            feeds, compiling, ours, theirs = silero_feeds(seconds), Cost(), Cost(), Cost()
            with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, TRIVET_CACHE=empty):
                load = partial(trivet.load, self.model, self.device, shapes=_largest_shapes([feeds]))
                with compiling.add(load) as session:
                    errors.append(self.check(session.run(feeds), peer(feeds)))
                    ours.add(partial(session.run, feeds))
                    theirs.add(partial(peer, feeds))
            results.append(
                f"{seconds} s of sound compile in {compiling.seconds:.2f} s, and run in {ours.seconds * 1e3:.1f} ms "
                f"(ONNX Runtime {theirs.seconds * 1e3:.1f})."
            )
        return " ".join([*results[1:], _largest(errors)])

    def artifact(self) -> str:
        cases, peer = self.feeds(), onnx_runtime(self.model, cores())
        target = next(x for x in trivet.devices() if x.name.startswith(self.device)).targets[0].name
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.trivet")
            trivet.compile(self.model, target, max_shapes=_largest_shapes(cases)).save(path)
            with trivet.load(path, self.device) as session:
                return _largest([self.check(session.run(feeds), peer(feeds)) for feeds in cases])

    def cut(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            giving, taking = kokoro.write_cut_models(self.model, Path(folder))
            peer, cases, own = onnx_runtime(giving, cores()), [], []
            for feeds in self.feeds():
                cases.append(kokoro.given(feeds, outputs := peer(feeds)))
                own.append(self.check(peer(kokoro.nudged(feeds)), {"waveform": outputs["waveform"]}))
            with trivet.load(taking, self.device, max_shapes=_largest_shapes(feeds for feeds, _ in cases)) as session:
                errors = [_agreeing(session.run(feeds), expected) for feeds, expected in cases]
        return f"{_largest(errors)} ONNX Runtime against itself, whole: {_largest(own)}"


def _agreeing(outputs: Arrays, expected: Arrays) -> Errors:
    require_agreement(errors := relative_errors(outputs, expected), TOLERANCES["fp32"])
    return errors


def _largest_shapes(cases: Iterable[Arrays]) -> dict[str, tuple[int, ...]]:
    first, *_ = cases = list(cases)
    return {name: tuple(np.max([feeds[name].shape for feeds in cases], axis=0).tolist()) for name in first}


def _largest(errors: Sequence[Errors]) -> str:
    each = (f"{name.rpartition('/')[2]} {max(x[name] for x in errors):.1e}" for name in errors[0])
    return f"Largest errors: {', '.join(each)}."


def _report(label: str, step: Callable[[], str]) -> bool:
    try:
        print(f"{label}: {step()}", flush=True)
    except (CheckError, trivet.TrivetError) as error:
        print(f"{label}: FAILED: {error}", file=sys.stderr)
        return False
    return True


def main() -> int:
    models, steps = ["piper", "kokoro", "silero"], ["time", "artifact", "cut"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--steps", nargs="+", choices=steps, default=steps)
    parser.add_argument("--sentences", type=int, choices=range(1, len(UNSEEN) + 1), default=len(UNSEEN), metavar="N")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache" / "trivet-speech")
    options = parser.parse_args()
    logging.getLogger("trivet").setLevel(logging.INFO)
    worked = [
        _report(f"{name}, {step}", getattr(Bench(name, options.folder, options.device, options.sentences), step))
        for name in options.models
        for step in options.steps
        if step != "cut" or name == "kokoro"
    ]
    return 0 if all(worked) else 1


if __name__ == "__main__":
    sys.exit(main())
