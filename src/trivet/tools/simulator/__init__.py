"""Runs emitted CUDA or HIP source on the host, one fiber for each thread, and reports undefined behaviour."""

from trivet.tools.simulator.device import Simulator
from trivet.tools.simulator.launch import SimulationError

__all__ = ["SimulationError", "Simulator"]
