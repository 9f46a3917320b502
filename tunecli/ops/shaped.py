"""What operators on one tensor share: its shape and type and, for an image, its layout."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from tunecli.core.tensors import Tensor
from tunecli.ops.base import KeyProblem, Op
from tunecli.ops.conv.layer import sum_dtype
from tunecli.ops.fields import Dtype, Layout, Sizes, check_layout, listed

T = TypeVar("T")

MAX_RANK = 8

Positive = Annotated[float, Field(gt=0, le=1e6)]
Positives = Annotated[tuple[Positive, ...], BeforeValidator(listed)]


def _floating(value: Any) -> Any:
    if "int" in str(value).lower():
        raise ValueError("this operator takes float32, float64, float16 or bfloat16")
    return value


Floating = Annotated[
    Literal["float32", "float64", "float16", "bfloat16"],
    Dtype.__metadata__[0],  # type: ignore[attr-defined]
    BeforeValidator(_floating),
]


class Shaped(Op):
    """An operator whose first tensor is `input`, of any rank."""

    input: Sizes = Field(min_length=1, max_length=MAX_RANK, description="the input's shape")
    dtype: Dtype = Field("float32", description="of the input and the output")

    @property
    def wide(self) -> str:
        """The type of its arithmetic."""
        return sum_dtype(self.dtype)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.input

    def inputs(self) -> Sequence[Tensor]:
        return [Tensor("input", self.input, self.dtype)]

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("output", self.out_shape, self.dtype)]

    def for_each_axis(self, key: str, values: tuple[T, ...]) -> tuple[T, ...]:
        if len(values) not in (1, rank := len(self.input)):
            raise KeyProblem(key, f"give one value, or one for each of the input's {rank} axes")
        return values * (rank // len(values))


class Laid:
    """The parts of a shape or an index, in either layout."""

    @property
    def channels_last(self) -> bool:
        return self.layout.endswith("C")  # type: ignore[attr-defined]

    def parts(self, items: Sequence[T]) -> tuple[T, T, tuple[T, ...]]:
        """The batch, the channel and the spatial axes."""
        if self.channels_last:
            return items[0], items[-1], tuple(items[1:-1])
        return items[0], items[1], tuple(items[2:])

    def ordered(self, batch: T, channel: T, spatial: Sequence[T]) -> tuple[T, ...]:
        return (batch, *spatial, channel) if self.channels_last else (batch, channel, *spatial)

    @property
    def in_size(self) -> tuple[int, ...]:
        return self.parts(self.input)[2]  # type: ignore[attr-defined]


class AnyImage(Laid, Shaped):
    """An operator on a batch of signals, images or volumes, as its layout says."""

    layout: Layout = Field(description="of the input and the output")
    input: Sizes = Field(description="the input's shape, in the order of layout")

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        check_layout(self.layout, self.input, self.rank)
        return self

    @property
    def rank(self) -> int:
        return len(self.layout) - 2

    @property
    def channels(self) -> int:
        return self.parts(self.input)[1]


class Image(AnyImage):
    """An operator that treats every channel alike, and whose name gives its rank."""

    @property
    def rank(self) -> int:
        return 1 if "1d" in self.op else 3 if "3d" in self.op else 2

    @property
    def out_batch(self) -> int:
        return self.input[0]

    @property
    def out_size(self) -> tuple[int, ...]:
        return self.in_size

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.ordered(self.out_batch, self.channels, self.out_size)
