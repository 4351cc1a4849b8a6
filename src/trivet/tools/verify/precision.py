"""Whether halves are why a model's outputs differ: by their range, by their rounding, or by a fault in their kernels.

Each tensor that the plan stores is compared with its *exact* value, which the same graph gives in fp32 alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from trivet.compiler.graph import Graph, Origin, Output, Tensor, ops
from trivet.compiler.graph.tensor import topological
from trivet.compiler.ir import BF16, DType
from trivet.compiler.ir.semantics import Array
from trivet.tools.verify.experiment import Experiment
from trivet.tools.verify.report import Discrepancy, Kind, Values, error_of, peak_of

_ROUNDS = 4  # Keeping a node in fp32 can move the trouble to the next one.


def blame_precision(experiment: Experiment, precision: str | None, keep_fp32: Sequence[str]) -> Discrepancy | None:
    """None if the outputs would be wrong without halves too."""
    findings: list[Discrepancy] = []

    def kept(findings: list[Discrepancy]) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*keep_fp32, *(node for finding in findings for node in finding.keep_fp32)]))

    for _ in range(_ROUNDS):
        before, graph = kept(findings), experiment.graph(precision, kept(findings))
        trace = _Trace(experiment, graph) if any(x.dtype.is_half for x in graph.tensors()) else None
        if trace is None or not trace.agrees_in_fp32():
            break
        found = trace.out_of_range() or [trace.fault() or trace.rounding()]
        if found[0].kind == "fault":
            return found[0]
        findings += found
        if not precision or kept(findings) == before:
            break
        if experiment.passes(precision, remedy := kept(findings)):
            # The remedy must cover harmless overflows too, since a run refuses them. The blame must not fall on one.
            while findings[1:] and _is_harmless(findings[0], experiment, precision, kept(findings[1:])):
                del findings[0]
            return replace(findings[0], keep_fp32=remedy)
    return replace(findings[0], keep_fp32=()) if findings else None


def _is_harmless(finding: Discrepancy, experiment: Experiment, precision: str, others: Sequence[str]) -> bool:
    """Whether the outputs are right with only the `others` in fp32, and this node left in halves."""
    graph = experiment.graph(precision, others)
    in_fp32 = {x.origin.node for x in graph.tensors() if x.keep_fp32 and x.origin}
    return finding.node not in in_fp32 and experiment.agrees(experiment.run(graph))


class _Trace:
    """One run's stored tensors beside their exact values. A finding's `keep_fp32` is a suggestion, not yet tried."""

    def __init__(self, experiment: Experiment, graph: Graph) -> None:
        self._experiment, self._graph, self._origins = experiment, graph, _origins(graph)
        self._outputs, self._stored = experiment.trace(graph)
        self._actual = {output.tensor: self._outputs[output.name] for output in graph.outputs} | self._stored
        self._traced = [x for x in graph.tensors() if x in self._actual or isinstance(x.op, ops.CastOnLoad)]
        self._exact = self._in_fp32({})

    def agrees_in_fp32(self) -> bool:
        return self._experiment.agrees({x.name: _rounded(self._exact[x.tensor], x.dtype) for x in self._graph.outputs})

    def out_of_range(self) -> list[Discrepancy]:
        """The tensors that a half can't hold, even when all before them is exact."""
        findings, narrow = [], {x.tensor for x in self._graph.outputs if x.dtype.is_half}
        for x in self._traced:
            is_rounded = x.dtype.is_half and (x in self._stored or x in narrow or isinstance(x.op, ops.CastOnLoad))
            if is_rounded and error_of(_rounded(self._exact[x], x.dtype), self._exact[x]) > _four_ulps(x.dtype):
                peak = peak_of(self._exact[x])
                is_copy = x.op in (ops.CastOnLoad(), ops.Pack(), ops.Elementwise("identity"))
                what = "An operand" if is_copy else "The result"
                if peak > 1:
                    detail = f"{what} reaches {peak:.3g}, which is beyond the range of {x.dtype.value}."
                else:
                    detail = f"{what} is at most {peak:.3g}, where {x.dtype.value} has too few digits."
                findings.append(self._finding("overflow" if peak > 1 else "underflow", x, detail, [x]))
        return findings

    def fault(self) -> Discrepancy | None:
        """The first kernel whose result is not what fp32 makes of the very operands that it read."""
        if self._experiment.agrees(self._outputs):
            return Discrepancy("fault", None, None, "The same kernels are right when none reuses another's memory.")
        recomputed = self._in_fp32(self._stored)
        allowance = max(_four_ulps(x.dtype) for x in self._graph.tensors() if x.dtype.is_half)
        for x in filter(self._actual.__contains__, self._traced):
            if any(isinstance(each.op, ops.Quantize) for each in self._kernel(x)):
                continue  # Any of its roundings may flip. The replay has checked those.
            # An epilogue continues from an unrounded value, so it may be more exact than its recomputation is.
            error = min(error_of(self._actual[x], values[x]) for values in (recomputed, self._exact))
            if error > allowance:
                detail = f"Its kernel is off by {error:.2g} from what the same operands give in fp32."
                return self._finding("fault", x, detail, [])
        return None

    def rounding(self) -> Discrepancy:
        """The first tensor whose rounding error exceeds the tolerance, or else the one with the largest."""
        errors = {x: error_of(self._actual[x], self._exact[x]) for x in self._traced if x in self._actual}
        x = max(errors, key=lambda x: min(errors[x], self._experiment.tolerance))
        suspects = [each for each in self._kernel(x) if each.inputs and not isinstance(each.op, ops.View)]
        detail = f"Every kernel is right, but the rounding of halves has moved this result by {errors[x]:.2g}."
        return self._finding("rounding", x, detail, suspects)

    def _kernel(self, x: Tensor) -> list[Tensor]:
        """What the kernel that stores `x` reads and computes."""
        return topological([x], lambda each: each is x or each not in self._stored)

    def _in_fp32(self, given: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
        """The traced tensors from kernels without halves, which take any `given` operands and the plan's weights."""
        feeds: Values = {}
        wide: dict[Tensor, Tensor] = {}
        read: dict[Tensor, Tensor] = {}
        for x in self._graph.tensors():
            as_it_is = isinstance(x.op, ops.Input) or (given and isinstance(x.op, ops.Constant))
            dtype = x.dtype if as_it_is else x.dtype.arithmetic
            wide[x] = read[x] = replace(x, inputs=tuple(read[operand] for operand in x.inputs), dtype=dtype)
            if x in given:
                name = f"\0{len(feeds)}"
                feeds[name], read[x] = _rounded(given[x], dtype), Tensor(ops.Input(name), (), x.shape, dtype)
        outputs = {x: Output(str(number), wide[x], x.dtype.arithmetic) for number, x in enumerate(self._traced)}
        results = self._experiment.run(Graph(tuple(outputs.values())), feeds)
        return {x: results[output.name] for x, output in outputs.items()}

    def _finding(self, kind: Kind, x: Tensor, detail: str, suspects: list[Tensor]) -> Discrepancy:
        node, op = next(((origin.node, origin.kind) for origin in self._origins[x]), (None, None))
        nodes = tuple(origin.node for each in suspects for origin in self._origins[each])
        return Discrepancy(kind, node, op, detail, nodes)


def _origins(graph: Graph) -> dict[Tensor, list[Origin]]:
    """A copy that a pass has made belongs to the nodes that compute with it."""
    readers: dict[Tensor, dict[Origin, None]] = {x: {} for x in graph.tensors()}
    for x in reversed(readers):
        for operand in x.inputs:
            readers[operand] |= readers[x] if x.origin is None or isinstance(x.op, ops.View) else {x.origin: None}
    return {x: [x.origin] if x.origin else list(nodes) for x, nodes in readers.items()}


def _rounded(array: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(dtype.numpy)


def _four_ulps(half: DType) -> float:
    return 2**-5 if half is BF16 else 2**-8
