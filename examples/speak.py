"""Speak a sentence to a .wav file, with a Piper voice from the hub.

    python examples/speak.py "The quick brown fox jumps over the lazy dog." fox.wav

The voice reads phonemes. They come from the program `espeak-ng`, which you install yourself (it is under the GPL).
"""

import argparse
import json
import re
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import trivet

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def phonemes_of(text: str, language: str) -> str:
    """eSpeak drops the punctuation, which the voice needs for its pauses. So it gets one clause at a time."""
    clauses = []
    for words, mark in re.findall(r"(\S.*?)([,;:.?!](?=\s|$)|$)", text, re.DOTALL):
        command = ["espeak-ng", "-q", "--ipa", "-v", language, "--stdin"]
        spoken = subprocess.run(command, input=words, capture_output=True, encoding="utf-8", check=True).stdout
        clauses.append(" ".join(spoken.split()) + mark)
    return " ".join(clauses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("wav")
    options = parser.parse_args()
    if not shutil.which("espeak-ng"):
        parser.error("espeak-ng is missing. Install it with your system's package manager.")

    config = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_bytes())
    numbers, settings = config["phoneme_id_map"], config["inference"]
    phonemes = [each for each in phonemes_of(options.text, config["espeak"]["voice"]) if each in numbers]
    ids = [number for symbol in "_".join(["^", *phonemes, "$"]) for number in numbers[symbol]]
    feeds = {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([settings["noise_scale"], settings["length_scale"], settings["noise_w"]], np.float32),
    }
    # With a largest shape, one plan serves every sentence up to it, and later runs find that plan in the cache.
    largest = {name: array.shape for name, array in feeds.items()} | {"input": (1, max(len(ids), 1024))}
    with trivet.load(f"hf://{REPOSITORY}/{VOICE}", max_shapes=largest) as session:
        sound = session.run(feeds)["output"].ravel()

    rate = config["audio"]["sample_rate"]
    with wave.open(options.wav, "wb") as file:
        file.setparams((1, 2, rate, len(sound), "NONE", ""))
        file.writeframes((sound.clip(-1, 1) * 32767).astype(np.int16).tobytes())
    print(f"Wrote {len(sound) / rate:.1f} s of speech to {options.wav}")


if __name__ == "__main__":
    main()
