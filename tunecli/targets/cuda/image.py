"""A compiled CUDA kernel as plain data, so that one process can build it and another run it."""

import os
import re
import struct
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm.target import Target
from tvm.tirx import compilation_pipeline as pipelines

from tunecli.core.machine import Gpu
from tunecli.runtime.cuda_driver import load_runtime
from tunecli.targets.cuda import compiler
from tunecli.targets.x86 import link
from tunecli.templates.base import Program
from tunecli.templates.cuda.emit.frame import PIPELINE, EmittedProgram

# Where it finds a GPU, TVM would compile the source itself, with fast maths.
os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"

_HOST = {"kind": "llvm", "opt-level": 0}  # it only checks the arguments, and launches
_KERNEL = 'extern "C" __global__'

_ahead: dict[str, Future] = {}  # host modules, by their LLVM IR
_compilers = ThreadPoolExecutor(2)


def _emitted_pipeline() -> tuple[Any, Any, Any]:
    """Emitted TIR is split into host and device code already."""
    t = tvm.tirx.transform

    @tvm.transform.module_pass(opt_level=0)
    def lower_host(module: Any, _: Any) -> Any:
        host = t.Filter(lambda function: "tirx.is_global_func" not in function.attrs)(module)
        lowered = tvm.ir.transform.Sequential([t.MakePackedAPI(), t.BF16StorageLegalize()])(host)
        module.update(lowered)
        return module

    return lower_host, pipelines.finalize_host_passes, t.LowerIntrin


pipelines.register_tir_pipeline(PIPELINE, _emitted_pipeline)


def _sized(data: bytes) -> bytes:
    """As TVM serialises a string."""
    return struct.pack("<Q", len(data)) + data


def _compile_without_spills(source: str, arch: str) -> tuple[str, bytes, dict[str, int]]:
    """ptxas spills a few bytes to fit one more block on a multiprocessor: tell it not to."""
    cubin, kernels = compiler.compile_cubin(source, arch)
    given = source
    for name in (name for name, used in kernels.items() if used["spill_bytes"]):
        bounds = rf"(?<=__launch_bounds__\()(\d+)(?:, (\d+))?(?=\) {name}\()"
        source = re.sub(bounds, lambda m: f"{m[1]}, {max(1, int(m[2] or 1) - 1)}", source)
    if source != given:
        cubin, kernels = compiler.compile_cubin(source, arch)
    most = {key: max(used[key] for used in kernels.values()) for key in compiler.RESOURCES}
    return source, cubin, most


@dataclass(frozen=True)
class DeviceImage:
    host: str  # LLVM IR
    source: str
    cubin: bytes
    functions: bytes  # TVM's table of the kernels' arguments and launch parameters

    @classmethod
    def build(cls, program: Program, gpu: Gpu) -> tuple["DeviceImage", dict[str, int]]:
        """The image, and the resources of its most demanding kernels."""
        arch = gpu.machine.arch
        module = _generated(program, gpu)
        source = generated = module.imports[0].inspect_source()
        dynamic_bytes = 0
        if isinstance(program, EmittedProgram):  # TVM's headers would double the time to compile
            source = program.prelude + generated[generated.index(_KERNEL) :]
            if re.search(r"wgmma_\w+<\d", generated):
                arch += "a"
            dynamic_bytes = program.shared_bytes
        source, cubin, resources = _compile_without_spills(source, arch)
        resources["shared_bytes"] += dynamic_bytes

        # Serialised, the imports end in: "cuda", sized(format, the table, sized(source)).
        packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
        kind = _sized(b"cuda")
        device = packed.partition(kind)[2]
        functions = device[8 + len(kind) : -len(_sized(generated.encode()))]
        return cls(module.inspect_source("ll"), source, cubin, functions), resources

    @property
    def device(self) -> bytes:
        """The device module, as TVM serialises it."""
        return _sized(b"cubin") + self.functions + _sized(self.cubin)

    def _host(self) -> Any:
        with tempfile.NamedTemporaryFile("w", suffix=".ll") as file:
            Path(file.name).write_text(self.host)
            return tvm.runtime.load_module(file.name)

    def _compiled_host(self) -> Any:
        (module := self._host()).get_function("main")
        return module

    def load(self) -> Any:
        load_runtime()
        module = _ahead.pop(self.host).result() if self.host in _ahead else self._host()
        module.import_module(tvm.get_global_func("ffi.Module.load_from_bytes.cuda")(self.device))
        return module

    def save(self, path: Path) -> None:
        """An ordinary TVM library, whose device module holds the cubin."""
        _link(self._host(), [self.device], path)


def _generated(program: Program, gpu: Gpu) -> Any:
    """The host module. It imports the CUDA C, if the program has any."""
    target = Target({"kind": "cuda", "arch": gpu.machine.arch}, host=_HOST)
    return tvm.tirx.build(program.module, target, program.pipeline)


def _link(host: Any, devices: Sequence[bytes], path: Path) -> None:
    def numbers(values: Sequence[int]) -> bytes:
        return struct.pack(f"<{len(values) + 1}Q", len(values), *values)

    # The tree of imports, as a sparse matrix's rows: the library itself imports all the others.
    tree = numbers([0, *[len(devices)] * (len(devices) + 1)]) + numbers(range(1, len(devices) + 1))
    modules = b"".join(_sized(b"cuda") + _sized(device) for device in devices)
    imports = _sized(tree + _sized(b"_lib") + modules)
    blob = tvm.get_global_func("codegen.codegen_blob")(imports, False, str(Target("llvm")), "")
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        blob.write_to_file(file.name)
        link(host, path, file.name)


def save_with_modules(
    program: EmittedProgram, gpu: Gpu, devices: Sequence[bytes], path: Path
) -> None:
    """Of a program that also starts the kernels of these device modules."""
    if len(program.module.functions) == len(program.starts):  # it has no kernels of its own
        _link(_generated(program, gpu), devices, path)
    else:
        image, _ = DeviceImage.build(program, gpu)
        _link(image._host(), [image.device, *devices], path)


def expect(images: Sequence[DeviceImage]) -> None:
    """These are loaded next. Compiling their host code takes longer than checking a kernel."""
    begun = dict(_ahead)
    _ahead.clear()
    for image in images:
        _ahead[image.host] = begun.get(image.host) or _compilers.submit(image._compiled_host)
