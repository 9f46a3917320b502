"""What one thread computes, as a graph in which equal values are one node.

An integer is a sum of multiples of other nodes, with a known range. That shows which addresses
are neighbours, which tests always hold, and where 32 bits are enough.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np

from tunecli.core.tensors import is_integer, numpy_dtype

T = TypeVar("T")
Range = tuple[int, int]  # both ends included


@dataclass(eq=False, slots=True)
class ScalarValue:
    kind: str  # one of TVM's nodes, such as "Min", or in lower case one of our own
    dtype: str  # in a register: bool, int32, int64, float32 or float64
    args: tuple["ScalarValue", ...]
    detail: Any
    low: int
    high: int
    serial: int

    @property
    def known(self) -> Any:
        """The number, if it is a constant."""
        if self.kind == "constant":
            return self.detail
        return self.low if self.kind == "sum" and not self.args else None

    @property
    def terms(self) -> dict["ScalarValue", int]:
        return (
            dict(zip(self.args, self.detail[1:], strict=True)) if self.kind == "sum" else {self: 1}
        )

    @property
    def shift(self) -> int:
        return self.detail[0] if self.kind == "sum" else 0

    def fits(self, dtype: str) -> bool:
        return limits(dtype)[0] <= self.low and self.high <= limits(dtype)[1]


@cache
def limits(dtype: str) -> Range:
    return (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if is_integer(dtype) else (0, 1)


def post_order(roots: Iterable[T], needs: Callable[[T], Iterable[T]], key: Any = id) -> Iterator[T]:
    """Each node once, after those that it needs. Long sums are too deep for recursion."""
    seen, path = set(), [(None, iter(roots))]
    while path:
        if (node := next(path[-1][1], None)) is None:
            if (done := path.pop()[0]) is not None:
                yield done
        elif key(node) not in seen:
            seen.add(key(node))
            path.append((node, iter(needs(node))))  # type: ignore[arg-type]


class ValueGraph:
    def __init__(self) -> None:
        self._nodes: dict[Hashable, ScalarValue] = {}

    def node(
        self,
        kind: str,
        dtype: str,
        args: Sequence[ScalarValue] = (),
        detail: Hashable = None,
        span: Range | None = None,
    ) -> ScalarValue:
        """An integer takes the narrower register that holds `span`, by default all of `dtype`."""
        key = kind, dtype, *args, repr(detail) if kind == "constant" else detail  # 0.0 == -0.0
        if key not in self._nodes:
            low, high = span or limits(dtype)
            if is_integer(dtype):
                dtype = "int32" if -(2**31) <= low <= high < 2**31 else "int64"
            elif "float16" in dtype:
                dtype = "float32"
            self._nodes[key] = ScalarValue(
                kind, dtype, tuple(args), detail, low, high, len(self._nodes)
            )
        return self._nodes[key]

    def constant(self, number: float, dtype: str = "int64") -> ScalarValue:
        if is_integer(dtype):
            return self.sum({}, int(number))
        rounded = np.float64(number).astype(numpy_dtype(dtype))
        return self.node(
            "constant", dtype, (), bool(rounded) if dtype == "bool" else float(rounded)
        )

    def cast(self, x: ScalarValue, dtype: str) -> ScalarValue:
        """Also what brings the exact result of an operation into its type."""
        if (is_integer(dtype) and x.fits(dtype)) if is_integer(x.dtype) else x.dtype == dtype:
            return x
        low, high = limits(dtype)
        if x.known is not None and (not is_integer(dtype) or low <= x.known <= high):
            return self.constant(x.known, dtype)
        return self.node("Cast", dtype, [x], dtype, (0, 1) if x.dtype == "bool" else None)

    def select(self, condition: ScalarValue, yes: ScalarValue, no: ScalarValue) -> ScalarValue:
        if condition.known is not None or yes is no:
            return yes if condition.known else no
        span = min(yes.low, no.low), max(yes.high, no.high)
        return self.node("Select", yes.dtype, [condition, yes, no], span=span)

    def logical(self, kind: str, a: ScalarValue, b: ScalarValue) -> ScalarValue:
        for one, other in (a, b), (b, a):
            if one.known is not None:
                return other if one.known == (kind == "And") else one
        return self.node(kind, "bool", [a, b])

    # Integers

    def sum(self, terms: dict[ScalarValue, int], shift: int = 0) -> ScalarValue:
        """Of nodes that are not sums themselves."""
        nodes = sorted((node for node in terms if terms[node]), key=lambda node: node.serial)
        factors = [terms[node] for node in nodes]
        if factors == [1] and not shift:
            return nodes[0]
        ends = [sorted((node.low * terms[node], node.high * terms[node])) for node in nodes]
        low, high = (shift + sum(pair[side] for pair in ends) for side in (0, 1))
        return self.node("sum", "int64", nodes, (shift, *factors), (low, high))

    def linear(self, *pairs: tuple[ScalarValue, int], shift: int = 0) -> ScalarValue:
        """The sum of values times factors. The parts of a division that meet in it are joined."""
        terms: Counter[ScalarValue] = Counter()
        for value, factor in pairs:
            shift += value.shift * factor
            terms.update({node: own * factor for node, own in value.terms.items()})
        for node, factor in terms.items():
            if node.kind == "remainder" and factor:
                whole, divisor = node.args[0], node.detail
                quotient = self.divide(whole, divisor)[0]
                if all(terms[q] == n * factor * divisor for q, n in quotient.terms.items()):
                    moves = (node, -factor), (quotient, -factor * divisor), (whole, factor)
                    return self.linear(*terms.items(), *moves, shift=shift)
        return self.sum(terms, shift)

    def divide(self, x: ScalarValue, divisor: int) -> tuple[ScalarValue, ScalarValue]:
        """As `divmod`, by a positive number."""
        factors = x.terms.values()
        commons = {math.gcd(divisor, *(n for n in factors if abs(n) >= abs(m))) for m in factors}
        for common in sorted((commons | {divisor}) - {1}, reverse=True):
            whole, rest = self._parted(x, common)
            if rest.high < common:  # it cannot change the quotient
                quotient, remainder = self.divide(whole, divisor // common)
                return quotient, self.linear((remainder, common), (rest, 1))
        whole, rest = self._parted(x, divisor)
        if divisor == 1:
            return whole, rest
        inner = next(iter(rest.terms))
        if inner.kind == "quotient" and rest.terms == {inner: 1}:
            undivided = self.linear((inner.args[0], 1), shift=rest.shift * inner.detail)
            quotient = self.divide(undivided, inner.detail * divisor)[0]
        else:
            quotient = self.node("quotient", "int64", [rest], divisor, (0, rest.high // divisor))
        remainder = self.node("remainder", "int64", [rest], divisor, (0, divisor - 1))
        return self.linear((whole, 1), (quotient, 1)), remainder

    def unravel(self, flat: ScalarValue, shape: Sequence[int]) -> list[ScalarValue]:
        index: list[ScalarValue] = []
        for extent in reversed(shape):
            flat, last = self.divide(flat, extent)
            index.insert(0, last)
        return index

    def _parted(self, x: ScalarValue, divisor: int) -> tuple[ScalarValue, ScalarValue]:
        """Two values with x = first × divisor + second, the second small but never negative."""
        rest = self.sum({node: n for node, n in x.terms.items() if n % divisor}, x.shift)
        carry = rest.low // divisor
        whole = {node: n // divisor for node, n in x.terms.items() if n % divisor == 0}
        return self.sum(whole, carry), self.sum(rest.terms, rest.shift - carry * divisor)

    def extreme(self, kind: str, a: ScalarValue, b: ScalarValue) -> ScalarValue:
        """The "Min" or "Max"."""
        for lesser, greater in (a, b), (b, a):
            if lesser.high <= greater.low:
                return lesser if kind == "Min" else greater
        pick = min if kind == "Min" else max
        return self.node(kind, "int64", [a, b], span=(pick(a.low, b.low), pick(a.high, b.high)))

    def less(self, a: ScalarValue, b: ScalarValue, or_equal: bool = False) -> ScalarValue:
        difference = self.linear((a, 1), (b, -1), shift=-or_equal)
        if not difference.low < 0 <= difference.high:
            return self.constant(difference.high < 0, "bool")
        if not difference.fits("int32"):
            return self.node("LE" if or_equal else "LT", "bool", [a, b])
        # In lowest terms, the tests of a vector's elements are one.
        common = math.gcd(*difference.terms.values())
        reduced = self.sum({node: n // common for node, n in difference.terms.items()})
        return self.node("LT", "bool", [reduced, self.constant(-(difference.shift // common))])

    def whole(self, kind: str, a: ScalarValue, b: ScalarValue) -> ScalarValue:
        """One of TVM's operations on two integers, exactly or else in 64 bits."""
        if kind in ("Add", "Sub"):
            return self.linear((a, 1), (b, 1 if kind == "Add" else -1))
        if kind == "Mul":
            if a.known is not None or b.known is not None:
                return self.linear((b, a.known) if b.known is None else (a, b.known))
            ends = [p * q for p in (a.low, a.high) for q in (b.low, b.high)]
            return self.node(kind, "int64", [a, b], span=(min(ends), max(ends)))
        if kind in ("Min", "Max"):
            return self.extreme(kind, a, b)
        if kind in ("LT", "LE", "GT", "GE"):
            return self.less(*((a, b) if kind[0] == "L" else (b, a)), or_equal=kind[1] == "E")
        if kind in ("EQ", "NE"):
            if a is b or a.high < b.low or b.high < a.low:
                return self.constant((a is b) == (kind == "EQ"), "bool")
            return self.node(kind, "bool", [a, b])
        floors = kind in ("FloorDiv", "FloorMod") or (kind in ("Div", "Mod") and a.low >= 0)
        if floors and (b.known or 0) > 0 and max(a.high, -a.low) < 2**61:
            return self.divide(a, b.known)["Mod" in kind]
        return self.node(kind, "int64", [a, b])
