"""The keys that describe a convolution's shape, and what follows from them."""

import math
import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tunecli.core.tensors import Tensor, is_integer
from tunecli.ops.base import KeyProblem, Op
from tunecli.ops.conv.layer import View, Window, strides_of, sum_dtype
from tunecli.ops.fields import (
    Dtype,
    Layout,
    Natural,
    Size,
    Sizes,
    check_layout,
    choice,
    listed,
    per_axis,
    sides,
    spatial_letters,
)

_Mode = Literal["valid", "same", "same_lower"]
_read_mode: Any = choice(_Mode, same_upper="same").func


def _read_padding(value: Any) -> Any:
    if isinstance(value, str) and value.strip()[:1].isalpha():
        return _read_mode(value)
    entries = [listed(entry) for entry in listed(value)]
    for entry in entries:
        whole = all(re.fullmatch(r"\+?[0-9]+(\.0*)?", str(n).strip()) for n in entry)
        if len(entry) not in (1, 2) or not whole:
            raise ValueError(
                "give a number, one number or [before, after] for each axis, "
                "or valid, same or same_lower; none may be negative"
            )
    return entries


Padding = Annotated[
    _Mode | tuple[tuple[Natural, ...], ...],
    BeforeValidator(_read_padding, json_schema_input_type=str | int | list[int | list[int]]),
]


class Typed(Op):
    """The element types of an operator that multiplies and adds."""

    dtype: Dtype = Field("float32", description="of the input")
    weight_dtype: Dtype | None = Field(
        None, description="default: dtype; uint8 inputs are fastest with int8"
    )
    out_dtype: Dtype | None = Field(None, description="default: dtype, or int32 for integers")

    @model_validator(mode="after")
    def _settle_types(self) -> Self:
        integer = is_integer(self.dtype)
        weights = ("int8", "uint8", "int32") if integer else (self.dtype,)
        outs = ("int32",) if integer else (self.dtype, sum_dtype(self.dtype))
        weight = self.weight_dtype or self.dtype
        for key, value, allowed in ("weight", weight, weights), ("out", self.out_dtype, outs):
            if value and value not in allowed:
                options = " or ".join(dict.fromkeys(allowed))
                raise KeyProblem(f"{key}_dtype", f"with dtype {self.dtype}, use {options}")
        self._settle(weight_dtype=weight, out_dtype=self.out_dtype or outs[0])
        return self


