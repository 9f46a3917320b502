"""What work costs on one kind of CPU: the constants behind the estimates of x86 templates.

`benchmarks/costs.py` fits them to a log. They only rank configs. A constant is in cycles, or else
it is a factor on the cycles that its template counts.
"""

from typing import NamedTuple

PROFILE_VARIABLE = "TUNECLI_PROFILE"  # names a JSON file of the user's own constants
MEASURED = "cycles_per_ms", "empty_launch", "swept_byte"  # the others are fitted


class CpuProfile(NamedTuple):
    """The defaults are a Zen 5's, with AVX-512. Its estimates lack the terms that are 0 here."""

    # Measured.
    cycles_per_ms: float = 4.15e6
    empty_launch: float = 600  # to start and join threads that have nothing to do
    swept_byte: float = 1 / 9  # while every core streams through memory

    launch: float = 5000  # to start and join threads, whose first data come from another core

    # Memory, for each byte that one core moves.
    l2_byte: float = 1 / 48
    l3_byte: float = 1 / 22
    memory_byte: float = 1 / 9
    cold_byte: float = 1 / 6  # of weights that no cache holds
    cold_call: float = 0  # what any call costs more with cold caches
    l2_kept: float = 0.5  # the share of L2 that data can fill before any is lost
    l2_loss: float = 1  # how much is then lost for each further L2's worth
    l3_kept: float = 0.5  # the same for L3
    l3_loss: float = 1.4
    crowded_load: float = 4  # of a line that others of its set have pushed out of L1
    unhidden: float = 0.25  # of the shorter of arithmetic and memory, which run side by side

    # Direct convolution.
    direct_step: float = 1
    direct_turn: float = 0.1  # of the innermost loop
    direct_many_rows: float = 0.015  # each row is a stream of its own through L1
    direct_tap: float = 6
    direct_tile: float = 10
    direct_sum: float = 0.3
    direct_late_sum: float = 1.5  # a large tile's stores do not hide behind the next tile's start
    direct_weights: float = 0.5  # read once for each span
    direct_block: float = 0.3  # read again for each tile
    direct_span: float = 1  # inputs, read again for each panel
    direct_images: float = 1
    direct_copy: float = 1 / 60  # for a byte of the padded input
    direct_partial: float = 0  # for a sum that is stored and loaded between two blocks
    direct_far_weights: float = 0  # for a line from beyond L2
    direct_cold_weights: float = 0
    direct_plain_inputs: float = 0  # without prefetching
    direct_strips: float = 0  # for outputs that are written a narrow panel at a time

    # Depthwise convolution.
    depthwise_line: float = 1
    depthwise_turn: float = 5
    depthwise_spill: float = 0.25
    depthwise_row: float = 1.5
    depthwise_tile: float = 10
    depthwise_streams: float = 0.03
    depthwise_full: float = 0  # for a multiply, once the registers are too few
    depthwise_cold: float = 0  # images that no cache holds
    depthwise_strips: float = 0  # for an output whose neighbouring channels come much later
    depthwise_long: float = 0.9  # more, for a long unrolled line. `Filter` takes taps in turns

    # Long filters.
    filter_sum: float = 1
    filter_copy: float = 1  # into a block, and out of it
    filter_full: float = 0  # more, where the sums leave registers for only two weights
    filter_block: float = 1  # its traffic through the caches
    filter_planes: float = 0.6  # the tensors' traffic, with the channels first
    filter_pixels: float = 0.9  # with the channels last

    # Convolution with the width across the lanes, and overlap-add.
    planar_step: float = 1
    planar_load: float = 0.55
    planar_unhidden: float = 0.3  # of the shorter of loads and multiplies
    planar_gather: float = 1.5  # for a load that is also stored
    planar_sum: float = 1.5
    planar_tile: float = 20
    planar_strip: float = 30
    planar_skips: float = 1  # for lines that a stride hides from the hardware's prefetching
    overlap_add: float = 1

    # Winograd's products.
    winograd_step: float = 1
    winograd_turn: float = 0.3
    winograd_narrow: float = 0.08  # for a panel of one vector
    winograd_prefetch: float = 0.005
    winograd_sum: float = 0.4
    winograd_chunk: float = 8
    winograd_vector: float = 1.6
    winograd_short_term: float = 8  # for a term with fewer channels than a vector has lanes
    winograd_past_l1: float = 0.08  # for a chunk of weights that crowds L1
    late_step: float = 1.08
    late_small: float = 0.15  # for too few sums to fill the pipelines
    paired_step: float = 1
    paired_row: float = 1
    paired_sum: float = 1.5
    paired_bare_sum: float = 9  # more, for one that goes straight to the output
    # Its transforms, and its traffic.
    winograd_transform: float = 0.5
    winograd_spill: float = 0  # more, for each point of an axis that the registers do not hold
    winograd_large_tile: float = 0  # for a line of a tile that crowds L1
    winograd_weights: float = 1  # read once for each block
    winograd_shared: float = 0.75  # read again by points that share them
    winograd_reuse: float = 1  # read again for each row tile
    winograd_workspace: float = 1  # in the transforms
    winograd_operands: float = 3.3  # the workspace again, in the products
    winograd_plain_weights: float = 0.5  # more, from beyond L2 without prefetching
    winograd_images: float = 0.7
    winograd_plain_images: float = 0.65  # without prefetching
    winograd_far_images: float = 1  # more, from beyond L2 without prefetching
    winograd_unhidden: float = 0.1
    paired_longer: float = 0.83  # of the longer of arithmetic and memory
    paired_unhidden: float = 0.45  # busier pipes hide less waiting
    foreign_line: float = 8  # of the workspace, from another core's cache
    shared_line: float = 8  # of the output, whose neighbours go to another core
    # Its workspace, for each run that the products read.
    winograd_many_pages: float = 0
    winograd_run: float = 0  # for a line, and each doubling of a run beyond it
    # With cold caches.
    winograd_cold_pass: float = 1  # the first block's reading of the weights
    winograd_first_block: float = 0  # of what that block's products do not hide
    winograd_few_tiles: float = 0  # the weights again, over the tiles that hide their wait
    winograd_cold_workspace: float = 0  # the first block's
    winograd_cold_plain: float = 0  # weights without prefetching
    winograd_cold_images: float = 0  # images without prefetching


