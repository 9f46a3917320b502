"""Several convolutions in one kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from tunecli.core.errors import suggest
from tunecli.core.tensors import Tensor, is_integer
from tunecli.ops.base import REGISTRY, Arrays, KeyProblem
from tunecli.ops.conv.definition import define_layer
from tunecli.ops.conv.forward import AnyConv
from tunecli.ops.conv.layer import Layer, View
from tunecli.ops.conv.weighted import Weighted
from tunecli.ops.fields import Layout, Sizes
from tunecli.ops.formula import Formula
from tunecli.ops.variable import FreeImage

MAX_LAYERS = 16
_OF_THE_CHAIN = {"layout", "input", "dtype", "weight_dtype", "out_dtype", "constant_weights"}
_OF_THE_CHAIN |= {"variable"}


class LayerProblem(KeyProblem):
    """A mistake inside one of `layers`."""

    def __init__(self, index: int, cause: KeyProblem | ValidationError) -> None:
        super().__init__("layers", f"layer {index}: {cause}")
        self.index, self.cause = index, cause


class Chain(FreeImage, Weighted):
    """Convolutions in a row. Layer i has the tensors weight<i> and bias<i>."""

    names = ("conv_chain",)

    layout: Layout = Field(description="of the input and the output")
    input: Sizes = Field(description="the input's shape, in the order of layout")
    layers: tuple[dict[str, Any], ...] = Field(
        min_length=1, max_length=MAX_LAYERS, description="convolutions, without input or layout"
    )
    residual: bool = Field(
        False, description="adds the chain's input to the last layer, before its activation"
    )

    @cached_property
    def convs(self) -> tuple[AnyConv, ...]:
        """The layers as operators of their own. The last has the residual."""
        convs: list[AnyConv] = []
        for index, keys in enumerate(self.layers):
            last = index == len(self.layers) - 1
            inherited = {
                "layout": self.layout,
                "input": convs[-1].out_shape if convs else self.input,
                "dtype": self.dtype,
                "out_dtype": self.out_dtype if last else self.dtype,
                "constant_weights": self.constant_weights,
                "variable": self.variable,
            }
            try:
                convs.append(_layer(keys, inherited, last and self.residual))
            except (KeyProblem, ValidationError) as error:
                raise LayerProblem(index, error) from None
        return tuple(convs)

    @model_validator(mode="after")
    def _settle_layers(self) -> Self:
        if is_integer(self.dtype):
            raise KeyProblem("dtype", "a chain does not requantise; tune integer layers apart")
        last = self.convs[-1]
        for index, conv in enumerate(self.convs[:-1]):
            if conv.takes_residual:
                only = "only the last layer has a residual, which is the chain's input"
                raise LayerProblem(index, KeyProblem("epilogue", only))
        if last.takes_residual and last.out_shape != self.input:
            differs = f"the output {list(last.out_shape)} differs from the input"
            if self.residual:
                raise KeyProblem("residual", differs)
            cause = KeyProblem("epilogue", f"residual is the chain's input, but {differs}")
            raise LayerProblem(len(self.convs) - 1, cause)
        hidden = _OF_THE_CHAIN | {"residual"}
        dumps = (
            c.model_dump(mode="json", exclude=hidden, exclude_defaults=True) for c in self.convs
        )
        self._settle(layers=tuple(dumps), residual=last.residual)
        if self.variable and last.takes_residual:
            freed = self.freed()
            if (shape := freed.convs[-1].out_shape) != freed.input:
                raise KeyProblem("variable", f"the output {list(shape)} must fit the residual")
        return self

    def unchecked(self, changed: Mapping[str, Any]) -> Self:
        copy, convs = super().unchecked(changed), []
        shape = copy.input
        for conv in self.convs:
            convs.append(conv.unchecked({"input": shape}))
            shape = convs[-1].out_shape
        copy._settle(convs=tuple(convs))
        return copy

    @property
    def tail(self) -> Formula:
        """Of the last layer, where `residual` is the chain's input."""
        return self.convs[-1].tail

    def with_epilogue(self, formula: Formula | str) -> Self:
        """The same chain with this in place of its `tail`."""
        *earlier, last = self.layers
        last = {k: v for k, v in last.items() if k not in ("activation", "negative_slope")}
        layers = [*earlier, last | {"epilogue": formula}]
        return self.model_validate(self.model_dump() | {"layers": layers, "residual": False})

    def _name(self, index: int, name: str) -> str:
        """The chain's name for a tensor of one layer."""
        if name == "residual" or (name, index) == ("input", 0):
            return "input"
        if name == "input":
            return f"output{index - 1}"
        return name if (name, index) == ("output", len(self.layers) - 1) else f"{name}{index}"

    def inputs(self) -> Sequence[Tensor]:
        return [Tensor("input", self.input, self.dtype)] + [
            replace(tensor, name=self._name(index, tensor.name))
            for index, conv in enumerate(self.convs)
            for tensor in conv.inputs()
            if tensor.name in ("weight", "bias")
        ]

    def outputs(self) -> Sequence[Tensor]:
        return self.convs[-1].outputs()

    def lowered(self) -> tuple[Layer, ...]:
        layers = []
        for index, conv in enumerate(self.convs):
            (layer,) = conv.lowered()
            views: dict[str, Any] = {
                role: replace(view, name=self._name(index, view.name))
                for role, view in vars(layer).items()
                if isinstance(view, View)
            }
            if layer.residual:
                views["residual"] = replace(views["residual"], dtype=self.dtype)
            layers.append(replace(layer, **views))
        return tuple(layers)

    def default_tolerance(self) -> float:
        """16-bit intermediates are rounded, whatever the output's type."""
        loosest = max(conv.default_tolerance() for conv in self.convs)
        narrow = self.dtype in ("float16", "bfloat16")
        return loosest * len(self.convs) ** 0.5 if narrow else loosest

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        arrays = dict(arrays)
        for index, conv in enumerate(self.convs):
            own = {t.name: np.asarray(arrays[self._name(index, t.name)]) for t in conv.inputs()}
            (arrays[self._name(index, "output")],) = conv.reference(own)
        return [arrays["output"]]

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        tensors = dict(tensors)
        for layer, conv in zip(self.lowered(), self.convs, strict=True):
            output = replace(conv.outputs()[0], name=layer.y.name)
            tensors[output.name] = define_layer(layer, tensors, output)
        return [tensors["output"]]


def _layer(keys: dict[str, Any], inherited: dict[str, Any], residual: bool) -> AnyConv:
    kinds = {name: cls for name, cls in REGISTRY.items() if issubclass(cls, AnyConv)}
    name = str(keys.get("op", "")).strip().lower()
    if name not in kinds:
        raise KeyProblem("op", f"a layer is a convolution; {suggest(name, kinds)}")
    for key in keys.keys() & (_OF_THE_CHAIN | {"residual"}):
        raise KeyProblem(key, "belongs to the chain; remove it from the layer")
    return kinds[name].model_validate(keys | inherited | {"op": name, "residual": residual})
