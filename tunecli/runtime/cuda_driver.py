"""NVIDIA's driver, through cuda-bindings: its calls, its devices, and which one is selected."""

import contextlib
import ctypes
import importlib.util
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from tunecli.core.errors import InputError
from tunecli.runtime.modules import load_tvm_library

INSTALL = "install the cuda extra: pip install '.[cuda]' in tunecli's checkout"
_RUNTIME = "libcudart.so.13"  # the one that TVM links to
_ATTRIBUTES = {
    "clock_khz": "CLOCK_RATE",
    "multiprocessors": "MULTIPROCESSOR_COUNT",
    "memory_khz": "MEMORY_CLOCK_RATE",
    "bus_bits": "GLOBAL_MEMORY_BUS_WIDTH",
    "l2_bytes": "L2_CACHE_SIZE",
    "major": "COMPUTE_CAPABILITY_MAJOR",
    "minor": "COMPUTE_CAPABILITY_MINOR",
    "shared_bytes": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
}


class NoGpu(InputError):
    """There is no driver, or no device."""


@cache
def driver() -> Any:
    """The module `cuda.bindings.driver`, with the driver started."""
    try:
        ctypes.CDLL("libcuda.so.1")
        from cuda.bindings import driver as api
    except OSError:
        raise NoGpu("this machine has no NVIDIA driver (libcuda.so.1)") from None
    except ImportError:
        raise InputError(f"running on a GPU needs cuda-bindings; {INSTALL}") from None
    (status,) = api.cuInit(0)
    if status:
        raise NoGpu(f"the NVIDIA driver finds no usable GPU ({status.name})")
    return api


def checked(returned: tuple[Any, ...]) -> Any:
    """The value that a call of the driver gave, if any. A failure is a RuntimeError."""
    status, *values = returned
    if status:
        raise RuntimeError(f"CUDA's driver failed: {status.name}")
    return values[0] if values else None


def device_facts(device: int = 0) -> dict[str, Any]:
    api = driver()
    name = checked(api.cuDeviceGetName(256, device)).partition(b"\0")[0]
    facts: dict[str, Any] = {"name": name.decode()}
    for key, suffix in _ATTRIBUTES.items():
        attribute = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{suffix}")
        facts[key] = checked(api.cuDeviceGetAttribute(attribute, device))
    return facts | {"arch": f"sm_{facts['major']}{facts['minor']}"}


def device_uuid(device: int = 0) -> str:
    """The same in every container that sees this GPU, whatever number it has there."""
    return bytes(checked(driver().cuDeviceGetUuid(device)).bytes).hex()


@cache
def has_several_gpus() -> bool:
    return checked(driver().cuDeviceGetCount()) > 1


@contextlib.contextmanager
def selected(device: int) -> Iterator[None]:
    """Select a GPU for a while. TVM selects the one that it works on, and never goes back."""
    if not has_several_gpus():
        yield
        return
    no_context, current = driver().cuCtxGetDevice()
    before = 0 if no_context else int(current)
    _select(device)
    try:
        yield
    finally:
        if before != device:
            _select(before)


def _select(device: int) -> None:
    kind_cuda = 2  # as DLPack numbers it
    tvm_function("__tvm_set_device")(kind_cuda, device)


@cache
def tvm_function(name: str) -> Any:
    import tvm_ffi

    load_runtime()
    return tvm_ffi.get_global_func(name)


@cache
def load_runtime() -> None:
    """TVM's CUDA runtime, and NVIDIA's under it."""
    version = checked(driver().cuDriverGetVersion())
    if version < 13000:
        raise InputError(
            f"the NVIDIA driver supports CUDA {version // 1000}, and tunecli needs CUDA 13: "
            "upgrade the driver to release 580 or later"
        )
    load_cudart()
    load_tvm_library("tvm_runtime")
    load_tvm_library("tvm_runtime_cuda")


def load_cudart() -> None:
    """By its version, since the libcudart that torch has loaded may be CUDA 12's."""
    for path in _RUNTIME, *packaged("lib", _RUNTIME):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(path))
            return
    try:  # as in a conda environment, or under CUDA_HOME
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("cudart")
        ctypes.CDLL(_RUNTIME)
    except (ImportError, RuntimeError, OSError):
        raise InputError(f"CUDA's runtime ({_RUNTIME}) is missing; {INSTALL}") from None


def packaged(*parts: str) -> list[Path]:
    """The places of a file that NVIDIA's packages for CUDA 13 have installed."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations or [] if spec else []
    return [path for folder in folders if (path := Path(folder, "cu13", *parts)).exists()]
