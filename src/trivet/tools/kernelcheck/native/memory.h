// Every access that the compiler's instrumentation reports, checked against bounds and against earlier accesses.
#pragma once

#include <sys/mman.h>

#include "state.h"

namespace trivet {

// Blocks signal each other by volatile accesses to global memory, so two such accesses do not race.
enum Kind : unsigned char { NONE, READ, WRITE, SIGNAL_READ, SIGNAL_WRITE, ATOMIC };
const char *const VERBS[] = {"", "reads", "writes", "reads", "writes", "updates"};

// The code addresses of reads that feed a compare-and-swap, a minimum or a maximum. A stale value is harmless there.
struct {
  CodeAddress pcs[64];
  unsigned count;

  bool has(CodeAddress wanted) const {
    for (unsigned index = 0; index < count; ++index)
      if (pcs[index] == wanted) return true;
    return false;
  }
  void add(CodeAddress fresh) {
    if (!has(fresh) && count < 64) pcs[count++] = fresh;
  }
} peeks;

struct Access {
  unsigned block, time;
  CodeAddress pc;
  unsigned short thread;
  Kind kind;

  // Whether this access happens before the running thread's current one on every GPU.
  bool precedes() const {
    if (!kind) return true;
    if (block == trivet::block) {
      if (thread == trivet::thread || time < block_synced_at) return true;
      const unsigned as_warp = warp_synced_at[thread / LANES];
      const unsigned as_lanes = threads[trivet::thread].synced_at[thread % LANES];
      if (distance() == 0 && (time < as_warp || time < as_lanes)) return true;
    }
    // Lenient: it does not ask whether the atomic that came after the fence was at the same address.
    const unsigned fenced = block == trivet::block ? fenced_at : published_at[block];
    const bool is_ticket = kind == ATOMIC && fenced && block != trivet::block;  // The last block may reset the counter.
    return time < acquired_at && (time < fenced || is_ticket);
  }

  bool is_own() const { return kind && block == trivet::block && thread == trivet::thread; }
  int distance() const { return block != trivet::block ? 2 : (thread ^ trivet::thread) >= LANES; }

  bool conflicts_with(Kind other) const {
    const bool signals =
        kind >= SIGNAL_READ && other >= SIGNAL_READ && !(kind == SIGNAL_WRITE && other == SIGNAL_WRITE);
    if (signals || precedes()) return false;
    return !(kind == READ && other == ATOMIC && peeks.has(pc)) &&
           !(kind == ATOMIC && other == READ && peeks.has(trivet::pc));
  }
};

// A location's history: the latest access, and the hardest to order of those that do not happen before it.
struct History {
  Access last, other;

  void add(const Access &access) {
    if (!last.precedes() && (other.precedes() || last.distance() > other.distance())) other = last;
    last = access;
  }

  const Access *conflict(Kind kind) const {
    return last.conflicts_with(kind) ? &last : other.conflicts_with(kind) ? &other : nullptr;
  }
};

struct Shadow {
  History writes, reads;
};

// Each region lies in the middle of its own range of addresses, so wide that no 32-bit index reaches another region.
constexpr size_t FIRST_SLOT = 1ul << 44, SLOT = 1ul << 37, MAX_REGIONS = 256;

struct Region {
  const char *name;
  Space space;
  unsigned char *data;
  size_t bytes;
  unsigned item, grain;  // A cell stands for 2^grain bytes.
  Shadow *cells;

  void make_cells() {
    if (!(cells = static_cast<Shadow *>(calloc((bytes >> grain) + 1, sizeof(Shadow))))) unmodelled("arrays this large");
  }

  void refine() {
    Shadow *const coarse = cells;
    --grain, make_cells();
    for (size_t index = 0; index <= bytes >> grain; ++index)
      if (const Shadow &cell = coarse[index / 2]; cell.writes.last.kind || cell.reads.last.kind) cells[index] = cell;
    free(coarse);
  }

