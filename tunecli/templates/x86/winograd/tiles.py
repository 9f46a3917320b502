"""Winograd convolution of any rank, stride and dilation. `bilinear` has the mathematics.

    for each block of tiles:
      for each tile and vector of input channels:     V[tile, c, point] = B x
      for each point:                                 M[tile, k, point] = Σc V U[point, c, k]
      for each tile and vector of output channels:    y = A M

`parallel` shares out the tiles, each thread with cache-sized blocks of its own; or the output
channels, each thread transforming the whole input; or each of the three stages in turn. Where
there are too few tiles or channels for the threads, both are shared out.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property

from tunecli.core.machine import Cpu
from tunecli.core.space import Space
from tunecli.ops.conv.layer import Layer, LayeredOp, View
from tunecli.templates.step import Area
from tunecli.templates.tir import Expr, Memory, ravel
from tunecli.templates.x86.conv.algorithm import LayerTemplate
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.epilogue import Epilogue, Output
from tunecli.templates.x86.emit.frame import Frame, Function, Range
from tunecli.templates.x86.emit.parts import apart
from tunecli.templates.x86.winograd import space as winograd_space
from tunecli.templates.x86.winograd.estimate import Estimate
from tunecli.templates.x86.winograd.guarded import Guard
from tunecli.templates.x86.winograd.placement import Index, TilePlacement
from tunecli.templates.x86.winograd.plan import WinogradPlan
from tunecli.templates.x86.winograd.product import Product
from tunecli.templates.x86.winograd.transforms import Line, passes, transform


class Winograd(WinogradPlan):
    takes_pitches = True

    @classmethod
    def declines(cls, layer: Layer, cpu: Cpu) -> str | None:
        return winograd_space.declines(cls, layer, cpu)

    @classmethod
    def add_knobs(cls, space: Space, layer: Layer, cpu: Cpu, tolerance: float) -> None:
        winograd_space.add_knobs(space, layer, cpu, tolerance, cls.paired)

    def model(self) -> dict[str, float]:
        return Estimate(self).quantities()

    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        frame.reserve(self.region("points"), "float32", self.weight_bytes // 4, "packed")
        area: Area = "shared" if self.parallel == "stages" else "private"
        frame.reserve(self.region("work"), "float32", self.block_bytes // 4, area)
        frame.reserve(self.region("tile"), "float32", 2 * self.room * self.lanes, "private")
        if self.chunks > 1:
            sums = self.block * self.span * self.rows * self.vectors
            frame.reserve(self.region("partial"), "float32", sums * self.lanes, "private")
        if self.guard:
            self.guard.reserve(frame)

    @cached_property
    def guard(self) -> Guard | None:
        return Guard(self.layer, self.cpu, self.axes, self.guard_slack) if self.guarded else None

    def _point(self, index: Index) -> Expr:
        return ravel(index, [axis.points for axis in self.axes])

    def pack_weights(self, f: Function) -> None:
        if self.guard:
            self.guard.survey.pack_weights(f, self.guard.repair)
        else:
            self._transform_weights(f)

    def _given_weights(
        self, f: Function, group: Expr, column: Expr, c: Expr
    ) -> tuple[Memory, View]:
        """A vector's first tap, and the strides from it. The guard's copy needs no gathering."""
        w = self.layer.w
        if self.guard:
            return self.guard.repair.weights(f, group, column, 0, c), self.guard.repair.weight_view
        return f.memory(w.name) + f.let(w.at(column * self.lanes, group, c)), w

    def _transform_weights(self, f: Function) -> None:
        layer, lanes = self.layer, self.lanes
        outer = len(self.weight_grid)
        axes = [a.distinct for a in self.axes[:outer]] + [a.without_g for a in self.axes[outer:]]
        u = f.memory(self.region("points"))
        # Ahead of time, float64 leaves U with a single rounding.
        dtype = "float64" if layer.constant_weights else "float32"
        kernel, along = [window.kernel for window in layer.windows], passes(axes, "g")[0]
        extents = [layer.groups, self.panels, self.terms, layer.in_channels]
        with f.each(extents) as (g, panel, term, c):
            first = f.let(panel * self.vectors)
            vectors = f.let(f.min(self.columns - first, self.vectors))
            with f.loop(vectors) as v:
                fan, vector = f.unravel(first + v, [self.fans, self.out_vectors])
                taps = TilePlacement(f, self.axes, "taps", kernel, [0] * len(axes), term, fan)
                source, w = self._given_weights(f, g, vector, c)
                offset = taps.offsets(w.spatial)
                to = u + f.let(((term * layer.in_channels + c) * self.planes * vectors + v) * lanes)

                def load(index: Index) -> Expr:
                    inside = taps.element_exists(index, along)
                    used = f.lanes(lanes, vector * lanes, layer.out_channels, inside)
                    return f.cast(f.load(source, offset(index), used, w.outer), dtype)

                def store(line: Line) -> None:
                    for index, value in line:
                        point, plane = ravel(index[:outer], self.weight_grid), sum(index[outer:])
                        at = self.panel_start(point, g, first) + plane * vectors * lanes
                        f.store(to, at, value)

                transform(
                    f,
                    axes,
                    "g",
                    f.memory(self.region("tile"), dtype),
                    load,
                    store,
                    taps.line_exists,
                )

    def pack(self, f: Function) -> None:
        if not self.guard:
            super().pack(f)
            return
        with apart(f) as part:
            super().pack(part)
            self.guard.survey.weigh_channels(part, self.guard.repair)
        if self.layer.constant_weights:
            with f.parallel():
                self._transform_weights(f)

    def run(self, f: Function) -> None:
        with self.guard.around(f) if self.guard else nullcontext():
            if self.guard and not self.layer.constant_weights:  # only now is it known to be needed
                with f.parallel():
                    self._transform_weights(f)
            self._run_fast(f)

    def _run_fast(self, f: Function) -> None:
        layer = self.layer
        all_columns = layer.groups * self.columns
        in_vectors = layer.groups * self.terms * self.in_vectors
        if self.parallel == "stages":
            for first, row_tiles in self._blocks(f, 0, self.row_tiles):
                with f.parallel(), f.loop(*f.share(row_tiles * self.rows * in_vectors)) as item:
                    slot = f.let(f.div(item, in_vectors))
                    self._transform_input(f, first, slot, f.mod(item, in_vectors))
                with f.parallel(f.pieces_for(self.grid.cycles * self.block / self.row_tiles)):
                    self._multiply_share(f, row_tiles)
                with f.parallel():
                    count = f.min(row_tiles * self.rows, self.tiles - first)
                    with f.loop(*f.share(count * all_columns)) as item:
                        slot = f.let(f.div(item, all_columns))
                        self._transform_output(f, first, slot, f.mod(item, all_columns))
        else:
            with f.parallel_grid(self.grid) as (own_rows, panels):
                for first, row_tiles in self._blocks(f, *own_rows):
                    self._run_block(f, first, row_tiles, panels)

    def _run_block(self, f: Function, first: Expr, row_tiles: Expr, panels: Range) -> None:
        in_vectors = self.layer.groups * self.terms * self.in_vectors
        columns = [
            f.let(f.div(p, self.panels) * self.columns + f.mod(p, self.panels) * self.vectors)
            for p in panels
        ]
        with f.loop(row_tiles * self.rows, name="slot") as slot, f.loop(in_vectors) as vector:
            self._transform_input(f, first, slot, vector)
        self._multiply(f, row_tiles, *panels)
        with f.loop(f.min(row_tiles * self.rows, self.tiles - first), name="slot") as slot:
            with f.loop(*columns) as column:
                self._transform_output(f, first, slot, column)

    def _blocks(self, f: Function, start: Expr, stop: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Cut a range of row tiles into even blocks. Gives each one's first tile and row tiles."""
        count = f.let(stop - start)
        blocks = f.let(f.div(count + self.block - 1, self.block))
        with f.loop(blocks, name="block") as block:
            first, last = (f.let(start + f.div((block + n) * count, blocks)) for n in (0, 1))
            yield f.let(first * self.rows), f.let(last - first)

    def _workspace(self, f: Function, slot: Expr, vector: Expr) -> Memory:
        at = slot * self.tile_size + self.vector_at(vector)
        return f.memory(self.region("work")) + f.let(at)

    def _ahead(self, f: Function, view: View, role: str, vector: Expr, vectors: int) -> Expr:
        """From one vector's elements to those of the next but one, in this tile or the next.

        A transform touches too many lines of the image at once for the hardware to foresee.
        """
        axis = self.axes[len(self.layer.windows) - 1]
        grid = getattr(axis, role)
        tile = (grid.residue if axis.residues > 1 else grid.tile) * view.spatial[-1]
        if role == "outputs" and self.parts_channels:
            return tile  # the next channels may be another thread's
        return f.let(
            f.select(vector + 2 < vectors, 0, tile - vectors * self.lanes) + 2 * self.lanes
        )

    def _transform_input(self, f: Function, first: Expr, slot: Expr, vector: Expr) -> None:
        layer, lanes, along = self.layer, self.lanes, passes(self.axes, "b")[0]
        # Slots past the last tile repeat it, so that the product never meets stale values.
        n, *tile = f.unravel(f.let(f.min(first + slot, self.tiles - 1)), self.tile_grid)
        group, term, c = f.unravel(vector, [layer.groups, self.terms, self.in_vectors])
        inputs = TilePlacement(f, self.axes, "inputs", layer.in_size, tile, term)
        x = f.memory(layer.x.name) + f.let(layer.x.at(n, group, c * lanes))
        offset, v = inputs.offsets(layer.x.spatial), self._workspace(f, slot, vector)

        ahead = self._ahead(f, layer.x, "inputs", c, self.in_vectors)

        def load(index: Index) -> Expr:
            if self.fetches("images"):
                f.prefetch(x, offset(index) + ahead, level=2)
            inside = inputs.element_exists(index, along)
            return f.load(x, offset(index), f.lanes(lanes, c * lanes, layer.in_channels, inside))

        def store(line: Line) -> None:
            for index, value in line:
                at = (self._point(index) + self.shift) * self.slot_size
                f.store(v, at, value)
                if self.fetches("all"):
                    f.prefetch(v, at + self.slots * self.slot_size)

        transform(f, self.axes, "b", f.memory(self.region("tile")), load, store, inputs.line_exists)

    def _product(self, f: Function, row_tiles: Expr) -> Product:
        return Product(f, self, row_tiles)

    def _multiply(self, f: Function, row_tiles: Expr, start: Expr, stop: Expr) -> None:
        """A range of the panels, for every point."""
        product = self._product(f, row_tiles)
        with f.loop(self.outer_points, name="point") as point:
            product.run(point, start, stop, start)

    def _multiply_share(self, f: Function, row_tiles: Expr) -> None:
        """This piece's share of all points' panels."""
        product, panels = self._product(f, row_tiles), self.layer.groups * self.panels
        first, last = f.share(self.outer_points * panels)
        with f.loop(f.div(first, panels), f.div(last + panels - 1, panels), name="point") as point:
            own = f.max(first - point * panels, 0), f.min(last - point * panels, panels)
            product.run(point, f.let(own[0]), f.let(own[1]), 0)

    def _transform_output(self, f: Function, first: Expr, slot: Expr, column: Expr) -> None:
        layer, lanes, along = self.layer, self.lanes, passes(self.axes, "a")[-1]
        epilogue = Epilogue(f, layer)
        n, *tile = f.unravel(f.let(first + slot), self.tile_grid)
        group, fan, k = f.unravel(column, [layer.groups, self.fans, self.out_vectors])
        outputs = TilePlacement(f, self.axes, "outputs", layer.out_size, tile, fan=fan)
        start, offset = (
            f.let(epilogue.offset(n, group, k * lanes, ())),
            outputs.offsets(layer.y.spatial),
        )
        m, bias = self._workspace(f, slot, column), epilogue.bias(group, k * lanes, lanes)
        used = f.lanes(lanes, k * lanes, layer.out_channels)

        ahead = self._ahead(f, layer.y, "outputs", k, self.out_vectors)

        def store(line: Line) -> None:
            found = []
            for index, total in line:
                at, exists = f.let(start + offset(index)), outputs.element_exists(index, along)
                found.append(Output(total + bias if layer.bias else total, at, used, exists))
                if self.fetches("images"):
                    epilogue.prefetch(at + ahead, level=2)
            epilogue.store_all(found)

        def load(index: Index) -> Expr:
            if self.fetches("all"):
                f.prefetch(m, (self._point(index) + self.slots) * self.slot_size)
            return f.load(m, self._point(index) * self.slot_size, lanes)

        transform(
            f,
            self.axes,
            "a",
            f.memory(self.region("tile")),
            load,
            store,
            wanted=outputs.line_exists,
        )


class WinogradTemplate(LayerTemplate):
    name = "x86.winograd"
    variable = True
    algorithm = Winograd
    effective = True

    def space(self, op: LayeredOp, target: Cpu, tolerance: float) -> Space:
        space = super().space(op, target, tolerance)
        if op.symbols:  # on a short input, threads that share out tiles each wait for all weights
            waiting_ms = costs.in_ms(target, costs.cold_cycles(target, 4 * op.lowered()[0].weights))
            space.model(lambda c: {"surcharge_ms": waiting_ms * (c["parallel"] == "tiles")})
        return space
