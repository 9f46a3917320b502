"""Normalisation: (x − mean) / √(variance + epsilon), then a weight, a bias and an epilogue."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from tunecli.core.tensors import Tensor
from tunecli.ops.base import Arrays, KeyProblem
from tunecli.ops.fields import FormulaText, Layout, Size, Sizes, Whole, check_formula
from tunecli.ops.formula import Formula, X
from tunecli.ops.formula_doubts import with_doubts
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.shaped import AnyImage, Floating, Shaped
from tunecli.ops.tensor.reduction import checked_axis, combined
from tunecli.ops.variable import FreeImage, FreeTensor

Reader = Callable[..., Expr]  # of a value in TE, at an index of the input


class Norm(Shaped):
    dtype: Floating = Field("float32", description="of every tensor")
    epsilon: float = Field(1e-5, ge=0, description="added to the variance")
    affine: bool = Field(True, description="false leaves out the constants weight and bias")
    epilogue: FormulaText | None = Field(
        None,
        description="a formula of x, the normalised value. It may name residual, a second input, "
        "and slope, a constant shaped like weight",
    )

    @model_validator(mode="after")
    def _settle_epilogue(self) -> Self:
        check_formula("epilogue", self.tail, ("x", "residual", "slope"), self.dtype)
        if "x" not in self.tail.names:
            raise KeyProblem("epilogue", "must use x, the normalised value")
        self._settle(epilogue=None if self.tail == X else self.tail)
        return self

    @property
    def tail(self) -> Formula:
        """From the normalised value `x` to the output."""
        return self.epilogue or X

    def formulas(self) -> list[Formula]:
        return [self.tail]

    def with_epilogue(self, formula: Formula | str) -> Self:
        """The same operator with this `tail` instead of its own."""
        return self.model_validate(self.spelled_out() | {"epilogue": formula})

    @property
    def centred(self) -> bool:
        """Whether the mean is subtracted, and a bias added."""
        return True

    @property
    @abstractmethod
    def parameter_axes(self) -> range:
        """Those of the input along which the constants vary."""

    @abstractmethod
    def _moments(self, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance, in shapes that broadcast to the input's."""

    @abstractmethod
    def _define_moments(self, tensors: dict[str, Any]) -> tuple[Reader, Reader]:
        """The same in TE, as float64."""

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        return tuple(self.input[axis] for axis in self.parameter_axes)

    def _constants(self, *names: str) -> list[Tensor]:
        return [Tensor(name, self.parameter_shape, self.dtype, constant=True) for name in names]

    def inputs(self) -> Sequence[Tensor]:
        found = list(super().inputs())
        if self.affine:
            found += (
                self._constants("weight", "bias") if self.centred else self._constants("weight")
            )
        if "slope" in self.tail.names:
            found += self._constants("slope")
        if "residual" in self.tail.names:
            found.append(Tensor("residual", self.input, self.dtype))
        return found

    def flops(self) -> int:
        return 8 * math.prod(self.input)

    def _spread(self, constant: np.ndarray) -> np.ndarray:
        return constant.reshape(
            constant.shape + (1,) * (len(self.input) - self.parameter_axes.stop)
        )

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        given = {t.name: self._spread(arrays[t.name]) for t in self.inputs() if t.constant}
        mean, variance = self._moments(arrays)
        x = arrays["input"] - mean
        x *= given.get("weight", 1) / np.sqrt(variance + self.epsilon)
        x += given.get("bias", 0)
        return [with_doubts(self.tail, arrays | given | {"x": x}, exact=["residual", "slope"])]

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m, (mean, variance) = Maths(), self._define_moments(tensors)

        def output(*at: Expr) -> Expr:
            own = tuple(at[axis] for axis in self.parameter_axes)
            values = {
                t.name: m.cast(tensors[t.name][own if t.constant else at], self.wide)
                for t in self.inputs()
            }
            x = m.cast(m.cast(values["input"], "float64") - mean(*at), self.wide)
            x /= m.sqrt(m.cast(variance(*at), self.wide) + m.number(self.epsilon, self.wide))
            x = x * values["weight"] if "weight" in values else x
            x = x + values["bias"] if "bias" in values else x
            return m.cast(self.tail.emit(m, values | {"x": x}), self.dtype)

        return [te.compute(self.input, output, "output")]

    def _two_passes(
        self, x: Any, average: Callable[[str, Reader], Reader]
    ) -> tuple[Reader, Reader]:
        m = Maths()

        def value(*at: Expr) -> Expr:
            return m.cast(x[at], "float64")

        def square(*at: Expr) -> Expr:
            return (value(*at) - mean(*at)) * (value(*at) - mean(*at))

        mean = average("sums", value) if self.centred else lambda *_: m.number(0, "float64")
        return mean, average("squares", square)


