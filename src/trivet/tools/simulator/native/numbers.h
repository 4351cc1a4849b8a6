// The arithmetic that every vendor's instructions share. A half is held as its bits.
#pragma once

namespace trivet {

float from_half(unsigned short half);
unsigned short to_half(float value);  // Rounds to nearest, ties to even.
float from_bfloat(unsigned short bfloat);
unsigned short to_bfloat(float value);  // Likewise.
float flush_to_zero(float x);
unsigned round_to_tf32(unsigned bits);  // To nearest, ties to even.
float from_tf32(unsigned bits);         // It ignores the low 13 bits.
float round_toward_zero(double x);      // It overflows to infinity all the same, as a matrix unit does.

// An 8-bit float. `fnuz` is the kind with no infinity and no negative zero, and an exponent bias that is one more.
float from_fp8(unsigned char code, unsigned fraction_bits, bool fnuz);
unsigned char to_fp8(float value, unsigned fraction_bits);  // To nearest, ties to even, saturating at the finite range.

// How a matrix instruction reads its operands, which are packed in words.
struct OperandType {
  unsigned packed;
  float (*read)(unsigned word, unsigned index);
  bool is_integer = false;  // If so, the sums are int32, and wrap around.
};

struct OperandTypes {
  OperandType a, b;
};

inline constexpr OperandType F16 = {2, [](unsigned word, unsigned i) { return from_half(word >> 16 * i); }};
inline constexpr OperandType BF16 = {2, [](unsigned word, unsigned i) { return from_bfloat(word >> 16 * i); }};
inline constexpr OperandType TF32 = {1, [](unsigned word, unsigned) { return from_tf32(word); }};

template <class Byte> float read_byte(unsigned word, unsigned i) { return static_cast<Byte>(word >> 8 * i); }
template <unsigned fraction_bits, bool fnuz> float read_fp8(unsigned word, unsigned i) {
  return from_fp8(word >> 8 * i, fraction_bits, fnuz);
}

inline constexpr OperandType S8 = {4, read_byte<signed char>, true}, U8 = {4, read_byte<unsigned char>, true};
inline constexpr OperandType E4M3 = {4, read_fp8<3, false>}, E5M2 = {4, read_fp8<2, false>};
inline constexpr OperandType E4M3FNUZ = {4, read_fp8<3, true>}, E5M2FNUZ = {4, read_fp8<2, true>};

}  // namespace trivet
