"""Data and weights as hard as users have them, for a kernel on either target."""

import math

import numpy as np
from random_ops import job_for

from tunecli.core.records import WINDOW_FACTOR, Candidate
from tunecli.core.tensors import numpy_dtype
from tunecli.measure import trial
from tunecli.ops.conv.reference import convolve


class Subject:
    """A kernel of one layer without a bias.

    Its inputs are [image, places…, group, channel], and its weights [taps…, group, in, out].
    """

    def __init__(self, op, template, config, target, tolerance=None):
        self.tolerance = tolerance or op.default_tolerance()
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
        tolerance, taps = self.tolerance, tuple(range(w.ndim - 3))
        energy = np.broadcast_to(np.square(w).mean(taps, keepdims=True), w.shape)
        wanted, scale = self.reference(x, w), np.sqrt(self.reference(np.square(x), energy))
        finite = np.isfinite(wanted)
        if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
            yield "a NaN or Inf is lost"
        off = np.abs(got - wanted)[finite]
        if not (off <= WINDOW_FACTOR * tolerance * scale[finite] + 1e-44).all():
            yield f"off by {np.nanmax(off / scale[finite]):.0e} of its own scale"
        if whole and wanted.any() and np.linalg.norm(off) > tolerance * np.linalg.norm(wanted):
            yield f"error {np.linalg.norm(off) / np.linalg.norm(wanted):.1e}"


def viewed(array, shape, strides):
    return np.ndarray(shape, array.dtype, array, 0, [s * array.itemsize for s in strides])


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
    uneven = (np.abs(x) + 5) * np.exp(rng.normal(0, 2, (*x.shape[:-2], 1, 1)))
    yield "one sign, on pixels of all sizes", uneven, np.abs(w) + np.abs(w).mean()
    for size in 1e-20, 1e-6, 1e6, 1e20:
        yield f"all of size {size:g}", x, w * size


def all_faults(kernel, rng):
    x, w = kernel.ordinary(rng)
    with np.errstate(all="ignore"):
        for name, given in hard_inputs(rng, x):
            yield from (f"{name}: {fault}" for fault in kernel.faults(given, w / 4))
        for name, *given in hard_weights(rng, x, w):
            yield from (f"{name}: {fault}" for fault in kernel.faults(*given, whole=True))


def inexact_filters(kernel, rng):
    """The kinds of hand-made filter that do not give the exact result on integers."""
    x = rng.integers(0, 256, kernel.x_shape)
    for values in [-2, -1, 0, 1, 2], [1], [1 / 16, 2 / 16, 4 / 16], [-3, 5, 17]:
        got, *given = kernel.run(x, rng.choice(values, kernel.w_shape))
        if not np.array_equal(got, kernel.reference(*given)):
            yield values
