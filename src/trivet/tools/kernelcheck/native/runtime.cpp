// Runs one launch, a block at a time with a fiber for each thread. program.py is the other end of its pipes.
#include <signal.h>
#include <sys/time.h>

#include "memory.h"
#include "numbers.cpp"
#include "stacks.h"

namespace trivet {
namespace {

constexpr size_t STACK_BYTES = 1 << 20, MAX_PRINTED = 2000;
constexpr Bits PATIENCE = 1 << 18;  // Polls with no change, after which a block is stuck.

void *scheduler, *arguments[1024];
Region *dynamic_shared;
volatile sig_atomic_t finished_a_block;

void pause(State state) {
  check_overwrite();
  Thread &own = threads[thread];
  own.state = state, own.pc = pc, work += 8;
  switch_stack(&own.stack_pointer, scheduler);
}

void run_fiber() {
  run_thread(arguments);
  pause(ENDED);
}

Bits meet(State state, CodeAddress at, Bits mask, Bits given, int source) {
  Thread &own = threads[thread];
  pc = at, own.mask = mask, own.given = given, own.source = source, own.returned = 0;
  if (mask && !(mask >> thread % LANES & 1))
    STOP("divergent-barrier", "is not in the mask 0x%llx that it passes", mask);
  pause(state);
  return own.taken;
}

[[noreturn]] void give_up(CodeAddress at, const char *what) { printf("unmodelled\t%x\t%s\n", at, what), exit(0); }

void blame(const Thread &culprit) { thread = &culprit - threads, pc = culprit.pc; }

#define EACH_LANE(lane, mask) \
  for (Bits left = mask, lane; left && (lane = __builtin_ctzll(left), true); left &= left - 1)

void perform(Thread *warp, Bits group, Bits alive) {
  Bits votes = 0;
  EACH_LANE(lane, group) votes |= Bits(warp[lane].given != 0) << lane;
  ++now;
  if (group == alive) warp_synced_at[(warp - threads) / LANES] = now;
  EACH_LANE(lane, group) {
    Thread &own = warp[lane];
    own.state = READY;
    if (group != alive) EACH_LANE(other, group) own.synced_at[other] = now;
    if (own.source < 0) own.taken = votes;
    else if (group >> own.source & 1) own.taken = warp[own.source].given;
    else {
      blame(own), memset(&own.taken, poison, sizeof own.taken);
      REPORT_ONCE("unset-read", "shuffles from lane %d, which takes no part", own.source);
    }
  }
}

// Perform a warp instruction that all its lanes have reached. Lanes with no mask reconverge at the lowest address.
bool advance_warp(Thread *warp, unsigned lanes) {
  Bits alive = 0, waiting = 0, ready = 0;
  for (unsigned lane = 0; lane < lanes; ++lane) {
    const State state = warp[lane].state;
    alive |= Bits(state != ENDED) << lane, waiting |= Bits(state == AT_WARP) << lane, ready |= state == READY;
  }
  const Thread *earliest = nullptr;
  Bits group = 0;
  EACH_LANE(lane, waiting) {
    const Thread &own = warp[lane];
    if (own.mask == ACTIVE) {
      if (!earliest || own.pc < earliest->pc) earliest = &own, group = 0;
      group |= Bits(own.pc == earliest->pc) << lane;
    } else if (!(own.mask & alive & ~waiting)) {
      bool agreed = true;
      EACH_LANE(other, own.mask & alive)
        agreed &= warp[other].mask == own.mask && (warp[other].source < 0) == (own.source < 0);
      if (agreed) return perform(warp, own.mask & alive, alive), true;
    }
  }
  return group && !ready && (perform(warp, group, alive), true);
}

// Called when no thread can run. Returns whether the threads pass a barrier or have all ended.
bool pass_barrier() {
  Thread *const end = threads + block_threads, *first = nullptr;
  int votes = 0;
  for (Thread *own = threads; own < end; ++own) {
    if (own->state == AT_WARP)
      blame(*own), STOP("divergent-barrier", "waits for the lanes 0x%llx of its warp, and some never come", own->mask);
    if (own->state == AT_BLOCK) first = first ? first : own, votes += own->given;
  }
  if (!first) return false;
  blame(*first);
  for (Thread *own = threads; own < end; ++own) {
    if (own->state == AT_BLOCK) {
      if (own->pc != pc)
        STOP("divergent-barrier", "waits here, while %s waits on @%x", who(own - threads).letters, own->pc);
      own->state = READY, own->taken = votes;
    } else if (own->returned) {
      thread = own - threads, pc = own->returned;
      REPORT_ONCE("early-return", "returns, and misses the barrier on @%x", first->pc);
      blame(*first);
    } else {
      STOP("divergent-barrier", "waits at a barrier that %s goes round", who(own - threads).letters);
    }
  }
  block_synced_at = ++now;
  return true;
}

void clear_shared(Region &region) {
  memset(region.data, poison, region.bytes);
  memset(region.cells, 0, ((region.bytes >> region.grain) + 1) * sizeof(Shadow));
  work += region.bytes / 4;
}

// Returns false if its threads are stuck, polling memory that none of them changes.
bool run_block() {
  blockIdx = unravel(block, gridDim), block_synced_at = ++now, idle_polls = acquired_at = 0;
  for (Region *region = regions; region < regions + region_count; ++region)
    if (region->space) clear_shared(*region);
  for (thread = 0; thread < block_threads; ++thread) {
    Thread &own = threads[thread];
    if (!own.stack && !(own.stack = trivet_map(STACK_BYTES, STACK_BYTES)))
      unmodelled("so many threads in this little memory");
    own.stack_pointer = fresh_stack(own.stack + STACK_BYTES - thread % 32 * 128, run_fiber);
    own.index = unravel(thread, blockDim), own.state = READY, own.returned = 0;
  }
  for (bool polling = false; ; polling = false) {
    for (unsigned first = 0; first < block_threads; first += LANES) {
      const unsigned lanes = block_threads - first < LANES ? block_threads - first : LANES;
      do {
        for (thread = first; thread < first + lanes; ++thread) {
          if (threads[thread].state != READY) continue;
          threadIdx = threads[thread].index;
          switch_stack(&scheduler, threads[thread].stack_pointer);
          if (threads[thread].state != READY) idle_polls = 0;
          else if (polling = true; idle_polls > PATIENCE) return false;
        }
      } while (advance_warp(threads + first, lanes));
    }
    if (!polling && !pass_barrier()) return true;
  }
}

// A stuck block is a hang, unless a later block, which a GPU might run concurrently, changes what it polls.
void run_grid() {
  const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
  published_at = static_cast<unsigned *>(calloc(blocks, sizeof(unsigned)));
  struct { const char *address; char value; CodeAddress pc; unsigned thread, block; } stuck = {};
  for (block = 0; block < blocks; ++block) {
    finished_a_block = block > 0;
    if (!run_block() && !stuck.address) {
      const char *address = static_cast<const char *>(polled);
      stuck = {address, *address, pc, thread, block};
      if (region_at(address)->space) break;
    } else if (stuck.address) {
      const Region *region = region_at(stuck.address);
      const Access &write = region->cells[(stuck.address - (char *)region->data) >> region->grain].writes.last;
      if (write.kind && write.block == block && (*stuck.address != stuck.value || write.pc != stuck.pc))
        give_up(stuck.pc, "a block that waits for a later block");
    }
  }
  if (!stuck.address) return;
  const Region *region = region_at(stuck.address);
  pc = stuck.pc, thread = stuck.thread, block = stuck.block;
  STOP("hang", "waits for a change to %s that never comes",
      region->element(stuck.address - (char *)region->data).letters);
}

void on_signal(int number, siginfo_t *info, void *) {
  if (number == SIGVTALRM) {
    if (!finished_a_block) STOP("hang", "was still running at the time limit");
    finished_a_block = false;
    return;
  }
  if (number == SIGFPE) STOP("crash", "divides an integer by zero");
  if (number == SIGILL) STOP("crash", "traps, or leaves a function without returning its value");
  if (reinterpret_cast<size_t>(info->si_addr) < 1 << 20 && info->si_code != SI_KERNEL)
    STOP("out-of-bounds", "uses a null pointer");
  STOP("out-of-bounds", "uses an address far outside every array, or overruns its stack");
}

void set_traps(Bits microseconds) {
  static char memory[256 << 10];
  const stack_t stack = {memory, 0, sizeof memory};
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  for (int number : (const int[]){SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGVTALRM}) sigaction(number, &action, nullptr);
  const timeval limit = {time_t(microseconds / 1000000), suseconds_t(microseconds % 1000000)};
  const itimerval timer = {limit, limit};
  setitimer(ITIMER_VIRTUAL, &timer, nullptr);
}

void receive(void *to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) exit(1);
}

Bits word() {
  Bits value;
  return receive(&value, sizeof value), value;
}

// Read a length and that many bytes. The result is aligned for any parameter, and ends in a zero.
char *blob(size_t *length = nullptr) {
  const size_t bytes = word();
  char *data = static_cast<char *>(aligned_alloc(256, bytes / 256 * 256 + 256));
  receive(data, bytes), data[bytes] = 0;
  if (length) *length = bytes;
  return data;
}

Region &dynamic_region() {
  return *(dynamic_shared = dynamic_shared ? dynamic_shared : &add_region(DYNAMIC, "memory", 0, 1));
}

void set_variable() {
  size_t bytes;
  const char *name = blob(), *data = blob(&bytes);
  for (Region *region = regions; region < regions + region_count; ++region) {
    if (region->space || strcmp(region->name, name)) continue;
    if (bytes > region->bytes)
      printf("bad-symbol\t0\t%s has %zu bytes, and is given %zu\n", name, region->bytes, bytes), exit(0);
    memcpy(region->data, data, bytes);
  }
}

}  // namespace

