"""Cliffs are found where they are, and the usual blocks of many architectures have none."""

import json
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

from benchmarks.compiler import cliffs as sweep
from tests.helpers.small_models import command
from trivet.compiler.ir import F16, Buffer, apply
from trivet.compiler.ir.builder import Builder
from trivet.compiler.kernels.counters import Access, Counters, Requests, counters_of
from trivet.targets import named

HOPPER = named("sm_90")


def model(nodes, x, dtype=np.float32, **weights):
    """From `x` to `y`. It is never run, so it can be as large as a real layer. A weight is a shape or a value."""
    random, graph = np.random.default_rng(0), parser.parse_graph(f"block () => () {{ {nodes.replace(';', ' ')} }}")
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            weight = random.standard_normal(weight, np.float32) / 16
        array = np.asarray(weight, np.int64 if isinstance(weight, list) else dtype)
        graph.initializer.append(numpy_helper.from_array(array, name))
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph.input.append(helper.make_tensor_value_info("x", element, x))
    graph.output.append(helper.make_tensor_value_info("y", element, None))
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def cliffs_of(proto, precision="fp16", target=HOPPER):
    return {x.kind: x.reason for launch in sweep.rooflines(proto, target, precision) for x in launch.cliffs()}


@pytest.mark.parametrize(("stride", "lanes", "sectors", "lines"), [(1, 32, 2, 1), (64, 32, 32, 32), (8, 16, 8, 2)])
def test_requests_are_counted_as_a_cache_sees_them(stride, lanes, sectors, lines):
    x, y = Buffer("x", F16, 1 << 20, "input"), Buffer("y", F16, 1 << 20, "output")
    b = Builder("copy", HOPPER, [x, y], groups=5, threads=64)
    for i in b.serial(3):
        place = (b.group * 3 + i) * 64 + b.thread
        with b.when(b.lane < lanes):
            b.store(y[place], x[b.let("source", place * stride)])
    requests = counters_of(b.finish(), HOPPER, ()).requests[Access(x, 2)]
    assert requests == Requests(30, 30 * 2 * lanes, 30 * sectors, 30 * lines)


def wide_product():
    return model("y = MatMul(x, w)", (8192, 512), np.float64, w=(512, 512))


def test_a_type_without_a_matrix_unit_is_a_cliff_only_where_others_have_one():
    assert "float64" in cliffs_of(wide_product(), None)["no matrix unit"]
    assert "no matrix unit" not in cliffs_of(wide_product(), None, named("vulkan"))
    assert not cliffs_of(wide_product(), None, named("cpu"))


def test_fp32_is_traced_to_the_node_where_it_began():
    block = model(
        "[scale] big = Mul(x, c); positive = Relu(big); y = MatMul(positive, w)", (8192, 512), c=1e6, w=(512, 512)
    )
    assert "too large for halves, from the Mul node 'scale' on" in cliffs_of(block)["fp32"]
    assert "fp32" not in cliffs_of(block, None)


def test_a_computed_operand_is_recomputed_and_misses_tma_on_hopper():
    def with_costly_operand(target):
        (launch,) = sweep.rooflines(model("y = MatMul(x, w)", (8192, 1024), np.float16, w=(1024, 2048)), target, None)
        assert not launch.cliffs()
        lhs = launch.problem.lhs
        for function in ("exp", "sin") * 3:
            lhs = replace(lhs, value=apply(function, lhs.value))
        problem = replace(launch.problem, lhs=lhs)
        counters = counters_of(problem.build(target, problem.schedules(target)[0]), target, ())
        return {x.kind: x.reason for x in replace(launch, problem=problem, counters=counters).cliffs()}

    assert list(with_costly_operand(named("sm_80"))) == ["recomputation"]
    assert "computed or padded" in with_costly_operand(HOPPER)["no TMA"]


@pytest.mark.parametrize(("step", "kind"), [(16, "strided access"), (1, "scalar access")])
def test_a_wasteful_access_is_a_cliff_only_if_it_is_frequent(step, kind):
    def block(size):
        bounds = {"start": [1], "end": [size * step], "axis": [0], "step": [step]}
        return model("part = Slice(x, start, end, axis, step); y = Neg(part)", (size * step,), np.int8, **bounds)

    assert list(cliffs_of(block(1 << 25), None)) == [kind]
    assert not cliffs_of(block(1 << 14), None)


def test_few_workgroups_are_a_cliff_only_if_they_have_much_to_do():
    def on_four(size):
        (launch,) = sweep.rooflines(model("y = Relu(x)", (size,)), HOPPER, None)
        return [x[:2] for x in replace(launch, counters=Counters(workgroups=4)).cliffs()]

    assert (on_four(1 << 22), on_four(1 << 14)) == ([("few workgroups", "4 for 132 processors")], [])


def test_inspect_and_the_sweep_show_cliffs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(wide_product(), "wide.onnx")
    text = command(capsys, "inspect", "wide.onnx", "--target", "sm_90").out
    assert re.search("no matrix unit +#0 +it multiplies float64", text)
    (plan,) = json.loads(command(capsys, "inspect", "wide.onnx", "--target", "sm_90", "--json").out)["plans"]
    assert plan["kernels"][0]["cliffs"][0]["kind"] == "no matrix unit"
    assert sweep.main(["wide.onnx"]) == 0
    assert "1 x contract 1x8192x512x512 [MatMul]: no matrix unit" in capsys.readouterr().out


