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
Accumulators multiply_add(Model model, Site site, OperandTypes types, Operand a, Operand b, Accumulators c) {
  model(site, types, sizeof a / 4, &a, &b, &c);
  return c;
}

constexpr OperandType byte_type(bool is_signed) { return is_signed ? S8 : U8; }

// The same MFMA instructions read fp8 in the formats of CDNA 3 there, and in the standard ones later.
#ifdef __gfx942__
inline constexpr OperandType MFMA_FP8 = E4M3FNUZ, MFMA_BF8 = E5M2FNUZ;
#else
inline constexpr OperandType MFMA_FP8 = E4M3, MFMA_BF8 = E5M2;
#endif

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

#define __builtin_amdgcn_sdot4 ::trivet::amdgcn::sdot4

#define TRIVET_MULTIPLY_ADD(model, lhs, rhs, ...) \
  ::trivet::multiply_add(::trivet::amdgcn::model, TRIVET_SITE(#model), {::trivet::lhs, ::trivet::rhs}, __VA_ARGS__)
#define TRIVET_MFMA(lhs, rhs, a, b, c, cbsz, abid, blgp)                             \
  ({                                                                                 \
    static_assert(!(cbsz) && !(abid) && !(blgp), "There is no model of broadcasts"); \
    TRIVET_MULTIPLY_ADD(mfma, lhs, rhs, a, b, c);                                    \
  })
#define TRIVET_INTEGER_WMMA(model, a_signed, a, b_signed, b, c, clamp)              \
  ({                                                                                \
    static_assert(!(clamp), "There is no model of clamping");                       \
    TRIVET_MULTIPLY_ADD(model, byte_type(a_signed), byte_type(b_signed), a, b, c);  \
  })
#define TRIVET_RDNA3(...) TRIVET_MULTIPLY_ADD(wmma_rdna3, __VA_ARGS__)
#define TRIVET_RDNA4(...) TRIVET_MULTIPLY_ADD(wmma_rdna4, __VA_ARGS__)

#define __builtin_amdgcn_mfma_f32_16x16x16f16(...) TRIVET_MFMA(F16, F16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(...) TRIVET_MFMA(BF16, BF16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x8_xf32(...) TRIVET_MFMA(TF32, TF32, __VA_ARGS__)
#define __builtin_amdgcn_mfma_i32_16x16x16i8(...) TRIVET_MFMA(S8, S8, __VA_ARGS__)
#define __builtin_amdgcn_mfma_i32_16x16x32_i8(...) TRIVET_MFMA(S8, S8, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(...) TRIVET_MFMA(MFMA_FP8, MFMA_FP8, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8(...) TRIVET_MFMA(MFMA_FP8, MFMA_BF8, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf8_fp8(...) TRIVET_MFMA(MFMA_BF8, MFMA_FP8, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8(...) TRIVET_MFMA(MFMA_BF8, MFMA_BF8, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(...) TRIVET_RDNA3(F16, F16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(...) TRIVET_RDNA3(BF16, BF16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(...) TRIVET_INTEGER_WMMA(wmma_rdna3, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(...) TRIVET_RDNA4(F16, F16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(...) TRIVET_RDNA4(BF16, BF16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(...) TRIVET_INTEGER_WMMA(wmma_rdna4, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(...) TRIVET_RDNA4(E4M3, E4M3, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_fp8_bf8_w32_gfx12(...) TRIVET_RDNA4(E4M3, E5M2, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf8_fp8_w32_gfx12(...) TRIVET_RDNA4(E5M2, E4M3, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf8_bf8_w32_gfx12(...) TRIVET_RDNA4(E5M2, E5M2, __VA_ARGS__)
