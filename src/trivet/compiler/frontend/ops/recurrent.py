"""RNN, GRU and LSTM. The input is projected for all steps at once, which leaves a loop only the recurrence."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from trivet.compiler.frontend.node import Node, UnsupportedNodeError, lowers
from trivet.compiler.frontend.ops.common import along, choice, item, stack, unsqueeze
from trivet.compiler.frontend.ops.elementwise import elu, hard_sigmoid, softsign, thresholded_relu
from trivet.compiler.graph import Tensor, build, control
from trivet.compiler.graph.build import add, arange, elementwise, matmul, mul, pack, sub
from trivet.compiler.graph.indices import checked
from trivet.compiler.ir import I32, Size, ceil_div, is_static, static

_Step = Callable[..., list[Tensor]]

_STEPS_PER_TRIP = 10, 8, 9, 7, 6  # The first that divides a known length, which then needs no mask.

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
"""Each function, with the defaults of its alpha and beta."""


@dataclass(frozen=True)
class _Activation:
    function: Callable[..., Tensor]
    parameters: tuple[float, ...]
    clip: float | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(elementwise("clip", x, -self.clip, self.clip) if self.clip else x, *self.parameters)


def _split_gates(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [build.narrow(x, -1, i * size, size) for i in range(count)]


@dataclass(frozen=True)
class _Cell:
    """Parameters with a first axis for the directions. A step takes the projected input and the state to the next."""

    node: Node
    recurrence: Tensor
    bias: Tensor  # The recurrence's bias.
    peepholes: Tensor | None
    activations: Sequence[_Activation]
    rounded: Callable[[Tensor], Tensor]  # What the recurrence sees of the state.

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.activations[0](add(self._recur(h), x))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        gate, candidate = self.activations
        width, (x_update, x_reset, x_new) = h.shape[-1], _split_gates(x, 3)
        if self.node.attribute("linear_before_reset"):
            update, reset, new = _split_gates(self._recur(h), 3)
            new = mul(gate(add(reset, x_reset)), new)
        else:
            update, reset = _split_gates(self._recur(h, (0, 2 * width)), 2)
            new = self._recur(mul(gate(add(reset, x_reset)), h), (2 * width, width))
        new = candidate(add(new, x_new))
        return [add(new, mul(gate(add(update, x_update)), sub(h, new)))]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        gate, candidate, output = self.activations
        # The input is added after the split, so that every step has the same matmul kernel.
        *gates, new = map(add, _split_gates(self._recur(h), 4), _split_gates(x, 4))

        def gate_value(number: int, c: Tensor) -> Tensor:
            peephole = self.peepholes and unsqueeze(_split_gates(self.peepholes, 3)[number], 1)
            return gate(add(gates[number], mul(peephole, c)) if peephole else gates[number])

        input_gate = gate_value(0, c)
        forget_gate = sub(1, input_gate) if self.node.attribute("input_forget") else gate_value(2, c)
        c = add(mul(forget_gate, c), mul(input_gate, candidate(new)))
        return [mul(gate_value(1, c), output(c)), c]

    def _recur(self, h: Tensor, rows: tuple[Size, Size] | None = None) -> Tensor:
        """`rows` are the first of the weights' rows to use, and their number."""
        weights, bias = (x if rows is None else build.narrow(x, 1, *rows) for x in (self.recurrence, self.bias))
        return add(matmul(self.rounded(h), weights), unsqueeze(bias, 1))


_KINDS: dict[str, tuple[_Step, int, list[str]]] = {
    "RNN": (_Cell.rnn, 1, ["Tanh"]),
    "GRU": (_Cell.gru, 3, ["Sigmoid", "Tanh"]),
    "LSTM": (_Cell.lstm, 4, ["Sigmoid", "Tanh", "Tanh"]),
}
"""The step, the number of gates and the default activations."""


@lowers(*_KINDS)
def _recurrent(node: Node) -> list[Tensor]:
    return recurrent(node, lambda state: state)


