"""Winograd on x86: the sizes and the layout in memory that follow from a config."""

import math
from functools import cached_property

from tunecli.core.machine import Cpu
from tunecli.core.sizes import maybe, usual
from tunecli.core.space import Config
from tunecli.ops.conv.layer import Layer, Window
from tunecli.ops.fields import spatial_letters
from tunecli.templates import bilinear
from tunecli.templates.bilinear import Axis
from tunecli.templates.guard import USUAL_ALLOWANCE
from tunecli.templates.tir import Expr, ceil_div
from tunecli.templates.x86.conv.algorithm import Algorithm
from tunecli.templates.x86.emit.costs import FMAS_PER_CYCLE
from tunecli.templates.x86.emit.pieces import PieceGrid, Side
from tunecli.templates.x86.winograd import pairing

_LINE = 16  # elements in a cache line
_MOST_TILE_POINTS = 1024  # a tile's passes then work within 64 KB
_MOST_PACKED_BYTES = 192 << 20
_MOST_BLOCK_BYTES = 48 << 20

PREFETCH = ("none", "weights", "images", "all")  # each adds to the one before; `all`, the workspace


def letters(layer: Layer) -> str:
    return spatial_letters(len(layer.windows)).lower()


def axes_of(window: Window, tile: int, piece: int, nest: int = 0) -> tuple[Axis, ...]:
    if nest:
        return bilinear.nested_axes(window, tile, nest)
    if tile == 1 and (piece or not window.transposed):
        piece = 1  # untransformed: the taps join the sum
    return (bilinear.plan_axis(window, tile, piece),)


