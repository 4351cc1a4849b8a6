"""The engine against a decoder that sees its whole text at once."""

import numpy as np
import pytest

from tests.helpers.backends import BACKENDS
from tests.helpers.engines import Answer, ConcatDecoder, engine_on, stepper_on
from tests.helpers.language_models import FAMILIES, seeded_model
from trivet.generation.checkpoint import open_checkpoint

CPU = BACKENDS["cpu"]


def decoder(folder, kind, **settings):
    """An oracle, and the model that it stands for."""
    if kind == "concat":
        return (oracle := ConcatDecoder()), oracle.model
    oracle = seeded_model(folder, kind, **settings)
    return oracle, open_checkpoint(folder).read_decoder(48)


def prompts(*lengths):
    rng = np.random.default_rng(sum(lengths))
    return [rng.integers(80, size=length).tolist() for length in lengths]


@pytest.mark.parametrize("kind", [*FAMILIES, "concat"])
def test_the_logits_of_a_prompt_and_of_each_token_after_it(backend, tmp_path, kind):
    oracle, model = decoder(tmp_path, kind)
    (tokens,) = prompts(24)
    with stepper_on(backend, model) as stepper:
        stepper.chunk = 13
        np.testing.assert_allclose(stepper.logits(tokens, 20), oracle.logits(tokens)[19:], atol=2e-4)


@pytest.mark.parametrize("kind", ["llama", "concat"])
def test_prompts_of_different_lengths_share_a_batch(backend, tmp_path, kind):
    oracle, model = decoder(tmp_path, kind)
    asked = list(zip(prompts(1, 17, 5, 40, 9), (6, 3, 9, 8, 4), strict=True))
    with engine_on(backend, model, slots=3) as engine:
        rows = []
        engine.on_step = lambda count, _: rows.append(count)
        answers = [Answer(engine, prompt, count) for prompt, count in asked]
        assert [answer.wait() for answer in answers] == [oracle.greedy(*each) for each in asked]
    assert max(rows) == 3
