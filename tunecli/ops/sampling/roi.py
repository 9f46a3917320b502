"""Pooling regions of interest into a grid of bins."""

import math
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field

from tunecli.core.tensors import Tensor, numpy_dtype
from tunecli.ops.base import Arrays
from tunecli.ops.conv.reference import channels_last, in_layout
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.sampling.crop import Boxes
from tunecli.ops.sampling.interpolation import FAR, Interpolator, Tap, corners
from tunecli.ops.sampling.interpolation_reference import bounded, clip_pixels, neighbours
from tunecli.ops.shaped import Positive


class RoiPooling(Boxes):
    """Boxes come as rows of (batch, x1, y1, x2, y2), and are pooled axis by axis."""

    spatial_scale: Positive = Field(1.0, description="from the boxes' units to the input's pixels")

    @property
    def scale(self) -> float:
        return float(np.dtype(self.wide).type(self.spatial_scale))

    def inputs(self) -> Sequence[Tensor]:
        return [*super().inputs(), Tensor("rois", (self.boxes, 5), self.dtype)]

    def flops(self) -> int:
        """For boxes of a quarter of the image's height and width."""
        reads = math.prod(n // 4 // out + 2 for n, out in zip(self.in_size, self.size, strict=True))
        return 2 * reads * math.prod(self.out_shape)

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        boxes, images = self.random_boxes(rng)
        if signed and getattr(self, "aligned", False):  # other libraries refuse these reversed
            boxes = np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)
        boxes *= self.in_size[::-1] * 2
        boxes[::4] = np.round(boxes[::4] * 2) / 2  # on the ties of rounding
        rois = np.column_stack([images, boxes / self.spatial_scale]).clip(-6e4, 6e4)
        stored = rois.astype(np.float32).astype(numpy_dtype(self.dtype))
        return super().test_inputs(rng, signed) | {"rois": stored}

    def image_of(self, m: Maths, row: Sequence[Expr]) -> Expr:
        """The batch index of a row in float64, or -1 if it is out of range."""
        image = m.let(m.cast(m.clamp(row[0], -1, self.input[0]), "int32"))
        return m.select(image < self.input[0], image, -1)

    def _edges(self, m: Maths, row: Sequence[Expr], axis: int) -> list[Expr]:
        scale = m.number(self.scale, "float64")
        return [m.clamp(row[corner - axis] * scale, -FAR, FAR) for corner in (2, 4)]

    @abstractmethod
    def bin(self, m: Maths, row: Sequence[Expr], axis: int, index: Expr) -> list[Expr]:
        """Numbers in float64 that describe one bin along one axis. The first counts its terms."""

    @abstractmethod
    def _pool(self, m: Maths, pixel: Any, bins: list[list[Expr]], terms: list[Any]) -> Expr:
        """The reduction over a bin."""

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m = Maths()

        def row(box: Expr) -> list[Expr]:
            return [m.cast(tensors["rois"][box, column], "float64") for column in range(5)]

        numbers = len(self.bin(m, row(0), 0, 0))

        def table(axis: int) -> Any:
            def entry(which: Expr, box: Expr, index: Expr) -> Expr:
                return m.choose(which, self.bin(m, row(box), axis, index))

            return te.compute((numbers, self.boxes, self.size[axis]), entry, f"bins{axis}")

        tables = [table(0), table(1)]
        images = te.compute((self.boxes,), lambda box: self.image_of(m, row(box)), "images")

        def pooled(*at: Expr) -> Expr:
            box, channel, index = self.parts(at)
            bins = [[tables[d][n, box, index[d]] for n in range(numbers)] for d in (0, 1)]
            terms = [te.reduce_axis((0, m.tirx.max(m.cast(b[0], "int32"), 1))) for b in bins]
            image = m.tirx.max(images[box], 0)

            def pixel(where: Sequence[Expr]) -> Expr:
                return m.cast(tensors["input"][self.ordered(image, channel, where)], self.wide)

            return self._pool(m, pixel, bins, terms)

        pools = te.compute(self.out_shape, pooled, "pools")

        def finished(*at: Expr) -> Expr:
            box, _, index = self.parts(at)
            filled = [tables[d][0, box, index[d]] > 0 for d in (0, 1)]
            kept = m.all(images[box] >= 0, *filled)
            return m.cast(m.select(kept, pools[at], 0), self.dtype)

        return [te.compute(self.out_shape, finished, "output")]

    @abstractmethod
    def _pool_axis(self, x: np.ndarray, axis: int, low: float, high: float) -> np.ndarray:
        """The reference along the first axis of `x`, which it moves to the second place."""

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        images = channels_last(arrays["input"], self.layout)
        out = np.zeros((self.boxes, *self.size, self.channels))
        for box, (image, *edges) in enumerate(arrays["rois"]):
            if -1 < image < len(images):
                x1, y1, x2, y2 = bounded(np.array(edges) * self.scale)
                rows = self._pool_axis(images[int(image)], 0, y1, y2)
                out[box] = self._pool_axis(rows, 1, x1, x2)
        return [in_layout(out, self.layout)]


