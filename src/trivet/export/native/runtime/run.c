/* A run: find a plan that takes the inputs' shapes, take it through its stages, and report what its kernels found. */

#include <string.h>

#include "session.h"

enum { PIECE_BYTES = 256 << 10, PARALLEL_BYTES = 1 << 20, PART_BYTES = 8 << 20, SHAPE_TEXT_BYTES = 128 };

static const int64_t UNWRITTEN = -(INT64_C(1) << 62); /* A measure that no kernel has written. */

static const char *format_shape(char text[SHAPE_TEXT_BYTES], const trivet_tensor *tensor) {
    int length = 0;
    text[0] = 0;
    for (int i = 0; i < tensor->rank && length < SHAPE_TEXT_BYTES; i++)
        length += snprintf(text + length, (size_t)(SHAPE_TEXT_BYTES - length), "%s%lld", i ? ", " : "",
                           (long long)tensor->shape[i]);
    return text;
}

static trivet_status wrong_shape(const Plan *plan, const trivet_tensor *inputs, size_t index, const char *remedy) {
    char text[SHAPE_TEXT_BYTES];
    return trivet_fail(TRIVET_BAD_INPUT, "Input '%s' has the shape [%s], but this export takes %s. %s.",
                       trivet_model.inputs.at[index].name, format_shape(text, &inputs[index]),
                       plan->inputs.at[index].accepts, remedy);
}

static size_t slot_bytes(const trivet_session *session, const Slot *slot, const trivet_port *port) {
    size_t nbytes = port->element_bytes;
    EACH (size, slot->shape) nbytes *= (size_t)session->sizes[*size];
    return nbytes;
}

/* Evaluate the plan's sizes for these inputs, or say why it does not serve them. */
static trivet_status fit(trivet_session *session, const Plan *plan, const trivet_tensor *inputs) {
    for (size_t i = 0; i < plan->inputs.count; i++)
        if ((size_t)inputs[i].rank != plan->inputs.at[i].shape.count)
            return wrong_shape(plan, inputs, i, "Give it that many axes");
    int64_t *symbol = session->symbols;
    EACH (axis, plan->axes) {
        const int64_t size = *symbol++ = inputs[axis->input].shape[axis->position];
        if (size < axis->least || size > axis->most)
            return wrong_shape(plan, inputs, (size_t)axis->input, "Resize it, or export with another --max-shape");
    }
    EACH (measure, plan->measures) *symbol++ = measure->most;
    plan->evaluate(session->symbols, session->sizes);

    for (size_t i = 0; i < plan->inputs.count; i++) {
        const Slot *slot = &plan->inputs.at[i];
        const trivet_port *port = &trivet_model.inputs.at[i];
        for (size_t position = 0; position < slot->shape.count; position++)
            if (inputs[i].shape[position] != session->sizes[slot->shape.at[position]])
                return wrong_shape(plan, inputs, i,
                                   plan->axes.count ? "Check its fixed sizes, and that axes of one name are equal"
                                                    : "Resize it, or export with --max-shape");
        if (inputs[i].nbytes != slot_bytes(session, slot, port))
            return trivet_fail(TRIVET_BAD_INPUT, "Input '%s' has %llu bytes, but its shape takes %llu in %s. %s.",
                               port->name, (unsigned long long)inputs[i].nbytes,
                               (unsigned long long)slot_bytes(session, slot, port), port->type,
                               "Check its shape and its type");
        if (slot->value.count && memcmp(inputs[i].data, slot->value.at, slot->value.count))
            return trivet_fail(TRIVET_BAD_INPUT, "This export is for other values of input '%s'. Add this one with %s.",
                               port->name, "--value");
    }
    EACH (guard, plan->guards)
        if (!session->sizes[guard->holds])
            return trivet_fail(TRIVET_BAD_INPUT,
                               "This export can't take these shapes: %s. Check them, or add them with --shape.",
                               guard->condition);
    return TRIVET_OK;
}

static void copy_piece(void *const *arguments, long long piece, void *shared) {
    (void)shared;
    const trivet_tensor *input = arguments[1];
    const size_t at = (size_t)piece * PIECE_BYTES, left = input->nbytes - at;
    memcpy((char *)arguments[0] + at, (const char *)input->data + at, left < PIECE_BYTES ? left : PIECE_BYTES);
}

