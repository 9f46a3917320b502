"""Winograd's convolution, with the inner product of `pairing.py` at each point.

A paired product loads nearly as much as a core can. So each point's rows are scaled into a strip,
[row tile, run of steps, row, step], which the product reads from end to end.

A *bare* plan transforms nothing, as for a pointwise layer. Its rows come straight from the input,
and its sums go straight to the output.
"""

from functools import partial

from tunecli.core.machine import Cpu
from tunecli.core.space import Space
from tunecli.ops.conv.layer import Layer, LayeredOp, View
from tunecli.templates.tir import Expr, Memory
from tunecli.templates.x86.conv.algorithm import flattened
from tunecli.templates.x86.emit.epilogue import Epilogue, Output
from tunecli.templates.x86.emit.frame import Frame, Function, Range
from tunecli.templates.x86.emit.multiply import Loader, RegisterTile, unrolled
from tunecli.templates.x86.winograd import pairing
from tunecli.templates.x86.winograd import space as winograd_space
from tunecli.templates.x86.winograd.pairing import RUN, UNROLLED, Pairing, Row
from tunecli.templates.x86.winograd.placement import TilePlacement
from tunecli.templates.x86.winograd.product import Chunk, Product
from tunecli.templates.x86.winograd.tiles import Winograd, WinogradTemplate

_LEAST_WEIGHTS = 32 * 128  # to pay for scaling a row


class _PairedProduct(Product):
    """From the workspace, through the strips, and back into the workspace."""

    plan: "Paired"

    def run(self, point: Expr, start: Expr, stop: Expr, restart: Expr) -> None:
        f, plan = self.f, self.plan
        self._scales = plan.scales(f, self._weight_of(point))
        with f.loop(self.row_tiles, name="row_tile") as row_tile:
            row = partial(self._row, point, row_tile)
            plan.pairing.balance(f, row, plan.rows, self._scales, self._notes(row_tile))
        super().run(point, start, stop, restart)

    def _row(self, point: Expr, row_tile: Expr, r: Expr) -> Row:
        f, plan = self.f, self.plan
        at = (row_tile * plan.rows + r) * plan.tile_size + (point + plan.shift) * plan.slot_size
        start, strip = self.work + f.let(at), self._strip(row_tile) + r * RUN
        for vector in unrolled(f, plan.pairing.vectors, UNROLLED):
            place = start + f.let(plan.vector_at(vector))
            if plan.fetches("weights"):
                f.prefetch(place, plan.slot_size, level=2)  # the next point's
            yield vector, f.load(place, 0, plan.lanes), partial(self._keep, strip, vector)

    def _keep(self, strip: Memory, vector: Expr, x: Expr) -> None:
        """Put a row's scaled vector into its strip.

        The zeros after a term's last channel are overwritten by the next term's first.
        """
        f, rows = self.f, self.plan.rows
        first = strip + f.let(self._step(vector) * rows)
        for lane in range(0, self.plan.lanes, RUN):
            f.store(first, lane * rows, f.shuffle([x], range(lane, lane + RUN)))

    def _strip(self, row_tile: Expr) -> Memory:
        strips = self.f.memory(self.plan.region("strips"))
        return strips + self.f.let(row_tile * self.plan.strip_size)

    def _notes(self, row_tile: Expr) -> Memory:
        notes = self.f.memory(self.plan.region("notes"))
        return notes + self.f.let(row_tile * self.plan.pairing.notes_size)

    def _multiply(self, chunk: Chunk) -> None:
        f, plan = self.f, self.plan
        with f.loop(self.row_tiles, name="row_tile") as row_tile:
            tile, notes = self._new_tile(chunk), self._notes(row_tile)
            self._begin(tile, row_tile, chunk)
            for paired in plan.pairing.branches(f, notes):
                self._add_runs(tile, self._strip(row_tile), chunk, paired)
            for _ in self._carry([tile], [0], row_tile, chunk):
                plan.pairing.complete(f, tile, notes, self._scales, chunk.column)
                self._finish(tile, row_tile, chunk)

    def _add_runs(self, tile: RegisterTile, strip: Memory, chunk: Chunk, paired: bool) -> None:
        f, plan, lanes = self.f, self.plan, self.plan.lanes
        first, last = (f.let(self._step((chunk.number + n) * plan.depth)) for n in (0, 1))
        count = plan.depth * lanes
        if plan.steps % count or plan.layer.in_channels % lanes:
            count = f.let(f.min(last, plan.steps) - first)
        unroll = plan.unroll if paired else 1

        def operands(start: Expr, step: int) -> tuple[Loader, Loader]:
            rows, weights = start * plan.rows + step, (start + step) * chunk.vectors * lanes
            return (
                lambda r: f.splat(f.read(strip, rows + r * RUN), lanes),
                lambda j: f.load(chunk.panel, weights + j * lanes, lanes),
            )

        whole = plan.layer.in_channels % (RUN * unroll) == 0
        for index, run in enumerate(unrolled(f, f.div(count, RUN), unroll, whole)):
            if index % unroll == 0:
                self._fetch(chunk, RUN * unroll)
            pairing.add_run(tile, partial(operands, f.let(first + run * RUN)), paired)

    def _begin(self, tile: RegisterTile, row_tile: Expr, chunk: Chunk) -> None:
        """Before a tile's steps."""

    def _finish(self, tile: RegisterTile, row_tile: Expr, chunk: Chunk) -> None:
        self._store(tile, self._rows(chunk, row_tile), chunk)


