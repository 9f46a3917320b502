"""The gradients of a convolution, described by its forward keys."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from tunecli.core.tensors import Tensor
from tunecli.ops.base import Arrays
from tunecli.ops.conv.definition import coordinates, guarded, input_of, read
from tunecli.ops.conv.layer import Layer, image_view
from tunecli.ops.conv.reference import channels_last, convolve, grouped_weight, in_layout, meetings
from tunecli.ops.conv.shape import Grouped
from tunecli.ops.conv.weighted import Weighted


def _forward(conv: Grouped, x: Tensor, weight: Tensor, y: Tensor) -> Layer:
    return Layer(
        conv.input[0],
        conv.groups,
        conv.channels // conv.groups,
        conv.out_channels // conv.groups,
        conv.windows,
        image_view(x, conv.layout, conv.groups),
        conv.weight_view(weight),
        image_view(y, conv.layout, conv.groups),
    )


class BackwardData(Weighted, Grouped):
    """The gradient of a convolution's input, from its output's gradient and its weight."""

    names = ("conv1d_backward_data", "conv2d_backward_data", "conv3d_backward_data")

    def inputs(self) -> Sequence[Tensor]:
        return [
            Tensor("grad_output", self.out_shape, self.dtype),
            Tensor("weight", self.weight_shape, str(self.weight_dtype), self.constant_weights),
        ]

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("grad_input", self.input, str(self.out_dtype))]

    def lowered(self) -> tuple[Layer, ...]:
        """The forward layer, transposed."""
        grad, weight = self.inputs()
        f = _forward(self, self.outputs()[0], weight, grad)
        windows = tuple(replace(w, size=w.out, out=w.size, transposed=True) for w in f.windows)
        w = replace(f.w, outer=f.w.channel, channel=f.w.outer)
        layer = Layer(f.batch, f.groups, f.out_channels, f.in_channels, windows, f.y, w, f.x)
        return (replace(layer, constant_weights=self.constant_weights),)

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        grad = channels_last(arrays["grad_output"], self.layout)
        weight = grouped_weight(self, arrays["weight"]).swapaxes(-1, -2)
        return [in_layout(convolve(self.lowered()[0].windows, grad, weight), self.layout)]


class BackwardWeight(Grouped):
    """The gradient of a convolution's weight, from its input and its output's gradient."""

    names = ("conv1d_backward_weight", "conv2d_backward_weight", "conv3d_backward_weight")

    def inputs(self) -> Sequence[Tensor]:
        return [
            Tensor("input", self.input, self.dtype),
            Tensor("grad_output", self.out_shape, self.dtype),
        ]

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("grad_weight", self.weight_shape, str(self.out_dtype))]

    def forward(self) -> Layer:
        """The forward layer, with the gradients in the places of its weight and output."""
        x, grad = self.inputs()
        return _forward(self, x, self.outputs()[0], grad)

    def flops(self) -> int:
        return self.forward().flops

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        x, grad = (channels_last(arrays[t.name], self.layout) for t in self.inputs())
        cin, cout = self.channels // self.groups, self.out_channels // self.groups
        sums = np.zeros((*self.kernel, self.groups, cout, cin))
        for tap, outs, ins in meetings(self.windows, [np.arange(n) for n in grad.shape[:-1]]):
            left = grad[outs].astype(np.float64).reshape(-1, self.groups, cout).transpose(1, 2, 0)
            sums[tap] = left @ x[ins].reshape(-1, self.groups, cin).swapaxes(0, 1)
        order = [(self.letters + "OI").index(letter) for letter in str(self.weight_layout)]
        return [sums.reshape(*self.kernel, -1, cin).transpose(order)]

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        f, (result,) = self.forward(), self.outputs()
        x_counts = (f.batch, f.groups, f.in_channels, *f.in_size)
        y_counts = (f.batch, f.groups, f.out_channels, *f.out_size)
        w_counts = (f.out_channels, f.groups, f.in_channels, *self.kernel)
        # One sum runs over the whole batch and image: too long for float32 to add up in order.
        wide = "int32" if f.sum_dtype == "int32" else "float64"

        def total(*at: Any) -> Any:
            k, g, c, *taps = coordinates(f.w, result.shape, at, w_counts)
            n, *outs = axes = [te.reduce_axis((0, extent)) for extent in (f.batch, *f.out_size)]
            ins, inside = zip(*map(input_of, f.windows, outs, taps), strict=True)
            x = read(tensors[f.x.name], f.x, (n, g, c, *ins), x_counts).astype(wide)
            grad = read(tensors[f.y.name], f.y, (n, g, k, *outs), y_counts).astype(wide)
            return te.sum(guarded([*chain(*inside)], x, wide) * grad, axis=axes)

        sums = te.compute(result.shape, total, "sums")
        return [te.compute(result.shape, lambda *at: sums[at].astype(result.dtype), result.name)]
