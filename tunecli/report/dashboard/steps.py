"""Levels and steps in a noisy series of timings, one from each run.

`compare` has two runs' samples to go by. Here the scatter from run to run is itself known, and
holds the machine's drift, so it is the measure of what is significant.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

CONFIRMING_RUNS = 3  # fewer at a new level may be a busy spell

_USUAL_NOISE = 0.05  # assumed until the series is long enough to show its own
_USUAL_NOISE_RUNS = 3  # the weight of that assumption
_MAD_TO_SIGMA = 1.048  # for differences of neighbours: 1 / (0.6745 √2)
_MEDIAN_SCATTER = 1.25  # a median's standard error over a mean's
_BASE_SCORE = 3.5  # standard errors; it grows with the number of places where a step may fall


@dataclass(frozen=True)
class Level:
    start: int
    stop: int
    median_ms: float


def find_levels(times_ms: np.ndarray, threshold: float) -> tuple[list[Level], float]:
    """The levels between steps that are large and significant, and the relative noise."""
    logs = np.log(times_ms)
    noise = _noise(logs)
    score = np.sqrt(_BASE_SCORE**2 + 2 * np.log(len(logs)))
    around = np.median(sliding_window_view(np.pad(logs, 2, "edge"), 5), axis=1)
    calm = np.clip(logs, around - 2 * noise, around + 2 * noise)  # a spike is no step
    edges = _partition((calm - calm.mean()) / noise, penalty=score**2 / 2)
    medians = [np.median(calm[a:b]) for a, b in pairwise(edges)]
    while len(medians) > 1:
        runs = np.maximum(np.diff(edges) - (CONFIRMING_RUNS - 1), 1)  # so many may be spikes
        error = _MEDIAN_SCATTER * noise * np.sqrt(1 / runs[:-1] + 1 / runs[1:])
        margins = np.abs(np.diff(medians)) / np.maximum(score * error, np.log1p(threshold))
        if margins[weakest := int(margins.argmin())] >= 1:
            break
        del edges[weakest + 1]
        medians[weakest : weakest + 2] = [np.median(calm[edges[weakest] : edges[weakest + 1]])]
    spans = zip(pairwise(edges), medians, strict=True)
    return [Level(a, b, float(np.exp(median))) for (a, b), median in spans], noise


def _noise(logs: np.ndarray) -> float:
    """The standard deviation of log time, from neighbours, so that steps hardly enter it."""
    gaps = np.abs(np.diff(logs))
    if len(gaps) < 3:  # one step could be their median
        return _USUAL_NOISE
    variances = [(_MAD_TO_SIGMA * np.median(gaps)) ** 2, _USUAL_NOISE**2]
    return float(np.sqrt(np.average(variances, weights=[len(gaps), _USUAL_NOISE_RUNS])))


def _partition(values: np.ndarray, penalty: float) -> list[int]:
    """The edges of the pieces with the least squared error, where each piece costs `penalty`."""
    sums, lengths = np.concatenate([[0], values.cumsum()]), np.arange(len(values), 0, -1.0)
    costs, starts = np.zeros(len(sums)), [0]
    for stop in range(1, len(sums)):  # the sum of squares is common to all partitions
        options = costs[:stop] - (sums[stop] - sums[:stop]) ** 2 / lengths[-stop:]
        starts.append(int(options.argmin()))
        costs[stop] = options[starts[-1]] + penalty
    edges = [len(values)]
    while edges[-1]:
        edges.append(starts[edges[-1]])
    return edges[::-1]
