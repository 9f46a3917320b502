"""What convolutions and matrix products share: weights, a bias, a residual and an activation."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from tunecli.core.tensors import Tensor, is_integer
from tunecli.ops.base import Arrays, KeyProblem, random_array
from tunecli.ops.conv.activations import Activation, activate_array
from tunecli.ops.conv.definition import define_layer
from tunecli.ops.conv.layer import LayeredOp
from tunecli.ops.conv.shape import Typed

_SLOPE = 0.01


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
    """A weighted operator whose sums pass through bias, residual and activation, in that order."""

    bias: bool = Field(False, description="adds one value per output channel")
    residual: bool = Field(False, description="adds a second input, after the bias")
    activation: Activation = Field("none", description="applied last")
    negative_slope: float = Field(_SLOPE, description="of leaky_relu")

    @model_validator(mode="after")
    def _check_activation(self) -> Self:
        if is_integer(self.dtype) and self.activation not in ("none", "relu", "relu6"):
            raise KeyProblem("activation", "integer results take only relu or relu6")
        if self.negative_slope != _SLOPE and self.activation != "leaky_relu":
            raise KeyProblem("negative_slope", "has no effect; set activation: leaky_relu")
        return self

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
        return found + [Tensor("residual", y.shape, y.dtype)] * self.residual

    def _finish(self, sums: np.ndarray, bias: Any, residual: Any) -> np.ndarray:
        """With the channels last."""
        for addend in bias, residual:
            if addend is not None:
                sums += addend.astype(np.float64)
        if is_integer(self.dtype):
            sums = sums.astype(np.int64).astype(np.int32)  # wraps, as the hardware does
        return activate_array(self.activation, self.negative_slope, sums)
