"""Resizing images and volumes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from tunecli.core.sizes import usual
from tunecli.core.tensors import is_integer
from tunecli.ops.base import Arrays, KeyProblem
from tunecli.ops.fields import Sizes, choice, per_axis, spatial_letters
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.sampling.interpolation import CUBIC_A, FAR, TAPS, Interpolator, Method, Tap
from tunecli.ops.sampling.interpolation_reference import neighbours
from tunecli.ops.shaped import Image, Positives
from tunecli.ops.variable import FreeImage

_Coordinates = Literal[
    "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"
]
_Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "round"]
Coordinates = Annotated[_Coordinates, choice(_Coordinates)]
Rounding = Annotated[_Rounding, choice(_Rounding)]
_HALF = Fraction(1, 2)


def exact(scale: float) -> Fraction:
    """The fraction that was meant: 0.6 is 3/5, also after a trip through float32."""
    simple = Fraction(scale).limit_denominator(10_000)
    close = math.isclose(simple, scale, rel_tol=2**-22)
    return simple if close else Fraction(scale).limit_denominator(2**24)


@dataclass(frozen=True)
class ResizedAxis:
    """Output o of one axis reads around the coordinate `o * step + shift`."""

    size: int
    out: int
    step: Fraction
    shift: Fraction
    filter: Interpolator

    @property
    def count(self) -> int:
        return TAPS[self.filter.method]

    def taps(self, m: Maths, out: Expr) -> list[Tap]:
        """Whole numbers and one division, so a coordinate that is a half or a whole is exact."""
        unit = math.lcm(self.step.denominator, self.shift.denominator)
        step, shift, unit = (m.number(int(n * unit), "float64") for n in (self.step, self.shift, 1))
        taps, _ = self.filter.taps(m, (m.cast(out, "float64") * step + shift) / unit, self.size)
        if not self.filter.zeros:
            return taps
        total = m.let(sum(tap.weight for tap in taps))
        return [Tap(tap.index, tap.weight / total) for tap in taps]


class Resampling(FreeImage, Image):
    """A resize, however it is spelled."""

    method: Method = Field("nearest", description="integer tensors take only nearest")

    def scales(self) -> list[Fraction]:
        return [
            Fraction(*map(usual, pair)) for pair in zip(self.out_size, self.in_size, strict=True)
        ]

    def rules(self) -> tuple[str, Interpolator]:
        """The coordinate transform, and the filter."""
        raise NotImplementedError

    def _check_sizes(self, key: str) -> None:
        if is_integer(self.dtype) and self.method != "nearest":
            raise KeyProblem("method", f"{self.dtype} takes only nearest; use a floating dtype")
        if not all(1 <= size <= FAR for size in self.in_size + self.out_size):
            raise KeyProblem(key, f"gives {list(self.out_size)}; sizes must be from 1 to 2^30")

    def _check_variable(self) -> None:
        """The samples must lie the same way at every size."""
        mode, scales = self.rules()[0], getattr(self, "scale", None) or [None] * self.rank
        for letter, scale in zip(spatial_letters(self.rank), scales, strict=True):
            if letter not in (self.variable or ()):
                continue
            if scale is None:
                raise KeyProblem("variable", f"to free {letter}, give scale in place of size")
            if mode == "align_corners":
                raise KeyProblem("variable", f"{mode} samples each size of {letter} differently")
            steady = self.op.startswith("resize") and mode in ("half_pixel", "asymmetric")
            if not steady and exact(scale).denominator != 1:
                raise KeyProblem("variable", f"to free {letter} here, its scale must be whole")

    @cached_property
    def axes(self) -> tuple[ResizedAxis, ...]:
        mode, rule = self.rules()
        axes = []
        for size, out, scale in zip(self.in_size, self.out_size, self.scales(), strict=True):
            step, shift = 1 / scale, _HALF / scale - _HALF
            if mode == "align_corners":
                step = Fraction(size - 1, max(out - 1, 1))
            if mode in ("align_corners", "asymmetric") or (mode, out) == ("pytorch_half_pixel", 1):
                shift = Fraction(0)
            if mode == "half_pixel_symmetric":
                shift += (usual(size) - usual(out) / scale) / 2
            whole = step.denominator == shift.denominator == 1  # there is nothing to blend
            axes.append(
                ResizedAxis(
                    size, out, step, shift, Interpolator("nearest", self.wide) if whole else rule
                )
            )
        return tuple(axes)

    def flops(self) -> int:
        return 2 * math.prod(axis.count for axis in self.axes) * math.prod(self.out_shape)

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m = Maths()

        def table(d: int, part: str) -> Any:
            axis = self.axes[d]

            def entry(tap: Expr, out: Expr) -> Expr:
                return m.choose(tap, [getattr(each, part) for each in axis.taps(m, out)])

            return te.compute((axis.count, axis.out), entry, f"{part}{d}")

        indices, weights = ([table(d, p) for d in range(self.rank)] for p in ("index", "weight"))
        blended = any(axis.count > 1 for axis in self.axes)

        def value(*at: Expr) -> Expr:
            n, c, outs = self.parts(at)
            taps = [te.reduce_axis((0, axis.count)) if blended else 0 for axis in self.axes]
            entries = list(zip(taps, outs, strict=True))
            pixel = [index[entry] for index, entry in zip(indices, entries, strict=True)]
            found = tensors["input"][self.ordered(n, c, pixel)]
            if not blended:
                return found
            factors = (weight[entry] for weight, entry in zip(weights, entries, strict=True))
            return te.sum(math.prod(factors) * m.cast(found, self.wide), axis=taps)

        sums = te.compute(self.out_shape, value, "sums")
        return [te.compute(self.out_shape, lambda *at: m.cast(sums[at], self.dtype), "output")]

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        mode, rule = self.rules()
        x: Any = arrays["input"]
        for d, out, scale in zip(
            self.parts(range(x.ndim))[2], self.out_size, self.scales(), strict=True
        ):
            size = x.shape[d]
            sources = [_source(mode, o, size, out, scale) for o in range(out)]
            if self.method == "nearest" or all(s.denominator == 1 for s in sources):
                x = x.take([_ROUNDINGS[rule.rounding](s) for s in sources], d, mode="clip")
                continue
            pixels, weights = neighbours(np.array(sources, float), self.method, rule.cubic_a)
            if rule.zeros:
                weights *= (pixels >= 0) & (pixels < size)
                weights /= weights.sum(0)
            weights = weights.reshape(*weights.shape, *[1] * (x.ndim - d - 1))
            x = sum(x.take(p, d, mode="clip") * w for p, w in zip(pixels, weights, strict=True))
        return [x]


_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: math.ceil(x - _HALF),
    "round_prefer_ceil": lambda x: math.floor(x + _HALF),
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
}


def _source(mode: str, o: int, size: int, out: int, scale: Fraction) -> Fraction:
    """ONNX's formulas, in exact arithmetic."""
    if out == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return Fraction(0)
    if mode == "align_corners":
        return Fraction(o * (size - 1), out - 1)
    if mode == "asymmetric":
        return o / scale
    offset = size * _HALF * (1 - out / (scale * size)) if mode == "half_pixel_symmetric" else 0
    return offset + (o + _HALF) / scale - _HALF


