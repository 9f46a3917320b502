"""An output answers to its own window, whatever the data and the weights."""

import os
import random

import numpy as np
import pytest
from hard_data import Subject, all_faults, inexact_filters
from random_ops import checked, cpu, job_for, make_op, random_op, spaces_for

from tunecli.core.records import HEADROOM, Candidate
from tunecli.measure import trial
from tunecli.ops.base import widened
from tunecli.templates import templates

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
    "long": (
        conv("conv2d", [2, 9, 500, 3], 20, [3, 51], stride=[1, 4], padding=[1, 20]),
        "winograd",
        {},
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


def subject(name):
    op, template, knobs = LAYERS[name]
    target = cpu("x86:znver3") if template == "paired" else cpu()
    if not target.runnable:
        pytest.skip("this CPU lacks the instructions")
    config = spaces_for(op, target)[f"x86.{template}"].default | knobs
    return Subject(op, f"x86.{template}", config, target)


@pytest.mark.parametrize("name", LAYERS)
def test_hard_inputs_and_weights(name):
    assert list(all_faults(subject(name), np.random.default_rng(0))) == []


@pytest.mark.parametrize("name", LAYERS)
def test_hand_made_filters_are_exact_on_integers(name):
    assert list(inexact_filters(subject(name), np.random.default_rng(0))) == []


class Deformable(Subject):
    """With offsets of whole and half pixels, so that sampling itself does not round."""

    def __init__(self, template, target):
        op = conv("deformable_conv2d", [1, 12, 13, 32], 40, 3, padding=1)
        config = spaces_for(op, target)[template].default
        job = job_for(op, target)
        self.kernel = job.backend.kernel(trial.compiled(job, Candidate(template, config)), target)
        self.op, self.tolerance = op, op.default_tolerance()
        self.x_shape, self.w_shape = (1, 12, 13, 1, 32), (3, 3, 1, 32, 40)
        halves = np.random.default_rng(0).integers(-3, 4, (1, 12, 13, 18))
        self.offset = (halves / 2).astype("float32")

    def ordinary(self, rng):
        return rng.normal(size=self.x_shape), rng.normal(size=self.w_shape) / 17

    def run(self, x, w):
        x, w = x.astype("float32"), w.astype("float32")
        y = self.kernel.bind(weight=w[:, :, 0])(x[..., 0, :], self.offset)
        return (array.astype(np.float64) for array in (y, x, w))

    def reference(self, x, w):
        arrays = {"input": x[..., 0, :], "offset": self.offset, "weight": w[:, :, 0]}
        return self.op.reference(widened(arrays))[0]


def test_paired_deformable_convolution():
    if not (target := cpu("x86:znver3")).runnable:
        pytest.skip("this CPU lacks the instructions")
    kernel, rng = Deformable("x86.deformable_paired", target), np.random.default_rng(0)
    assert [*all_faults(kernel, rng), *inexact_filters(kernel, rng)] == []


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("algorithm", ["winograd", "paired"])
def test_each_layer_of_a_chain_is_guarded(algorithm, dtype):
    if not (target := cpu("x86:znver3")).runnable:
        pytest.skip("this CPU lacks the instructions")
    layer = {"op": "conv2d", "out_channels": 64, "kernel": 3, "padding": 1, "activation": "relu"}
    keys = {"layout": "NCHW", "input": [1, 64, 14, 60], "dtype": dtype, "residual": True}
    op = make_op(op="conv_chain", layers=[layer, layer | {"bias": True}], **keys)
    wanted = {f"layer{index}.algorithm": algorithm for index in (0, 1)}
    config = spaces_for(op, target)["x86.chain"].nearest(wanted)
    assert wanted.items() <= config.items()
    outcome = checked(op, "x86.chain", config, target)
    assert outcome.status == "ok", outcome.message


def test_a_strict_tolerance_leaves_no_slack_to_spend():
    op, target = LAYERS["pointwise"][0], cpu("x86:znver3")
    if not target.runnable:
        pytest.skip("this CPU lacks the instructions")
    config = templates("x86")["x86.paired"].space(op, target, HEADROOM * 1e-6).default
    kernel = Subject(op, "x86.paired", config, target, tolerance=1e-6)
    assert list(all_faults(kernel, np.random.default_rng(0))) == []


@pytest.mark.parametrize("name", ["stem", "transposed"])
def test_it_compiles_for_avx_512(name):
    (op, template, _), target = LAYERS[name], cpu("x86:znver5")
    candidate = Candidate(f"x86.{template}", spaces_for(op, target)[f"x86.{template}"].default)
    assert trial.build(job_for(op, target), candidate).status == "built"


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
