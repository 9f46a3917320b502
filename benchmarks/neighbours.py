"""How much longer exported kernels take while other processes keep half the cores busy.

    tunecli export workloads/models/mobilenet_v2.yaml --out build/mobilenet
    python benchmarks/neighbours.py build/mobilenet --only stem --only head

Prints a Markdown table of mean times, since a median would hide the calls that stall. The last row
calls all the folder's kernels one after another.
"""

import contextlib
import fnmatch
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import tunecli
from tunecli.core.machine import usable_cores


@contextlib.contextmanager
def neighbours(count: int) -> Iterator[None]:
    command = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
    try:
        for process in processes:
            assert process.stdout and process.stdout.readline()
        yield
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def prepared(kernel: Any, as_tensor: Callable[[np.ndarray], Any]) -> Callable[[], Any]:
    rng, signature = np.random.default_rng(0), kernel.signature
    given = {t.name: as_tensor(rng.normal(size=t.shape).astype(t.dtype)) for t in signature.inputs}
    bound = kernel.bind(**{t.name: given[t.name] for t in signature.constants})
    inputs = [given[t.name] for t in signature.variables]
    return partial(bound, *inputs, out=bound(*inputs))


def mean_ms(calls: list[Callable[[], Any]], seconds: float) -> float:
    started, rounds = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        for call in calls:
            call()
        rounds += 1
    return elapsed * 1e3 / rounds


@click.command()
@click.argument("folder", type=Path)
@click.option("--only", multiple=True, help="The kernels that get a row of their own.")
@click.option("--seconds", default=0.5, show_default=True, help="For each timing.")
@click.option("--turns", default=3, show_default=True, help="Of timing alone, then beside them.")
@click.option("--torch", "with_torch", is_flag=True, help="Pass torch's tensors.")
def main(folder: Path, only: tuple[str, ...], seconds: float, turns: int, with_torch: bool) -> None:
    as_tensor = np.asarray
    if with_torch:
        from torch import from_numpy as as_tensor
    calls = {name: prepared(kernel, as_tensor) for name, kernel in tunecli.load(folder).items()}
    chosen = [name for pattern in only or ["*"] for name in fnmatch.filter(calls, pattern)]
    rows = {name: [calls[name]] for name in chosen} | {f"all {len(calls)}": [*calls.values()]}
    click.echo("| Kernel | Alone, ms | With neighbours, ms | Ratio |\n| --- | ---: | ---: | ---: |")
    for name, row in rows.items():
        alone = beside = 0.0
        for _ in range(turns):
            alone += mean_ms(row, seconds) / turns
            with neighbours(max(1, usable_cores() // 2)):
                beside += mean_ms(row, seconds) / turns
        click.echo(f"| {name} | {alone:.3g} | {beside:.3g} | {beside / alone:.2f} |")


if __name__ == "__main__":
    main()
