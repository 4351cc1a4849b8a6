// The device API of CUDA, or of HIP under TRIVET_HIP, in terms of the few primitives that host.h and amd.h supply.
#pragma once

#include "arithmetic.h"
#include "types.h"
#include "standard.h"

#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __grid_constant__
#define __builtin_assume(condition) ((void)0)
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_PI_F 3.141592654f
#define CUDART_PI M_PI
#define HIP_INF_F INFINITY
#define HIP_NAN_F NAN
#define HIP_PI_F CUDART_PI_F
#define HIP_PI M_PI

constexpr int warpSize = TRIVET_LANES;

TRIVET_FN void *memcpy(void *to, const void *from, size_t count) {
  while (count--) static_cast<char *>(to)[count] = static_cast<const char *>(from)[count];
  return to;
}
TRIVET_FN void *memset(void *to, int byte, size_t count) {
  while (count--) static_cast<char *>(to)[count] = byte;
  return to;
}
template <class T> TRIVET_FN T __ldg(const T *from) { return *from; }

namespace trivet {

TRIVET_FN unsigned thread_rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
TRIVET_FN unsigned block_size() { return blockDim.x * blockDim.y * blockDim.z; }
TRIVET_FN int lane() { return thread_rank() % warpSize; }

// A lane whose source lies beyond its run of `width` lanes keeps its own value.
template <class T> TRIVET_FN T shuffle(Bits mask, T value, int source, int width) {
  union { T value; Bits words[(sizeof(T) + 7) / 8]; } held = {};
  held.value = value;
  const int first = lane() & -width;
  for (Bits &word : held.words) word = exchange(mask, word, source < 0 || source >= first + width ? lane() : source);
  return held.value;
}
#define TRIVET_SHUFFLE(name, source)                                                   \
  template <class T> TRIVET_FN T name(Bits mask, T value, int by, int width) {         \
    return shuffle(mask, value, source, width);                                        \
  }
TRIVET_SHUFFLE(shfl, (lane() & -width) + (by & (width - 1)))
TRIVET_SHUFFLE(shfl_up, (lane() & (width - 1)) < by ? lane() : lane() - by)
TRIVET_SHUFFLE(shfl_down, lane() + by)
TRIVET_SHUFFLE(shfl_xor, lane() ^ by)

// Fold the values of the lanes that take part, up to and including lane `last`.
template <class T, class F> TRIVET_FN T fold(Bits mask, T value, F combine, int last = warpSize) {
  Bits left = ballot(mask, true);
  T total = shuffle(mask, value, __builtin_ctzll(left), warpSize);
  while (left &= left - 1) {
    const T next = shuffle(mask, value, __builtin_ctzll(left), warpSize);
    if (__builtin_ctzll(left) <= last) total = combine(total, next);
  }
  return total;
}

}  // namespace trivet

TRIVET_FN void __syncthreads() { trivet::barrier(false); }
TRIVET_FN int __syncthreads_count(int vote) { return trivet::barrier(vote); }
TRIVET_FN int __syncthreads_or(int vote) { return trivet::barrier(vote) > 0; }
TRIVET_FN int __syncthreads_and(int vote) { return trivet::barrier(!vote) == 0; }
TRIVET_FN void __threadfence() { trivet::fence(true); }
TRIVET_FN void __threadfence_system() { trivet::fence(true); }
TRIVET_FN void __threadfence_block() { trivet::fence(false); }

#ifdef TRIVET_HIP
#define TRIVET_PUBLIC_SHUFFLE(name)                                             \
  template <class T> TRIVET_FN T __##name(T value, int by, int width = warpSize) { \
    return trivet::name(trivet::ACTIVE, value, by, width);                      \
  }
TRIVET_FN trivet::Bits __ballot(int vote) { return trivet::ballot(trivet::ACTIVE, vote); }
TRIVET_FN int __any(int vote) { return __ballot(vote) != 0; }
TRIVET_FN int __all(int vote) { return __ballot(!vote) == 0; }
TRIVET_FN unsigned __lane_id() { return trivet::lane(); }
#else
#define TRIVET_PUBLIC_SHUFFLE(name)                                                                     \
  template <class T> TRIVET_FN T __##name##_sync(unsigned mask, T value, int by, int width = warpSize) { \
    return trivet::name(mask, value, by, width);                                                        \
  }
