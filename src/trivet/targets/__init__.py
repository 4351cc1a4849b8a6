"""Chips as frozen records: their limits, their matrix units and those units' lane layouts."""

from trivet.errors import UsageError
from trivet.targets import vulkan
from trivet.targets.amd import AMD
from trivet.targets.cpu import host_targets, portable_cpu
from trivet.targets.nvidia import NVIDIA, cuda_targets
from trivet.targets.target import Target
from trivet.targets.tensor_map import TensorMap
from trivet.targets.units import LaneLayout, MatrixUnit

__all__ = ["LaneLayout", "MatrixUnit", "Target", "TensorMap", "cuda_targets", "host_targets", "named"]


def named(name: str) -> Target:
    """The target that a user means by `name`."""
    known = {target.name: target for target in (*NVIDIA.values(), *AMD.values(), vulkan.PLAIN, portable_cpu())}
    if target := known.get(name) or vulkan.named(name):
        return target
    raise UsageError(
        f"There is no target {name!r}. Choose from: {', '.join(known)}; "
        "or a Vulkan profile that `trivet devices` shows, such as vulkan-wave32-48k-16x16x16."
    )
