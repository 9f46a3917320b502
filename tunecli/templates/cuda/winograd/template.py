"""The templates that run Winograd's algorithm: with products in float32, or on tensor cores."""

import math
from dataclasses import replace
from functools import cache
from typing import ClassVar

from tunecli.core.space import Config, Space
from tunecli.ops.conv.layer import Layer
from tunecli.templates import bilinear
from tunecli.templates.cuda.conv.method import Method, Task
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import MOST_ELEMENTS, Launch
from tunecli.templates.cuda.emit.views import emit_repack, emit_total, into_parts
from tunecli.templates.cuda.guard.guarded import Guard
from tunecli.templates.cuda.product.estimate import product_model, resident
from tunecli.templates.cuda.product.gemm import Gemm
from tunecli.templates.cuda.product.implicit import Implicit, constrain, remembered
from tunecli.templates.cuda.product.packing import pack
from tunecli.templates.cuda.product.scaled import Gain, Scaled, ScaledHalves, pack_scaled
from tunecli.templates.cuda.winograd.tiles import Tiled, transformable
from tunecli.templates.cuda.winograd.transforms import VECTOR, Transform
from tunecli.templates.tir import Expr

_WIDTHS = (4, 8, 16, 32, 64, 128)
_LEAST_CHANNELS = 8
_GUARD_PACKS = 8  # launches, that weigh the channels and pack the plain weights


def _tiling(layer: Layer, config: Config) -> tuple[tuple[int, int], ...]:
    axes = range(len(layer.windows))
    return tuple((config.get(f"tile{d}", 1), config.get(f"piece{d}", 0)) for d in axes)


