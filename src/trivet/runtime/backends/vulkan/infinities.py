"""Keeps a kernel's infinities and NaNs, which Vulkan lets a driver assume away.

A profile serves devices with and without `SignedZeroInfNanPreserve`, so this is done as a module is loaded.
"""

from collections.abc import Collection, Sequence

from trivet.runtime.backends.vulkan.spirv import Instruction, Opcode, ShaderModule, decode, encode, literal

_PRESERVE_MODE, _PRESERVE_CAPABILITY = 4461, 4466
_FABS, _EXP, _EXP2 = 4, 27, 29  # Of GLSL.std.450, the only set that a kernel imports.
_SIGN, _MAGNITUDE, _INFINITY, _NAN = 0x80000000, 0x7FFFFFFF, 0x7F800000, 0x7FC00000
_ORDERS: dict[int, Opcode] = {
    Opcode.FOrdEqual: Opcode.IEqual,
    Opcode.FOrdLessThan: Opcode.SLessThan,
    Opcode.FOrdLessThanEqual: Opcode.SLessThanEqual,
}
_TESTS = (*_ORDERS.values(), Opcode.LogicalAnd, Opcode.LogicalOr)


def keep_infinities(module: ShaderModule, preserved: Collection[int]) -> None:
    """Ask the driver to preserve them for each float width that it can. If it can't for fp32, emulate that."""
    floats = {width: kind for kind, width, *_ in module.declared(Opcode.TypeFloat)}
    if widths := sorted(floats.keys() & preserved):
        module.insert(Instruction(Opcode.Capability, (_PRESERVE_CAPABILITY,)), after=Opcode.Capability)
        module.insert(Instruction(Opcode.Extension, literal("SPV_KHR_float_controls")), after=Opcode.Capability)
        for _, entry, *_ in module.declared(Opcode.EntryPoint):
            for width in widths:
                module.insert(
                    Instruction(Opcode.ExecutionMode, (entry, _PRESERVE_MODE, width)), after=Opcode.EntryPoint
                )
    if 32 in floats and 32 not in preserved:
        _NonFiniteEmulation(module, floats[32]).rewrite()


