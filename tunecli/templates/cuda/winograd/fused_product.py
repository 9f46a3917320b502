"""The product around a `Fused` engine: its rows, where their inputs lie, and where they go.

Its rows are the tiles of each line of the last axis, and then a few that only hold inputs.
"""

from collections.abc import Callable
from dataclasses import replace

from tunecli.core.space import Config
from tunecli.ops.conv.layer import Layer, Window
from tunecli.templates.bilinear import Axis
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.emit.views import finish
from tunecli.templates.cuda.product.block import Block, Product
from tunecli.templates.cuda.product.input_rows import InputRows
from tunecli.templates.cuda.product.plan import Shape
from tunecli.templates.cuda.product.relay import RelayedProduct
from tunecli.templates.cuda.winograd.fused_engine import Fused, halo_of
from tunecli.templates.tir import Expr, Memory


def fused_shape(layer: Layer, axis: Axis) -> Shape:
    """The last axis's taps are its terms. Weight `term * points + point` belongs to each."""
    tiles = axis.tiles + halo_of(axis)
    in_place = Window(tiles, tiles, axis.terms, stride=0, dilation=0)
    shape = Shape.of(replace(layer, windows=(*layer.windows[:-1], in_place)))
    *outer, last = shape.walks
    walks = (*outer, replace(last, tap_pitch=axis.points))
    return replace(shape, walks=walks, shifts=range(axis.points))


class _PlaneRows(InputRows):
    """Each row has an input in every plane. Its offset and borders are the other axes' only."""

    def __init__(self, block: "_FusedBlock", thread: Expr) -> None:
        super().__init__(block, thread)
        k, self.engine = self.k, block.engine
        axis, stride = self.engine.axis, self.product.layer.x.spatial[-1]
        self.origins = k.array("int32", self.product.passes, name="origins")
        for turn, row in self.own_rows():
            tile = k.let(k.mod(block.row_number(row), block.row_extents[-1]), "tile")
            origin = k.let(axis.origin(axis.inputs, tile), "origin")
            k.write(self.origins, turn, origin)
            k.write(self.offsets, turn, k.read(self.offsets, turn) + origin * stride)

    def copy_rows(
        self, to: Memory, source: Memory, taps: list[Expr], inside: Callable[[Expr], Expr]
    ) -> None:
        k, e, layer, grid = self.k, self.engine, self.product.layer, self.engine.axis.inputs
        of_term = k.let(e.axis.origin(grid, term=taps[-1]) - grid.first, "of_term")
        with k.rolled(e.planes, "plane") as plane:  # unrolled, its addresses would spill
            along = k.let(of_term + plane * grid.pitch, "along")

            def exists(turn: Expr) -> Expr:
                at = k.read(self.origins, turn) + along
                return k.all(inside(turn), k.within(at, layer.in_size[-1]))

            source += along * layer.x.spatial[-1]
            super().copy_rows(to + plane * e.plane_size, source, taps, exists)


class _FusedBlock(Block):
    @property
    def engine(self) -> Fused:
        assert isinstance(self.product.engine, Fused)
        return self.product.engine

    def input_rows(self, thread: Expr) -> InputRows:
        return _PlaneRows(self, thread)

    def finish(self, sums: Memory) -> None:
        k, layer, axis, y = self.k, self.product.layer, self.engine.axis, self.written.y
        for output, row, column, values in self.results(sums):
            n, *index, tile = k.unravel(k.let(self.row_number(row), "row"), self.row_extents)
            outer = zip(index, self.walks, self.phase_index, strict=False)
            outs = [i * walk.phases + phase for i, walk, phase in outer]
            outs.append(k.let(axis.origin(axis.outputs, tile) + output * axis.outputs.pitch))
            with k.when(k.all(self.has_row(row), *map(k.within, outs, layer.out_size))):
                at = y.at(n, 0, 0, outs) + self.part * (layer.groups * y.group)
                column = self.first_column + column
                finish(k, self.written, at, self.group, column, values, self.engine.run)


class FusedProduct(Product):
    def __init__(self, layer: Layer, shape: Shape, engine: Fused, config: Config) -> None:
        super().__init__(layer, shape, engine, config)
        self.staged = False

    @property
    def row_registers(self) -> int:
        """Also its origin, and an address that goes through the planes."""
        return super().row_registers + 3

    def block(self, k: Launch, written: Layer, index: Expr) -> Block:
        return _FusedBlock(self, k, written, index)


class RelayedFusedProduct(FusedProduct, RelayedProduct):
    most_row_registers = 50
