/* A stand-in for libamdhip64, built on the real hip_runtime_api.h, which gives its prototypes and constants.
 *
 * Streams, memory and graphs are those of the strict mock of CUDA, whose statuses have the same numbers. It takes real
 * code objects, and leaves their kernels to two hooks.
 */
#include <elf.h>
#include <hip/hip_runtime_api.h>

#include "mock_cuda.c"

typedef void Run(void *const *, long, void *);

/* Settings. */
char mock_architecture[256];
int (*mock_accepts)(const void *image, size_t size, const char *name);
Run *(*mock_prepare)(const void *image, size_t size, unsigned grid, unsigned threads, unsigned shared, void **);
/* Observations. */
int mock_devices_used; /* One bit for each. */

/* The image is not copied, so it must last as long as its module. */
struct ihipModule_t { const Elf64_Ehdr *image; size_t size; };

static __thread int device;
static struct { char *start; size_t size; } allocations[256];

/* HIP has no call to make first: a thread always has a device. */
#define ON_DEVICE(call) ({ depth++; mock_devices_used |= 1 << device; int status = call; depth--; (hipError_t)status; })
#define CHECK(condition, status) if (!(condition)) return hipError##status

char *mock_allocation(const char *address, size_t *size) {
    for (int i = 0; i < 256; i++)
        if (address >= allocations[i].start && address < allocations[i].start + allocations[i].size)
            return *size = allocations[i].size, allocations[i].start;
    return NULL;
}

hipError_t hipInit(unsigned flags) { return (hipError_t)cuInit(flags); }
hipError_t hipDriverGetVersion(int *version) { *version = mock_version; return hipSuccess; }
hipError_t hipDrvGetErrorName(hipError_t status, const char **name) {
    *name = status == hipErrorInvalidImage ? "hipErrorInvalidImage" : NULL;
    return *name ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipGetDeviceCount(int *count) { return (hipError_t)cuDeviceGetCount(count); }
hipError_t hipDeviceGet(hipDevice_t *found, int index) { *found = index; return hipSuccess; }
hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t of) { return (hipError_t)cuDeviceTotalMem(bytes, 70 + of); }
hipError_t hipDeviceGetName(char *name, int size, hipDevice_t of) {
    return (hipError_t)cuDeviceGetName(name, size, 70 + of);
}
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int of) {
    memset(properties, '?', sizeof *properties);
    strcpy(properties->gcnArchName, mock_architecture);
    return hipSuccess;
}
hipError_t hipGetDevice(int *current) { *current = device; return hipSuccess; }
hipError_t hipSetDevice(int chosen) {
    CHECK(chosen >= 0 && chosen < mock_devices, InvalidDevice);
    device = chosen;
    return hipSuccess;
}
hipError_t hipDeviceSynchronize(void) { return ON_DEVICE(cuCtxSynchronize()); }

