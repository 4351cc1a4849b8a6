"""A language model's server, through the `openai` client, over an engine that says what it is told to."""

import json
import socket

import openai
import pytest

from tests.helpers.language_models import BEGIN, END
from tests.helpers.served import PATIENCE, Clock, RunningLanguageModel, until
from trivet.errors import DeviceError
from trivet.generation.sampling import Sampling
from trivet.serving.http import completions

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of plain completions.

HI = [{"role": "user", "content": "Hi"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PLAIN, STREAMED = json.dumps({"prompt": "a"}), json.dumps({"prompt": "a", "stream": True})


@pytest.fixture
def server(scripted):
    with RunningLanguageModel(scripted.folder, max_batch=1, max_queue=1) as server:
        yield server


def test_a_chat_completion_has_its_message_and_its_usage(scripted, server):
    scripted.answers += ["né", "again"]
    assert [model.id for model in server.openai.models.list()] == [server.openai.models.retrieve("m").id] == ["m"]
    answer = server.openai.chat.completions.create(
        model="m", messages=HI, temperature=0.5, seed=7, n=1, presence_penalty=0, user="me", extra_body={"top_k": 3}
    )
    (choice,), usage = answer.choices, answer.usage
    assert (answer.object, answer.model, choice.finish_reason) == ("chat.completion", "m", "stop")
    assert (choice.message.role, choice.message.content) == ("assistant", "né")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (21, 4, 25)
    assert scripted.requests[0].sampling == Sampling(temperature=0.5, top_k=3, seed=7)

    parts = {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
    messages = [parts, choice.message.model_dump()]
    (choice,) = server.openai.chat.completions.create(model="m", messages=messages, max_completion_tokens=2).choices
    assert (choice.message.content, choice.finish_reason) == ("ag", "length")
    assert scripted.requests[1].prompt == [BEGIN, *"system: ab\nassistant: né\nassistant: ".encode()]
    assert [server.metric("tokens_total", kind="completion"), server.metric("requests_total", code="200")] == [6, 2]


@pytest.mark.parametrize("prompt", ["a", ["a"], [BEGIN, 97], [[BEGIN, 97]]])
def test_a_completion_takes_text_or_tokens_and_gives_16_by_default(scripted, server, prompt):
    scripted.answers += ["b" * 20, "one two"]
    assert server.openai.completions.create(model="m", prompt=prompt).choices[0].text == "b" * 16
    answer = server.openai.completions.create(model="m", prompt=prompt, stop=[" t"])
    assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.completion_tokens) == (
        "one",
        "stop",
        5,
    )
    assert scripted.requests[0].prompt == [BEGIN, 97]


def test_a_stream_gives_each_piece_as_it_comes_and_then_the_usage(scripted, server):
    scripted.submit = lambda *arguments, submit=scripted.submit: (request := submit(*arguments)).say("a") or request
    options = dict(stream=True, stream_options={"include_usage": True})
    stream = server.openai.chat.completions.create(model="m", messages=HI, **options)
    first, request = next(stream), scripted.take()
    assert (first.choices[0].delta.role, first.choices[0].delta.content) == ("assistant", "a")
    request.say("€")
    assert next(stream).choices[0].delta.content == "€"
    request.say([END])
    last, usage = stream
    assert (last.choices[0].finish_reason, usage.choices, usage.usage.completion_tokens) == ("stop", [], 5)
    assert {chunk.id for chunk in (first, last, usage)} == {first.id}


def test_a_stream_to_http_1_0_ends_with_its_connection(scripted, server):
    scripted.answers.append("b")
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as line:
        line.sendall(f"POST {COMPLETIONS} HTTP/1.0\r\nContent-Length: {len(STREAMED)}\r\n\r\n{STREAMED}".encode())
        body = line.makefile("rb").read().partition(b"\r\n\r\n")[2]
    assert body.startswith(b"data: {")
    assert body.endswith(b"\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize(
    ("path", "request_", "status", "words"),
    [
        (CHAT, dict(messages=HI, n=2), 400, "'n' is not supported"),
        (CHAT, dict(messages=HI, tools=[{"type": "function"}]), 400, "'tools'"),
        (CHAT, dict(messages=HI, logprobs=True), 400, "'logprobs'"),
        (CHAT, dict(messages=HI, frequency_penalty=0.5), 400, "'frequency_penalty'"),
        (CHAT, dict(messages=HI, response_format={"type": "json_object"}), 400, "'response_format'"),
        (CHAT, dict(messages=[{"role": "user", "content": [{"type": "image_url"}]}]), 400, "messages[0].content[0]"),
        (CHAT, dict(messages=[{"role": "tool", "content": ""}]), 400, "messages[0].role"),
        (CHAT, dict(messages=[]), 400, "messages"),
        (CHAT, dict(messages=HI, temperature=-1), 400, "temperature"),
        (CHAT, dict(messages=HI, max_tokens=108), 400, "only 107 more fit"),
        (CHAT, dict(messages=HI, model="gpt"), 404, "no model 'gpt'"),
        (COMPLETIONS, dict(prompt="a", logprobs=0), 400, "'logprobs'"),
        (COMPLETIONS, dict(prompt=["a", "b"]), 400, "a request for each"),
        (COMPLETIONS, dict(prompt=[[]]), 400, "empty"),
        (COMPLETIONS, dict(prompt=[-1]), 400, "token -1"),
        (COMPLETIONS, dict(prompt="a" * 200, stream=True), 400, "at most 127 tokens fit"),
        (COMPLETIONS, dict(prompt="a" * 70_000), 413, "--max-body"),
        (COMPLETIONS, [], 400, "JSON object"),
        ("/v1/embeddings", {}, 404, CHAT),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_not_supported_is_refused_by_name(scripted, server, path, request_, status, words):
    found, document = server.post(json.dumps(request_), path)
    assert (found, scripted.requests) == (status, [])
    assert words in document["error"]["message"]


def test_the_token_is_the_api_key(scripted):
    with RunningLanguageModel(scripted.folder, "secret") as server:
        assert server.openai.with_options(api_key="secret").models.list().data
        assert server.get("/v2/health/ready")[0] == 200
        with pytest.raises(openai.AuthenticationError, match="token is missing or wrong"):
            server.openai.completions.create(model="m", prompt="a")


@pytest.mark.parametrize("body", [PLAIN, STREAMED])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(scripted, server, body):
    leaving, request = server.begin(body, COMPLETIONS), scripted.take()
    request.say("a")
    waiting, second = server.begin(PLAIN, COMPLETIONS), scripted.take()
    assert (server.post(PLAIN, COMPLETIONS)[0], server.metric("queued_requests")) == (429, 1)
    leaving.abandon()
    until(lambda: server.metric("requests_total", code="499"))
    assert (request.reason, server.metric("queued_requests")) == ("cancelled", 0)
    second.say([98, END])
    assert waiting()[1]["choices"][0]["text"] == "b"


def test_draining_finishes_a_stream(scripted, server):
    finish, request = server.begin(STREAMED, COMPLETIONS), scripted.take()
    request.say("a")
    server.stop()
    until(lambda: server.service.draining)
    request.say([98, END])
    assert finish()[1].endswith(b"data: [DONE]\n\n")
    until(lambda: scripted.closed)


@pytest.mark.parametrize("body", [PLAIN, STREAMED])
def test_an_answer_that_does_not_come_in_time_is_cancelled(scripted, server, body):
    server.lose_patience()
    assert server.post(body, COMPLETIONS)[0] in (408, 504)  # On a busy machine, the body itself may be too late.
    assert all(request.reason == "cancelled" for request in scripted.requests)


def test_a_device_that_fails_ends_the_stream_with_an_error_and_stops_the_server(scripted, server):
    scripted.submit = lambda *arguments, submit=scripted.submit: (request := submit(*arguments)).say("a") or request
    stream = server.openai.completions.create(model="m", prompt="a", stream=True)
    scripted.take().finish("error", DeviceError("It fell off the bus."))
    with pytest.raises(openai.APIError, match="fell off the bus"):
        list(stream)
    until(lambda: server.failure)
    assert server.metric("requests_total", code="503") == 1


def test_a_device_that_hangs_is_not_ready_and_then_stops_the_server(scripted, server, monkeypatch):
    monkeypatch.setattr(completions, "time", clock := Clock())
    waiting = server.begin(PLAIN, COMPLETIONS)
    scripted.take().finish = lambda reason: None
    waiting.abandon()
    clock.ahead = PATIENCE + 1
    assert server.get("/v2/health/ready")[0] == 503
    clock.ahead += 300
    until(lambda: server.failure)
    assert "hangs" in str(server.failure)
