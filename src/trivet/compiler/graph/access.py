"""How a matmul could load a view, judged by the address of its elements in what will be stored."""

from enum import Enum, auto
from functools import partial

from trivet.compiler.graph import ops
from trivet.compiler.graph.layout import Layouts
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import TRUE, Buffer, Expr, Index, Load, Var, as_size, ceil_div, coordinates, divides, flatten
from trivet.compiler.ir.affine import alignment, strides_of

LONGEST_CHAIN = 24
"""Of ops that are followed back. Fusion stores something in any longer one."""


class Access(Enum):
    """The best way to load an operand."""

    STRIDED = auto()
    VECTORS = auto()
    ELEMENTS = auto()


def access_of(x: Tensor, batch_axes: int, layouts: Layouts, vector: int) -> Access:
    """Any function of the batch axes can pick a matrix. Each other axis needs a stride of its own."""
    *_, last = index = coordinates(x.shape)
    if not isinstance(load := _element(layouts, x, index), Load):
        return Access.ELEMENTS
    strides, offset = strides_of(load.index)
    contiguous = as_size(strides.pop(last, 0)) == 1
    aligned = divides(vector, offset) and all(divides(vector, stride) for stride in strides.values())
    linear = all(isinstance(atom, Var) or atom.free <= set(index[:batch_axes]) for atom in strides)
    if contiguous and aligned and linear and load.guard is TRUE:
        return Access.STRIDED
    vectors = (_has_vectors(x, axis, layouts, vector) for axis in (x.rank - 1, x.rank - 2))
    return Access.VECTORS if any(vectors) else Access.ELEMENTS


def _has_vectors(x: Tensor, axis: int, layouts: Layouts, vector: int) -> bool:
    """Whether whole, aligned vectors lie along an axis."""
    index: list[Expr] = [*coordinates(x.shape)]
    elem = Var("elem", vector, depth=x.rank)
    index[axis] = Var("vector", ceil_div(x.shape[axis], vector), depth=axis) * vector + elem
    load = _element(layouts, x, tuple(index))
    if not isinstance(load, Load) or elem in (start := load.index - elem).free | load.guard.free:
        return False
    return alignment(start) % vector == 0


def _element(layouts: Layouts, x: Tensor, index: Index, depth: int = 0) -> Expr:
    if isinstance(x.op, ops.View) and depth < LONGEST_CHAIN:
        return x.op.element(x, index, partial(_element, layouts, depth=depth + 1))
    order = layouts[x].order
    address = flatten([index[axis] for axis in order], [x.shape[axis] for axis in order])
    return Buffer("base", x.dtype.arithmetic, x.capacity, "input")[address]
