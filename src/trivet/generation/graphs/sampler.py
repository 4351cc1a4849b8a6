"""Sampling on the device, by the Gumbel-max trick: the token whose logit is greatest after noise is added.

A token's noise depends only on the seed, the position and the token. So every sampler that can serve a row draws the
same token for it, whatever the other rows are.
"""

import math

from trivet.compiler.graph import Tensor, build, ops, state
from trivet.compiler.graph.build import add, cast, div, elementwise, mul, reshape, sub
from trivet.compiler.graph.ordering import argsort
from trivet.compiler.graph.tensor import topological
from trivet.compiler.ir import F32, I32, I64, U32, DType, ceil_div, static
from trivet.generation.steps import FEW, State, Step

_U8, _U64 = DType.U8, DType.U64
_PIECE = 1024  # Of a row, for one workgroup.
_COLDEST = 1e-6


def sample(step: Step, capacity: int, vocabulary: int, slots: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The next token of each row, and the updates of state."""
    (rows,) = slots.shape

    def declare(name: State, dtype: DType, *shape: int) -> Tensor:
        return state.declare(name, (capacity, *shape), dtype, exact=True)

    def setting(number: int) -> Tensor:
        return state.rows(build.narrow(declare(State.SETTINGS, F32, 4), 1, number, 1), slots)

    temperature, top_k, top_p, penalty = map(setting, range(4))
    logits, seen = state.rows(declare(State.LOGITS, F32, vocabulary), slots), declare(State.SEEN, _U8, vocabulary)
    penalised = elementwise("select", elementwise("lt", logits, 0), mul(logits, penalty), div(logits, penalty))
    scores = elementwise("select", elementwise("eq", state.rows(seen, slots), 0), logits, penalised)
    position = state.rows(declare(State.END, I32, 1), slots)
    candidates = reshape(build.make(ops.Iota(), [], [vocabulary], I32), (1, vocabulary))
    if step in (Step.AMONG_FEW, Step.AMONG_RANKED):
        candidates = argsort(scores, 1, min(FEW, vocabulary) if step is Step.AMONG_FEW else vocabulary, descending=True)
        scores = _truncated(build.take_along(scores, 1, candidates), temperature, top_k, top_p)
    if step is not Step.GREEDY:
        seed = state.rows(declare(State.SEED, _U64, 1), slots)
        scores = add(scores, mul(temperature, _gumbel(seed, position, candidates)))
    token = _greatest(scores, candidates, vocabulary)
    written = (State.TOKEN, token), (State.START, position)
    updates = [state.update(declare(name, I32, 1), x, [reshape(slots, (rows, 1)), None]) for name, x in written]
    for x in topological(updates):
        x.keep_fp32 = bool(x.inputs)
    return reshape(token, (rows,)), updates


def _truncated(ranked: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The scores, from the greatest down, with minus infinity for those that can't be drawn."""
    rank = build.arange(ranked.shape[1], F32)
    relative = div(sub(ranked, build.narrow(ranked, 1, 0, 1)), elementwise("max", temperature, _COLDEST))
    weights = elementwise("select", elementwise("lt", rank, top_k), elementwise("exp", relative), 0)
    before = build.scan(weights, "sum", 1, exclusive=True, reverse=False)
    nucleus = elementwise(
        "or", elementwise("lt", before, mul(top_p, build.reduce(weights, "sum", [1]))), elementwise("ge", top_p, 1)
    )
    return elementwise("select", elementwise("and", nucleus, elementwise("lt", rank, top_k)), ranked, -math.inf)


def _gumbel(seed: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
    bits = elementwise("random_bits", seed, cast(tokens, _U64), cast(position, _U64))
    uniform = mul(add(cast(cast(elementwise("shr", bits, 64 - 23), U32), F32), 0.5), 2.0**-23)
    return elementwise("neg", elementwise("log", elementwise("neg", elementwise("log", uniform))))


def _greatest(scores: Tensor, tokens: Tensor, vocabulary: int) -> Tensor:
    """The token with the greatest score, or the first of several.

    Each pair becomes one integer that sorts as the pair does, so that pieces of a row can be reduced apart.
    """
    (rows, count), bits = scores.shape, elementwise("to_bits", scores)
    order = elementwise("xor", bits, elementwise("and", elementwise("shr", bits, 31), I32.limits[1]))
    keys = elementwise("or", elementwise("shl", cast(order, I64), 32), cast(sub(vocabulary, tokens), I64))
    if (pieces := ceil_div(static(count), _PIECE)) > 1:
        keys = reshape(build.pad_axis(keys, 1, 0, pieces * _PIECE - count, I64.limits[0]), (rows, pieces, _PIECE))
        keys = reshape(build.reduce(keys, "max", [2]), (rows, pieces))
    return sub(vocabulary, cast(elementwise("and", build.reduce(keys, "max", [1]), I32.limits[1]), I32))
