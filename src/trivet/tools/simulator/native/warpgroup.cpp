// The instructions of a warpgroup: wgmma and setmaxnreg. Each of its four warps runs its own quarter independently.
// When the workgroup ends, their histories are compared to check that they all ran the same instructions.
#include <stdio.h>
#include <string.h>

#include "models.h"

namespace trivet::ptx {
namespace {

constexpr unsigned WARPGROUP = 4 * WARP, MAX_WARPS = MAX_THREADS / WARP, MAX_N = 256;
constexpr unsigned K_WORDS = 8, MAX_K = 4 * K_WORDS;
constexpr unsigned QUEUE = 64, REGISTER_FILE = 64 << 10;

struct Warp {
  unsigned long long history;  // A hash of what all four warps must do alike.
  unsigned issued, finished, committed_groups;
  bool fenced;
  unsigned registers;  // For each thread, or zero if it has not changed them.

  void record(unsigned long long fact) { history = (history ^ fact) * 0x100000001B3 + 1; }
};

PerCluster<Warp> warps[MAX_CLUSTER][MAX_WARPS];

Warp &own_warp() { return warps[rank][thread_index.x / WARP].get(); }

void converge_in_warpgroup(Site site, Collective collective, void *operands) {
  if (thread_index.x / WARPGROUP >= launch.threads / WARPGROUP)
    fault("ran %s in a warpgroup of %u threads, where it takes %u", site, launch.threads % WARPGROUP, WARPGROUP);
  converge_warp(site, collective, operands);
}

// Run `action` once, when the whole warp is here.
template <class Action> void once_for_warp(Site site, Action action) {
  converge_in_warpgroup(site, [](void *const *actions, unsigned) { (*static_cast<Action *>(actions[0]))(); }, &action);
}

// One lane's operands of a wgmma.
struct LaneOperands {
  Site site;
  unsigned *accumulators;
  unsigned columns;
  Address a, b;  // Matrix descriptors. `a` is zero if A is in `a_registers`.
  bool accumulates, transposed;
  OperandTypes types;
  unsigned a_registers[4];
};

// One warp's 16 rows of a wgmma.
struct Wgmma {
  LaneOperands lanes[WARP];
  unsigned group;
};

Wgmma queues[MAX_CLUSTER][MAX_WARPS][QUEUE];

Wgmma &queued(unsigned number) { return queues[rank][thread_index.x / WARP][number % QUEUE]; }

// Read `count` rows of an operand, from `first` on, as `values[k][row]`.
// A line of shared memory holds one row or, if `transposed`, one k of every row.
void read_operand(Site site, OperandType type, Address descriptor, bool transposed, unsigned first, unsigned count,
                  double values[][MAX_N]) {
  const unsigned start = (descriptor & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4, mode = descriptor >> 62;
  if (!mode || descriptor & 0x3FFFC000C000C000)
    fault("gave %s the descriptor %#llx, which has no swizzle, a base offset or reserved bits", site, descriptor);
  const unsigned swizzle_bytes = 256 >> mode, pattern_bytes = 8 * swizzle_bytes;
  const unsigned lines = transposed ? K_WORDS * type.packed : count, words = transposed ? count / type.packed : K_WORDS;
  if (start % pattern_bytes + 4 * words > swizzle_bytes || stride % pattern_bytes)
    fault("gave %s a misaligned operand, at byte %d with a stride of %u, where the swizzle repeats every %u", site,
          static_cast<int>(start - SHARED_BASE), stride, pattern_bytes);
  for (unsigned line = 0; line < lines; ++line)
    for (unsigned word = 0; word < words; word += 4) {
      const unsigned at = start + (first + line) / 8 * stride + line % 8 * swizzle_bytes + 4 * word;
      unsigned chunk[4];
      memcpy(chunk, own_shared(site, rank * SHARED_WINDOW + swizzled(at, swizzle_bytes), 16, 16).pointer(), 16);
      for (unsigned i = 0, along = word * type.packed; i < 4; ++i)
        for (unsigned e = 0; e < type.packed; ++e, ++along)
          (transposed ? values[line][along] : values[along][line]) = type.read(chunk[i], e);
    }
}

// Register 2j + h of lane l is word 4j + l % 4 of row l / 4 + 8h.
void read_registers(OperandType type, const LaneOperands *lanes, double values[][MAX_N]) {
  for (unsigned lane = 0; lane < WARP; ++lane)
    for (unsigned i = 0; i < 4; ++i)
      for (unsigned e = 0; e < type.packed; ++e)
        values[(i / 2 * 4 + lane % 4) * type.packed + e][lane / 4 + i % 2 * 8] = type.read(lanes[lane].a_registers[i], e);
}

// Accumulator 4j + 2h + e of lane l is in row l / 4 + 8h and column 8j + 2 (l % 4) + e.
void finish_oldest(Warp &warp) {
  using Two = double __attribute__((vector_size(16), aligned(8)));
  static double a[MAX_K][MAX_N], b[MAX_K][MAX_N];
  const LaneOperands *lanes = queued(warp.finished++).lanes, &op = lanes[0];
  const unsigned first_row = thread_index.x % WARPGROUP / WARP * 16;
  if (op.a) read_operand(op.site, op.types.a, op.a, false, first_row, 16, a);
  else read_registers(op.types.a, lanes, a);
  read_operand(op.site, op.types.b, op.b, op.transposed, 0, op.columns, b);
  for (unsigned row = 0; row < 16; ++row)
    for (unsigned column = 0; column < op.columns; column += 8) {
      Two pairs[4] = {};
      for (unsigned k = 0; k < K_WORDS * op.types.a.packed; ++k)
        for (unsigned i = 0; i < 4; ++i) pairs[i] += a[k][row] * reinterpret_cast<const Two *>(&b[k][column])[i];
      for (unsigned i = 0; i < 8; ++i) {
        unsigned *sum = lanes[row % 8 * 4 + i / 2].accumulators + column / 2 + row / 8 * 2 + i % 2;
        if (!op.accumulates) *sum = 0;
        add_products(op.types.a, sum, pairs[i / 2][i % 2]);
      }
    }
}

void issue(void *const *operands, unsigned) {
  Warp &warp = own_warp();
  const LaneOperands &first = *static_cast<LaneOperands *>(operands[0]);
  if (!warp.fenced) fault("reached %s without a wgmma.fence", first.site);
  if (warp.issued - warp.finished == QUEUE) finish_oldest(warp);
  Wgmma &op = queued(warp.issued++);
  op.group = warp.committed_groups;
  for (unsigned lane = 0; lane < WARP; ++lane) {
    const LaneOperands &own = op.lanes[lane] = *static_cast<LaneOperands *>(operands[lane]);
    if (own.a != first.a || own.b != first.b) fault("gave %s descriptors that differ between lanes", first.site);
  }
  warp.record(first.columns), warp.record(first.a), warp.record(first.b);
  if (!wgmma_is_late()) finish_oldest(warp);
}

// A workgroup starts with all the registers that its launch bounds allow, and its warps trade them through a pool.
struct RegisterPool : WaitObject {
  unsigned spare;  // Counted for one lane of each warp.

  static unsigned initial() {
    const unsigned share = REGISTER_FILE / (launch.kernel->max_threads * launch.kernel->min_blocks) / 8 * 8;
    return share < 256 ? share : 256;
  }

  static void describe(const WaitObject &, char *text, unsigned size) {
    snprintf(text, size, "registers that no warp gives up: the totals exceed the workgroup's %u, which is %u a thread",
             initial() * launch.threads, initial());
  }
};

PerCluster<RegisterPool> pools[MAX_CLUSTER];

// The first lane acts for its warp.
void set_registers(Site site, unsigned count, bool more) {
  once_for_warp(site, [=] { own_warp().record(count); });
  if (thread_index.x % WARP == 0) {
    RegisterPool &pool = pools[rank].get();
    const unsigned current = own_warp().registers ? own_warp().registers : RegisterPool::initial();
    if (count % 8 || count < 24 || count > 256)
      fault("gave %s %u registers, where it takes a multiple of 8 from 24 to 256", site, count);
    if (more ? count < current : count > current) fault("gave %s %u registers, when it has %u", site, count, current);
    while (pool.spare + current < count) wait_for_change(site, pool, RegisterPool::describe);
    pool.spare += current - count;
    ++pool.changes;
    own_warp().registers = count;
  }
  converge_warp(site);
}

}  // namespace

void wgmma_fence(Site site) {
  once_for_warp(site, [] { own_warp().fenced = true; });
}

void wgmma(Site site, OperandTypes types, void *accumulators, unsigned columns, Address a, Address b, bool accumulates,
           bool transposed, unsigned a0, unsigned a1, unsigned a2, unsigned a3) {
  require_grid_dependency_wait();
  unsigned *const sums = static_cast<unsigned *>(accumulators);
  LaneOperands own = {site, sums, columns, a, b, accumulates, transposed, types, {a0, a1, a2, a3}};
  converge_in_warpgroup(site, issue, &own);
}

void wgmma_commit(Site site) {
  once_for_warp(site, [] { ++own_warp().committed_groups; });
}

void wgmma_wait(Site site, unsigned pending) {
  Warp &warp = own_warp();
  auto due = [&] {
    return warp.finished < warp.issued && queued(warp.finished).group + pending < warp.committed_groups;
  };
  if (thread_index.x % WARP == 0 && due()) yield_until_idle(site);
  once_for_warp(site, [&] {
    while (due()) finish_oldest(warp);
  });
}

void setmaxnreg_dec(Site site, unsigned count) { set_registers(site, count, false); }
void setmaxnreg_inc(Site site, unsigned count) { set_registers(site, count, true); }

void require_warpgroups_finished() {
  for (unsigned index = 0; index < launch.threads / WARPGROUP * 4; ++index) {
    const Warp &warp = warps[rank][index].get();
    if (warp.finished < warp.issued)
      fault("ended its workgroup, but no wgmma.wait_group of warp %u had covered %s", index,
            queues[rank][index][warp.finished % QUEUE].lanes[0].site);
    if (warp.history != warps[rank][index / 4 * 4].get().history)
      fault("ended its workgroup, in which warps %u and %u of one warpgroup differ in their wgmma or setmaxnreg",
            index / 4 * 4, index);
  }
}

}  // namespace trivet::ptx