hipError_t hipMemGetInfo(size_t *available, size_t *total) { return ON_DEVICE(cuMemGetInfo(available, total)); }
hipError_t hipMalloc(void **address, size_t size) {
    hipError_t result = ON_DEVICE(cuMemAlloc((CUdeviceptr *)address, size));
    int i = 0;
    while (allocations[i].start) i++;
    if (result == hipSuccess) allocations[i].start = *address, allocations[i].size = size;
    return result;
}
hipError_t hipFree(void *address) {
    for (int i = 0; i < 256; i++)
        if (allocations[i].start == address) allocations[i].start = NULL, allocations[i].size = 0;
    return ON_DEVICE(cuMemFree((CUdeviceptr)address));
}
hipError_t hipHostMalloc(void **start, size_t size, unsigned flags) {
    CHECK(flags == hipHostMallocDefault, InvalidValue);
    return ON_DEVICE(cuMemHostAlloc(start, size, 0));
}
hipError_t hipHostRegister(void *start, size_t size, unsigned flags) {
    return ON_DEVICE(cuMemHostRegister(start, size, flags));
}
hipError_t hipHostUnregister(void *start) { return ON_DEVICE(cuMemHostUnregister(start)); }
hipError_t hipHostFree(void *start) { return ON_DEVICE(cuMemFreeHost(start)); }
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char byte, size_t size, hipStream_t stream) {
    return ON_DEVICE(cuMemsetD8Async((CUdeviceptr)to, byte, size, (CUstream)stream));
}
#if HIP_VERSION_MAJOR < 7
#define SOURCE void
#else
#define SOURCE const void
#endif
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, SOURCE *from, size_t size, hipStream_t stream) {
    return ON_DEVICE(cuMemcpyHtoDAsync((CUdeviceptr)to, from, size, (CUstream)stream));
}
hipError_t hipMemcpyDtoHAsync(void *to, hipDeviceptr_t from, size_t size, hipStream_t stream) {
    return ON_DEVICE(cuMemcpyDtoHAsync(to, (CUdeviceptr)from, size, (CUstream)stream));
}
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t size, hipStream_t stream) {
    return ON_DEVICE(cuMemcpyDtoDAsync((CUdeviceptr)to, (CUdeviceptr)from, size, (CUstream)stream));
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
    CHECK(flags == hipStreamNonBlocking, InvalidValue);
    return ON_DEVICE(cuStreamCreate((CUstream *)stream, CU_STREAM_NON_BLOCKING));
}
hipError_t hipStreamDestroy(hipStream_t stream) { return ON_DEVICE(cuStreamDestroy((CUstream)stream)); }
hipError_t hipStreamSynchronize(hipStream_t stream) { return ON_DEVICE(cuStreamSynchronize((CUstream)stream)); }
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    return ON_DEVICE(cuStreamWaitEvent((CUstream)stream, (CUevent)event, flags));
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
    const Elf64_Ehdr *header = image;
    CHECK(!strncmp(image, ELFMAG, SELFMAG) && header->e_machine == EM_AMDGPU && header->e_type == ET_DYN, InvalidImage);
    *module = make(sizeof **module);
    **module = (struct ihipModule_t){header, header->e_shoff + header->e_shnum * header->e_shentsize};
    return hipSuccess;
}
hipError_t hipModuleUnload(hipModule_t module) { return ON_DEVICE(destroy(module)); }
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    CHECK(mock_accepts(module->image, module->size, name), NotFound);
    *function = (hipFunction_t)module;
    return hipSuccess;
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid, unsigned grid_y, unsigned grid_z,
                                 unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                                 hipStream_t stream, void **parameters, void **extra) {
    hipModule_t module = (hipModule_t)function;
    CHECK(grid_y == 1 && grid_z == 1 && threads_y == 1 && threads_z == 1, InvalidValue);
    CUfunction whole = calloc(1, sizeof *whole); /* One call of it runs every workgroup. */
    CHECK(whole->run = mock_prepare(module->image, module->size, grid, threads, shared, parameters), InvalidValue);
    return ON_DEVICE(cuLaunchKernel(whole, 1, 1, 1, 1, 1, 1, 0, (CUstream)stream, parameters, extra));
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
    return (hipError_t)cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode);
}
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    CHECK(mode == hipStreamCaptureModeRelaxed, InvalidValue);
    return ON_DEVICE(cuStreamBeginCapture((CUstream)stream, CU_STREAM_CAPTURE_MODE_RELAXED));
}
hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus *status, unsigned long long *id,
                                      hipGraph_t *graph, const hipGraphNode_t **nodes, size_t *count) {
    CUstreamCaptureStatus active;
    return ON_DEVICE(cuStreamGetCaptureInfo_v2((CUstream)stream, &active, 0, 0, (const CUgraphNode **)nodes, count));
}
hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t *nodes, size_t count, unsigned flags) {
    CHECK(flags == hipStreamSetCaptureDependencies, InvalidValue);
    flags = CU_STREAM_SET_CAPTURE_DEPENDENCIES;
    return ON_DEVICE(cuStreamUpdateCaptureDependencies((CUstream)stream, (CUgraphNode *)nodes, count, flags));
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    return ON_DEVICE(cuStreamEndCapture((CUstream)stream, (CUgraph *)graph));
}
hipError_t hipGraphDestroy(hipGraph_t graph) { return ON_DEVICE(cuGraphDestroy((CUgraph)graph)); }
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *replay, hipGraph_t graph, unsigned long long flags) {
    return ON_DEVICE(cuGraphInstantiate((CUgraphExec *)replay, (CUgraph)graph, flags));
}
hipError_t hipGraphExecDestroy(hipGraphExec_t replay) { return ON_DEVICE(cuGraphExecDestroy((CUgraphExec)replay)); }
hipError_t hipGraphUpload(hipGraphExec_t replay, hipStream_t stream) {
    return ON_DEVICE(cuGraphUpload((CUgraphExec)replay, (CUstream)stream));
}
hipError_t hipGraphLaunch(hipGraphExec_t replay, hipStream_t stream) {
    return ON_DEVICE(cuGraphLaunch((CUgraphExec)replay, (CUstream)stream));
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    return ON_DEVICE(cuEventCreate((CUevent *)event, flags & hipEventDisableTiming ? CU_EVENT_DISABLE_TIMING : 0));
}
hipError_t hipEventDestroy(hipEvent_t event) { return ON_DEVICE(cuEventDestroy((CUevent)event)); }
hipError_t hipEventSynchronize(hipEvent_t event) { return ON_DEVICE(cuEventSynchronize((CUevent)event)); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    return ON_DEVICE(cuEventRecord((CUevent)event, (CUstream)stream));
}
hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t end) {
    return ON_DEVICE(cuEventElapsedTime(milliseconds, (CUevent)start, (CUevent)end));
}
