"""Convolution whose taps move by learned offsets."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from tunecli.core.tensors import Tensor
from tunecli.ops.base import Arrays, KeyProblem, random_array
from tunecli.ops.conv.layer import sum_dtype
from tunecli.ops.conv.reference import channels_last, grouped_weight, in_layout
from tunecli.ops.conv.shape import Grouped
from tunecli.ops.fields import Size
from tunecli.ops.maths import Expr, Maths, unravel
from tunecli.ops.sampling.interpolation import FAR, Interpolator, Tap
from tunecli.ops.sampling.interpolation_reference import bounded, sample
from tunecli.ops.sampling.points import Operand, Points, Sample, define_sampler
from tunecli.ops.shaped import Floating


class DeformableConv(Points, Grouped):
    """torchvision's deform_conv2d. Tensors: `input`, `offset`, `mask`, `weight`, `bias`, `output`.

    Each tap is a bilinear sample at its place plus an offset, zero outside the image. `offset`
    and `mask` have the output's layout and size. Their channels run over the offset groups, then
    the taps and, in `offset`, then (y, x). A NaN offset counts as outside.
    """

    names = ("deformable_conv2d",)

    dtype: Floating = Field("float32", description="of the input, the offsets and the mask")
    offset_groups: Size = Field(1, description="sets of input channels with offsets of their own")
    mask: bool = Field(False, description="multiplies each sample by a value from a tensor")
    bias: bool = Field(False, description="adds one value per output channel")
    constant_weights: bool = Field(True, description="false: weight and bias come with each call")

    @model_validator(mode="after")
    def _check_offset_groups(self) -> Self:
        if self.channels % self.offset_groups:
            raise KeyProblem(
                "offset_groups", f"use a divisor of the {self.channels} input channels"
            )
        return self

    @property
    def wide(self) -> str:
        return sum_dtype(self.dtype)

    @property
    def out_size(self) -> tuple[int, ...]:
        return self.parts(self.out_shape)[2]

    @property
    def taps(self) -> int:
        return 2

    @property
    def points(self) -> int:
        return self.offset_groups * math.prod(self.kernel)

    @property
    def terms(self) -> int:
        return self.channels // self.groups * math.prod(self.kernel)

    def inputs(self) -> Sequence[Tensor]:
        def per_point(name: str, count: int) -> Tensor:
            shape = self.ordered(self.input[0], count * self.points, self.out_size)
            return Tensor(name, shape, self.dtype)

        fixed = self.constant_weights
        return [
            Tensor("input", self.input, self.dtype),
            per_point("offset", 2),
            *([per_point("mask", 1)] if self.mask else []),
            Tensor("weight", self.weight_shape, self.dtype, fixed),
            *(
                [Tensor("bias", (self.out_channels,), str(self.out_dtype), fixed)]
                if self.bias
                else []
            ),
        ]

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("output", self.out_shape, str(self.out_dtype))]

    def flops(self) -> int:
        samples = self.input[0] * self.channels * math.prod(self.kernel + self.out_size)
        return 2 * self.terms * math.prod(self.out_shape) + 8 * samples

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        """Offsets of a few pixels, and a few far outside."""
        scales = {"weight": self.terms**-0.5, "offset": 1.5, "mask": 12**-0.5}
        unsigned = ("mask",) if signed else ("mask", "input")
        arrays = {
            t.name: random_array(rng, t, t.name not in unsigned, scales.get(t.name, 1))
            for t in self.inputs()
        }
        arrays["offset"].flat[5::97] *= 1000
        return arrays

    def operands(self, outer: Expr, point: Expr) -> Sequence[Operand]:
        positions = math.prod(self.out_size)

        def channel(name: str, index: Expr, count: int) -> Operand:
            step, stride = (1, count) if self.channels_last else (positions, 1)
            return Operand(name, outer * (count * positions) + index * step, stride)

        offsets = [channel("offset", point * 2 + d, 2 * self.points) for d in (0, 1)]
        return offsets + ([channel("mask", point, self.points)] if self.mask else [])

    def locate(
        self, m: Maths, values: Sequence[Expr], outer: Expr, point: Expr, at: Sequence[Expr]
    ) -> Sample:
        axes, inside = [], []
        for d, (w, tap) in enumerate(zip(self.windows, unravel(point, self.kernel), strict=True)):
            place = m.cast(at[d], "float64") * w.stride + m.cast(
                tap * w.dilation - w.before, "float64"
            )
            x = m.clamp(place + values[d], -FAR, FAR)
            taps, counts = Interpolator("linear", self.wide, zeros=True).taps(m, x, w.size)
            axes.append(taps)
            inside.append(counts)
        if self.mask:
            axes[0] = [Tap(tap.index, tap.weight * m.cast(values[2], self.wide)) for tap in axes[0]]
        return Sample(outer, axes, m.all(*inside))

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m, interpolate = Maths(), define_sampler(self, tensors)
        taps, per_group = math.prod(self.kernel), self.channels // self.groups

        def column(tap: Expr, *at: Expr) -> Expr:
            n, channel, pixel = self.parts(at)
            group = channel // (self.channels // self.offset_groups)
            return interpolate(n, group * taps + tap, channel, pixel)

        shape = self.ordered(self.input[0], self.channels, self.out_size)
        columns = te.compute((taps, *shape), column, "columns")

        def total(*at: Expr) -> Expr:
            n, k, pixel = self.parts(at)
            h, w, c = axes = [te.reduce_axis((0, extent)) for extent in (*self.kernel, per_group)]
            channel = k // (self.out_channels // self.groups) * per_group + c
            index = {"H": h, "W": w, "I": c, "O": k}
            weight = tensors["weight"][tuple(index[letter] for letter in str(self.weight_layout))]
            x = columns[(h * self.kernel[1] + w, *self.ordered(n, channel, pixel))]
            return te.sum(x * m.cast(weight, self.wide), axis=axes)

        sums = te.compute(self.out_shape, total, "sums")

        def finished(*at: Expr) -> Expr:
            bias = m.cast(tensors["bias"][self.parts(at)[1]], self.wide) if self.bias else 0
            return m.cast(sums[at] + bias, str(self.out_dtype))

        return [te.compute(self.out_shape, finished, "output")]

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        images, offsets = (channels_last(arrays[name], self.layout) for name in ("input", "offset"))
        by_tap = (*offsets.shape[:-1], self.offset_groups, *self.kernel)
        offsets = offsets.reshape(*by_tap, 2)
        mask = channels_last(arrays["mask"], self.layout) if self.mask else np.ones(by_tap)
        weight = grouped_weight(self, arrays["weight"])
        batch, *outs = np.indices(by_tap[:3], sparse=True)
        total = np.zeros((self.groups, math.prod(by_tap[:3]), weight.shape[-1]))
        for tap in np.ndindex(*self.kernel):
            parts = []
            for group, part in enumerate(np.split(images, self.offset_groups, -1)):
                moves = offsets[..., group, tap[0], tap[1], :]
                places = [
                    bounded(o * w.stride + t * w.dilation - w.before + moves[..., d])
                    for d, (o, w, t) in enumerate(zip(outs, self.windows, tap, strict=True))
                ]
                factor = mask.reshape(by_tap)[..., group, *tap, None]
                parts.append(sample(part, batch, places, "linear") * factor)
            column = np.concatenate(parts, -1).reshape(total.shape[1], self.groups, -1)
            total += column.swapaxes(0, 1) @ weight[tap]
        out = total.swapaxes(0, 1).reshape(*by_tap[:3], -1) + arrays.get("bias", 0)
        return [in_layout(out, self.layout)]
