"""Turns each inline PTX statement into a call of its model in `native/ptx.h` or `native/hopper.h`.

The call follows the instruction's own text, so operands that are out of order there are out of order here too.
"""

import itertools
import re
from typing import NamedTuple

from trivet.errors import ToolchainError

_COMPLETE_TX = "mbarrier::complete_tx::bytes"
_INTEGERS = [f"{a}.{b}" for a, b in itertools.product(("s8", "u8"), repeat=2)]
_FP8 = [f"{a}.{b}" for a, b in itertools.product(("e4m3", "e5m2"), repeat=2)]
_FLOAT_K = {"f16.f16": 16, "bf16.bf16": 16, "tf32.tf32": 8} | dict.fromkeys(_FP8, 32)  # For each pair of operands.
_FRACTION_BITS = {"e4m3": 3, "e5m2": 2}


def _vector(kind: str, count: int) -> str:
    return kind if count == 1 else f"{{{','.join(kind * count)}}}"


# For each opcode, its model and a pattern for its operands. A letter is a register of that constraint, in upper case
# if it is written, and `n` is a constant. A model may name arguments of its own, which come before the operands.
_MODELS = {
    "cvt.f32.f16": ("cvt_f32_f16", "F,h"),
    "cvt.rn.f16.f32": ("cvt_f16_f32", "H,f"),
    "cvt.rn.bf16.f32": ("cvt_bf16_f32", "H,f"),
    "cvt.rn.f16x2.f32": ("cvt_f16x2_f32", "R,f,f"),
    "cvt.rni.s32.f32": ("cvt_rni_s32_f32", "R,f"),
    "cvt.rni.sat.u8.f32": ("cvt_rni_sat_u8_f32", "R,f"),
    "cvt.pack.sat.s8.s32.b32": ("cvt_pack_sat -128", "R,r,r,r"),
    "cvt.pack.sat.u8.s32.b32": ("cvt_pack_sat 0", "R,r,r,r"),
    **{f"cvt.rn.satfinite.{kind}x2.f32": (f"cvt_fp8x2_f32 {bits}", "H,f,f") for kind, bits in _FRACTION_BITS.items()},
    **{f"cvt.rn.f16x2.{kind}x2": (f"cvt_f16x2_fp8x2 {bits}", "R,h") for kind, bits in _FRACTION_BITS.items()},
    "prmt.b32": ("prmt", "R,r,r,r"),
    "add.rn.f32": ("add_rn", "F,f,f"),
    "add.rn.f16x2": ("add_f16x2", "R,r,r"),
    "fma.rn.f16x2": ("fma_f16x2", "R,r,r,r"),
    "fma.rn.bf16x2": ("fma_bf16x2", "R,r,r,r"),
    "lop3.b32": ("lop3", "R,r,r,r,n"),
    "mov.b32": ("mov_halves", "R,{h,h}"),
    "ex2.approx.ftz.f32": ("ex2_ftz", "F,f"),
    "max.NaN.f32": ("max_nan", "F,f,f"),
    "min.NaN.f32": ("min_nan", "F,f,f"),
    "rcp.approx.ftz.f32": ("rcp_ftz", "F,f"),
    "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32": ("mma<16,1>", "{F,F,F,F},{r,r},r,{f,f,f,f}"),
    **{
        f"mma.sync.aligned.m16n8k{k}.row.col.f32.{pair}.f32": ("mma<16,2>", "{F,F,F,F},{r,r,r,r},{r,r},{f,f,f,f}")
        for pair, k in _FLOAT_K.items()
    },
    **{f"mma.sync.aligned.m8n8k16.row.col.s32.{pair}.s32": ("mma<8,1>", "{R,R},r,r,{r,r}") for pair in _INTEGERS},
    **{
        f"mma.sync.aligned.m16n8k32.row.col.s32.{pair}.s32": ("mma<16,2>", "{R,R,R,R},{r,r,r,r},{r,r},{r,r,r,r}")
        for pair in _INTEGERS
    },
    **{
        f"ldmatrix.sync.aligned.m8n8.x{count}{order}.shared.b16": ("ldmatrix", f"{_vector('R', count)},[r]")
        for count in (1, 2, 4)
        for order in ("", ".trans")
    },
    **{
        f"cp.async.{level}.shared.global{hint}": ("cp_async", "[r],[l],n(,r)?")
        for level in ("ca", "cg")
        for hint in ("", ".L2::128B")
    },
    "cp.async.commit_group": ("cp_async_commit_group", ""),
    "cp.async.wait_group": ("cp_async_wait_group", "n"),
    "prefetch.global.L2": ("prefetch", "[l]"),
    "griddepcontrol.launch_dependents": ("griddepcontrol_launch_dependents", ""),
    "griddepcontrol.wait": ("griddepcontrol_wait", ""),
    "mapa.shared::cluster.u32": ("mapa", "R,r,r"),
    "barrier.cluster.arrive.relaxed": ("cluster_arrive", ""),
    "barrier.cluster.wait": ("cluster_wait", ""),
    "mbarrier.init.shared.b64": ("mbarrier_init", "[r],r"),
    "fence.mbarrier_init.release.cluster": ("fence_mbarrier_init", ""),
    "mbarrier.arrive.shared.b64": ("mbarrier_arrive", "_,[r]"),
    "mbarrier.arrive.expect_tx.shared.b64": ("mbarrier_arrive", "_,[r],r"),
    "mbarrier.arrive.shared::cluster.b64": ("mbarrier_arrive_cluster", "_,[r]"),
    "mbarrier.try_wait.parity.shared.b64": ("mbarrier_wait", "[r],r"),
    "mbarrier.try_wait.parity.acquire.cluster.shared.b64": ("mbarrier_wait", "[r],r"),
    **{
        f"st.async.weak.shared::cluster.{_COMPLETE_TX}.v{count}.{name}": ("st_async", f"[r],{_vector(kind, count)},[r]")
        for count in (2, 4)
        for name, kind in (("f32", "f"), ("s32", "r"))
    },
    "fence.proxy.async.shared::cta": ("fence_proxy_async", ""),
    "prefetch.tensormap": ("prefetch_tensormap", "[l]"),
    **{
        f"cp.async.bulk.tensor.{axes}d.shared::cluster.global{'.im2col' * im2col}.{_COMPLETE_TX}"
        + ".multicast::cluster" * multicast: (
            f"cp_async_bulk_tensor<{axes},{im2col},{multicast}>",
            f"[r],[l,{_vector('r', axes)}],[r]" + f",{_vector('h', axes - 2)}" * im2col + ",h" * multicast,
        )
        for im2col in (0, 1)
        for axes in range(2 + im2col, 6)
        for multicast in (0, 1)
    },
    "wgmma.fence.sync.aligned": ("wgmma_fence", ""),
    "wgmma.commit_group.sync.aligned": ("wgmma_commit", ""),
    "wgmma.wait_group.sync.aligned": ("wgmma_wait", "n"),
    **{
        f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.f32.{pair}": (
            "wgmma",
            f"{_vector('F', n // 2)},(l,l{transpose}|{_vector('r', 4)},l),n,n,n{transpose}",
        )
        for n in range(8, 257, 8)
        for pair, k in _FLOAT_K.items()
        for transpose in [",n" if k == 16 else ""]  # Only halves can be transposed.
    },
    **{
        f"wgmma.mma_async.sync.aligned.m64n{n}k32.s32.{pair}": (
            "wgmma",
            f"{_vector('R', n // 2)},(l|{_vector('r', 4)}),l,n",
        )
        for n in (8, 16, 24, *range(32, 257, 16))
        for pair in _INTEGERS
    },
    "setmaxnreg.dec.sync.aligned.u32": ("setmaxnreg_dec", "n"),
    "setmaxnreg.inc.sync.aligned.u32": ("setmaxnreg_inc", "n"),
}

