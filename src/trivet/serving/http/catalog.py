"""The shapes that the server runs: those that it loads before it is ready, and a bounded number that clients add."""

import asyncio
import logging
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from trivet import api
from trivet.compiler.frontend import Model
from trivet.compiler.frontend.deciding import MOST_ELEMENTS
from trivet.errors import InputError, ModelError, OutOfMemoryError, ToolchainError, TrivetError, UsageError
from trivet.runtime.artifact import Artifact, Plan, tensor_bytes
from trivet.runtime.buckets import Arrays, Buckets, pad
from trivet.runtime.signature import Shapes, Variant, batched_inputs, bind
from trivet.serving.batcher import Batcher, Family, Item
from trivet.serving.http.confined import Compiler
from trivet.serving.http.protocol import RequestError
from trivet.serving.http.settings import Settings
from trivet.serving.threads import in_background
from trivet.support.extras import numpy_type

DEFAULT_COMPILES = 32
_LATE_BATCH = 8  # The one batch size that a client's shape gets, once requests for it have to queue.
_MOST_ROUTES = 4096
_log = logging.getLogger("trivet")


@dataclass(frozen=True, slots=True)
class Route:
    """How requests with one set of shapes are run."""

    family: Family
    rows: int
    given: Shapes
    padded: Shapes | None  # If a bucket changes them.


