"""What the server says, to NVIDIA's client and to bare HTTP."""

import gzip
import json
import zlib

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.helpers.oracle import reference
from tests.helpers.served import INFER, Running, answer_on, body_of, model, outputs_of
from trivet.compiler.ir import DType
from trivet.runtime.artifact import TensorSpec
from trivet.runtime.artifact.weights import DTYPES
from trivet.serving.http.protocol import JSON_LENGTH, Codec, RequestError

MODEL = model(
    "(float[N, 2] x, int64[N] i) => (float[N, 2] y, float[N] z)",
    "y = Softmax(x); z = Gather(w, i)",
    "float[3] w = {5, 6, 7}",
)
FEEDS = dict(x=np.float32([[1, 2], [0, -1], [3, 3]]), i=np.int64([2, 0, 1]))
EXPECTED = dict(zip("yz", reference(MODEL, FEEDS), strict=True))


@pytest.fixture(scope="module")
def server():
    with Running(MODEL, max_batch=2) as running:
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}", concurrency=4) as opened:
        yield opened


def tensors(feeds, binary=True):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in feeds.items()
    ]


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert [client.is_model_ready(*each) for each in [("m",), ("m", "1"), ("m", "2"), ("n",)]] == [1, 1, 0, 0]
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("m", "1")
    assert metadata["inputs"] == [
        dict(name="x", datatype="FP32", shape=[-1, 2]),
        dict(name="i", datatype="INT64", shape=[-1]),
    ]
    assert metadata["versions"] == ["1"]
    config = client.get_model_config("m")
    assert (config["max_batch_size"], config["output"][0]) == (2, dict(name="y", data_type="TYPE_FP32", dims=[2]))
    assert client.get_model_repository_index() == [dict(name="m", version="1", state="READY")]
    with pytest.raises(InferenceServerException, match=r"404.*one model 'm'"):
        client.get_model_metadata("n")


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
def test_inference(client, binary_in, coding):
    codings = dict(request_compression_algorithm=coding, response_compression_algorithm=coding)
    mixed = [triton.InferRequestedOutput("z", binary_data=False), triton.InferRequestedOutput("y")]
    for outputs, names in (None, "yz"), (mixed, "zy"), (mixed[:1], "z"):
        result = client.infer("m", tensors(FEEDS, binary_in)[::-1], "1", outputs, request_id="é 7", **codings)
        assert [each["name"] for each in result.get_response()["outputs"]] == list(names)
        assert result.get_response()["id"] == "é 7"
        for name in names:
            np.testing.assert_allclose(result.as_numpy(name), EXPECTED[name], rtol=1e-5)


def test_requests_in_flight_together_and_what_is_counted_of_them(server, client):
    def counts():
        families = text_string_to_metric_families(server.get("/metrics")[1].decode())
        samples = {(sample.name, *sample.labels.values()): sample.value for each in families for sample in each.samples}
        rows = client.get_inference_statistics("m")["model_stats"][0]["inference_count"]
        return np.array([samples["trivet_requests_total", "200"], rows, samples["trivet_ready",]])

    before = counts()
    pending = [client.async_infer("m", tensors({k: v[i : i + 1] for k, v in FEEDS.items()})) for i in range(3)]
    assert [each.get_result().as_numpy("z").item() for each in pending] == [7, 5, 6]
    assert (counts() - before).tolist() == [3, 3, 0]


def test_every_datatype_comes_back_as_it_went():
    arrays = {}
    for name in sorted(DTYPES.keys() - {dtype.value for dtype in DType if dtype.is_narrow}):
        limits = None if name == "bool" else (ml_dtypes.finfo if "float" in name else np.iinfo)(name)
        odd = [np.inf, np.nan] if "float" in name else []
        arrays[name] = np.array([limits.min, limits.max, *odd] if limits else [True, False], name)
    types = {name: {"float32": "float", "float64": "double"}.get(name, name) for name in arrays}
    sides = [", ".join(f"{types[name]}[{len(arrays[name])}] {side}{name}" for name in arrays) for side in "xy"]
    echo = model("({}) => ({})".format(*sides), ";".join(f"y{name} = Identity(x{name})" for name in arrays))
    with Running(echo) as server, triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.get_model_config("m")["max_batch_size"] == 0
        for binary in True, False:
            inputs = [tensors({f"x{name}": each}, binary or name == "bfloat16")[0] for name, each in arrays.items()]
            result = client.infer("m", inputs, outputs=[triton.InferRequestedOutput(f"y{n}", binary) for n in arrays])
            for name, array in arrays.items():
                found = result.as_numpy(f"y{name}")
                assert (found.dtype, str(found.tolist())) == (array.dtype, str(array.tolist()))


def test_narrow_types_have_names_that_the_protocol_lacks():
    echo = model("(int4[2] a, float8e5m2[2] b) => (int4[2] y, float8e5m2[2] z)", "y = Identity(a); z = Identity(b)")
    echo.opset_import[0].version = 21
    b = np.array([0.25, -6], ml_dtypes.float8_e5m2)
    with Running(echo) as server:
        body = body_of(a=np.array([-8, 7], ml_dtypes.int4), b=b)
        outputs = [(each["datatype"], each["data"]) for each in server.post(body)[1]["outputs"]]
        assert str(outputs) == "[('INT4', [-8, 7]), ('FP8_E5M2', [0.25, -6.0])]"
        assert server.post(body.replace("7]", "8]"))[0] == 400


