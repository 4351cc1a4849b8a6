// The mathematical functions and intrinsics of CUDA and HIP. Templates give way to a kernel's own overloads.
#pragma once

namespace trivet {

template <class To, class From> TRIVET_FN To bit_cast(From from) { return __builtin_bit_cast(To, from); }
template <class T> struct Exactly { using type = T; };
template <class T> using Same = typename Exactly<T>::type;  // It takes no part in deduction.

// A GPU's conversions saturate.
template <class T> TRIVET_FN T saturate(double x) {
  constexpr T most = T(~0ull >> (64 - 8 * sizeof(T) + (T(-1) < 0))), least = ~most;
  return x != x ? 0 : x >= double(most) ? most : x <= double(least) ? least : T(x);
}

}  // namespace trivet

#define TRIVET_UNARY(name)                                  \
  extern "C" TRIVET_LIBRARY float name##f(float);           \
  extern "C" TRIVET_LIBRARY double name(double);            \
  TRIVET_FN float name(float x) { return name##f(x); }      \
  template <class T, class = decltype(T() % 1)> TRIVET_FN double name(T x) { return name(double(x)); }
#define TRIVET_BINARY(name)                                          \
  extern "C" TRIVET_LIBRARY float name##f(float, float);             \
  extern "C" TRIVET_LIBRARY double name(double, double);             \
  template <class A, class B> TRIVET_FN auto name(A a, B b) {        \
    if constexpr (sizeof(a + b) <= 4 && A(0.5) != A(0)) return name##f(a, b); \
    else return name(double(a), double(b));                          \
  }
TRIVET_UNARY(sqrt) TRIVET_UNARY(cbrt) TRIVET_UNARY(fabs) TRIVET_UNARY(exp) TRIVET_UNARY(exp2) TRIVET_UNARY(exp10)
TRIVET_UNARY(expm1) TRIVET_UNARY(log) TRIVET_UNARY(log2) TRIVET_UNARY(log10) TRIVET_UNARY(log1p) TRIVET_UNARY(sin)
TRIVET_UNARY(cos) TRIVET_UNARY(tan) TRIVET_UNARY(asin) TRIVET_UNARY(acos) TRIVET_UNARY(atan) TRIVET_UNARY(sinh)
TRIVET_UNARY(cosh) TRIVET_UNARY(tanh) TRIVET_UNARY(asinh) TRIVET_UNARY(acosh) TRIVET_UNARY(atanh) TRIVET_UNARY(erf)
TRIVET_UNARY(erfc) TRIVET_UNARY(lgamma) TRIVET_UNARY(tgamma) TRIVET_UNARY(floor) TRIVET_UNARY(ceil)
TRIVET_UNARY(trunc) TRIVET_UNARY(round) TRIVET_UNARY(rint) TRIVET_UNARY(nearbyint)
TRIVET_BINARY(pow) TRIVET_BINARY(fmod) TRIVET_BINARY(fmin) TRIVET_BINARY(fmax) TRIVET_BINARY(fdim)
TRIVET_BINARY(atan2) TRIVET_BINARY(hypot) TRIVET_BINARY(copysign) TRIVET_BINARY(remainder) TRIVET_BINARY(nextafter)

extern "C" {
TRIVET_LIBRARY float fmaf(float, float, float), ldexpf(float, int), scalbnf(float, int), frexpf(float, int *);
TRIVET_LIBRARY double fma(double, double, double), ldexp(double, int), scalbn(double, int), frexp(double, int *);
TRIVET_LIBRARY float modff(float, float *);
TRIVET_LIBRARY long lrintf(float), lroundf(float), lrint(double), lround(double);
TRIVET_LIBRARY long long llrintf(float), llroundf(float), llrint(double), llround(double);
}
TRIVET_FN float fma(float a, float b, float c) { return fmaf(a, b, c); }

// If one of two numbers is NaN, the result is the other.
template <class A, class B> TRIVET_FN constexpr auto min(A a, B b) -> decltype(a + b) {
  return a < b || b != b ? decltype(a + b)(a) : decltype(a + b)(b);
}
template <class A, class B> TRIVET_FN constexpr auto max(A a, B b) -> decltype(a + b) {
  return a > b || b != b ? decltype(a + b)(a) : decltype(a + b)(b);
}
template <class T> TRIVET_FN constexpr T abs(T x) { return x <= T(0) ? T(T(0) - x) : x; }
template <class T> TRIVET_FN bool isnan(T x) { return x != x; }
template <class T> TRIVET_FN bool isinf(T x) { return __builtin_isinf(double(x)); }
template <class T> TRIVET_FN bool isfinite(T x) { return __builtin_isfinite(double(x)); }
template <class T> TRIVET_FN bool signbit(T x) { return __builtin_signbit(double(x)); }
template <class T> TRIVET_FN auto rsqrt(T x) { return 1 / sqrt(x); }
template <class T> TRIVET_FN void sincos(trivet::Same<T> x, T *s, T *c) { *s = sin(x), *c = cos(x); }
TRIVET_FN void sincosf(float x, float *s, float *c) { sincos(x, s, c); }
TRIVET_FN void __sincosf(float x, float *s, float *c) { sincos(x, s, c); }

TRIVET_FN float norm3df(float a, float b, float c) { return hypotf(hypotf(a, b), c); }
TRIVET_FN float rnorm3df(float a, float b, float c) { return 1 / norm3df(a, b, c); }

#define TRIVET_OF_X(Result, name, T, value) TRIVET_FN Result name(T x) { return value; }
#define TRIVET_OF_XY(Result, name, T, value) TRIVET_FN Result name(T x, T y) { return value; }
TRIVET_OF_X(float, rsqrtf, float, 1 / sqrtf(x))
TRIVET_OF_X(float, sinpif, float, sin(x * 3.141592653589793))
TRIVET_OF_X(float, cospif, float, cos(x * 3.141592653589793))
TRIVET_OF_X(float, normcdff, float, erfc(x * -0.7071067811865476) / 2)
TRIVET_OF_X(double, normcdf, double, erfc(x * -0.7071067811865476) / 2)
TRIVET_OF_X(float, __saturatef, float, fminf(fmaxf(x, 0), 1))
TRIVET_OF_X(float, __frcp_rn, float, 1 / x)
TRIVET_OF_X(float, __fsqrt_rn, float, sqrtf(x))
TRIVET_OF_X(float, __frsqrt_rn, float, rsqrtf(x))
#define TRIVET_FAST(name) TRIVET_OF_X(float, __##name, float, name(x))
TRIVET_FAST(expf) TRIVET_FAST(exp10f) TRIVET_FAST(logf) TRIVET_FAST(log2f) TRIVET_FAST(log10f)
TRIVET_FAST(sinf) TRIVET_FAST(cosf) TRIVET_FAST(tanf) TRIVET_FAST(tanhf)
TRIVET_OF_XY(float, __powf, float, powf(x, y))
TRIVET_OF_XY(float, __fdividef, float, x / y)
TRIVET_OF_XY(float, fdividef, float, x / y)
#define TRIVET_ROUNDED(name, op) \
  TRIVET_OF_XY(float, __f##name##_rn, float, x op y) TRIVET_OF_XY(double, __d##name##_rn, double, x op y)
TRIVET_ROUNDED(add, +) TRIVET_ROUNDED(sub, -) TRIVET_ROUNDED(mul, *) TRIVET_ROUNDED(div, /)
TRIVET_FN float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
TRIVET_FN double __fma_rn(double a, double b, double c) { return fma(a, b, c); }

#define TRIVET_CONVERSIONS(real, Real, whole, Whole)                                 \
  TRIVET_OF_X(Whole, __##real##2##whole##_rn, Real, trivet::saturate<Whole>(rint(x)))  \
  TRIVET_OF_X(Whole, __##real##2##whole##_rd, Real, trivet::saturate<Whole>(floor(x))) \
  TRIVET_OF_X(Whole, __##real##2##whole##_ru, Real, trivet::saturate<Whole>(ceil(x)))  \
  TRIVET_OF_X(Whole, __##real##2##whole##_rz, Real, trivet::saturate<Whole>(x))        \
  TRIVET_OF_X(Real, __##whole##2##real##_rn, Whole, x)
TRIVET_CONVERSIONS(float, float, int, int) TRIVET_CONVERSIONS(float, float, uint, unsigned)
TRIVET_CONVERSIONS(float, float, ll, long long) TRIVET_CONVERSIONS(double, double, int, int)
TRIVET_OF_X(float, __double2float_rn, double, x)
#define TRIVET_BITS(a, A, b, B) \
  TRIVET_OF_X(B, __##a##_as_##b, A, trivet::bit_cast<B>(x)) TRIVET_OF_X(A, __##b##_as_##a, B, trivet::bit_cast<A>(x))
TRIVET_BITS(float, float, int, int) TRIVET_BITS(float, float, uint, unsigned)
TRIVET_BITS(double, double, longlong, long long)

TRIVET_OF_X(long, labs, long, abs(x))
TRIVET_OF_X(long long, llabs, long long, abs(x))
TRIVET_OF_X(int, __popc, unsigned, __builtin_popcount(x))
TRIVET_OF_X(int, __popcll, trivet::Bits, __builtin_popcountll(x))
TRIVET_OF_X(int, __ffs, int, __builtin_ffs(x))
TRIVET_OF_X(int, __ffsll, long long, __builtin_ffsll(x))
TRIVET_OF_X(int, __clz, int, x ? __builtin_clz(x) : 32)
TRIVET_OF_X(int, __clzll, long long, x ? __builtin_clzll(x) : 64)
TRIVET_OF_XY(unsigned, umin, unsigned, min(x, y))
TRIVET_OF_XY(unsigned, umax, unsigned, max(x, y))
TRIVET_OF_XY(int, __mul24, int, (x << 8 >> 8) * (y << 8 >> 8))
TRIVET_OF_XY(unsigned, __umul24, unsigned, (x << 8 >> 8) * (y << 8 >> 8))
TRIVET_OF_XY(int, __mulhi, int, 1ll * x * y >> 32)
TRIVET_OF_XY(unsigned, __umulhi, unsigned, 1ull * x * y >> 32)
TRIVET_OF_XY(trivet::Bits, __umul64hi, trivet::Bits, __uint128_t(x) * y >> 64)
TRIVET_FN unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}
TRIVET_FN unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  const trivet::Bits both = trivet::Bits(high) << 32 | low;
  unsigned picked = 0;
  for (int byte = 0; byte < 4; ++byte) picked |= (both >> 8 * (picks >> 4 * byte & 7) & 255) << 8 * byte;
  return picked;
}
#ifndef TRIVET_HIP
TRIVET_FN int __dp4a(int a, int b, int sum) {
  for (int bit = 0; bit < 32; bit += 8) sum += (signed char)(a >> bit) * (signed char)(b >> bit);
  return sum;
}
#endif
