"""The names by which users and messages refer to a model's nodes."""

import difflib
from collections.abc import Iterable

import onnx

from trivet.compiler.frontend.model import Model
from trivet.compiler.frontend.parse import parse
from trivet.compiler.frontend.tensors import subgraphs
from trivet.errors import UsageError


def name_of(node: onnx.NodeProto) -> str:
    """A node without a name goes by that of its first result."""
    return node.name or next(filter(None, node.output), "")


def require_nodes(model: Model, names: Iterable[str]) -> None:
    outermost, _ = parse(model.data, model.name)
    nodes = [node for graph in subgraphs(outermost) for node in graph.node]
    known = {name_of(node) for node in nodes}
    for name in (name for name in names if name not in known):
        producers = [name_of(node) for node in nodes if name in node.output]
        near = producers or difflib.get_close_matches(name, known)
        hint = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
        raise UsageError(
            f"The model has no node {name!r}. {hint}"
            "A node without a name goes by its first output's, and `trivet verify` names those worth keeping in fp32."
        )
