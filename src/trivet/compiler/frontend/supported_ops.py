"""Which ops can be compiled, and why the others can't."""

from collections.abc import Mapping

import onnx

from trivet.compiler.frontend.functions import has_body
from trivet.compiler.frontend.node import LOWERINGS
from trivet.compiler.frontend.protos import domain_of

REFUSED = {
    "it decodes a file": "ImageDecoder",
    "it works on text": "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer",
}
"""The ops that no plan can run, grouped by the reason."""

_REASONS = {op_type: reason for reason, op_types in REFUSED.items() for op_type in op_types.split()}


def has_lowering(node: onnx.NodeProto) -> bool:
    return full_name(node) in LOWERINGS


def refusal(node: onnx.NodeProto, opsets: Mapping[str, int]) -> str | None:
    """Why the node's op can't be compiled, if so."""
    domain = domain_of(node)
    if has_lowering(node):
        return None
    if not domain and node.op_type in _REASONS:
        return _REASONS[node.op_type]
    return None if has_body(node.op_type, opsets.get(domain, 0), domain) else "not implemented"


def full_name(node: onnx.NodeProto) -> str:
    name = f"{node.domain}.{node.op_type}" if domain_of(node) else str(node.op_type)
    return name if name.isprintable() else repr(name)