class ConvShape(Typed):
    """Shared by convolutions of every rank and kind, and by their gradients."""

    layout: Layout = Field(description="of the input and the output")
    input: Sizes = Field(description="the input's shape, in the order of layout")
    kernel: Sizes = Field(description="one number, or one per spatial axis")
    stride: Sizes = Field((1,), description="one number, or one per spatial axis")
    dilation: Sizes = Field((1,), description="one number, or one per spatial axis")
    padding: Padding = Field(
        ((0,),),
        description="a number; per axis a number or [before, after]; all befores, then all "
        "afters; valid; same; same_lower",
    )
    weight_layout: str | None = Field(
        None, description="any order of O, I (depthwise: C, M) and the spatial letters"
    )

    @property
    def rank(self) -> int:
        return next(int(c) for c in self.op if c.isdigit())

    @property
    def letters(self) -> str:
        return spatial_letters(self.rank)

    @property
    def transposed(self) -> bool:
        return False

    @property
    def channels(self) -> int:
        return self.input[self.layout.index("C")]

    def grouping(self) -> tuple[int, int]:
        """The number of groups, and of output channels in all."""
        raise NotImplementedError

    def extra_outputs(self) -> tuple[int, ...]:
        """Per axis, a transposed convolution's `output_padding`."""
        return (0,) * self.rank

    def check_padding_mode(self) -> None:
        """Before `same` is turned into numbers, which may hold for this input's size alone."""

    def default_weight_layout(self) -> str:
        first, last = ("IO", "OI") if self.transposed else ("OI", "IO")
        return self.letters + last if self.layout.endswith("C") else first + self.letters

    def weight_channels(self) -> dict[str, int]:
        groups, out_channels = self.grouping()
        if self.transposed:
            return {"I": self.channels, "O": out_channels // groups}
        return {"I": self.channels // groups, "O": out_channels}

    @model_validator(mode="after")
    def _settle_shape(self) -> Self:
        check_layout(self.layout, self.input, self.rank)
        for key in "kernel", "stride", "dilation":
            self._settle(**{key: per_axis(key, getattr(self, key), self.rank)})
        groups, out_channels = self.grouping()
        for what, count in ("input", self.channels), ("output", out_channels):
            if count % groups:
                common = math.gcd(self.channels, out_channels)
                remedy = f"use a divisor of {common}" if common > 1 else "only 1 divides both"
                raise KeyProblem("groups", f"does not divide the {count} {what} channels; {remedy}")
        default = self.default_weight_layout()
        weight_layout = (self.weight_layout or default).strip().upper()
        if sorted(weight_layout) != sorted(default):
            blocked = (
                "blocked layouts are a template's own affair: "
                if not weight_layout.isalpha()
                else ""
            )
            raise KeyProblem(
                "weight_layout", f"{blocked}use the letters of {default}, in any order"
            )
        self._settle(weight_layout=weight_layout, padding=self._padding_pairs())
        for letter, w in zip(self.letters, self.windows, strict=True):
            if w.out < 1 and self.transposed:
                raise KeyProblem("padding", f"leaves no output along {letter}; pad less")
            if w.out < 1:
                raise KeyProblem(
                    "kernel",
                    f"spans {w.reach} along {letter}, where the {self.layout} input has {w.size}; "
                    "use a smaller kernel or dilation, or more padding",
                )
        return self

    def _sizes(self) -> list[int]:
        return [self.input[self.layout.index(letter)] for letter in self.letters]

    def _padding_pairs(self) -> tuple[tuple[int, int], ...]:
        padding, rank = self.padding, self.rank
        if padding == "valid":
            return ((0, 0),) * rank
        if not isinstance(padding, str):
            return sides(padding, rank)
        self.check_padding_mode()
        pairs, extras = [], []
        for n, k, s, d in zip(self._sizes(), self.kernel, self.stride, self.dilation, strict=True):
            total = (k - 1) * d + 1 - (s if self.transposed else (n - 1) % s + 1)
            half, rest = max(total, 0) // 2, max(total, 0) - max(total, 0) // 2
            pairs.append((half, rest) if padding == "same" else (rest, half))
            extras.append(max(-total, 0))
        if self.transposed:
            if any(self.extra_outputs()):
                raise KeyProblem("output_padding", f"{padding} fixes the output's size; remove one")
            self._settle(output_padding=tuple(extras))
        return tuple(pairs)

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        found = []
        for n, k, s, d, pair, extra in zip(
            self._sizes(),
            self.kernel,
            self.stride,
            self.dilation,
            self.padding,
            self.extra_outputs(),
            strict=True,
        ):
            before, after = map(int, pair)
            spare = (k - 1) * d + 1 - before - after
            out = (n - 1) * s + spare + extra if self.transposed else (n - spare) // s + 1
            found.append(Window(n, out, k, s, d, before, self.transposed))
        return tuple(found)

    @property
    def out_shape(self) -> tuple[int, ...]:
        sizes = {c: w.out for c, w in zip(self.letters, self.windows, strict=True)}
        sizes |= {"N": self.input[0], "C": self.grouping()[1]}
        return tuple(sizes[letter] for letter in self.layout)

    def _weight_sizes(self) -> dict[str, int]:
        return self.weight_channels() | dict(zip(self.letters, self.kernel, strict=True))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return tuple(self._weight_sizes()[letter] for letter in str(self.weight_layout))

    def weight_view(self, tensor: Tensor) -> View:
        sizes = self._weight_sizes()
        stride = strides_of(str(self.weight_layout), sizes)
        taps = tuple(stride[letter] for letter in self.letters)
        if "M" in sizes:
            return View(tensor.name, tensor.dtype, stride["M"], stride["C"], 0, taps)
        whole = "I" if self.transposed else "O"
        group = stride[whole] * sizes[whole] // self.grouping()[0]
        return View(tensor.name, tensor.dtype, stride["O"], group, stride["I"], taps)


class Grouped(ConvShape):
    out_channels: Size = Field(description="over all groups")
    groups: Size = Field(1, description="must divide the input and output channels")

    def grouping(self) -> tuple[int, int]:
        return self.groups, self.out_channels
