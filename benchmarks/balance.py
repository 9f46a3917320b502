"""How evenly each default kernel would keep many cores busy, by calculation. Nothing is timed.

    python benchmarks/balance.py workloads/scoreboard.yaml

It takes the pieces that a kernel's main loop really has for so many threads, and plays through how
the threads claim them. A piece takes time in proportion to its items. Memory, launches and work
that a cut repeats are left out. 100% means that all cores finish together.
"""

import heapq
import itertools
import statistics
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click

from tunecli.core.machine import Cpu
from tunecli.core.records import HEADROOM
from tunecli.ops.workload import Workload
from tunecli.spec.workloads import load_workloads
from tunecli.targets.backend import describe
from tunecli.templates import templates
from tunecli.templates.x86.emit.frame import Function
from tunecli.templates.x86.emit.pieces import PieceGrid, Side, pieces_per_home
from tunecli.templates.x86.winograd.guarded import Guard

# Each core's speed. Efficiency cores, or cores that a neighbour shares, run at about half.
MACHINES = {
    "16 cores": [1.0] * 16,
    "64 cores": [1.0] * 64,
    "8 fast, 8 slow": [1.0] * 8 + [0.5] * 8,
    "48 fast, 16 slow": [1.0] * 48 + [0.5] * 16,
}


def sizes(side: Side, homes: int, pieces: int = 1) -> list[int]:
    starts = [side.start(piece, homes, pieces) for piece in range(homes * pieces + 1)]
    return [end - start for start, end in itertools.pairwise(starts)]


def grid_pieces(grid: PieceGrid, threads: int) -> list[int]:
    cuts = grid.cuts(threads)
    pixels = sizes(grid.pixels, cuts.pixel_homes, cuts.pixel_pieces)
    channels = sizes(grid.channels, cuts.channel_homes, cuts.channel_pieces)
    return [
        pixels[down * cuts.pixel_pieces + pixel] * channels[across * cuts.channel_pieces + channel]
        for down, across, pixel, channel in itertools.product(*map(range, cuts))
    ]


def main_loop(workload: Workload, cpu: Cpu) -> tuple[str, list[int]]:
    """The template of the least estimate, and the pieces of its loop with the most work."""
    op, options = workload.op, []
    for name, template in templates("x86").items():
        if not template.fallback and not template.declines(op, cpu):
            space = template.space(op, cpu, HEADROOM * op.default_tolerance())
            options.append((space.estimate_ms(space.default), name, space.default))
    _, name, config = min(options)
    loops: list[tuple[float, list[int]]] = []
    announced: list[float] = []  # the cycles of a loop whose items are yet to come

    def parallel_grid(f: Function, grid: PieceGrid, real: Any = Function.parallel_grid) -> Any:
        loops.append((grid.cycles, grid_pieces(grid, cpu.threads)))
        return real(f, grid)

    def pieces_for(f: Function, cycles: float, real: Any = Function.pieces_for) -> Any:
        announced.append(cycles)
        return real(f, cycles)

    def share(f: Function, count: int, real: Any = Function.share) -> Any:
        if announced:
            cycles = announced.pop()
            pieces = cpu.threads * pieces_per_home(cycles, cpu.threads)
            loops.append((cycles, sizes(Side(count), pieces)))
        return real(f, count)

    with (
        patch.multiple(Function, parallel_grid=parallel_grid, pieces_for=pieces_for, share=share),
        patch.object(Guard, "around", return_value=nullcontext()),  # its largest loop seldom runs
    ):
        templates("x86")[name].build(op, cpu, config)
    return name, max(loops)[1]


def balance(pieces: Sequence[int], speeds: Sequence[float]) -> float:
    """The time if the work could be divided at will, over the time that the last core needs."""
    threads, ended = len(speeds), 0.0
    bounds = [home * len(pieces) // threads for home in range(threads + 1)]
    homes = [list(pieces[start:end]) for start, end in itertools.pairwise(bounds)]
    free = [(0.0, thread) for thread in range(threads)]
    while any(homes):
        now, thread = heapq.heappop(free)
        nearest = next(home for home in homes[thread:] + homes[:thread] if home)
        now += nearest.pop(0 if homes[thread] else -1) / speeds[thread]
        ended = max(ended, now)
        heapq.heappush(free, (now, thread))
    return sum(pieces) / sum(speeds) / ended


@click.command()
@click.argument("spec", type=Path)
@click.option("--target", default="x86", show_default=True)
def main(spec: Path, target: str) -> None:
    cpus = {len(speeds): describe(target, len(speeds)) for speeds in MACHINES.values()}
    click.echo(f"| Workload | Template | {' | '.join(MACHINES)} |\n| --- | --- |{' ---: |' * 4}")
    rows = []
    for workload in load_workloads([spec]):
        loops = {threads: main_loop(workload, cpu) for threads, cpu in cpus.items()}
        rows.append([balance(loops[len(speeds)][1], speeds) for speeds in MACHINES.values()])
        names = ", ".join(dict.fromkeys(name for name, _ in loops.values()))
        click.echo(f"| {workload.name} | {names} | {' | '.join(f'{x:.0%}' for x in rows[-1])} |")
    for label, summary in ("Mean", statistics.mean), ("Worst", min):
        cells = (f"{summary(column):.0%}" for column in zip(*rows, strict=True))
        click.echo(f"| **{label}** | | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
