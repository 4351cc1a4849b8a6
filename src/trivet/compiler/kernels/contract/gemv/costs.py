"""The coefficients of the matrix-vector mainloop's cost model, in the terms of the other mainloops'.

They are fitted to chains of dependent layers on an H200. The other mainloops' models flatter them where there are few
rows, so these are for a clock of only 1.15 GHz, which puts the crossings where they were measured.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GemvCosts:
    """The defaults are for a chip with dependent launch."""

    # The cycles for which a subgroup holds its scheduler. The first six are for each weight that a lane loads.
    unit_ops: float = 1.7
    unit_unpack_ops: float = 0.49
    scalar_ops: float = 0.7
    scalar_unpack_ops: float = 1.5
    fma_ops: float = 0.8  # This and the next are for each row.
    scalar_input_ops: float = 0.7
    input_ops: float = 1.5  # For each element of the rows that a lane stages.
    round_ops: float = 6.4
    subgroup_ops: float = 75
    workgroup_cycles: float = 17
    # Bandwidth.
    processor_bytes_per_cycle: float = 110
    line_overhead_bytes: float = 9.1  # What a subgroup loads of one line costs as much as this many more bytes.
    dram_bytes_per_cycle: float = 3800  # Of the whole chip.
    # The life of a workgroup.
    global_latency: float = 780
    hidden_latency: float = 330  # What the first round saves of that, by loading before the previous kernel ends.
    op_latency: float = 2.1
    statistic_latency: float = 21  # For each element of the rows that a lane adds up.
    slice_latency: float = 27
    workgroup_latency: float = 200
    # The whole launch.
    prologue_cycles: float = 1000
    ragged_wave_share: float = 0.67  # What the empty part of the last wave costs, over what it would if it were full.
    tail_share: float = 0.089  # Of a wave's time, by which its slowest workgroup lags.
    turnover_cycles: float = 930  # Between two waves, if a processor holds only one workgroup.
    crowding_cycles: float = 45  # If it leaves no room for the next kernel to start.


GEMV_WITH_DEPENDENT_LAUNCH = GemvCosts()
GEMV = GemvCosts(
    scalar_ops=1.4,
    scalar_unpack_ops=0.38,
    fma_ops=2.3,
    scalar_input_ops=0.46,
    input_ops=0.82,
    subgroup_ops=10,
    workgroup_cycles=10,
    processor_bytes_per_cycle=210,
    line_overhead_bytes=280,
    dram_bytes_per_cycle=4600,
    global_latency=400,
    hidden_latency=140,
    op_latency=1.2,
    statistic_latency=46,
    prologue_cycles=2000,
    tail_share=0.011,
    turnover_cycles=100,
    crowding_cycles=990,
    slice_latency=6.1,
    workgroup_latency=330,
)
