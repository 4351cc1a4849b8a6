"""Selects CUDA's quick conversions between floats and 8-bit numbers.

A C cast or `rintf` runs at an eighth of the rate of arithmetic, which would bound a quantised epilogue.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trivet.compiler.codegen.ptx import INLINE, MMA_TYPES, pure_asm
from trivet.compiler.ir import BOOL, F32, TRUE, Apply, Buffer, Const, DType, Expr, Load, Var, narrow
from trivet.compiler.ir import kernel as k
from trivet.compiler.ir.affine import alignment
from trivet.compiler.ir.simplify import clamp, maximum, minimum
from trivet.compiler.ir.traverse import rewrite, walk
from trivet.targets import Target

_PER_WORD = 4
_SHIFTER = 1.5 * 2**23  # Adding it rounds a float of up to 2^22 to an integer.
_SMALL = 1 << 16


def _integer_helpers(dtype: DType) -> dict[str, str]:
    """ptxas makes one instruction of two `cvt.rni` and a `cvt.pack`. A byte is widened as the fraction of 2^23."""
    kind, offset = MMA_TYPES[dtype], -dtype.limits[0]
    pair = f"cvt.pack.sat.{kind}.s32.b32"
    return {
        f"pack_pair_{kind}": pure_asm(f"pack_pair_{kind}", pair, "unsigned", high="int", low="int", rest="unsigned"),
        f"pack_{kind}": f"""\
{INLINE} void pack_{kind}(void *to, const float *x) {{
  const unsigned upper = pack_pair_{kind}(nearest_int(x[3]), nearest_int(x[2]), 0);
  *(unsigned *)to = pack_pair_{kind}(nearest_int(x[1]), nearest_int(x[0]), upper);
}}""",
        f"unpack_{kind}": f"""\
{INLINE} void unpack_{kind}(float *to, const void *from) {{
  const unsigned word = *(const unsigned *)from ^ {offset * 0x01010101:#x}u;
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = bits_to_float(permute_bytes(word, 0x4b000000, 0x7440 + i)) - {2**23 + offset}.f;
}}""",
    }


def _fp8_helpers(dtype: DType) -> dict[str, str]:
    """The instructions convert two at a time."""
    kind, pair = MMA_TYPES[dtype], "unsigned short"
    unpack = f"unpack_pair_{kind}"
    narrowing, widening = f"cvt.rn.satfinite.{kind}x2.f32", f"cvt.rn.f16x2.{kind}x2"
    return {
        f"pack_pair_{kind}": pure_asm(f"pack_pair_{kind}", narrowing, pair, high="float", low="float"),
        unpack: pure_asm(unpack, widening, "unsigned", pair=pair),
        f"saturate_{kind}": f"{INLINE} unsigned char saturate_{kind}(float x) {{ return pack_pair_{kind}(0, x); }}",
        f"widen_{kind}": f"{INLINE} float widen_{kind}(unsigned char x) {{ return half_to_float({unpack}(x)); }}",
        f"pack_{kind}": f"""\
{INLINE} void pack_{kind}(void *to, const float *x) {{
  const unsigned short low = pack_pair_{kind}(x[1], x[0]), high = pack_pair_{kind}(x[3], x[2]);
  asm("mov.b32 %0, {{%1, %2}};" : "=r"(*(unsigned *)to) : "h"(low), "h"(high));
}}""",
        f"unpack_{kind}": f"""\
{INLINE} void unpack_{kind}(float *to, const void *from) {{
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = half_to_float({unpack}(*(const unsigned *)from >> i / 2 * 16) >> i % 2 * 16);
}}""",
    }


HELPERS = {
    "nearest_int": pure_asm("nearest_int", "cvt.rni.s32.f32", "int", x="float"),
    "nearest_u8": pure_asm("nearest_u8", "cvt.rni.sat.u8.f32", "int", x="float"),
    "permute_bytes": pure_asm("permute_bytes", "prmt.b32", "unsigned", low="unsigned", high="unsigned", picks="int"),
    "add_unfused": pure_asm("add_unfused", "add.rn.f32", "float", a="float", b="float"),
    **_integer_helpers(DType.I8),
    **_integer_helpers(DType.U8),
    "round_u8": f"{INLINE} float round_u8(float x) {{ return nearest_u8(x); }}",
    **_fp8_helpers(DType.E4M3),
    **_fp8_helpers(DType.E5M2),
}


@dataclass(frozen=True)
class ConvertWord(k.Statement):
    """Widen the four bytes of a register to floats, or round four floats to nearest and saturate them into one."""

    place: Load
    source: Load

    @property
    def helper(self) -> str:
        widens = self.place.dtype is F32
        return f"unpack_{MMA_TYPES[self.source.dtype]}" if widens else f"pack_{MMA_TYPES[self.place.dtype]}"


def select_scalar(node: Expr, target: Target) -> Expr:
    """The node itself, or one that calls a helper in its place."""
    match node:
        case Apply("cast", (x,)) if x.dtype.is_narrow and _converts(target, x.dtype):
            return Apply(f"widen_{MMA_TYPES[x.dtype]}", (x,), F32)
        case Apply("cast") if node.dtype.is_narrow and _converts(target, node.dtype):
            if (unclamped := narrow.saturated(node)) is not None:
                return Apply(f"saturate_{MMA_TYPES[node.dtype]}", (unclamped,), node.dtype)
        case Apply("min") if parts := _quantising(node):
            x, zero, least, most = parts
            return clamp(_rounded(x, zero), least, most)
    return node


def select_vectors(kernel: k.Kernel, target: Target) -> k.Kernel:
    """Move the conversions of bytes out of vector loops, and make them a word at a time."""
    if all(node.dtype is BOOL or node.dtype.itemsize > 1 for node in walk(kernel.expressions())):
        return kernel
    selector = _VectorSelector(target, list(kernel.private))
    body = tuple(selector.statements(kernel.body))
    return replace(kernel, body=body, private=tuple(selector.private))


@dataclass
class _VectorSelector:
    target: Target
    private: list[Buffer]

    def statements(self, body: Sequence[k.Statement]) -> Iterator[k.Statement]:
        for statement in body:
            match statement:
                case k.For(_, Const(count), "vector", inner) if count % _PER_WORD == 0 and (stores := _stores(inner)):
                    yield from self._loop(statement, stores)
                case k.For() | k.If():
                    yield replace(statement, body=list(self.statements(statement.body)))
                case k.Store(place, value) if _converts(self.target, DType.U8):
                    yield k.Store(place, rewrite(value, _round_trip))
                case _:
                    yield statement

    def _loop(self, loop: k.For, stores: Sequence[k.Store]) -> list[k.Statement]:
        """Each conversion goes before the loop, with what it converts, unless that reads what the loop writes."""
        elem, written = loop.var, {store.place.buffer for store in stores}
        before: list[k.Statement] = []

        def convert(place: Load, source: Load) -> Load:
            for start in range(0, elem.capacity, _PER_WORD):
                before.append(ConvertWord(*(x.buffer[x.index - elem + start] for x in (place, source))))
            return place

        def can_move(node: Expr) -> bool:
            return elem in node.free and not any(isinstance(x, Load) and x.buffer in written for x in walk([node]))

        @functools.cache
        def moved(node: Expr) -> Expr:
            match node:
                case Apply("cast", (Load() as code,)) if node.dtype is F32 and self._is_words(code, elem):
                    return convert(self._vector(F32, elem), code) if can_move(code) else node
                case Apply("cast") if _converts(self.target, node.dtype):
                    if (number := _before_packing(node)) is not None and can_move(number):
                        numbers = self._vector(F32, elem)
                        before.append(replace(loop, body=[k.Store(numbers, number)]))
                        return convert(self._vector(node.dtype, elem), numbers)
            return node

        body: list[k.Statement] = [k.Store(store.place, rewrite(store.value, moved)) for store in stores]
        return [*before, replace(loop, body=body)]

    def _vector(self, dtype: DType, elem: Var) -> Load:
        self.private.append(Buffer(f"converted_{len(self.private)}", dtype, elem.capacity, "private"))
        return self.private[-1][elem]

    def _is_words(self, access: Load, elem: Var) -> bool:
        """Whether a vector is bytes that can be converted, and fills whole registers."""
        start, plain = access.index - elem, access.guard is TRUE and access.buffer.space == "private"
        aligned = elem not in start.free and alignment(start) % _PER_WORD == 0
        return plain and aligned and _converts(self.target, access.dtype)


def _round_trip(node: Expr) -> Expr:
    """A float that is quantised and widened again by itself, as attention's scores are, takes two instructions."""
    match node:
        case Apply("cast", (code,)) if node.dtype is F32 and code.dtype is DType.U8:
            if (number := _before_packing(code)) is not None:
                return Apply("round_u8", (number,), F32)
    return node


def _stores(body: Sequence[k.Statement]) -> list[k.Store]:
    """The statements, if all are stores."""
    stores = [statement for statement in body if isinstance(statement, k.Store)]
    return stores if len(stores) == len(body) else []


def _converts(target: Target, dtype: DType) -> bool:
    """`cvt` has a type where `mma` does."""
    return dtype.itemsize == 1 and target.unit_for_pair(dtype.value, dtype.value) is not None


def _quantising(node: Expr) -> tuple[Expr, Expr, float, float] | None:
    """The parts of `clamp(round(x) + zero, least, most)`, if the last three are small integers."""
    match node:
        case Apply("min", (Apply("max", (code, Const() as least)), Const() as most)) if node.dtype is F32:
            match code:
                case Apply("round", (x,)):
                    zero: Expr = Const(0, F32)
                case Apply("add", (Apply("round", (x,)), zero)):
                    pass
                case _:
                    return None
            return (x, zero, least.value, most.value) if all(map(_is_small_integer, (zero, least, most))) else None
    return None


def _is_small_integer(x: Expr) -> bool:
    match x:
        case Const(value):
            return abs(value) <= _SMALL and value == int(value)
        case Apply("cast", (whole,)):
            return not whole.dtype.is_float and max(-whole.lo, whole.hi) <= _SMALL
    return False


def _rounded(x: Expr, zero: Expr) -> Expr:
    """`round(x) + zero`, or some large number where that is large. Fused with a product, it would break ties anew."""
    return Apply("add_unfused", (x, Const(_SHIFTER, F32)), F32) - (_SHIFTER - zero)


def _before_packing(code: Expr) -> Expr | None:
    """The float that gives this 8-bit code when it is rounded and saturated."""
    if code.dtype.is_float:
        return narrow.saturated(code)
    if not (isinstance(code, Apply) and code.op == "cast" and (parts := _quantising(code.args[0]))):
        return None
    (x, zero, least, most), (lowest, highest) = parts, code.dtype.limits
    if least < lowest or most > highest:
        return None
    x = x if zero is Const(0, F32) else _rounded(x, zero)
    x = x if least == lowest else maximum(x, least)
    return x if most == highest else minimum(x, most)
