"""The engine against a decoder that sees its whole text at once."""

import os
import signal
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers.backends import BACKENDS
from tests.helpers.engines import GREEDY, Answer, ConcatDecoder, engine_on, stepper_on
from tests.helpers.language_models import FAMILIES, seeded_model
from trivet import errors
from trivet.generation.checkpoint import open_checkpoint
from trivet.generation.engine import Engine, Finish
from trivet.generation.sampling import Sampling

CPU = BACKENDS["cpu"]


def unpositioned(text):
    """It counts positions from the size of its past."""
    counted = (
        'size = Shape<start = 2, end = 3>("past_key_values.0.key") first = Squeeze(size) '
        "new = Size(input_ids) end = Add(first, new) one = Constant<value_int = 1>() "
        "position_ids = Range(first, end, one) words ="
    )
    return text.replace(" int64[b, s] position_ids,", "").replace("words =", counted)


def merged(text):
    """Its branch for a past takes a single token, and so has no causal mask."""
    branches = (
        "then_branch = a () => (bool[] x1) { x1 = Identity(valid) }, "
        "else_branch = b () => (bool[] x2) { x2 = And(causal, valid) }"
    )
    text = unpositioned(text).replace("input_ids, int64", "input_ids, bool[1] use_cache_branch, int64")
    return text.replace("visible = And(causal, valid)", f"visible = If<{branches}>(use_cache_branch)")


def decoder(folder, kind, **settings):
    """An oracle, and the model that it stands for."""
    if kind == "concat":
        return (oracle := ConcatDecoder()), oracle.model
    if kind == "unpositioned":
        return ConcatDecoder(), ConcatDecoder(edit=unpositioned).model
    oracle = seeded_model(folder, kind, **settings)
    return oracle, open_checkpoint(folder).read_decoder(48)


def prompts(*lengths):
    rng = np.random.default_rng(sum(lengths))
    return [rng.integers(80, size=length).tolist() for length in lengths]


@pytest.mark.dealt(4)
@pytest.mark.parametrize("kind", [*FAMILIES, "concat"])
def test_the_logits_of_a_prompt_and_of_each_token_after_it(backend, tmp_path, kind):
    oracle, model = decoder(tmp_path, kind)
    (tokens,) = prompts(24)
    with stepper_on(backend, model) as stepper:
        stepper.chunk = 13
        np.testing.assert_allclose(stepper.logits(tokens, 20), oracle.logits(tokens)[19:], atol=2e-4)


@pytest.mark.dealt(4)
@pytest.mark.parametrize("kind", ["llama", "concat", "unpositioned"])
def test_prompts_of_different_lengths_share_a_batch(backend, tmp_path, kind):
    oracle, model = decoder(tmp_path, kind)
    asked = list(zip(prompts(1, 17, 5, 40, 9), (6, 3, 9, 8, 4), strict=True))
    with engine_on(backend, model, slots=3) as engine:
        rows = []
        engine.on_step = lambda count, _: rows.append(count)
        answers = [Answer(engine, prompt, count) for prompt, count in asked]
        assert [answer.wait() for answer in answers] == [oracle.greedy(*each) for each in asked]
    assert max(rows) == 3


def test_a_merged_decoder_takes_its_prompt_a_token_at_a_time():
    (tokens,) = prompts(9)
    with stepper_on(CPU, ConcatDecoder(edit=merged).model) as stepper:
        assert stepper.chunk == 1
        np.testing.assert_allclose(stepper.logits(tokens, 6), ConcatDecoder().logits(tokens)[5:], atol=2e-4)


def test_no_request_sets_the_scale_of_another():
    def rounded(text):
        steps = "codes, scale, point = DynamicQuantizeLinear(y) coarse = DequantizeLinear(codes, scale, point)"
        return text.replace("logits = MatMul(y,", f"{steps} wave = Tan(coarse) logits = MatMul(wave,")

    with engine_on(CPU, ConcatDecoder(edit=rounded).model, slots=3) as engine:
        alone = [Answer(engine, [token], 40).wait() for token in range(3)]
        assert [answer.wait() for answer in [Answer(engine, [token], 40) for token in range(3)]] == alone


@pytest.fixture(scope="module")
def shared():
    oracle = ConcatDecoder()
    with engine_on(CPU, oracle.model, slots=2) as engine:
        yield oracle, engine


def test_a_conversation_reuses_its_prefix_and_a_stranger_takes_another_slot(shared):
    oracle, engine = shared
    first, stranger, reply = prompts(10, 12, 4)
    said = Answer(engine, first, 5).wait()
    Answer(engine, [first[0], *stranger], 2).wait()
    second = Answer(engine, [*first, *said, *reply], 5)
    assert second.wait() == oracle.greedy([*first, *said, *reply], 5)
    assert second.finish.reused == 14  # The last token that was said never ran.


