// What the models of PTX instructions share, and kernels do not see.
#pragma once

#include "hopper.h"

namespace trivet::ptx {

constexpr unsigned WARP = 32, MAX_SHARED = 256 << 10;

// Every launch runs twice. Forwards, copies complete at once and wgmma runs only when it is waited for, which exposes a
// stage that is refilled too soon. Backwards it is the reverse, which exposes a stage that is read too soon.
inline bool copies_are_late() { return launch.backwards; }
inline bool wgmma_is_late() { return !launch.backwards; }

// Add an exact sum of products to an accumulator. A float is then truncated: for fp8 operands, to 14 bits.
void add_products(OperandType, void *accumulator, double products);

void converge_warp(Site, Collective = nullptr, void *operands = nullptr);

// Note that this thread issues a TMA load or a wgmma, and so must wait for the previous kernel.
void require_grid_dependency_wait();

// A place in the shared memory of a workgroup of the cluster.
struct SharedLocation {
  unsigned rank, offset;
  unsigned char *pointer() const { return launch.shared[rank] + offset; }
};

// Resolve a shared address, and fault unless the `bytes` there are aligned and in bounds.
SharedLocation own_shared(Site, unsigned address, unsigned bytes, unsigned alignment);
SharedLocation cluster_shared(Site, unsigned address, unsigned bytes, unsigned alignment);

// Where a swizzle over 32, 64 or 128 bytes moves a shared address.
inline unsigned swizzled(unsigned address, unsigned bytes) { return address ^ (address >> 3 & (bytes - 16)); }

// Write asynchronously, and count the bytes on the mbarrier at `barrier`.
void write_async(Site, SharedLocation to, const void *data, unsigned bytes, unsigned barrier);

// Note that a thread has ended. Returns whether it was its workgroup's last, when the two checks below must pass.
bool leave_cluster();
void require_copies_landed();
void require_warpgroups_finished();

}  // namespace trivet::ptx
