"""An output answers to its own window, whatever the data and the weights."""

import math
import os
import random

import numpy as np
import pytest
from random_ops import cpu, job_for, make_op, random_op, spaces_for

from tunecli.core.records import WINDOW_FACTOR, Candidate
from tunecli.core.tensors import numpy_dtype
from tunecli.measure import trial
from tunecli.ops.conv.reference import convolve

SOAK = int(os.environ.get("TUNECLI_SOAK", "40"))
FAST = ("x86.winograd", "x86.paired")


def conv(name, shape, out_channels, kernel, layout=None, **keys):
    layout = layout or "N" + "DHW"[5 - len(shape) :] + "C"
    sizes = {"input": shape, "out_channels": out_channels, "kernel": kernel}
    return make_op(op=name, layout=layout, **sizes, **keys)


# Each with a template, and the knobs that differ from its default.
LAYERS = {
    "volume": (conv("conv3d", [1, 9, 10, 13, 16], 24, 3, padding=1), "winograd", {}),
    "one channel": (conv("conv2d", [2, 40, 45, 1], 16, 5, padding=2), "winograd", {}),
    "stem": (conv("conv2d", [1, 3, 60, 62], 16, 7, "NCHW", stride=2, padding=3), "winograd", {}),
    "dilated": (conv("conv2d", [1, 23, 30, 64], 64, 3, padding=2, dilation=2), "paired", {}),
    "nested": (
        conv("conv1d", [2, 400, 20], 17, 11, padding=[[10, 0]]),
        "winograd",
        {"nest": 3, "tile_w": 3, "piece_w": 11},
    ),
    "padded taps": (
        conv("conv1d", [1, 300, 16], 16, 3, stride=2),
        "winograd",
        {"tile_w": 1, "piece_w": 1, "late": False},
    ),
    "transposed": (conv("conv2d_transpose", [1, 14, 15, 64], 64, 3, stride=2), "paired", {}),
    "grouped": (conv("conv2d", [1, 20, 21, 48], 36, 3, groups=3), "winograd", {}),
    "gradient": (
        conv("conv2d_backward_data", [1, 25, 30, 16], 32, 4, stride=2, constant_weights=False),
        "winograd",
        {},
    ),
    "bfloat16": (
        conv("conv2d", [1, 24, 25, 16], 16, 3, dtype="bfloat16", out_dtype="float32"),
        "winograd",
        {},
    ),
    "pointwise": (conv("conv2d", [1, 19, 20, 64], 256, 1), "paired", {}),
}


class Subject:
    """A kernel of one layer without a bias.

    Its inputs are [image, places…, group, channel], and its weights [taps…, group, in, out].
    """

    def __init__(self, op, template, config, target):
        self.op, (self.layer,), self.label = op, op.lowered(), (op, template, config)
        job = job_for(op, target)
        self.kernel = job.backend.kernel(trial.compiled(job, Candidate(template, config)), target)
        layer = self.layer
        self.x_shape = layer.batch, *layer.in_size, layer.groups, layer.in_channels
        self.y_shape = layer.batch, *layer.out_size, layer.groups, layer.out_channels
        taps = [window.kernel for window in layer.windows]
        self.w_shape = *taps, layer.groups, layer.in_channels, layer.out_channels

    def ordinary(self, rng):
        terms = self.layer.taps * self.layer.in_channels
        return rng.normal(size=self.x_shape), rng.normal(size=self.w_shape) / math.sqrt(terms)

    def run(self, x, w):
        """The outputs, and the inputs and weights as their type holds them."""
        arrays = {t.name: np.zeros(t.shape, numpy_dtype(t.dtype)) for t in self.op.inputs()}
        xv, wv, yv = self.layer.x, self.layer.w, self.layer.y
        own_x = viewed(arrays[xv.name], x.shape, [xv.outer, *xv.spatial, xv.group, xv.channel])
        own_w = viewed(arrays[wv.name], w.shape, [*wv.spatial, wv.group, wv.channel, wv.outer])
        own_x[...], own_w[...] = x, w
        y = self.kernel.bind(**arrays)()
        y = viewed(y, self.y_shape, [yv.outer, *yv.spatial, yv.group, yv.channel])
        return (array.astype(np.float64) for array in (y, own_x, own_w))

    def reference(self, x, w):
        return convolve(self.layer.windows, x.reshape(*x.shape[:-2], -1), w).reshape(self.y_shape)

    def faults(self, x, w, whole=False):
        """With `whole`, the result as a whole must be within the tolerance as well."""
        got, x, w = self.run(x, w)
        tolerance, taps = self.op.default_tolerance(), tuple(range(w.ndim - 3))
        energy = np.broadcast_to(np.square(w).mean(taps, keepdims=True), w.shape)
        wanted, scale = self.reference(x, w), np.sqrt(self.reference(np.square(x), energy))
        finite = np.isfinite(wanted)
        if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
            yield "a NaN or Inf is lost"
        off = np.abs(got - wanted)[finite]
        if not (off <= WINDOW_FACTOR * tolerance * scale[finite] + 1e-44).all():
            yield f"off by {np.nanmax(off / scale[finite]):.0e} of its own scale"
        if whole and np.linalg.norm(off) > tolerance * np.linalg.norm(wanted):
            yield f"error {np.linalg.norm(off) / np.linalg.norm(wanted):.1e}"


def viewed(array, shape, strides):
    return np.ndarray(shape, array.dtype, array, 0, [s * array.itemsize for s in strides])


def subject(name):
    op, template, knobs = LAYERS[name]
    target = cpu("x86:znver3") if template == "paired" else cpu()
    if not target.runnable:
        pytest.skip("this CPU lacks the instructions")
    config = spaces_for(op, target)[f"x86.{template}"].default | knobs
    return Subject(op, f"x86.{template}", config, target)


