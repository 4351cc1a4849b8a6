// The scheduler. A subgroup runs alone from one workgroup barrier to the next, and a lane alone from one subgroup
// instruction to the next: the most that hardware could let one run ahead, so that a missing barrier shows.
#include "fibers.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "stacks.h"

namespace trivet {

Launch launch;
Index thread_index, workgroup_index;

// Why a launch ended early. Mirrored in library.py.
struct Fault {
  char text[400];
  void *address;
  bool bad_access;  // Of `address`. The caller knows what lies there, and finishes the text.
};

namespace {

constexpr size_t STACK_BYTES = 256 << 10, STACK_GUARD = 1 << 20;
constexpr Site END = "the end of the kernel";

struct Fiber {
  char *stack;
  void *stack_pointer;
  Site site;  // Where it waits.
  bool for_subgroup;
  Collective collective;
};

Fiber fibers[MAX_THREADS];
void *operands[MAX_THREADS];
void *scheduler;       // Its stack pointer, while a fiber runs.
unsigned last_thread;  // Of the running subgroup, in running order.

Fault *outcome;
sigjmp_buf escape;

// Wait at `site`. Going straight to the next lane, not through the scheduler, keeps returns predictable.
void pause_at(Site site, bool for_subgroup) {
  Fiber &fiber = fibers[thread_index.x];
  fiber.site = site;
  fiber.for_subgroup = for_subgroup;
  if (thread_index.x == last_thread) return switch_stack(&fiber.stack_pointer, scheduler);
  thread_index.x += launch.backwards ? -1 : 1;
  switch_stack(&fiber.stack_pointer, fibers[thread_index.x].stack_pointer);
}

void run_fiber() {
  launch.kernel->thread(launch.arguments);
  pause_at(END, false);
}

void require_same_site(unsigned first, unsigned count) {
  for (unsigned other = first + 1; other < first + count; ++other) {
    if (fibers[other].site == fibers[first].site) continue;
    thread_index.x = first;
    fault("reached %s, but thread %u reached %s: a divergent barrier, which can deadlock", fibers[first].site, other,
          fibers[other].site);
  }
}

// Run up to a workgroup barrier, or to the end.
void run_subgroup(unsigned first) {
  thread_index.x = first;
  const unsigned lanes = lanes_present();
  last_thread = launch.backwards ? first : first + lanes - 1;
  while (true) {
    thread_index.x = launch.backwards ? first + lanes - 1 : first;
    switch_stack(&scheduler, fibers[thread_index.x].stack_pointer);
    require_same_site(first, lanes);
    if (!fibers[first].for_subgroup) return;
    if (fibers[first].collective) fibers[first].collective(operands + first, lanes);
  }
}

unsigned in_order(unsigned step, unsigned count) { return launch.backwards ? count - 1 - step : step; }

void run_workgroup() {
  memset(launch.shared, POISON, launch.shared_bytes);
  for (unsigned thread = 0; thread < launch.threads; ++thread) {
    Fiber &fiber = fibers[thread];
    if (!fiber.stack && !(fiber.stack = trivet_map(STACK_BYTES, STACK_GUARD))) fault("found no memory for its stack");
    // Staggered, or every lane's frame would compete for the same cache sets.
    fiber.stack_pointer = fresh_stack(fiber.stack + STACK_BYTES - thread % 32 * 128, run_fiber);
  }
  const unsigned subgroups = (launch.threads + launch.subgroup - 1) / launch.subgroup;
  do {
    for (unsigned step = 0; step < subgroups; ++step) run_subgroup(in_order(step, subgroups) * launch.subgroup);
    require_same_site(0, launch.threads);
  } while (fibers[0].site != END);
}

// SIGURG is the caller's watchdog. It is ignored by default, so one that comes late does no harm.
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, SIGURG};
struct sigaction previous_actions[NSIG];
pthread_t host_thread;
volatile sig_atomic_t running;

void on_signal(int number, siginfo_t *info, void *) {
  if (!running || !pthread_equal(pthread_self(), host_thread)) {
    // Not the kernel's doing. The instruction will fault again, into the handler that it would have had.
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

// While one lives, a signal that the kernel causes ends the launch and not the process.
class Traps {
  stack_t previous_stack;

 public:
  Traps() {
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

  ~Traps() {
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

void meet_workgroup(Site site) { pause_at(site, false); }

void meet_subgroup(Site site, Collective collective, void *lane_operands) {
  fibers[thread_index.x].collective = collective;
  operands[thread_index.x] = lane_operands;
  pause_at(site, true);
}

unsigned lanes_present() {
  const unsigned remaining = launch.threads - thread_index.x / launch.subgroup * launch.subgroup;
  return remaining < launch.subgroup ? remaining : launch.subgroup;
}

unsigned long long shuffle_xor(Site site, unsigned long long bits, unsigned lane_mask) {
  Shuffle shuffle = {bits, 0, (thread_index.x % launch.subgroup) ^ lane_mask};
  if (shuffle.source >= lanes_present()) fault("read lane %u, which does not exist, in %s", shuffle.source, site);
  meet_subgroup(site, exchange, &shuffle);
  return shuffle.taken;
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
extern "C" bool trivet_run(const Launch *request, Fault *report) {
  launch = *request;
  outcome = report;
  Traps traps;
  if (sigsetjmp(escape, 1)) return false;
  running = true;
  for (unsigned step = 0; step < launch.grid; ++step) {
    workgroup_index.x = in_order(step, launch.grid);
    run_workgroup();
  }
  running = false;
  return true;
}

}  // namespace trivet
