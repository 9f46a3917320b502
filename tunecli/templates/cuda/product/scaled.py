"""Float32 on tensor cores, each operand scaled into two float16 halves.

    for each step, and each row of its inputs:
        multiply the inputs by their channels' gains, and scale the row's largest to 2¹⁴
        low × high weights + high × low weights + high × high weights, and undo the scale

Packing divides the weights by the gains, and scales each column. This rounds no more than float32
does, in three quarters of the time that `halves.py` takes. But a value 2⁻³⁹ of its row's largest
is lost, so it needs the guard. With one half, a step is twice as deep, and rounds as TF32 does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunecli.core.space import Config
from tunecli.ops.conv.layer import Layer
from tunecli.templates.cuda.conv.method import Task
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.product.block import Block, Product
from tunecli.templates.cuda.product.halves import Halved
from tunecli.templates.cuda.product.held import LINE, HeldRows, Term, block_of
from tunecli.templates.cuda.product.packing import Weight, weight_at
from tunecli.templates.tir import Expr, Memory, ravel

# (kernel, group, input channel) -> about the size of that channel's weights
Gain = Callable[[Launch, Expr, Expr], Expr]

_TOP = 14  # scaled values stay under twice this power of two, well within float16
_LEAST_SCALED = 2.0 ** (_TOP - 127)  # a smaller row's scale would overflow
_EXPONENT_BITS = 0x7F800000

# With two halves, the first two quarters of a line are high and the others low.
_QUARTERS = {
    1: [(0, 0), (1, 1), (2, 2), (3, 3)],
    2: [(2, 0), (3, 1), (0, 2), (1, 3), (0, 0), (1, 1)],
}
_TERMS = {n: [Term("float16", *pair) for pair in pairs] for n, pairs in _QUARTERS.items()}
# What a step rounds, in float32 additions: by its halves, and by the tensor cores' short sums.
_STEP_ADDITIONS = {1: 2.6e8, 2: 30.0}


def power_below(k: Launch, value: Expr) -> Expr:
    """The greatest power of two that is at most the value's size."""
    bits = k.bits_as(value, "uint32") & k.const(_EXPONENT_BITS, "uint32")
    return k.let(k.bits_as(bits, "float32"), "power")


def _scale_for(k: Launch, power: Expr) -> Expr:
    """What brings a power of two to 2¹⁴."""
    bits = k.const((2 * 127 + _TOP) << 23, "uint32") - k.bits_as(power, "uint32")
    return k.let(k.bits_as(bits, "float32"), "scale")


def _split(k: Launch, first: Expr, second: Expr) -> tuple[Expr, Expr]:
    """The high and the low halves of two values."""
    high = k.let(k.pure("uint32", "to_pair", first, second), "high")
    rests = [v - k.pure("float32", f"from_pair<{i}>", high) for i, v in enumerate((first, second))]
    return high, k.pure("uint32", "to_pair", *rests)


