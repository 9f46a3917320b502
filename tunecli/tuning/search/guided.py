"""The default search: an analytic ranking, corrected by XGBoost, around the leaders so far."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cached_property

import numpy as np

from tunecli.core.records import Candidate
from tunecli.core.space import Space
from tunecli.tuning.search.model import CostModel, Features, describe
from tunecli.tuning.search.strategies import Strategy

_LEADERS = 3  # whose neighbours are considered
_DESCENTS = 6  # from random starts, in each promising template
_VARIANTS = 24  # of each template, whose champions are found
_CLOSE = 1.35  # times the lowest estimate, within which a champion deserves a trial
_EXPLORING = 3  # one pick in so many is a champion, while any is untried
_SHORTLIST = 400
_DOUBT = 0.10  # how far off a prediction may be, per knob value that was never tried
_DOUBT_PER_MISS = 0.3  # or more, where the estimate has been far off
_VARIANT_TRAITS = 3  # an untried variant is as doubtful as so many untried values


class GuidedSearch(Strategy):
    """Each batch is picked from the analytic shortlist and the leaders' neighbours.

    A pick is the best prediction after a random bonus for each knob value, which shrinks as the
    value is tried. That spreads a batch over what the model cannot know yet.
    """

    def __init__(
        self, spaces: Mapping[str, Space], seed: int, model: CostModel, workload: Features
    ) -> None:
        super().__init__(spaces, seed)
        self._model, self._workload = model, workload
        self._key: Hashable = object()
        self._described: dict[Candidate, tuple[Features, float]] = {}
        self._around: dict[Candidate, list[Candidate]] = {}
        self._predicted: dict[Candidate, float] = {}
        self._studied: list[Candidate] = []
        self._misses: list[float] = []  # the logarithms of the times over the estimates
        self._tried: Counter[Hashable] = Counter()
        self._noise = np.random.default_rng(seed)

    def _describe(self, candidate: Candidate) -> tuple[Features, float]:
        if candidate not in self._described:
            derived = self.spaces[candidate.template].derived(candidate.config)
            self._described[candidate] = describe(
                candidate, derived, self._workload, self._lowest_ms
            )
        return self._described[candidate]

    @cached_property
    def _lowest_ms(self) -> float:
        estimates = (space.estimate_ms(space.default) for space in self.spaces.values())
        return min(filter(None, estimates), default=1.0)

    def observe(self, candidate: Candidate, time_ms: float | None) -> None:
        super().observe(candidate, time_ms)
        self._model.add(self._key, *self._describe(candidate), time_ms)
        self._studied.append(candidate)
        if time_ms:
            self._misses.append(math.log(time_ms / self._describe(candidate)[1]))
        self._tried.update(self._traits(candidate))

    def predict_ms(self, candidate: Candidate) -> float | None:
        return self._predicted.get(candidate)

    def _neighbours(self, candidate: Candidate) -> list[Candidate]:
        if candidate not in self._around:
            configs = self.spaces[candidate.template].neighbours(candidate.config)
            self._around[candidate] = [Candidate(candidate.template, c) for c in configs]
        return self._around[candidate]

    @cached_property
    def _champions(self) -> list[Candidate]:
        """Of the variants that the estimate cannot tell from the best, the most promising first."""
        limit_ms = _CLOSE * self._lowest_ms
        found = [
            Candidate(name, config)
            for name, space in self.spaces.items()
            if self._describe(Candidate(name, space.default))[1] < limit_ms
            for config in space.champions(_VARIANTS)
        ]
        close = (candidate for candidate in found if self._describe(candidate)[1] < limit_ms)
        return sorted(close, key=lambda candidate: self._describe(candidate)[1])

    @cached_property
    def _shortlist(self) -> list[Candidate]:
        """The configs around the estimate's local minima."""
        found: dict[Candidate, None] = {}
        for name, space in self.spaces.items():
            minima = [space.default]
            unmapped = all(champion.template != name for champion in self._champions)
            if unmapped and self._describe(Candidate(name, space.default))[1] < 2 * self._lowest_ms:
                minima += [space.descend(space.sample(self.rng)) for _ in range(_DESCENTS)]
            for config in minima:
                centre = Candidate(name, config)
                found |= dict.fromkeys([centre, *self._neighbours(centre)])
        return sorted(found, key=lambda candidate: self._describe(candidate)[1])[:_SHORTLIST]

    def _around_leaders(self) -> list[Candidate]:
        """The descent: the leaders' neighbours, and mixtures of two leaders."""
        timed = {candidate: ms for candidate in self._studied if (ms := self.times[candidate])}
        leaders = heapq.nsmallest(_LEADERS, timed, key=timed.__getitem__)
        found = [other for leader in leaders for other in self._neighbours(leader)]
        for a, b in itertools.permutations(leaders, 2):
            if a.template == b.template:
                mix = {k: self.rng.choice([a, b]).config[k] for k in a.config}
                if self.spaces[a.template].holds(mix):
                    found.append(Candidate(a.template, mix))
        return found

    def _pool(self) -> list[Candidate]:
        # Without an estimate there is no shortlist to speak of, so chance must offer more.
        draws = 16 if all(s.estimate_ms(s.default) for s in self.spaces.values()) else 128
        sources = self._champions, self._shortlist, self._around_leaders(), self._drawn(draws)
        distinct = {self._effect(c): c for c in itertools.chain(*sources, self._studied)}
        return [candidate for candidate in distinct.values() if candidate not in self.times]

    def _effect(self, candidate: Candidate) -> Hashable:
        return tuple(self._describe(candidate)[0].items())

    def _traits(self, candidate: Candidate) -> list[Hashable]:
        name, variant = candidate.template, self._describe(candidate)[0].get("variant")
        traits: list[Hashable] = [name, *((name, *item) for item in candidate.config.items())]
        return traits + [(name, variant, n) for n in range(_VARIANT_TRAITS) if variant]

    def _predict(self, pool: list[Candidate]) -> np.ndarray:
        rows, estimates = zip(*map(self._describe, pool), strict=True)
        return self._model.predict_ms(self._key, rows, estimates)

    def propose(self, count: int) -> list[Candidate]:
        pool = self._pool() or self._new(self._every(), count)
        if not pool:
            return []
        predicted = self._predict(pool)
        numbers: dict[Hashable, int] = {}
        traits = [[numbers.setdefault(t, len(numbers)) for t in self._traits(c)] for c in pool]
        has = np.zeros((len(pool), len(numbers)))
        for row, columns in zip(has, traits, strict=True):
            row[columns] = 1
        tried = np.array([self._tried[trait] for trait in numbers], float)
        score, picks = np.log(predicted), []
        doubt = max(_DOUBT, _DOUBT_PER_MISS * float(np.std(self._misses or [0])))
        champions = set(self._champions)
        untried = np.array([candidate in champions for candidate in pool])
        for turn in range(min(count, len(pool))):
            bonus = self._noise.normal(0, doubt / np.sqrt(1 + 3 * tried))
            exploring = turn % _EXPLORING == 1 and untried.any()
            best = int(np.argmin(np.where(untried | (not exploring), score + has @ bonus, np.inf)))
            untried[best] = False
            picks.append(pool[best])
            self._predicted[pool[best]] = float(predicted[best])
            score[best] = np.inf
            tried += has[best]
        return picks
