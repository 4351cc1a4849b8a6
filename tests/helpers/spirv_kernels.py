"""Small SPIR-V modules written by hand, so that the Vulkan runtime is tested without the compiler."""

import functools

from tests.helpers import native

_MODULE = """
OpCapability Shader
{capabilities}
OpMemoryModel Logical {memory_model}
OpEntryPoint GLCompute %main "main" %group %groups %thread {inputs}
OpExecutionMode %main LocalSize {threads} 1 1
{strings}
OpDecorate %group BuiltIn WorkgroupId
OpDecorate %groups BuiltIn NumWorkgroups
OpDecorate %thread BuiltIn LocalInvocationIndex
OpDecorate %words ArrayStride 4
OpDecorate %Buffer Block
OpMemberDecorate %Buffer 0 Offset 0
{decorations}
%void = OpTypeVoid
%function = OpTypeFunction %void
%bool = OpTypeBool
%uint = OpTypeInt 32 0
%uvec3 = OpTypeVector %uint 3
%words = OpTypeRuntimeArray %uint
%Buffer = OpTypeStruct %words
%to_buffer = OpTypePointer StorageBuffer %Buffer
%to_word = OpTypePointer StorageBuffer %uint
%given_uvec3 = OpTypePointer Input %uvec3
%given_uint = OpTypePointer Input %uint
%group = OpVariable %given_uvec3 Input
%groups = OpVariable %given_uvec3 Input
%thread = OpVariable %given_uint Input
%zero = OpConstant %uint 0
%one = OpConstant %uint 1
%three = OpConstant %uint 3
{declarations}
%main = OpFunction %void None %function
%entry = OpLabel
%id = OpLoad %uvec3 %group
%count = OpLoad %uvec3 %groups
%x = OpCompositeExtract %uint %id 0
%y = OpCompositeExtract %uint %id 1
%row = OpCompositeExtract %uint %count 0
%start = OpIMul %uint %y %row
%i = OpIAdd %uint %start %x
{body}
OpReturn
OpFunctionEnd
"""
_DEFAULTS = {"capabilities": "", "memory_model": "GLSL450", "inputs": "", "threads": 1, "strings": ""}


def module(variables, body, decorations="", declarations="", **parts):
    """`variables` gives each name its binding, and whether it is written. %i is the workgroup's number."""
    for name, (binding, written) in variables.items():
        decorations += f"\nOpDecorate %{name} DescriptorSet 0\nOpDecorate %{name} Binding {binding}"
        decorations += "" if written else f"\nOpDecorate %{name} NonWritable"
        declarations += f"\n%{name} = OpVariable %to_buffer StorageBuffer"
    text = _MODULE.format(**_DEFAULTS | parts, body=body, decorations=decorations, declarations=declarations)
    binary = native.assemble_spirv(text)
    native.check_spirv(binary)
    return binary


@functools.cache
def add(bindings=(0, 1, 2)):
    """out[i] = a[i] + b[0], on 32-bit words, for each i that is within `out`. It is also bound as a read-only alias."""
    a, b, out = bindings
    body = """
        %length = OpArrayLength %uint %out 0
        %inside = OpULessThan %bool %i %length
        OpSelectionMerge %end None
        OpBranchConditional %inside %work %end
        %work = OpLabel
        %pa = OpAccessChain %to_word %a %zero %i
        %pb = OpAccessChain %to_word %b %zero %zero
        %po = OpAccessChain %to_word %out %zero %i
        %va = OpLoad %uint %pa
        %vb = OpLoad %uint %pb
        %sum = OpIAdd %uint %va %vb
        OpStore %po %sum
        OpBranch %end
        %end = OpLabel
    """
    return module({"a": (a, False), "b": (b, False), "out": (out, True), "alias": (out, False)}, body)


@functools.cache
def count():
    """Each workgroup adds 1 to out[0], with an atomic of device scope."""
    body = """
        %po = OpAccessChain %to_word %out %zero %zero
        %old = OpAtomicIAdd %uint %po %one %zero %one
    """
    return module({"out": (0, True)}, body)


@functools.cache
def swap_lanes(width):
    """One subgroup: out[lane] = (lane ^ 1) + the subgroup's size."""
    body = """
        %lane = OpLoad %uint %thread
        %size = OpLoad %uint %width
        %other = OpGroupNonUniformShuffleXor %uint %three %lane %one
        %sum = OpIAdd %uint %other %size
        %po = OpAccessChain %to_word %out %zero %lane
        OpStore %po %sum
    """
    return module(
        {"out": (0, True)},
        body,
        decorations="OpDecorate %width BuiltIn SubgroupSize",
        declarations="%width = OpVariable %given_uint Input",
        capabilities="OpCapability GroupNonUniformShuffle",
        inputs="%width",
        threads=width,
        strings=f'%needs = OpString "subgroup={width}"',
    )


@functools.cache
def multiply(unit):
    """One cooperative product of row-major matrices: fp16 by fp16 to fp32."""
    declarations = f"""
        %half = OpTypeFloat 16
        %float = OpTypeFloat 32
        %two = OpConstant %uint 2
        %m = OpConstant %uint {unit.m}
        %n = OpConstant %uint {unit.n}
        %k = OpConstant %uint {unit.k}
        %a_row = OpConstant %uint {unit.k // 2}
        %b_row = OpConstant %uint {unit.n // 2}
        %A = OpTypeCooperativeMatrixKHR %half %three %m %k %zero
        %B = OpTypeCooperativeMatrixKHR %half %three %k %n %one
        %C = OpTypeCooperativeMatrixKHR %float %three %m %n %two
        %nought = OpConstant %float 0
        %zeros = OpConstantComposite %C %nought
    """
    body = """
        %pa = OpAccessChain %to_word %a %zero %zero
        %pb = OpAccessChain %to_word %b %zero %zero
        %po = OpAccessChain %to_word %out %zero %zero
        %va = OpCooperativeMatrixLoadKHR %A %pa %zero %a_row
        %vb = OpCooperativeMatrixLoadKHR %B %pb %zero %b_row
        %product = OpCooperativeMatrixMulAddKHR %C %va %vb %zeros
        OpCooperativeMatrixStoreKHR %po %product %zero %n
    """
    capabilities = """
        OpCapability Float16
        OpCapability VulkanMemoryModel
        OpCapability CooperativeMatrixKHR
        OpExtension "SPV_KHR_cooperative_matrix"
        OpExtension "SPV_KHR_vulkan_memory_model"
    """
    return module(
        {"a": (0, False), "b": (1, False), "out": (2, True)},
        body,
        declarations=declarations,
        capabilities=capabilities,
        memory_model="Vulkan",
        threads=unit.lanes,
        strings=f'%needs = OpString "subgroup={unit.lanes}"',
    )
