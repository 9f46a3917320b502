"""Logs and results as pandas frames: what `report` prints, and what notebooks use."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tunecli.core.results import Part, Result
from tunecli.core.settings import Settings
from tunecli.report.regression.verdicts import against_fastest
from tunecli.report.run.lines import ReportLines, Series
from tunecli.report.run.outlook import Outlook, outlook
from tunecli.report.text import remedy

Row = dict[str, Any]

_IDENTITY = ["workload", "key", "machine"]
_SPEED = (
    "op count status tuned best_ms gflops effective roofline_share default_ms gain ratio".split()
)
_LATEST = ("status", "template", "median_ms", "samples_ms", "time")
_NO_FAULT = ("ok", "built", "duplicate")
_LEAST_TRIALS = 8  # of a template, before its knobs are ranked


def read_report(
    *logs: str | PathLike[str], results: Iterable[str | PathLike[str]] = ()
) -> "Report":
    """The frames of tuning logs and of `bench --json` files; with neither, of tuning.jsonl."""
    log_paths, result_paths = list(map(Path, logs)), list(map(Path, results))
    return Report(
        ReportLines(log_paths or ([] if result_paths else [Settings().log]), result_paths)
    )


class Report:
    """Each frame is computed at its first use. `workload`, `key` and `machine` join them."""

    def __init__(self, lines: ReportLines) -> None:
        self._lines = lines
        self._current = lines.measurements[lines.measurements.current]
        self._trials = self._current[self._current.kind == "trial"]

    @cached_property
    def workloads(self) -> pd.DataFrame:
        """One row for each workload name on each machine."""
        tuning_s = self._elapsed_s.groupby(self._current.series).max().to_dict()
        statuses: dict[int, Counter[str]] = defaultdict(Counter)
        counts: Any = self._trials.value_counts(["series", "status"])
        for (number, status), count in counts.items():
            statuses[number][status] = count
        rows = []
        for series in self._lines.series:
            counts = statuses[series.number]
            best = self._best(series)
            ratios = {row["peer"]: row["ratio"] for row in self._peers[series.number]}
            shared = best | self._rates(series, best["best_ms"])
            shared |= self._outlook(series, shared)
            shared |= {f"vs_{peer}": ratio for peer, ratio in ratios.items()}
            shared |= {
                "ratio": against_fastest(ratios),
                "trials": counts.total(),
                "failures": {s: n for s, n in counts.most_common() if s not in _NO_FAULT},
                "tuning_s": tuning_s.get(series.number, np.nan),
            }
            rows += [
                _identity(series, name) | {"op": op, "count": count} | shared
                for name, (op, count) in series.names.items()
            ]
        frame = pd.DataFrame(rows)
        frame["total_ms"] = (frame["count"] * frame.best_ms).where(frame.status == "ok")
        summed_ms = frame.total_ms.mask(_beside_its_nodes(frame))
        frame["share"] = summed_ms / summed_ms.groupby(frame.machine).transform("sum")
        first = [*_IDENTITY, *_SPEED, *sorted(peer_columns(frame))]
        return frame[[*first, *frame.columns.drop(first)]]

    @cached_property
    def totals(self) -> pd.DataFrame:
        """One row for each machine, weighted by `count`. A ratio covers the workloads with one."""
        hardware = {series.machine: series.hardware for series in self._lines.series}
        rows = []
        for machine, all_rows in self.workloads.groupby("machine", sort=False):
            timed = all_rows[all_rows.share.notna()]
            weights = timed.total_ms
            row = {"machine": machine, "workloads": len(all_rows)}
            row["timed"] = all_rows.total_ms.count()
            row |= {"total_ms": weights.sum(min_count=1), "effective": bool(timed.effective.any())}
            for name in ("gflops", "roofline_share", "gain", "ratio", *peer_columns(timed)):
                known = weights[timed[name].notna()].sum()
                row[name] = (weights * timed[name]).sum() / known if known else np.nan
            once = all_rows.drop_duplicates("key")
            row |= {"trials": once.trials.sum(), "tuning_s": once.tuning_s.sum(min_count=1)}
            peaks = self._lines.rooflines.get(hardware[str(machine)], (np.nan, np.nan))
            rows.append(row | {"peak_gflops": peaks[0], "peak_gbytes_per_s": peaks[1]})
        return pd.DataFrame(rows)

    @cached_property
    def trials(self) -> pd.DataFrame:
        """Every trial in order. One of an earlier template source is not `current`."""
        lines = self._lines.measurements
        frame = lines[lines.kind == "trial"].assign(
            elapsed_s=self._elapsed_s,
            best_so_far_ms=self._trials.median_ms.fillna(np.inf)
            .groupby(self._trials.series)
            .cummin()
            .replace(np.inf, np.nan),
        )
        frame["time"] = pd.to_datetime(frame.time.clip(0, 2**32), unit="s", utc=True)
        return self._named(frame.drop(columns=["kind", "rivals", "exhausted", "candidate"]))

    @cached_property
    def templates(self) -> pd.DataFrame:
        """How the trials of each template fared on each workload."""
        groups = self._trials.groupby(["series", "template"]).median_ms
        frame = groups.agg(trials="size", timed="count", best_ms="min", median_ms="median")
        return self._named(frame.reset_index().sort_values(["series", "best_ms"]))

    @cached_property
    def failures(self) -> pd.DataFrame:
        """Trials that failed, by workload, template and cause, with the last one's message."""
        failed = self._trials[~self._trials.status.isin(_NO_FAULT)]
        groups = failed.groupby(["series", "template", "status"]).message
        return self._named(groups.agg(trials="size", message="last").reset_index())

    @cached_property
    def peers(self) -> pd.DataFrame:
        """Each peer's last timing beside the best config, and ours from that same run."""
        rows = [{"series": n} | row for n, found in self._peers.items() for row in found]
        columns = ["series", "peer", "status", "peer_ms", "ours_ms", "ratio", "error", "message"]
        return self._named(pd.DataFrame(rows, columns=columns))

    @cached_property
    def parts(self) -> pd.DataFrame:
        """The nodes of each whole model in running order, from its last `bench` that has them."""
        rows = []
        for series in self._lines.series:
            parts = next((r.parts for _, r in reversed(series.benches) if r.parts), [])
            rows += [{"series": series.number} | vars(part) for part in parts]
        return self._named(pd.DataFrame(rows, columns=["series", *Part.model_fields]))

    @cached_property
    def knobs(self) -> pd.DataFrame:
        """The share of the variance in log time that each knob explains by itself (epsilon²).

        It is corrected for chance, so that a knob gains nothing from having many values.
        """
        timed = self._trials[self._trials.median_ms.notna()]
        timed = timed[
            timed.groupby(["series", "template"]).median_ms.transform("size") >= _LEAST_TRIALS
        ]
        parts = []
        for template, trials in timed.groupby("template"):
            configs = pd.DataFrame(trials.config.tolist(), index=trials.index, dtype=object)
            logs = np.log(trials.median_ms)
            fastest = trials.groupby("series").median_ms.idxmin()
            for knob, values in configs.items():
                share = _explained(trials.series, values, logs).dropna()
                best = values[fastest[share.index]].to_numpy()
                part = {"template": template, "knob": knob, "importance": share, "best": best}
                parts.append(pd.DataFrame(part).reset_index())
        columns = ["series", "template", "knob", "importance", "best"]
        frame = pd.concat(parts) if parts else pd.DataFrame(columns=columns)
        chosen = zip(frame.series, frame.template, frame.knob, strict=True)
        frame["winner"] = np.array([self._winning_value(*knob) for knob in chosen], dtype=object)
        order = ["series", "template", "importance"]
        return self._named(frame.sort_values(order, ascending=[True, True, False]))

    @cached_property
    def latest(self) -> pd.DataFrame:
        """The newest timing of each name on each machine: its last `bench`, or else its best."""
        newest: dict[tuple[str, str], Row] = {}
        statuses = self.workloads.set_index(["key", "machine"]).status.to_dict()
        ended = self._current.groupby("series").time.max().fillna(0).to_dict()
        for series in self._lines.series:
            best = {"status": statuses[series.key, series.machine]}
            best |= self._leaders.get(series.number) or {"time": ended.get(series.number, 0)}
            benches = {r.name: {"time": time, **vars(r)} for time, r in series.benches}
            for name in series.names:
                line = benches[name] if name in benches and self._later_bench(series) else best
                row: dict[str, Any] = {field: line.get(field) for field in _LATEST}
                if newest.get((name, series.machine), row)["time"] <= row["time"]:
                    newest[name, series.machine] = _identity(series, name) | row
        return pd.DataFrame(newest.values()).drop(columns="time").astype({"median_ms": float})

    @cached_property
    def notes(self) -> list[str]:
        """What a reader must know of the figures."""
        notes = []
        if outdated := len(self._lines.measurements) - len(self._current):
            notes.append(f"{outdated} records of an earlier template source are left out.")
        if _beside_its_nodes(self.workloads).any():
            notes.append("A whole model is left out of the total, which holds its nodes.")
        for series in self._lines.series:
            first, *others = series.names
            if others:
                notes.append(f"{first} and {', '.join(others)} are one computation, tuned once.")
            if not self._peers[series.number] and any(r.peers for _, r in series.benches):
                notes.append(f"{first} has a new best config since its peers were timed.")
        return list(dict.fromkeys(notes))

    @cached_property
    def _leaders(self) -> dict[int, Row]:
        """Each series' best line: the rule of `records.Standing`, over whole columns."""
        lines = self._current
        said = lines[(lines.kind != "retime") | (lines.status != "ok")]
        standing = said.drop_duplicates(["series", "candidate"], keep="last")
        standing = standing[standing.median_ms.notna()]
        rounds = lines[(lines.kind == "best") & (lines.status == "ok")]
        closed = {
            (series, template): position
            for position, series, rivals in zip(
                rounds.index, rounds.series, rounds.rivals, strict=True
            )
            for template in rivals
        }
        pairs = zip(standing.series.tolist(), standing.template.tolist(), strict=True)
        standing = standing[standing.index >= np.array([closed.get(pair, 0) for pair in pairs])]
        best = standing.loc[standing.groupby("series").median_ms.idxmin()]
        return {row["series"]: row for row in best.to_dict("records")}  # type: ignore[misc]

    @cached_property
    def _gains(self) -> dict[int, float]:
        """The default's last time over the leader's. A closing round timed them in turn."""
        lines = self._current[self._current.median_ms.notna()]
        leaders = pd.Series({n: line["candidate"] for n, line in self._leaders.items()}, dtype=int)
        turns = lines[lines.kind != "best"]
        own = turns[turns.candidate == leaders.reindex(turns.series, fill_value=0).to_numpy()]
        default_ms = turns[turns.default].groupby("series").median_ms.last()
        return (default_ms / own.groupby("series").median_ms.last()).to_dict()  # type: ignore[return-value]

    @cached_property
    def _elapsed_s(self) -> pd.Series:
        """Tuning time so far, which in the lines starts again with each log and template source."""
        own = self._current.elapsed_s
        step = own.groupby(self._current.series).diff()
        return step.where(step >= 0, own).groupby(self._current.series).cumsum()

    @cached_property
    def _peers(self) -> dict[int, list[Row]]:
        found = {}
        for series in self._lines.series:
            last = vars(series.benches[-1][1]) if series.benches else {}
            best = self._leaders.get(series.number, last)
            rows = {
                name: {
                    "peer": name,
                    "status": peer.status,
                    "peer_ms": peer.median_ms,
                    "ours_ms": ours.median_ms,
                    "ratio": peer.median_ms / ours.median_ms
                    if peer.status == "ok" and peer.median_ms
                    else np.nan,
                    "error": peer.error,
                    "message": peer.message,
                }
                for _, ours in series.benches
                if (ours.template, ours.config) == (best["template"], best["config"])
                if ours.status == "ok" and ours.median_ms
                for name, peer in (ours.peers or {}).items()
            }
            found[series.number] = list(rows.values())
        return found

    def _later_bench(self, series: Series) -> Result | None:
        """The last `bench` of a series, unless its best config was found after that."""
        leader = self._leaders.get(series.number)
        if not series.benches or (leader and leader["time"] > series.benches[-1][0]):
            return None
        return series.benches[-1][1]

    def _winning_value(self, series: int, template: str, knob: str) -> Any:
        """None for a knob of a template that did not win."""
        leader = self._leaders.get(series)
        return leader["config"].get(knob) if leader and leader["template"] == template else None

    @cached_property
    def _lines_of(self) -> dict[Any, pd.DataFrame]:
        """By series, with only the columns that tell how its search went."""
        columns = ["kind", "status", "message", "median_ms", "exhausted"]
        return dict(iter(self._current[columns].groupby(self._current.series)))

    def _status(self, series: Series) -> tuple[str, str | None]:
        """With the message of a failure: its last `bench`'s, or of its commonest cause."""
        if bench := self._later_bench(series):
            return bench.status, bench.message
        if series.number in self._leaders:
            return "ok", None
        lines = self._lines_of[series.number]
        if (lines.status == "built").any():
            return "built", None
        failed = lines[~lines.status.isin(_NO_FAULT)]
        if failed.empty:
            return "untuned", None
        cause = Counter(failed.status).most_common(1)[0][0]
        return cause, failed.message[failed.status == cause].iloc[-1]

    def _outlook(self, series: Series, row: Row) -> Row:
        """Unknown for a workload that failed, or that was tuned in a log which is not here."""
        lines = self._lines_of.get(series.number)
        if row["status"] != "ok" or (lines is None and row["tuned"]):
            return dict.fromkeys(Outlook._fields)
        if lines is None:
            return outlook(np.array([]), False, np.nan)._asdict()
        times_ms = lines.median_ms[lines.kind == "trial"].to_numpy()
        roofline_share = np.nan if row["effective"] else row["roofline_share"]
        return outlook(times_ms, lines.exhausted.iloc[-1], roofline_share)._asdict()

    def _best(self, series: Series) -> Row:
        leader, bench = self._leaders.get(series.number), self._later_bench(series)
        line = leader or (vars(bench) if bench else {})
        status, message = self._status(series)
        best_ms = line.get("median_ms") if line.get("status") == "ok" else None
        gain = self._gains.get(series.number, np.nan)
        if best_ms and (line.get("default") or line.get("tuned") is False):
            gain = 1.0
        elif best_ms and not leader:
            gain = (line.get("default_ms") or np.nan) / best_ms
        return {
            "status": status,
            "tuned": bool(line) and line.get("tuned") is not False,
            "best_ms": best_ms or np.nan,
            "default_ms": gain * (best_ms or np.nan),
            "gain": gain,
            "effective": bool(line.get("effective")),
            **{n: np.nan if line.get(n) is None else line[n] for n in ("error", "packed_bytes")},
            "template": line.get("template"),
            "config": line.get("config"),
            "message": message,
            "remedy": remedy(status),
        }

    def _rates(self, series: Series, best_ms: float) -> Row:
        gflops = (series.flops or np.nan) / best_ms / 1e6
        intensity = series.flops / (series.bytes or np.nan)
        peak, bandwidth = self._lines.rooflines.get(series.hardware, (np.nan, np.nan))
        if series.flops:
            share = gflops / np.minimum(peak, intensity * bandwidth)
        else:  # it only moves data
            share = series.bytes / best_ms / 1e6 / bandwidth
        return {"gflops": gflops, "roofline_share": share, "flops_per_byte": intensity}

    def _named(self, frame: pd.DataFrame) -> pd.DataFrame:
        """With each series' identity in place of its number. It goes by its first name."""
        rows = [_identity(series, next(iter(series.names))) for series in self._lines.series]
        names = pd.DataFrame(rows).iloc[frame.series.to_numpy(int)].reset_index(drop=True)
        return pd.concat([names, frame.drop(columns="series").reset_index(drop=True)], axis=1)


def peer_columns(frame: pd.DataFrame) -> Sequence[str]:
    return [name for name in frame.columns if name.startswith("vs_")]


def _beside_its_nodes(workloads: pd.DataFrame) -> pd.Series:
    """Which rows are whole models on a machine that has single workloads too."""
    whole = workloads.op == "model"
    return whole & ~whole.groupby(workloads.machine).transform("all")


def _identity(series: Series, name: str) -> Row:
    return {"workload": name, "key": series.key, "machine": series.machine}


def _explained(series: pd.Series, values: pd.Series, logs: pd.Series) -> pd.Series:
    """Epsilon² of `logs` by `values` in each series; NaN where the trials cannot tell."""
    codes = pd.Series(pd.factorize(values)[0], index=values.index)
    within = (logs - logs.groupby([series, codes]).transform("mean")) ** 2
    whole, levels = logs.groupby(series), codes.groupby(series).nunique()
    spare = (whole.size() - levels).where(lambda n: (n > 0) & (levels > 1))
    variance = whole.var().where(lambda v: v > 0)
    return (1 - within.groupby(series).sum() / spare / variance).clip(lower=0)
