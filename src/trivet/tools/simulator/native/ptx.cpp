// Written from NVIDIA's PTX ISA manual and not from trivet.targets, so that each checks the other's lane layouts.
#include "ptx.h"

#include <string.h>

#include "models.h"

namespace trivet::ptx {
namespace {

// One lane's registers. Element i of A or B is in register i / 2, and in its lower half if i is even.
template <int K> struct Fragments {
  unsigned a[K / 4], b[K / 8];
  float c[4];
  Widen widen;

  float element(const unsigned *registers, int i) const { return widen(registers[i / 2] >> i % 2 * 16); }
};

template <int K> void multiply(void *const *operands, unsigned) {
  float a[16][K], b[K][8], product[16][8] = {};
  for (unsigned lane = 0; lane < WARP; ++lane) {
    const auto &held = *static_cast<Fragments<K> *>(operands[lane]);
    const int group = lane >> 2, pair = lane % 4 * 2;
    for (int i = 0; i < K / 2; ++i)
      a[group + (i & 2 ? 8 : 0)][pair + (i & 1) + (i >= 4 ? 8 : 0)] = held.element(held.a, i);
    for (int i = 0; i < K / 4; ++i) b[pair + (i & 1) + (i >= 2 ? 8 : 0)][group] = held.element(held.b, i);
  }
  for (int m = 0; m < 16; ++m)
    for (int k = 0; k < K; ++k)
      for (int n = 0; n < 8; ++n) product[m][n] += a[m][k] * b[k][n];
  for (unsigned lane = 0; lane < WARP; ++lane) {
    auto &held = *static_cast<Fragments<K> *>(operands[lane]);
    for (int i = 0; i < 4; ++i) held.c[i] += product[(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
  }
}

template <int K> void accumulate(Site site, float &d0, float &d1, float &d2, float &d3, Fragments<K> held) {
  meet_warp(site, multiply<K>, &held);
  d0 = held.c[0], d1 = held.c[1], d2 = held.c[2], d3 = held.c[3];
}

// Lane 8m + r gives the address of row r of matrix m, and every lane gets two elements of each matrix.
template <int count> struct MatrixLoad {
  const unsigned short *row;
  unsigned loaded[count];
};

template <int count, bool transposed> void distribute(void *const *operands, unsigned) {
  auto of_lane = [&](int lane) { return static_cast<MatrixLoad<count> *>(operands[lane]); };
  for (int matrix = 0; matrix < count; ++matrix) {
    auto at = [&](int row, int column) -> unsigned {
      return transposed ? of_lane(8 * matrix + column)->row[row] : of_lane(8 * matrix + row)->row[column];
    };
    for (unsigned lane = 0; lane < WARP; ++lane)
      of_lane(lane)->loaded[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
  }
}

template <bool transposed, class... Registers> void load_matrices(Site site, unsigned row, Registers &...registers) {
  constexpr int count = sizeof...(registers);
  MatrixLoad<count> load = {};
  if (thread_index.x % WARP < 8 * count)
    load.row = reinterpret_cast<unsigned short *>(own_shared(site, row, 16, 16).pointer());
  meet_warp(site, distribute<count, transposed>, &load);
  const unsigned *next = load.loaded;
  ((registers = *next++), ...);
}

struct Copy {
  unsigned char data[16];
  unsigned char *to;
  unsigned bytes, group;
};

constexpr unsigned MAX_COPIES = 2048;

struct Thread {
  unsigned in_flight, committed_groups;
  bool waited, must_wait;
  Copy copies[MAX_COPIES];  // Oldest first.
};

Thread threads[MAX_CLUSTER * MAX_THREADS];

Thread &self() { return threads[thread_in_cluster()]; }

}  // namespace

void meet_warp(Site site, Collective collective, void *operands) {
  if (lanes_present() != WARP) fault("ran %s on %u lanes, where it takes %u", site, lanes_present(), WARP);
  meet_subgroup(site, collective, operands);
}

// A kernel that takes tensor maps has threads with no role, which may end without waiting.
void begin_thread() {
  self().in_flight = self().committed_groups = 0;
  self().waited = false;
  self().must_wait = !launch.kernel->maps;
}

void take_role() { self().must_wait = true; }

void end_thread() {
  if (launch.overlaps && self().must_wait && !self().waited)
    fault("ended without griddepcontrol.wait, though the launch overlaps");
  if (!leave_cluster()) return;
  require_copies_landed();
  require_warpgroups_finished();
}

void wait_for_prerequisites(Site) { self().waited = true; }

void widen(Site, float &d, unsigned short a) { d = from_half(a); }
void narrow(Site, unsigned short &d, float a) { d = to_half(a); }
void narrow_pair(Site, unsigned &d, float upper, float lower) { d = unsigned{to_half(upper)} << 16 | to_half(lower); }
void exp2_ftz(Site, float &d, float a) { d = flush_to_zero(__builtin_exp2f(a)); }
void reciprocal_ftz(Site, float &d, float a) { d = flush_to_zero(1 / flush_to_zero(a)); }

void mma(Site site, Widen widen, float &d0, float &d1, float &d2, float &d3, unsigned a0, unsigned a1, unsigned b0,
         float c0, float c1, float c2, float c3) {
  accumulate<8>(site, d0, d1, d2, d3, {{a0, a1}, {b0}, {c0, c1, c2, c3}, widen});
}

void mma(Site site, Widen widen, float &d0, float &d1, float &d2, float &d3, unsigned a0, unsigned a1, unsigned a2,
         unsigned a3, unsigned b0, unsigned b1, float c0, float c1, float c2, float c3) {
  accumulate<16>(site, d0, d1, d2, d3, {{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}, widen});
}

void ldmatrix(Site site, unsigned &d0, unsigned row) { load_matrices<false>(site, row, d0); }
void ldmatrix(Site site, unsigned &d0, unsigned &d1, unsigned row) { load_matrices<false>(site, row, d0, d1); }
void ldmatrix(Site site, unsigned &d0, unsigned &d1, unsigned &d2, unsigned &d3, unsigned row) {
  load_matrices<false>(site, row, d0, d1, d2, d3);
}

void ldmatrix_trans(Site site, unsigned &d0, unsigned row) { load_matrices<true>(site, row, d0); }
void ldmatrix_trans(Site site, unsigned &d0, unsigned &d1, unsigned row) { load_matrices<true>(site, row, d0, d1); }
void ldmatrix_trans(Site site, unsigned &d0, unsigned &d1, unsigned &d2, unsigned &d3, unsigned row) {
  load_matrices<true>(site, row, d0, d1, d2, d3);
}

// Hardware may write the destination at any time until the wait, so until then it holds poison.
void copy_async(Site site, unsigned to, Address from, unsigned bytes, unsigned from_bytes) {
  if (bytes != 4 && bytes != 8 && bytes != 16) fault("gave a size of %u bytes to %s", bytes, site);
  if (from_bytes > bytes) fault("gave a source size of %u bytes to %s, which copies %u", from_bytes, site, bytes);
  if (from_bytes && from % bytes) fault("gave a misaligned global address to %s", site);
  if (self().in_flight == MAX_COPIES) fault("has over %u copies in flight at %s", MAX_COPIES, site);
  Copy &copy = self().copies[self().in_flight++];
  copy = {{}, own_shared(site, to, bytes, bytes).pointer(), bytes, self().committed_groups};
  // Byte by byte, so that a fault names the first byte that is out of range.
  for (unsigned i = 0; i < from_bytes; ++i) copy.data[i] = reinterpret_cast<const volatile unsigned char *>(from)[i];
  memset(copy.to, POISON, bytes);
}

void commit_group(Site) { ++self().committed_groups; }

void wait_group(Site, unsigned may_remain) {
  Thread &thread = self();
  Copy *copy = thread.copies, *end = copy + thread.in_flight;
  for (; copy != end && copy->group + may_remain < thread.committed_groups; ++copy)
    memcpy(copy->to, copy->data, copy->bytes);
  thread.in_flight = end - copy;
  memmove(thread.copies, copy, thread.in_flight * sizeof(Copy));
}

}  // namespace trivet::ptx
