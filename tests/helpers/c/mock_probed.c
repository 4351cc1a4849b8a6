/* The mock of CUDA, or with -DHIP that of HIP, as the doctor's probes meet it: it knows their kernels by name, every
 * copy takes 2 ms, and a child process is steered through the variables MOCK_FAULT, MOCK_DEVICES and MOCK_CAPABILITY.
 */
#include <cuda.h>
#include <stdio.h>
#include <unistd.h>

#undef cuMemcpyHtoDAsync
#undef cuMemcpyDtoHAsync
#undef cuMemcpyDtoDAsync
#undef cuMemGetInfo
#define cuInit plain_init
#define cuDeviceGetAttribute plain_attribute
#define cuModuleLoadData plain_load
#define cuModuleGetFunction plain_function
#define cuLaunchKernel plain_launch
#ifdef HIP
#define hipMemGetInfo plain_hip_info
#define hipModuleGetFunction plain_hip_function
#define hipModuleLaunchKernel plain_hip_launch
#include "mock_hip.c"
#undef hipMemGetInfo
#undef hipModuleGetFunction
#undef hipModuleLaunchKernel
#else
#include "mock_cuda.c"
#endif
#undef cuInit
#undef cuDeviceGetAttribute
#undef cuModuleLoadData
#undef cuModuleGetFunction
#undef cuLaunchKernel

static int fault(const char *name) { return getenv("MOCK_FAULT") && !strcmp(getenv("MOCK_FAULT"), name); }
static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

/* Each kernel gets its words, its rounds and its threads. */
static void checksum(void *const *arguments, long block, void *shared) {
    unsigned *words = arguments[0];
    for (size_t i = block * (size_t)arguments[2]; i < (block + 1) * (size_t)arguments[2]; i++) {
        unsigned times = 1664525, plus = i;
        for (size_t rounds = (size_t)arguments[1]; rounds; rounds /= 2, plus += times * plus, times *= times)
            if (rounds % 2) words[i] = words[i] * times + plus;
    }
    if (block == 5 && fault("wrong kernel")) words[0] ^= 1;
}

static int mma_depth, multiplications;

/* The lane and register of each element are those of the PTX manual's figures. */
static void multiply(void *const *arguments, long block, void *shared) {
    _Float16(*halves)[8][2] = arguments[0];
    float(*singles)[8] = arguments[0], sums[32][4];
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++) {
            int row = lane / 4 + 8 * (i / 2), column = lane % 4 * 2 + i % 2;
            float sum = mma_depth ? 0 : singles[lane][i] * singles[lane][4];
            for (int k = 0; k < mma_depth; k++)
                sum += (float)halves[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2][k % 2] *
                       (float)halves[column * 4 + k % 8 / 2][4 + k / 8][k % 2];
            sums[lane][i] = 4 * sum * (size_t)arguments[1] + (0 + 1 + 2 + 3);
        }
    unsigned *totals = (unsigned *)arguments[0] + 256 + block * (size_t)arguments[2] * 4, bits[128];
    memcpy(bits, sums, sizeof bits);
    for (size_t i = 0; i < (size_t)arguments[2] * 4; i++) totals[i] += bits[i % 128];
    if (!block && !multiplications++ && fault("one wrong product")) totals[77] ^= 1;
}

static void idle(void *const *arguments, long block, void *shared) {}
static struct CUfunc_st checksumming = {checksum}, multiplying = {multiply}, waiting = {idle};

static CUresult then_wait(CUresult status, CUstream stream) {
    return status ? status : append(&stream->queue, (struct work){KERNEL, .count = 1, .function = &waiting});
}

CUresult cuInit(unsigned flags) {
    if (fault("stub")) return CUDA_ERROR_STUB_LIBRARY;
    int capability = setting("MOCK_CAPABILITY", 90);
    mock_devices = setting("MOCK_DEVICES", 1), mock_major = capability / 10, mock_minor = capability % 10;
    mock_processors = 2;
    return plain_init(flags);
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) return *value = 3201000, CUDA_SUCCESS;
    if (attribute == CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) return *value = 6144, CUDA_SUCCESS;
    return plain_attribute(value, attribute, device);
}
CUresult cuMemGetInfo_v2(size_t *available, size_t *total) {
    IN_CONTEXT();
    *available = (16 << 20) - mock_device_bytes, *total = MEMORY;
    return CUDA_SUCCESS;
}
CUresult cuDeviceGetPCIBusId(char *text, int size, CUdevice device) {
    snprintf(text, size, "0000:%02X:00.0", device - 69);
    return CUDA_SUCCESS;
}
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    return then_wait(cuMemcpyHtoDAsync(to, from, size, stream), stream);
}
CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    return then_wait(cuMemcpyDtoHAsync(to, from, size, stream), stream);
}
CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    int lost = 4 * fault("lossy copy");
    return then_wait(cuMemcpyDtoDAsync(to + lost, from + lost, size - lost, stream), stream);
}
CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) { return *can = device < peer, CUDA_SUCCESS; }
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) { IN_CONTEXT(); return CUDA_SUCCESS; }
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext there, CUdeviceptr from, CUcontext here, size_t size,
                           CUstream stream) {
    if (fault("peer crash")) abort();
    return then_wait(cuMemcpyDtoDAsync(to, from, fault("lossy peer") ? 0 : size, stream), stream);
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT();
    if (fault("hang")) pause();
    const char *target = strstr(image, ".target sm_");
    REQUIRE(target && atoi(target + 11) <= 10 * mock_major + mock_minor, INVALID_PTX);
    mma_depth = strstr(image, "m16n8k16") ? 16 : strstr(image, "m16n8k8") ? 8 : 0;
    *module = (CUmodule)&waiting;
    return CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = strcmp(name, "checksum") ? &multiplying : &checksumming;
    return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared, CUstream stream, void **parameters,
                        void **extra) {
    IN_CONTEXT();
    struct work work = {KERNEL, .count = grid, .function = function};
    work.arguments[0] = *(void **)parameters[0], work.arguments[1] = (void *)(size_t) * (unsigned *)parameters[1];
    work.arguments[2] = (void *)(size_t)threads;
    return append(&stream->queue, work);
}

#ifdef HIP
__attribute__((constructor)) static void become(void) { strcpy(mock_architecture, "gfx906:xnack-"); }
hipError_t hipMemGetInfo(size_t *available, size_t *total) { return ON_DEVICE(cuMemGetInfo_v2(available, total)); }
hipError_t hipDeviceGetPCIBusId(char *text, int size, int of) {
    return (hipError_t)cuDeviceGetPCIBusId(text, size, 70 + of);
}
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    const char *image = (const char *)module->image;
    CHECK(memmem(image, module->size, mock_architecture, strcspn(mock_architecture, ":")), NoBinaryForGpu);
    CHECK(memmem(image, module->size, name, strlen(name) + 1), NotFound);
    return (hipError_t)cuModuleGetFunction((CUfunction *)function, NULL, name);
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid, unsigned grid_y, unsigned grid_z,
                                 unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                                 hipStream_t stream, void **parameters, void **extra) {
    return ON_DEVICE(cuLaunchKernel((CUfunction)function, grid, 1, 1, threads, 1, 1, 0, (CUstream)stream, parameters, 0));
}
#endif
