"""How far a model's outputs are from the original's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

AGREEMENT = 1e-3  # relative to the norm. Rounding stays far below, and a mistake far above


def distance(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    """The largest relative error of any output. Infinite if shapes, or NaNs, differ."""
    if len(ours) != len(theirs):
        return math.inf
    return max(map(_distance, ours, theirs), default=0.0)


def _distance(ours: Any, theirs: Any) -> float:
    if isinstance(theirs, dict):
        return distance(list(ours.values()), list(theirs.values()))
    if isinstance(theirs, list):
        return distance(ours, theirs)
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape or theirs.dtype.kind != "f":
        return 0.0 if np.array_equal(ours, theirs) else math.inf
    finite = np.isfinite(theirs)
    if not np.array_equal(finite, np.isfinite(ours)):
        return math.inf
    ours, theirs = (each[finite].astype(np.float64) for each in (ours, theirs))
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))
