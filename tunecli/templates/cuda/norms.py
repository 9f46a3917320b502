"""Norms whose channels are last, with as few passes over memory as they allow.

layer and RMS norm:        a few lanes hold a row in registers, and read it once
instance and group norm:   each block sums the moments of a slab of pixels, in float64
                           a warp for each group adds up the slabs
                           each thread normalises one vector
"""

import math
from operator import add
from typing import Any

from tunecli.core.machine import Gpu
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.base import Op
from tunecli.ops.conv.layer import View
from tunecli.ops.maths import StatementMaths
from tunecli.ops.tensor.norms import GroupNorm, InstanceNorm, LayerNorm, Norm
from tunecli.templates.base import Program, Template
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import MOST_ELEMENTS, Launch
from tunecli.templates.cuda.emit.views import widest
from tunecli.templates.tir import Expr, Memory, ceil_div

_MOST_HELD = 64  # values of a row, in one thread
_THREADS = 256
_LOADS_IN_FLIGHT = 4


class _Output:
    """From normalised values to the output: the weight, the bias and the epilogue."""

    def __init__(self, frame: Frame, op: Norm, vector: int) -> None:
        self.op, self.vector = op, vector
        constants = (tensor.name for tensor in op.inputs() if tensor.constant)
        self._kept = {name: frame.keep(View(name, op.dtype, 0, 0)).name for name in constants}

    def write(self, k: Launch, at: Expr, channel: Expr, normalised: Memory) -> None:
        loaded = {
            n: k.load(k.memory(kept) + channel, self.vector) for n, kept in self._kept.items()
        }
        if "residual" in self.op.tail.names:
            loaded["residual"] = k.load(k.memory("residual") + at, self.vector)
        results = k.floats(self.vector, "results")
        with k.unrolled(self.vector) as i:
            named, x = {name: k.read(own, i) for name, own in loaded.items()}, k.read(normalised, i)
            x = x * named["weight"] if "weight" in named else x
            x = x + named["bias"] if "bias" in named else x
            k.write(results, i, self.op.tail.emit(StatementMaths(k), named | {"x": x}))
        k.copy(k.memory("output") + at, results, self.vector)


def _inverse_deviation(k: Launch, op: Norm, variance: Expr) -> Expr:
    return k.let(k.number(1) / k.pure("float32", "sqrtf", variance + k.number(op.epsilon)))


def _declines(op: Any) -> str | None:
    if op.dtype == "float64":
        return "it computes in float32"
    return "its indices are 32 bits wide" if math.prod(op.input) > MOST_ELEMENTS else None


def _space(op: Any, gpu: Gpu, launches: int, passes: int) -> Space:
    space, size = Space(), math.prod(op.input) * ITEM_BYTES[op.dtype]
    cycles = launches * cost.copy_cycles(gpu, passes * size / launches, 2 * size)
    space.untimed = True
    space.model(lambda _: {"estimate_ms": cycles / gpu.profile.cycles_per_ms})
    return space


