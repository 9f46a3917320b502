"""Sliding windows without weights, of any rank: the maximum, its gradient, and the mean."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from tunecli.core.sizes import larger, smaller
from tunecli.core.tensors import Tensor, is_integer
from tunecli.ops.base import Arrays, KeyProblem, random_array
from tunecli.ops.conv.definition import input_of
from tunecli.ops.conv.layer import Window
from tunecli.ops.conv.reference import channels_last, in_layout
from tunecli.ops.conv.shape import Padding
from tunecli.ops.fields import Sizes, per_axis, sides, spatial_letters
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.shaped import Floating, Image
from tunecli.ops.variable import FreeImage

LONGEST_NARROW_SUM = 128  # terms; more are added in float64


class Pooling(Image):
    kernel: Sizes = Field(description="one number, or one per spatial axis")
    stride: Sizes | None = Field(None, description="default: the kernel, as in PyTorch")
    dilation: Sizes = Field((1,), description="one number, or one per spatial axis")
    padding: Padding = Field(((0,),), description="as for a convolution; it never wins")
    ceil_mode: bool = Field(False, description="keeps a last window that sticks out")

    @model_validator(mode="after")
    def _settle_windows(self) -> Self:
        self._settle(stride=self.kernel if self.stride is None else self.stride)
        for key in "kernel", "stride", "dilation":
            self._settle(**{key: per_axis(key, getattr(self, key), self.rank)})
        pairs = []
        for size, reach, stride in self._spans():
            total = 0 if self.padding == "valid" else max(reach - (size - 1) % stride - 1, 0)
            pairs.append(
                (total // 2, total - total // 2)[:: -1 if self.padding == "same_lower" else 1]
            )
        named = isinstance(self.padding, str)
        if named and self.padding != "valid" and isinstance(self, FreeImage):
            self.refuse_same_padding(spatial_letters(self.rank), self.stride or ())
        self._settle(padding=tuple(pairs) if named else sides(self.padding, self.rank))
        for letter, w in zip(spatial_letters(self.rank), self.windows, strict=True):
            if w.out < 1:
                raise KeyProblem("kernel", f"is larger than the input along {letter}; pad more")
            starts = range(-w.before, min(w.out * w.stride - w.before, 0), w.stride)
            straddled = w.dilation > w.size and any(s % w.dilation >= w.size for s in starts)
            if straddled or w.before >= w.reach or (w.out - 1) * w.stride - w.before >= w.size:
                raise KeyProblem("padding", f"a window along {letter} holds only padding; pad less")
        return self

    def _spans(self) -> Iterator[tuple[int, int, int]]:
        reaches = ((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))
        return zip(self.in_size, reaches, self.stride or (), strict=True)

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        found = []
        for d, (size, reach, stride) in enumerate(self._spans()):
            before, after = map(int, self.padding[d])
            out = (size + before + after - reach + (stride - 1) * self.ceil_mode) // stride + 1
            if self.ceil_mode:  # but no window starts in the padding at the end
                out = larger(out - 1, smaller(out, (size + before + stride - 1) // stride))
            found.append(Window(size, out, self.kernel[d], stride, self.dilation[d], before))
        return tuple(found)

    @property
    def out_size(self) -> tuple[int, ...]:
        return tuple(window.out for window in self.windows)

    def flops(self) -> int:
        return 2 * math.prod(self.kernel + self.out_shape)

    def _taps(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each tap, its flat index in the image at each output, and whether it is inside."""
        for tap in np.ndindex(*self.kernel):
            places = np.ix_(
                *(
                    np.arange(w.out) * w.stride + t * w.dilation - w.before
                    for w, t in zip(self.windows, tap, strict=True)
                )
            )
            flat, inside = np.zeros((), int), np.ones((), bool)
            for place, size in zip(places, self.in_size, strict=True):
                flat, inside = flat * size + place, inside & (place >= 0) & (place < size)
            yield np.where(inside, flat, 0), inside[..., None]

    def _term(self, x: Any, at: Sequence[Expr]) -> tuple[list[Any], Expr, Expr, Expr]:
        """In TE, an output's taps; whether one is inside the image; its value; its flat index."""
        from tvm import te

        m, (n, c, outs) = Maths(), self.parts(at)
        taps = [te.reduce_axis((0, extent)) for extent in self.kernel]
        places, tests = zip(*map(input_of, self.windows, outs, taps), strict=True)
        flat = m.cast(places[0], "int64")
        for place, size in zip(places[1:], self.in_size[1:], strict=True):
            flat = flat * size + place
        inside = m.all(*itertools.chain(*tests))
        return taps, inside, m.cast(x[self.ordered(n, c, places)], self.wide), flat

    def _maxima(self, array: np.ndarray) -> list[np.ndarray]:
        """The values and their indices."""
        x = channels_last(array, self.layout).reshape(self.input[0], -1, self.channels)
        best = np.zeros((self.input[0], *self.out_size, self.channels), x.dtype)
        index = np.full(best.shape, -1)
        for flat, inside in self._taps():
            values = x[:, flat]
            wins = inside & ((index < 0) | (values > best) | np.isnan(values))
            best, index = np.where(wins, values, best), np.where(wins, flat[..., None], index)
        return [in_layout(best, self.layout), in_layout(index, self.layout)]


