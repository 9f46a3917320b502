"""Time many plausible configs of each layer in turns, for `costs.py` to fit and replay.

python benchmarks/costs_record.py build benchmarks/network_layers.yaml
python benchmarks/costs_record.py time      adds to build/costs/log.jsonl

Building needs no idle machine. Both commands resume, and outputs are not checked.
"""

import itertools
import json
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np
from costs_fit import wrong

from tunecli.core import log
from tunecli.core.machine import Cpu
from tunecli.core.records import Cache, Candidate, Outcome, Record
from tunecli.core.settings import Settings
from tunecli.core.tensors import Signature
from tunecli.measure import trial
from tunecli.ops.workload import Workload
from tunecli.runtime.arrays import Slot
from tunecli.runtime.kernel import Kernel
from tunecli.runtime.modules import open_x86_module
from tunecli.spec.workloads import load_workloads, select, workload_from
from tunecli.targets import x86
from tunecli.tuning.plan import Plan
from tunecli.tuning.refitting import PRICED
from tunecli.tuning.search.strategies import RandomSearch

_CLOSE = 1.3  # times the lowest estimate, within which a template is worth recording
_NEAR = 1.12  # times the estimate at its start, within which a walk stays
_TURNS = {"cold": 15, "warm": 5}  # fewer, where one config takes longer than `_CONFIG_MS`
_LEAST_TURNS, _CONFIG_MS = 3, {"cold": 120, "warm": 20}
_RETIMED = 6  # of the fastest earlier configs, which tie a later round's times to theirs

folder_option = click.option("--folder", type=Path, default="build/costs", show_default=True)


@click.group(help=__doc__)
def main() -> None:
    pass


def plausible(workload: Workload, cpu: Cpu, rng: random.Random) -> Iterator[Candidate]:
    """The defaults. Then, in turn: those of other profiles, other tiles, and configs near these."""

    def plan_with(profile: Any, cache: str = "cold") -> Plan:
        settings = Settings(cache=cache, templates=PRICED)
        return Plan(workload, replace(cpu, own_profile=profile), settings)

    def score(candidate: Candidate) -> float:
        return plan.spaces[candidate.template].score(candidate.config)

    def near(start: Candidate) -> Candidate:
        space, config = plan.spaces[start.template], start.config
        for _ in range(rng.randint(1, 4)):
            # By knobs first, or the couples with their many values would take all the moves.
            moves = defaultdict(list)
            for other in space.neighbours(config):
                moves[frozenset(k for k in other if other[k] != config[k])].append(other)
            others = rng.choice(list(moves.values()))
            close = [c for c in others if space.score(c) < _NEAR * score(start)]
            config = rng.choice(close or [config])
        return Candidate(start.template, config)

    plan = plan_with(cpu.profile)
    limit = _CLOSE * score(plan.defaults[0])
    starts = [c for c in plan.defaults if score(c) < limit]
    yield from [*starts, plan_with(cpu.profile, "warm").defaults[0]]
    champions = [
        Candidate(start.template, config)
        for start in starts
        for config in plan.spaces[start.template].champions(8)
    ]
    champions = sorted((c for c in champions if score(c) < limit), key=score, reverse=True)
    for turn in itertools.count():
        if turn % 3 == 0:
            found = plan_with(wrong(cpu.profile, rng.randrange(1 << 30))).defaults[0]
        else:
            found = champions.pop() if champions else near(rng.choice(starts))
        yield found
        starts += [found] if score(found) < limit else []
        # The lowest estimates are the likeliest starts.
        yield from (near(min(rng.choices(starts, k=3), key=score)) for _ in range(2))


