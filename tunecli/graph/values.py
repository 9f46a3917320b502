"""A model's tensor as a view of a flat one, so that most reshapes and permutations cost nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from tunecli.core.sizes import Extent, usual


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Of a tensor whose axes lie in memory in this order, the outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = 0 if shape[axis] == 1 else step
        step *= shape[axis]
    return tuple(strides)


def order_of(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes, the outermost first. Those with the stride 0 have one element, and go first."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -(usual(strides[axis]) or math.inf)))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(list(order).index(axis) for axis in range(len(order)))


@dataclass(frozen=True)
class Value:
    """All the elements of the tensor `name`. An axis of one element has the stride 0."""

    name: str
    dtype: str
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]

    @property
    def size(self) -> Extent:
        return math.prod(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        return order_of(self.strides)

    def lies_in(self, order: Sequence[int]) -> bool:
        return self.strides == dense_strides(self.shape, order)

    def permuted(self, order: Sequence[int]) -> "Value":
        shape, strides = (
            tuple(each[axis] for axis in order) for each in (self.shape, self.strides)
        )
        return replace(self, shape=shape, strides=strides)

    def reshaped(self, shape: Sequence[int]) -> "Value | None":
        """None if that needs a copy: where axes would merge that are not neighbours in memory."""
        old = [(n, stride) for n, stride in zip(self.shape, self.strides, strict=True) if n != 1]
        strides, have, wanted = [0] * len(shape), 1, 1
        # From the innermost axis outward, old and new axes fall into groups of equal size.
        for axis in reversed([axis for axis, n in enumerate(shape) if n != 1]):
            if have == wanted:
                (have, step), wanted = old.pop(), 1
            strides[axis], wanted = step * wanted, wanted * shape[axis]
            while usual(have) < usual(wanted):
                size, stride = old.pop()
                if stride != step * have:
                    return None
                have *= size
        return replace(self, shape=tuple(shape), strides=tuple(strides))


def broadcast_shape(shapes: Sequence[Sequence[Extent]]) -> tuple[Extent, ...] | None:
    """As in NumPy. None unless they fit together at every size."""
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    sizes = [set(column) - {1} or {1} for column in columns]
    return None if any(len(each) > 1 for each in sizes) else tuple(n for (n,) in reversed(sizes))
