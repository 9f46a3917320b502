"""How good the search is: on recorded spaces over many seeds, and live on other workloads.

python benchmarks/search.py record      about a minute for each of RECORDED
python benchmarks/search.py replay
python benchmarks/search.py live        about two minutes for each of LIVE
    python benchmarks/search.py best LOG OTHER_LOG...
"""

import json
import random
import statistics
import subprocess
import sys
from pathlib import Path

import click

from tunecli.core.records import Candidate
from tunecli.core.settings import Settings
from tunecli.measure.local import open_pool
from tunecli.measure.pool import Measurer
from tunecli.spec.workloads import load_workloads, select
from tunecli.tuning.plan import Plan, make_plans
from tunecli.tuning.search.strategies import RandomSearch

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from recordings import SEARCHES, guided, replay, spaces_of  # noqa: E402

SPECS = ROOT / "workloads/scoreboard.yaml", ROOT / "benchmarks/other_layers.yaml"
RECORDED = (
    "dense3d.r3d18_layer2",
    "dense.resnet_256",
    "stem.resnet",
    "transposed.dcgan_128to64",
    "pointwise.mobilenetv2_144to24",
)
LIVE = (
    "dense3d.unet3d_32",
    "dense.resnet_256_batch8",
    "strided.resnet_256to512",
    "transposed.dcgan_64to3",
    "pointwise.bert_dense",
    "chain.mobilenet_v2_64",
)
PART = 200  # configs each: drawn uniformly, drawn near the default, and chosen by a long search
NEAR = 1.3  # times the default's estimate
MARKS = 10, 20, 40, 160

out_option = click.option("--out", type=Path, default="build/search", show_default=True)
only_option = click.option("--only", multiple=True, help="These workloads instead.")


def row(*cells: object) -> None:
    click.echo("| " + " | ".join(map(str, cells)) + " |")


@click.group(help=__doc__)
def main() -> None:
    pass


def near_default(plan: Plan, starts: list[Candidate], rng: random.Random) -> Candidate:
    """The end of a short random walk among the configs with a good estimate."""
    start = rng.choice(starts)
    space, config = plan.spaces[start.template], start.config
    limit_ms = NEAR * space.estimate_ms(config)
    for _ in range(rng.randint(1, 6)):
        config = rng.choice(
            [c for c in space.neighbours(config) if space.estimate_ms(c) < limit_ms]
        )
    return Candidate(start.template, config)


def recording_of(plan: Plan, pool: Measurer) -> dict[str, list[dict]]:
    spaces = {name: s for name, s in plan.spaces.items() if not plan.templates[name].fallback}
    defaults, rng = [c for c in plan.defaults if c.template in spaces], random.Random(0)
    close = [c for c in defaults if plan.estimate_ms(c) < NEAR * plan.estimate_ms(defaults[0])]
    drawn = RandomSearch(spaces, 0).propose(PART)
    search, times = guided(spaces, 1000), {}

    def measure(candidates: list[Candidate]) -> None:
        for candidate in candidates:
            if candidate in times:
                search.observe(candidate, times[candidate])
        new = [candidate for candidate in dict.fromkeys(candidates) if candidate not in times]
        for at in range(0, len(new), 8):
            # Equal code is timed again, since a replay must know every config's time.
            for candidate, outcome in pool.measure(plan.job, new[at : at + 8], known_code=Never()):
                times[candidate] = outcome.median_ms
                search.observe(candidate, outcome.median_ms)

    sampled = drawn + [near_default(plan, close, rng) for _ in range(PART)]
    measure(defaults + rng.sample(sampled, len(sampled)))  # mixed, so that drift favours neither
    while len(times) < 3 * PART and (batch := search.propose(8)):
        measure(batch)
    recording = {name: [] for name in spaces}
    for c, time_ms in times.items():
        derived = rounded(spaces[c.template].derived(c.config))
        entry = {"config": c.config, "derived": derived, "ms": time_ms, "drawn": c in drawn}
        recording[c.template].append(entry)
    return recording


def rounded(derived: dict[str, float]) -> dict[str, float]:
    return {k: int(v) if v == int(v) else float(f"{v:.4g}") for k, v in derived.items()}


class Never(set):
    def __contains__(self, code: object) -> bool:
        return False


