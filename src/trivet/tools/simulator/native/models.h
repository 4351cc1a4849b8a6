// What the models of PTX instructions share, and kernels do not see.
#pragma once

#include "hopper.h"

namespace trivet::ptx {

constexpr unsigned WARP = 32, MAX_SHARED = 256 << 10;

// Going forwards, copies land at once and wgmma runs when it is waited for, which shows a stage that is refilled too
// soon. Going backwards it is the reverse, which shows one that is read too soon.
inline bool copies_are_late() { return launch.backwards; }
inline bool wgmma_is_late() { return !launch.backwards; }

void meet_warp(Site, Collective = nullptr, void *operands = nullptr);

// This thread copies or multiplies, so it must wait for the previous kernel.
void take_role();

// A place in the shared memory of a workgroup of the cluster.
struct Shared {
  unsigned rank, offset;
  unsigned char *pointer() const { return launch.shared[rank] + offset; }
};

// These check the `bytes` at a shared address.
Shared own_shared(Site, unsigned address, unsigned bytes, unsigned alignment);
Shared cluster_shared(Site, unsigned address, unsigned bytes, unsigned alignment);

// Where a swizzle over lines of 32, 64 or 128 bytes moves a shared address.
inline unsigned swizzled(unsigned address, unsigned line_bytes) { return address ^ (address >> 3 & (line_bytes - 16)); }

// Write in the background, and count the bytes on `barrier`.
void deliver(Site, Shared to, const void *data, unsigned bytes, unsigned barrier);

// A thread ends. Returns whether it was its workgroup's last, after which the other two must hold.
bool leave_cluster();
void require_copies_landed();
void require_warpgroups_finished();

}  // namespace trivet::ptx
