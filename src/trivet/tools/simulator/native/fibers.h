// What a simulated thread sees of the scheduler. It names no vendor, and includes nothing: every kernel includes it.
#pragma once

namespace trivet {

// What a kernel's library exports. Mirrored in library.py, as is Launch.
struct Kernel {
  void (*thread)(void *const *arguments);
  const char *access;  // 'r' or 'w' for each pointer.
  unsigned maps;       // How many tensor maps follow the pointers.
  unsigned max_threads, min_resident, cluster;
};

struct Launch {
  const Kernel *kernel;
  void *const *arguments;
  unsigned char *const *shared;  // For each workgroup of a cluster.
  unsigned shared_bytes, grid, threads, subgroup;
  bool overlaps;
  bool backwards;  // Run the last workgroup, subgroup and lane first.
};

struct Index {
  unsigned x;
};

constexpr unsigned MAX_THREADS = 1024, MAX_CLUSTER = 8;
constexpr unsigned char POISON = 0xFF;  // A NaN in every floating-point type.

extern Launch launch;
extern Index thread_index, workgroup_index;
extern unsigned rank;  // Of the running workgroup, in its cluster.

inline unsigned thread_in_cluster() { return rank * launch.threads + thread_index.x; }

// The state of a model, which starts afresh with each cluster.
extern unsigned long long clusters_started;
template <class T> class Fresh {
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

// An instruction of a whole subgroup. It runs once, on what each lane brought.
using Collective = void (*)(void *const *operands, unsigned lanes);

void meet_workgroup(Site site);
void meet_subgroup(Site site, Collective collective = nullptr, void *operands = nullptr);

// What threads may wait for, other than each other. Whoever changes it adds to `changes`.
struct Awaited {
  unsigned changes;
};

// Writes what a thread waits for, should that prove to be a deadlock.
using Describe = void (*)(const Awaited &, char *text, unsigned size);

void await_change(Site site, const Awaited &awaited, Describe describe);

// Let the rest of the cluster run for as long as it can. Work that may take any time finishes after this.
void linger(Site site);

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
