/* Opening and closing a session, and errors. */

#include "session.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 256, MOST_THREADS = 1024 };

static _Thread_local char message[MESSAGE_BYTES];

const char *trivet_message(void) { return message; }

trivet_status trivet_fail(trivet_status status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    return status;
}

trivet_status trivet_out_of_memory(const char *what, uint64_t nbytes) {
    return trivet_fail(TRIVET_OUT_OF_MEMORY,
                       "%s has no room for %.0f MiB more. Export the model with smaller shapes, or in fp16.", what,
                       (double)nbytes / (1 << 20));
}

int trivet_input_count(void) { return (int)trivet_model.inputs.count; }
int trivet_output_count(void) { return (int)trivet_model.outputs.count; }

const trivet_port *trivet_input(int index) {
    return 0 <= index && index < trivet_input_count() ? &trivet_model.inputs.at[index] : NULL;
}

const trivet_port *trivet_output(int index) {
    return 0 <= index && index < trivet_output_count() ? &trivet_model.outputs.at[index] : NULL;
}

const char *trivet_device(const trivet_session *session) { return session ? session->description : ""; }

void *trivet_allocate(trivet_session *session, size_t nbytes) {
    void **link = calloc(1, sizeof *link + ALIGNMENT + nbytes);
    if (!link) return NULL;
    *link = session->allocations;
    session->allocations = link;
    return (char *)(link + 1) + -(uintptr_t)(link + 1) % ALIGNMENT;
}

trivet_status trivet_start_pool(trivet_session *session, size_t most_tasks, size_t shared_bytes, bool lingers) {
    if ((session->pool = trivet_pool_start(session->threads, most_tasks, shared_bytes, lingers))) return TRIVET_OK;
    return trivet_fail(TRIVET_OUT_OF_MEMORY, "This machine can't start %d threads. Ask for fewer.", session->threads);
}

void trivet_close(trivet_session *session) {
    if (!session) return;
    session->backend->close(session);
    trivet_pool_stop(session->pool);
    for (void **link = session->allocations, **earlier; link; link = earlier) {
        earlier = *link;
        free(link);
    }
    free(session);
}

static trivet_status prepare(trivet_session *session, int index, Weights *weights) {
    TRY(session->backend->open(session, index));
    const Program *program = session->program;
    ALLOCATE(session, session->sent, trivet_model.inputs.count);
    ALLOCATE(session, session->commands, most_commands(program));
    ALLOCATE(session, session->symbols, program->most_symbols);
    ALLOCATE(session, session->sizes, program->most_sizes);
    ALLOCATE(session, session->output_shapes, trivet_model.outputs.count);
    for (size_t i = 0; i < trivet_model.outputs.count; i++)
        ALLOCATE(session, session->output_shapes[i], (size_t)trivet_model.outputs.at[i].rank);
    session->entropy = trivet_nanoseconds() * 0x9e3779b97f4a7c15u ^ (uintptr_t)session;
    return trivet_load_weights(session, weights);
}

static trivet_status open_on(const Backend *backend, int index, int threads, Weights *weights,
                             trivet_session **opened) {
    trivet_session *session = calloc(1, sizeof *session);
    if (!session) return trivet_out_of_memory("This machine", sizeof *session);
    session->backend = backend;
    session->threads = threads ? threads : trivet_cores();
    const trivet_status status = prepare(session, index, weights);
    if (status) trivet_close(session);
    else *opened = session;
    return status;
}

static trivet_status open_on_vulkan(int index, int threads, Weights *weights, trivet_session **session) {
#ifdef TRIVET_VULKAN
    return open_on(&trivet_vulkan_backend, index, threads, weights, session);
#else
    (void)index, (void)threads, (void)weights, (void)session;
    return trivet_fail(TRIVET_NO_DEVICE, "This build has no kernels for Vulkan. Export with --target vulkan.");
#endif
}

static trivet_status open_best(int threads, Weights *weights, trivet_session **session) {
    const trivet_status on_gpu = open_on_vulkan(ANY_GPU, threads, weights, session);
    if (on_gpu == TRIVET_OK || on_gpu == TRIVET_BAD_WEIGHTS) return on_gpu;
    char why[MESSAGE_BYTES], first[MESSAGE_BYTES];
    strcpy(why, message);
    const trivet_status on_cpu = open_on(&trivet_cpu_backend, 0, threads, weights, session);
    if (on_cpu == TRIVET_NO_DEVICE) return trivet_fail(on_gpu, "%s %s", why, strcpy(first, message));
    if (on_cpu) return on_cpu;
    char *description = (*session)->description;
    snprintf(description, MESSAGE_BYTES, "%.200s. No GPU is in use: %.800s", strcpy(first, description), why);
    return TRIVET_OK;
}

/* The N of "vulkan:N", 0 for "vulkan", and otherwise -1. */
static int vulkan_index(const char *device) {
    if (!strcmp(device, "vulkan")) return 0;
    const size_t digits = strncmp(device, "vulkan:", 7) ? 0 : strspn(device + 7, "0123456789");
    return 0 < digits && digits < 5 && !device[7 + digits] ? atoi(device + 7) : -1;
}

static trivet_status open_from(Weights *weights, const trivet_options *options, trivet_session **session) {
    const char *device = options && options->device ? options->device : "auto";
    const int threads = options ? options->threads : 0, index = vulkan_index(device);
    if (threads < 0 || threads > MOST_THREADS)
        return trivet_fail(TRIVET_BAD_ARGUMENT, "Ask for 1 to %d threads, or 0 for all cores, not %d.", MOST_THREADS,
                           threads);
    TRY(trivet_identify_weights(weights));
    if (!strcmp(device, "auto")) return open_best(threads, weights, session);
    if (!strcmp(device, "cpu")) return open_on(&trivet_cpu_backend, 0, threads, weights, session);
    if (index >= 0) return open_on_vulkan(index, threads, weights, session);
    return trivet_fail(TRIVET_BAD_ARGUMENT, "There is no device '%s'. Choose auto, cpu, vulkan or vulkan:N.", device);
}

static trivet_status begin(const void *weights, trivet_session **session) {
    if (session) *session = NULL;
    if (weights && session) return TRIVET_OK;
    return trivet_fail(TRIVET_BAD_ARGUMENT, "Opening needs the weights and a place for the session, but got null.");
}

trivet_status trivet_open(const char *path, const trivet_options *options, trivet_session **session) {
    TRY(begin(path, session));
    Weights weights = {.name = path, .file = trivet_fopen(path, false)};
    if (!weights.file)
        return trivet_fail(TRIVET_BAD_WEIGHTS, "Can't read %s: %s. Check the path.", path, strerror(errno));
    const trivet_status status = open_from(&weights, options, session);
    fclose(weights.file);
    return status;
}

trivet_status trivet_open_memory(const void *bytes, size_t nbytes, const trivet_options *options,
                                 trivet_session **session) {
    TRY(begin(bytes, session));
    return open_from(&(Weights){.name = "The buffer", .bytes = bytes, .nbytes = nbytes}, options, session);
}
