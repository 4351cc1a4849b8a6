"""Piper says eight sentences, with its noise at 0 so that they repeat."""

import json
import sys
from pathlib import Path

from piper import PiperVoice, SynthesisConfig
from texts import SENTENCES

voice = PiperVoice.load(next(Path(sys.argv[1]).glob("*.onnx")))
chunks = voice.synthesize(" ".join(SENTENCES), SynthesisConfig(noise_scale=0, noise_w_scale=0))
print(json.dumps([chunk.audio_float_array[::16].tolist() for chunk in chunks]))