class _BareProduct(_PairedProduct):
    """A tile is one output pixel. `places` holds two offsets for each: in x, and in y."""

    def __init__(self, f: Function, plan: "Paired", row_tiles: Expr, first: Expr) -> None:
        super().__init__(f, plan, row_tiles)
        self._epilogue, self._places = Epilogue(f, plan.layer), f.memory(plan.region("places"))
        with f.loop(row_tiles * plan.rows, name="slot") as slot:
            # Slots past the last tile repeat it, and so store its outputs again. That is why the
            # output may never be the residual's own memory.
            n, *tile = f.unravel(f.let(f.min(first + slot, plan.tiles - 1)), plan.tile_grid)
            f.write(self._places, 2 * slot, self._offset("inputs", plan.layer.x, n, tile))
            f.write(self._places, 2 * slot + 1, self._offset("outputs", plan.layer.y, n, tile))

    def _offset(self, role: str, view: View, n: Expr, tile: list[Expr], term: Expr = 0) -> Expr:
        """Of the first channel of a tile's output, or of its input at the tap `term`."""
        placement = TilePlacement(self.f, self.plan.axes, role, self.plan.layer.in_size, tile, term)
        return view.at(n, 0) + placement.offsets(view.spatial)([0] * len(tile))

    def _row(self, point: Expr, row_tile: Expr, r: Expr) -> Row:
        f, plan, layer = self.f, self.plan, self.plan.layer
        start = f.memory(layer.x.name) + f.let(f.read(self._places, 2 * (row_tile * plan.rows + r)))
        strip, next_tile = self._strip(row_tile) + r * RUN, layer.windows[-1].stride * plan.rows
        with f.loop(plan.terms, name="term") as term:
            x = start + f.let(self._offset("inputs", layer.x, 0, [0] * len(plan.axes), term))
            for index, vector in enumerate(unrolled(f, plan.in_vectors, UNROLLED)):
                c, number = f.let(vector * plan.lanes), term * plan.in_vectors + vector
                if plan.fetches("images") and index * plan.lanes % 16 == 0:
                    f.prefetch(x, c + next_tile * layer.x.spatial[-1])
                value = f.load(x, c, f.lanes(plan.lanes, c, layer.in_channels))
                yield number, value, partial(self._keep, strip, number)

    def _targets(self, row_tile: Expr, chunk: Chunk) -> list[Expr]:
        """Of each row's first output in this panel."""
        f, rows = self.f, self.plan.rows
        places = (f.read(self._places, 2 * (row_tile * rows + r) + 1) for r in range(rows))
        return [f.let(place + chunk.column * self.plan.lanes) for place in places]

    def _begin(self, tile: RegisterTile, row_tile: Expr, chunk: Chunk) -> None:
        if self.plan.fetches("images"):
            with self.f.when(chunk.number >= self.plan.chunks - 1):
                for target in self._targets(row_tile, chunk):
                    for line in range(0, chunk.vectors * self.plan.lanes, 16):
                        self._epilogue.prefetch(target + line)

    def _finish(self, tile: RegisterTile, row_tile: Expr, chunk: Chunk) -> None:
        f, layer, lanes = self.f, self.plan.layer, self.plan.lanes
        targets, outputs = self._targets(row_tile, chunk), []
        for j in tile.vectors:
            k = f.let((chunk.column + j) * lanes)
            bias, used = self._epilogue.bias(0, k, lanes), f.lanes(lanes, k, layer.out_channels)
            for r, target in enumerate(targets):
                total = tile.sums[r, j].value
                outputs.append(
                    Output(total + bias if layer.bias else total, target + j * lanes, used)
                )
        self._epilogue.store_all(outputs)


