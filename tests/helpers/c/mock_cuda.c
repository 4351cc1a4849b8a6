/* A stand-in for libcuda, built on the real cuda.h, which supplies its symbol names, layouts and constants.
 *
 * It is strict where the real one is forgiving. Work runs only when something waits for it, memory starts out
 * poisoned, and copies must use pinned memory. A "cubin" is the path of a CPU kernel's library.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* Settings. */
int mock_version = 13000, mock_devices = 2, mock_major = 9, mock_minor = 0, mock_processors = 132;
int mock_fail_status, mock_fail_after; /* The call that follows this many others fails, if the status is set. */
char mock_fail_name[64];               /* If set, only calls of this function count. */
int mock_backwards;                    /* Whether a graph runs its latest ready node first, or its earliest. */
int mock_sticky;                       /* Whether all later calls fail too. */
int mock_free_waits;                   /* Whether freeing memory waits for every stream, as the real drivers do. */
/* Observations. */
int mock_live, mock_retained, mock_device_bytes, mock_pinned_bytes, mock_synchronizations, mock_overlaps, mock_replays;
int mock_edges, mock_allocations, mock_host_copies, mock_graphs, mock_encodings;

enum { MEMORY = 256 << 20, MAX_SHARED = 227 << 10, HEADER = 256 };

struct CUfunc_st { void (*run)(void *const *, long, void *); int arity, shared_limit, maps; };
struct CUmod_st { void *library; struct CUfunc_st function; };
struct CUevent_st { float milliseconds; int recorded, untimed, records; CUstream stream; };
struct work {
    enum { COPY, FILL, KERNEL, EVENT } kind;
    void *to, *arguments[4];
    const void *from;
    size_t count;
    int byte;
    CUfunction function;
    int follows[16], edges; /* In a graph: the nodes before it. */
    char maps[2][sizeof(CUtensorMap)];
};
struct CUgraph_st { struct work *items; int count; };
struct CUstream_st { struct CUgraph_st queue, *capture; int spoiled; CUgraphNode tails[16]; size_t tail_count; };

static __thread int depth;
static __thread CUstream capturing;
static __thread float clock_milliseconds; /* Every kernel takes 2 ms. */
static struct { char *start; size_t size; } pinned[64];
static CUstream streams[64];
static int initialized;

int mock_depth(void) { return depth; }

static int injected(const char *name) {
    if (!mock_fail_status) return 0;
    if (mock_fail_after < 0) return mock_sticky ? mock_fail_status : 0;
    if (*mock_fail_name && strcmp(name, mock_fail_name)) return 0;
    return mock_fail_after-- ? 0 : mock_fail_status;
}

#define REQUIRE(condition, status) if (!(condition)) return CUDA_ERROR_##status
#define MAY_FAIL() { int status = injected(__func__); if (status) return status; }
#define ENTER() REQUIRE(initialized, NOT_INITIALIZED); MAY_FAIL()
#define IN_CONTEXT() REQUIRE(depth > 0, INVALID_CONTEXT); ENTER()
#define NOT_CAPTURING() if (capturing) return capturing->spoiled = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
#define DESTROYING() REQUIRE(depth > 0, INVALID_CONTEXT); NOT_CAPTURING()

static void *make(size_t size) { mock_live++; return calloc(1, size); }
static CUresult destroy(void *object) { mock_live--; free(object); return CUDA_SUCCESS; }

static CUresult append(CUgraph graph, struct work work) {
    graph->items = realloc(graph->items, (graph->count + 1) * sizeof work);
    graph->items[graph->count++] = work;
    return CUDA_SUCCESS;
}

/* During a capture the work becomes a node, whose handle is its index plus one. */
static CUresult enqueue(CUstream stream, struct work work) {
    if (!stream->capture) return append(&stream->queue, work);
    for (size_t i = 0; i < stream->tail_count; i++) work.follows[work.edges++] = (size_t)stream->tails[i] - 1;
    mock_edges += work.edges;
    stream->tails[0] = (CUgraphNode)(size_t)(stream->capture->count + 1), stream->tail_count = 1;
    return append(stream->capture, work);
}

static void perform(struct work *work) {
    _Alignas(64) char shared[64];
    if (work->kind == COPY) memcpy(work->to, work->from, work->count);
    if (work->kind == FILL) memset(work->to, work->byte, work->count);
    CUevent event = work->to; /* Only its latest record counts. */
    if (work->kind == EVENT && work->byte == event->records) event->milliseconds = clock_milliseconds, event->recorded = 1;
    if (work->kind != KERNEL) return;
    for (int i = 0; i < work->function->maps; i++) work->arguments[work->function->arity + i] = work->maps[i];
    for (size_t block = 0; block < work->count; block++) work->function->run(work->arguments, block, shared);
    clock_milliseconds += 2;
}

