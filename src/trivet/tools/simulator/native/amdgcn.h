// Models of the instructions of AMD's GPUs.
#pragma once

#include "fibers.h"
#include "numbers.h"

namespace trivet::amdgcn {

// v_mfma_f32_16x16x16f16 on CDNA, and v_wmma_f32_16x16x16_f16 in wavefronts of 32 on RDNA 3 and RDNA 4. Their bf16
// and xf32 versions differ only in `OperandType`. `a` and `b` are one lane's operands, and `c` its accumulators.
using MatrixInstruction = void (*)(Site, OperandType, const void *a, const void *b, float *c);
extern const MatrixInstruction mfma, wmma_rdna3, wmma_rdna4;

int ds_swizzle(Site, int value, unsigned pattern);
int ds_bpermute(Site, unsigned address, int value);

// A barrier orders no memory by itself, so these fault unless the thread has just released its writes.
void fence(int order, const char *scope);
void s_barrier(Site);
void wave_barrier(Site);

}  // namespace trivet::amdgcn