class RoiPool(RoiPooling):
    """torchvision's roi_pool: the maximum of each bin. Tensors: `input`, `rois`, `output`.

    `rois` holds rows of (batch, x1, y1, x2, y2). A malformed box is 1×1. An empty bin, or a batch
    index out of range, gives 0. A NaN in the input is passed over.
    """

    names = ("roi_pool",)

    def bin(self, m: Maths, row: Sequence[Expr], axis: int, index: Expr) -> list[Expr]:
        """Its length and its first pixel."""
        edges = (m.stepped(edge, self.wide) for edge in self._edges(m, row, axis))
        # C's rounding, ties away from zero. A smaller nudge is lost in CUDA C's 15 decimals.
        nudge = m.number(1 + 1e-12, "float64")
        low, high = (m.let(m.rounded(x * nudge, "round")) for x in edges)
        extent = m.stepped(m.tirx.max(high - low + 1, 1), self.wide)
        length = m.stepped(extent / self.size[axis], self.wide)
        first, last = (
            m.rounded(m.stepped((m.cast(index, "float64") + n) * length, self.wide), rounding) + low
            for n, rounding in enumerate(("floor", "ceil"))
        )
        first, last = (m.clamp(x, 0, self.in_size[axis]) for x in (first, last))
        return [last - first, first]

    def _pool(self, m: Maths, pixel: Any, bins: list[list[Expr]], terms: list[Any]) -> Expr:
        where = [
            m.clamp(m.cast(first, "int32") + term, 0, size - 1)
            for (_, first), term, size in zip(bins, terms, self.in_size, strict=True)
        ]
        return m.largest(pixel(where), terms, keep_nan=False)

    def _pool_axis(self, x: np.ndarray, axis: int, low: float, high: float) -> np.ndarray:
        real = np.dtype(self.wide).type
        start, end = (int(math.copysign(abs(float(real(v))) + 0.5, v)) for v in (low, high))
        length = real(max(end - start + 1, 1)) / real(self.size[axis])
        bins = []
        for index in range(self.size[axis]):
            first, last = math.floor(real(index) * length), math.ceil(real(index + 1) * length)
            part = x[max(start + first, 0) : max(start + last, 0)]
            bins.append(np.fmax.reduce(part, initial=-np.inf) if len(part) else np.zeros_like(x[0]))
        return np.stack(bins, 1)


