"""Time the commands and calls on small and large inputs, most at two sizes a factor of ten apart.

    python benchmarks/scale.py [--only start|call|files|logs|volume]

The inputs are made up, and kept in --out for the next time.
"""

import contextlib
import json
import os
import random
import select
import sys
import time
import timeit
from collections import Counter
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import psutil
import yaml

import tunecli
from tunecli.core import log
from tunecli.core.records import Candidate, Outcome, Record
from tunecli.core.settings import Settings
from tunecli.measure.local import open_pool
from tunecli.spec.workloads import load_workloads
from tunecli.tuning.plan import Plan

TRIALS = 500  # of each workload in a made-up log


def timed(arguments: str, label: str = "", repeats: int = 1, **env: str) -> None:
    """Prints the least time, and the peak memory of all the command's processes together."""
    command, seconds, peak = [Path(sys.executable).with_name("tunecli"), *arguments.split()], [], 0
    for _ in range(repeats):
        started = time.perf_counter()
        with Path("output.txt").open("w") as output:
            process = psutil.Popen(command, stdout=output, stderr=output, env=os.environ | env)
        with os.fdopen(os.pidfd_open(process.pid)) as ended:
            while not select.select([ended], [], [], 0.2)[0]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    family = process, *process.children()
                    peak = max(peak, sum(each.memory_info().rss for each in family))
        seconds.append(time.perf_counter() - started)
        if process.wait():
            sys.exit(f"tunecli {arguments} failed:\n{Path('output.txt').read_text()[-2000:]}")
    memory = f"{peak / 1e6:,.0f} MB" if min(seconds) > 1 else ""
    print(f"| `{label or arguments}` | {min(seconds):.2f} s | {memory} |", flush=True)


def write_spec(name: str, *workloads: dict) -> str:
    Path(name).write_text(yaml.safe_dump({"workloads": list(workloads)}, default_flow_style=None))
    return name


def layers(count: int) -> str:
    """A file of distinct convolutions: 2-D and 3-D, dense, strided, pointwise and depthwise."""
    found = []
    for n in range(count):
        channels, size, rank = 16 * (1 + n % 8), 8 + n // 40, 3 if n // 8 % 5 == 4 else 2
        kind = [{}, {"stride": 2}, {"kernel": 1}, {"groups": channels}, {}][n // 8 % 5]
        shape = {"layout": f"N{'DHW'[-rank:]}C", "input": [1, *[size] * rank, channels]}
        usual = {"out_channels": channels, "kernel": 3, "padding": "same"}
        found.append({"name": f"layer{n}", "op": f"conv{rank}d", **shape, **usual, **kind})
    return write_spec(f"{count}.yaml", *found)


def made_up_log(count: int) -> str:
    """TRIALS valid trials and a winner for each of `count` workloads, from this machine."""
    path, rng = Path(f"{count * TRIALS}.jsonl"), random.Random(0)
    with open_pool(Settings(), workers=1) as pool:
        plans = [Plan(w, pool.target, Settings()) for w in load_workloads([Path(layers(count))])]
    sources = plans[0].history.sources.values()
    if path.exists() and next(log.read_lines(path))["source"] in sources:
        return path.name
    path.unlink(missing_ok=True)
    for plan in plans:
        workload, found = plan.workload, {}
        while len(found) < TRIALS:
            name = rng.choice(list(plan.spaces))
            found[Candidate(name, plan.spaces[name].sample(rng))] = None
        head = workload.key, workload.to_json(), 1, 1, plan.target.machine, "warm"
        records, seconds = [], {"build": 0.21, "check": 0.012, "time": 0.018}
        for n, c in enumerate(found):
            ms = rng.uniform(1, 3)
            samples = tuple(round(ms + i / 997, 4) for i in range(10))
            outcome = Outcome("ok", samples, 2e-6, None, seconds, f"{rng.getrandbits(64):016x}")
            source = plan.history.sources[c.template]
            own = c, source, outcome, 1.8e9, n / 7, n == 0, ms, ms
            records.append(Record("trial", *head, *own, generator=source))
        best = min(records, key=lambda record: record.outcome.median_ms)
        records.append(replace(best, kind="best", rivals=tuple(plan.templates)))
        log.append(path, *(record.to_json() for record in records))
    return path.name


def start() -> None:
    for arguments in "--help", "tune --help", "ops", "doctor", f"show {layers(1)}":
        timed(arguments, repeats=3)
    for words in "tunecli ", "tunecli tune --t":
        shell = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        timed("", f"{words}<Tab>", 3, _TUNECLI_COMPLETE="bash_complete", **shell)


def call() -> None:
    """A convolution of one pixel, which is all overhead, the start of its threads included."""
    import torch

    keys = {"op": "conv1d", "layout": "NWC", "input": [1, 1, 16], "out_channels": 16, "kernel": 1}
    rounding = {"name": "round", "op": "round", "input": [16]}
    spec = write_spec("tiny.yaml", {"name": "conv", **keys}, rounding)
    timed(f"export {spec} --out kernels")
    x, kernels = np.ones((1, 1, 16), "float32"), tunecli.load("kernels")
    conv = kernels["conv"].bind(weight=np.ones((1, 16, 16), "float32"))
    for name, kernel, array in ("conv", conv, x), ("round", kernels["round"], x.reshape(16)):
        for library, given in ("NumPy", array), ("torch", torch.from_numpy(array)):
            for text in f"{name}(x)", f"{name}(x, out=y)":
                names = {name: kernel, "x": given, "y": kernel(given)}
                best_s = min(timeit.repeat(text, number=10_000, globals=names))
                print(f"| `{text}`, {library} | {best_s * 100:.1f} µs | |", flush=True)


def files() -> None:
    for count in 100, 1000:
        timed(f"show {layers(count)} --log none.jsonl")
    for count in 10, 100:
        Path("new.jsonl").unlink(missing_ok=True)
        timed(f"tune {layers(count)} --trials 1 --log new.jsonl")
        timed(f"export {layers(count)} --out kernels --log new.jsonl")


def logs() -> None:
    for count in 100, 1000:
        path = made_up_log(count)
        timed(f"tune {count}.yaml --trials {TRIALS} --log {path}")
        timed(f"tune {count}.yaml --trials {TRIALS} --log {path} --only layer7")
        timed(f"report --log {path}")


def volume() -> None:
    for depth in 16, 160:
        keys = {"op": "conv3d", "layout": "NDHWC", "input": [1, 224, 224, depth, 32]}
        keys |= {"out_channels": 32, "kernel": 3, "padding": 1}
        spec = write_spec(f"224x224x{depth}.yaml", keys)
        Path("new.jsonl").unlink(missing_ok=True)
        timed(f"tune {spec} --trials 12 --log new.jsonl")
        lines = map(json.loads, Path("new.jsonl").read_text().splitlines())
        phases = sum((Counter(line.get("seconds", {})) for line in lines), Counter())
        print("| of which", ", ".join(f"{k} {s:.1f} s" for k, s in phases.items()), "| | |")


PARTS = {part.__name__: part for part in (start, call, files, logs, volume)}


@click.command()
@click.option("--only", type=click.Choice(list(PARTS)), multiple=True)
@click.option("--out", type=Path, default="build/scale", show_default=True)
def main(only: tuple[str, ...], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(out)
    for name in only or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main()
