"""What the commands share."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import trivet
from benchmarks.language import shapes


def parser_for(description):
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def add_model_options(parser):
    default = Path(tempfile.gettempdir(), "trivet-language-models")
    parser.add_argument("--folder", type=Path, default=default, help="Where the seeded models are kept.")
    parser.add_argument("--precision", help="By default fp16 for a seeded shape on a GPU, and else the model's own.")


def resolve(model, options, device):
    """The source and the precision for the name of a seeded shape, or for any other model."""
    if model in shapes.SHAPES | shapes.SMALL:
        return shapes.checkpoint(options.folder, model), options.precision or (None if device == "cpu" else "fp16")
    return model, options.precision


def endless(source, device, **options):
    """The model with no end tokens, so that every answer is as long as was asked."""
    model = trivet.LanguageModel(source, device, **options)
    model.conventions = replace(model.conventions, end_tokens=())
    return model


def logits(model, tokens, first):
    """After the `first` tokens as a prompt, and then after each of the others, decoded. The model must be idle."""
    return model.engine._stepper.logits(tokens, first)
