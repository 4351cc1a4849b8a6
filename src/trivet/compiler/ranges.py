"""Which axes of a new plan vary at run time, and how far, judging by the plans that came before it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from trivet.runtime.artifact import Axis, Plan, TensorSpec, tensor_bytes
from trivet.runtime.artifact.extents import number_of
from trivet.runtime.plans import fixed_axes
from trivet.runtime.signature import Place, Shapes, Variant, places_of

MAX_PRECEDENTS = 256
"""How many a session holds, and the cache too. Only a model that needs a plan for each size gets so many."""

_HEADROOM = 4  # A capacity is this many times the largest size so far, rounded up to a power of two.
_LEAST_CAPACITY = 64
_RECENT = 4  # How many precedents a plan's memory is estimated by.
_SPARE_BYTES = 2 << 30  # Headroom may take this much of a large device, however little the inputs need.


@dataclass(frozen=True, eq=False)
class Precedent:
    """A plan that was compiled, without its launches, and the fields of the variant that asked for it."""

    plan: Plan
    shapes: dict[str, tuple[int, ...]]
    axes: tuple[Axis, ...]
    exhaustive: bool
    limits: tuple[tuple[str, int], ...]
    seen: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, variant: Variant, plan: Plan) -> Self:
        needed = max((number_of(guard.holds) + 1 for guard in plan.guards), default=0)
        formulas = plan.formulas[: max(needed - len(plan.axes) - len(plan.measures), 0)]
        plan = replace(plan, launches=(), assertions=(), formulas=formulas, output_extents=(), extent_words=())
        plan = replace(plan, stages=(), checks=())
        return cls(plan, dict(variant.shapes), variant.axes, variant.exhaustive, variant.limits, variant.seen)

    @property
    def variant(self) -> Variant:
        return Variant(self.shapes, Variant.of(self.plan).values, self.axes, self.exhaustive, self.limits, self.seen)

    def resembles(self, run: Variant) -> bool:
        """Whether the run differs from it only in sizes."""
        ranks = (len(shape) == len(run.shapes[name]) for name, shape in self.shapes.items())
        return all(ranks) and all(x in run.recorded for x in self.plan.values if x.name in run.values)

    def estimate(self, capacities: Shapes) -> float:
        """The bytes of a plan like this at other capacities, if they grow as the input that grows most."""
        plan = self.plan
        resized = [replace(spec, shape=capacities[spec.name]) for spec in plan.inputs]
        pairs = zip(map(tensor_bytes, plan.inputs), map(tensor_bytes, resized), strict=True)
        growth = max((new / old for old, new in pairs if old), default=1)
        outputs = 0 if plan.output_offsets else sum(map(tensor_bytes, plan.outputs))
        return growth * (plan.arena_bytes + outputs) + sum(map(tensor_bytes, resized))


class Ranges:
    """The run-time axes for a run that fits none of the `precedents`, all of which resemble it."""

    def __init__(self, inputs: Sequence[TensorSpec], run: Variant, precedents: Sequence[Precedent]) -> None:
        self._run, self._precedents = run, precedents
        self._largest: dict[Axis, int] = {}  # Each axis, with all its headroom, and the largest size that it has had.
        asked = [{place: axis for axis in each.axes for place in axis.places} for each in precedents]
        groups: dict[tuple[str, Place | None, int, tuple[Axis | int, ...]], list[Place]] = {}
        for place, name, named in places_of(inputs, run):
            past = tuple(
                axes.get(place, _size(each.shapes, place)) for each, axes in zip(precedents, asked, strict=True)
            )
            groups.setdefault((name, None if named else place, _size(run.shapes, place), past), []).append(place)
        fixed = _fixed_places(precedents)
        for (name, _, size, past), places in groups.items():
            if set(past) != {size} and fixed.isdisjoint(places):
                self._open(name, tuple(places), size, past)

    def proposals(self, memory_bytes: int, ceiling: float) -> Iterator[tuple[Variant, float]]:
        """Variants for the run, with their estimated bytes: a generous one, a modest one, and one with no headroom."""
        if not self._largest:
            return
        needed = self._estimate(self._largest)
        budget = min(max(_HEADROOM * needed, min(_SPARE_BYTES, memory_bytes / 8)), memory_bytes / 2, ceiling)
        generous = self._within(budget)
        last: tuple[Axis, ...] = ()
        for capacities in generous, self._within(self._estimate(generous) / _HEADROOM), self._within(-1):
            axes = tuple(replace(axis, most=most) for axis, most in capacities.items() if axis.least < most)
            if axes and axes != last:
                yield replace(self._run, axes=axes), self._estimate(capacities)
            last = axes

    def _open(self, name: str, places: tuple[Place, ...], size: int, past: Sequence[Axis | int]) -> None:
        """`past` has the axis that each precedent asked for here, or else its size."""
        sizes, capacities, declared = [size], [], -1
        for each, asked in zip(self._precedents, past, strict=True):
            if isinstance(asked, Axis):
                capacities.append(asked.most)
            if isinstance(asked, Axis) and each.exhaustive:
                declared = max(declared, asked.most)
            else:
                sizes.append(_size(each.shapes, places[0]))
        most = declared if max(sizes) <= declared else max([roomy(max(sizes)), *capacities])
        self._largest[Axis(name, places, min(1, *sizes), most)] = max(sizes)

    def _within(self, budget: float) -> dict[Axis, int]:
        """Halve the capacity with the most headroom until the plan is within the budget, or only just fits the run."""
        sizes = {axis: _size(self._run.shapes, axis.places[0]) for axis in self._largest}
        capacities = {axis: axis.most for axis in self._largest}
        while capacities != sizes and self._estimate(capacities) > budget:
            spare = (axis for axis in sizes if capacities[axis] > sizes[axis])
            axis = max(spare, key=lambda axis: capacities[axis] / max(self._largest[axis], 1))
            largest = self._largest[axis]
            capacities[axis] = max(capacities[axis] // 2, largest if capacities[axis] > largest else sizes[axis])
        return capacities

    def _estimate(self, capacities: Mapping[Axis, int]) -> float:
        """Each precedent's estimate errs upwards, since some memory follows other inputs than the one that grows."""
        sizes = {place: most for axis, most in capacities.items() for place in axis.places}
        shapes = {
            name: tuple(sizes.get((name, position), size) for position, size in enumerate(shape))
            for name, shape in self._run.shapes.items()
        }
        return min(each.estimate(shapes) for each in self._precedents[-_RECENT:])


def roomy(size: int) -> int:
    """A capacity with headroom for this size."""
    return max(_LEAST_CAPACITY, 1 << (_HEADROOM * size - 1).bit_length())


def _fixed_places(precedents: Sequence[Precedent]) -> set[Place]:
    """Those whose size the compiler needs as a number. A size of 0 or 1 shows nothing: models often branch on it."""
    axes = fixed_axes(each.plan for each in precedents)
    return {place for axis in axes if axis.most > 1 for place in axis.places}


def _size(shapes: Shapes, place: Place) -> int:
    name, position = place
    return shapes[name][position]
