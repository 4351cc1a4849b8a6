"""Fitting a file's arrays to the model, and its outputs back to the file."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from trivet.inputs import Feeds
from trivet.inputs.layout import is_stack_of_planes
from trivet.runtime.artifact import Artifact, TensorSpec
from trivet.runtime.artifact.ports import Ports
from trivet.runtime.marshalling import Marshaller, as_arrays
from trivet.runtime.padding import Padding, pad
from trivet.runtime.signature import batched_inputs, bind_shapes, check_feeds, shapes_of
from trivet.serving.batcher import with_open_batch

if TYPE_CHECKING:
    from trivet.compiler.frontend import Model


@dataclass(frozen=True)
class InputFormat:
    """How files are fitted to a model's inputs."""

    inputs: tuple[TensorSpec, ...]  # With the batch axis open, even if the model fixes it.
    readable: tuple[TensorSpec, ...]  # Those that files give, in the shapes that one text is fitted to.
    image: TensorSpec | None  # The same for an image, if the model takes one.
    batched: tuple[str, ...]  # Those whose first axis is the batch.
    fixed: int  # The size of a batch axis that the model fixes above 1, or 0.
    ports: Ports | None

    @classmethod
    def of(cls, source: Model | Artifact, readable: Sequence[TensorSpec]) -> Self:
        declared = [spec for spec in source.inputs if spec.name in {each.name for each in readable}]
        fixed = 0 if batched_inputs(source.inputs, source.deciding) else _fixed_batch(declared, source.outputs)
        inputs = with_open_batch(source, fixed)
        batched = batched_inputs(inputs, source.deciding)
        single = (replace(spec, shape=(1, *spec.shape[1:])) if spec.name in batched else spec for spec in readable)
        image = readable[0] if len(readable) == 1 and len(readable[0].shape) in (3, 4) else None
        if image and image.name in batched:  # Its pages are rows, unless the open axis is its height or its channels.
            (original,) = (spec for spec in inputs if spec.name == image.name)
            if len(image.shape) == 4 or is_stack_of_planes(original):
                image = replace(image, shape=("?", *image.shape[1:]))
        return cls(inputs, tuple(single), image, batched, fixed, source.ports)

    def fitting(self, kind: str | None) -> tuple[TensorSpec, ...]:
        """The inputs that a file of this kind is fitted to."""
        return (self.image,) if kind == "image" and self.image else self.readable

    def takes(self, kind: str | None) -> bool:
        """Whether a file of this kind is meant for the model at all. A README among images is not."""
        only = self.readable[0] if len(self.readable) == 1 else None
        if kind == "image":
            return self.image is not None
        if kind == "text":
            ids = only or next((spec for spec in self.readable if spec.name == "input_ids"), None)
            return ids is not None and "int" in ids.dtype and len(ids.shape) in (1, 2)
        return kind == "array"


class Sample:
    """One file's inputs, checked and in the model's rank."""

    def __init__(self, input_format: InputFormat, feeds: Feeds, values: Feeds) -> None:
        bare = [
            spec.name
            for spec in input_format.readable
            if spec.name in feeds and spec.shape[:1] == (1,) and feeds[spec.name].ndim == len(spec.shape) - 1
        ]
        feeds = feeds | {name: feeds[name][None] for name in bare}
        self._bare = bool(bare)
        self.arrays = check_feeds(input_format.inputs, values | feeds)
        self._shapes = bind_shapes(input_format.inputs, shapes_of(self.arrays))
        self._batched, self._ports = input_format.batched, input_format.ports
        counts = {self._shapes[name][0] for name in input_format.batched}
        self.rows = counts.pop() if len(counts) == 1 else 0  # It is 0 if the sample can't be stacked.
        self._padding: Padding | None = None  # Set if it was padded.

    @property
    def stack_key(self) -> Hashable:
        """Samples with equal keys can be stacked. They must agree in every input that has no batch axis."""
        if not self.rows:
            return self
        return tuple(
            x.shape[1:] if name in self._batched else (x.shape, x.tobytes()) for name, x in self.arrays.items()
        )

    def pad(self, padding: Padding) -> None:
        if (shapes := padding.round_up(self._shapes)) != self._shapes:
            self.arrays, self._padding = {name: pad(self.arrays[name], shapes[name]) for name in shapes}, padding

    def finish(self, outputs: Feeds) -> Feeds:
        """The outputs without whatever was added to the inputs."""
        if self._padding:
            outputs = self._padding.trim(outputs, self._shapes)
        if self._ports:
            outputs = as_arrays(Marshaller(self._ports).unpack(outputs))
        if self._bare:
            outputs = {name: array[0, ...] if array.shape[:1] == (1,) else array for name, array in outputs.items()}
        return outputs


def _fixed_batch(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
    """The size that every input and output starts with. It is 0 if there is none, or if it may be image channels."""
    first, *others = {spec.shape[0] if spec.shape else 0 for spec in (*inputs, *outputs)}
    ranks = [len(spec.shape) for spec in inputs]
    if others or isinstance(first, str) or max(ranks, default=0) < 2 or (ranks == [3] and first in (3, 4)):
        return 0
    return first if first > 1 else 0
