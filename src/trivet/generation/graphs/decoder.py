"""A decoder's own graph, with its past in state, and with logits for the last position alone."""

from dataclasses import replace

from trivet.compiler.frontend import Model
from trivet.compiler.frontend.convert import Converter
from trivet.compiler.graph import Graph, Tensor, build, ops, state
from trivet.compiler.graph.build import add, arange, cast, elementwise, reshape, sub
from trivet.compiler.graph.tensor import topological
from trivet.compiler.ir import F32, I32, DType, Size, product, smaller
from trivet.errors import UnsupportedError
from trivet.generation.steps import Capacity, State

_PAST = "past_key_values."
_ACROSS_ROWS = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}  # One scale serves the whole batch.
_EXPORT = "Export it with onnxruntime-genai's builder, or with optimum's task text-generation-with-past"


class Decoder:
    """There are two kinds. One has a cache of a fixed capacity, and reads each row's length from its mask.

    The other joins the new keys to its past by a Concat, so all its rows have one length and it `pads`.
    """

    def __init__(self, model: Model) -> None:
        self._name, self._converter = model.name, Converter(model)
        self._inputs = {spec.name: spec for spec in model.inputs}
        self._pasts = [spec for spec in model.inputs if spec.name.startswith(_PAST)]
        self.pads = "GroupQueryAttention" not in self._converter.op_types
        positioned = not self.pads or "position_ids" in self._inputs  # Optimum's Gemma and BLOOM count their past.
        self.shared = positioned and _ACROSS_ROWS.isdisjoint(self._converter.op_types)
        self.chunked = "use_cache_branch" not in self._inputs  # That branch was traced with one token.
        known = "input_ids", "attention_mask", "position_ids", "use_cache_branch", "num_logits_to_keep"
        for name in (name for name in self._inputs if name not in known and not name.startswith(_PAST)):
            raise self._refusal(f"it has the input {name!r}")
        for name in (name for name in ("input_ids", "attention_mask") if name not in self._inputs):
            raise self._refusal(f"it has no input {name!r}")
        if not self._pasts or not all(len(x.shape) == 4 and str not in map(type, x.shape[1::2]) for x in self._pasts):
            raise self._refusal("it takes no past of the shape [batch, heads, length, head size]")
        if not isinstance(vocabulary := model.outputs[0].shape[-1], int):
            raise self._refusal("its logits have no fixed size")
        self.vocabulary = vocabulary

    def step(self, capacity: Capacity, slots: Tensor, chunk: Tensor | None, past: Size) -> list[Tensor]:
        """The updates of state, for a chunk of a prompt or else for the token that each row has just sampled."""
        start, end, token = (state.declare(x, (capacity.slots,), I32) for x in (State.START, State.END, State.TOKEN))
        (rows,), ids, tokens = slots.shape, chunk or state.rows(token, slots), chunk.size if chunk else 1
        starts = build.pack(state.rows(start, slots))
        ends = add(starts, tokens)
        caches = {
            x.name: state.declare(
                x.name, (capacity.slots, int(x.shape[1]), capacity.max_length, int(x.shape[3])), DType(x.dtype)
            )
            for x in self._pasts
        }
        given = {
            "input_ids": reshape(ids, (rows, tokens)),
            "position_ids": add(reshape(starts, (rows, 1)), arange(tokens)),
            "use_cache_branch": build.constant([True]),
            "num_logits_to_keep": build.constant(1),
        }
        if self.pads:
            logits = self._padded(given, caches, slots, starts, smaller(past, capacity.max_length - tokens))
        else:
            logits = self._in_place(given, caches, slots, ends, capacity.max_length)
        updated = {x.inputs[0] for x in topological([logits]) if isinstance(x.op, ops.Updated)}
        for name in (name for name, cache in caches.items() if cache not in updated):
            raise self._refusal(f"it does more with {name!r} than append to it")
        _keep_residuals_in_fp32(logits)
        kept = state.declare(State.LOGITS, (capacity.slots, self.vocabulary), F32, exact=True)
        last = cast(_last_position(logits, rows), F32)
        updates = [state.update(end, ends, [slots])]
        if not chunk:  # The host marks those of a prompt.
            seen = state.declare(State.SEEN, (capacity.slots, self.vocabulary), DType.U8)
            marks, *places = (reshape(x, (rows, 1)) for x in (cast(elementwise("gt", ends, 0), DType.U8), slots, ids))
            updates.append(state.update(seen, marks, places))
        return [*updates, state.update(kept, last, [reshape(slots, (rows, 1)), None])]

    def _in_place(
        self, given: dict[str, Tensor], caches: dict[str, Tensor], slots: Tensor, ends: Tensor, max_length: int
    ) -> Tensor:
        """Such a decoder only sums its mask, and the sums are known."""
        mask = self._typed("attention_mask", elementwise("lt", arange(max_length), reshape(ends, (ends.size, 1))))
        pasts = {name: state.rows(cache, slots) for name, cache in caches.items()}
        graph = self._lower(given | pasts | {"attention_mask": mask})
        sums = (x for x in graph.tensors() if x.op == ops.Reduce((1,), "sum", False))
        known = {
            x: cast(reshape(ends, x.shape), x.dtype)
            for x in sums
            if ops.base_of(x.inputs[0], ops.Cast) is ops.base_of(mask, ops.Cast)
        }
        return graph.replace(known).outputs[0].tensor

    def _padded(
        self, given: dict[str, Tensor], caches: dict[str, Tensor], slots: Tensor, starts: Tensor, past: Size
    ) -> Tensor:
        """Each Concat becomes an append, and then a view of the cache in which every row ends at the same place.

        The padding repeats a row's first token, since a weight of zero would not hide a stale NaN.
        """
        rows, tokens = given["input_ids"].shape
        positions = add(sub(reshape(starts, (rows, 1)), past), arange(past + tokens))

        def aligned(cache: Tensor, count: Size) -> Tensor:
            places = reshape(elementwise("max", build.narrow(positions, 1, 0, count), 0), (rows, 1, count, 1))
            shape = rows, cache.shape[1], count, cache.shape[3]
            return build.gather(cache, (None, 1, None, 3), [reshape(slots, (rows, 1, 1, 1)), places], shape)

        pasts = {name: aligned(cache, past) for name, cache in caches.items()}
        graph = self._lower(given | pasts | {"attention_mask": elementwise("ge", positions, 0)})
        appended = {}
        for x in graph.tensors():
            if (
                x.op == ops.Concat(2)
                and len(x.inputs) == 2
                and (old := ops.base_of(x.inputs[0], ops.Relabel)) in pasts.values()
            ):
                cache, _ = state.append(state.rows(old.inputs[0], slots), x.inputs[1], starts).inputs
                appended[x] = build.relabel(aligned(cache, past + tokens), x.shape)
        return graph.replace(appended).outputs[0].tensor

    def _lower(self, given: dict[str, Tensor]) -> Graph:
        return self._converter.applied_to({name: self._typed(name, given[name]) for name in self._inputs})

    def _typed(self, name: str, x: Tensor) -> Tensor:
        return cast(x, DType(self._inputs[name].dtype))

    def _refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{self._name} can't generate text: {reason}. {_EXPORT}.")


