"""Splits preprocessed source into declarations, and keeps those that a kernel needs. Host code is never compiled."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from trivet.errors import UsageError
from trivet.tools.kernelcheck.source import ROOT
from trivet.tools.kernelcheck.tokens import Token, closing, outermost, words

_ATTRIBUTES = re.compile(r"__(align|attribute|launch_bounds|cluster_dims|maxnreg)__|alignas|decltype|__declspec")
_DEVICE = {"__global__", "__device__", "constexpr"}
_TYPES = {"struct", "class", "union", "enum", "typedef", "using", "namespace"}
_VARIABLES = {"const", "__constant__", "__shared__", "__managed__"}


@dataclass(eq=False)
class Declaration:
    tokens: list[Token]
    scope: str  # Such as "outer::inner::".
    names: Sequence[str] = ()  # If empty, it is always kept, as an operator and a namespace's braces are.
    body: int | None = None  # The index of a function's opening brace.

    @property
    def head(self) -> set[str]:
        return {self.tokens[index].text for index in outermost(self.tokens[: self.body])}

    @property
    def is_kernel(self) -> bool:
        return self.body is not None and "__global__" in self.head

    @property
    def is_symbol(self) -> bool:
        """Whether it declares variables in the device's memory."""
        placed = self.head & {"__constant__", "__device__", "__managed__"}
        return bool(placed) and _function_name(self.tokens) is None


class TranslationUnit:
    """The device-side declarations of a source file."""

    def __init__(self, tokens: list[Token]) -> None:
        end = max(index for index, token in enumerate(tokens) if token.text == ROOT)
        self.tokens, self._wanted = tokens[:end], tokens[end + 1 :]
        self.declarations = list(_split(self.tokens, ""))
        self.kernels = [each for each in self.declarations if each.is_kernel]

    def wanted_kernel(self) -> str:
        """The spec's kernel, with its namespace if that was left out."""
        spelled = "".join(token.before + token.text for token in self._wanted).strip()
        name, bracket, rest = spelled.removeprefix("::").partition("<")
        found = [each for each in self.kernels if f"::{each.scope}{each.names[0]}".endswith(f"::{name.strip()}")]
        names = sorted({each.scope + each.names[0] for each in found}, key=len)
        if not names or (len(names) > 1 and names[0] != name):
            known = ", ".join(sorted({each.scope + each.names[0] for each in self.kernels}))
            remedy = f"Set the spec's `kernel` to one of: {known}." if known else "It has no __global__ function."
            raise UsageError(f"The source has {'more than one' if names else 'no'} kernel {name!r}. {remedy}")
        if not bracket and all("template" in each.head for each in found):
            raise UsageError(f'{name} is a template. Give its arguments in the spec, as in kernel = "{name}<float>".')
        return names[0] + bracket + rest

    def needed_by(self, names: Iterable[str], bodies: bool = True) -> list[Declaration]:
        """Copies of the declarations that `names` need, in source order. Without `bodies`, kernels are emptied."""
        copies = []
        for each in self.declarations:
            empty = each.is_kernel and not bodies
            tokens = [*each.tokens[: (each.body or 0) + 1], each.tokens[-1]] if empty else each.tokens
            copies.append(replace(each, tokens=[replace(token) for token in tokens]))
        used, kept = {word for name in names for word in re.findall(r"\w+", name)}, set[Declaration]()
        while fresh := [each for each in copies if each not in kept and (not each.names or used & {*each.names})]:
            kept.update(fresh)
            used.update(word for each in fresh for word in _mentions(each.tokens))
        return [each for each in copies if each in kept]


def flatten(declarations: Iterable[Declaration]) -> list[Token]:
    return [token for each in declarations for token in each.tokens]


