"""Paired products add inputs to weights, yet must be accurate whatever the sizes of those."""

import random

import numpy as np
import pytest
from random_ops import checked, cpu, job_for, make_op, spaces_for

from tunecli.core.records import Candidate
from tunecli.measure import trial
from tunecli.ops.base import widened
from tunecli.templates.x86.winograd.paired import Paired

TEMPLATE = "x86.paired"
LAYERS = {
    "pointwise": {"op": "conv2d", "kernel": 1},
    "dense": {"op": "conv2d", "kernel": 3, "padding": 1, "weight_layout": "HWIO"},
    "transposed": {"op": "conv2d_transpose", "kernel": 4, "stride": 2, "weight_layout": "HWIO"},
}


@pytest.fixture(params=["x86:znver3", "x86:znver4"])
def target(request):
    """Offered on AMD's cores alone, but any CPU with their instructions can run it."""
    if not cpu(request.param).runnable:
        pytest.skip(f"this CPU cannot run {request.param}")
    return cpu(request.param)


def layer(kind, channels=256, **keys):
    shape = {"layout": "NHWC", "input": [1, 14, 14, channels], "out_channels": channels}
    return make_op(**shape | LAYERS[kind] | keys)


def run(op, target, x, weight):
    job = job_for(op, target)
    candidate = Candidate(TEMPLATE, spaces_for(op, target)[TEMPLATE].default)
    kernel = job.backend.kernel(trial.compiled(job, candidate), target)
    inputs = {"input": x.astype("float32"), "weight": weight.astype("float32")}
    with np.errstate(invalid="ignore"):
        return kernel.bind(**inputs)(), op.reference(widened(inputs))[0]


def hard_inputs(rng, x, w):
    channels = x.shape[-1]
    spread = np.exp(rng.normal(0, 5, channels))
    yield "tiny inputs", x * 1e-25, w
    yield "huge inputs", x * 1e25, w * 1e-8
    yield "channels that the weights even out", x * spread, w / spread[:, None]
    yield "outputs of all sizes", x, w * spread
    yield "one huge weight", x, w * np.where(np.arange(w.size).reshape(w.shape) == 7, 1e6, 1)
    yield (
        "heavy tails",
        x * np.exp(rng.normal(0, 1.5, x.shape)),
        w * np.exp(rng.normal(0, 1, w.shape)),
    )
    yield "a mean in both", abs(x) + 3, abs(w)
    yield "sparse inputs", x * (rng.random(x.shape) < 0.05), w
    yield "pruned weights", x, w * (rng.random(w.shape) < 0.1)
    yield (
        "a dead channel that is huge",
        x * np.where(np.arange(channels), 1, 1e9),
        w * np.sign(np.arange(channels))[:, None],
    )
    yield "one channel far above the rest", x * np.where(np.arange(channels), 1, 1e3), w
    yield "a pair far above the rest", x * np.where(np.arange(channels) > 1, 1, 1e3), w


@pytest.mark.parametrize("kind", LAYERS)
def test_every_output_channel_is_within_the_tolerance(kind, target):
    op, rng = layer(kind), np.random.default_rng(0)
    for name, x, w in hard_inputs(rng, *(rng.normal(size=t.shape) for t in op.inputs())):
        got, wanted = (y.reshape(-1, y.shape[-1]) for y in run(op, target, x, w))
        if name in ("outputs of all sizes", "one huge weight"):
            got, wanted = got / wanted.std(0), wanted / wanted.std(0)
        error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        assert error < op.default_tolerance(), name


def test_zeros_stay_zeros_and_what_is_not_finite_stays_in_its_pixel(target):
    op, rng = layer("pointwise", 64), np.random.default_rng(0)
    x, w = (rng.normal(size=t.shape) for t in op.inputs())
    x[0, 0, 0], x[0, 1, 1, 5], x[0, 2, 2, 6], w[..., 3] = 0, np.inf, np.nan, 0
    w[..., 9, 10], w[..., 11, 12] = np.inf, np.nan
    got, wanted = run(op, target, x, w)
    np.testing.assert_array_equal(got == 0, wanted == 0)
    np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("kind", LAYERS)
def test_random_configs_with_ragged_channels(kind, target):
    op = layer(kind, 44, out_channels=101, bias=True, activation="relu")
    space, rng = spaces_for(op, target)[TEMPLATE], random.Random(0)
    for config in space.sample(rng), space.sample(rng):
        assert checked(op, TEMPLATE, config, target).status == "ok", config


@pytest.mark.parametrize(("kernel", "stride"), [(1, 2), (2, 2)])
def test_a_bare_plan_reads_windows_and_writes_outputs_in_place(kernel, stride, target):
    keys = {"out_channels": 101, "bias": True, "residual": True, "activation": "gelu"}
    op = layer("pointwise", 44, input=[2, 7, 9, 44], kernel=kernel, stride=stride, **keys)
    config = spaces_for(op, target)[TEMPLATE].default | {"depth": 32, "unroll": 2}
    assert Paired(op.lowered()[0], target, config).bare
    assert checked(op, TEMPLATE, config, target).status == "ok"


@pytest.mark.parametrize("weights", ["identity", "zero sum"])
def test_a_mean_that_many_channels_share_does_not_pile_up(weights, target):
    op, rng = (
        layer("pointwise", 2048, input=[1, 3, 4, 2048], out_channels=256),
        np.random.default_rng(0),
    )
    x, w = (rng.normal(size=t.shape) for t in op.inputs())
    w = (
        np.eye(2048, 256).reshape(w.shape)
        if weights == "identity"
        else w - w.mean(2, keepdims=True)
    )
    got, wanted = run(op, target, x + 10, w)
    assert np.linalg.norm(got - wanted) < 0.7 * op.default_tolerance() * np.linalg.norm(wanted)


@pytest.mark.parametrize(("layout", "shape"), [("NHWC", [2, 7, 9, 48]), ("NCHW", [1, 32, 9, 7])])
def test_deformable(layout, shape, target):
    keys = {"out_channels": 41, "kernel": 3, "padding": 1, "offset_groups": 2, "mask": True}
    op = make_op(op="deformable_conv2d", layout=layout, input=shape, bias=True, **keys)
    space = spaces_for(op, target)["x86.deformable_paired"]
    for config in space.default, space.sample(random.Random(0)):
        assert checked(op, "x86.deformable_paired", config, target).status == "ok", config
