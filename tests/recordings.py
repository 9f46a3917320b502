"""Recorded timings of real spaces, against which searches are replayed without building anything.

A recording maps each template's name to rows of `config`, `derived` (its model's quantities), `ms`
(null if it failed) and `drawn` (whether it is part of a uniform sample). `benchmarks/search.py`
makes them.
"""

import heapq
import random
from dataclasses import replace
from functools import partial

import numpy as np

from tunecli.core.records import Candidate
from tunecli.core.space import Space
from tunecli.tuning.refitting import refitted
from tunecli.tuning.search.guessing import best_guess
from tunecli.tuning.search.guided import GuidedSearch
from tunecli.tuning.search.model import CostModel, describe, workload_features
from tunecli.tuning.search.strategies import RandomSearch

BATCH = 6
_NEAREST = 24


class RecordedSpace(Space):
    """Only the recorded configs. Neighbours are those that differ in the fewest knobs."""

    def __init__(self, rows, analytic=True):
        super().__init__()
        self.rows = {frozenset(row["config"].items()): row for row in rows}
        self.drawn = [row["config"] for row in rows if row["drawn"]] or [rows[0]["config"]]
        for name in rows[0]["config"]:
            self.knob(name, sorted({row["config"][name] for row in rows}))
        self.require("it was recorded", lambda config: frozenset(config.items()) in self.rows)
        if analytic:
            self.model(lambda config: self.row(config)["derived"])
        self.default = rows[0]["config"] if analytic else self.drawn[0]
        self._around = {}

    def row(self, config):
        return self.rows[frozenset(config.items())]

    def sample(self, rng):
        return rng.choice(self.drawn)

    def grid(self):
        return (row["config"] for row in self.rows.values())

    def neighbours(self, config):
        own = frozenset(config.items())
        if own not in self._around:
            nearest = heapq.nsmallest(_NEAREST + 1, self.rows, lambda other: len(other - own))
            self._around[own] = [self.rows[other]["config"] for other in nearest[1:]]
        return iter(self._around[own])

    def champions(self, count):
        configs = [config for config in self.grid() if "variant" in self.derived(config)]
        found = {}
        for config in sorted(configs, key=self.estimate_ms):
            found.setdefault(self.derived(config)["variant"], config)
        return list(found.values())[:count]

    def descend(self, config):
        better = min([config, *self.neighbours(config)], key=lambda c: self.estimate_ms(c) or 0)
        return config if better == config else self.descend(better)


class _Unlearning(CostModel):
    def add(self, *trial):
        pass


class _WithoutDescent(GuidedSearch):
    def _around_leaders(self):
        return []


def guided(spaces, seed, search=GuidedSearch, model=CostModel):
    return search(spaces, seed, model(), {})


# By name: the strategy, whether it has the analytic estimates, and its trials.
SEARCHES = {
    "xgb": (guided, True, 40),
    "xgb without the estimate": (guided, False, 40),
    "xgb without the estimate or XGBoost": (partial(guided, model=_Unlearning), False, 40),
    "xgb without XGBoost": (partial(guided, model=_Unlearning), True, 40),
    "xgb without the descent": (partial(guided, search=_WithoutDescent), True, 40),
    "random": (RandomSearch, True, 160),
}


def spaces_of(recording, analytic=True):
    return {name: RecordedSpace(rows, analytic) for name, rows in recording.items()}


def replay(spaces, make, trials, seed):
    """The best time after each trial. As in a real run, the templates' defaults come first."""
    strategy, times = make(spaces, seed), []
    batch = [Candidate(name, space.default) for name, space in spaces.items()]
    batch.sort(key=lambda c: spaces[c.template].estimate_ms(c.config) or 0)
    while batch and len(times) < trials:
        for candidate in batch:
            time_ms = spaces[candidate.template].row(candidate.config)["ms"]
            strategy.observe(candidate, time_ms)
            times.append(min([time_ms or float("inf"), *times[-1:]]))
        batch = strategy.propose(BATCH)
    return (times + times[-1:] * trials)[:trials]


def recording_of(contest, cpu, profile):
    """Of a `Contest`, with this profile's estimates and defaults."""
    spaces, recording = contest.spaces(cpu, profile), {}
    for c, ms in contest.times_ms.items():
        derived = spaces[c.template].derived(c.config) | {"surcharge_ms": 0.0}
        row = {"config": c.config, "derived": derived, "ms": ms, "drawn": True}
        recording.setdefault(c.template, []).append(row)
    for rows in recording.values():
        rows.sort(key=lambda row: row["derived"]["estimate_ms"])
    return recording


def guessed(contests, cpu, taught, seed, most_trials=40):
    """Learn from so many of the contests, as `Experience` does, and then choose for the others.

    Gives for each of those, over its best time: that of the lowest estimate before the refit and
    after it, and that of the learned default.
    """
    rng, model, found = random.Random(seed), CostModel(thorough=True, refitted=True), []
    contests = rng.sample(contests, len(contests))
    for number, contest in enumerate(contests[:taught]):
        tried = rng.sample(list(contest.times_ms.items()), min(most_trials, len(contest.times_ms)))
        contests[number] = replace(contest, times_ms=dict(tried))
    profile = refitted(contests[:taught], cpu)
    for number, contest in enumerate(contests):
        spaces, times = spaces_of(recording_of(contest, cpu, profile)), contest.times_ms
        context = workload_features(contest.workload.op, contest.cold)
        if number < taught:
            derived = {c: spaces[c.template].derived(c.config) for c in times}
            lowest_ms = min(own["estimate_ms"] for own in derived.values())
            for c, time_ms in times.items():
                model.add(number, *describe(c, derived[c], context, lowest_ms), time_ms)
        else:
            usual = list(times)[np.argmin(contest.estimates_ms(cpu, cpu.profile))]
            refound = min(times, key=lambda c: spaces[c.template].estimate_ms(c.config))
            choices = usual, refound, best_guess(model, usual, spaces, context)
            found.append([times[choice] / min(times.values()) for choice in choices])
    return found
