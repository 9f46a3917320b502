"""Reading and writing a layer's tensors in vectors: the epilogue, and copies into scratch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer, View
from tunecli.ops.formula import X
from tunecli.ops.maths import StatementMaths
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import VECTOR_BYTES, Launch
from tunecli.templates.tir import Expr, Memory, round_up


def widest(dtype: str) -> int:
    return VECTOR_BYTES // ITEM_BYTES[dtype]


def vector_width(view: View, channels: int) -> int:
    """How many channels one aligned load or store can take, anywhere in the tensor."""
    if view.channel != 1:
        return 1
    return math.gcd(widest(view.dtype), channels, view.outer, view.group, *view.spatial)


def dense_view(name: str, dtype: str, batch: int, size: Sequence[int], channels: int) -> View:
    """Group by group, and in each the channels last."""
    spatial = tuple(math.prod(size[d + 1 :]) * channels for d in range(len(size)))
    image = math.prod(size) * channels
    return View(name, dtype, image, batch * image, 1, spatial)


def position(k: Launch, view: View, flat: Expr, batch: int, size: Sequence[int]) -> Expr:
    """The offset of a position, counted through the batch and the spatial axes."""
    return k.offset(flat, (batch, *size), (view.outer, *view.spatial))


def into_parts(frame: Frame, layer: Layer, count: int) -> Layer:
    """The layer without its epilogue, writing the first of `count` tensors for `emit_total`."""
    channels = round_up(layer.out_channels, 4)
    y = dense_view("parts", "float32", layer.batch, layer.out_size, channels)
    y = replace(y, name=frame.reserve(y.name, y.dtype, count * layer.groups * y.group))
    return replace(layer, out_channels=channels, y=y, bias=None, residual=None, epilogue=X)


def finish(
    k: Launch, layer: Layer, at: Expr, group: Expr, channel: Expr, sums: Memory, count: int
) -> None:
    """Apply the epilogue to the sums of `count` channels of the position `at`, and store them.

    `channel` is a multiple of `count`. Channels beyond the layer's are dropped.
    """
    y, total = layer.y, layer.out_channels
    width = min(count, vector_width(y, total))
    with k.unrolled(count // width) as part:
        first, values = k.let(channel + part * width, "channel"), sums + part * width
        place = k.let(at + y.at(0, group, first), "at")
        with k.when(first < total):
            bias = residual = None
            if layer.bias:
                bias = k.load(k.memory(layer.bias.name) + layer.bias.at(first, group), width)
            if layer.residual:
                residual = k.load(k.memory(layer.residual.name) + place, width)
            results = k.floats(width, "results")
            with k.unrolled(width) as i:
                named = {"x": k.read(values, i) + k.read(bias, i) if bias else k.read(values, i)}
                if residual:
                    named["residual"] = k.read(residual, i)
                k.write(results, i, layer.epilogue.emit(StatementMaths(k), named))
            k.copy(k.memory(y.name) + place, results, width)


def repacked(layer: Layer, multiple: int) -> Layer:
    """The layer on a copy of its input with the channels last, padded with zeros to `multiple`."""
    channels = round_up(layer.in_channels, multiple)
    x = dense_view("repacked", layer.x.dtype, layer.batch, layer.in_size, channels)
    return replace(layer, x=x, in_channels=channels)


@contextmanager
def _transposing(
    frame: Frame, name: str, layer: Layer, size: Sequence[int], vectors: int, near: int = 4
) -> Iterator[tuple[Launch, Expr, Expr, Expr]]:
    """A thread for each group, position and vector of channels.

    A warp takes `near` vectors of several positions: whole 32-byte sectors in either layout.
    """
    near = math.gcd(vectors, near)
    extents = [layer.groups, vectors // near, layer.batch * math.prod(size), near]
    with frame.each(name, extents) as (k, (group, high, flat, low)):
        yield k, group, flat, k.let(high * near + low, "vector")


def emit_repack(frame: Frame, layer: Layer, multiple: int) -> Layer:
    """Make the copy that `repacked` describes."""
    copy = repacked(layer, multiple)
    x, vectors = layer.x, copy.in_channels // multiple
    name = frame.reserve(copy.x.name, x.dtype, layer.groups * copy.x.group)
    with _transposing(frame, "repack", layer, layer.in_size, vectors) as (k, group, flat, vector):
        first = k.let(vector * multiple, "channel")
        at = k.let(position(k, x, flat, layer.batch, layer.in_size) + x.at(0, group, first), "at")
        values = k.floats(multiple)
        with k.unrolled(multiple) as i:
            exists = copy.in_channels == layer.in_channels or first + i < layer.in_channels
            k.copy(values + i, k.memory(x.name) + at + i * x.channel, 1, exists)
        place = flat * copy.in_channels + copy.x.at(0, group, first)
        k.copy(k.memory(name) + place, values, multiple)
    return replace(copy, x=replace(copy.x, name=name))


def emit_total(frame: Frame, layer: Layer, parts: View, count: int) -> None:
    """Add `count` dense tensors of partial sums in a fixed order, and finish the layer."""
    channels = round_up(layer.out_channels, 4)
    vectors = channels // 4
    near = vectors if layer.y.channel == 1 else 2
    with _transposing(frame, "total", layer, layer.out_size, vectors, near) as (
        k,
        group,
        flat,
        vector,
    ):
        sums = k.zeros(4)
        source = k.memory(parts.name) + k.let(flat * channels + parts.at(0, group, vector * 4))
        batch = max(n for n in range(1, 19) if count % n == 0)  # loads in flight at once
        with k.rolled(count // batch) as turn, k.unrolled(batch) as load:
            part = turn * batch + load
            values = k.load(source + part * (layer.groups * parts.group), 4)
            with k.unrolled(4) as i:
                k.write(sums, i, k.read(sums, i) + k.read(values, i))
        at = position(k, layer.y, flat, layer.batch, layer.out_size)
        finish(k, layer, at, group, vector * 4, sums, 4)
