// A stand-in for libnvidia-ml with two GPUs, which the variable MOCK_NVML breaks.
// It leaves out some functions, as an old driver does.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char name[32]; } Pci;

static int is(const char *fault) { return getenv("MOCK_NVML") && !strcmp(getenv("MOCK_NVML"), fault); }

#define TEXT(name, value) int name(void *gpu, char *text) { strcpy(text, value); return 0; }
#define NUMBER(name, value) int name(void *gpu, unsigned *number) { *number = value; return 0; }

int nvmlInitWithFlags(unsigned flags) {
    if (is("hang")) pause();
    return is("mismatch") ? 18 : 0;
}
int nvmlSystemGetDriverVersion(char *text) { strcpy(text, "550.54.14"); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12040; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *gpu) {
    if (index && is("crash")) abort();
    *gpu = index + 1;
    return index && is("lost") ? 15 : 0;
}
int nvmlDeviceGetPciInfo_v3(size_t gpu, Pci *pci) { pci->bus = gpu; pci->id = 0x220410DE; return 0; }
int nvmlDeviceGetCudaComputeCapability(void *gpu, int *major, int *minor) { *major = 8; *minor = 6; return 0; }
int nvmlDeviceGetMemoryInfo(void *gpu, unsigned long long *bytes) { bytes[0] = 24ull << 30; bytes[2] = 0; return 0; }
int nvmlDeviceGetTemperature(void *gpu, int sensor, unsigned *degrees) { *degrees = 45; return 0; }
int nvmlDeviceGetTemperatureThreshold(void *gpu, int which, unsigned *degrees) { *degrees = which ? 95 : 98; return 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(void *gpu, unsigned long long *bits) { *bits = 0x45; return 0; }
int nvmlDeviceGetEccMode(void *gpu, unsigned *now, unsigned *next) { *now = 1; *next = 0; return 0; }
int nvmlDeviceGetMigMode(void *gpu, unsigned *now, unsigned *next) { return 3; }

int nvmlDeviceGetTotalEccErrors(void *gpu, int uncorrected, int lifetime, unsigned long long *count) {
    *count = lifetime ? 99 : uncorrected ? 2 : 7;
    return 0;
}
int nvmlDeviceGetRemappedRows(void *gpu, unsigned *fixed, unsigned *bad, unsigned *pending, unsigned *failed) {
    *pending = 1;
    return 0;
}
int nvmlDeviceGetClockInfo(void *gpu, int clock, unsigned *mhz) { *mhz = clock == 1 ? 1695 : 9751; return 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(size_t gpu, unsigned *count, unsigned long long *first) {
    *count = gpu == 1;
    if (first) first[0] = getpid(), first[1] = 5 << 20;
    return gpu == 1 && !first ? 7 : 0;
}
int nvmlDeviceGetGpuFabricInfo(void *gpu, unsigned char *info) { info[24] = 2; return 0; }

TEXT(nvmlDeviceGetName, "NVIDIA GeForce RTX 3090")
TEXT(nvmlDeviceGetVbiosVersion, "94.02.42.00.A9")
NUMBER(nvmlDeviceGetComputeMode, 3)
NUMBER(nvmlDeviceGetCurrPcieLinkGeneration, 1)
NUMBER(nvmlDeviceGetCurrPcieLinkWidth, 8)
NUMBER(nvmlDeviceGetMaxPcieLinkGeneration, 3)
NUMBER(nvmlDeviceGetMaxPcieLinkWidth, 16)
NUMBER(nvmlDeviceGetPowerUsage, 21500)
NUMBER(nvmlDeviceGetEnforcedPowerLimit, 300000)
NUMBER(nvmlDeviceGetPowerManagementDefaultLimit, 350000)
NUMBER(nvmlDeviceGetUtilizationRates, 0)
