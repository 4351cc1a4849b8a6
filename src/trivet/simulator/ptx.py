"""Turns each inline PTX statement into a call of its model in `native/ptx.h`.

The call follows the instruction's own text, so operands that are out of order there are out of order here too.
"""

import re
from typing import NamedTuple

from trivet.errors import ToolchainError

_LDMATRIX = {"x1": "R", "x2": "{R,R}", "x4": "{R,R,R,R}"}

# For each opcode, its model and a pattern for its operands. A letter is a register of that constraint, in upper case
# if it is written, and `n` is a constant.
_MODELS = {
    "cvt.f32.f16": ("widen", "F,h"),
    "cvt.rn.f16.f32": ("narrow", "H,f"),
    "cvt.rn.f16x2.f32": ("narrow_pair", "R,f,f"),
    "ex2.approx.ftz.f32": ("exp2_ftz", "F,f"),
    "rcp.approx.ftz.f32": ("reciprocal_ftz", "F,f"),
    "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32": ("mma", "{F,F,F,F},{r,r},r,{f,f,f,f}"),
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": ("mma", "{F,F,F,F},{r,r,r,r},{r,r},{f,f,f,f}"),
    **{
        f"ldmatrix.sync.aligned.m8n8.{count}{order}.shared.b16": (model, f"{registers},[r]")
        for count, registers in _LDMATRIX.items()
        for order, model in (("", "ldmatrix"), (".trans", "ldmatrix_trans"))
    },
    **{
        f"cp.async.{level}.shared.global{hint}": ("copy_async", "[r],[l],n(,r)?")
        for level in ("ca", "cg")
        for hint in ("", ".L2::128B")
    },
    "cp.async.commit_group": ("commit_group", ""),
    "cp.async.wait_group": ("wait_group", "n"),
    "prefetch.global.L2": ("prefetch", "[l]"),
    "griddepcontrol.launch_dependents": ("launch_dependents", ""),
    "griddepcontrol.wait": ("wait_for_prerequisites", ""),
}

_STRING = r'"(?:\\.|[^"\\])*"'
_STATEMENT = re.compile(
    rf"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(((?:\s*{_STRING})+)((?:{_STRING}|[^;\"])*)\)\s*;"
)
_INTEGER = r"-?(?:0x[0-9a-fA-F]+|\d+)"


class _Binding(NamedTuple):
    """A C++ expression that the statement's text calls `%n`."""

    mode: str  # "=" if written, "+" if read and written, "" if read.
    kind: str
    expression: str


def replace_asm(source: str) -> str:
    """`source`, which has no comments, with every line where it was."""

    def replace(statement: re.Match[str]) -> str:
        text = "".join(literal[1:-1] for literal in re.findall(_STRING, statement[1]))
        text = re.sub(r"\\[nt]", " ", text).strip().removesuffix(";")
        try:
            return _call(text, _bindings(statement[2])) + "\n" * statement[0].count("\n")
        except ValueError as error:
            line = source.count("\n", 0, statement.start()) + 1
            raise ToolchainError(f"The simulator can't run the PTX `{text}` on line {line}: {error}.") from None

    source = _STATEMENT.sub(replace, source)
    if re.search(r"\b(asm|__asm__)\b", re.sub(_STRING, "", source)):
        raise ToolchainError("The simulator can't read an asm statement: write its text as plain string literals.")
    return source


def _bindings(lists: str) -> list[_Binding]:
    """Read `: "=r"(x) : "r"(y) : "memory"`."""
    bindings = []
    for opening in re.finditer(r'"([=+]?)(\w)"\s*\(', lists):
        depth = 1
        for parenthesis in re.compile(r"[()]").finditer(lists, opening.end()):
            depth += 1 if parenthesis[0] == "(" else -1
            if depth == 0:
                break
        else:
            raise ValueError("a parenthesis is not closed")
        expression = " ".join(lists[opening.end() : parenthesis.start()].split())
        bindings.append(_Binding(opening[1], opening[2], expression))
    return bindings


def _call(text: str, bindings: list[_Binding]) -> str:
    if ";" in text:
        raise ValueError("give each instruction an asm statement of its own")
    opcode, *rest = text.split() or [""]
    if opcode not in _MODELS:
        raise ValueError("it has no model of that instruction")
    model, expected = _MODELS[opcode]
    form, arguments = [], [f'TRIVET_SITE("{opcode}")']
    for position, operand in enumerate(re.findall(r"\{[^}]*\}|[^,]+", "".join(rest))):
        written = position == 0 and expected.lstrip("{")[:1].isupper()
        parts = [_scalar(part, bindings, written) for part in operand.strip("{}").split(",")]
        kinds = ",".join(kind for kind, _ in parts)
        form.append(kinds if len(parts) == 1 else f"{{{kinds}}}")
        arguments += [argument for _, argument in parts]
    pattern = re.sub(r"[rf]", r"[\g<0>n]", re.sub(r"[][{}]", r"\\\g<0>", expected))  # A constant may be a source.
    if not re.fullmatch(pattern, ",".join(form)):
        raise ValueError(f"its operands have the form `{','.join(form)}`, and should have `{expected}`")
    return f"::trivet::ptx::{model}({', '.join(arguments)});"


def _scalar(text: str, bindings: list[_Binding], written: bool) -> tuple[str, str]:
    """The form of a register, constant or address, and the C++ for it."""
    if address := re.fullmatch(r"\[([^+]+)(?:\+(.+))?\]", text):
        kind, base = _scalar(address[1], bindings, written)
        return f"[{kind}]", f"{base} + {_scalar(address[2] or '0', bindings, written)[1]}"
    if re.fullmatch(_INTEGER, text):
        return "n", text
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
        return "n", f"__int_as_float(0x{text[2:]})"
    if not re.fullmatch(r"%\d+", text) or int(text[1:]) >= len(bindings):
        raise ValueError(f"`{text}` is neither a constant nor one of the statement's {len(bindings)} operands")
    mode, kind, expression = bindings[int(text[1:])]
    if written and not mode:
        raise ValueError(f"it writes {text}, which is bound as an input")
    if not written and mode == "=":
        raise ValueError(f'it reads {text}, which is bound with "=" and so has no value')
    cast = "(::trivet::ptx::Address)" if kind == "l" else ""
    return kind.upper() if written else kind, f"{cast}({expression})"