def changed(top=(), **x):
    document = json.loads(body_of(**FEEDS))
    document["inputs"][0] |= x
    return json.dumps(document | dict(top))


@pytest.mark.parametrize(
    "body", [changed(data=FEEDS["x"].tolist()), changed().encode("utf-8-sig"), changed().encode("utf-16")], ids=len
)
def test_json_as_people_write_it(server, body):
    np.testing.assert_allclose(outputs_of(server.post(body)[1])["y"], EXPECTED["y"], rtol=1e-5)


BINARY = changed(data=None, parameters=dict(binary_data_size=24)).encode()
GZIP = {"Content-Encoding": "gzip"}
MALFORMED = [
    ("", {}, 400, "not JSON"),
    (b"\xff\x00{", {}, 400, "not JSON"),
    ("[" * 5000, {}, 400, "not JSON"),
    ("[]", {}, 400, "JSON object"),
    (body_of(x=FEEDS["x"]), {}, 400, "lacks the input 'i'"),
    (changed(name="q"), {}, 400, "no input 'q'"),
    (changed(name="i", datatype="INT64", shape=[6]), {}, 400, "given twice"),
    (changed(datatype="FP64"), {}, 400, "datatype FP32"),
    (changed(shape=[6]), {}, 400, "shape [N, 2]"),
    (changed(shape=[2, 3]), {}, 400, "shape [N, 2]"),
    (changed(shape=[-3, -2]), {}, 400, "shape [N, 2]"),
    (changed(shape=[10**9, 2]), {}, 400, "2000000000 values"),
    (changed(data=[[1, 2, 3], [4], [5, 6]]), {}, 400, "nested"),
    (changed(data=["1"] * 6), {}, 400, "not of the datatype"),
    (changed(data=[None] * 6), {}, 400, "not of the datatype"),
    (changed(data=[1e300] * 6), {}, 400, "not of the datatype"),
    (changed().replace("[2, 0, 1]", "[2, 0.5, 1]"), {}, 400, "not of the datatype"),
    (changed().replace("[2, 0, 1]", f"[2, {2**63}, 1]"), {}, 400, "not of the datatype"),
    (changed().replace("[2, 0, 1]", "[2, 3, 1]"), {}, 400, "index 3"),
    (changed(dict(outputs=[dict(name="w")])), {}, 400, "no output 'w'"),
    (changed(dict(outputs=[dict(name="y", parameters=dict(classification=2))])), {}, 400, "classification"),
    (changed(dict(id=5)), {}, 400, "must be a string"),
    (changed(data=None, parameters=dict(binary_data_size=8)), {}, 400, "takes 24"),
    (BINARY + bytes(23), {JSON_LENGTH: len(BINARY)}, 400, "23 bytes follow"),
    (BINARY + bytes(25), {JSON_LENGTH: len(BINARY)}, 400, "25 bytes follow"),
    (BINARY, {JSON_LENGTH: "-1"}, 400, JSON_LENGTH),
    (BINARY, {JSON_LENGTH: 9999}, 400, JSON_LENGTH),
    (changed(), GZIP, 400, "gzip format"),
    (gzip.compress(changed().encode())[:-9], GZIP, 400, "cut short"),
    (zlib.compress(bytes(1 << 22)), {"Content-Encoding": "deflate"}, 413, "--max-body"),
    (changed(), {"Content-Encoding": "br"}, 415, "gzip or deflate"),
    ([bytes(40000)] * 2, {}, 413, "--max-body"),
    (body_of(x=np.ones((6000, 2), "f"), i=np.ones(6000, int)).replace(".0", "").replace(" ", ""), {}, 413, "6000 rows"),
]


def test_a_malformed_request_is_told_the_cause(server):
    for body, headers, status, cause in MALFORMED:
        found, document = server.post(body, headers=headers)
        assert (found, cause in document["error"]) == (status, True), (cause, document)
    assert server.get(INFER)[0] == server.post("", "/v2")[0] == 405
    assert server.post(changed())[0] == 200


def test_a_vast_body_is_refused_before_it_is_sent_and_another_is_asked_for(server):
    with server.connect(f"Content-Length: {1 << 40}\r\n\r\n") as line:
        assert answer_on(line)[0] == 413
    with server.connect(f"Content-Length: {len(changed())}\r\nExpect: 100-continue\r\n\r\n") as line:
        assert line.recv(99).startswith(b"HTTP/1.1 100")
        line.sendall(changed().encode())
        assert answer_on(line)[0] == 200


ODD = [None, True, -1, 0, 2, 2**70, 1.5, float("nan"), "", "\ud800", [], [2], [0, 2**30], [[1], 2], {}, {"name": []}]
PLACES = "name", "shape", "datatype", "data", "parameters", "inputs", "outputs", "id", "timeout", "binary_data_size"


@settings(max_examples=120)
@given(st.dictionaries(st.sampled_from(PLACES), st.sampled_from(ODD), max_size=2), st.booleans())
def test_any_json_is_echoed_or_refused(changes, at_top):
    codec = Codec("m", *[[TensorSpec("x", "int8", ("N",))]] * 2)
    tensor = dict(name="x", shape=[2], datatype="INT8", data=[1, 2], parameters=changes)
    document = dict(inputs=[tensor], parameters=changes) | changes if at_top else dict(inputs=[tensor | changes])
    try:
        text, _ = codec.encode(*codec.decode(json.dumps(document).encode(), None))
    except RequestError:
        assert changes
    else:
        assert json.loads(text)["outputs"][0]["data"] == document["inputs"][0]["data"]
