"""Runs emitted CUDA or HIP source on the host, one fiber for each thread, and reports what a GPU would let pass."""

from trivet.simulator.device import Simulator
from trivet.simulator.launch import SimulationError

__all__ = ["SimulationError", "Simulator"]