/* One thread would take longer over a large input than a GPU takes over the whole model. */
static void copy(Pool *pool, char *target, const char *source, size_t nbytes) {
    if (nbytes >= PARALLEL_BYTES) {
        void *const arguments[] = {target, &(trivet_tensor){.data = source, .nbytes = nbytes}};
        trivet_pool_add(pool, copy_piece, arguments, (nbytes - 1) / PIECE_BYTES + 1);
        trivet_pool_run(pool);
    } else memcpy(target, source, nbytes);
}

/* The copy of some of a tensor's bytes between the staging block and its home. */
static Command transfer(const Slot *slot, bool upload, size_t start, size_t nbytes) {
    const Region staged = {STAGING, slot->staged + start, nbytes};
    const Region home = {slot->home.block, slot->home.offset + start, nbytes};
    return upload ? (Command){UPLOAD, .source = staged, .target = home}
                  : (Command){DOWNLOAD, .source = home, .target = staged};
}

/* A large input is staged in parts, and each but the last crosses the link while the host copies the next. They are
 * few and large, since the threads meet after each. */
static trivet_status stage_inputs(trivet_session *session, const Plan *plan, const trivet_tensor *inputs) {
    size_t room = session->queue_depth;
    for (size_t i = 0; i < plan->inputs.count; i++) {
        const Slot *slot = &plan->inputs.at[i];
        const char *source = inputs[i].data;
        char *staged = session->staging + slot->staged;
        size_t left = inputs[i].nbytes, sent = 0;
        for (; room && left / PART_BYTES > 1; room--) {
            const size_t parts = left / PART_BYTES > room ? room + 1 : left / PART_BYTES;
            const size_t part = left / parts / PIECE_BYTES * PIECE_BYTES;
            const Command upload = transfer(slot, true, sent, part);
            copy(session->pool, staged + sent, source + sent, part);
            TRY(session->backend->execute(session, &upload, 1, false));
            sent += part, left -= part;
        }
        if (left) copy(session->pool, staged + sent, source + sent, left);
        session->sent[i] = sent;
    }
    return TRIVET_OK;
}

static int64_t *control_words(const trivet_session *session, uint64_t offset) {
    return (int64_t *)(void *)(session->staging + offset);
}

static void reset_control(trivet_session *session, const Plan *plan) {
    const Control *control = &session->program->control;
    const uint64_t random[] = {session->entropy, session->runs};
    memset(session->staging, 0, control->end);
    memcpy(session->staging + control->random, random, sizeof random);
    EACH (measure, plan->measures) control_words(session, control->measures)[measure->word] = UNWRITTEN;
}

/* Append the copies of the tensors that kernels don't find in the staging block. */
static Command *add_copies(const trivet_session *session, const Plan *plan, bool upload, Command *command) {
    const size_t count = upload ? plan->inputs.count : plan->outputs.count;
    for (size_t i = 0; i < count; i++) {
        const Slot *slot = upload ? &plan->inputs.at[i] : &plan->outputs.at[i];
        const size_t nbytes = slot_bytes(session, slot, upload ? trivet_input((int)i) : trivet_output((int)i));
        const size_t start = upload ? session->sent[i] : 0;
        if (nbytes && slot->home.block != STAGING) *command++ = transfer(slot, upload, start, nbytes - start);
    }
    return command;
}

static trivet_status execute_stage(trivet_session *session, const Plan *plan, const Stage *stage, bool first,
                                   bool last) {
    const Control *control = &session->program->control;
    int64_t *word = control_words(session, control->extents);
    EACH (size, plan->extent_words) *word++ = session->sizes[*size];

    Command *command = session->commands;
    *command++ = (Command){UPLOAD, .source = {STAGING, 0, control->end}, .target = {WORKSPACE, 0, control->end}};
    if (first) command = add_copies(session, plan, true, command);
    for (size_t i = stage->start; i < stage->stop; i++) {
        const int64_t grid = session->sizes[session->program->launches.at[i].grid];
        if (grid) *command++ = (Command){LAUNCH, .grid = (uint32_t)grid, .launch = i};
    }
    if (last) command = add_copies(session, plan, false, command);
    const uint64_t back = control->random;
    if (back) *command++ = (Command){DOWNLOAD, .source = {WORKSPACE, 0, back}, .target = {STAGING, 0, back}};
    return session->backend->execute(session, session->commands, (size_t)(command - session->commands), true);
}