void give_way() { pause(READY); }
int barrier(bool vote) { return meet(AT_BLOCK, CALLER, 0, vote, -1); }
Bits ballot(Bits mask, bool vote) { return meet(AT_WARP, CALLER, mask, vote, -1); }
Bits exchange(Bits mask, Bits bits, int source) { return meet(AT_WARP, CALLER, mask, bits, source); }
void leave() { threads[thread].returned = CALLER; }

void fence(bool device) {
  fenced_at = ++now;
  if (device) published_at[block] = now;
}

void *watch(Space space, const char *name, const volatile void *initial, Bits bytes, unsigned item) {
  if (space == DYNAMIC) return dynamic_region().name = name, dynamic_shared->item = item, dynamic_shared->data;
  Region &region = add_region(space, name, bytes, item);
  region.allocate();
  if (space == GLOBAL) return memcpy(region.data, const_cast<const void *>(initial), bytes);
  static size_t total;
  if (pc = CALLER; (total += bytes) > STATIC_SHARED_LIMIT)
    STOP("launch", "has %zu bytes of static shared memory, where a GPU allows %u", total, STATIC_SHARED_LIMIT);
  return clear_shared(region), region.data;
}

void limit_threads(unsigned most, unsigned, unsigned) {
  if (pc = CALLER; block_threads > most)
    STOP("launch", "is one of %u, where __launch_bounds__ allows %u", block_threads, most);
}

