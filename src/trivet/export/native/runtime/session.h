/* What the parts of the runtime share: the session, and the interface of a back end. */

#pragma once

#include "pool.h"
#include "system.h"
#include "tables.h"

#define TRY(call)                         \
    do {                                  \
        const trivet_status tried = call; \
        if (tried) return tried;          \
    } while (0)

/* Point at an array of zeros that lasts as long as the session, or else return. */
#define ALLOCATE(session, pointer, count)                                                                         \
    do {                                                                                                          \
        const size_t wanted = (count) * sizeof *(pointer);                                                        \
        if (!((pointer) = trivet_allocate(session, wanted))) return trivet_out_of_memory("This machine", wanted); \
    } while (0)

enum { MESSAGE_BYTES = 1024 };

/* It has no padding, so lists of them can be compared as bytes. */
typedef struct {
    enum { UPLOAD, LAUNCH, DOWNLOAD } phase; /* A list has them in this order. */
    uint32_t grid;
    size_t launch;
    Region source, target; /* Of a copy. */
} Command;

typedef struct {
    /* Choose a program, and give it memory and kernels. This sets the session's fields from `device` to `pool`. */
    trivet_status (*open)(trivet_session *session, int index);
    /* Start the commands. With `wait`, return once they and all earlier ones are complete. */
    trivet_status (*execute)(trivet_session *session, const Command *commands, size_t count, bool wait);
    /* This follows even an `open` that failed. */
    void (*close)(trivet_session *session);
} Backend;

enum { ANY_GPU = -1 }; /* In place of an index: the best device that is not a software driver. */

extern const Backend trivet_cpu_backend, trivet_vulkan_backend;

struct trivet_session {
    const Backend *backend;
    int threads;
    void *device; /* The back end's own. */
    char description[MESSAGE_BYTES];
    const Program *program;
    char *staging;
    size_t queue_depth; /* How many lists of commands may start with no wait. */
    Pool *pool;
    void *allocations; /* Each starts with a pointer to the one before. */

    Command *commands;
    size_t *sent; /* The bytes of each input whose upload has started already. */
    int64_t *symbols, *sizes;
    int64_t **output_shapes;
    uint64_t entropy, runs;
};

/* The most commands that one stage of the program has: its launches, and the copies of tensors and control words. */
static inline size_t most_commands(const Program *program) {
    return program->launches.count + trivet_model.inputs.count + trivet_model.outputs.count + 2;
}

/* Set this thread's message, and return the status. */
__attribute__((format(printf, 2, 3))) trivet_status trivet_fail(trivet_status status, const char *format, ...);
trivet_status trivet_out_of_memory(const char *what, uint64_t nbytes);

void *trivet_allocate(trivet_session *session, size_t nbytes);
trivet_status trivet_start_pool(trivet_session *session, size_t most_tasks, size_t shared_bytes, bool lingers);

/* The weights' file, or its bytes in memory. */
typedef struct {
    const char *name;
    FILE *file;
    const unsigned char *bytes;
    size_t nbytes, position;
} Weights;

trivet_status trivet_identify_weights(Weights *weights);
trivet_status trivet_load_weights(trivet_session *session, Weights *weights);