class WinogradPlan(Algorithm):
    paired = False  # whether the products are those of `paired.py`

    def __init__(self, layer: Layer, cpu: Cpu, config: Config) -> None:
        super().__init__(layer, cpu, config)
        axes: tuple[Axis, ...] = ()
        for c, window in zip(letters(layer), layer.windows, strict=True):
            nest = config["nest"] if c == "w" else 0
            axes += axes_of(window, config[f"tile_{c}"], config[f"piece_{c}"], nest)
        self.axes = axes
        self.points = self.tiles = self.terms = self.fans = 1
        for axis in axes:
            self.points *= axis.points
            self.tiles *= axis.tiles
            self.terms *= axis.terms
            self.fans *= axis.fans
        self.tiles *= layer.batch
        self.rows, self.vectors = config["rows"], config["vectors"]
        self.parallel = config["parallel"]
        self.in_vectors = ceil_div(layer.in_channels, self.lanes)
        self.out_vectors = ceil_div(layer.out_channels, self.lanes)
        # The product for one point and group: tiles × `steps` by `steps` × `columns` vectors.
        self.steps, self.columns = self.terms * layer.in_channels, self.fans * self.out_vectors
        self.panels = ceil_div(self.columns, self.vectors)
        self.depth = min(config["depth"] // self.lanes, self.terms * self.in_vectors)  # in vectors
        self.chunks = ceil_div(self.terms * self.in_vectors, self.depth)
        self.unroll = config["unroll"] if layer.in_channels > 4 else 4
        self.row_tiles = ceil_div(self.tiles, self.rows)
        self.block = min(config["block"], usual(self.row_tiles))  # in row tiles
        # With `late`, U holds the last axis's taps as planes, and each serves a span of points.
        self.span, self.planes = axes[-1].g.shape if config["late"] else (1, 1)
        self.outer_points = self.points // self.span
        # A tile's workspace is [run, slot, vector, lane], with a slot for each point. A point's
        # sums overwrite the inputs of the point before, unless another thread may still need those.
        self.shift = self.points if self.parallel == "stages" else self.span
        self.slots = (self.points + self.shift) | 1  # odd, to spread over the cache's sets
        self.tile_vectors = layer.groups * max(self.terms * self.in_vectors, self.columns)
        self.run_vectors = config.get("run", 1)
        self.slot_size = self.run_vectors * self.lanes
        size = ceil_div(self.tile_vectors, self.run_vectors) * self.slots * self.slot_size
        grain = min(self.slot_size, _LINE)
        self.tile_size = (size // grain | 1) * grain
        self.weight_grid = [axis.distinct.points for axis in axes[: len(axes) - (self.span > 1)]]
        self.distinct_points = math.prod(self.weight_grid)
        self.weight_bytes = self.panel_start(self.distinct_points, 0, 0) * 4

    @cached_property
    def grid(self) -> PieceGrid:
        """Without stages. Each cut of the channels transforms the input once more."""
        panels = self.layer.groups * self.panels
        products = self.tiles * self.points * self.steps * self.layer.groups * self.columns
        return PieceGrid(
            Side(self.row_tiles, self.block),
            Side(panels, panels),
            products / FMAS_PER_CYCLE,
            by_channels=self.parallel == "channels",
        )

    @property
    def guarded(self) -> bool:
        """Whether a sum meets inputs outside its window, if only with weights of zero."""
        return self.points > 1 or self.terms * self.fans > self.layer.taps

    @cached_property
    def bare(self) -> bool:
        """Whether paired products need no transforms: each row is an output's window, unpadded."""
        plain = (
            not (w.transposed or w.before or maybe(w.after > 0)) and w.dilation == 1
            for w in self.layer.windows
        )
        return self.paired and not self.guarded and all(plain)

    @property
    def parts_channels(self) -> bool:
        """Whether neighbouring channels of one tile's outputs may go to different threads."""
        return self.parallel != "stages" and self.grid.cuts(self.cpu.threads).channel_homes > 1

    def fetches(self, level: str) -> bool:
        return PREFETCH.index(self.config["prefetch"]) >= PREFETCH.index(level)

    def vector_at(self, vector: Expr) -> Expr:
        """Where a vector's first slot lies in its tile's workspace."""
        if self.run_vectors == 1:
            return vector * self.slots * self.lanes
        within = vector & (self.run_vectors - 1)
        return ((vector - within) * self.slots + within) * self.lanes

    def panel_start(self, point: Expr, group: Expr, column: Expr) -> Expr:
        """In U, which is [distinct point, group, panel, step, plane, vector, lane]."""
        size = self.steps * self.planes * self.lanes
        # A spare line keeps the points, which packing writes side by side, off one cache set.
        pitch = self.layer.groups * self.columns * size + 16
        return point * pitch + (group * self.columns + column) * size

    @property
    def tile_grid(self) -> list[int]:
        return [self.layer.batch, *(axis.tiles for axis in self.axes)]

    @property
    def usual_block(self) -> int:
        """The row tiles in most blocks, once those are evened out."""
        homes = 1 if self.parallel == "stages" else self.grid.cuts(self.cpu.threads).pixel_homes
        own = usual(self.row_tiles) // homes
        return own // ceil_div(own, self.block)

    @property
    def block_bytes(self) -> int:
        return self.block * self.rows * self.tile_size * 4

    @cached_property
    def rounding(self) -> float:
        """The relative error, with plain products."""
        return bilinear.rounding_error(self.axes, self.steps / self.chunks + self.chunks)

    @property
    def error(self) -> float:
        """The least error that a workload must allow for this plan."""
        return self.rounding * (pairing.MOST_ROUNDING if self.paired else 1)

    @property
    def slack(self) -> float:
        """How many times the squared `rounding` the workload is sure to allow."""
        allowed = self.error if self.config.get("strict") else max(self.error, USUAL_ALLOWANCE)
        return (allowed / self.rounding) ** 2

    @property
    def guard_slack(self) -> float:
        """What the products leave of it for uneven data."""
        return self.slack / (pairing.USUAL_ROUNDING**2 if self.paired else 1)

    @property
    def room(self) -> int:
        """The most vectors that a tile holds between two passes of a transform."""
        return math.prod(max(*a.a.shape, *a.b.shape, *a.g.shape) for a in self.axes)

    @cached_property
    def fits(self) -> bool:
        return (
            self.room <= _MOST_TILE_POINTS
            and self.weight_bytes <= max(_MOST_PACKED_BYTES, 8 * self.layer.weights)
            and self.block_bytes <= _MOST_BLOCK_BYTES
        )

    def sound(self, tolerance: float) -> bool:
        exact_enough = (self.points == 1 and not self.paired) or self.error <= tolerance
        return self.vectors <= self.columns and exact_enough and self.fits
