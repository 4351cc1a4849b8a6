"""`LanguageModel`, `trivet generate` and `trivet chat`, over an engine that says what it is told to."""

import io
import json

import numpy as np
import pytest

import trivet
from tests.helpers.language_models import BEGIN, END
from tests.helpers.small_models import command, dense, saved
from trivet.errors import DeviceError, InputError, ModelError, UsageError
from trivet.generation.sampling import Sampling
from trivet.generation.text import Detokenizer


@pytest.fixture
def model(scripted):
    with trivet.LanguageModel(scripted.folder, max_length=64) as model:
        yield model


def spelt(text):
    return [BEGIN, *text.encode()]


def test_messages_go_through_the_template_and_a_string_is_continued(scripted, model):
    scripted.answers += ["né€", "", ""]
    answer = model.generate([{"role": "user", "content": "Hi"}])
    assert list(answer) == ["n", "é", "€"]
    assert (answer.text, answer.token_ids, answer.finish_reason) == ("né€", [*"né€".encode(), END], "stop")
    assert [list(model.generate(prompt)) for prompt in ("Hi", [5, 6])] == [[], []]
    assert [request.prompt for request in scripted.requests] == [spelt("user: Hi\nassistant: "), spelt("Hi"), [5, 6]]


def test_the_models_own_sampling_stands_for_what_is_not_given(scripted):
    (scripted.folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "top_p": 0.9}')
    trivet.LanguageModel(scripted.folder).generate("a", top_p=np.float32(1), seed=np.int64(3))
    assert scripted.requests[0].sampling == Sampling(temperature=0.6, seed=3)


def test_the_tokenizers_end_token_counts_wherever_it_is_named(scripted):
    (scripted.folder / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    (scripted.folder / "tokenizer_config.json").write_text('{"eos_token": null}')
    (scripted.folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    assert trivet.LanguageModel(scripted.folder).prepare("a", None, ()).end_tokens == {3, 4, END}


@pytest.mark.parametrize(
    ("options", "text", "count", "reason"),
    [
        (dict(stop="two"), "one ", 7, "stop"),
        (dict(stop=["three", "e t"]), "on", 5, "stop"),
        (dict(stop="€!"), "one two €", 12, "stop"),
        (dict(stop="twice", max_tokens=6), "one tw", 6, "length"),
        (dict(max_tokens=10), "one two ", 10, "length"),
    ],
)
def test_an_answer_ends_at_a_stop_string_or_at_its_limit(scripted, model, options, text, count, reason):
    scripted.answers.append("one two €")
    answer = model.generate("a", **options)
    assert ("".join(answer), len(answer.token_ids), answer.finish_reason) == (text, count, reason)


def test_an_answer_that_is_stopped_closed_or_dropped_frees_its_slot(scripted, model):
    stopped, closed, dropped = model.generate("a", stop="x"), model.generate("a"), model.generate("a")
    scripted.take().say("ax")
    assert list(stopped) == ["a"]
    closed.close()
    del dropped
    assert [request.reason for request in scripted.requests] == ["cancelled"] * 3
    assert (stopped.finish_reason, closed.finish_reason, list(closed)) == ("stop", "cancelled", [])


def test_an_answer_keeps_its_model_open_and_raises_the_engines_error(scripted):
    answer = trivet.LanguageModel(scripted.folder).generate("a")
    assert not scripted.closed
    scripted.take().finish("error", DeviceError("lost"))
    with pytest.raises(DeviceError, match="lost"):
        next(answer)


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ("a" * 63, {}, InputError, "has 64 tokens, and at most 63 tokens fit.*as far as 128"),
        ("a" * 20_000, {}, InputError, "20,000 characters"),
        ("a" * 59, dict(max_tokens=5), InputError, "only 4 more fit"),
        ("\ud800", {}, InputError, "not valid text"),
        ([1, 272], {}, InputError, "token 272"),
        (None, {}, InputError, "A prompt is"),
        (["a"], {}, InputError, "list of one or more messages"),
        ("a", dict(max_tokens=0), UsageError, "max_tokens"),
        ("a", dict(stop=[""]), UsageError, "stop"),
        ("a", dict(top_p=2), UsageError, "top_p"),
    ],
    ids=lambda value: str(value)[:12].encode("ascii", "replace").decode(),
)
def test_a_bad_request_is_refused_before_any_work(scripted, model, prompt, options, error, words):
    with pytest.raises(error, match=words):
        model.generate(prompt, **options)
    assert not scripted.requests


