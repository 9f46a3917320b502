"""The XGBoost cost model. One serves every workload and template of a run."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tunecli.core.records import Candidate

Features = Mapping[str, float]

_FAILED = 1.0  # a failed candidate counts as e times slower than expected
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


def features(candidate: Candidate, derived: Features, workload: Features) -> dict[str, float]:
    """Knobs by name and times as shares of the estimate, so that both carry across workloads."""
    found = {f"template={candidate.template}": 1.0, **workload}
    for name, value in candidate.config.items():
        if isinstance(value, str):
            found[f"{name}={value}"] = 1.0
        else:
            found[name] = float(value)
    estimate_ms = derived.get("estimate_ms") or 1.0
    for name, value in derived.items():
        found[name] = value / estimate_ms if name.endswith("_ms") else value
    return found


class CostModel:
    """Learns the logarithm of the measured time over the template's analytic estimate."""

    def __init__(self) -> None:
        # By workload: features, the logarithm of the estimate, and that of the time.
        self._rows: dict[Hashable, list[tuple[Features, float, float | None]]] = defaultdict(list)
        self._offsets: dict[Hashable, float] = {}
        self._booster: Any = None
        self._names: dict[str, int] = {}
        self._fitted = self._count = 0

    def add(
        self, workload: Hashable, row: Features, estimate_ms: float, time_ms: float | None
    ) -> None:
        self._rows[workload].append((row, math.log(estimate_ms), time_ms and math.log(time_ms)))
        self._count += 1

    def predict_ms(
        self, workload: Hashable, rows: Sequence[Features], estimates_ms: Sequence[float]
    ) -> np.ndarray:
        if self._count > self._fitted * 1.02:
            self._fit(workload)
        logs = np.log(estimates_ms) + self._offsets.get(workload, 0.0)
        if self._booster is not None:
            logs += self._booster.inplace_predict(self._matrix(rows))
        return np.exp(logs)

    def _fit(self, current: Hashable) -> None:
        rows: list[Features] = []
        labels, weights = [], []
        # Own trials first; the others' fill what room is left, the latest first.
        for workload in sorted(self._rows, key=lambda key: key == current)[::-1]:
            own = self._rows[workload][-_MOST_ROWS:]
            timed = [(estimate, time) for _, estimate, time in own if time is not None]
            if not timed or len(rows) >= _MOST_ROWS:
                continue
            offset = float(np.median([time - estimate for estimate, time in timed]))
            best = min(time for _, time in timed)
            self._offsets[workload] = offset
            for row, estimate, time in own:
                rows.append(row)
                labels.append(_FAILED if time is None else time - estimate - offset)
                # Only the order of the fast ones matters.
                near = 1.0 if time is None else max(0.15, math.exp(2 * (best - time)))
                weights.append(near * (1.0 if workload == current else 0.4))
        self._fitted = self._count
        if len(rows) < 4:
            return
        import xgboost

        self._names = {name: i for i, name in enumerate(dict.fromkeys(n for r in rows for n in r))}
        data = xgboost.DMatrix(self._matrix(rows), labels, weight=weights, nthread=1)
        self._booster = xgboost.train(_PARAMETERS, data, _ROUNDS)

    def _matrix(self, rows: Sequence[Features]) -> np.ndarray:
        matrix = np.zeros((len(rows), len(self._names)), np.float32)
        for line, row in zip(matrix, rows, strict=True):
            for name, value in row.items():
                if (column := self._names.get(name)) is not None:
                    line[column] = value
        return matrix
