// The primitives of device.h on an AMD GPU, so that a kernel builds without ROCm's headers.
#pragma once

#include "dim3.h"

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __managed__ __device__
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define TRIVET_FN __device__ inline __attribute__((always_inline))
#define TRIVET_LIBRARY __device__ __attribute__((visibility("default")))  // ROCm's libraries define these.

#define TRIVET_XYZ(name) \
  dim3(__builtin_amdgcn_##name##_x(), __builtin_amdgcn_##name##_y(), __builtin_amdgcn_##name##_z())
#define threadIdx TRIVET_XYZ(workitem_id)
#define blockIdx TRIVET_XYZ(workgroup_id)
#define blockDim TRIVET_XYZ(workgroup_size)
#define gridDim trivet::blocks(TRIVET_XYZ(grid_size))
#define assert(condition) ((condition) ? (void)0 : __builtin_trap())
template <class... Values> TRIVET_LIBRARY int printf(const char *format, Values...);

namespace trivet {

using Bits = unsigned long long;
constexpr Bits ACTIVE = 0;

TRIVET_FN dim3 blocks(dim3 threads) { return {threads.x / blockDim.x, threads.y / blockDim.y, threads.z / blockDim.z}; }
TRIVET_FN float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
TRIVET_FN unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
TRIVET_FN float from_bfloat(unsigned short bits) { return __builtin_bit_cast(__bf16, bits); }
TRIVET_FN unsigned short to_bfloat(float value) { return __builtin_bit_cast(unsigned short, __bf16(value)); }
TRIVET_LIBRARY void unmodelled(const char *what);
TRIVET_LIBRARY int count_votes(bool vote);

TRIVET_FN void fence(bool device) {
  device ? __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent") : __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
}
TRIVET_FN int barrier(bool vote) {
  fence(false), __builtin_amdgcn_s_barrier(), fence(false);
  return __builtin_constant_p(vote) && !vote ? 0 : count_votes(vote);
}
TRIVET_FN Bits ballot(Bits mask, bool vote) { return __builtin_amdgcn_ballot_w64(vote) & (mask ? mask : ~0ull); }
TRIVET_FN Bits exchange(Bits, Bits bits, int source) {
  const unsigned low = __builtin_amdgcn_ds_bpermute(4 * source, bits);
  return Bits(__builtin_amdgcn_ds_bpermute(4 * source, bits >> 32)) << 32 | low;
}
template <class T, class F> TRIVET_FN T update(T *address, F change, bool) {
  T old = *address, fresh;
  do fresh = change(old);
  while (!__atomic_compare_exchange(address, &old, &fresh, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return old;
}

}  // namespace trivet

#include "device.h"
