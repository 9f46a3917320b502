"""Doubling an image by repeating its pixels, then a 3×3 layer, is one transposed 4×4 layer.

Along one axis, the outputs 2i and 2i + 1 read the repeated pixels

    x[i-1] x[i] x[i]        and        x[i] x[i] x[i+1]

so each needs two products, once the weights that meet the same pixel have been added up.
"""

from typing import Any

import numpy as np

from tunecli.graph.graph import Constant

_MERGED = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], np.float32)  # new taps × old


def repeats_each_pixel(resize: Any) -> bool:
    if resize.method != "nearest" or any(scale != 2 for scale in resize.scales()):
        return False
    if resize.coordinates == "asymmetric":
        return resize.rounding in ("floor", "round_prefer_floor")
    return resize.coordinates.endswith("half_pixel") and resize.rounding.startswith("round")


def doubled_layer(keys: dict[str, Any], weight: Any) -> tuple[dict[str, Any], Constant] | None:
    """The keys and the weight of the transposed layer, if this layer can become one."""
    out_channels, in_channels, *kernel = weight.shape
    ones = [1] * len(kernel)
    plain = all(list(keys[key]) == ones for key in ("stride", "dilation")) and keys["groups"] == 1
    padded = np.array_equal(keys["padding"], [[1, 1]] * len(kernel))
    if not (isinstance(weight, Constant) and set(kernel) == {3} and plain and padded):
        return None

    def merge(taps: np.ndarray) -> np.ndarray:
        for _ in kernel:  # each turn takes the first spatial axis, and appends the new one
            taps = np.tensordot(taps, _MERGED, axes=(2, 1))
        return taps.swapaxes(0, 1)

    merged = weight.derived(merge, [in_channels, out_channels, *[4] * len(kernel)])
    return keys | {"stride": [2] * len(kernel)}, merged
