"""Winograd's algorithm in float32, with a tile of its own length along each axis.

    transform the input's tiles into points
    for each point: a product of tiles × channels by channels × output channels
    transform the products into the output's tiles, and finish them

An axis with a tile of 1 is not transformed: it stays an axis of the product's convolution.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from tunecli.core.space import Config
from tunecli.ops.conv.layer import Layer, View, Window
from tunecli.templates import bilinear
from tunecli.templates.bilinear import Axis, Grid
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.emit.side import SideJob
from tunecli.templates.cuda.emit.views import dense_view, finish, vector_width
from tunecli.templates.cuda.product.block import Product
from tunecli.templates.cuda.product.engine import Engine
from tunecli.templates.cuda.product.implicit import Implicit
from tunecli.templates.cuda.product.plan import Shape
from tunecli.templates.cuda.winograd.transforms import VECTOR, Index, Transform
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel, round_up


def transformable(window: Window) -> bool:
    return bilinear.supports(window) and bilinear.phase_taps(window) > 1 and window.out > 1


def _plain_axis(w: Window) -> Axis:
    """An axis that is not transformed, as far as the guard needs to know it."""
    if bilinear.supports(w):
        return bilinear.plan_axis(w, 1, 1)
    # Transposed, with a stride and a dilation: a tile is a stride's outputs, and all they reach.
    first, last = (w.before - w.reach + 1) // w.stride, (w.before + w.stride - 1) // w.stride
    matrices = np.ones((w.stride, 1)), np.ones((1, 1)), np.ones((1, last - first + 1))
    grids = Grid(first, 1, tile=1), Grid(0, 1), Grid(0, 1, tile=w.stride)
    return Axis(*matrices, ceil_div(w.out, w.stride), 1, 1, 1, 1, *grids)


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
        self.shape = cache(lambda slide: Shape.of(self.inner, slide))
        self.transforms = cache(self._transforms)

    @property
    def all_axes(self) -> list[Axis]:
        """With the plain sum for those that are not transformed."""
        windows = enumerate(self.layer.windows)
        return [self.axes.get(d) or _plain_axis(window) for d, window in windows]

    def _transforms(self, in_width: int, out_width: int) -> tuple[Transform, Transform]:
        images, inner, axes = (self.layer.groups, self.layer.batch), self.inner, self.axes.values()
        ins = [*images, *inner.in_size, *self.terms, self.channels // VECTOR]
        outs = [*images, *inner.out_size, *self.fans, self.outs // VECTOR]
        return (
            Transform([axis.b for axis in axes], ins, in_width),
            Transform([axis.a for axis in axes], outs, out_width),
        )

    def product(self, method: Implicit, c: Config) -> Product:
        return method.product(self.inner, self.shape(c.get("slide", False)), c)

    def error(self, engine: Engine) -> float:
        additions = engine.additions(self.shape(False).depth)
        return bilinear.rounding_error(list(self.axes.values()), additions)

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

    def emit_inputs(self, frame: Frame, transform: Transform, x: View, survey: SideJob) -> None:
        points = self.inner.x
        with transform.launch(frame, "inputs", survey) as (k, column, wanted):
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
                    k.copy(k.memory(points.name) + at, results + j * VECTOR, VECTOR)

            transform.emit(k, read, write, wanted)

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

    def emit_outputs(
        self, frame: Frame, transform: Transform, written: Layer, judging: SideJob
    ) -> None:
        products = self.inner.y
        with transform.launch(frame, "outputs", judging) as (k, column, wanted):
            group, n, tiles, fans, channel = self._split(column)
            locate = self._places(k, "outputs", tiles, fan=fans)
            out = ravel(fans, self.fans) * self.outs + channel
            first = k.let(products.at(n, group * math.prod(self.points), out, tiles), "first")

            def read(index: Index) -> Memory:
                at = first + ravel(index, self.points) * products.group
                return k.load(k.memory(products.name) + at, VECTOR)

            def write(index: Callable[[Expr], Index], results: Memory) -> None:
                with k.unrolled(len(transform.matrices[-1])) as j:
                    at, inside = locate(index(j))
                    with k.when(k.all(*inside)):
                        place, sums = written.y.at(n, 0, 0, at), results + j * VECTOR
                        finish(k, written, place, group, channel, sums, VECTOR)

            transform.emit(k, read, write, wanted)
