"""The user's spec: a Python file that gives a launch and its right answer for each size."""

import contextlib
import math
import operator
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from trivet.errors import UsageError
from trivet.tools.kernelcheck.source import read_text

Array = NDArray[Any]
Extent = tuple[int, int, int]

_REQUIRED, _OPTIONAL = ("grid", "block", "args", "expect"), ("shared", "symbols", "rtol", "atol")
_MAX_GRID, _MAX_BLOCK, _MAX_THREADS, _MAX_SHARED = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024, 227 << 10


class LaunchError(UsageError):
    """No GPU would start this launch, or its arrays can't be made."""


@dataclass(frozen=True)
class Case:
    size: int
    grid: Extent
    block: Extent
    shared: int
    args: list[Any]
    expect: dict[int, Array | None]  # None: scratch memory, whose contents don't matter.
    symbols: dict[str, bytes]
    rtol: float | None
    atol: float | None


class Spec:
    def __init__(self, path: Path) -> None:
        self.path = path
        text, module = read_text(path), types.ModuleType("trivet_spec")
        module.__file__, self._names = str(path), vars(module)
        sys.modules[module.__name__] = module  # A dataclass in the spec looks its module up there.
        with self._running("on loading"):
            exec(compile(text, str(path), "exec", dont_inherit=True), self._names)
        kernel, sizes = self._names.get("kernel"), self._names.get("sizes")
        if not isinstance(kernel, str) or not re.fullmatch(r"[\w:]+ *(<[\w:<>(),.*+\- ]*>)? *", kernel):
            raise UsageError(f'{path} must name its kernel, as in kernel = "vector_add" or "reduce<float, 256>".')
        if not callable(self._names.get("case")):
            raise UsageError(f"{path} must define case(n, rng), which returns dict({'=, '.join(_REQUIRED)}=).")
        self.kernel = kernel
        try:
            self.sizes = None if sizes is None else sorted({*map(operator.index, sizes)})
        except TypeError:
            self.sizes = []
        if self.sizes is not None and min(self.sizes, default=-1) < 0:
            raise UsageError(f"In {path}, `sizes` must list whole numbers, as in sizes = [1, 33, 1000].")

    def case(self, size: int) -> Case:
        """The case of this size. Its random numbers are seeded, so it is the same each time."""
        with self._running(f"at n = {size}"):
            given = self._names["case"](size, np.random.default_rng(size))
        try:
            return self._parse(size, given)
        except (TypeError, ValueError, LaunchError) as error:
            kind = LaunchError if isinstance(error, LaunchError) else UsageError
            raise kind(f"In {self.path} at n = {size}, {error}.") from None

    def first_case(self) -> Case:
        return self.case(self.sizes[0] if self.sizes else 1)

    def _parse(self, size: int, given: object) -> Case:
        if not isinstance(given, Mapping) or not {*_REQUIRED} <= given.keys() <= {*_REQUIRED, *_OPTIONAL}:
            found = f"has {', '.join(map(str, given))}" if isinstance(given, Mapping) else f"is {type(given).__name__}"
            raise ValueError(
                f"the case {found}. Return a dict of {', '.join(_REQUIRED)}; {', '.join(_OPTIONAL)} are optional"
            )
        args, expect = given["args"], given["expect"]
        if not isinstance(args, list | tuple):
            raise TypeError("`args` must be a list")
        if not isinstance(expect, Mapping) or all(value is None for value in expect.values()):
            raise TypeError("`expect` must map an argument's index to its value afterwards, as in {2: a + b}")
        grid, block = _extent("grid", given["grid"], _MAX_GRID), _extent("block", given["block"], _MAX_BLOCK)
        shared = given.get("shared", 0)
        if not isinstance(shared, int | np.integer):
            raise TypeError("`shared` must be a whole number of bytes")
        if math.prod(block) > _MAX_THREADS:
            raise LaunchError(f"the block has {math.prod(block)} threads. A GPU allows {_MAX_THREADS}")
        if not 0 <= shared <= _MAX_SHARED:
            raise LaunchError(f"`shared` is {shared} bytes. No GPU allows more than {_MAX_SHARED}")
        symbols = given.get("symbols", {})
        if not isinstance(symbols, Mapping) or not all(
            isinstance(x, np.ndarray | np.generic) for x in symbols.values()
        ):
            raise TypeError("`symbols` must map the name of a __constant__ or __device__ variable to a NumPy value")
        tolerances = [given.get(name, self._names.get(name)) for name in ("rtol", "atol")]
        if not all(
            x is None or (isinstance(x, int | float | np.number) and 0 <= float(x) < math.inf) for x in tolerances
        ):
            raise ValueError("`rtol` and `atol` must be numbers, and not negative")
        expected = {index: _expected(index, value, args) for index, value in expect.items()}
        symbols = {str(name): value.tobytes() for name, value in symbols.items()}
        return Case(size, grid, block, int(shared), list(args), expected, symbols, *tolerances)

    @contextlib.contextmanager
    def _running(self, when: str) -> Iterator[None]:
        """Run the spec's code. It can import modules beside it, and `np.empty` is poisoned so it can't pass by luck."""
        try:
            with (
                mock.patch.multiple(np, empty=_poisoning(np.empty), empty_like=_poisoning(np.empty_like)),
                mock.patch.object(sys, "path", [str(self.path.absolute().parent), *sys.path]),
                contextlib.redirect_stdout(sys.stderr),
            ):
                yield
        except (Exception, SystemExit) as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.path)
            ]
            place = f"{self.path}:{lines[-1]}" if lines else self.path
            remedy = ", or list the sizes that it takes in `sizes`" * when.startswith("at")
            raise (LaunchError if isinstance(error, MemoryError) else UsageError)(
                f"{place} failed {when} with {type(error).__name__}: {error}. Correct it{remedy}."
            ) from None


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


