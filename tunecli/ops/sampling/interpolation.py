"""From a coordinate to the pixels that it reads: the expressions that all sampling kernels use.

Coordinates are float64. In float32, one near 500 is already 3e-5 of a pixel off, which is beyond
the default tolerance, and a tie no longer is one.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from tunecli.ops.fields import choice
from tunecli.ops.maths import Expr, Maths

_Method = Literal["nearest", "linear", "cubic"]
METHOD_ALIASES = {"bilinear": "linear", "trilinear": "linear", "nearest_neighbor": "nearest"}
Method = Annotated[_Method, choice(_Method, bicubic="cubic", **METHOD_ALIASES)]

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
CUBIC_A = -0.75
FAR = 2**30  # coordinates are clamped to this many pixels either way, and a NaN counts as -FAR


@dataclass(frozen=True)
class Tap:
    index: Expr  # int32, always inside its axis
    weight: Expr


@dataclass(frozen=True)
class Interpolator:
    """How the values between the pixels of one axis are made."""

    method: str
    dtype: str  # of the weights
    rounding: str = "round"
    cubic_a: float = CUBIC_A
    zeros: bool = False  # a pixel outside counts as 0, and otherwise as the nearest inside

    def taps(
        self, m: Maths, x: Expr, size: int, fold: Callable[[Expr], Expr] | None = None
    ) -> tuple[list[Tap], Expr]:
        """The taps of a coordinate within ±FAR, and whether any of them counts.

        `fold` moves a pixel's coordinate inside. A tap that does not count has the weight 0 and
        the index of one that does, so it brings in no NaN from outside the window.
        """
        x = m.let(x)
        base = m.let(m.rounded(x, self.rounding if self.method == "nearest" else "floor"))
        weights = self._weights(m, m.let(m.cast(x - base, self.dtype)))
        shifts = range(-((len(weights) - 1) // 2), len(weights) // 2 + 1)
        whole = m.let(m.cast(base, "int32"))
        taps = []
        for shift, weight in zip(shifts, weights, strict=True):
            at = m.let(m.cast(fold(base + shift), "int32") if fold else whole + shift)
            kept = m.select(m.within(at, size), weight, 0) if self.zeros else weight
            taps.append(Tap(m.clamp(at, 0, size - 1), m.let(kept)))
        return taps, m.all(whole >= -shifts[-1], whole < size - shifts[0]) if self.zeros else True

    def _weights(self, m: Maths, t: Expr) -> list[Expr]:
        if self.method != "cubic":
            return [1 - t, t] if self.method == "linear" else [m.number(1, t)]
        a, rest = self.cubic_a, m.let(1 - t)
        inner, outer = [1, 0, -a - 3, a + 2], [0, a, -2 * a, a]  # Keys' kernel, about 0 and 1
        pairs = (t, outer), (t, inner), (rest, inner), (rest, outer)
        return [m.polynomial(distance, piece) for distance, piece in pairs]


def corners(axes: Sequence[Sequence[Tap]]) -> Iterator[tuple[list[Expr], Expr]]:
    """Each combination of one tap per axis, as its indices and its weight."""
    for taps in itertools.product(*axes):
        weight = math.prod((tap.weight for tap in taps[1:]), start=taps[0].weight)
        yield [tap.index for tap in taps], weight
