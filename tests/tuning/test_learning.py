"""Learning from a log, profiles and cold caches, on recorded times: nothing here is timed."""

import gzip
import json
import logging
import statistics
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from recordings import guessed

from tunecli.core.errors import InputError
from tunecli.core.profiles import ZEN3, ZEN5
from tunecli.core.records import Candidate, Outcome, winner_of
from tunecli.core.settings import Settings
from tunecli.measure import own_profile
from tunecli.spec.workloads import workload_from
from tunecli.tuning.experience import Experience
from tunecli.tuning.plan import Plan, make_plans
from tunecli.tuning.search.model import CostModel
from tunecli.tuning.tuner import Tuner

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
from costs import TAUGHT, WIDE, ZEN3_LOG, is_dense, misled, searched, zen3
from costs_fit import contests_of, fit, read_trials, regrets, wrong

mean = statistics.geometric_mean


@cache
def cold_contests():
    return [c for c in contests_of(read_trials(ZEN3_LOG)) if c.cold]


def layer(shape, out_channels, kernel, **keys):
    rank = len(shape) - 1
    keys |= {"op": f"conv{rank}d", "layout": f"N{'DHW'[-rank:]}C", "input": [1, *shape]}
    return workload_from(keys | {"out_channels": out_channels, "kernel": kernel, "padding": "same"})


def test_with_a_wrong_profile_a_dozen_tuned_layers_mend_the_defaults_of_others():
    contests = list(filter(is_dense, cold_contests()))
    rows = [row for n in range(2) for row in guessed(contests, misled(n), TAUGHT, n)]
    by_estimate, _, learned = map(mean, zip(*rows, strict=True))
    assert learned < 1.06 and learned < by_estimate - 0.03


def test_xgboost_learns_what_no_constant_of_a_profile_can_say():
    def slowed(contest):
        """As on a CPU where an odd number of rows is slow."""
        times = {c: ms * (1 + c.config["rows"] % 2 / 2) for c, ms in contest.times_ms.items()}
        return replace(contest, times_ms=times)

    rows = guessed(list(map(slowed, cold_contests())), zen3(), TAUGHT, 0)
    _, refitted, learned = map(mean, zip(*rows, strict=True))
    assert learned < refitted - 0.03


def test_with_a_wrong_profile_40_trials_come_near_the_best_and_xgboost_helps():
    wide = [contest for contest in cold_contests() if len(contest.times_ms) >= WIDE]
    with_it, without = (
        mean(r for seed in range(6) for r in searched(wide, wrong(ZEN3, seed), search, seed))
        for search in ("xgb", "xgb without XGBoost")
    )
    assert len(wide) == 5 and with_it < 1.03 and with_it < without - 0.002


def test_on_layers_that_it_was_not_fitted_to_the_zen_3s_profile_chooses_nearly_the_best():
    held = [c for c in cold_contests() if c.workload.name.startswith("held.")]
    own, other = (regrets(held, zen3(), profile)["cold"] for profile in (ZEN3, ZEN5))
    assert mean(own) < min(mean(other), 1.04) and max(own) < 1.15


def test_a_fit_recovers_the_constants_that_made_the_times():
    true = ZEN3._replace(direct_step=1.5, cold_byte=0.4)
    made = [
        replace(c, times_ms=dict(zip(c.times_ms, c.estimates_ms(zen3(), true), strict=True)))
        for c in cold_contests()
        if "resnet50" in c.workload.name and len(c.times_ms) < 30
    ]
    fixed = set(ZEN3._fields) - {"direct_step", "cold_byte", "direct_tile"}
    found, _ = fit(made, zen3(), ZEN3, fixed)
    assert (found.direct_step, found.cold_byte) == pytest.approx((1.5, 0.4), rel=0.05)


@pytest.fixture
def pointwise_log(tmp_path):
    """The recorded trials of pointwise layers, as if this process had made them."""
    lines = map(json.loads, gzip.decompress(ZEN3_LOG.read_bytes()).splitlines())
    pointwise = (x for x in lines if x["workload"]["kernel"] == [1, 1] and x["cache"] == "cold")
    own = (x | {"machine": vars(zen3().machine)} for x in pointwise)
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in own))
    return Settings(log=tmp_path / "log.jsonl", cache="cold")


def test_an_untuned_layer_runs_what_the_log_teaches_but_only_this_machines_log(pointwise_log):
    cpu = replace(zen3(), own_profile=ZEN3._replace(direct_step=3))
    (plan,) = make_plans([layer((30, 30, 32), 192, 1)], cpu, pointwise_log)
    assert (plan.defaults[0].template, plan.choices()[0].template) == ("x86.paired", "x86.direct")
    assert plan.spaces["x86.direct"].holds(plan.choices()[0].config)

    other = replace(cpu, machine=replace(cpu.machine, model="another"))
    (plan,) = make_plans([plan.workload], other, pointwise_log)
    assert plan.choices() == plan.defaults


