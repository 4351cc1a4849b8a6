"""Any Vulkan 1.1 GPU as a device, through nothing but the loader and its driver."""

from trivet.runtime.backends.vulkan.device import VulkanBackend, VulkanDevice

__all__ = ["VulkanBackend", "VulkanDevice"]
