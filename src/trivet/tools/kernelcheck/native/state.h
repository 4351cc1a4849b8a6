// The launch's threads, the order that barriers put on what they do, and how a fault is reported.
#pragma once

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace trivet {

constexpr unsigned MAX_THREADS = 1024;

using CodeAddress = unsigned;  // An address in the kernel's code. The program is not position independent.
#define CALLER CodeAddress(reinterpret_cast<size_t>(__builtin_return_address(0)) - 1)

enum State { READY, AT_WARP, AT_BLOCK, ENDED };

struct Thread {
  dim3 index;
  char *stack;
  void *stack_pointer;
  State state;
  CodeAddress pc;           // Where it waits.
  Bits mask, given, taken;  // Of the warp's instruction or the barrier at which it waits.
  int source;               // The lane that a shuffle reads, or -1 for a vote.
  CodeAddress returned;     // Its `return` statement, if it ended by one.
  CodeAddress reread;       // The address of its latest repeated read, which may be a polling loop.
  unsigned synced_at[64];   // When it last synchronised with each lane, in a group smaller than the warp.
};

Thread threads[MAX_THREADS];
unsigned thread, block, block_threads;  // The running thread, and its block.
CodeAddress pc;                         // The last code address that it passed.
unsigned char poison;                   // What unset memory holds.
Bits work;                              // A measure of the launch's cost that does not depend on the machine's load.

// A logical clock, which advances whenever threads synchronise, fence or use an atomic.
unsigned now = 1, block_synced_at, warp_synced_at[MAX_THREADS / 32], acquired_at;
unsigned *published_at, fenced_at;  // By each block to the grid, and by this block to itself.

struct Text {
  char letters[160];
};

Text format(const char *pattern, ...) {
  Text text;
  va_list values;
  va_start(values, pattern);
  vsnprintf(text.letters, sizeof text.letters, pattern, values);
  va_end(values);
  return text;
}

dim3 unravel(unsigned rank, dim3 extent) {
  return {rank % extent.x, rank / extent.x % extent.y, rank / extent.x / extent.y};
}

Text coordinates(unsigned rank, dim3 extent) {
  const dim3 at = unravel(rank, extent);
  return format(extent.z > 1 ? "(%u, %u, %u)" : extent.y > 1 ? "(%u, %u)" : "%u", at.x, at.y, at.z);
}

Text who(unsigned its_thread = thread, unsigned its_block = block) {
  const Text in_block = coordinates(its_thread, blockDim), in_grid = coordinates(its_block, gridDim);
  return format("thread %s of block %s", in_block.letters, in_grid.letters);
}

// Print one line for program.py. In the text, @ and a hexadecimal code address stand for a line of the source.
#define REPORT(kind, pattern, ...) \
  printf("%s\t%x\t%s " pattern "\n", kind, pc, who().letters __VA_OPT__(,) __VA_ARGS__)
#define REPORT_ONCE(...) for (static bool said; !said; said = true) REPORT(__VA_ARGS__)
#define STOP(...) (REPORT(__VA_ARGS__), fflush(stdout), _exit(0))

void give_way();

}  // namespace trivet