def lines_of(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def candidate_of(line: dict[str, Any]) -> Candidate:
    return Candidate(line["template"], line["config"])


def build_one(workload: Workload, cpu: Cpu, candidate: Candidate, folder: Path) -> None:
    program = trial.program(trial.Job(workload.op, workload.key, 0, cpu), candidate)
    file = f"{time.time_ns()}.so"
    x86.link(x86.lower(program, cpu), folder / file)
    line = {"template": candidate.template, "config": candidate.config, "file": file}
    line |= {"workload": workload.to_json(), "signature": program.signature.to_json()}
    with (folder / f"{workload.key}.jsonl").open("a") as index:
        index.write(json.dumps(line) + "\n")


@main.command()
@click.argument("spec", type=Path)
@click.option("--only", multiple=True, help="Only the workloads that match.")
@click.option("--configs", default=40, show_default=True, help="Of each workload, in all.")
@folder_option
def build(spec: Path, only: tuple[str, ...], configs: int, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    cpu = x86.backend.describe(None, None)
    for workload in select(load_workloads([spec]), only):
        built = set(map(candidate_of, lines_of(folder / f"{workload.key}.jsonl")))
        plan = Plan(workload, cpu, Settings(templates=PRICED))
        offered = itertools.chain(
            itertools.islice(plausible(workload, cpu, random.Random(len(built))), 5 * configs),
            RandomSearch(plan.spaces, 0).propose(configs),  # where too few are plausible
        )

        def effect(c: Candidate) -> Any:
            """A knob may be capped by a size, and its larger values then give the same code."""
            derived = plan.spaces[c.template].derived(c.config)  # noqa: B023
            return c.template, *(derived.get(knob, value) for knob, value in c.config.items())

        effects = set(map(effect, built))
        for candidate in offered:
            if len(effects) >= configs:
                break
            if effect(candidate) not in effects:
                build_one(workload, cpu, candidate, folder)
                effects.add(effect(candidate))
        click.echo(f"{workload.name}: {len(effects)} configs")


def calls_of(lines: list[dict[str, Any]], cpu: Cpu, folder: Path) -> list[Callable[[], Any]]:
    """All on the same tensors."""
    op = workload_from(lines[0]["workload"]).op
    drawn = op.test_inputs(np.random.default_rng(0), signed=True)
    inputs = {name: trial._placed(array) for name, array in drawn.items()}
    out = Slot(op.outputs()[0]).empty(None)

    def call_of(line: dict[str, Any]) -> Callable[[], Any]:
        signature = Signature.from_json(line["signature"])
        kernel = Kernel(open_x86_module(folder / line["file"]), signature, cpu.threads)
        bound = kernel.bind(**{t.name: inputs[t.name] for t in signature.constants})
        variables = [inputs[t.name] for t in signature.variables]
        return lambda: bound(*variables, out=out)

    return list(map(call_of, lines))


def timed_in_turns(calls: list[Callable[[], Any]], cpu: Cpu, cache: Cache) -> list[list[float]]:
    """Each call's samples. The modes are not mixed: a sweep spares lines that were used again."""
    samples: list[list[float]] = [[] for _ in calls]
    end = time.monotonic() + _CONFIG_MS[cache] * len(calls) / 1e3
    for turn in range(_TURNS[cache]):
        if turn >= _LEAST_TURNS and time.monotonic() > end:
            break
        for at in random.sample(range(len(calls)), len(calls)):
            time_ms = x86.backend.time_ms(calls[at], 1, cache, cpu)
            for _ in range((1 if time_ms > 2 else 4) if cache == "warm" else 0):
                time_ms = x86.backend.time_ms(calls[at], 1, cache, cpu)
            samples[at].append(float(f"{time_ms:.4g}"))
    return samples


@main.command("time")
@click.option("--seconds", default=float("inf"), help="Start no workload after so long.")
@folder_option
def time_built(seconds: float, folder: Path) -> None:
    """The configs that were built since the last time."""
    end, cpu = time.monotonic() + seconds, x86.backend.describe(None, None)
    earlier: dict[str, dict[Candidate, float]] = defaultdict(dict)
    for line in lines_of(folder / "log.jsonl"):
        if line["cache"] == "cold":
            earlier[line["key"]][candidate_of(line)] = min(line["samples_ms"])
    for index in sorted(folder.glob("?" * 16 + ".jsonl")):
        lines, known = lines_of(index), earlier[index.stem]
        if all(candidate_of(line) in known for line in lines):
            continue
        if time.monotonic() > end:
            raise click.ClickException("time is up; run it again for the other workloads")
        slower = sorted(known, key=known.__getitem__)[_RETIMED:]
        lines = [line for line in lines if candidate_of(line) not in slower]
        workload, now = workload_from(lines[0]["workload"]), round(time.time(), 3)
        facts = workload.key, workload.to_json(), workload.op.flops(), workload.op.moved_bytes()
        calls = calls_of(lines, cpu, folder)
        for cache in "warm", "cold":
            for line, own in zip(lines, timed_in_turns(calls, cpu, cache), strict=True):
                outcome = Outcome("ok", tuple(own), packed_bytes=line["signature"]["packed_bytes"])
                round_name = f"round {len(known)}"
                own_facts = cache, candidate_of(line), round_name, outcome, now, 0
                record = Record("trial", *facts, cpu.machine, *own_facts)
                log.append(folder / "log.jsonl", record.to_json())
        click.echo(f"{workload.name}: {len(lines)} configs")


if __name__ == "__main__":
    main()
