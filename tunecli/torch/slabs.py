"""PyTorch's convolution in slabs, for the one call in which new code is checked against it.

Given a whole volume, PyTorch makes reordered copies of the input and the output. The check would
then need more memory than any later call, and more than the model did without us.
"""

from typing import Any

import torch
import torch.nn.functional as F

_SLAB_BYTES = 16 << 20


def convolution(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Any:
    """As aten.convolution, whose further arguments are `transposed`, `output_padding`, `groups`."""
    whole = torch.ops.aten.convolution.default
    if rest[0] or x.nbytes <= 2 * _SLAB_BYTES or len(padding) != x.ndim - 2:
        return whole(x, weight, bias, stride, padding, dilation, *rest)
    size, reach = x.shape[2], (weight.shape[2] - 1) * dilation[0] + 1
    count = (size + 2 * padding[0] - reach) // stride[0] + 1
    rows, y = max(1, count * _SLAB_BYTES // x.nbytes), None
    for first in range(0, count, rows):
        last = min(first + rows, count)
        start, stop = first * stride[0] - padding[0], (last - 1) * stride[0] - padding[0] + reach
        low, high = (min(max(end, 0), size) for end in (start, stop))
        before = min(max(low - start, 0), stop - start)
        around = [0, 0] * (x.ndim - 3) + [before, stop - start - before - (high - low)]
        slab = F.pad(x[:, :, low:high], around)
        part = whole(slab, weight, bias, stride, [0, *padding[1:]], dilation, *rest)
        if y is None:
            y = _empty_like(part, count)
        y[:, :, first:last] = part
    return y


def _empty_like(part: Any, count: int) -> Any:
    """With `count` rows, and the same order of axes in memory."""
    shape = [*part.shape[:2], count, *part.shape[3:]]
    return torch.empty_permuted(shape, part.dim_order(), dtype=part.dtype, device=part.device)