static int is_pinned(const void *start, size_t size) {
    for (int i = 0; i < 64; i++)
        if ((char *)start >= pinned[i].start && (char *)start + size <= pinned[i].start + pinned[i].size) return 1;
    return 0;
}

CUresult cuInit(unsigned flags) {
    MAY_FAIL();
    REQUIRE(mock_devices, NO_DEVICE);
    initialized = 1;
    return CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int *version) { *version = mock_version; return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult status, const char **name) {
#define NAME(error) if (status == error) return *name = #error, CUDA_SUCCESS
    NAME(CUDA_ERROR_NO_DEVICE); NAME(CUDA_ERROR_INVALID_IMAGE); NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_NOT_FOUND); NAME(CUDA_ERROR_INVALID_VALUE); NAME(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH);
    return *name = NULL, CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count) { ENTER(); *count = mock_devices; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int index) { ENTER(); *device = 70 + index; return CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { ENTER(); *bytes = MEMORY; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    ENTER();
    strncpy(name, device == 70 ? "First mock" : "Second mock", size);
    return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER();
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = mock_major, CUDA_SUCCESS;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = mock_minor, CUDA_SUCCESS;
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return *value = mock_processors, CUDA_SUCCESS;
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER();
    REQUIRE(device >= 70, INVALID_DEVICE);
    mock_retained++;
    *context = (CUcontext)&mock_retained;
    return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { mock_retained--; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = depth ? (CUcontext)&mock_retained : NULL;
    return CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
    REQUIRE(!context || (context == (CUcontext)&mock_retained && mock_retained), INVALID_CONTEXT);
    depth = context != NULL;
    return CUDA_SUCCESS;
}
CUresult cuCtxSynchronize(void) {
    IN_CONTEXT();
    for (int i = 0; i < 64; i++) REQUIRE(!streams[i] || !streams[i]->capture, STREAM_CAPTURE_UNSUPPORTED);
    for (int i = 0; i < 64; i++)
        if (streams[i]) cuStreamSynchronize(streams[i]);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    IN_CONTEXT();
    *available = MEMORY - mock_device_bytes, *total = MEMORY;
    return CUDA_SUCCESS;
}
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT();
    REQUIRE(size, INVALID_VALUE);
    REQUIRE(size <= (size_t)(MEMORY - mock_device_bytes), OUT_OF_MEMORY);
    char *block = memset(aligned_alloc(HEADER, (size / HEADER + 2) * HEADER), 0x7f, size + HEADER);
    mock_live++, mock_allocations++, mock_device_bytes += *(size_t *)block = size;
    *address = (CUdeviceptr)(block + HEADER);
    return CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr address) {
    DESTROYING();
    if (mock_free_waits) cuCtxSynchronize();
    mock_device_bytes -= *(size_t *)(address - HEADER);
    memset((void *)address, 0x7f, *(size_t *)(address - HEADER));
    return destroy((void *)(address - HEADER));
}
CUresult cuMemHostAlloc(void **start, size_t size, unsigned flags) {
    IN_CONTEXT();
    int i = 0;
    while (pinned[i].start) i++;
    *start = pinned[i].start = make(size);
    mock_pinned_bytes += pinned[i].size = size;
    return CUDA_SUCCESS;
}
CUresult cuMemFreeHost(void *start) {
    DESTROYING();
    int i = 0;
    while (pinned[i].start != start) i++;
    mock_pinned_bytes -= pinned[i].size;
    pinned[i].start = NULL, pinned[i].size = 0;
    return destroy(start);
}
CUresult cuMemHostRegister(void *start, size_t size, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(!is_pinned(start, size), HOST_MEMORY_ALREADY_REGISTERED);
    int i = 0;
    while (pinned[i].start) i++;
    pinned[i].start = start, mock_live++, mock_pinned_bytes += pinned[i].size = size;
    return CUDA_SUCCESS;
}
CUresult cuMemHostUnregister(void *start) {
    DESTROYING();
    int i = 0;
    while (i < 64 && pinned[i].start != start) i++;
    REQUIRE(i < 64, HOST_MEMORY_NOT_REGISTERED);
    mock_live--, mock_pinned_bytes -= pinned[i].size;
    pinned[i].start = NULL, pinned[i].size = 0;
    return CUDA_SUCCESS;
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream) {
    IN_CONTEXT();
    return append(&stream->queue, (struct work){FILL, .to = (void *)to, .byte = byte, .count = size});
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    IN_CONTEXT();
    REQUIRE(is_pinned(from, size), INVALID_VALUE);
    mock_host_copies++;
    return enqueue(stream, (struct work){COPY, .to = (void *)to, .from = from, .count = size});
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT();
    REQUIRE(is_pinned(to, size), INVALID_VALUE);
    mock_host_copies++;
    return enqueue(stream, (struct work){COPY, .to = to, .from = (void *)from, .count = size});
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT();
    return enqueue(stream, (struct work){COPY, .to = (void *)to, .from = (void *)from, .count = size});
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    int i = 0;
    while (streams[i]) i++;
    *stream = streams[i] = make(sizeof **stream);
    return CUDA_SUCCESS;
}
CUresult cuStreamDestroy(CUstream stream) {
    DESTROYING();
    for (int i = 0; i < 64; i++)
        if (streams[i] == stream) streams[i] = NULL;
    free(stream->queue.items);
    return destroy(stream);
}
CUresult cuStreamSynchronize(CUstream stream) {
    NOT_CAPTURING();
    if (!stream) return depth > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; /* Nothing uses the default stream. */
    int count = stream->queue.count;
    stream->queue.count = 0;
    IN_CONTEXT();
    mock_synchronizations++;
    for (int i = 0; i < count; i++) perform(&stream->queue.items[i]);
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT();
    void *library = dlopen(image, RTLD_NOW);
    REQUIRE(library, INVALID_IMAGE);
    (*module = make(sizeof **module))->library = library;
    return CUDA_SUCCESS;
}
CUresult cuModuleUnload(CUmodule module) { DESTROYING(); dlclose(module->library); return destroy(module); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT();
    module->function = (struct CUfunc_st){dlsym(module->library, name), strcmp(name, "scale") ? 4 : 3, 48 << 10};
    REQUIRE(module->function.run, NOT_FOUND);
    if (!strcmp(name, "show_maps")) module->function.arity = module->function.maps = 2;
    *function = &module->function;
    return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT();
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= MAX_SHARED, INVALID_VALUE);
    function->shared_limit = value;
    return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    IN_CONTEXT();
    REQUIRE(config->gridDimX && config->gridDimY == 1 && config->gridDimZ == 1 && !extra, INVALID_VALUE);
    REQUIRE(config->blockDimX == 1 && config->blockDimY == 1 && config->blockDimZ == 1, INVALID_VALUE);
    REQUIRE((int)config->sharedMemBytes <= function->shared_limit, INVALID_VALUE);
    for (unsigned i = 0; i < config->numAttrs; i++) {
        REQUIRE(config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, INVALID_VALUE);
        REQUIRE(mock_version >= 12030, STREAM_CAPTURE_UNSUPPORTED);
        mock_overlaps += config->attrs[i].value.programmaticStreamSerializationAllowed;
    }
    struct work work = {KERNEL, .count = config->gridDimX, .function = function};
    for (int i = 0; i < function->arity; i++) work.arguments[i] = *(void **)parameters[i];
    for (int i = 0; i < function->maps; i++) memcpy(work.maps[i], parameters[function->arity + i], sizeof(CUtensorMap));
    return enqueue(config->hStream, work);
}
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **parameters,
                        void **extra) {
    CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, stream};
    return cuLaunchKernelEx(&config, function, parameters, extra);
}

