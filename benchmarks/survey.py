"""Time the untuned defaults of many workloads beside the peers, and list the worst.

    python benchmarks/survey.py build/layers.yaml

It takes about a second a workload, where `tunecli bench` takes several. Each library runs alone in
a process of its own, one after another, with warm caches. It keeps the least time of its fastest
way. No peer's result is checked. So confirm a finding with `tunecli bench`.

On one core (`taskset -c 0 python …`) it counts the thread's own time, which a busy machine
hardly changes.

Times stay in --out. The peers' are used again, and ours too where the kernel is the same.
"""

import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import tunecli
from tunecli.core.machine import Cpu, Machine, cache_bytes, host_features, usable_cores
from tunecli.core.tensors import Tensor, numpy_dtype
from tunecli.ops.base import Op
from tunecli.ops.workload import Workload
from tunecli.peers import choose_peers
from tunecli.peers.base import aligned
from tunecli.spec.workloads import load_workloads

PEERS = {peer.name: peer for peer in choose_peers(["openvino,onnxruntime,torch"], "x86")}
STAGES = ["export", "tunecli", *PEERS, "report"]
BUDGET_S, SAMPLE_S, LONG_S = 0.012, 0.0005, 0.1
BOUNDS = [0.5, 0.8, 0.95, 1.2, 2, 4]


def least_ms(call: Callable[[], Any], rival_ms: float = np.inf) -> float:
    """It stops early where the call is far behind `rival_ms`."""
    timer = timeit.Timer(call, timer=time.thread_time if usable_cores() == 1 else time.perf_counter)
    call()
    first = best = timer.timeit(1)
    if first * 1e3 < 2 * rival_ms + 0.2 and first < LONG_S:
        calls = max(1, int(SAMPLE_S / first))
        best = min(first, min(timer.repeat(max(2, int(BUDGET_S / first / calls)), calls)) / calls)
    return best * 1e3


def filled(tensor: Tensor) -> np.ndarray:
    period = np.random.default_rng(0).uniform(-1, 1, 10007).astype(numpy_dtype(tensor.dtype))
    return aligned(tensor, np.resize(period, tensor.shape))


def kernel_call(kernel: Any) -> Callable[[], Any]:
    signature = kernel.signature
    bound = kernel.bind(**{tensor.name: filled(tensor) for tensor in signature.constants})
    outs = [aligned(tensor) for tensor in signature.outputs]
    return partial(bound, *map(filled, signature.variables), out=outs if outs[1:] else outs[0])


def peer_calls(name: str, op: Op, cpu: Cpu) -> Iterator[Callable[[], Any]]:
    from tunecli.peers.forms import forms

    for _, form in forms(op):
        arrays = {tensor.name: filled(tensor) for tensor in form.inputs()}
        for way in PEERS[name].library().WAYS.values():
            with suppress(Exception):  # each library refuses with exceptions of its own
                yield way(form, arrays, cpu).call


def this_cpu() -> Cpu:
    machine = Machine("x86", "", "", usable_cores(), "")
    return Cpu(machine, True, host_features(), *map(cache_bytes, (1, 2, 3)))


def read_times(out: Path, name: str) -> dict[str, float]:
    """By the workload's key for a peer, and by the library's file for us."""
    lines = path.read_text().splitlines() if (path := out / f"{name}.jsonl").exists() else []
    return dict(map(json.loads, lines))


def note_time(out: Path, name: str, key: str, ms: float) -> None:
    with (out / f"{name}.jsonl").open("a") as file:
        print(json.dumps([key, ms]), file=file)


def entries(out: Path) -> dict[str, Any]:
    from tunecli.runtime.manifest import read_manifest

    return read_manifest(out / "kernels")


def time_ours(workloads: list[Workload], out: Path) -> None:
    library, known, exported = (
        tunecli.load(out / "kernels"),
        read_times(out, "tunecli"),
        entries(out),
    )
    for w in workloads:
        if (file := exported[w.name]["file"]) not in known:
            note_time(out, "tunecli", file, least_ms(kernel_call(library[w.name])))


def time_peer(name: str, workloads: list[Workload], out: Path) -> None:
    peer, cpu, known = PEERS[name], this_cpu(), read_times(out, name)
    sys.modules.update(dict.fromkeys(peer.blocked))
    peer.library().set_up(peer, cpu)
    others = [read_times(out, other) for other in PEERS]
    for w in (w for w in workloads if w.key not in known):
        best, rival = np.inf, min(times.get(w.key, np.inf) for times in others)
        for call in peer_calls(name, w.op, cpu):
            with suppress(Exception):
                best = min(best, least_ms(call, min(best, rival)))
        note_time(out, name, w.key, best)


def report(workloads: list[Workload], out: Path, worst: int) -> None:
    from tunecli.spec.writing import shortest

    ours, exported, rows = read_times(out, "tunecli"), entries(out), []
    peers = {name: read_times(out, name) for name in PEERS}
    for w in workloads:
        peer_ms, peer = min((times[w.key], name) for name, times in peers.items())
        ms, template = ours[exported[w.name]["file"]], exported[w.name]["template"]
        keys = " ".join(f"{key}={value}" for key, value in shortest(w).items())
        rows.append((peer_ms / ms, f"{ms:.3g} ms {template}, {peer_ms:.3g} ms {peer}: {keys}"))
    for ratio, text in sorted(rows)[:worst]:
        click.echo(f"{ratio:.2f}x {text}")
    ratios = [ratio for ratio, _ in rows]
    for bound in BOUNDS:
        click.echo(f"under {bound}x: {sum(ratio < bound for ratio in ratios)} of {len(ratios)}")
    median, mean = statistics.median(ratios), statistics.geometric_mean(ratios)
    click.echo(f"median {median:.2f}x, geometric mean {mean:.2f}x")


@click.command()
@click.argument("spec", type=Path)
@click.option("--out", type=Path, default="build/survey", show_default=True)
@click.option("--worst", default=20, show_default=True, help="How many workloads to list.")
@click.option("--stage", "stages", multiple=True, type=click.Choice(STAGES), help="Default: all.")
@click.option("--inside", is_flag=True, hidden=True)
def main(spec: Path, out: Path, worst: int, stages: tuple[str, ...], inside: bool) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for stage in stages or STAGES:
        if stage == "export":
            command = ["-m", "tunecli", "export", spec, "--out", out / "kernels"]
            subprocess.run([sys.executable, *command], stdout=sys.stderr, check=True)
        elif stage == "tunecli":
            time_ours(load_workloads([spec]), out)
        elif stage == "report":
            report(load_workloads([spec]), out, worst)
        elif inside:
            time_peer(stage, load_workloads([spec]), out)
        else:
            command = [__file__, spec, "--out", out, "--stage", stage, "--inside"]
            env = os.environ | PEERS[stage].environment(this_cpu())
            subprocess.run([sys.executable, *command], env=env, check=True)


if __name__ == "__main__":
    main()
