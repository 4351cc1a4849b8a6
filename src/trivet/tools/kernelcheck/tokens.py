"""C++ as tokens, so that nothing in a comment or a string is taken for code."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""(?P<blank>\s+|\\\r?\n|//(?:\\\r?\n|[^\n])*|/\*.*?(?:\*/|\Z))
    |(?P<string>(?:u8|[uUL])?R"(?P<fence>[^\s()\\]{0,16})\(.*?\)(?P=fence)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+')
    |(?P<directive>\#[ \t]*include[ \t]*(?:<[^>\n]*>|"[^"\n]*")|\#[ \t]*pragma[ \t]+once\b)
    |(?P<name>[^\W\d]\w*)
    |(?P<number>\.?\d(?:[eEpP][+-]|'\w|[\w.])*)
    |(?P<mark><<<|<<=?|::|->|&&|\|\||[-+*/%&|^!=<>]=|.)""",
    re.VERBOSE | re.DOTALL,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


@dataclass(eq=False)
class Token:
    """To edit a source, change the `text` of its tokens and `join` them."""

    kind: str
    text: str
    line: int
    before: str  # The whitespace and comments before it.
    file: str = ""


def tokenize(text: str) -> list[Token]:
    """The last token is empty, and holds what follows the code."""
    tokens, before, line = [], "", 1
    for match in _TOKEN.finditer(text):
        if match.lastgroup == "blank":
            before += match[0]
        else:
            tokens.append(Token(str(match.lastgroup), match[0], line, before))
            before = ""
        line += match[0].count("\n")
    return [*tokens, Token("end", "", line, before)]


def join(tokens: Sequence[Token]) -> str:
    return "".join(token.before + token.text for token in tokens)


def words(tokens: Sequence[Token]) -> str:
    """The tokens on one line, without comments."""
    return " ".join(token.text for token in tokens)


def closing(tokens: Sequence[Token], start: int) -> int:
    """Where the bracket at `start` closes, or the last token if it never does. A `<` is taken for a template's."""
    opener, depth, index = tokens[start].text, 0, start
    while index < len(tokens):
        text = tokens[index].text
        if opener == "<" and text in _CLOSERS:
            index = closing(tokens, index)
        depth += (text == opener) - (text == _CLOSERS.get(opener, ">"))
        if not depth:
            return index
        index += 1
    return len(tokens) - 1


def unmatched(tokens: Sequence[Token]) -> Token | None:
    """Find a bracket that has no partner."""
    opened: list[Token] = []
    for token in tokens:
        if token.text in _CLOSERS:
            opened.append(token)
        elif token.text in _CLOSERS.values():
            if not opened or _CLOSERS[opened[-1].text] != token.text:
                return opened[-1] if opened and token.text == "}" else token
            opened.pop()
    return opened[-1] if opened else None


def outermost(tokens: Sequence[Token], start: int = 0, templates: bool = False) -> Iterator[int]:
    """The indices of top-level tokens and opening brackets. With `templates`, a `<` before any `=` is a bracket."""
    index = start
    while index < len(tokens):
        yield index
        text = tokens[index].text
        templates &= text not in ("=", "operator")
        index = (closing(tokens, index) if text in _CLOSERS or (templates and text == "<") else index) + 1


def arguments(tokens: Sequence[Token], start: int) -> list[Sequence[Token]]:
    """The arguments of the call whose parenthesis is at `start`. Each but the last ends in its comma."""
    inner = tokens[start + 1 : closing(tokens, start)]
    cuts = [index + 1 for index in outermost(inner) if inner[index].text == ","]
    return [inner[first:last] for first, last in zip([0, *cuts], [*cuts, len(inner)], strict=True)]


def erase(tokens: Sequence[Token]) -> None:
    """Blank out the tokens, keeping comments and line numbers."""
    for token in tokens:
        token.text, token.before = "", token.before if token.before.strip(" ") else ""
