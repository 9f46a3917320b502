"""Histories in memory, and how often the dashboard raises an alarm on them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tunecli.report.dashboard.history import Archive, BenchRun, Point, Track
from tunecli.report.dashboard.trends import ALARMS, overview_of

THRESHOLD = 0.1
_STEADY = Point(
    run=0, status="ok", message=None, median_ms=1, low_ms=1, spread=1, compute_ms=None,
    memory_ms=None, peers_ms={}, peers_low_ms={}, peer_failures={}, template="x86.direct",
    config={"rows": 4}, source="s", code=None,
)  # fmt: skip


def archive_of(nights):
    """`nights[run][workload]` is a `Point`. The workloads are named by their numbers."""
    names = [str(number) for number in range(len(nights[0]))]
    runs = [
        BenchRun(Path(), str(number), None, None, {}, frozenset(), frozenset(names), False)
        for number in range(len(nights))
    ]
    tracks = [Track("machine", name, None, "conv2d") for name in names]
    for number, night in enumerate(nights):
        for track, point in zip(tracks, night, strict=True):
            track.points.append(replace(point, run=number))
    return Archive(runs, tracks)


def trends_of(nights):
    """In the order of the workloads."""
    trends = overview_of(archive_of(nights), THRESHOLD).trends
    return sorted(trends, key=lambda trend: int(trend.track.name))


def timed(ms, **fields):
    return replace(_STEADY, median_ms=ms, low_ms=ms, **fields)


def noisy_nights(rng, count, workloads, own=0.05, shared=0.0, witnesses=False, retuned=0.0):
    """`own` and `shared` are standard deviations of log time: a timing's alone, and a whole run's.

    The witnesses are a peer and both calibration kernels. That of memory wanders by a third.
    On the share `retuned` of nights, a workload gets another config that is just as fast.
    """
    nights, memory = [], 0.0
    for _ in range(count):
        weather, memory = rng.normal(0, shared), 0.7 * memory + rng.normal(0, 0.12)
        night = []
        for ours, peer, compute in np.exp(weather + rng.normal(0, own, (workloads, 3))):
            seen = {"peers_low_ms": {"torch": 2 * peer}, "compute_ms": compute}
            seen["memory_ms"] = 4.4 * np.exp(memory)
            night.append(timed(ours, **(seen if witnesses else {})))
        nights.append(night)
    if not retuned:
        return nights
    tiles = np.cumsum(rng.random((count, workloads)) < retuned, axis=0)
    return [
        [replace(point, config={"tile": tile}) for point, tile in zip(night, row, strict=True)]
        for night, row in zip(nights, tiles, strict=True)
    ]


def slowed(nights, workload, first, factor, new_kernel=False):
    """With one workload slower from run `first` on, and then perhaps on another config."""

    def slow(point):
        point = replace(point, median_ms=point.median_ms * factor, low_ms=point.low_ms * factor)
        if new_kernel:
            return replace(point, config=point.config | {"rows": 6}, code=point.code and "new")
        return point

    later = [[*n[:workload], slow(n[workload]), *n[workload + 1 :]] for n in nights[first:]]
    return nights[:first] + later


def is_caught(nights, workload, factor, runs, new_kernel):
    """Whether a slowdown in the last so many runs raises an alarm on one of their mornings."""
    first = len(nights) - runs
    nights = slowed(nights, workload, first, factor, new_kernel)
    mornings = (trends_of(nights[: last + 1]) for last in range(first, len(nights)))
    return any(trends[workload].state in ALARMS for trends in mornings)


def false_alarms(nights):
    """On the last morning, how many workloads are in a state of alarm."""
    return sum(trend.state in ALARMS for trend in trends_of(nights))
