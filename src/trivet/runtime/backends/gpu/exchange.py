"""A run whose inputs and outputs stay on the GPU, in order with the caller's streams."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from trivet.runtime.backends.gpu.context import Context, Handle, address
from trivet.runtime.backends.gpu.driver import Driver
from trivet.runtime.backends.gpu.results import DeviceTensor, Results
from trivet.runtime.backends.gpu.staging import Staging
from trivet.runtime.device import Resource, Span
from trivet.runtime.dlpack import View
from trivet.runtime.faults import FaultWords


class Exchange:
    """It serves one thread at a time."""

    def __init__(self, driver: Driver, context: Context, staging: Staging, results: Results) -> None:
        self.place, self.stream = results.place, cast(int, context.stream)
        self._call, self._context, self._staging, self._results = driver.call, context, staging, results
        with context:
            untimed = driver.vendor.constants.event_untimed
            self._read = context.create("event_create", untimed, destroy="event_destroy").value

    def run(
        self,
        inputs: Sequence[tuple[Span, View | NDArray[Any]]],
        recording: Resource,
        outputs: Sequence[tuple[Span, tuple[int, ...], np.dtype[Any]]],
        earlier: FaultWords | None,
    ) -> list[DeviceTensor]:
        """Queue the run, and return once the inputs have been read.

        DLPack has no way to hold back the producer's stream, which could otherwise change or reuse their memory first.
        That wait also ends the run before this one, so it brings that run's fault words, `earlier`, to the host.
        """
        call, stream, tensors, blocks = self._call, self.stream, [], []
        for span, shape, dtype in outputs:
            blocks.append(self._results.take(span.nbytes))
            tensors.append(DeviceTensor(self._results, blocks[-1], shape, dtype))

        def launch() -> None:
            call("event_record", self._read, stream)
            call("replay_launch", cast(Handle, recording).value, stream)
            for (span, _, _), block in zip(outputs, blocks, strict=True):
                if span.nbytes:
                    call("copy", block.memory.value, address(span), span.nbytes, stream)
                call("event_record", block.filled.value, stream)
            call("event_synchronize", self._read)

        with self._context:
            for span, source in inputs:
                if not isinstance(source, View):
                    self._staging.upload([span], [source])
                elif span.nbytes:
                    call("copy", address(span), source.address, span.nbytes, stream)
            if earlier:
                self._staging.download_behind(earlier.span, earlier.words, launch)
            else:
                launch()
        return tensors
