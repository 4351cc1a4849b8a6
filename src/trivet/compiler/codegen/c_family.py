"""The printer that every C-like language shares. It does no lowering. A dialect adds its names and instructions."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from trivet.compiler.codegen.cse import ValueTable
from trivet.compiler.ir import BOOL, F32, INDEX, TRUE, Apply, Buffer, Const, DType, Expr, Load, Sum, Var, narrow
from trivet.compiler.ir.kernel import Copy, For, If, Kernel, Let, Statement, Store
from trivet.compiler.ir.traverse import rewrite, walk
from trivet.targets import Target

_TYPES = {
    DType.BOOL: "unsigned char",
    DType.I8: "signed char",
    DType.I16: "short",
    DType.I32: "int",
    DType.I64: "long long",
    DType.U8: "unsigned char",
    DType.U16: "unsigned short",
    DType.U32: "unsigned",
    DType.U64: "unsigned long long",
    DType.F16: "half",
    DType.BF16: "bfloat",
    DType.F32: "float",
    DType.F64: "double",
    **{dtype: "unsigned char" for dtype in DType if dtype.is_narrow},
}
_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "rem": "%",
    "shl": "<<",
    "shr": ">>",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_LIBRARY_NAMES = {"rem": "fmod", "abs": "fabs", "round": "rint"}
_SUFFIXES = {DType.I64: "ll", DType.U32: "u", DType.U64: "ull"}


def bfloat_helpers(inline: str) -> dict[str, str]:
    """A bfloat16 is a float's upper bits, so any chip can convert one. It is a `half` to helpers that only move it."""
    return {
        "bfloat": "typedef half bfloat;",
        "bfloat_to_float": f"{inline} float bfloat_to_float(bfloat x) {{ return bits_to_float((unsigned)x << 16); }}",
        "float_to_bfloat": f"""\
{inline} bfloat float_to_bfloat(float x) {{
  const unsigned bits = bits_to_int(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // To nearest, ties to even.
}}""",
    }


