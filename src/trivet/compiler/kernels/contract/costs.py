"""The coefficients of the contract template's cost models. They rank schedules, and predict no more than that.

Those for GPUs are fitted to measurements on an H200. `python -m benchmarks.compiler.cost_model` measures a device and
fits them again. A latency is in cycles, and a rate is that of one processor (an SM) unless it says otherwise.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PipelinedCosts:
    # The main loop.
    wgmma_a_read_cycles: float  # To read a 64 x 16 operand from shared memory, which bounds a narrow `wgmma`.
    tma_row_overhead_bytes: float  # Each row of a box costs as much as this many more bytes.
    tma_peak_bytes_per_cycle: float  # While the other processors are idle.
    l2_bytes_per_cycle: float  # While all of them load.
    producer_step_cycles: float
    tma_issue_cycles: float  # For each box.
    tma_latency: float
    # The epilogue, whose memory accesses are counted as so many arithmetic operations.
    store_element_ops: float
    store_instruction_ops: float  # Shared between the elements of one vector.
    load_element_ops: float
    epilogue_ops_per_cycle: float
    epilogue_stall_ratio: float  # The time that a lone warpgroup stalls, over the time that it works.
    epilogue_load_latency: float  # For each input that it reads.
    tile_overhead_cycles: float
    # The whole launch.
    dram_bytes_per_cycle: float  # Of the whole chip.
    prologue_cycles: float
    exposed_launch_cycles: float  # What programmatic dependent launch would hide, had both kernels room at once.
    resident_weight_bytes_per_cycle: float
    split_k_latency: float
    split_k_elements_per_cycle: float
    multicast_latency: float


PIPELINED = PipelinedCosts(
    wgmma_a_read_cycles=16,
    tma_row_overhead_bytes=190,
    tma_peak_bytes_per_cycle=420,
    l2_bytes_per_cycle=150,
    producer_step_cycles=23,
    tma_issue_cycles=16,
    tma_latency=1500,
    store_element_ops=6.8,
    store_instruction_ops=45,
    load_element_ops=5.3,
    epilogue_ops_per_cycle=170,
    epilogue_stall_ratio=0.18,
    epilogue_load_latency=300,
    tile_overhead_cycles=270,
    dram_bytes_per_cycle=2500,
    prologue_cycles=2200,
    exposed_launch_cycles=400,
    resident_weight_bytes_per_cycle=108,
    split_k_latency=950,
    split_k_elements_per_cycle=4.8,
    multicast_latency=2200,
)


@dataclass(frozen=True, kw_only=True)
class TiledCosts:
    # Throughput, which the workgroups on a processor share.
    matrix_fmas_per_cycle: float
    scalar_fmas_per_cycle: float
    shared_bytes_per_cycle: float
    global_bytes_per_cycle: float
    row_overhead_bytes: float  # Each row of a tile costs as much as this many more bytes.
    step_overhead_cycles: float
    stored_elements_per_cycle: float
    # Latency, which they hide for each other.
    prologue_cycles: float
    load_issue_cycles: float  # For each vector that a thread loads.
    barrier_latency: float
    global_latency: float
    split_k_latency: float
    split_k_bytes_per_cycle: float


TILED_WITH_ASYNC_COPY = TiledCosts(
    matrix_fmas_per_cycle=2200,
    scalar_fmas_per_cycle=210,
    shared_bytes_per_cycle=80,
    global_bytes_per_cycle=70,
    row_overhead_bytes=97,
    step_overhead_cycles=36,
    stored_elements_per_cycle=4.1,
    prologue_cycles=3000,
    load_issue_cycles=19,
    barrier_latency=33,
    global_latency=810,
    split_k_latency=1750,
    split_k_bytes_per_cycle=35,
)

TILED_THROUGH_REGISTERS = TiledCosts(
    matrix_fmas_per_cycle=2100,
    scalar_fmas_per_cycle=190,
    shared_bytes_per_cycle=410,
    global_bytes_per_cycle=47,
    row_overhead_bytes=13,
    step_overhead_cycles=8.2,
    stored_elements_per_cycle=1.8,
    prologue_cycles=3000,
    load_issue_cycles=24,
    barrier_latency=450,
    global_latency=260,
    split_k_latency=1750,
    split_k_bytes_per_cycle=75,
)


@dataclass(frozen=True, kw_only=True)
class CpuCosts:
    """Of one core. Its multiply-adds and loads are of whole vectors."""

    fmas_per_cycle: float
    loads_per_cycle: float
    fma_latency: float
    accumulator_cycles: float  # To load and store one, around each call of the microkernel.
    microkernel_overhead_cycles: float
    pack_lhs_cycles: float  # For each vector.
    pack_rhs_cycles: float
    tile_overhead_cycles: float


TILED_ON_CPU = CpuCosts(
    fmas_per_cycle=2,
    loads_per_cycle=2,
    fma_latency=5,
    accumulator_cycles=2,
    microkernel_overhead_cycles=20,
    pack_lhs_cycles=4,
    pack_rhs_cycles=8,
    tile_overhead_cycles=1000,
)