def _keep_residuals_in_fp32(logits: Tensor) -> None:
    """Most decoders carry a few values that are thousands of times the rest, and some exceed the range of fp16."""
    tensors = topological([logits])
    normed = [x.inputs[0] for x in tensors if isinstance(x.op, ops.Normalize) and x.rank == logits.rank]
    for x in topological(normed, _is_sum):
        x.keep_fp32 |= _is_sum(x)


def _is_sum(x: Tensor) -> bool:
    return x.op == ops.Elementwise("add")


def _last_position(x: Tensor, rows: Size) -> Tensor:
    """Of [rows, tokens, columns], which may be flattened, [rows, columns]. The last matmul then computes no others."""
    columns = x.shape[-1]
    if x.size in (columns, rows * columns):
        return reshape(x, (x.size // columns, columns))
    match x.op:
        case ops.Reshape() | ops.Relabel() if x.inputs[0].shape[-1] == columns:
            return _last_position(x.inputs[0], rows)
        case ops.Pointwise() if all(y.shape == x.shape or y.size in (1, columns) for y in x.inputs):
            operands = [y if not y.rank else _last_position(y, rows) for y in x.inputs]
            return build.make(x.op, operands, (rows, columns), x.dtype)
        case ops.MatMul() if x.rank == 2:
            hidden, head = x.inputs
            return replace(x, inputs=(_last_row(hidden, rows), head), shape=(rows, columns))
    return _last_row(x, rows)


def _last_row(x: Tensor, rows: Size) -> Tensor:
    columns = x.shape[-1]
    tokens = product(x.shape[:-1]) // rows
    return reshape(build.narrow(reshape(x, (rows, tokens, columns)), 1, tokens - 1, 1), (rows, columns))
