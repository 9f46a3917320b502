"""Sizes that may differ from call to call, as expressions of the freed axes' sizes.

A `Symbolic` stands where a whole number would, so the code that works out shapes, strides and
tile counts serves fixed and variable kernels alike. With W at least 1, and 56 when tuned:

    (W + 2 - 3) // 1 + 1    is  W           equal expressions have one form
    W - W                   is  0           a plain int
    W >= 1                  is  True        it holds for every size
    W > 8                   is  a TVM condition, on which Python's `if` fails
    W == 56, W % 8 == 0     are False       == asks whether it holds for every size
    bool(W % 8)             is  True        it may not be zero
    W / 2, W * 0.5          are 28.0        a float is only ever an estimate, for the tuned size
"""

import ast
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any, ClassVar

Extent = Any  # an int or a Symbolic


@dataclass(frozen=True)
class Symbol:
    """A freed axis."""

    name: str
    least: int
    usual: int  # the size that the kernel is tuned for

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> "Symbolic":
        return Symbolic({(self,): 1})


@dataclass(frozen=True)
class _Quotient:
    inner: "Symbolic"  # never negative
    divisor: int

    def __str__(self) -> str:
        return f"(({self.inner}) // {self.divisor})"


@dataclass(frozen=True)
class _Positive:
    inner: "Symbolic"

    def __str__(self) -> str:
        return f"max({self.inner}, 0)"


_Factor = Symbol | _Quotient | _Positive  # none is ever negative
_Terms = dict[tuple[_Factor, ...], Any]  # products, and their coefficients


def _added(*all_terms: _Terms) -> _Terms:
    total: _Terms = {}
    for terms in all_terms:
        for product, coefficient in terms.items():
            total[product] = total.get(product, 0) + coefficient
    return {product: coefficient for product, coefficient in total.items() if coefficient}


def _multiplied(a: _Terms, b: _Terms) -> _Terms:
    return _added(*({tuple(sorted(p + q, key=str)): a[p] * b[q]} for p in a for q in b))


def _terms(value: Extent) -> _Terms:
    return value.terms if isinstance(value, Symbolic) else {(): value}


def _extent(terms: _Terms) -> Extent:
    terms = _added(terms)
    return Symbolic(terms) if terms.keys() - {()} else terms.get((), 0)


