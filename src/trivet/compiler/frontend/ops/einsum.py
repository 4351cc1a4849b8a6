"""Einsum, as matmuls of one operand after another."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.graph import Tensor, build
from trivet.compiler.ir import Size, equal, product


@dataclass(frozen=True)
class _Term:
    """A tensor whose axes have distinct labels. Axes of size one have been dropped, which is how they broadcast."""

    tensor: Tensor
    labels: tuple[str, ...]

    @staticmethod
    def of(x: Tensor, labels: Sequence[str]) -> _Term:
        """A label that comes twice takes a diagonal."""
        sizes = {label: size for label, size in zip(labels, x.shape, strict=True) if size != 1}
        kept = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
        x, distinct = build.reshape(x, [sizes[label] for label in kept]), tuple(sizes)
        if len(distinct) < len(kept):
            x = build.gather(x, [distinct.index(label) for label in kept], [], list(sizes.values()))
        return _Term(x, distinct)

    def sizes(self, labels: Sequence[str]) -> list[Size]:
        return [self.tensor.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """The tensor with its axes in this order. A label that it lacks becomes an axis of size one."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return build.reshape(build.transpose(self.tensor, order), self.sizes(labels))

    def summed(self, needed: Collection[str]) -> _Term:
        """The term, summed over the axes that are not `needed`."""
        kept = tuple(label for label in self.labels if label in needed)
        total = build.reduce(self.tensor, "sum", [i for i, label in enumerate(self.labels) if label not in needed])
        return _Term(build.reshape(total, self.sizes(kept)), kept)


def _multiply(a: _Term, b: _Term, needed: Collection[str]) -> _Term:
    a, b = a.summed({*needed, *b.labels}), b.summed({*needed, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, contracted = ([label for label in shared if (label in needed) == wanted] for wanted in (True, False))
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    labels = *batch, *rows, *columns
    if not contracted:
        return _Term(build.mul(a.arranged(labels), b.arranged(labels)), labels)
    left, right = (
        build.reshape(
            x.arranged([*batch, *own, *contracted]), [*x.sizes(batch), *map(product, map(x.sizes, (own, contracted)))]
        )
        for x, own in ((a, rows), (b, columns))
    )
    sums = build.cast(build.matmul(left, right), left.dtype)  # Bytes are summed in int32, and then wrap around.
    return _Term(build.reshape(sums, a.sizes(batch + rows) + b.sizes(columns)), labels)


def _terms(operands: Sequence[Tensor], labels: Sequence[Sequence[str]]) -> list[_Term]:
    """The operands, with one expression for the size of each label."""
    sizes: dict[str, Size] = {}
    for x, own in zip(operands, labels, strict=True):
        for label, size in zip(own, x.shape, strict=True):
            known = sizes.get(label, size)
            fits = equal(size, known) | equal(size, 1) | equal(known, 1)
            build.require(fits, f"its axes {label!r} differ in size: {known} and {size}")
            (sizes[label],) = build.broadcast_shapes((known,), (size,))
    pairs = zip(operands, labels, strict=True)
    return [_Term.of(build.conform(x, tuple(sizes[label] for label in own)), own) for x, own in pairs]


def _labels(text: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, as they broadcast."""
    head, ellipsis, tail = text.partition("...")
    hidden = rank - len(head + tail)
    build.require(hidden >= 0 if ellipsis else hidden == 0, f"{text!r} does not name {rank} axes")
    return [*head, *map(str, range(-hidden, 0)), *tail]


@lowers("Einsum")
def _einsum(node: Node) -> Tensor:
    equation = node.attribute("equation").replace(" ", "")
    left, arrow, right = equation.partition("->")
    texts = left.split(",")
    valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text) for text in (*texts, right))
    build.require(valid and len(texts) == len(node.operands), f"{equation!r} is no equation for these operands")
    inputs = [_labels(text, x.rank) for text, x in zip(texts, node.operands, strict=True)]
    known = {label for labels in inputs for label in labels}
    letters = sorted(filter(str.isalpha, known))
    right = right if arrow else "..." + "".join(letter for letter in letters if left.count(letter) == 1)
    output = _labels(right, len(right.replace(".", "")) + (len(known) - len(letters)) * ("..." in right))
    build.require(known.issuperset(output) and len(set(output)) == len(output), f"{right!r} can't be its result")

    result, *rest = _terms(node.operands, inputs)
    while rest:
        term = rest.pop(0)
        result = _multiply(result, term, {*output, *(label for later in rest for label in later.labels)})
    return result.summed(output).arranged(output)
