/* mock_cuda.c, taking real cubins. Whatever is launched adds two vectors, and misbehaves at the sizes below. */
#include <cuda.h>
#include <unistd.h>

#define cuModuleLoadData unused_load
#define cuModuleUnload unused_unload
#define cuModuleGetFunction unused_get
#define cuLaunchKernel unused_launch
#include "mock_cuda.c"
#undef cuModuleLoadData
#undef cuModuleUnload
#undef cuModuleGetFunction
#undef cuLaunchKernel

enum { OVERRUNS = 5, FAULTS = 6, HANGS = 8 };

/* NVRTC calls this in any libcuda that it finds. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_FOUND; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT();
    REQUIRE(!memcmp(image, "\177ELF", 4), INVALID_IMAGE);
    *module = make(sizeof **module);
    return CUDA_SUCCESS;
}
CUresult cuModuleUnload(CUmodule module) { return destroy(module); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    REQUIRE(!strcmp(name, "_Z10vector_addPKfS0_Pfi"), NOT_FOUND);
    *function = &module->function;
    return CUDA_SUCCESS;
}
CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *bytes, CUmodule module, const char *name) {
    static float bias;
    REQUIRE(!strcmp(name, "bias"), NOT_FOUND);
    *address = (CUdeviceptr)&bias, *bytes = sizeof bias;
    return CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute key, CUfunction function) {
    *value = key == CU_FUNC_ATTRIBUTE_NUM_REGS ? 12 : key == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? 34
           : key == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES ? 56 : -1;
    return CUDA_SUCCESS;
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) { return function(data), 0; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { return memcpy((void *)to, from, size), 0; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { return memcpy(to, (void *)from, size), 0; }

static void add(void *const *arguments, long block, void *shared) {
    const float *a = arguments[0], *b = arguments[1];
    float *c = arguments[2];
    long n = (long)arguments[3];
    while (n == HANGS) pause();
    for (long i = block * 256; i < n && i < block * 256 + 256; i++) c[i] = a[i] + b[i];
    if (n == OVERRUNS) c[n] = 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **parameters,
                        void **extra) {
    IN_CONTEXT();
    REQUIRE(block_x == 256 && grid_y * grid_z * block_y * block_z == 1 && !shared && !extra, INVALID_VALUE);
    long n = *(int *)parameters[3];
    REQUIRE(n != FAULTS, ILLEGAL_ADDRESS);
    function->run = add;
    struct work work = {KERNEL, .count = grid_x, .function = function, .arguments[3] = (void *)n};
    for (int i = 0; i < 3; i++) work.arguments[i] = *(void **)parameters[i];
    return append(&stream->queue, work);
}
