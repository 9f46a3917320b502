"""Whether more tuning is likely to make a workload faster, and why."""

from typing import NamedTuple

import numpy as np

from tunecli.core.records import GAIN
from tunecli.core.settings import Settings
from tunecli.report.text import counted

_CLEAR_GAIN = 1.05  # of the latest trials, which says that the search is still finding its way
_NEAR_THE_ROOF = 0.9


class Outlook(NamedTuple):
    more_tuning: str  # "likely", "possibly" or "unlikely" to help
    more_tuning_why: str


def outlook(times_ms: np.ndarray, exhausted: bool, roofline_share: float) -> Outlook:
    """`times_ms` has each trial in order, and NaN for one that was not timed.

    A search is over after as many trials without a gain as stop `tune` when it has no other bound.
    """
    trials, patience = len(times_ms), Settings().patience
    if not trials:
        return Outlook("likely", "not tuned yet")
    if exhausted:
        return Outlook("unlikely", "every config was tried")
    best_after = np.fmin.accumulate(np.nan_to_num(times_ms, nan=np.inf))
    since_gain = int(np.sum(GAIN * best_after <= best_after[-1])) - 1
    if since_gain >= patience:
        return Outlook("unlikely", f"no gain in the last {since_gain:,} trials")
    if trials <= patience:
        few = f"only {counted(trials, 'trial')}"
        if roofline_share >= _NEAR_THE_ROOF:
            return Outlook("possibly", f"{few}, but at {roofline_share:.0%} of the roofline")
        return Outlook("likely", few)
    speed_up = best_after[-patience - 1] / best_after[-1]
    if not np.isfinite(speed_up):
        return Outlook("likely", f"nothing worked before the last {patience} trials")
    verdict = "likely" if speed_up >= _CLEAR_GAIN else "possibly"
    return Outlook(verdict, f"the last {patience} trials cut the time by {1 - 1 / speed_up:.0%}")
