"""hf:// models, through the real client and a stand-in hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import onnx
import pytest
from huggingface_hub import constants, hf_api

import trivet
from tests.helpers.language_models import seeded_model
from tests.helpers.small_models import assert_matches_onnxruntime, dense, rows
from trivet.errors import ModelError, UsageError
from trivet.generation.checkpoint import is_language_repository, open_checkpoint
from trivet.inputs import hub

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
MODEL = dense().SerializeToString()


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files[branch][path]` as the repository me/net."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        status, headers, body = self.route(unquote(urlsplit(self.path).path))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def route(self, path):
        if path.startswith("/api/models/me/net/tree/"):
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files["main"]]
            return (200, {}, json.dumps(listing).encode()) if self.server.lists else (403, {}, b"")
        if not path.startswith("/me/net/resolve/"):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        revision, name = path.removeprefix("/me/net/resolve/").split("/", 1)
        branch = next((branch for branch, commit in COMMITS.items() if revision in (branch, commit)), None)
        if branch is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if (body := self.server.files[branch].get(name)) is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"X-Repo-Commit": COMMITS[branch], "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.lists = {"main": {}, "v2": {}}, True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("TRIVET_CACHE", str(tmp_path / "cache"))
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def go_down(server):
    server.shutdown()
    server.server_close()


def with_external_data(folder, location="weights.bin"):
    """The files of `dense`, with both of its weights in one data file."""
    onnx.save(dense(), folder / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    return {"onnx/model.onnx": model.SerializeToString(), "onnx/weights.bin": (folder / "weights.bin").read_bytes()}


@pytest.mark.parametrize(
    ("name", "address", "lists"),
    [
        ("model.onnx", "hf://me/net", False),
        ("onnx/model.onnx", "hf://me/net/", False),
        ("export/only one.onnx", "hf://me/net", True),
        ("deep/er/net.onnx", "hf://me/net/deep/er/net.onnx", False),
    ],
)
def test_a_model_is_found_and_then_loads_offline(server, name, address, lists):
    server.files["main"], server.lists = {name: MODEL, "README.md": b"words"}, lists
    assert hub.read_model(address).data == MODEL
    go_down(server)
    assert hub.read_model(address).data == MODEL


def test_a_revision_chooses_the_file(server):
    server.files = {"main": {"model.onnx": MODEL}, "v2": {"model.onnx": dense(2).SerializeToString()}}
    assert hub.read_model("hf://me/net").data == MODEL
    for ending in "@v2", "/model.onnx@v2", "@v2/model.onnx":
        assert hub.read_model(f"hf://me/net{ending}").data == dense(2).SerializeToString()


@pytest.mark.parametrize(
    ("ending", "revision"),
    [
        ("@v3/onnx/model.onnx", "v3"),
        ("@refs/pr/7/onnx/model.onnx", "refs/pr/7"),
        ("@refs/convert/onnx/model.onnx", "refs/convert/onnx"),
        ("@fix%2Fpads/model.onnx", "fix/pads"),
        ("@fix/pads", "fix/pads"),
        ("/onnx/model.onnx@fix/pads", "fix/pads"),
    ],
)
def test_where_a_revision_ends(server, ending, revision):
    with pytest.raises(ModelError, match=f"no revision '{revision}'"):
        hub.read_model(f"hf://me/net{ending}")


def test_external_data_comes_along(server, tmp_path):
    server.files["main"] = with_external_data(tmp_path)
    for _ in "online", "offline":
        assert_matches_onnxruntime(trivet.load("hf://me/net", "cpu").run({"x": rows(2)}), dense(), {"x": rows(2)})
        go_down(server)


@pytest.mark.parametrize(
    ("location", "cause"), [("gone.bin", "missing"), ("short.bin", "cut short"), ("../top.bin", "outside")]
)
def test_bad_external_data_is_named(server, tmp_path, location, cause):
    server.files["main"] = with_external_data(tmp_path, location) | {"onnx/short.bin": b"1234", "top.bin": bytes(999)}
    with pytest.raises(ModelError, match=cause):
        trivet.load("hf://me/net", "cpu", shapes={"x": (1, 16)})


def test_ambiguity_lists_the_choices(server):
    server.files["main"] = {"encoder.onnx": MODEL, "decoder.onnx": MODEL}
    with pytest.raises(hub.HubError, match=r"\n  hf://me/net/decoder.onnx\n  hf://me/net/encoder.onnx$"):
        hub.read_model("hf://me/net")
    server.lists = False
    with pytest.raises(hub.HubError, match=r"name it: hf://me/net/path/to/file\.onnx"):
        hub.read_model("hf://me/net")


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://me/typo", "does not exist"),
        ("hf://me/net@typo", "no revision 'typo'"),
        ("hf://me/net/typo.onnx", "no typo.onnx"),
        ("hf://me/net/page.onnx", "not an ONNX model"),
    ],
)
def test_what_the_hub_lacks_is_named(server, address, cause):
    server.files["main"] = {"model.onnx": MODEL, "page.onnx": b"<html>Sign in</html>"}
    with pytest.raises(ModelError, match=cause):
        hub.read_model(address)


def test_an_unreachable_hub_is_one_error_without_retries(server, caplog):
    go_down(server)
    with pytest.raises(hub.HubError, match=r"Can't download hf://me/net .*refused.*local copy"):
        hub.read_model("hf://me/net")
    assert "Retrying" not in caplog.text


@pytest.mark.parametrize("address", ["hf://", "hf://me", "hf://me/net/weights.bin", "hf://me/net@main/model.onnx@v2"])
def test_a_malformed_address_shows_the_form(address):
    with pytest.raises(UsageError, match="hf://owner/repo"):
        hub.read_model(address)


@pytest.mark.parametrize("names", [["onnx/tokenizer.json", "tokenizer.json"], ["tokenizer.json"], []])
def test_the_nearest_tokenizer_is_taken(server, names):
    server.files["main"] = {"onnx/model.onnx": MODEL} | {name: name.encode() for name in names}
    found = hub.find_tokenizer("hf://me/net")
    assert ([found.read_text()] if found else []) == names[:1]


def publish(server, folder, within=""):
    server.files["main"] |= {within + path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("within", ["", "small/v1/"])
def test_a_language_model_is_downloaded_and_then_opens_offline(server, tmp_path, within):
    publish(server, folder := seeded_model(tmp_path / "m", shards=2).folder, within)
    address, local = f"hf://me/net/{within}", open_checkpoint(folder)
    for _ in "online", "offline":
        checkpoint = open_checkpoint(address)
        assert is_language_repository(address)
        assert (checkpoint.conventions, checkpoint.tokenizer.source) == (local.conventions, local.tokenizer.source)
        assert checkpoint.read_decoder(8).digest == local.read_decoder(8).digest
        go_down(server)


def test_a_language_model_that_is_not_known_is_refused_before_its_weights_are_downloaded(server, tmp_path):
    publish(server, seeded_model(tmp_path / "m", hidden_act="gelu").folder)
    with pytest.raises(ModelError, match="hidden_act"):
        open_checkpoint("hf://me/net")
    assert not list((tmp_path / "hub").rglob("*.safetensors"))


def test_an_encoder_or_a_named_onnx_file_is_no_language_model(server):
    server.files["main"] = {"model.onnx": MODEL, "config.json": b'{"architectures": ["BertModel"]}'}
    server.files["v2"] = {"model.onnx": MODEL, "config.json": b'{"architectures": ["GPT2LMHeadModel"]}'}
    addresses = "hf://me/net", "hf://me/net@v2/model.onnx", "hf://me/other", "hf://me/net@v2"
    assert list(map(is_language_repository, addresses)) == [False, False, False, True]
