"""Runs many callers' inputs as few batches, and gives each the results that it would get alone."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from trivet.errors import ArtifactError, InputError, ModelError, OutOfMemoryError, TrivetError, UnsupportedError
from trivet.runtime import Session
from trivet.runtime.artifact import Artifact, Plan, TensorSpec
from trivet.runtime.padding import Arrays
from trivet.runtime.signature import Variant, batched_inputs, bind_shapes, check_feeds, shapes_of
from trivet.serving.groups import ShapeGroup
from trivet.serving.trials import after_trials

if TYPE_CHECKING:
    from trivet.compiler.frontend import Model

ItemResult = Arrays | TrivetError

_MOST_GROUPS = 4096
_log = logging.getLogger("trivet")


@dataclass(slots=True, eq=False)
class BatchItem:
    """One caller's inputs. Make it with `Batcher.item`."""

    arrays: Arrays
    rows: int  # Along the batch axis; 1 if it has none.
    group: ShapeGroup
    batch_key: Hashable  # Items with equal keys may share a batch.

    def pieces(self, capacity: int) -> Iterator[BatchItem]:
        for start in range(0, self.rows, capacity):
            arrays = self.arrays | {name: self.arrays[name][start : start + capacity] for name in self.group.batched}
            yield BatchItem(arrays, min(capacity, self.rows - start), self.group, self.batch_key)


