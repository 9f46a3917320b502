"""The matrix product, which templates see as a pointwise convolution."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from tunecli.core.sizes import Extent
from tunecli.core.tensors import Tensor
from tunecli.ops.base import Arrays
from tunecli.ops.conv.layer import Layer, View, Window
from tunecli.ops.conv.weighted import Finished
from tunecli.ops.fields import Size
from tunecli.ops.variable import Axes, Freeable


class Matmul(Freeable, Finished):
    """input [m, k] times weight [k, n]. With constant weights it is a dense layer."""

    names = ("matmul",)

    m: Size = Field(description="rows of the result")
    n: Size = Field(description="columns of the result")
    k: Size = Field(description="length of each sum")
    batch: Size | None = Field(None, description="a leading axis of input, weight and output")
    transpose_a: bool = Field(False, description="the input is [k, m]")
    transpose_b: bool = Field(False, description="the weight is [n, k]")
    variable: Axes | None = Field(None, description="[M] lets the rows differ from call to call")

    @model_validator(mode="after")
    def _settle_variable(self) -> Self:
        self._settle_letters("M")
        return self

    def tuned_sizes(self) -> dict[str, int]:
        return {"M": self.m} if self.variable else {}

    def keys_at(self, sizes: Mapping[str, Extent]) -> dict[str, Any]:
        return {"m": sizes.get("M", self.m)}

    def _shape(self, rows: int, columns: int, transposed: bool = False) -> tuple[int, ...]:
        matrix = (columns, rows) if transposed else (rows, columns)
        return (self.batch, *matrix) if self.batch else matrix

    def inputs(self) -> Sequence[Tensor]:
        a = self._shape(self.m, self.k, self.transpose_a)
        return self._tensors(a, self._shape(self.k, self.n, self.transpose_b), self.n)

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("output", self._shape(self.m, self.n), str(self.out_dtype))]

    def lowered(self) -> tuple[Layer, ...]:
        """Each matrix of the batch is a group, since each has its own weights."""
        m, n, k, out_dtype = self.m, self.n, self.k, str(self.out_dtype)
        x_row, x_k = (1, m) if self.transpose_a else (k, 1)
        w_k, w_column = (1, k) if self.transpose_b else (n, 1)

        def result(name: str) -> View:
            return View(name, out_dtype, 0, m * n, 1, (n,))

        layer = Layer(
            1,
            self.batch or 1,
            k,
            n,
            (Window(m, m),),
            View("input", self.dtype, 0, m * k, x_k, (x_row,)),
            View("weight", str(self.weight_dtype), w_column, k * n, w_k, (0,)),
            result("output"),
            View("bias", out_dtype, 1, 0) if self.bias else None,
            result("residual") if self.takes_residual else None,
            self.tail,
            self.constant_weights,
        )
        return (layer,)

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        a, b = (arrays[name].astype(np.float64) for name in ("input", "weight"))
        sums = (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)
        return [self._finish(sums, arrays.get("bias"), arrays.get("residual"))]
