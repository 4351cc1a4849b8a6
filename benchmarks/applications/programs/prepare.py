"""Writes one folder that the programs read: `python prepare.py NAME FOLDER`, in the environment that uses it."""

import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
from texts import SENTENCES


def pages(folder):
    from PIL import Image, ImageDraw, ImageFont

    for index, (width, height, size) in enumerate([(900, 300, 20), (1280, 720, 28), (800, 1000, 18), (1600, 500, 36)]):
        image = Image.new("RGB", (width, height), "white")
        for line, sentence in enumerate(SENTENCES[index : index + 5]):
            ImageDraw.Draw(image).text((20, 20 + line * height // 6), sentence, "black", ImageFont.load_default(size))
        image.save(folder / f"{index}.png")


def download(repository, names, folder):
    from huggingface_hub import hf_hub_download

    for name in names:
        shutil.copy(hf_hub_download(repository, name), folder / Path(name).name)


def speech(folder):
    """Sounds at 16 kHz. The voice is in the folder beside this one."""
    from piper import PiperVoice

    voice, sounds = PiperVoice.load(next((folder.parent / "piper").glob("*.onnx"))), []
    for pair in zip(SENTENCES[::2], SENTENCES[1::2], strict=True):
        sound = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(" ".join(pair))])
        times = np.arange(0, len(sound), voice.config.sample_rate / 16_000)
        sounds.append(np.interp(times, np.arange(len(sound)), sound).astype(np.float32))
    np.savez(folder / "sounds.npz", *sounds)


def yolo(folder):
    """The weights are seeded, and scaled so that some boxes in each picture pass the threshold."""
    import torch
    from PIL import Image
    from ultralytics import YOLO
    from ultralytics.utils import ASSETS

    photographs, pictures = [Image.open(path) for path in sorted(ASSETS.glob("*.jpg"))], []
    for index in range(16):
        photograph, margin = photographs[index // 4 % len(photographs)], 10 * index
        size = [(640, 480), (480, 640), (640, 384), (640, 640)][index % 4]
        picture = photograph.crop((margin, margin, photograph.width, photograph.height)).resize(size)
        picture.save(folder / f"{index:02}.png")
        pictures.append(torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 255)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = YOLO("yolo11n.yaml")
    network = model.model.eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
            layer.weight.fill_(0.25)
    network(torch.cat(pictures[3::4]))
    classifiers = [branch[-1] for branch in network.eval().model[-1].cv3]
    for layer in classifiers:
        layer.bias.zero_()
    logits = [network(picture)[0][0, 4:].amax(0).logit().topk(50).values for picture in pictures]
    greatest, least = max(each[0] for each in logits), min(each[-1] for each in logits)
    for layer in classifiers:  # These two become 3 and -1, which is just above the threshold.
        layer.weight *= 4 / (greatest - least)
        layer.bias.fill_(-4 * least / (greatest - least) - 1)
    network.pt_path = folder / "model.pt"
    model.export(format="onnx", dynamic=True, simplify=False)


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").save_pretrained(str(folder))
    SentenceTransformer(str(folder), backend="onnx", model_kwargs={"export": True}).save_pretrained(str(folder))


def export(repository, task, folder):
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task=f"{task}-with-past")


_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_TOKENIZER = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
WRITERS = {
    "pages": pages,
    "minilm": partial(download, "Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx", *_TOKENIZER]),
    "piper": partial(download, "rhasspy/piper-voices", [_VOICE, f"{_VOICE}.json"]),
    "speech": speech,
    "yolo11n": yolo,
    "sentence-transformer": sentence_transformer,
    "whisper-tiny": partial(export, "openai/whisper-tiny", "automatic-speech-recognition"),
    "t5-small": partial(export, "google-t5/t5-small", "text2text-generation"),
    "smollm2": partial(export, "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation"),
}

if __name__ == "__main__":
    WRITERS[sys.argv[1]](Path(sys.argv[2]))
