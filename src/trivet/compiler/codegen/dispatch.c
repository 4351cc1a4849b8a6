
/* Spreads the workgroups of a list of launches over threads. It is appended to every CPU kernel, so that a machine
 * with no C compiler can run an artifact. docs/artifact.md describes the interface. */

typedef __INT64_TYPE__ trivet_int;

struct trivet_launch {
    void (*kernel)(void *const *arguments, trivet_int block, void *shared);
    void *const *arguments;
    trivet_int grid;
};

/* Counts of workgroups, each on a cache line of its own: waiting for one does not slow the claims on the other. */
struct trivet_progress {
    _Alignas(64) trivet_int claimed;
    _Alignas(64) trivet_int done;
};

int sched_yield(void);

/* Claim and run chunks of workgroups until none is left. The chunks shrink, so that the threads finish together. */
static void trivet_work(const struct trivet_launch *launch, struct trivet_progress *progress, trivet_int threads,
                        void *shared) {
    trivet_int left, done = 0;
    while ((left = launch->grid - __atomic_load_n(&progress->claimed, __ATOMIC_RELAXED)) > 0) {
        trivet_int run = (left - 1) / (2 * threads) + 1;
        trivet_int first = __atomic_fetch_add(&progress->claimed, run, __ATOMIC_RELAXED);
        for (trivet_int block = first; block < first + run && block < launch->grid; block++, done++)
            launch->kernel(launch->arguments, block, shared);
    }
    if (done) __atomic_fetch_add(&progress->done, done, __ATOMIC_RELEASE);
}

/* Spin at first. After that, the thread that is awaited may well be waiting for this core. */
static void trivet_wait(const struct trivet_launch *launch, struct trivet_progress *progress) {
    for (unsigned spins = 0; __atomic_load_n(&progress->done, __ATOMIC_ACQUIRE) < launch->grid; spins++) {
        if (spins >= 1000) sched_yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
}

/* Up to `threads` threads call this with the same zeroed `progress`. Each returns once every launch is complete, and
 * none waits for another to arrive: a late one passes through the finished launches without touching their memory. */
void trivet_dispatch(const struct trivet_launch *launches, struct trivet_progress *progress, trivet_int count,
                     trivet_int threads, void *shared) {
    for (trivet_int i = 0; i < count; i++) {
        trivet_work(&launches[i], &progress[i], threads, shared);
        trivet_wait(&launches[i], &progress[i]);
    }
}
