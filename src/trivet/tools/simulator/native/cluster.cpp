// The workgroups of a cluster: their windows of shared memory, and barrier.cluster.
#include <stdio.h>

#include "models.h"

namespace trivet::ptx {
namespace {

struct Cluster : WaitObject {  // `changes` numbers the barrier's phases.
  unsigned arrived;         // Of the threads that have not ended.
  unsigned ended, ended_in[MAX_CLUSTER];

  unsigned missing() const { return launch.kernel->cluster * launch.threads - ended - arrived; }

  void advance() {
    if (!missing()) arrived = 0, ++changes;
  }

  static void describe(const WaitObject &cluster, char *text, unsigned size) {
    snprintf(text, size, "%u more threads of the cluster", static_cast<const Cluster &>(cluster).missing());
  }
};

struct Arrival {
  bool made;
  unsigned phase;
};

PerCluster<Cluster> this_cluster;
PerCluster<Arrival> cluster_arrivals[MAX_CLUSTER * MAX_THREADS];

Arrival &own_arrival() { return cluster_arrivals[thread_in_cluster()].get(); }

void require_rank(Site site, unsigned other) {
  if (other >= launch.kernel->cluster)
    fault("named rank %u, in a cluster of %u, in %s", other, launch.kernel->cluster, site);
}

}  // namespace

SharedLocation own_shared(Site site, unsigned address, unsigned bytes, unsigned alignment) {
  if (address / SHARED_WINDOW != rank) fault("gave %s an address outside its own workgroup's shared memory", site);
  return cluster_shared(site, address, bytes, alignment);
}

SharedLocation cluster_shared(Site site, unsigned address, unsigned bytes, unsigned alignment) {
  const unsigned owner = address / SHARED_WINDOW;
  const int offset = static_cast<int>(address % SHARED_WINDOW - SHARED_BASE);
  require_rank(site, owner);
  if (offset < 0 || offset + bytes > launch.shared_bytes)
    fault("accessed byte %d of shared memory, which has %u bytes, in %s, which takes %u there", offset,
          launch.shared_bytes, site, bytes);
  if (offset % alignment)
    fault("gave a misaligned shared address, byte %d, to %s, which takes a multiple of %u", offset, site, alignment);
  if (owner != rank && this_cluster.get().ended_in[owner] == launch.threads)
    fault("accessed workgroup %u, which has ended, in %s", workgroup_index.x - rank + owner, site);
  return {owner, static_cast<unsigned>(offset)};
}

void mapa(Site site, unsigned &d, unsigned address, unsigned target_rank) {
  require_rank(site, target_rank);
  d = target_rank * SHARED_WINDOW + address % SHARED_WINDOW;
}

void cluster_arrive(Site site) {
  Cluster &cluster = this_cluster.get();
  if (own_arrival().made) fault("reached %s again without a barrier.cluster.wait", site);
  own_arrival() = {true, cluster.changes};
  ++cluster.arrived;
  cluster.advance();
}

void cluster_wait(Site site) {
  Cluster &cluster = this_cluster.get();
  if (!own_arrival().made) fault("reached %s without a barrier.cluster.arrive", site);
  if (own_arrival().phase == cluster.changes) wait_for_change(site, cluster, Cluster::describe);
  own_arrival().made = false;
}

bool leave_cluster() {
  Cluster &cluster = this_cluster.get();
  if (own_arrival().made && own_arrival().phase == cluster.changes) --cluster.arrived;
  ++cluster.ended;
  cluster.advance();
  return ++cluster.ended_in[rank] == launch.threads;
}

}  // namespace trivet::ptx