class MaxPool(FreeImage, Pooling):
    """PyTorch's max pools and ONNX's MaxPool. Tensors: `input`, `output`, `indices` (int64).

    An index is flat within its own image and channel (in 2-D, y × width + x), as in PyTorch: that
    of the first maximum, or of the last NaN. Unsupported from ONNX: `storage_order`.
    """

    names = ("max_pool1d", "max_pool2d", "max_pool3d")

    return_indices: bool = Field(True, description="false leaves out the second output")

    def outputs(self) -> Sequence[Tensor]:
        return [
            *super().outputs(),
            *([Tensor("indices", self.out_shape, "int64")] if self.return_indices else []),
        ]

    def default_tolerance(self) -> float:
        return 0.0

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        """After a ReLU, many maxima are tied at 0."""
        x = random_array(rng, self.inputs()[0])
        return {"input": x if signed else np.maximum(x, np.zeros((), x.dtype))}

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        return self._maxima(arrays["input"])[: 1 + self.return_indices]

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m = Maths()

        def largest(*at: Expr) -> Expr:
            taps, inside, value, _ = self._term(tensors["input"], at)
            return m.largest(m.guarded(inside, value, m.lowest(self.wide)), taps, keep_nan=True)

        def first(*at: Expr) -> Expr:
            """A NaN's index is stored negated, so that the last of them is the least."""
            taps, inside, value, flat = self._term(tensors["input"], at)
            key = m.select(m.equal(value, m.cast(output[at], self.wide)), flat, 2**62)
            if not is_integer(self.dtype):
                key = m.select(m.tirx.isnan(value), -1 - flat, key)
            return te.min(m.guarded(inside, key, 2**62), axis=taps)

        maxima = te.compute(self.out_shape, largest, "maxima")
        output = te.compute(self.out_shape, lambda *at: m.cast(maxima[at], self.dtype), "output")
        keys = te.compute(self.out_shape, first, "keys")
        indices = te.compute(self.out_shape, lambda *at: te.max(keys[at], -1 - keys[at]), "indices")
        return [output, indices][: 1 + self.return_indices]


class AveragePool(FreeImage, Pooling):
    """PyTorch's average pools and ONNX's AveragePool. Tensors: `input`, `output`.

    What a window of `ceil_mode` holds beyond the padding never counts.
    """

    names = ("avg_pool1d", "avg_pool2d", "avg_pool3d")

    dtype: Floating = Field("float32", description="of the input and the output")
    padding: Padding = Field(((0,),), description="as for a convolution")
    count_include_pad: bool = Field(True, description="the padding's zeros count in the mean")

    def counted(self) -> list[tuple[int, int]]:
        """For each axis, the range of the places that count."""
        pads = [map(int, pair) if self.count_include_pad else (0, 0) for pair in self.padding]
        pairs = zip(self.in_size, pads, strict=True)
        return [(-before, size + after) for size, (before, after) in pairs]

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        x = channels_last(arrays["input"], self.layout).reshape(self.input[0], -1, self.channels)
        sums = sum(np.where(inside, x[:, flat], 0) for flat, inside in self._taps())
        counts = np.ones(())
        for w, (low, high) in zip(self.windows, self.counted(), strict=True):
            starts = np.arange(w.out)[:, None] * w.stride - w.before
            places = starts + np.arange(w.kernel) * w.dilation
            counts = np.multiply.outer(counts, ((places >= low) & (places < high)).sum(1))
        return [in_layout(sums / counts[..., None], self.layout)]

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m = Maths()
        dtype = "float64" if math.prod(self.kernel) > LONGEST_NARROW_SUM else self.wide

        def total(*at: Expr) -> Expr:
            taps, inside, value, _ = self._term(tensors["input"], at)
            return te.sum(m.guarded(inside, m.cast(value, dtype), 0), axis=taps)

        def mean(*at: Expr) -> Expr:
            count: Expr = 1
            for w, out, bounds in zip(self.windows, self.parts(at)[2], self.counted(), strict=True):
                first, last = taps_within(m, w, out, *bounds)
                count *= last - first
            return m.cast(sums[at] / m.cast(count, dtype), self.dtype)

        sums = te.compute(self.out_shape, total, "sums")
        return [te.compute(self.out_shape, mean, "output")]