class Batcher:
    """Any thread may make items, but only one thread at a time may call `run`."""

    def __init__(
        self, session: Session, source: Model | Artifact, max_rows: int, *, fixed: int = 0, copies: bool = True
    ) -> None:
        """Batches have at most `max_rows` rows.

        If `copies` is false, an item's outputs are views into the batch's outputs. A batch axis of a `fixed` size is
        treated as an open one that has one plan.
        """
        self.session, self.max_rows = session, max_rows
        self.plans: Sequence[Plan] | None = None  # See `use`. Without them, the session compiles what it needs.
        self.stacking_seconds = self.running_seconds = 0.0  # Totals, which a caller may reset.
        self._deciding, self._copies = source.deciding, copies
        self._fixed, self._inputs = fixed, with_open_batch(source, fixed)
        self.batched = batched_inputs(self._inputs, source.deciding)
        self._shared = [spec.name for spec in source.inputs if spec.name not in self.batched]
        self._groups: dict[Hashable, ShapeGroup] = {}
        self._lock = threading.Lock()
        self._logged: set[str] = set()

    def use(self, plans: Sequence[Plan]) -> None:
        """From now on, make only batches that these plans take."""
        if not self._fixed:
            plans = after_trials(self.session, plans, self.batched)
        with self._lock:
            self.plans, self._groups = plans, {}
        for plan in plans:
            self._tell(plan.why_unbatchable if self.batched else self.group(Variant.of(plan))[0].why_unbatchable)

    def item(self, feeds: Mapping[str, Any]) -> BatchItem:
        """Check the inputs' names, types and shapes. They have the model's rank, with any number of rows."""
        arrays = check_feeds(self._inputs, feeds)
        shapes = bind_shapes(self._inputs, shapes_of(arrays))
        group, rows = self.group(Variant(shapes, {name: arrays[name] for name in self._deciding}))
        return self.item_in(group, rows, arrays)

    def item_in(self, group: ShapeGroup, rows: int, arrays: Arrays) -> BatchItem:
        """Like `item`, for arrays that are known to fit this group. Inputs with no batch axis are part of the key."""
        return BatchItem(arrays, rows, group, (group, *[arrays[name].tobytes() for name in self._shared]))

    def group(self, variant: Variant) -> tuple[ShapeGroup, int]:
        """The group of these shapes, and their rows."""
        counts = {variant.shapes[name][0] for name in self.batched}
        batched, rows = ((), 1) if len(counts) != 1 or 0 in counts else (self.batched, counts.pop())
        group = ShapeGroup(variant, batched, self.max_rows)
        with self._lock:
            if group.key not in self._groups:
                if len(self._groups) >= _MOST_GROUPS:
                    self._groups.clear()
                group.choose(self.plans or ())
            return self._groups.setdefault(group.key, group), rows

    def run(self, items: Sequence[BatchItem]) -> list[ItemResult]:
        """For each item, its outputs, or the error that it alone caused.

        Running out of memory halves the batch. Any other failure of the device is raised.
        """
        by_key: dict[Hashable, list[BatchItem]] = {}
        for item in items:
            by_key.setdefault(item.batch_key, []).append(item)
        outcomes: dict[BatchItem, ItemResult] = {}
        for alike in by_key.values():
            outcomes.update(zip(alike, self._run_alike(alike), strict=True))
        return [outcomes[item] for item in items]

    def may_share(self, group: ShapeGroup, rows: int) -> bool:
        """Whether the group's items may share a batch. To learn that, it may compile the plan for this many rows."""
        while self.plans is None and not (group.capacity or group.why_unbatchable):
            if (size := self._fixed or min(rows, group.max_rows)) < 2:
                break
            try:
                plan = self.session.executable(group.at(size).shapes, group.variant.values).plan
            except (InputError, ModelError, UnsupportedError) as error:
                # Exporters leave the axis open in models that fix its size. But the rows themselves may be at fault.
                group.why_unbatchable = f"it can't take a batch of {size}: {error}"
            except (OutOfMemoryError, MemoryError):
                if self._fixed:
                    break
                self._halve(group, size)
            else:
                group.adopt(plan, any_size=not self._fixed)
        return group.capacity > 0

    def _run_alike(self, items: Sequence[BatchItem]) -> list[ItemResult]:
        group, rows = items[0].group, sum(item.rows for item in items)
        if not self.may_share(group, rows):
            return [self._run_alone(item) for item in items]
        if rows > group.capacity and len(items) > 1:
            return [outcome for chunk in _packed(items, group.capacity) for outcome in self._run_alike(chunk)]
        if rows > group.capacity:
            return [self._run_in_pieces(items[0], group.capacity)]
        try:
            return self._run_stacked(items, size := group.size_for(rows))
        except (OutOfMemoryError, MemoryError) as error:
            return self._run_alike(items) if self._halve(group, size) else [_as_error(error)] * len(items)
        except InputError as error:
            if len(items) == 1:
                return [_as_error(error)]
            return self._run_alike(items[: len(items) // 2]) + self._run_alike(items[len(items) // 2 :])

    def _halve(self, group: ShapeGroup, size: int) -> bool:
        """After a batch of this size ran out of memory. False if there is no smaller one."""
        group.limit(max(size // 2, 1))
        if smaller := size > max(group.capacity, 1):
            _log.info("Out of memory with a batch of %d. Going on with at most %d.", size, group.capacity or size // 2)
        return smaller

    def _tell(self, why_unbatchable: str) -> None:
        if why_unbatchable and self.max_rows > 1 and why_unbatchable not in self._logged:
            self._logged.add(why_unbatchable)
            _log.info("The model is not batched: %s.", why_unbatchable.rstrip("."))

    def _run_alone(self, item: BatchItem) -> ItemResult:
        single = [name for name in self.batched if self._fixed and len(item.arrays[name]) == 1]
        try:
            results = self._infer(item.arrays | {name: item.arrays[name].repeat(self._fixed, 0) for name in single})
        except (ArtifactError, InputError, ModelError, OutOfMemoryError, MemoryError) as error:
            return _as_error(error)
        if item.group.batched:
            self._tell(item.group.why_unbatchable)
        return {name: array[:1] for name, array in results.items()} if single else results

    def _run_stacked(self, items: Sequence[BatchItem], size: int) -> list[ItemResult]:
        first = items[0]
        if first.rows == size:
            return [self._infer(first.arrays)]
        began = time.perf_counter()
        feeds, spare = dict(first.arrays), size - sum(item.rows for item in items)
        for name in first.group.batched:
            padding = feeds[name][:1].repeat(spare, axis=0)  # For an exact plan. Zeros might be an invalid input.
            feeds[name] = np.concatenate([*[item.arrays[name] for item in items], padding])
        self.stacking_seconds += time.perf_counter() - began
        results, start = self._infer(feeds).items(), 0
        outcomes: list[ItemResult] = []
        for item in items:
            own = {name: array[start : start + item.rows] for name, array in results}
            outcomes.append({name: array.copy() for name, array in own.items()} if self._copies else own)
            start += item.rows
        return outcomes

    def _infer(self, feeds: Arrays) -> Arrays:
        began = time.perf_counter()
        try:
            return self.session.run_tensors(feeds)
        finally:
            self.running_seconds += time.perf_counter() - began

    def _run_in_pieces(self, item: BatchItem, capacity: int) -> ItemResult:
        parts: list[Arrays] = []
        for piece in item.pieces(capacity):
            (outcome,) = self._run_alike([piece])
            if isinstance(outcome, InputError):
                return InputError(with_row_offset(outcome, capacity * len(parts)))
            if isinstance(outcome, TrivetError):
                return outcome
            parts.append(outcome)
        return joined(parts)


def with_open_batch(source: Model | Artifact, fixed: int) -> tuple[TensorSpec, ...]:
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


def with_row_offset(error: Exception, start: int) -> str:
    """The error's text, for a piece that starts at this row of its item."""
    return f"Counting from row {start}: {error}" if start else str(error)


def _packed(items: Sequence[BatchItem], capacity: int) -> Iterator[Sequence[BatchItem]]:
    """Runs of items that fit in a batch. One that is too large comes alone."""
    start = rows = 0
    for end, item in enumerate(items):
        if rows and rows + item.rows > capacity:
            yield items[start:end]
            start, rows = end, 0
        rows += item.rows
    yield items[start:]


def _as_error(error: TrivetError | MemoryError) -> TrivetError:
    """A copy of the error, since the original's traceback keeps the whole batch alive."""
    if isinstance(error, TrivetError):
        return type(error)(*error.args)
    return OutOfMemoryError("This machine ran out of memory. Try smaller shapes.")