def declarators(tokens: Sequence[Token]) -> list[Token]:
    """The names that a declaration of variables or of a type introduces."""
    names, in_value, previous = [], False, None
    for index in outermost(tokens, templates=True):
        token = tokens[index]
        if token.text == "(" and previous and _ATTRIBUTES.fullmatch(previous.text):
            previous = tokens[index - 2] if index > 1 and tokens[closing(tokens, index) + 1].text in ";,=" else None
            continue
        if token.text in ("=", ";", ",", "[", "{", ":", "(") and previous and previous.kind == "name" and not in_value:
            names.append(previous)
        in_value = token.text == "=" or (in_value and token.text != ",")
        previous = previous if token.text == "<" else token
    return names


def _mentions(tokens: Sequence[Token]) -> Iterator[str]:
    for token in tokens:
        yield token.text
        if token.kind == "directive":  # Macros survive in `#pragma unroll`. A macro's name here starts with #.
            yield from (mark + word for word in re.findall(r"\w+", token.text) for mark in ("", "#"))


def _split(tokens: list[Token], scope: str) -> Iterator[Declaration]:
    start = 0
    for index in outermost(tokens):
        token = tokens[index]
        if token.kind == "directive" and index == start:
            if macro := re.match(r"\s*#\s*define (\w+) ", token.text):
                yield Declaration([token], scope, [f"#{macro[1]}"])
            start = index + 1
        elif token.text == ";":
            yield from _declaration(tokens[start : index + 1], scope, None)
            start = index + 1
        elif token.text == "{":
            head, end = tokens[start:index], closing(tokens, index)
            if space := re.fullmatch(r'(?:inline )?namespace\b(.*)|extern "C(?:\+\+)?"', words(head)):
                name = (space[1] or "").replace(" ", "")
                yield Declaration([*head, token], scope)
                yield from _split(tokens[index + 1 : end], f"{scope}{name}::" if name else scope)
                yield Declaration([tokens[end]], scope)
            elif _function_name(head) is not None:
                yield from _declaration(tokens[start : end + 1], scope, index - start)
            else:
                continue
            start = end + 1
    if any(token.text == "__global__" for token in tokens[start:]):  # Incomplete: let the compiler report it.
        yield Declaration(tokens[start:], scope)


def _declaration(tokens: list[Token], scope: str, body: int | None) -> Iterator[Declaration]:
    """Yield the declaration, unless it is host code."""
    found = Declaration(tokens, scope, body=body)
    head, function = found.head, _function_name(tokens[:body])
    if words(tokens[:2]) == "using namespace":  # The namespace may come from a header that is left out.
        tokens[0].text = f"namespace {words(tokens[2:-1])} {{}} using" if not scope else "using"
    elif function is not None and not head & {"typedef", "using"}:
        found.names = [function] * bool(function)
        if not head & _DEVICE:
            return
    elif head & (_DEVICE | _TYPES | _VARIABLES):
        named = [token for token in tokens if token.kind == "name"] if "enum" in head else declarators(tokens)
        found.names = [token.text for token in named] or [ROOT]
        if head & {"struct", "class"} and "{" in head:
            _drop_host_methods(tokens)
    else:
        return
    yield found


def _drop_host_methods(tokens: list[Token]) -> None:
    start = next(index for index in outermost(tokens) if tokens[index].text == "{") + 1
    for index in outermost(tokens, start):
        text, head = tokens[index].text, tokens[start:index]
        if text == "{" and _function_name(head) is not None:
            end = closing(tokens, index)
            if not {token.text for token in head} & _DEVICE and tokens[index - 1].text in (")", "const"):
                for token in tokens[index + 1 : end]:
                    token.kind, token.text = "mark", ""
            start = end + 1
        elif text == ";":
            start = index + 1


def _function_name(head: Sequence[Token]) -> str | None:
    """The name of the function that `head` declares: "" for an operator, and None if it is not a function."""
    name = None
    for index in outermost(head, templates=True):
        token = head[index]
        if token.text == "operator":
            return ""
        if token.text in ("=", "{"):
            break
        if token.text == "(" and name and not _ATTRIBUTES.fullmatch(name):
            return name
        name = token.text if token.kind == "name" else name
    return None
