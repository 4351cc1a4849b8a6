// The arithmetic that every vendor's instructions share. A half is held as its bits.
#pragma once

namespace trivet {

using ToFloat = float (*)(unsigned short);  // How a matrix instruction reads its operands.

float from_half(unsigned short half);
unsigned short to_half(float value);  // Rounds to nearest, ties to even.
float from_bfloat(unsigned short bfloat);
unsigned short to_bfloat(float value);  // Likewise.
float flush_to_zero(float x);

}  // namespace trivet
