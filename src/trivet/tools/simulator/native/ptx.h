// Models of PTX instructions. Each takes its site, then the instruction's operands in PTX's order, vectors flattened.
#pragma once

#include "fibers.h"
#include "numbers.h"

namespace trivet::ptx {

// Shared addresses start above zero, as they can on hardware, so that a bare offset is not taken for one.
constexpr unsigned SHARED_BASE = 1024;
// Each workgroup of a cluster has a window of addresses, so its rank is in their high bits.
constexpr unsigned SHARED_WINDOW = 1 << 24;

using Address = unsigned long long;

// These bracket every thread.
void begin_thread();
void end_thread();

void widen(Site, float &d, unsigned short a);
void narrow(Site, unsigned short &d, float a);
inline void narrow_to_bfloat(Site, unsigned short &d, float a) { d = to_bfloat(a); }
void narrow_pair(Site, unsigned &d, float upper, float lower);
void exp2_ftz(Site, float &d, float a);
void reciprocal_ftz(Site, float &d, float a);
inline void greatest(Site, float &d, float a, float b) { d = a < b || b != b ? b : a; }
inline void least(Site, float &d, float a, float b) { d = b < a || b != b ? b : a; }

// m16n8k8, then m16n8k16.
void mma(Site, Widen, float &d0, float &d1, float &d2, float &d3, unsigned a0, unsigned a1, unsigned b0,
         float c0, float c1, float c2, float c3);
void mma(Site, Widen, float &d0, float &d1, float &d2, float &d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3,
         unsigned b0, unsigned b1, float c0, float c1, float c2, float c3);

void ldmatrix(Site, unsigned &d0, unsigned row);
void ldmatrix(Site, unsigned &d0, unsigned &d1, unsigned row);
void ldmatrix(Site, unsigned &d0, unsigned &d1, unsigned &d2, unsigned &d3, unsigned row);
void ldmatrix_trans(Site, unsigned &d0, unsigned row);
void ldmatrix_trans(Site, unsigned &d0, unsigned &d1, unsigned row);
void ldmatrix_trans(Site, unsigned &d0, unsigned &d1, unsigned &d2, unsigned &d3, unsigned row);

void copy_async(Site, unsigned to, Address from, unsigned bytes, unsigned from_bytes);
inline void copy_async(Site site, unsigned to, Address from, unsigned bytes) {
  copy_async(site, to, from, bytes, bytes);
}
void commit_group(Site);
void wait_group(Site, unsigned may_remain);

void wait_for_prerequisites(Site);
inline void launch_dependents(Site) {}
inline void prefetch(Site, Address) {}

}  // namespace trivet::ptx