def test_an_answer_ends_at_an_end_token_or_when_the_cache_is_full(shared):
    oracle, engine = shared
    (prompt,) = prompts(41)
    expected = oracle.greedy(prompt, 7)
    full, ended = Answer(engine, prompt, None), Answer(engine, prompt, 100, ends=[expected[2]])
    assert (full.wait(), full.finish.reason) == (expected, "length")
    assert (ended.wait(), ended.finish.reason) == (expected[: expected.index(expected[2]) + 1], "stop")


def test_a_request_that_is_cancelled_frees_its_slot_whether_it_runs_or_waits(shared):
    oracle, engine = shared
    go, finishes = threading.Event(), []

    def deliver(item):
        go.wait()
        finishes.extend([item.reason] if isinstance(item, Finish) else [])

    requests = [engine.submit([1, 2], GREEDY, None, (), deliver) for _ in range(3)]
    for request in requests:
        request.cancel()
    go.set()
    assert Answer(engine, [3], 4).wait() == oracle.greedy([3], 4)
    assert finishes == ["cancelled"] * 3


def test_a_new_sampler_is_compiled_without_waiting_for_a_running_answer(shared):
    _, engine = shared
    delivered, started = [], threading.Event()

    def deliver(item):
        delivered.append(item)
        started.set()
        time.sleep(0.2)

    request = engine.submit([1], GREEDY, None, (), deliver)
    started.wait()
    engine.prepare([Sampling(top_k=70)])
    assert len(delivered) < 40
    request.cancel()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_generates_and_leaves_the_running_answers_to_its_parent(shared):
    oracle, engine = shared
    expected, started, forked = oracle.greedy([4, 5], 6), threading.Event(), threading.Event()
    engine.submit([4, 6], GREEDY, 3, (), lambda item: isinstance(item, Finish) or started.set() or forked.wait())
    started.wait()
    inherited = Answer(engine, [4, 5], 6)
    if not (child := os.fork()):
        try:
            signal.alarm(120)
            os._exit(inherited.wait() != [] or Answer(engine, [4, 5], 6).wait() != expected)
        finally:
            os._exit(2)
    forked.set()
    assert (inherited.wait(), os.waitpid(child, 0)[1]) == (expected, 0)


def test_a_seed_repeats_whatever_shares_the_batch(shared):
    _, engine = shared
    alone = Answer(engine, [5, 6], 20, Sampling(seed=1)).wait()
    answers = Answer(engine, [7], 30, Sampling(top_p=0.5)), Answer(engine, [5, 6], 20, Sampling(seed=1))
    assert [answer.wait() for answer in answers][1] == alone
    assert Answer(engine, [5, 6], 20, Sampling(seed=2)).wait() != alone
    assert Answer(engine, [5, 6], 20, Sampling()).wait() != Answer(engine, [5, 6], 20, Sampling()).wait()


def test_the_penalty_reaches_the_prompt_and_the_answer(shared):
    oracle, engine = shared
    (tokens,) = prompts(9)
    answer = Answer(engine, tokens, 25, Sampling(temperature=0, repetition_penalty=3)).wait()
    for _ in range(25):
        logits = oracle.logits(tokens)[-1]
        seen = sorted({*tokens})
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * 3, logits[seen] / 3)
        tokens.append(int(logits.argmax()))
    assert answer == tokens[9:] != oracle.greedy(tokens[:9], 25)


@pytest.mark.parametrize(("spare", "remedy"), [(20_000, r"A `max_length` of \d+ would fit"), (-20_000, "Weights of")])
def test_a_model_that_is_too_large_is_told_what_would_fit(shared, spare, remedy):
    oracle, _ = shared
    with CPU.open() as device:
        device.info = replace(device.info, memory_bytes=110_000 + spare)
        with pytest.raises(errors.OutOfMemoryError, match=rf"cache for 16 x 48 tokens.* {remedy}"):
            Engine.load(oracle.model, device=device, max_length=48, slots=16)


def test_a_decoder_that_reads_its_past_in_another_way_is_refused():
    swapped = ConcatDecoder(
        edit=lambda text: text.replace('("past_key_values.0.key", k)', '(k, "past_key_values.0.key")')
    )
    with pytest.raises(errors.UnsupportedError, match=r"does more with 'past_key_values\.0\.key' than append"):
        Engine.load(swapped.model, device="cpu", max_length=48)


def test_an_overflow_of_fp16_costs_a_compile_and_no_token(caplog):
    def amplified(text):
        return text.replace(
            "y = Add(x, attended)",
            "gain = Constant<value_float = 6e4>() raised = MatMul(attended, wv) large = Mul(raised, gain) "
            "mixed_large = MatMul(large, wq) small = Div(mixed_large, gain) y = Add(x, small)",
        )

    oracle = ConcatDecoder(edit=amplified)
    with engine_on(CPU, oracle.model, precision="fp16") as engine:
        assert Answer(engine, [1, 2, 3], 4).wait() == oracle.greedy([1, 2, 3], 4)
    assert "overflow fp16" in caplog.text
