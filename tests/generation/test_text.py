"""Tokens become text in whole characters, stop strings are found wherever tokens end, and templates stay in bounds."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.language_models import byte_tokenizer
from trivet.errors import InputError, ModelError
from trivet.generation.chat import ChatTemplate
from trivet.generation.text import Detokenizer, StopStrings, Tokenizer

HELLO = [{"role": "user", "content": "héllo"}]


def sentencepiece():
    """As Llama 2 and Mistral have it: the text's first space is dropped, and other characters are runs of bytes."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁one": 256, "▁two": 257}
    steps = [dict(type="Replace", pattern={"String": "▁"}, content=" "), dict(type="ByteFallback"), dict(type="Fuse")]
    decoder = dict(type="Sequence", decoders=[*steps, dict(type="Strip", content=" ", start=1, stop=0)])
    model = dict(type="BPE", vocab=vocabulary, merges=[], byte_fallback=True)
    return dict(version="1.0", added_tokens=[], decoder=decoder, model=model)


BYTES, PIECES = (Tokenizer(json.dumps(each).encode(), "m") for each in (byte_tokenizer(), sentencepiece()))
TEXTS = st.text("aé€😀\n", max_size=8)


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
@given(before=TEXTS, text=TEXTS, size=st.integers(1, 5), cut=st.integers(0, 3))
def test_pieces_are_whole_characters_however_the_tokens_come(tokenizer, before, text, size, cut):
    tokens, detokenizer = [*text.encode(), *"🙂".encode()[:cut]], Detokenizer(tokenizer, list(before.encode()))
    pieces = [detokenizer.add(tokens[i : i + size]) for i in range(0, len(tokens), size)]
    assert "".join([*pieces, detokenizer.finish()]) == text
    if size == 1:
        assert list(filter(None, pieces)) == list(text)


def test_a_word_keeps_its_space_unless_it_starts_a_message():
    message, continuation = Detokenizer(PIECES), Detokenizer(PIECES, [256])
    assert [message.add([256]), message.add([257]), continuation.add([257])] == ["one", " two", " two"]


def test_an_incomplete_character_takes_no_other_with_it():
    detokenizer = Detokenizer(PIECES)
    assert detokenizer.add([256, *"€😀🙂".encode()[:-1]]) + detokenizer.finish() == "one€😀"


def test_a_stray_byte_is_replaced_and_a_token_without_text_is_skipped():
    detokenizer = Detokenizer(BYTES)
    assert [detokenizer.add([token]) for token in (0x80, 97, 256, 270, 98)] == ["", "\ufffda", "", "", "b"]


@given(st.lists(st.text("ab", max_size=3), max_size=6), st.lists(st.text("ab", min_size=1, max_size=4), max_size=2))
def test_text_ends_before_the_first_stop_string_that_is_complete(pieces, stops):
    finder, passed, text = StopStrings(stops), "", "".join(pieces)
    for piece in pieces:
        passed += "" if finder.found else finder.add(piece)
    first = next((text[:n] for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))), None)
    assert finder.found == (first is not None)
    assert passed + finder.held == (min(map(first.removesuffix, stops), key=len) if first else text)


def test_a_template_has_what_transformers_gives_it():
    source = """{{ bos_token }}
    {% for message in messages * 2 %}
        {% generation %}{{ message | tojson }}{% endgeneration %}
        {% break %}
    {% endfor %}
    {{- add_generation_prompt and tools is none and strftime_now("%Y") | length }}"""
    assert ChatTemplate(source, {"bos_token": "<s>"}).render(HELLO) == '<s>\n{"role": "user", "content": "héllo"}4'


def test_a_loop_knows_its_place_and_its_neighbours():
    source = (
        "{% macro all(xs) %}{% for x in xs if x %}{{ loop.revindex }}{{ loop.nextitem }}{% else %}-{% endfor %}"
        "{% endmacro %}{{ all(['a', '', 'b']) }}{{ all(missing) }}"
    )
    assert ChatTemplate(source, {}).render(HELLO) == "2b1-"


@pytest.mark.parametrize(
    "source",
    [
        "{% set xs = range(99999) %}{% for a in xs %}{% for b in xs if not b %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
    ],
    ids=["loops", "calls"],
)
def test_a_template_that_would_never_end_is_stopped(source, monkeypatch):
    monkeypatch.setattr("trivet.generation.chat._MOST_SECONDS", 0.01)
    with pytest.raises(ModelError, match="did not end"):
        ChatTemplate(source, {}).render(HELLO)


@pytest.mark.parametrize(
    ("source", "messages", "error", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", HELLO, ModelError, "sandbox"),
        ("{{ raise_exception.__globals__.json }}", HELLO, ModelError, "sandbox"),
        ("{{ messages.clear() }}", HELLO, ModelError, "sandbox"),
        ("{% if %}", HELLO, ModelError, "not valid"),
        ("{{ raise_exception('Roles must alternate') }}", HELLO, InputError, "refuses.*Roles must alternate"),
        ("{{ messages[1].content + 1 }}", HELLO, InputError, "fails on these messages"),
        ("", [], InputError, "one or more messages"),
        ("", [{"role": "user"}], InputError, "one or more messages"),
    ],
)
def test_what_goes_wrong_in_a_template_is_explained(source, messages, error, words):
    with pytest.raises(error, match=words):
        ChatTemplate(source, {}).render(messages)
