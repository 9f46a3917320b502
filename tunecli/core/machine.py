"""The hardware that kernels are built for, and what this process may use of it."""

import contextlib
import ctypes
import math
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar

from tunecli.core.errors import InputError
from tunecli.core.gpu_profiles import H100, GpuProfile
from tunecli.core.profiles import ZEN3, ZEN5, CpuProfile


@dataclass(frozen=True)
class Machine:
    """A kind of machine, as logs and results name it. Times compare only within one."""

    target: str  # "x86" or "cuda"
    arch: str  # "znver5", "sm_90"
    model: str  # the processor's or GPU's own name
    threads: int
    tvm: str


@dataclass(frozen=True)
class Cpu:
    kind: ClassVar[str] = "x86"

    machine: Machine
    runnable: bool  # false where this machine can only compile for it
    features: frozenset[str]  # LLVM's names of the instruction sets that kernels may use
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    l3_caches: int = 1  # each of `l3_bytes`: a server has one for each socket or group of cores
    cold: bool = False  # for estimates: the caches hold nothing when a call starts
    searching: bool = False  # for templates: many candidates of this kernel will be built
    own_profile: CpuProfile | None = None  # in place of the one that comes with tunecli

    @property
    def threads(self) -> int:
        return self.machine.threads

    @property
    def profile(self) -> CpuProfile:
        """For estimates: what work costs here."""
        return self.own_profile or (ZEN5 if "avx512f" in self.features else ZEN3)

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def registers(self) -> int:
        return 32 if "avx512f" in self.features else 16

    @property
    def beyond_caches_bytes(self) -> int:
        """Streamed through all of a kernel's cores, so much leaves nothing else in their caches."""
        l3_bytes = min(self.threads, self.l3_caches) * self.l3_bytes
        return 2 * (l3_bytes + self.threads * self.l2_bytes)


@dataclass(frozen=True)
class Gpu:
    kind: ClassVar[str] = "cuda"

    machine: Machine
    runnable: bool
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    l2_bytes: int
    cold: bool = False
    profile: GpuProfile = H100  # for estimates: what work costs here

    @property
    def capability(self) -> int:
        """90 for sm_90."""
        return int(self.machine.arch.removeprefix("sm_"))


Target = Cpu | Gpu

# The instruction sets that kernels may use: LLVM's name for each, and Linux's.
X86_FEATURES = {
    **{name: name for name in "ssse3 popcnt movbe avx avx2 fma f16c bmi2 gfni".split()},
    **{f"avx512{name}": f"avx512{name}" for name in "f cd bw dq vl ifma vbmi".split()},
    **{f"avx512{name}": f"avx512_{name}" for name in "vnni bf16 vbmi2 bitalg vpopcntdq".split()},
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "prfchw": "3dnowprefetch",
    "avxvnni": "avx_vnni",
}

# With these, OpenMP pins threads to CPUs.
BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def require_platform(kind: str | None = None) -> None:
    """Refuse a system on which no kernel can be built or run, or none for this kind of target."""
    if sys.platform != "linux" or not hasattr(os, "sched_getaffinity"):
        raise InputError(
            f"tunecli builds and runs kernels on x86-64 Linux, and this is {platform.system()}: "
            "use a Linux machine, a container or WSL"
        )
    if kind == "x86" and platform.machine() != "x86_64":
        raise InputError(f"the x86 target needs x86-64 Linux, and this is {platform.machine()}")


def cpu_info(field: str) -> str:
    """A field of /proc/cpuinfo, such as "model name" or "flags"."""
    with Path("/proc/cpuinfo").open() as lines:
        pairs = (line.partition(":") for line in lines)
        return next((value.strip() for key, _, value in pairs if key.strip() == field), "")


def host_features() -> frozenset[str]:
    flags = set(cpu_info("flags").split())
    return frozenset(name for name, flag in X86_FEATURES.items() if flag in flags)


def cache_bytes(level: int) -> int:
    """One core's data cache at this level; a common size where the kernel does not tell."""
    for index in (_CPUS / f"cpu{min(os.sched_getaffinity(0))}" / "cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            found, kind, size = ((index / f).read_text().strip() for f in ("level", "type", "size"))
            if int(found) == level and kind != "Instruction":
                return int(size.removesuffix("K")) << 10
    return {1: 32 << 10, 2: 512 << 10, 3: 16 << 20}[level]


def l3_caches() -> int:
    """How many last-level caches the allowed CPUs have between them."""
    lists = (_CPUS / f"cpu{cpu}" / "cache" / "index3" / "shared_cpu_list" for cpu in allowed_cpus())
    return len({sharers.read_text() for sharers in lists if sharers.exists()}) or 1


def _cgroup_values(controller: str, *names: str) -> list[list[str]]:
    """The words of these files in each control group that holds this process, v1 or v2."""
    found = []
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            root, inner = _CGROUPS / controllers, Path(group.lstrip("/"))
            for folder in (inner, *inner.parents):
                files = [root / folder / name for name in names]
                if words := [w for f in files if f.is_file() for w in f.read_text().split()]:
                    found.append(words)
    return found


@cache
def _siblings(cpu: int) -> str:
    siblings = _CPUS / f"cpu{cpu}" / "topology" / "thread_siblings_list"
    return siblings.read_text() if siblings.exists() else str(cpu)


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """Meanwhile this thread has all the process's CPUs, and so has a process that it starts.

    Told to bind, an OpenMP runtime pins the thread that loads it, as importing torch or xgboost
    does. The CPUs that the thread had before are then that runtime's places.
    """
    if not any(name in os.environ for name in BINDING_VARIABLES):
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, own | _openmp_places())  # Linux drops those that we may not have
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def allowed_cpus() -> set[int]:
    """The logical CPUs that this process may run on: this thread's and the main thread's."""
    with unpinned():
        return os.sched_getaffinity(0) | os.sched_getaffinity(os.getpid())


def _openmp_places() -> set[int]:
    """The CPUs in the places of all OpenMP runtimes that are loaded."""
    cpus: set[int] = set()
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    for path in set(re.findall(r"/.*/lib[gi]?omp[^/\n]*\.so[.\d]*$", maps, re.MULTILINE)):
        with contextlib.suppress(OSError, AttributeError):
            openmp = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for place in range(openmp.omp_get_num_places()):
                found = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, found)
                cpus.update(found)
    return cpus


def physical_cores() -> list[list[int]]:
    """The allowed CPUs, grouped by core."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(allowed_cpus()):
        cores.setdefault(_siblings(cpu), []).append(cpu)
    return list(cores.values())


def usable_cpus() -> int:
    """Logical CPUs that this process may keep busy, after `taskset` and container quotas."""
    quotas = _cgroup_values("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, min([len(allowed_cpus()), *limits]))


def usable_cores() -> int:
    """The same, in physical cores."""
    return min(len(physical_cores()), usable_cpus())


def usable_memory_bytes() -> int:
    """Physical memory, or a container's limit where that is less."""
    physical = math.prod(map(os.sysconf, ("SC_PAGE_SIZE", "SC_PHYS_PAGES")))
    limits = _cgroup_values("memory", "memory.max", "memory.limit_in_bytes")
    return min([physical, *(int(words[0]) for words in limits if words[0].isdigit())])


def c_compiler() -> str | None:
    return next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
