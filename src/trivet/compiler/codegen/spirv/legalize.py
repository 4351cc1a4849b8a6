"""Type legalisation: lower a kernel to 32-bit words, the one size that every Vulkan device can store and compute with.

Each buffer becomes an array of words. A 64-bit integer becomes two. A smaller number is widened while it is computed
with, and shares a word with its neighbours in memory; a half is only its bits until it is converted. A double is two
words in memory, but whole in a register, which not every device allows.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from trivet.compiler.codegen.spirv import int64
from trivet.compiler.codegen.spirv.int64 import Int64
from trivet.compiler.ir import ceil_div, elementary, narrow
from trivet.compiler.ir import kernel as k
from trivet.compiler.ir.dtypes import BF16, BOOL, F16, F32, F64, I32, INDEX, U32, DType
from trivet.compiler.ir.expr import Apply, Buffer, Const, Expr, Load, Var
from trivet.compiler.ir.mathlib import is_nan
from trivet.compiler.ir.simplify import apply, bitcast, select
from trivet.compiler.ir.traverse import rebuild, rewrite, walk
from trivet.errors import UnsupportedError

_Words = tuple[Expr, ...]

_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "log": elementary.log,
    "pow": elementary.power,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "rcp": lambda x: 1 / x,
}
"""Vulkan leaves its own versions of the first four too imprecise, or undefined for some operands."""
_ONLY_IN_FP32 = ("exp", "exp2", "log", "pow", "sin", "cos")


@dataclass(frozen=True)
class StoreBits(k.Store):
    """Store the bits of `value` that `mask` picks, while other threads may store the rest of the word."""

    mask: Expr


def legalize(kernel: k.Kernel) -> k.Kernel:
    return replace(
        kernel,
        parameters=tuple(map(_in_words, kernel.parameters)),
        private=tuple(map(_in_words, kernel.private)),
        shared={_in_words(buffer): offset for buffer, offset in kernel.shared.items()},
        body=tuple(_TypeLegalizer().statements(kernel.body)),
    )


def _in_words(buffer: Buffer) -> Buffer:
    if buffer.fragment or (buffer.dtype is F32 and buffer.space == "private"):
        return buffer
    return replace(buffer, dtype=U32, size=ceil_div(buffer.nbytes, 4))


def _register_type(dtype: DType) -> DType:
    """The type of the register that holds a value of this type, or each word of a 64-bit integer."""
    return dtype if dtype in (BOOL, INDEX, I32, F32, F64) else I32 if dtype in (DType.I8, DType.I16) else U32


def _is_int64(dtype: DType) -> bool:
    return dtype in (DType.I64, DType.U64)


def _wrap(x: Expr, dtype: DType) -> Expr:
    """Wrap a word around to the range of a narrower type, by sign or zero extension."""
    spare = 32 - 8 * dtype.itemsize
    if spare <= 0 or dtype is BOOL:
        return x
    return x << spare >> spare if x.dtype is I32 else x & (0xFFFFFFFF >> spare)


def _reinterpret(word: Expr, dtype: DType) -> Expr:
    """The same bits as another register type. A boolean converts to or from 0 and 1."""
    return bitcast(word, dtype) if word.dtype is not dtype and F32 in (word.dtype, dtype) else word.to(dtype)


def _to_half(x: Expr) -> Expr:
    """Round to fp16's precision first: some drivers would otherwise round towards zero, and the bias adds up."""
    bits = bitcast(x, U32)
    rounded = bitcast((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000, F32)
    return Apply("pack_half", (select(is_nan(x) | (abs(x) < 2.0**-14), x, rounded),), U32)


def _to_bfloat(x: Expr) -> Expr:
    bits = bitcast(x, U32)
    return select(is_nan(x), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


class _TypeLegalizer:
    def __init__(self) -> None:
        self._done: dict[Expr, _Words] = {}
        self._ids = itertools.count()

    def statements(self, body: Sequence[k.Statement]) -> Iterator[k.Statement]:
        for statement in body:
            match statement:
                case k.Let(var, value) | k.Shuffle(var, value):
                    for name, word in zip(self._variables(var), self._words(value), strict=True):
                        yield replace(statement, var=name, value=word)
                case k.Store(place, value):
                    yield from self._store(place, self._words(value))
                case k.Copy(place, source, count) if count * place.dtype.itemsize >= 4:
                    yield k.Copy(self._first_word(place), self._first_word(source), count * place.dtype.itemsize // 4)
                case k.Copy(place, source, count):
                    for i in range(count):
                        to, origin = (Load(x.buffer, x.index + i, x.guard) for x in (place, source))
                        yield from self._store(to, self._words(origin))
                case k.If(condition, inner):
                    yield k.If(self._words(condition)[0], list(self.statements(inner)))
                case k.For(var, count, kind, inner):
                    yield k.For(var, self._words(count)[0], kind, list(self.statements(inner)))
                case k.AtomicIncrement(var, counter):
                    yield k.AtomicIncrement(var, self._first_word(counter))
                case k.Mma(unit, c, a, b) if not unit.instruction:  # Each lane's own dot product of bytes.
                    total, *rows = map(self._first_word, (c, a, b))
                    words = (tuple(row.buffer[row.index + i] for row in rows) for i in range(unit.k // 4))
                    yield k.Store(total, sum((Apply("dot", pair, U32) for pair in words), start=total))
                case k.MoveFragment(place, source, stride, transposed):
                    to, origin = (x if x.buffer.fragment else self._first_word(x) for x in (place, source))
                    yield k.MoveFragment(to, origin, stride * place.dtype.itemsize // 4, transposed)
                case _:
                    yield statement

    def _first_word(self, access: Load) -> Load:
        (index,), (guard,) = map(self._words, access.args)
        return Load(_in_words(access.buffer), index * access.dtype.itemsize // 4, guard)

    def _shift(self, access: Load) -> Expr:
        """The bit at which an 8- or 16-bit element starts in its word."""
        (index,) = self._words(access.index)
        return (index * access.dtype.itemsize % 4 * 8).to(U32)

    def _store(self, place: Load, words: _Words) -> Iterator[k.Statement]:
        first = self._first_word(place)
        if place.dtype is F64:
            words = Apply("low_word", words, U32), Apply("high_word", words, U32)
        if place.dtype.itemsize >= 4:
            if len(words) > 1:  # The second word may be computed from the first one's old value.
                names = [Var(f"stored{next(self._ids)}", dtype=U32) for _ in words]
                yield from map(k.Let, names, words)
                words = tuple(names)
            for i, word in enumerate(words):
                yield k.Store(Load(first.buffer, first.index + i, first.guard), _reinterpret(word, first.dtype))
            return
        mask = Const(256**place.dtype.itemsize - 1, U32) << self._shift(place)
        bits = (words[0].to(U32) << self._shift(place)) & mask
        yield k.Store(first, first & ~mask | bits) if place.buffer.space == "private" else StoreBits(first, bits, mask)

    @staticmethod
    def _variables(var: Var) -> list[Var]:
        if var.dtype is INDEX:
            return [var]
        suffixes = ("_low", "_high") if _is_int64(var.dtype) else ("",)
        return [Var(var.name + suffix, dtype=_register_type(var.dtype), depth=var.depth) for suffix in suffixes]

    def _words(self, root: Expr) -> _Words:
        if root not in self._done:
            expanded = rewrite(root, _expand)
            for node in walk([expanded], lambda node: node not in self._done):
                if node not in self._done:
                    self._done[node] = self._lower(node, [self._done[arg] for arg in node.args])
            self._done[root] = self._done[expanded]
        return self._done[root]

    def _lower(self, node: Expr, args: list[_Words]) -> _Words:
        register = _register_type(node.dtype)
        match node:
            case Var():
                return tuple(self._variables(node))
            case Const(value) if _is_int64(node.dtype):
                return int64.constant(int(value))
            case Const(value) if node.dtype.is_half or node.dtype.is_narrow:
                return (Const(narrow.code_of(value, node.dtype), register),)
            case Const(value):
                return (Const(value, register),)
            case Load():
                first = self._first_word(node)
                if _is_int64(node.dtype) or node.dtype is F64:
                    pair = first, Load(first.buffer, first.index + 1, first.guard)
                    return (Apply("pack_double", pair, F64),) if node.dtype is F64 else pair
                if node.dtype.itemsize == 4:
                    return (_reinterpret(first, register),)
                word = first >> self._shift(node)
                return ((word & 0xFF).to(BOOL) if node.dtype is BOOL else _wrap(word.to(register), node.dtype),)
            case Apply("cast", (operand,)):
                return _cast(node, operand.dtype, args[0])
            case Apply("bitcast") if node.dtype.itemsize < 4:
                return (_wrap(args[0][0].to(register), node.dtype),)
            case Apply("select"):
                return tuple(map(functools.partial(select, *args[0]), *args[1:]))
            case Apply(op, (operand, *_)) if _is_int64(operand.dtype):
                return int64.primitive(op, [Int64(*words) for words in args], signed=operand.dtype is DType.I64)
            case Apply("max" | "min" as op) if node.dtype is BOOL:
                return (apply("or" if op == "max" else "and", *args[0], *args[1]),)
        return (_wrap(rebuild(node, tuple(word for (word,) in args)), node.dtype),)


def _expand(node: Expr) -> Expr:
    if not isinstance(node, Apply):
        return node
    if node.dtype is F64 and node.op in _ONLY_IN_FP32:
        raise UnsupportedError(
            f"The model needs `{node.op}` in float64, which Vulkan lacks. "
            "Cast that operator's inputs to float32, or use the device 'cpu'."
        )
    if (node.op, node.dtype) == ("div", F32):
        return elementary.divide(*node.args)
    return _EXPANSIONS[node.op](*node.args) if node.op in _EXPANSIONS else narrow.expand(node)


def _cast(node: Expr, old: DType, words: _Words) -> _Words:
    new = node.dtype
    if _is_int64(old):
        if _is_int64(new):
            return words
        x = int64.to_float(Int64(*words), new, signed=old is DType.I64) if new.is_float else words[0]
    elif old is BF16:
        x = bitcast(words[0] << 16, F32)
    else:
        x = Apply("unpack_half", words, F32) if old is F16 else words[0]
    if _is_int64(new):
        return int64.extend(x)
    if new.is_half:
        return ((_to_half if new is F16 else _to_bfloat)(x.to(F32)),)
    if new is INDEX:  # Keep the bounds, which were proved before the value was split into words.
        return (Apply("cast", (x,), INDEX, (node.lo, node.hi)),)
    return (_wrap(x.to(_register_type(new)), new),)
