"""Checking the names of nodes that a user gives."""

import difflib
from collections.abc import Iterable

from trivet.compiler.frontend.model import Model
from trivet.compiler.frontend.parse import parse
from trivet.compiler.frontend.protos import name_of, nodes_in
from trivet.errors import UsageError


def require_nodes(model: Model, names: Iterable[str]) -> None:
    nodes = list(nodes_in(parse(model.data, model.name)[0]))
    known = {name_of(node) for node in nodes}
    for name in (name for name in names if name not in known):
        producers = [name_of(node) for node in nodes if name in node.output]
        near = producers or difflib.get_close_matches(name, known)
        hint = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
        raise UsageError(
            f"The model has no node {name!r}. {hint}"
            "A node without a name goes by its first output's, and `trivet verify` names those worth keeping in fp32."
        )
