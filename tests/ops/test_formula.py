"""Formulas: their text, their rewriting, and the accuracy of their functions in kernels."""

import pickle
import re

import numpy as np
import pytest

from tunecli.core.tensors import Tensor
from tunecli.ops.formula import MAX_DEPTH, FormulaError, X, parse
from tunecli.ops.formula_functions import FUNCTIONS
from tunecli.targets.x86 import backend
from tunecli.templates.step import Step
from tunecli.templates.x86.emit.frame import Frame
from tunecli.templates.x86.emit.maths import VectorMaths

ROUNDING = 2.0**-24
EDGES = [0, 1, 2, 3, 0.5, 2.5, 6, 88.7, 87.3, 1e-40, 3.4e38, 2**24 - 1, 7.729179e28, np.inf, np.nan]


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("(x+residual)/3.0", "(x + residual) / 3"),
        ("a-(b-c)+(d*e)", "a - (b - c) + d * e"),
        ("a/(b*c) * -(d+1) - -2", "a / (b * c) * -(d + 1) - -2"),
        (" CLIP(x,\n -inf, 1e999)", "clip(x, -inf, inf)"),
        ("\N{MINUS SIGN}x · 2 \N{EN DASH} x × x ÷ 3", "-x * 2 - x * x / 3"),
        ("--x ** 2 + 1e-05", "-(-pow(x, 2)) + 1e-05"),
    ],
)
def test_a_formula_has_one_text(text, canonical):
    formula = parse(text)
    assert str(formula) == canonical
    assert {formula, parse(canonical), pickle.loads(pickle.dumps(formula))} == {formula}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("relu(x", "never closed"),
        ("rellu(x)", "relu"),
        ("clip(x, 0)", r"clip\(x, low, high\)"),
        ("x.real", "not allowed"),
        ("x > 0", "not allowed"),
        ("elu(x, alpha=1)", "plain arguments"),
        ("'x'", "not allowed"),
        ("x ^ 2", r"x \*\* 2"),
        ("x * 0,5", "0.5"),
        ("x # + 1", "comment"),
        ("x" + " + x" * 5000, "at most"),
        ("-" * 50_000 + "x", "at most"),
    ],
    ids=range(13),
)
def test_what_is_no_formula_is_refused(text, message):
    with pytest.raises(FormulaError, match=message):
        parse(text)


def test_names_are_replaced_all_at_once():
    formula = parse("b * relu(a) - b").substitute({"a": parse("b + 1"), "b": parse("a")})
    assert (str(formula), formula.names, formula.size) == ("a * relu(b + 1) - a", ("a", "b"), 4)
    a, b = np.float32([2, 3]), np.float32([-4, 1])
    np.testing.assert_array_equal(
        formula.evaluate({"a": a, "b": b}), np.float32([-2, 3]), strict=True
    )


def test_the_deepest_formula_parses_back():
    formula = X
    for _ in range(MAX_DEPTH):
        formula = formula.call("-", -1, formula)
    assert parse(str(formula)) == formula == formula.simplified()
    with pytest.raises(FormulaError, match="at most"):
        formula + 1


