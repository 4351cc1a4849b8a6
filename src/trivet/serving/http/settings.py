"""What `trivet serve` was asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trivet.runtime.signature import Shapes, Values

DEFAULT_COMPILES = 32


@dataclass(frozen=True)
class Settings:
    name: str  # The model's.
    port: int
    max_batch: int
    max_queue: int
    max_body: int  # In bytes.
    max_compiles: int | None  # For clients' shapes. By default there are some only if no shapes are given.
    timeout: float
    device: str
    precision: str | None = None
    keep_fp32: tuple[str, ...] = ()
    shapes: Sequence[Shapes] = ({},)
    max_shapes: Shapes | None = None
    values: Sequence[Values] = ({},)
    buckets: Mapping[str, Sequence[int]] = field(default_factory=dict)
