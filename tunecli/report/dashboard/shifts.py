"""Where a noisy series of log times, one from each run, moves from one level to another.

`compare` has two runs' samples to go by. Here the scatter from run to run is itself known, and
holds the machine's drift, so it is the measure of what is significant.

The series is cut into the flat pieces that leave the least squared error, where each cut has a
price. Errors and prices are in units of the noise's variance: a price of 9 asks for a step of 3
standard errors. Stairs that a slope explains better then become one creep.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.ndimage import median_filter

CONFIRMING_RUNS = 3  # fewer at a new level may be a busy spell

_USUAL_NOISE = 0.05  # assumed until the series is long enough to show its own
_USUAL_NOISE_RUNS = 3  # the weight of that assumption
_MAD_TO_SIGMA = 1.483
_SPIKE = 2  # standard deviations from the runs around it, at which a run is clipped
_OUTLIER = 3.5  # the same, from its level, when the noise is estimated
# Noise alone makes the last run 2.8 standard errors slower on 1 night in 400. A step of 25% in
# noise of 5% is 4.4 of them, and so passes on 19 nights in 20.
_LAST_RUN_PRICE = 2.8**2
_AGE_PRICE = 3  # times the log of a cut's age, so that all older cuts together add few alarms
_MOST_DISCOUNT = _LAST_RUN_PRICE - 2**2  # where the kernel changed: down to 2 standard errors
_SLOPE_PRICE = 6  # of a creep over a step, for the choice of its second end
_FLAT_END_PRICE = 3  # of a creep that begins late or ends early
_GRID = 24  # places tried for each end of a creep, near its stairs and again further off


@dataclass(frozen=True)
class Shift:
    """The time leaves its level in run `first`, and has reached the next in run `last`."""

    first: int
    last: int

    def progress(self, positions: np.ndarray) -> np.ndarray:
        """0 at the old level, and 1 at the new."""
        return _progress(self.first, self.last, positions)


def _progress(first: np.ndarray | int, last: np.ndarray | int, at: np.ndarray) -> np.ndarray:
    return np.clip((at - first + 1) / (last - first + 1), 0, 1)


def scatter(deviations: np.ndarray) -> float:
    """A standard deviation about zero that a few outliers do not move."""
    return float(_MAD_TO_SIGMA * np.median(np.abs(deviations)))


def rough_noise(logs: np.ndarray) -> float:
    """From neighbouring runs, so that steps hardly enter it before they are known."""
    if len(logs) < 4:  # one step could be the median of their gaps
        return _USUAL_NOISE
    return _with_usual_noise(scatter(np.diff(logs)) ** 2 / 2, len(logs) - 1)


def noise_of(residuals: np.ndarray, shifts: int) -> float:
    """The standard deviation of log time about its levels.

    The last runs are left out where enough remain: a slowdown in them must not pass for noise.
    """
    if len(residuals) >= 3 * CONFIRMING_RUNS:
        residuals = residuals[:-CONFIRMING_RUNS] - residuals[:-CONFIRMING_RUNS].mean()
    limit, freedom = _OUTLIER * rough_noise(residuals), len(residuals) - shifts - 1
    squares = np.sum(np.clip(residuals, -limit, limit) ** 2)
    return _with_usual_noise(squares / max(freedom, 1), freedom)


def _with_usual_noise(variance: float, runs: int) -> float:
    weights = [runs, _USUAL_NOISE_RUNS]
    return float(np.sqrt(np.average([variance, _USUAL_NOISE**2], weights=weights)))


def _without_spikes(logs: np.ndarray, noise: float) -> np.ndarray:
    """One or two odd runs are no step, unless they are the last."""
    around = median_filter(logs, size=2 * CONFIRMING_RUNS - 1, mode="nearest")
    return np.clip(logs, around - _SPIKE * noise, around + _SPIKE * noise)


def fit(logs: np.ndarray, shifts: list[Shift]) -> tuple[np.ndarray, np.ndarray]:
    """The levels before, between and after the shifts, and the fitted value of each run."""
    positions = np.arange(len(logs))
    shapes = np.column_stack([np.ones(len(logs)), *(s.progress(positions) for s in shifts)])
    sizes = np.linalg.lstsq(shapes, _without_spikes(logs, rough_noise(logs)))[0]
    return sizes.cumsum(), shapes @ sizes


def find_shifts(logs: np.ndarray, noise: float, rebuilt: np.ndarray, least: float) -> list[Shift]:
    """All that are significant. `rebuilt` marks the runs with another kernel than the one before.

    Steps under `least` that follow one another are one creep.
    """
    values = _without_spikes(logs, noise) / noise
    values -= values.mean()
    prices = _prices(rebuilt)
    return _with_creeps(values, _cuts(values, prices), prices, least / noise)


def _prices(rebuilt: np.ndarray) -> np.ndarray:
    """Of a cut before each run. The rarer new kernels are, the more each one is suspected."""
    ages = np.arange(len(rebuilt), 0, -1)
    prices = _LAST_RUN_PRICE + _AGE_PRICE * np.log((ages + 1) / 2)
    if rebuilt.any():
        prices[rebuilt] -= min(-np.log(rebuilt.mean()), _MOST_DISCOUNT)
    prices[0] = 0
    return prices


def _cuts(values: np.ndarray, prices: np.ndarray) -> list[int]:
    """The first run of each piece but the first, by dynamic programming over where pieces end."""
    count = len(values)
    sums, lengths = np.concatenate([[0], values.cumsum()]), np.arange(count, 0, -1.0)
    costs, starts = np.zeros(count + 1), [0]  # of the best cuts of values[:stop], and their last
    for stop in range(1, count + 1):
        # A piece's error is its sum of squares, which all cuts share, less sum² / length.
        options = costs[:stop] + prices[:stop] - (sums[stop] - sums[:stop]) ** 2 / lengths[-stop:]
        if stop < count:  # only the first piece and the last may be short
            options = options[: max(stop - CONFIRMING_RUNS + 1, 1)]
        starts.append(int(options.argmin()))
        costs[stop] = options[starts[-1]]
    cuts = [starts[count]]
    while cuts[-1]:
        cuts.append(starts[cuts[-1]])
    return cuts[-2::-1]


def _with_creeps(
    values: np.ndarray, cuts: list[int], prices: np.ndarray, least: float
) -> list[Shift]:
    """From each step on, as many of one direction become a creep as gain by it."""
    edges = [0, *cuts, len(values)]
    rises = np.diff([values[start:stop].mean() for start, stop in pairwise(edges)])
    shifts: list[Shift] = []
    step = 0
    while step < len(cuts):
        start = shifts[-1].last if shifts else 0
        chosen, taken, best_gain = Shift(cuts[step], cuts[step]), 1, 0.0
        for end in range(step + 1, len(cuts) + 1):
            if rises[end - 1] * rises[step] <= 0:
                break
            stairs, stop = cuts[step:end], edges[end + 1]
            creep, creep_error = _best_creep(values, start, stop, stairs)
            pieces = (values[a:b] for a, b in pairwise([start, *stairs, stop]))
            stairs_cost = sum(piece.var() * len(piece) for piece in pieces) + prices[stairs].sum()
            gain = stairs_cost - (creep_error + prices[stairs].max() + _SLOPE_PRICE)
            lasting = stop - stairs[-1] >= CONFIRMING_RUNS
            all_small = len(stairs) > 1 and lasting and np.abs(rises[step:end]).max() < least
            if gain > best_gain or all_small:
                chosen, taken, best_gain = creep, len(stairs), max(gain, best_gain)
        shifts.append(chosen)
        step += taken
    return shifts


def _best_creep(
    values: np.ndarray, start: int, stop: int, stairs: list[int]
) -> tuple[Shift, float]:
    """The line that is flat, slopes and is flat again which fits best, and its squared error."""
    reach = max(stairs[-1] - stairs[0], _GRID // 2)
    near = np.linspace(stairs[0] - reach, stairs[-1] + reach, _GRID)
    places = np.concatenate([near, np.linspace(start, stop, _GRID), stairs])
    places = np.unique(places.astype(int).clip(start + 1, stop - 1))
    firsts, lasts = (places[indices] for indices in np.triu_indices(len(places)))
    shapes = _progress(firsts[:, None], lasts[:, None], np.arange(start, stop))
    shapes -= shapes.mean(axis=1, keepdims=True)
    centred = values[start:stop] - values[start:stop].mean()
    explained = (shapes @ centred) ** 2 / (shapes**2).sum(axis=1)
    # Noise alone would flatten both ends a little, and so understate the creep.
    flat_ends = (firsts > start + 1).astype(int) + (lasts < stop - 1)
    best = (explained - _FLAT_END_PRICE * flat_ends).argmax()
    return Shift(int(firsts[best]), int(lasts[best])), float(centred @ centred - explained[best])