def taps_within(m: Maths, w: Window, out: Expr, low: int, high: int) -> tuple[Expr, Expr]:
    """The range of an output's taps that fall from `low` up to `high`. `out` is an expression."""
    start = out * w.stride - w.before
    first = m.tirx.max(-((start - low) // w.dilation), 0) if -w.before < low else 0
    if (w.size + w.after <= high) is True:
        return first, w.kernel
    return first, m.tirx.min(-((start - high) // w.dilation), w.kernel)


class MaxPoolBackward(Pooling):
    """The gradient of max_pool2d's input, described by its forward keys.

    Tensors: `grad_output`, `indices` (int64, from max_pool2d), `grad_input`. An index that lies
    outside its own window routes nothing.
    """

    names = ("max_pool2d_backward",)

    dtype: Floating = Field("float32", description="of both gradients")

    def inputs(self) -> Sequence[Tensor]:
        shape = self.out_shape
        return [Tensor("grad_output", shape, self.dtype), Tensor("indices", shape, "int64")]

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("grad_input", self.input, self.dtype)]

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        """The first case has a forward pass's indices; the second has some out of range."""
        indices = np.ascontiguousarray(self._maxima(rng.random(self.input, np.float32))[1])
        if not signed:
            indices.flat[1::53] += rng.choice([-(2**31), 2**32, 1, -1], indices.flat[1::53].size)
        return {"grad_output": random_array(rng, self.inputs()[0], signed), "indices": indices}

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        gradient, indices = (channels_last(arrays[t.name], self.layout) for t in self.inputs())
        out = np.zeros((self.input[0], math.prod(self.in_size), self.channels))
        for flat, inside in self._taps():
            routed = np.where(indices == flat[..., None], gradient, 0)
            out[:, flat[inside[..., 0]]] += routed[:, inside[..., 0]]
        return [in_layout(out.reshape(self.input[0], *self.in_size, -1), self.layout)]

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m = Maths()

        def total(*at: Expr) -> Expr:
            n, c, pixel = self.parts(at)
            terms = [te.reduce_axis((0, -(-w.reach // w.stride))) for w in self.windows]
            outs, tests = [], []
            for w, index, term in zip(self.windows, pixel, terms, strict=True):
                outs.append((index + w.before) // w.stride - term)
                shift = (index + w.before) % w.stride + term * w.stride
                tests += [
                    m.within(outs[-1], w.out),
                    shift < w.reach,
                    m.equal(shift % w.dilation, 0),
                ]
            source = self.ordered(n, c, outs)
            own = m.cast(pixel[0], "int64") * self.in_size[1] + pixel[1]
            gradient = m.cast(tensors["grad_output"][source], self.wide)
            routed = m.select(m.equal(tensors["indices"][source], own), gradient, 0)
            return te.sum(m.guarded(m.all(*tests), routed, 0), axis=terms)

        sums = te.compute(self.input, total, "sums")
        return [te.compute(self.input, lambda *at: m.cast(sums[at], self.dtype), "grad_input")]


class BoxBlur(Image):
    """The mean of a window around each pixel, zero outside the image. Tensors: `input`, `output`.

    An even window reaches one pixel further after its centre than before it.
    """

    names = ("box_blur",)

    dtype: Floating = Field("float32", description="of the input and the output")
    kernel: Sizes = Field(description="one number, or the window's height and width")

    @model_validator(mode="after")
    def _settle_kernel(self) -> Self:
        self._settle(kernel=per_axis("kernel", self.kernel, 2))
        return self

    @property
    def windows(self) -> tuple[Window, ...]:
        pairs = zip(self.in_size, self.kernel, strict=True)
        return tuple(Window(size, size, k, before=(k - 1) // 2) for size, k in pairs)

    def flops(self) -> int:
        return (sum(self.kernel) + 1) * math.prod(self.input)

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        from scipy.ndimage import correlate1d

        x = arrays["input"]
        for axis, k in zip(self.parts(range(4))[2], self.kernel, strict=True):
            x = correlate1d(x, np.full(k, 1 / k), axis, mode="constant", origin=k % 2 - 1)
        return [x]

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m = Maths()

        def summed(x: Any, axis: int, window: Window) -> Any:
            def total(*at: Expr) -> Expr:
                tap = te.reduce_axis((0, window.kernel))
                index, tests = input_of(window, at[axis], tap)
                value = m.cast(x[(*at[:axis], index, *at[axis + 1 :])], self.wide)
                return te.sum(m.guarded(m.all(*tests), value, 0), axis=tap)

            return te.compute(self.input, total, f"sums{axis}")

        sums = tensors["input"]
        for axis, window in zip(self.parts(range(4))[2], self.windows, strict=True):
            sums = summed(sums, axis, window)
        share = m.number(1 / math.prod(self.kernel), self.wide)
        return [te.compute(self.input, lambda *at: m.cast(sums[at] * share, self.dtype), "output")]
