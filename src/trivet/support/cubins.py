"""Which GPUs run a cubin, for both the choice of a plan and the doctor.

The rule is that of "Binary Compatibility" in NVIDIA's CUDA C++ Programming Guide. PyTorch's `torch/cuda/__init__.py`
says which GPUs are Tegra's, and what CUDA 13.2 changed.
"""

Version = tuple[int, ...]

_TEGRA = {(3, 2), (5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)}  # The GPUs of Jetson and DRIVE.
_THOR = (10, 1), (11, 0)  # CUDA 13 gave it a new number.
_UNIFIED = (13, 2)  # From this release on, Tegra also runs the desktop's cubins.


def cubin_runs(code: Version, gpu: Version, driver_cuda: Version = ()) -> bool:
    """Whether a cubin for one compute capability runs on a GPU of another, under a driver for this release of CUDA."""
    if code == gpu or (code, gpu) == _THOR:
        return True
    if code in _TEGRA or (gpu in _TEGRA and driver_cuda < _UNIFIED):
        return False
    return code[:1] == gpu[:1] and code <= gpu