class RoiAlign(RoiPooling):
    """torchvision's roi_align and ONNX's RoiAlign. Tensors: `input`, `rois`, `output`.

    Each bin is the mean of bilinear samples. `rois` holds rows of (batch, x1, y1, x2, y2). Unless
    `aligned`, a malformed box is 1×1. A sample more than a pixel outside, or a batch index out of
    range, gives 0. Unsupported from ONNX: `mode` max.
    """

    names = ("roi_align",)

    sampling_ratio: int = Field(
        0, ge=-1, le=64, description="samples per bin and axis; 0 or -1: the bin's size, rounded up"
    )
    aligned: bool = Field(False, description="shifts boxes by half a pixel: ONNX's half_pixel")

    def model_post_init(self, context: Any) -> None:
        self._settle(sampling_ratio=max(self.sampling_ratio, 0))

    def flops(self) -> int:
        fixed = 2 * (2 * self.sampling_ratio) ** 2 * math.prod(self.out_shape)
        return min(fixed, super().flops()) or super().flops()

    def most_samples(self, axis: int) -> int:
        """Of one bin. Adaptive ones are over half a pixel apart, and only those inside count."""
        return self.sampling_ratio or 2 * self.in_size[axis] + 6

    def bin(self, m: Maths, row: Sequence[Expr], axis: int, index: Expr) -> list[Expr]:
        """The samples to take, the first's number in the box, the samples per bin, and the box."""
        low, high = self._edges(m, row, axis)
        start = m.let(low - 0.5 * self.aligned)
        extent = m.let(high - low if self.aligned else m.tirx.max(high - low, 1))
        bins, index = self.size[axis], m.cast(index, "float64")
        if self.sampling_ratio:
            each = m.number(self.sampling_ratio, "float64")
            return [each, index * each, each, start, extent]
        each = m.rounded(m.stepped(m.stepped(extent, self.wide) / bins, self.wide), "ceil")
        each = m.let(m.tirx.max(each, 0))
        # Only samples near the image are visited, so a huge box costs no more than the image.
        first, last = (
            m.clamp(
                m.rounded((edge - start) * (each * bins) / extent - 0.5, "floor") + spare,
                index * each,
                (index + 1) * each,
            )
            for edge, spare in ((-1, 0), (self.in_size[axis], 2))
        )
        count = m.clamp(last - first, 0, self.most_samples(axis))
        return [count, first, m.tirx.max(each, 1), start, extent]

    def sample(
        self, m: Maths, numbers: Sequence[Expr], axis: int, term: Expr
    ) -> tuple[list[Tap], Expr]:
        """A sample's taps, with their share of the mean, and whether it lies inside."""
        (_, first, each, start, extent), size = numbers, self.in_size[axis]
        halves = (first + m.cast(term, "float64")) * 2 + 1
        x = m.let(start + extent * halves / (each * (2 * self.size[axis])))
        taps, _ = Interpolator("linear", self.wide).taps(m, m.clamp(x, 0, size - 1), size)
        share = m.let(m.cast(1 / each, self.wide))
        return [Tap(tap.index, tap.weight * share) for tap in taps], m.all(x >= -1, x <= size)

    def _pool(self, m: Maths, pixel: Any, bins: list[list[Expr]], terms: list[Any]) -> Expr:
        axes, inside = zip(*(self.sample(m, bins[d], d, terms[d].var) for d in (0, 1)), strict=True)
        value = sum(weight * pixel(where) for where, weight in corners(axes))
        return m.tirx.sum(m.guarded(m.all(*inside), value, 0), axis=terms)

    def _pool_axis(self, x: np.ndarray, axis: int, low: float, high: float) -> np.ndarray:
        real, count = np.dtype(self.wide).type, self.size[axis]
        start, extent = (low - 0.5, high - low) if self.aligned else (low, max(high - low, 1))
        each = self.sampling_ratio or max(math.ceil(real(extent) / real(count)), 0)

        def place(number: Any) -> Any:
            return start + extent * (number + 0.5) / (each * count)

        bins = []
        for index in range(count):
            numbers = range(index * each, (index + 1) * each)
            if extent > 0:
                first = bisect_left(numbers, -1, key=place)
                numbers = numbers[first : bisect_right(numbers, len(x), key=place)]
            at = place(np.array(numbers, float))
            at = clip_pixels(at[(at >= -1) & (at <= len(x))], len(x))
            pixels, weights = neighbours(at, "linear")
            rows = x[clip_pixels(pixels.ravel(), len(x))]
            bins.append(np.tensordot(weights.ravel(), rows, 1) / max(each, 1))
        return np.stack(bins, 1)
