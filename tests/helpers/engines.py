"""Language models on any back end, and a decoder of the kind that joins its past by a Concat."""

import contextlib
import queue
from unittest import mock

import numpy as np
import onnx
from onnx import numpy_helper

from tests.helpers.oracle import reference
from trivet.compiler.frontend import read_model
from trivet.generation.engine import Engine, Finish
from trivet.generation.sampling import Sampling
from trivet.generation.stepper import Stepper
from trivet.tools.simulator import Simulator

GREEDY = Sampling(temperature=0)


@contextlib.contextmanager
def compiling_for(backend):
    """Its device, which sessions can then compile for even if it is simulated."""
    with backend.open() as device:
        patch = mock.patch("trivet.compiler.plans.toolchain_for", return_value=device)
        with patch if isinstance(device, Simulator) else contextlib.nullcontext():
            yield device


@contextlib.contextmanager
def stepper_on(backend, model, *, precision=None, max_length=48, slots=1):
    """All its state starts as NaN."""
    with (
        compiling_for(backend) as device,
        contextlib.closing(Stepper.load(model, device, precision, (), None, max_length, slots)) as stepper,
    ):
        for span in stepper._session._open[0].pool.states.values():
            device.fill(span, 0xFF)
        yield stepper


@contextlib.contextmanager
def engine_on(backend, model, **options):
    with stepper_on(backend, model, **options) as stepper, contextlib.closing(Engine(stepper)) as engine:
        yield engine


class Answer:
    """A request, and what is delivered for it."""

    def __init__(self, engine, prompt, count, sampling=GREEDY, ends=()):
        self.tokens, self._delivered = [], queue.SimpleQueue()
        self.request = engine.submit(prompt, sampling, count, ends, self._delivered.put)

    def next(self):
        item = self._delivered.get(timeout=300)
        if isinstance(item, Finish):
            self.finish = item
            if item.error:
                raise item.error
            return False
        self.tokens.append(item)
        return True

    def wait(self):
        while self.next():
            pass
        return self.tokens


class ConcatDecoder:
    """One layer with learnt positions, as optimum exports it. ONNX Runtime runs the whole text at once."""

    def __init__(self, vocabulary=80, context=48, edit=str):
        project = "{0}1 = MatMul(x, w{0}) {0}2 = Reshape({0}1, heads) {0} = Transpose<perm = [0, 2, 1, 3]>({0}2)"
        self.proto = onnx.parser.parse_model(
            edit(f"""
            <ir_version: 10, opset_import: ["": 18]>
            decoder (int64[b, s] input_ids, int64[b, t] attention_mask, int64[b, s] position_ids,
                     float[b, 2, p, 16] "past_key_values.0.key", float[b, 2, p, 16] "past_key_values.0.value")
                => (float[b, s, {vocabulary}] logits,
                    float[b, 2, t, 16] "present.0.key", float[b, 2, t, 16] "present.0.value")
            <int64[4] heads = {{0, 0, 2, 16}}, int64[3] flat = {{0, 0, 32}}, int64[2] middle = {{1, 2}},
             int64[1] zero = {{0}}, int64[2] both = {{0, 1}}, float hidden = {{-3.4e38}}> {{
                words = Gather(embedding, input_ids)
                places = Gather(positions, position_ids)
                x = Add(words, places)
                {" ".join(map(project.format, "qkv"))}
                "present.0.key" = Concat<axis = 2>("past_key_values.0.key", k)
                "present.0.value" = Concat<axis = 2>("past_key_values.0.value", v)
                past = Shape<start = 2, end = 3>("past_key_values.0.key")
                total = Shape<start = 2, end = 3>("present.0.key")
                starts = Concat<axis = 0>(past, zero)
                ends = Concat<axis = 0>(total, total)
                causal = Slice(triangle, starts, ends, both)
                mask = Unsqueeze(attention_mask, middle)
                valid = Cast<to = 9>(mask)
                visible = And(causal, valid)
                keys = Transpose<perm = [0, 1, 3, 2]>("present.0.key")
                scores = MatMul(q, keys)
                masked = Where(visible, scores, hidden)
                weights = Softmax(masked)
                mixed = MatMul(weights, "present.0.value")
                joined = Transpose<perm = [0, 2, 1, 3]>(mixed)
                attended = Reshape(joined, flat)
                y = Add(x, attended)
                logits = MatMul(y, head)
            }}""")
        )
        rng = np.random.default_rng(0)
        shapes = dict(embedding=(vocabulary, 32), positions=(context, 32), head=(32, vocabulary))
        arrays = {name: rng.normal(0, 0.4, shape) for name, shape in shapes.items()}
        arrays |= {f"w{name}": rng.normal(0, 0.25, (32, 32)) for name in "qkv"}
        arrays = {name: x.astype(np.float32) for name, x in arrays.items()} | {"triangle": np.tri(context, dtype=bool)}
        self.proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
        self.model = read_model(self.proto)

    def logits(self, tokens):
        ids, past = np.array([tokens]), np.zeros((1, 2, 0, 16), np.float32)
        feeds = dict(input_ids=ids, attention_mask=np.ones_like(ids), position_ids=np.arange(ids.size)[None])
        return reference(self.proto, feeds | {f"past_key_values.0.{x}": past for x in ("key", "value")})[0][0]

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]
