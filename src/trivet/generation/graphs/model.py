"""A decoder and its samplers, as one model for the compiler."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from trivet.compiler.frontend import Model
from trivet.errors import UnsupportedError
from trivet.generation.steps import INPUTS, OUTPUTS, Capacity, Step

if TYPE_CHECKING:
    from trivet.compiler.graph import Graph
    from trivet.compiler.ir import Shape
    from trivet.compiler.ir.semantics import Array
    from trivet.generation.graphs.decoder import Decoder


@dataclass(frozen=True, eq=False)
class StepModel(Model):
    original: Model = field(kw_only=True)

    @staticmethod
    def of(model: Model) -> StepModel:
        if not (logits := tuple(spec for spec in model.outputs if spec.name == "logits")):
            raise UnsupportedError(f"{model.name} has no output 'logits'. Export it for generating text.")
        model = replace(model, outputs=logits, selection=("logits",))
        model.require_support()
        digest = hashlib.sha256(f"steps of {model.digest}".encode()).hexdigest()
        steps = replace(model, inputs=INPUTS, outputs=OUTPUTS, deciding=("step",), digest=digest)
        return StepModel(**vars(steps), original=model)

    @functools.cached_property
    def decoder(self) -> Decoder:
        from trivet.generation.graphs.decoder import Decoder

        return Decoder(self.original)

    def part_for(self, values: Mapping[str, Array]) -> str:
        return {Step.PREFILL: " the prompt's step", Step.DECODE: " a token's step"}.get(values["step"][0], " a sampler")

    def lowerer(self, values: Mapping[str, Array] | None = None) -> Callable[[Mapping[str, Shape]], Graph]:
        from trivet.compiler.graph import Graph, Output, build, ops
        from trivet.compiler.ir import I32
        from trivet.generation.graphs.sampler import sample

        assert values
        number, *fields = values["step"].tolist()
        step, capacity = Step(number), Capacity(*fields)

        def lower(shapes: Mapping[str, Shape]) -> Graph:
            slots, chunk = (build.make(ops.Input(name), [], shapes[name], I32) for name in ("slots", "chunk"))
            if step <= Step.DECODE:
                sampled = build.full((0,), 0, I32)
                updates = self.decoder.step(capacity, slots, chunk if step is Step.PREFILL else None, *shapes["past"])
            else:
                sampled, updates = sample(step, capacity.slots, self.decoder.vocabulary, slots)
            return Graph((Output("sampled", sampled, I32), *(Output("", x, x.dtype) for x in updates)))

        return lower
