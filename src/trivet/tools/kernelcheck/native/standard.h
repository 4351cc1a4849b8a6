// What kernels use of the C and C++ libraries, for compilers that are given no headers. NVRTC takes this file too.
#pragma once

#ifdef __CUDACC_RTC__  // Some of NVIDIA's headers have declared these already, and as other types.
#define int64_t trivet_int64_t
#define uint64_t trivet_uint64_t
#define intptr_t trivet_intptr_t
#define uintptr_t trivet_uintptr_t
#endif
typedef decltype(sizeof 0) size_t;
typedef long ptrdiff_t, ssize_t, intptr_t, int64_t;
typedef unsigned long uintptr_t, uint64_t, ulong;
typedef int int32_t;
typedef unsigned uint32_t, uint;
typedef short int16_t;
typedef unsigned short uint16_t, ushort;
typedef signed char int8_t;
typedef unsigned char uint8_t;

#ifndef NULL
#define NULL nullptr
#endif
#ifndef INFINITY
#define INFINITY (__builtin_bit_cast(float, 0x7F800000))
#define NAN (__builtin_bit_cast(float, 0x7FC00000))
#endif
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-7f
#define DBL_MAX 1.7976931348623157e+308
#define DBL_MIN 2.2250738585072014e-308
#define DBL_EPSILON 2.2204460492503131e-16
#ifndef INT_MAX
#define CHAR_BIT 8
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX 9223372036854775807l
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615ul
#define LLONG_MAX 9223372036854775807ll
#define LLONG_MIN (-LLONG_MAX - 1)
#define ULLONG_MAX 18446744073709551615ull
#endif
#ifndef INT32_MAX
#define INT8_MAX 127
#define INT8_MIN (-128)
#define UINT8_MAX 255
#define INT16_MAX SHRT_MAX
#define INT16_MIN SHRT_MIN
#define UINT16_MAX USHRT_MAX
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define INT64_MAX LONG_MAX
#define INT64_MIN LONG_MIN
#define UINT64_MAX ULONG_MAX
#define SIZE_MAX ULONG_MAX
#endif
#if !defined(TRIVET_HIP) && !defined(CUDART_ZERO_FP16)  // cuda_fp16.h keeps these from NVRTC.
#define CUDART_ZERO_FP16 __float2half(0)
#define CUDART_ONE_FP16 __float2half(1)
#define CUDART_INF_FP16 __float2half(INFINITY)
#define CUDART_MAX_NORMAL_FP16 __float2half(65504)
#endif
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

namespace std {

using ::int16_t, ::int32_t, ::int64_t, ::int8_t, ::ptrdiff_t, ::size_t;
using ::uint16_t, ::uint32_t, ::uint64_t, ::uint8_t, ::uintptr_t;
using ::abs, ::ceil, ::cos, ::erf, ::exp, ::exp2, ::expm1, ::fabs, ::floor, ::fma, ::fmax, ::fmin, ::fmod, ::isfinite;
using ::isinf, ::isnan, ::log, ::log1p, ::log2, ::max, ::min, ::pow, ::round, ::sin, ::sqrt, ::tan, ::tanh;
using ::acos, ::asin, ::atan, ::atan2, ::cbrt, ::copysign, ::cosh, ::erfc, ::hypot, ::log10, ::rint, ::sinh, ::trunc;
using ::ceilf, ::cosf, ::expf, ::fabsf, ::floorf, ::fmaxf, ::fminf, ::logf, ::powf, ::sinf, ::sqrtf, ::tanhf;

template <class T> __device__ constexpr T clamp(T x, T low, T high) { return x < low ? low : high < x ? high : x; }
template <class T> __device__ void swap(T &a, T &b) {
  const T held = a;
  a = b, b = held;
}

template <class T, T N> struct integral_constant { static constexpr T value = N; };
using true_type = integral_constant<bool, true>;
using false_type = integral_constant<bool, false>;
template <class A, class B> struct is_same : false_type {};
template <class A> struct is_same<A, A> : true_type {};
template <class A, class B> constexpr bool is_same_v = is_same<A, B>::value;
template <class T, class... Of> constexpr bool trivet_among = (is_same_v<T, Of> || ...);
template <class T> constexpr bool is_floating_point_v = trivet_among<T, float, double>;
template <class T> constexpr bool is_integral_v = trivet_among<
    T, bool, char, int8_t, uint8_t, short, ushort, int, uint, long, ulong, long long, unsigned long long>;
template <class T> struct is_floating_point : integral_constant<bool, is_floating_point_v<T>> {};
template <class T> struct is_integral : integral_constant<bool, is_integral_v<T>> {};
template <bool, class A, class B> struct conditional { using type = A; };
template <class A, class B> struct conditional<false, A, B> { using type = B; };
template <bool If, class A, class B> using conditional_t = typename conditional<If, A, B>::type;
template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool If, class T = void> using enable_if_t = typename enable_if<If, T>::type;
template <class T> struct remove_const { using type = T; };
template <class T> struct remove_const<const T> { using type = T; };
template <class T> using remove_const_t = typename remove_const<T>::type;

template <class T> struct numeric_limits {
  static constexpr bool is_integer = is_integral_v<T>, is_signed = T(-1) < T(0);
  __device__ static constexpr T max() {
    if constexpr (is_integer) return T(~0ull >> (64 - 8 * sizeof(T) + is_signed));
    else return sizeof(T) == 4 ? FLT_MAX : DBL_MAX;
  }
  __device__ static constexpr T lowest() { return is_signed ? -max() - is_integer : 0; }
  __device__ static constexpr T min() { return is_integer ? lowest() : T(sizeof(T) == 4 ? FLT_MIN : DBL_MIN); }
  __device__ static constexpr T epsilon() { return T(sizeof(T) == 4 ? FLT_EPSILON : DBL_EPSILON); }
  __device__ static constexpr T infinity() { return is_integer ? T(0) : T(INFINITY); }
  __device__ static constexpr T quiet_NaN() { return is_integer ? T(0) : T(NAN); }
};

}  // namespace std