def hard_inputs(rng, x):
    pixels = (*x.shape[:-2], 1, 1)
    along = np.linspace(0, 1, x.shape[-3])[:, None, None]
    specks, elements = rng.random(pixels) < 0.01, rng.random(x.shape) < 0.003 / x.shape[-1]
    for size in 1e2, 1e3, 1e4, 1e6, 1e30:
        yield f"hot elements of {size:g}", np.where(elements, size, x)
        yield f"no data {size:g}", np.where(specks, -size, x)
    yield "the least float32", np.where(elements, -3e38, x)
    for value in np.nan, np.inf, -np.inf:
        yield f"{value} elements", np.where(elements, value, x)
    yield "NaN beside zeros", np.where(specks, np.nan, x * (along < 0.5))
    yield "a slow fade", x * 10 ** (-8 * along)
    yield "a steep fade", x * 10.0 ** -(np.arange(x.shape[-3]) % 12)[:, None, None]
    yield "pixels of all sizes", x * np.exp(rng.normal(0, 3, pixels))
    yield "elements of all sizes", x * np.exp(rng.normal(0, 6, x.shape))
    for density in 0.3, 0.03, 0.003:
        yield f"{density:.1%} of the pixels", np.abs(x) * (rng.random(pixels) < density)
        yield f"{density:.1%} of the elements", np.abs(x) * (rng.random(x.shape) < density)
    yield "one-hot", 1.0 * (x == x.max(-1, keepdims=True))
    yield "one-hot on faint noise", (x == x.max(-1, keepdims=True)) + 1e-5 * x
    yield "zeros", 0 * x
    for size in 1e-36, 1e-20, 1e-15, 1e15, 1e20, 1e36:
        yield f"all of size {size:g}", x * size
        yield f"specks among {size:g}", np.where(specks, 1e-4 * size, size * x * (along < 0.5))


def hard_weights(rng, x, w):
    ins, outs = w.shape[-2:]
    units, gains = 10 ** rng.uniform(-6, 6, ins), 10 ** rng.uniform(-6, 6, outs)
    live, pairs = np.arange(ins) != 1, rng.random((ins, outs))
    yield "mixed units", x * units, w / units[:, None]
    yield "channels of all sizes", x, w * units[:, None]
    yield "a folded batch norm", x, w * gains
    yield "dead filters", x, w * (rng.random(outs) < 0.7)
    yield "an unused channel that is huge", np.where(live, x, 1e35), w * live[:, None]
    for size in 10, 316, 1e6:
        yield f"a dead channel of {size:g}", x * live, w * np.where(live, 1, size)[:, None]
        one = np.where(~live[:, None] & (np.arange(outs) == 0), size, 1)
        yield f"a dead weight of {size:g}", x * live, w * one
        yield f"a dead weight of {size:g} and a batch norm", (x + 2) * live, w * one * gains[0]
        half = np.arange(ins) < ins // 2
        block = np.where(half[:, None] & (np.arange(outs) % 2 == 0), size, 1)
        yield f"a dead block of {size:g}", x * ~half, w * block
    for kept in 0.99, 0.5, 0.02:
        sparse = np.abs(x) * (rng.random(x.shape) < 0.05)
        yield f"{kept:.0%} of the weights", sparse, w * (rng.random(w.shape) < kept) * gains
        yield f"{kept:.0%} of the kernels", sparse, w * (pairs < kept) * gains
        yield (
            f"{kept:.0%} of the kernels, the rest faint",
            sparse,
            w * np.where(pairs < kept, 1, 1e-5),
        )
    yield (
        "heavy tails",
        x * np.exp(rng.normal(0, 2, x.shape)),
        w * np.exp(rng.normal(0, 2, w.shape)),
    )
    for size in 1e-20, 1e-6, 1e6, 1e20:
        yield f"all of size {size:g}", x, w * size


def all_faults(kernel, rng):
    x, w = kernel.ordinary(rng)
    with np.errstate(all="ignore"):
        for name, given in hard_inputs(rng, x):
            yield from (f"{name}: {fault}" for fault in kernel.faults(given, w / 4))
        for name, *given in hard_weights(rng, x, w):
            yield from (f"{name}: {fault}" for fault in kernel.faults(*given, whole=True))


@pytest.mark.parametrize("name", LAYERS)
def test_hard_inputs_and_weights(name):
    assert list(all_faults(subject(name), np.random.default_rng(0))) == []


@pytest.mark.parametrize("name", LAYERS)
def test_hand_made_filters_are_exact_on_integers(name):
    kernel, rng = subject(name), np.random.default_rng(0)
    x = rng.integers(0, 256, kernel.x_shape)
    for values in [-2, -1, 0, 1, 2], [1], [1 / 16, 2 / 16, 4 / 16], [-3, 5, 17]:
        got, *given = kernel.run(x, rng.choice(values, kernel.w_shape))
        np.testing.assert_array_equal(got, kernel.reference(*given))


@pytest.mark.parametrize("seed", range(SOAK // 20))
def test_soak_of_random_layers_and_configs(seed):
    rng = random.Random(f"guard{seed}")
    while True:
        op = random_op(rng, rng.choice(["", "_transpose", "_backward_data", "matmul"]), "float32")
        plain = {"bias": False, "residual": False, "activation": "none"}
        op = op if "backward" in op.op else make_op(**op.spelled_out() | plain)
        spaces = spaces_for(op)
        if op.flops() < 3e7 and (fast := [name for name in FAST if name in spaces]):
            break
    kernel = Subject(op, fast[-1], spaces[fast[-1]].sample(rng), cpu(threads=rng.choice([1, 3])))
    assert list(all_faults(kernel, np.random.default_rng(seed))) == [], kernel.label
