"""Fit a CPU's profile to a log, and see what XGBoost is worth where a profile is wrong.

tunecli tune benchmarks/network_layers.yaml --trials 30 --log mine.jsonl
tunecli tune benchmarks/network_layers.yaml --trials 30 --log mine.jsonl --cache cold
python benchmarks/costs.py fit mine.jsonl --out mine.json
export TUNECLI_PROFILE=$PWD/mine.json
"""

import itertools
import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import click
from costs_fit import contests_of, fit, read_trials, regrets, wrong

from tunecli.core.machine import Cpu
from tunecli.core.profiles import MEASURED, ZEN3, ZEN5, CpuProfile
from tunecli.measure.calibration import measure_constants
from tunecli.targets.backend import describe
from tunecli.tuning.refitting import Contest

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))
from recordings import SEARCHES, guessed, recording_of, replay, spaces_of  # noqa: E402

ZEN3_LOG = HERE / "zen3.jsonl.gz"
# Scaling one of these is the same as scaling others, or the layers say too little about it.
UNFITTED = *MEASURED, "launch", "l2_byte", "direct_copy", "direct_images", "winograd_transform"
UNFITTED += ("cold_byte",)  # it also prices the memory that packed weights take
WIDE, TAUGHT = 90, 12  # configs in a space that is worth searching; layers that are tuned first


@cache
def zen3() -> Cpu:
    """The CPU of ZEN3_LOG."""
    return replace(describe("x86:znver3", 2), l1_bytes=2**15, l2_bytes=2**19, l3_bytes=2**25)


def misled(seed: int) -> Cpu:
    return replace(zen3(), own_profile=wrong(ZEN3, seed))


def is_dense(contest: Contest) -> bool:
    """A layer with its channels last and no groups: what most of a network's time goes to."""
    keys = contest.workload.op.spelled_out()
    return keys["groups"] == 1 and keys["layout"].endswith("C")


def summary(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.3f} (worst {max(ratios):.2f})"


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("fit")
@click.argument("log", type=click.Path(exists=True, path_type=Path), default=ZEN3_LOG)
@click.option("--out", type=Path, help="Write the profile here.")
@click.option("--hold-out", is_flag=True, help="Workloads named held.* are only judged.")
def fit_profile(log: Path, out: Path | None, hold_out: bool) -> None:
    """To LOG, which is from this machine. Without one, the shipped ZEN3's fit, held out."""
    if not (records := read_trials(log)):
        raise click.ClickException(f"{log} holds no timed trial of a convolution on x86")
    if log == ZEN3_LOG:
        cpu, measured = zen3(), {name: getattr(ZEN3, name) for name in MEASURED}
    else:
        cpu = describe("x86", records[-1].machine.threads)
        if not (records := [record for record in records if record.machine == cpu.machine]):
            raise click.ClickException(f"{log} is from another kind of machine")
        if not (measured := measure_constants(cpu)):
            raise click.ClickException("other programs keep the cores busy; try again later")
    contests = contests_of(records)
    held = [
        c for c in contests if (hold_out or log == ZEN3_LOG) and c.workload.name.startswith("held.")
    ]
    own = [contest for contest in contests if contest not in held]
    # Narrower vectors move fewer bytes in a cycle.
    caches = {"l2_byte": ZEN5.l2_byte * 64 / cpu.vector_bytes}
    profile, need = fit(own, cpu, ZEN5._replace(**measured, **caches), UNFITTED)
    changed = {k: value for k, value in profile._asdict().items() if value != getattr(ZEN5, k)}
    for name, value in changed.items():
        click.echo(f"{name}={value:.3g}," + (f"  # need {need[name]:.1f}%" if name in need else ""))
    click.echo(f"Terms that stay 0: {[k for k, v in profile._asdict().items() if not v]}")
    for label, some in ("Fitted to", own), ("Held out", held):
        for mode, ratios in regrets(some, cpu, profile).items():
            click.echo(f"{label}, {mode}: the default over the best {summary(ratios)}")
    if out:
        out.write_text(json.dumps(profile._asdict(), indent=2) + "\n")


def searched(wide: Sequence[Contest], profile: CpuProfile, search: str, seed: int) -> list[float]:
    """For each space, the best of 40 trials over the best recorded."""
    make, _, trials = SEARCHES[search]
    return [
        replay(spaces_of(recording_of(each, zen3(), profile)), make, trials, seed)[-1]
        / min(each.times_ms.values())
        for each in wide
    ]


@main.command("wrong")
@click.option("--seeds", default=8, show_default=True, help="So many wrong profiles.")
def with_wrong_profiles(seeds: int) -> None:
    """Replay the Zen 3's recorded times, with each constant off by a factor of two to four."""
    contests = [c for c in contests_of(read_trials(ZEN3_LOG)) if c.cold]
    wide = [contest for contest in contests if len(contest.times_ms) >= WIDE]
    for each, search in itertools.product(wide, ["xgb", "xgb without XGBoost"]):
        ratios = [r for n in range(seeds) for r in searched([each], wrong(ZEN3, n), search, n)]
        click.echo(f"{each.workload.name}, 40 trials of {search}: {summary(ratios)}")
    dense = list(filter(is_dense, contests))
    for case, layers, cpu_of in (
        ("Dense layers, wrong profile", dense, misled),
        ("All layers, wrong profile", contests, misled),
        ("All layers, shipped profile", contests, lambda _: zen3()),
    ):
        rows = [row for n in range(seeds) for row in guessed(layers, cpu_of(n), TAUGHT, n)]
        labels = "as it is", "refitted", "refitted, and with XGBoost"
        for label, ratios in zip(labels, zip(*rows, strict=True), strict=True):
            click.echo(f"{case} {label}: {summary(ratios)} for {len(layers) - TAUGHT} defaults")


if __name__ == "__main__":
    main()
