"""The guard, which keeps an output from being spoiled by inputs outside its window.

Winograd's transforms mix all the inputs of a tile, so each output's rounding error is relative
to the whole tile. That is harmless until the tile holds something far larger than the window
does: a no-data value, a loud passage, or anything at all beside a window of zeros. So:

    at bind:   from the weights, three `ChannelWeights` for each input channel
    survey:    for each pixel, a lower and an upper estimate of the energy that it gives an output
    judge:     for each output, the upper energy that leaks in from its tile,
               against the lower energy of its own window
    then:      run the fast kernel, unless most outputs are in doubt;
               give each empty window the bias, and each doubted output its plain sum

This file has the rule, as matrices and as formulas on scalars or vectors. The targets have the
loops.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np

from tunecli.core.records import HEADROOM, WINDOW_FACTOR
from tunecli.core.sizes import Symbolic, at_step
from tunecli.ops.conv.layer import Window
from tunecli.templates.bilinear import Axis
from tunecli.templates.tir import Emitter, Expr

TRUSTED, EMPTY, DOUBTED = 0, 1, 2  # the verdicts on an output

# A kernel that rounds less than this may spend the rest on uneven data, unless the workload is
# stricter. It is half of what float32 allows by default, so that layers of a chain qualify too.
USUAL_ALLOWANCE = 3.5e-6
# The worst of millions of errors, over their root mean square. They have long tails, as each is
# a rounding times a product that is random too.
_WORST_ERROR = 9
# Up to these values of (Σ w)² / Σ w², for one tap and for all, that margin covers a sum's growth.
_SAFE_TAP_COHERENCE, _SAFE_COHERENCE = 5, 25
# Pixels' energies are kept within this range, so that their sums neither vanish nor overflow.
_LEAST_ENERGY, _MOST_ENERGY, _NOT_ZERO = 1e-30, 1e30, 1e-37
_MOST_INPUT, _MOST_WEIGHT = 1e30, 1e15  # beyond these, a transform could overflow
_FINEST_FRACTION = 4096  # hand-made filters are multiples of 1/4096, and at most 4096


@dataclass(frozen=True, eq=False)
class Reach:
    """How a tile mixes its inputs along one spatial axis. The matrices are outputs × inputs."""

    axis: Axis  # numbers the tiles
    inputs: tuple[int, ...]  # their places in the first tile; some lie outside the tensor
    outputs: tuple[int, ...]
    window: np.ndarray  # 1 where a tap joins the two
    leak: np.ndarray  # the squared rounding error that the input causes; the plain sum's is 1
    fewest_taps: int  # of any output, not counting those that meet padding

    def input_shift(self, tile: Expr) -> Expr:
        """From the first tile's inputs to this tile's."""
        return self.axis.origin(self.axis.inputs, tile) - self.axis.inputs.first

    def output_shift(self, tile: Expr) -> Expr:
        return self.axis.origin(self.axis.outputs, tile) - self.axis.outputs.first

    @property
    def last_input(self) -> int:
        """The furthest place that any tile reads."""
        return self.inputs[-1] + self.input_shift(self.axis.tiles - 1)


@cache
def reach(window: Window, *axes: Axis) -> Reach:
    """Of the algorithm for one spatial axis: one of `bilinear`'s axes, or two that are nested."""
    inputs, outputs, leak = np.zeros(1, int), np.zeros(1, int), np.ones((1, 1))
    for axis in axes:
        own = (axis.a**2 * (axis.g**2).sum(1)) @ axis.b**2
        terms = axis.origin(axis.inputs, term=np.arange(axis.terms))
        fans = axis.origin(axis.outputs, fan=np.arange(axis.fans))
        inputs = _all_sums(inputs, terms, np.arange(own.shape[1]) * axis.inputs.pitch)
        outputs = _all_sums(outputs, fans, np.arange(len(own)) * axis.outputs.pitch)
        leak = np.kron(leak, np.tile(own, (axis.fans, axis.terms)))
    places, columns = np.unique(inputs, return_inverse=True)  # pieces share inputs
    merged = np.zeros((len(outputs), len(places)))
    np.add.at(merged.T, columns, leak.T)
    coarse, fine = (places, outputs[:, None]) if window.transposed else (outputs[:, None], places)
    tap, rest = np.divmod(fine - coarse * window.stride + window.before, window.dilation)
    joined = (rest == 0) & (tap >= 0) & (tap < window.kernel)
    ins, outs = tuple(places.tolist()), tuple(outputs.tolist())
    return Reach(axes[0], ins, outs, 1.0 * joined, merged, _fewest_taps(window))


def _fewest_taps(w: Window) -> int:
    if isinstance(w.size, Symbolic):  # beyond a window and a stride, the sizes repeat
        sized = (replace(w, size=at_step(w.size, n), out=at_step(w.out, n)) for n in count())
        short = list(takewhile(lambda each: each.size <= 2 * (w.reach + w.stride), sized))
        return min(map(_fewest_taps, {*short, w.tuned}))
    counts = np.zeros(w.out, int)
    for shift in range(-w.before, w.reach - w.before, w.dilation):
        fine = np.arange(w.size if w.transposed else w.out) * w.stride + shift
        if w.transposed:
            counts[fine[(fine >= 0) & (fine < w.out)]] += 1
        else:
            counts += (fine >= 0) & (fine < w.size)
    return int(counts.min())


