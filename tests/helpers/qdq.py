"""Small graphs in QDQ form, calibrated as a quantiser would."""

import re
from dataclasses import dataclass

import numpy as np

from tests.helpers.oracle import Case


@dataclass
class QdqCase(Case):
    """Its outputs are codes. The oracle sums floats, so a few may be rounded the other way."""

    def check_outputs(self, outputs, precision=None):
        assert list(outputs) == list(self.expected)
        for name, expected in self.expected.items():
            assert (outputs[name].shape, outputs[name].dtype) == (expected.shape, expected.dtype)
            error = abs(outputs[name].astype(int) - expected)
            assert error.max(initial=0) <= 1
            assert np.count_nonzero(error) <= error.size * (0.05 if precision else 0.002) + 1


class Qdq:
    """Nodes as a `Case` takes them. Inputs, outputs and each value written `name~` are quantised to fit their range.

    A weight whose name starts with w is quantised along its first axis, or along its second if its name ends in t.
    """

    def __init__(self, nodes, inputs, weights, *, dtype=np.int8, symmetric=False, weight_type=np.int8):
        self.inputs, self.weights, self._dtype, self._symmetric = inputs, {}, dtype, symmetric
        rng, floats = np.random.default_rng(1), {}
        for name, value in weights.items():
            floats[name] = rng.normal(0.02, 0.2, value).astype(np.float32) if isinstance(value, tuple) else value
        marked = [*re.findall(r"(\w+)~", nodes), *re.findall(r"\b(y\d*) =", nodes)]
        nodes = re.sub(r"\by(\d*) =", r"result\1 =", nodes.replace("~", ""))
        marked = [re.sub(r"^y(\d*)$", r"result\1", name) for name in marked]
        copies = "".join(f"; y{i} = Identity({name})" for i, name in enumerate(marked))
        probe = Case(nodes + copies, inputs, floats)
        values = dict(zip(marked, probe.expected.values(), strict=True))

        before = [self._weight(name, x, weight_type) for name, x in floats.items() if name.startswith("w")]
        self.weights |= {name: x for name, x in floats.items() if not name.startswith("w")}
        for name in (name for name in inputs if name.startswith("x")):
            nodes = re.sub(rf"\b{name}\b", f"{name}_rounded", nodes)
            before.append(self._pair(name, f"{name}_rounded", probe.feeds[name]))
        for name, value in values.items():
            pair = self._pair(f"{name}_exact", name, value)
            if name.startswith("result"):
                pair = pair.replace(f"{name}_codes", name.replace("result", "y"))
            nodes = re.sub(rf"\b{name} = ([^)]*\))", rf"{name}_exact = \1; {pair}", nodes)
        self.nodes = "; ".join([*before, nodes])

    def case(self, **shapes):
        return QdqCase(self.nodes, self.inputs | shapes, self.weights)

    def _pair(self, exact, name, value):
        scale, zero = _fitted(value, None, self._dtype, symmetric=self._symmetric)
        self.weights |= {f"{name}_scale": scale, f"{name}_zero": zero}
        parameters = f"{name}_scale, {name}_zero"
        codes = f"{name}_codes"
        return f"{codes} = QuantizeLinear({exact}, {parameters}); {name} = DequantizeLinear({codes}, {parameters})"

    def _weight(self, name, value, dtype):
        axis = int(name.endswith("t"))
        others = tuple(each for each in range(value.ndim) if each != axis)
        scale, zero = _fitted(value, others, dtype, symmetric=dtype is np.int8)
        codes = np.rint(value / np.expand_dims(scale, others)) + np.expand_dims(zero, others)
        codes = codes.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        self.weights |= {f"{name}_codes": codes, f"{name}_scale": scale, f"{name}_zero": zero}
        return f"{name} = DequantizeLinear<axis={axis}>({name}_codes, {name}_scale, {name}_zero)"


def _fitted(value, axes, dtype, *, symmetric):
    least, most = value.min(axes, initial=0), value.max(axes, initial=0)
    if symmetric:
        scale = np.maximum(-least, most) / 127
        zero = np.full_like(scale, 128)
    else:
        scale = (most - least) / 255
        zero = np.rint(-least / scale)
    return np.asarray(scale, np.float32), np.asarray(zero + np.iinfo(dtype).min).astype(dtype)
