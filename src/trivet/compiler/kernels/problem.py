"""What a template is given: sizes, and functions that load its operands and store its result.

Fusion is already inside those functions, so a template knows nothing of the graph. Problems are values, and layers
that differ only in where their tensors lie are one problem.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from trivet.compiler.ir import INDEX, TRUE, Buffer, Expr, Load, Var, all_of, ceil_div, guarded, round_up, substitute
from trivet.compiler.ir.kernel import Kernel, Store
from trivet.targets import Target

GROUP_CYCLES = 320
"""A GPU's processor starts no more than one workgroup in this time, however little each has to do."""


@dataclass(frozen=True)
class Loader:
    """A function from coordinates to a value."""

    parameters: tuple[Var, ...]
    value: Expr

    def __call__(self, *arguments: Expr) -> Expr:
        return substitute(self.value, dict(zip(self.parameters, arguments, strict=True)))

    def within(self, *arguments: Expr) -> Expr:
        """The value, which reads no memory where an argument that it depends on is past its parameter's extent."""
        pairs = zip(self.parameters, arguments, strict=True)
        return guarded(
            self(*arguments), all_of(x < p.extent for p, x in pairs if p in self.value.free and p.dtype is INDEX)
        )


@dataclass(frozen=True)
class Storer:
    """A function from coordinates and the template's result there to the stores that should follow: an epilogue."""

    parameters: tuple[Var, ...]
    stores: tuple[Store, ...]

    def __call__(self, *arguments: Expr, where: Expr = TRUE) -> list[Store]:
        bound = dict(zip(self.parameters, arguments, strict=True))
        return [
            Store(
                Load(store.place.buffer, substitute(store.place.index, bound), where),
                guarded(substitute(store.value, bound), where),
            )
            for store in self.stores
        ]


@dataclass(frozen=True)
class Schedule:
    """A template's choices. The fields are plain numbers and flags, so that a tuning record can keep them."""

    def __str__(self) -> str:
        return " ".join(f"{name}={int(value)}" for name, value in vars(self).items())


S = TypeVar("S", bound=Schedule)


@dataclass(frozen=True)
class Problem(ABC, Generic[S]):
    template: ClassVar[str]

    parameters: tuple[Buffer, ...]
    store: Storer

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, ...]: ...

    @property
    def traits(self) -> tuple[int, ...]:
        """All else that its space of schedules depends on."""
        return ()

    @property
    def signature(self) -> str:
        """Problems with one signature have one space, and are tuned as one. Users' records are filed under it."""
        buffers = (f"{buffer.space}:{buffer.dtype.value}[{buffer.size}]" for buffer in self.parameters)
        return " ".join([self.template, "x".join(map(str, self.sizes)), *buffers, *(str(int(t)) for t in self.traits)])

    @property
    def flops(self) -> int:
        """The operations of its matrix products."""
        return 0

    @property
    def narrowest(self) -> int:
        """The size of the smallest numbers that it moves, which decides how many make a full vector."""
        return max(2, min(buffer.dtype.itemsize for buffer in self.parameters))

    def overwritable(self) -> tuple[Buffer, Buffer] | None:
        """An output and an input that may share their memory, since each element is read only to replace it."""
        return None

    @abstractmethod
    def space(self, target: Target) -> list[S]:
        """Every schedule that is valid on the target."""

    @abstractmethod
    def estimate(self, target: Target, schedule: S) -> float:
        """Roughly how many cycles it takes. Only the order of estimates matters."""

    @abstractmethod
    def build(self, target: Target, schedule: S) -> Kernel: ...

    def schedules(self, target: Target) -> list[S]:
        """The space, likeliest first. The first is the default."""
        return sorted(self.space(target), key=lambda schedule: self.estimate(target, schedule))


P = TypeVar("P", bound="Looped")


@dataclass(frozen=True)
class Loop(Schedule, ABC, Generic[P]):
    """A schedule of one of a template's main loops."""

    @classmethod
    @abstractmethod
    def space(cls, problem: P, target: Target) -> Iterable[Self]:
        """Nothing, if this loop can't serve the problem on the target."""

    @abstractmethod
    def estimate(self, problem: P, target: Target) -> float: ...

    @abstractmethod
    def build(self, problem: P, target: Target) -> Kernel: ...


@dataclass(frozen=True)
class Looped(Problem[Loop[Any]]):
    """A problem with several main loops, which share its loaders and its epilogue."""

    loops: ClassVar[tuple[type[Loop[Any]], ...]]

    def space(self, target: Target) -> list[Loop[Any]]:
        return [schedule for loop in self.loops for schedule in loop.space(self, target)]

    def estimate(self, target: Target, schedule: Loop[Any]) -> float:
        return schedule.estimate(self, target)

    def build(self, target: Target, schedule: Loop[Any]) -> Kernel:
        return schedule.build(self, target)


def powers_of_two(least: int, most: int) -> list[int]:
    return [1 << n for n in range(most.bit_length()) if least <= 1 << n <= most]


def even_part(extent: int, most: int, multiple: int) -> int:
    """The size that cuts `extent` into equal parts of about `most` at the most."""
    return round_up(ceil_div(extent, ceil_div(extent, most)), multiple)


def fitting(choices: Sequence[int], extent: int, multiple: int = 1) -> list[int]:
    """The tile sizes that suit an extent: those that leave little of their tiles empty, or else the tightest."""
    usable = sorted({round_up(size, multiple) for size in choices})
    tightest = min(round_up(extent, size) for size in usable)
    return [size for size in usable if round_up(extent, size) <= 1.35 * tightest]
