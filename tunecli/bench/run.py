"""Checks and times the best configs afresh, beside peers or a baseline."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import TYPE_CHECKING

from tunecli import __version__
from tunecli.bench import contenders
from tunecli.bench.arena import Arena
from tunecli.bench.baseline import Baseline
from tunecli.bench.contest import Contest
from tunecli.bench.model_contest import ModelContest
from tunecli.commands.export import export_models
from tunecli.core.errors import InputError
from tunecli.core.log import append
from tunecli.core.machine import Target
from tunecli.core.records import LOG_VERSION
from tunecli.core.results import Result, Results
from tunecli.core.settings import Settings
from tunecli.measure.calibration import measure_roofline
from tunecli.measure.pool import kernel_worker
from tunecli.measure.worker import SETUP_TIMEOUT_S, Worker, WorkerLost
from tunecli.ops.loading import load_plugins
from tunecli.ops.workload import Workload
from tunecli.peers import choose_peers
from tunecli.targets.backend import split_target
from tunecli.tuning.plan import make_plans

if TYPE_CHECKING:
    from tunecli.models.onnx_model import OnnxModel


def bench(
    workloads: Sequence[Workload],
    settings: Settings,
    against: Sequence[str] = (),
    baseline: Baseline | None = None,
    processes: int = 1,
    on_result: Callable[[Result], None] = lambda result: None,
    models: Sequence["OnnxModel"] = (),
) -> Results:
    """Our kernels run in so many `processes`, and each peer in one of its own."""
    kind, _ = split_target(settings.target)
    peers = choose_peers(against, kind, bool(models))
    with Arena() as arena, tempfile.TemporaryDirectory(prefix="tunecli-") as folder:
        exported = export_models(models, settings, Path(folder, "models")).results if models else []
        ours = [arena.add(kernel_worker(settings))]
        target: Target = ours[0].ready()[-1]
        plans = make_plans(workloads, target, settings, partial(arena.alone, ours[0]))
        if baseline:
            baseline.check(target)
        rivals = {}
        if target.runnable:
            for peer in peers:
                set_up = (load_plugins, settings.plugins), (contenders.start_peer, peer, target)
                rivals[peer] = arena.add(Worker(peer.blocked, peer.environment(target), set_up))
            for _ in range(processes - 1):
                ours.append(arena.add(kernel_worker(settings)))
        for lost in arena.together([(worker, (contenders.release,)) for worker in arena.workers]):
            if isinstance(lost, WorkerLost):
                raise InputError(f"a benchmark process could not start: {lost}")
        versions = {peer.name: w.ready()[-1] for peer, w in rivals.items() if peer.counted}
        results = Results(
            machine=vars(target.machine),
            cache=" and ".join(sorted({p.job.cache for p in plans} | {"warm" for _ in models})),
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            commit=_commit(),
            libraries=_libraries() | versions,
            roofline=arena.alone(ours[0], measure_roofline, target),
            caveats={p.name: text for p in rivals if (text := p.caveat(target))} or None,
            results=[],
        )

        def undecided(result: Result) -> bool:
            return bool(baseline and baseline.undecided(result, len(plans) + len(models)))

        def finish(result: Result, origin: dict[str, list[str]]) -> None:
            results.results.append(result)
            if settings.log.is_file():
                _log(settings.log, results, result, origin)
            on_result(result)

        for plan in plans:
            workload = plan.workload
            arena.timeout_s = settings.timeout or max(SETUP_TIMEOUT_S, workload.op.flops() / 2e8)
            kernel = baseline.kernel_for(workload.name, workload.key) if baseline else None
            entered = {peer: w for peer, w in rivals.items() if peer.runs_on(kind)}
            result = Contest(arena, ours, entered, kernel, Path(folder), plan).run(undecided)
            finish(result, workload.origin)
        for model, result in zip(models, exported, strict=True):
            arena.timeout_s = settings.timeout or SETUP_TIMEOUT_S
            kernel = baseline.kernel_for(model.name, model.key) if baseline else None
            contest = ModelContest(
                arena, ours, rivals, kernel, model, Path(folder, "models"), target
            )
            finish(contest.run(result, undecided), {})
    return results


def _log(path: Path, results: Results, result: Result, origin: dict[str, list[str]]) -> None:
    """For reports, which need no raw samples of anything but the kernel."""
    bulk = dict.fromkeys(["baseline", "calibration_ms", "memory_calibration_ms"], True)
    entry = result.model_dump(
        mode="json", exclude_none=True, exclude=bulk | {"peers": {"__all__": {"samples_ms"}}}
    )
    line = {"version": LOG_VERSION, "kind": "bench", "key": result.key, "machine": results.machine}
    line |= {"cache": result.cache, "time": time.time(), "roofline": results.roofline}
    with suppress(InputError):  # a read-only log is no reason to lose the timings
        append(path, line | {"origin": origin, "result": entry})


def _libraries() -> dict[str, str]:
    named = {name: version(name) for name in ("apache-tvm", "apache-tvm-ffi", "numpy")}
    return {"tunecli": __version__, "python": python_version()} | named


def _commit() -> str | None:
    with suppress(OSError):
        git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True)
        return git.stdout.strip() if git.returncode == 0 else None
    return None
