/* Vulkan as a back end: a buffer for each block, a pipeline for each kernel, and one queue. */

#include "vulkan_device.h"

#include <stdlib.h>
#include <string.h>

enum { GRID_WIDTH = 65535, QUEUE_DEPTH = 3, POLLING_NANOSECONDS = 10000000 };

typedef struct {
    VkBuffer buffer;
    VkDeviceMemory memory;
} Block;

typedef struct {
    VkDescriptorSetLayout set_layout;
    VkPipelineLayout layout;
    VkPipeline handle;
    VkResult result; /* Of building it, which another thread does. */
} Pipeline;

typedef struct {
    VkCommandBuffer buffer;
    Command *commands; /* What it holds. */
    size_t count;
} Recording;

typedef struct {
    Gpu gpu;
    const Program *program;
    bool spins; /* Sleeping adds tens of microseconds, which only a discrete GPU notices and has the power to avoid. */
    Block *blocks;
    bool coherent; /* Of the staging block. */
    Pipeline *pipelines;
    VkDescriptorPool descriptor_pool;
    VkDescriptorSet *sets; /* Of each launch. */
    VkQueue queue;
    VkFence fence;
    VkCommandPool command_pool;
    Recording recordings[1 + QUEUE_DEPTH]; /* The first is for the commands that the host waits for. */
    size_t queued;                         /* How many of the others are in flight. */
} Vulkan;

/* Of the allowed types with the first set of flags that any has, the first in the largest heap. */
static uint32_t choose_memory_type(const Chip *chip, uint32_t allowed, const VkMemoryPropertyFlags *preferences) {
    const VkMemoryType *types = chip->memory.memoryTypes;
    for (;; preferences++) {
        VkDeviceSize largest = 0;
        uint32_t best = 0;
        for (uint32_t i = 0; i < chip->memory.memoryTypeCount; i++) {
            const VkDeviceSize size = chip->memory.memoryHeaps[types[i].heapIndex].size;
            if (allowed >> i & 1 && !(*preferences & ~types[i].propertyFlags) && size > largest)
                largest = size, best = i;
        }
        if (largest || !*preferences) return best;
    }
}

static trivet_status allocate_blocks(trivet_session *session, Vulkan *self) {
    enum { VISIBLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT, COHERENT = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT };
    enum { CACHED = VISIBLE | VK_MEMORY_PROPERTY_HOST_CACHED_BIT };
    enum { COPIED = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT };
    static const VkMemoryPropertyFlags for_host[] = {CACHED | COHERENT, CACHED, VISIBLE, 0};
    static const VkMemoryPropertyFlags for_kernels[] = {VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0};
    const Api *vk = &self->gpu.vk;
    const Chip *chip = &self->gpu.chip;
    const VkDevice device = self->gpu.device;
    uint64_t held[VK_MAX_MEMORY_HEAPS] = {0};
    ALLOCATE(session, self->blocks, self->program->blocks.count);
    for (size_t i = 0; i < self->program->blocks.count; i++) {
        Block *block = &self->blocks[i];
        const VkBufferCreateInfo buffer = {S(BUFFER_CREATE_INFO), .size = self->program->blocks.at[i],
                                           .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | COPIED};
        if (buffer.size > chip->allocation_bytes) return trivet_out_of_memory(chip->properties.deviceName, buffer.size);
        VK(CreateBuffer, device, &buffer, NULL, &block->buffer);
        VkMemoryRequirements needs;
        vk->GetBufferMemoryRequirements(device, block->buffer, &needs);
        const uint32_t type = choose_memory_type(chip, needs.memoryTypeBits, i == STAGING ? for_host : for_kernels);
        const uint32_t heap = chip->memory.memoryTypes[type].heapIndex;
        if ((held[heap] += needs.size) > chip->memory.memoryHeaps[heap].size) /* Some drivers would overcommit. */
            return trivet_out_of_memory(chip->properties.deviceName, needs.size);
        const VkMemoryAllocateInfo memory = {S(MEMORY_ALLOCATE_INFO), .allocationSize = needs.size,
                                             .memoryTypeIndex = type};
        VK(AllocateMemory, device, &memory, NULL, &block->memory);
        VK(BindBufferMemory, device, block->buffer, block->memory, 0);
        if (i == STAGING) self->coherent = chip->memory.memoryTypes[type].propertyFlags & COHERENT;
    }
    void *mapped;
    VK(MapMemory, device, self->blocks[STAGING].memory, 0, VK_WHOLE_SIZE, 0, &mapped);
    session->staging = mapped;
    return TRIVET_OK;
}

