"""A SPIR-V module under construction, as lines of assembly: its sections, its types and its structured control flow."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator
from typing import TypeAlias

from trivet.compiler.ir import BOOL, F16, F32, F64, I32, INDEX, U32, DType

Id: TypeAlias = str

_NON_FINITE = {"inf": "0x1p+128", "-inf": "-0x1p+128", "nan": "0x1.8p+128"}
"""How SPIR-V's assembly language writes these floats."""
_SCALARS = {
    BOOL: ("bool", "OpTypeBool"),
    INDEX: ("int", "OpTypeInt 32 1"),
    I32: ("int", "OpTypeInt 32 1"),
    U32: ("uint", "OpTypeInt 32 0"),
    DType.I8: ("char", "OpTypeInt 8 1"),
    F16: ("half", "OpTypeFloat 16"),
    F32: ("float", "OpTypeFloat 32"),
    F64: ("double", "OpTypeFloat 64"),
}


class ModuleBuilder:
    def __init__(self) -> None:
        self.capabilities: dict[str, None] = {"Shader": None}
        self.decorations: list[str] = []
        self._globals: dict[Id, str] = {}
        self._locals: list[str] = []
        self._code: list[str] = []
        self._ids = itertools.count(1)
        self.block: Id = "%entry"  # The basic block that code is being added to.

    def text(self, preamble: list[str], entry: Id) -> str:
        """`preamble` is all that comes between the capabilities and the decorations."""
        void = self.declare("void", "OpTypeVoid")
        signature = self.declare("signature", f"OpTypeFunction {void}")
        lines = [
            *(f"OpCapability {name}" for name in self.capabilities),
            *preamble,
            *self.decorations,
            *(f"{name} = {definition}" for name, definition in self._globals.items()),
            f"{entry} = OpFunction {void} None {signature}",
            "%entry = OpLabel",
            *self._locals,
            *self._code,
            "OpReturn",
            "OpFunctionEnd",
        ]
        return "\n".join(lines) + "\n"

    # Types, constants and variables. Each has a name that says what it is, and is declared when first asked for.

    def declare(self, name: str, definition: str, *decorations: str) -> Id:
        if f"%{name}" not in self._globals:
            self._globals[f"%{name}"] = definition
            self.decorations += [f"OpDecorate %{name} {decoration}" for decoration in decorations]
        return f"%{name}"

    def type(self, dtype: DType, count: int = 1) -> Id:
        if capability := {F64: "Float64", DType.I8: "Int8"}.get(dtype):
            self.capabilities[capability] = None
        scalar = self.declare(*_SCALARS[dtype])
        return scalar if count == 1 else self.declare(f"{scalar[1:]}{count}", f"OpTypeVector {scalar} {count}")

    def array(self, element: Id, size: int) -> Id:
        return self.declare(f"{element[1:]}_x{size}", f"OpTypeArray {element} {self.constant(size)}")

    def pointer(self, storage: str, pointee: Id) -> Id:
        return self.declare(f"{storage}_{pointee[1:]}", f"OpTypePointer {storage} {pointee}")

    def constant(self, value: float, dtype: DType = INDEX) -> Id:
        kind = self.type(dtype)
        if dtype is BOOL:
            return self.declare(str(bool(value)).lower(), f"OpConstant{bool(value)} {kind}")
        if dtype is F64:  # From its bits, since the assembler has no literal of two words.
            low, high = struct.unpack("2I", struct.pack("d", value))
            return self.double(self.constant(low, U32), self.constant(high, U32))
        literal = _NON_FINITE.get(repr(value), repr(value))
        name = repr(value).replace("-", "m").replace("+", "").replace(".", "_")
        return self.declare(f"{kind[1:]}_{name}", f"OpConstant {kind} {literal}")

    def zero(self, kind: Id) -> Id:
        return self.declare(f"{kind[1:]}_zero", f"OpConstantNull {kind}")

    def variable(self, name: str, storage: str, kind: Id, *decorations: str) -> Id:
        return self.declare(name, f"OpVariable {self.pointer(storage, kind)} {storage}", *decorations)

    def local(self, name: str, kind: Id) -> Id:
        self._locals.append(f"%{name} = OpVariable {self.pointer('Function', kind)} Function")
        return f"%{name}"

    # Code.

    def fresh(self) -> Id:
        return f"%t{next(self._ids)}"

    def emit(self, op: str, *operands: object) -> None:
        """Add an instruction that has no result."""
        self._code.append(" ".join([f"Op{op}", *map(str, operands)]))

    def op(self, op: str, kind: Id, *operands: object, result: Id | None = None) -> Id:
        """Add an instruction whose result has the type `kind`, and return the result."""
        result = result or self.fresh()
        self._code.append(" ".join([f"{result} = Op{op}", kind, *map(str, operands)]))
        return result

    def double(self, low: Id, high: Id) -> Id:
        return self.op("Bitcast", self.type(F64), self.op("CompositeConstruct", self.type(U32, 2), low, high))

    def _start(self, block: Id) -> None:
        self._code.append(f"{block} = OpLabel")
        self.block = block

    @contextlib.contextmanager
    def when(self, condition: Id) -> Iterator[None]:
        then, after = self.fresh(), self.fresh()
        self.emit("SelectionMerge", after, "None")
        self.emit("BranchConditional", condition, then, after)
        self._start(then)
        yield
        self.emit("Branch", after)
        self._start(after)

    @contextlib.contextmanager
    def loop(self, extent: Id, control: str) -> Iterator[Id]:
        """A loop over `range(extent)`. It yields the counter."""
        header, body, advance, after, following = (self.fresh() for _ in range(5))
        index, before = self.type(INDEX), self.block
        self.emit("Branch", header)
        self._start(header)
        counter = self.op("Phi", index, self.constant(0), before, following, advance)
        more = self.op("SLessThan", self.type(BOOL), counter, extent)
        self.emit("LoopMerge", after, advance, control)
        self.emit("BranchConditional", more, body, after)
        self._start(body)
        yield counter
        self.emit("Branch", advance)
        self._start(advance)
        self.op("IAdd", index, counter, self.constant(1), result=following)
        self.emit("Branch", header)
        self._start(after)
