"""Rewrites a kernel as host C++ whose memory accesses are checked. The rest is done by macros in native/."""

import itertools
import re
from collections.abc import Sequence

from trivet.tools.kernelcheck.declarations import Declaration, declarators, flatten
from trivet.tools.kernelcheck.source import render
from trivet.tools.kernelcheck.tokens import Token, arguments, closing, erase, outermost, words

ASM = ("asm", "__asm__", "__asm")

_TAGS = ("struct", "union")
_UNMODELLED = {
    "WMMA": r"(roc)?wmma",
    "a library": r"(hip)?cub|thrust|cutlass|cute|(cu|hip)rand(_\w+|State\w*)",
    "a texture or a surface": r"tex[123]D\w*|surf[123]D\w+|(cuda|hip)(Texture|Surface)Object_t",
    "an asynchronous copy": r"__pipeline_\w+|memcpy_async",
    "this type": r"__nv_fp[468]\w+|CUtensorMap|cu(Float|Double)?Complex",
    "a cluster": r"__cluster_dims__|this_cluster",
    "a launch from a kernel": r"<<<",
}


def unmodelled(declarations: Sequence[Declaration]) -> tuple[str, Token] | None:
    """The first thing that the simulator has no model for, and that would not even compile."""
    for token in flatten(each for each in declarations if each.names):
        for what, pattern in _UNMODELLED.items():
            if re.fullmatch(pattern, token.text):
                return f"{what} ({token.text})", token
    return None


def host_unit(declarations: Sequence[Declaration], kernel: str) -> str:
    """The host translation unit for a kernel. It modifies the declarations' tokens in place."""
    for each in declarations:
        if each.is_kernel:
            _mark_kernel(each)
        elif each.is_symbol and not each.head & {"const", "constexpr", "template", "extern", "__shared__"}:
            _watch(each.tokens, "GLOBAL")
    tokens = flatten(declarations)
    for index, token in enumerate(tokens):
        if token.text == "__shared__":
            first = next((at + 1 for at in range(index, -1, -1) if _ends_statement(tokens[at])), 0)
            last = next((at for at in outermost(tokens, index) if tokens[at].text == ";"), len(tokens) - 1)
            _watch_shared(tokens[first : last + 1])
        elif token.text in ASM:
            _replace_asm(tokens, index)
    return f"""#include "host.h"
{render(tokens)}
#line 1 "the spec's kernel"
void trivet::run_thread(void *const *arguments) {{ trivet::call(&::{kernel}, arguments); }}
void trivet::describe_parameters() {{ trivet::describe_all(&::{kernel}); }}
"""


def parameter_names(kernel: Declaration) -> list[str]:
    """The names of a kernel's parameters. An unnamed one gives ""."""
    head = kernel.tokens[: kernel.body]
    start = [index for index in outermost(head, templates=True) if head[index].text == "("][-1]
    ends = [declarators([*each, Token("mark", ";", 0, "")]) for each in arguments(head, start) if each]
    return [names[0].text if names else "" for names in ends]


def _ends_statement(token: Token) -> bool:
    return token.kind == "directive" or token.text.startswith((";", "{", "}"))


def _variables(statement: Sequence[Token]) -> list[Token]:
    tags = {b for a, b in itertools.pairwise(statement) if a.text in _TAGS}
    return [name for name in declarators(statement) if name not in tags and name.text not in _TAGS]


def _mark_kernel(kernel: Declaration) -> None:
    tokens, body = kernel.tokens, kernel.body or 0
    for index, token in enumerate(tokens[:-1]):
        if token.text == "__launch_bounds__":
            tokens[body].text += f" trivet::limit_threads{words(tokens[index + 1 : closing(tokens, index + 1) + 1])};"
        elif token.text == "return" and tokens[index + 1].text == ";":
            token.text = "return trivet::leave()"


def _watch_shared(statement: Sequence[Token]) -> None:
    dynamic = any(token.text == "extern" for token in statement)
    erase([token for token in statement if token.text in ("__shared__", "__device__", "extern", "static")])
    for index, token in enumerate(statement):
        if token.text == "alignas":  # It can't follow `static`, and the runtime aligns every variable anyway.
            erase(statement[index : closing(statement, index + 1) + 1])
    if dynamic:
        for name in _variables(statement):
            watched = f'trivet::dynamic("{name.text}", {name.text}_as_declared)'
            statement[-1].text += f" static auto *const {name.text} = {watched};"
            name.text += "_as_declared"
        for token, following in itertools.pairwise(statement):
            token.text += "1" * (token.text + following.text == "[]")
    else:
        _watch(statement, "SHARED")
    statement[0].text = f"static {statement[0].text}"


def _watch(statement: Sequence[Token], space: str) -> None:
    """Turn each declared variable into a reference to memory that the runtime checks."""
    for name in _variables(statement):
        watched = f'trivet::watched(trivet::{space}, "{name.text}", {name.text}_as_declared)'
        statement[-1].text += f" static auto &{name.text} = {watched};"
        name.text += "_as_declared"


def _replace_asm(tokens: list[Token], start: int) -> None:
    """Make an `asm` stop the launch if it is reached. An empty one is only a compiler barrier, so it is dropped."""
    opening = next((index for index in range(start, len(tokens)) if tokens[index].text == "("), start)
    statement = tokens[start : closing(tokens, opening) + 1]
    empty = re.match(r'\( "" [:)]', words(tokens[opening : opening + 3]))
    erase(statement)
    tokens[start].text = " (void)0" if empty else ' trivet::unmodelled("inline PTX")'
