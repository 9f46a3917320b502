"""Winograd's algorithm in float32, with a tile of its own length along each axis.

    transform the input's tiles into points
    for each point: a product of tiles × channels by channels × output channels
    transform the products into the output's tiles, and finish them

An axis with a tile of 1 is not transformed: it stays an axis of the product's convolution. A NaN
or Inf would spread over its tile, so a thread that meets one computes its outputs again, directly.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from tunecli.core.space import Config, Space
from tunecli.ops.conv.definition import input_of
from tunecli.ops.conv.layer import Layer, Window
from tunecli.templates import bilinear
from tunecli.templates.bilinear import Axis
from tunecli.templates.cuda.conv.method import Method, Task
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.emit.frame import MOST_ELEMENTS, Frame, Launch
from tunecli.templates.cuda.emit.views import (
    dense_view,
    emit_repack,
    emit_total,
    finish,
    into_parts,
    vector_width,
)
from tunecli.templates.cuda.product.block import Product, Shape
from tunecli.templates.cuda.product.estimate import product_model, resident
from tunecli.templates.cuda.product.gemm import Scalar, add_scalar_knobs
from tunecli.templates.cuda.product.implicit import constrain, remembered
from tunecli.templates.cuda.winograd.transforms import VECTOR, Index, Transform
from tunecli.templates.tir import Expr, Memory, ravel, round_up

_WIDTHS = (4, 8, 16, 32, 64, 128)
_LEAST_CHANNELS = 8


def _transformable(window: Window) -> bool:
    return bilinear.supports(window) and bilinear.phase_taps(window) > 1 and window.out > 1


def _tiling(layer: Layer, config: Config) -> tuple[tuple[int, int], ...]:
    axes = range(len(layer.windows))
    return tuple((config.get(f"tile{d}", 1), config.get(f"piece{d}", 0)) for d in axes)


class Tiled:
    """A layer cut into tiles, and the product between its two transforms."""

    def __init__(self, layer: Layer, tiling: Sequence[tuple[int, int]]) -> None:
        self.layer = layer
        self.axes: dict[int, Axis] = {
            d: bilinear.plan_axis(layer.windows[d], *pair)
            for d, pair in enumerate(tiling)
            if pair[0] > 1
        }
        self.points, self.terms, self.fans = (
            [getattr(axis, name) for axis in self.axes.values()]
            for name in ("points", "terms", "fans")
        )
        self.channels = round_up(layer.in_channels, VECTOR)
        self.outs = round_up(layer.out_channels, VECTOR)
        self.repacks = vector_width(layer.x, layer.in_channels) < VECTOR
        windows = tuple(
            Window(self.axes[d].tiles, self.axes[d].tiles) if d in self.axes else window
            for d, window in enumerate(layer.windows)
        )
        depth, columns = math.prod(self.terms) * self.channels, math.prod(self.fans) * self.outs
        x = dense_view("points", "float32", layer.batch, [w.size for w in windows], depth)
        y = dense_view("products", "float32", layer.batch, [w.out for w in windows], columns)
        groups = layer.groups * math.prod(self.points)
        self.inner = Layer(layer.batch, groups, depth, columns, windows, x, layer.w, y)
        self.shape = Shape.of(self.inner)
        self.transforms = cache(self._transforms)

    def _transforms(self, in_width: int, out_width: int) -> tuple[Transform, Transform]:
        images, inner, axes = (self.layer.groups, self.layer.batch), self.inner, self.axes.values()
        ins = [*images, *inner.in_size, *self.terms, self.channels // VECTOR]
        outs = [*images, *inner.out_size, *self.fans, self.outs // VECTOR]
        return (
            Transform([axis.b for axis in axes], ins, in_width),
            Transform([axis.a for axis in axes], outs, out_width),
        )

    def product(self, c: Config) -> Product:
        return Product(self.inner, self.shape, Scalar.of(c), c["stages"], 1, False)

    def error(self, c: Config) -> float:
        return bilinear.rounding_error(list(self.axes.values()), self.shape.depth / c["slices"])

    def _split(self, column: list[Expr]) -> tuple[Expr, Expr, list[Expr], list[Expr], Expr]:
        """A transform's column as group, image, tiles, terms or fans, and channel."""
        rank = len(self.layer.windows)
        group, n, *rest, vector = column
        return group, n, rest[:rank], rest[rank:], vector * VECTOR

    def _places(
        self, k: Launch, side: str, tiles: list[Expr], **parts: list[Expr]
    ) -> Callable[[Index], tuple[list[Expr], list[Expr]]]:
        """From an index within the tile: its place in the tensor, and the bounds that apply."""
        origins, grids = list(tiles), {d: getattr(axis, side) for d, axis in self.axes.items()}
        for i, (d, axis) in enumerate(self.axes.items()):
            own = {name: values[i] for name, values in parts.items()}
            origins[d] = k.let(axis.origin(grids[d], tiles[d], **own), "origin")
        sizes = self.layer.in_size if side == "inputs" else self.layer.out_size

        def locate(index: Index) -> tuple[list[Expr], list[Expr]]:
            at = list(origins)
            for d, i in zip(self.axes, index, strict=True):
                at[d] = at[d] + i * grids[d].pitch
            return at, [k.within(at[d], sizes[d]) for d in self.axes]

        return locate

    def emit_inputs(self, frame: Frame, transform: Transform, name: str) -> None:
        x = (emit_repack(frame, self.layer, VECTOR) if self.repacks else self.layer).x
        points = self.inner.x
        with transform.launch(frame, "inputs") as (k, column):
            group, n, tiles, terms, channel = self._split(column)
            locate = self._places(k, "inputs", tiles, term=terms)
            depth = ravel(terms, self.terms) * self.channels + channel
            first = k.let(points.at(n, group * math.prod(self.points), depth, tiles), "first")

            def read(index: Index) -> Memory:
                at, inside = locate(index)
                return k.load(
                    k.memory(x.name) + x.at(n, group, channel, at), VECTOR, k.all(*inside)
                )

            def write(index: Callable[[Expr], Index], results: Memory) -> None:
                with k.unrolled(self.points[-1]) as j:
                    at = first + ravel(index(j), self.points) * points.group
                    k.copy(k.memory(name) + at, results + j * VECTOR, VECTOR)

            transform.emit(k, read, write)

    def weight(
        self, k: Launch, group: Expr, column: Expr, depth: Expr, taps: Sequence[Expr], ok: Expr
    ) -> Expr:
        """One transformed weight, summed in float64 so that it is rounded once."""
        layer, axes = self.layer, self.axes.values()
        group, *points = k.unravel(group, [layer.groups, *self.points])
        *fans, out = k.unravel(column, [*self.fans, self.outs])
        *terms, channel = k.unravel(depth, [*self.terms, self.channels])
        rows = []
        for axis, point in zip(axes, points, strict=True):
            rows.append(k.array("float64", axis.g.shape[1], name="row"))
            for t, factors in enumerate(axis.g.T):
                value = k.const(float(factors[0]), "float64")
                for p in range(1, axis.points):
                    value = k.select(point == p, k.const(float(factors[p]), "float64"), value)
                k.write(rows[-1], t, value)
        total, lengths = k.variable(k.const(0.0, "float64")), [axis.g.shape[1] for axis in axes]
        with k.unrolled(math.prod(lengths)) as flat:
            index, at = k.unravel(flat, lengths), list(taps)
            inside = [ok, out < layer.out_channels, channel < layer.in_channels]
            for (d, axis), t, term, fan in zip(self.axes.items(), index, terms, fans, strict=True):
                at[d] = k.let(axis.origin(axis.taps, 0, term, fan) + t * axis.taps.pitch, "tap")
                inside.append(k.within(at[d], layer.windows[d].kernel))
            source = k.memory(layer.w.name) + layer.w.at(out, group, channel, at)
            value = k.read(k.load(source, 1, k.all(*inside))).astype("float64")
            total.value += math.prod(map(k.read, rows, index), start=value)
        return total.value.astype("float32")

    def emit_outputs(self, frame: Frame, transform: Transform, name: str, written: Layer) -> None:
        layer, products = replace(self.layer, w=frame.keep(self.layer.w)), self.inner.y
        count = len(transform.matrices[-1])
        with transform.launch(frame, "outputs") as (k, column):
            group, n, tiles, fans, channel = self._split(column)
            locate = self._places(k, "outputs", tiles, fan=fans)
            out = ravel(fans, self.fans) * self.outs + channel
            first = k.let(products.at(n, group * math.prod(self.points), out, tiles), "first")

            def read(index: Index) -> Memory:
                at = first + ravel(index, self.points) * products.group
                return k.load(k.memory(name) + at, VECTOR)

            def write(index: Callable[[Expr], Index], results: Memory) -> None:
                probe = k.variable(k.number(0), "probe")  # stays zero while all are finite
                with k.unrolled(count * VECTOR) as i:
                    probe.value = k.fma(k.read(results, i), k.number(0), probe.value)
                for finite in k.branches(probe.value == k.number(0)):
                    with k.unrolled(count) if finite else k.rolled(count) as j:
                        at, inside = locate(index(j))
                        with k.when(k.all(*inside)):
                            sums = results + j * VECTOR
                            if not finite:
                                sums = _direct(k, layer, n, group, channel, at)
                            finish(
                                k, written, written.y.at(n, 0, 0, at), group, channel, sums, VECTOR
                            )

            transform.emit(k, read, write)


