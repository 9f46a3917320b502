"""Operators that interpolate at points which one of their tensors gives."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tunecli.ops.maths import Expr, Maths, unravel
from tunecli.ops.sampling.interpolation import Tap
from tunecli.ops.shaped import Laid


@dataclass(frozen=True)
class Operand:
    """The element `start + position * stride` of a flattened tensor."""

    name: str
    start: Expr
    stride: int


@dataclass(frozen=True)
class Sample:
    image: Expr  # inside the batch
    axes: Sequence[Sequence[Tap]]
    inside: Expr  # if not, the sample is the operator's `fill`, whatever its taps read


class Points(Laid):
    """Positions count through an output image, row by row. Each has `points` samples."""

    @property
    def points(self) -> int:
        return 1

    @property
    def fill(self) -> float:
        return 0.0

    @property
    @abstractmethod
    def taps(self) -> int:
        """Along each axis."""

    @abstractmethod
    def operands(self, outer: Expr, point: Expr) -> Sequence[Operand]:
        """What `locate` needs for a point of the output image `outer`."""

    @abstractmethod
    def locate(
        self, m: Maths, values: Sequence[Expr], outer: Expr, point: Expr, at: Sequence[Expr]
    ) -> Sample:
        """Where the output pixel `at` samples. The operands' values come as float64."""


def define_sampler(op: Any, tensors: dict[str, Any]) -> Callable[..., Expr]:
    """Stages that tabulate each sample's taps, and a function that interpolates with them."""
    from tvm import te

    m = Maths()

    def table(name: str, entries: Callable[[Sample], list[Expr]], count: int) -> Any:
        def entry(outer: Expr, point: Expr, which: Expr, *at: Expr) -> Expr:
            position = sum(i * math.prod(op.out_size[d + 1 :]) for d, i in enumerate(at))
            values = []
            for operand in op.operands(outer, point):
                tensor = tensors[operand.name]
                index = unravel(
                    operand.start + position * operand.stride, [*map(int, tensor.shape)]
                )
                values.append(m.cast(tensor[index], "float64"))
            return m.choose(which, entries(op.locate(m, values, outer, point, at)))

        return te.compute((op.out_shape[0], op.points, count, *op.out_size), entry, name)

    def indices_of(s: Sample) -> list[Expr]:
        image = m.select(s.inside, m.cast(s.image, "int32"), -1)
        return [*(tap.index for axis in s.axes for tap in axis), image]

    count = op.rank * op.taps
    indices = table("indices", indices_of, count + 1)
    weights = table("weights", lambda s: [tap.weight for axis in s.axes for tap in axis], count)

    def interpolate(outer: Expr, point: Expr, channel: Expr, at: Sequence[Expr]) -> Expr:
        image = indices[(outer, point, count, *at)]

        def along(pixel: list[Expr]) -> Expr:
            if len(pixel) == op.rank:
                index = op.ordered(image, channel, pixel)
                return m.cast(tensors["input"][index], op.wide)
            taps = [(outer, point, len(pixel) * op.taps + tap, *at) for tap in range(op.taps)]
            return sum(weights[tap] * along([*pixel, indices[tap]]) for tap in taps)

        return m.guarded(image >= 0, along([]), op.fill)

    return interpolate


def define_points(op: Any, tensors: dict[str, Any]) -> Sequence[Any]:
    """Of an operator whose output is its samples."""
    from tvm import te

    interpolate = define_sampler(op, tensors)

    def value(*at: Expr) -> Expr:
        outer, channel, pixel = op.parts(at)
        return Maths().cast(interpolate(outer, 0, channel, pixel), op.dtype)

    return [te.compute(op.out_shape, value, "output")]
