// Written from the instructions' published layouts and not from trivet.targets, so that each checks the other.
#include "amdgcn.h"

#include <string.h>

namespace trivet::amdgcn {
namespace {

// Lane l holds row l % 16 of A, and column l % 16 of B and of C. `g` is l / 16, and `i` numbers its accumulators.
// The `PARTS` groups of 16 lanes each hold a part of K, in order. If there is one part, every group has a copy of it.
struct Cdna {
  static constexpr int LANES = 64, PARTS = 4, ACCUMULATORS = 4;
  static int row(int g, int i) { return 4 * g + i; }
};

struct Rdna3 {
  static constexpr int LANES = 32, PARTS = 1, ACCUMULATORS = 8;
  static int row(int g, int i) { return 2 * i + g; }
};

struct Rdna4 {
  static constexpr int LANES = 32, PARTS = 2, ACCUMULATORS = 8;
  static int row(int g, int i) { return 8 * g + i; }
};

struct Registers {
  Site site;
  OperandTypes types;
  int words;
  const unsigned *a, *b;
  void *c;
};

template <class Family> void multiply(void *const *operands, unsigned) {
  auto of_lane = [&](int lane) -> Registers & { return *static_cast<Registers *>(operands[lane]); };
  const OperandTypes types = of_lane(0).types;
  const int words = of_lane(0).words, packed = types.a.packed;
  float a[16][32], b[32][16], product[16][16] = {};  // A float holds a sum of 32 products of bytes exactly.
  for (int lane = 0; lane < Family::LANES; ++lane) {
    const Registers &own = of_lane(lane), &first_half = of_lane(lane % 16);
    if (Family::PARTS == 1 && (memcmp(own.a, first_half.a, 4 * words) || memcmp(own.b, first_half.b, 4 * words)))
      fault("ran %s with operands that differ between lanes %d and %d", own.site, lane % 16, lane);
    for (int i = 0; i < words; ++i)
      for (int e = 0; e < packed; ++e) {
        const int k = (lane / 16 % Family::PARTS * words + i) * packed + e;
        a[lane % 16][k] = types.a.read(own.a[i], e);
        b[k][lane % 16] = types.b.read(own.b[i], e);
      }
  }
  for (int m = 0; m < 16; ++m)
    for (int k = 0; k < Family::PARTS * words * packed; ++k)
      for (int n = 0; n < 16; ++n) product[m][n] += a[m][k] * b[k][n];
  for (int lane = 0; lane < Family::LANES; ++lane)
    for (int i = 0; i < Family::ACCUMULATORS; ++i) {
      const float term = product[Family::row(lane / 16, i)][lane % 16];
      if (types.a.is_integer) static_cast<unsigned *>(of_lane(lane).c)[i] += static_cast<int>(term);
      else static_cast<float *>(of_lane(lane).c)[i] += term;
    }
}

template <class Family>
void accumulate(Site site, OperandTypes types, int words, const void *a, const void *b, void *c) {
  if (lanes_present() != Family::LANES)
    fault("ran %s on %u lanes, where it takes %d", site, lanes_present(), Family::LANES);
  Registers own = {site, types, words, static_cast<const unsigned *>(a), static_cast<const unsigned *>(b), c};
  converge_subgroup(site, multiply<Family>, &own);
}

enum Scope { NONE, WAVEFRONT, WORKGROUP };
Scope released;  // By the running thread. No other thread runs between a thread's fence and its barrier.

void require_release(Scope scope, Site site) {
  const Scope found = released;
  released = NONE;
  if (found < scope) fault("reached %s without a release fence of that scope", site);
}

}  // namespace

const MatrixInstruction mfma = accumulate<Cdna>, wmma_rdna3 = accumulate<Rdna3>, wmma_rdna4 = accumulate<Rdna4>;

int sdot4(int a, int b, int c, bool clamp) {
  if (clamp) fault("asked v_dot4_i32_i8 to clamp, of which there is no model");
  for (int i = 0; i < 4; ++i) c += static_cast<int>(S8.read(a, i) * S8.read(b, i));
  return c;
}

// The pattern holds three masks of five bits, for and, or and xor. They act within each group of 32 lanes.
int ds_swizzle(Site site, int value, unsigned pattern) {
  if (pattern >> 15) fault("gave %s the pattern %#x, of which there is no model", site, pattern);
  const unsigned lane = thread_index.x % launch.subgroup;
  return shuffle(site, value, (lane & 32) | (((lane & pattern) | pattern >> 5) ^ pattern >> 10) % 32);
}

int ds_bpermute(Site site, unsigned address, int value) { return shuffle(site, value, address / 4); }

void fence(int order, const char *scope) {
  released = order == __ATOMIC_ACQUIRE ? NONE : strcmp(scope, "wavefront") ? WORKGROUP : WAVEFRONT;
}

void s_barrier(Site site) {
  require_release(WORKGROUP, site);
  workgroup_barrier(site);
}

void wave_barrier(Site site) {
  require_release(WAVEFRONT, site);
  converge_subgroup(site);
}

}  // namespace trivet::amdgcn
