"""One spatial axis as an implicit matrix product goes over it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from tunecli.ops.conv.layer import Window
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.tir import Expr, ceil_div


@dataclass(frozen=True)
class Phase:
    first_tap: Expr
    taps: Expr  # at most `Walk.taps`
    shift: Expr


@dataclass(frozen=True)
class Walk:
    """Output `row * phases + phase` is the sum over u of

    input[row * row_step + shift + u * step] * weight[first_tap + u * tap_pitch].

    A plain axis has one phase. A transposed one has one for each residue of its stride, with only
    the taps that reach it, so that no inserted zero is multiplied.
    """

    window: Window
    phases: int
    rows: int
    taps: int
    tap_pitch: int
    row_step: int
    step: int

    @property
    def even(self) -> bool:
        """Whether all phases have the same number of taps."""
        if not self.window.transposed:
            return True
        return self.tap_pitch == self.phases and self.window.kernel % self.tap_pitch == 0

    @property
    def padded(self) -> bool:
        """Whether some tap of some row may miss the input."""
        w = self.window
        if w.transposed:
            return w.before > 0 or self.taps > 1 or self.rows > w.size or w.dilation > 1
        return w.before > 0 or w.after > 0

    def phase(self, k: Launch, phase: Expr) -> Phase:
        w = self.window
        if not w.transposed:
            return Phase(0, self.taps, -w.before)
        # Tap t reaches this phase where t * dilation = phase + before, modulo the stride.
        common, reach = w.stride // self.tap_pitch, phase + w.before
        inverse = pow(-self.step, -1, self.tap_pitch)
        first = k.let(k.mod(k.div(reach, common) * inverse, self.tap_pitch), "first_tap")
        taps: Expr = self.taps
        if not self.even:
            taps = k.div(w.kernel - first + self.tap_pitch - 1, self.tap_pitch)
            taps = k.let(k.select(k.mod(reach, common) == 0, taps, 0), "taps")
        return Phase(first, taps, k.let((reach - first * w.dilation) // w.stride, "shift"))

    def inside(self, k: Launch, start: Expr) -> tuple[Expr, Expr]:
        """The range of u for which `start + u * step` is in the input, within 0 to `taps`."""
        size, step = self.window.size, abs(self.step)
        start = start if self.step > 0 else size - 1 - start
        low, high = (k.div(k.max(end - start, 0) + step - 1, step) for end in (0, size))
        return k.min(low, self.taps), k.min(high, self.taps)


@cache
def walk(w: Window) -> Walk:
    if not w.transposed:
        return Walk(w, 1, w.out, w.kernel, 1, w.stride, w.dilation)
    common = math.gcd(w.stride, w.dilation)
    pitch = w.stride // common
    rows, taps = ceil_div(w.out, w.stride), ceil_div(w.kernel, pitch)
    return Walk(w, w.stride, rows, taps, pitch, 1, -w.dilation // common)


def split_tap(k: Launch, tap: Expr, walks: Sequence[Walk], phases: Sequence[Phase]) -> list[Expr]:
    """A tap's index along each axis. A phase's count is one of two constants, or none at all."""
    index: list[Expr] = []
    for axis, phase in zip(walks[:0:-1], phases[:0:-1], strict=True):
        rest = k.div(tap, axis.taps)
        if not axis.even and axis.taps > 1:
            rest = k.select(phase.taps == axis.taps, rest, k.div(tap, axis.taps - 1))
        rest = k.let(rest, "tap")
        index.insert(0, k.let(tap - rest * phase.taps, "u") if axis.taps > 1 else 0)
        tap = rest
    return [tap if walks[0].taps > 1 else 0, *index]


class Borders:
    """Tests a tap against all of a row's borders with one addition.

    The row's word has two bit fields for each padded axis, which count towards its near and far
    border. Adding the tap's word leaves the top bit of every field set only inside the input.
    """

    def __init__(self, walks: Sequence[Walk]) -> None:
        self._fields: dict[int, tuple[Walk, int, int]] = {}  # by axis: where, and how wide
        self.bits = 0
        for d, axis in enumerate(walks):
            if axis.padded:
                width = axis.taps.bit_length() + 1
                self._fields[d] = axis, self.bits, width
                self.bits += 2 * width
        self.dtype = "int32" if self.bits < 31 else "int64"

    def _word(self, k: Launch, pairs: dict[int, tuple[Expr, Expr]]) -> Expr:
        return sum(
            k.index(value).astype(self.dtype) * k.const(1 << at + side * width, self.dtype)
            for d, (_, at, width) in self._fields.items()
            for side, value in enumerate(pairs[d])
        )

    def row(self, k: Launch, starts: Sequence[Expr]) -> Expr:
        pairs = {}
        for d, (axis, _, width) in self._fields.items():
            low, high = axis.inside(k, starts[d])
            pairs[d] = (1 << width - 1) - low, (1 << width - 1) - 1 + high
        return self._word(k, pairs)

    def tap(self, k: Launch, index: Sequence[Expr]) -> Expr:
        return self._word(k, {d: (index[d], 0 - index[d]) for d in self._fields})

    def admits(self, k: Launch, word: Expr) -> Expr:
        fields = self._fields.values()
        tops = sum(1 << at + side * width - 1 for _, at, width in fields for side in (1, 2))
        return (word & k.const(tops, self.dtype)) == k.const(tops, self.dtype)
