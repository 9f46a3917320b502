"""Interpolation in NumPy, written apart from the kernels' expressions."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from tunecli.ops.sampling.interpolation import CUBIC_A, FAR

Fold = Callable[[np.ndarray, int], np.ndarray]


def bounded(x: np.ndarray) -> np.ndarray:
    return np.clip(np.nan_to_num(x, nan=-FAR), -FAR, FAR)


def clip_pixels(pixels: np.ndarray, size: int) -> np.ndarray:
    return np.clip(pixels, 0, size - 1)


def neighbours(x: np.ndarray, method: str, a: float = CUBIC_A) -> tuple[np.ndarray, np.ndarray]:
    """The pixels around each coordinate, along a new first axis, and their weights."""
    if method == "nearest":
        return np.rint(x)[None].astype(np.int64), np.ones((1, *x.shape))
    pixels = np.stack([np.floor(x) + n for n in ((0, 1) if method == "linear" else (-1, 0, 1, 2))])
    d = np.abs(pixels - x)
    if method == "linear":
        return pixels.astype(np.int64), 1 - d
    near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
    return pixels.astype(np.int64), np.where(d <= 1, near, far)


def sample(
    images: np.ndarray,
    batch: np.ndarray,
    coordinates: Sequence[np.ndarray],
    method: str,
    fold: Fold | None = None,
) -> np.ndarray:
    """Channels-last images at broadcast coordinates. Pixels outside are 0 unless folded inside."""
    sizes = images.shape[1:-1]
    axes = [list(zip(*neighbours(x, method), strict=True)) for x in coordinates]
    total = np.zeros(())
    for taps in itertools.product(*axes):
        index, weight, inside = [], np.ones(()), np.ones((), bool)
        for (pixels, weights), size in zip(taps, sizes, strict=True):
            pixels = fold(pixels, size).astype(np.int64) if fold else pixels
            index.append(clip_pixels(pixels, size))
            weight, inside = weight * weights, inside & (index[-1] == pixels)
        values = images[(batch, *index)]
        total = total + np.where(inside[..., None], values, 0) * weight[..., None]
    return total
