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
    growth: float = 1.125  # A cache grows, and a few more keys should not take one more step.
    matrix_fmas_per_cycle: float = 200
    scalar_fmas_per_cycle: float = 12
    softmax_cycles: float = 200
    thread_bytes_per_cycle: float = 1
    overlapping_subgroups: float = 2
    merge_part_cycles: float = 15
    cluster_latency: float = 500
    memory_latency: float = 2200
    load_latency: float = 900
    prologue_cycles: float = 0
    processor_bytes_per_cycle: float = 50
    global_bytes_per_cycle: float = 18