def is_blank(array: Array) -> bool:
    """Whether the array still holds the poison that `np.empty` filled it with."""
    return array.itemsize * array.size > 2 and bool((array.reshape(-1).view(np.uint8) == _poison(array.dtype)).all())


def _poison(dtype: np.dtype[Any]) -> int:
    return 0xFF if is_float(dtype) else 0xA5  # A NaN, or an unlikely integer.


def _poisoning(make: Callable[..., Array]) -> Callable[..., Array]:
    def poisoned(*arguments: Any, **options: Any) -> Array:
        array = make(*arguments, **options)
        if type(array) is np.ndarray and not array.dtype.hasobject and array.itemsize:
            array.ravel("K").view(np.uint8).fill(_poison(array.dtype))
        return array

    return poisoned


def _extent(name: str, given: Any, limits: Extent) -> Extent:
    numbers = list(given) if isinstance(given, list | tuple | np.ndarray) else [given]
    if not 1 <= len(numbers) <= 3 or not all(isinstance(number, int | np.integer) for number in numbers):
        raise TypeError(f"`{name}` is {given!r}. Give one to three whole numbers")
    x, y, z, *_ = *map(int, numbers), 1, 1
    if not all(1 <= number <= limit for number, limit in zip((x, y, z), limits, strict=True)):
        raise LaunchError(f"`{name}` is {x, y, z}. A GPU allows from (1, 1, 1) to {limits}")
    return x, y, z


def _expected(index: object, value: object, args: list[Any] | tuple[Any, ...]) -> Array | None:
    if not isinstance(index, int) or not 0 <= index < len(args) or not isinstance(args[index], np.ndarray):
        raise ValueError(f"`expect` names {index!r}, which is not the index of an array in `args`")
    if value is None:
        return None
    array, output = np.asarray(value), args[index]
    if array.dtype.kind in "OSU" or (array.ndim and array.size != output.size):
        raise ValueError(f"expect[{index}] must hold {output.size} numbers, as its argument does")
    return array.reshape(output.shape).copy() if array.ndim else np.full(output.shape, array)