static trivet_status create_layouts(trivet_session *session, const Gpu *gpu, const Kernel *kernel, Pipeline *pipeline) {
    const Api *vk = &gpu->vk;
    VkDescriptorSetLayoutBinding *bindings;
    ALLOCATE(session, bindings, kernel->bindings.count);
    for (size_t i = 0; i < kernel->bindings.count; i++)
        bindings[i] = (VkDescriptorSetLayoutBinding){kernel->bindings.at[i].number, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                                     1, VK_SHADER_STAGE_COMPUTE_BIT, NULL};
    const VkDescriptorSetLayoutCreateInfo set = {
        S(DESCRIPTOR_SET_LAYOUT_CREATE_INFO), .bindingCount = (uint32_t)kernel->bindings.count, .pBindings = bindings};
    VK(CreateDescriptorSetLayout, gpu->device, &set, NULL, &pipeline->set_layout);
    const VkPipelineLayoutCreateInfo layout = {S(PIPELINE_LAYOUT_CREATE_INFO), .setLayoutCount = 1,
                                               .pSetLayouts = &pipeline->set_layout};
    VK(CreatePipelineLayout, gpu->device, &layout, NULL, &pipeline->layout);
    return TRIVET_OK;
}

static VkResult create_module(const Gpu *gpu, const Kernel *kernel, VkShaderModule *handle) {
    const Module *module =
        kernel->float_widths & ~gpu->chip.preserved_widths ? &kernel->emulating : &kernel->preserving;
    const size_t head = module->declarations.count, tail = module->functions.count;
    uint32_t *words = malloc((head + tail) * sizeof *words);
    if (!words) return VK_ERROR_OUT_OF_HOST_MEMORY;
    memcpy(words, module->declarations.at, head * sizeof *words);
    memcpy(words + head, module->functions.at, tail * sizeof *words);
    const VkShaderModuleCreateInfo info = {S(SHADER_MODULE_CREATE_INFO), .codeSize = (head + tail) * sizeof *words,
                                           .pCode = words};
    const VkResult result = gpu->vk.CreateShaderModule(gpu->device, &info, NULL, handle);
    free(words);
    return result;
}

/* A driver takes up to half a second for a pipeline, so this is a task for the pool. */
static void build_pipeline(void *const *arguments, long long index, void *shared) {
    (void)shared;
    const Vulkan *self = arguments[0];
    const Gpu *gpu = &self->gpu;
    const Kernel *kernel = &self->program->kernels.at[index];
    Pipeline *pipeline = &self->pipelines[index];
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfoEXT width = {
        S(PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO_EXT), .requiredSubgroupSize = kernel->subgroup};
    VkComputePipelineCreateInfo info = {
        S(COMPUTE_PIPELINE_CREATE_INFO), .layout = pipeline->layout,
        .stage = {S(PIPELINE_SHADER_STAGE_CREATE_INFO), .stage = VK_SHADER_STAGE_COMPUTE_BIT, .pName = kernel->entry}};
    if (kernel->subgroup && gpu->chip.full_subgroups)
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT_EXT;
    if (kernel->subgroup && gpu->chip.sized_subgroups) info.stage.pNext = &width;
    if ((pipeline->result = create_module(gpu, kernel, &info.stage.module))) return;
    pipeline->result = gpu->vk.CreateComputePipelines(gpu->device, VK_NULL_HANDLE, 1, &info, NULL, &pipeline->handle);
    gpu->vk.DestroyShaderModule(gpu->device, info.stage.module, NULL);
}