ZEN5 = CpuProfile()
# Fitted to benchmarks/zen3.jsonl.gz, from two cores with AVX2. It serves all CPUs without AVX-512.
ZEN3 = CpuProfile(
    cycles_per_ms=3.2e6,
    l2_byte=0.0417,
    l3_byte=0.0744,
    memory_byte=0.21,
    cold_call=5.64e4,
    l2_loss=0.404,
    l3_loss=0.686,
    crowded_load=3.05,
    direct_turn=0.209,
    direct_tap=0.749,
    direct_tile=1,
    direct_weights=0.288,
    direct_block=0.155,
    direct_span=0.1,
    direct_partial=3.13,
    direct_far_weights=0.566,
    direct_cold_weights=0.493,
    direct_plain_inputs=0.137,
    direct_strips=1.64,
    depthwise_line=1.16,
    depthwise_turn=0.5,
    depthwise_spill=0.183,
    depthwise_row=5.24,
    depthwise_streams=0.212,
    depthwise_full=0.102,
    depthwise_cold=0.577,
    depthwise_strips=2.7,
    depthwise_long=0.09,
    filter_sum=1.06,
    filter_copy=0.626,
    filter_full=0.214,
    filter_block=0.433,
    filter_planes=0.344,
    filter_pixels=1.9,
    planar_step=1.08,
    planar_unhidden=0.0702,
    planar_tile=2,
    planar_strip=3,
    overlap_add=2.51,
    winograd_sum=1.99,
    winograd_chunk=0.8,
    winograd_short_term=0.8,
    winograd_past_l1=0.284,
    paired_step=1.11,
    paired_row=2.12,
    paired_bare_sum=0.9,
    winograd_spill=0.0762,
    winograd_large_tile=7.92,
    winograd_weights=0.735,
    winograd_shared=1.3,
    winograd_reuse=0.697,
    winograd_workspace=0.458,
    winograd_operands=1.93,
    winograd_far_images=0.1,
    winograd_unhidden=0.0473,
    paired_longer=0.887,
    paired_unhidden=0.233,
    shared_line=17,  # as fitted to cores that share no L3; beside one another it is under 1
    winograd_many_pages=32.7,
    winograd_run=1.19,
    winograd_cold_pass=1.91,
    winograd_first_block=0.933,
    winograd_few_tiles=2.37,
    winograd_cold_workspace=1.21,
    winograd_cold_plain=0.998,
    winograd_cold_images=0.401,
)
