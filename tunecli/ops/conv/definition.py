"""A layer as a TVM tensor expression, for the generic templates."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from tunecli.core.tensors import Tensor
from tunecli.ops.conv.layer import Layer, View, Window
from tunecli.ops.maths import Maths


def read(tensor: Any, view: View, indices: Sequence[Any], counts: Sequence[int]) -> Any:
    """The element at (outer, group, channel, spatial…), where these run up to `counts`."""
    strides = (view.outer, view.group, view.channel, *view.spatial)
    at, step = [], 1
    for extent in map(int, reversed(tensor.shape)):
        inside = zip(indices, strides, counts, strict=False)
        at.append(sum(i * (s // step) for i, s, n in inside if n > 1 and step <= s < step * extent))
        step *= extent
    return tensor[tuple(reversed(at))]


def coordinates(view: View, shape: Sequence[int], at: Sequence[Any], counts: Sequence[int]) -> list:
    """The inverse of `read`: (outer, group, channel, spatial…) of the element at `at`."""
    found: list[Any] = [0] * len(counts)
    step = 1
    for extent, index in zip(reversed(shape), reversed(at), strict=True):
        for d, stride in enumerate((view.outer, view.group, view.channel, *view.spatial)):
            if counts[d] > 1 and step <= stride < step * extent:
                found[d] = index // (stride // step) % counts[d]
        step *= extent
    return found


def input_of(window: Window, out: Any, tap: Any) -> tuple[Any, list[Any]]:
    """The input that a tap joins to an output, and the conditions for there to be one."""
    shift = tap * window.dilation - window.before
    if not window.transposed:
        at = out * window.stride + shift
        inside = [at >= 0] if window.before > 0 else []
        if window.after > 0:
            inside.append(at < window.size)
        return at, inside
    at = (out - shift) // window.stride
    return at, [at >= 0, at < window.size, (out - shift) % window.stride == 0]


def _terms_of(window: Window, out: Any, name: str) -> tuple[Any, Any, Any, list[Any]]:
    """An axis to sum over, its tap and its input, and the conditions for there to be both.

    Transposed, only one tap in `stride` reaches a given output, so the others are not visited.
    """
    from tvm import te, tirx

    if not window.transposed or window.stride == 1 or window.dilation > 1 or isinstance(out, int):
        axis = te.reduce_axis((0, window.kernel), name)
        return axis, axis, *input_of(window, out, axis)
    axis = te.reduce_axis((0, -(-window.kernel // window.stride)), name)
    # TVM miscompiles (out + before) % stride in vectors, so the carry is spelled out.
    whole, part = divmod(window.before, window.stride)
    phase = out % window.stride + part
    carries = phase >= window.stride
    tap = tirx.Select(carries, phase - window.stride, phase) + axis * window.stride
    at = out // window.stride + whole + carries.astype("int32") - axis
    inside = [at >= 0, at < window.size]
    if window.kernel % window.stride == 0:
        return axis, tap, at, inside
    return axis, tirx.min(tap, window.kernel - 1), at, [*inside, tap < window.kernel]


def guarded(conditions: Sequence[Any], value: Any, dtype: str) -> Any:
    from tvm import tirx

    kept = [tirx.const(c) if isinstance(c, bool) else c for c in conditions]
    return tirx.if_then_else(tirx.all(*kept), value, tirx.const(0, dtype)) if kept else value


def define_layer(layer: Layer, tensors: dict[str, Any], output: Tensor) -> Any:
    from tvm import te

    wide = layer.sum_dtype
    x_counts = (layer.batch, layer.groups, layer.in_channels, *layer.in_size)
    y_counts = (layer.batch, layer.groups, layer.out_channels, *layer.out_size)
    kernel = [window.kernel for window in layer.windows]
    w_counts = (layer.out_channels, layer.groups, layer.in_channels, *kernel)

    def element(view: View, indices: Sequence[Any], counts: Sequence[int]) -> Any:
        return read(tensors[view.name], view, indices, counts).astype(wide)

    def total(*at: Any) -> Any:
        n, g, k, *outs = coordinates(layer.y, output.shape, at, y_counts)
        names = (f"tap{d}" for d in range(len(kernel)))
        axes, taps, ins, exist = zip(*map(_terms_of, layer.windows, outs, names), strict=True)
        c = te.reduce_axis((0, layer.in_channels), "c")
        x = guarded([*chain(*exist)], element(layer.x, (n, g, c, *ins), x_counts), wide)
        return te.sum(x * element(layer.w, (k, g, c, *taps), w_counts), axis=[*axes, c])

    sums = te.compute(output.shape, total, f"{output.name}_sums")

    def finished(*at: Any) -> Any:
        n, g, k, *outs = coordinates(layer.y, output.shape, at, y_counts)
        values = {"x": sums[at]}
        if layer.bias:
            values["x"] += element(layer.bias, (k, g), w_counts)
        if layer.residual:
            values["residual"] = element(layer.residual, (n, g, k, *outs), y_counts)
        return layer.epilogue.emit(Maths(), values).astype(output.dtype)

    return te.compute(output.shape, finished, output.name)