class CFamilyPrinter(ABC):
    """Prints one kernel."""

    helpers: ClassVar[Mapping[str, str]]
    """Definitions by name. Only those that a kernel asks for with `use` are printed."""

    expansions: ClassVar[Mapping[tuple[str, DType], Callable[..., Expr]]] = {}
    """The primitives that this language lacks, as expressions of the others."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        roots = set(kernel.expressions())
        nodes = walk(roots)
        self._expanded: dict[Expr, Expr] = {}
        if any(self.expand(node) is not node for node in nodes):
            self._expanded = {root: rewrite(root, self.expand) for root in roots}
            roots = set(self._expanded.values())
            nodes = walk(roots)
        self.index_type = "long long" if target.is_cpu or kernel.largest_index >= 2**31 - 1 else "int"
        self._uses = Counter(itertools.chain(roots, *map(_printed_operands, nodes)))
        self._used = {node.buffer for node in nodes if isinstance(node, Load)}
        self._names: ValueTable[str] = ValueTable()
        self._ids = itertools.count()
        self._definitions: dict[str, str] = {}
        self._lines: list[str] = []
        self._indent = 0

    def source(self) -> str:
        with self.block(self.signature()):
            self.prologue()
            for buffer, offset in self.kernel.shared.items():
                pointer = f"{self.type(buffer.dtype)} *"
                self.line(f"{pointer}const {buffer.name} = ({pointer})(shared + {offset});")
            for buffer in filter(self._used.__contains__, self.kernel.private):
                self.line(self.declaration(buffer))
            self._statements(self.kernel.body)
        return "\n".join([*self._definitions.values(), "", *self._lines, ""]).lstrip()

    # What a dialect supplies.

    @abstractmethod
    def signature(self) -> str: ...

    @abstractmethod
    def prologue(self) -> None:
        """Define the kernel's `group` and `thread`, and `shared` as a pointer to bytes."""

    @abstractmethod
    def declaration(self, buffer: Buffer) -> str:
        """The declaration of a private array."""

    @abstractmethod
    def loop_hint(self, loop: For) -> str | None: ...

    @abstractmethod
    def vector_type(self, nbytes: int) -> str:
        """A type that moves this many bytes in one access."""

    @abstractmethod
    def zero_vector(self, vector: str) -> str: ...

    @abstractmethod
    def function(self, name: str, dtype: DType) -> str:
        """The name of a function of C's mathematics library, or of the primitives `exp2` and `rcp`."""

    @abstractmethod
    def instruction(self, statement: Statement) -> None:
        """Print a statement that has no equivalent in plain C."""

    # What a dialect may call.

    def line(self, text: str) -> None:
        self._lines.append("  " * self._indent + text)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._indent += 1
        with self._names.scope(repeats=True):
            yield
        self._indent -= 1
        self.line("}")

    def use(self, name: str, definition: str | None = None) -> str:
        """Have a helper defined, after the helpers that it mentions, and return its name."""
        if name not in self._definitions:
            definition = definition or self.helpers[name]
            for other in self.helpers:
                if other != name and re.search(rf"\b{other}\b", definition):
                    self.use(other)
            self._definitions[name] = definition
        return name

    def type(self, dtype: DType) -> str:
        return self.index_type if dtype is INDEX else self.use(_TYPES[dtype]) if dtype.is_half else _TYPES[dtype]

    def pointer_type(self, buffer: Buffer) -> str:
        return f"{'const ' if buffer.read_only else ''}{self.type(buffer.dtype)} *"

    def define(self, var: Var, value: str) -> None:
        self.line(f"const {self._value_type(var.dtype)} {var.name} = {value};")

    def text(self, root: Expr) -> str:
        """The text of an expression. Its common subexpressions are first assigned to names, on lines of their own."""
        root = self._expanded.get(root, root)
        texts: dict[Expr, str] = {}
        for node in walk([root], lambda node: node not in self._names):
            if node in self._names:
                texts[node] = self._names[node]
                continue
            texts[node] = self._print_node(node, [texts[arg] for arg in node.args])
            if node.args and self._uses[node] > 1:
                self._names[node] = name = f"t{next(self._ids)}"
                self.line(f"const {self._value_type(node.dtype)} {name} = {_unbracketed(texts[node])};")
                texts[node] = name
        return _unbracketed(texts[root])

    def place(self, place: Load) -> str:
        """The element that a load names, without its guard."""
        return f"{place.buffer.name}[{self.text(self._expanded.get(place, place).args[0])}]"

    def guard(self, place: Load) -> str:
        return self.text(self._expanded.get(place, place).args[1])

    # Statements.

    def _statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Let(var, value):
                    self.define(var, self.text(value))
                case Store(place, value):
                    self._assign(place, self.place(place), self.text(value))
                case Copy(place, source, count, asynchronous=False):
                    self._copy(place, source, self.vector_type(count * place.dtype.itemsize))
                case If(condition, inner):
                    with self.block(f"if ({self.text(condition)})"):
                        self._statements(inner)
                case For():
                    self.loop(statement)
                case _:
                    self.instruction(statement)
                    self._names.invalidate()

    def _assign(self, place: Load, left: str, right: str) -> None:
        self.line(f"{'' if place.guard is TRUE else f'if ({self.guard(place)}) '}{left} = {right};")
        self._names.invalidate(place.buffer)

    def _copy(self, place: Load, source: Load, vector: str) -> None:
        value = f"*(const {vector} *)&{self.place(source)}"
        if source.guard is not TRUE:
            value = f"({self.guard(source)}) ? {value} : {self.zero_vector(vector)}"
        self._assign(place, f"*({vector} *)&{self.place(place)}", value)

    def loop(self, loop: For) -> None:
        name, extent = loop.var.name, self.text(loop.count)
        if extent == "1":
            with self.block(""):
                self.define(loop.var, "0")
                self._statements(loop.body)
            return
        extent = f"({extent})" if isinstance(loop.count, Apply) and " " in extent else extent
        if hint := self.loop_hint(loop):
            self.line(hint)
        with self.block(f"for ({self.index_type} {name} = 0; {name} < {extent}; ++{name})"):
            self._statements(loop.body)

    # Expressions.

    def expand(self, node: Expr) -> Expr:
        """A node in terms of what this language has. A dialect keeps a narrow cast if it has a `conversion` for it."""
        expansion = isinstance(node, Apply) and self.expansions.get((node.op, node.dtype))
        return expansion(*node.args) if expansion else narrow.expand(node)

    def _value_type(self, dtype: DType) -> str:
        return "int" if dtype is BOOL else self.type(dtype)

    def _print_node(self, node: Expr, args: list[str]) -> str:
        match node:
            case Var(name):
                return name
            case Const():
                return self._literal(node)
            case Sum():
                terms = [a if c == 1 else f"{c} * {a}" for a, c in zip(args, node.coefficients, strict=True)]
                return f"({' + '.join(terms + [str(node.constant)] * bool(node.constant))})".replace("+ -", "- ")
            case Load(buffer):
                element = f"{buffer.name}[{_unbracketed(args[0])}]"
                return element if node.guard is TRUE else f"({args[1]} ? {element} : ({self.type(node.dtype)})0)"
            case Apply("cast", (operand,)):
                return self._cast(args[0], operand.dtype, node.dtype)
            case Apply("bitcast", (operand,)):  # Between integers, a conversion keeps the bits.
                text = f"{self.use('bits_to_int')}({_unbracketed(args[0])})" if operand.dtype is F32 else args[0]
                if node.dtype is F32:
                    return f"{self.use('bits_to_float')}({_unbracketed(text)})"
                if node.dtype.is_narrow:
                    return text
                already_int = (operand.dtype, node.dtype) == (F32, DType.I32)
                return text if already_int else self._cast(text, DType.I32, node.dtype)
        assert isinstance(node, Apply)
        text = self.primitive(node, args)
        promoted = node.dtype.itemsize < 4 and node.dtype is not BOOL  # C computes these as int.
        return f"(({self.type(node.dtype)}){text})" if promoted else text

    def primitive(self, node: Apply, args: list[str]) -> str:
        a, b = args[0], args[-1]
        match node.op:
            case "floordiv" | "mod":  # The simplifier leaves only operands that can't be negative.
                divisor = node.args[1].lo
                if divisor.bit_count() == 1:
                    return f"({a} >> {divisor.bit_length() - 1})" if node.op == "floordiv" else f"({a} & {divisor - 1})"
                return f"(({self.index_type})((unsigned {self.index_type}){a} {'%' if node.op == 'mod' else '/'} {b}))"
            case "select":
                return f"({a} ? {args[1]} : {b})"
            case "max":
                return f"({a} < {b} ? {b} : {a})"
            case "min":
                return f"({b} < {a} ? {b} : {a})"
            case "neg":
                return f"(-{a})"
            case "not":
                return f"({'!' if node.dtype is BOOL else '~'}{a})"
            case "abs" if not node.dtype.is_float:
                return f"({a} < 0 ? -{a} : {a})"
            case op if op in _INFIX and not (op == "rem" and node.dtype.is_float):
                return f"({a} {_INFIX[op]} {b})"
        return (
            f"{self.function(_LIBRARY_NAMES.get(node.op, node.op), node.dtype)}({', '.join(map(_unbracketed, args))})"
        )

    def conversion(self, old: DType, new: DType) -> str:
        """The helper that widens a half to a float, or rounds a float to one."""
        return self.use(f"{_TYPES[old]}_to_{_TYPES[new]}")

    def _cast(self, text: str, old: DType, new: DType) -> str:
        if old.is_half or old.is_narrow:
            text = f"{self.conversion(old, F32)}({_unbracketed(text)})"
            return text if new is F32 else self._cast(text, F32, new)
        if new.is_half or new.is_narrow:
            return f"{self.conversion(F32, new)}({_unbracketed(text)})"
        return f"(({self.type(new)}){text})"

    def _literal(self, node: Const) -> str:
        value, dtype = node.value, node.dtype
        if dtype.is_half or dtype.is_narrow:
            return f"(({self.type(dtype)}){narrow.code_of(value, dtype):#x})"
        if not math.isfinite(value):
            return self._cast(f"{self.use('bits_to_float')}({np.float32(value).view(np.int32)})", F32, dtype)
        if value == dtype.limits[0] < -(2**15):  # C negates a positive literal, which would overflow this type.
            return f"({value + 1}{_SUFFIXES.get(dtype, '')} - 1)"
        text = f"{np.float32(value)!s}f" if dtype is F32 else f"{value!r}{_SUFFIXES.get(dtype, '')}"
        return f"({text})" if text.startswith("-") else text


def _printed_operands(node: Expr) -> tuple[Expr, ...]:
    """The operands of a node, each as many times as its text holds it."""
    twice = isinstance(node, Apply) and (node.op in ("max", "min") or (node.op == "abs" and not node.dtype.is_float))
    return node.args * 2 if twice else node.args


def _unbracketed(text: str) -> str:
    """An expression without its outer brackets. If a node's text starts with a bracket, its last one matches it."""
    return text[1:-1] if text.startswith("(") else text