class Paired(Winograd):
    paired = True

    @classmethod
    def declines(cls, layer: Layer, cpu: Cpu) -> str | None:
        if not pairing.pays(cpu):
            return "this CPU adds in the pipes that multiply"
        if layer.groups > 1 or layer.in_channels % RUN or not layer.constant_weights:
            return f"it needs constant weights, one group, and input channels in {RUN}s"
        if layer.in_channels < 16 or layer.weights < _LEAST_WEIGHTS:
            return "its matrix products would be too small"
        return winograd_space.declines(cls, layer, cpu)

    @classmethod
    def prepared(cls, layer: Layer) -> Layer:
        return flattened(layer)

    @property
    def pairing(self) -> Pairing:
        sizes = self.terms, self.layer.in_channels, self.columns, self.lanes, self.rows
        return Pairing(*sizes, self.slack)

    def scales(self, f: Function, point: Expr) -> Memory:
        return f.memory(self.region("scales")) + f.let(point * self.pairing.scales_size)

    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        size = self.distinct_points * self.pairing.scales_size
        frame.reserve(self.region("scales"), "float32", size, "packed")
        frame.reserve(
            self.region("notes"), "float32", self.block * self.pairing.notes_size, "private"
        )
        frame.reserve(self.region("pair_factors"), "float64", self.pairing.factors_size, "private")
        frame.reserve(self.region("strips"), "float32", self.block * self.strip_size, "private")
        frame.reserve(self.region("places"), "int64", 2 * self.block * self.rows, "private")

    @property
    def strip_size(self) -> int:
        return (self.steps + -self.layer.in_channels % self.lanes) * self.rows

    def _product(self, f: Function, row_tiles: Expr) -> Product:
        return _PairedProduct(f, self, row_tiles)

    def _run_block(self, f: Function, first: Expr, row_tiles: Expr, panels: Range) -> None:
        if self.bare:
            _BareProduct(f, self, row_tiles, first).run(0, *panels, panels[0])
        else:
            super()._run_block(f, first, row_tiles, panels)

    def pack(self, f: Function) -> None:
        super().pack(f)
        with f.parallel(), f.each([self.distinct_points]) as (point,):
            weights, factors = partial(self._weights, f, point), self.region("pair_factors")
            self.pairing.pack(f, weights, self.scales(f, point), f.memory(factors))

    def _weights(self, f: Function, point: Expr, step: Expr, column: Expr) -> Memory:
        within = f.mod(column, self.vectors)
        width = f.min(self.columns - (column - within), self.vectors)
        at = self.panel_start(point, 0, column - within) + (step * width + within) * self.lanes
        return f.memory(self.region("points")) + f.let(at)


class PairedTemplate(WinogradTemplate):
    name = "x86.paired"
    algorithm = Paired

    def space(self, op: LayeredOp, target: Cpu, tolerance: float) -> Space:
        space = super().space(op, target, tolerance)
        # The estimate is of one size. With 16 registers, short inputs lose more than that gains.
        space.untimed = bool(op.symbols) and target.registers <= 16
        return space
