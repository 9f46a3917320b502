"""Copies that bring a tensor into the form that an algorithm wants, or back."""

import math
from dataclasses import dataclass

from tunecli.core.sizes import Extent, larger, smaller
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import View, strides_of
from tunecli.templates.step import Step
from tunecli.templates.tir import ceil_div
from tunecli.templates.x86.emit.copying import StridedCopy
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.vector import Lanes


@dataclass(frozen=True)
class Extents:
    """The extents of a layer's input or output."""

    batch: int
    groups: int
    channels: int  # per group
    size: tuple[int, ...]

    @property
    def elements(self) -> int:
        return self.batch * self.groups * self.channels * math.prod(self.size)

    def channels_last(self, name: str, dtype: str) -> View:
        letters = "DHW"[: len(self.size)]
        sizes = {"N": self.batch, "G": self.groups, "C": self.channels}
        stride = strides_of(f"N{letters}GC", sizes | dict(zip(letters, self.size, strict=True)))
        return View(name, dtype, stride["N"], stride["G"], 1, tuple(stride[c] for c in letters))


@dataclass(frozen=True)
class ToChannelsLast(Step):
    """From the tensor `name` to the region `name`_last."""

    name: str
    dtype: str
    image: Extents

    def reserve(self, frame: Frame) -> None:
        frame.reserve(f"{self.name}_last", self.dtype, self.image.elements, "shared")

    def run(self, f: Function) -> None:
        image = self.image
        channels, pixels = image.groups * image.channels, math.prod(image.size)
        _transpose(f, self.name, f"{self.name}_last", image.batch, channels, pixels)


@dataclass(frozen=True)
class ToChannelsFirst(Step):
    """From the region `name`_last to the tensor `name`."""

    name: str
    image: Extents

    def reserve(self, frame: Frame) -> None:
        frame.use(f"{self.name}_last")

    def run(self, f: Function) -> None:
        image = self.image
        channels, pixels = image.groups * image.channels, math.prod(image.size)
        _transpose(f, f"{self.name}_last", self.name, image.batch, pixels, channels)


def _transpose(f: Function, source: str, target: str, batch: int, rows: int, columns: int) -> None:
    """Matrices of rows × columns to their mirror images."""
    strides = rows * columns, 1, columns
    with f.parallel():
        dtype = f.memory(source).dtype
        StridedCopy(f.cpu, dtype, (batch, columns, rows), strides).emit(f, source, target)


def pad(
    f: Function,
    source: View,
    image: Extents,
    target: View,
    padded: Extents,
    before: int,
    unread: tuple[int, Extent] | None = None,
) -> None:
    """Copy to a wider image with more channels or another type, zero wherever nothing lands.

    The `unread` range of columns of the wider image may be left out.
    """
    with f.parallel():
        x, out = f.memory(source.name), f.memory(target.name)
        width = f.cpu.vector_bytes // ITEM_BYTES[target.dtype]
        converts = source.dtype != target.dtype
        # A whole line is one run of memory, unless channels are added.
        solid = image.channels == padded.channels and source == image.channels_last(
            source.name, source.dtype
        )
        pixel = image.groups * image.channels
        runs = [1, 1] if solid else [padded.size[-1], image.groups]
        with f.each([image.batch, *image.size[:-1], *runs]) as (n, *at, column, group):
            to = out + f.let(target.at(n, group, 0, [*at, column]))
            start = x + f.let(source.at(n, group, 0, [*at, column - before]))
            length = padded.size[-1] * pixel if solid else padded.channels
            first, last = 0, image.channels
            if solid:
                first, last = (
                    max(0, before * pixel),
                    smaller(length, (before + image.size[-1]) * pixel),
                )
            inside = solid or f.all(column >= before, column < before + image.size[-1])
            copies = [(first, last, True)]
            if solid and unread:
                copies = [
                    (first, smaller(unread[0] * pixel, last), True),
                    (unread[1] * pixel, last, True),
                ]
            for low, high, copied in (0, first, False), *copies, (last, length, False):
                span = larger(0, smaller(high, length) - low)
                whole, rest = span // width, span % width
                for begin, turns, count in (low, whole, width), (low + whole * width, 1, rest):
                    if turns and count:
                        with f.loop(turns) as turn:
                            i = begin + turn * width
                            lanes = Lanes(width, f.select(inside, count, 0) if copied else 0)
                            value = f.load_raw(start, i, lanes)
                            if converts:
                                value = f.cast(f.widen(value, source.dtype), target.dtype)
                            f.store_raw(to, i, value, Lanes(width, count))


def copy(f: Function, source: str, target: str, size: int) -> None:
    """This piece's share of `size` elements."""
    a, b = f.memory(source), f.memory(target)
    width = f.cpu.vector_bytes // ITEM_BYTES[a.dtype]
    with f.each([ceil_div(size, width)]) as (vector,):
        lanes = f.lanes(width, vector * width, size)
        f.store_raw(b, vector * width, f.load_raw(a, vector * width, lanes), lanes)
