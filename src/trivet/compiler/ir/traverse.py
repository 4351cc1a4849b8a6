"""Walking, rewriting and evaluating expressions. Nothing here recurses, so depth is no limit."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from trivet.compiler.ir import affine, semantics
from trivet.compiler.ir.dtypes import INDEX, DType
from trivet.compiler.ir.expr import FALSE, TRUE, ZERO, Apply, Assert, Buffer, Const, Expr, Load, Sum, Symbol, Var
from trivet.compiler.ir.semantics import Array
from trivet.compiler.ir.simplify import apply, bitcast, cast, select

_Node = TypeVar("_Node")


def postorder(roots: Iterable[_Node], children: Callable[[_Node], Sequence[_Node]]) -> list[_Node]:
    """Each node of an acyclic graph once, after its children."""
    seen: set[_Node] = set()
    order: list[_Node] = []
    path: list[tuple[_Node, Iterator[_Node]]] = []  # Each ancestor, and its siblings that are still to come.
    siblings = iter(roots)
    while True:
        for node in siblings:
            if node not in seen:
                seen.add(node)
                if below := children(node):
                    path.append((node, siblings))
                    siblings = iter(below)
                    break
                order.append(node)
        else:
            if not path:
                return order
            node, siblings = path.pop()
            order.append(node)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each node once, operands first. The operands of a node that `enter` refuses are left out."""
    if enter is None:
        return postorder(roots, operator.attrgetter("args"))
    return postorder(roots, lambda node: node.args if node.args and enter(node) else ())


def loads(*roots: Expr) -> list[Load]:
    """The loads whose values the roots use, as opposed to those that only give another load its address."""
    return [node for node in walk(roots, lambda node: not isinstance(node, Load)) if isinstance(node, Load)]


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """`node` with other operands, simplified again."""
    if args == node.args:
        return node
    match node:
        case Sum():
            return affine.combine(zip(args, node.coefficients, strict=True), node.constant)
        case Load(buffer):
            return Load(buffer, *args)
        case Assert(site=site):
            return args[0] if args[1] is FALSE else Assert(args[0], args[1], args[2], site)
        case Apply("cast"):
            return cast(args[0], node.dtype)
        case Apply("bitcast"):
            return bitcast(args[0], node.dtype)
        case Apply(op):
            return apply(op, *args)
    raise AssertionError(node)


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, from the leaves up."""
    done: dict[Expr, Expr] = {}
    for node in walk([root]):
        done[node] = rule(rebuild(node, tuple(done[arg] for arg in node.args)))
    return done[root]


def substitute(root: Expr, replacements: Mapping[Var, Expr] | Mapping[Expr, Expr]) -> Expr:
    """Replace variables or whole subexpressions, all at once, and simplify again."""
    done: dict[Expr, Expr] = dict(replacements.items())
    variables = frozenset(done) if all(isinstance(key, Var) for key in done) else None

    def affected(node: Expr) -> bool:
        return node not in done and (variables is None or not variables.isdisjoint(node.free))

    for node in walk([root], affected):
        if affected(node):
            done[node] = rebuild(node, tuple(done.get(arg, arg) for arg in node.args))
    return done.get(root, root)


def extents_in(*roots: Expr) -> list[Expr]:
    """The largest indices in these expressions that are extents, apart from constants."""

    def is_whole(node: Expr) -> bool:
        return node.is_extent and node.dtype is INDEX

    return [node for node in walk(roots, lambda x: not is_whole(x)) if is_whole(node) and not isinstance(node, Const)]


def at_capacity(root: Expr) -> Expr:
    extents: dict[Expr, Expr] = {extent: Const(extent.hi) for extent in extents_in(root)}
    return substitute(root, extents) if extents else root


def stride(index: Expr, along: Var) -> int | None:
    """How far an index moves as `along` goes from 0 to 1, with any extent at its capacity.

    It is None if `along` has only one value, or if the step depends on data.
    """
    start = at_capacity(substitute(index, dict.fromkeys(index.free - {along}, ZERO)))
    step = substitute(start, {along: Const(1)}) - substitute(start, {along: ZERO})
    return step.lo if isinstance(step, Const) and along.capacity > 1 else None


def guarded(value: Expr, condition: Expr) -> Expr:
    """`value`, reading no memory and asserting nothing where `condition` is false. It is undefined there."""
    if condition is TRUE:
        return value

    def guard(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer.space not in ("shared", "private"):
            return Load(node.buffer, node.index, node.guard & condition)
        if isinstance(node, Assert):
            return rebuild(node, (node.value, node.violated & condition, node.evidence))
        return node

    return rewrite(value, guard)


def masked(value: Expr, condition: Expr, fill: float = 0) -> Expr:
    """`value` where `condition` holds; elsewhere `fill`, and no memory is read."""
    if condition is FALSE:
        return Const(fill, value.dtype)
    core = value = guarded(value, condition)
    while isinstance(core, Apply) and core.op == "cast":
        core = core.args[0]
    has_zero = core.dtype is not DType.E8M0
    if fill == 0 and has_zero and isinstance(core, Load) and core.buffer.read_only:
        return value  # Still a plain load, which `cp.async` can perform.
    return select(condition, value, fill)


def evaluate(root: Expr, variables: Mapping[Any, Array], buffers: Mapping[Buffer, Array] | None = None) -> Array:
    """Compute an expression with NumPy. Variables and symbols are arrays that broadcast together; buffers are flat."""
    nodes = walk([root])
    last_use = {arg: node for node in nodes for arg in node.args}
    values: dict[Expr, Array] = {}
    for node in nodes:
        args = [values[arg] for arg in node.args]
        match node:
            case Const(value):
                values[node] = np.array(value, node.dtype.numpy)
            case Var() | Symbol():
                values[node] = np.asarray(variables[node], node.dtype.numpy)
            case Sum():
                values[node] = np.asarray(sum(map(np.multiply, args, node.coefficients), node.constant))
            case Load(buffer):
                index, guard = args
                found = (buffers or {})[buffer][np.where(guard, index, 0)]
                values[node] = np.where(guard, found, np.zeros((), node.dtype.numpy))
            case Apply(op):
                values[node] = semantics.compute(op, args, node.dtype)
        for arg in set(node.args):
            if last_use[arg] is node:
                del values[arg]
    return values[root]