static trivet_status build_pipelines(trivet_session *session, Vulkan *self) {
    const size_t count = self->program->kernels.count;
    ALLOCATE(session, self->pipelines, count);
    for (size_t i = 0; i < count; i++)
        TRY(create_layouts(session, &self->gpu, &self->program->kernels.at[i], &self->pipelines[i]));
    void *const arguments[] = {self};
    trivet_pool_add(session->pool, build_pipeline, arguments, count);
    trivet_pool_run(session->pool);
    for (size_t i = 0; i < count; i++) TRY(trivet_vulkan_status(self->pipelines[i].result, "vkCreateComputePipelines"));
    return TRIVET_OK;
}

static trivet_status bind_arguments(trivet_session *session, Vulkan *self) {
    const Api *vk = &self->gpu.vk;
    const Program *program = self->program;
    VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1}; /* A pool can't be empty. */
    EACH (launch, program->launches) size.descriptorCount += (uint32_t)launch->arguments.count;
    const VkDescriptorPoolCreateInfo pool = {S(DESCRIPTOR_POOL_CREATE_INFO),
                                             .maxSets = (uint32_t)program->launches.count + 1, .poolSizeCount = 1,
                                             .pPoolSizes = &size};
    VK(CreateDescriptorPool, self->gpu.device, &pool, NULL, &self->descriptor_pool);
    ALLOCATE(session, self->sets, program->launches.count);
    VkDescriptorSet *set = self->sets;
    EACH (launch, program->launches) {
        const VkDescriptorSetAllocateInfo request = {S(DESCRIPTOR_SET_ALLOCATE_INFO),
                                                     .descriptorPool = self->descriptor_pool, .descriptorSetCount = 1,
                                                     .pSetLayouts = &self->pipelines[launch->kernel].set_layout};
        VK(AllocateDescriptorSets, self->gpu.device, &request, set);
        const Binding *binding = program->kernels.at[launch->kernel].bindings.at;
        EACH (argument, launch->arguments) {
            const VkDescriptorBufferInfo range = {self->blocks[argument->block].buffer, argument->offset,
                                                  argument->nbytes};
            const VkWriteDescriptorSet write = {S(WRITE_DESCRIPTOR_SET),         .dstSet = *set,
                                                .dstBinding = binding++->number, .descriptorCount = 1,
                                                .descriptorType = size.type,     .pBufferInfo = &range};
            vk->UpdateDescriptorSets(self->gpu.device, 1, &write, 0, NULL);
        }
        set++;
    }
    return TRIVET_OK;
}

static trivet_status open_vulkan(trivet_session *session, int index) {
    Vulkan *self;
    ALLOCATE(session, self, 1);
    session->device = self;
    TRY(trivet_open_gpu(session, index, &self->gpu));
    self->program = session->program;
    self->spins = self->gpu.chip.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    TRY(trivet_start_pool(session, 1, 0, self->spins));
    TRY(allocate_blocks(session, self));
    TRY(build_pipelines(session, self));
    TRY(bind_arguments(session, self));

    const Api *vk = &self->gpu.vk;
    const VkDevice device = self->gpu.device;
    vk->GetDeviceQueue(device, self->gpu.chip.family, 0, &self->queue);
    VK(CreateFence, device, &(VkFenceCreateInfo){S(FENCE_CREATE_INFO)}, NULL, &self->fence);
    const VkCommandPoolCreateInfo pool = {S(COMMAND_POOL_CREATE_INFO), .queueFamilyIndex = self->gpu.chip.family,
                                          .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT};
    VK(CreateCommandPool, device, &pool, NULL, &self->command_pool);
    const VkCommandBufferAllocateInfo buffer = {S(COMMAND_BUFFER_ALLOCATE_INFO), .commandPool = self->command_pool,
                                                .commandBufferCount = 1};
    session->queue_depth = self->coherent ? QUEUE_DEPTH : 0; /* Otherwise each submission flushes the whole block. */
    for (size_t i = 0; i <= session->queue_depth; i++) {
        VK(AllocateCommandBuffers, device, &buffer, &self->recordings[i].buffer);
        ALLOCATE(session, self->recordings[i].commands, most_commands(self->program));
    }
    return TRIVET_OK;
}

