"""The test that no output is spoiled by inputs outside its window.

A corner of the input is made as uneven as real data can be. Along its longest axis:

    ordinary values with a few huge ones | a NaN | a quiet passage | zeros

Each output of that corner must then be right relative to its own window. Only the corner is
computed and compared, so the test costs little however large the workload is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunecli.core.records import WINDOW_FACTOR
from tunecli.core.tensors import is_integer, numpy_dtype
from tunecli.ops.base import Arrays, Op, widened
from tunecli.ops.conv.deformable import DeformableConv
from tunecli.ops.conv.layer import Layer, LayeredOp, View, Window, image_view
from tunecli.ops.conv.reference import channels_last, convolve
from tunecli.ops.formula_doubts import with_errors

# Where each part lies, as a share of the corner's length.
_HOT_UNTIL, _NAN_AT, _QUIET_FROM, _ZEROS_FROM = 0.3, 0.4, 0.5, 0.75
_HOT_ELEMENTS = 3
_QUIET = 1e-4
_TILE = 6  # outputs, beyond a window, that a corner has along each axis
_EXACT_EPILOGUES = ("x", "relu(x)", "relu6(x)")


@dataclass(frozen=True)
class UnevenCase:
    inputs: Arrays
    output: View
    expected: np.ndarray  # of the corner, as `_corner` arranges it
    allowed: np.ndarray  # how far each of those may be off: infinite at an epilogue's pole

    def fault(self, out: np.ndarray) -> str | None:
        """What is wrong with this output, if anything."""
        got = _corner(out, self.output, self.expected.shape).astype(np.float64)
        judged = ~np.isinf(self.allowed)
        got, expected, allowed = got[judged], self.expected[judged], self.allowed[judged]
        spoiled = np.isnan(expected)
        if not np.isnan(got[spoiled]).all():
            return "a NaN in an output's window is lost"
        if not np.isfinite(got[~spoiled]).all():
            return "a NaN spreads to outputs whose window does not hold it"
        beyond = np.abs(got - expected) > allowed
        if (beyond & (allowed == 0)).any():
            return "a window of zeros does not give exactly the bias"
        return "an output is spoiled by larger inputs outside its window" if beyond.any() else None


def uneven_case(op: Op, ordinary: Arrays, tolerance: float) -> UnevenCase | None:
    """From ordinary inputs. None for operators that have no weighted windows, or are exact."""
    if isinstance(op, DeformableConv):
        return _of_deformable(op, ordinary, tolerance)
    if isinstance(op, LayeredOp) and not is_integer(op.lowered()[0].x.dtype):
        return _of_layers(op.lowered(), ordinary, tolerance)
    return None


def _strided(array: np.ndarray, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    strides = [stride * array.itemsize for stride in strides]
    return np.ndarray(shape, array.dtype, np.ascontiguousarray(array), 0, strides)


def _corner(array: np.ndarray, view: View, shape: Sequence[int]) -> np.ndarray:
    """The start of the first image, as [places…, group, channel]. It shares the array's memory."""
    return _strided(array, shape, [*view.spatial, view.group, view.channel])


def _corner_size(chain: Sequence[Sequence[Window]]) -> list[int]:
    """In the last outputs: room for each part along the longest axis, and for one elsewhere."""
    sizes, longest = [], np.argmax([window.size for window in chain[0]])
    for d, windows in enumerate(zip(*chain, strict=True)):
        part = 1
        for w in windows:
            part = part * w.stride + w.reach if w.transposed else (part + w.reach) // w.stride
        last = windows[-1]
        part += _TILE * (last.stride if last.transposed else last.dilation) - 2
        sizes.append(min(last.out, 4 * part if d == longest else part))
    return sizes


def _inputs_read(window: Window, outputs: int) -> int:
    """How many of the first inputs hold the windows of so many first outputs."""
    if window.transposed:
        needed = (outputs - 1 + window.before) // window.stride + 1
    else:
        needed = (outputs - 1) * window.stride + window.reach - window.before
    return max(1, min(needed, window.size))


def _make_uneven(corner: np.ndarray) -> None:
    """In place. Its last two axes are the channels."""
    rng = np.random.default_rng(0)
    along = np.moveaxis(corner, int(np.argmax(corner.shape[:-2])), 0)
    length = len(along)

    def anywhere(step: int) -> tuple[int, ...]:
        return (step, *(int(rng.integers(extent)) for extent in along.shape[1:]))

    along[math.ceil(_QUIET_FROM * length) :] *= corner.dtype.type(_QUIET)
    along[math.ceil(_ZEROS_FROM * length) :] = 0
    for step in rng.integers(math.ceil(_HOT_UNTIL * length), size=_HOT_ELEMENTS):
        along[anywhere(step)] = -2e3 if corner.dtype == np.float16 else -1e8
    if length > 2:  # or else it would hide all the rest
        along[anywhere(int(_NAN_AT * length))] = math.nan


