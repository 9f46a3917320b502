"""Loops over the taps that reach one output, for plain and transposed axes alike."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import cache

from tunecli.core.sizes import maybe
from tunecli.ops.conv.layer import Window
from tunecli.templates.tir import Emitter, Expr, ceil_div


@cache
def taps_per_output(w: Window) -> float:
    """On average, not counting those that meet padding."""
    w = w.tuned
    coarse, fine = (w.size, w.out) if w.transposed else (w.out, w.size)
    shifts = (tap * w.dilation - w.before for tap in range(w.kernel))
    ends = ((max(0, -(s // w.stride)), min(coarse, ceil_div(fine - s, w.stride))) for s in shifts)
    return max(sum(max(0, high - low) for low, high in ends), 1) / w.out


@contextlib.contextmanager
def tap_loop(f: Emitter, w: Window, out: Expr, padded: bool = False) -> Iterator[tuple[Expr, Expr]]:
    """Each tap that joins `out` to an input, and that input. No zero is ever multiplied.

    With `padded`, inputs outside the tensor are the caller's affair.
    """
    if not w.transposed:
        with f.loop(w.kernel, name="tap") as tap:
            at = f.let(out * w.stride + tap * w.dilation - w.before)
            inside = [at >= 0] if w.before > 0 else []
            if maybe(w.after > 0):
                inside.append(at < w.size)
            with f.when(padded or f.all(*inside)):
                yield tap, at
        return
    # Solve tap · dilation ≡ out + before, modulo the stride.
    common = math.gcd(w.stride, w.dilation)
    step, full = w.stride // common, f.let(out + w.before)
    first = f.let(f.mod(f.div(full, common) * pow(w.dilation // common, -1, step), step))
    with f.when(f.mod(full, common) < 1 if common > 1 else True):
        with f.loop(ceil_div(w.kernel, step), name="tap") as turn:
            tap = f.let(first + turn * step)
            at = f.let((full - tap * w.dilation) // w.stride)
            exists = tap < w.kernel if w.kernel % step else True
            with f.when(exists if padded else f.all(exists, at >= 0, at < w.size)):
                yield tap, at


@contextlib.contextmanager
def tap_loops(
    f: Emitter, windows: Sequence[Window], outs: Sequence[Expr]
) -> Iterator[tuple[list[Expr], list[Expr]]]:
    with contextlib.ExitStack() as nest:
        pairs = [nest.enter_context(tap_loop(f, *pair)) for pair in zip(windows, outs, strict=True)]
        yield [tap for tap, _ in pairs], [at for _, at in pairs]
