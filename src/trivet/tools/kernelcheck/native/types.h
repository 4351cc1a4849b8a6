// The vectors and 16-bit floats of CUDA and HIP, with the alignment that a GPU demands of them.
#pragma once

#define TRIVET_VECTORS(name, T)                                                     \
  struct name##1 { T x; };                                                          \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                \
  struct name##3 { T x, y, z; };                                                    \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };     \
  TRIVET_FN name##2 make_##name##2(T x, T y) { return {x, y}; }                     \
  TRIVET_FN name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }             \
  TRIVET_FN name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
TRIVET_VECTORS(char, signed char) TRIVET_VECTORS(uchar, unsigned char) TRIVET_VECTORS(short, short)
TRIVET_VECTORS(ushort, unsigned short) TRIVET_VECTORS(int, int) TRIVET_VECTORS(uint, unsigned)
TRIVET_VECTORS(long, long) TRIVET_VECTORS(ulong, unsigned long) TRIVET_VECTORS(longlong, long long)
TRIVET_VECTORS(ulonglong, unsigned long long) TRIVET_VECTORS(float, float) TRIVET_VECTORS(double, double)

namespace trivet {

template <bool BRAIN> struct Small {
  unsigned short bits;

  Small() = default;
  template <class T, class = decltype(float(T()))>
  TRIVET_FN Small(T value) : bits(BRAIN ? to_bfloat(float(value)) : to_half(float(value))) {}
  TRIVET_FN operator float() const volatile { return BRAIN ? from_bfloat(bits) : from_half(bits); }
  template <class T> TRIVET_FN void operator=(const T &value) volatile { bits = Small(float(value)).bits; }
};

template <bool BRAIN> struct alignas(4) Pair {
  Small<BRAIN> x, y;

  Pair() = default;
  TRIVET_FN Pair(Small<BRAIN> x, Small<BRAIN> y) : x(x), y(y) {}
};

// `name` takes either type, and `name2` pairs of them.
#define TRIVET_SMALL template <bool B> TRIVET_FN
#define TRIVET_SMALL_BINARY(name, name2, value)                                                               \
  TRIVET_SMALL Small<B> name(Small<B> first, Same<Small<B>> second) { float a = first, b = second; return value; } \
  TRIVET_SMALL Pair<B> name2(Pair<B> a, Pair<B> b) { return {name(a.x, b.x), name(a.y, b.y)}; }
#define TRIVET_SMALL_UNARY(name, name2, value)                                   \
  TRIVET_SMALL Small<B> name(Small<B> given) { float a = given; return value; }  \
  TRIVET_SMALL Pair<B> name2(Pair<B> a) { return {name(a.x), name(a.y)}; }
#define TRIVET_SMALL_OPERATOR(name, op)                                                        \
  TRIVET_SMALL_BINARY(name, name##2, a op b) TRIVET_SMALL_BINARY(name##_rn, name##2_rn, a op b) \
  TRIVET_SMALL Small<B> operator op(Small<B> a, Small<B> b) { return name(a, b); }             \
  TRIVET_SMALL Pair<B> operator op(Pair<B> a, Pair<B> b) { return name##2(a, b); }             \
  TRIVET_SMALL Small<B> &operator op##=(Small<B> &a, Same<Small<B>> b) { return a = a op b; }  \
  TRIVET_SMALL Pair<B> &operator op##=(Pair<B> &a, Pair<B> b) { return a = a op b; }
#define TRIVET_SMALL_TEST(name, op)                                                          \
  TRIVET_SMALL bool name(Small<B> a, Same<Small<B>> b) { return float(a) op float(b); }      \
  TRIVET_SMALL Pair<B> name##2(Pair<B> a, Pair<B> b) { return {name(a.x, b.x), name(a.y, b.y)}; }
#define TRIVET_SMALL_MATH(name) TRIVET_SMALL_UNARY(h##name, h2##name, name##f(a))
TRIVET_SMALL_OPERATOR(__hadd, +) TRIVET_SMALL_OPERATOR(__hsub, -) TRIVET_SMALL_OPERATOR(__hmul, *)
TRIVET_SMALL_OPERATOR(__hdiv, /)
TRIVET_SMALL_BINARY(__hmax, __hmax2, fmaxf(a, b)) TRIVET_SMALL_BINARY(__hmin, __hmin2, fminf(a, b))
TRIVET_SMALL_UNARY(__hneg, __hneg2, -a) TRIVET_SMALL_UNARY(__habs, __habs2, fabsf(a))
TRIVET_SMALL_UNARY(hrcp, h2rcp, 1 / a)
TRIVET_SMALL_TEST(__heq, ==) TRIVET_SMALL_TEST(__hne, !=) TRIVET_SMALL_TEST(__hlt, <) TRIVET_SMALL_TEST(__hle, <=)
TRIVET_SMALL_TEST(__hgt, >) TRIVET_SMALL_TEST(__hge, >=)
TRIVET_SMALL_MATH(sqrt) TRIVET_SMALL_MATH(rsqrt) TRIVET_SMALL_MATH(exp) TRIVET_SMALL_MATH(exp2) TRIVET_SMALL_MATH(log)
TRIVET_SMALL_MATH(log2) TRIVET_SMALL_MATH(sin) TRIVET_SMALL_MATH(cos) TRIVET_SMALL_MATH(tanh) TRIVET_SMALL_MATH(floor)
TRIVET_SMALL_MATH(ceil) TRIVET_SMALL_MATH(rint) TRIVET_SMALL_MATH(trunc)

TRIVET_SMALL Small<B> operator-(Small<B> a) { return __hneg(a); }
TRIVET_SMALL Pair<B> operator-(Pair<B> a) { return __hneg2(a); }
TRIVET_SMALL Pair<B> __h2div(Pair<B> a, Pair<B> b) { return a / b; }
TRIVET_SMALL Small<B> __hfma(Small<B> a, Same<Small<B>> b, Same<Small<B>> c) { return fmaf(a, b, c); }
TRIVET_SMALL Pair<B> __hfma2(Pair<B> a, Pair<B> b, Pair<B> c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
TRIVET_SMALL bool __hisnan(Small<B> a) { return isnan(float(a)); }
TRIVET_SMALL int __hisinf(Small<B> a) { return isinf(float(a)) ? (a > 0 ? 1 : -1) : 0; }
TRIVET_SMALL float __low2float(Pair<B> a) { return a.x; }
TRIVET_SMALL float __high2float(Pair<B> a) { return a.y; }
TRIVET_SMALL Pair<B> __lowhigh2highlow(Pair<B> a) { return {a.y, a.x}; }

}  // namespace trivet

using __half = trivet::Small<false>;
using __half2 = trivet::Pair<false>;
using half = __half;
using half2 = __half2;
#ifdef TRIVET_HIP
using __hip_bfloat16 = trivet::Small<true>;
using __hip_bfloat162 = trivet::Pair<true>;
#else
using __nv_bfloat16 = trivet::Small<true>;
using __nv_bfloat162 = trivet::Pair<true>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
#endif

#define TRIVET_SMALL_CONVERSIONS(name, One, Two)                                     \
  TRIVET_OF_X(One, __float2##name, float, x)                                         \
  TRIVET_OF_X(One, __float2##name##_rn, float, x)                                    \
  TRIVET_OF_X(One, __double2##name, double, x)                                       \
  TRIVET_OF_X(One, __int2##name##_rn, int, x)                                        \
  TRIVET_OF_X(float, __##name##2float, One, x)                                       \
  TRIVET_OF_X(int, __##name##2int_rn, One, __float2int_rn(x))                        \
  TRIVET_OF_X(int, __##name##2int_rz, One, __float2int_rz(x))                        \
  TRIVET_OF_X(One, __low2##name, Two, x.x)                                           \
  TRIVET_OF_X(One, __high2##name, Two, x.y)                                          \
  TRIVET_OF_X(Two, __float2##name##2_rn, float, Two(x, x))                           \
  TRIVET_OF_X(Two, __##name##2##name##2, One, Two(x, x))                             \
  TRIVET_OF_X(Two, __float22##name##2_rn, float2, Two(x.x, x.y))                     \
  TRIVET_OF_X(float2, __##name##22float2, Two, make_float2(x.x, x.y))                \
  TRIVET_OF_XY(Two, __floats2##name##2_rn, float, Two(x, y))                         \
  TRIVET_OF_XY(Two, __halves2##name##2, One, Two(x, y))                              \
  TRIVET_OF_XY(Two, make_##name##2, One, Two(x, y))                                  \
  TRIVET_BITS(name, One, ushort, unsigned short) TRIVET_BITS(name, One, short, short)
TRIVET_SMALL_CONVERSIONS(half, half, half2)
TRIVET_SMALL_CONVERSIONS(bfloat16, trivet::Small<true>, trivet::Pair<true>)