def test_a_search_starts_from_what_the_log_teaches(pointwise_log):
    cpu = replace(zen3(), own_profile=ZEN3._replace(direct_step=3))
    experience = Experience(cpu, pointwise_log)

    def favourite(model, experience=None):
        plan = Plan(layer((30, 30, 32), 192, 1), cpu, pointwise_log, experience=experience)
        predicted_ms = Tuner(plan, pointwise_log, model)._strategy._predict(plan.defaults[:2])
        return plan.defaults[predicted_ms.argmin()].template

    assert favourite(CostModel()) == "x86.paired"
    assert favourite(CostModel(prior=lambda: experience.model), experience) == "x86.direct"


def test_trials_of_unknown_operators_templates_and_knobs_teach_nothing(pointwise_log):
    text = pointwise_log.log.read_text()
    changes = ('"conv2d"', '"gone"'), ('"x86.', '"gone.'), ('"rows"', '"gone"')
    for old, new in changes:
        pointwise_log.log.write_text(text.replace(old, new) + '{"version":1,"kind":"tri')
        (plan,) = make_plans([layer((30, 30, 32), 192, 1)], zen3(), pointwise_log)
        assert plan.choices() == plan.defaults


def test_among_other_layers_a_default_packs_less():
    def packed_in_l2s(cache):
        plan = Plan(layer((12, 12, 12, 256), 256, 3), zen3(), Settings(cache=cache))
        default = plan.defaults[0]
        share = 2 if default.config["parallel"] == "channels" else 1
        return share * plan.spaces[default.template].derived(default.config)["weights_in_l2"]

    assert packed_in_l2s("cold") < 0.7 * packed_in_l2s("warm")


def finalists(*rows):
    return {
        Candidate(name, {}): Outcome("ok", (warm_ms,), cold_ms=cold_ms, packed_bytes=mb << 20)
        for name, warm_ms, cold_ms, mb in rows
    }


@pytest.mark.parametrize(
    ("rival", "winner"),
    [
        (("level, and better cold", 0.153, 0.19, 9), 1),
        (("level, and no better cold", 0.153, 0.40, 9), 0),
        (("better cold, but behind", 0.17, 0.19, 9), 0),
    ],
)
def test_of_finalists_that_are_level_when_warm_the_best_with_cold_caches_wins(rival, winner):
    field = finalists(("fastest", 0.15, 0.41, 9), rival)
    assert winner_of(field) == list(field)[winner]


def test_of_level_finalists_the_one_with_far_smaller_weights_wins():
    field = finalists(("large", 5.0, None, 150), ("small", 5.1, None, 40), ("slow", 6, None, 7))
    assert winner_of(field).template == "small"


@pytest.mark.parametrize(("cold_ms", "told"), [(0.41, True), (0.2, False)])
def test_a_winner_that_is_far_behind_with_cold_caches_is_told_of(tmp_path, caplog, cold_ms, told):
    settings = Settings(log=tmp_path / "log.jsonl")
    plan = Plan(layer((14, 14, 64), 64, 1), zen3(), settings)
    winner, other = plan.defaults[:2]
    outcomes = {
        winner: Outcome("ok", (0.15,), cold_ms=cold_ms),
        other: Outcome("ok", (0.17,), cold_ms=0.19),
    }

    class Recorded:
        def race(self, job, candidates):
            return outcomes, (winner, outcomes[winner])

    tuner = Tuner(plan, settings, CostModel())
    for candidate, outcome in outcomes.items():
        tuner._log("trial", candidate, outcome)
    with caplog.at_level(logging.WARNING):
        tuner.close(Recorded(), lambda *_: None)
    assert ("--cache cold" in caplog.text) == told


def test_an_unknown_cpu_is_measured_once_and_coarsely(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNECLI_CACHE", str(tmp_path))
    measured = {"cycles_per_ms": 2e6, "empty_launch": 700, "swept_byte": 0.25}
    answers = [None, measured]  # at first the cores are busy
    monkeypatch.setattr(own_profile, "measure_constants", lambda cpu: answers.pop(0))
    profiles = [own_profile.scaled(ZEN3, own_profile.measured_once(zen3())) for _ in range(3)]
    assert profiles[0] == ZEN3 and profiles[1] == profiles[2]
    assert (profiles[1].launch, profiles[1].cold_byte) == (ZEN3.launch, 2 * ZEN3.cold_byte)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"lanch": 1}', "launch"),
        ('{"launch": -1}', "at least 0"),
        ('{"launch": "1"}', "expected a number"),
        ('{"cycles_per_ms": 0}', "above 0"),
        ("[]", "an object"),
        ("launch: 1", "as JSON"),
    ],
)
def test_a_users_profile_is_used_or_else_its_fault_is_named(tmp_path, monkeypatch, text, message):
    monkeypatch.setenv("TUNECLI_PROFILE", str(path := tmp_path / "mine.json"))
    path.write_text('{"launch": 123}')
    assert own_profile.describe_with_profile("x86", 1).profile.launch == 123
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        own_profile.describe_with_profile("x86", 1)
