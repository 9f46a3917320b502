"""Convolution in one to three dimensions: plain, transposed and depthwise."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from tunecli.core.tensors import Tensor
from tunecli.ops.base import Arrays, KeyProblem, Picks
from tunecli.ops.conv.layer import Layer, View, image_view
from tunecli.ops.conv.reference import (
    channels_last,
    convolve,
    grouped_weight,
    in_layout,
    pick_outputs,
)
from tunecli.ops.conv.shape import ConvShape, Grouped
from tunecli.ops.conv.weighted import Finished
from tunecli.ops.fields import Naturals, Size, per_axis
from tunecli.ops.variable import FreeImage


class AnyConv(FreeImage, Finished, ConvShape):
    def check_padding_mode(self) -> None:
        if not self.transposed:
            self.refuse_same_padding(self.letters, self.stride)

    def inputs(self) -> Sequence[Tensor]:
        return self._tensors(self.input, self.weight_shape, self.grouping()[1])

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("output", self.out_shape, str(self.out_dtype))]

    def lowered(self) -> tuple[Layer, ...]:
        groups, out_channels = self.grouping()
        tensors = {tensor.name: tensor for tensor in (*self.inputs(), *self.outputs())}

        def image(name: str) -> View:
            return image_view(tensors[name], self.layout, groups)

        bias = View("bias", str(self.out_dtype), 1, out_channels // groups)
        layer = Layer(
            self.input[0],
            groups,
            self.channels // groups,
            out_channels // groups,
            self.windows,
            image("input"),
            self.weight_view(tensors["weight"]),
            image("output"),
            bias if self.bias else None,
            image("residual") if self.takes_residual else None,
            self.tail,
            self.constant_weights,
        )
        return (layer,)

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        return [self._reference_at(arrays, None)]

    def sample_reference(
        self, arrays: Arrays, rng: np.random.Generator, flops: float
    ) -> tuple[Picks, np.ndarray]:
        extents = (self.input[0], *(window.out for window in self.windows))
        picks = pick_outputs(extents, flops / self.flops(), rng)
        values = self._reference_at(arrays, picks)
        picks.insert(self.layout.index("C"), np.arange(self.grouping()[1]))
        return picks, values

    def _reference_at(self, arrays: Arrays, picks: Picks | None) -> np.ndarray:
        x = channels_last(arrays["input"], self.layout)
        sums = convolve(self.windows, x, grouped_weight(self, arrays["weight"]), picks)
        residual = None
        if self.takes_residual:
            residual = channels_last(arrays["residual"], self.layout)
            residual = residual[np.ix_(*picks)] if picks else residual
        return in_layout(self._finish(sums, arrays.get("bias"), residual), self.layout)


class Conv(AnyConv, Grouped):
    """Convolution, as in PyTorch and ONNX."""

    names = ("conv1d", "conv2d", "conv3d")


class ConvTranspose(AnyConv, Grouped):
    """Transposed convolution, as in PyTorch and ONNX."""

    names = ("conv1d_transpose", "conv2d_transpose", "conv3d_transpose")

    output_padding: Naturals = Field((0,), description="extra outputs at the end of each axis")

    @property
    def transposed(self) -> bool:
        return True

    def extra_outputs(self) -> tuple[int, ...]:
        return per_axis("output_padding", self.output_padding, self.rank)

    @model_validator(mode="after")
    def _settle_output_padding(self) -> Self:
        self._settle(output_padding=self.extra_outputs())
        for extra, window in zip(self.output_padding, self.windows, strict=True):
            if extra >= max(window.stride, window.dilation):
                raise KeyProblem("output_padding", "must be less than the stride or the dilation")
        return self


class DepthwiseConv(AnyConv):
    """Convolution of each channel alone. Channel c gives output channels c·M to c·M + M − 1."""

    names = ("depthwise_conv2d", "depthwise_conv3d")

    multiplier: Size = Field(1, description="M, the output channels per input channel")

    def grouping(self) -> tuple[int, int]:
        return self.channels, self.channels * self.multiplier

    def default_weight_layout(self) -> str:
        return self.letters + "CM" if self.layout.endswith("C") else "CM" + self.letters

    def weight_channels(self) -> dict[str, int]:
        return {"C": self.channels, "M": self.multiplier}