@main.command()
@out_option
@only_option
def record(out: Path, only: tuple[str, ...]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with open_pool(Settings()) as pool:
        for workload in select(load_workloads(SPECS), only or RECORDED):
            recording = recording_of(Plan(workload, pool.target, Settings()), pool)
            (out / f"{workload.name}.json").write_text(json.dumps(recording))


@main.command("replay")
@out_option
@click.option("--seeds", default=30, show_default=True)
def replay_all(out: Path, seeds: int) -> None:
    """The best time found over the best recorded: a geometric mean over spaces and seeds."""
    recordings = [json.loads(path.read_text()) for path in sorted(out.glob("*.json"))]
    row("Search", *(f"{mark} trials" for mark in MARKS))
    row("---", *["---:"] * len(MARKS))
    for name, (make, analytic, trials) in SEARCHES.items():
        curves = []
        for recording in recordings:
            best_ms = min(r["ms"] for rows in recording.values() for r in rows if r["ms"])
            spaces = spaces_of(recording, analytic)
            for seed in range(seeds):
                curves.append([ms / best_ms for ms in replay(spaces, make, trials, seed)])
        means = [statistics.geometric_mean(column) for column in zip(*curves, strict=True)]
        row(name, *(f"{means[mark - 1]:.3f}" if mark <= trials else "" for mark in MARKS))


@main.command()
@out_option
@only_option
@click.option("--seeds", default=3, show_default=True)
def live(out: Path, only: tuple[str, ...], seeds: int) -> None:
    """Real runs of `tunecli tune`, whose winners are then timed in turns with the default."""
    row("Workload", "Default", "`random`, 160 trials", "`xgb`, 40 trials", "`random` / `xgb`")
    row("---", *["---:"] * 4)
    for workload in select(load_workloads(SPECS), only or LIVE):
        logs: dict[str, list[Path]] = {"random": [], "xgb": []}
        for seed in range(seeds):
            for search, own in logs.items():
                own.append(out / f"{search}-{seed}.jsonl")
                flags = "--search", search, "--trials", SEARCHES[search][2], "--seed", seed
                command = "tune", *SPECS, "--only", workload.name, "--log", own[-1], *flags
                tunecli = [sys.executable, "-m", "tunecli", *map(str, command)]
                subprocess.run(tunecli, stdout=sys.stderr, check=True)
        with open_pool(Settings()) as pool:
            plans = {
                search: [make_plans([workload], pool.target, Settings(log=log))[0] for log in own]
                for search, own in logs.items()
            }
            first = plans["xgb"][0]
            groups = [
                [first.defaults[0]],
                *([p.choices()[0] for p in own] for own in plans.values()),
            ]
            times = in_turns(pool, first, [c for group in groups for c in group])
        means = [statistics.geometric_mean(map(times.get, group)) for group in groups]
        row(workload.name, *(f"{ms:.3g}" for ms in means), f"{means[1] / means[2]:.2f}")


@main.command()
@only_option
@click.argument("log", type=Path)
@click.argument("others", type=Path, nargs=-1, required=True)
def best(only: tuple[str, ...], log: Path, others: tuple[Path, ...]) -> None:
    """The scoreboard's defaults and LOG's winners, over the best of those and OTHERS'."""
    workloads, ratios = select(load_workloads(SPECS[:1]), only), []
    row("Workload", "Default", "Tuned")
    row("---", "---:", "---:")
    with open_pool(Settings()) as pool:
        by_log = [make_plans(workloads, pool.target, Settings(log=p)) for p in (log, *others)]
        for plan, *rivals in zip(*by_log, strict=True):
            ours = [plan.defaults[0], plan.choices()[0]]
            times = in_turns(pool, plan, ours + [rival.choices()[0] for rival in rivals])
            ratios.append([times[candidate] / min(times.values()) for candidate in ours])
            row(plan.workload.name, *(f"{ratio:.3f}" for ratio in ratios[-1]))
    row(
        "All", *(f"{statistics.geometric_mean(column):.3f}" for column in zip(*ratios, strict=True))
    )


def in_turns(pool: Measurer, plan: Plan, candidates: list[Candidate]) -> dict[Candidate, float]:
    races = [pool.race(plan.job, list(dict.fromkeys(candidates)))[0] for _ in range(5)]
    return {c: statistics.median(race[c].median_ms for race in races) for c in candidates}


if __name__ == "__main__":
    main()
