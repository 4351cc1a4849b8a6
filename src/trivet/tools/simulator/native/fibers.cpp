// The scheduler, which runs each thread as a fiber. It lets threads get as far apart as hardware may, so that a
// missing barrier shows: a subgroup runs alone from one workgroup barrier to the next, a lane runs alone from one
// subgroup instruction to the next, and a workgroup yields to the next of its cluster only when all its threads block.
#include "fibers.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "stacks.h"

namespace trivet {

LaunchParams launch;
Index thread_index, workgroup_index;
unsigned rank;
unsigned long long clusters_started;

// Why a launch ended early. Mirrored in library.py.
struct Fault {
  char text[2000];
  void *address;
  bool bad_access;  // Of `address`. The caller knows what lies there, and finishes the text.
};

namespace {

constexpr size_t STACK_BYTES = 256 << 10, STACK_GUARD = 1 << 20;
constexpr Site END = "the end of the kernel";

enum State { READY, WAITING, AT_SUBGROUP, AT_WORKGROUP, ENDED };

struct Fiber {
  char *stack;
  void *stack_pointer;
  State state;
  Site site;               // Where it waits.
  Collective collective;   // If it is AT_SUBGROUP.
  const WaitObject *awaited;  // These three, if it is WAITING.
  unsigned changes_seen;
  Describe describe;

