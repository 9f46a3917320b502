"""Compiling for x86 through LLVM, and timing on this CPU."""

import hashlib
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import tvm
from tvm.target import Target, codegen
from tvm.tirx import compilation_pipeline as pipelines

from tunecli.core.errors import InputError, suggest
from tunecli.core.machine import (
    X86_FEATURES,
    Cpu,
    Machine,
    c_compiler,
    cache_bytes,
    cpu_info,
    host_features,
    l3_caches,
    usable_cores,
)
from tunecli.core.records import Cache
from tunecli.core.tensors import Signature
from tunecli.runtime.kernel import Kernel
from tunecli.runtime.modules import load_tvm_library
from tunecli.runtime.pool import pool
from tunecli.targets.backend import Backend, Compiled
from tunecli.targets.x86_pool import pool_module
from tunecli.templates.base import Program
from tunecli.templates.x86.emit.frame import PIPELINE, cache_sweep

# Instruction sets that LLVM might use but that give nothing, and would tie a kernel to one vendor.
_UNWANTED = "sse4a fma4 xop tbm avx512fp16 avxifma avxneconvert avxvnniint8 avxvnniint16".split()
_UNWANTED += "egpr push2pop2 ppx ndd ccmp nf cf zu".split()
_KEPT_PARTS = 64


def _emitted_pipeline() -> tuple[Any, Any, Any]:
    """Emitted TIR is flat and vectorised already. The usual passes would take most of the time."""
    t = tvm.tirx.transform
    passes = [
        t.AnnotateEntryFunc(),
        t.SplitHostDevice(),
        t.MakePackedAPI(),
        t.BF16StorageLegalize(),
    ]
    finish = pipelines.finalize_host_passes, pipelines.finalize_device_passes
    return tvm.ir.transform.Sequential(passes), *finish


pipelines.register_tir_pipeline(PIPELINE, _emitted_pipeline)


@cache
def _llvm_target(cpu: Cpu, emitted: bool) -> Target:
    off = [*sorted(X86_FEATURES.keys() - cpu.features), *_UNWANTED]
    mattr = [f"+{name}" for name in sorted(cpu.features)] + [f"-{name}" for name in off]
    options: dict[str, Any] = {"kind": "llvm", "mcpu": cpu.machine.arch, "mattr": mattr}
    if emitted:  # templates unroll and vectorise where it pays
        options |= {"opt-level": 1}
    if emitted and cpu.registers <= 16:
        # LLVM would load a transform's constants once, before all the loops. To keep them, it then
        # spills the sums of a product's innermost loop, which halves its speed.
        options["cl-opt"] = ["-disable-machine-licm:bool=1"]
    return Target(options)


def lower(program: Program, cpu: Cpu) -> Any:
    """As a module of LLVM's, which has no machine code yet."""
    llvm = _llvm_target(cpu, program.pipeline == PIPELINE)
    return tvm.tirx.build(program.module, llvm, program.pipeline)


@dataclass(frozen=True)
class _Part:
    name: str  # holds a hash of the function
    cpu: Cpu
    function: Any = field(compare=False)


@lru_cache(_KEPT_PARTS)
def _compiled_part(part: _Part) -> Any:
    functions = tvm.IRModule({part.name: part.function})
    module = tvm.tirx.build(functions, _llvm_target(part.cpu, True), PIPELINE)
    module.get_function(part.name)
    return module


class X86(Backend):
    def describe(self, arch: str | None, threads: int | None) -> Cpu:
        features = host = host_features()
        own = codegen.llvm_get_system_cpu().replace("generic", "x86-64")
        if arch and arch != own:
            known = [str(name) for name in codegen.llvm_get_cpu_archlist(Target("llvm"))]
            if arch not in known:
                raise InputError(f"unknown CPU in --target x86:{arch}: {suggest(arch, known)}")
            offered = codegen.llvm_get_cpu_features(Target({"kind": "llvm", "mcpu": arch}))
            if "64bit" not in offered:
                raise InputError(f"--target x86:{arch} is not a 64-bit CPU")
            features = frozenset(X86_FEATURES.keys() & set(offered))
        threads = threads or usable_cores()
        machine = Machine("x86", arch or own, cpu_info("model name"), threads, tvm.__version__)
        l1, l2, l3 = map(cache_bytes, (1, 2, 3))
        return Cpu(machine, features <= host, features, l1, l2, l3, l3_caches())

    def compile(self, program: Program, target: Cpu) -> Compiled:
        llvm, module = _llvm_target(target, program.pipeline == PIPELINE), lower(program, target)
        if target.runnable:
            pool.install(pool_module(), load_tvm_library("tvm_runtime"))
            for name, function in program.parts.items():
                module.import_module(_compiled_part(_Part(name, target, function)))
            module.get_function("main")  # machine code is made now, while others build too
        source = re.sub(r'!"0x[0-9a-f]+', "", module.inspect_source("ll"))  # names from addresses
        code = hashlib.sha256(f"{program.signature}{llvm}{source}".encode()).hexdigest()[:16]
        return Compiled(module, program.signature, code)

    def listing(self, compiled: Compiled, form: str) -> str:
        return compiled.module.inspect_source("asm" if form == "asm" else "ll")

    def save(self, compiled: Compiled, target: Cpu, path: Path) -> dict[str, Any]:
        link_with_pool(compiled.module, path)
        return {"features": sorted(target.features)}

    def kernel(self, compiled: Compiled, target: Cpu) -> Kernel:
        return Kernel(compiled.module, compiled.signature, target.threads)

    def time_ms(self, call: Callable[[], Any], calls: int, cache: Cache, target: Cpu) -> float:
        total_s = 0.0
        for burst in [calls] if cache == "warm" else [1] * calls:
            if cache == "cold":
                _evictor(target)()
            started = time.perf_counter()
            for _ in range(burst):
                call()
            total_s += time.perf_counter() - started
        return total_s * 1e3 / calls


backend = X86()


@cache
def _evictor(cpu: Cpu) -> Callable[[], None]:
    """A call that pushes everything else out of the caches of all the kernel's cores."""
    size = cpu.beyond_caches_bytes
    module = backend.compile(cache_sweep(cpu, size), cpu).module
    kernel = Kernel(module, Signature((), (), managed=True), cpu.threads)
    main, memory = module["main"], kernel.allocate(size)
    return lambda: kernel.launch(main, [memory])


def link_with_pool(module: Any, path: Path, *objects: str) -> None:
    with tempfile.NamedTemporaryFile(suffix=".o") as pool_object:
        pool_module().write_to_file(pool_object.name)
        link(module, path, pool_object.name, *objects)


def link(module: Any, path: Path, *objects: str) -> None:
    if not (compiler := c_compiler()):
        raise InputError(
            "exports and whole models are linked by a C compiler, and no cc, gcc or clang is "
            "on PATH: install one (on Debian, `apt install gcc`). Tuning needs none"
        )
    module.export_library(str(path), addons=list(objects), cc=compiler, options=["-s", "-lm"])
