"""A tunecli plugin that builds each CUDA kernel for the emulator, in place of a cubin."""

import hashlib
import os
import re
import subprocess
from pathlib import Path

from tunecli.targets.cuda import compiler

BUILT, HERE = Path(os.environ["EMULATOR_BUILT"]), os.environ["EMULATOR_SOURCE"]


def compile_for_cpu(source, arch):
    kernels = source[source.index('extern "C" __global__') :]
    if (fault := BUILT / "fault").exists():  # a pattern and its replacement, on two lines
        kernels, planted = re.subn(*fault.read_text().split("\n"), kernels)
        assert planted
    dynamic = r"extern __shared__ __align__\(\d+\) (\w+) (\w+)\[\];"
    kernels = re.sub(dynamic, r"\1* \2 = (\1*)shared_memory;", kernels)
    names = dict.fromkeys(
        re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", kernels)
    )
    tables = re.findall(r"^static __device__ .* table_.*\n", source, re.MULTILINE)
    entries = [f"ENTRY({name})\n" for name in names]
    text = "".join(['#include "device.h"\n', *tables, kernels, *entries])
    library = BUILT / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}-{os.getpid()}.so"
    command = ["g++", "-w", "-pipe", "-shared", "-fPIC", "-nostdlib", f"-I{HERE}", "-o", library]
    command += ["-xc++", "-", "-xnone", BUILT / "libcuda.so.1"]
    if not library.exists():
        done = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
        if done.returncode:
            raise compiler.CompileError(done.stderr)
    return bytes(library) + b"\0", dict.fromkeys(names, dict.fromkeys(compiler.RESOURCES, 0))


compiler.compile_cubin = compile_for_cpu
