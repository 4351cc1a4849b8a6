"""Runs many callers' inputs as few batches, and gives each the results that it would get alone.

Whether rows are independent is proved on the graph when a plan is compiled (`graph/rows.py`), and kept in the plan.
No plan is shared without that proof.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from trivet.errors import ArtifactError, InputError, ModelError, OutOfMemoryError, TrivetError
from trivet.runtime import Session
from trivet.runtime.artifact import Artifact, Plan, TensorSpec
from trivet.runtime.buckets import Arrays
from trivet.runtime.signature import Variant, batched_inputs, bind_shapes, check_feeds
from trivet.serving.trials import batch_sizes_agree

if TYPE_CHECKING:
    from trivet.compiler.frontend import Model

Outcome = Arrays | TrivetError

_MOST_SHAPES_REMEMBERED = 1024
_PARTIAL_FINGERPRINT_DIGITS = (
    16  # Artifacts of version 3 have these. They miss most views, and the inside of constants.
)
_SIZE_DEPENDENT = "its results depend on the size of the batch"
_log = logging.getLogger("trivet")


@dataclass(slots=True, eq=False)
class Item:
    """One caller's inputs. Make it with `Batcher.item`."""

    arrays: Arrays
    rows: int  # Along the batch axis; 1 if it has none.
    family: Family
    kind: Hashable  # Items of equal kinds may share a batch.

    def pieces(self, room: int) -> Iterator[Item]:
        for start in range(0, self.rows, room):
            arrays = self.arrays | {name: self.arrays[name][start : start + room] for name in self.family.batched}
            yield Item(arrays, min(room, self.rows - start), self.family, self.kind)


@dataclass(eq=False)
class Family:
    """The plans that differ only in the size of the batch."""

    variant: Variant  # With one row.
    batched: tuple[str, ...]
    most: int  # Rows in a batch. Running out of memory lowers it.
    why_unbatchable: str = ""  # Why its items run alone, each just as it is, if they do.
    sizes: list[int] = field(default_factory=list)  # Those that are loaded, ascending.
    fingerprint: str = ""

    @property
    def key(self) -> Hashable:
        return self.batched, self.variant.key

    def at(self, size: int) -> Variant:
        shapes = self.variant.shapes
        return Variant({**shapes, **{name: (size, *shapes[name][1:]) for name in self.batched}}, self.variant.values)

    @property
    def room(self) -> int:
        """The most rows that a loaded plan takes from several callers, or 0. A plan for one row proves nothing."""
        if self.why_unbatchable or self.sizes[-1:] < [2]:
            return 0
        return max((size for size in self.sizes if size <= self.most), default=0)


