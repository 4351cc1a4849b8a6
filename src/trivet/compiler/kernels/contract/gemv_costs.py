"""The coefficients of the matrix-vector mainloop's cost model, in the terms of `costs.py`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GemvCosts:
    # What a subgroup issues, in instructions. The first six are for each weight that a lane holds.
    unit_ops: float = 0.5
    unit_unpack_ops: float = 2
    scalar_ops: float = 1
    scalar_unpack_ops: float = 1.5
    fma_ops: float = 1.1  # This and the next are for each row.
    scalar_input_ops: float = 1
    input_ops: float = 2  # For each element of the rows that a lane stages.
    round_ops: float = 40
    subgroup_ops: float = 150
    workgroup_cycles: float = 100
    # Bandwidth.
    processor_bytes_per_cycle: float = 60
    dram_bytes_per_cycle: float = 2500  # Of the whole chip.
    # Latency.
    global_latency: float = 1000
    op_latency: float = 2
    norm_latency: float = 150
    slice_latency: float = 8
    workgroup_latency: float = 600
    hidden_latency: float = 1  # That of the loads which are issued before the previous kernel ends.
    exposed_launch_cycles: float = 1
    prologue_cycles: float = 1800


GEMV = GemvCosts()
GEMV_WITH_DEPENDENT_LAUNCH = GemvCosts(hidden_latency=800, exposed_launch_cycles=600)
