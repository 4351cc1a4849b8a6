/* The CPU as a back end. */

#include <string.h>

#include "session.h"

typedef struct {
    char **blocks;
    void ***arguments; /* Of each launch. */
} Cpu;

static const char *missing_feature(const Program *program) {
    EACH (feature, program->features)
        if (!trivet_cpu_has(*feature)) return *feature;
    return NULL;
}

static trivet_status choose_program(trivet_session *session) {
    const char *missing = NULL;
    for (const Program *const *program = trivet_model.programs; *program; program++)
        if (!(*program)->profile && !(missing = missing_feature(*program))) {
            session->program = *program;
            return TRIVET_OK;
        }
    if (missing)
        return trivet_fail(TRIVET_NO_DEVICE, "This processor lacks %s, which the exported kernels need (%s). %s.",
                           missing, trivet_model.targets, "Export for an older one, or for Vulkan");
    return trivet_fail(TRIVET_NO_DEVICE, "This export is for %s, and has no kernels for this kind of processor. %s.",
                       trivet_model.targets, "Export with --target cpu-aarch64 or --target cpu-x86-64");
}

static char *address(const Cpu *cpu, Region region) { return cpu->blocks[region.block] + region.offset; }

static trivet_status open_cpu(trivet_session *session, int index) {
    (void)index;
    TRY(choose_program(session));
    const Program *program = session->program;
    Cpu *cpu;
    ALLOCATE(session, cpu, 1);
    session->device = cpu;
    ALLOCATE(session, cpu->blocks, program->blocks.count);
    for (size_t i = 0; i < program->blocks.count; i++) ALLOCATE(session, cpu->blocks[i], program->blocks.at[i]);
    session->staging = cpu->blocks[STAGING];
    ALLOCATE(session, cpu->arguments, program->launches.count);
    for (size_t i = 0; i < program->launches.count; i++) {
        const Launch *launch = &program->launches.at[i];
        ALLOCATE(session, cpu->arguments[i], launch->arguments.count);
        for (size_t j = 0; j < launch->arguments.count; j++)
            cpu->arguments[i][j] = address(cpu, launch->arguments.at[j]);
    }
    snprintf(session->description, sizeof session->description, "cpu, as %s with %d thread%s", program->target,
             session->threads, session->threads == 1 ? "" : "s");
    return trivet_start_pool(session, program->launches.count + 1, program->shared_bytes, false);
}

static trivet_status execute_on_cpu(trivet_session *session, const Command *commands, size_t count, bool wait) {
    (void)wait;
    const Cpu *cpu = session->device;
    const Program *program = session->program;
    for (const Command *command = commands, *end = commands + count; command < end; command++) {
        if (command->phase != LAUNCH) {
            memcpy(address(cpu, command->target), address(cpu, command->source), command->source.nbytes);
            continue;
        }
        const Kernel *kernel = &program->kernels.at[program->launches.at[command->launch].kernel];
        trivet_pool_add(session->pool, kernel->function, cpu->arguments[command->launch], command->grid);
        if (command + 1 == end || command[1].phase != LAUNCH) trivet_pool_run(session->pool);
    }
    return TRIVET_OK;
}

static void close_cpu(trivet_session *session) { (void)session; /* All its memory is the session's. */ }

const Backend trivet_cpu_backend = {open_cpu, execute_on_cpu, close_cpu};
