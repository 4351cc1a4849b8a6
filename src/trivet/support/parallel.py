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
    result = np.empty(shape, dtype)

    def fill(rows: slice) -> None:
        with np.errstate(over="ignore"):
            result[rows] = function(*(array[rows] for array in arrays))

    in_pieces(fill, len(result), max(array[:1].size for array in (result, *arrays)))
    return result
