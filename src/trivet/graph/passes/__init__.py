"""Rewrites of a graph, and the order that they run in."""

from trivet.graph.layout import pack_images
from trivet.graph.passes.attention import recognise_attention
from trivet.graph.passes.long_rows import split_long_rows
from trivet.graph.passes.precision import to_half
from trivet.graph.passes.recognise import recognise
from trivet.graph.tensor import Graph


def optimise(graph: Graph, *, half: bool, widest_head: int) -> Graph:
    graph = recognise_attention(recognise(graph), widest_head)
    graph = pack_images(split_long_rows(graph))
    return to_half(graph) if half else graph
