"""CUDA C to a cubin, by NVRTC or else nvcc, without fast maths. No GPU is needed."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tunecli.core.errors import InputError
from tunecli.runtime.cuda_driver import INSTALL, packaged

RESOURCES = {
    "registers": r"Used (\d+) registers",
    "shared_bytes": r"(\d+) bytes smem",
    "spill_bytes": r"(\d+) bytes spill stores",
}
OPTIONS = ["-std=c++17", "--ptxas-options=-v", "-w"]


class CompileError(RuntimeError):
    pass


def compiler() -> str:
    """Which of the two this machine has."""
    try:
        if importlib.util.find_spec("cuda.bindings"):
            from cuda.bindings import nvrtc

            nvrtc.nvrtcVersion()
            return "nvrtc"
    except (ImportError, RuntimeError):
        pass
    if shutil.which("nvcc"):
        return "nvcc"
    raise InputError(f"the cuda target needs NVRTC or nvcc, and neither is here; {INSTALL}")


def capabilities() -> list[int]:
    """Of the GPUs that the compiler knows: 90 for sm_90."""
    if compiler() == "nvrtc":
        from cuda.bindings import nvrtc

        return list(nvrtc.nvrtcGetSupportedArchs()[1])
    listed = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True)
    return sorted(set(map(int, re.findall(r"sm_(\d+)", listed))))


def compile_cubin(source: str, arch: str) -> tuple[bytes, dict[str, dict[str, int]]]:
    """The cubin, and what ptxas reports of each of its kernels."""
    cubin, log = (_nvrtc if compiler() == "nvrtc" else _nvcc)(source, arch)
    _, *parts = re.split(r"Compiling entry function '(\w+)'", log)
    return cubin, {
        name: {key: sum(map(int, re.findall(p, report))) for key, p in RESOURCES.items()}
        for name, report in zip(parts[::2], parts[1::2], strict=True)
    }


def _nvrtc(source: str, arch: str) -> tuple[bytes, str]:
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory

    # NVRTC's cache would start the driver, and leave out the log.
    options = [*OPTIONS, f"-arch={arch}", "--no-cache"]
    if "#include" in source:
        folders = [find_nvidia_header_directory(part) for part in ("cudart", "cccl")]
        if not all(folders):
            raise InputError(f"CUDA's headers are missing; {INSTALL}")
        options += [f"-I{folder}" for folder in folders]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(size: Any, read: Any) -> bytes:
        read(program, data := bytearray(size(program)[1]))
        return bytes(data)

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if failed:
            raise CompileError(log)
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _nvcc(source: str, arch: str) -> tuple[bytes, str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source)
        code = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
        command = ["nvcc", "-cubin", *OPTIONS, code, "kernel.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CompileError(done.stderr)
        return Path(folder, "kernel.cubin").read_bytes(), done.stdout + done.stderr


def disassemble(cubin: bytes) -> str:
    if not (tool := next(iter(packaged("bin", "nvdisasm")), None) or shutil.which("nvdisasm")):
        raise InputError(f"showing a CUDA kernel's assembly needs nvdisasm; {INSTALL}")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.check_output([tool, "--print-code", file.name], text=True)
