"""How a CPU's loops meet the end of an axis that their blocks don't divide."""

from trivet.compiler.ir import TRUE, Expr, Size, Var, as_expr, capacity, divides, is_static, minimum, static
from trivet.compiler.ir.builder import Builder


def trimmed(b: Builder, extent: Size, first: Expr, block: int, *, may_be_empty: bool = False) -> Size:
    """How much of the block that starts at `first` lies within the extent. It may start at the end only if told so."""
    if divides(block, extent) and not may_be_empty:
        return block
    return b.let("count", minimum(extent - first, block), block + 1)


def clamped(b: Builder, index: Expr, count: Size) -> Expr:
    """The index, or the last that there is."""
    if is_static(count) and index.hi < static(count):
        return index
    return b.let("index", minimum(index, count - 1), capacity(count))


def vector_along(b: Builder, number: Expr, elem: Var, extent: Size) -> tuple[Expr, Expr]:
    """The position of an element of an axis's vector of that number, and whether there is one.

    The last vector overlaps the one before it, if the axis is sure to be that long. Then no access needs a mask, and
    a few elements are stored twice with the same value.
    """
    width = elem.capacity
    if divides(width, extent):
        return b.let("vector", number, extent // width) * width + elem, TRUE
    if as_expr(extent).lo >= width:
        return b.let("start", minimum(number * width, extent - width), capacity(extent) - width + 1) + elem, TRUE
    position = b.let("position", number * width, capacity(extent)) + elem
    return position, position < extent
