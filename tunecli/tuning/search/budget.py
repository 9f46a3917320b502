"""Which workload gets the next seconds of a run that is bounded by time."""

from collections.abc import Sequence
from typing import Protocol, TypeVar


class Tunable(Protocol):
    @property
    def weighted_ms(self) -> float:
        """Its best time so far, times how often the model runs it."""

    @property
    def elapsed_s(self) -> float: ...

    @property
    def trials_since_gain(self) -> int: ...


T = TypeVar("T", bound=Tunable)

_STAY = 1.5  # moving to another workload costs its test data and reference again


def next_workload(open_ones: Sequence[T], current: T | None) -> T:
    """The one whose tuning should cut the weighted total most per second.

    Gains fall off about as 1 / time spent, and faster where the last trials found nothing.
    """

    def promise(item: T) -> float:
        rate = item.weighted_ms / (item.elapsed_s + 1) / (1 + item.trials_since_gain / 24)
        return rate * (_STAY if item is current else 1)

    return max(open_ones, key=promise)
