"""Measure float32 on a GPU beside PyTorch's default and its strict mode, within eight minutes.

Needs torch's CUDA build, and for the whole models the packages that models_networks.py names.
Every time is that of a CUDA graph. Writes workloads.yaml, tuning.jsonl and table.md into --out.
"""

import copy
import math
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import call
from pathlib import Path

import click
import torch
import yaml
from models_networks import network

from tunecli.core.settings import Settings
from tunecli.measure.cuda_pool import CudaPool
from tunecli.measure.trial import compiled
from tunecli.peers import pytorch, torch_cudnn, torch_graph
from tunecli.peers.base import NotOffered
from tunecli.spec.workloads import load_workloads
from tunecli.targets.backend import describe
from tunecli.targets.cuda import graphs
from tunecli.torch.backend import backend
from tunecli.tuning.plan import make_plans

WORKLOADS = Path(__file__).parents[1] / "workloads"
# By class, the least speed-up over PyTorch's default that is aimed at.
TARGETS = {"dense3d": 1.2, "decoder": 1.2, "dense": 1.0, "strided": 1.0}
TARGETS |= {"rounded.dense3d": 1.7, "rounded.decoder": 1.7}
MODELS, MODEL_TARGET = ("nnunet", "wan_decoder"), 1.5
SAMPLE_MS = 1.0


def class_of(name: str) -> str:
    return name.rpartition(".")[0]


def layers() -> list[dict]:
    listed = []
    for file in "scoreboard.yaml", "models/wan_decoder.yaml":
        document = yaml.safe_load((WORKLOADS / file).read_text())
        listed += [document.get("defaults", {}) | w for w in document["workloads"]]
    listed += [w | {"name": f"rounded.{w['name']}", "tolerance": 1e-3} for w in listed]
    return [w for name in TARGETS for w in listed if class_of(w["name"]) == name]


def micros(run: Callable[[], object]) -> float:
    clock = graphs.clock(pytorch.capture, run, describe("cuda", None))
    calls = math.ceil(SAMPLE_MS / clock(1))
    return 1e3 * statistics.median(clock(calls) for _ in range(7))


def cudnn_micros(op: object, tensors: dict, tf32: bool) -> float:
    """In the fastest of the forms that `tunecli bench` gives it."""
    torch.backends.cudnn.allow_tf32, times = tf32, []
    for form in torch_graph.eager, *torch_cudnn.FORMS.values():
        try:
            times.append(micros(form(op, tensors)))
        except NotOffered:
            continue
    return min(times)


def relative_error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((got.double() - wanted).norm() / wanted.double().norm())


@dataclass(frozen=True)
class Row:
    name: str
    template: str
    error: float
    ours: float
    with_nans: float
    default: float
    strict: float


def measured(spec: Path, log: Path) -> Iterator[Row]:
    settings, known = Settings(target="cuda", log=log), {}
    with CudaPool(settings) as pool:
        plans = make_plans(load_workloads([spec]), pool.target, settings)
        chosen = [(plan.job, plan.choices()[0]) for plan in plans]
        kernels = list(pool.map(call, [partial(compiled, *pair) for pair in chosen]))
    for plan, (job, candidate), kernel in zip(plans, chosen, kernels, strict=True):
        op = job.op
        tensors = {t.name: torch.randn(t.shape, device="cuda") for t in op.inputs()}
        x = tensors["input"]
        constants = {t.name: tensors[t.name] for t in op.inputs() if t.constant}
        bound = job.backend.kernel(kernel, job.target).bind(**constants)
        if op.key not in known:
            known[op.key] = [cudnn_micros(op, tensors, tf32) for tf32 in (True, False)]
        torch.backends.cudnn.allow_tf32 = False
        error = relative_error(y := bound(x), torch_graph.eager(op, tensors)().movedim(1, -1))
        ours = micros(partial(bound, x, out=y))
        x[torch.rand(x.shape[:-1], device="cuda") < 0.01] = math.nan
        with_nans = micros(partial(bound, x, out=y))
        yield Row(plan.workload.name, candidate.template, error, ours, with_nans, *known[op.key])
        torch.cuda.empty_cache()


