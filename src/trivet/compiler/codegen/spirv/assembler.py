"""An assembler for the part of SPIR-V's assembly language that the printer emits. `spirv-as` reads the same text."""

import re
import struct

from trivet.targets import Target

_MAGIC, _VERSION = 0x07230203, 0x00010300


def _table(text: str) -> dict[str, int]:
    return {name: int(number) for name, number in (entry.split("=") for entry in text.split())}


_OPCODES = _table("""
    String=7 Extension=10 ExtInstImport=11 ExtInst=12 MemoryModel=14 EntryPoint=15 ExecutionMode=16 Capability=17
    TypeVoid=19 TypeBool=20 TypeInt=21 TypeFloat=22 TypeVector=23 TypeArray=28 TypeRuntimeArray=29 TypeStruct=30
    TypePointer=32 TypeFunction=33 ConstantTrue=41 ConstantFalse=42 Constant=43 ConstantComposite=44 ConstantNull=46
    Function=54 FunctionEnd=56 Variable=59 Load=61 Store=62 AccessChain=65 Decorate=71 MemberDecorate=72
    CompositeConstruct=80 CompositeExtract=81 ConvertFToU=109 ConvertFToS=110 ConvertSToF=111 ConvertUToF=112
    FConvert=115 Bitcast=124 SNegate=126 FNegate=127 IAdd=128 FAdd=129 ISub=130 FSub=131 IMul=132 FMul=133 UDiv=134
    SDiv=135 FDiv=136 UMod=137 FRem=140 IsNan=156 LogicalEqual=164 LogicalNotEqual=165 LogicalOr=166 LogicalAnd=167
    LogicalNot=168 Select=169 IEqual=170 ULessThan=176 SLessThan=177 ULessThanEqual=178 SLessThanEqual=179
    FOrdEqual=180 FOrdLessThan=184 FOrdLessThanEqual=188 ShiftRightLogical=194 ShiftRightArithmetic=195
    ShiftLeftLogical=196 BitwiseOr=197 BitwiseXor=198 BitwiseAnd=199 Not=200 ControlBarrier=224 MemoryBarrier=225
    AtomicIAdd=234 AtomicAnd=240 AtomicOr=241 Phi=245 LoopMerge=246 SelectionMerge=247 Label=248
    Branch=249 BranchConditional=250 Return=253 GroupNonUniformShuffleXor=346 SDot=4450
    TypeCooperativeMatrixKHR=4456 CooperativeMatrixLoadKHR=4457 CooperativeMatrixStoreKHR=4458
    CooperativeMatrixMulAddKHR=4459
""")

# Capabilities; models and modes; storage classes; decorations and built-ins; masks; and GLSL.std.450's instructions.
_ENUMERANTS = _table("""
    Shader=1 Float16=9 Float64=10 GroupNonUniform=61 GroupNonUniformShuffle=65 VulkanMemoryModel=5345
    CooperativeMatrixKHR=6022 Logical=0 GLSL450=1 Vulkan=3 GLCompute=5 LocalSize=17
    Int8=39 DotProductInput4x8BitPacked=6018 DotProduct=6019 PackedVectorFormat4x8Bit=0
    MatrixASignedComponentsKHR=1 MatrixBSignedComponentsKHR=2 MatrixCSignedComponentsKHR=4
    MatrixResultSignedComponentsKHR=8
    Input=1 Workgroup=4 Function=7 StorageBuffer=12
    Block=2 ArrayStride=6 BuiltIn=11 Coherent=23 NonWritable=24 Binding=33 DescriptorSet=34 Offset=35 NoContraction=42
    WorkgroupId=26 LocalInvocationIndex=29 SubgroupId=40 SubgroupLocalInvocationId=41
    None=0 Unroll=1 DontUnroll=2 MakePointerAvailable=8 MakePointerVisible=16 NonPrivatePointer=32
    RoundEven=2 FAbs=4 SAbs=5 Floor=8 Ceil=9 Exp=27 Exp2=29 Sqrt=31 Fma=50 PackHalf2x16=58 UnpackHalf2x16=62
""")

_TOKEN = re.compile(r'"[^"]*"|\S+')
_UNTYPED = ("OpType", "OpLabel", "OpString", "OpExtInstImport")  # These have a result, but it has no type.
_NON_FINITE = {"0x1p+128": 0x7F800000, "-0x1p+128": 0xFF800000, "0x1.8p+128": 0x7FC00000}


class Assembler:
    identity = "SPIR-V 1.3, assembler 1"

    def build(self, source: str, target: Target) -> bytes:
        ids: dict[str, int] = {}
        words: list[int] = []
        for line in source.splitlines():
            tokens = _TOKEN.findall(line)
            for token in tokens:
                if token[0] == "%":
                    ids.setdefault(token, len(ids) + 1)
            if tokens[1:2] == ["="]:
                result, _, *tokens = tokens
                tokens.insert(1 if tokens[0].startswith(_UNTYPED) else 2, result)
            operands = [word for token in tokens[1:] for word in ([ids[token]] if token in ids else _literal(token))]
            words += [(len(operands) + 1) << 16 | _OPCODES[tokens[0].removeprefix("Op")], *operands]
        return struct.pack(f"<{5 + len(words)}I", _MAGIC, _VERSION, 0, len(ids) + 1, 0, *words)


def _literal(token: str) -> tuple[int, ...]:
    if token[0] == '"':
        text = token[1:-1].encode()
        return struct.unpack(f"<{len(text) // 4 + 1}I", text + bytes(4 - len(text) % 4))
    if token[0].isalpha():
        return (sum(_ENUMERANTS[name] for name in token.split("|")),)
    if token in _NON_FINITE:
        return (_NON_FINITE[token],)
    if token.lstrip("-").isdigit():
        return (int(token) & 0xFFFFFFFF,)
    return struct.unpack("<I", struct.pack("<f", float(token)))