TRIVET_FN void __syncwarp(unsigned mask = ~0u) { trivet::ballot(mask, false); }
TRIVET_FN unsigned __activemask() { return trivet::ballot(trivet::ACTIVE, true); }
TRIVET_FN unsigned __ballot_sync(unsigned mask, int vote) { return trivet::ballot(mask, vote); }
TRIVET_FN int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
TRIVET_FN int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T> TRIVET_FN unsigned __match_any_sync(unsigned mask, T value) {
  unsigned same = 0;
  for (unsigned left = __ballot_sync(mask, true); left; left &= left - 1)
    same |= unsigned(trivet::shuffle(mask, value, __builtin_ctz(left), 32) == value) << __builtin_ctz(left);
  return same;
}
#define TRIVET_REDUCE(name, value)                                             \
  template <class T> TRIVET_FN T __reduce_##name##_sync(unsigned mask, T own) { \
    return trivet::fold(mask, own, [](T a, T b) { return value; });            \
  }
TRIVET_REDUCE(add, a + b) TRIVET_REDUCE(min, min(a, b)) TRIVET_REDUCE(max, max(a, b))
TRIVET_REDUCE(and, a & b) TRIVET_REDUCE(or, a | b) TRIVET_REDUCE(xor, a ^ b)
TRIVET_FN void __nanosleep(unsigned) {}
template <class T> TRIVET_FN T __ldca(const T *from) { return *from; }
template <class T> TRIVET_FN T __ldcg(const T *from) { return *from; }
template <class T> TRIVET_FN T __ldcs(const T *from) { return *from; }
template <class T> TRIVET_FN void __stcg(T *to, trivet::Same<T> value) { *to = value; }
template <class T> TRIVET_FN void __stcs(T *to, trivet::Same<T> value) { *to = value; }
#endif
TRIVET_PUBLIC_SHUFFLE(shfl) TRIVET_PUBLIC_SHUFFLE(shfl_up) TRIVET_PUBLIC_SHUFFLE(shfl_down)
TRIVET_PUBLIC_SHUFFLE(shfl_xor)

#define TRIVET_ATOMIC(name, result, compares)                                 \
  template <class T> TRIVET_FN T name(T *address, trivet::Same<T> value) {    \
    return trivet::update(address, [=](T old) -> T { return result; }, compares); \
  }
#define TRIVET_ATOMICS(name, ...) \
  TRIVET_ATOMIC(name, __VA_ARGS__) TRIVET_ATOMIC(name##_system, __VA_ARGS__) TRIVET_ATOMIC(name##_block, __VA_ARGS__)
TRIVET_ATOMICS(atomicAdd, old + value, false) TRIVET_ATOMICS(atomicSub, old - value, false)
TRIVET_ATOMICS(atomicAnd, old & value, false) TRIVET_ATOMICS(atomicOr, old | value, false)
TRIVET_ATOMICS(atomicXor, old ^ value, false) TRIVET_ATOMICS(atomicExch, value, false)
TRIVET_ATOMICS(atomicInc, old >= value ? 0 : old + 1, false)
TRIVET_ATOMICS(atomicDec, !old || old > value ? value : old - 1, false)
#ifdef TRIVET_HIP
TRIVET_ATOMICS(atomicMin, min(old, value), true) TRIVET_ATOMICS(atomicMax, max(old, value), true)
#else  // CUDA has these for integers alone.
TRIVET_ATOMICS(atomicMin, min(old | 0, value), true) TRIVET_ATOMICS(atomicMax, max(old | 0, value), true)
#endif
template <class T> TRIVET_FN T atomicCAS(T *address, trivet::Same<T> expected, trivet::Same<T> value) {
  return trivet::update(address, [=](T old) { return old == expected ? value : old; }, true);
}

#include "groups.h"
