"""Filtering on x86: its knobs, the blocks that follow from them, and their cost."""

import math
from dataclasses import dataclass
from functools import cache

from tunecli.core.machine import Cpu
from tunecli.core.sizes import usual
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer, Window
from tunecli.templates.tir import ceil_div, round_up
from tunecli.templates.x86.conv.algorithm import Algorithm, image_bytes
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.taps import taps_per_output

_MOST_CHANNELS = 4  # of a group, in and out
_MOST_UNROLLED_PHASES = 8
_MOST_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True)
class Comb:
    """`count` taps, `step` apart, that meet neighbouring inputs of a tile.

    It stands for `copies` combs, each one tap and one dilation further on than the last.
    """

    tap: int
    step: int
    count: int
    column: int  # of the first tap's input, for the first output
    copies: int = 1


@cache
def pitches(w: Window) -> tuple[int, int]:
    """Between the outputs of a tile, and between the inputs that they have in common."""
    apart = w.dilation // math.gcd(w.stride, w.dilation)
    return (apart * w.stride, apart) if w.transposed else (apart, apart * w.stride)


def first_input(w: Window, out: int) -> int:
    """The first that the outputs from this one on may read. It also takes an expression."""
    if w.transposed:
        return -((w.reach - 1 - w.before - out) // w.stride)
    return out * w.stride - w.before


def inputs_held(w: Window, outputs: int) -> int:
    if w.transposed:
        return (outputs + w.reach - 2) // w.stride + 1
    return (outputs - 1) * w.stride + w.reach


@cache
def combs(w: Window, phase: int = 0) -> list[Comb]:
    """The taps of the output `phase`. Columns count from the first output's first input."""
    step = w.stride // math.gcd(w.stride, w.dilation)
    if not w.transposed:
        count, longer = divmod(w.kernel, step)
        found = [
            Comb(0, step, count + 1, 0, longer),
            Comb(longer, step, count, longer * w.dilation, step - longer),
        ]
        return [comb for comb in found if comb.count and comb.copies]
    taps = [t for t in range(w.kernel) if (phase + w.before - t * w.dilation) % w.stride == 0]
    if not taps:
        return []
    column = (phase + w.before - taps[-1] * w.dilation) // w.stride - first_input(w, 0)
    return [Comb(taps[-1], -step, len(taps), column)]


def _is_planar(layer: Layer) -> bool:
    return layer.x.spatial[-1] == layer.y.spatial[-1] == 1


def _lane_choices(layer: Layer) -> list[str]:
    if _is_planar(layer):
        return ["groups", "blocks"] if layer.groups > 1 else ["blocks"]
    side_by_side = (layer.x.group, layer.y.group) == (layer.in_channels, layer.out_channels)
    return ["groups"] if layer.groups > 1 and side_by_side else []


class FilterPlan(Algorithm):
    """The output is cut along one `axis` into blocks of `span`.

    A block has one place along the axes before that, and all along those after it. So it is one
    run of memory.
    """

    channels_last = False

    def __init__(self, layer: Layer, cpu: Cpu, config: Config) -> None:
        super().__init__(layer, cpu, config)
        self.rows, self.axis, self.width = config["rows"], config["axis"], layer.windows[-1]
        self.by_groups, self.planar = config["lanes"] == "groups", _is_planar(layer)
        self.cuts_width = self.axis == len(layer.windows) - 1
        self.out_pitch, self.in_pitch = pitches(self.width)
        self.tile = self.rows * self.out_pitch  # outputs, in all its phases

        cut = layer.windows[self.axis]
        together = 1 if self.by_groups else self.lanes  # blocks in a vector
        unit = self.tile if self.cuts_width else cut.stride if cut.transposed else 1
        length = usual(cut.out)
        even = ceil_div(length, round_up(ceil_div(length, config["span"]), together))
        self.span = round_up(even, unit)
        self.spans = [*[1] * self.axis, self.span, *layer.out_size[self.axis + 1 :]]
        self.tiles = ceil_div(self.spans[-1], self.tile)
        extents = [*self.spans[:-1], self.tiles * self.tile]
        self.held = list(map(inputs_held, layer.windows, extents))
        self.block_vectors = layer.in_channels * math.prod(self.held)
        self.sum_vectors = math.prod(self.spans) + self.tile + self.lanes  # for each output channel

        self.group_vectors = ceil_div(layer.groups, self.lanes if self.by_groups else 1)
        blocks = ceil_div(cut.out, self.span * together)
        self.grid = [layer.batch, *layer.out_size[: self.axis], blocks, self.group_vectors]
        if self.planar:
            self.grid.insert(1, self.grid.pop())
        self.lines = layer.taps // self.width.kernel * layer.in_channels  # of one output's window
        window = inputs_held(self.width, self.tile) + self.width.kernel
        self.line_by_line = self.lines > 1 and self.lines * window * cpu.vector_bytes > cpu.l1_bytes
        self.most_held = min(6, cpu.registers - self.rows - 2)  # weights

    @classmethod
    def declines(cls, layer: Layer, cpu: Cpu) -> str | None:
        if max(layer.in_channels, layer.out_channels) > _MOST_CHANNELS:
            return f"it is for groups of up to {_MOST_CHANNELS} channels"
        if not _lane_choices(layer):
            return "it needs several groups, or the channels first"
        width = layer.windows[-1]
        if width.transposed and pitches(width)[0] > _MOST_UNROLLED_PHASES:
            return "the width is transposed, with too long a stride"
        plainest = {"lanes": _lane_choices(layer)[0], "axis": len(layer.windows) - 1}
        fits = cls(layer, cpu, plainest | {"rows": 1, "span": 1}).sound(0)
        return None if fits else "one window would take too much memory"

    @classmethod
    def add_knobs(cls, space: Space, layer: Layer, cpu: Cpu, tolerance: float) -> None:
        space.knob("lanes", _lane_choices(layer))
        longest = ceil_div(layer.out_size[-1], pitches(layer.windows[-1])[0])
        space.knob("rows", range(1, min(longest, cpu.registers - 4, 16) + 1), min(8, longest))
        space.knob("axis", range(len(layer.windows)))
        space.knob("span", [1 << n for n in range(15) if 1 << n < 2 * max(layer.out_size)], 16)
        space.couple("lanes", "axis", "span")
        space.require("a span fits its axis", lambda c: c["span"] < 2 * layer.out_size[c["axis"]])
        space.also_start(axis=len(layer.windows) - 1, rows=1, span=1)

    def sound(self, tolerance: float) -> bool:
        vectors = self.block_vectors + self.layer.out_channels * self.sum_vectors
        return vectors * self.cpu.vector_bytes <= _MOST_BLOCK_BYTES

    def taps_at_once(self, comb: Comb) -> int:
        return ceil_div(comb.count, ceil_div(comb.count, self.most_held))

    def _comb_cycles(self, comb: Comb) -> float:
        held = self.taps_at_once(comb)
        each = max(self.rows * held / 2, (self.rows + 2 * held) / 2 + 1, costs.FMA_LATENCY * held)
        return comb.copies * (comb.count / held * (each + 0.5) + 1)

    def item_cycles(self) -> tuple[float, float]:
        """To sum one block, and to copy it in and out."""
        layer, w, planar = self.layer, self.width, self.planar
        lines = layer.in_channels * math.prod(map(taps_per_output, layer.windows[:-1]))
        if w.transposed:
            line = sum(sum(map(self._comb_cycles, combs(w, p))) for p in range(self.out_pitch))
        else:
            line = self.out_pitch * sum(map(self._comb_cycles, combs(w)))
        tile = lines * (line + 3 + self.line_by_line * self.tile / 2) + self.tile / 2 + 4
        sums = layer.out_channels * math.prod(self.spans[:-1]) * (self.tiles * tile + 10)
        columns = round_up(min(self.held[-1], w.size), self.lanes if planar else 1)
        each = 1.5 if not planar else 2.5 if self.by_groups else 4.5
        copied = self.block_vectors / self.held[-1] * (columns * each + self.held[-1] * 0.5 + 15)
        written = layer.out_channels * (
            math.prod(self.spans) * (3.5 if planar else 1.5) + 80 * planar
        )
        return sums, copied + written + 40

    def model(self) -> dict[str, float]:
        layer, cpu, price = self.layer, self.cpu, self.cpu.profile
        items = ceil_div(math.prod(self.grid), cpu.threads)
        block = (self.block_vectors + layer.out_channels * self.sum_vectors) * cpu.vector_bytes
        moved = image_bytes(layer) / cpu.threads
        # Copying and summing take turns, so neither hides the other.
        memory = costs.stream_cycles(cpu, moved, moved, image_bytes(layer))
        memory *= price.filter_planes if self.planar else price.filter_pixels
        inner = price.filter_block * costs.stream_cycles(cpu, items * block, block, block)
        if not self.planar:  # a vector is part of a cache line, whose rest must wait for the next
            pixels, pitch = math.prod(self.held), layer.x.spatial[-1] * ITEM_BYTES[layer.x.dtype]
            misses = costs.crowding(pixels, pitch) / 2 + costs.past_l2(cpu, 4 * pixels * pitch)
            inner += items * (pixels + math.prod(self.spans)) * misses * price.crowded_load / 2
        summing, copying = self.item_cycles()
        compute = items * (price.filter_sum * summing + price.filter_copy * copying)
        compute *= 1 + price.filter_full * (self.most_held < 3)
        return costs.estimate(cpu, compute, 0, memory + inner) | {
            "span": self.span,
            "block_in_l1": block / cpu.l1_bytes,
        }
