"""Direct convolution on x86: its knobs, the sizes that follow from them, and their cost."""

import math
from dataclasses import replace
from functools import partial

from tunecli.core.machine import Cpu
from tunecli.core.sizes import larger, maybe, usual
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer, View, Window
from tunecli.templates.tir import ceil_div
from tunecli.templates.x86.conv.algorithm import Algorithm, flattened, image_bytes, input_image
from tunecli.templates.x86.emit import costs, staging
from tunecli.templates.x86.emit.multiply import (
    Dot,
    add_register_tile,
    dot_for,
    panel_cycles,
)
from tunecli.templates.x86.emit.pieces import PieceGrid, Side
from tunecli.templates.x86.emit.taps import taps_per_output
from tunecli.templates.x86.emit.vector import lanes_of

_SHARED_STRIPS = 2.0  # how much dearer a strip is when its neighbour is another thread's
_SPREADING = 0.25  # cycles, to repeat a few folded channels across a vector


def _phases(window: Window) -> tuple[int, int]:
    """How many interleaved sets of outputs the width has, and the length of the longest."""
    phases = window.stride if window.transposed else 1
    return phases, ceil_div(window.out, phases)


def _reads(window: Window) -> tuple[int, int]:
    """The first input along the width that a tile reads, and one past the last."""
    if not window.transposed:
        return -window.before, window.size + window.after
    last_out = math.prod(_phases(window)) - 1
    first = ceil_div(window.before - window.reach + 1, window.stride)
    return first, (last_out + window.before) // window.stride + 1


def _is_converted(layer: Layer, dot: Dot) -> bool:
    return layer.x.dtype != dot.operand or layer.in_channels % dot.width > 0


def _is_planar(layer: Layer) -> bool:
    """Whether the input has its channels first. Only a plain matrix product may be given one."""
    return layer.in_channels > 1 and layer.x.channel != 1


def needs_staging(layer: Layer, dot: Dot) -> bool:
    """Whether the input must first be padded or converted."""
    first, last = _reads(layer.windows[-1])
    return _is_converted(layer, dot) or first < 0 or maybe(last > layer.in_size[-1])


