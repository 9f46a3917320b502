"""How many times to call a kernel, whatever the clock."""

import math
import statistics
from collections.abc import Callable

Clock = Callable[[int], float]  # the mean milliseconds of so many calls

_SAMPLE_MS = 1.0  # a sample is long enough to hide the clock and the loop
_WARM_MS = 10.0  # a core that was idle, or compiling, runs up to a fifth slower for this long
_BEHIND = 1.15  # a candidate this much slower than the leader is not worth more samples
_FAR_BEHIND = 2.0  # nor this much, the warming up


def take_samples(clock: Clock, budget_ms: float, leader_ms: float | None = None) -> list[float]:
    """Samples for about `budget_ms`: fewer for a clear loser, twice as many for a new leader."""
    first_ms = clock(1)  # also wakes the threads and fills the caches
    if leader_ms and leader_ms < budget_ms < first_ms < 20 * budget_ms:
        first_ms = min(first_ms, clock(1))  # it may only have been preempted
    if first_ms > budget_ms and leader_ms and first_ms > _FAR_BEHIND * leader_ms:
        return [first_ms]
    calls = math.ceil(_SAMPLE_MS / min(first_ms, clock(2))) if first_ms < _SAMPLE_MS else 1

    def extended(samples: list[float], least: int, until_ms: float, behind: float) -> list[float]:
        while len(samples) < least or sum(samples) * calls < until_ms:
            samples.append(float(f"{clock(calls):.5g}"))
            if leader_ms and len(samples) >= 3 and min(samples) > behind * leader_ms:
                break
        return samples

    extended([], 0, min(_WARM_MS, budget_ms) - first_ms, _FAR_BEHIND)
    least = 3 if first_ms < 10 * budget_ms else 1
    samples = extended([], least, budget_ms, _BEHIND)
    if leader_ms and statistics.median(samples) < leader_ms:
        extended(samples, len(samples) + least, 2 * budget_ms, _BEHIND)
    return samples
