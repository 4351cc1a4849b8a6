// Written from NVIDIA's PTX ISA manual and not from trivet.targets, so that each checks the other's lane layouts.
#include "ptx.h"

#include <string.h>

#include "models.h"

namespace trivet::ptx {
namespace {

// One lane's registers. Each of A's and B's is one word of a row of 16 bytes along K, which four lanes share.
struct Fragments {
  OperandTypes types;
  unsigned rows, chunks;
  const unsigned *a, *b;
  unsigned *c;
};

void multiply(void *const *operands, unsigned) {
  auto of_lane = [&](int lane) -> Fragments & { return *static_cast<Fragments *>(operands[lane]); };
  const OperandTypes types = of_lane(0).types;
  const unsigned rows = of_lane(0).rows, chunks = of_lane(0).chunks, packed = types.a.packed;
  double a[16][32], b[32][8], product[16][8] = {};
  for (unsigned lane = 0; lane < WARP; ++lane)
    for (unsigned chunk = 0; chunk < chunks; ++chunk)
      for (unsigned i = 0; i < packed; ++i) {
        const unsigned k = (4 * chunk + lane % 4) * packed + i;
        for (unsigned half = 0; half < rows / 8; ++half)
          a[lane / 4 + 8 * half][k] = types.a.read(of_lane(lane).a[rows / 8 * chunk + half], i);
        b[k][lane / 4] = types.b.read(of_lane(lane).b[chunk], i);
      }
  for (unsigned m = 0; m < rows; ++m)
    for (unsigned k = 0; k < 4 * chunks * packed; ++k)
      for (int n = 0; n < 8; ++n) product[m][n] += a[m][k] * b[k][n];
  for (unsigned lane = 0; lane < WARP; ++lane)
    for (unsigned i = 0; i < rows / 4; ++i)
      add_products(types.a, of_lane(lane).c + i, product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
}

// Lane 8m + r gives the address of row r of matrix m, and every lane gets two elements of each matrix.
struct MatrixLoad {
  bool transposed;
  int count;
  unsigned *const *destinations;
  const unsigned short *row;
};

void distribute(void *const *operands, unsigned) {
  auto of_lane = [&](int lane) { return static_cast<MatrixLoad *>(operands[lane]); };
  const bool transposed = of_lane(0)->transposed;
  for (int matrix = 0; matrix < of_lane(0)->count; ++matrix) {
    auto at = [&](int row, int column) -> unsigned {
      return transposed ? of_lane(8 * matrix + column)->row[row] : of_lane(8 * matrix + row)->row[column];
    };
    for (unsigned lane = 0; lane < WARP; ++lane)
      *of_lane(lane)->destinations[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
  }
}

struct AsyncCopy {
  unsigned char data[16];
  unsigned char *to;
  unsigned bytes, group;
};

constexpr unsigned MAX_COPIES = 2048;

struct Thread {
  unsigned in_flight, committed_groups;
  bool waited, must_wait;
  AsyncCopy copies[MAX_COPIES];  // Oldest first.
};

Thread threads[MAX_CLUSTER * MAX_THREADS];

Thread &self() { return threads[thread_in_cluster()]; }

}  // namespace

void converge_warp(Site site, Collective collective, void *operands) {
  if (lanes_present() != WARP) fault("ran %s on %u lanes, where it takes %u", site, lanes_present(), WARP);
  converge_subgroup(site, collective, operands);
}

// A kernel that takes tensor maps is warp-specialised. Its idle threads may end without griddepcontrol.wait.
void begin_thread() {
  self().in_flight = self().committed_groups = 0;
  self().waited = false;
  self().must_wait = !launch.kernel->maps;
}

void require_grid_dependency_wait() { self().must_wait = true; }

void end_thread() {
  if (launch.dependent_launch && self().must_wait && !self().waited)
    fault("ended without griddepcontrol.wait, in a dependent launch");
  if (!leave_cluster()) return;
  require_copies_landed();
  require_warpgroups_finished();
}

void griddepcontrol_wait(Site) { self().waited = true; }

void cvt_rni_s32_f32(Site, int &d, float a) {
  d = a != a ? 0 : a >= 0x1p31f ? 0x7FFFFFFF : a <= -0x1p31f ? -0x7FFFFFFF - 1 : static_cast<int>(__builtin_rintf(a));
}

void cvt_rni_sat_u8_f32(Site site, int &d, float a) {
  cvt_rni_s32_f32(site, d, a);
  d = d < 0 ? 0 : d > 255 ? 255 : d;
}

void cvt_pack_sat(Site, int least, unsigned &d, int a, int b, unsigned c) {
  auto saturated = [=](int x) -> unsigned char { return x < least ? least : x > least + 255 ? least + 255 : x; };
  d = c << 16 | saturated(a) << 8 | saturated(b);
}

// Each nibble picks one of the eight bytes or, if its high bit is set, that byte's sign.
void prmt(Site, unsigned &d, unsigned a, unsigned b, unsigned selectors) {
  const unsigned long long bytes = static_cast<unsigned long long>(b) << 32 | a;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    const unsigned selector = selectors >> 4 * i, byte = bytes >> 8 * (selector & 7) & 0xFF;
    result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  d = result;
}

void add_products(OperandType type, void *accumulator, double products) {
  unsigned bits;
  float sum;
  memcpy(&bits, accumulator, 4), memcpy(&sum, accumulator, 4);
  if (type.is_integer) {
    bits += static_cast<int>(products);
  } else {
    sum = round_toward_zero(sum + products);
    memcpy(&bits, &sum, 4);
    if (type.packed == 4) bits &= ~0x3FFu;
  }
  memcpy(accumulator, &bits, 4);
}

void multiply_fragments(Site site, OperandTypes types, unsigned rows, unsigned chunks, const unsigned *operands,
                        unsigned *sums) {
  Fragments own = {types, rows, chunks, operands, operands + rows / 8 * chunks, sums};
  converge_warp(site, multiply, &own);
}

void load_matrices(Site site, bool transposed, unsigned row, int count, unsigned *const *destinations) {
  MatrixLoad load = {transposed, count, destinations};
  if (thread_index.x % WARP < 8 * count)
    load.row = reinterpret_cast<unsigned short *>(own_shared(site, row, 16, 16).pointer());
  converge_warp(site, distribute, &load);
}

// Hardware may write the destination at any time until the wait, so until then it holds poison.
void cp_async(Site site, unsigned to, Address from, unsigned bytes, unsigned from_bytes) {
  if (bytes != 4 && bytes != 8 && bytes != 16) fault("gave a size of %u bytes to %s", bytes, site);
  if (from_bytes > bytes) fault("gave a source size of %u bytes to %s, which copies %u", from_bytes, site, bytes);
  if (from_bytes && from % bytes) fault("gave a misaligned global address to %s", site);
  if (self().in_flight == MAX_COPIES) fault("has over %u copies in flight at %s", MAX_COPIES, site);
  AsyncCopy &copy = self().copies[self().in_flight++];
  copy = {{}, own_shared(site, to, bytes, bytes).pointer(), bytes, self().committed_groups};
  // Byte by byte, so that a fault names the first byte that is out of range.
  for (unsigned i = 0; i < from_bytes; ++i) copy.data[i] = reinterpret_cast<const volatile unsigned char *>(from)[i];
  memset(copy.to, POISON, bytes);
}

void cp_async_commit_group(Site) { ++self().committed_groups; }

void cp_async_wait_group(Site, unsigned pending) {
  Thread &thread = self();
  AsyncCopy *copy = thread.copies, *end = copy + thread.in_flight;
  for (; copy != end && copy->group + pending < thread.committed_groups; ++copy)
    memcpy(copy->to, copy->data, copy->bytes);
  thread.in_flight = end - copy;
  memmove(thread.copies, copy, thread.in_flight * sizeof(AsyncCopy));
}

}  // namespace trivet::ptx
