"""What a row must say besides its state, so that nothing about it changes silently."""

import math
from dataclasses import dataclass

from tunecli.report.dashboard.history import Archive, Point, Track
from tunecli.report.dashboard.trends import Overview, Trend
from tunecli.report.regression.verdicts import Judgement, against_fastest, judge
from tunecli.report.text import counted, figure, percent

_PEER_MEMORY = 10  # runs with peers, after which one that was left out of them is forgotten
_NOISE_BAND = 2  # standard deviations
_DISTURBED = 1.25  # a run's median over its low time

# Words, and among them the numbers of runs, which the page shows as links to their commits.
Sentence = list[str | int]


@dataclass(frozen=True)
class Lead:
    ratio: float | None  # the fastest peer's time over ours
    stale: bool  # it is from an earlier run
    remarks: list[Sentence]


def band(trend: Trend) -> float:
    """The factor on either side of a level within which nearly all runs fall."""
    return math.exp(_NOISE_BAND * trend.noise)


def since_run_before(track: Track) -> float | None:
    """The latest low time over the timed one before it."""
    if len(track.timed) < 2 or not track.points[-1].median_ms:
        return None
    return math.exp(track.logs[-1] - track.logs[-2])


def since(trend: Trend) -> Sentence:
    """When the trend came to be in its state."""
    points = trend.track.points
    if trend.state == "failing":
        start = len(points) - 1
        while start and points[start - 1].failed:
            start -= 1
        return ["since ", points[start].run]
    if trend.state in ("missing", "retired"):
        return ["last run at ", points[-1].run]
    if not trend.ratio:
        return []
    # Of several changes, the largest in the direction of the whole.
    main = (max if trend.ratio > 1 else min)(trend.behind, key=lambda change: change.ratio)
    lead = "mostly " if sum(change.large for change in trend.behind) > 1 else ""
    if main.is_creep:
        return [f"{lead}crept from ", main.before.run, " to ", main.after.run]
    return [f"{lead}since ", main.first.run]


def of_absence(trend: Trend) -> list[Sentence]:
    absence, last = trend.absence, trend.track.points[-1]
    if trend.state == "retired":
        because = absence.retired_because or f"it is not in the last {absence.runs} runs"
        ending = f". Its last run failed: {last.status}." if last.failed else "."
        return [[f"Retired, as {because}{ending}"]]
    if not absence.runs or trend.state == "missing":
        return []
    runs = "the last run" if absence.runs == 1 else f"the last {absence.runs} runs"
    partial = "" if absence.whole_runs else " (partial)"
    return [[f"Not in {runs}{partial}, so this is as of ", last.run, "."]]


def of_disturbance(track: Track) -> list[Sentence]:
    """Why the latest median is far above the time that the state goes by."""
    last = track.points[-1]
    if not (last.median_ms and last.low_ms and last.median_ms > _DISTURBED * last.low_ms):
        return []
    low = f"a tenth of its samples took at most {figure(last.low_ms)} ms"
    return [[f"The last run was uneven, as on a busy machine: {low}, which is what counts."]]


def lead_over_peers(track: Track) -> Lead:
    """Each peer counts with its last known ratio, so that losing one does not look like a gain."""
    last = track.points[-1]
    if not last.median_ms:
        return Lead(None, False, [])
    contests = [point for point in track.timed if point.peers_ms or point.peer_failures]
    recent = {name for p in contests[-_PEER_MEMORY:] for name in (*p.peers_ms, *p.peer_failures)}
    known: dict[str, Point] = {}
    for point in contests:
        known |= {name: point for name in point.peers_ms if name in recent}
    ratios = {name: p.peers_ms[name] / (p.median_ms or math.nan) for name, p in known.items()}
    ratio = against_fastest(ratios)
    fastest = next((name for name in ratios if ratios[name] == ratio), None)
    remarks: list[Sentence] = [
        [f"{name} failed in the last run: {status}."]
        for name, status in last.peer_failures.items()
        if status != "unsupported" or name in known
    ]
    if fastest is None or known[fastest] is last:
        return Lead(ratio if fastest else None, False, remarks)
    if not (last.peers_ms or last.peer_failures):
        remarks.append(["The last run had no peers."])
    elif fastest not in last.peer_failures:
        remarks.append([f"{fastest} was not in the last run."])
    remarks.append([f"The ratio is the last known, to {fastest} at ", known[fastest].run, "."])
    return Lead(ratio, True, remarks)


def of_compare(overview: Overview, trend: Trend) -> list[Sentence]:
    """Why the state is not what `compare` says of the workload's last two runs, where it is not."""
    judgement = _judgement(overview.archive, trend.track, overview.threshold)
    if not (judgement and judgement.estimate) or trend.state in ("missing", "retired"):
        return []
    agreeing = {
        "regressed": ("slower", "suspect"),
        "faster": ("faster",),
        "unchanged": ("steady",),
        "inconclusive": ("steady",),
    }
    if trend.state in agreeing[judgement.verdict]:
        return []
    change = judgement.estimate.change
    verdict = f"{judgement.verdict} ({percent(math.exp(change))})"
    return [[f"By the last two runs alone, compare says {verdict}: {_why(trend, change)}."]]


def _judgement(archive: Archive, track: Track, threshold: float) -> Judgement | None:
    if len(track.points) < 2:
        return None
    base, new = (archive.result(track, point) for point in track.points[-2:])
    if not (base.samples_ms and new.samples_ms):
        return None
    first, second = (archive.runs[point.run].names for point in track.points[-2:])
    return judge(base, new, threshold, count=len(first & second))


def _why(trend: Trend, change: float) -> str:
    """`change` is of log time, between the last two runs."""
    timed = trend.track.timed
    latest = next((c for c in trend.changes if c.first is timed[-1] and c.large), None)
    if latest and latest.ratio == 1:
        return f"that was the machine, as {latest.witness} moved alike"
    if latest and trend.ratio and (latest.ratio > 1) == (trend.ratio > 1):
        return f"against all {counted(len(timed) - 1, 'earlier run')}, the change is clear"
    if trend.ratio:
        if any(change.is_creep for change in trend.behind):
            return "the change built up over many runs"
        return "the change came before them"
    if latest:
        return "that brings it back to its earlier level"
    if trend.weather * change > 0 and abs(trend.weather) > abs(change) / 2:
        return "that was the machine, as the rest of the run moved alike"
    before, now = trend.track.logs[-2:] - math.log(trend.level_ms or 1)
    if abs(before) > abs(now):
        return f"the run before was the odd one, {percent(math.exp(before))} off its level"
    noise = f"runs scatter by ±{band(trend) - 1:.0%}"
    return f"it is {percent(math.exp(now))} off its level and {noise}, so more runs must tell"
