"""A float32 layer as one product in float16, for a tolerance that allows TF32's rounding.

    at bind:  divide the weights by their input channels' gains, and their output channels' sizes
    from a sample of the input, choose one scale for all of it
    for each pixel:  write it times the gains and the scale, and note if float16 lacks the range
    multiply in float16, and undo the sizes and the scale
    if any pixel was noted:  compute the whole layer again, by `halves.py`

Float16 has the 11 bits of TF32, at twice its rate. The guard's survey tells what a pixel needs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from tunecli.core.space import Config, Space
from tunecli.ops.conv.layer import Layer
from tunecli.templates.cuda.conv.method import Method, Task
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.emit.views import emit_repack, position, repacked, vector_width
from tunecli.templates.cuda.guard.survey import pixels_of, survey_lanes, survey_pixel
from tunecli.templates.cuda.guard.weights import VECTOR, Weighing
from tunecli.templates.cuda.product.block import Block, Product
from tunecli.templates.cuda.product.estimate import resident
from tunecli.templates.cuda.product.halves import Halved
from tunecli.templates.cuda.product.packing import pack, plain_weight
from tunecli.templates.cuda.product.plan import Shape
from tunecli.templates.cuda.product.relay import RelayedProduct
from tunecli.templates.cuda.product.scaled import power_below
from tunecli.templates.cuda.product.tensor import Wgmma
from tunecli.templates.tir import Expr, Memory, ceil_div, round_up

_SAMPLE_SIZE = 2.0**6  # that the sample's largest value is scaled to
_SCALES = 2.0**-40, 2.0**40  # the survey cannot measure energies that would need more
# A scaled pixel's energy may lie between these, and its two estimates so far apart.
_LEAST_ENERGY, _MOST_ENERGY, _MOST_SPREAD = 2.0**-24, 2.0**30, 2.0**36
_THREADS, _RESIDENT = 256, 3  # of the launch that rounds, whose blocks come in two waves


def _in_float16(layer: Layer) -> Layer:
    copy = repacked(layer, 8)
    return replace(copy, x=replace(copy.x, dtype="float16"))


def _needs_repacking(layer: Layer) -> bool:
    return vector_width(layer.x, layer.in_channels) < VECTOR


@lru_cache(64)
def _fallback(task: Task) -> Config:
    """In a single launch, since it is nearly always an empty one."""
    space = Halved().layer_space(task, 0.0)
    space.knob("split", [1])
    space.knob("repack", [0])
    space.knob("relay", [True])
    space.require("it is one launch", lambda c: c["split"] == 1 and not c["repack"] and c["relay"])
    return space.default


class _Rounding:
    """The input's copy in float16, and all that depends on how it was scaled."""

    def __init__(self, frame: Frame, layer: Layer, readable: Layer) -> None:
        self.frame, self.layer, self.readable = frame, layer, readable
        self.weighing, copy = Weighing(frame, layer), _in_float16(layer)
        name = frame.reserve("rounded", "float16", layer.groups * copy.x.group)
        self.copy = replace(copy, x=replace(copy.x, name=name))
        self._lanes = survey_lanes(layer)
        self._each_turn = _THREADS // self._lanes
        most = 2 * _RESIDENT * frame.gpu.multiprocessors
        self._blocks = min(most, ceil_div(pixels_of(layer), self._each_turn))
        self._noted = frame.reserve("noted", "float32", self._blocks)  # 1 or 0, for each block
        self._scale = frame.reserve("scale", "float32", 1)
        # No balanced weight exceeds four times the root of their number, so none overflows.
        self._weight_scale = 2.0 ** (13 - math.ceil(math.log2(layer.out_channels * layer.taps) / 2))

    def _gains(self, k: Launch, group: Expr, channel: Expr) -> list[Expr]:
        typical = k.load(self.weighing.rows(k, group).typical + channel, VECTOR)
        return [power_below(k, k.read(typical, i)) for i in range(VECTOR)]

    def _sampled_scale(self, k: Launch) -> Expr:
        """Each warp finds the same, from a vector for each lane."""
        layer, x = self.readable, self.readable.x
        vectors = self.weighing.channels // VECTOR
        lane = k.mod(k.thread, 32)
        pixel = k.scaled(2 * lane + 1, pixels_of(layer) - 1, 64)
        group, flat = k.unravel(pixel, [layer.groups, pixels_of(layer) // layer.groups])
        channel = k.let(k.mod(lane, vectors) * VECTOR, "channel")
        at = position(k, x, flat, layer.batch, layer.in_size) + x.at(0, group, channel)
        values, largest = k.load(k.memory(x.name) + at, VECTOR), k.variable(k.number(0))
        for i, gain in enumerate(self._gains(k, group, channel)):
            largest.value = k.max(largest.value, k.abs(k.read(values, i) * gain))
        size = power_below(k, k.across_lanes(largest.value, 32, k.max))
        scale = k.number(_SAMPLE_SIZE) / k.select(size > k.number(0), size, k.number(1))
        return k.let(k.min(k.max(scale, k.number(_SCALES[0])), k.number(_SCALES[1])), "scale")

    def emit(self) -> None:
        layer, pixels, channels = self.readable, pixels_of(self.layer), self.copy.in_channels
        with self.frame.launch("round", self._blocks, _THREADS, resident=_RESIDENT) as k:
            k.await_inputs()
            scale, noted = self._sampled_scale(k), k.memory(self._noted) + k.block_index
            with k.when(k.thread == 0):
                k.write(noted, 0, k.number(0))
                k.write(k.memory(self._scale), 0, scale)
            k.barrier()
            own, lane = k.unravel(k.thread, [self._each_turn, self._lanes])
            with k.strided(k.block_index, self._blocks, ceil_div(pixels, self._each_turn)) as turn:
                pixel = k.let(k.min(turn * self._each_turn + own, pixels - 1), "pixel")
                to = k.memory(self.copy.x.name) + k.let(pixel * channels)

                def write(group: Expr, channel: Expr, values: Memory) -> None:
                    scaled = k.floats(VECTOR)
                    for i, gain in enumerate(self._gains(k, group, channel)):
                        k.write(scaled, i, k.read(values, i) * gain * scale)
                    k.copy(to + channel, scaled, VECTOR)

                both = survey_pixel(k, layer, self.weighing, pixel, lane, write)
                if channels > self.weighing.channels:
                    k.copy(to + self.weighing.channels, k.zeros(VECTOR), VECTOR)
                lower, upper = (k.let(k.read(both, side) * scale * scale) for side in (0, 1))
                fits = k.all(
                    lower > k.number(_LEAST_ENERGY),
                    upper < k.min(k.number(_MOST_ENERGY), lower * k.number(_MOST_SPREAD)),
                )
                with k.when(k.all(k.tirx.Not(fits), k.tirx.Not(k.read(both, 1) <= k.number(0)))):
                    k.write(noted, 0, k.number(1))

    def weight(
        self, k: Launch, group: Expr, out: Expr, c: Expr, taps: Sequence[Expr], ok: Expr
    ) -> Expr:
        value = k.let(plain_weight(self.layer)(k, group, out, c, taps, ok))
        typical = self.weighing.rows(k, group).typical + k.min(c, self.weighing.channels - 1)
        gain = power_below(k, k.read(typical))
        size = self.weighing.output_sizes(k, group) + k.min(out, self.layer.out_channels - 1)
        balanced = value / power_below(k, k.read(size)) / gain * k.number(self._weight_scale)
        return k.select(gain > k.number(0), balanced, k.number(0))

    def factors(self, block: Block, column: Expr) -> Memory:
        k, run = block.k, block.product.engine.run
        first = k.min(block.first_column + column, round_up(self.layer.out_channels, 8) - run)
        found = k.load(self.weighing.output_sizes(k, block.group) + first, run)
        undo = k.let(k.number(1 / self._weight_scale) / k.read(k.memory(self._scale)))
        with k.unrolled(run) as i:
            k.write(found, i, power_below(k, k.read(found, i)) * undo)
        return found

    def any_noted(self, k: Launch) -> Expr:
        found = k.variable(k.number(0), "noted")
        with k.unrolled(ceil_div(self._blocks, 32)) as turn:
            at = k.min(32 * turn + k.mod(k.thread, 32), self._blocks - 1)
            found.value = k.max(found.value, k.read(k.memory(self._noted), at))
        return k.across_lanes(found.value, 32, k.max) > k.number(0)


class _ScaledWgmma(Wgmma):
    def product(self, layer: Layer, shape: Shape, config: Config) -> Product:
        product = super().product(layer, shape, config)
        product.finishing_registers = config["columns"] // 4  # a factor for each of its columns
        return product


class Rounded(Method):
    name = "cuda.rounded"
    dtypes = ("float32",)
    least_tolerance = 5e-4  # its error is 3e-4
    method = _ScaledWgmma()

    def declines_layer(self, task: Task) -> str | None:
        if task.packs_each_call:
            return "scaling the weights takes too long unless they are constant"
        return super().declines_layer(task) if task.gpu.capability == 90 else "it needs sm_90"

    def layer_space(self, task: Task, tolerance: float) -> Space:
        space = self.method.layer_space(replace(task, layer=_in_float16(task.layer)), tolerance)
        space.untimed = True
        size, costs = cost.tensor_bytes(task.layer)[0], task.gpu.profile
        cycles = costs.rounding_cycles + costs.rounding_passes * cost.memory_cycles(
            task.gpu, size, 2 * size
        )
        if _needs_repacking(task.layer):
            cycles += cost.copy_cycles(task.gpu, 2 * size, 2 * size)
        space.model(lambda _: {"estimate_ms": cycles / costs.cycles_per_ms})
        return space

    def emit_layer(self, frame: Frame, task: Task, config: Config) -> None:
        layer = task.layer
        readable = emit_repack(frame, layer, VECTOR) if _needs_repacking(layer) else layer
        rounding = _Rounding(frame, layer, readable)
        rounding.emit()
        fast = self.method.product(rounding.copy, Shape.of(rounding.copy, config["slide"]), config)
        fast.factors = rounding.factors
        fast.emit(frame, pack(frame, fast, rounding.weight), resident(fast, task.gpu))
        own = _fallback(replace(task, layer=readable))
        exact = RelayedProduct(
            readable, Shape.of(readable, own["slide"]), Halved().engine(readable, own), own
        )
        exact.emit_if(frame, pack(frame, exact, plain_weight(layer)), rounding.any_noted)
