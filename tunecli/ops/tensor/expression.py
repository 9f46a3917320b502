"""Any formula of up to eight tensors, element by element."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from tunecli.core.sizes import Extent
from tunecli.core.tensors import is_integer, numpy_dtype
from tunecli.ops.base import Arrays, KeyProblem, random_array
from tunecli.ops.fields import FormulaText, check_formula
from tunecli.ops.formula import Formula
from tunecli.ops.formula_doubts import FRAGILE, with_doubts
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.tensor.several import Several, Shapes
from tunecli.ops.variable import axis_name

MAX_INPUTS = 8


class Expression(Several):
    """A formula of each element, with inputs broadcast as in NumPy.

    Tensors: `x0`, `x1` and so on, `output`. Along a `variable` axis, the inputs that have the
    output's size there take each call's, and the others are broadcast. So tune for a size above 1.
    """

    names = ("elementwise",)

    shapes: Shapes = Field(
        alias="inputs", min_length=1, max_length=MAX_INPUTS, description="1 to 8 shapes"
    )
    expression: FormulaText = Field(description="a formula of x0, x1 and so on")

    @model_validator(mode="after")
    def _check_expression(self) -> Self:
        for back, sizes in enumerate(self._sizes_from_last(), 1):
            if len(different := sorted(set(sizes) - {1})) > 1:
                raise KeyProblem(
                    "inputs",
                    f"axis -{back} has the sizes {different[0]} and {different[1]}; counted from "
                    "the last axis, sizes must be equal or 1",
                )
        check_formula("expression", self.expression, [t.name for t in self.inputs()], self.dtype)
        return self

    def _sizes_from_last(self) -> list[tuple[int, ...]]:
        return list(zip_longest(*(shape[::-1] for shape in self.shapes), fillvalue=1))

    @cached_property
    def out_shape(self) -> tuple[int, ...]:
        return tuple(
            next((size for size in sizes if size != 1), 1)
            for sizes in reversed(self._sizes_from_last())
        )

    def tuned_sizes(self) -> dict[str, int]:
        return {axis_name(axis): self.out_shape[int(axis)] for axis in self.variable or ()}

    def keys_at(self, sizes: Mapping[str, Extent]) -> dict[str, Any]:
        def resized(shape: tuple[int, ...]) -> tuple[Extent, ...]:
            axes = enumerate(shape, len(self.out_shape) - len(shape))
            return tuple(
                sizes.get(axis_name(d), n) if n == self.out_shape[d] else n for d, n in axes
            )

        return {"shapes": tuple(map(resized, self.shapes))}

    def formulas(self) -> list[Formula]:
        return [self.expression]

    def flops(self) -> int:
        return max(1, self.expression.cost) * self.outputs()[0].size

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        """Values under a logarithm, a root or a division keep away from 0, and perhaps above it."""
        arrays = {t.name: random_array(rng, t, signed or t.name != "x0") for t in self.inputs()}
        if is_integer(self.dtype):
            return arrays
        trial = {name: rng.uniform(-2, 2, 64) for name in arrays}
        for part in self.expression.parts:
            if part.kind not in ("log", "sqrt", "pow", "/"):
                continue
            positive = np.isnan(part.evaluate(trial)).any()
            for name in part.args[FRAGILE[part.kind]].names:
                x = arrays[name].astype(self.wide)
                size = np.maximum(np.abs(x), 0.25 + np.abs(x) / 2)
                arrays[name] = (size if positive else np.copysign(size, x)).astype(
                    numpy_dtype(self.dtype)
                )
                trial[name] = np.abs(trial[name]) if positive else trial[name]
        return arrays

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        if is_integer(self.dtype):
            values = self.expression.evaluate({k: a.astype(np.int32) for k, a in arrays.items()})
        else:
            values = with_doubts(self.expression, arrays, exact=arrays)
        # An input that the formula does not name still shapes the output.
        if values.shape != self.out_shape:
            return [values + np.zeros(self.out_shape, values.dtype)]
        return [values]

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m = Maths()

        def value(*at: Expr) -> Expr:
            values = {}
            for t in self.inputs():
                own = zip(at[-len(t.shape) :], t.shape, strict=True)
                element = tensors[t.name][tuple(i if size > 1 else 0 for i, size in own)]
                values[t.name] = m.cast(element.asobject(), self.wide)
            return m.cast(self.expression.emit(m, values), self.dtype)

        return [te.compute(self.out_shape, value, "output")]
