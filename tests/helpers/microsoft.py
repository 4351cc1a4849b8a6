"""Models of ONNX Runtime's own ops, which are checked with exact shapes and with run-time axes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx

from tests.helpers.oracle import Case
from tests.helpers.ranged import check_at_sizes
from trivet.runtime.artifact import Axis


@dataclass
class Filled:
    """An input with other values than normal floats. `fill` takes a generator, the shape and the sizes by name."""

    shape: tuple
    fill: Callable
    dtype: type = np.int32


def below(limit, *shape, dtype=np.int32):
    """Integers from zero up to a number or the size of an axis."""
    return Filled(shape, lambda rng, shape, sizes: rng.integers(sizes.get(limit, limit), size=shape), dtype)


def integers(least, stop, *shape, dtype):
    return np.random.default_rng(sum(shape)).integers(least, stop, shape).astype(dtype)


def floats(*shape, deviation=1.0):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32) * np.float32(deviation)


def spelt(nodes):
    """`@Op` is short for an op of the domain, and `_` for an input or output that is left out."""
    return re.sub(r"\b_\b", '""', nodes.replace("@", "com.microsoft."))


@dataclass
class Model:
    """In an input's shape, a string is a run-time axis: a name in `sizes`, or a formula of those names.

    Where ONNX Runtime has no kernel for the CPU, `meaning` says the same in ops that it does have.
    """

    nodes: str
    inputs: dict
    weights: dict = field(default_factory=dict)
    sizes: tuple = (dict(b=3, s=9), dict(b=1, s=1), dict(b=2, s=4))  # The first is for exact shapes.
    meaning: str = ""
    opset: int = 20

    def _size(self, size, sizes):
        return eval(size, {}, sizes) if isinstance(size, str) else size

    def at(self, sizes):
        rng, feeds = np.random.default_rng(0), {}
        for name, x in self.inputs.items():
            shape = tuple(self._size(size, sizes) for size in getattr(x, "shape", x))
            feeds[name] = np.asarray(x.fill(rng, shape, sizes), x.dtype) if isinstance(x, Filled) else shape
        weights = {name: floats(*x) if isinstance(x, tuple) else x for name, x in self.weights.items()}
        case = Case(spelt(self.meaning or self.nodes), feeds, weights, self.opset)
        if self.meaning:
            assert case.scales  # They too must come from the model that ONNX Runtime can run.
            del case.model.graph.node[:]
            case.model.graph.node.extend(onnx.parser.parse_graph(_graph(self.nodes)).node)
            case.model.opset_import.add(domain="com.microsoft", version=1)
        return case

    def check(self, backend, precision=None):
        return self.at(self.sizes[0]).check(backend, precision)

    def check_ranges(self, backend, precision=None):
        """One plan must serve all the sizes, and is given."""
        places = [(n, (name, i)) for name, x in self.inputs.items() for i, n in enumerate(getattr(x, "shape", x))]
        axes = []
        for name in dict.fromkeys(size for size, _ in places if isinstance(size, str)):
            seen = [self._size(name, sizes) for sizes in self.sizes]
            axes.append(Axis(name, tuple(at for size, at in places if size == name), min(1, *seen), max(seen)))
        plan, *others = check_at_sizes(backend, [self.at(sizes) for sizes in self.sizes], axes, precision)
        assert not others
        assert not any(axis.fixed_by for axis in plan.axes)
        return plan


def _graph(nodes):
    return f"case () => () {{ {spelt(nodes).replace(';', ' ')} }}"
