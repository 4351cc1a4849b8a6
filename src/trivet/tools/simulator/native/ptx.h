// Models of PTX instructions. Each takes its site, then the instruction's operands in PTX's order, vectors flattened.
#pragma once

#include "fibers.h"
#include "numbers.h"

namespace trivet::ptx {

// Shared addresses start above zero, as they can on hardware, so that a bare offset is not taken for one.
constexpr unsigned SHARED_BASE = 1024;
// Each workgroup of a cluster has a window of addresses, so its rank is in their high bits.
constexpr unsigned SHARED_WINDOW = 1 << 24;

using Address = unsigned long long;

// These run before and after every thread.
void begin_thread();
void end_thread();

inline void cvt_f32_f16(Site, float &d, unsigned short a) { d = from_half(a); }
inline void cvt_f16_f32(Site, unsigned short &d, float a) { d = to_half(a); }
inline void cvt_bf16_f32(Site, unsigned short &d, float a) { d = to_bfloat(a); }
inline void cvt_f16x2_f32(Site, unsigned &d, float a, float b) { d = unsigned{to_half(a)} << 16 | to_half(b); }
void cvt_rni_s32_f32(Site, int &d, float a);
void cvt_rni_sat_u8_f32(Site, int &d, float a);
void cvt_pack_sat(Site, int least, unsigned &d, int a, int b, unsigned c);  // `least` is that of the 8-bit type.
inline void cvt_fp8x2_f32(Site, unsigned fraction_bits, unsigned short &d, float a, float b) {
  d = to_fp8(a, fraction_bits) << 8 | to_fp8(b, fraction_bits);
}
inline void cvt_f16x2_fp8x2(Site, unsigned fraction_bits, unsigned &d, unsigned short a) {
  d = unsigned{to_half(from_fp8(a >> 8, fraction_bits, false))} << 16 | to_half(from_fp8(a, fraction_bits, false));
}
void prmt(Site, unsigned &d, unsigned a, unsigned b, unsigned selectors);
inline void add_rn(Site, float &d, float a, float b) { d = a + b; }
inline void mov_halves(Site, unsigned &d, unsigned short low, unsigned short high) { d = unsigned{high} << 16 | low; }
inline void fma_f16x2(Site, unsigned &d, unsigned a, unsigned b, unsigned c) {
  const auto part = [=](int i) { return to_half(double{F16.read(a, i)} * F16.read(b, i) + F16.read(c, i)); };
  d = unsigned{part(1)} << 16 | part(0);
}
inline void add_f16x2(Site site, unsigned &d, unsigned a, unsigned b) { fma_f16x2(site, d, a, 0x3C003C00, b); }
inline void fma_bf16x2(Site, unsigned &d, unsigned a, unsigned b, unsigned c) {
  const auto part = [=](int i) { return to_bfloat(double{BF16.read(a, i)} * BF16.read(b, i) + BF16.read(c, i)); };
  d = unsigned{part(1)} << 16 | part(0);
}
// Bit 4a + 2b + c of the table is the result for those bits of the operands.
inline void lop3(Site, unsigned &d, unsigned a, unsigned b, unsigned c, unsigned table) {
  d = 0;
  for (unsigned i = 0; i < 8; ++i) d |= table >> i & 1 ? (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) : 0;
}
inline void ex2_ftz(Site, float &d, float a) { d = flush_to_zero(__builtin_exp2f(a)); }
inline void rcp_ftz(Site, float &d, float a) { d = flush_to_zero(1 / flush_to_zero(a)); }
inline void max_nan(Site, float &d, float a, float b) { d = a < b || b != b ? b : a; }
inline void min_nan(Site, float &d, float a, float b) { d = b < a || b != b ? b : a; }

// An mma of m8n8 or m16n8, with 16 or 32 bytes of K. Its operands are the registers of D, A, B and C.
void multiply_fragments(Site, OperandTypes, unsigned rows, unsigned chunks, const unsigned *operands, unsigned *sums);
template <unsigned rows, unsigned chunks, class... Operands>
void mma(Site site, OperandTypes types, Operands &&...operands) {
  constexpr unsigned sums = rows / 4, count = sizeof...(operands);
  void *const places[] = {const_cast<void *>(static_cast<const void *>(&operands))...};
  unsigned words[count];
  for (unsigned i = sums; i < count; ++i) __builtin_memcpy(words + i, places[i], 4);
  multiply_fragments(site, types, rows, chunks, words + sums, words + count - sums);
  for (unsigned i = 0; i < sums; ++i) __builtin_memcpy(places[i], words + count - sums + i, 4);
}

// The destinations come last here, since there may be one, two or four.
void load_matrices(Site, bool transposed, unsigned row, int count, unsigned *const *destinations);
template <class... Registers> void ldmatrix(Site site, bool transposed, unsigned row, Registers &...registers) {
  unsigned *const destinations[] = {&registers...};
  load_matrices(site, transposed, row, sizeof...(registers), destinations);
}

void cp_async(Site, unsigned to, Address from, unsigned bytes, unsigned from_bytes);
inline void cp_async(Site site, unsigned to, Address from, unsigned bytes) { cp_async(site, to, from, bytes, bytes); }
void cp_async_commit_group(Site);
void cp_async_wait_group(Site, unsigned pending);

void griddepcontrol_wait(Site);
inline void griddepcontrol_launch_dependents(Site) {}
inline void prefetch(Site, Address) {}

}  // namespace trivet::ptx
