// The arithmetic that every vendor's instructions share. A half is held as its bits.
#pragma once

namespace trivet {

float from_half(unsigned short half);
unsigned short to_half(float value);  // Rounds to nearest, ties to even.
float flush_to_zero(float x);

}  // namespace trivet
