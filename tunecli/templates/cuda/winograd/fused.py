"""Winograd's algorithm along the last axis only, inside a product on tensor cores.

    survey the input for the guard
    the product, which transforms what it loads and sums the other axes' taps directly
    judge the outputs, and repair those that are not trusted

It saves less arithmetic than `cuda.winograd_halves`, but writes no points or products to memory.
Those take longer than the arithmetic in a large layer with few channels.
"""

from collections.abc import Sequence
from functools import cache, partial

from tunecli.core.space import Config, Space
from tunecli.ops.conv.layer import Layer
from tunecli.templates import bilinear
from tunecli.templates.cuda.conv.method import Method, Task
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.emit.views import emit_repack, repacked
from tunecli.templates.cuda.guard.guarded import Guard
from tunecli.templates.cuda.product.block import Product
from tunecli.templates.cuda.product.estimate import product_model, resident
from tunecli.templates.cuda.product.held import LINE, add_held_knobs, block_of
from tunecli.templates.cuda.product.implicit import constrain, remembered, splits_of
from tunecli.templates.cuda.product.scaled import pack_scaled
from tunecli.templates.cuda.winograd.fused_engine import Fused, halo_of
from tunecli.templates.cuda.winograd.fused_product import (
    FusedProduct,
    RelayedFusedProduct,
    fused_shape,
)
from tunecli.templates.cuda.winograd.template import HalvedWinograd
from tunecli.templates.cuda.winograd.tiles import Tiled, transformable
from tunecli.templates.cuda.winograd.transforms import VECTOR
from tunecli.templates.tir import Expr

_TILES = (2, 3, 4, 5, 6)  # a thread holds sums for each of a tile's outputs
_MOST_POINTS = 8  # each has code of its own, and its weights in every stage
_MOST_HALO = 64
_ENERGY_BYTES = 8  # of a pixel, from the survey


class _Fusion:
    """A layer with one algorithm for its last axis."""

    def __init__(self, layer: Layer, tile: int, piece: int) -> None:
        last = len(layer.windows) - 1
        self.tiled = Tiled(layer, [(1, 0)] * last + [(tile, piece)])
        self.axis = self.tiled.axes[last]
        self.readable = repacked(layer, VECTOR) if self.tiled.repacks else layer
        self.shape = fused_shape(self.readable, self.axis)

    def engine(self, c: Config) -> Fused:
        return Fused(*block_of(c, 2 * LINE // c["halves"]), axis=self.axis)

    def product(self, c: Config, readable: Layer | None = None) -> Product:
        kind = RelayedFusedProduct if c["relay"] else FusedProduct
        return kind(readable or self.readable, self.shape, self.engine(c), c)

    def weight(
        self, k: Launch, group: Expr, out: Expr, c: Expr, taps: Sequence[Expr], ok: Expr
    ) -> Expr:
        points = self.axis.points
        term, point = k.unravel(k.let(taps[-1]), [self.axis.terms, points])
        depth = term * self.tiled.channels + c
        return self.tiled.weight(k, group * points + point, out, depth, taps, ok)


def _least(layer: Layer) -> Config:
    """The algorithm that rounds least, and needs least of the GPU."""
    return {"tile": 2, "piece": bilinear.piece_choices(layer.windows[-1])[-1]}


class FusedWinograd(Method):
    name = "cuda.winograd_fused"
    dtypes = ("float32",)
    effective = True

    def declines_layer(self, task: Task) -> str | None:
        last = task.layer.windows[-1]
        if not transformable(last):
            return "its last axis has no phase of two taps or more"
        if last.transposed and last.stride > 1:
            return "its last axis is transposed, with a stride"
        if reason := HalvedWinograd().declines_layer(task):
            return reason
        if halo_of(_Fusion(task.layer, **_least(task.layer)).axis) > _MOST_HALO:
            return "its last axis's taps lie too far apart"
        return None

    def layer_space(self, task: Task, tolerance: float) -> Space:
        layer, gpu, space, least = task.layer, task.gpu, Space(), _least(task.layer)
        by_algorithm = cache(partial(_Fusion, layer))

        def fusion(c: Config) -> _Fusion:
            return by_algorithm(c["tile"], c["piece"])

        space.knob("tile", [n for n in _TILES if n <= layer.windows[-1].out])
        space.knob("piece", bilinear.piece_choices(layer.windows[-1]), least["piece"])
        add_held_knobs(space, task)
        space.knob("stages", [2, 3, 4, 6])
        space.knob("split", splits_of(fusion(least).shape.depth))
        space.knob("through_l1", [False, True])
        space.couple("tile", "piece", "columns")
        space.couple("split", "stages")
        smallest = {name: values[0] for name, values in space.knobs.items()} | least
        space.also_start(**smallest)

        def error(c: Config) -> float:
            return fusion(c).tiled.error(fusion(c).engine(c))

        # Under a tolerance that no algorithm meets, the least is left for the check to judge.
        allowed = max(tolerance, error(smallest))
        space.require("a tile has few points", lambda c: fusion(c).axis.points <= _MOST_POINTS)
        space.require("rounding stays within the tolerance", lambda c: error(c) <= allowed)
        product = remembered(lambda c: fusion(c).product(c))
        constrain(space, gpu, product)

        x_bytes, y_bytes = cost.tensor_bytes(layer)
        energies, live = x_bytes * _ENERGY_BYTES / (4 * layer.in_channels), x_bytes + y_bytes
        around = gpu.profile.guard_cycles + cost.copy_cycles(gpu, x_bytes + energies, live)
        around += cost.copy_cycles(gpu, energies * layer.taps, 0)  # the judge reads from the caches
        around += fusion(least).tiled.repacks * cost.copy_cycles(gpu, 2 * x_bytes, live)

        def model(c: Config) -> dict[str, float]:
            found = product_model(product(c), gpu, False)
            found["estimate_ms"] += around / gpu.profile.cycles_per_ms
            return found | {"saving": layer.flops / fusion(c).tiled.inner.flops}

        space.model(model)
        return space

    def emit_layer(self, frame: Frame, task: Task, config: Config) -> None:
        layer = task.layer
        fusion = _Fusion(layer, config["tile"], config["piece"])
        readable = emit_repack(frame, layer, VECTOR) if fusion.tiled.repacks else layer
        guard = Guard(frame, layer, readable, fusion.tiled.all_axes)
        guard.survey.alone(frame, "survey")
        product = fusion.product(config, readable)

        def gain(k: Launch, group: Expr, channel: Expr) -> Expr:
            return k.read(guard.weighing.rows(k, group).typical, channel)

        packed = pack_scaled(frame, product, fusion.weight, gain)
        product.emit(frame, packed, resident(product, task.gpu))
        guard.judging.alone(frame, "judge")
        guard.repair()