@dataclass(frozen=True)
class Scaled(HeldRows):
    """A weight tile's header has the step's gains."""

    @property
    def terms(self) -> Sequence[Term]:
        return _TERMS[self.halves]

    @property
    def header(self) -> int:
        return self.depth

    @property
    def instructions(self) -> float:
        return 30 + self.depth * (3 if self.halves == 2 else 2) + self.columns / 2

    def additions(self, depth: int) -> float:
        return _STEP_ADDITIONS[self.halves] + depth / self.depth

    def weight_index(self, k: Launch, place: Expr) -> tuple[Expr, Expr]:
        """Of a word's first half. Its second is one deeper."""
        lane, j, column = self.word_index(k, place)
        beyond = k.div(j, 4) * LINE if self.halves == 1 else 0
        return k.let(beyond + 8 * lane + 2 * k.mod(j, 4), "depth"), column

    def weight_word(self, k: Launch, first: Expr, second: Expr, place: Expr) -> Expr:
        high, low = _split(k, first, second)
        return high if self.halves == 1 else k.select(self.word_index(k, place)[1] < 4, high, low)

    def convert(self, k: Launch, inputs: Memory, row: Expr, words: Memory, header: Memory) -> Expr:
        count, gains = self.depth // 4, self.own_values(k, header)
        largest = k.variable(k.number(_LEAST_SCALED), "largest")
        with k.unrolled(count) as i:
            k.write(inputs, i, k.read(inputs, i) * k.read(gains, i))
            largest.value = k.max(largest.value, k.abs(k.read(inputs, i)))
        size = power_below(k, k.across_lanes(largest.value, 4, k.max))
        scale = _scale_for(k, size)
        with k.unrolled(count // 2) as j:
            high, low = _split(k, *(k.let(k.read(inputs, 2 * j + i) * scale) for i in range(2)))
            k.write(words, 2 * j, high)
            if self.halves == 2:
                k.write(words, 8 + 2 * j, low)
        return size * k.number(2.0 ** (-2 * _TOP))


def pack_scaled(frame: Frame, product: Product, weight: Weight, gain: Gain) -> str:
    """In place of `pack`. It also gives the product its columns' factors."""
    e, shifts, extents = product.engine, len(product.shape.shifts), product.weight_extents
    assert isinstance(e, Scaled)

    def gain_at(k: Launch, tile: list[Expr], depth: Expr) -> Expr:
        group, *_, step = tile
        channel = k.mod(step * e.depth + depth, product.layer.in_channels)
        return power_below(k, gain(k, group, channel))

    def balanced(k: Launch, tile: list[Expr], shift: Expr, depth: Expr, column: Expr) -> Expr:
        value = k.let(weight_at(product, k, weight, tile, shift, depth, column))
        divisor = gain_at(k, tile, depth)
        return k.let(k.select(divisor > k.number(0), value / divisor, value))

    columns = [*extents[:-1], e.columns]
    sizes = frame.reserve("sizes", "float32", math.prod(columns), "packed")
    with frame.each("sizes", [*columns, 32], packing=True) as (k, (*outer, column, lane)):
        largest = k.variable(k.number(_LEAST_SCALED), "largest")
        turns = [product.all_steps, shifts, e.depth // 32]
        with k.rolled(math.prod(turns)) as turn:
            step, shift, part = k.unravel(turn, turns)
            value = balanced(k, [*outer, step], shift, 32 * part + lane, column)
            largest.value = k.max(largest.value, k.abs(value))
        size = power_below(k, k.across_lanes(largest.value, 32, k.max))
        k.write(k.memory(sizes), ravel([*outer, column], columns), size)

    packed = frame.reserve("weights", "float32", product.weights, "packed")
    with frame.each("pack", [math.prod(extents), product.weight_tile], packing=True) as (k, at):
        tile, to = k.unravel(at[0], extents), at[0] * product.weight_tile + at[1]
        for is_gain in k.branches(at[1] < e.header):
            if is_gain:
                k.write(k.memory(packed), to, gain_at(k, tile, at[1]))
                continue
            shift, place = k.unravel(k.let(at[1] - e.header), [shifts, e.columns * LINE])
            depth, column = e.weight_index(k, place)
            size = k.read(k.memory(sizes), ravel([*tile[:-1], column], columns))
            first, second = k.variable(k.number(0)), k.variable(k.number(0))
            with k.rolled(2) as i:  # a weight's code is long
                first.value = second.value
                second.value = balanced(k, tile, shift, depth + i, column) * _scale_for(k, size)
            word = e.weight_word(k, first.value, second.value, place)
            k.write(k.memory(packed), to, k.bits_as(word, "float32"))

    def factors(block: Block, column: Expr) -> Memory:
        first = block.weight_column * e.columns + column
        return block.k.load(block.k.memory(sizes) + first, e.run)

    product.factors = factors
    return packed


class ScaledHalves(Halved):
    """It has no name, and so is no template by itself: only guarded ones may use it."""

    def declines_layer(self, task: Task) -> str | None:
        if task.packs_each_call:
            return "scaling the weights takes too long unless they are constant"
        return super().declines_layer(task)

    def engine(self, layer: Layer, config: Config) -> HeldRows:
        return Scaled(*block_of(config, 2 * LINE // config["halves"]))