def layer_tables(rows: list[Row]) -> Iterator[str]:
    yield "| Layer | Template | Error | µs | With 1% NaN | Default | Ratio | Strict | Ratio |"
    yield "| --- | --- |" + " ---: |" * 7
    for r in rows:
        peers = " | ".join(f"{us:.1f} | {us / r.ours:.2f}×" for us in (r.default, r.strict))
        ours = f"{r.error:.1e} | {r.ours:.1f} | {r.with_nans:.1f}"
        yield f"| {r.name} | {r.template} | {ours} | {peers} |"
    yield "\n| Class | Over the default | Target | Over strict | With NaN, of strict, at most |"
    yield "| --- |" + " ---: |" * 4
    for name, found in groupby(rows, lambda r: class_of(r.name)):
        own = list(found)
        default = statistics.geometric_mean(r.default / r.ours for r in own)
        strict = statistics.geometric_mean(r.strict / r.ours for r in own)
        worst = max(r.with_nans / r.strict for r in own)
        yield f"| {name} | {default:.2f}× | {TARGETS[name]}× | {strict:.2f}× | {worst:.2f} |"


def model_row(name: str, dtype: torch.dtype, inductor: bool) -> str:
    model, x = (each.to("cuda", dtype) for each in network(name))
    torch.backends.cudnn.allow_tf32 = False
    wanted = copy.deepcopy(model).float()(x.float())
    torch.backends.cudnn.allow_tf32 = True
    torch.compiler.reset()
    rivals = [model, torch.compile(model)] if inductor else [model]
    fast = torch.compile(model, backend=backend)
    fast(x)  # the first call gives PyTorch's own result if they disagree
    ours, *theirs = (micros(partial(each, x)) / 1e3 for each in (fast, *rivals))
    times = " | ".join([f"{ms:.2f}" for ms in (ours, *theirs)] + [""] * (not inductor))
    error, ratio = relative_error(fast(x), wanted), min(theirs) / ours
    return f"| {name} | {dtype} | {error:.1e} | {times} | {ratio:.2f}× | {MODEL_TARGET}× |"


@click.command(help=__doc__)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="gpu-results")
@click.option("--time", "seconds", type=int, default=120, help="Of tuning; 0 tunes nothing.")
@click.option("--layers/--no-layers", "with_layers", default=True)
@click.option("--models/--no-models", "with_models", default=True)
@click.option("--inductor/--no-inductor", default=True)
def main(out: Path, seconds: int, with_layers: bool, with_models: bool, inductor: bool) -> None:
    out.mkdir(parents=True, exist_ok=True)
    spec, log, table = out / "workloads.yaml", out / "tuning.jsonl", out / "table.md"
    spec.write_text(yaml.safe_dump({"workloads": layers()}))
    table.write_text(
        f"On one {torch.cuda.get_device_name()}, with PyTorch {torch.__version__}.\n\n"
    )
    torch.set_grad_enabled(False)

    def write(line: str) -> None:
        print(line, flush=True)
        with table.open("a", encoding="utf-8") as file:
            print(line, file=file)

    if with_layers and seconds:
        options = "--target", "cuda", "--log", log, "--time", f"{seconds}s"
        subprocess.run([sys.executable, "-m", "tunecli", "tune", spec, *options], check=False)
    if with_layers:
        torch.backends.cudnn.benchmark = True
        for line in layer_tables(list(measured(spec, log))):
            write(line)
    if with_models:
        torch.backends.cudnn.benchmark = False
        write("\n| Model | Type | Error | ms | Eager | Inductor | Ratio | Target |")
        write("| --- | --- |" + " ---: |" * 6)
        for dtype in torch.float32, torch.float16:
            for name in MODELS:
                write(model_row(name, dtype, inductor))


if __name__ == "__main__":
    main()
