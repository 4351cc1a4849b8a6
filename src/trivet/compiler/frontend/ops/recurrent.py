"""RNN, GRU and LSTM, unrolled. The input is projected for all steps at once, which leaves each step its recurrence."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from trivet.compiler.frontend.node import Node, UnsupportedNodeError, lowers
from trivet.compiler.frontend.ops.elementwise import elu, hard_sigmoid, softsign, thresholded_relu
from trivet.compiler.frontend.ops.parts import along, arange, choice, item, stored, unsqueeze
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import add, elementwise, matmul, mul, sub
from trivet.compiler.graph.indices import checked

_Activation = Callable[[Tensor], Tensor]
_Step = Callable[..., list[Tensor]]

_SHORTEST_STRETCH = 8

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    **{name: (functools.partial(elementwise, name), ()) for name in ("sigmoid", "tanh", "relu", "softplus")},
    "softsign": (softsign, ()),
    "leakyrelu": (functools.partial(elementwise, "leaky_relu"), (0.01,)),
    "thresholdedrelu": (thresholded_relu, (1,)),
    "elu": (elu, (1,)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: add(mul(x, alpha), beta), (1, 0)),
    "scaledtanh": (lambda x, alpha, beta: mul(elementwise("tanh", mul(x, beta)), alpha), (1, 1)),
}
"""Each with the defaults of its parameters."""


def _parts(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [build.take(x, x.rank - 1, range(i * size, (i + 1) * size)) for i in range(count)]


@dataclass(frozen=True)
class _Cell:
    """The parameters of one direction. A step takes the projected input and the state, and gives the next state."""

    node: Node
    recurrence: Tensor
    bias: Tensor  # Of the recurrence.
    peepholes: Tensor | None
    activations: Sequence[_Activation]

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.activations[0](add(self._recur(h), x))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        gate, squash = self.activations
        width, (x_update, x_reset, x_new) = h.shape[1], _parts(x, 3)
        if self.node.attribute("linear_before_reset"):
            update, reset, new = _parts(self._recur(h), 3)
            new = mul(gate(add(reset, x_reset)), new)
        else:
            update, reset = _parts(self._recur(h, range(2 * width)), 2)
            new = self._recur(mul(gate(add(reset, x_reset)), h), range(2 * width, 3 * width))
        new = squash(add(new, x_new))
        return [add(new, mul(gate(add(update, x_update)), sub(h, new)))]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        gate, squash, emit = self.activations
        *gates, new = map(add, _parts(self._recur(h), 4), _parts(x, 4))  # Apart, so every step has the same matmul.

        def opened(number: int, c: Tensor) -> Tensor:
            peephole = self.peepholes and _parts(self.peepholes, 3)[number]
            return gate(add(gates[number], mul(peephole, c)) if peephole else gates[number])

        taken = opened(0, c)
        c = add(mul(sub(1, taken) if self.node.attribute("input_forget") else opened(2, c), c), mul(taken, squash(new)))
        return [mul(opened(1, c), emit(c)), c]

    def _recur(self, h: Tensor, rows: range | None = None) -> Tensor:
        weights, bias = (x if rows is None else build.take(x, 0, rows) for x in (self.recurrence, self.bias))
        return add(matmul(h, weights), bias)


_KINDS: dict[str, tuple[_Step, int, list[str]]] = {
    "RNN": (_Cell.rnn, 1, ["Tanh"]),
    "GRU": (_Cell.gru, 3, ["Sigmoid", "Tanh"]),
    "LSTM": (_Cell.lstm, 4, ["Sigmoid", "Tanh", "Tanh"]),
}
"""The step, the number of gates and the usual activations."""


@lowers(*_KINDS)
def _recurrent(node: Node) -> list[Tensor]:
    step, gates, usual = _KINDS[node.op_type]
    direction = choice(node, "direction", ["forward", "reverse", "bidirectional"])
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    build.require(node[0].rank == 3, "its input needs three axes")
    batch_axis = 0 if node.attribute("layout") else 1
    x, lengths, width = build.move_axis(node[0], batch_axis, 1), node.optional(4), node[2].shape[-1]
    (steps, batch, features), rows = x.shape, (len(backwards), gates * width)
    biases = node.optional(3) or build.full((rows[0], 2 * rows[1]), 0, x.dtype)
    shapes = [(*rows, features), (*rows, width), (rows[0], 2 * rows[1])]
    build.require([node[1].shape, node[2].shape, biases.shape] == shapes, f"its weights need the shapes {shapes}")
    zeros = build.full((len(backwards), batch, width), 0, x.dtype)
    initial = [
        build.move_axis(node[i], batch_axis, 1) if node.optional(i) else zeros
        for i in ((5, 6) if node.op_type == "LSTM" else (5,))
    ]
    build.require(all(s.shape == zeros.shape for s in initial), "its initial state does not fit its batch")

    sequences, finals, activations = [], [], _activations(node, usual * len(backwards))
    lengths = lengths and checked(lengths, steps + 1, from_end=False)
    running = lengths and elementwise("lt", along(arange(steps), 0, 3), build.reshape(lengths, (batch, 1)))
    for number, backward in enumerate(backwards):
        input_bias, bias = _parts(item(biases, 0, number), 2)
        peepholes = item(node[7], 0, number) if node.optional(7) else None
        cell = _Cell(node, item(node[2], 0, number), bias, peepholes, [next(activations) for _ in usual])
        projected = add(matmul(x, item(node[1], 0, number)), input_bias)
        state = [item(each, 0, number) for each in initial]
        sequence, state = _unroll(functools.partial(step, cell), projected, running, state, -1 if backward else 1)
        sequences.append(sequence)
        finals.append(state)
    y = build.move_axis(_stack(sequences, 1), 2, 2 * batch_axis)
    return [y, *(build.move_axis(_stack(states), 1, batch_axis) for states in zip(*finals, strict=True))]


def _unroll(
    step: _Step, inputs: Tensor, running: Tensor | None, state: list[Tensor], direction: int
) -> tuple[Tensor, list[Tensor]]:
    """Every output and the last state. `running` says at which times each sequence has not ended.

    A kernel holds its offsets as constants. So each stretch of time has its inputs and outputs in blocks of its own,
    and all stretches share the kernels of one.
    """
    steps = inputs.shape[0]
    length = max(math.isqrt(2 * steps), _SHORTEST_STRETCH)
    apart = stored if steps > length else lambda x: x
    stretches = [build.full((0, *state[0].shape), 0, inputs.dtype)]
    for start in range(0, steps, length)[::direction]:
        times, outputs = range(start, min(start + length, steps)), []
        x, flags = apart(build.take(inputs, 0, times)), running and apart(build.take(running, 0, times))
        for time in range(len(times))[::direction]:
            new = step(item(x, 0, time), *state)
            outputs.append(stored(_while(flags, time, new[0], 0)))
            state = [_while(flags, time, *pair) for pair in zip(new, state, strict=True)]
        stretches.append(apart(_stack(outputs[::direction])))
    if steps:  # As in ONNX Runtime, an empty sequence ends in zeros.
        state = [_while(running, 0, each, 0) for each in state]
    return build.concat(stretches[::direction], 0), state


def _while(running: Tensor | None, time: int, value: Tensor, otherwise: Tensor | float) -> Tensor:
    return elementwise("select", item(running, 0, time), value, otherwise) if running else value


def _stack(pieces: Sequence[Tensor], axis: int = 0) -> Tensor:
    return build.concat([unsqueeze(x, axis) for x in pieces], axis)


def _activations(node: Node, usual: list[str]) -> Iterator[_Activation]:
    """Each takes the next alpha and the next beta if it has such parameters, and clips its argument."""
    names, clip = node.attribute("activations") or usual, node.attribute("clip")
    build.require(len(names) >= len(usual), f"it needs {len(usual)} activations")
    given = [iter(node.attribute(name, ())) for name in ("activation_alpha", "activation_beta")]

    def bound(name: str, *, clipped: bool) -> _Activation:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedNodeError(f"the activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(values, default) for values, default in zip(given, defaults, strict=False)]
        return lambda x: function(elementwise("clip", x, -clip, clip) if clipped else x, *parameters)

    for number, name in enumerate(names):
        emits = node.op_type == "LSTM" and number % 3 == 2  # As in ONNX Runtime, the cell's state is not clipped.
        yield bound(
            name.decode(errors="replace") if isinstance(name, bytes) else name, clipped=bool(clip) and not emits
        )