  bool can_run() const { return state == READY || (state == WAITING && awaited->changes != changes_seen); }
};

Fiber cluster_fibers[MAX_CLUSTER][MAX_THREADS];
Fiber *fibers;  // Of the running workgroup.
void *operands[MAX_CLUSTER][MAX_THREADS];
void *scheduler;  // Its stack pointer, while a fiber runs.

unsigned first_lane;              // The first thread of the running subgroup.
unsigned long long lanes_to_run;  // A bit for each of its lanes that has yet to take its turn.

WaitObject idle;  // It changes when no thread can run.
bool has_idle_waiters;

Fault *outcome;
sigjmp_buf escape;

// Switching straight to the next lane, not through the scheduler, lets the host's CPU predict the returns.
void switch_to_next_lane(void **from) {
  if (!lanes_to_run) return switch_stack(from, scheduler);
  const unsigned lane = launch.backwards ? 63 - __builtin_clzll(lanes_to_run) : __builtin_ctzll(lanes_to_run);
  lanes_to_run ^= 1ull << lane;
  thread_index.x = first_lane + lane;
  switch_stack(from, fibers[thread_index.x].stack_pointer);
}

void pause_at(Site site, State state) {
  Fiber &fiber = fibers[thread_index.x];
  fiber.site = site;
  fiber.state = state;
  switch_to_next_lane(&fiber.stack_pointer);
}

void run_fiber() {
  launch.kernel->thread(launch.arguments);
  pause_at(END, ENDED);
}

void require_same_site(unsigned thread, unsigned other) {
  if (fibers[thread].site == fibers[other].site) return;
  thread_index.x = thread;
  fault("reached %s, but thread %u reached %s: a divergent barrier, which can deadlock", fibers[thread].site, other,
        fibers[other].site);
}

// Run a subgroup until it must wait for another. Returns whether anything ran, as run_workgroup does.
bool run_subgroup(unsigned first) {
  thread_index.x = first_lane = first;
  const unsigned lanes = lanes_present();
  Fiber *const own = fibers + first;
  for (bool ran = false;; ran = true) {
    lanes_to_run = 0;
    for (unsigned lane = 0; lane < lanes; ++lane) lanes_to_run |= (own[lane].can_run() ? 1ull : 0) << lane;
    if (!lanes_to_run) return ran;
    while (true) {
      switch_to_next_lane(&scheduler);
      unsigned lane = 0;
      while (lane < lanes && own[lane].state != WAITING) ++lane;
      if (lane < lanes) break;
      for (lane = 1; lane < lanes; ++lane) require_same_site(first, first + lane);
      if (own->state != AT_SUBGROUP) return true;
      if (own->collective) own->collective(operands[rank] + first, lanes);
      lanes_to_run = ~0ull >> (64 - lanes);
    }
  }
}

// Release the threads if all have reached a barrier. A kernel that takes tensor maps is warp-specialised, so some of
// its threads may have ended.
bool pass_workgroup_barrier() {
  const Fiber *arrived = nullptr;
  for (unsigned thread = 0; thread < launch.threads; ++thread) {
    if (fibers[thread].state == WAITING) return false;
    if (!arrived && fibers[thread].state == AT_WORKGROUP) arrived = fibers + thread;
  }
  if (!arrived) return false;
  for (unsigned thread = 0; thread < launch.threads; ++thread) {
    if (fibers[thread].state == ENDED && launch.kernel->maps) continue;
    require_same_site(arrived - fibers, thread);
    fibers[thread].state = READY;
  }
  return true;
}

unsigned in_order(unsigned step, unsigned count) { return launch.backwards ? count - 1 - step : step; }

bool run_workgroup() {
  const unsigned subgroups = (launch.threads + launch.subgroup - 1) / launch.subgroup;
  for (bool ran = false;; ran = true) {
    bool moved = false;
    for (unsigned step = 0; step < subgroups; ++step)
      moved |= run_subgroup(in_order(step, subgroups) * launch.subgroup);
    if (!pass_workgroup_barrier() && !moved) return ran;
  }
}

void enter_workgroup(unsigned cluster, unsigned target_rank) {
  rank = target_rank;
  workgroup_index.x = cluster * launch.kernel->cluster + rank;
  fibers = cluster_fibers[rank];
}

void start_workgroup() {
  memset(launch.shared[rank], POISON, launch.shared_bytes);
  for (unsigned thread = 0; thread < launch.threads; ++thread) {
    Fiber &fiber = fibers[thread];
    if (!fiber.stack && !(fiber.stack = trivet_map(STACK_BYTES, STACK_GUARD))) fault("found no memory for its stack");
    // The stacks are staggered, so that the lanes' frames don't compete for the same cache sets.
    fiber.stack_pointer = fresh_stack(fiber.stack + STACK_BYTES - thread % 32 * 128, run_fiber);
    fiber.state = READY;
  }
}

// Nothing can run. If any thread has yet to end, report each range of threads that wait for the same thing.
void require_no_deadlock(unsigned cluster) {
  char list[sizeof Fault::text], what[200];
  size_t used = 0;
  unsigned blamed_rank = 0;
  for (unsigned other = 0; other < launch.kernel->cluster; ++other) {
    enter_workgroup(cluster, other);
    for (unsigned first = 0, last = 0; first < launch.threads && used < sizeof list; first = ++last) {
      const Fiber &fiber = fibers[first];
      if (fiber.state == ENDED) continue;
      const bool waiting = fiber.state == WAITING;
      while (last + 1 < launch.threads && fibers[last + 1].site == fiber.site &&
             (!waiting || fibers[last + 1].awaited == fiber.awaited))
        ++last;
      if (!used) blamed_rank = other, thread_index.x = first;
      if (waiting) fiber.describe(*fiber.awaited, what, sizeof what);
      used += snprintf(list + used, sizeof list - used, "\n  threads %u to %u of workgroup %u wait in %s for %s", first,
                       last, workgroup_index.x, fiber.site, waiting ? what : "the others");
    }
  }
  enter_workgroup(cluster, blamed_rank);
  if (used) fault("is in a deadlock:%s", list);
}

void run_cluster(unsigned cluster) {
  const unsigned size = launch.kernel->cluster;
  ++clusters_started;
  has_idle_waiters = false;
  for (unsigned step = 0; step < size; ++step) enter_workgroup(cluster, step), start_workgroup();
  while (true) {
    bool moved = false;
    for (unsigned step = 0; step < size; ++step) {
      enter_workgroup(cluster, in_order(step, size));
      moved |= run_workgroup();
    }
    if (moved) continue;
    if (!has_idle_waiters) return require_no_deadlock(cluster);
    has_idle_waiters = false;
    ++idle.changes;
  }
}

// SIGURG is the caller's watchdog. It is ignored by default, so one that comes late does no harm.
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, SIGURG};
struct sigaction previous_actions[NSIG];
pthread_t host_thread;
volatile sig_atomic_t running;

void on_signal(int number, siginfo_t *info, void *) {
  if (!running || !pthread_equal(pthread_self(), host_thread)) {
    // The kernel did not cause it. Restore the previous handler, which runs when the instruction faults again.
    if (number != SIGURG) sigaction(number, &previous_actions[number], nullptr);
    return;
  }
  if (number == SIGURG) fault("was still running at the time limit: a deadlock, or a loop that never ends");
  if (number == SIGFPE) fault("divided an integer by zero, or overflowed in a division");
  if (number == SIGILL || number == SIGTRAP) fault("made a misaligned access");  // -fsanitize=alignment traps.
  const char *address = static_cast<char *>(info->si_addr), *stack = fibers[thread_index.x].stack;
  if (stack - STACK_GUARD <= address && address < stack + STACK_BYTES + STACK_GUARD)
    fault("overran a private array, or its %zu KiB of stack", STACK_BYTES >> 10);
  outcome->address = info->si_addr;
  outcome->bad_access = true;
  fault("accessed");
}

// While this object exists, a signal that the kernel causes ends the launch and not the process.
class SignalHandlers {
  stack_t previous_stack;

