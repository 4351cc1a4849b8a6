// Barriers in shared memory, which count arrivals and bytes, and the background writes that they count.
#include <stdio.h>
#include <string.h>

#include "models.h"

namespace trivet::ptx {
namespace {

constexpr unsigned MAX_COUNT = (1 << 20) - 1, MAX_WRITES = 1 << 18;
// A barrier's state is kept aside. Its own bytes hold this, so that one that is missing or overwritten shows.
constexpr char MARK[8] = {'m', 'b', 'a', 'r', 'r', 'i', 'e', 'r'};

struct Write {
  Site site;
  unsigned offset, bytes;
  Write *next;
};

// Writes that have yet to land. Their data waits in `staged`, and their destination holds poison.
struct Traffic {
  unsigned in_flight[MAX_CLUSTER], used;
  Write *spare;
};

Fresh<Traffic> traffic;
Write writes[MAX_WRITES];
unsigned char staged[MAX_CLUSTER][MAX_SHARED];
Fresh<unsigned> init_fences[MAX_CLUSTER * MAX_THREADS];  // How many each thread has passed.

struct Barrier : Awaited {
  Shared place;
  unsigned maker, fences_before;
  unsigned arrivals, missing_arrivals, phase;
  int missing_bytes;
  Write *incoming;  // Newest first.

  void advance() {
    if (!missing_arrivals && !missing_bytes) missing_arrivals = arrivals, ++phase, ++changes;
  }

  void count_bytes(unsigned bytes) {
    missing_bytes -= bytes;
    advance();
  }

  void arrive(Site site, unsigned expected_bytes) {
    if (!missing_arrivals)
      fault("made too many arrivals in %s: phase %u of the barrier at byte %u has had all %u", site, phase,
            place.offset, arrivals);
    if (expected_bytes > MAX_COUNT) fault("expected %u bytes in %s, of at most %u", expected_bytes, site, MAX_COUNT);
    missing_bytes += expected_bytes;
    --missing_arrivals;
    advance();
  }

  void land_newest() {
    Write &write = *incoming;
    memcpy(launch.shared[place.rank] + write.offset, staged[place.rank] + write.offset, write.bytes);
    incoming = write.next;
    write.next = traffic.get().spare;
    traffic.get().spare = &write;
    --traffic.get().in_flight[place.rank];
    count_bytes(write.bytes);
  }

  static void describe(const Awaited &awaited, char *text, unsigned size) {
    const Barrier &barrier = static_cast<const Barrier &>(awaited);
    snprintf(text, size, "the barrier at byte %u, whose phase %u lacks %u of %u arrivals and %d bytes",
             barrier.place.offset, barrier.phase, barrier.missing_arrivals, barrier.arrivals, barrier.missing_bytes);
  }
};

Fresh<Barrier> barriers[MAX_CLUSTER][MAX_SHARED / 8];

Barrier &barrier_at(Site site, Shared place) {
  Barrier &barrier = barriers[place.rank][place.offset / 8].get();
  const unsigned owner = workgroup_index.x - rank + place.rank;
  if (memcmp(place.pointer(), MARK, 8))
    fault("used an uninitialised or overwritten barrier, at byte %u of workgroup %u, in %s", place.offset, owner, site);
  if (place.rank != rank && init_fences[barrier.maker].get() == barrier.fences_before)
    fault("used the barrier at byte %u of workgroup %u in %s, before a fence.mbarrier_init had published it",
          place.offset, owner, site);
  return barrier;
}

template <unsigned count> void store_floats(Site site, unsigned to, const float (&values)[count], unsigned barrier) {
  deliver(site, cluster_shared(site, to, sizeof values, sizeof values), values, sizeof values, barrier);
}

}  // namespace

void barrier_init(Site site, unsigned barrier, unsigned arrivals) {
  if (arrivals < 1 || arrivals > MAX_COUNT) fault("gave %s a count of %u, outside 1 to %u", site, arrivals, MAX_COUNT);
  const Shared place = own_shared(site, barrier, 8, 8);
  if (!memcmp(place.pointer(), MARK, 8)) fault("initialised the barrier at byte %u again, in %s", place.offset, site);
  memcpy(place.pointer(), MARK, 8);
  const unsigned maker = thread_in_cluster();
  barriers[rank][place.offset / 8].get() = {{}, place, maker, init_fences[maker].get(), arrivals, arrivals};
}

void publish_barriers(Site) { ++init_fences[thread_in_cluster()].get(); }

void arrive(Site site, unsigned barrier, unsigned expected_bytes) {
  barrier_at(site, own_shared(site, barrier, 8, 8)).arrive(site, expected_bytes);
}

void arrive_in_cluster(Site site, unsigned barrier) {
  barrier_at(site, cluster_shared(site, barrier, 8, 8)).arrive(site, 0);
}

// Late writes land here: only those that this wait needs, and only once nothing else can run.
void wait_for_phase(Site site, unsigned address, unsigned parity) {
  if (parity > 1) fault("gave %s a parity of %u", site, parity);
  Barrier &barrier = barrier_at(site, own_shared(site, address, 8, 8));
  while (barrier.phase % 2 == parity) {
    if (barrier.incoming) {
      linger(site);
      while (barrier.incoming && barrier.phase % 2 == parity) barrier.land_newest();
    } else {
      await_change(site, barrier, Barrier::describe);
    }
  }
}

void deliver(Site site, Shared to, const void *data, unsigned bytes, unsigned address) {
  const Shared place = cluster_shared(site, address, 8, 8);
  if (place.rank != to.rank) fault("gave %s a destination in rank %u, but a barrier in %u", site, to.rank, place.rank);
  Barrier &barrier = barrier_at(site, place);
  if (!copies_are_late()) {
    memcpy(to.pointer(), data, bytes);
    return barrier.count_bytes(bytes);
  }
  memcpy(staged[to.rank] + to.offset, data, bytes);
  memset(to.pointer(), POISON, bytes);
  Traffic &state = traffic.get();
  if (!state.spare && state.used == MAX_WRITES) fault("has over %u writes in flight at %s", MAX_WRITES, site);
  Write *write = state.spare ? state.spare : &writes[state.used++];
  if (state.spare) state.spare = write->next;
  *write = {site, to.offset, bytes, barrier.incoming};
  barrier.incoming = write;
  ++barrier.changes;
  ++state.in_flight[to.rank];
}

void store_async(Site site, unsigned to, float a, float b, unsigned barrier) {
  store_floats(site, to, {a, b}, barrier);
}

void store_async(Site site, unsigned to, float a, float b, float c, float d, unsigned barrier) {
  store_floats(site, to, {a, b, c, d}, barrier);
}

void require_copies_landed() {
  if (!traffic.get().in_flight[rank]) return;
  Fresh<Barrier> *barrier = barriers[rank];
  while (!barrier->get().incoming) ++barrier;
  fault("ended its workgroup with copies in flight to it: nothing waited on the barrier at byte %u for %s",
        barrier->get().place.offset, barrier->get().incoming->site);
}

}  // namespace trivet::ptx
