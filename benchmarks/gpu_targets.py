"""Measure float32 on a GPU beside PyTorch's default and its strict mode, within eight minutes.

Each layer, and each node of a model, gets the fastest of its templates' defaults. Every reported
time is that of a CUDA graph. Writes workloads.yaml and table.md into --out. To measure tuned
layers, first tune that workloads.yaml into a tuning.jsonl beside it.

Needs torch's CUDA build, and for the whole models the packages that models_networks.py names.
"""

import contextlib
import copy
import math
import multiprocessing
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from operator import call
from pathlib import Path

import click
import torch
import yaml
from gpu_race import Race
from models_networks import network

from tunecli.core.settings import Settings
from tunecli.measure import trial
from tunecli.measure.cuda_pool import CudaPool
from tunecli.ops.workload import Workload
from tunecli.peers import pytorch, torch_cudnn, torch_graph
from tunecli.peers.base import NotOffered
from tunecli.spec.workloads import load_workloads
from tunecli.targets.backend import describe
from tunecli.targets.cuda import graphs
from tunecli.torch.options import Options
from tunecli.torch.survey import compiled
from tunecli.torch.translation import Translation

WORKLOADS = Path(__file__).parents[1] / "workloads"
# By class, the least speed-up over PyTorch's default that is aimed at.
TARGETS = {"dense3d": 1.2, "decoder": 1.2, "dense": 1.0, "strided": 1.0}
TARGETS |= {"rounded.dense3d": 1.7, "rounded.decoder": 1.7}
MODELS = list(product((torch.float32, torch.float16), ("nnunet", "wan_decoder")))
MODEL_TARGET = 1.5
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
    def capture(calls: Callable[[], object]) -> Callable[[], object]:
        try:
            return pytorch.capture(calls)
        except RuntimeError as error:  # the clock would go on without a graph
            raise NotOffered(f"it cannot be captured: {error}") from error

    clock = graphs.clock(capture, run, describe("cuda", None))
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


def measured(race: Race, workloads: Sequence[Workload]) -> Iterator[Row]:
    winners, known = [race.winner(workload) for workload in workloads], {}
    jobs = [race.entrants[workload.key][0] for workload in workloads]
    builds = (partial(trial.compiled, job, c) for job, (c, _) in zip(jobs, winners, strict=True))
    kernels = list(race.pool.map(call, builds))
    torch.backends.cudnn.benchmark = True
    for workload, job, (best, checked), kernel in zip(
        workloads, jobs, winners, kernels, strict=True
    ):
        op = job.op
        tensors = {t.name: torch.randn(t.shape, device="cuda") for t in op.inputs()}
        x = tensors["input"]
        constants = {t.name: tensors[t.name] for t in op.inputs() if t.constant}
        bound = job.backend.kernel(kernel, job.target).bind(**constants)
        if op.key not in known:
            known[op.key] = [cudnn_micros(op, tensors, tf32) for tf32 in (True, False)]
        ours = micros(run := partial(bound, x, out=bound(x)))
        x[torch.rand(x.shape[:-1], device="cuda") < 0.01] = math.nan
        yield Row(workload.name, best.template, checked.error, ours, micros(run), *known[op.key])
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


def loaded(dtype: torch.dtype, name: str, device: str = "cuda") -> list:
    """The model and its input."""
    return [each.to(device, dtype) for each in network(name)]


class Traced(Exception):
    """Ends a call before the model runs, which in float16 would take a CPU many minutes."""


def nodes_of(dtype: torch.dtype, name: str, device: str) -> list[Workload]:
    """Each of these models is a single graph."""
    (model, x), nodes = loaded(dtype, name, device), {}

    def note(translation: Translation) -> None:
        nodes.update({w.key: w for piece in translation.pieces for w in piece.graph.workloads()})
        raise Traced

    with contextlib.suppress(Traced):
        compiled(model, Options(observer=note))(x)
    return list(nodes.values())


def fill_inductors_cache(dtype: torch.dtype, name: str) -> None:
    model, x = loaded(dtype, name)
    with torch.no_grad():
        torch.compile(model)(x)


def model_row(race: Race, nodes: list[Workload], dtype: torch.dtype, name: str) -> str:
    model, x = loaded(dtype, name)
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = False
    wanted = copy.deepcopy(model).float()(x.float())
    torch.backends.cudnn.allow_tf32 = True
    torch.compiler.reset()
    contested = [node for node in nodes if len(race.entrants[node.key][1]) > 1]
    fast = compiled(model, Options(chosen={node.key: race.winner(node)[0] for node in contested}))
    with warnings.catch_warnings():  # never time PyTorch's kernels in place of ours
        warnings.filterwarnings("error", "tunecli")
        fast(x)
        ours, error = micros(partial(fast, x)), relative_error(fast(x), wanted)
    theirs = [micros(partial(rival, x)) for rival in (model, torch.compile(model))]
    times = " | ".join(f"{us / 1e3:.2f}" for us in (ours, *theirs))
    ratio = min(theirs) / ours
    return f"| {name} | {dtype} | {error:.1e} | {times} | {ratio:.2f}× | {MODEL_TARGET}× |"


@click.command(help=__doc__)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="gpu-results")
@click.option("--layers/--no-layers", "with_layers", default=True)
@click.option("--models/--no-models", "with_models", default=True)
@click.option("--compile-for", metavar="sm_90", help="Only compile, which needs no GPU.")
def main(out: Path, with_layers: bool, with_models: bool, compile_for: str | None) -> None:
    started, models = time.monotonic(), MODELS if with_models else []
    if not (compile_for or torch.cuda.is_available()):
        raise click.UsageError("torch finds no GPU; --compile-for sm_90 needs none")
    out.mkdir(parents=True, exist_ok=True)
    spec, table = out / "workloads.yaml", out / "table.md"
    spec.write_text(yaml.safe_dump({"workloads": layers()}))
    workloads = load_workloads([spec]) if with_layers else []
    settings = Settings(
        target=f"cuda:{compile_for}" if compile_for else "cuda", log=out / "tuning.jsonl"
    )
    torch.set_grad_enabled(False)

    def write(line: str) -> None:
        print(line, flush=True)
        with table.open("a", encoding="utf-8") as file:
            print(line, file=file)

    # Inductor compiles meanwhile, and is done before anything is timed.
    process = partial(multiprocessing.get_context("spawn").Process, target=fill_inductors_cache)
    inductors = [] if compile_for else [process(args=model) for model in models]
    for inductor in inductors:
        inductor.start()
    nodes = {model: nodes_of(*model, "cpu" if compile_for else "cuda") for model in models}
    with CudaPool(settings) as pool:
        race = Race(pool, [*workloads, *(node for own in nodes.values() for node in own)])
        for inductor in inductors:
            inductor.join()
        statuses = dict(Counter(outcome.status for outcome in race.built))
        each_s = statistics.mean(outcome.seconds.get("build", 0) for outcome in race.built)
        print(
            f"{len(race.workloads)} workloads have the kernels {statuses}, at {each_s:.1f} s each"
        )
        if not compile_for:
            table.unlink(missing_ok=True)
            write(f"On one {torch.cuda.get_device_name()}, with PyTorch {torch.__version__}.\n")
            for line in layer_tables(list(measured(race, workloads))) if workloads else ():
                write(line)
            if models:
                write("\n| Model | Type | Error | ms | Eager | Inductor | Ratio | Target |")
                write("| --- | --- |" + " ---: |" * 6)
            for model in models:
                write(model_row(race, nodes[model], *model))
    print(f"done in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
