"""Rewrites of a graph, and the order that they run in."""

from collections.abc import Collection

from trivet.compiler.graph import ops
from trivet.compiler.graph.passes.attention import recognise_attention
from trivet.compiler.graph.passes.broadcasts import postpone_broadcasts
from trivet.compiler.graph.passes.concats import inline_concats
from trivet.compiler.graph.passes.few_rows import make_matvecs
from trivet.compiler.graph.passes.input_channels import pad_input_channels
from trivet.compiler.graph.passes.long_rows import split_long_rows
from trivet.compiler.graph.passes.narrow_groups import merge_integer_groups, merge_narrow_groups
from trivet.compiler.graph.passes.operands import pack_operands
from trivet.compiler.graph.passes.orientation import orient_matmuls, put_softmax_first
from trivet.compiler.graph.passes.packing import pack_weights
from trivet.compiler.graph.passes.panels import pack_panels
from trivet.compiler.graph.passes.positions import generate_positions
from trivet.compiler.graph.passes.precision import (
    DRY_RUN,
    allow_tf32,
    dry_run,
    half_for,
    mark_keep_fp32,
    to_half,
)
from trivet.compiler.graph.passes.quantised import compute_on_codes, load_repeated_scales
from trivet.compiler.graph.passes.recognise import recognise
from trivet.compiler.graph.passes.scales import fold_scales
from trivet.compiler.graph.passes.short_products import reduce_short_products
from trivet.compiler.graph.passes.siblings import merge_siblings
from trivet.compiler.graph.passes.stems import read_stems_in_place
from trivet.compiler.graph.passes.upsampling import convolve_before_upsampling
from trivet.compiler.graph.tensor import Graph
from trivet.targets import MatrixUnit, Target


def run_passes(graph: Graph, target: Target, precision: str | None, keep_fp32: Collection[str]) -> Graph:
    half = half_for(precision, target)
    halves = bool(half) or any(x.dtype.is_half for tensor in graph.tensors() for x in ops.multiplied(tensor))
    unit = _matrix_unit(target, precision, halves=halves)
    vector = target.vector_bytes // (2 if halves and not target.is_cpu else 4)
    mark_keep_fp32(graph, keep_fp32)
    graph = compute_on_codes(recognise(generate_positions(graph)), target)
    graph = recognise_attention(put_softmax_first(graph), target)
    graph = pack_weights(fold_scales(postpone_broadcasts(graph)), target, half)
    graph = inline_concats(merge_siblings(graph), vector)
    if half:  # These may make a NaN of an infinity, or the reverse, so a model in its own types is left alone.
        graph = merge_narrow_groups(convolve_before_upsampling(graph), unit.k if unit else vector)
    graph = merge_integer_groups(graph, target)
    graph = read_stems_in_place(graph) if target.is_cpu else pad_input_channels(reduce_short_products(graph), unit)
    graph = pack_operands(split_long_rows(orient_matmuls(graph, target, vector)), target, vector)
    if half:
        graph = to_half(graph, half)
    elif precision == "tf32":
        allow_tf32(graph)
    graph = load_repeated_scales(graph)
    if target.is_cpu:
        graph = pack_panels(graph, target)
    else:
        graph = make_matvecs(graph)
    return dry_run(graph) if precision == DRY_RUN else graph


def _matrix_unit(target: Target, precision: str | None, *, halves: bool) -> MatrixUnit | None:
    """The instruction that multiplies in this precision, if the target is a GPU that has one."""
    unit = target.unit_for("float16" if halves else "tfloat32")
    return unit if unit.instruction and (halves or precision or target.tf32x3) and not target.is_cpu else None
