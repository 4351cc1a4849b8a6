"""The coefficients of attention's cost models, in the units of `contract/costs.py`. No script fits them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WarpSpecializedAttentionCosts:
    matrix_fmas_per_cycle: float = 2048
    global_bytes_per_cycle: float = 40
    softmax_key_cycles: float = 4.5  # For the scores of one key with a warpgroup's 64 queries.
    softmax_step_cycles: float = 60
    spill_factor: float = 2
    step_latency: float = 300
    tile_latency: float = 500
    prologue_cycles: float = 2500


@dataclass(frozen=True, kw_only=True)
class MultistageAttentionCosts:
    # One subgroup of a GPU.
    matrix_fmas_per_cycle: float = 300
    scalar_fmas_per_cycle: float = 25
    shared_elements_per_cycle: float = 16
    softmax_score_cycles: float = 0.6
    softmax_row_cycles: float = 3
    tf32_element_cycles: float = 0.03  # To convert an element of the keys or values, for each product.
    # Its loads of keys and values.
    global_bytes_per_cycle: float = 40
    thread_bytes_per_cycle: float = 4
    step_latency: float = 500
    single_stage_step_latency: float = 700


@dataclass(frozen=True, kw_only=True)
class SplitKeysAttentionCosts:
    """Fitted to times from `benchmarks/compiler/attention.py` on an H200, less the cost of a launch."""

    prologue_cycles: float = 1500
    subgroup_cycles: float = 120
    matrix_fmas_per_cycle: float = 330
    scalar_fmas_per_cycle: float = 3.7
    copied_bytes_per_cycle: float = 21
    step_cycles: float = 520
    contention: float = 0.41  # A step's time grows as this power of the subgroups on each scheduler.
    load_latency: float = 400
    single_stage_load_latency: float = 1700
    processor_bytes_per_cycle: float = 91
    global_bytes_per_cycle: float = 2100
    cluster_utilization: float = 0.9
    cluster_latency: float = 460
    memory_latency: float = 1900
    merged_cycles: float = 0.28  # For each element of each part that is read back from memory.


SPLIT_KEYS_THROUGH_REGISTERS = SplitKeysAttentionCosts(
    prologue_cycles=4100,
    subgroup_cycles=62,
    matrix_fmas_per_cycle=180,
    scalar_fmas_per_cycle=12,
    copied_bytes_per_cycle=9.2,
    step_cycles=90,
    contention=0.72,
    single_stage_load_latency=830,
    processor_bytes_per_cycle=25,
    global_bytes_per_cycle=2200,
    memory_latency=830,
    merged_cycles=0.27,
)
"""Without `cp.async`. It is fitted under Vulkan."""