  void allocate() {
    if (mmap(data, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0) != data)
      unmodelled("arrays this large");
    grain = 2, make_cells();
  }

  Text element(long offset) const {
    return format("element %ld of %s%s", (offset - (offset < 0) * (item - 1l)) / item, space ? "shared " : "", name);
  }
};

Region regions[MAX_REGIONS];
unsigned region_count;

Region &add_region(Space space, const char *name, size_t bytes, unsigned item) {
  if (region_count == MAX_REGIONS) unmodelled("so many arrays");
  auto *const data = reinterpret_cast<unsigned char *>(FIRST_SLOT + region_count * SLOT + SLOT / 2);
  return regions[region_count++] = {name, space, data, bytes, item};
}

// The region that holds an address, or null for the thread's own variables.
Region *region_at(const void *address) {
  const size_t slot = (reinterpret_cast<size_t>(address) - FIRST_SLOT) / SLOT;
  return slot < region_count ? regions + slot : nullptr;
}

void report_race(const Region &region, long offset, Kind kind, const Access &earlier) {
  const char *const remedies[] = {"no __syncwarp() or __syncthreads() between them", "no __syncthreads() between them",
                                  "nothing to order the two blocks"};
  REPORT_ONCE("race", "%s %s, which %s %s on @%x, with %s", VERBS[kind], region.element(offset).letters,
              who(earlier.thread, earlier.block).letters, VERBS[earlier.kind], earlier.pc,
              remedies[earlier.distance()]);
}

// Two threads may store the same value. A hook runs before its store, so the value is compared at the next hook.
struct {
  const Region *region;
  long offset;
  unsigned bytes;
  unsigned char before[64];
  Access earlier;
  CodeAddress pc;
} overwrite;

void check_overwrite() {
  if (!overwrite.region) return;
  if (memcmp(overwrite.region->data + overwrite.offset, overwrite.before, overwrite.bytes)) {
    const CodeAddress latest = pc;
    pc = overwrite.pc, report_race(*overwrite.region, overwrite.offset, WRITE, overwrite.earlier), pc = latest;
  }
  overwrite.region = nullptr;
}

// Threads that keep polling values which never change are waiting for each other.
Bits idle_polls;
const void *polled;

void poll(const void *address) {
  if (!region_at(address)) return;
  polled = address;
  if (++idle_polls % 64 == 0) give_way();
}

void access(const void *address, size_t bytes, Kind kind, CodeAddress at) {
  pc = at;
  Region *const region = region_at(address);
  if (!region) return;
  const long offset = static_cast<const unsigned char *>(address) - region->data;
  if (offset < 0 || offset + bytes > region->bytes) {
    const long outside = offset < 0 || size_t(offset) > region->bytes ? offset : region->bytes;
    STOP("out-of-bounds", "%s %s, which has %zu", VERBS[kind], region->element(outside).letters,
        region->bytes / region->item);
  }
  const bool reading = kind == READ || kind == SIGNAL_READ;
  if (!reading) check_overwrite();
  if (kind != SIGNAL_READ && kind != ATOMIC) idle_polls = 0;
  if (region->space && kind != ATOMIC) kind = reading ? READ : WRITE;
  if (kind == SIGNAL_READ || kind == ATOMIC) acquired_at = ++now;
  while ((offset | bytes) & ((1 << region->grain) - 1)) region->refine();

  const Access current = {block, now, at, static_cast<unsigned short>(thread), kind};
  bool set = !region->space;
  for (long byte = offset; size_t(byte) < offset + bytes; byte += 1 << region->grain, work += 8) {
    Shadow &cell = region->cells[byte >> region->grain];
    set |= cell.writes.last.kind;
    const Access *earlier = cell.writes.conflict(kind);
    if (earlier && !reading && kind != ATOMIC && earlier->kind != ATOMIC && bytes <= sizeof overwrite.before) {
      overwrite = {region, offset, unsigned(bytes), {}, *earlier, at};
      memcpy(overwrite.before, address, bytes);
    } else if (earlier || (!reading && (earlier = cell.reads.conflict(kind)))) {
      report_race(*region, byte, kind, *earlier);
    }
    if (reading && cell.reads.last.is_own()) threads[thread].reread = cell.reads.last.pc;
    (reading ? cell.reads : cell.writes).add(current);
  }
  if (!set && (reading || kind == ATOMIC))
    REPORT_ONCE("unset-read", "%s %s, which no thread has set", VERBS[kind], region->element(offset).letters);
}

void require_aligned(const void *address, size_t alignment) {
  const Region *region = region_at(address);
  if (region && reinterpret_cast<size_t>(address) % alignment)
    STOP("misaligned", "makes an access at %s that must be aligned to %zu bytes, and is not",
         region->element(static_cast<const unsigned char *>(address) - region->data).letters, alignment);
}

void before_atomic(void *address, unsigned bytes, bool compares) {
  pc = CALLER;
  require_aligned(address, bytes);
  poll(address);
  const Region *region = region_at(address);
  const size_t offset = region ? static_cast<unsigned char *>(address) - region->data : 0;
  if (compares && region && offset < region->bytes) {
    const Access &read = region->cells[offset >> region->grain].reads.last;
    if (read.is_own() && read.time >= block_synced_at) peeks.add(read.pc), peeks.add(threads[thread].reread);
  }
  access(address, bytes, ATOMIC, CALLER);
}

void finish_atomic(void *address, const void *value, unsigned bytes) {
  if (memcmp(address, value, bytes)) idle_polls = 0;
  memcpy(address, value, bytes);
}

// The hooks of -fsanitize=thread, -fsanitize=alignment,bounds and -fsanitize-coverage=trace-pc.
extern "C" {

#define HOOKS(prefix, bytes)                                                                     \
  void __tsan_##prefix##read##bytes(void *address) { access(address, bytes, READ, CALLER); }     \
  void __tsan_##prefix##write##bytes(void *address) { access(address, bytes, WRITE, CALLER); }   \
  void __tsan_##prefix##volatile_read##bytes(void *address) { \
    poll(address), access(address, bytes, SIGNAL_READ, CALLER); \
  } \
  void __tsan_##prefix##volatile_write##bytes(void *address) { access(address, bytes, SIGNAL_WRITE, CALLER); }
HOOKS(, 1) HOOKS(, 2) HOOKS(, 4) HOOKS(, 8) HOOKS(, 16)
HOOKS(unaligned_, 2) HOOKS(unaligned_, 4) HOOKS(unaligned_, 8) HOOKS(unaligned_, 16)

void __tsan_read_range(void *address, size_t bytes) { access(address, bytes, READ, CALLER); }
void __tsan_write_range(void *address, size_t bytes) { access(address, bytes, WRITE, CALLER); }
void *__tsan_memset(void *to, int byte, size_t bytes) {
  return access(to, bytes, WRITE, CALLER), memset(to, byte, bytes);
}
void *__tsan_memcpy(void *to, const void *from, size_t bytes) {
  access(from, bytes, READ, CALLER), access(to, bytes, WRITE, CALLER);
  return memmove(to, from, bytes);
}
void __tsan_init() {}
void __tsan_vptr_update(void *, void *) {}
void __sanitizer_cov_trace_pc() { pc = CALLER, ++work; }

struct Location {
  const char *file;
  unsigned line, column;
};
struct TypeName {
  unsigned short kind, info;
  char letters[1];
};
struct Mismatch : Location {
  const TypeName *type;
  unsigned char log_alignment;
};
struct Subscript : Location {
  const TypeName *array, *index;
};

void __ubsan_handle_type_mismatch_v1(const Mismatch *check, void *address) {
  pc = CALLER;
  require_aligned(address, 1ul << check->log_alignment);
}
void __ubsan_handle_out_of_bounds(const Subscript *check, size_t index) {
  pc = CALLER;
  REPORT_ONCE("bad-index", "uses the index %d in an array of type %s", int(index), check->array->letters);
}
}

}  // namespace trivet
