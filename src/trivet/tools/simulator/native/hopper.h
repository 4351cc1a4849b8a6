// Models of the PTX instructions that Hopper adds. They take their operands as those of ptx.h do.
#pragma once

#include "ptx.h"

namespace trivet::ptx {

// cluster.cpp
void map_to_rank(Site, unsigned &d, unsigned address, unsigned its_rank);
void cluster_arrive(Site);
void cluster_wait(Site);

// mbarrier.cpp
void barrier_init(Site, unsigned barrier, unsigned arrivals);
void publish_barriers(Site);
void arrive(Site, unsigned barrier, unsigned expected_bytes = 0);
void arrive_in_cluster(Site, unsigned barrier);
void wait_for_phase(Site, unsigned barrier, unsigned parity);
void store_async(Site, unsigned to, float a, float b, unsigned barrier);
void store_async(Site, unsigned to, float a, float b, float c, float d, unsigned barrier);

// tma.cpp
struct TensorCopy {
  unsigned to;
  Address map;
  int axes;
  const int *corner;
  unsigned barrier;
  const int *tap, *ranks;  // Null unless it slides windows, and unless it is a multicast.
};

void start_copy(Site, const TensorCopy &);
void prefetch_map(Site, Address map);

template <int axes, int windows, int multicast, class... Operands>
void copy_tensor(Site site, unsigned to, Address map, Operands... operands) {
  const int rest[] = {static_cast<int>(operands)...};
  const int *tap = windows ? rest + axes + 1 : nullptr, *ranks = multicast ? rest + sizeof...(operands) - 1 : nullptr;
  start_copy(site, {to, map, axes, rest, static_cast<unsigned>(rest[axes]), tap, ranks});
}

// warpgroup.cpp
void wgmma_fence(Site);
void wgmma(Site, Widen, float *sums, unsigned columns, Address a, Address b, bool transposed);
void wgmma(Site, Widen, float *sums, unsigned columns, unsigned a0, unsigned a1, unsigned a2, unsigned a3, Address b,
           bool transposed);
void wgmma_commit(Site);
void wgmma_wait(Site, unsigned may_remain);
void release_registers(Site, unsigned count);
void claim_registers(Site, unsigned count);

}  // namespace trivet::ptx
