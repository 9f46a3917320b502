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
    if "EMULATOR_EXPECTS_NAN" not in os.environ:
        # Memory that nothing wrote reads as NaN, which Winograd's direct path would then hide.
        kernels = re.sub(r"if \(probe\w*\[0\] == .*\{", "if (true) {", kernels)
    dynamic = r"extern __shared__ __align__\(\d+\) (\w+) (\w+)\[\];"
    kernels = re.sub(dynamic, r"\1* \2 = (\1*)shared_memory;", kernels)
    names = dict.fromkeys(
        re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", kernels)
    )
    text = '#include "device.h"\n' + kernels + "".join(f"ENTRY({name})\n" for name in names)
    library = BUILT / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}-{os.getpid()}.so"
    command = ["g++", "-w", "-pipe", "-shared", "-fPIC", "-nostdlib", f"-I{HERE}", "-o", library]
    command += ["-xc++", "-", "-xnone", BUILT / "libcuda.so.1"]
    if not library.exists():
        done = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
        if done.returncode:
            raise compiler.CompileError(done.stderr)
    return bytes(library) + b"\0", dict.fromkeys(names, dict.fromkeys(compiler.RESOURCES, 0))


compiler.compile_cubin = compile_for_cpu