/* Report the earliest failure among the first so many assertions. It may have caused the later ones. */
static trivet_status check_faults(const trivet_session *session, const Plan *plan, size_t among) {
    for (size_t i = 0; i < among; i++) {
        const Assertion *assertion = &plan->assertions.at[i];
        int32_t word;
        memcpy(&word, session->staging + sizeof word * assertion->word, sizeof word);
        if (word && assertion->keep_fp32)
            return trivet_fail(TRIVET_FP16_OVERFLOW,
                               "A value at %s overflows fp16, whose largest is 65,504. Check the scale of the inputs. "
                               "If it is right, export with %s; `trivet verify` finds all such nodes.",
                               assertion->node, assertion->keep_fp32);
        if (word)
            return trivet_fail(TRIVET_BAD_INPUT,
                               "The index %ld%s reached %s, which takes only %lld to %lld. Check the inputs' values.",
                               (long)word, word == INT32_MIN || word == INT32_MAX ? " or beyond" : "", assertion->node,
                               (long long)session->sizes[assertion->least], (long long)session->sizes[assertion->most]);
    }
    return TRIVET_OK;
}

/* Take the sizes that the data has decided so far. If a check failed, `final` tells whether another plan might not. */
static trivet_status read_measures(trivet_session *session, const Plan *plan, bool *final) {
    const int64_t *words = control_words(session, session->program->control.measures);
    int64_t *symbol = session->symbols + plan->axes.count;
    EACH (measure, plan->measures) {
        const int64_t size = words[measure->word];
        *symbol++ = size < measure->least ? measure->least : size > measure->most ? measure->most : size;
    }
    plan->evaluate(session->symbols, session->sizes);
    if (!words[0]) return TRIVET_OK;

    const Check *check = &plan->checks.at[words[0] - 1];
    TRY(check_faults(session, plan, check->assertions));
    *final = check->required;
    if (!check->capacity) return trivet_fail(TRIVET_BAD_INPUT, "%s", check->failure);
    return trivet_fail(TRIVET_BAD_INPUT, "These inputs give the size %lld to %s",
                       (long long)words[check->capacity->word], check->failure);
}

static trivet_status run_plan(trivet_session *session, const Plan *plan, trivet_tensor *outputs, bool *final) {
    const Stage *stages = plan->stages.at, *last = &stages[plan->stages.count - 1], *stage = stages;
    bool first = true;
    reset_control(session, plan);
    for (;;) {
        if (stage->reads) TRY(read_measures(session, plan, final));
        if (stage == last) break;
        const bool taken = session->sizes[stage->when];
        for (int64_t trips = taken ? session->sizes[stage->repeats] : 0; trips > 0; trips--, first = false)
            TRY(execute_stage(session, plan, stage, first, false));
        stage = &stages[taken ? stage->then : stage->otherwise];
    }
    TRY(execute_stage(session, plan, last, first, true));
    if (plan->measures.count) TRY(read_measures(session, plan, final));
    TRY(check_faults(session, plan, plan->assertions.count));

    for (size_t i = 0; i < plan->outputs.count; i++) {
        const Slot *slot = &plan->outputs.at[i];
        int64_t *size = session->output_shapes[i];
        EACH (each, slot->shape) *size++ = session->sizes[*each];
        outputs[i] = (trivet_tensor){session->staging + slot->staged, slot_bytes(session, slot, trivet_output((int)i)),
                                     (int)slot->shape.count, session->output_shapes[i]};
    }
    session->runs++;
    return TRIVET_OK;
}

trivet_status trivet_run(trivet_session *session, const trivet_tensor *inputs, trivet_tensor *outputs) {
    if (!session || !outputs || (!inputs && trivet_model.inputs.count))
        return trivet_fail(TRIVET_BAD_ARGUMENT, "A run needs a session, inputs and a place for outputs, but got null.");
    for (size_t i = 0; i < trivet_model.inputs.count; i++)
        if ((!inputs[i].data && inputs[i].nbytes) || (!inputs[i].shape && inputs[i].rank))
            return trivet_fail(TRIVET_BAD_ARGUMENT, "Input '%s' has null for its data or its shape. Give both.",
                               trivet_model.inputs.at[i].name);

    /* The message is that of the last plan that ran, or else of the last and largest plan. */
    trivet_status status = TRIVET_OK;
    char misfit[MESSAGE_BYTES] = "";
    EACH (plan, session->program->plans) {
        if ((status = fit(session, plan, inputs))) continue;
        /* Another plan finds the inputs staged, but has its own homes for them. */
        if (*misfit) memset(session->sent, 0, plan->inputs.count * sizeof *session->sent);
        else TRY(stage_inputs(session, plan, inputs));
        bool final = true;
        status = run_plan(session, plan, outputs, &final);
        if (final) return status;
        strcpy(misfit, trivet_message());
    }
    return *misfit ? trivet_fail(TRIVET_BAD_INPUT, "%s", misfit) : status;
}
