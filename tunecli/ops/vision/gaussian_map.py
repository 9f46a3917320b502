"""A density map from annotated points."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from tunecli.core.tensors import Tensor, numpy_dtype
from tunecli.ops.base import Arrays, Op
from tunecli.ops.conv.layer import sum_dtype
from tunecli.ops.fields import Size, Sizes, per_axis
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.shaped import Floating


class GaussianMap(Op):
    """The sum of normalised 2-D Gaussians on a grid. Tensors: `input`, `output` ([height, width]).

    Each row (x, y, σ) of `input` adds exp(−d² / 2σ²) / 2πσ² at a distance d from its centre. A row
    is left out unless 0 ≤ x < width, 0 ≤ y < height and σ > 0. A kernel may drop the tail beyond
    8.3σ, which is under 10⁻¹⁴ of the peak.
    """

    names = ("gaussian_map",)

    points: Size = Field(description="the rows of the input")
    size: Sizes = Field(description="the grid's height and width")
    dtype: Floating = Field("float32", description="of the input and the output")

    @model_validator(mode="after")
    def _settle_size(self) -> Self:
        self._settle(size=per_axis("size", self.size, 2))
        return self

    @property
    def wide(self) -> str:
        return sum_dtype(self.dtype)

    def inputs(self) -> Sequence[Tensor]:
        return [Tensor("input", (self.points, 3), self.dtype)]

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("output", self.size, self.dtype)]

    def flops(self) -> int:
        return 2 * self.points * math.prod(self.size)

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        rows = rng.uniform((-0.1, -0.1, 1), (1.1, 1.1, 6), (self.points, 3))
        rows[0, :2], rows[2::16, 2] = 0.4, 0
        return {"input": (rows * (*self.size[::-1], 1)).astype(numpy_dtype(self.dtype))}

    def counts(self, m: Maths, x: Expr, y: Expr, sigma: Expr) -> Expr:
        return m.all(m.within(x, self.size[1]), m.within(y, self.size[0]), sigma > 0)

    def density(self, m: Maths, distance: Expr, sigma: Expr) -> Expr:
        """Of a 1-D Gaussian."""
        inverse = m.let(1 / sigma)
        sigmas, peak = m.let(distance * inverse), inverse * m.number((2 * math.pi) ** -0.5, sigma)
        return m.exp2(sigmas * sigmas * m.number(-0.5 / math.log(2), sigma)) * peak

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        """A Gaussian is a column times a row, so the map is a product of two matrices."""
        from tvm import te

        m, wide = Maths(), self.wide

        def profile(axis: int) -> Any:
            def value(point: Expr, at: Expr) -> Expr:
                x, y, sigma = (m.cast(tensors["input"][point, n], wide) for n in range(3))
                density = self.density(m, m.cast(at, wide) - (y, x)[axis], sigma)
                return m.select(self.counts(m, x, y, sigma), density, 0)

            return te.compute((self.points, self.size[axis]), value, f"profile{axis}")

        down, across, point = profile(0), profile(1), te.reduce_axis((0, self.points))
        sums = te.compute(self.size, lambda y, x: te.sum(down[point, y] * across[point, x], point))
        return [te.compute(self.size, lambda y, x: m.cast(sums[y, x], self.dtype), "output")]

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        (x, y, sigma), (height, width) = arrays["input"].T, self.size
        kept = (x >= 0) & (x < width) & (y >= 0) & (y < height) & (sigma > 0)
        x, y, variance = x[kept], y[kept], sigma[kept] ** 2
        down = np.exp(-((np.arange(height)[:, None] - y) ** 2) / (2 * variance))
        across = np.exp(-((np.arange(width)[:, None] - x) ** 2) / (2 * variance))
        return [down / (2 * np.pi * variance) @ across.T]
