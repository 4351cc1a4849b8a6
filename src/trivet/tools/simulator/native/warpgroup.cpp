// The instructions of four warps together: wgmma and setmaxnreg. Each warp runs its own quarter at its own pace, and
// their histories are compared at the end.
#include <stdio.h>
#include <string.h>

#include "models.h"

namespace trivet::ptx {
namespace {

constexpr unsigned WARPGROUP = 4 * WARP, MAX_WARPS = MAX_THREADS / WARP, MAX_COLUMNS = 256, DEPTH = 16;
constexpr unsigned QUEUE = 64, REGISTER_FILE = 64 << 10;

struct Warp {
  unsigned long long history;  // A hash of what all four warps must do alike.
  unsigned issued, finished, committed_groups;
  bool fenced;
  unsigned registers;  // For each thread, or zero if it has not changed them.

  void note(unsigned long long fact) { history = (history ^ fact) * 0x100000001B3 + 1; }
};

Fresh<Warp> warps[MAX_CLUSTER][MAX_WARPS];

Warp &own_warp() { return warps[rank][thread_index.x / WARP].get(); }

void meet_in_warpgroup(Site site, Collective collective, void *operands) {
  if (thread_index.x / WARPGROUP >= launch.threads / WARPGROUP)
    fault("ran %s in a warpgroup of %u threads, where it takes %u", site, launch.threads % WARPGROUP, WARPGROUP);
  meet_warp(site, collective, operands);
}

// Run `action` once, when the whole warp is here.
template <class Action> void as_warp(Site site, Action action) {
  meet_in_warpgroup(site, [](void *const *actions, unsigned) { (*static_cast<Action *>(actions[0]))(); }, &action);
}

// One warp's 16 rows of a wgmma.
struct Product {
  Site site;
  unsigned columns, group;
  Address a, b;  // `a` is zero if the lanes brought its `words`.
  bool transposed;
  Widen widen;
  float *sums[WARP];
  unsigned words[WARP][4];
};

Product queues[MAX_CLUSTER][MAX_WARPS][QUEUE];

Product &queued(unsigned number) { return queues[rank][thread_index.x / WARP][number % QUEUE]; }

// Read `count` rows of an operand, from `first` on, as `values[k][row]`. A line holds a row or, if `transposed`, a k.
void read_operand(Site site, Widen widen, Address descriptor, bool transposed, unsigned first, unsigned count,
                  float values[][MAX_COLUMNS]) {
  const unsigned start = (descriptor & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4, mode = descriptor >> 62;
  if (!mode || descriptor & 0x3FFFC000C000C000)
    fault("gave %s the descriptor %#llx, which has no swizzle, a base offset or reserved bits", site, descriptor);
  const unsigned line_bytes = 256 >> mode, pattern_bytes = 8 * line_bytes;
  const unsigned lines = transposed ? DEPTH : count, length = transposed ? count : DEPTH;
  if (start % pattern_bytes + 2 * length > line_bytes || stride % pattern_bytes)
    fault("gave %s a misaligned operand, at byte %d with a stride of %u, where the swizzle repeats every %u", site,
          static_cast<int>(start - SHARED_BASE), stride, pattern_bytes);
  for (unsigned line = 0; line < lines; ++line)
    for (unsigned along = 0; along < length; along += 8) {
      const unsigned at = start + (first + line) / 8 * stride + line % 8 * line_bytes + 2 * along;
      unsigned short halves[8];
      memcpy(halves, own_shared(site, rank * SHARED_WINDOW + swizzled(at, line_bytes), 16, 16).pointer(), 16);
      for (unsigned i = 0; i < 8; ++i)
        (transposed ? values[line][along + i] : values[along + i][line]) = widen(halves[i]);
    }
}

// Half e of word 2j + h of lane l is in row l / 4 + 8h, at k = 8j + 2 (l % 4) + e.
void read_words(Widen widen, const unsigned words[][4], float values[][MAX_COLUMNS]) {
  for (unsigned lane = 0; lane < WARP; ++lane)
    for (unsigned i = 0; i < 8; ++i)
      values[i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] = widen(words[lane][i / 2] >> i % 2 * 16);
}

// Sum 4j + 2h + e of lane l is in row l / 4 + 8h and column 8j + 2 (l % 4) + e.
void finish_oldest(Warp &warp) {
  using Four = float __attribute__((vector_size(16), aligned(4)));
  static float a[DEPTH][MAX_COLUMNS], b[DEPTH][MAX_COLUMNS];
  const Product &product = queued(warp.finished++);
  const unsigned first_row = thread_index.x % WARPGROUP / WARP * 16;
  if (product.a) read_operand(product.site, product.widen, product.a, false, first_row, 16, a);
  else read_words(product.widen, product.words, a);
  read_operand(product.site, product.widen, product.b, product.transposed, 0, product.columns, b);
  for (unsigned row = 0; row < 16; ++row)
    for (unsigned column = 0; column < product.columns; column += 8) {
      Four left = {}, right = {};
      for (unsigned k = 0; k < DEPTH; ++k) {
        const Four *eight = reinterpret_cast<const Four *>(&b[k][column]);
        left += a[k][row] * eight[0], right += a[k][row] * eight[1];
      }
      float *const *lanes = product.sums + row % 8 * 4;
      const unsigned pair = column / 2 + row / 8 * 2;
      for (unsigned i = 0; i < 4; ++i)
        lanes[i / 2][pair + i % 2] += left[i], lanes[2 + i / 2][pair + i % 2] += right[i];
    }
}

// What one lane brings to a wgmma.
struct Issue {
  Site site;
  float *sums;
  unsigned columns;
  Address a, b;
  bool transposed;
  Widen widen;
  unsigned words[4];
};

void issue(void *const *operands, unsigned) {
  Warp &warp = own_warp();
  const Issue &first = *static_cast<Issue *>(operands[0]);
  if (!warp.fenced) fault("reached %s without a wgmma.fence", first.site);
  if (warp.issued - warp.finished == QUEUE) finish_oldest(warp);
  Product &product = queued(warp.issued++);
  product = {first.site, first.columns, warp.committed_groups, first.a, first.b, first.transposed, first.widen};
  for (unsigned lane = 0; lane < WARP; ++lane) {
    const Issue &held = *static_cast<Issue *>(operands[lane]);
    if (held.a != first.a || held.b != first.b) fault("gave %s descriptors that differ between lanes", first.site);
    product.sums[lane] = held.sums;
    memcpy(product.words[lane], held.words, sizeof held.words);
  }
  warp.note(first.columns), warp.note(first.a), warp.note(first.b);
  if (!wgmma_is_late()) finish_oldest(warp);
}

// A workgroup starts with all the registers that its launch bounds allow, and its warps trade them through a pool.
struct Pool : Awaited {
  unsigned spare;  // Counted for one lane of each warp.

  static unsigned initial() {
    const unsigned share = REGISTER_FILE / (launch.kernel->max_threads * launch.kernel->min_resident) / 8 * 8;
    return share < 256 ? share : 256;
  }

  static void describe(const Awaited &, char *text, unsigned size) {
    snprintf(text, size, "registers that no warp gives up: the totals exceed the workgroup's %u, which is %u a thread",
             initial() * launch.threads, initial());
  }
};

Fresh<Pool> pools[MAX_CLUSTER];

// The first lane acts for its warp.
void set_registers(Site site, unsigned count, bool more) {
  as_warp(site, [=] { own_warp().note(count); });
  if (thread_index.x % WARP == 0) {
    Pool &pool = pools[rank].get();
    const unsigned held = own_warp().registers ? own_warp().registers : Pool::initial();
    if (count % 8 || count < 24 || count > 256)
      fault("gave %s %u registers, where it takes a multiple of 8 from 24 to 256", site, count);
    if (more ? count < held : count > held) fault("gave %s %u registers, when it has %u", site, count, held);
    while (pool.spare + held < count) await_change(site, pool, Pool::describe);
    pool.spare += held - count;
    ++pool.changes;
    own_warp().registers = count;
  }
  meet_warp(site);
}

}  // namespace

void wgmma_fence(Site site) {
  as_warp(site, [] { own_warp().fenced = true; });
}

void wgmma(Site site, Widen widen, float *sums, unsigned columns, Address a, Address b, bool transposed) {
  take_role();
  Issue held = {site, sums, columns, a, b, transposed, widen};
  meet_in_warpgroup(site, issue, &held);
}

void wgmma(Site site, Widen widen, float *sums, unsigned columns, unsigned a0, unsigned a1, unsigned a2, unsigned a3,
           Address b, bool transposed) {
  take_role();
  Issue held = {site, sums, columns, 0, b, transposed, widen, {a0, a1, a2, a3}};
  meet_in_warpgroup(site, issue, &held);
}

void wgmma_commit(Site site) {
  as_warp(site, [] { ++own_warp().committed_groups; });
}

void wgmma_wait(Site site, unsigned may_remain) {
  Warp &warp = own_warp();
  auto due = [&] {
    return warp.finished < warp.issued && queued(warp.finished).group + may_remain < warp.committed_groups;
  };
  if (thread_index.x % WARP == 0 && due()) linger(site);
  as_warp(site, [&] {
    while (due()) finish_oldest(warp);
  });
}

void release_registers(Site site, unsigned count) { set_registers(site, count, false); }
void claim_registers(Site site, unsigned count) { set_registers(site, count, true); }

void require_warpgroups_finished() {
  for (unsigned index = 0; index < launch.threads / WARPGROUP * 4; ++index) {
    const Warp &warp = warps[rank][index].get();
    if (warp.finished < warp.issued)
      fault("ended its workgroup, but no wgmma.wait_group of warp %u had covered %s", index,
            queues[rank][index][warp.finished % QUEUE].site);
    if (warp.history != warps[rank][index / 4 * 4].get().history)
      fault("ended its workgroup, in which warps %u and %u of one warpgroup differ in their wgmma or setmaxnreg",
            index / 4 * 4, index);
  }
}

}  // namespace trivet::ptx
