"""Kernels run on this machine's GPU if it has one, and otherwise on the emulator."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cached_property

import cuda_emulator
import pytest

from tunecli.measure.worker import Worker
from tunecli.ops.loading import load_plugins
from tunecli.runtime.cuda_driver import NoGpu, device_facts


@dataclass
class Device:
    emulated: bool
    env: dict = field(default_factory=dict)
    plugins: tuple = ()

    @cached_property
    def worker(self):
        return Worker(["torch"], self.env)

    def call(self, function, *args):
        self.worker.call(load_plugins, self.plugins)
        return self.worker.call(function, *args, timeout_s=300)

    def python(self, *args, cwd):
        env = (
            os.environ | self.env | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        )
        command = [sys.executable, *map(str, args)]
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)

    def tunecli(self, *args, cwd):
        plugins = [word for plugin in self.plugins for word in ("--plugin", plugin)]
        return self.python("-m", "tunecli", *args, *plugins, cwd=cwd)

    def close(self):
        if "worker" in vars(self):
            self.worker.close()


@pytest.fixture(scope="session", autouse=True)
def cuda_extra():
    pytest.importorskip("cuda.bindings")


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    env = cuda_emulator.install(tmp_path_factory.mktemp("emulator"))
    yield (device := Device(True, env, (cuda_emulator.PLUGIN,)))
    device.close()


@pytest.fixture(scope="session")
def device(request):
    try:
        device_facts()
    except NoGpu:
        yield request.getfixturevalue("emulator")
    else:
        yield (device := Device(False))
        device.close()


@pytest.fixture(scope="session")
def no_gpu():
    return Device(False, {"CUDA_VISIBLE_DEVICES": ""})
