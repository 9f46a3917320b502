"""The survey: for each pixel, the lower and the upper estimate of its energy, side by side."""

import math
from collections.abc import Callable
from operator import add

from tunecli.ops.conv.layer import Layer
from tunecli.templates import guard
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.emit.views import position
from tunecli.templates.cuda.guard.weights import VECTOR, Weighing
from tunecli.templates.guard import ChannelWeights, PixelSums
from tunecli.templates.tir import Expr, Memory, ceil_div

_LOADS_IN_FLIGHT = 4


def pixels_of(layer: Layer) -> int:
    return layer.groups * layer.batch * math.prod(layer.in_size)


def survey_lanes(layer: Layer) -> int:
    """That share a pixel: so many that each has a few vectors."""
    vectors = ceil_div(layer.in_channels, VECTOR)
    return next((n for n in (2, 4, 8, 16) if n * _LOADS_IN_FLIGHT >= vectors), 32)


def survey_pixel(
    k: Launch,
    layer: Layer,
    weighing: Weighing,
    pixel: Expr,
    lane: Expr,
    visit: Callable[[Expr, Expr, Memory], None] | None = None,
) -> Memory:
    """Gives its two energies. The layer's input has its channels last, in whole vectors.

    `visit` is given the group, the first channel and the values of each vector.
    """
    lanes, vectors, x = survey_lanes(layer), weighing.channels // VECTOR, layer.x
    group, flat = k.unravel(pixel, [layer.groups, pixels_of(layer) // layer.groups])
    first = k.let(position(k, x, flat, layer.batch, layer.in_size) + x.at(0, group), "first")
    sums = [k.variable(k.number(0), name) for name in PixelSums._fields]
    turns = ceil_div(vectors, lanes)
    together = min(turns, _LOADS_IN_FLIGHT)
    with k.rolled(ceil_div(turns, together)) as batch:
        loaded = []
        for turn in range(together):
            vector = k.let((batch * together + turn) * lanes + lane, "vector")
            exists = vectors % (lanes * together) == 0 or vector < vectors
            values = k.load(k.memory(x.name) + first + vector * VECTOR, VECTOR, exists)
            loaded.append((k.let(k.min(vector, vectors - 1) * VECTOR), exists, values))
        for channel, exists, values in loaded:
            rows = [k.load(row + channel, VECTOR) for row in weighing.rows(k, group)]
            with k.unrolled(VECTOR) as i:
                weights = ChannelWeights(*(k.read(row, i) for row in rows))
                before = PixelSums(*(total.value for total in sums))
                after = guard.add_channel(k, before, k.read(values, i), weights)
                for total, value in zip(sums, after, strict=True):
                    total.value = value
            if visit:
                with k.when(exists):
                    visit(group, channel, values)
    own = PixelSums(*(total.value for total in sums))
    floor, energy = (k.across_lanes(total, lanes, add) for total in (own.floor, own.energy))
    peak = k.across_lanes(guard.marked_peak(k, own), lanes, k.max)
    both = k.floats(2, "energies")
    for side, value in enumerate(guard.pixel_energies(k, floor, energy, peak)):
        k.write(both, side, value)
    return both