/* Whether one of two launches writes what the other reads or writes. */
static bool is_hazard(const Program *program, const Launch *first, const Launch *second) {
    for (size_t i = 0; i < first->arguments.count; i++)
        for (size_t j = 0; j < second->arguments.count; j++) {
            const Region *a = &first->arguments.at[i], *b = &second->arguments.at[j];
            if (a->block == b->block && a->offset < b->offset + b->nbytes && b->offset < a->offset + a->nbytes &&
                (program->kernels.at[first->kernel].bindings.at[i].written ||
                 program->kernels.at[second->kernel].bindings.at[j].written))
                return true;
        }
    return false;
}

/* Whether a command must wait for any since the start of its level. */
static bool needs_barrier(const Program *program, const Command *level, const Command *command) {
    if (level->phase != command->phase) return true;
    for (; command->phase == LAUNCH && level < command; level++)
        if (is_hazard(program, &program->launches.at[level->launch], &program->launches.at[command->launch]))
            return true;
    return false;
}

typedef struct {
    VkPipelineStageFlags stages;
    VkAccessFlags reads, writes;
} Scope;

static const Scope COMPUTE = {VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_ACCESS_SHADER_READ_BIT,
                              VK_ACCESS_SHADER_WRITE_BIT},
                   HOST = {VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT, VK_ACCESS_HOST_WRITE_BIT},
                   DEVICE = {VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT,
                             VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT,
                             VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT};

static void barrier(const Api *vk, VkCommandBuffer buffer, Scope before, Scope after) {
    const VkMemoryBarrier memory = {S(MEMORY_BARRIER), .srcAccessMask = before.writes,
                                    .dstAccessMask = after.reads | after.writes};
    vk->CmdPipelineBarrier(buffer, before.stages, after.stages, 0, 1, &memory, 0, NULL, 0, NULL);
}

static void record_command(const Vulkan *self, VkCommandBuffer buffer, const Command *command) {
    const Api *vk = &self->gpu.vk;
    if (command->phase != LAUNCH) {
        const Region source = command->source, target = command->target;
        const VkBufferCopy extent = {source.offset, target.offset, source.nbytes};
        vk->CmdCopyBuffer(buffer, self->blocks[source.block].buffer, self->blocks[target.block].buffer, 1, &extent);
        return;
    }
    const Pipeline *pipeline = &self->pipelines[self->program->launches.at[command->launch].kernel];
    const VkPipelineBindPoint point = VK_PIPELINE_BIND_POINT_COMPUTE;
    vk->CmdBindPipeline(buffer, point, pipeline->handle);
    vk->CmdBindDescriptorSets(buffer, point, pipeline->layout, 0, 1, &self->sets[command->launch], 0, NULL);
    vk->CmdDispatch(buffer, command->grid < GRID_WIDTH ? command->grid : GRID_WIDTH,
                    (command->grid - 1) / GRID_WIDTH + 1, 1);
}

