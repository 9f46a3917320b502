"""What work costs on one kind of GPU: the constants behind the estimates of CUDA templates.

`benchmarks/gpu_fit.py` fits them to a log. They only rank configs. Cycles are a multiprocessor's,
and instructions a warp's.
"""

from typing import NamedTuple

GPU_PROFILE_VARIABLE = "TUNECLI_GPU_PROFILE"  # names a JSON file of the user's own constants


class GpuProfile(NamedTuple):
    """The defaults were fitted to timings on an H100."""

    # Launches and memory.
    cycles_per_ms: float = 1.98e6
    launch_cycles: float = 1780
    latency_cycles: float = 144  # of a load from L2
    l2_bytes_per_cycle: float = 15.9  # for each multiprocessor
    memory_bytes_per_cycle: float = 11.4
    scattered: float = 13  # times as long, to write values that each take a sector of their own
    cached_share: float = 0.354  # of L2, that a call may touch before it starts to miss
    overlap: float = 2.76
    copy_cycles: float = 1780  # for a launch that moves next to nothing
    block_cycles: float = 8.91  # to start a block

    # Arithmetic in float32.
    gemm_load_cycles: float = 0.464  # of shared memory, for a warp's 16-byte loads
    gemm_stalls: float = 1.3  # of multiply-adds, by register banks and the instruction cache

    # Tensor cores.
    mma_per_cycle: float = 1180  # multiply-adds of one multiprocessor
    wgmma_per_cycle: float = 2160

    # A product whose warps meet at a barrier in each step.
    product_step_instructions: float = 34.1  # of each warp, besides its copies and arithmetic
    product_copy_instructions: float = 8.06
    product_row_instructions: float = 94.8  # to locate one row
    product_finish_instructions: float = 12.9  # for each sum
    product_staged_instructions: float = 7.57
    product_lone_warp_cycles: float = 0.809  # for each cycle of arithmetic, with no other warp
    product_dependent_cycles: float = 0.471  # for each instruction of index arithmetic
    product_first_step_cycles: float = 1130
    product_arrival_cycles_per_byte: float = 0.0279
    product_barrier_cycles: float = 231
    product_fetch_bytes_per_cycle: float = 60.5  # from L2 into one multiprocessor
    product_common_bytes_per_cycle: float = 58  # from L2 into each, when all are fetching

    # Winograd's transforms.
    transform_line_instructions: float = 25.5  # for each vector that a line reads or writes
    transform_thread_instructions: float = 86.1
    transform_stage_cycles: float = 307
    transform_lone_cycles: float = 0.867  # for each instruction, with no other warp
    transform_narrow_columns: float = 0.114  # lost by using only part of the cache lines

    # Depthwise convolution.
    depthwise_load_instructions: float = 3.81
    depthwise_thread_instructions: float = 4.68
    depthwise_line_cycles: float = 2.59  # of L1, for each line that a warp's load touches
    depthwise_weight_lines: float = 0.565
    depthwise_lone_cycles: float = 4.57  # for each instruction, with no other warp
    depthwise_turn_cycles: float = 729

    # The generic template's tiles.
    tile_thread_instructions: float = 12.3
    tile_index_instructions: float = 9.28  # to take a flat index apart
    tile_arithmetic: float = 4.01  # instructions for each operation of an elementwise operator
    tile_division_instructions: float = 24.1
    tile_load_instructions: float = 8.91
    tile_point_instructions: float = 40.5  # to find a sample's taps along one axis
    tile_tap_instructions: float = 42.1  # the same for a resize
    tile_box_instructions: float = 244
    tile_pick_instructions: float = 8.65  # for each tap of a pool
    tile_line_cycles: float = 0.802  # of L1, for each line that a warp's load touches
    tile_partial_cycles: float = 3.86  # for each line that a store leaves partly unwritten
    tile_exposed: float = 0.261  # the share of a thread's own time that nothing hides
    tile_store_cycles: float = 9.02
    tile_point_lines: float = 0.938
    tile_bin_lines: float = 2.31
    tile_block_cycles: float = 182
    tile_lone_cycles: float = 3.68  # for each instruction, with no other warp
    tile_wait_cycles: float = 3.87  # for each load
    tile_turn_cycles: float = 31.5  # for each term of a loop
    tile_longest_bin: float = 1.37  # the share of the image's that the largest box is taken to have
    tile_launch_cycles: float = 1700
    tile_l2_bytes_per_cycle: float = 32  # for each multiprocessor

    # The rest come from the H100's data sheet and from counting instructions, not from timings.

    # A product whose warps either fetch or multiply.
    relay_launch_cycles: float = 3500  # until the first stage is full
    relay_tile_cycles: float = 400  # between two tiles
    relay_finish_cycles: float = 5  # for each sum of a thread
    relay_step_cycles: float = 100  # of a multiplying warp, to wait for a stage and to free it
    relay_instruction_cycles: float = 2  # of a warp that runs alone
    relay_fetch_cycles: float = 100  # of a fetching warp, for each step
    relay_copy_cycles: float = 20  # and for each of its copies
    relay_latency_cycles: float = 1000  # from starting a stage's copies until they arrive
    relay_bytes_per_cycle: float = 60  # from L2 into one multiprocessor
    relay_common_bytes_per_cycle: float = 45  # and into each, when all are fetching
    # What each unit takes, over its time at the peak.
    relay_arithmetic: float = 1.3
    relay_issue: float = 1.2
    relay_shared: float = 1
    relay_memory: float = 1
    relay_overlap: float = 5  # the larger, the better the slowest unit hides the others

    # Winograd's guard.
    guard_cycles: float = 2400  # for the launch that repairs, when it finds nothing to do
    guard_reads: float = 0.4  # of the input from memory, that the survey and the judge are worth

    # Rounding the input to float16.
    rounding_cycles: float = 5000  # for the launches before and after the product
    rounding_passes: float = 1.5  # over the input, that its copy is worth


H100 = GpuProfile()  # it serves all GPUs