class Resize(Resampling):
    """ONNX's Resize over the spatial axes, with its defaults. Tensors: `input`, `output`.

    `scale` gives the size floor(input × scale) and spaces the samples by 1 / scale, so it differs
    from that `size` when the product is fractional. Coordinates are exact, ties included.
    Unsupported from ONNX: `antialias`, `keep_aspect_ratio_policy`, `tf_crop_and_resize` (see
    `crop_and_resize`), and resizing the batch or the channels.
    """

    names = ("resize2d", "resize3d")

    size: Sizes | None = Field(None, description="the output's spatial size; or give scale")
    scale: Positives | None = Field(None, description="one factor, or one per spatial axis")
    coordinates: Coordinates = Field("half_pixel", description="where an output lies in the input")
    rounding: Rounding = Field(
        "round_prefer_floor", description="of nearest; round takes ties to even"
    )
    cubic_coeff_a: float = Field(CUBIC_A, ge=-2, le=0, description="the cubic filter's sharpness")
    exclude_outside: bool = Field(
        False, description="cubic: drop the taps outside the input, and rescale the rest"
    )

    @model_validator(mode="after")
    def _settle_size(self) -> Self:
        if (self.size is None) == (self.scale is None):
            raise KeyProblem("scale" if self.scale else "size", "give either size or scale")
        key = "size" if self.size is not None else "scale"
        self._settle(**{key: per_axis(key, getattr(self, key), self.rank)})
        self._check_sizes(key)
        self._check_variable()
        if self.scales() == super().scales() and set(self.variable or ()) <= {"N"}:
            self._settle(size=self.out_size, scale=None)
        if self.method != "nearest":  # as in ONNX, whose models set these for every method
            self._settle(rounding="round_prefer_floor")
        if self.method != "cubic":
            self._settle(cubic_coeff_a=CUBIC_A, exclude_outside=False)
        return self

    @property
    def out_size(self) -> tuple[int, ...]:
        return self.size or tuple(
            size * scale.numerator // scale.denominator
            for size, scale in zip(self.in_size, self.scales(), strict=True)
        )

    def scales(self) -> list[Fraction]:
        return list(map(exact, self.scale)) if self.scale else super().scales()

    def rules(self) -> tuple[str, Interpolator]:
        return self.coordinates, Interpolator(
            self.method, self.wide, self.rounding, self.cubic_coeff_a, self.exclude_outside
        )


class Upsampling(Resampling):
    """TVM's spelling of a resize. Tensors: `input`, `output`.

    The size is input × scale, rounded with ties to even, and nearest takes the floor.
    """

    names = ("upsampling2d", "upsampling3d")

    scale: Positives = Field(description="one factor, or one per spatial axis")
    coordinates: Coordinates | None = Field(
        None, description="default: asymmetric in 2-D, half_pixel in 3-D"
    )

    @model_validator(mode="after")
    def _settle_scale(self) -> Self:
        self._settle(
            scale=per_axis("scale", self.scale, self.rank),
            coordinates=self.coordinates or ("asymmetric" if self.rank == 2 else "half_pixel"),
        )
        self._check_sizes("scale")
        self._check_variable()
        return self

    @property
    def out_size(self) -> tuple[int, ...]:
        pairs = zip(self.in_size, map(exact, self.scale), strict=True)
        return tuple(n * s.numerator if s.denominator == 1 else round(n * s) for n, s in pairs)

    def rules(self) -> tuple[str, Interpolator]:
        return str(self.coordinates), Interpolator(self.method, self.wide, "floor")
