"""The key `epilogue`: its identity, its refusals, and its results on x86."""

import numpy as np
import pytest
from operator_kernels import assert_correct, kernels, operator, run

from tunecli.measure.oracle import make_cases
from tunecli.measure.uneven import uneven_case
from tunecli.ops.formula import X, parse

CONV = {"op": "conv2d", "layout": "NHWC", "input": [1, 9, 10, 12], "out_channels": 12}
CONV |= {"kernel": 3, "padding": 1, "bias": True}
LAYER = {"op": "conv2d", "out_channels": 12, "kernel": 1}
CHAIN = {"op": "conv_chain", "layout": "NHWC", "input": [1, 9, 10, 12]}
CASES = [
    CONV | {"epilogue": "hardswish(x) * sigmoid(residual) - x / 3"},
    CONV | {"epilogue": "round(4 * x) + log(x) + 1 / x", "layout": "NCHW", "out_channels": 5},
    CONV | {"epilogue": "mish(x + residual)", "groups": 12, "dtype": "float64"},
    CONV | {"epilogue": "clip(2 * x - residual, -900, 7000)", "dtype": "int8"},
    {"op": "matmul", "m": 9, "n": 21, "k": 16, "epilogue": "(gelu_tanh(x) + residual) / 3"},
    CHAIN | {"layers": [LAYER | {"epilogue": "elu(x, 2)"}, LAYER | {"epilogue": "residual * x"}]},
]


@pytest.mark.parametrize(
    ("epilogue", "keys"),
    [
        ("x * 1", {}),
        ("max(residual + x, 0)", {"activation": "relu", "residual": True}),
        ("x + residual", {"residual": True}),
        ("leaky_relu(x, 0.2)", {"activation": "leaky_relu", "negative_slope": 0.2}),
        ("x * sigmoid(x)", {"activation": "silu"}),
        ("(residual+x) * clip(residual+x+3, 0, 6) / 6", {"epilogue": "hardswish(x + residual)"}),
    ],
)
def test_one_computation_has_one_identity(epilogue, keys):
    wanted = operator(CONV | keys)
    assert operator(CONV | {"epilogue": epilogue}).key == wanted.key
    assert operator(CONV | {"activation": "gelu"}).with_epilogue(parse(epilogue)) == wanted
    assert wanted.with_epilogue(X).key == operator(CONV).key
    own = {key: value for key, value in keys.items() if key != "residual"}
    chain = operator(CHAIN | {"layers": [LAYER, LAYER | own], "residual": "residual" in keys})
    plain = operator(CHAIN | {"layers": [LAYER, LAYER]})
    assert plain.with_epilogue(parse(epilogue)).key == chain.key
    assert (chain.tail, plain.tail) == (wanted.tail, X)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (CONV | {"epilogue": "tanh(x)", "activation": "relu"}, "excludes the key activation"),
        (CONV | {"epilogue": "tanh(x)", "residual": True}, "excludes the key residual"),
        (CONV | {"epilogue": "x + y"}, "unknown name 'y'"),
        (CONV | {"epilogue": "residual"}, "must use x"),
        (CONV | {"epilogue": ["x"]}, "as text"),
        (CONV | {"epilogue": "x * 0.5", "dtype": "int8"}, "0.5 is not for integers"),
        (CHAIN | {"layers": [LAYER | {"epilogue": "x + residual"}, LAYER]}, "only the last"),
        (CHAIN | {"layers": [LAYER | {"epilogue": "x * residual", "stride": 2}]}, "differs"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(ValueError, match=message):
        operator(keys)


@pytest.mark.parametrize("keys", CASES, ids=range(len(CASES)))
def test_every_template_computes_it(keys):
    op = operator(keys)
    built, cases = list(kernels(op)), make_cases(op)
    assert_correct(op, built, cases)
    if uneven := uneven_case(op, cases[0].inputs, op.default_tolerance()):
        assert np.isfinite(uneven.allowed).mean() > 0.2
        for label, kernel in built:
            assert uneven.fault(run(kernel, uneven.inputs)[0]) is None, label


def test_only_the_outputs_next_to_a_jump_go_unjudged():
    op = operator(CONV | {"input": [1, 60, 60, 12], "epilogue": "floor(x)"})
    case = make_cases(op)[0]
    (expected,) = case.expected
    assert 0 < expected.open.mean() < 1e-3
    out = expected.values + expected.open.reshape(expected.values.shape)
    assert case.error([out]) == 0
    out.flat[np.argmin(expected.open)] += 1
    assert case.error([out]) > op.default_tolerance()
