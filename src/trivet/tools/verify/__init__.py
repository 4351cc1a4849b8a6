"""Compare a model's outputs with a reference, and find the cause of any difference."""

import hashlib
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import onnx

from trivet import api
from trivet.compiler.frontend import Model
from trivet.compiler.frontend.pruning import prune
from trivet.compiler.frontend.scopes import separate_scopes
from trivet.compiler.graph.passes.precision import HALVES, supports_half
from trivet.compiler.ir import BF16, F16, F32, TF32
from trivet.compiler.ir.semantics import Array
from trivet.errors import Fp16OverflowError, UsageError
from trivet.runtime import Executable, Session, open_device
from trivet.runtime.signature import shapes_of
from trivet.runtime.steering import MisfitError
from trivet.tools.verify.experiment import Experiment, as_given, run_past_overflow
from trivet.tools.verify.flips import Replay, blame_flips
from trivet.tools.verify.localise import locate_fault
from trivet.tools.verify.precision import blame_precision
from trivet.tools.verify.quantisers import has_quantisers
from trivet.tools.verify.reference import Reference, half_types
from trivet.tools.verify.report import Comparison, Discrepancy, Values, Verification, error_of, matches

__all__ = ["Discrepancy", "Verification", "verify"]

_TOLERANCES = {F32: 1e-4, TF32: 1e-2, F16: 1e-2, BF16: 8e-2}
_log = logging.getLogger("trivet")


def verify(
    model: Model,
    feeds: Mapping[str, Array],
    device: str = "auto",
    *,
    precision: str | None = None,
    keep_fp32: Sequence[str] = (),
    max_shapes: api.Shapes | None = None,
    reference: str = "auto",
    tolerance: float | None = None,
) -> Verification:
    """The verdict comes from the very plan that `compile` gives for these options. Others run only to explain it."""
    if tolerance is not None and not 0 <= tolerance < 1:
        raise UsageError(f"The tolerance is a share of an output's largest value, from 0 to 1, but is {tolerance}.")
    selected = _selected(model)
    oracle = Reference(selected, reference)
    ahead = api.ahead_of(model, feeds, max_shapes)
    options = {"precision": precision, "keep_fp32": keep_fp32, **ahead}
    with api.load(model, device, **options) as session:
        executable, info = _fitting(session, feeds, ahead["values"]), session.device
        tensors, overflow = run_past_overflow(executable, feeds)
        actual, plan, extents = as_given(model, tensors), executable.plan, executable.extents
    expected = oracle.run(oracle.proto, feeds)
    precision = plan.precision
    types = half_types(oracle.proto) | {{"tf32": TF32, **HALVES}[precision] if precision else F32}
    limit = max(_TOLERANCES.get(dtype, 0) for dtype in types) if tolerance is None else tolerance
    errors = _errors(actual, expected)
    costs = _errors(expected, oracle.run(oracle.proto, feeds, rounded=False)) if model.quantize else {}
    outputs = tuple(Comparison(name, error, error <= limit, costs.get(name)) for name, error in errors.items())
    report = Verification(info.name, precision, oracle.name, limit, outputs)
    if report.agrees:
        if overflow:
            _log.warning("The outputs agree, but an artifact would refuse these inputs. %s", overflow)
        return report

    _log.info("The outputs differ. Looking for the cause.")
    if plan.is_random:
        return replace(report, finding=Discrepancy("randomness", None, None, "The reference draws other ones."))
    replay = Replay(oracle, feeds)

    def is_right(outputs: Values, tolerance: float) -> bool:
        return matches(outputs, replay.run(outputs, tolerance).expected if replay.quantisers else expected, tolerance)

    def run(proto: onnx.ModelProto) -> Values:
        with api.load(_with_data(selected, proto), device, **options) as session:
            return as_given(model, run_past_overflow(_fitting(session, feeds, ahead["values"]), feeds)[0])

    if has_quantisers(*oracle.proto.graph.node):
        if finding := blame_flips(replay, run, actual, limit):
            outputs = tuple(replace(x, agrees=x.agrees or finding.kind == "flip") for x in outputs)
            return replace(report, outputs=outputs, finding=finding)
        selected = _with_data(selected, replay.exposing())
    measured = dict(zip(plan.measures, extents.values[len(plan.axes) :], strict=False))
    with closing(open_device(info.name)) as opened:
        experiment = Experiment(selected, feeds, is_right, limit, opened, measured)
        if plan.axes and experiment.passes(precision, keep_fp32):
            detail = "The plan for exactly these shapes agrees. The one with run-time axes does not, so use `--shape`."
            return replace(report, finding=Discrepancy("fault", None, None, detail))
        if precision == "tf32" and experiment.passes(None, ()):
            detail = "The outputs agree in fp32, so rounding the operands to TF32 has moved them."
            return replace(report, finding=Discrepancy("rounding", None, None, detail))
        finding = (blame_precision if experiment.is_one_graph else _blame_whole)(experiment, precision, keep_fp32)
        finding = finding or locate_fault(experiment, oracle, precision, keep_fp32)
        if precision == "fp16" and finding.kind in ("overflow", "underflow") and supports_half(experiment.target, BF16):
            coarse = replace(experiment, tolerance=_TOLERANCES[BF16] if tolerance is None else tolerance)
            finding = replace(finding, bf16_agrees=coarse.passes("bf16", keep_fp32))
    return replace(report, finding=finding)


def _with_data(model: Model, proto: onnx.ModelProto) -> Model:
    data = proto.SerializeToString()
    return replace(model, data=data, digest=hashlib.sha256(model.digest.encode() + data).hexdigest())


def _fitting(session: Session, feeds: Mapping[str, Array], values: Mapping[str, Array]) -> Executable:
    """The plan that was compiled ahead or, if the data gives it sizes that it can't take, the one that replaces it."""
    executable = session.executable(shapes_of(feeds), values)
    try:
        with suppress(Fp16OverflowError):
            if executable.plan.checks:
                executable.run(feeds)
    except MisfitError as misfit:
        _log.warning("An artifact needs more options for these inputs: %s. Checking a plan that takes them.", misfit)
        session.run_tensors(feeds)
    return session.executable(shapes_of(feeds), values)


def _blame_whole(experiment: Experiment, precision: str | None, keep_fp32: Sequence[str]) -> Discrepancy | None:
    """`blame_precision`, for a model whose tensors can't be traced."""
    if not (precision and experiment.passes(None, ())):
        return None
    _, overflow = experiment.outputs(precision, keep_fp32)
    if overflow and experiment.passes(precision, remedy := (*keep_fp32, *overflow.keep_fp32)):
        return Discrepancy("overflow", None, None, str(overflow), remedy)
    detail = f"The outputs agree without {precision}. Where the data steers a model, the node can't be found."
    return Discrepancy("overflow" if overflow else "rounding", None, None, detail)


def _errors(actual: Values, expected: Values) -> dict[str, float]:
    """An array that only one side has, such as a further item of a sequence, is infinitely wrong."""
    both = actual.keys() & expected.keys()
    return {
        name: error_of(actual[name], expected[name]) if name in both else math.inf for name in {**actual, **expected}
    }


def _selected(model: Model) -> Model:
    """The model, with a file that has only the selected outputs. A reference may lack the others' ops too."""
    if not model.selection:
        return model
    proto = onnx.ModelProto.FromString(model.data)
    separate_scopes(proto.graph)
    used = prune(proto.graph, model.selection)
    for value in [value for value in proto.graph.input if value.name not in used]:
        proto.graph.input.remove(value)
    return replace(model, data=proto.SerializeToString(), selection=())
