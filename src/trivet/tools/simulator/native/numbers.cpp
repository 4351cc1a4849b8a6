#include "numbers.h"

#include <string.h>

namespace trivet {

template <class To, class From> static To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

float from_half(unsigned short half) {
  const unsigned sign = (half & 0x8000u) << 16, magnitude = half & 0x7FFFu;
  if (magnitude >= 0x7C00) return bit_cast<float>(sign | 0x7F800000 | magnitude << 13);
  if (magnitude < 0x0400) return bit_cast<float>(sign | bit_cast<unsigned>(magnitude * 0x1p-24f));
  return bit_cast<float>(sign | (magnitude + ((127 - 15) << 10)) << 13);
}

unsigned short to_half(float value) {
  if (value != value) return 0x7FFF;
  const unsigned sign = bit_cast<unsigned>(value) >> 16 & 0x8000;
  const float magnitude = __builtin_fabsf(value);
  if (magnitude >= 65520) return sign | 0x7C00;
  if (magnitude < 0x1p-14f) return sign | static_cast<unsigned>(__builtin_rintf(magnitude * 0x1p24f));
  const unsigned bits = bit_cast<unsigned>(magnitude) - ((127 - 15) << 23);
  return sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
}

float from_bfloat(unsigned short bfloat) { return bit_cast<float>(unsigned{bfloat} << 16); }

unsigned short to_bfloat(float value) {
  if (value != value) return 0x7FFF;
  const unsigned kept = bit_cast<unsigned>(value) >> 16, dropped = bit_cast<unsigned>(value) & 0xFFFF;
  return kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2));
}

float from_fp8(unsigned char code, unsigned fraction_bits, bool fnuz) {
  const int magnitude = code & 0x7F, exponent = magnitude >> fraction_bits, one = 1 << fraction_bits;
  const bool has_infinity = fraction_bits == 2 && !fnuz;
  if (fnuz ? code == 0x80 : magnitude > (has_infinity ? 0x7C : 0x7E)) return __builtin_nanf("");
  const int bias = (64 >> fraction_bits) - !fnuz, fraction = magnitude % one;
  const float finite = __builtin_ldexpf(exponent ? one + fraction : 2 * fraction, exponent - bias - fraction_bits);
  return (code >> 7 ? -1 : 1) * (has_infinity && magnitude == 0x7C ? __builtin_inff() : finite);
}

unsigned char to_fp8(float value, unsigned fraction_bits) {
  if (value != value) return 0x7F;
  const float magnitude = __builtin_fabsf(value);
  unsigned code = 0;
  for (; code < (fraction_bits == 2 ? 0x7B : 0x7E); ++code) {
    const float middle = (from_fp8(code, fraction_bits, false) + from_fp8(code + 1, fraction_bits, false)) / 2;
    if (magnitude < middle || (magnitude == middle && code % 2 == 0)) break;
  }
  return code | (bit_cast<unsigned>(value) >> 24 & 0x80);
}

float flush_to_zero(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

unsigned round_to_tf32(unsigned bits) {
  return (bits & 0x7F800000) == 0x7F800000 ? bits : (bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFu;
}

float from_tf32(unsigned bits) { return bit_cast<float>(bits & ~0x1FFFu); }

float round_toward_zero(double x) {
  const float nearest = x;
  const bool grew = __builtin_fabs(nearest) > __builtin_fabs(x) && __builtin_fabs(x) < 0x1p128;
  return bit_cast<float>(bit_cast<unsigned>(nearest) - grew);
}

}  // namespace trivet
