"""Keeps a kernel's infinities and NaNs, which Vulkan lets a driver assume away.

A profile serves devices with and without `SignedZeroInfNanPreserve`, so this is done as a module is loaded.
"""

from collections.abc import Collection, Sequence

from trivet.runtime.backends.vulkan.spirv import Instruction, Module, Op, decode, encode, literal

_PRESERVE_MODE, _PRESERVE_CAPABILITY = 4461, 4466
_FABS, _EXP, _EXP2 = 4, 27, 29  # Of GLSL.std.450, the only set that a kernel imports.
_SIGN, _MAGNITUDE, _INFINITY, _NAN = 0x80000000, 0x7FFFFFFF, 0x7F800000, 0x7FC00000
_ORDERS: dict[int, Op] = {
    Op.FOrdEqual: Op.IEqual,
    Op.FOrdLessThan: Op.SLessThan,
    Op.FOrdLessThanEqual: Op.SLessThanEqual,
}
_TESTS = (*_ORDERS.values(), Op.LogicalAnd, Op.LogicalOr)


def keep_infinities(module: Module, preserved: Collection[int]) -> None:
    """Ask for them in each width of float that the device can preserve. If fp32 is not one, handle its own as bits."""
    floats = {width: kind for kind, width, *_ in module.declared(Op.TypeFloat)}
    if widths := sorted(floats.keys() & preserved):
        module.insert(Instruction(Op.Capability, (_PRESERVE_CAPABILITY,)), after=Op.Capability)
        module.insert(Instruction(Op.Extension, literal("SPV_KHR_float_controls")), after=Op.Capability)
        for _, entry, *_ in module.declared(Op.EntryPoint):
            for width in widths:
                module.insert(Instruction(Op.ExecutionMode, (entry, _PRESERVE_MODE, width)), after=Op.EntryPoint)
    if 32 in floats and 32 not in preserved:
        _Emulation(module, floats[32]).rewrite()


