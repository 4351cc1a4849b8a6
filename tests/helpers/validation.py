"""Khronos' validation layer, with its synchronisation checks, as an assertion."""

import contextlib
import ctypes
import functools
import os
from unittest import mock

from tests.helpers import native
from trivet.errors import DeviceError
from trivet.runtime.backends.vulkan import physical_device, vk
from trivet.runtime.backends.vulkan.instance import Instance

_SETTINGS = {
    "VK_LAYER_VALIDATE_SYNC": "1",
    "VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1",  # Without it, the layer sees no shader's reads and writes.
    "VK_LAYER_ENABLE_MESSAGE_LIMIT": "0",
    "VK_LAYER_CHECK_SHADERS_CACHING": "0",
}
_messages = []


@contextlib.contextmanager
def validated():
    """Put the Vulkan devices that the block opens under the layer, and fail on any warning or error.

    Close them within the block, so that what they leak is reported too.
    """
    instance = _instance()
    _messages.clear()
    with mock.patch.object(physical_device, "shared_instance", return_value=instance):
        yield
    assert not _messages, "\n\n".join(_messages[:5])


@ctypes.CFUNCTYPE(
    ctypes.c_uint32,
    ctypes.c_uint32,
    ctypes.c_uint32,
    ctypes.POINTER(vk.DebugUtilsMessengerCallbackDataEXT),
    ctypes.c_void_p,
)
def _report(severity, kinds, data, user):
    _messages.append(f"{data.contents.pMessageIdName.decode()}: {data.contents.pMessage.decode()}")
    return False


@functools.cache
def _instance():
    try:
        with mock.patch.dict(os.environ, _SETTINGS):
            instance = Instance(layers=["VK_LAYER_KHRONOS_validation"], extensions=["VK_EXT_debug_utils"])
    except DeviceError:
        native.missing("the Vulkan validation layer (and `native` imported before NumPy)")
    info = vk.DebugUtilsMessengerCreateInfoEXT(
        messageSeverity=vk.DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT | vk.DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT | vk.DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        pfnUserCallback=ctypes.cast(_report, ctypes.c_void_p),
    )
    instance.api.vkCreateDebugUtilsMessengerEXT(instance.handle, info, None, ctypes.c_uint64())
    return instance
