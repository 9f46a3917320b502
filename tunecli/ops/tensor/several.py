"""What operators on a list of tensors share: the key `inputs`, and the names x0, x1 and so on."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tunecli.core.tensors import Tensor
from tunecli.ops.conv.layer import sum_dtype
from tunecli.ops.fields import Dtype, Sizes, listed
from tunecli.ops.shaped import MAX_RANK
from tunecli.ops.variable import Axes, Freeable


def _shapes(value: Any) -> Any:
    """A plain list of numbers could be one shape, or several of one axis each."""
    shapes = listed(value)
    if any(isinstance(shape, int | float) or str(shape).isdigit() for shape in shapes):
        raise ValueError("give a list of shapes, such as [[1, 8, 8, 16], [1, 8, 8, 16]]")
    return [[1] if shape in ([], ()) else shape for shape in shapes]


Shapes = Annotated[
    tuple[Annotated[Sizes, Field(max_length=MAX_RANK)], ...], BeforeValidator(_shapes)
]


class Several(Freeable):
    shapes: Shapes = Field(alias="inputs")  # `inputs` is the name of a method too
    dtype: Dtype = Field("float32", description="of every tensor")
    variable: Axes | None = Field(
        None, description="numbers of the output's axes whose sizes may differ from call to call"
    )

    @model_validator(mode="after")
    def _settle_variable(self) -> Self:
        self._settle_numbers(max(map(len, self.shapes)))
        return self

    @property
    def wide(self) -> str:
        """The type of its arithmetic."""
        return sum_dtype(self.dtype)

    @property
    def out_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def inputs(self) -> Sequence[Tensor]:
        return [Tensor(f"x{index}", shape, self.dtype) for index, shape in enumerate(self.shapes)]

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("output", self.out_shape, self.dtype)]
