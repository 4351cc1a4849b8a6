"""Work on large arrays, in pieces that all the cores share. NumPy and `hashlib` release the GIL meanwhile."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

_T = TypeVar("_T")

_PIECE = 1 << 21
"""Elements. A piece's temporaries are small beside a weight, but each call on one outlasts a handover of the GIL."""

_MOST_THREADS = 16


def in_pieces(work: Callable[[slice], _T], rows: int, row_size: int = 1) -> list[_T]:
    """The results of `work` for consecutive slices of `range(rows)`. There is at least one."""
    step = max(1, _PIECE // max(row_size, 1))
    pieces = [slice(start, min(start + step, rows)) for start in range(0, max(rows, 1), step)]
    if len(pieces) == 1:
        return [work(pieces[0])]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        return list(pool.map(work, pieces))


def by_rows(
    function: Callable[..., NDArray[Any]], arrays: Sequence[NDArray[Any]], shape: Sequence[int], dtype: DTypeLike
) -> NDArray[Any]:
    """`function(*arrays)` as a new dense array, where each row depends only on the same row of each of them."""
    fill(result := np.empty(shape, dtype), *arrays, function=function)
    return result


def fill(result: NDArray[Any], *arrays: NDArray[Any], function: Callable[..., NDArray[Any]] = np.asarray) -> None:
    """The same into an array that exists. By default it copies, and converts the type."""

    def some(rows: slice) -> None:
        with np.errstate(over="ignore"):
            result[rows] = function(*(array[rows] for array in arrays))

    in_pieces(some, len(result), max(array[:1].size for array in (result, *arrays)))


def of_rows(function: Callable[[NDArray[Any]], _T], array: NDArray[Any]) -> list[_T]:
    """A function's results for pieces of an array, each of which is some whole rows."""
    rows = np.atleast_2d(array)
    return in_pieces(lambda piece: function(rows[piece]), len(rows), rows[:1].size)