@pytest.mark.parametrize(
    ("text", "simple"),
    [
        ("sigmoid(x) * x", "silu(x)"),
        ("y * (2 * x) * sigmoid(2 * x)", "y * silu(2 * x)"),
        ("x / (1 + exp(-x))", "silu(x)"),
        ("x * (erf(x / 1.4142135381698608) + 1) * 0.5", "gelu(x)"),
        ("0.5 * (a + b) * (1 + erf((a + b) * 0.70710677))", "gelu(a + b)"),
        ("x * (0.5 * (1 + erf(x / sqrt(2))))", "gelu(x)"),
        ("0.5 * x * (1 + tanh(0.7978845834732056 * (x + 0.044715 * pow(x, 3))))", "gelu_tanh(x)"),
        ("x * 0.5 * (1 + tanh(x * 0.79788456 * (1 + 0.044715 * x * x)))", "gelu_tanh(x)"),
        ("clip(x, 0, 6)", "relu6(x)"),
        ("min(6, max(x, 0))", "relu6(x)"),
        ("max(0, x * 1 + 0)", "relu(x)"),
        ("clip(x, 0, inf)", "relu(x)"),
        ("x * clip(x + 3, 0, 6) / 6", "hardswish(x)"),
        ("x * (relu6(3 + x) * 0.16666667)", "hardswish(x)"),
        ("max(0, min(1, 0.1666666716337204 * x + 0.5)) * x", "hardswish(x)"),
        ("relu6(x + 3) / 6", "hardsigmoid(x)"),
        ("x * tanh(softplus(x))", "mish(x)"),
        ("x * sigmoid(1.702 * x)", "x * sigmoid(1.702 * x)"),
        ("x * sigmoid(y)", "x * sigmoid(y)"),
        ("x * (1 + erf(x * 0.7)) * 0.5", "x * (1 + erf(x * 0.7)) * 0.5"),
        ("clip(0.2 * x + 0.5, 0, 1)", "clip(0.2 * x + 0.5, 0, 1)"),
        ("max(min(x, 1), 2)", "max(min(x, 1), 2)"),
        ("x * 1.0000005", "x * 1.0000005"),
    ],
)
def test_spelt_out_activations_are_recognised(text, simple):
    formula = parse(text)
    assert str(formula.simplified()) == simple
    arrays = {name: np.linspace(-8, 7 + n, 99) for n, name in enumerate(formula.names)}
    np.testing.assert_allclose(
        parse(simple).evaluate(arrays), formula.evaluate(arrays), rtol=1e-6, atol=1e-6
    )


def on_vectors(formula, arrays):
    cpu, tensors = (
        backend.describe(None, 1),
        [Tensor(n, a.shape, "float32") for n, a in arrays.items()],
    )
    frame = Frame(cpu, tensors, [Tensor("out", tensors[0].shape, "float32")])

    class Apply(Step):
        def run(self, f):
            with f.parallel(), f.each([tensors[0].size // 8]) as (i,):
                values = {name: f.load(f.memory(name), i * 8, 8) for name in arrays}
                f.store(f.memory("out"), i * 8, formula.emit(VectorMaths(f), values))

    compiled = backend.compile(frame.program([Apply()]), cpu)
    assert not re.search(r"call.*(exp|log|sin|cos|pow|tanh|erf)", backend.listing(compiled, "asm"))
    return backend.kernel(compiled, cpu).bind()(*arrays.values())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_is_accurate_over_the_whole_range(name):
    rng, count, arity = np.random.default_rng(0), 1 << 16, FUNCTIONS[name].arity
    edges = np.meshgrid(*[np.float32([*EDGES, *np.negative(EDGES), 4, 5])] * arity)
    arrays = {}
    for letter, edge in zip("xyz", edges, strict=False):
        anything = rng.integers(0, 2**32, count, np.uint32).view(np.float32)
        usual = [np.float32(rng.normal(0, scale, count)) for scale in (1, 5, 40)]
        arrays[letter] = np.concatenate([edge.ravel(), anything, *usual])
    formula = parse(f"{name}({', '.join(arrays)})")
    with np.errstate(all="ignore"):
        exact = formula.evaluate({k: a.astype(np.float64) for k, a in arrays.items()})
        found, wanted = on_vectors(formula, arrays), exact.astype(np.float32)
    # Far down its tail, gelu_tanh magnifies the rounding of its own cubic.
    tail = np.nan_to_num(np.clip(arrays["x"], -12, 0)) if name == "gelu_tanh" else 0
    allowed = ROUNDING * (8 - 5 * tail - 0.25 * tail**3)
    wrong = ~np.isclose(found, wanted, rtol=allowed, atol=1e-35, equal_nan=True)
    assert not wrong.any(), [a[wrong][:5] for a in (*arrays.values(), found, wanted)]
