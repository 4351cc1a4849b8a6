"""The seeded language models that are timed are whole models, of the sizes of those that they stand for."""

import math

import numpy as np
import pytest

from benchmarks.language import peers, perplexity, shapes
from trivet.generation.checkpoint import open_checkpoint


def test_the_shapes_have_the_parameters_of_the_real_models():
    counts = [sum(map(math.prod, shapes.layers(shape.config).values())) for shape in shapes.SHAPES.values()]
    assert counts == [134_515_008, 1_235_814_400, 1_235_814_400, 8_030_261_248]


@pytest.mark.parametrize(("name", "bits"), [("small-fp16", 16), ("small-int4", 4.5)])
def test_a_seeded_checkpoint_is_as_large_as_its_peer_and_runs(tmp_path, name, bits):
    folder = shapes.checkpoint(tmp_path, name)
    checkpoint, count = (
        open_checkpoint(folder),
        sum(map(math.prod, shapes.layers(shapes.shape_of(name).config).values())),
    )
    sizes = shapes.weight_bytes(folder), peers.gguf_file(tmp_path, name).stat().st_size
    assert sizes == pytest.approx([count * bits / 8] * 2, rel=0.01)

    prompt = checkpoint.tokenizer.encode(shapes.prompt(9, 1024), add_special_tokens=True)
    assert len(prompt) == 9
    (folder / "model.onnx").write_bytes(checkpoint.read_decoder(32).data)
    peer = peers.OnnxRuntime(folder)
    *earlier, last = peer.greedy(prompt, 4)
    assert list(peer.greedy(prompt + earlier, 1)) == [last] != [0]  # Logits of NaN would give 0.


def test_a_model_that_guesses_has_the_perplexity_of_its_vocabulary():
    assert perplexity.score(np.full((3, 7), 1000, np.float32), [0, 3, 6]) == pytest.approx(7)
