"""Elementwise expressions, such as `hardswish(x + residual) / 3`, as immutable trees."""

import ast
import keyword
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tunecli.core.errors import suggest
from tunecli.ops.formula_functions import FUNCTIONS, OPERATIONS
from tunecli.ops.formula_patterns import recognised
from tunecli.ops.maths import Expr, Maths

MAX_SIZE = 1000  # operations, as written out
MAX_DEPTH = 120  # operations, one inside another
_LONGEST_TEXT = 100_000

_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "negative": 3}
_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "pow"}
# As pasted from a paper or a word processor.
_TYPESET = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{MULTIPLICATION SIGN}·⋅÷", "--***/")
_TOO_LARGE = f"a formula has at most {MAX_SIZE} operations, nested at most {MAX_DEPTH} deep"


class FormulaError(ValueError):
    """The text is no formula, or the formula would be too large."""


@dataclass(frozen=True, repr=False)
class Formula:
    """Two formulas are equal when their texts are. Python's + - * / build larger ones."""

    kind: str = field(compare=False)  # "name", "number", or one of `OPERATIONS`
    text: str
    args: tuple["Formula", ...] = field(default=(), compare=False)
    size: int = field(default=0, compare=False)  # operations, as written out
    depth: int = field(default=0, compare=False)

    # Building

    @staticmethod
    def name(name: str) -> "Formula":
        if not (name.isidentifier() and name.isascii()) or keyword.iskeyword(name) or name == "inf":
            raise FormulaError(f"{name!r} cannot be a name in a formula")
        return Formula("name", name)

    @staticmethod
    def number(value: float) -> "Formula":
        if math.isnan(value):
            raise FormulaError("a formula cannot hold a NaN")
        return Formula("number", repr(float(value)).removesuffix(".0"))

    @staticmethod
    def call(kind: str, *operands: "Formula | float") -> "Formula":
        """A function by its name, or an operator by its symbol."""
        if kind not in OPERATIONS:
            raise FormulaError(f"unknown function {kind!r}: {suggest(kind, FUNCTIONS)}")
        if len(operands) != OPERATIONS[kind].arity:
            raise FormulaError(f"{kind} is written {kind}({OPERATIONS[kind].parameters})")
        args = tuple(a if isinstance(a, Formula) else Formula.number(a) for a in operands)
        if kind == "negative" and args[0].value is not None:
            return Formula.number(-args[0].value)
        size, depth = 1 + sum(a.size for a in args), 1 + max(a.depth for a in args)
        if size > MAX_SIZE or depth > MAX_DEPTH:
            raise FormulaError(_TOO_LARGE)
        return Formula(kind, _written(kind, args), args, size, depth)

    def __add__(self, other: "Formula | float") -> "Formula":
        return self.call("+", self, other)

    def __sub__(self, other: "Formula | float") -> "Formula":
        return self.call("-", self, other)

    def __mul__(self, other: "Formula | float") -> "Formula":
        return self.call("*", self, other)

    def __truediv__(self, other: "Formula | float") -> "Formula":
        return self.call("/", self, other)

    def __neg__(self) -> "Formula":
        return self.call("negative", self)

    # Looking

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"parse({self.text!r})"

    @property
    def value(self) -> float | None:
        """The number, if this is one."""
        return float(self.text) if self.kind == "number" else None

    @cached_property
    def parts(self) -> tuple["Formula", ...]:
        """Every different subtree, each after its operands. The formula itself comes last."""

        def walk(node: Formula) -> Iterator[Formula]:
            for arg in node.args:
                yield from walk(arg)
            yield node

        return tuple(dict.fromkeys(walk(self)))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """In the order in which they first appear."""
        return tuple(part.text for part in self.parts if part.kind == "name")

    @cached_property
    def cost(self) -> int:
        """Vector instructions for each vector of results, roughly."""
        return sum(OPERATIONS[part.kind].cost for part in self.parts if part.args)

    def not_for_integers(self) -> str | None:
        """The first number or operation that int32 arithmetic lacks, if there is one."""
        for part in self.parts:
            if part.args and not OPERATIONS[part.kind].on_integers:
                return part.kind
            if part.value is not None and not (part.value.is_integer() and abs(part.value) < 2**31):
                return part.text
        return None

    # Rewriting

    def fold(self, leaf: Callable[["Formula"], Any], apply: Callable[..., Any]) -> Any:
        """`leaf(part)` of each name and number, then `apply(kind, *results)` up the tree."""
        found: dict[Formula, Any] = {}
        for part in self.parts:
            operands = [found[arg] for arg in part.args]
            found[part] = apply(part.kind, *operands) if operands else leaf(part)
        return found[self]

    def substitute(self, formulas: Mapping[str, "Formula"]) -> "Formula":
        """With these names replaced, all at once."""
        return self.fold(lambda leaf: formulas.get(leaf.text, leaf), self.call)

    def replaced(self, part: "Formula", other: "Formula") -> "Formula":
        """With `other` wherever `part` stands."""

        def swapped(node: Formula) -> Formula:
            return other if node == part else node

        return self.fold(swapped, lambda kind, *args: swapped(self.call(kind, *args)))

    def simplified(self) -> "Formula":
        """With spelt-out activations named, numbers combined, and `* 1` and `+ 0` dropped."""

        def apply(kind: str, *args: Formula) -> Formula:
            node = self.call(kind, *args)
            if all(arg.value is not None for arg in args) and not np.isnan(n := node.evaluate({})):
                return self.number(float(n))
            return recognised(node)

        return self.fold(lambda leaf: leaf, apply)

    # Computing

    def evaluate(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """In NumPy, in the arrays' own type."""
        whole = bool(self.names) and all(
            np.asarray(arrays[name]).dtype.kind in "iu" for name in self.names
        )

        def leaf(part: Formula) -> Any:
            if part.value is None:
                return arrays[part.text]
            return int(part.value) if whole and part.value.is_integer() else part.value

        with np.errstate(all="ignore"):
            return np.asarray(self.fold(leaf, _reference))

    def emit(self, maths: Maths, values: Mapping[str, Expr]) -> Expr:
        """As a TVM expression. The values have one type; scalars may stand beside vectors."""
        like = values[self.names[0]] if self.names else next(iter(values.values()))

        def compute(m: Maths) -> Expr:
            def leaf(part: Formula) -> Expr:
                return m.let(values[part.text]) if part.value is None else part.value

            def expression(value: Expr) -> Expr:
                return m.number(value, like) if isinstance(value, float) else value

            def apply(kind: str, *args: Expr) -> Expr:
                if all(isinstance(arg, float) for arg in args):
                    with np.errstate(all="ignore"):
                        return float(_reference(kind, *args))
                return m.let(OPERATIONS[kind].emit(m, *m.spread(*map(expression, args))))

            return expression(self.fold(leaf, apply))

        return values[self.text] if self.kind == "name" else maths.scoped(compute)


def _reference(kind: str, *args: Any) -> Any:
    result = OPERATIONS[kind].reference(*args)
    plain = all(type(arg) in (int, float) for arg in args)
    return result.item() if plain else result  # a NumPy scalar would widen the arrays that it meets


def _written(kind: str, args: tuple[Formula, ...]) -> str:
    if kind not in _BINDING:
        return f"{kind}({', '.join(arg.text for arg in args)})"

    def operand(arg: Formula, least: int) -> str:
        return arg.text if _BINDING.get(arg.kind, least) >= least else f"({arg.text})"

    binding = _BINDING[kind]
    if kind == "negative":
        return f"-{operand(args[0], binding + 1)}"
    return f"{operand(args[0], binding)} {kind} {operand(args[1], binding + 1)}"


def parse(text: str) -> Formula:
    """Reads the text as Python's grammar does, but never runs it."""
    if len(text) > _LONGEST_TEXT:
        raise FormulaError(_TOO_LARGE)
    if not (line := " ".join(text.translate(_TYPESET).split())):
        raise FormulaError("the formula is empty")
    if "#" in line:
        raise FormulaError("a formula cannot hold a comment")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(line, mode="eval")
    except (RecursionError, MemoryError):
        raise FormulaError(_TOO_LARGE) from None
    except (SyntaxError, ValueError) as error:
        reason = getattr(error, "msg", str(error))
        place = f" at character {at}" if (at := getattr(error, "offset", None)) else ""
        raise FormulaError(f"cannot read the formula{place}: {reason}") from None
    return _read(tree.body, line, 0)


def _read(node: ast.expr, line: str, depth: int) -> Formula:
    if depth > MAX_DEPTH + 1:  # a negative number is one level here, and none in a formula
        raise FormulaError(_TOO_LARGE)

    def call(kind: str, *operands: ast.expr) -> Formula:
        return Formula.call(kind, *(_read(operand, line, depth + 1) for operand in operands))

    match node:
        case ast.Name("inf"):
            return Formula.number(math.inf)
        case ast.Name(name):
            return Formula.name(name)
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            return Formula.number(number if number <= sys.float_info.max else math.inf)
        case ast.UnaryOp(ast.UAdd(), operand):
            return _read(operand, line, depth + 1)
        case ast.UnaryOp(ast.USub(), operand):
            return call("negative", operand)
        case ast.BinOp(left, operator, right) if type(operator) in _SYMBOLS:
            return call(_SYMBOLS[type(operator)], left, right)
        case ast.BinOp(_, ast.BitXor(), _):
            raise FormulaError("write a power as x ** 2, not with ^")
        case ast.Tuple():
            raise FormulaError("a comma only parts a function's arguments; write a number as 0.5")
        case ast.Call(ast.Name(name), operands, []):
            return call(name.lower(), *operands)
    part = ast.get_source_segment(line, node) or line
    raise FormulaError(
        f"{part[:60]!r} is not allowed: a formula has numbers, names, + - * /, "
        "and functions with plain arguments, such as clip(x, 0, 1)"
    )


X = Formula.name("x")
