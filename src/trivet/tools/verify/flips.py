"""Telling flipped roundings from faults.

A *quantiser* is a node that rounds to codes. Where its operand lies within rounding error of a tie, either neighbour is
right, and all that follows from the two differs by far more than rounding error. So the reference is *replayed*: each
quantiser's readers get Trivet's codes, and its own are only compared with those.
"""

import bisect
import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx
from onnx import helper

from trivet.compiler.frontend.protos import name_of, values_read
from trivet.compiler.ir.semantics import Array
from trivet.tools.verify.noise import Noise
from trivet.tools.verify.quantisers import aside, count_differing, has_quantisers, is_quantiser, settle
from trivet.tools.verify.reference import Reference, declared, with_outputs_of
from trivet.tools.verify.report import Discrepancy, Values, matches


@dataclass(frozen=True)
class Replayed:
    expected: Values  # The outputs and the codes, with each tie decided as Trivet decided it.
    flips: list[tuple[onnx.NodeProto, int]]  # The quantisers at which that differs, and for how many codes.
    codes: int  # How many there are in all.


class Replay:
    def __init__(self, oracle: Reference, feeds: Mapping[str, Array]) -> None:
        self.oracle, self.feeds = oracle, feeds
        self._plain = _with_quantisers_apart(oracle.proto)
        varying, self.quantisers = set(feeds), list[onnx.NodeProto]()
        for node in self._plain.graph.node:
            if not varying.isdisjoint(values_read(node)):
                varying.update(node.output)
                self.quantisers += [node] * is_quantiser(node)
        self.is_partial = any(has_quantisers(node) and not is_quantiser(node) for node in self._plain.graph.node)

    def exposing(self, count: int | None = None) -> onnx.ModelProto:
        """The model, with the codes of its quantisers, or of the first few, among its outputs."""
        return with_outputs_of(self._plain, self.quantisers[:count])

    def run(self, actual: Values, tolerance: float) -> Replayed:
        """`actual` has Trivet's outputs for `exposing()`."""
        codes = {name: actual[name] for node in self.quantisers for name in node.output if name}
        proto, known = copy.deepcopy(self._plain), {**self.feeds, **codes}
        del proto.graph.value_info[:]
        proto.graph.input.extend(declared(name, array) for name, array in codes.items())
        for node in proto.graph.node:
            node.output[:] = [aside(name) if name in codes else name for name in node.output]
        computed = {name for node in proto.graph.node for name in node.output} - {x.name for x in proto.graph.output}
        operands = computed.intersection(name for node in self.quantisers for name in node.input) - {""}
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in [*map(aside, codes), *sorted(operands)])
        results = self.oracle.run(proto, known)
        known |= results
        expected, flips = {name: x for name, x in results.items() if name not in operands}, []
        for node in self.quantisers:
            own = {name: expected.pop(aside(name)) for name in node.output if name}
            expected |= settle(self.oracle, node, known, own, actual, tolerance)
            if count := sum(count_differing(expected[name], array) for name, array in own.items()):
                flips.append((node, count))
        return Replayed(expected, flips, sum(array.size for array in codes.values()))


def blame_flips(
    replay: Replay, run: Callable[[onnx.ModelProto], Values], actual: Values, tolerance: float
) -> Discrepancy | None:
    """None if a plan that shows its codes is wrong by more than flips. `run` compiles as for the `actual` outputs."""
    exposed = run(replay.exposing()) if replay.quantisers else actual
    replayed = replay.run(exposed, tolerance)
    replays = matches(exposed, replayed.expected, tolerance)
    if replays and replayed.flips and matches(exposed | actual, replayed.expected, tolerance):
        (node, _), count = replayed.flips[0], sum(count for _, count in replayed.flips)
        detail = (
            f"Here and later, {count:,} of {replayed.codes:,} codes lay within rounding error of a tie, and went the "
            "other way. Given those, the reference agrees."
        )
        return Discrepancy("flip", name_of(node), node.op_type, detail)
    if not (replays or replay.is_partial):
        return None
    noise = Noise(replay.oracle, replay.oracle.proto, replay.feeds, tolerance)
    if replays:
        noise.admit(exposed)
    if noise.covers(actual):
        detail = (
            "Some of this plan's roundings to codes can't be replayed. The reference's own outputs move about as far "
            "when errors within the tolerance flip its roundings."
        )
        return Discrepancy("rounding", None, None, detail)
    if not replays:
        return None
    counts = range(1, len(replay.quantisers))
    node = replay.quantisers[bisect.bisect_left(counts, True, key=lambda n: noise.covers(run(replay.exposing(n))))]
    detail = "The outputs are right once its codes are stored apart, so it is fused or rewritten wrongly."
    return Discrepancy("fault", name_of(node), node.op_type, detail)


def _with_quantisers_apart(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A DynamicQuantizeMatMul becomes the two nodes that ONNX Runtime fused into it, so that its codes have a name."""
    apart = copy.deepcopy(proto)
    del apart.graph.node[:]
    for node in proto.graph.node:
        if node.op_type != "DynamicQuantizeMatMul":
            apart.graph.node.append(node)
            continue
        a, b, b_scale, b_zero, bias = [*node.input, "", ""][:5]
        codes, scale, zero = results = [f"{node.output[0]}/{each}" for each in ("codes", "scale", "zero")]
        operands = codes, b, scale, b_scale, zero, b_zero, bias
        quantiser = helper.make_node("DynamicQuantizeLinear", [a], results, f"{name_of(node)}/quantiser")
        product = helper.make_node("MatMulIntegerToFloat", operands, node.output, node.name, domain=node.domain)
        apart.graph.node.extend([quantiser, product])
    return apart
