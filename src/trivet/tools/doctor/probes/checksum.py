"""The checksum kernel, as PTX and as CUDA or HIP source. Vulkan's is in `shaders.py`. None needs an optional package.

The thread of word `i` repeats `x = x * FACTOR + i`, modulo 2**32. One wrong bit anywhere stays in the result.
"""

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]

ENTRY = "checksum"
THREADS = 128
FACTOR = 1664525

# Both forms take a pointer to the words and the number of rounds. This source compiles as CUDA and as HIP.
SOURCE = f"""
extern "C" __global__ void {ENTRY}(unsigned *words, unsigned rounds) {{
    unsigned i = blockIdx.x * {THREADS} + threadIdx.x, x = words[i];
    while (rounds--) x = x * {FACTOR}u + i;
    words[i] = x;
}}
"""


def ptx(capability: int) -> bytes:
    """The kernel in an old version of PTX, so that any driver can compile it."""
    return f"""
.version 6.0
.target sm_{min(capability, 50)}
.address_size 64
.visible .entry {ENTRY}(.param .u64 words, .param .u32 rounds) {{
    .reg .u64 word, offset;
    .reg .u32 i, block, x, left;
    .reg .pred more;
    mov.u32 block, %ctaid.x;
    mov.u32 i, %tid.x;
    mad.lo.u32 i, block, {THREADS}, i;
    ld.param.u64 word, [words];
    ld.param.u32 left, [rounds];
    cvta.to.global.u64 word, word;
    mul.wide.u32 offset, i, 4;
    add.u64 word, word, offset;
    ld.global.u32 x, [word];
again:
    mad.lo.u32 x, x, {FACTOR}, i;
    sub.u32 left, left, 1;
    setp.ne.u32 more, left, 0;
    @more bra again;
    st.global.u32 [word], x;
    ret;
}}
""".encode()


def expected(words: Words, rounds: int) -> Words:
    """The kernel's result, computed in closed form as a geometric series."""
    power = pow(FACTOR, rounds, (FACTOR - 1) << 32)
    series = (power - 1) // (FACTOR - 1)
    return words * np.uint32(power % 2**32) + np.arange(len(words), dtype=np.uint32) * np.uint32(series)
