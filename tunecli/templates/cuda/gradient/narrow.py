"""A weight's gradient where the groups are too narrow for a matrix product.

each thread, for some taps and places: add up a stretch of the first spatial axis
while several parts are left: add them up, a few at a time and in a fixed order
"""

import math
from itertools import chain
from typing import Any

from tunecli.core.machine import Gpu
from tunecli.core.space import Config, Space
from tunecli.ops.base import Op
from tunecli.ops.conv.definition import coordinates, input_of, read
from tunecli.ops.conv.gradient import BackwardWeight
from tunecli.ops.maths import Expr, Maths, unravel
from tunecli.ops.shaped import Laid
from tunecli.templates.base import Program, Template
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.generic.template import tile_space
from tunecli.templates.cuda.generic.tile_cost import Work
from tunecli.templates.cuda.generic.tiles import emit_definition
from tunecli.templates.generic import placeholders
from tunecli.templates.tir import ceil_div

_MOST_CHANNELS = 8
_MOST_TERMS = 32  # that one thread adds up


class _Laid(Laid):
    """The parts of a shape or an index, in the convolution's layout."""

    def __init__(self, op: BackwardWeight) -> None:
        self.layout = op.layout


def _stretch(count: int) -> int:
    """Terms in each of the fewest equal stretches."""
    return ceil_div(count, ceil_div(count, _MOST_TERMS))


def _shape(op: BackwardWeight) -> tuple[int, ...]:
    """Of the parts: a group's input channels, the taps, and the gradient's axes in its order."""
    n, channels, (first, *others) = _Laid(op).parts(op.out_shape)
    own = _Laid(op).ordered(n, channels, [ceil_div(first, _stretch(first)), *others])
    return op.channels // op.groups, *op.kernel, *own


def _define(op: BackwardWeight) -> Any:
    from tvm import te

    m, f, tensors, shape = Maths(), op.forward(), placeholders(op), _shape(op)
    stretch, taps_end = _stretch(f.out_size[0]), 1 + op.rank

    def part(c: Expr, *at: Expr) -> Expr:
        taps, (n, k, (first, *others)) = at[: op.rank], _Laid(op).parts(at[op.rank :])
        outs = [first * stretch + (term := te.reduce_axis((0, stretch))), *others]
        ins, inside = zip(*map(input_of, f.windows, outs, taps), strict=True)
        counts = f.batch, f.groups, f.in_channels, *f.in_size
        x = read(tensors[f.x.name], f.x, (n, k // f.out_channels, c, *ins), counts)
        product = m.cast(x, f.sum_dtype) * m.cast(
            tensors[f.y.name][_Laid(op).ordered(n, k, outs)], f.sum_dtype
        )
        return te.sum(m.guarded(m.all(outs[0] < f.out_size[0], *chain(*inside)), product, 0), term)

    parts = te.compute(shape, part, "parts")
    batch, channels, places = _Laid(op).parts(shape[taps_end:])

    def first(index: Expr, *weight: Expr) -> Expr:
        n, *place = unravel(index, (batch, *places))
        return parts[(*weight[:-1], *_Laid(op).ordered(n, weight[-1], place))]

    def folded(source: Any, count: int) -> Any:
        def total(index: Expr, *weight: Expr) -> Expr:
            at = index * _stretch(count) + (term := te.reduce_axis((0, _stretch(count))))
            return te.sum(m.guarded(at < count, source(at, *weight), 0), term)

        sums = te.compute(
            (left := ceil_div(count, _stretch(count)), *shape[:taps_end], channels), total
        )
        return folded(sums, left) if left > 1 else sums

    sums, (result,) = folded(first, batch * math.prod(places)), op.outputs()

    def finished(*at: Expr) -> Expr:
        counts = f.out_channels, f.groups, f.in_channels, *op.kernel
        k, group, c, *taps = coordinates(f.w, result.shape, at, counts)
        return m.cast(sums(0, c, *taps, group * f.out_channels + k), result.dtype)

    return te.compute(result.shape, finished)


class NarrowGradient(Template):
    name = "cuda.gradient_narrow"
    targets = ("cuda",)

    def declines(self, op: Op, target: Gpu) -> str | None:
        if not isinstance(op, BackwardWeight):
            return "it takes the gradient of a convolution's weight"
        if op.groups == 1 or op.channels // op.groups > _MOST_CHANNELS:
            return f"it takes groups of up to {_MOST_CHANNELS} input channels"
        return None

    def space(self, op: Any, target: Gpu, tolerance: float) -> Space:
        shape, terms = _shape(op), _stretch(op.forward().out_size[0])

        def loads(spans: Any) -> float:
            """The taps share the gradient, and those along its first axis share their inputs."""
            own = math.prod(spans[1 + op.rank :])
            return terms * own * (1 + math.prod(spans) / own / spans[1])

        moved = op.moved_bytes() + 4 * math.prod(shape)
        space = tile_space(Work(shape, op.dtype, moved, 2 * terms, loads), target, (False,))
        space.require("the code is short", lambda c: c["rows"] * c["run"] <= 16)
        folds = 3 * cost.copy_cycles(target, 4 * math.prod(shape), moved)
        space.model(lambda c: {"estimate_ms": folds / target.profile.cycles_per_ms})
        return space

    def build(self, op: Any, target: Gpu, config: Config) -> Program:
        frame = Frame(target, op.inputs(), op.outputs())
        emit_definition(frame, {op.outputs()[0].name: _define(op)}, _shape(op), config)
        return frame.program()