/* A mock tensor map is its address, its swizzle in bytes, and then the numbers that it was given, as 16 bits each. */
#define PUT(values, count) for (unsigned i = 0; i < (count); i++) *next++ = (values)[i]
#define ENCODE_TENSOR() \
    IN_CONTEXT(); \
    REQUIRE((size_t)map % 64 == 0 && (size_t)address % 16 == 0 && rank <= 5, INVALID_VALUE); \
    REQUIRE(type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE, INVALID_VALUE); \
    REQUIRE(promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, INVALID_VALUE); \
    for (unsigned i = 0; i < rank; i++) REQUIRE(shape[i] && (!i || strides[i - 1] % 16 == 0), INVALID_VALUE); \
    mock_encodings++, *(void **)memset(map, 0, sizeof *map) = address; \
    short *next = (short *)map + 4; \
    *next++ = swizzle == CU_TENSOR_MAP_SWIZZLE_32B ? 32 : swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? 64 \
            : swizzle == CU_TENSOR_MAP_SWIZZLE_128B ? 128 : 0; \
    PUT(shape, rank); PUT(strides, rank - 1); PUT(steps, rank)
#define TENSOR CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *shape, \
    const cuuint64_t *strides
#define TRAVERSAL const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, \
    CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill
CUresult cuTensorMapEncodeTiled(TENSOR, const cuuint32_t *box, TRAVERSAL) {
    ENCODE_TENSOR(); PUT(box, rank);
    return CUDA_SUCCESS;
}
CUresult cuTensorMapEncodeIm2col(TENSOR, const int *lower, const int *upper, cuuint32_t channels, cuuint32_t pixels,
                                 TRAVERSAL) {
    ENCODE_TENSOR(); PUT(&channels, 1); PUT(&pixels, 1); PUT(lower, rank - 2); PUT(upper, rank - 2);
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    static __thread CUstreamCaptureMode current;
    CUstreamCaptureMode previous = current;
    current = *mode, *mode = previous;
    return CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT();
    REQUIRE(mode == CU_STREAM_CAPTURE_MODE_RELAXED && !stream->capture, ILLEGAL_STATE);
    stream->capture = calloc(1, sizeof *stream->capture), stream->spoiled = stream->tail_count = 0;
    capturing = stream;
    return CUDA_SUCCESS;
}
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **nodes, size_t *count) {
    IN_CONTEXT();
    REQUIRE(stream->capture, ILLEGAL_STATE);
    *status = CU_STREAM_CAPTURE_STATUS_ACTIVE, *nodes = stream->tails, *count = stream->tail_count;
    return CUDA_SUCCESS;
}
#undef cuStreamUpdateCaptureDependencies
CUresult cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode *nodes, size_t count, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(stream->capture && flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES && count <= 16, ILLEGAL_STATE);
    memcpy(stream->tails, nodes, (stream->tail_count = count) * sizeof *nodes);
    return CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    CUgraph captured = stream->capture;
    REQUIRE(captured, ILLEGAL_STATE);
    stream->capture = NULL, capturing = NULL;
    IN_CONTEXT();
    REQUIRE(!stream->spoiled, STREAM_CAPTURE_INVALIDATED);
    char joined[captured->count + 1];
    memset(joined, 0, sizeof joined);
    for (size_t i = 0; i < stream->tail_count; i++) joined[(size_t)stream->tails[i] - 1] = 1;
    for (int i = captured->count; i--;) {
        REQUIRE(joined[i], STREAM_CAPTURE_UNJOINED);
        for (int j = 0; j < captured->items[i].edges; j++) joined[captured->items[i].follows[j]] = 1;
    }
    mock_live++, *graph = captured;
    return CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { DESTROYING(); free(graph->items); return destroy(graph); }
