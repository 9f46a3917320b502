"""Strategies propose candidates and observe their times. All of a workload's templates compete."""

import heapq
import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from tunecli.core.records import Candidate
from tunecli.core.space import Space

_MOST_STUDIED = 1000


class Strategy(ABC):
    def __init__(self, spaces: Mapping[str, Space], seed: int) -> None:
        self.spaces, self.rng = spaces, random.Random(seed)
        self.times: dict[Candidate, float | None] = {}  # None: it failed

    def observe(self, candidate: Candidate, time_ms: float | None) -> None:
        self.times[candidate] = time_ms

    def recall(self, times: Mapping[Candidate, float | None]) -> None:
        """Take up an earlier run's trials. Of very many, only the fastest are studied."""
        self.times.update(times)
        for candidate in heapq.nsmallest(_MOST_STUDIED, times, lambda c: times[c] or math.inf):
            self.observe(candidate, times[candidate])

    def predict_ms(self, candidate: Candidate) -> float | None:
        return None

    @abstractmethod
    def propose(self, count: int) -> list[Candidate]:
        """At most `count` candidates not yet observed; none when the spaces are used up."""

    def _every(self) -> Iterator[Candidate]:
        """The spaces in order, taking turns."""
        grids = [zip(itertools.repeat(name), space.grid()) for name, space in self.spaces.items()]
        for row in itertools.zip_longest(*grids):
            yield from (Candidate(*entry) for entry in row if entry)

    def _drawn(self, count: int) -> Iterator[Candidate]:
        """At random, a larger space somewhat more often."""
        weights = [math.log(1 + space.size) for space in self.spaces.values()]
        for name in self.rng.choices(list(self.spaces), weights, k=count):
            yield Candidate(name, self.spaces[name].sample(self.rng))

    def _new(self, candidates: Iterator[Candidate], count: int) -> list[Candidate]:
        found: dict[Candidate, None] = {}
        while len(found) < count and (candidate := next(candidates, None)):
            if candidate not in self.times:
                found[candidate] = None
        return list(found)


class GridSearch(Strategy):
    def __init__(self, spaces: Mapping[str, Space], seed: int) -> None:
        super().__init__(spaces, seed)
        self._rest = self._every()

    def propose(self, count: int) -> list[Candidate]:
        return self._new(self._rest, count)


class RandomSearch(Strategy):
    def propose(self, count: int) -> list[Candidate]:
        # A resumed run draws again what it drew before. Failing all that, few are left: list them.
        draws = self._drawn(20 * count + 2 * len(self.times))
        return self._new(itertools.chain(draws, self._every()), count)
