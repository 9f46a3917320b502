"""Tune three layers with TVM's MetaSchedule and with tunecli, and draw best time against seconds.

    python benchmarks/metaschedule.py

MetaSchedule gets TOPI's definition, its default settings, every core, and weights that it may
repack for free. It takes about ten minutes a layer, so what --out holds of it is not run again.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click

from tunecli.core.log import read_records
from tunecli.core.machine import usable_cores
from tunecli.core.settings import Settings
from tunecli.measure import trial
from tunecli.ops.workload import Workload
from tunecli.spec.workloads import load_workloads, select
from tunecli.targets.backend import describe
from tunecli.tuning.plan import make_plans

os.environ["TVM_NUM_THREADS"] = str(usable_cores())  # TVM's own default is half of them

import tvm
from tvm import te, topi
from tvm.s_tir import meta_schedule as ms

SPEC = Path(__file__).parents[1] / "workloads/scoreboard.yaml"
LAYERS = "dense3d.r3d18_layer2", "strided.resnet_64to128", "pointwise.resnet50_64to256"
TRIALS, ROUNDS, TURN_MS = 384, 15, 30
CPU = describe("x86", None)
TARGET = tvm.target.Target({"kind": "llvm", "mcpu": CPU.machine.arch, "num-cores": CPU.threads})

Curve = list[tuple[float, float]]  # seconds since the start, and the best milliseconds so far


def definition(workload: Workload) -> tvm.IRModule:
    op = workload.op
    x, w = (te.placeholder(t.shape, name=t.name) for t in op.inputs())
    padding = tuple(side[end] for end in (0, 1) for side in op.padding)
    if len(x.shape) == 5:
        y = topi.nn.conv3d_ndhwc(x, w, op.stride, padding, op.dilation, 1)
    else:
        y = topi.nn.conv2d_nhwc(x, w, op.stride, padding, op.dilation)
    function = te.create_prim_func([x, w, y]).with_attr("layout_free_buffers", [1])
    return tvm.IRModule({"main": function.with_attr("global_symbol", "main")})


def tune_theirs(workload: Workload, folder: Path, clock: Callable[[], float]) -> Curve:
    saved, curve, started = folder / "curve.json", [], clock()
    if saved.exists():
        return json.loads(saved.read_text())

    @tvm.ir.utils.derived_object
    class Note(ms.measure_callback.PyMeasureCallback):
        def apply(self, scheduler, task, candidates, built, ran) -> None:
            times = [statistics.mean(map(float, r.run_secs)) * 1e3 for r in ran if r.run_secs]
            curve.append((clock() - started, min(times + [best for _, best in curve])))

    folder.mkdir(parents=True, exist_ok=True)
    callbacks = [*ms.MeasureCallback.create("default"), Note()]
    options = {"measure_callbacks": callbacks, "num_tuning_cores": CPU.threads, "seed": 0}
    ms.tune_tir(definition(workload), TARGET, str(folder), TRIALS, **options)
    saved.write_text(json.dumps(curve))
    return curve


def their_kernel(workload: Workload, folder: Path) -> Callable[[], None]:
    database = ms.database.JSONDatabase(work_dir=str(folder))
    schedule = ms.tir_integration.compile_tir(database, definition(workload), TARGET)
    module = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(True)(schedule.mod)
    shapes = [tuple(info.shape) for info in ms.arg_info.ArgInfo.from_prim_func(module["main"])]
    arguments = [tvm.runtime.empty(shape) for shape in shapes]
    for argument in arguments:
        tvm.get_global_func("tvm.contrib.random.random_fill_for_measure")(argument)
    main = tvm.tirx.build(module, TARGET)["main"]
    return lambda: main(*arguments)


def tune_ours(workload: Workload, log: Path) -> Curve:
    log.unlink(missing_ok=True)
    command = "tune", SPEC, "--only", workload.name, "--log", log, "--time", "30s"
    started, curve = time.time(), []
    subprocess.run([sys.executable, "-m", "tunecli", *command], stdout=sys.stderr, check=True)
    for record in read_records(log)[workload.key]:
        best_ms = curve[-1][1] if curve else math.inf
        if record.kind == "trial" and (record.outcome.median_ms or math.inf) < best_ms:
            curve.append((record.time - started, record.outcome.median_ms))
    return [*curve, (time.time() - started, curve[-1][1])]


def in_turns(workload: Workload, log: Path, theirs: Callable[[], None]) -> list[float]:
    """Both winners' milliseconds, ours first."""
    (plan,) = make_plans([workload], CPU, Settings(log=log))
    kernel = plan.job.backend.kernel(trial.compiled(plan.job, plan.choices()[0]), CPU)
    calls = trial.fixture(plan.job).calls(kernel)[0], theirs
    rounds = [[trial.time_call(plan.job, call, TURN_MS) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(sum(turns, ())) for turns in zip(*rounds, strict=True)]


def panel(index: int, name: str, curves: dict[str, Curve]) -> str:
    """Steps on a logarithmic time axis from 1 s to 1,000 s."""
    top_ms = 1.1 * max(best for curve in curves.values() for _, best in curve)

    def x(seconds: float) -> float:
        return round(45 + 80 * math.log10(seconds), 1)

    def y(time_ms: float) -> float:
        return round(190 - 160 * time_ms / top_ms, 1)

    parts = [f'<text x="45" y="18" font-weight="bold">{name}</text>']
    parts += ['<path d="M45 30V190H285" fill="none" stroke="#888"/>']
    parts += [f'<text x="{x(10**n) - 12}" y="206">{10**n} s</text>' for n in range(4)]
    parts += ['<text x="12" y="192">0 ms</text>']
    styles = ("#1769aa", -8), ("#c2571a", 34)
    for (label, curve), (colour, below) in zip(curves.items(), styles, strict=True):
        steps = "".join(f"H{x(seconds)}V{y(best)}" for seconds, best in curve)
        start, (_, final_ms) = f"M{x(curve[0][0])} {y(curve[0][1])}", curve[-1]
        parts += [f'<path d="{start}{steps}" fill="none" stroke="{colour}" stroke-width="2"/>']
        place = f'x="{x(curve[-1][0])}" y="{y(final_ms) + below}" text-anchor="end" fill="{colour}"'
        parts += [f"<text {place}>{label} {final_ms:.3g} ms</text>"]
    return f'<g transform="translate({300 * index})">{"".join(parts)}</g>'


@click.command()
@click.option("--out", type=Path, default="build/metaschedule", show_default=True)
def main(out: Path) -> None:
    panels = []
    click.echo("| Layer | Its kernel | After | tunecli's | Passed it after | Share of its time |")
    click.echo("| --- |" + " ---: |" * 5)
    for workload in select(load_workloads([SPEC]), LAYERS):
        folder = out / workload.name
        theirs = tune_theirs(workload, folder, time.monotonic)
        ours = tune_ours(workload, folder / "tuning.jsonl")
        our_ms, their_ms = in_turns(
            workload, folder / "tuning.jsonl", their_kernel(workload, folder)
        )
        # To pass, a trial must beat their winner as timed now, and as they timed it.
        passed_s = next((s for s, best in ours if best < min(their_ms, theirs[-1][1])), math.inf)
        cells = f"{their_ms:.3g} ms | {theirs[-1][0]:.0f} s | {our_ms:.3g} ms | {passed_s:.1f} s"
        click.echo(f"| {workload.name} | {cells} | 1/{theirs[-1][0] / passed_s:.0f} |")
        panels.append(panel(len(panels), workload.name, {"tunecli": ours, "MetaSchedule": theirs}))
    size, sheet = 'width="930" height="215"', 'xmlns="http://www.w3.org/2000/svg"'
    (out / "curves.svg").write_text(
        f'<svg {sheet} {size} font-size="12" font-family="sans-serif">'
        f'<rect {size} fill="white"/>{"".join(panels)}</svg>\n'
    )


if __name__ == "__main__":
    main()
