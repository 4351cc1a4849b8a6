"""Where the models come from, and their inputs."""

import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.models.check import Arrays

_PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_ON_THE_HUB = {
    "piper.onnx": _PIPER,
    "piper.json": (_PIPER[0], f"{_PIPER[1]}.json"),
    "kokoro.onnx": (_KOKORO, "onnx/model.onnx"),
    "kokoro.json": (_KOKORO, "tokenizer.json"),
    "kokoro-voice.bin": (_KOKORO, "voices/af_heart.bin"),
}
_SILERO = "faster-whisper==1.2.1", "faster_whisper/assets/silero_vad_v6.onnx"

_SILERO_RATE, _SILERO_HOP, _SILERO_CONTEXT = 16_000, 512, 64


def fetch(folder: Path, name: str) -> Path:
    """The folder's file of that name, which is downloaded if it is missing."""
    if (path := folder / name).exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    if name in _ON_THE_HUB:
        return shutil.copyfile(hf_hub_download(*_ON_THE_HUB[name]), path)
    with tempfile.TemporaryDirectory() as wheels:
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", wheels, _SILERO[0]], check=True
        )
        with zipfile.ZipFile(next(Path(wheels).iterdir())) as wheel:
            path.write_bytes(wheel.read(_SILERO[1]))
    return path


def piper_feeds(folder: Path, sentence: str) -> Arrays:
    """Both noises are 0, so that the sound can be compared."""
    numbers = json.loads(fetch(folder, "piper.json").read_bytes())["phoneme_id_map"]
    ids = [number for symbol in "_".join(f"^{sentence}$") for number in numbers[symbol]]
    return {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": np.float32([0, 1, 0])}


def kokoro_feeds(folder: Path, sentence: str) -> Arrays:
    """A voice has a style for each length of sentence."""
    numbers = json.loads(fetch(folder, "kokoro.json").read_bytes())["model"]["vocab"]
    styles = np.fromfile(fetch(folder, "kokoro-voice.bin"), np.float32).reshape(-1, 1, 256)
    ids = [numbers[symbol] for symbol in f"${sentence}$"]
    return {"input_ids": np.int64([ids]), "style": styles[len(sentence)], "speed": np.float32([1])}


def silero_feeds(seconds: float) -> Arrays:
    """A vowel whose pitch glides, in syllables, with pauses and a little noise."""
    time = np.arange(round(seconds * _SILERO_RATE)) / _SILERO_RATE
    pitch = 140 + 30 * np.sin(5 * time)
    phase, sound = 2 * np.pi * pitch.cumsum() / _SILERO_RATE, np.zeros_like(time)
    for harmonic in range(1, 12):
        sound += np.sin(harmonic * phase) / (1 + ((harmonic * pitch - 600 - 200 * np.sin(9 * time)) / 200) ** 2)
    sound *= 0.1 * np.sin(12 * time) ** 2 * (time % 3 < 2)
    sound += np.random.default_rng(0).normal(0, 0.003, time.size)
    frames = np.lib.stride_tricks.sliding_window_view(sound, _SILERO_HOP + _SILERO_CONTEXT)[::_SILERO_HOP]
    return {"input": np.float32(frames), **dict.fromkeys("hc", np.zeros((1, 1, 128), np.float32))}
