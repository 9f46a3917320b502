"""What the dashboard finds in noisy histories. benchmarks/dashboard_alarms.py gives the rates."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic_nights import false_alarms, is_caught, noisy_nights, slowed, timed, trends_of


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def trend_of(times):
    return trends_of([[timed(ms)] for ms in times])[0]


def starts(times):
    return [change.first.run for change in trend_of(times).changes if change.large]


@pytest.mark.parametrize(("factor", "runs"), [(1.25, 1), (1.15, 3)])
@pytest.mark.parametrize("new_kernel", [True, False])
def test_a_slowdown_is_caught_in_nine_of_ten_histories(rng, factor, runs, new_kernel):
    histories = [noisy_nights(rng, 30 + runs, 1) for _ in range(100)]
    assert sum(is_caught(nights, 0, factor, runs, new_kernel) for nights in histories) >= 90


def test_under_one_in_a_hundred_nights_has_a_false_alarm(rng):
    assert sum(false_alarms(noisy_nights(rng, 30, 10, witnesses=True)) for _ in range(100)) < 10


def test_the_rest_of_the_run_shows_a_slowdown_that_the_noise_would_hide(rng):
    histories = [noisy_nights(rng, 30, 6, own=0.02, shared=0.12) for _ in range(20)]
    assert sum(is_caught(nights, 0, 1.25, 1, False) for nights in histories) >= 18
    assert sum(map(false_alarms, histories)) <= 1


@pytest.mark.parametrize(("workloads", "new_kernel"), [(1, True), (4, True), (4, False)])
def test_wandering_memory_is_no_excuse(rng, workloads, new_kernel):
    nights = slowed(noisy_nights(rng, 33, workloads, own=0.02), 0, 30, 1.25, new_kernel)
    memory_ms = [*rng.uniform(3.3, 4.2, 30), 5.8, 5.6, 5.7]
    nights = [
        [replace(p, memory_ms=ms) for p in n] for n, ms in zip(nights, memory_ms, strict=True)
    ]
    trend = trends_of(nights)[0]
    assert (trend.state, trend.behind[0].first.run, trend.behind[0].witness) == ("slower", 30, "")


def test_a_slowdown_of_everything_is_ours_unless_a_witness_shares_it():
    def states(before, after):
        nights = [[timed(1, **before)] * 4] * 20 + [[timed(1.3, **after)] * 4] * 4
        return {trend.state for trend in trends_of(nights)}

    assert states({"compute_ms": 1}, {"compute_ms": 1}) == {"slower"}
    assert states({"compute_ms": 1}, {"compute_ms": 1.3}) == {"steady"}
    assert states({"peers_low_ms": {"torch": 2}}, {"peers_low_ms": {"torch": 2.6}}) == {"steady"}
    # With no other witness, it matters whether the kernels changed.
    assert states({"source": "old"}, {"source": "new"}) == {"slower"}
    assert states({"source": None}, {"source": None}) == {"slower"}
    assert states({"source": "same"}, {"source": "same"}) == {"steady"}


def test_peers_that_slow_down_beside_unharmed_workloads_are_no_excuse():
    calm, busy = ({"peers_low_ms": {"torch": ms}} for ms in (2, 3))
    nights = [[timed(1, **calm)] * 4] * 20 + [[timed(1.25, **busy), *[timed(1, **busy)] * 3]]
    assert [trend.state for trend in trends_of(nights)] == ["suspect", *["steady"] * 3]


def test_a_run_with_hardly_an_undisturbed_sample_is_no_slowdown():
    assert trends_of([[timed(1)]] * 20 + [[timed(1.4, spread=1.9)]])[0].state == "steady"


@pytest.mark.parametrize("noise", [0, 0.02, 0.05])
def test_a_creep_is_reported_at_its_full_size(rng, noise):
    ratios, creeps = [], 0
    for _ in range(20):
        trend = trend_of(1.005 ** np.arange(60) * rng.lognormal(0, noise, 60))
        assert trend.state == "slower"
        ratios.append(trend.ratio)
        creeps += any(change.after.run - change.first.run > 20 for change in trend.behind)
    assert np.median(ratios) == pytest.approx(1.34, abs=0.03)
    assert creeps >= 18


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.2])
def test_noise_and_busy_spells_make_no_step(rng, noise):
    stepped = 0
    for _ in range(50):
        times = rng.lognormal(0, noise, 200)
        times[[20, 70, 71, 150]] *= 1.8
        stepped += bool(starts(times))
    assert stepped <= 1


def test_a_step_is_placed_at_its_run(rng):
    exact = 0
    for _ in range(50):
        times = rng.lognormal(0, 0.03, 200)
        times[60:68] *= 1.3  # a regression that was soon mended
        times[150:] *= 1.15
        exact += starts(times) == [60, 68, 150]
    assert exact >= 45


def test_a_small_step_is_not_marked_however_clear():
    assert starts([1.0] * 100 + [1.07] * 100) == []
    assert starts([1.0]) == []
    assert starts([1.0, 2.0]) == [1]
