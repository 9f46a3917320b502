"""A product's weights, packed tile by tile."""

import math
from collections.abc import Callable, Sequence

from tunecli.ops.conv.layer import Layer
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.product.plan import Plan
from tunecli.templates.cuda.product.walk import split_tap
from tunecli.templates.tir import Expr

# (kernel, group, output channel, input channel, taps, whether these exist) -> the weight
Weight = Callable[[Launch, Expr, Expr, Expr, Sequence[Expr], Expr], Expr]


def plain_weight(layer: Layer) -> Weight:
    """Reads the layer's weight tensor. Input channels beyond its own are zero."""

    def read(k: Launch, group: Expr, out: Expr, c: Expr, taps: Sequence[Expr], ok: Expr) -> Expr:
        source = k.memory(layer.w.name) + layer.w.at(out, group, c, taps)
        return k.read(k.load(source, 1, k.all(ok, c < layer.in_channels)))

    return read


def weight_at(
    p: Plan,
    k: Launch,
    weight: Weight,
    tile: Sequence[Expr],
    shift: Expr,
    depth: Expr,
    column: Expr,
) -> Expr:
    """The weight at a depth and column of a tile, which is a point of `weight_extents`."""
    layer, e, walks = p.layer, p.engine, p.shape.walks
    group, phase, column_tile, step = tile
    _, phases, total = p.phases_of(k, phase)
    depth, column = k.let(step * e.depth + depth), k.let(column_tile * e.columns + column)
    index = split_tap(k, k.let(k.div(depth, layer.in_channels)), walks, phases)
    taps = [
        phase.first_tap + u * axis.tap_pitch
        for axis, phase, u in zip(walks, phases, index, strict=True)
    ]
    taps[-1] += shift
    exists = k.all(depth < total, column < layer.out_channels)
    return weight(k, group, column, k.mod(depth, layer.in_channels), taps, exists)


def pack(frame: Frame, p: Plan, weight: Weight) -> str:
    """Each tile as it lies in shared memory. Gives the region's name."""
    e, tiles = p.engine, math.prod(p.weight_extents)
    packed = frame.reserve("weights", p.layer.x.dtype, p.weights, "packed")
    extents = [tiles, len(p.shape.shifts), e.depth * e.columns]
    with frame.each("pack", extents, packing=True) as (k, (number, shift, place)):
        tile = k.unravel(number, p.weight_extents)
        value = k.let(weight_at(p, k, weight, tile, shift, *e.weight_index(k, place)))
        e.write_weight(k, k.memory(packed) + number * p.weight_tile, shift, place, value)
    return packed
