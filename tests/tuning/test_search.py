"""Spaces and strategies, against made-up times that no estimate knows, and a recorded space."""

import gzip
import json
import math
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

import pytest
from random_ops import make_op, spaces_for
from recordings import SEARCHES, guided, replay, spaces_of

from tunecli.core.records import Candidate
from tunecli.core.space import Space
from tunecli.tuning.search.budget import next_workload
from tunecli.tuning.search.model import CostModel
from tunecli.tuning.search.strategies import GridSearch, RandomSearch

RECORDING = "stem.resnet.json.gz"


def run(strategy, time_of, trials):
    while len(strategy.times) < trials and (batch := strategy.propose(6)):
        for candidate in batch:
            assert candidate not in strategy.times
            assert strategy.spaces[candidate.template].holds(candidate.config)
            strategy.observe(candidate, time_of(candidate))
    return min(filter(None, strategy.times.values()))


def toy_space():
    space = Space()
    space.split("rows", 97, most=32)
    space.split("columns", 100, step=4)
    space.knob("order", ["ij", "ji"])
    space.knob("unroll", [1, 2, 4, 8])
    space.require("small enough", lambda c: c["rows"] * c["columns"] <= 800)
    return space


def toy_time(candidate):
    c = candidate.config
    if c["unroll"] == 8:
        return None
    miss = abs(math.log2(c["rows"] / 12)) + abs(math.log2(c["columns"] / 32))
    return 1 + 0.3 * miss + 0.4 * (c["order"] == "ij") + 0.2 / c["unroll"]


def test_splits_of_a_prime_need_not_divide_it():
    assert {4, 8, 16} < set(toy_space().knobs["rows"])


def test_the_default_descends_the_estimate_within_the_constraints():
    space = toy_space()
    space.couple("rows", "columns")
    space.model(lambda c: {"estimate_ms": 1 / (c["rows"] * c["columns"])})
    assert space.default["rows"] * space.default["columns"] == 800


@pytest.mark.parametrize("make", [guided, RandomSearch, GridSearch])
def test_every_strategy_uses_up_a_small_space_without_repeats(make):
    space = Space()
    space.knob("a", range(5))
    space.knob("b", "xyz")
    space.require("not both first", lambda c: (c["a"], c["b"]) != (0, "x"))
    strategy = make({"one": space, "two": space}, 0)
    run(strategy, lambda candidate: 1.0 + candidate.config["a"], 100)
    assert len(strategy.times) == 28


def test_the_model_learns_a_space_that_has_no_estimate():
    spaces = {"toy": toy_space()}
    learned = statistics.mean(run(guided(spaces, seed), toy_time, 36) for seed in range(5))
    blind = statistics.mean(run(RandomSearch(spaces, seed), toy_time, 72) for seed in range(5))
    assert learned < blind


def test_what_one_workload_taught_guides_the_first_batch_of_the_next():
    spaces, model = {"toy": toy_space()}, CostModel()
    run(guided(spaces, 0, model=lambda: model), toy_time, 48)

    def first_batch(strategy):
        return statistics.median(toy_time(candidate) or 5 for candidate in strategy.propose(6))

    unaided = first_batch(guided(spaces, 1))
    assert first_batch(guided(spaces, 1, model=lambda: model)) < 0.8 * unaided


def test_guided_search_beats_random_where_the_estimate_is_partly_wrong():
    op = make_op(op="conv2d", layout="NHWC", input=[1, 28, 28, 64], out_channels=64, kernel=3)
    spaces = {name: s for name, s in spaces_for(op).items() if name != "x86.generic"}

    def time_of(candidate):
        surprise = sum(random.Random(str(item)).gauss(0, 0.05) for item in candidate.config.items())
        return spaces[candidate.template].estimate_ms(candidate.config) * math.exp(surprise)

    assert run(guided(spaces, 0), time_of, 40) < run(RandomSearch(spaces, 0), time_of, 160)


def test_on_a_recorded_space_40_guided_trials_beat_160_random_ones_and_each_part_helps():
    """Recorded by `benchmarks/search.py record --only stem.resnet`, on 2 cores of a Zen 5."""
    recording = json.loads(gzip.decompress(Path(__file__).with_name(RECORDING).read_bytes()))
    found = {}
    for name, (make, analytic, trials) in SEARCHES.items():
        spaces = spaces_of(recording, analytic)
        found[name] = statistics.mean(replay(spaces, make, trials, seed)[-1] for seed in range(8))
    assert found["xgb"] < min(found["random"], found["xgb without the estimate"])
    assert found["xgb without the estimate"] < found["xgb without the estimate or XGBoost"]


def test_of_a_very_long_log_only_the_fastest_trials_are_studied_and_none_is_repeated():
    space = Space()
    space.knob("a", range(60))
    space.knob("b", range(60))
    times = {Candidate("t", c): 1.0 + c["a"] for c in space.grid() if c["a"] or c["b"] > 5}
    strategy = guided({"t": space}, 0)
    strategy.recall(times)
    assert len(strategy._studied) == 1000
    assert {candidate.config["a"] for candidate in strategy.propose(6)} == {0}


@dataclass(eq=False)
class Item:
    weighted_ms: float
    elapsed_s: float = 0
    trials_since_gain: int = 0


def test_time_goes_where_the_weighted_total_is():
    heavy, light, current = Item(9.0), Item(1.0), None
    for _ in range(200):
        current = next_workload([light, heavy], current)
        current.elapsed_s += 1
    assert 6 < heavy.elapsed_s / light.elapsed_s < 14


def test_a_chain_can_be_listed_and_sampled():
    layers = [{"op": "conv2d", "out_channels": 32, "kernel": 3}] * 4
    op = make_op(op="conv_chain", layout="NHWC", input=[1, 20, 20, 32], layers=layers)
    spaces = {"x86.chain": spaces_for(op)["x86.chain"]}
    for make in GridSearch, RandomSearch:
        assert run(make(spaces, 0), lambda _: 1.0, 12) == 1.0


def test_a_variants_champion_has_the_other_knobs_that_suit_it():
    space = Space()
    space.knob("tile", [2, 4, 6])
    space.knob("rows", range(1, 9))
    space.model(
        lambda c: {"variant": c["tile"], "estimate_ms": 20 + c["tile"] + abs(c["rows"] - c["tile"])}
    )
    assert space.champions(3) == [{"tile": n, "rows": n} for n in (2, 4, 6)]
    strategy = guided({"t": space}, 0)
    run(strategy, lambda candidate: 1.0, 12)
    assert Candidate("t", {"tile": 6, "rows": 6}) in strategy.times
