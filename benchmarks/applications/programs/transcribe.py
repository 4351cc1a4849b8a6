"""optimum's pipeline transcribes Piper's eight sentences, two at a time, with Whisper-tiny."""

import json
import sys
from pathlib import Path

import numpy as np
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from transformers import pipeline

folder, sounds = sys.argv[1], np.load(Path(sys.argv[2], "sounds.npz")).values()
model = ORTModelForSpeechSeq2Seq.from_pretrained(folder)
listen = pipeline("automatic-speech-recognition", model, tokenizer=folder, feature_extractor=folder, device="cpu")
print(json.dumps([listen(sound, generate_kwargs={"language": "en", "num_beams": 1})["text"] for sound in sounds]))
