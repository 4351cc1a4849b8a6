"""The plans that the server runs: those that it loads before it is ready, and a bounded number that clients add."""

import asyncio
import functools
import logging
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from trivet import api
from trivet.compiler.frontend import Model
from trivet.compiler.frontend.deciding import MOST_ELEMENTS
from trivet.errors import InputError, ModelError, OutOfMemoryError, ToolchainError, TrivetError, UsageError
from trivet.runtime.artifact import Artifact, Plan
from trivet.runtime.artifact.extents import misfit
from trivet.runtime.buckets import Buckets
from trivet.runtime.padding import Arrays, Padding, is_padded, pad
from trivet.runtime.plans import runnable, serves
from trivet.runtime.signature import Shapes, Variant, batched_inputs, bind, shapes_of
from trivet.runtime.variants import variants_of
from trivet.serving.batcher import Batcher, BatchItem
from trivet.serving.groups import ShapeGroup, most_rows
from trivet.serving.http.confined import ConfinedCompiler
from trivet.serving.http.proposals import Proposals, has_rows, with_batch_axis
from trivet.serving.http.protocol import RequestError
from trivet.serving.http.refits import RefitBudget
from trivet.serving.http.settings import DEFAULT_COMPILES, Settings
from trivet.serving.http.threads import in_background

_MOST_ROUTES = 4096
_log = logging.getLogger("trivet")


@dataclass(frozen=True, slots=True)
class Route:
    """How requests with one set of shapes are run."""

    group: ShapeGroup
    rows: int
    given: Shapes
    padded: Shapes | None  # If the buckets of an artifact of version 3 change them.


