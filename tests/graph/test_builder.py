"""A built graph, run node by node through the operators' references, gives NumPy's result."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunecli.core.sizes import Symbol
from tunecli.graph.builder import Builder
from tunecli.graph.graph import Constant, Unsupported
from tunecli.graph.placement import Ability, Placement
from tunecli.graph.stages import take_turns

RNG = np.random.default_rng(0)
POINTWISE = {"groups": 1, "stride": [1, 1], "dilation": [1, 1], "padding": [[0, 0], [0, 0]]}


def run(graph, *inputs):
    tensors = {t.name: x for t, x in zip(graph.inputs, inputs, strict=True)}
    for node in graph.nodes:
        given = {
            role: np.reshape(x.array({}) if isinstance(x, Constant) else tensors[x], shape)
            for role, (x, shape) in node.operands.items()
        }
        (tensors[node.output],) = node.op.reference({k: a.astype(float) for k, a in given.items()})
    return [np.reshape(tensors[t.name], t.shape) for t in graph.outputs]


def constant(*shape):
    array = RNG.uniform(0.5, 1.5, shape).astype("float32")
    return Constant(shape, "float32", lambda _: array)


def ops(graph):
    return [node.op.op for node in graph.nodes]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_any_row_of_reshapes_and_permutations(data):
    builder, array = Builder(), np.arange(72.0).reshape(2, 3, 1, 12)
    x, expected = builder.input(array.shape, "float32"), array
    for _ in range(4):
        primes, shape = data.draw(st.permutations([2, 2, 2, 3, 3, 1])), [1]
        for prime in primes:
            shape = (
                [*shape, prime] if data.draw(st.booleans()) else [*shape[:-1], shape[-1] * prime]
            )
        order = data.draw(st.permutations(range(len(shape))))
        x = builder.permute(builder.reshape(x, shape), order)
        expected = expected.reshape(shape).transpose(order)
    builder.output(x)
    np.testing.assert_array_equal(run(builder.graph(), array)[0], expected)


def test_a_channel_shuffle_keeps_the_channels_last():
    b = Builder()
    x = b.input([1, 6, 4, 5], "float32", [0, 2, 3, 1])
    x = b.reshape(b.permute(b.reshape(x, [1, 2, 3, 4, 5]), [0, 2, 1, 3, 4]), x.shape)
    b.output(b.conv(POINTWISE, x, constant(3, 6, 1, 1), None, False), [0, 2, 3, 1])
    assert ops(b.graph()) == ["transpose", "conv2d"]


@pytest.mark.parametrize(
    ("channels", "width", "layout"), [(3, 32, "NCHW"), (3, 31, "NHWC"), (5, 32, "NHWC")]
)
def test_a_wide_image_of_few_channels_keeps_them_first(channels, width, layout):
    b, weight = Builder(), constant(channels, channels, 1, 1)
    array = RNG.standard_normal((2, channels, 4, width))
    x = b.input(array.shape, "float32")
    b.output(b.elementwise("y + x", y=b.conv(POINTWISE, x, weight, None, False), x=x))
    graph = b.graph()
    assert [node.op.layout for node in graph.nodes if node.op.op == "conv2d"] == [layout]
    expected = np.einsum("kc,nchw->nkhw", weight.array({})[..., 0, 0], array) + array
    np.testing.assert_allclose(run(graph, array)[0], expected, atol=1e-6)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "formula", ["c - x", "(x - c) / c * 3", "-x + c", "c / x", "x * x + c", "relu(x) * c"]
)
def test_folding_and_fusing_change_no_result(formula, transposed):
    weight, bias, c = constant(4, 2, 1, 1), constant(4), constant(4, 1, 1)

    def built(kept_apart):
        b = Builder()
        x = b.conv(
            POINTWISE | {"groups": 2}, b.input([2, 4, 3, 3], "float32"), weight, bias, transposed
        )
        b.output(b.elementwise(formula, x=x, c=c))
        if kept_apart:
            b.output(x)
        return b.graph()

    x, fused = RNG.uniform(1, 2, (2, 4, 3, 3)), built(False)
    np.testing.assert_allclose(run(fused, x)[0], run(built(True), x)[0], rtol=1e-5)
    affine = formula in ("c - x", "(x - c) / c * 3", "-x + c")
    assert ("elementwise" not in ops(fused)) == affine


def test_symbolic_sizes_free_the_operators_and_must_agree():
    w, other = Symbol("w", 1, 16).size, Symbol("v", 1, 16).size
    b = Builder()
    x = b.input([1, 4, 3, 2 * w], "float32", [0, 2, 3, 1])
    y = b.conv(POINTWISE | {"stride": [1, 2]}, x, constant(3, 4, 1, 1), None, False)
    assert y.shape == (1, 3, 3, w)
    with pytest.raises(Unsupported, match="do not fit together"):
        b.elementwise("y + z", y=y, z=Builder().input([other], "float32"))
    b.output(y, [0, 2, 3, 1])
    graph = b.graph()
    assert graph.nodes[0].op.variable == ("W",) and graph.inputs[-1].shape == (w,)


def test_a_concatenation_is_overwritten_only_once_its_parts_are_dead():
    def placement(part_is_read_later):
        b = Builder()
        x = b.input([1, 8, 2, 2], "float32", [0, 2, 3, 1])
        parts = [b.conv(POINTWISE, x, constant(8, 8, 1, 1), None, False) for _ in range(2)]
        whole = b.elementwise("relu(x)", x=b.concat(parts, 1))
        for y in [whole, parts[0]] if part_is_read_later else [whole]:
            b.output(b.conv(POINTWISE, y, constant(8, y.shape[1], 1, 1), None, False), [0, 2, 3, 1])
        graph = b.graph()
        abilities = [Ability(n.op.op == "elementwise", ("input", "output")) for n in graph.nodes]
        found = Placement(graph, abilities)
        assert [found.places[part.name].offset for part in parts] == [0, 8]
        return found.places[whole.name].name == found.places[parts[0].name].name

    assert placement(False) and not placement(True)


def test_turns_are_few_and_keep_every_dependency_and_side_effect():
    for _ in range(200):
        sources = [[s for s in range(n) if RNG.random() < 0.25] for n in range(12)]
        ours, heavy = RNG.random((2, 12)) < 0.6
        ordered = ~ours & (RNG.random(12) < 0.3)
        turns = take_turns(
            range(12), *(each.__getitem__ for each in (sources, ours, heavy, ordered))
        )
        order = [node for turn in turns for node in turn.nodes]
        assert all(order.index(s) < order.index(n) for n in range(12) for s in sources[n])
        assert all(
            sorted(order[: order.index(n)]) == list(range(n)) for n in np.flatnonzero(ordered)
        )
        assert all(a.ours != b.ours for a, b in itertools.pairwise(turns))
        assert all(ours[turn.nodes].all() for turn in turns if turn.ours)
