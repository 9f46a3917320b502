"""The key `variable`, which frees some axes: one kernel then takes every size along them."""

import bisect
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Self, cast

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from tunecli.core.sizes import Extent, Symbol
from tunecli.ops.base import KeyProblem, Op


def _axes(value: Any) -> Any:
    """A list for "N, W", "NW" and 2 too."""
    if isinstance(value, str):
        text = value.strip("()[] ")
        value = list(text) if text.isalpha() else text.replace(",", " ").split()
    items = value if isinstance(value, list | tuple) else [value]
    words = [str(item).strip().upper() for item in items]
    return [int(word) if word.removeprefix("-").isdecimal() else word for word in words]


Axes = Annotated[
    tuple[str | int, ...],
    BeforeValidator(_axes),
    WithJsonSchema({"type": "array", "items": {"type": ["string", "integer"]}}),
]
_BY_LETTERS = "letters of layout whose sizes may differ from call to call, such as [N, W]"
_BY_NUMBERS = "numbers of the axes whose sizes may differ from call to call"


class Freeable(Op):
    """An operator whose shapes are the sizes to tune for, if `variable` names axes."""

    variable: Axes | None = Field(None, description=_BY_LETTERS)

    @abstractmethod
    def tuned_sizes(self) -> dict[str, int]:
        """Of the freed axes, by their symbols' names."""

    @abstractmethod
    def keys_at(self, sizes: Mapping[str, Extent]) -> dict[str, Any]:
        """The fields that change with these sizes, one for each freed axis."""

    def at(self, sizes: Mapping[str, int]) -> Self:
        """The fixed operator that a call at these sizes computes. Others are as tuned."""
        changed = self.keys_at(self.tuned_sizes() | dict(sizes)) | {"variable": None}
        fields = type(self).model_fields
        keys = {fields[name].alias or name: value for name, value in changed.items()}
        return self.model_validate(self.model_dump() | keys)

    def tuned_for(self, sizes: Mapping[str, int]) -> Self:
        """As `at`, but still variable."""
        return self.unchecked(self.keys_at(self.tuned_sizes() | dict(sizes)))

    def scaled(self, factor: float) -> dict[str, int]:
        """Sizes for about so many times the elements. The batch changes only if no other can."""
        symbols = [symbol for symbol in self.symbols if symbol.name != "N"] or self.symbols
        each = factor ** (1 / len(symbols))
        changed = {s.name: max(s.least, round(s.usual * each)) for s in symbols}
        return self.tuned_sizes() | changed

    def works_at(self, name: str, size: int) -> bool:
        """If it does, it works at any larger size too."""
        try:
            self.at({name: size})
        except ValueError:
            return False
        return True

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        def least(name: str, usual: int) -> int:
            if self.works_at(name, 1):
                return 1
            return bisect.bisect(range(usual), False, key=lambda size: self.works_at(name, size))

        return tuple(Symbol(name, least(name, n), n) for name, n in self.tuned_sizes().items())

    def freed(self) -> Self:
        if not self.variable:
            return self
        return self.unchecked(self.keys_at({symbol.name: symbol.size for symbol in self.symbols}))

    def unchecked(self, changed: Mapping[str, Any]) -> Self:
        """A copy with other fields, which may be symbolic."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return cast(Self, self.model_construct(**fields | dict(changed)))

    def _settle_letters(self, layout: str) -> None:
        allowed = layout.replace("C", "")
        for axis in self.variable or ():
            if axis == "C":
                raise KeyProblem("variable", "the channels are fixed; free the batch or the image")
            if axis not in tuple(allowed):
                raise KeyProblem("variable", f"{axis} is not among {', '.join(allowed)}")
        self._settle(variable=tuple(c for c in allowed if c in (self.variable or ())) or None)

    def _settle_numbers(self, rank: int) -> None:
        for axis in self.variable or ():
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise KeyProblem("variable", f"give numbers of axes, from 0 to {rank - 1}")
        self._settle(variable=tuple(sorted({int(a) % rank for a in self.variable or ()})) or None)


def axis_name(axis: str | int) -> str:
    return axis if isinstance(axis, str) else f"axis{axis}"


class _FreeInput(Freeable):
    """Its freed axes are those of the key `input`."""

    def _places(self) -> dict[str, int]:
        return {
            axis_name(axis): self.layout.index(axis) if isinstance(axis, str) else axis  # type: ignore[attr-defined]
            for axis in self.variable or ()
        }

    def tuned_sizes(self) -> dict[str, int]:
        shape: Sequence[int] = self.input  # type: ignore[attr-defined]
        return {name: shape[place] for name, place in self._places().items()}

    def keys_at(self, sizes: Mapping[str, Extent]) -> dict[str, Any]:
        shape = list(self.input)  # type: ignore[attr-defined]
        for name, place in self._places().items():
            shape[place] = sizes[name]
        return {"input": tuple(shape)}


class FreeImage(_FreeInput):
    """By the letters of its `layout`."""

    @model_validator(mode="after")
    def _settle_variable(self) -> Self:
        self._settle_letters(self.layout)  # type: ignore[attr-defined]
        return self

    def refuse_same_padding(self, letters: str, strides: Sequence[int]) -> None:
        """It has become numbers, which with a stride hold for only some sizes."""
        for letter, stride in zip(letters, strides, strict=True):
            if stride > 1 and letter in (self.variable or ()):
                raise KeyProblem(
                    "padding",
                    f"with a stride, this pads each size of the variable axis {letter} "
                    "differently; give numbers",
                )


class FreeTensor(_FreeInput):
    """By the numbers of its axes."""

    variable: Axes | None = Field(None, description=_BY_NUMBERS)

    @model_validator(mode="after")
    def _settle_variable(self) -> Self:
        self._settle_numbers(len(self.input))  # type: ignore[attr-defined]
        return self

    def refuse_variable_from(self, first: int, reason: str) -> None:
        for axis in self.variable or ():
            if int(axis) >= first:
                raise KeyProblem("variable", f"axis {axis} cannot be variable: {reason}")
