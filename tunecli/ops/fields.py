"""Types of workload keys, which read values as people type them."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
)

from tunecli.core.errors import suggest
from tunecli.core.tensors import is_integer
from tunecli.ops.base import KeyProblem
from tunecli.ops.formula import Formula, parse

MAX_EXTENT = 2**31 - 1
_LONGEST_TEXT = 200
_ANY_SIZE = "for a size that changes, give the one to tune for, and name its axis in variable"


def choice(literal: Any, **aliases: str) -> BeforeValidator:
    """Validates a `Literal` of strings in any letter case."""
    by_lower = {value.lower(): value for value in get_args(literal)}

    def read(value: Any) -> str:
        word = str(value).strip().lower()
        if (word := aliases.get(word, word)) not in by_lower:
            raise ValueError(suggest(value, by_lower.values()))
        return by_lower[word]

    return BeforeValidator(read)


def _whole_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    if value is None or (isinstance(value, str) and re.fullmatch(r"\?|[A-Za-z_]\w*", value)):
        raise ValueError(f"expected a whole number; {_ANY_SIZE}")
    return value


def _positive(value: int) -> int:
    if value < 1:
        hint = f"; {_ANY_SIZE}" if value == -1 else ""
        raise ValueError(f"must be at least 1{hint}")
    return value


def listed(value: Any) -> Any:
    """A list for 3, "3x3x3", "(3, 3)" and "((0, 1), (0, 1))" too."""
    if not isinstance(value, str):
        return value if isinstance(value, list | tuple) else [value]
    if len(text := value.strip()) > _LONGEST_TEXT:
        raise ValueError("too long for a list of sizes")
    pair = r"[(\[]([^()\[\]]*)[)\]]"
    if re.fullmatch(rf"[(\[]\s*(?:{pair}[,\s]*)+[)\]]", text):
        return [listed(inner) for inner in re.findall(pair, text[1:-1])]
    return re.split(r"\s*[,×]\s*|(?<=[\d\s])[xX]\s*|\s+(?![\sxX×,])", text.strip("()[], "))


def _stripped(value: Any) -> Any:
    return [v.strip() if isinstance(v, str) else v for v in listed(value)]


Whole = Annotated[int, BeforeValidator(_whole_number), Field(ge=-MAX_EXTENT, le=MAX_EXTENT)]
Natural = Annotated[Whole, Field(ge=0)]
Size = Annotated[
    Whole, AfterValidator(_positive), WithJsonSchema({"type": "integer", "minimum": 1})
]
Sizes = Annotated[tuple[Size, ...], BeforeValidator(_stripped)]
Naturals = Annotated[tuple[Natural, ...], BeforeValidator(_stripped)]

_Layout = Literal["NWC", "NHWC", "NDHWC", "NCW", "NCHW", "NCDHW"]
_Dtype = Literal["float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32"]


def _unblocked(value: Any) -> Any:
    if re.fullmatch(r"(?i)NC[DHW]+\d*c", str(value).strip()):
        raise ValueError("blocked layouts are a template's own affair: give the plain layout")
    return value


Layout = Annotated[_Layout, choice(_Layout, nlc="nwc", ncl="ncw"), BeforeValidator(_unblocked)]
Dtype = Annotated[
    _Dtype, choice(_Dtype, fp32="float32", fp64="float64", fp16="float16", bf16="bfloat16")
]


def _formula(value: Any) -> Formula:
    if not isinstance(value, Formula | str | int | float):
        raise ValueError("expected a formula as text; in {…} or […], put it in quotes")
    return (value if isinstance(value, Formula) else parse(str(value))).simplified()


FormulaText = Annotated[
    Formula, PlainValidator(_formula), PlainSerializer(str), WithJsonSchema({"type": "string"})
]


def check_formula(key: str, formula: Formula, names: Sequence[str], dtype: str) -> None:
    for name in formula.names:
        if name not in names:
            raise KeyProblem(key, f"unknown name {name!r}; use {', '.join(names)}")
    if is_integer(dtype) and (lacking := formula.not_for_integers()):
        raise KeyProblem(
            key,
            f"{lacking} is not for integers, which take whole numbers, + - *, "
            "abs, min, max, clip, relu and relu6",
        )


def per_axis(key: str, values: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    """One value for each spatial axis, from that or from one for all."""
    if len(values) not in (1, rank):
        raise KeyProblem(key, f"give one value, or one for each of the {rank} spatial axes")
    return values * (rank // len(values))


def sides(padding: Sequence[Sequence[Any]], rank: int) -> tuple[tuple[int, int], ...]:
    """[before, after] for each axis, from any numeric spelling of `padding`."""
    if len(padding) == 2 * rank and all(len(entry) == 1 for entry in padding):
        return tuple((padding[d][0], padding[rank + d][0]) for d in range(rank))
    if len(padding) not in (1, rank):
        raise KeyProblem("padding", f"give one number, or an entry for each of the {rank} axes")
    return tuple((entry[0], entry[-1]) for entry in padding) * (rank // len(padding))


def spatial_letters(rank: int) -> str:
    return "DHW"[3 - rank :]


def check_layout(layout: str, shape: tuple[int, ...], rank: int) -> None:
    letters = spatial_letters(rank)
    if len(layout) != rank + 2:
        raise KeyProblem("layout", f"a {rank}-D operator takes N{letters}C or NC{letters}")
    if len(shape) != rank + 2:
        raise KeyProblem("input", f"{layout} needs {rank + 2} sizes, the batch first")
