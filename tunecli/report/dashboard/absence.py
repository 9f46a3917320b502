"""What it means that a workload is not in the latest run: a partial run, a removal or old age."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunecli.report.dashboard.history import BenchRun, Track

_RECENT_RUNS = 20  # which show the habits of a machine or a workload
_SILENT_GAPS = 3  # times its longest recent gap, after which a machine has retired
_LEAST_SILENT_RUNS = 10  # of a workload, which partial runs alone may have passed over
_DAY_S = 86_400


@dataclass(frozen=True)
class Absence:
    runs: int  # of its machine, since its own last
    whole_runs: int  # those of them that should have held it
    retired_because: str | None


def absences(runs: Sequence[BenchRun], tracks: Sequence[Track], machines: int) -> list[Absence]:
    """For the tracks of one of so many machines."""
    own_runs = sorted({point.run for track in tracks for point in track.points})
    machine_retired = _fell_silent(runs, own_runs, machines)
    runs_here = [runs[number] for number in own_runs]
    place = {number: index for index, number in enumerate(own_runs)}
    last_of_name = {}
    for track in sorted(tracks, key=lambda track: track.points[-1].run):
        last_of_name[track.name] = track.points[-1].run
    found = []
    for track in tracks:
        last = track.points[-1].run
        since = runs_here[bisect_right(own_runs, last) :]
        present = [place[point.run] for point in track.points[-_RECENT_RUNS:]]
        suite = max((runs_here[index].names for index in present), key=len)
        whole = [run for run in since if _is_whole(run, suite) and track.name not in run.names]
        long_gone = len(since) >= _LEAST_SILENT_RUNS
        if machine_retired:
            because = "its machine no longer runs"
        elif last_of_name[track.name] > last:
            because = "its name now stands for another computation"
        elif long_gone and _fell_silent(runs_here, present, 1):
            because = "it is no longer run"
        else:
            because = None
        found.append(Absence(len(since), len(whole), because))
    return found


def _is_whole(run: BenchRun, suite: frozenset[str]) -> bool:
    """Older files do not record --only, and a run may be of another workload file."""
    return not run.partial and len(run.names & suite) > len(suite) / 2


def _fell_silent(runs: Sequence[BenchRun], present: list[int], first_gap: int) -> bool:
    """Whether it has been away for far longer than it used to be, both in runs and in time.

    With one run to go by, its gap is taken to be `first_gap` runs and a day.
    """
    present = present[-_RECENT_RUNS:]
    gap = np.diff(present).max() if len(present) > 1 else first_gap
    if len(runs) - 1 - present[-1] < _SILENT_GAPS * gap:
        return False
    times = [seconds for number in present if (seconds := runs[number].seconds)]
    if not times:
        return True
    gap_s = np.diff(times).max() if len(times) > 1 else _DAY_S
    return bool((runs[-1].seconds or 0) - times[-1] >= _SILENT_GAPS * gap_s)
