"""Work on large arrays, in pieces that all the cores share. NumPy and `hashlib` release the GIL meanwhile."""

import itertools
import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

_T = TypeVar("_T")

_PIECE = 1 << 21
"""Elements. A piece's temporaries are small beside a weight, but each call on one outlasts a handover of the GIL."""

_MOST_THREADS = 8
_WORKER = "trivet-piece"


def in_pieces(work: Callable[[slice], _T], rows: int, row_size: int = 1) -> list[_T]:
    """The results of `work` for consecutive slices of `range(rows)`. There is at least one."""
    step = max(1, _PIECE // max(row_size, 1))
    if rows <= step or threading.current_thread().name.startswith(_WORKER):
        return [work(slice(0, rows))]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), _WORKER) as pool:
        return list(pool.map(work, (slice(start, min(start + step, rows)) for start in range(0, rows, step))))


@dataclass(frozen=True)
class LazyArray:
    """An array of which any rows can be computed alone. A chain of them is never in memory but for its result."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rows: Callable[[slice], NDArray[Any]]
    row_size: int  # The most elements that a row has, here or earlier in the chain.

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            return self.rows(rows).astype(self.dtype, copy=False)


Rows: TypeAlias = NDArray[Any] | LazyArray


def by_rows(
    function: Callable[..., NDArray[Any]], arrays: Sequence[Rows], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> LazyArray:
    """`function(*arrays)`, where each row depends only on the same row of each of them."""
    row_size = max(math.prod(shape[1:]), *map(_row_size, arrays))
    return LazyArray(shape, dtype, lambda rows: function(*(array[rows] for array in arrays)), row_size)


def stacked(arrays: Sequence[Rows], dtype: np.dtype[Any]) -> LazyArray:
    """The arrays, one below the other."""
    *starts, count = itertools.accumulate((array.shape[0] for array in arrays), initial=0)

    def some(rows: slice) -> NDArray[Any]:
        ends = (
            (x, max(rows.start - at, 0), min(rows.stop - at, x.shape[0])) for x, at in zip(arrays, starts, strict=True)
        )
        return np.concatenate([x[start:stop] for x, start, stop in ends if start < stop], dtype=dtype, casting="unsafe")

    return LazyArray((count, *arrays[0].shape[1:]), dtype, some, max(map(_row_size, arrays)))


def whole(array: Rows) -> NDArray[Any]:
    if not isinstance(array, LazyArray):
        return array
    result = np.empty(array.shape, array.dtype)
    in_pieces(lambda rows: result.__setitem__(rows, array[rows]), len(result), array.row_size)
    return result


def of_rows(function: Callable[[NDArray[Any]], _T], array: Rows) -> list[_T]:
    """A function's results for pieces of an array, each of which is some whole rows."""
    if len(array.shape) < 2:
        return [function(np.atleast_1d(whole(array)))]
    return in_pieces(lambda rows: function(array[rows]), array.shape[0], _row_size(array))


def _row_size(array: Rows) -> int:
    return array.row_size if isinstance(array, LazyArray) else math.prod(array.shape[1:])