def recurrent(node: Node, rounded: Callable[[Tensor], Tensor]) -> list[Tensor]:
    step, gates, default_names = _KINDS[node.op_type]
    direction = choice(node, "direction", ["forward", "reverse", "bidirectional"])
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    build.require(node[0].rank == 3, "its input needs three axes")
    batch_axis = 0 if node.attribute("layout") else 1
    x, lengths, width = build.move_axis(node[0], batch_axis, 1), node.optional(4), node[2].shape[-1]
    (steps, batch, features), rows = x.shape, (len(backwards), gates * width)
    biases = node.optional(3) or build.full((rows[0], 2 * rows[1]), 0, x.dtype)
    shapes = [(*rows, features), (*rows, width), (rows[0], 2 * rows[1])]
    given, problem = (node[1], node[2], biases), f"its weights need the shapes {shapes}"
    weights, recurrence, biases = (build.relabel(*pair, problem) for pair in zip(given, shapes, strict=True))
    zeros, problem = build.full((len(backwards), batch, width), 0, x.dtype), "its initial state does not fit its batch"
    initial = [
        build.relabel(build.move_axis(node[i], batch_axis, 1), zeros.shape, problem) if node.optional(i) else zeros
        for i in ((5, 6) if node.op_type == "LSTM" else (5,))
    ]

    lengths = lengths and build.reshape(checked(lengths, steps + 1, from_end=False), (batch, 1))
    input_bias, bias = _split_gates(biases, 2)
    peepholes = node.optional(7) and build.relabel(node[7], (rows[0], 3 * width))
    activations = list(_activations(node, default_names * len(backwards)))
    own = [activations[i * len(default_names) :][: len(default_names)] for i in range(len(backwards))]
    parts = []
    for group in [range(len(backwards))] if own[0] == own[-1] else [range(1), range(1, 2)]:  # These share kernels.
        of_group = functools.partial(build.take, axis=0, positions=group)
        parameters = of_group(recurrence), of_group(bias), peepholes and of_group(peepholes)
        cell = _Cell(node, *parameters, own[group[0]], rounded)
        projected = [add(matmul(x, item(weights, 0, i)), item(input_bias, 0, i)) for i in group]
        state = list(map(of_group, initial))
        parts.append(_recur(functools.partial(step, cell), projected, [backwards[i] for i in group], lengths, state))
    y, *finals = (build.concat(each, 1 if number == 0 else 0) for number, each in enumerate(zip(*parts, strict=True)))
    return [build.move_axis(y, 2, 2 * batch_axis), *(build.move_axis(final, 1, batch_axis) for final in finals)]


def _recur(
    step: _Step, inputs: Sequence[Tensor], backwards: Sequence[bool], lengths: Tensor | None, state: list[Tensor]
) -> list[Tensor]:
    """Every output, and then the last state, of directions that take their steps together.

    A trip of the loop takes several steps. That spreads the cost of advancing its counter and of copying its state.
    """
    steps = inputs[0].shape[0]
    stride = _steps_per_trip(steps)
    trips = ceil_div(steps, stride)

    def in_order(x: Tensor, backward: bool) -> Tensor:
        return build.narrow(x, 0, steps - 1, steps, -1) if backward else x

    def chunks(sequences: Sequence[Tensor], counter: Size, fill: float) -> Tensor:
        """One trip's part of each direction's sequence, as [stride, direction, ...]."""
        ordered = (in_order(*pair) for pair in zip(sequences, backwards, strict=True))
        padded = (build.pad_axis(x, 0, 0, trips * stride - steps if steps != 0 else stride, fill) for x in ordered)
        return pack(stack([build.narrow(x, 0, counter * stride, stride) for x in padded], 1))

    times = [along(arange(steps), 0, 3)] * len(inputs)

    def trip(counter: Size, condition: Tensor, *state: Tensor) -> tuple[Tensor, Sequence[Tensor], list[Tensor]]:
        x, running, outputs = chunks(inputs, counter, 0), None, []
        if lengths or trips * stride != steps:
            time = chunks(times, counter, I32.limits[1])
            running = elementwise("lt", time, build.cast(lengths, time.dtype) if lengths else steps)
        for number in range(stride):
            new = step(item(x, 0, number), *state)
            outputs.append(pack(_if_running(running, number, new[0], 0)))
            state = tuple(_if_running(running, number, *pair) for pair in zip(new, state, strict=True))
        return condition, state, [stack(outputs)]

    state, (outputs,) = control.loop(trips, None, state, trip, most_unrolled=1)
    outputs = build.narrow(build.reshape(outputs, (trips * stride, *outputs.shape[2:])), 0, 0, steps)
    y = stack([in_order(item(outputs, 1, number), backward) for number, backward in enumerate(backwards)], 1)
    if lengths and steps != 0:  # As in ONNX Runtime, an empty sequence ends in zeros.
        state = [elementwise("select", elementwise("gt", lengths, 0), each, 0) for each in state]
    return [y, *state]


def _steps_per_trip(steps: Size) -> int:
    if is_static(steps) and 0 < static(steps) <= max(_STEPS_PER_TRIP):
        return static(steps)
    return next((count for count in _STEPS_PER_TRIP if steps % count == 0), _STEPS_PER_TRIP[0])


def _if_running(running: Tensor | None, time: int, value: Tensor, otherwise: Tensor | float) -> Tensor:
    return elementwise("select", item(running, 0, time), value, otherwise) if running else value


def _activations(node: Node, default_names: list[str]) -> Iterator[_Activation]:
    """Each takes the next alpha and the next beta if it has such parameters, and clips its argument."""
    names, clip = node.attribute("activations") or default_names, node.attribute("clip")
    build.require(len(names) >= len(default_names), f"it needs {len(default_names)} activations")
    given = [iter(node.attribute(name, ())) for name in ("activation_alpha", "activation_beta")]

    def bound(name: str, *, clipped: bool) -> _Activation:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedNodeError(f"the activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(values, default) for values, default in zip(given, defaults, strict=False)]
        return _Activation(function, tuple(parameters), clip if clipped else None)

    for number, name in enumerate(names):
        on_cell = node.op_type == "LSTM" and number % 3 == 2  # As in ONNX Runtime, the cell's state is not clipped.
        text = name.decode(errors="replace") if isinstance(name, bytes) else name
        yield bound(text, clipped=bool(clip) and not on_cell)
