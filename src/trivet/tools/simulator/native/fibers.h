// What a simulated thread sees of the scheduler. Every kernel includes this file, so it includes nothing.
#pragma once

namespace trivet {

// What a kernel's library exports. Mirrored in library.py, as is LaunchParams.
struct KernelDescriptor {
  void (*thread)(void *const *arguments);
  const char *access;  // For each pointer: 'r', 'w', or 'f' for fault words.
  unsigned maps;       // How many tensor maps follow the pointers.
  unsigned max_threads, min_blocks, cluster;
};

struct LaunchParams {
  const KernelDescriptor *kernel;
  void *const *arguments;
  unsigned char *const *shared;  // For each workgroup of a cluster.
  unsigned shared_bytes, grid, threads, subgroup;
  bool dependent_launch;
  bool backwards;  // Run the last workgroup, subgroup and lane first.
};

struct Index {
  unsigned x;
};

constexpr unsigned MAX_THREADS = 1024, MAX_CLUSTER = 8;
constexpr unsigned char POISON = 0xFF;  // A NaN in every floating-point type.

extern LaunchParams launch;
extern Index thread_index, workgroup_index;
extern unsigned rank;  // Of the running workgroup, in its cluster.

inline unsigned thread_in_cluster() { return rank * launch.threads + thread_index.x; }

// State that is reset to zero when each cluster starts.
extern unsigned long long clusters_started;
template <class T> class PerCluster {
  T value;
  unsigned long long cluster;

 public:
  T &get() {
    if (cluster != clusters_started) value = {}, cluster = clusters_started;
    return value;
  }
};

// A literal that names one place in the source. Threads are at the same place if the pointers are equal.
using Site = const char *;
#define TRIVET_QUOTE(text) #text
#define TRIVET_SITE_AT(name, line) name " on line " TRIVET_QUOTE(line)
#define TRIVET_SITE(name) TRIVET_SITE_AT(name, __LINE__)

// An instruction of a whole subgroup. It runs once, when all lanes have arrived, and gets each lane's operands.
using Collective = void (*)(void *const *operands, unsigned lanes);

void workgroup_barrier(Site site);
void converge_subgroup(Site site, Collective collective = nullptr, void *operands = nullptr);

// Something that threads can block on, such as an mbarrier. Code that changes it increments `changes`, to wake them.
struct WaitObject {
  unsigned changes;
};

// Writes what a thread is waiting for, for the report of a deadlock.
using Describe = void (*)(const WaitObject &, char *text, unsigned size);

void wait_for_change(Site site, const WaitObject &awaited, Describe describe);

// Let the rest of the cluster run until it blocks. Asynchronous work that finishes after this is as late as it can be.
void yield_until_idle(Site site);

// How many lanes this thread's subgroup has. A workgroup's last subgroup may be short.
unsigned lanes_present();

unsigned long long shuffle(Site site, unsigned long long bits, unsigned source_lane);

// End the launch. The text continues "thread 3 of workgroup 1 ...".
[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Converts to whichever pointer a kernel takes.
struct Pointer {
  void *address;
  template <class T> operator T *() const { return static_cast<T *>(address); }
};

}  // namespace trivet