def _last_rounding(size: np.ndarray, dtype: str, tolerance: float) -> np.ndarray:
    """What adding the bias, the activation and the store may cost a value of this size."""
    smallest, relative = map(float, np.spacing(np.array([0, 1], numpy_dtype(dtype))))
    return max(tolerance, relative) * size + smallest


def _of_layers(layers: Sequence[Layer], ordinary: Arrays, tolerance: float) -> UnevenCase:
    sizes = [_corner_size([layer.windows for layer in layers])]
    for layer in reversed(layers):
        sizes.insert(0, list(map(_inputs_read, layer.windows, sizes[0])))
    first = layers[0]
    inputs = ordinary | {first.x.name: ordinary[first.x.name].copy()}
    corner = _corner(inputs[first.x.name], first.x, [*sizes[0], first.groups, first.in_channels])
    _make_uneven(corner)
    values, allowed = corner.astype(np.float64), np.zeros(corner.shape)
    for layer, size in zip(layers, sizes[1:], strict=True):
        values, allowed = _through(layer, inputs, size, values, allowed, tolerance)
    return UnevenCase(inputs, layers[-1].y, values, allowed)


def _through(
    layer: Layer,
    inputs: Arrays,
    size: Sequence[int],
    x: np.ndarray,
    inherited: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """A layer's outputs and their allowed errors, from its inputs and the errors in those."""
    kernel, w, groups = [window.kernel for window in layer.windows], layer.w, layer.groups
    shape = [*kernel, groups, layer.in_channels, layer.out_channels]
    weight = _strided(inputs[w.name], shape, [*w.spatial, w.group, w.channel, w.outer])
    weight = weight.astype(np.float64, order="C")

    def summed(pixels: np.ndarray, weight: np.ndarray) -> np.ndarray:
        image = pixels.reshape(1, *pixels.shape[: len(size)], -1)
        sums = convolve(layer.windows, image, weight, [np.arange(n) for n in (1, *size)])
        return sums.reshape(*size, groups, -1)

    sums = summed(x, weight)
    # The test's weights are all of one size, so their mean stands for each.
    energy = np.square(WINDOW_FACTOR * tolerance * x) + np.square(inherited)
    energy = energy.reshape(*x.shape[:-2], groups, -1).sum(-1)
    mean_square = np.vdot(weight, weight) / weight.size
    allowed = np.sqrt(summed(energy, np.full([*kernel, groups, 1, 1], mean_square)))
    named = {"x": sums}
    if bias := layer.bias:
        given = _strided(inputs[bias.name], sums.shape[-2:], [bias.group, bias.outer])
        named["x"] = sums + given.astype(np.float64)
    if residual := layer.residual:
        named["residual"] = _corner(inputs[residual.name], residual, sums.shape).astype(np.float64)
    exact = (allowed == 0) & (str(layer.epilogue) in _EXACT_EPILOGUES)
    errors = {"x": allowed + tolerance * np.abs(named["x"] - sums)}
    values, allowed = with_errors(layer.epilogue, named, errors, tolerance)
    allowed = allowed + _last_rounding(np.abs(np.nan_to_num(values)), layer.y.dtype, tolerance)
    overflows = np.abs(values) > np.finfo(np.float16).max if layer.y.dtype == "float16" else False
    return values, np.where(exact, 0, np.where(overflows, np.inf, allowed))


def _of_deformable(op: DeformableConv, ordinary: Arrays, tolerance: float) -> UnevenCase:
    size = _corner_size([op.windows])
    inputs = ordinary | {"input": ordinary["input"].copy()}
    height, width = map(_inputs_read, op.windows, size)
    _make_uneven(channels_last(inputs["input"], op.layout)[0, :height, :width, None])
    # The reference computes as many outputs as it is given offsets for.
    crop = op.ordered(slice(1), slice(None), [slice(n) for n in size])
    arrays = widened({k: a[crop] if k in ("offset", "mask") else a for k, a in inputs.items()})
    squares = {name: np.square(a) for name, a in arrays.items() if name in ("input", "mask")}
    squares["weight"] = np.full_like(arrays["weight"], np.square(arrays["weight"]).mean())
    values, energy = (
        channels_last(op.reference(given)[0], op.layout)[0, :, :, None]
        for given in (arrays, squares | {"offset": arrays["offset"]})
    )
    (output,) = op.outputs()
    rounding = _last_rounding(np.abs(values), output.dtype, tolerance)
    allowed = np.where(energy == 0, 0, WINDOW_FACTOR * tolerance * np.sqrt(energy) + rounding)
    return UnevenCase(inputs, image_view(output, op.layout, 1), values, allowed)
