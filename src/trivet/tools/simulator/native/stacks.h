// Guarded memory, and switching between stacks without the system calls that swapcontext makes.
#pragma once

#include <stddef.h>
#include <sys/mman.h>

// Lazily committed pages between two inaccessible guards, or null. Both sizes are whole pages.
extern "C" char *trivet_map(size_t bytes, size_t guard) {
  void *whole = mmap(nullptr, bytes + 2 * guard, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (whole == MAP_FAILED) return nullptr;
  char *inner = static_cast<char *>(whole) + guard;
  if (mprotect(inner, bytes, PROT_READ | PROT_WRITE) == 0) return inner;
  munmap(whole, bytes + 2 * guard);
  return nullptr;
}

extern "C" void trivet_unmap(char *inner, size_t bytes, size_t guard) { munmap(inner - guard, bytes + 2 * guard); }

extern "C" int trivet_make_read_only(char *inner, size_t bytes) { return mprotect(inner, bytes, PROT_READ); }

namespace trivet {

// Push the callee-saved registers, store the stack pointer in `from`, and return on the stack `to`.
__attribute__((visibility("hidden"))) void switch_stack(void **from, void *to) asm("trivet_switch_stack");

#if defined(__x86_64__)
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(R"(
  .text
  .p2align 4
  .globl trivet_switch_stack
trivet_switch_stack:
  .irp name, rbp, rbx, r12, r13, r14, r15
  pushq %\name
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  popq %\name
  .endr
  ret
)");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
asm(R"(
  .macro saved_registers move
  \move x19, x20, [sp, #0]
  \move x21, x22, [sp, #16]
  \move x23, x24, [sp, #32]
  \move x25, x26, [sp, #48]
  \move x27, x28, [sp, #64]
  \move x29, x30, [sp, #80]
  \move d8, d9, [sp, #96]
  \move d10, d11, [sp, #112]
  \move d12, d13, [sp, #128]
  \move d14, d15, [sp, #144]
  .endm
  .text
  .p2align 4
  .globl trivet_switch_stack
trivet_switch_stack:
  sub sp, sp, #160
  saved_registers stp
  mov x9, sp
  str x9, [x0]
  mov sp, x1
  saved_registers ldp
  add sp, sp, #160
  ret
)");
#else
#error "The simulator runs on x86-64 and AArch64."
#endif

// A stack pointer at which switch_stack enters `start`, which must not return. `top` is 16-byte aligned.
inline void *fresh_stack(char *top, void (*start)()) {
  void **frame = reinterpret_cast<void **>(top) - FRAME_WORDS;
  frame[RETURN_WORD] = reinterpret_cast<void *>(start);
  return frame;
}

}  // namespace trivet
