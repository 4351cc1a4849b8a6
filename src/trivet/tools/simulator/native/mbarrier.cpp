// mbarriers, which count arrivals and transaction bytes, and the asynchronous writes that complete on them.
#include <stdio.h>
#include <string.h>

#include "models.h"

namespace trivet::ptx {
namespace {

constexpr unsigned MAX_COUNT = (1 << 20) - 1, MAX_WRITES = 1 << 18;
// An mbarrier's state is kept outside shared memory. Its 8 bytes there hold this mark, to show that it is intact.
constexpr char MARK[8] = {'m', 'b', 'a', 'r', 'r', 'i', 'e', 'r'};

struct Write {
  Site site;
  unsigned offset, bytes;
  Write *next;
};

// Writes that have yet to land. Their data waits in `staged`, and their destination holds poison.
struct PendingWrites {
  unsigned in_flight[MAX_CLUSTER], used;
  Write *spare;
};

PerCluster<PendingWrites> pending_writes;
Write writes[MAX_WRITES];
unsigned char staged[MAX_CLUSTER][MAX_SHARED];
PerCluster<unsigned> init_fences[MAX_CLUSTER * MAX_THREADS];  // How many each thread has passed.

struct Mbarrier : WaitObject {
  SharedLocation place;
  unsigned initialiser, fences_before;
  unsigned arrivals, pending_count, phase;
  int tx_count;
  Write *incoming;  // Newest first.

  void advance() {
    if (!pending_count && !tx_count) pending_count = arrivals, ++phase, ++changes;
  }

  void complete_tx(unsigned bytes) {
    tx_count -= bytes;
    advance();
  }

  void arrive(Site site, unsigned expected_bytes) {
    if (!pending_count)
      fault("made too many arrivals in %s: phase %u of the mbarrier at byte %u has had all %u", site, phase,
            place.offset, arrivals);
    if (expected_bytes > MAX_COUNT) fault("expected %u bytes in %s, of at most %u", expected_bytes, site, MAX_COUNT);
    tx_count += expected_bytes;
    --pending_count;
    advance();
  }

  void land_newest() {
    Write &write = *incoming;
    memcpy(launch.shared[place.rank] + write.offset, staged[place.rank] + write.offset, write.bytes);
    incoming = write.next;
    write.next = pending_writes.get().spare;
    pending_writes.get().spare = &write;
    --pending_writes.get().in_flight[place.rank];
    complete_tx(write.bytes);
  }

  static void describe(const WaitObject &awaited, char *text, unsigned size) {
    const Mbarrier &barrier = static_cast<const Mbarrier &>(awaited);
    snprintf(text, size, "the mbarrier at byte %u, whose phase %u lacks %u of %u arrivals and %d bytes",
             barrier.place.offset, barrier.phase, barrier.pending_count, barrier.arrivals, barrier.tx_count);
  }
};

PerCluster<Mbarrier> barriers[MAX_CLUSTER][MAX_SHARED / 8];

Mbarrier &mbarrier_at(Site site, SharedLocation place) {
  Mbarrier &barrier = barriers[place.rank][place.offset / 8].get();
  const unsigned owner = workgroup_index.x - rank + place.rank;
  if (memcmp(place.pointer(), MARK, 8))
    fault("used an uninitialised or overwritten mbarrier, at byte %u of workgroup %u, in %s", place.offset, owner,
          site);
  if (place.rank != rank && init_fences[barrier.initialiser].get() == barrier.fences_before)
    fault("used the mbarrier at byte %u of workgroup %u in %s, before a fence.mbarrier_init had published it",
          place.offset, owner, site);
  return barrier;
}

}  // namespace

void mbarrier_init(Site site, unsigned barrier, unsigned arrivals) {
  if (arrivals < 1 || arrivals > MAX_COUNT) fault("gave %s a count of %u, outside 1 to %u", site, arrivals, MAX_COUNT);
  const SharedLocation place = own_shared(site, barrier, 8, 8);
  if (!memcmp(place.pointer(), MARK, 8)) fault("initialised the mbarrier at byte %u again, in %s", place.offset, site);
  memcpy(place.pointer(), MARK, 8);
  const unsigned initialiser = thread_in_cluster();
  barriers[rank][place.offset / 8].get() = {{}, place, initialiser, init_fences[initialiser].get(), arrivals, arrivals};
}

void fence_mbarrier_init(Site) { ++init_fences[thread_in_cluster()].get(); }

void mbarrier_arrive(Site site, unsigned barrier, unsigned expected_bytes) {
  mbarrier_at(site, own_shared(site, barrier, 8, 8)).arrive(site, expected_bytes);
}

void mbarrier_arrive_cluster(Site site, unsigned barrier) {
  mbarrier_at(site, cluster_shared(site, barrier, 8, 8)).arrive(site, 0);
}

// Delayed writes complete here, as late as they can: only those that this wait needs, and once nothing else can run.
void mbarrier_wait(Site site, unsigned address, unsigned parity) {
  if (parity > 1) fault("gave %s a parity of %u", site, parity);
  Mbarrier &barrier = mbarrier_at(site, own_shared(site, address, 8, 8));
  while (barrier.phase % 2 == parity) {
    if (barrier.incoming) {
      yield_until_idle(site);
      while (barrier.incoming && barrier.phase % 2 == parity) barrier.land_newest();
    } else {
      wait_for_change(site, barrier, Mbarrier::describe);
    }
  }
}

void write_async(Site site, SharedLocation to, const void *data, unsigned bytes, unsigned address) {
  const SharedLocation place = cluster_shared(site, address, 8, 8);
  if (place.rank != to.rank) fault("gave %s an address in rank %u, but an mbarrier in %u", site, to.rank, place.rank);
  Mbarrier &barrier = mbarrier_at(site, place);
  if (!copies_are_late()) {
    memcpy(to.pointer(), data, bytes);
    return barrier.complete_tx(bytes);
  }
  memcpy(staged[to.rank] + to.offset, data, bytes);
  memset(to.pointer(), POISON, bytes);
  PendingWrites &state = pending_writes.get();
  if (!state.spare && state.used == MAX_WRITES) fault("has over %u writes in flight at %s", MAX_WRITES, site);
  Write *write = state.spare ? state.spare : &writes[state.used++];
  if (state.spare) state.spare = write->next;
  *write = {site, to.offset, bytes, barrier.incoming};
  barrier.incoming = write;
  ++barrier.changes;
  ++state.in_flight[to.rank];
}

void store_async(Site site, unsigned to, const void *data, unsigned bytes, unsigned barrier) {
  write_async(site, cluster_shared(site, to, bytes, bytes), data, bytes, barrier);
}

void require_copies_landed() {
  if (!pending_writes.get().in_flight[rank]) return;
  PerCluster<Mbarrier> *barrier = barriers[rank];
  while (!barrier->get().incoming) ++barrier;
  fault("ended its workgroup with copies in flight to it: nothing waited on the mbarrier at byte %u for %s",
        barrier->get().place.offset, barrier->get().incoming->site);
}

}  // namespace trivet::ptx
