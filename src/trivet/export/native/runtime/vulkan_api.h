/* The commands of Vulkan 1.1 that the runtime uses. It links to none, so it starts even without a loader. */

#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#ifndef VK_KHR_shader_integer_dot_product
#error "These Vulkan headers are too old. Use version 1.2.190 or newer."
#endif

#ifndef VK_KHR_cooperative_matrix /* It is newer than the headers of Debian 12 and of many an NDK. */
#define VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR ((VkStructureType)1000506000)
#define VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR ((VkStructureType)1000506001)
#define VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_PROPERTIES_KHR ((VkStructureType)1000506002)
#define VK_COMPONENT_TYPE_FLOAT16_KHR 0
#define VK_COMPONENT_TYPE_FLOAT32_KHR 1
#define VK_COMPONENT_TYPE_SINT8_KHR 3
#define VK_COMPONENT_TYPE_SINT32_KHR 5
#define VK_SCOPE_SUBGROUP_KHR 3

typedef struct {
    VkStructureType sType;
    void *pNext;
    VkBool32 cooperativeMatrix, cooperativeMatrixRobustBufferAccess;
} VkPhysicalDeviceCooperativeMatrixFeaturesKHR;

typedef struct {
    VkStructureType sType;
    void *pNext;
    uint32_t MSize, NSize, KSize, AType, BType, CType, ResultType, saturatingAccumulation, scope;
} VkCooperativeMatrixPropertiesKHR;

typedef struct {
    VkStructureType sType;
    void *pNext;
    VkShaderStageFlags cooperativeMatrixSupportedStages;
} VkPhysicalDeviceCooperativeMatrixPropertiesKHR;

typedef VkResult(VKAPI_PTR *PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)(VkPhysicalDevice, uint32_t *,
                                                                                   VkCooperativeMatrixPropertiesKHR *);
#endif

#define INSTANCE_COMMANDS(X)                                                                              \
    X(CreateDevice) X(DestroyInstance) X(EnumerateDeviceExtensionProperties) X(EnumeratePhysicalDevices)  \
    X(GetDeviceProcAddr) X(GetPhysicalDeviceCooperativeMatrixPropertiesKHR) X(GetPhysicalDeviceFeatures2) \
    X(GetPhysicalDeviceMemoryProperties) X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2)   \
    X(GetPhysicalDeviceQueueFamilyProperties)

#define DEVICE_COMMANDS(X)                                                                                          \
    X(AllocateCommandBuffers) X(AllocateDescriptorSets) X(AllocateMemory) X(BeginCommandBuffer) X(BindBufferMemory) \
    X(CmdBindDescriptorSets) X(CmdBindPipeline) X(CmdCopyBuffer) X(CmdDispatch) X(CmdPipelineBarrier)               \
    X(CreateBuffer) X(CreateCommandPool) X(CreateComputePipelines) X(CreateDescriptorPool)                          \
    X(CreateDescriptorSetLayout) X(CreateFence) X(CreatePipelineLayout) X(CreateShaderModule) X(DestroyBuffer)      \
    X(DestroyCommandPool) X(DestroyDescriptorPool) X(DestroyDescriptorSetLayout) X(DestroyDevice) X(DestroyFence)   \
    X(DestroyPipeline) X(DestroyPipelineLayout) X(DestroyShaderModule) X(DeviceWaitIdle) X(EndCommandBuffer)        \
    X(FlushMappedMemoryRanges) X(FreeMemory) X(GetBufferMemoryRequirements) X(GetDeviceQueue) X(GetFenceStatus)     \
    X(InvalidateMappedMemoryRanges) X(MapMemory) X(QueueSubmit) X(ResetFences) X(UpdateDescriptorSets)              \
    X(WaitForFences)

typedef struct {
#define DECLARE(name) PFN_vk##name name;
    INSTANCE_COMMANDS(DECLARE) DEVICE_COMMANDS(DECLARE)
#undef DECLARE
} Api;

/* The start of a structure's initialiser. */
#define S(type) .sType = VK_STRUCTURE_TYPE_##type