 public:
  SignalHandlers() {
    static char memory[256 << 10];
    stack_t stack = {};
    stack.ss_sp = memory;
    stack.ss_size = sizeof memory;
    sigaltstack(&stack, &previous_stack);
    host_thread = pthread_self();
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int number : SIGNALS) sigaction(number, &action, &previous_actions[number]);
  }

  ~SignalHandlers() {
    for (int number : SIGNALS) sigaction(number, &previous_actions[number], nullptr);
    sigaltstack(&previous_stack, nullptr);
  }
};

struct Shuffle {
  unsigned long long given, taken;
  unsigned source;
};

void exchange(void *const *lane_operands, unsigned lanes) {
  for (unsigned lane = 0; lane < lanes; ++lane) {
    Shuffle &shuffle = *static_cast<Shuffle *>(lane_operands[lane]);
    shuffle.taken = static_cast<Shuffle *>(lane_operands[shuffle.source])->given;
  }
}

}  // namespace

void workgroup_barrier(Site site) { pause_at(site, AT_WORKGROUP); }

void converge_subgroup(Site site, Collective collective, void *lane_operands) {
  fibers[thread_index.x].collective = collective;
  operands[rank][thread_index.x] = lane_operands;
  pause_at(site, AT_SUBGROUP);
}

void wait_for_change(Site site, const WaitObject &awaited, Describe describe) {
  Fiber &fiber = fibers[thread_index.x];
  fiber.awaited = &awaited;
  fiber.changes_seen = awaited.changes;
  fiber.describe = describe;
  pause_at(site, WAITING);
}

void yield_until_idle(Site site) {
  has_idle_waiters = true;
  wait_for_change(site, idle, nullptr);
}

unsigned lanes_present() {
  const unsigned remaining = launch.threads - thread_index.x / launch.subgroup * launch.subgroup;
  return remaining < launch.subgroup ? remaining : launch.subgroup;
}

unsigned long long shuffle(Site site, unsigned long long bits, unsigned source_lane) {
  if (source_lane >= lanes_present()) fault("read lane %u, which does not exist, in %s", source_lane, site);
  Shuffle own = {bits, 0, source_lane};
  converge_subgroup(site, exchange, &own);
  return own.taken;
}

void fault(const char *format, ...) {
  running = false;
  char *text = outcome->text;
  const int used = snprintf(text, sizeof Fault::text, "thread %u of workgroup %u ", thread_index.x, workgroup_index.x);
  va_list values;
  va_start(values, format);
  vsnprintf(text + used, sizeof Fault::text - used, format, values);
  va_end(values);
  siglongjmp(escape, 1);
}

// Whether the launch ran to its end. The state above is global, so the caller runs one at a time.
extern "C" bool trivet_run(const LaunchParams *request, Fault *report) {
  launch = *request;
  outcome = report;
  SignalHandlers handlers;
  if (sigsetjmp(escape, 1)) return false;
  running = true;
  const unsigned clusters = launch.grid / launch.kernel->cluster;
  for (unsigned step = 0; step < clusters; ++step) run_cluster(in_order(step, clusters));
  running = false;
  return true;
}

}  // namespace trivet