class RowNorm(Template):
    name = "cuda.row_norm"
    targets = ("cuda",)

    def declines(self, op: Op, target: Gpu) -> str | None:
        if not isinstance(op, LayerNorm):
            return "it takes layer_norm and rms_norm"
        if math.prod(op.parameter_shape) > 32 * _MOST_HELD:
            return "a row does not fit in the registers of a warp"
        return _declines(op)

    def space(self, op: Any, target: Gpu, tolerance: float) -> Space:
        space, length = _space(op, target, 1, 2), math.prod(op.parameter_shape)
        lanes = [n for n in (2, 4, 8, 16, 32) if length <= n * _MOST_HELD]
        vectors = length // math.gcd(length, widest(op.dtype))
        space.knob("lanes", lanes, next((n for n in lanes if vectors <= n * _LOADS_IN_FLIGHT), 32))
        return space

    def build(self, op: Any, target: Gpu, config: Config) -> Program:
        length, lanes = math.prod(op.parameter_shape), config["lanes"]
        rows, vector = math.prod(op.input) // length, math.gcd(length, widest(op.dtype))
        frame, turns = Frame(target, op.inputs(), op.outputs()), ceil_div(length, vector * lanes)
        output = _Output(frame, op, vector)
        with frame.launch("norm", ceil_div(rows, _THREADS // lanes), _THREADS) as k:
            own, lane = k.unravel(k.thread, [_THREADS // lanes, lanes])
            row = k.let(k.block_index * (_THREADS // lanes) + own, "row")
            first, values = k.let(k.min(row, rows - 1) * length, "first"), k.floats(turns * vector)

            def channel(turn: Expr) -> Expr:
                return (turn * lanes + lane) * vector

            def exists(turn: Expr) -> Expr:
                return length % (vector * lanes) == 0 or channel(turn) < length

            def mean(power: int) -> Expr:
                total = k.variable(k.number(0))
                with k.unrolled(turns) as turn, k.unrolled(vector) as i:
                    value = k.select(exists(turn), k.read(values, turn * vector + i), k.number(0))
                    total.value += value * value if power == 2 else value
                return k.let(k.across_lanes(total.value, lanes, add) / k.number(length))

            k.await_inputs()
            with k.unrolled(turns) as turn:
                source = k.memory("input") + first + channel(turn)
                k.copy(values + turn * vector, source, vector, exists(turn))
            for _ in range(2 if op.centred else 0):  # the second takes what the first has rounded
                centre = mean(1)
                with k.unrolled(turns * vector) as i:
                    k.write(values, i, k.read(values, i) - centre)
            factor = _inverse_deviation(k, op, mean(2))
            with k.unrolled(turns * vector) as i:
                k.write(values, i, k.read(values, i) * factor)
            with k.unrolled(turns) as turn, k.when(k.all(row < rows, exists(turn))):
                output.write(k, first + channel(turn), channel(turn), values + turn * vector)
        return frame.program()


class _Moments:
    """Of each group of each image. They are summed about its first value, so nothing cancels."""

    def __init__(self, frame: Frame, op: Any, blocks: int) -> None:
        self.frame, self.op, self.batch, self.channels = frame, op, op.input[0], op.channels
        self.pixels, self.vector = math.prod(op.in_size), math.gcd(op.channels, widest(op.dtype))
        self.vectors = self.channels // self.vector
        self.rows = max(1, _THREADS // self.vectors)  # pixels that a block takes at a time
        self.each_turn = self.rows * _LOADS_IN_FLIGHT
        self.slabs = min(ceil_div(blocks, self.batch), ceil_div(self.pixels, self.each_turn))
        self.parts = frame.reserve("parts", "float64", self.batch * self.slabs * self.channels * 2)
        # For each channel: the mean, what its rounding has lost, and the inverse deviation.
        self.found = frame.reserve("moments", "float32", self.batch * 3 * self.channels)

    def _origin(self, k: Launch, n: Expr, channel: Expr) -> Expr:
        size = self.op.group_size
        at = n * self.pixels * self.channels + k.div(channel, size) * size
        return k.let(k.read(k.load(k.memory("input") + at)).astype("float64"), "origin")

    def sum_slabs(self) -> None:
        vector, threads = self.vector, self.rows * self.vectors
        blocks, shared_bytes = self.batch * self.slabs, threads * vector * 16
        with self.frame.launch("moments", blocks, threads, shared_bytes=shared_bytes) as k:
            n, slab = k.unravel(k.block_index, [self.batch, self.slabs])
            row, column = k.unravel(k.thread, [self.rows, self.vectors])
            k.await_inputs()
            origins = [self._origin(k, n, column * vector + i) for i in range(vector)]
            sums = [k.variable(k.const(0.0, "float64")) for _ in range(2 * vector)]
            image = k.memory("input") + k.let(n * self.pixels * self.channels + column * vector)
            with k.strided(slab, self.slabs, ceil_div(self.pixels, self.each_turn)) as turn:
                first = turn * self.each_turn + row
                pixels = [k.let(first + j * self.rows) for j in range(_LOADS_IN_FLIGHT)]
                loaded = [
                    k.load(image + p * self.channels, vector, p < self.pixels) for p in pixels
                ]
                for pixel, values in zip(pixels, loaded, strict=True):
                    with k.when(pixel < self.pixels):
                        for i, origin in enumerate(origins):
                            offset = k.let(k.read(values, i).astype("float64") - origin)
                            sums[2 * i].value += offset
                            sums[2 * i + 1].value += offset * offset
            tile, width = k.shared("float64"), 2 * self.channels
            for i, total in enumerate(sums):
                k.write(tile, k.thread * 2 * vector + i, total.value)
            k.barrier()
            with k.strided(k.thread, threads, width) as at:
                total = k.variable(k.const(0.0, "float64"))
                with k.loop(self.rows) as other:
                    total.value += k.read(tile, other * width + at)
                k.write(k.memory(self.parts), k.block_index * width + at, total.value)

    def add_slabs(self) -> None:
        size, channels = self.op.group_size, self.channels
        with self.frame.each("groups", [self.batch, channels // size, 32]) as (k, (n, group, lane)):
            sums = [k.variable(k.const(0.0, "float64")) for _ in range(2)]
            with k.loop(ceil_div(self.slabs * size, 32)) as turn:
                slab, member = k.unravel(32 * turn + lane, [self.slabs * 32, size])
                at = (
                    (n * self.slabs + k.min(slab, self.slabs - 1)) * channels
                    + group * size
                    + member
                )
                for i, total in enumerate(sums):
                    value = k.read(k.memory(self.parts), 2 * at + i)
                    total.value += k.select(slab < self.slabs, value, k.const(0.0, "float64"))
            count = k.const(float(self.pixels * size), "float64")
            offset, square = (k.let(k.across_lanes(s.value, 32, add) / count) for s in sums)
            mean = k.let(self._origin(k, n, group * size) + offset)
            rounded = k.let(mean.astype("float32"))
            variance = k.abs((square - offset * offset).astype("float32"))
            lost = (mean - rounded.astype("float64")).astype("float32")
            found = rounded, lost, _inverse_deviation(k, self.op, variance)
            with k.strided(lane, 32, size) as member:
                for i, value in enumerate(found):
                    k.write(
                        k.memory(self.found), (3 * n + i) * channels + group * size + member, value
                    )


class ImageNorm(Template):
    name = "cuda.image_norm"
    targets = ("cuda",)

    def declines(self, op: Op, target: Gpu) -> str | None:
        if not isinstance(op, InstanceNorm | GroupNorm) or not op.layout.endswith("C"):
            return "it takes instance_norm and group_norm with the channels last"
        if op.channels > 2 * _THREADS * math.gcd(op.channels, widest(op.dtype)):
            return "a pixel has more vectors than a block has threads"
        return _declines(op)

    def space(self, op: Any, target: Gpu, tolerance: float) -> Space:
        space = _space(op, target, 3, 3)
        space.knob("slabs", [1, 2, 4, 8], 4)  # for each multiprocessor
        return space

    def build(self, op: Any, target: Gpu, config: Config) -> Program:
        frame = Frame(target, op.inputs(), op.outputs())
        moments = _Moments(frame, op, config["slabs"] * target.multiprocessors)
        vector, channels = moments.vector, moments.channels
        output = _Output(frame, op, vector)
        moments.sum_slabs()
        moments.add_slabs()
        extents = [moments.batch, moments.pixels, moments.vectors]
        with frame.each("norm", extents, _THREADS) as (k, (n, pixel, column)):
            channel = k.let(column * vector, "channel")
            at = k.let((n * moments.pixels + pixel) * channels + channel, "at")
            values, found = k.load(k.memory("input") + at, vector), k.memory(moments.found)
            mean, lost, factor = (
                k.load(found + (3 * n + i) * channels + channel, vector) for i in range(3)
            )
            with k.unrolled(vector) as i:
                offset = k.read(values, i) - k.read(mean, i) - k.read(lost, i)
                k.write(values, i, offset * k.read(factor, i))
            output.write(k, at, channel, values)
        return frame.program()