class ChannelNorm(FreeImage, Norm, AnyImage):
    layout: Layout = Field(description="of the input and the output")
    input: Sizes = Field(description="the input's shape, in the order of layout")

    @property
    def parameter_axes(self) -> range:
        axis = self.layout.index("C")
        return range(axis, axis + 1)

    @property
    def group_size(self) -> int:
        """The channels that share their statistics."""
        return 1

    def _moments(self, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
        x, (_, _, spatial) = arrays["input"], self.parts(range(len(self.input)))

        def average(values: np.ndarray) -> np.ndarray:
            channels = values.mean(spatial, keepdims=True)
            groups = channels.reshape(-1, self.group_size).mean(1)
            return groups.repeat(self.group_size).reshape(channels.shape)

        mean = average(x)
        mean += average(x - mean)  # NumPy adds up such axes one term after another
        return mean, average(np.square(x - mean))

    def _define_moments(self, tensors: dict[str, Any]) -> tuple[Reader, Reader]:
        m, size, (_, _, spatial) = Maths(), self.group_size, self.parts(range(len(self.input)))
        share = m.number(1 / (size * math.prod(self.in_size)), "float64")

        def average(name: str, term: Reader) -> Reader:
            channels = combined(name, term, self.input, spatial, "sum")

            def member(n: Expr, group: Expr, c: Expr) -> Expr:
                return channels(*self.ordered(n, group * size + c, [0] * self.rank))

            shape = self.input[0], self.channels // size, size
            groups = combined(f"group_{name}", member, shape, [2], "sum")
            return lambda *at: groups(at[0], self.parts(at)[1] // size, 0) * share

        return self._two_passes(tensors["input"], average)


class InstanceNorm(ChannelNorm):
    """Normalises each channel of each image. Tensors: `input`, `weight`, `bias`, `output`.

    The constants have one value for each channel. The variance is the biased one, as in PyTorch.
    """

    names = ("instance_norm",)


class GroupNorm(ChannelNorm):
    """Normalises each group of channels of each image. The tensors are instance_norm's."""

    names = ("group_norm",)

    groups: Size = Field(description="must divide the channels")

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.channels % self.groups:
            raise KeyProblem("groups", f"must divide the {self.channels} channels")
        return self

    @property
    def group_size(self) -> int:
        return self.channels // self.groups


class BatchNorm(ChannelNorm):
    """For inference: normalises each channel by a given mean and variance.

    Tensors: `input`; the constants `weight`, `bias`, `mean` and `variance`; `output`.
    """

    names = ("batch_norm",)

    def inputs(self) -> Sequence[Tensor]:
        return [*super().inputs(), *self._constants("mean", "variance")]

    def flops(self) -> int:
        return 4 * math.prod(self.input)

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        arrays = super().test_inputs(rng, signed)
        arrays["variance"][...] = rng.uniform(0.1, 3, self.channels)
        return arrays

    def _moments(self, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
        return self._spread(arrays["mean"]), self._spread(arrays["variance"])

    def _define_moments(self, tensors: dict[str, Any]) -> tuple[Reader, Reader]:
        def reader(name: str) -> Reader:
            return lambda *at: Maths().cast(tensors[name][self.parts(at)[1]], "float64")

        return reader("mean"), reader("variance")


class LayerNorm(FreeTensor, Norm):
    """Normalises along the axes from `axis` to the last, whose shape the constants have.

    Tensors: `input`, `weight`, `bias`, `output`. rms_norm divides by the root of the mean square:
    it subtracts no mean, and has no `bias`.
    """

    names = ("layer_norm", "rms_norm")

    axis: Whole = Field(-1, description="the first axis; a negative one counts from the end")

    @model_validator(mode="after")
    def _settle_axis(self) -> Self:
        self._settle(axis=checked_axis("axis", self.axis, rank := len(self.input)) - rank)
        self.refuse_variable_from(rank + self.axis, "the constants have its size")
        return self

    @property
    def centred(self) -> bool:
        return self.op == "layer_norm"

    @property
    def parameter_axes(self) -> range:
        return range(len(self.input))[self.axis :]

    def _moments(self, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
        x, axes = arrays["input"], tuple(self.parameter_axes)
        mean = x.mean(axes, keepdims=True) if self.centred else np.zeros(())
        return mean, np.square(x - mean).mean(axes, keepdims=True)

    def _define_moments(self, tensors: dict[str, Any]) -> tuple[Reader, Reader]:
        share = Maths().number(1 / math.prod(self.parameter_shape), "float64")

        def average(name: str, term: Reader) -> Reader:
            total = combined(name, term, self.input, self.parameter_axes, "sum")
            return lambda *at: total(*at) * share

        return self._two_passes(tensors["input"], average)
