/* For each GPU on standard input, prints a line of an export's targets, each with how badly it suits that GPU. */

#include "runtime/vulkan_device.c"

int main(void) {
    unsigned vendor, software, least_subgroup, mixed_dot_product;
    while (scanf("%u %u %u %u", &vendor, &software, &least_subgroup, &mixed_dot_product) == 4) {
        const VkPhysicalDeviceType type = software ? VK_PHYSICAL_DEVICE_TYPE_CPU : VK_PHYSICAL_DEVICE_TYPE_OTHER;
        const Candidate gpu = {
            .chip.properties = {.vendorID = vendor, .deviceType = type},
            .widths.minSubgroupSize = least_subgroup,
            .dot_products.integerDotProduct4x8BitPackedMixedSignednessAccelerated = mixed_dot_product};
        for (const Program *const *each = net_model.programs; *each; each++)
            printf("%s:%u ", (*each)->target, demerit(&gpu, (*each)->profile));
        puts("");
    }
    return 0;
}
