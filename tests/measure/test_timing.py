"""How many samples a candidate gets, by a made-up clock."""

import itertools
import statistics

from tunecli.measure.timing import take_samples


def clock_of(*first_ms, then_ms):
    times = itertools.chain(first_ms, itertools.repeat(then_ms))
    return lambda calls: next(times)


def test_a_slow_start_does_not_count():
    samples = take_samples(clock_of(*[1.3] * 7, then_ms=1.0), 10, leader_ms=1.0)
    assert set(samples) == {1.0}


def test_one_stall_does_not_condemn_a_short_kernel():
    assert statistics.median(take_samples(clock_of(12, then_ms=0.1), 10, leader_ms=0.12)) == 0.1


def test_a_loser_gets_fewer_samples_and_a_new_leader_more():
    counts = [len(take_samples(clock_of(then_ms=1.0), 10, leader)) for leader in (0.5, 1.0, 1.1)]
    assert counts == [3, 10, 20]
