// What a kernel under test sees of the runtime, and what the runtime sees of it.
#pragma once

#include "dim3.h"
#include "numbers.h"

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace trivet {

using Bits = unsigned long long;
constexpr Bits ACTIVE = 0;  // As a mask: whichever lanes come here together.

enum Space { GLOBAL, SHARED, DYNAMIC };

// The kernel's unit defines these.
extern const unsigned LANES, STATIC_SHARED_LIMIT;
void run_thread(void *const *arguments);
void describe_parameters();

int barrier(bool vote);  // Returns how many voted true.
Bits ballot(Bits mask, bool vote);
Bits exchange(Bits mask, Bits bits, int source);
void fence(bool device);
void before_atomic(void *address, unsigned bytes, bool compares);
void finish_atomic(void *address, const void *value, unsigned bytes);

// Move a variable to memory that is watched.
void *watch(Space space, const char *name, const volatile void *initial, Bits bytes, unsigned item);
void leave();  // The thread ends by a `return` statement.
void limit_threads(unsigned most, unsigned = 0, unsigned = 0);
void describe(bool pointer, const char *type, unsigned bytes);
[[noreturn]] void unmodelled(const char *what);
[[noreturn]] void assertion_failed(const char *condition);
int print(const char *format, ...);

}  // namespace trivet