_STRING = r'"(?:\\.|[^"\\])*"'
_STATEMENT = re.compile(
    rf"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(((?:\s*{_STRING})+)((?:{_STRING}|[^;\"])*)\)\s*;"
)
_INTEGER = r"-?(?:0x[0-9a-fA-F]+|\d+)"
# The loop that retries until an mbarrier's phase is complete. Its model blocks, so it has no predicate.
_RETRY = re.compile(r"\{\s*\.reg\s+\.pred\s+(\w+);\s*(\w+):\s*(\S+)\s+\1,([^;]*);\s*@!\1\s+bra\s+\2;\s*\}")


class _Binding(NamedTuple):
    """A C++ expression that the statement's text calls `%n`."""

    mode: str  # "=" if written, "+" if read and written, "" if read.
    kind: str
    expression: str


def replace_asm(source: str) -> str:
    """Replace the `asm` statements of a source that has no comments. Every line keeps its number."""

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
    if not text:
        return ";"  # An empty statement only constrains the optimiser.
    if retry := _RETRY.fullmatch(text):
        text = f"{retry[3]} {retry[4]}"
    if ";" in text:
        raise ValueError("give each instruction an asm statement of its own")
    opcode, *rest = text.split()
    if opcode not in _MODELS:
        raise ValueError("it has no model of that instruction")
    call, expected = _MODELS[opcode]
    model, *constants = call.split()
    form, arguments = _operands("".join(rest), bindings, writes=expected.lstrip("{")[:1].isupper())
    pattern = re.sub(r"[rfh]", r"[\g<0>n]", re.sub(r"[][{}]", r"\\\g<0>", expected))  # A constant may be a source.
    if not re.fullmatch(pattern, form):
        raise ValueError(f"its operands have the form `{form}`, and should have `{expected}`")
    if model == "wgmma":
        arguments = _wgmma_arguments(arguments, form.count("F") + form.count("R"), in_registers=form.count("l") == 1)
    if model == "ldmatrix":
        arguments = [str(".trans" in opcode).lower(), arguments[-1], *arguments[:-1]]
    if model == "wgmma" or model.startswith("mma<"):
        lhs, rhs = opcode.upper().split(".")[-2:] if model == "wgmma" else opcode.upper().split(".")[-3:-1]
        arguments.insert(0, f"{{::trivet::{lhs}, ::trivet::{rhs}}}")
    site = f'TRIVET_SITE("{opcode}")'
    return f"::trivet::ptx::{model}({', '.join([site, *constants, *arguments])});"


