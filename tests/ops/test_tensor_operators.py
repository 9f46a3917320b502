"""`elementwise`, `concat`, `slice` and `transpose`, on random shapes between guard pages."""

import random

import numpy as np
import pytest
from operator_kernels import assert_correct, best_kernel, cpu, kernels, operator

from tunecli.measure.oracle import make_cases
from tunecli.ops.formula_functions import FUNCTIONS

SIZES = [1, 1, 2, 3, 3, 4, 5, 7, 8, 12, 16, 19, 33, 64, 130, 4099]
DTYPES = ["float32"] * 4 + ["float64", "float16", "bfloat16", "uint8", "int32"]
EVERY_FUNCTION = " + ".join(
    f"{name}({', '.join(['x0', 'x1', '2'][: f.arity])})" for name, f in FUNCTIONS.items()
)


def random_shape(rng):
    while np.prod(shape := rng.choices(SIZES, k=rng.randint(1, 5))) > 60_000:
        pass
    return shape


def random_keys(name, rng):
    shape, dtype = random_shape(rng), rng.choice(DTYPES)
    keys, rank = {"op": name, "dtype": dtype}, len(shape)
    if name == "elementwise":
        others = [[rng.choice([1, n]) for n in shape][rng.randrange(rank) :] for _ in range(2)]
        texts = ["x1 * x0 - x2", "max(x1, x2)", "x0", "7"]
        texts += ["x0 / sqrt(x1) + log(x2)", "silu(x0) * sin(x1 + x2)"] * 2 * ("float" in dtype)
        return keys | {"inputs": [shape, *others], "expression": rng.choice(texts)}
    if name == "concat":
        axis, sizes = rng.randrange(rank), rng.choices(SIZES[: rng.choice([5, 13])], k=3)
        return keys | {
            "axis": axis,
            "inputs": [[*shape[:axis], n, *shape[axis + 1 :]] for n in sizes],
        }
    if name == "transpose":
        return keys | {"input": shape, "order": rng.sample(range(rank), rank)}
    steps = rng.choices([1, 1, 1, 2, 3, 9, -1, -2], k=rank)
    starts = [rng.choice([None, n // 3]) for n in shape]
    return keys | {"input": shape, "start": starts, "step": steps}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", ["elementwise", "concat", "slice", "transpose"])
def test_random_shapes_and_types(name, seed):
    op = operator(random_keys(name, random.Random(seed)))
    assert_correct(op, kernels(op, fallback=None if seed < 1 else False))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_function_with_inputs_that_suit_it(dtype):
    keys = {"inputs": [[5, 40, 3], [40, 1]], "expression": EVERY_FUNCTION, "dtype": dtype}
    op = operator({"op": "elementwise", **keys})
    cases = make_cases(op)
    assert all(np.isfinite(case.expected[0].values).all() for case in cases)
    assert_correct(op, kernels(op, fallback=False), cases)


@pytest.mark.parametrize("shape", [[1003], [7, 49], [301, 3], [2, 5003]])
def test_the_output_may_be_an_input(shape):
    op = operator({"op": "elementwise", "inputs": [shape, shape[-1:]], "expression": "2 * x0 + x1"})
    x, y = op.test_inputs(np.random.default_rng(0), True).values()
    kernel, wanted = best_kernel(op), 2 * x + y
    kernel.module["main"](x, y, kernel.allocate(64), x, kernel.allocate(64), 1)
    np.testing.assert_array_equal(x, wanted)


@pytest.mark.parametrize(("function", "dtype"), [("mish", "float32"), ("abs", "int32")])
def test_a_deep_formula_is_not_written_out(function, dtype):
    text = f"{function}(max(" * 12 + "x0" + ", x1))" * 12
    op = operator(
        {"op": "elementwise", "inputs": [[9, 8], [8]], "expression": text, "dtype": dtype}
    )
    assert_correct(op, kernels(op))


def test_sixty_four_inputs():
    op = operator({"op": "concat", "inputs": [[9, 1 + n % 11] for n in range(64)], "axis": -1})
    assert_correct(op, kernels(op))


@pytest.mark.parametrize("name", ["elementwise", "concat", "slice", "transpose"])
def test_wider_vectors_compile(name):
    for seed in range(2):
        op = operator(random_keys(name, random.Random(100 + seed)))
        assert list(kernels(op, cpu("skylake-avx512"), fallback=False))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("elementwise, inputs: [[2, 3], [2]], expression: x0", "axis -1 has the sizes 2 and 3"),
        ("elementwise, inputs: [2, 3], expression: x0", "a list of shapes"),
        ("elementwise, inputs: [[2, 3]], expression: x0 + x1", "unknown name 'x1'"),
        ("elementwise, inputs: [[3]], expression: exp(x0), dtype: int8", "exp is not for integers"),
        ("concat, inputs: [[2, 3], [3, 3]], axis: 1", "only along axis 1"),
        ("concat, inputs: [[2, 3]], axis: 2", "from 0 to 1"),
        ("slice, input: [4], start: [3], stop: [1]", "empty"),
        ("transpose, input: [2, 3], order: [0, 0]", "each of the axes 0 to 1 once"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        operator(f"op: {text}")
