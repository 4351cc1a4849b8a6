"""Loads that a loop issues an iteration ahead, into registers that it uses again and again."""

import math
from collections.abc import Mapping

from trivet.compiler.ir import Expr, Load, Var, flatten, loads, substitute
from trivet.compiler.ir.builder import Builder
from trivet.compiler.kernels.vectors import copy_vector


class Lookahead:
    """Registers for all that an expression loads, for a whole vector and for every iteration of some unrolled loops.

    Its `value` is the same expression, reading those registers.
    """

    def __init__(self, b: Builder, value: Expr, elem: Var, *loops: Var) -> None:
        self._b, self._elem, self._loops = b, elem, loops
        self._places: dict[Load, Load] = {}
        for load in loads(value):
            varying = [*loops, *[elem] * (elem in load.free)]
            shape = [var.capacity for var in varying]
            self._places[load] = b.private("ahead", load.dtype, math.prod(shape))[flatten(varying, shape)]
        self.value = substitute(value, dict[Expr, Expr](self._places.items()))

    def at(self, element: Expr) -> Expr:
        return substitute(self.value, {self._elem: element})

    def load(self, bindings: Mapping[Expr, Expr], within: tuple[Var, ...] = ()) -> None:
        """Fill them for these values of the other variables, and for one iteration of the loops that it is `within`."""
        b = self._b
        for _ in b.nest(*(var for var in self._loops if var not in within)):
            for load, place in self._places.items():
                source = substitute(load, bindings)
                if self._elem in load.free and isinstance(source, Load):
                    copy_vector(b, place, source, self._elem)
                else:
                    b.store(place, source)
