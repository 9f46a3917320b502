"""The sizes of an implicit matrix product. Rows are positions, and columns output channels."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from tunecli.core.space import Config
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.emit.views import (
    vector_width,
)
from tunecli.templates.cuda.product.engine import Engine
from tunecli.templates.cuda.product.walk import Phase, Walk, walk
from tunecli.templates.tir import Expr, ceil_div, round_up

_SHORT_EPILOGUE = 12  # instructions; a longer one is not repeated for each of a thread's sums


@dataclass(frozen=True)
class Shape:
    """The matrices of a layer."""

    walks: tuple[Walk, ...]
    phases: int
    rows: int  # of one group and phase
    depth: int  # of the phase with the most taps
    vector: int  # input channels in one load
    shifts: range  # the rows on from which each tap of a step reads the input tile

    @classmethod
    def of(cls, layer: Layer, slide: bool = False) -> "Shape":
        """To `slide`, rows go through the padded input along the last axis, whose stride is 1.

        All its taps then share one input tile. The rows that run over its end are dropped.
        """
        *outer, last = layer.windows
        shifts = range(0, last.reach, last.dilation) if slide else range(1)
        if slide:
            last = replace(last, kernel=1, out=last.out + shifts[-1])
        walks = tuple(map(walk, (*outer, last)))
        return cls(
            walks,
            math.prod(axis.phases for axis in walks),
            layer.batch * math.prod(axis.rows for axis in walks),
            layer.in_channels * math.prod(axis.taps for axis in walks),
            vector_width(layer.x, layer.in_channels),
            shifts,
        )


class Plan:
    """How a layer is cut into blocks and steps, and what a block needs."""

    finishing_registers = 0  # that a thread needs beside its sums, after the last step

    def __init__(self, layer: Layer, shape: Shape, engine: Engine, config: Config) -> None:
        self.layer, self.shape, self.engine = layer, shape, engine
        self.stages = stages = config["stages"]
        self.split = split = config.get("split", 1)
        self.through_l1 = config.get("through_l1", False)
        self.row_tiles = ceil_div(shape.rows, engine.rows)
        self.column_tiles = ceil_div(layer.out_channels, engine.columns)
        self.all_steps = ceil_div(shape.depth, engine.depth)
        self.steps = ceil_div(self.all_steps, split)
        self.ahead = stages - 1 - engine.in_flight
        self.blocks = split * layer.groups * shape.phases * self.row_tiles * self.column_tiles
        self.input_rows = engine.rows + engine.halo(shape.shifts)
        self.input_tile, self.weight_tile = engine.tile_sizes(shape.shifts)
        self.lanes = engine.depth // shape.vector  # threads that load one row of the inputs
        self.threads = self.fetchers = engine.threads  # of a block, and those that load
        plain = layer.y.channel == 1 and layer.epilogue.cost <= _SHORT_EPILOGUE
        self.staged = not (engine.slices == 1 and engine.run == 4 and (plain or split > 1))
        self.sums_pitch = engine.columns + 16 // engine.run  # spreads the rows over the banks

    @property
    def passes(self) -> int:
        """The rows of the inputs that a thread loads."""
        return ceil_div(self.input_rows * self.lanes, self.fetchers)

    @property
    def weight_extents(self) -> list[int]:
        """Of the packed weights' tiles, in the order in which blocks need them."""
        return [self.layer.groups, self.shape.phases, self.column_tiles, self.all_steps]

    @property
    def weights(self) -> int:
        return math.prod(self.weight_extents) * self.weight_tile

    @cached_property
    def shared_bytes(self) -> int:
        e = self.engine
        tiles = min(self.stages, self.steps) * (self.input_tile + self.weight_tile)
        sums = self.staged * e.slices * e.rows * self.sums_pitch * 4
        return max(tiles * ITEM_BYTES[self.layer.x.dtype], sums)

    @property
    def row_registers(self) -> int:
        """For each of the passes, to say where its row lies."""
        return 2

    @property
    def registers(self) -> int:
        fetching = (self.row_registers + 1) * self.passes
        return round_up(self.engine.registers + max(fetching, self.finishing_registers) + 28, 8)

    @property
    def fits_registers(self) -> bool:
        return self.passes <= 16 and self.registers <= 255

    @property
    def partial_sums(self) -> int:
        layer = self.layer
        size = layer.groups * layer.batch * math.prod(layer.out_size)
        return self.split * size * round_up(layer.out_channels, 4) * (self.split > 1)

    def phases_of(self, k: Launch, flat: Expr) -> tuple[list[Expr], list[Phase], Expr]:
        """A phase's index and taps along each axis, and the length of its sum."""
        walks = self.shape.walks
        index = k.unravel(flat, [axis.phases for axis in walks])
        phases = [axis.phase(k, i) for axis, i in zip(walks, index, strict=True)]
        depth = math.prod(phase.taps for phase in phases) * self.layer.in_channels
        return index, phases, k.let(depth, "depth")
