"""Lowering `Assert` expressions to conditional stores of fault words.

Until then an assertion travels inside the value that it is about, so it fuses wherever that value does, and no template
knows of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from trivet.ir.dtypes import BOOL, I32
from trivet.ir.expr import Apply, Assert, Buffer, Const, Expr, Load
from trivet.ir.indexing import all_of
from trivet.ir.kernel import For, If, Kernel, Statement, Store, expressions, statements
from trivet.ir.traverse import rewrite, walk


def assertions_in(*roots: Expr) -> list[Assert]:
    return [node for node in walk(roots) if isinstance(node, Assert)]


def lower_assertions(kernel: Kernel) -> Kernel:
    """The kernel without assertions. If it had any, its last parameter is now a fault word for each site."""
    found = assertions_in(*(root for statement in statements(kernel.body) for root in expressions(statement)))
    if not found:
        return kernel
    lowering = _Lowering(Buffer("faults", I32, 1 + max(node.site for node in found), "faults"))
    body = tuple(lowering.block(kernel.body))
    parameters, private = (*kernel.parameters, lowering.words), (*kernel.private, *lowering.flags)
    return replace(kernel, parameters=parameters, private=private, body=body)


class _Lowering:
    def __init__(self, words: Buffer) -> None:
        self.words = words
        self.flags: list[Buffer] = []

    def block(self, body: Sequence[Statement]) -> list[Statement]:
        lowered: list[Statement] = []
        for statement in body:
            match statement:
                case For(kind="vector") if all(isinstance(inner, Store) for inner in statement.body):
                    lowered += self._vector_loop(statement)
                case For() | If():
                    lowered += self._statement(replace(statement, body=self.block(statement.body)))
                case _:
                    lowered += self._statement(statement)
        return lowered

    def _statement(self, statement: Statement) -> Iterator[Statement]:
        for node in assertions_in(*expressions(statement)):
            yield self._report(node, _stripped(node.violated))
        yield _without_assertions(statement)

    def _vector_loop(self, loop: For) -> Iterator[Statement]:
        """The lanes only set flags. One store after the loop serves them all, which keeps the loop free of branches."""
        body: list[Statement] = []
        reports: list[Statement] = []
        for statement in loop.body:
            for node in assertions_in(*expressions(statement)):
                terms = _conjuncts(_stripped(node.violated))
                if not isinstance(node.evidence, Const):
                    body.append(self._report(node, all_of(terms)))
                    continue
                self.flags.append(flags := Buffer(f"violated{len(self.flags)}", I32, loop.var.extent, "private"))
                body.append(Store(flags[loop.var], all_of(x for x in terms if loop.var in x.free).to(I32)))
                in_any_lane = _any([flags[lane] for lane in range(flags.size)])
                reports.append(self._report(node, all_of([in_any_lane, *(x for x in terms if loop.var not in x.free)])))
            body.append(_without_assertions(statement))
        yield replace(loop, body=body)
        yield from reports

    def _report(self, node: Assert, condition: Expr) -> Store:
        return Store(Load(self.words, Const(node.site), condition), _stripped(node.evidence))


def _stripped(root: Expr) -> Expr:
    return rewrite(root, lambda node: node.value if isinstance(node, Assert) else node)


def _without_assertions(statement: Statement) -> Statement:
    if not assertions_in(*expressions(statement)):
        return statement
    fields = {name: _stripped(field) for name, field in vars(statement).items() if isinstance(field, Expr)}
    return replace(statement, **fields)  # type: ignore[arg-type]


def _conjuncts(condition: Expr) -> list[Expr]:
    def is_conjunction(node: Expr) -> bool:
        return isinstance(node, Apply) and node.op == "and" and node.dtype is BOOL

    return [node for node in walk([condition], is_conjunction) if not is_conjunction(node)]


def _any(flags: Sequence[Expr]) -> Expr:
    first, *others = flags
    for flag in others:
        first |= flag
    return first.to(BOOL)
