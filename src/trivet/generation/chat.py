"""A model's chat template. It is a stranger's program, so it runs in Jinja's sandbox."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from trivet.errors import InputError, ModelError
from trivet.support.extras import needs

with needs("text", "A chat template"):
    import jinja2.ext
    from jinja2 import nodes
    from jinja2.parser import Parser
    from jinja2.runtime import Context
    from jinja2.sandbox import ImmutableSandboxedEnvironment

Messages = Sequence[Mapping[str, Any]]

_MOST_SECONDS = 10.0  # Of the processor's time. Real templates take milliseconds.
_DEADLINE = "the deadline"  # No template can spell this variable.


class ChatTemplate:
    """It sees the names, and has the settings for white space, that templates are written for in transformers."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        extensions = jinja2.ext.loopcontrols, _GenerationTag
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters |= {"tojson": _to_json, "timed": _timed}
        names = {**special_tokens, "raise_exception": _refuse, "strftime_now": _now, "tools": None, "documents": None}
        try:
            tree = sandbox.parse(source)
            for loop in tree.find_all(nodes.For):
                loop.iter = nodes.Filter(loop.iter, "timed", [], [], None, None, environment=sandbox)
            self._template = sandbox.from_string(tree, names)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(f"The model's chat template is not valid: {error}. Give a plain prompt.") from None

    def render(self, messages: Messages) -> str:
        """The conversation, up to the start of the model's answer."""
        if not messages or not all(map(_is_message, messages)):
            raise InputError('A conversation is a list of one or more messages like {"role": "user", "content": "Hi"}.')
        names = {"messages": [dict(each) for each in messages], _DEADLINE: time.thread_time() + _MOST_SECONDS}
        try:
            return self._template.render(names, add_generation_prompt=True)
        except (InputError, ModelError):
            raise
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(f"The model's chat template tried to leave its sandbox: {error} Don't trust it.") from None
        except Exception as error:  # A template can raise anything that Python's operators can.
            raise InputError(f"The model's chat template fails on these messages: {error!s:.200}.") from error


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's own lets a template run for ever. Here each call and each turn of a loop looks at the clock."""

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _check_time(context)
        return super().call(context, function, *arguments, **keywords)


@jinja2.pass_context
def _timed(context: Context, items: Iterable[object]) -> Iterator[object]:
    for item in items:
        _check_time(context)
        yield item


def _check_time(context: Context) -> None:
    if time.thread_time() > context[_DEADLINE]:
        raise ModelError(
            f"The model's chat template did not end within {_MOST_SECONDS:g} seconds. Give a plain prompt."
        )


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the model's own words, which matters only in training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    separators, sort_keys = layout.get("separators"), layout.get("sort_keys", False)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {reason!s:.200}")


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