def _operands(text: str, bindings: list[_Binding], writes: bool) -> tuple[str, list[str]]:
    """The form of an instruction's operands, and the C++ for each scalar in them. It may write the first operand."""
    first_end = text.find("}" if text.startswith("{") else ",")
    arguments = []

    def kind_of(term: re.Match[str]) -> str:
        if term[0] == "_":
            return "_"
        written = writes and term.start() < first_end
        parts = [_scalar(part, bindings, written) for part in term[0].split("+")]
        arguments.append(" + ".join(code for _, code in parts))
        return parts[0][0]

    return re.sub(r"\{(\w)\}", r"\1", re.sub(r"[^][{},]+", kind_of, text)), arguments


def _wgmma_arguments(arguments: list[str], count: int, *, in_registers: bool) -> list[str]:
    """The model takes its accumulators as an array. If A is in registers, they come last and its descriptor is 0."""
    accumulators, rest = arguments[:count], arguments[count:]
    registers, (a, b, accumulates, *immediates) = (rest[:4], ["0", *rest[4:]]) if in_registers else ([], rest)
    transposed = immediates.pop() if len(immediates) > 2 else "0"
    array = accumulators[0].removeprefix("(").removesuffix("[0])")
    if accumulators != [f"({array}[{index}])" for index in range(len(accumulators))]:
        raise ValueError("its accumulators should be `c[0]`, `c[1]` and so on, of one array")
    if immediates != ["1", "1", "0"][: len(immediates)]:
        raise ValueError("it has a model only for operands that are not negated, and for an A that is not transposed")
    return [array, str(2 * count), a, b, accumulates, transposed, *registers]


def _scalar(text: str, bindings: list[_Binding], written: bool) -> tuple[str, str]:
    """The form of a register or constant, and the C++ for it."""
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
