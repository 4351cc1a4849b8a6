// CUDA's keywords and built-in functions, in terms of the scheduler.
#pragma once

#include "fibers.h"
#include "hopper.h"
#include "ptx.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx (::trivet::thread_index)
#define blockIdx (::trivet::workgroup_index)

#define __syncthreads() ::trivet::workgroup_barrier(TRIVET_SITE("__syncthreads"))
#define __syncwarp(...) ::trivet::converge_subgroup(TRIVET_SITE("__syncwarp"))
#define __shfl_sync(mask, ...) ::trivet::shuffle_value(TRIVET_SITE("__shfl_sync"), __VA_ARGS__)
#define __shfl_xor_sync(mask, ...) ::trivet::shuffle_xor(TRIVET_SITE("__shfl_xor_sync"), __VA_ARGS__)

namespace trivet {

template <class T> T shuffle_value(Site site, T value, unsigned source_lane) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = shuffle(site, bits, source_lane);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T> T shuffle_xor(Site site, T value, unsigned lane_mask) {
  return shuffle_value(site, value, thread_index.x % launch.subgroup ^ lane_mask);
}

}  // namespace trivet

// One fiber runs at a time, so memory is always coherent and every update is atomic.
inline void __threadfence() {}

inline unsigned atomicInc(unsigned *counter, unsigned limit) {
  const unsigned old = *counter;
  *counter = old >= limit ? 0 : old + 1;
  return old;
}

inline __SIZE_TYPE__ __cvta_generic_to_shared(const void *pointer) {
  using namespace trivet;
  const long long offset = static_cast<const unsigned char *>(pointer) - launch.shared[rank];
  return rank * ptx::SHARED_WINDOW + ptx::SHARED_BASE + offset;
}

inline int __float_as_int(float value) { return reinterpret_cast<int &>(value); }
inline float __int_as_float(int bits) { return reinterpret_cast<float &>(bits); }

extern "C" {
float expf(float), logf(float), sqrtf(float), sinf(float), cosf(float), erff(float), tanhf(float), fabsf(float);
float floorf(float), ceilf(float), rintf(float), truncf(float);
float powf(float, float), fmodf(float, float), fmaf(float, float, float);
double exp(double), log(double), sqrt(double), sin(double), cos(double), erf(double), tanh(double), fabs(double);
double floor(double), ceil(double), rint(double), trunc(double);
double pow(double, double), fmod(double, double), fma(double, double, double);
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
