"""Runs one launch twice, and keeps the result if both runs are free of faults and agree.

The second run takes threads in the opposite order, and puts each buffer against the guard at its other end.
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
import threading
from typing import NamedTuple

import numpy as np

from trivet.errors import DeviceError
from trivet.runtime.device import Call
from trivet.tools.simulator import tensor_maps
from trivet.tools.simulator.library import Fault, LaunchParams, LoadedKernel, scheduler
from trivet.tools.simulator.memory import AliasSet, Bytes, GuardedPages, alias_sets, view

_running = threading.Lock()  # The scheduler's state is global.


class SimulationError(DeviceError):
    """A kernel did something that is undefined on a GPU."""

    def __init__(self, kernel: str, fault: str) -> None:
        super().__init__(f"Kernel {kernel}: {fault}.")


class _Mapping(NamedTuple):
    """An argument or shared memory, at the address where the kernel sees it."""

    name: str
    copy: GuardedPages
    address: int
    nbytes: int
    writable: bool

    def distance(self, address: int) -> int:
        return max(self.address - address, address - (self.address + self.nbytes - 1), 0)


def simulate(kernel: LoadedKernel, call: Call, subgroup: int, time_limit: float) -> None:
    """Device memory changes only if the call has no fault."""
    access = kernel.descriptor.access.decode()
    found = alias_sets(call.arguments)
    written = [alias_set for alias_set in found if any(access[index] != "r" for index in alias_set.arguments)]

    def run(backwards: bool) -> list[Bytes]:
        with contextlib.ExitStack() as stack:
            ranks = range(kernel.descriptor.cluster)
            shared = [stack.enter_context(GuardedPages(call.shared_bytes, 0, at_end=backwards)) for _ in ranks]
            buffers = [_Mapping("shared memory", copy, copy.address, call.shared_bytes, True) for copy in shared]
            addresses = [0] * len(call.arguments)
            copies = []
            for alias_set in found:
                copy = stack.enter_context(GuardedPages(alias_set.span.nbytes, alias_set.span.offset, at_end=backwards))
                copy.data[:] = view(alias_set.span)
                for index, span in alias_set.arguments.items():
                    address = addresses[index] = copy.address + span.offset - alias_set.span.offset
                    buffers.append(_Mapping(f"argument {index}", copy, address, span.nbytes, access[index] != "r"))
                if alias_set in written:
                    copies.append(copy)
                else:
                    copy.make_read_only()
            for tensor_map in call.maps:
                encoded = tensor_maps.encode(tensor_map, addresses[tensor_map.argument])
                copy = stack.enter_context(GuardedPages(encoded.size, 0, at_end=False))
                copy.data[:] = encoded
                addresses.append(copy.address)
            before = {copy: copy.pages.copy() for copy in (*shared, *copies)}
            memory = _pointers(addresses), _pointers([copy.address for copy in shared])
            sizes = call.shared_bytes, call.grid, call.threads, subgroup
            launch = LaunchParams(ctypes.pointer(kernel.descriptor), *memory, *sizes, call.dependent_launch, backwards)
            if fault := _execute(launch, time_limit):
                place = f" {_describe_address(fault.address, buffers)}" if fault.bad_access else ""
                raise SimulationError(kernel.name, fault.text.decode() + place)
            for copy, pages in before.items():
                if (stray := _stray_write(copy, pages, buffers)) is not None:
                    raise SimulationError(kernel.name, f"a thread wrote {_describe_address(stray, buffers)}")
            return [copy.data.copy() for copy in copies]

    results = run(backwards=False)
    for alias_set, first, second in zip(written, results, run(backwards=True), strict=True):
        if any(access[index] == "w" for index in alias_set.arguments) and not np.array_equal(first, second):
            raise SimulationError(kernel.name, _describe_race(alias_set, int(np.argmax(first != second)), access))
    for alias_set, result in zip(written, results, strict=True):
        view(alias_set.span)[:] = result


def _pointers(addresses: list[int]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(addresses))(*addresses)


def _execute(launch: LaunchParams, time_limit: float) -> Fault | None:
    fault, library = Fault(), scheduler()
    watchdog = threading.Timer(time_limit, signal.pthread_kill, (threading.get_ident(), signal.SIGURG))
    with _running:
        watchdog.start()
        try:
            return None if library.trivet_run(launch, fault) else fault
        finally:
            watchdog.cancel()
            watchdog.join()


def _stray_write(copy: GuardedPages, before: Bytes, buffers: list[_Mapping]) -> int | None:
    """The first address that changed, yet belongs to no writable buffer. Guards trap only whole pages."""
    changed = copy.pages != before
    for buffer in buffers:
        if buffer.copy is copy and buffer.writable:
            changed[buffer.address - copy.base :][: buffer.nbytes] = False
    return copy.base + int(np.argmax(changed)) if changed.any() else None


def _describe_address(address: int, buffers: list[_Mapping]) -> str:
    """Describe an address that the kernel may not touch, or may not write."""
    near = [buffer for buffer in buffers if buffer.copy.covers(address)]
    if not near:
        return f"address {address:#x}, far outside every argument"
    buffer = min(near, key=lambda buffer: buffer.distance(address))
    why = f"outside its {buffer.nbytes} bytes" if buffer.distance(address) else "which is const"
    return f"byte {address - buffer.address} of {buffer.name}, {why}"


def _describe_race(alias_set: AliasSet, byte: int, access: str) -> str:
    offset = alias_set.span.offset + byte
    index, span = next(
        (index, span)
        for index, span in alias_set.arguments.items()
        if access[index] != "r" and 0 <= offset - span.offset < span.nbytes
    )
    return (
        f"byte {offset - span.offset} of argument {index} depends on the order in which threads run: "
        "a race, such as a missing barrier or wait"
    )
