// Written from NVIDIA's PTX ISA manual and not from trivet.targets, so that each checks the other's lane layouts.
#include "ptx.h"

#include <string.h>

#include "models.h"

namespace trivet::ptx {
namespace {

// One lane's registers. Each of A's and B's is one word of a row of 16 bytes along K, which four lanes share.
template <int CHUNKS> struct Fragments {
  unsigned a[2 * CHUNKS], b[CHUNKS];
  float c[4];
  OperandType type;
};

// The sum is exact, and is then truncated.
template <int CHUNKS> void multiply(void *const *operands, unsigned) {
  const OperandType type = static_cast<Fragments<CHUNKS> *>(operands[0])->type;
  double a[16][8 * CHUNKS], b[8 * CHUNKS][8], product[16][8] = {};
  for (unsigned lane = 0; lane < WARP; ++lane) {
    const auto &own = *static_cast<Fragments<CHUNKS> *>(operands[lane]);
    for (unsigned chunk = 0; chunk < CHUNKS; ++chunk)
      for (unsigned i = 0; i < type.packed; ++i) {
        const unsigned k = (4 * chunk + lane % 4) * type.packed + i;
        a[lane / 4][k] = type.read(own.a[2 * chunk], i);
        a[lane / 4 + 8][k] = type.read(own.a[2 * chunk + 1], i);
        b[k][lane / 4] = type.read(own.b[chunk], i);
      }
  }
  for (int m = 0; m < 16; ++m)
    for (unsigned k = 0; k < 4 * CHUNKS * type.packed; ++k)
      for (int n = 0; n < 8; ++n) product[m][n] += a[m][k] * b[k][n];
  for (unsigned lane = 0; lane < WARP; ++lane) {
    auto &own = *static_cast<Fragments<CHUNKS> *>(operands[lane]);
    for (int i = 0; i < 4; ++i)
      own.c[i] = round_toward_zero(own.c[i] + product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
  }
}

template <int CHUNKS> void accumulate(Site site, float &d0, float &d1, float &d2, float &d3, Fragments<CHUNKS> own) {
  converge_warp(site, multiply<CHUNKS>, &own);
  d0 = own.c[0], d1 = own.c[1], d2 = own.c[2], d3 = own.c[3];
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

void mma(Site site, OperandType type, float &d0, float &d1, float &d2, float &d3, unsigned a0, unsigned a1,
         unsigned b0, float c0, float c1, float c2, float c3) {
  accumulate<1>(site, d0, d1, d2, d3, {{a0, a1}, {b0}, {c0, c1, c2, c3}, type});
}

void mma(Site site, OperandType type, float &d0, float &d1, float &d2, float &d3, unsigned a0, unsigned a1,
         unsigned a2, unsigned a3, unsigned b0, unsigned b1, float c0, float c1, float c2, float c3) {
  accumulate<2>(site, d0, d1, d2, d3, {{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}, type});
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
