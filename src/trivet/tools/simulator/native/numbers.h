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

// How a matrix instruction reads its operands, which are packed in words.
struct OperandType {
  unsigned packed;
  float (*read)(unsigned word, unsigned index);
};

inline constexpr OperandType F16 = {2, [](unsigned word, unsigned i) { return from_half(word >> 16 * i); }};
inline constexpr OperandType BF16 = {2, [](unsigned word, unsigned i) { return from_bfloat(word >> 16 * i); }};
inline constexpr OperandType TF32 = {1, [](unsigned word, unsigned) { return from_tf32(word); }};

}  // namespace trivet
