"""What this machine can do, found by trying."""

import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from tunecli.core.errors import InputError
from tunecli.core.machine import Cpu, c_compiler, usable_memory_bytes
from tunecli.core.settings import Settings
from tunecli.measure.local import open_pool
from tunecli.measure.worker import WorkerBug, WorkerLost
from tunecli.spec.workloads import workload_from
from tunecli.tuning.plan import Plan

_SAMPLE = {
    "op": "conv2d",
    "layout": "NHWC",
    "input": [1, 8, 8, 16],
    "out_channels": 16,
    "kernel": 3,
}
_EXTRAS = {
    "torch": "peers",
    "onnxruntime": "peers",
    "openvino": "peers",
    "ncnn": "peers",
    "onnx": "onnx",
    "distributed": "cluster",
}


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    detail: str
    needed: bool = False  # for tuning on x86


def examine() -> list[Finding]:
    compiler = c_compiler()
    pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    huge = pages.exists() and "[never]" not in pages.read_text()
    return [
        Finding("python", True, platform.python_version()),
        Finding("memory", True, f"{usable_memory_bytes() / 2**30:.1f} GiB"),
        _target("x86"),
        _target("cuda"),
        Finding("C compiler", bool(compiler), compiler or "only export needs one: install gcc"),
        Finding("huge pages", huge, "transparent" if huge else "off: large kernels run slower"),
        *(_package(name, extra) for name, extra in _EXTRAS.items()),
    ]


def _target(kind: str) -> Finding:
    """Build and check one small convolution."""
    settings, needed = Settings(target=kind), kind == "x86"
    try:
        with open_pool(settings, workers=1) as pool:
            plan = Plan(workload_from(_SAMPLE), target := pool.target, settings)
            ((_, outcome),) = pool.measure(plan.job, plan.defaults[:1], timed=False)
    except (InputError, WorkerBug, WorkerLost) as error:
        return Finding(kind, False, str(error).strip().splitlines()[-1], needed)
    machine = target.machine
    facts = [f"{machine.model} ({machine.arch})", f"TVM {machine.tvm}"]
    if isinstance(target, Cpu):
        caches = "/".join(
            str(size >> 10) for size in (target.l1_bytes, target.l2_bytes, target.l3_bytes)
        )
        facts += [
            f"{machine.threads} threads",
            f"{target.vector_bytes * 8}-bit vectors",
            f"caches {caches} KiB",
        ]
    told = {"ok": "a test kernel ran and is right", "built": "it compiles here but cannot run"}
    facts.append(told.get(outcome.status, f"a test kernel failed: {outcome.message}"))
    return Finding(kind, outcome.status == "ok", ", ".join(facts), needed)


def _package(name: str, extra: str) -> Finding:
    try:
        return Finding(name, True, metadata.version(name))
    except metadata.PackageNotFoundError:
        return Finding(name, False, f"optional: install the extra [{extra}]")