class Symbolic:
    """A polynomial of freed sizes, of their quotients and of their maxima."""

    lowered: ClassVar[Callable[["Symbolic"], Any]]  # to TVM's expression; templates/tir.py sets it

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms

    # Looking

    @cached_property
    def _ordered(self) -> list[tuple[tuple[_Factor, ...], int]]:
        """The constant comes last."""
        return sorted(self.terms.items(), key=lambda term: (not term[0], list(map(str, term[0]))))

    @cached_property
    def _text(self) -> str:
        def written(product: tuple[_Factor, ...], coefficient: int) -> str:
            number = [] if abs(coefficient) == 1 and product else [abs(coefficient)]
            return ("- " if coefficient < 0 else "+ ") + " * ".join(map(str, [*number, *product]))

        return " ".join(written(*term) for term in self._ordered).removeprefix("+ ")

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        factors = (factor for product in self.terms for factor in product)
        return frozenset().union(
            *([f] if isinstance(f, Symbol) else f.inner.symbols for f in factors)
        )

    def compute(
        self,
        value_of: Callable[[Symbol], Any],
        divide: Callable[[Any, int], Any] = operator.floordiv,
        larger: Callable[[Any, int], Any] = max,
    ) -> Any:
        """In any arithmetic. Only numbers that are not negative are divided."""

        def value(factor: _Factor) -> Any:
            if isinstance(factor, Symbol):
                return value_of(factor)
            inner = factor.inner.compute(value_of, divide, larger)
            return (
                larger(inner, 0) if isinstance(factor, _Positive) else divide(inner, factor.divisor)
            )

        return sum(math.prod(map(value, product)) * n for product, n in self._ordered)

    @cached_property
    def usual(self) -> int:
        return self.compute(lambda symbol: symbol.usual)

    @cached_property
    def least(self) -> float:
        """A number that it is never below: -inf if none is evident."""
        return max(_least(self.terms), _least(_without_quotients(self.terms)))

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Symbolic):
            return self.terms == other.terms
        return False if isinstance(other, int | float) else NotImplemented

    @cached_property
    def _hash(self) -> int:
        return hash(self._text)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbolic, (self.terms,)  # another process hashes text differently

    def __tvm_ffi_object__(self) -> Any:
        return Symbolic.lowered(self)

    # Arithmetic

    def __add__(self, other: Any) -> Any:
        if is_extent(other):
            return _extent(_added(self.terms, _terms(other)))
        return (self.usual if isinstance(other, float) else Symbolic.lowered(self)) + other

    def __mul__(self, other: Any) -> Any:
        if is_extent(other):
            return _extent(_multiplied(self.terms, _terms(other)))
        return (self.usual if isinstance(other, float) else Symbolic.lowered(self)) * other

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __truediv__(self, other: Any) -> float:
        return self.usual / usual(other)

    def __floordiv__(self, divisor: int) -> Any:
        if not isinstance(divisor, int) or divisor < 1:
            return NotImplemented
        if all(n < 0 for product, n in self.terms.items() if product):
            return -((divisor - 1 - self) // divisor)
        # What divides evenly comes out, and so does enough to leave no term negative.
        whole = {
            p: n // divisor for p, n in self.terms.items() if n % divisor == 0 or n < 0 or not p
        }
        outside = _extent(whole)
        rest = self - outside * divisor
        if isinstance(rest, int):
            return outside
        common = math.gcd(divisor, *(n for product, n in rest.terms.items() if product))
        rest, divisor = _extent({p: n // common for p, n in rest.terms.items()}), divisor // common
        match [(product, n) for product, n in rest.terms.items() if product]:
            case [((_Quotient(inner, first),), 1)]:
                return outside + (inner + rest.terms.get((), 0) * first) // (first * divisor)
        return outside + Symbolic({(_Quotient(rest, divisor),): 1})

    def __mod__(self, divisor: int) -> Any:
        return self - self // divisor * divisor

    # Order

    def __ge__(self, other: Any) -> Any:
        if is_extent(other) and least(self - other) >= 0:
            return True
        if is_extent(other) and least(other - self) > 0:
            return False
        return Symbolic.lowered(self) >= other

    def __le__(self, other: Any) -> Any:
        if is_extent(other) and least(other - self) >= 0:
            return True
        if is_extent(other) and least(self - other) > 0:
            return False
        return Symbolic.lowered(self) <= other

    def __gt__(self, other: Any) -> Any:
        return self >= other + 1

    def __lt__(self, other: Any) -> Any:
        return self <= other - 1


def _least(terms: _Terms) -> float:
    """With each factor as its least value plus something, no such something may be subtracted."""
    shifted: _Terms = {}
    for product, coefficient in terms.items():
        expanded: _Terms = {(): coefficient}
        for factor in product:
            if isinstance(factor, Symbol):
                low = factor.least
            else:
                low = int(max(factor.inner.least, 0)) // getattr(factor, "divisor", 1)
            expanded = _multiplied(expanded, {(): low, (factor,): 1})
        shifted = _added(shifted, expanded)
    if any(n < 0 for product, n in shifted.items() if product):
        return -math.inf
    return math.ceil(shifted.get((), 0))


def _without_quotients(terms: _Terms) -> _Terms:
    """No larger than the terms: a lone quotient becomes the exact fraction at its worse end."""
    parts = []
    for product, n in terms.items():
        match product:
            case (_Quotient(inner, divisor),):
                worst = inner.terms if n < 0 else _terms(inner - (divisor - 1))
                parts.append(_without_quotients(_multiplied(worst, {(): Fraction(n, divisor)})))
            case _:
                parts.append({product: n})
    return _added(*parts)


def is_extent(value: Any) -> bool:
    return isinstance(value, int | Symbolic)


def usual(value: Any) -> Any:
    """At the size that the kernel is tuned for."""
    return value.usual if isinstance(value, Symbolic) else value


def at_step(value: Extent, step: int) -> int:
    """With every freed axis so far above its least size."""
    return value.compute(lambda s: s.least + step) if isinstance(value, Symbolic) else value


def least(value: Extent) -> float:
    return value.least if isinstance(value, Symbolic) else value


def maybe(condition: Any) -> bool:
    """Whether a comparison of sizes holds for some call."""
    return condition is not False


def larger(a: Extent, b: Extent) -> Extent:
    if least(a - b) >= 0:
        return a
    return b if least(b - a) >= 0 else b + Symbolic({(_Positive(a - b),): 1})


def smaller(a: Extent, b: Extent) -> Extent:
    return a + b - larger(a, b)


def ample(extents: Iterable[Extent]) -> Extent:
    """At least the largest, and at least 0. Unlike nested maxima, it stays a short polynomial."""
    all_terms = [{}, *map(_terms, extents)]
    products = dict.fromkeys(product for terms in all_terms for product in terms)
    return _extent({p: max(terms.get(p, 0) for terms in all_terms) for p in products})


def parted(extent: Extent) -> tuple[Extent, int]:
    """What changes with the sizes, and the constant beside it."""
    constant = _terms(extent).get((), 0)
    return extent - constant, constant


def symbols_in(extents: Iterable[Extent]) -> list[Symbol]:
    found = {s for extent in extents if isinstance(extent, Symbolic) for s in extent.symbols}
    return sorted(found, key=str)


def evaluate(text: str, sizes: Mapping[str, Extent]) -> Extent:
    """The value of an extent's `str`. The sizes may be symbolic themselves."""
    return _parsed(text)(sizes)


_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@lru_cache(4096)
def _parsed(text: str) -> Callable[[Mapping[str, Extent]], Extent]:
    def read(node: ast.expr) -> Callable[[Mapping[str, Extent]], Extent]:
        def both(function: Any, *operands: ast.expr) -> Any:
            a, b = map(read, operands)
            return lambda sizes: function(a(sizes), b(sizes))

        match node:
            case ast.Name(name):
                return operator.itemgetter(name)
            case ast.Constant(int(number)):
                return lambda _: number
            case ast.UnaryOp(ast.USub(), operand):
                return both(operator.sub, ast.Constant(0), operand)
            case ast.BinOp(left, symbol, right) if type(symbol) in _OPERATORS:
                return both(_OPERATORS[type(symbol)], left, right)
            case ast.Call(ast.Name("max"), [left, right]):
                return both(larger, left, right)
        raise ValueError(f"{text!r} is no expression of sizes")

    return read(ast.parse(text, mode="eval").body)
