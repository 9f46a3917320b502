"""Winograd's convolution, with the inner product of `pairing.py` at each point."""

from collections.abc import Iterator, Sequence
from functools import partial

from tunecli.core.machine import Cpu
from tunecli.ops.conv.layer import Layer
from tunecli.templates.tir import Expr, Memory
from tunecli.templates.x86.conv.algorithm import LayerTemplate, flattened
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.multiply import RegisterTile
from tunecli.templates.x86.winograd import pairing
from tunecli.templates.x86.winograd import space as winograd_space
from tunecli.templates.x86.winograd.pairing import RUN, Pairing
from tunecli.templates.x86.winograd.product import Operands, Product, Steps
from tunecli.templates.x86.winograd.tiles import Winograd

_LEAST_WEIGHTS = 32 * 128  # to pay for scaling a row


class _PairedProduct(Product):
    plan: "Paired"

    def run(self, point: Expr, start: Expr, stop: Expr, restart: Expr) -> None:
        f, plan = self.f, self.plan
        self._scales = plan.scales(f, self._weight_of(point))
        with f.loop(self.row_tiles, name="row_tile") as row_tile:

            def row(r: Expr) -> Memory:
                slot = row_tile * plan.rows + r
                return self.work + f.let(
                    slot * plan.tile_size + (point + plan.shift) * plan.slot_size
                )

            notes = self._notes(row_tile)
            plan.pairing.balance(f, row, plan.rows, plan.vector_at, self._scales, notes)
        super().run(point, start, stop, restart)

    def _notes(self, row_tile: Expr) -> Memory:
        notes = self.f.memory(self.plan.region("notes"))
        return notes + self.f.let(row_tile * self.plan.pairing.notes_size)

    def _ways(self, row_tile: Expr) -> Iterator[Steps]:
        for paired in self.plan.pairing.branches(self.f, self._notes(row_tile)):
            yield partial(self._paired_steps, paired)

    def _paired_steps(
        self, paired: bool, count: Expr, tiles: Sequence[RegisterTile], operands: Operands
    ) -> None:
        pairing.add_steps(self.f, tiles[0], count, lambda step: operands(step)[0], paired)

    def _complete(self, tile: RegisterTile, row_tile: Expr, column: Expr, chunk: Expr) -> None:
        f, plan = self.f, self.plan
        with f.when(chunk >= plan.chunks - 1):
            plan.pairing.complete(f, tile, self._notes(row_tile), self._scales, column)


class Paired(Winograd):
    paired = True
    product = _PairedProduct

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


class PairedTemplate(LayerTemplate):
    name = "x86.paired"
    variable = True
    algorithm = Paired
    effective = True