class Winograd(Method):
    name = "cuda.winograd"
    dtypes = ("float32",)
    effective = True
    method: ClassVar[Implicit] = Gemm()
    # Blocks of the product from which to seek the default.
    starts: ClassVar[tuple[Config, ...]] = (
        {"thread_rows": 4, "threads_down": 4, "thread_columns": 4},
        {"thread_rows": 7, "threads_down": 8, "thread_columns": 8},
        {"thread_rows": 8, "threads_down": 16, "thread_columns": 8},
    )

    def declines_layer(self, task: Task) -> str | None:
        layer = task.layer
        if not any(map(transformable, layer.windows)):
            return "no axis has a phase of two taps or more"
        if min(layer.in_channels, layer.out_channels) < _LEAST_CHANNELS:
            return f"its transforms do not pay under {_LEAST_CHANNELS} channels a group"
        if reason := self.method.declines_layer(task):
            return reason
        least = Tiled(layer, _tiling(layer, self._least_tiling(layer)))
        if not self._indexable(least) or 2 * least.inner.weights > MOST_ELEMENTS:
            return "its transformed tensors are too large for 32-bit indices"
        return None

    @staticmethod
    def _least_tiling(layer: Layer) -> Config:
        """The one that rounds least: a tile of 2 on one axis, in the shortest pieces."""
        d = max(d for d, window in enumerate(layer.windows) if transformable(window))
        return {f"tile{d}": 2, f"piece{d}": bilinear.piece_choices(layer.windows[d])[-1]}

    @staticmethod
    def _indexable(tiled: Tiled) -> bool:
        return max(cost.tensor_bytes(tiled.inner)) // 4 < MOST_ELEMENTS

    def layer_space(self, task: Task, tolerance: float) -> Space:
        layer, gpu, space = task.layer, task.gpu, Space()
        least = self._least_tiling(layer)
        windows = {d: w for d, w in enumerate(layer.windows) if transformable(w)}
        for d, window in windows.items():
            tiles = range(1, min(8, window.out) + 1)
            space.knob(f"tile{d}", tiles, least.get(f"tile{d}"))
            space.knob(f"piece{d}", bilinear.piece_choices(window), least.get(f"piece{d}"))
            space.couple(f"tile{d}", f"piece{d}")
        space.couple(*(f"tile{d}" for d in windows))
        space.knob("input_width", _WIDTHS, 32)
        space.knob("output_width", _WIDTHS, 32)
        # `unpack` writes the output with its channels last, and then transposes it.
        space.knob("unpack", [False] if layer.y.channel == 1 else [False, True])
        self.method.add_engine_knobs(space, task)
        last = len(layer.windows) - 1
        if self.method.can_slide(layer.windows[last]) and len(windows) > 1:
            space.knob("slide", [False, True])
            space.couple("slide", f"tile{last}")
            space.require(
                "only an axis that is not transformed slides",
                lambda c: not c["slide"] or c.get(f"tile{last}", 1) == 1,
            )
        tiles_of_four = {f"tile{d}": min(4, window.out) for d, window in windows.items()}
        for block in self.starts:
            space.also_start(**tiles_of_four, **block, input_width=8, output_width=8)

        def spelled_once(c: Config) -> bool:
            return any(c[f"tile{d}"] > 1 for d in windows) and all(
                c[f"tile{d}"] + (c[f"piece{d}"] or bilinear.phase_taps(w))
                <= bilinear.MAX_POINTS + 1
                if c[f"tile{d}"] > 1
                else c[f"piece{d}"] == space.knobs[f"piece{d}"][0]
                for d, w in windows.items()
            )

        by_tiling = cache(lambda tiling: Tiled(layer, tiling))

        def tiled(c: Config) -> Tiled:
            return by_tiling(_tiling(layer, c))

        def transforms(c: Config) -> tuple[Transform, Transform]:
            return tiled(c).transforms(c["input_width"], c["output_width"])

        # Under a tolerance that no tiling meets, the least is left for the check to judge.
        plainest = self.method.engine(layer, {name: vs[0] for name, vs in space.knobs.items()})
        allowed = max(tolerance, tiled(least).error(plainest))
        space.require("some axis is transformed, into few enough points", spelled_once)
        space.require(
            "rounding stays within the tolerance",
            lambda c: tiled(c).error(self.method.engine(layer, c)) <= allowed,
        )
        space.require("points have 32-bit indices", lambda c: self._indexable(tiled(c)))
        space.require("the transforms fit", lambda c: all(t.resident(gpu) for t in transforms(c)))
        product = remembered(lambda c: tiled(c).product(self.method, c))
        constrain(space, gpu, product)
        (x_bytes, y_bytes), costs = cost.tensor_bytes(layer), gpu.profile

        def model(c: Config) -> dict[str, float]:
            t, (inputs, outputs) = tiled(c), transforms(c)
            found = product_model(product(c), gpu, task.packs_each_call, x_bytes + y_bytes)
            points, products = cost.tensor_bytes(t.inner)
            live = x_bytes + y_bytes + points + products + 4 * t.inner.weights
            cycles = costs.guard_cycles + costs.guard_reads * cost.memory_cycles(gpu, x_bytes, live)
            cycles += inputs.cycles(gpu, x_bytes + points, live)
            scattered = layer.y.channel != 1 and not c["unpack"]
            written = y_bytes * (costs.scattered if scattered else 1)
            cycles += outputs.cycles(gpu, products + written, live)
            cycles += c["unpack"] * cost.copy_cycles(gpu, 2 * y_bytes, live)
            cycles += t.repacks * cost.copy_cycles(gpu, 2 * x_bytes, live)
            if task.packs_each_call:  # each weight is a sum over the taps of one piece
                piece = math.prod(axis.g.shape[1] for axis in t.axes.values())
                cycles += t.inner.weights * piece / 8 / gpu.multiprocessors
                cycles += _GUARD_PACKS * cost.copy_cycles(gpu, 2 * layer.weights, live)
            found["estimate_ms"] += cycles / costs.cycles_per_ms
            return found | {"saving": layer.flops / t.inner.flops, "live_bytes": live}

        space.model(model)
        return space

    def emit_layer(self, frame: Frame, task: Task, config: Config) -> None:
        layer = task.layer
        tiled = Tiled(layer, _tiling(layer, config))
        inputs, outputs = tiled.transforms(config["input_width"], config["output_width"])
        inner = tiled.inner
        x, y = (
            replace(view, name=frame.reserve(view.name, "float32", inner.groups * view.group))
            for view in (inner.x, inner.y)
        )
        tiled.inner = replace(inner, x=x, y=y)
        readable = emit_repack(frame, layer, VECTOR) if tiled.repacks else layer
        guard = Guard(frame, layer, readable, tiled.all_axes)
        tiled.emit_inputs(frame, inputs, readable.x, guard.survey)
        product = tiled.product(self.method, config)
        if isinstance(product.engine, Scaled):
            packed = pack_scaled(frame, product, tiled.weight, _gain(tiled, guard))
        else:
            packed = pack(frame, product, tiled.weight)
        product.emit(frame, packed, resident(product, task.gpu))
        written = into_parts(frame, layer, 1) if config["unpack"] else layer
        tiled.emit_outputs(frame, outputs, written, guard.judging)
        if config["unpack"]:
            emit_total(frame, layer, written.y, 1)
        guard.repair()


def _gain(tiled: Tiled, guard: Guard) -> Gain:
    """The product's groups are the points, and its channels the terms."""

    def gain(k: Launch, group: Expr, channel: Expr) -> Expr:
        rows = guard.weighing.rows(k, k.div(group, math.prod(tiled.points)))
        return k.read(rows.typical, k.mod(channel, tiled.channels))

    return gain


class HalvedWinograd(Winograd):
    name = "cuda.winograd_halves"
    method = ScaledHalves()
    starts = ({"groups": 1}, {"groups": 2}, {"groups": 2, "columns": 128})
