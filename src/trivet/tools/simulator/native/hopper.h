// Models of the PTX instructions that Hopper adds. They take their operands as those of ptx.h do.
#pragma once

#include "ptx.h"

namespace trivet::ptx {

// cluster.cpp
void mapa(Site, unsigned &d, unsigned address, unsigned target_rank);
void cluster_arrive(Site);
void cluster_wait(Site);

// mbarrier.cpp
void mbarrier_init(Site, unsigned barrier, unsigned arrivals);
void fence_mbarrier_init(Site);
void mbarrier_arrive(Site, unsigned barrier, unsigned expected_bytes = 0);
void mbarrier_arrive_cluster(Site, unsigned barrier);
void mbarrier_wait(Site, unsigned barrier, unsigned parity);
void store_async(Site, unsigned to, const void *data, unsigned bytes, unsigned barrier);
template <class T> void st_async(Site site, unsigned to, T a, T b, unsigned barrier) {
  const T values[] = {a, b};
  store_async(site, to, values, sizeof values, barrier);
}
template <class T> void st_async(Site site, unsigned to, T a, T b, T c, T d, unsigned barrier) {
  const T values[] = {a, b, c, d};
  store_async(site, to, values, sizeof values, barrier);
}

// tma.cpp
struct TmaLoad {
  unsigned to;
  Address map;
  int axes;
  const int *coordinates;
  unsigned barrier;
  const int *offsets;   // Null unless the mode is im2col.
  const int *cta_mask;  // Null unless it is a multicast.
};

void start_tma_load(Site, const TmaLoad &);
void prefetch_tensormap(Site, Address map);
inline void fence_proxy_async(Site) {}

template <int axes, int im2col, int multicast, class... Operands>
void cp_async_bulk_tensor(Site site, unsigned to, Address map, Operands... operands) {
  const int rest[] = {static_cast<int>(operands)...};
  const int *offsets = im2col ? rest + axes + 1 : nullptr;
  const int *cta_mask = multicast ? rest + sizeof...(operands) - 1 : nullptr;
  start_tma_load(site, {to, map, axes, rest, static_cast<unsigned>(rest[axes]), offsets, cta_mask});
}

// warpgroup.cpp
void wgmma_fence(Site);
void wgmma(Site, OperandTypes, void *accumulators, unsigned n, Address a, Address b, bool accumulates, bool transposed,
           unsigned a0 = 0, unsigned a1 = 0, unsigned a2 = 0, unsigned a3 = 0);
void wgmma_commit(Site);
void wgmma_wait(Site, unsigned pending);
void setmaxnreg_dec(Site, unsigned count);
void setmaxnreg_inc(Site, unsigned count);

}  // namespace trivet::ptx
