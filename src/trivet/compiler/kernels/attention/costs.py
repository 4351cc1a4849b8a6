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
    prologue_cycles: float = 2000
    subgroup_cycles: float = 60
    matrix_fmas_per_cycle: float = 300
    scalar_fmas_per_cycle: float = 5.2
    copied_bytes_per_cycle: float = 24
    step_cycles: float = 36
    overlapping_subgroups: float = 3.7
    load_latency: float = 1000
    single_stage_overlap: float = 0.54
    processor_bytes_per_cycle: float = 350
    global_bytes_per_cycle: float = 2800
    cluster_utilization: float = 0.9
    cluster_latency: float = 39
    memory_latency: float = 1500
    merged_cycles: float = 0.27


SPLIT_KEYS_THROUGH_REGISTERS = SplitKeysAttentionCosts(
    prologue_cycles=4700,
    subgroup_cycles=58,
    matrix_fmas_per_cycle=190,
    scalar_fmas_per_cycle=12,
    copied_bytes_per_cycle=9.4,
    step_cycles=83,
    overlapping_subgroups=3.6,
    load_latency=300,
    processor_bytes_per_cycle=49,
    global_bytes_per_cycle=2600,
    memory_latency=640,
    merged_cycles=0.24,
)
"""Without `cp.async`. It is fitted under Vulkan."""
