"""A folder of exported kernels as the base of a comparison."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunecli.core.errors import InputError
from tunecli.core.machine import Target
from tunecli.core.results import Result, Results, Timing
from tunecli.report.regression.verdicts import Comparison, Judgement, differences, judge
from tunecli.runtime.manifest import read_manifest
from tunecli.spec.workloads import named_by


class Baseline:
    def __init__(self, folder: Path, threshold: float, only: Sequence[str] = ()) -> None:
        """A kernel that the globs in `only` leave out is not missed."""
        self.folder, self.threshold, self._only = folder.absolute(), threshold, only
        self._entries = read_manifest(folder)
        if not self._entries:
            raise InputError(f"{folder} holds no kernels: write it with `tunecli export`")

    def check(self, target: Target) -> None:
        if not target.runnable:
            raise InputError(f"this machine cannot run {target.machine.arch} kernels to compare")
        for name, entry in list(self._entries.items()):
            if (kind := entry["machine"]["target"]) == target.kind:
                continue
            if not entry.get("renamed"):
                raise InputError(f"the baseline's {name!r} is for {kind}: give --target {kind}")
            del self._entries[name]  # an earlier export's, whose name went to this target

    def _name_for(self, name: str, key: str | None) -> str | None:
        """The kernel of the same computation: under this name, or else under any."""
        same = [other for other, entry in self._entries.items() if entry["key"] == key]
        return name if name in same else next(iter(same), None)

    def kernel_for(self, name: str, key: str) -> tuple[Path, str] | None:
        found = self._name_for(name, key)
        return None if found is None else (self.folder, found)

    def _as_result(self, name: str, timing: Timing | None) -> Result:
        entry = self._entries[name]
        fields: dict[str, Any] = {k: entry.get(k) for k in ("key", "template", "config", "source")}
        fields |= dict(timing or Timing(status="ok"))
        return Result(name=name, op=entry["workload"]["op"], **fields)

    def _judge(self, result: Result, count: int) -> Judgement:
        name = self._name_for(result.name, result.key) or result.name
        base = self._as_result(name, result.baseline) if name in self._entries else None
        return judge(base, result, self.threshold, count, paired=True)

    def undecided(self, result: Result, count: int) -> bool:
        """Whether more timings might change the verdict."""
        judgement = self._judge(result, count)
        return judgement.estimate is not None and judgement.estimate.straddles(self.threshold)

    def compare(self, results: Results) -> Comparison:
        """Also notes each verdict in its result."""
        judgements = [self._judge(result, len(results.results)) for result in results.results]
        for result, judgement in zip(results.results, judgements, strict=True):
            result.verdict = judgement.verdict
        names, keys = {r.name for r in results.results}, {r.key for r in results.results}
        for name, entry in self._entries.items():
            asked = not self._only or any(named_by(name, glob) for glob in self._only)
            gone = name not in names and entry["key"] not in keys
            if asked and gone and not entry.get("renamed"):  # such a one was no longer wanted
                judgements.append(judge(self._as_result(name, None), None, self.threshold, 1))
        if not any(result.baseline or result.status != "ok" for result in results.results):
            raise InputError(
                f"{self.folder} has no kernel of any of these workloads, so nothing was compared: "
                "export the same workloads at the base commit"
            )
        built = (differences(entry["machine"], results.machine) for entry in self._entries.values())
        changes = dict.fromkeys(f"built for: {text}" for found in built for text in found)
        return Comparison(judgements, list(changes), self.threshold, results.machine, results.cache)
