"""The samplers, on logits that are written straight into their state."""

import numpy as np
import pytest

import trivet
from tests.helpers.backends import BACKENDS
from tests.helpers.engines import ConcatDecoder, compiling_for
from trivet import errors
from trivet.generation.graphs import StepModel
from trivet.generation.sampling import Sampling
from trivet.generation.steps import Capacity, State, Step, settings_of

VOCABULARY, ROWS = 1500, 250
LOGITS = np.random.default_rng(0).normal(-3, 2, VOCABULARY).astype(np.float32)


def probabilities(sampling):
    order = np.argsort(-LOGITS)[: sampling.top_k or None]
    weights = np.exp((LOGITS[order].astype(np.float64) - LOGITS.max()) / sampling.temperature)
    weights[weights.cumsum() - weights >= sampling.top_p * weights.sum()] = 0
    return np.bincount(order, weights / weights.sum(), VOCABULARY)


def draws(backend, step, sampling, count, logits=LOGITS):
    """A token for each of the first seeds."""
    capacity, tokens = Capacity(ROWS, 48, True), []
    with (
        compiling_for(backend) as device,
        trivet.load(StepModel.of(ConcatDecoder(VOCABULARY).model), device) as session,
    ):
        states = session.keep(capacity.variant(step, "", batched=True)).plan.states
        for first in range(0, count, ROWS):
            seeds = np.arange(first, min(first + ROWS, count), dtype=np.uint64)
            row = {State.LOGITS: logits, State.SETTINGS: settings_of(sampling, VOCABULARY), State.END: np.int32([7])}
            arrays = {name: np.tile(x, ROWS) for name, x in row.items()} | {State.SEED: seeds}
            for name in arrays.keys() & states.keys():
                session.write_state(name, 0, arrays[name])
            session.write_state(State.SEEN, 0, np.zeros(ROWS * VOCABULARY, np.uint8))
            tokens += session.run(capacity.feeds(step, list(range(len(seeds))), []))["sampled"].tolist()
    return tokens


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0.7),
        Sampling(1.5, top_k=20),
        Sampling(1, top_k=50, top_p=0.6),
        Sampling(2, top_p=0.3),
        Sampling(3, 200, 0.8),
    ],
    ids=str,
)
def test_tokens_are_drawn_with_their_probabilities(sampling):
    expected = 2000 * probabilities(sampling)
    counts = np.bincount(draws(BACKENDS["cpu"], Step.sampler_for([sampling]), sampling, 2000), minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    common = expected >= 5
    counts, expected = ([*x[common], x[~common].sum() + 1e-9] for x in (counts, expected))
    chi_square, freedom = (np.subtract(counts, expected) ** 2 / expected).sum(), common.sum()
    assert chi_square < freedom + 4 * np.sqrt(2 * freedom)


@pytest.mark.parametrize(
    ("step", "sampling"),
    [
        (Step.AMONG_ALL, Sampling()),
        (Step.AMONG_FEW, Sampling(top_k=30, top_p=0.9)),
        (Step.AMONG_NUCLEUS, Sampling(top_p=0.9)),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_a_seed_draws_the_same_token_in_every_sampler_and_on_every_device(backend, step, sampling):
    assert draws(backend, step, sampling, 3) == draws(BACKENDS["cpu"], Step.AMONG_MANY, sampling, 3)


@pytest.mark.parametrize("step", [step for step in Step if step > Step.DECODE], ids=lambda step: step.name)
def test_with_no_temperature_the_first_of_the_likeliest_is_taken(step):
    logits = LOGITS - 100
    logits[[1400, 1100]], logits[:9] = -50, -np.inf
    assert draws(BACKENDS["cpu"], step, Sampling(0, top_p=0.5), 2, logits) == [1100] * 2


@pytest.mark.parametrize(
    "wrong",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 1.5}, {"top_p": 2}, {"seed": "1"}, {"top_k": True}],
)
def test_a_setting_out_of_range_is_refused(wrong):
    with pytest.raises(errors.UsageError, match=f"`{next(iter(wrong))}` must be"):
        Sampling(**wrong)
