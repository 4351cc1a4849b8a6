// Models of the instructions of AMD's GPUs.
#pragma once

#include "fibers.h"
#include "numbers.h"

namespace trivet::amdgcn {

// v_mfma_f32_16x16x16f16 on CDNA, and v_wmma_f32_16x16x16_f16 in wavefronts of 32 on RDNA 3 and RDNA 4. Their versions
// for other types differ only in how many `words` each lane has of its operands `a` and `b`. `c` is its accumulators.
using MatrixInstruction = void (*)(Site, OperandTypes, int words, const void *a, const void *b, void *c);
extern const MatrixInstruction mfma, wmma_rdna3, wmma_rdna4;

int sdot4(int a, int b, int c, bool clamp);
int ds_swizzle(Site, int value, unsigned pattern);
int ds_bpermute(Site, unsigned address, int value);

// A barrier orders no memory by itself, so these fault unless the thread has just released its writes.
void fence(int order, const char *scope);
void s_barrier(Site);
void wave_barrier(Site);

}  // namespace trivet::amdgcn
