"""Convolution in float32 on tensor cores, each operand as a high and a low half.

The high half is the first 11 bits, as TF32 has them, and the low half is the rest:

    x · w  =  high x · high w    in TF32
           +  low x · w  +  high x · low w    in bfloat16, as these are 2⁻¹⁰ of the whole

That rounds to about 1e-6. Both types have float32's range, so nothing is scaled, and no input or
weight can take another's precision. With one half, the product is TF32's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tunecli.core.space import Config, Space
from tunecli.ops.conv.layer import Layer
from tunecli.templates import bilinear
from tunecli.templates.cuda.conv.method import Task
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.product.held import (
    LINE,
    HeldRows,
    Term,
    add_held_knobs,
    block_of,
)
from tunecli.templates.cuda.product.implicit import Implicit
from tunecli.templates.tir import Expr, Memory

_HIGH_BITS = 0xFFFFE000
_HIGH_TERMS = [Term("tf32", quarter, quarter) for quarter in range(4)]
_LOW_TERMS = [Term("bfloat16", quarter, quarter) for quarter in range(4, 8)]
_STEP_ADDITIONS = {1: 2.6e8, 2: 5000.0}  # that would round as much as so many halves do


def _cut(k: Launch, value: Expr) -> tuple[Expr, Expr]:
    """The high and the low half. Of an Inf, the low half is zero."""
    high = k.let(k.bits_as(k.bits_as(value, "uint32") & k.const(_HIGH_BITS, "uint32"), "float32"))
    return high, k.select(value == high, k.number(0), value - high)


@dataclass(frozen=True)
class Halves(HeldRows):
    @property
    def terms(self) -> Sequence[Term]:
        return _HIGH_TERMS if self.halves == 1 else _LOW_TERMS + _HIGH_TERMS

    @property
    def instructions(self) -> float:
        return 8 + 16 * (5 if self.halves == 2 else 1) + self.columns / 2

    def additions(self, depth: int) -> float:
        return _STEP_ADDITIONS[self.halves] + depth / self.depth

    def weight_index(self, k: Launch, place: Expr) -> tuple[Expr, Expr]:
        lane, j, column = self.word_index(k, place)
        return 8 * lane + j, column

    def convert(self, k: Launch, inputs: Memory, row: Expr, words: Memory, header: Memory) -> Expr:
        with k.unrolled(8) as j:
            value = k.read(inputs, j)
            if self.halves == 1:
                k.write(words, 2 * j, k.pure("uint32", "to_tf32", value))
            else:
                high, low = _cut(k, value)
                k.write(words, 2 * j, k.bits_as(high, "uint32"))
                k.write(words, 16 + 2 * j, k.pure("uint32", "to_coarse_pair", low, high))
        return k.number(1)

    def write_weight(self, k: Launch, tile: Memory, shift: Expr, place: Expr, value: Expr) -> None:
        if self.halves == 1:
            words = [k.pure("uint32", "to_tf32", value)]
        else:
            high, low = _cut(k, value)
            words = [k.bits_as(high, "uint32"), k.pure("uint32", "to_coarse_pair", value, low)]
        for line, word in enumerate(words):
            at = (shift * self.lines + line) * self.columns * LINE + place
            k.write(tile, at, k.bits_as(word, "float32"))


class Halved(Implicit):
    name = "cuda.halves"
    dtypes = ("float32",)
    slides = True

    def add_engine_knobs(self, space: Space, task: Task) -> None:
        add_held_knobs(space, task)

    def add_layer_knobs(self, space: Space, task: Task, tolerance: float) -> None:
        one_half = bilinear.rounding_error([], _STEP_ADDITIONS[1])
        space.knob("halves", [1, 2] if one_half <= tolerance else [2])

    def engine(self, layer: Layer, config: Config) -> HeldRows:
        return Halves(*block_of(config, LINE))
