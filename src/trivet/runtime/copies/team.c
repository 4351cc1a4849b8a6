/* A team of threads that copy memory for one caller at a time.
 *
 * Python's threads can't: each piece would hand over the GIL, which can take as long as copying it. The runtime has no
 * compiler, so tools/generate_team.py puts this file's machine code in team_code.py. It may refer to no symbol.
 */

enum { MONOTONIC = 1, SPINS = 1000 };

struct piece {
    char *target;
    const char *source;
    long nbytes, grain; /* A thread claims `grain` bytes at a time. */
    _Atomic long claimed, done;
};

struct timespec {
    long seconds, nanoseconds;
};

struct team {
    void *(*memcpy)(void *, const void *, unsigned long);
    int (*sem_wait)(void *);
    int (*sem_post)(void *);
    int (*sched_yield)(void);
    int (*clock_gettime)(int, struct timespec *);
    void *semaphore;
    long linger; /* For how many nanoseconds a helper stays awake without work. */

    struct piece *_Atomic pieces; /* They end with an empty one. Between jobs this is null. */
    _Atomic long jobs, wanted;
    _Atomic long awake, working; /* Counts of helpers. */
};

static long now(struct team *team) {
    struct timespec time;
    team->clock_gettime(MONOTONIC, &time);
    return time.seconds * 1000000000 + time.nanoseconds;
}

/* Wake one more helper, if one is wanted. That is slow for the waker too, so those who wake go on to wake others. */
static int recruit(struct team *team) {
    for (long awake = team->awake; awake < team->wanted;)
        if (__c11_atomic_compare_exchange_weak(&team->awake, &awake, awake + 1, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
            return !team->sem_post(team->semaphore);
    return 0;
}

/* All threads work on the same piece, so that pieces end early and in order. */
static void copy(struct team *team, struct piece *piece) {
    for (long at, grain = piece->grain; team->pieces && (at = (piece->claimed += grain) - grain) < piece->nbytes;) {
        long nbytes = piece->nbytes - at < grain ? piece->nbytes - at : grain;
        team->memcpy(piece->target + at, piece->source + at, nbytes);
        piece->done += nbytes;
    }
}

/* Spin at first. After that, the thread that is awaited may well be waiting for this core. */
static void await(struct team *team, _Atomic long *count, long value) {
    for (long spins = 0; *count != value; spins++)
        if (spins >= SPINS) team->sched_yield();
}

static int await_job(struct team *team, long last) {
    for (long start = now(team); team->jobs == last; team->sched_yield())
        if (team->awake > team->wanted || now(team) - start >= team->linger) return 0;
    return 1;
}

/* The life of a helper. */
void serve(struct team *team) {
    for (long job;; team->awake--) {
        while (team->sem_wait(team->semaphore)) {}
        do {
            job = team->jobs;
            while (team->pieces && recruit(team)) {}
            team->working++;
            for (struct piece *piece = team->pieces; piece && piece->nbytes; piece++) copy(team, piece);
            team->working--;
        } while (await_job(team, job));
    }
}

void start(struct team *team, struct piece *pieces, long helpers) {
    team->wanted = helpers;
    team->pieces = pieces;
    team->jobs++;
    recruit(team);
}

/* Return once the piece is copied. The caller never waits for a helper to wake: it copies whatever is unclaimed. */
void finish(struct team *team, struct piece *piece) {
    copy(team, piece);
    await(team, &piece->done, piece->nbytes);
}

/* Once this returns, no helper touches the pieces or their memory. */
void stop(struct team *team) {
    team->pieces = 0;
    await(team, &team->working, 0);
}
