"""Why a value can't be computed.

A node that fails gives `Blocked` for its results, and so does each node that uses one. Lowering goes on, and only what
reaches an output is reported. So one error lists all that is in the way, and nothing that isn't.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import onnx

from trivet.compiler.frontend.protos import name_of
from trivet.compiler.frontend.supported_ops import full_name, refusal
from trivet.errors import ModelError, UnsupportedError


@dataclass(frozen=True)
class RefusedOp:
    op: str
    reason: str
    node: Hashable  # Tells one node from another.


@dataclass(frozen=True)
class RefusedUse:
    """A valid use of an op that its lowering does not cover."""

    op: str
    reason: str
    node: str


Blocker = RefusedOp | RefusedUse | ModelError


class Blocked(Exception):
    """It stands for a value, and is raised to leave a body. With no blockers, the value is merely unknown."""

    def __init__(self, *blockers: Blocker) -> None:
        self.blockers = dict.fromkeys(blockers)

    @classmethod
    def among(cls, values: Iterable[object]) -> Blocked | None:
        """All that blocks any of the values."""
        blocked = [value for value in values if isinstance(value, Blocked)]
        return cls(*(blocker for each in blocked for blocker in each.blockers)) if blocked else None

    @classmethod
    def by_ops(cls, nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int]) -> Blocked | None:
        reasons = ((node, refusal(node, opsets)) for node in nodes)
        refused = [RefusedOp(full_name(node), why, (name_of(node), *node.output)) for node, why in reasons if why]
        return cls(*refused) if refused else None

    @property
    def is_refusal(self) -> bool:
        return any(isinstance(each, RefusedOp | RefusedUse | UnsupportedError) for each in self.blockers)

    def error(self, model: str) -> ModelError:
        """All that is unsupported or, if nothing is, the first fault in the model."""
        if not self.is_refusal:
            return next(each for each in self.blockers if isinstance(each, ModelError))
        ops: defaultdict[str, Counter[str]] = defaultdict(Counter)
        uses: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for each in self.blockers:
            if isinstance(each, RefusedOp):
                ops[each.reason][each.op] += 1
            elif isinstance(each, RefusedUse):
                uses[each.op, each.reason].append(each.node)
        listed = "; ".join(f"{_counted(counts)}: {reason}" for reason, counts in sorted(ops.items()))
        sentences = [f"{model} uses ops that Trivet does not support: {listed}."] if ops else []
        for (op, reason), (node, *others) in uses.items():
            more = f" and {len(others)} more" if others else ""
            sentences.append(f"In the {op} node {node!r}{more}, Trivet does not support {reason}.")
        if sentences:
            those = "that" if len(sentences) == 1 and not ops else "them"
            sentences.append(f"Export the model without {those}, or leave out the outputs that need {those}.")
        quoted = dict.fromkeys(str(each) for each in self.blockers if isinstance(each, UnsupportedError))
        return UnsupportedError(" ".join([*sentences, *list(quoted)[:_MOST_QUOTED]]))


_MOST_QUOTED = 5


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{op} ({count} node{'s' * (count > 1)})" for op, count in sorted(counts.items()))