static trivet_status record(const Vulkan *self, Recording *recording, const Command *commands, size_t count) {
    const Api *vk = &self->gpu.vk;
    const VkCommandBuffer buffer = recording->buffer;
    recording->count = 0;
    VK(BeginCommandBuffer, buffer, &(VkCommandBufferBeginInfo){S(COMMAND_BUFFER_BEGIN_INFO)});
    for (const Command *command = commands, *level = commands; command < commands + count; command++) {
        if (needs_barrier(self->program, level, command)) {
            const Scope scope = level->phase == command->phase ? COMPUTE : DEVICE;
            barrier(vk, buffer, scope, scope);
            level = command;
        }
        record_command(self, buffer, command);
    }
    /* A fence alone does not make the device's writes visible to the host. */
    if (recording == self->recordings) barrier(vk, buffer, DEVICE, HOST);
    VK(EndCommandBuffer, buffer);
    memcpy(recording->commands, commands, count * sizeof *commands);
    recording->count = count;
    return TRIVET_OK;
}

static trivet_status await_fence(const Vulkan *self) {
    const Api *vk = &self->gpu.vk;
    for (const uint64_t end = trivet_nanoseconds() + POLLING_NANOSECONDS; self->spins && trivet_nanoseconds() < end;)
        if (vk->GetFenceStatus(self->gpu.device, self->fence) != VK_NOT_READY) break;
    VK(WaitForFences, self->gpu.device, 1, &self->fence, VK_TRUE, UINT64_MAX);
    return TRIVET_OK;
}

static trivet_status execute_on_vulkan(trivet_session *session, const Command *commands, size_t count, bool wait) {
    Vulkan *self = session->device;
    const Api *vk = &self->gpu.vk;
    wait |= self->queued == session->queue_depth; /* A run that failed may have left some in flight. */
    Recording *recording = &self->recordings[wait ? 0 : ++self->queued];
    if (count != recording->count || memcmp(commands, recording->commands, count * sizeof *commands))
        TRY(record(self, recording, commands, count));
    const VkMappedMemoryRange staging = {S(MAPPED_MEMORY_RANGE), .memory = self->blocks[STAGING].memory,
                                         .size = VK_WHOLE_SIZE};
    const VkSubmitInfo submission = {S(SUBMIT_INFO), .commandBufferCount = 1, .pCommandBuffers = &recording->buffer};
    if (!self->coherent) VK(FlushMappedMemoryRanges, self->gpu.device, 1, &staging);
    VK(QueueSubmit, self->queue, 1, &submission, wait ? self->fence : VK_NULL_HANDLE);
    if (!wait) return TRIVET_OK;
    TRY(await_fence(self));
    VK(ResetFences, self->gpu.device, 1, &self->fence);
    self->queued = 0;
    if (!self->coherent) VK(InvalidateMappedMemoryRanges, self->gpu.device, 1, &staging);
    return TRIVET_OK;
}

static void close_vulkan(trivet_session *session) {
    Vulkan *self = session->device;
    if (!self) return;
    const Api *vk = &self->gpu.vk;
    const VkDevice device = self->gpu.device;
    if (device) {
        vk->DeviceWaitIdle(device);
        vk->DestroyCommandPool(device, self->command_pool, NULL);
        vk->DestroyFence(device, self->fence, NULL);
        vk->DestroyDescriptorPool(device, self->descriptor_pool, NULL);
    }
    for (size_t i = 0; self->pipelines && i < self->program->kernels.count; i++) {
        vk->DestroyPipeline(device, self->pipelines[i].handle, NULL);
        vk->DestroyPipelineLayout(device, self->pipelines[i].layout, NULL);
        vk->DestroyDescriptorSetLayout(device, self->pipelines[i].set_layout, NULL);
    }
    for (size_t i = 0; self->blocks && i < self->program->blocks.count; i++) {
        vk->DestroyBuffer(device, self->blocks[i].buffer, NULL);
        vk->FreeMemory(device, self->blocks[i].memory, NULL);
    }
    trivet_close_gpu(&self->gpu);
}

const Backend trivet_vulkan_backend = {open_vulkan, execute_on_vulkan, close_vulkan};
