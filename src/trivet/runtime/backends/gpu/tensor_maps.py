"""Encoding a `CUtensorMap` through NVIDIA's driver. The numbers are those of `cuda.h`."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import POINTER, c_char, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from typing import Any

import numpy as np

from trivet.runtime.artifact.sizing import Table
from trivet.runtime.backends.gpu.driver import Driver
from trivet.targets import TensorMap
from trivet.targets.tensor_map import LOWER, OFFSET, ROW_LENGTH, SHAPE, STRIDES, UPPER

MAP_BYTES = 128  # It is aligned to its size.
NO_INTERLEAVE, PROMOTE_128_BYTES, ZERO_FILL = 0, 2, 0
DATA_TYPES = {"uint8": 0, "float16": 6, "float32": 7, "tfloat32": 11}
SWIZZLES = {32: 1, 64: 2, 128: 3}  # By the bytes in a row of the box.


class TensorMaps:
    """The maps of some calls, each given with the address of its argument, at one size at a time.

    Each distinct one has a slot that a launch copies, and the driver's arguments for it point into a table of rows.
    So a new size takes one copy of the table, and one call for each map that has changed and is used.
    """

    def __init__(self, driver: Driver, maps: Sequence[tuple[TensorMap[Any], int]]) -> None:
        numbers: dict[tuple[TensorMap[Any], int], int] = {}
        self.numbers = [numbers.setdefault((replace(x, argument=0), address), len(numbers)) for x, address in maps]
        self._firsts, maps = np.unique(np.array(self.numbers, np.intp), return_index=True)[1], list(numbers)
        self._call, self._rows = driver.call, np.zeros((len(maps), ROW_LENGTH), np.int64)
        self._bases = np.array([address for _, address in maps], np.uint64)
        self._addresses, self._corners = self._bases.copy(), self._rows.astype(np.int32)
        self._storage = (c_char * ((len(maps) + 1) * MAP_BYTES))()
        start = ctypes.addressof(self._storage) + -ctypes.addressof(self._storage) % MAP_BYTES
        self.slots = range(start, start + len(maps) * MAP_BYTES, MAP_BYTES)
        self._requests = [self._request(number, each) for number, (each, _) in enumerate(maps)]
        self._stale = set(range(len(maps)))

    def resize(self, rows: Table) -> None:
        rows = rows[self._firsts]
        self._stale.update(np.flatnonzero((rows != self._rows).any(1)).tolist())
        self._rows[:], self._corners[:] = rows, rows
        self._addresses[:] = self._bases + rows[:, OFFSET].astype(np.uint64)

    def encode(self, numbers: Iterable[int]) -> None:
        for number in self._stale.intersection(numbers):
            self._call(*self._requests[number])
            self._stale.remove(number)

    def _request(self, number: int, tensor_map: TensorMap[Any]) -> tuple[Any, ...]:
        rank, box = len(tensor_map.shape), tensor_map.box
        address = c_void_p.from_address(self._addresses[number:].ctypes.data)
        extents = (self._rows[number, field].ctypes.data_as(POINTER(c_uint64)) for field in (SHAPE, STRIDES))
        tensor = self.slots[number], DATA_TYPES[tensor_map.dtype], rank, address, *extents
        options = NO_INTERLEAVE, SWIZZLES[tensor_map.swizzle_bytes], PROMOTE_128_BYTES, ZERO_FILL
        if not tensor_map.steps:
            return "tensor_map_tiled", *tensor, _array(*box), _array(*[1] * rank), *options
        corners = (self._corners[number, field].ctypes.data_as(POINTER(c_int)) for field in (LOWER, UPPER))
        return "tensor_map_im2col", *tensor, *corners, *box, _array(1, *tensor_map.steps, 1), *options


def _array(*values: int) -> ctypes.Array[c_uint32]:
    return (c_uint32 * len(values))(*values)