class _Emulation:
    """Integer instructions give IEEE 754's result wherever an operand is not finite, so the driver's never counts.

    That is slow, so it is for kernels that name such a number, as every softmax and every search for a maximum does,
    and it spares their sums of products. In the other kernels, only the test for NaN is replaced.
    """

    def __init__(self, module: Module, fp32: int) -> None:
        self._module, self._float = module, fp32
        self._code: list[Instruction] = []
        self._integers: dict[int, int] = {}
        self._bool, self._int = self._type(Op.TypeBool), self._type(Op.TypeInt, 32, 1)
        self._constants = {name: bits for kind, name, bits, *_ in module.declared(Op.Constant) if kind == fp32}
        self._floats, self._products = set(self._constants), set[int]()

    def rewrite(self) -> None:
        wholly = any(bits & _MAGNITUDE >= _INFINITY for bits in self._constants.values())
        for instruction in decode(self._module.functions):
            opcode, operands = instruction
            if len(operands) > 2 and operands[0] == self._float:
                self._floats.add(operands[1])
            wanted = len(operands) > 2 and operands[-1] in self._floats and (wholly or opcode == Op.IsNan)
            if wanted and (value := self._replacement(opcode, operands[1], operands[2:])):
                last = Op.Bitcast if operands[0] == self._float else Op.CopyObject
                instruction = Instruction(last, (*operands[:2], value))
            self._code.append(instruction)
        self._module.functions = encode(self._code)

    def _replacement(self, opcode: int, result: int, operands: Sequence[int]) -> int | None:
        """The truth value, or the bits of the float, that an instruction gives. None leaves it as it is."""
        get, bits, constant = self._get, self._bits, self._integer
        match opcode, *operands:
            case Op.IsNan, x:
                return self._is_nan(bits(x))
            case Op.FOrdEqual | Op.FOrdLessThan | Op.FOrdLessThanEqual, x, y:
                a, b = bits(x), bits(y)
                ordered = (get(Op.SLessThanEqual, self._magnitude(each), constant(_INFINITY)) for each in (a, b))
                holds = get(_ORDERS[opcode], self._rank(a), self._rank(b))
                return get(Op.LogicalAnd, get(Op.LogicalAnd, *ordered), holds)
            case Op.Select, condition, x, y:
                return get(Op.Select, condition, bits(x), bits(y))
            case Op.FNegate, x:
                return self._negated(bits(x))
            case Op.ExtInst, _, name, x if name == _FABS:
                return self._magnitude(bits(x))
            case Op.ExtInst, _, name, x if name in (_EXP, _EXP2):
                a = bits(x)
                special = get(Op.Select, get(Op.IEqual, a, constant(_SIGN | _INFINITY)), constant(0), a)
                return self._unless_finite([a], special, opcode, operands)
            case Op.FMul, x, y if not self._constants.keys() & {x, y}:
                self._products.add(result)
            case Op.FMul, x, y:
                a, b = bits(x), bits(y)
                undefined = (get(Op.LogicalOr, self._is_nan(each), self._is_zero(each)) for each in (a, b))
                sign = get(Op.BitwiseAnd, get(Op.BitwiseXor, a, b), constant(_SIGN))
                signed = get(Op.BitwiseOr, sign, constant(_INFINITY))
                special = get(Op.Select, get(Op.LogicalOr, *undefined), constant(_NAN), signed)
                return self._unless_finite([a, b], special, opcode, operands)
            case Op.FAdd | Op.FSub, x, y if not self._products & {x, y}:
                a, b = bits(x), bits(y) if opcode == Op.FAdd else self._negated(bits(y))
                greater = get(Op.Select, get(Op.SLessThan, self._magnitude(a), self._magnitude(b)), b, a)
                special = get(Op.Select, get(Op.IEqual, a, self._negated(b)), constant(_NAN), greater)
                return self._unless_finite([a, b], special, opcode, operands)
        return None

    def _unless_finite(self, numbers: Sequence[int], special: int, opcode: int, operands: Sequence[int]) -> int:
        value = self._bits(self._get(opcode, *operands, kind=self._float))
        for number in numbers:
            finite = self._get(Op.SLessThan, self._magnitude(number), self._integer(_INFINITY))
            value = self._get(Op.Select, finite, value, special)
        return value

    def _rank(self, bits: int) -> int:
        """An integer that orders as the number does, and is the same for both zeros."""
        negative = self._get(Op.SLessThan, bits, self._integer(0))
        return self._get(Op.Select, negative, self._get(Op.SNegate, self._magnitude(bits)), bits)

    def _is_nan(self, bits: int) -> int:
        return self._get(Op.SLessThan, self._integer(_INFINITY), self._magnitude(bits))

    def _is_zero(self, bits: int) -> int:
        return self._get(Op.IEqual, self._magnitude(bits), self._integer(0))

    def _magnitude(self, bits: int) -> int:
        return self._get(Op.BitwiseAnd, bits, self._integer(_MAGNITUDE))

    def _negated(self, bits: int) -> int:
        return self._get(Op.BitwiseXor, bits, self._integer(_SIGN))

    def _bits(self, number: int) -> int:
        return self._integer(self._constants[number]) if number in self._constants else self._get(Op.Bitcast, number)

    def _get(self, opcode: int, *operands: int, kind: int | None = None) -> int:
        kind, result = kind or (self._bool if opcode in _TESTS else self._int), self._module.fresh()
        self._code.append(Instruction(opcode, (kind, result, *operands)))
        return result

    def _integer(self, value: int) -> int:
        if value not in self._integers:
            self._integers[value] = name = self._module.fresh()
            self._module.declarations.append(Instruction(Op.Constant, (self._int, name, value)))
        return self._integers[value]

    def _type(self, opcode: Op, *parameters: int) -> int:
        """A module may declare each only once."""
        for name, *declared in self._module.declared(opcode):
            if tuple(declared) == parameters:
                return name
        self._module.declarations.append(Instruction(opcode, (name := self._module.fresh(), *parameters)))
        return name
