"""What convolutions and matrix products share: weights, a bias and an epilogue."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from tunecli.core.tensors import Tensor, is_integer
from tunecli.ops.base import Arrays, KeyProblem, random_array
from tunecli.ops.conv.activations import DEFAULT_SLOPE, RESIDUAL, Activation, formula_of, keys_of
from tunecli.ops.conv.definition import define_layer
from tunecli.ops.conv.layer import LayeredOp
from tunecli.ops.conv.shape import Typed
from tunecli.ops.fields import FormulaText, check_formula
from tunecli.ops.formula import Formula, X
from tunecli.ops.formula_doubts import with_doubts


class Weighted(Typed, LayeredOp):
    constant_weights: bool = Field(
        True, description="true: packed once, at bind. false: packed inside the kernel"
    )

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        return [define_layer(self.lowered()[0], tensors, self.outputs()[0])]

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        """Weights are scaled as a network's are, so that no activation saturates."""
        scales = {x.w.name: (x.taps * x.in_channels) ** -0.5 for x in self.lowered()}
        return {
            tensor.name: random_array(rng, tensor, signed or index > 0, scales.get(tensor.name, 1))
            for index, tensor in enumerate(self.inputs())
        }

    def default_tolerance(self) -> float:
        # Dot-product and tensor-core instructions round their float32 sums less carefully.
        narrow = self.dtype in ("float16", "bfloat16")
        return max(super().default_tolerance(), 1e-4 * narrow)


class Finished(Weighted):
    """A weighted operator whose sums get a bias, and then pass through an epilogue."""

    bias: bool = Field(False, description="adds one value per output channel")
    residual: bool = Field(False, description="adds a second input, after the bias")
    activation: Activation = Field("none", description="applied last")
    negative_slope: float = Field(DEFAULT_SLOPE, description="of leaky_relu")
    epilogue: FormulaText | None = Field(
        None,
        description="in place of activation and residual: a formula of x, the sum with its bias, "
        "and perhaps of a second input, residual",
    )

    @model_validator(mode="after")
    def _settle_epilogue(self) -> Self:
        if is_integer(self.dtype) and self.activation not in ("none", "relu", "relu6"):
            raise KeyProblem("activation", "integer results take only relu or relu6")
        if self.negative_slope != DEFAULT_SLOPE and self.activation != "leaky_relu":
            raise KeyProblem("negative_slope", "has no effect; set activation: leaky_relu")
        if self.epilogue is None:
            return self
        if self.residual or self.activation != "none":
            key = "residual" if self.residual else "activation"
            raise KeyProblem("epilogue", f"excludes the key {key}; say all of it in the formula")
        check_formula("epilogue", self.epilogue, ("x", "residual"), self.dtype)
        if "x" not in self.epilogue.names:
            raise KeyProblem("epilogue", "must use x, the sum with its bias")
        epilogue = self.epilogue.replaced(RESIDUAL + X, X + RESIDUAL)
        keys = keys_of(epilogue)
        self._settle(**keys or {}, epilogue=None if keys else epilogue)
        return self

    @cached_property
    def tail(self) -> Formula:
        """All that follows the bias, whichever keys say it: `x` if nothing does."""
        return self.epilogue or formula_of(self.activation, self.negative_slope, self.residual)

    @property
    def takes_residual(self) -> bool:
        return "residual" in self.tail.names

    def with_epilogue(self, formula: Formula | str) -> Self:
        """The same operator with this in place of its `tail`."""
        keys = self.model_dump(exclude={"residual", "activation", "negative_slope"})
        return self.model_validate(keys | {"epilogue": formula})

    def _tensors(
        self, x: tuple[int, ...], weight: tuple[int, ...], out_channels: int
    ) -> list[Tensor]:
        (y,) = self.outputs()
        found = [
            Tensor("input", x, self.dtype),
            Tensor("weight", weight, str(self.weight_dtype), self.constant_weights),
        ]
        if self.bias:
            found.append(Tensor("bias", (out_channels,), y.dtype, self.constant_weights))
        return found + ([Tensor("residual", y.shape, y.dtype)] if self.takes_residual else [])

    def _finish(self, sums: np.ndarray, bias: Any, residual: Any) -> np.ndarray:
        """With the channels last."""
        if bias is not None:
            sums += bias.astype(np.float64)
        arrays = {"x": sums} if residual is None else {"x": sums, "residual": residual}
        if is_integer(self.dtype):  # they wrap, as in the hardware
            whole = {name: a.astype(np.int64).astype(np.int32) for name, a in arrays.items()}
            return self.tail.evaluate(whole)
        wide = {name: a.astype(np.float64, copy=False) for name, a in arrays.items()}
        return with_doubts(self.tail, wide, exact=["residual"])