CUresult cuGraphInstantiate(CUgraphExec *replay, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT();
    CUgraph copy = make(sizeof *copy);
    mock_graphs++;
    for (int i = 0; i < graph->count; i++) append(copy, graph->items[i]);
    *replay = (CUgraphExec)copy;
    return CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec replay) { return cuGraphDestroy((CUgraph)replay); }
CUresult cuGraphUpload(CUgraphExec replay, CUstream stream) { IN_CONTEXT(); return CUDA_SUCCESS; }
CUresult cuGraphLaunch(CUgraphExec replay, CUstream stream) {
    IN_CONTEXT();
    mock_replays++;
    CUgraph graph = (CUgraph)replay;
    char queued[graph->count + 1];
    memset(queued, 0, sizeof queued);
    for (int left = graph->count; left--;) {
        int next = -1;
        for (int i = 0; i < graph->count; i++) {
            int ready = !queued[i];
            for (int j = 0; j < graph->items[i].edges; j++) ready &= queued[graph->items[i].follows[j]];
            if (ready && (next < 0 || mock_backwards)) next = i;
        }
        queued[next] = 1;
        append(&stream->queue, graph->items[next]);
    }
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT();
    (*event = make(sizeof **event))->untimed = flags & CU_EVENT_DISABLE_TIMING;
    return CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event) { DESTROYING(); return destroy(event); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT();
    event->recorded = 0, event->stream = stream;
    return append(&stream->queue, (struct work){EVENT, .to = event, .byte = ++event->records});
}
CUresult cuEventSynchronize(CUevent event) {
    IN_CONTEXT();
    if (event->recorded) return CUDA_SUCCESS;
    CUgraph queue = &event->stream->queue;
    int done = 0;
    while (!event->recorded) perform(&queue->items[done++]);
    memmove(queue->items, queue->items + done, (queue->count -= done) * sizeof *queue->items);
    return CUDA_SUCCESS;
}
/* Work that nothing waits for never runs, so running it now orders it just as well. */
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) { return cuEventSynchronize(event); }
#undef cuEventElapsedTime /* The header picks a newer version than most drivers have. */
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    IN_CONTEXT();
    REQUIRE(!start->untimed && !end->untimed, INVALID_HANDLE);
    REQUIRE(start->recorded && end->recorded, NOT_READY);
    *milliseconds = end->milliseconds - start->milliseconds;
    return CUDA_SUCCESS;
}
