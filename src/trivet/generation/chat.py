"""A model's chat template. It is a stranger's program, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from trivet.errors import InputError, ModelError
from trivet.support.extras import needs

with needs("text", "A chat template"):
    import jinja2.ext
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

Messages = Sequence[Mapping[str, Any]]


class ChatTemplate:
    """It sees the names, and has the settings for white space, that templates are written for in transformers."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        extensions = jinja2.ext.loopcontrols, _GenerationTag
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = _to_json
        names = {**special_tokens, "raise_exception": _refuse, "strftime_now": _now, "tools": None, "documents": None}
        try:
            self._template = sandbox.from_string(source, names)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(f"The model's chat template is not valid: {error}. Give a plain prompt.") from None

    def render(self, messages: Messages) -> str:
        """The conversation, up to the start of the model's answer."""
        if not messages or not all(map(_is_message, messages)):
            raise InputError('A conversation is a list of one or more messages like {"role": "user", "content": "Hi"}.')
        try:
            return self._template.render(messages=[dict(each) for each in messages], add_generation_prompt=True)
        except InputError:
            raise
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(f"The model's chat template tried to leave its sandbox: {error} Don't trust it.") from None
        except Exception as error:  # A template can raise anything that Python's operators can.
            raise InputError(f"The model's chat template fails on these messages: {error!s:.200}.") from error


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the model's own words, which matters only in training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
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
