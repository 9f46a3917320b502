"""Weighing an estimate's parts anew, before XGBoost learns what is left.

Where a profile is wrong, a part such as `memory_ms` is off by about the same factor everywhere.
Least squares finds such a factor from a few trials, where trees would need many.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

Features = Mapping[str, float]

_LEAST_TRIALS = 8  # of a template
_PRIOR = 0.2  # how firmly the estimate's own weights are held, where one trial counts as 1


def _template(row: Features) -> str:
    return next(name for name in row if name.startswith("template="))


class PartWeights:
    """For each template: a weight for `estimate_ms`, and one more for each of its parts."""

    def __init__(
        self,
        rows: Sequence[Features] = (),
        ratios: Sequence[float] | np.ndarray = (),
        importances: Sequence[float] | np.ndarray = (),
    ) -> None:
        """`ratios` are the measured times over the estimates, and NaN for trials that failed."""
        trials = defaultdict(list)
        for row, ratio, importance in zip(rows, ratios, importances, strict=True):
            if np.isfinite(ratio):
                trials[_template(row)].append((row, ratio, importance))
        self._weights = {
            template: _fitted(*zip(*own, strict=True))
            for template, own in trials.items()
            if len(own) >= _LEAST_TRIALS and "estimate_ms" in own[0][0]
        }

    def factors(self, rows: Sequence[Features]) -> np.ndarray:
        """By which the rows' estimates are to be multiplied."""
        found = np.ones(len(rows))
        for index, row in enumerate(rows if self._weights else ()):
            weights = self._weights.get(_template(row), {})
            found[index] = sum(row.get(name, 0.0) * w for name, w in weights.items()) or 1.0
        return found


def _fitted(
    rows: Sequence[Features], ratios: Sequence[float], importances: Sequence[float]
) -> dict[str, float]:
    """Features hold each part as a share of the estimate."""
    from scipy.optimize import nnls

    names = [name for name in rows[0] if name.endswith("_ms") and name != "surcharge_ms"]
    shares = np.array([[row.get(name, 0.0) for name in names] for row in rows])
    roots, usual = np.sqrt(importances), np.median(ratios)
    matrix = np.vstack([shares * (roots / ratios)[:, None], _PRIOR / usual * np.eye(len(names))])
    wanted = [*roots, *(_PRIOR * (name == "estimate_ms") for name in names)]
    return dict(zip(names, nnls(matrix, wanted)[0].tolist(), strict=True))
