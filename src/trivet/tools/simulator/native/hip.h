// Clang's built-in functions for AMD GPUs, in terms of the scheduler. translate.py gives the attributes CUDA's names.
#pragma once

#include "amdgcn.h"
#include "cuda.h"
#include "numbers.h"

namespace trivet {

// Not every host compiler has _Float16.
struct Float16 {
  unsigned short bits;
  Float16() = default;
  explicit Float16(float value) : bits(to_half(value)) {}
  operator float() const { return from_half(bits); }
};

template <class Model, class Operand, class Accumulators>
Accumulators multiply_add(Model model, Site site, OperandType type, Operand a, Operand b, Accumulators c) {
  model(site, type, &a, &b, reinterpret_cast<float *>(&c));
  return c;
}

}  // namespace trivet

#define _Float16 ::trivet::Float16

#define __builtin_amdgcn_workitem_id_x() (::trivet::thread_index.x)
#define __builtin_amdgcn_workgroup_id_x() (::trivet::workgroup_index.x)

#define __builtin_amdgcn_exp2f(x) ::trivet::flush_to_zero(__builtin_exp2f(x))
#define __builtin_amdgcn_rcpf(x) ::trivet::flush_to_zero(1 / ::trivet::flush_to_zero(x))

#define __builtin_amdgcn_fence ::trivet::amdgcn::fence
#define __builtin_amdgcn_atomic_inc32(counter, limit, order, scope) atomicInc(counter, limit)
#define __builtin_amdgcn_s_barrier() ::trivet::amdgcn::s_barrier(TRIVET_SITE("s_barrier"))
#define __builtin_amdgcn_wave_barrier() ::trivet::amdgcn::wave_barrier(TRIVET_SITE("wave_barrier"))
#define __builtin_amdgcn_ds_swizzle(...) ::trivet::amdgcn::ds_swizzle(TRIVET_SITE("ds_swizzle"), __VA_ARGS__)
#define __builtin_amdgcn_ds_bpermute(...) ::trivet::amdgcn::ds_bpermute(TRIVET_SITE("ds_bpermute"), __VA_ARGS__)

#define TRIVET_MULTIPLY_ADD(model, type, ...) \
  ::trivet::multiply_add(::trivet::amdgcn::model, TRIVET_SITE(#model), ::trivet::type, __VA_ARGS__)
#define TRIVET_MFMA(type, a, b, c, cbsz, abid, blgp)                                 \
  ({                                                                                 \
    static_assert(!(cbsz) && !(abid) && !(blgp), "There is no model of broadcasts"); \
    TRIVET_MULTIPLY_ADD(mfma, type, a, b, c);                                        \
  })
#define __builtin_amdgcn_mfma_f32_16x16x16f16(...) TRIVET_MFMA(F16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(...) TRIVET_MFMA(BF16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x8_xf32(...) TRIVET_MFMA(TF32, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) TRIVET_MULTIPLY_ADD(wmma_rdna3, F16, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c) TRIVET_MULTIPLY_ADD(wmma_rdna3, BF16, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c) TRIVET_MULTIPLY_ADD(wmma_rdna4, F16, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c) TRIVET_MULTIPLY_ADD(wmma_rdna4, BF16, a, b, c)
