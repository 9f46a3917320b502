"""The XGBoost cost model. One learns from the log, and one from a run's own trials."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tunecli.core.records import Candidate
from tunecli.ops.base import Op
from tunecli.tuning.search.parts import Features, PartWeights

_FAILED = 1.0  # a failed candidate counts as e times slower than expected
_OTHERS = 0.4  # the weight of another workload's trial
_MOST_ROWS = 1500
_PARAMETERS = {
    "eta": 0.2,
    "max_depth": 3,
    "min_child_weight": 0.5,
    "lambda": 1.0,
    "subsample": 0.9,
    "colsample_bynode": 0.4,
    "base_score": 0.0,
    "max_bin": 32,
    "nthread": 1,  # idle threads of its own would spin beside the next timing
}
_ROUNDS = 40
_THOROUGH = {"eta": 0.1, "max_depth": 4, "min_child_weight": 2, "lambda": 4.0}
_THOROUGH_ROUNDS = 150


def workload_features(op: Op, cold: bool) -> Features:
    return {"flops": op.flops(), "intensity": op.flops() / op.moved_bytes(), "cold": cold}


def describe(
    candidate: Candidate, derived: Features, workload: Features, lowest_ms: float
) -> tuple[Features, float]:
    """Its features and estimate. With no estimate, it is level with the workload's lowest.

    Knobs go by name and times as shares of the estimate, so that both carry across workloads.
    """
    estimate_ms = derived.get("estimate_ms") or lowest_ms
    # With `behind`, the model can learn how far to trust the estimate.
    found = {f"template={candidate.template}": 1.0, **workload, "behind": estimate_ms / lowest_ms}
    for name, value in candidate.config.items():
        if isinstance(value, str):
            found[f"{name}={value}"] = 1.0
        else:
            found[name] = float(value)
    for name, value in derived.items():
        found[name] = value / estimate_ms if name.endswith("_ms") else value
    return found, estimate_ms


class CostModel:
    """Learns the logarithm of the measured time over the template's analytic estimate.

    `prior` gives a model that has corrected the estimates already. A `thorough` one is fitted
    seldom, so it takes all its trials and more trees. It first weighs the estimates' parts anew,
    unless those come from a profile that was `refitted` to the same trials.
    """

    def __init__(
        self,
        prior: Callable[[], "CostModel"] | None = None,
        thorough: bool = False,
        refitted: bool = False,
    ) -> None:
        self._prior, self._thorough, self._refitted = prior, thorough, refitted
        # By workload: features, the estimate, and the time.
        self._rows: dict[Hashable, list[tuple[Features, float, float | None]]] = defaultdict(list)
        self._offsets: dict[Hashable, float] = {}
        self._parts = PartWeights()
        self._booster: Any = None
        self._names: dict[str, int] = {}
        self._fitted = self._count = 0

    def add(
        self, workload: Hashable, row: Features, estimate_ms: float, time_ms: float | None
    ) -> None:
        self._rows[workload].append((row, estimate_ms, time_ms))
        self._count += 1

    def predict_ms(
        self, workload: Hashable, rows: Sequence[Features], estimates_ms: Sequence[float]
    ) -> np.ndarray:
        if self._count > self._fitted * 1.02:
            self._fit(workload)
        logs = self._expected(rows, estimates_ms) + self._offsets.get(workload, 0.0)
        if self._booster is not None:
            logs += self._booster.inplace_predict(self._matrix(rows))
        return np.exp(logs)

    def _expected(self, rows: Sequence[Features], estimates_ms: Sequence[float]) -> np.ndarray:
        """The logarithms of the times, by what was known before this model's trials."""
        prior = self._prior and self._prior()
        if prior:
            return np.log(prior.predict_ms(None, rows, estimates_ms))
        return np.log(estimates_ms) + np.log(self._parts.factors(rows))

    def _fit(self, current: Hashable) -> None:
        self._fitted = self._count
        trials = self._studied(current)
        if not trials:
            return
        workloads, rows, estimates_ms, times_ms = zip(*trials, strict=True)
        numbers = {workload: number for number, workload in enumerate(dict.fromkeys(workloads))}
        groups = np.array([numbers[workload] for workload in workloads])
        times = np.log([time_ms or math.nan for time_ms in times_ms])
        best = np.array([np.nanmin(times[groups == number]) for number in numbers.values()])
        # Only the order of the fast ones matters.
        weights = np.nan_to_num(np.maximum(0.15, np.exp(2 * (best[groups] - times))), nan=1.0)
        if self._thorough and not self._refitted:
            self._parts = PartWeights(rows, np.exp(times) / estimates_ms, weights)
        misses = times - self._expected(rows, estimates_ms)
        offsets = np.array([np.nanmedian(misses[groups == number]) for number in numbers.values()])
        self._offsets |= zip(numbers, offsets, strict=True)
        if len(rows) < 4:
            return
        import xgboost

        if current in numbers:
            weights *= np.where(groups == numbers[current], 1.0, _OTHERS)
        self._names = {name: i for i, name in enumerate(dict.fromkeys(n for r in rows for n in r))}
        labels = np.nan_to_num(misses - offsets[groups], nan=_FAILED)
        data = xgboost.DMatrix(self._matrix(rows), labels, weight=weights, nthread=1)
        if not self._thorough:
            self._booster = xgboost.train(_PARAMETERS, data, _ROUNDS)
            return

        def within_workloads(predicted: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
            """The squared error's slope and curvature, less what is common to a workload."""
            errors = predicted - labels
            common = np.bincount(groups, errors * weights) / np.bincount(groups, weights)
            return weights * (errors - common[groups]), weights

        parameters = _PARAMETERS | _THOROUGH
        self._booster = xgboost.train(parameters, data, _THOROUGH_ROUNDS, obj=within_workloads)

    def _studied(self, current: Hashable) -> list[tuple[Hashable, Features, float, float | None]]:
        """Own trials first; the others' fill what room is left, the latest first."""
        most = self._count if self._thorough else _MOST_ROWS
        found: list[tuple[Hashable, Features, float, float | None]] = []
        for workload in sorted(self._rows, key=lambda key: key == current)[::-1]:
            own = self._rows[workload][-most:]
            if len(found) < most and any(time_ms for *_, time_ms in own):
                found += [(workload, *trial) for trial in own]
        return found

    def _matrix(self, rows: Sequence[Features]) -> np.ndarray:
        matrix = np.zeros((len(rows), len(self._names)), np.float32)
        for line, row in zip(matrix, rows, strict=True):
            for name, value in row.items():
                if (column := self._names.get(name)) is not None:
                    line[column] = value
        return matrix