class PlanRegistry:
    """The constructor loads and warms up the plans, which takes long. After that, only the event loop may use it."""

    def __init__(self, source: Model | Artifact, settings: Settings) -> None:
        self.plans: list[Plan] = []  # The session keeps them all, and is never asked for shapes that none serves.
        self._source, self._settings = source, settings
        self._routes: dict[Hashable, Route] = {}
        self._failures: dict[Hashable, str] = {}  # Why a client's shapes have no plan, by `Variant.key`.
        self._compiles: set[Hashable] = set()  # The keys of the variants that were compiled for clients.
        self._compiling: asyncio.Task[None] | None = None

        sizes, kind = settings.buckets, Buckets
        given = any([*settings.shapes, *settings.values, settings.max_shapes, settings.buckets])
        if isinstance(source, Artifact):
            api.check_artifact(source, settings.precision, settings.keep_fp32, buckets=sizes)
            sizes, kind = source.buckets, Padding if is_padded(source) else Buckets
            source = replace(source, buckets={})  # Requests are checked and padded before they are stacked.
        self._batched = batched = batched_inputs(source.inputs, source.deciding)
        batch_axes = {spec.shape[0] for spec in source.inputs if spec.name in batched}
        self._buckets = kind(source.inputs, source.deciding, {a: sizes[a] for a in sizes.keys() - batch_axes})
        self._budget = DEFAULT_COMPILES * (not given) if settings.max_compiles is None else settings.max_compiles
        axes = (size for spec in source.inputs for size in spec.shape[spec.name in batched :])
        if given or not (source.deciding or any(isinstance(size, str) for size in axes)):
            buckets = Buckets(source.inputs, source.deciding, sizes)
            variants = variants_of(
                source.inputs, source.deciding, settings.shapes, settings.values, buckets, settings.max_shapes
            )
        elif self._budget or isinstance(source, Artifact):
            variants = []
        else:
            raise UsageError(
                "The model has open shapes, and --max-compiles is 0. Give --shape, --max-shape, --bucket or --value."
            )

        self.session = api.load(source, settings.device, precision=settings.precision, keep_fp32=settings.keep_fp32)
        self._proposals = Proposals(source.inputs, self.session.device.memory_bytes)
        self._compiler = None
        if isinstance(source, Artifact):
            self._load_artifact(source, variants if given else [])
        else:
            self._compiler = ConfinedCompiler(
                source, self.session.device.targets[0], settings.precision, settings.keep_fp32
            )
            self._load_model(self._compiler, variants)
            self.session.before_refit = RefitBudget(settings.max_compiles).charge
        for plan in self.plans:
            if not misfit(plan, (full := Variant.of(plan)).shapes):  # Capacities need not be valid together.
                self.session.warm_up(full)
        if isinstance(self._buckets, Padding):
            self._buckets.learn(source.outputs, self.plans)
        exact = (most_rows(plan, batched) for plan in self.plans if not any(has_rows(x, batched) for x in plan.axes))
        self.batcher = Batcher(self.session, source, max([settings.max_batch, *exact]), copies=False)
        self.batcher.use(self.plans.copy())

    @property
    def max_rows(self) -> int:
        """The most rows in a batch, or 0 if requests are not batched."""
        plans = self.batcher.plans or ()
        rows = max((most_rows(plan, self._batched) for plan in plans), default=0)
        return 0 if rows < 2 or any(plan.why_unbatchable for plan in plans) else min(rows, self.batcher.max_rows)

    def known(self, arrays: Arrays) -> Route | None:
        """The route that arrays like these have taken before."""
        return self._routes.get(self._key(arrays))

    async def route(self, arrays: Arrays) -> Route:
        """Check the shapes, and compile for them if that is needed and allowed."""
        source, given = self._source, shapes_of(arrays)
        if vast := [name for name in source.deciding if arrays[name].size > MOST_ELEMENTS]:
            raise InputError(f"Input {vast[0]!r} decides a shape, so it may have at most {MOST_ELEMENTS} elements.")
        run = bind(source.inputs, source.deciding, given, {name: arrays[name] for name in source.deciding})
        capacities = self._buckets.round_up(run.shapes)  # It refuses what no bucket holds.
        padded = capacities if isinstance(self._buckets, Padding) and capacities != given else None
        group, rows = await self._served(replace(run, shapes=padded or run.shapes))
        if 0 < group.capacity < rows and rows * group.row_bytes > self._settings.max_body:
            raise RequestError(413, f"The answer for {rows} rows would be larger than --max-body. Send fewer at once.")
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        return self._routes.setdefault(self._key(arrays), Route(group, rows, given, padded))

    def item(self, route: Route, arrays: Arrays) -> BatchItem:
        if route.padded:
            arrays = {name: pad(arrays[name], shape) for name, shape in route.padded.items()}
        return self.batcher.item_in(route.group, route.rows, arrays)

    def trim(self, route: Route, results: Arrays) -> Arrays:
        return (
            self._buckets.trim(results, route.given) if route.padded and isinstance(self._buckets, Padding) else results
        )

    def _key(self, arrays: Arrays) -> Hashable:
        return *[array.shape for array in arrays.values()], *[arrays[name].tobytes() for name in self._source.deciding]

    # ---- Before the server is ready ----

    def _load_artifact(self, artifact: Artifact, variants: Sequence[Variant]) -> None:
        """Load all of its plans for this device, or only those that take the rows of the `variants`."""
        plans, wanted = runnable(artifact, self.session.device), set[int]()
        for variant in variants:
            group = ShapeGroup(variant, self._batched, 1)
            group.choose(plans)
            wanted |= set(map(id, group.plans)) or {id(self.session.keep(variant).plan)}  # Or it says how to build one.
        self.plans = [plan for plan in plans if id(plan) in wanted or not variants]
        for plan in self.plans:
            self.session.keep(Variant.of(plan))

    def _load_model(self, compiler: ConfinedCompiler, variants: Sequence[Variant]) -> None:
        """Load each variant, and a plan for batches of it unless it has a batch axis already."""
        if not variants:
            _log.info(
                "No shapes were given, so the first requests wait for a compile. "
                "Give --max-shape or --shape to compile before serving."
            )
        for variant in variants:
            if not variant.axes:
                self._keep(compiler, variant)
            if any(has_rows(axis, self._batched) for axis in variant.axes) or not self._load_batch(compiler, variant):
                self._keep(compiler, variant)

    def _load_batch(self, compiler: ConfinedCompiler, variant: Variant) -> bool:
        """Whether that gave plans that callers may share."""
        rows = self._settings.max_batch if self._batched else 1
        while rows > 1:
            try:
                plans = self._keep(compiler, replace(with_batch_axis(variant, self._batched, rows), exhaustive=True))
                return all(most_rows(plan, self._batched) > 1 and not plan.why_unbatchable for plan in plans)
            except OutOfMemoryError as error:
                _log.info("Batches stay below %d rows: %s", rows, error)
                rows //= 2
            except (InputError, ModelError) as error:
                _log.info("The model is not batched: it can't take a batch of %d: %s", rows, error)
                break
        return False

    def _keep(self, compiler: ConfinedCompiler, variant: Variant) -> Sequence[Plan]:
        plans = compiler.plans_of(variant, self.session.keep(variant).plan.weights)
        for plan in plans:
            if plan not in self.plans:
                self.plans.append(plan)
                self._proposals.learn(variant, plan)
        return plans

    # ---- Clients' shapes ----

    async def _served(self, run: Variant) -> tuple[ShapeGroup, int]:
        """Wait until some plan takes these shapes or their rows. Another client's compile may bring that."""
        while True:
            group, rows = self.batcher.group(run)
            if group.capacity or any(serves(plan, run) for plan in self.batcher.plans or ()):
                return group, rows
            if not self._compiling:
                if failure := self._failures.get(run.key):
                    raise RequestError(400, f"The server can't run {run}. {failure}")
                if not self._compiler or len(self._compiles) >= self._budget:
                    raise self._unserved(run, group)
                self._compiling = asyncio.create_task(self._add_plan(self._compiler, run, group))
            await asyncio.shield(self._compiling)

    async def _add_plan(self, compiler: ConfinedCompiler, run: Variant, group: ShapeGroup) -> None:
        """Prefer a plan for batches, unless the group has had its try. Only the last error is the client's."""
        try:
            if group.batched and not group.plans:
                batches = self._proposals.batches(group, self._settings.max_batch)
                if not await self._add_first(compiler, batches):
                    return
            if failure := await self._add_first(compiler, self._proposals.alone(run)):
                if len(self._failures) >= _MOST_ROUTES:
                    self._failures.clear()
                self._failures[run.key] = failure
        finally:
            self._compiling = None

    async def _add_first(self, compiler: ConfinedCompiler, variants: Iterable[Variant]) -> str:
        """Load the first variant that is within the limits, or else say why there is none."""
        failure = f"It has used all {self._budget} compiles for clients' shapes."
        for variant in variants:
            if variant.key in self._compiles or len(self._compiles) >= self._budget:
                continue
            self._compiles.add(variant.key)
            try:
                await compiler.build(variant)
                (plan,) = await in_background(functools.partial(self._keep, compiler, variant))
            except (InputError, ModelError) as error:  # No kernel was built, so it does not count.
                self._compiles.remove(variant.key)
                return str(error)
            except (OutOfMemoryError, ToolchainError) as error:
                failure = f"{error} To allow it, give it with --shape."
            except TrivetError as error:
                failure = str(error)
            else:
                self.batcher.use(self.plans.copy())
                self._routes.clear()
                _log.info("Compiled for %s (%d of at most %d).", Variant.of(plan), len(self._compiles), self._budget)
                return ""
        return failure

    def _unserved(self, run: Variant, group: ShapeGroup) -> RequestError:
        served = list(dict.fromkeys(str(Variant.of(plan)) for plan in self.plans))
        listed = "; ".join(served[:8] + [f"and {len(served) - 8} more"] * (len(served) > 8)) or "none"
        reason = (
            f" Rows are not padded or split: {group.why_unbatchable}."
            if group.batched and group.why_unbatchable
            else ""
        )
        if not self._compiler:
            remedy = "Send one of those, or compile the artifact with this one."
        else:
            spent = f"It has used all {self._budget} compiles for clients' shapes. " * bool(self._budget)
            remedy = f"{spent}Send one of those, or start the server with --shape, --max-shape or --max-compiles."
        return RequestError(400, f"The server has no plan for {run}.{reason} It has plans for: {listed}. {remedy}")