class Catalog:
    """Making one loads and warms up the plans, and so takes long. After that it belongs to the event loop."""

    def __init__(self, source: Model | Artifact, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self._plans: dict[Family, Plan] = {}  # The first of each.
        self._routes: dict[Hashable, Route] = {}
        self._compiles: dict[Hashable, asyncio.Task[str]] = {}  # By `Variant.key`. Each gives why it failed, if it did.
        self._compiling = asyncio.Lock()

        sizes, given = settings.buckets, any([*settings.shapes, *settings.values, settings.buckets])
        if isinstance(source, Artifact):
            api.check_artifact(source, settings.precision, settings.keep_fp32, buckets=sizes)
            sizes, source = source.buckets, replace(source, buckets={})  # Requests are padded before they are stacked.
        batched = batched_inputs(source.inputs, source.deciding)
        batch_axes = {spec.shape[0] for spec in source.inputs if spec.name in batched}
        self._buckets = Buckets(source.inputs, source.deciding, {a: sizes[a] for a in sizes.keys() - batch_axes})
        self._budget = DEFAULT_COMPILES * (not given) if settings.max_compiles is None else settings.max_compiles
        axes = (size for spec in source.inputs for size in spec.shape[spec.name in batched :])
        if given or not (source.deciding or any(isinstance(size, str) for size in axes)):
            padding = Buckets(source.inputs, source.deciding, sizes)
            variants = api.variants_of(source, settings.shapes, settings.values, padding)
        elif self._budget or isinstance(source, Artifact):
            variants = []
        else:
            raise UsageError("The model has open shapes, and --max-compiles is 0. Give --shape, --bucket or --value.")

        self.session = api.load(source, settings.device, precision=settings.precision, keep_fp32=settings.keep_fp32)
        self.batcher = Batcher(self.session, source, settings.max_batch, compiles=False, copies=False)
        self._compiler = None
        if isinstance(source, Artifact):
            self._load_artifact(source, variants if given else [])
        else:
            self._compiler = Compiler(source, self.session.device.targets[0], settings.precision, settings.keep_fp32)
            self._load_model(variants, climb=batch_axes.isdisjoint(sizes))
        for family in self.families:
            if not family.batched:
                self.batcher.refuse(family, family.why_unbatchable)  # So that the user is told.
        self._buckets.learn(source.outputs, list(self._plans.values()))

    @property
    def families(self) -> list[Family]:
        return list(self._plans)

    def known(self, arrays: Arrays) -> Route | None:
        """The route that arrays like these have taken before."""
        return self._routes.get(self._key(arrays))

    async def route(self, arrays: Arrays) -> Route:
        """Check the shapes, and compile for them if need be and if that is allowed."""
        source, given = self._source, {name: array.shape for name, array in arrays.items()}
        if vast := [name for name in source.deciding if arrays[name].size > MOST_ELEMENTS]:
            raise InputError(f"Input {vast[0]!r} decides a shape, so it may have at most {MOST_ELEMENTS} elements.")
        values = bind(source.inputs, source.deciding, given, {name: arrays[name] for name in source.deciding}).values
        variant = Variant(self._buckets.round_up(given), values)
        while True:
            family, rows = self.batcher.family(variant)
            if rows in family.sizes or family.room:
                break
            # One row comes first, as the measure of whether larger batches treat a row alike.
            size = rows if family.why_unbatchable else min(rows, max(family.most, 2)) if family.sizes else 1
            if not (task := self._compile(family, size)):
                raise self._unserved(variant, family)
            if failure := await asyncio.shield(task):
                if size == rows:
                    raise RequestError(400, f"The server can't run {variant}. {failure}")
                family.why_unbatchable = f"it can't take a batch of {size}"
        plan = self._plans[family]
        if rows > family.sizes[-1] and rows * _row_bytes(plan) > self._settings.max_body:
            raise RequestError(413, f"The answer for {rows} rows would be larger than --max-body. Send fewer at once.")
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        route = Route(family, rows, given, None if variant.shapes == given else variant.shapes)
        return self._routes.setdefault(self._key(arrays), route)

    def item(self, route: Route, arrays: Arrays) -> Item:
        if route.padded:
            arrays = {name: pad(arrays[name], shape) for name, shape in route.padded.items()}
        return self.batcher.member(route.family, route.rows, arrays)

    def trim(self, route: Route, results: Arrays) -> Arrays:
        return self._buckets.trim(results, route.given) if route.padded else results

    def widen(self, family: Family) -> None:
        """Start compiling a batch for a family that has none, if that is allowed. No request waits for it."""
        if not family.why_unbatchable and family.sizes == [1] and family.most > 1:
            self._compile(family, min(family.most, _LATE_BATCH))

    def _key(self, arrays: Arrays) -> Hashable:
        return *[array.shape for array in arrays.values()], *[arrays[name].tobytes() for name in self._source.deciding]

    def _load_artifact(self, artifact: Artifact, variants: list[Variant]) -> None:
        """All of its plans for this device, or those of the `variants`' families."""
        runnable = {target.isa for target in self.session.device.targets}
        held = [Variant.of(plan) for plan in artifact.plans if plan.isa in runnable]
        for family in dict.fromkeys(self.batcher.family(variant)[0] for variant in variants or held):
            for size in self.batcher.ladder(family) or [1]:  # Without any, loading says how to build one.
                self._load(family, size)

    def _load_model(self, variants: list[Variant], climb: bool) -> None:
        """The `variants`, and if it may `climb`, each at every size of a batch until one can't be shared."""
        if not variants:
            _log.info(
                "No shapes were given, so each is compiled when it is first sent, up to %d of them. "
                "Give --shape or --bucket to compile before serving.",
                self._budget,
            )
        for family, rows in sorted(map(self.batcher.family, variants), key=lambda found: found[1]):
            for size in self.batcher.ladder(family) if climb and not family.sizes else ():
                if family.why_unbatchable:
                    break
                try:
                    self._load(family, size)
                except (InputError, ModelError, OutOfMemoryError) as error:
                    if size == rows == 1:
                        raise
                    if family.room:
                        _log.info("Batches stay below %d rows: %s", size, error)
                    else:
                        self.batcher.refuse(family, f"it can't take a batch of {size}: {error}")
                    break
            if rows not in family.sizes:
                self._load(family, rows)

    def _load(self, family: Family, size: int) -> None:
        """Load a plan for good, and run it once, so that no client pays for its first run."""
        variant = family.at(size)
        plan = self.session.keep(variant).plan
        zeros = {spec.name: np.zeros(variant.shapes[spec.name], numpy_type(spec.dtype)) for spec in plan.inputs}
        with suppress(InputError):  # Zeros may be no valid input.
            self.session.run({**zeros, **variant.values})
        self._plans.setdefault(family, plan)
        family.most = max(family.most, size)
        self.batcher.prepare(family, size)

    def _compile(self, family: Family, size: int) -> asyncio.Task[str] | None:
        key = family.at(size).key
        if key not in self._compiles and self._compiler and len(self._compiles) < self._budget:
            self._compiles[key] = asyncio.create_task(self._add(self._compiler, family.at(size)))
        return self._compiles.get(key)

    async def _add(self, compiler: Compiler, variant: Variant) -> str:
        async with self._compiling:
            try:
                await compiler.build(variant)
                await in_background(lambda: self._load(*self.batcher.family(variant)))
            except (InputError, ModelError) as error:  # No kernel was built, so it does not count.
                del self._compiles[variant.key]
                return str(error)
            except (OutOfMemoryError, ToolchainError) as error:
                return f"{error} To allow it, give it with --shape."
            except TrivetError as error:
                return str(error)
        _log.info("Compiled for %s (%d of at most %d).", variant, len(self._compiles), self._budget)
        return ""

    def _unserved(self, variant: Variant, family: Family) -> RequestError:
        served = [str(each.at(size)) for each in self.families for size in each.sizes[-1 if each.room else 0 :]]
        listed = "; ".join(served[:8] + [f"and {len(served) - 8} more"] * (len(served) > 8)) or "none"
        reason = (
            f" Rows are not padded or split: {family.why_unbatchable}."
            if family.batched and family.why_unbatchable
            else ""
        )
        if not self._compiler:
            remedy = "Send one of those, or compile the artifact with this one."
        else:
            spent = f"It has used all {self._budget} compiles for clients' shapes. " * bool(self._budget)
            remedy = f"{spent}Send one of those, or start the server with --shape, --bucket or --max-compiles."
        return RequestError(400, f"The server has no plan for {variant}.{reason} It has plans for: {listed}. {remedy}")


def _row_bytes(plan: Plan) -> int:
    """Of the outputs of a plan whose rows are independent."""
    return sum(tensor_bytes(replace(spec, shape=spec.shape[1:])) for spec in plan.outputs)
