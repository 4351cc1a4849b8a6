"""Sampling on the device, by the Gumbel-max trick: the token whose logit is greatest after noise is added.

A token's noise depends only on the seed, the position and the token. So every sampler that can serve a row draws the
same token for it, whatever the other rows are. None sorts the vocabulary, which would take longer than a few layers.
"""

import math
from typing import NamedTuple

from trivet.compiler.graph import Tensor, build, ops, state
from trivet.compiler.graph.build import add, cast, div, elementwise, mul, reduce, reshape, sub
from trivet.compiler.graph.tensor import topological
from trivet.compiler.ir import F32, I32, I64, U32, DType, ceil_div, static
from trivet.generation.steps import FEW, State, Step

_U8, _U64 = DType.U8, DType.U64
_COLDEST = 1e-6
_PIECE = 1024  # Of a row, for one workgroup.
_FAN = 16  # Keys to a node, in a tree of maxima.
_ROUNDS, _DIGIT = 6, 5  # A search for a float in [0, 1] settles its 30 bits so many at a time.


class _Settings(NamedTuple):
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    penalty: Tensor


def sample(step: Step, capacity: int, vocabulary: int, slots: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The next token of each row, and the updates of state."""
    (rows,), keys = slots.shape, _Keys(vocabulary)

    def declare(name: State, dtype: DType, width: int = 1) -> Tensor:
        return state.declare(name, (capacity, width), dtype, exact=True)

    def read(name: State, dtype: DType, width: int = 1) -> Tensor:
        return state.rows(declare(name, dtype, width), slots)

    settings = _Settings(*(build.narrow(read(State.SETTINGS, F32, 4), 1, number, 1) for number in range(4)))
    logits, position = read(State.LOGITS, F32, vocabulary), read(State.END, I32)
    penalised = _select(elementwise("lt", logits, 0), mul(logits, settings.penalty), div(logits, settings.penalty))
    scores = _select(elementwise("eq", read(State.SEEN, _U8, vocabulary), 0), logits, penalised)
    tokens = _iota(vocabulary)
    if step is Step.AMONG_FEW:
        few = keys.greatest(keys.of(scores, tokens), min(FEW, vocabulary))
        scores, tokens = _truncated_by_rank(keys.score(few), settings), keys.token(few)
    elif step in (Step.AMONG_NUCLEUS, Step.AMONG_MANY):
        scores = _truncated_by_threshold(scores, settings, counts=step is Step.AMONG_MANY)
    if step is not Step.GREEDY:
        scores = add(scores, mul(settings.temperature, _gumbel(read(State.SEED, _U64), position, tokens)))
    token = keys.token(_reduced(keys.of(scores, tokens), "max"))
    written = (State.TOKEN, token), (State.START, position)
    updates = [state.update(declare(name, I32), x, [reshape(slots, (rows, 1)), None]) for name, x in written]
    for x in topological(updates):
        x.keep_fp32 = bool(x.inputs)
    return reshape(token, (rows,)), updates


class _Keys(NamedTuple):
    """A score and its token as one integer. The greater score has the greater key, or in a tie the lesser token."""

    vocabulary: int

    def of(self, scores: Tensor, tokens: Tensor) -> Tensor:
        high = elementwise("shl", cast(_ordered(elementwise("to_bits", scores)), I64), 32)
        return elementwise("or", high, cast(sub(self.vocabulary, tokens), I64))

    def score(self, keys: Tensor) -> Tensor:
        return elementwise("from_bits", _ordered(cast(elementwise("shr", keys, 32), I32)))

    def token(self, keys: Tensor) -> Tensor:
        return sub(self.vocabulary, cast(elementwise("and", keys, I32.limits[1]), I32))

    def greatest(self, keys: Tensor, count: int, span: int = _FAN) -> Tensor:
        """The greatest of each row, in order. They lie in the pieces, of `span` tokens, with the greatest maxima."""
        if static(keys.shape[1]) > count * _FAN:
            pieces = _pieces(keys, _FAN, "max")
            best = self.greatest(reshape(reduce(pieces, "max", [2]), pieces.shape[:2]), count, span * _FAN)
            keys = reshape(
                build.take_along(pieces, 1, _down(div(self.token(best), span))), (keys.shape[0], count * _FAN)
            )
        ranks = reshape(reduce(cast(elementwise("gt", _across(keys), _down(keys)), I32), "sum", [2]), keys.shape)
        placed = _select(elementwise("eq", _across(ranks), _down(_iota(count))), _across(keys), I64.limits[0])
        return reshape(reduce(placed, "max", [2]), (keys.shape[0], count))


def _truncated_by_rank(ranked: Tensor, settings: _Settings) -> Tensor:
    """Scores from the greatest down, with minus infinity for those that can't be drawn."""
    rank = cast(_iota(static(ranked.shape[1])), F32)
    weights = _weights(ranked, build.narrow(ranked, 1, 0, 1), settings)
    share = _select(elementwise("lt", rank, settings.top_k), settings.top_p, 0)
    before = cast(elementwise("lt", _across(rank), _down(rank)), F32)
    excess = reshape(reduce(mul(_across(weights), sub(before, _across(share))), "sum", [2]), ranked.shape)
    return _select(elementwise("lt", excess, 0), ranked, -math.inf)


def _truncated_by_threshold(scores: Tensor, settings: _Settings, *, counts: bool) -> Tensor:
    """The same for scores in any order. Unless it `counts` them, it takes no `top_k`."""
    weights = _weights(scores, _reduced(scores, "max"), settings)
    if counts:
        least = _threshold(weights, build.scalar(1, F32), settings.top_k)
        weights = _select(elementwise("ge", weights, least), weights, 0)
    least = _threshold(weights, weights, mul(settings.top_p, _reduced(weights, "sum")))
    least = _select(elementwise("lt", settings.top_p, 1), least, 0)
    return _select(elementwise("ge", weights, elementwise("max", least, 2.0**-126)), scores, -math.inf)


def _threshold(weights: Tensor, terms: Tensor, total: Tensor) -> Tensor:
    """The greatest weight such that the `terms` of all those that reach it add up to the `total`."""
    bits = build.constant([[[0]]], I32)
    for shift in range((_ROUNDS - 1) * _DIGIT, -1, -_DIGIT):
        tried = add(bits, build.constant([[digit << shift] for digit in range(2**_DIGIT)], I32))
        reached = elementwise("ge", _across(weights), elementwise("from_bits", tried))
        sums = _reduced(_select(reached, _across(terms) if terms.rank else terms, 0), "sum")
        bits = reduce(_select(elementwise("ge", sums, _down(total)), tried, 0), "max", [1])
    return elementwise("from_bits", reshape(bits, total.shape))


def _weights(scores: Tensor, greatest: Tensor, settings: _Settings) -> Tensor:
    return elementwise("exp", div(sub(scores, greatest), elementwise("max", settings.temperature, _COLDEST)))


def _gumbel(seed: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
    bits = elementwise("random_bits", seed, cast(tokens, _U64), cast(position, _U64))
    uniform = mul(add(cast(cast(elementwise("shr", bits, 64 - 23), U32), F32), 0.5), 2.0**-23)
    return elementwise("neg", elementwise("log", elementwise("neg", elementwise("log", uniform))))


def _reduced(x: Tensor, kind: ops.Combiner) -> Tensor:
    """Along the last axis, a piece at a time."""
    if static(x.shape[-1]) > _PIECE:
        partial = reduce(_pieces(x, _PIECE, kind), kind, [-1])
        x = reshape(partial, partial.shape[:-1])
    return reduce(x, kind, [-1])


def _pieces(x: Tensor, size: int, kind: ops.Combiner) -> Tensor:
    *outer, length = x.shape
    padded = build.pad_axis(x, -1, 0, -static(length) % size, ops.neutral(kind, x.dtype))
    return reshape(padded, (*outer, ceil_div(length, size), size))


def _ordered(bits: Tensor) -> Tensor:
    """The bits of floats as integers that sort as those do, or the reverse."""
    return elementwise("xor", bits, elementwise("and", elementwise("shr", bits, 31), I32.limits[1]))


def _iota(count: int) -> Tensor:
    return reshape(build.make(ops.Iota(), [], [count], I32), (1, count))


def _across(x: Tensor) -> Tensor:
    return reshape(x, (x.shape[0], 1, x.shape[1]))


def _down(x: Tensor) -> Tensor:
    return reshape(x, (*x.shape, 1))


def _select(condition: Tensor, then: Tensor, otherwise: Tensor | float) -> Tensor:
    return elementwise("select", condition, then, otherwise)