def _direct(k: Launch, layer: Layer, n: Expr, group: Expr, first: Expr, outs: list[Expr]) -> Memory:
    """The sums of a vector of output channels at one position, by the definition."""
    sums = k.zeros(VECTOR)
    with k.rolled(layer.taps) as tap:
        taps = k.unravel(tap, [window.kernel for window in layer.windows])
        ins, inside = zip(*map(input_of, layer.windows, map(k.index, outs), taps), strict=True)
        with k.when(k.all(*itertools.chain(*inside))), k.rolled(layer.in_channels) as channel:
            x = k.let(k.read(k.memory(layer.x.name), layer.x.at(n, group, channel, ins)))
            with k.unrolled(VECTOR) as v:
                out = k.min(first + v, layer.out_channels - 1)
                w = k.read(k.memory(layer.w.name), layer.w.at(out, group, channel, taps))
                k.add_product(sums, v, x, w)
    return sums


class Winograd(Method):
    name = "cuda.winograd"
    dtypes = ("float32",)
    effective = True

    def declines_layer(self, task: Task) -> str | None:
        layer = task.layer
        if not any(map(_transformable, layer.windows)):
            return "no axis has a phase of two taps or more"
        if min(layer.in_channels, layer.out_channels) < _LEAST_CHANNELS:
            return f"its transforms do not pay under {_LEAST_CHANNELS} channels a group"
        if reason := super().declines_layer(task):
            return reason
        least = Tiled(layer, _tiling(layer, self._least_tiling(layer)))
        if not self._indexable(least) or 2 * least.inner.weights > MOST_ELEMENTS:
            return "its transformed tensors are too large for 32-bit indices"
        return None

    @staticmethod
    def _least_tiling(layer: Layer) -> Config:
        """The one that rounds least: a tile of 2 on one axis, in the shortest pieces."""
        d = max(d for d, window in enumerate(layer.windows) if _transformable(window))
        return {f"tile{d}": 2, f"piece{d}": bilinear.piece_choices(layer.windows[d])[-1]}

    @staticmethod
    def _indexable(tiled: Tiled) -> bool:
        return max(cost.tensor_bytes(tiled.inner)) // 4 < MOST_ELEMENTS

    def layer_space(self, task: Task, tolerance: float) -> Space:
        layer, gpu, space = task.layer, task.gpu, Space()
        least = self._least_tiling(layer)
        windows = {d: w for d, w in enumerate(layer.windows) if _transformable(w)}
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
        add_scalar_knobs(space)
        tiles_of_four = {f"tile{d}": min(4, window.out) for d, window in windows.items()}
        for rows, down in (4, 4), (7, 8), (8, 16):
            shape = {
                "thread_rows": rows,
                "threads_down": down,
                "thread_columns": 4 + 4 * (rows > 4),
            }
            space.also_start(**tiles_of_four, **shape, input_width=8, output_width=8)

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
        allowed = max(tolerance, tiled(least).error({"slices": 1}))
        space.require("some axis is transformed, into few enough points", spelled_once)
        space.require("rounding stays within the tolerance", lambda c: tiled(c).error(c) <= allowed)
        space.require("points have 32-bit indices", lambda c: self._indexable(tiled(c)))
        space.require("the transforms fit", lambda c: all(t.resident(gpu) for t in transforms(c)))
        product = remembered(lambda c: tiled(c).product(c))
        constrain(space, gpu, product)
        x_bytes, y_bytes = cost.tensor_bytes(layer)

        def model(c: Config) -> dict[str, float]:
            t, (inputs, outputs) = tiled(c), transforms(c)
            found = product_model(product(c), gpu, task.packs_each_call, x_bytes + y_bytes)
            points, products = cost.tensor_bytes(t.inner)
            live = x_bytes + y_bytes + points + products + 4 * t.inner.weights
            cycles = inputs.cycles(gpu, x_bytes + points, live)
            scattered = layer.y.channel != 1 and not c["unpack"]
            written = y_bytes * (cost.SCATTERED if scattered else 1)
            cycles += outputs.cycles(gpu, products + written, live)
            cycles += c["unpack"] * cost.copy_cycles(gpu, 2 * y_bytes, live)
            cycles += t.repacks * cost.copy_cycles(gpu, 2 * x_bytes, live)
            if task.packs_each_call:  # each weight is a sum over the taps of one piece
                piece = math.prod(axis.g.shape[1] for axis in t.axes.values())
                cycles += t.inner.weights * piece / 8 / gpu.multiprocessors
            found["estimate_ms"] += cycles / cost.CYCLES_PER_MS
            return found | {"saving": layer.flops / t.inner.flops, "live_bytes": live}

        space.model(model)
        return space

    def emit_layer(self, frame: Frame, task: Task, config: Config) -> None:
        tiled = Tiled(task.layer, _tiling(task.layer, config))
        inputs, outputs = tiled.transforms(config["input_width"], config["output_width"])
        inner = tiled.inner
        x, y = (
            replace(view, name=frame.reserve(view.name, "float32", inner.groups * view.group))
            for view in (inner.x, inner.y)
        )
        tiled.inner = replace(inner, x=x, y=y)
        tiled.emit_inputs(frame, inputs, x.name)
        product = tiled.product(config)
        product.emit(frame, tiled.weight, resident(product, task.gpu))
        written = into_parts(frame, task.layer, 1) if config["unpack"] else task.layer
        tiled.emit_outputs(frame, outputs, y.name, written)
        if config["unpack"]:
            emit_total(frame, task.layer, written.y, 1)