class Batcher:
    """Any thread may make items. One at a time may prepare or run them."""

    def __init__(
        self,
        session: Session,
        source: Model | Artifact,
        most: int,
        *,
        fixed: int = 0,
        compiles: bool = True,
        copies: bool = True,
    ) -> None:
        """Batches have at most `most` rows.

        Unless it `compiles`, only the sizes that `prepare` was given are run. Unless it `copies`, each item's outputs
        are views of its own rows in the batch's. A batch axis of a `fixed` size counts as open, with one plan.
        """
        self.session, self.most = session, most
        self.stacking_seconds = self.running_seconds = 0.0  # Totals, which a caller may reset.
        self._source, self._compiles, self._copies = source, compiles, copies
        self._fixed, self._inputs = fixed, opened(source, fixed)
        self._batched = batched_inputs(self._inputs, source.deciding)
        self._shared = [spec.name for spec in source.inputs if spec.name not in self._batched]
        self._families: dict[Hashable, Family] = {}
        self._lock = threading.Lock()
        self._told: set[str] = set()

    def item(self, feeds: Mapping[str, Any]) -> Item:
        """Check the inputs' names, types and shapes. They have the model's rank, with any number of rows."""
        arrays = check_feeds(self._inputs, feeds)
        shapes = bind_shapes(self._inputs, {name: array.shape for name, array in arrays.items()})
        family, rows = self.family(Variant(shapes, {name: arrays[name] for name in self._source.deciding}))
        return self.member(family, rows, arrays)

    def member(self, family: Family, rows: int, arrays: Arrays) -> Item:
        """`item`, for arrays that are known to be of this family. An input without rows must be the same for all."""
        return Item(arrays, rows, family, (family, *[arrays[name].tobytes() for name in self._shared]))

    def family(self, variant: Variant) -> tuple[Family, int]:
        """The family of these shapes, and their rows."""
        counts = {variant.shapes[name][0] for name in self._batched}
        if len(counts) != 1 or 0 in counts:
            found, rows = Family(variant, (), 1, "its inputs do not start with one open batch axis"), 1
        else:
            found, rows = Family(variant, self._batched, self.most), counts.pop()
            found.variant = found.at(1)
        with self._lock:
            if len(self._families) >= _MOST_SHAPES_REMEMBERED:
                self._families = {key: family for key, family in self._families.items() if family.sizes}
            return self._families.setdefault(found.key, found), rows

    def ladder(self, family: Family) -> list[int]:
        """The sizes that are worth having: an artifact's own, or else the powers of two and the most."""
        if self._fixed:
            return [self._fixed]
        if not isinstance(self._source, Artifact):
            return sorted({min(1 << power, family.most) for power in range(family.most.bit_length() + 1)})
        runnable = {target.isa for target in self.session.device.targets}
        found = (self.family(Variant.of(plan)) for plan in self._source.plans if plan.isa in runnable)
        return sorted({rows for each, rows in found if each is family})

    def prepare(self, family: Family, size: int) -> None:
        """Load the plan for this many rows, and learn from it whether the family's items may share a batch."""
        plan = self._plan(family, size)
        family.fingerprint = family.fingerprint or plan.row_fingerprint
        cause = plan.why_unbatchable or ("" if plan.row_fingerprint == family.fingerprint else _SIZE_DEPENDENT)
        partial = len(plan.row_fingerprint) == _PARTIAL_FINGERPRINT_DIGITS
        if partial and not (cause or family.why_unbatchable or self._fixed):
            cause = self._why_trial_fails(family, plan, size)
        if cause:
            self.refuse(family, cause)
        with self._lock:  # It may have been forgotten while it had no plan.
            self._families[family.key], family.sizes = family, sorted({*family.sizes, size})
        if not any(each <= family.most for each in family.sizes):  # An artifact has nothing smaller.
            family.most = size

    def _why_trial_fails(self, family: Family, plan: Plan, size: int) -> str:
        """Make up for a partial fingerprint: compare the plan's results with those of the smallest other plan."""
        predates = "its artifact predates the full check of batch sizes"
        if not (other := next((each for each in self.ladder(family) if each != size), 0)):
            return f"{predates}, and has no second batch size to compare with, so compile it again"
        if self._plan(family, other).row_fingerprint != plan.row_fingerprint:
            return _SIZE_DEPENDENT
        small, large = sorted((other, size))
        if batch_sizes_agree(self.session, plan, family.variant, family.batched, (small, large)):
            return ""
        return f"{predates}, and a trial did not show that batches of {small} and {large} agree, so compile it again"

    def _plan(self, family: Family, size: int) -> Plan:
        variant = family.at(size)
        return self.session.executable(variant.shapes, variant.values).plan

    def refuse(self, family: Family, why_unbatchable: str) -> None:
        """Run the family's items alone from now on."""
        family.why_unbatchable = family.why_unbatchable or why_unbatchable
        if self.most > 1 and family.why_unbatchable not in self._told:
            self._told.add(family.why_unbatchable)
            _log.info("The model is not batched: %s.", family.why_unbatchable.rstrip("."))

    def run(self, items: Sequence[Item]) -> list[Outcome]:
        """For each item, its outputs, or the error that it alone caused.

        Running out of memory halves the batch. Any other failure of the device is raised.
        """
        kinds: dict[Hashable, list[Item]] = {}
        for item in items:
            kinds.setdefault(item.kind, []).append(item)
        outcomes: dict[Item, Outcome] = {}
        for alike in kinds.values():
            outcomes.update(zip(alike, self._run_alike(alike), strict=True))
        return [outcomes[item] for item in items]

    def _run_alike(self, items: Sequence[Item]) -> list[Outcome]:
        family, rows = items[0].family, sum(item.rows for item in items)
        size = min(rows, family.most)
        try:
            if self._compiles and not family.why_unbatchable:
                self._provide(family, size)
            if not (room := family.room):
                return [self._run_alone(item) for item in items]
            if rows > room and len(items) > 1:
                return [outcome for group in _packed(items, room) for outcome in self._run_alike(group)]
            if rows > room:
                return [self._run_in_pieces(items[0], room)]
            size = next(each for each in family.sizes if each >= rows)
            return self._run_stacked(items, size)
        except (OutOfMemoryError, MemoryError) as error:
            sizes = self.ladder(family) if self._compiles else family.sizes
            if not (smaller := [each for each in sizes if each < size]):
                return [_as_error(error)] * len(items)
            family.most = max(size // 2, smaller[0])
            _log.info("Out of memory with a batch of %d. Going on with at most %d.", size, family.most)
            return self._run_alike(items)
        except InputError as error:
            if len(items) == 1:
                return [_as_error(error)]
            return self._run_alike(items[: len(items) // 2]) + self._run_alike(items[len(items) // 2 :])

    def _provide(self, family: Family, rows: int) -> None:
        """Have a plan for this many rows. A loaded one will do, unless it would be mostly padding."""
        ladder = self.ladder(family)
        ladder = [size for size in ladder if size <= family.most] or ladder[:1]
        if not ladder or any(rows <= size <= min(4 * rows, family.most) for size in family.sizes):
            return
        size = next((size for size in ladder if size >= rows), ladder[-1])
        try:
            if size not in family.sizes:
                self.prepare(family, size)
        except (ModelError, InputError) as error:  # Exporters leave the axis open in models that fix its size.
            self.refuse(family, f"it can't take a batch of {size}: {error}")

    def _run_alone(self, item: Item) -> Outcome:
        if not self._compiles and item.rows not in item.family.sizes:
            return InputError(
                f"There is no plan for {item.rows} rows, and {item.family.why_unbatchable or 'none for more'}."
            )
        try:
            if not (single := [name for name in self._batched if self._fixed and len(item.arrays[name]) == 1]):
                return self._infer(item.arrays)
            repeated = {name: item.arrays[name].repeat(self._fixed, axis=0) for name in single}
            return {name: array[:1] for name, array in self._infer(item.arrays | repeated).items()}
        except (ArtifactError, InputError, ModelError, OutOfMemoryError, MemoryError) as error:
            return _as_error(error)

    def _run_stacked(self, items: Sequence[Item], size: int) -> list[Outcome]:
        first = items[0]
        if first.rows == size:
            return [self._infer(first.arrays)]
        began = time.perf_counter()
        feeds, spare = dict(first.arrays), size - sum(item.rows for item in items)
        for name in first.family.batched:
            padding = feeds[name][:1].repeat(spare, axis=0)  # Zeros might fault where no caller's row does.
            feeds[name] = np.concatenate([*[item.arrays[name] for item in items], padding])
        self.stacking_seconds += time.perf_counter() - began
        results, start = self._infer(feeds).items(), 0
        outcomes: list[Outcome] = []
        for item in items:
            own = {name: array[start : start + item.rows] for name, array in results}
            outcomes.append({name: array.copy() for name, array in own.items()} if self._copies else own)
            start += item.rows
        return outcomes

    def _infer(self, feeds: Arrays) -> Arrays:
        began = time.perf_counter()
        try:
            return self.session.run(feeds)
        finally:
            self.running_seconds += time.perf_counter() - began

    def _run_in_pieces(self, item: Item, room: int) -> Outcome:
        parts: list[Arrays] = []
        for piece in item.pieces(room):
            (outcome,) = self._run_alike([piece])
            if isinstance(outcome, InputError):
                return InputError(placed(outcome, room * len(parts)))
            if isinstance(outcome, TrivetError):
                return outcome
            parts.append(outcome)
        return (
            self._run_alone(item) if item.family.why_unbatchable else joined(parts)
        )  # A piece's plan may have shown one.


def opened(source: Model | Artifact, fixed: int) -> tuple[TensorSpec, ...]:
    """The inputs, with any number of rows in place of a `fixed` batch."""
    return tuple(
        replace(spec, shape=("?", *spec.shape[1:]))
        if fixed and spec.shape[:1] == (fixed,) and spec.name not in source.deciding
        else spec
        for spec in source.inputs
    )


def joined(parts: Sequence[Arrays]) -> Arrays:
    """The outputs of an item, from those of its pieces."""
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def placed(error: Exception, start: int) -> str:
    """The error of the piece that starts at this row."""
    return f"Counting from row {start}: {error}" if start else str(error)


def _packed(items: Sequence[Item], room: int) -> Iterator[Sequence[Item]]:
    """Runs of items that fit in a batch. One that is too large comes alone."""
    start = rows = 0
    for end, item in enumerate(items):
        if rows and rows + item.rows > room:
            yield items[start:end]
            start, rows = end, 0
        rows += item.rows
    yield items[start:]


def _as_error(error: TrivetError | MemoryError) -> TrivetError:
    """A new one, since the old one's traceback holds the whole batch."""
    if isinstance(error, TrivetError):
        return type(error)(*error.args)
    return OutOfMemoryError("This machine ran out of memory. Try smaller shapes.")