void describe(bool pointer, const char *type, unsigned bytes) { printf("%d %s %u\n", pointer, type, bytes); }
void assertion_failed(const char *condition) { pc = CALLER, STOP("assertion", "fails the assertion %s", condition); }
void unmodelled(const char *what) { give_up(CALLER, what); }

int print(const char *pattern, ...) {
  static size_t printed;
  va_list values;
  va_start(values, pattern);
  if (printed < MAX_PRINTED) printed += vfprintf(stderr, pattern, values);
  va_end(values);
  return 0;
}

}  // namespace trivet

int main(int count, char **) {
  using namespace trivet;
  if (count > 1) return describe_parameters(), 0;
  gridDim = {unsigned(word()), unsigned(word()), unsigned(word())};
  blockDim = {unsigned(word()), unsigned(word()), unsigned(word())};
  block_threads = blockDim.x * blockDim.y * blockDim.z;
  dynamic_region().bytes = word(), dynamic_shared->allocate();
  poison = word();
  const Bits microseconds = word();
  for (Bits left = word(); left--;) set_variable();

  Region *const buffers = regions + region_count, *const buffers_end = buffers + word();
  for (Region *buffer = buffers; buffer < buffers_end; ++buffer) {
    const char *name = blob();
    const size_t item = word(), bytes = word();
    add_region(GLOBAL, name, bytes, item).allocate();
    receive(buffer->data, bytes);
  }
  for (Bits index = 0, total = word(); index < total; ++index) {
    const Bits buffer = word();  // Counted from 1, or 0 for a value.
    arguments[index] = buffer ? static_cast<void *>(&buffers[buffer - 1].data) : blob();
  }

  set_traps(microseconds);
  run_grid();
  signal(SIGVTALRM, SIG_IGN);
  printf("done\t%llx\t\n", work);
  for (const Region *buffer = buffers; buffer < buffers_end; ++buffer) {  // Its data, and who wrote each element last.
    fwrite(buffer->data, 1, buffer->bytes, stdout);
    for (size_t byte = 0; byte < buffer->bytes; byte += buffer->item)
      fwrite_unlocked(&buffer->cells[byte >> buffer->grain].writes.last.pc, sizeof(CodeAddress), 1, stdout);
  }
}
