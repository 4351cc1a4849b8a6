"""Attention over a cache of keys and values, in ONNX's standard ops, with NumPy as its oracle."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper, parser

from benchmarks.models.check import Arrays
from trivet.runtime.artifact import Axis

_NODES = """
    kg = Gather(keys, slots) vg = Gather(values, slots) ku = Unsqueeze(kg, two) vu = Unsqueeze(vg, two)
    ke = Expand(ku, repeats) ve = Expand(vu, repeats) k = Reshape(ke, merged) v = Reshape(ve, merged)
    qh = Transpose<perm=[0,2,1,3]>(q) kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(qh, kt) t = Mul(s, scale)
    shape = Shape(q) size = Gather(shape, axis) tokens = Cast<to=6>(size) token = Range(zero, tokens, one)
    column = Unsqueeze(token, last) start = Unsqueeze(starts, inner) position = Add(start, column)
    key = Range(zero, capacity, one) causal = LessOrEqual(key, position) {window}
    u = Where(seen, t, hidden) p = Softmax(u) o = MatMul(p, v) y = Transpose<perm=[0,2,1,3]>(o)"""
_WINDOW = "before = Sub(position, window) near = Greater(key, before) seen = And(causal, near)"


@dataclass
class Cached:
    """Row `b` of the queries lives in `slots[b]`, and its first token is at `starts[b]`."""

    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 32
    capacity: int = 300
    slots: int = 3
    window: int | None = None
    dtype: type[Any] = np.float16
    hidden: float = -np.inf

    def model(self) -> ModelProto:
        nodes = _NODES.format(window=_WINDOW if self.window else "seen = Identity(causal)")
        graph = parser.parse_graph(f"cached () => () {{ {nodes} }}")
        constants: dict[str, Any] = dict(two=[2], last=[1], inner=[1, 2, 3], axis=1)
        constants |= dict(repeats=[1, 1, self.heads // self.kv_heads, 1, 1])
        constants |= dict(merged=[0, self.heads, self.capacity, self.head_dim])
        constants |= dict(scale=self.dtype(self.head_dim**-0.5), hidden=self.dtype(self.hidden))
        integers = dict(zero=0, one=1, capacity=self.capacity, window=self.window or 0)
        constants |= {name: np.int32(x) for name, x in integers.items()}
        graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
        kind, declare = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype)), helper.make_tensor_value_info
        queries = "rows", "tokens", self.heads, self.head_dim
        graph.input.extend([declare("q", kind, queries), *(declare(name, 6, ["rows"]) for name in ("slots", "starts"))])
        graph.input.extend(declare(name, kind, self._shape) for name in ("keys", "values"))
        graph.output.append(declare("y", kind, queries))
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.slots, self.kv_heads, self.capacity, self.head_dim

    @staticmethod
    def rows(most: int) -> Axis:
        return Axis("rows", (("q", 0), ("slots", 0), ("starts", 0)), 1, most)

    @staticmethod
    def tokens(most: int) -> Axis:
        return Axis("tokens", (("q", 1),), 1, most)

    def feeds(self, starts: list[int], tokens: int) -> Arrays:
        """All of the cache that no row has filled is NaN."""
        rng = np.random.default_rng(0)
        slots = rng.permutation(self.slots)[: len(starts)]
        feeds = dict(q=rng.standard_normal((len(starts), tokens, self.heads, self.head_dim)).astype(self.dtype))
        for name in "keys", "values":
            feeds[name] = np.full(self._shape, np.nan, self.dtype)
            for slot, start in zip(slots, starts, strict=True):
                filled = feeds[name][slot, :, : max(start + tokens, 0)]
                filled[:] = rng.standard_normal(filled.shape, np.float32)
        return feeds | dict(slots=slots.astype(np.int32), starts=np.array(starts, np.int32))

    def expected(self, feeds: Arrays) -> np.ndarray:
        results = []
        for q, slot, start in zip(feeds["q"].astype(np.float64), feeds["slots"], feeds["starts"].tolist(), strict=True):
            k, v = (feeds[name][slot, :, : start + len(q)].astype(np.float64) for name in ("keys", "values"))
            k, v = (x.repeat(self.heads // self.kv_heads, 0) for x in (k, v))
            distance = start + np.arange(len(q))[:, None] - np.arange(k.shape[1])
            scores = q.swapaxes(0, 1) @ k.swapaxes(1, 2) * float(self.dtype(self.head_dim**-0.5))
            scores = np.where((distance >= 0) & (distance < (self.window or np.inf)), scores, -np.inf)
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            results.append((weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1))
        return np.stack(results).astype(self.dtype)