def test_a_bad_model_or_option_is_refused(scripted, model, tmp_path):
    with pytest.raises(UsageError, match="at most 128"):
        trivet.LanguageModel(scripted.folder, max_length=129)
    with pytest.raises(UsageError, match="max_batch"):
        trivet.LanguageModel(scripted.folder, max_batch=0)
    with pytest.raises(ModelError, match="does not exist"):
        trivet.LanguageModel(tmp_path / "nothing")
    with pytest.raises(UsageError, match="not a language model"):
        trivet.LanguageModel(trivet.Artifact((), (), (), {}, {}, {}))
    model.close()
    with pytest.raises(UsageError, match="closed"):
        model.generate("a")


def test_generate_streams_the_answer_and_closes_with_the_speed(scripted, capsys, monkeypatch):
    scripted.answers += ["Hello there", "abc"]
    done = command(capsys, "generate", scripted.folder, "Hi", "--system", "S", "--max-tokens", "5", "--seed", "1")
    assert (done.status, done.out) == (0, "Hello\n")
    assert all(words in done.err for words in ("5 tokens at ", "tokens/s on script", "Stopped by --max-tokens"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("é".encode())))
    document = json.loads(command(capsys, "generate", scripted.folder, "-", "--raw", "--stop", "c", "--json").out)
    assert (document["text"], document["token_ids"], document["finish_reason"]) == ("ab", [97, 98, 99], "stop")
    assert [request.prompt for request in scripted.requests] == [spelt("system: S\nuser: Hi\nassistant: "), spelt("é")]


def test_standard_input_may_come_from_windows_but_must_be_utf8(scripted, capsys, monkeypatch):
    def given(data, *arguments):
        monkeypatch.setattr("sys.stdin", data and io.TextIOWrapper(io.BytesIO(data), "ascii", newline="\n"))
        return command(capsys, arguments[0], scripted.folder, *arguments[1:])

    scripted.answers += ["", ""]
    given("é\r\nb".encode("utf-8-sig"), "generate", "-", "--raw")
    given("é\r\n".encode("utf-8-sig"), "chat")
    assert [request.prompt for request in scripted.requests] == [spelt("é\nb"), spelt("user: é\nassistant: ")]
    assert "Give UTF-8" in given("é".encode("utf-16"), "generate", "-").err
    assert "is closed" in given(None, "chat").err


def test_a_model_without_a_template_continues_a_prompt_but_does_not_chat(scripted, capsys):
    (scripted.folder / "tokenizer_config.json").unlink()
    scripted.answers.append("b")
    assert "continues the prompt" in command(capsys, "generate", scripted.folder, "a").err
    assert scripted.requests[0].prompt == spelt("a")
    assert "no chat template" in command(capsys, "chat", scripted.folder).err


def test_ctrl_c_ends_an_answer_and_chat_goes_on_from_what_was_said(scripted, capsys, monkeypatch):
    def add(self, tokens):
        if tokens == [ord("!")]:
            raise KeyboardInterrupt
        return bytes(tokens).decode()

    monkeypatch.setattr(Detokenizer, "add", add)
    scripted.answers += ["ab!c", "1!2", "3", "4"]
    done = command(capsys, "generate", scripted.folder, "a")
    assert (done.status, done.out, "Interrupted" in done.err) == (130, "ab\n", True)

    monkeypatch.setattr("sys.stdin", io.StringIO("x\n\ny\n/clear\nz\n/exit\nunread\n"))
    done = command(capsys, "chat", scripted.folder)
    assert (done.status, done.out) == (0, "1\n3\n4\n")
    prompts = "user: x\nassistant: ", "user: x\nassistant: 1\nuser: y\nassistant: ", "user: z\nassistant: "
    assert [request.prompt for request in scripted.requests[1:]] == list(map(spelt, prompts))


def test_an_option_for_the_other_kind_of_model_is_refused(scripted, capsys, tmp_path):
    out = tmp_path / "m.trivet"
    assert "--shape does not apply" in command(capsys, "compile", scripted.folder, "-o", out, "--shape", "x=1").err
    assert (
        "--max-length applies only"
        in command(capsys, "serve", saved(dense(), tmp_path / "m.onnx"), "--max-length", "9").err
    )
