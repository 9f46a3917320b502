"""Convolution in NumPy and float64, tap by tap. It shares no code with any kernel."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tunecli.ops.conv.layer import Window
from tunecli.ops.conv.shape import ConvShape

_SLAB = 1 << 21  # elements gathered at a time, to bound memory


def channels_last(array: np.ndarray, layout: str) -> np.ndarray:
    return np.moveaxis(array, layout.index("C"), -1)


def in_layout(array: np.ndarray, layout: str) -> np.ndarray:
    """The inverse of `channels_last`."""
    return np.moveaxis(array, -1, layout.index("C"))


def grouped_weight(conv: ConvShape, weight: np.ndarray) -> np.ndarray:
    """As [taps…, group, input channel, output channel]."""
    layout, groups = str(conv.weight_layout), conv.grouping()[0]
    order = "CM" if "M" in layout else "IO" if conv.transposed else "OI"
    weight = weight.transpose([layout.index(letter) for letter in conv.letters + order])
    weight = weight.reshape(*conv.kernel, groups, -1, weight.shape[-1])
    return weight.swapaxes(-1, -2) if order == "OI" else weight


def _as_slice(indices: np.ndarray) -> np.ndarray | slice:
    steps = np.diff(indices)
    if len(steps) and (steps != steps[0]).any():
        return indices
    return slice(indices[0], indices[-1] + 1, steps[0] if len(steps) else 1)


def _meeting(window: Window, outputs: np.ndarray, tap: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of `outputs` this tap joins to an input, and those inputs."""
    shift = tap * window.dilation - window.before
    if window.transposed:
        inputs, rest = np.divmod(outputs - shift, window.stride)
    else:
        inputs, rest = outputs * window.stride + shift, np.zeros_like(outputs)
    which = np.flatnonzero((rest == 0) & (inputs >= 0) & (inputs < window.size))
    return which, inputs[which]


def _index(per_axis: Sequence[np.ndarray]) -> tuple:
    slices = tuple(map(_as_slice, per_axis))
    return slices if all(isinstance(s, slice) for s in slices) else np.ix_(*per_axis)


def meetings(
    windows: Sequence[Window], picks: Sequence[np.ndarray]
) -> Iterator[tuple[tuple[int, ...], tuple, tuple]]:
    """For each tap: its position, an index into the picked outputs, and one into the input.

    `picks` holds the batch's indices, then each spatial axis's.
    """
    per_axis = [
        [(tap, *met) for tap in range(w.kernel) if len((met := _meeting(w, outputs, tap))[0])]
        for w, outputs in zip(windows, picks[1:], strict=True)
    ]
    for combination in itertools.product(*per_axis):
        tap, outputs, inputs = zip(*combination, strict=True)
        yield tap, _index([np.arange(len(picks[0])), *outputs]), _index([picks[0], *inputs])


def convolve(
    windows: Sequence[Window],
    x: np.ndarray,
    weight: np.ndarray,
    picks: Sequence[np.ndarray] | None = None,
) -> np.ndarray:
    """Of a channels-last input and a `grouped_weight`, at the picked outputs or at all."""
    picks = picks or [np.arange(n) for n in (len(x), *(w.out for w in windows))]
    groups, cin, cout = weight.shape[-3:]
    weight = weight.astype(np.float64, order="C")
    y = np.zeros([*map(len, picks), groups * cout])
    rows = max(1, _SLAB * len(picks[1]) // (y.size // cout * max(cin, cout)))
    for first in range(0, len(picks[1]), rows):
        slab = slice(first, first + rows)
        for tap, outputs, inputs in meetings(windows, [picks[0], picks[1][slab], *picks[2:]]):
            patch = x[inputs].astype(np.float64, order="C")
            flat = patch.reshape(-1, groups, cin)
            if cin == 1:
                products = flat * weight[tap][:, 0]
            else:
                products = (flat.swapaxes(0, 1) @ weight[tap]).swapaxes(0, 1)
            y[:, slab][outputs] += products.reshape(*patch.shape[:-1], -1)
    return y


def pick_outputs(
    extents: Sequence[int], share: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Indices along each axis, with both ends, that cross at about `share` of all positions."""
    counts, wanted = list(extents), share * math.prod(extents)
    while math.prod(counts) > wanted and max(counts) > 6:
        longest = counts.index(max(counts))
        counts[longest] = max(6, counts[longest] * 3 // 4)
    picks = []
    for extent, count in zip(extents, counts, strict=True):
        ends = np.clip([0, 1, extent - 2, extent - 1], 0, extent - 1)
        picks.append(np.union1d(ends, rng.choice(extent, count, replace=False)))
    return picks