class DirectPlan(Algorithm):
    def __init__(self, layer: Layer, cpu: Cpu, config: Config) -> None:
        super().__init__(layer, cpu, config)
        self.dot, self.fold = dot_for(layer, cpu), config["fold"]
        self.stored = self.lanes // self.fold  # the output channels in a vector of sums
        self.rows, self.planar = config["rows"], _is_planar(layer)
        self.streams = config.get("stream", False)
        self.width = layer.windows[-1]
        self.phases, self.length = _phases(self.width)
        self.tiles_per_line = ceil_div(self.length, self.rows) * self.phases
        self.tiles = layer.batch * math.prod(layer.out_size[:-1]) * self.tiles_per_line
        self.columns = ceil_div(layer.out_channels, self.stored)
        self.steps = ceil_div(layer.in_channels, self.dot.width * self.fold)
        self.vectors = min(config["vectors"], self.columns)
        self.panels = ceil_div(self.columns, self.vectors)
        self.depth = min(ceil_div(config["depth"], self.fold), self.steps)
        self.blocks = ceil_div(self.steps, self.depth)
        self.span = min(config["span"], usual(self.tiles))
        self.grid = PieceGrid(
            Side(self.tiles, self.span),
            Side(layer.groups * self.panels),
            costs.multiply_cycles(layer, self.lanes * self.dot.width),
            by_channels=config["parallel"] == "channels",
        )
        self.before = max(0, -_reads(self.width)[0])
        self.staged = needs_staging(layer, self.dot)
        # In a long line, only the tiles at its ends read the padded copy.
        self.extent = (self.rows - 1) * self.width.stride + self.width.reach
        self.unread = range(
            self.before + self.extent, self.before + usual(self.width.size) - self.extent
        )
        if (
            _is_converted(layer, self.dot)
            or self.width.transposed
            or len(self.unread) < 4 * self.extent
        ):
            self.unread = range(0)

    @classmethod
    def prepared(cls, layer: Layer) -> Layer:
        return flattened(layer)

    @classmethod
    def add_knobs(cls, space: Space, layer: Layer, cpu: Cpu, tolerance: float) -> None:
        dot, lanes = dot_for(layer, cpu), lanes_of(cpu, layer.x.dtype)
        foldable = dot.width == 1 and not _is_planar(layer)
        foldable = foldable and layer.out_channels % lanes > 0 and layer.out_channels < 6 * lanes
        folds = [n for n in (1, 2, 4, 8, 16) if n <= lanes and layer.in_channels % n == 0]
        space.knob("fold", folds if foldable else [1])
        columns = ceil_div(layer.out_channels * space.knobs["fold"][-1], lanes)
        steps, spare = ceil_div(layer.in_channels, dot.width), 1 + (dot.operand == "int16")
        add_register_tile(space, cpu, _phases(layer.windows[-1])[1], columns, spare)
        space.couple("fold", "rows", "vectors")
        # Once several vectors are full, more folding only loads more for each multiply-add.
        filling = (n for n in folds if n * layer.out_channels % lanes == 0)
        enough = next((n for n in filling if n * layer.out_channels > lanes), lanes)
        space.prefer(lambda c: c["fold"] <= enough)
        space.require(
            "every vector of a panel holds output channels",
            lambda c: (c["vectors"] - 1) * lanes < layer.out_channels * c["fold"],
        )
        tiles = layer.batch * math.prod(layer.out_size)
        space.knob("span", [n for n in (1, 2, 4, 8, 16, 32, 64, 256, 4096) if n < 2 * tiles])
        depths = [n for n in (512, 256, 128, 64, 32, 16) if n < steps and n * layer.taps >= 64]
        depths = [steps, *depths]
        if _is_planar(layer):  # each step then keeps a line of L1 for the next tiles
            depths = [n for n in depths if n <= max(64, cpu.l1_bytes // costs.LINE_BYTES // 2)]
        space.knob("depth", depths)
        space.couple("span", "depth")
        several = columns * layer.groups > 1 and cpu.threads > 1
        space.knob("parallel", ["pixels", "channels"] if several else ["pixels"])
        space.knob("unroll", [1, 2, 4], 2)
        space.knob(
            "prefetch", ["none", "output"] if _is_planar(layer) else ["none", "output", "all"]
        )
        if costs.streams(cpu, layer) and layer.y.spatial[-1] == layer.out_channels:
            space.knob("stream", [False, True])
        space.require("partial sums fit in cache", lambda c: c["depth"] == steps or c["span"] <= 64)

        def rounding(depth: int) -> float:
            """Of a float32 sum: it grows with the root of the additions that follow one another."""
            return 1.9e-8 * math.sqrt(layer.taps * depth + steps / depth)

        if layer.sum_dtype == "float32":
            allowed = max(tolerance, min(map(rounding, space.knobs["depth"])))
            space.require("long sums are cut up", lambda c: rounding(c["depth"]) <= allowed)
        space.also_start(parallel="channels", span=space.knobs["span"][-1])

    def _step_cycles(self) -> float:
        price, unroll = self.cpu.profile, self.config["unroll"]
        step = panel_cycles(self.rows, self.columns, self.vectors) / self.panels
        step *= price.direct_step + price.direct_many_rows * max(0, self.rows - 11)
        step += _SPREADING * self.rows * (1 < self.fold < self.lanes)
        return step + price.direct_turn / unroll

    def _image_cycles(self, tiles: int, panels: int, byte_cycles: float) -> float:
        """A thread's wait for those inputs and outputs that the hardware cannot foresee."""
        layer, price, cycles = self.layer, self.cpu.profile, 0.0
        if self.config["prefetch"] != "all":
            inputs = input_image(layer).elements * ITEM_BYTES[layer.x.dtype] * tiles / self.tiles
            cycles += price.direct_plain_inputs * inputs
        outputs = tiles * panels * self.rows * self.vectors * self.cpu.vector_bytes
        outputs *= 2 if layer.residual else 1
        # A panel is written as a strip down the span, and perhaps its neighbour by another thread.
        apart = min(1, self.span * self.rows / 64) * (panels > 1)
        apart = _SHARED_STRIPS if panels < layer.groups * self.panels else apart
        cycles += price.direct_strips * outputs * apart / self.vectors
        return cycles * byte_cycles

    def model(self) -> dict[str, float]:
        layer, cpu, price = self.layer, self.cpu, self.cpu.profile
        taps = math.prod(map(taps_per_output, layer.windows[:-1]))
        taps *= self.width.kernel / self.phases
        tiles, panels = self.grid.busiest(cpu.threads)
        sums, merged = self.rows * self.vectors, self.width.kernel if self._merges_taps else 1
        ending = price.direct_tile + price.direct_late_sum * max(0, sums - 16)
        ending += sums * (price.direct_sum + math.log2(self.fold))
        block = taps / merged * price.direct_tap + ending
        compute = tiles * panels * (taps * self.steps * self._step_cycles() + self.blocks * block)
        compute += price.direct_partial * tiles * panels * sums * (self.blocks - 1)
        compute *= self.grid.waiting(cpu.threads)

        spans = ceil_div(tiles, self.span)
        panel_bytes = layer.taps * self.steps * self.columns / self.panels * cpu.vector_bytes
        weights = panels * panel_bytes
        footprint = image_bytes(layer) + layer.groups * self.panels * panel_bytes
        pixel_bytes = layer.in_channels * ITEM_BYTES[self.dot.operand]
        span_bytes = self.span * self.rows * pixel_bytes * taps / self.width.kernel
        block_bytes = (panel_bytes + self.rows * pixel_bytes) / self.blocks
        images = image_bytes(layer) / cpu.threads
        if layer.groups == 1:  # threads that share out the channels each read the same inputs
            inputs = input_image(layer).elements * ITEM_BYTES[layer.x.dtype]
            images += inputs * max(0, tiles / self.tiles - 1 / cpu.threads)
        stream = partial(costs.stream_cycles, cpu)
        image_byte = stream(1, images + weights, footprint)
        memory = (
            price.direct_weights * stream(spans * weights, weights + span_bytes, footprint)
            + price.direct_block * stream((tiles - spans) * weights, block_bytes, block_bytes)
            + price.direct_span * stream(spans * (panels - 1) * span_bytes, span_bytes, footprint)
            + price.direct_images * images * image_byte
        )
        memory = max(memory, costs.cold_cycles(cpu, weights))

        # Only a span's first tile is at work while a panel's weights arrive from beyond L2.
        far = spans * weights / costs.LINE_BYTES * costs.past_l2(cpu, weights + span_bytes)
        waiting = price.direct_far_weights * far
        waiting += price.direct_cold_weights * costs.cold_cycles(cpu, weights)
        waiting += self._image_cycles(tiles, panels, max(image_byte, costs.cold_cycles(cpu, 1)))
        extra = waiting + costs.packing_cycles(layer, weights)
        if self.staged:
            copied = 2 * input_image(layer).elements * pixel_bytes / layer.in_channels / cpu.threads
            copied *= 1 - len(self.unread) / self.width.size
            extra += price.launch + copied * price.direct_copy + stream(copied, copied, footprint)
        return costs.estimate(cpu, compute, memory, extra) | {
            "waiting_ms": costs.in_ms(cpu, waiting),
            "span": min(self.span, tiles),
            "depth": self.depth,
            "sums": sums,
            "block_in_l1": block_bytes / cpu.l1_bytes,
            "weights_in_l2": weights / cpu.l2_bytes,
        }

    def _padded(self) -> staging.Extents:
        outs = larger(self.width.out, self.rows * self.phases)  # a variable line may be shorter
        last = _reads(replace(self.width, out=outs))[1]
        image, width = input_image(self.layer), self.before + larger(last, 1)
        channels = ceil_div(image.channels, self.dot.width) * self.dot.width
        return replace(image, channels=channels, size=(*image.size[:-1], width))

    def _source(self) -> View:
        if not self.staged:
            return self.layer.x
        return self._padded().channels_last(self.region("input"), self.dot.operand)

    @property
    def _panel_size(self) -> int:
        return self.layer.taps * self.steps * self.vectors * self.lanes

    @property
    def _merges_taps(self) -> bool:
        """Whether the taps along the width and their channels are one run of the input."""
        plain = not self.width.transposed and self.width.dilation == 1
        dense = self.layer.x.spatial[-1] == self.layer.in_channels
        return plain and self.blocks == 1 and dense and self.layer.groups == 1
