"""Sampling an image at the points of a grid."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from tunecli.core.tensors import Tensor, numpy_dtype
from tunecli.ops.base import Arrays, KeyProblem
from tunecli.ops.conv.reference import channels_last, in_layout
from tunecli.ops.fields import Sizes, choice, per_axis
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.sampling.interpolation import FAR, TAPS, Interpolator, Method
from tunecli.ops.sampling.interpolation_reference import bounded, clip_pixels, sample
from tunecli.ops.sampling.points import Operand, Points, Sample, define_points
from tunecli.ops.shaped import Floating, Image

_Padding = Literal["zeros", "border", "reflection"]


class GridSample(Points, Image):
    """PyTorch's grid_sample and ONNX's GridSample. Tensors: `input`, `grid`, `output`.

    In either layout `grid` is [batch, size…, 2 or 3] and holds (x, y) or (x, y, z), with the input
    between -1 and 1. Nearest finds its pixel in float32, with ties to even. A NaN counts as far
    below -1. Unsupported from ONNX: `cubic` in 3-D.
    """

    names = ("grid_sample2d", "grid_sample3d")

    dtype: Floating = Field("float32", description="of the input, the grid and the output")
    size: Sizes | None = Field(None, description="the grid's spatial size; default: the input's")
    method: Method = Field("linear", description="cubic in 2-D only")
    padding_mode: Annotated[_Padding, choice(_Padding)] = Field(
        "zeros", description="what lies outside the input"
    )
    align_corners: bool = Field(
        False, description="-1 and 1 are the centres of the corner pixels, not their outer edges"
    )

    @model_validator(mode="after")
    def _settle_size(self) -> Self:
        self._settle(size=per_axis("size", self.out_size, self.rank))
        if self.method == "cubic" and self.rank == 3:
            raise KeyProblem("method", "cubic is for 2-D only; use linear or nearest")
        return self

    @property
    def out_size(self) -> tuple[int, ...]:
        return self.in_size if self.size is None else self.size

    @property
    def taps(self) -> int:
        return TAPS[self.method]

    def inputs(self) -> Sequence[Tensor]:
        grid = Tensor("grid", (self.input[0], *self.out_size, self.rank), self.dtype)
        return [*super().inputs(), grid]

    def flops(self) -> int:
        return 2 * self.taps**self.rank * math.prod(self.out_shape)

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        """A smooth warp that leaves the image, with a few points anywhere, some of them on ties."""
        shape = self.inputs()[1].shape
        lines = np.meshgrid(*(np.linspace(-1, 1, n) for n in self.out_size), indexing="ij")
        warp = np.eye(self.rank) + rng.normal(0, 0.1, (shape[0], self.rank, self.rank))
        grid = np.stack(lines[::-1], -1).reshape(-1, self.rank) @ warp
        grid += rng.uniform(-1, 1, grid.shape) / self.in_size[::-1]
        strays = rng.integers(grid.size, size=grid.size // 100 + 2)
        grid.flat[strays] = rng.integers(-28, 29, strays.size) / 8
        stored = grid.reshape(shape).astype(numpy_dtype(self.dtype))
        return super().test_inputs(rng, signed) | {"grid": stored}

    def operands(self, outer: Expr, point: Expr) -> Sequence[Operand]:
        start = outer * (math.prod(self.out_size) * self.rank)
        return [Operand("grid", start + d, self.rank) for d in reversed(range(self.rank))]

    def locate(
        self, m: Maths, values: Sequence[Expr], outer: Expr, point: Expr, at: Sequence[Expr]
    ) -> Sample:
        axes = [self._taps(m, *pair) for pair in zip(values, self.in_size, strict=True)]
        return Sample(outer, [taps for taps, _ in axes], m.all(*(inside for _, inside in axes)))

    def _taps(self, m: Maths, value: Expr, size: int) -> tuple[Any, Expr]:
        span, edge = (size - 1, 0) if self.align_corners else (size, 0.5)
        if self.method == "nearest":  # it jumps, so it rounds at each step that PyTorch rounds at
            x = m.stepped(m.stepped(value + 1, self.wide) * m.number(span / 2, value), self.wide)
            x = m.cast(x - edge, self.wide)
        else:
            x = (value + 1) * m.number(span / 2, value) - edge
        x = m.clamp(x, -FAR, FAR)

        def reflected(x: Expr) -> Expr:
            if span == 0:
                return m.clamp(x, 0, 0)
            x = m.let(m.cast(x, "float64") + edge)
            nearest_mirror = m.rounded(x * m.number(0.5 / span, x), "round") * (2 * span)
            return m.clamp(m.tirx.abs(x - nearest_mirror) - edge, 0, size - 1)

        rule = Interpolator(self.method, self.wide, zeros=self.padding_mode == "zeros")
        fold = reflected if self.padding_mode == "reflection" else None
        if self.method == "cubic" or rule.zeros or (self.method == "nearest" and not fold):
            return rule.taps(m, x, size, fold)
        return rule.taps(m, fold(x) if fold else m.clamp(x, 0, size - 1), size)

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        return define_points(self, tensors)

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        fold = {"border": clip_pixels, "reflection": self._mirror}.get(self.padding_mode)
        coordinates = []
        for g, size in zip(np.moveaxis(arrays["grid"], -1, 0)[::-1], self.in_size, strict=True):
            g = g.astype(self.wide) if self.method == "nearest" else g
            x = (g + 1) / 2 * (size - 1) if self.align_corners else ((g + 1) * size - 1) / 2
            x = bounded(x.astype(np.float64))
            coordinates.append(fold(x, size) if fold and self.method != "cubic" else x)
        batch = np.arange(self.input[0]).reshape(-1, *[1] * self.rank)
        images = channels_last(arrays["input"], self.layout)
        return [in_layout(sample(images, batch, coordinates, self.method, fold), self.layout)]

    def _mirror(self, x: np.ndarray, size: int) -> np.ndarray:
        low, high = (0, size - 1) if self.align_corners else (-0.5, size - 0.5)
        flips, rest = np.divmod(np.abs(x - low), high - low or 1)
        return clip_pixels(np.where(flips % 2 == 0, low + rest, high - rest), size)
