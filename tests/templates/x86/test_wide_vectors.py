"""Plans for AVX-512 are right, even where the tests' own CPU lacks it.

The templates see 32 registers of 16 lanes, and LLVM spells those vectors in this CPU's own.
"""

import os
import random
from dataclasses import replace

import pytest
from random_ops import checked, cpu, make_op, spaces_for

from tunecli.targets import x86
from tunecli.templates.x86.emit.vector import VectorEmitter

SAMPLES = int(os.environ.get("TUNECLI_SOAK", "0")) // 100
LAYERS = {
    "bare": ("paired", 44, {"kernel": 2, "stride": 2}),
    "paired": ("paired", 52, {"kernel": 3, "padding": 1}),
    "winograd": ("winograd", 40, {"kernel": 3, "padding": 1, "constant_weights": False}),
    "thin": ("direct", 3, {"kernel": 3, "padding": 1}),
}


@pytest.fixture
def wide(monkeypatch):
    own = x86._llvm_target
    monkeypatch.setattr(x86, "_llvm_target", lambda _, emitted: own(cpu(), emitted))
    monkeypatch.setattr(VectorEmitter, "fma_in_place", VectorEmitter.fma)
    return replace(cpu("x86:znver4"), runnable=True)


@pytest.mark.parametrize("name", LAYERS)
def test_layers_with_a_long_epilogue(name, wide):
    template, channels, keys = LAYERS[name]
    shape = {"layout": "NHWC", "input": [1, 11, 13, channels], "out_channels": 101}
    op = make_op(op="conv2d", bias=True, residual=True, activation="gelu", **shape, **keys)
    space, rng = spaces_for(op, wide)[f"x86.{template}"], random.Random(name)
    for config in space.default, *(space.sample(rng) for _ in range(SAMPLES)):
        assert checked(op, f"x86.{template}", config, wide).status == "ok", config