def _all_sums(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
    return (first[:, None, None] + second[:, None] + third).reshape(-1)


def most_leak(axes: Sequence[Axis]) -> float:
    """An output is trusted while its leak is at most this many times its window's energy.

    On even data that ratio is the square of the axes' amplification, and the error is then within
    HEADROOM of the tolerance. So the limit holds for any tolerance that admits these axes.
    """
    amplification = math.prod(axis.amplification for axis in axes)
    return (amplification * WINDOW_FACTOR / HEADROOM / _WORST_ERROR) ** 2


class ChannelWeights(NamedTuple):
    """How much an input channel counts in the output channels: its root mean square weight.

    The output channels are first brought to one size, and those without weights are left out.
    `least` is zero for weights that must have the plain sum, which puts every output in doubt.
    """

    least: Expr
    typical: Expr
    most: Expr


class PixelSums(NamedTuple):
    """Over one pixel's channels."""

    floor: Expr  # Σ least·|x|
    energy: Expr  # Σ (typical·x)²
    peak: Expr  # the largest most·|x|
    largest: Expr  # the largest |x|


def add_channel(e: Emitter, sums: PixelSums, x: Expr, weights: ChannelWeights) -> PixelSums:
    size = e.let(e.abs(x))
    weighted = e.let(size * weights.typical)
    return PixelSums(
        e.fma(size, weights.least, sums.floor),
        e.fma(weighted, weighted, sums.energy),
        e.larger_size(size * weights.most, sums.peak),
        e.larger_size(size, sums.largest),
    )


def marked_peak(e: Emitter, sums: PixelSums) -> Expr:
    """The peak, changed to tell what `largest` does: it is zero only if all the inputs are."""
    least = e.smaller(sums.largest, e.like(_NOT_ZERO, sums.peak))
    huge = sums.largest > e.like(_MOST_INPUT, sums.peak)
    return e.select(huge, sums.largest, e.larger(least, sums.peak))


def pixel_energies(e: Emitter, floor: Expr, energy: Expr, peak: Expr) -> tuple[Expr, Expr]:
    """The lower and the upper estimate, from the sums and the `marked_peak`.

    Where one channel is all that a pixel has, they are its energy in the output channel that
    weighs it least, and in the one that weighs it most. Where many share the energy, every output
    channel gets about the typical amount. Both are zero only if the whole pixel is. A NaN or Inf
    shows in the upper.
    """
    zero = e.like(0, energy)
    not_zero = e.let(e.select(peak > zero, e.like(1, energy), zero))
    lower = e.smaller(e.smaller(floor * floor, energy), e.like(_MOST_ENERGY, energy))
    upper = e.larger(peak * peak, energy)
    return (
        e.larger(lower, not_zero * e.like(_NOT_ZERO, energy)),
        e.larger(not_zero * e.like(_LEAST_ENERGY, energy), upper),
    )


def coherent_energy(e: Emitter, by_tap: Expr, whole: Expr) -> Expr:
    """Of an output channel's evened weights: what is left of them where inputs do not cancel.

    `by_tap` adds up the squares of each tap's Σ w, and `whole` is Σ w over all the taps.
    """
    return e.larger(
        by_tap * e.like(1 / _SAFE_TAP_COHERENCE, by_tap),
        whole * whole * e.like(1 / _SAFE_COHERENCE, whole),
    )


def lower_for_coherence(e: Emitter, lower: Expr, upper: Expr, coherence: Expr) -> Expr:
    """A pixel's lower energy, kept so far below its upper one as weights that share a sign need.

    With those, inputs that have a mean add up instead of cancelling, and a tile's sums round more.
    `coherence` is the greatest `coherent_energy` of an output channel, over its Σ w².
    """
    return e.smaller(upper / e.larger(coherence, e.like(1, coherence)), lower)


def verdict(e: Emitter, own: Expr, leak: Expr, limit: float) -> Expr:
    """As int32, from an output's lower and upper energies summed by the matrices of `Reach`."""
    trusted, empty, doubted = (e.like(v, own, "int32") for v in (TRUSTED, EMPTY, DOUBTED))
    finite = leak < e.like(math.inf, leak)
    otherwise = e.select(e.tirx.And(finite, own <= e.like(0, own)), empty, doubted)
    return e.select(leak * e.like(1 / limit, leak) <= own, trusted, otherwise)


def is_hand_made(e: Emitter, w: Expr) -> Expr:
    """Whether a float32 weight is a short binary fraction, or has just four significant bits.

    If all are, the plain sum is exact on integer data, and users count on that.
    """
    bits = e.let(e.bits_as(w, "int32"))
    short = (bits & e.like((1 << 20) - 1, bits)) < e.like(1, bits)
    most = e.like(_FINEST_FRACTION**2, w)
    steps = e.let(e.abs(w) * e.like(_FINEST_FRACTION, w))
    whole = e.cast(e.cast(e.smaller(steps, most), "int32"), "float32")
    return e.tirx.Or(short, whole >= steps)


def is_moderate(e: Emitter, w: Expr) -> Expr:
    """Whether a weight is finite, and small enough to transform."""
    return e.abs(w) < e.like(_MOST_WEIGHT, w)


def fast_share(axes: Sequence[Axis], taps: float) -> float:
    """Roughly, the fast kernel's time over the plain sum's. `taps` are those of one output."""
    products = math.prod(axis.points * axis.terms / len(axis.a) for axis in axes)
    return min(0.9, 0.05 + 1.3 * products / taps)
