"""A model's tensor as a view of a flat one, so that most reshapes and permutations cost nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Of a tensor whose axes lie in memory in this order, the outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step if shape[axis] > 1 else 0
        step *= shape[axis]
    return tuple(strides)


def order_of(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes, the outermost first. Those with the stride 0 have one element, and go first."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -(strides[axis] or math.inf)))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(list(order).index(axis) for axis in range(len(order)))


@dataclass(frozen=True)
class Value:
    """All the elements of the tensor `name`. An axis of one element has the stride 0."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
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
        runs: list[list[int]] = []  # the size and the stride of each run of axes that can merge
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = [runs[-1][0] * size, stride]
            elif size > 1:
                runs.append([size, stride])
        strides = []
        for size in shape:
            if size == 1:
                strides.append(0)
                continue
            if runs[0][0] % size:
                return None
            runs[0][0] //= size
            strides.append(runs[0][0] * runs[0][1])
            if runs[0][0] == 1:
                runs.pop(0)
        return replace(self, shape=tuple(shape), strides=tuple(strides))
