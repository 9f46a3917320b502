"""The one form in which templates see convolutions, their gradients and matrix products."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tunecli.core.sizes import usual
from tunecli.core.tensors import Tensor, is_integer
from tunecli.ops.base import Op
from tunecli.ops.formula import Formula, X


@dataclass(frozen=True)
class Window:
    """One spatial axis. Tap t joins

    output o to input  o * stride + t * dilation - before,  or, transposed,
    input i to output  i * stride + t * dilation - before.
    """

    size: int
    out: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    transposed: bool = False

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """The padding at the far end; negative where the last elements go unused."""
        coarse, fine = (self.size, self.out) if self.transposed else (self.out, self.size)
        return (coarse - 1) * self.stride + self.reach - self.before - fine

    @property
    def tuned(self) -> "Window":
        """At the size that a variable kernel is tuned for."""
        return replace(self, size=usual(self.size), out=usual(self.out))

    @property
    def pointwise(self) -> bool:
        return (self.kernel, self.stride, self.before, self.size) == (1, 1, 0, self.out)


@dataclass(frozen=True)
class View:
    """Where the elements of a tensor lie, as strides in elements.

    `outer` steps through the batch, or through a weight's or bias's output channels within a
    group. `channel` steps through the channels within a group: for a weight, the input's.
    """

    name: str
    dtype: str
    outer: int
    group: int
    channel: int = 0
    spatial: tuple[int, ...] = ()
    ring: int = 0  # if set, only so many rows of the first spatial axis are kept, in rotation

    @property
    def tuned(self) -> "View":
        outer, group, channel, *spatial = map(
            usual, (self.outer, self.group, self.channel, *self.spatial)
        )
        return replace(self, outer=outer, group=group, channel=channel, spatial=tuple(spatial))

    def pitched(self, pitch: int | None) -> "View":
        """Of an image with its channels last, with `pitch` elements between its pixels if given."""
        if not pitch:
            return self
        outer, *spatial = (n // self.spatial[-1] * pitch for n in (self.outer, *self.spatial))
        return replace(self, outer=outer, spatial=tuple(spatial))

    def at(self, outer: Any, group: Any, channel: Any = 0, spatial: Sequence[Any] = ()) -> Any:
        if self.ring and spatial:
            spatial = [spatial[0] % self.ring, *spatial[1:]]
        terms = zip(
            (outer, *spatial, group, channel),
            (self.outer, *self.spatial[: len(spatial)], self.group, self.channel),
            strict=True,
        )
        return sum(index * stride for index, stride in terms if stride)


@dataclass(frozen=True)
class Layer:
    """y[n, g, k, o…] = epilogue(bias + Σ x[n, g, c, i…] * w[k, g, c, t…], residual)."""

    batch: int
    groups: int
    in_channels: int  # per group
    out_channels: int  # per group
    windows: tuple[Window, ...]
    x: View
    w: View
    y: View
    bias: View | None = None
    residual: View | None = None
    epilogue: Formula = X  # of `x` and, if there is one, `residual`
    constant_weights: bool = True  # false: they are packed in every call
    variant: str = ""  # tells apart the plans of one layer that a kernel holds

    def region(self, role: str) -> str:
        """The name of a region of memory that is this layer's own."""
        return f"{self.w.name}{self.variant}_{role}"

    @cached_property
    def tuned(self) -> "Layer":
        """At the size that a variable kernel is tuned for."""
        views: dict[str, Any] = {
            role: view.tuned for role, view in vars(self).items() if isinstance(view, View)
        }
        windows = tuple(window.tuned for window in self.windows)
        return replace(self, batch=usual(self.batch), windows=windows, **views)

    @cached_property
    def taps(self) -> int:
        return math.prod(window.kernel for window in self.windows)

    @cached_property
    def in_size(self) -> tuple[int, ...]:
        return tuple(window.size for window in self.windows)

    @cached_property
    def out_size(self) -> tuple[int, ...]:
        return tuple(window.out for window in self.windows)

    @cached_property
    def weights(self) -> int:
        return self.groups * self.in_channels * self.out_channels * self.taps

    @property
    def flops(self) -> int:
        positions = math.prod(w.size if w.transposed else w.out for w in self.windows)
        return 2 * self.batch * positions * self.weights

    @property
    def sum_dtype(self) -> str:
        return sum_dtype(self.x.dtype)


def sum_dtype(dtype: str) -> str:
    """The type in which products of `dtype` are added up."""
    return "int32" if is_integer(dtype) else "float64" if dtype == "float64" else "float32"


def strides_of(layout: str, sizes: Mapping[str, int]) -> dict[str, int]:
    return {c: math.prod(sizes[d] for d in layout[at + 1 :]) for at, c in enumerate(layout)}


def image_view(tensor: Tensor, layout: str, groups: int) -> View:
    """Of a tensor in a layout such as NHWC."""
    sizes = dict(zip(layout, tensor.shape, strict=True))
    stride = strides_of(layout, sizes)
    spatial = tuple(stride[c] for c in layout if c not in "NC")
    group = stride["C"] * sizes["C"] // groups
    return View(tensor.name, tensor.dtype, stride["N"], group, stride["C"], spatial)


class LayeredOp(Op):
    """An operator that is one layer, or several in a row.

    A view that names none of the operator's tensors is an intermediate, for the template to place.
    """

    @abstractmethod
    def lowered(self) -> tuple[Layer, ...]: ...

    def formulas(self) -> list[Formula]:
        return [layer.epilogue for layer in self.lowered()]

    def flops(self) -> int:
        return sum(layer.flops for layer in self.lowered())
