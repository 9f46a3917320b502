"""The integer algebra behind the generic template's addresses and tests."""

import itertools
import operator
import random

import pytest

from tunecli.templates.cuda.generic.values import ValueGraph

OPERATIONS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": min,
    "Max": max,
}
TESTS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}


def evaluate(node, point):
    if node.known is not None or node.kind == "item":
        return point[node.detail] if node.kind == "item" else node.known
    args = [evaluate(arg, point) for arg in node.args]
    if node.kind == "sum":
        return node.shift + sum(map(operator.mul, args, node.terms.values()))
    if node.kind in ("quotient", "remainder"):
        assert args[0] >= 0  # the kernel divides unsigned numbers
        return divmod(args[0], node.detail)[node.kind == "remainder"]
    return (OPERATIONS | TESTS)[node.kind](*args)


@pytest.mark.parametrize("seed", range(4))
def test_simplified_values_are_exact_and_within_their_ranges(seed):
    rng, spans = random.Random(seed), [(0, 24), (-2, 2)]
    points = list(itertools.product(*(range(low, high + 1) for low, high in spans)))
    for _ in range(60):
        g = ValueGraph()
        pool = [(g.node("item", "int32", (), d, spans[d]), [p[d] for p in points]) for d in (0, 1)]
        for kind in [*rng.choices(list(OPERATIONS), [4, 2, 3, 4, 3, 1, 1], k=9), *TESTS]:
            (a, left), (b, right) = rng.choice(pool[-3:]), rng.choice(pool)
            if "Floor" in kind or rng.random() < (0.9 if kind == "Mul" else 0.3):
                n = rng.choice([1, 2, 2, 3, 4, 6, 12])
                b, right = g.constant(n), [n] * len(points)
            node, wanted = g.whole(kind, a, b), list(map((OPERATIONS | TESTS)[kind], left, right))
            assert [evaluate(node, point) for point in points] == wanted
            assert node.low <= min(wanted) and max(wanted) <= node.high
            pool += [(node, wanted)] * (kind in OPERATIONS)


@pytest.mark.parametrize("lane", range(4))
def test_an_index_taken_apart_and_put_together_is_itself_again(lane):
    g = ValueGraph()
    flat = g.linear((g.node("item", "int32", span=(0, 5 * 49 - 1)), 4), shift=lane)
    rest, x = g.divide(flat, 14)
    channel, y = g.divide(rest, 14)
    assert g.linear((channel, 196), (y, 14), (x, 1)) is flat
    assert channel is g.divide(g.linear((flat, 1), shift=-lane), 196)[0]  # one for all the lanes
