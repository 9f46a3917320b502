"""Runs generated CUDA C on the CPU, under TVM's real CUDA runtime."""

import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).parent
PLUGIN = SOURCE / "plugin.py"


def install(folder):
    """Build the stand-in for NVIDIA's libraries, and give the environment that selects it."""
    (folder / "versions").write_text("libcudart.so.13 { global: cuda*; };")
    sources = [SOURCE / "driver.cpp", SOURCE / "threads.cpp"]
    linker = "-Wl,-soname,libcuda.so.1,--version-script,versions"
    command = ["g++", "-O2", "-w", "-shared", "-fPIC", linker, *sources, "-o", "libcuda.so.1"]
    subprocess.run(command, cwd=folder, check=True)
    (folder / "libcudart.so.13").symlink_to("libcuda.so.1")
    paths = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(paths),
        "EMULATOR_BUILT": str(folder),
        "EMULATOR_SOURCE": str(SOURCE),
    }
