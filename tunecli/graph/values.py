"""A model's tensor as a view of a flat one, so that most reshapes and permutations cost nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest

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

    def reshaped(self, shape: Sequence[Extent]) -> "Value | None":
        """None if that needs a copy: where axes would merge that are not neighbours in memory."""
        strides = [0] * len(shape)
        for old, new in _groups(self.shape, shape):
            pairs = pairwise(old)
            if any(self.strides[a] != self.strides[b] * self.shape[b] for a, b in pairs):
                return None
            step = self.strides[old[-1]]
            for axis in reversed(new):
                strides[axis], step = step, step * shape[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def order_for(self, shape: Sequence[Extent]) -> list[int]:
        """The order of axes, most like the present one, in which it could be so reshaped."""
        groups = [old for old, _ in _groups(self.shape, shape)]
        groups.sort(key=lambda axes: -max(usual(self.strides[axis]) for axis in axes))
        single = [axis for axis, size in enumerate(self.shape) if size == 1]
        return single + [axis for axes in groups for axis in axes]


def _groups(old: Sequence[Extent], new: Sequence[Extent]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that have equal sizes in both shapes, without axes of size 1."""
    waiting = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new)]
    while waiting[0]:
        before, after = [waiting[0].pop(0)], [waiting[1].pop(0)]
        while (have := math.prod(old[a] for a in before)) != (
            wanted := math.prod(new[a] for a in after)
        ):
            if waiting[0] and usual(have) <= usual(wanted):
                before.append(waiting[0].pop(0))
            else:
                after.append(waiting[1].pop(0))
        yield before, after


def broadcast_shape(shapes: Sequence[Sequence[Extent]]) -> tuple[Extent, ...] | None:
    """As in NumPy. None unless they fit together at every size."""
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    sizes = [set(column) - {1} or {1} for column in columns]
    return None if any(len(each) > 1 for each in sizes) else tuple(n for (n,) in reversed(sizes))
