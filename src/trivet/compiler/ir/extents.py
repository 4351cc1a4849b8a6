"""Lowering extents to loads. The host works each one out once for a run, and no thread repeats that arithmetic.

An extent of a measure that stays on the device is the exception: a kernel computes that before anything else.
"""

from dataclasses import replace

from trivet.compiler.ir.dtypes import I64, INDEX, U32, DType
from trivet.compiler.ir.expr import Apply, Buffer, Const, Expr, Sum, Symbol, Var
from trivet.compiler.ir.kernel import GridDependencyWait, If, Kernel, Let, Statement, map_expressions, statements
from trivet.compiler.ir.measures import STATUS, computed, word_of, words_for
from trivet.compiler.ir.simplify import apply, maximum
from trivet.compiler.ir.sizes import symbols_in
from trivet.compiler.ir.traverse import at_capacity, extents_in, rebuild, walk

_NARROW = 2**31


def lower_extents(kernel: Kernel) -> Kernel:
    """The kernel without symbols. If it had any, its last parameter now holds its `extents`, which it loads first."""
    roots = kernel.expressions()
    if measures := _on_device(*roots, kernel.group.size):
        block = Buffer("measures", I64, words_for(measures), "measures")
        live = block[STATUS].equals(0) & (kernel.group < kernel.group.size)  # Its grid may be that of the capacities.
        kernel = replace(kernel, parameters=(*kernel.parameters, block), body=(If(live, list(kernel.body)),))
        roots.append(live)
    if not extents_in(*roots):
        return replace(kernel, largest_index=_largest_index(roots))
    # Bounds alone would take a quotient by a small extent for a factor of a product with a large one.
    largest = max(_largest_index([at_capacity(root) for root in set(roots)]), *(x.size for x in kernel.parameters))
    lowering = _ExtentLowering(narrow=largest < _NARROW)
    body = [map_expressions(statement, lowering.lower) for statement in kernel.body]
    if measures:
        waits = [GridDependencyWait()] * (GridDependencyWait() in statements(body))
        body = [*waits, *lowering.compute(measures, block), *body]
    words = Buffer("extents", I64, len(lowering.loaded), "extents")
    loads = (Let(var, words[number].to(var.dtype)) for number, var in enumerate(lowering.loaded.values()))
    return replace(
        kernel,
        parameters=(*kernel.parameters, words),
        body=(*loads, *body),
        extents=tuple(extent for extent, _ in lowering.loaded),
        measures=tuple(measures),
        largest_index=largest,
    )


def _on_device(*sizes: int | Expr) -> list[Symbol]:
    return [symbol for symbol in symbols_in(*sizes) if symbol.source == "device"]


def _largest_index(roots: list[Expr]) -> int:
    def magnitude(node: Expr) -> int:
        if isinstance(node, Sum):
            terms = zip(node.args, node.coefficients, strict=True)
            return abs(node.constant) + sum(abs(coefficient) * magnitude(atom) for atom, coefficient in terms)
        return max(-node.lo, node.hi)

    return max((magnitude(node) for node in walk(roots) if node.dtype is INDEX), default=0)


class _ExtentLowering:
    def __init__(self, *, narrow: bool) -> None:
        self.loaded: dict[tuple[Expr, DType], Var] = {}
        self._computed: dict[Expr, Var] = {}
        self._narrow = narrow
        self._done: dict[Expr, Expr] = {}

    def lower(self, root: Expr) -> Expr:
        done = self._done
        if root not in done:
            for node in walk([root], lambda node: node not in done and not _is_extent(node)):
                if node in done:
                    continue
                match node:
                    case _ if _is_extent(node):  # Only its load is left to do, and that only if it is used.
                        continue
                    case Apply("floordiv" | "mod" as op, (x, divisor)) if _is_extent(divisor):
                        done[node] = self._divide(op, self._operand(x), divisor)
                    case _:
                        done[node] = rebuild(node, tuple(map(self._operand, node.args)))
        return self._operand(root)

    def compute(self, measures: list[Symbol], block: Buffer) -> list[Statement]:
        """Define the extents of these measures. The host says where each lies, so that kernels can be shared."""
        words = {x: Var(f"measure{number}", dtype=I64, depth=-1) for number, x in enumerate(measures)}
        lets = [Let(var, block[self._load(Const(word_of(x)), INDEX)]) for x, var in words.items()]
        values = {var: self.lower(computed(extent, words.get)) for extent, var in self._computed.items()}
        return [*lets, *(Let(var, value.to(INDEX)) for var, value in values.items())]

    def _operand(self, node: Expr) -> Expr:
        if not _is_extent(node):
            return self._done[node]
        least = min(node.lo, 0) if node.lo > -_NARROW else None
        return self._load(node, INDEX) if least is None else self._load(node - least, INDEX) + least

    def _load(self, extent: Expr, dtype: DType) -> Var:
        size = extent.hi + 1 if dtype is INDEX and extent.lo >= 0 and not isinstance(extent, Const) else None
        if _on_device(extent):
            return self._computed.setdefault(extent, Var(f"measured{len(self._computed)}", size, depth=-1))
        return self.loaded.setdefault((extent, dtype), Var(f"extent{len(self.loaded)}", size, dtype, depth=-1))

    def _divide(self, op: str, x: Expr, divisor: Expr) -> Expr:
        """Granlund and Montgomery's division by an invariant integer: one multiplication and one shift."""
        bounds = 0, max(x.hi, 0) if op == "floordiv" else divisor.hi - 1
        if not self._narrow or _on_device(divisor):
            a, b = (each.to(U32 if self._narrow else I64) for each in (x, maximum(self._operand(divisor), 1)))
            result = apply("div" if op == "floordiv" else "rem", a, b)
            return Apply("cast", (result,), INDEX, bounds)
        positive = maximum(divisor, 1)
        shift = Apply("bit_length", (positive - 1,), INDEX, (0, 31))
        magic = Apply("floordiv", (Apply("shl", (Const(_NARROW), shift), INDEX) + positive - 1, positive), INDEX)
        wide = (x.to(U32) * 2).to(DType.U64) * self._load(magic, U32).to(DType.U64)
        result = (wide >> 32).to(U32) >> self._load(shift, U32)
        if op == "mod":
            result = x.to(U32) - result * self._operand(divisor).to(U32)
        return Apply("cast", (result,), INDEX, bounds)


def _is_extent(node: Expr) -> bool:
    return node.is_extent and node.dtype is INDEX and not isinstance(node, Const)
