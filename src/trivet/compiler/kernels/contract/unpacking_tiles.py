"""Unpacking weights on their way to a shared tile, two at a time, for a matrix unit that hides its fragments."""

from collections.abc import Callable
from dataclasses import replace

from trivet.compiler.ir import F16, U32, ZERO, Expr, Size, guarded, substitute
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Copy
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.compiler.kernels.mma import MmaConfig
from trivet.compiler.kernels.problem import LoadFunction
from trivet.compiler.kernels.tiles import Tile, TileCopy
from trivet.compiler.kernels.unpacking import unpack_pair
from trivet.compiler.kernels.vectors import fetch


def pairs_of(problem: ContractProblem, config: MmaConfig) -> LoadFunction | None:
    """For an even k, the word of that weight and the next. A device with cooperative matrices can compute on those."""
    if not (packed := problem.packed) or config.unit.layouts or config.operand is not F16 or packed.layout.run != 2:
        return None
    matrix, column, k = parameters = problem.rhs.parameters
    word, shift = packed.layout.locate(k)
    zero, scale = (x(matrix, column, k // packed.block) for x in (packed.zeros, packed.scales))
    codes = packed.words(matrix, column, word) >> shift.to(U32)
    return LoadFunction(parameters, unpack_pair(packed.layout, F16, codes, 0, zero, scale))


class PairCopy(TileCopy):
    """Fills a tile of halves from a source of such words."""

    def __init__(self, b: Builder, tile: Tile, steps: Size, source: Callable[[Expr, Expr, Expr], Expr]) -> None:
        words = replace(tile, layout=replace(tile.layout, dtype=U32, block_k=tile.layout.block_k // 2))
        super().__init__(b, words, steps, lambda step, row, word: source(step, row, 2 * word))
        self._halves = tile

    def start(self, step: Expr, stage: Expr) -> Callable[[], None]:
        b, elem = self._b, self._elem
        (value,) = fetch(b, [guarded(substitute(self._value, {self._step: step}), self._in_tile)], elem, self._loop)
        place = self._halves.stage(stage).at(self._row, 2 * substitute(self._k, {elem: ZERO}))

        def finish() -> None:
            for _ in b.unrolled(self._loop):
                with b.when(self._in_tile):
                    words = b.private("pairs", U32, elem.capacity)
                    for _ in b.vector(elem):
                        b.store(words[elem], value)
                    b.emit(Copy(place, words[0], 2 * elem.capacity))

        return finish
