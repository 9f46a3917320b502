"""The profile for this very machine: the user's own, or one that is scaled by a measurement."""

import contextlib
import fcntl
import hashlib
import json
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from tunecli.core.errors import InputError, suggest
from tunecli.core.files import cache_root
from tunecli.core.gpu_profiles import GPU_PROFILE_VARIABLE, GpuProfile
from tunecli.core.machine import Cpu, Target, usable_cores
from tunecli.core.profiles import MEASURED, PROFILE_VARIABLE, CpuProfile
from tunecli.measure.calibration import measure_constants
from tunecli.targets.backend import describe

Profile = TypeVar("Profile", CpuProfile, GpuProfile)

_MOST_DOUBLINGS = 2  # a measurement that is further from the shipped value was disturbed


def describe_with_profile(name: str, threads: int | None) -> Target:
    """Runs in workers."""
    target = describe(name, threads)
    if not isinstance(target, Cpu):
        path = os.environ.get(GPU_PROFILE_VARIABLE)
        return replace(target, profile=read_profile(Path(path), target.profile)) if path else target
    if path := os.environ.get(PROFILE_VARIABLE):
        return replace(target, own_profile=read_profile(Path(path), target.profile))
    # The shipped profiles are those of a Zen 3, and of all CPUs with AVX-512.
    known = target.machine.arch == "znver3" or "avx512f" in target.features
    if known or ":" in name or target.threads > usable_cores():
        return target
    return replace(target, own_profile=scaled(target.profile, measured_once(target)))


def read_profile(path: Path, usual: Profile) -> Profile:
    """A JSON object of constants. Those that it lacks are `usual`."""
    of_gpu = isinstance(usual, GpuProfile)
    place = f"{GPU_PROFILE_VARIABLE if of_gpu else PROFILE_VARIABLE}={path}"
    try:
        given = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{place}: cannot read it as JSON: {error}") from None
    if not isinstance(given, dict):
        raise InputError(f"{place}: expected an object of constants, by name")
    for name, value in given.items():
        if name not in usual._fields:
            raise InputError(f"{place}: unknown constant {name!r}; {suggest(name, usual._fields)}")
        if not _is_valid(name, value) or (of_gpu and not value):
            least = "above 0" if of_gpu or name in MEASURED else "of at least 0"
            raise InputError(f"{place}: {name} is {value!r}; expected a number {least}")
    return usual._replace(**given)


def _is_valid(name: str, value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return 0 < value < math.inf or (value == 0 and name not in MEASURED)


def scaled(usual: CpuProfile, measured: dict[str, float]) -> CpuProfile:
    """Costs change only by powers of two, so that noise seldom changes a default."""

    def factor(name: str) -> float:
        doublings = round(math.log2(measured[name] / getattr(usual, name)))
        return 2.0 ** max(-_MOST_DOUBLINGS, min(_MOST_DOUBLINGS, doublings))

    memory, launch = factor("swept_byte"), factor("empty_launch")
    return usual._replace(
        cycles_per_ms=measured["cycles_per_ms"],  # it scales all estimates alike
        empty_launch=usual.empty_launch * launch,
        launch=usual.launch * launch,
        swept_byte=usual.swept_byte * memory,
        memory_byte=max(usual.l3_byte, usual.memory_byte * memory),
        cold_byte=usual.cold_byte * memory,
    )


def measured_once(cpu: Cpu) -> dict[str, float]:
    """From the cache. While one process measures, the others wait."""
    kind = hashlib.sha256(repr((cpu.machine.model, cpu.machine.arch, cpu.threads)).encode())
    path = cache_root() / f"cpu-{kind.hexdigest()[:16]}.json"
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with path.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            with contextlib.suppress(ValueError, TypeError, KeyError):
                kept = json.load(file)
                if all(_is_valid(name, kept[name]) for name in MEASURED):
                    return dict(kept)
            if measured := measure_constants(cpu):
                file.truncate(0)
                json.dump(measured, file)
                return measured
    # The cores are busy, or a measurement cannot be kept and would differ from run to run.
    return {name: getattr(cpu.profile, name) for name in MEASURED}