def conv(result, source, weight, size=1, *attributes):
    pads = f"pads = {[size // 2] * 4}"
    return f"{result} = Conv <{', '.join([pads, *attributes])}> ({source}, {weight});"


def in_image(nodes, channels, side=56, batch=32, inner=None, **weights):
    """A block from `a` to `b`, between two convolutions, as it would lie in a network."""
    ends = {"first": (channels, 64, 1, 1), "last": (64, inner or channels, 1, 1)}
    return model(conv("a", "x", "first") + nodes + conv("y", "b", "last"), (batch, 64, side, side), **ends, **weights)


def in_tokens(nodes, width, tokens=3136, batch=16, **weights):
    ends = {"first": (64, width), "last": (width, 64)}
    return model(f"a = MatMul(x, first); {nodes} y = MatMul(b, last)", (batch, tokens, 64), **ends, **weights)


BLOCKS = {
    "bottleneck": lambda: in_image(
        conv("c", "a", "u") + "d = Relu(c);" + conv("e", "d", "v", 3) + conv("f", "e", "w") + "b = Add(a, f);",
        256, u=(64, 256, 1, 1), v=(64, 64, 3, 3), w=(256, 64, 1, 1),
    ),
    "squeeze and excite": lambda: in_image(
        conv("c", "a", "u", 5, "group = 144") + "m = GlobalAveragePool(c);" + conv("e", "m", "v")
        + "g = Sigmoid(e); b = Mul(c, g);",
        144, u=(144, 1, 5, 5), v=(144, 144, 1, 1),
    ),
    "convnext": lambda: in_image(
        conv("c", "a", "u", 7, "group = 96") + "t = Transpose <perm = [0, 2, 3, 1]> (c); n = LayerNormalization(t, s);"
        "m = MatMul(n, v); g = Gelu(m); back = Transpose <perm = [0, 3, 1, 2]> (g); b = Add(a, back);",
        96, u=(96, 1, 7, 7), s=(96,), v=(96, 96),
    ),
    "upsampling": lambda: in_image('r = Resize <mode = "nearest"> (a, "", "", size);' + conv("b", "r", "u", 3),
        256, batch=4, size=[4, 256, 112, 112], u=(256, 256, 3, 3),
    ),
    "transposed convolution": lambda: in_image("b = ConvTranspose <strides = [2, 2]> (a, u);",
        128, batch=8, u=(128, 128, 2, 2),
    ),
    "pixel shuffle": lambda: in_image(
        'd = DepthToSpace <blocksize = 2, mode = "CRD"> (a);' + conv("b", "d", "u", 3),
        256, batch=16, inner=64, u=(64, 64, 3, 3),
    ),
    "channel shuffle": lambda: in_image(
        "r = Reshape(a, split); t = Transpose <perm = [0, 2, 1, 3, 4]> (r); b = Reshape(t, whole);",
        232, split=[32, 2, 116, 56, 56], whole=[32, 232, 56, 56],
    ),
    "odd channels": lambda: in_image(conv("c", "a", "u", 3) + "b = Relu(c);", 180, batch=16, u=(180, 180, 3, 3)),
    "wide groups": lambda: in_image(conv("b", "a", "u", 3, "group = 2"), 256, u=(256, 128, 3, 3)),
    "convolution over tokens": lambda: in_tokens(
        "t = Transpose <perm = [0, 2, 1]> (a); i = Reshape(t, image);" + conv("c", "i", "u", 3, "group = 256")
        + "f = Reshape(c, flat); b = Transpose <perm = [0, 2, 1]> (f);",
        256, image=[16, 256, 56, 56], flat=[16, 256, 3136], u=(256, 1, 3, 3),
    ),
    "window partition": lambda: in_tokens(
        "n = LayerNormalization(a, s); r = Reshape(n, grid); t = Transpose <perm = [0, 1, 3, 2, 4, 5]> (r);"
        "w = Reshape(t, windows); b = MatMul(w, u);",
        384, s=(384,), grid=[16, 8, 7, 8, 7, 384], windows=[1024, 49, 384], u=(384, 384),
    ),
    "token mixing": lambda: in_tokens(
        "t = Transpose <perm = [0, 2, 1]> (a); m = MatMul(t, u); back = Transpose <perm = [0, 2, 1]> (m);"
        "r = Add(a, back); n = LayerNormalization(r, s); b = MatMul(n, v);",
        1024, tokens=192, batch=64, u=(192, 192), s=(1024,), v=(1024, 1024),
    ),
    "vocoder": lambda: model(
        "a = Conv <pads = [3, 3]> (x, u); l = LeakyRelu(a); t = ConvTranspose <strides = [4], pads = [2, 2]> (l, v);"
        "y = Conv <pads = [5, 5], dilations = [5]> (t, w)",
        (4, 80, 8000), u=(256, 80, 7), v=(256, 128, 8), w=(128, 128, 3),
    ),
    "video": lambda: model(
        "a = Conv <pads = [1, 3, 3, 1, 3, 3], strides = [1, 2, 2]> (x, u); r = Relu(a);"
        "c = Conv <pads = [1, 1, 1, 1, 1, 1]> (r, v); y = GlobalAveragePool(c)",
        (4, 3, 16, 112, 112), u=(64, 3, 3, 7, 7), v=(64, 64, 3, 3, 3),
    ),
}  # fmt: skip


@pytest.mark.parametrize("block", BLOCKS)
def test_a_usual_block_has_no_cliff(block):
    assert cliffs_of(BLOCKS[block]()) == {}
