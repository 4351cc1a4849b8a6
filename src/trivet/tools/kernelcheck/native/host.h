// The primitives of device.h on the host, and the glue between a kernel and the runtime.
#pragma once

#include "runtime.h"

// GCC instruments no struct that a call takes or returns, so calls are inlined unless a function is recursive.
#define TRIVET_FN inline __attribute__((always_inline))
#ifdef TRIVET_RECURSIVE
#define __device__
#else
#define __device__ __attribute__((always_inline))
#endif
#define TRIVET_LIBRARY __attribute__((visibility("default")))
#define __global__
#define __host__
#define __constant__
#define __managed__
#define __noinline__
#define __launch_bounds__(...)
#define __builtin_amdgcn_wave_barrier() ((void)trivet::ballot(trivet::ACTIVE, false))
#define __trap() trivet::assertion_failed("__trap()")
#define assert(...) ((__VA_ARGS__) ? (void)0 : trivet::assertion_failed(#__VA_ARGS__))
template <class... Values> TRIVET_FN int printf(const char *text, Values... values) {
  return trivet::print(text, values...);
}

namespace trivet {

template <class T> __attribute__((no_sanitize("thread"))) T peek(const T *address) { return *address; }

template <class T, class F> TRIVET_FN T update(T *address, F change, bool compares) {
  before_atomic(address, sizeof(T), compares);
  const T old = peek(address), fresh = change(old);
  finish_atomic(address, &fresh, sizeof(T));
  return old;
}

}  // namespace trivet

#include "device.h"

namespace trivet {

const unsigned LANES = TRIVET_LANES;
#ifdef TRIVET_HIP
const unsigned STATIC_SHARED_LIMIT = 64 << 10;
#else
const unsigned STATIC_SHARED_LIMIT = 48 << 10;
#endif

template <class T> constexpr unsigned ITEM = sizeof(T);
template <class T, size_t N> constexpr unsigned ITEM<T[N]> = ITEM<T>;
template <class T> T &watched(Space space, const char *name, T &variable) {
  return *static_cast<T *>(watch(space, name, &variable, sizeof(T), ITEM<T>));
}
template <class T> T *dynamic(const char *name, T (&)[1]) {
  return static_cast<T *>(watch(DYNAMIC, name, 0, 0, ITEM<T>));
}

// NumPy's name for a type, or for the numbers in a vector of floats. Anything else is "void".
template <class T> const char *numpy_name() {
  using namespace std;
  const char *const whole[2][4] = {{"uint8", "uint16", "uint32", "uint64"}, {"int8", "int16", "int32", "int64"}};
  if constexpr (is_same_v<T, bool>) return "bool";
  else if constexpr (is_integral_v<T> || __is_enum(T)) return whole[T(-1) < T(0)][__builtin_ctz(sizeof(T))];
  else if constexpr (trivet_among<T, float, float2, float3, float4>) return "float32";
  else if constexpr (trivet_among<T, double, double2, double3, double4>) return "float64";
  else if constexpr (trivet_among<T, Small<false>, Pair<false>>) return "float16";
  else return trivet_among<T, Small<true>, Pair<true>> ? "bfloat16" : "void";
}
template <class T> void describe_pointer(const volatile T *) { describe(true, numpy_name<T>(), sizeof(T *)); }
template <class T> struct Parameter { static void show() { describe(false, numpy_name<T>(), sizeof(T)); } };
template <class T> struct Parameter<T *> { static void show() { describe_pointer(static_cast<T *>(nullptr)); } };
template <class... T> void describe_all(void (*)(T...)) { (Parameter<T>::show(), ...); }

template <class... T> void call(void (*kernel)(T...), void *const *arguments) {
  struct Call {  // Braces evaluate from left to right.
    Call(void (*kernel)(T...), T &...values) { kernel(values...); }
  };
  Call{kernel, *static_cast<T *>(*arguments++)...};
}

}  // namespace trivet