class _NonFiniteEmulation:
    """Where an operand is not finite, integer instructions compute IEEE 754's result, and the driver's is discarded.

    That is slow, so it is done only in kernels with a non-finite constant, as softmax and maximum have, and not to
    their sums of products. In other kernels, only `OpIsNan` is replaced.
    """

    def __init__(self, module: ShaderModule, fp32: int) -> None:
        self._module, self._float = module, fp32
        self._code: list[Instruction] = []
        self._integers: dict[int, int] = {}
        self._bool, self._int = self._type(Opcode.TypeBool), self._type(Opcode.TypeInt, 32, 1)
        self._constants = {name: bits for kind, name, bits, *_ in module.declared(Opcode.Constant) if kind == fp32}
        self._floats, self._products = set(self._constants), set[int]()

    def rewrite(self) -> None:
        has_non_finite = any(bits & _MAGNITUDE >= _INFINITY for bits in self._constants.values())
        for instruction in decode(self._module.functions):
            opcode, operands = instruction
            if len(operands) > 2 and operands[0] == self._float:
                self._floats.add(operands[1])
            wanted = len(operands) > 2 and operands[-1] in self._floats and (has_non_finite or opcode == Opcode.IsNan)
            if wanted and (value := self._replacement(opcode, operands[1], operands[2:])):
                last = Opcode.Bitcast if operands[0] == self._float else Opcode.CopyObject
                instruction = Instruction(last, (*operands[:2], value))
            self._code.append(instruction)
        self._module.functions = encode(self._code)

    def _replacement(self, opcode: int, result: int, operands: Sequence[int]) -> int | None:
        """The truth value, or the bits of the float, that an instruction gives. None leaves it as it is."""
        emit, bits, constant = self._emit, self._bits, self._integer
        match opcode, *operands:
            case Opcode.IsNan, x:
                return self._is_nan(bits(x))
            case Opcode.FOrdEqual | Opcode.FOrdLessThan | Opcode.FOrdLessThanEqual, x, y:
                a, b = bits(x), bits(y)
                ordered = (emit(Opcode.SLessThanEqual, self._magnitude(each), constant(_INFINITY)) for each in (a, b))
                holds = emit(_ORDERS[opcode], self._sort_key(a), self._sort_key(b))
                return emit(Opcode.LogicalAnd, emit(Opcode.LogicalAnd, *ordered), holds)
            case Opcode.Select, condition, x, y:
                return emit(Opcode.Select, condition, bits(x), bits(y))
            case Opcode.FNegate, x:
                return self._negated(bits(x))
            case Opcode.ExtInst, _, name, x if name == _FABS:
                return self._magnitude(bits(x))
            case Opcode.ExtInst, _, name, x if name in (_EXP, _EXP2):
                a = bits(x)
                special = emit(Opcode.Select, emit(Opcode.IEqual, a, constant(_SIGN | _INFINITY)), constant(0), a)
                return self._unless_finite([a], special, opcode, operands)
            case Opcode.FMul, x, y if not self._constants.keys() & {x, y}:
                self._products.add(result)
            case Opcode.FMul, x, y:
                a, b = bits(x), bits(y)
                undefined = (emit(Opcode.LogicalOr, self._is_nan(each), self._is_zero(each)) for each in (a, b))
                sign = emit(Opcode.BitwiseAnd, emit(Opcode.BitwiseXor, a, b), constant(_SIGN))
                signed = emit(Opcode.BitwiseOr, sign, constant(_INFINITY))
                special = emit(Opcode.Select, emit(Opcode.LogicalOr, *undefined), constant(_NAN), signed)
                return self._unless_finite([a, b], special, opcode, operands)
            case Opcode.FAdd | Opcode.FSub, x, y if not self._products & {x, y}:
                a, b = bits(x), bits(y) if opcode == Opcode.FAdd else self._negated(bits(y))
                greater = emit(Opcode.Select, emit(Opcode.SLessThan, self._magnitude(a), self._magnitude(b)), b, a)
                special = emit(Opcode.Select, emit(Opcode.IEqual, a, self._negated(b)), constant(_NAN), greater)
                return self._unless_finite([a, b], special, opcode, operands)
        return None

    def _unless_finite(self, numbers: Sequence[int], special: int, opcode: int, operands: Sequence[int]) -> int:
        value = self._bits(self._emit(opcode, *operands, kind=self._float))
        for number in numbers:
            finite = self._emit(Opcode.SLessThan, self._magnitude(number), self._integer(_INFINITY))
            value = self._emit(Opcode.Select, finite, value, special)
        return value

    def _sort_key(self, bits: int) -> int:
        """An integer that orders as the number does, and is the same for both zeros."""
        negative = self._emit(Opcode.SLessThan, bits, self._integer(0))
        return self._emit(Opcode.Select, negative, self._emit(Opcode.SNegate, self._magnitude(bits)), bits)

    def _is_nan(self, bits: int) -> int:
        return self._emit(Opcode.SLessThan, self._integer(_INFINITY), self._magnitude(bits))

    def _is_zero(self, bits: int) -> int:
        return self._emit(Opcode.IEqual, self._magnitude(bits), self._integer(0))

    def _magnitude(self, bits: int) -> int:
        return self._emit(Opcode.BitwiseAnd, bits, self._integer(_MAGNITUDE))

    def _negated(self, bits: int) -> int:
        return self._emit(Opcode.BitwiseXor, bits, self._integer(_SIGN))

    def _bits(self, number: int) -> int:
        return (
            self._integer(self._constants[number]) if number in self._constants else self._emit(Opcode.Bitcast, number)
        )

    def _emit(self, opcode: int, *operands: int, kind: int | None = None) -> int:
        kind, result = kind or (self._bool if opcode in _TESTS else self._int), self._module.new_id()
        self._code.append(Instruction(opcode, (kind, result, *operands)))
        return result

    def _integer(self, value: int) -> int:
        if value not in self._integers:
            self._integers[value] = name = self._module.new_id()
            self._module.declarations.append(Instruction(Opcode.Constant, (self._int, name, value)))
        return self._integers[value]

    def _type(self, opcode: Opcode, *parameters: int) -> int:
        """Find or declare a type. A module may declare each type only once."""
        for name, *declared in self._module.declared(opcode):
            if tuple(declared) == parameters:
                return name
        self._module.declarations.append(Instruction(opcode, (name := self._module.new_id(), *parameters)))
        return name
