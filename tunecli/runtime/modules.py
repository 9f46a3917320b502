"""Opening a shared library with TVM's runtime, and without its compiler."""

import ctypes
import importlib.util
from functools import cache
from pathlib import Path
from typing import Any


@cache
def load_tvm_library(name: str) -> ctypes.CDLL:
    """One of TVM's runtime libraries, without importing TVM and its compiler."""
    import tvm_ffi  # noqa: F401  (loads the library that the others link to)

    spec = importlib.util.find_spec("tvm")
    assert spec and spec.origin
    return ctypes.CDLL(str(Path(spec.origin).parent / "lib" / f"lib{name}.so"), ctypes.RTLD_GLOBAL)


def open_module(path: Path) -> Any:
    import tvm_ffi

    load_tvm_library("tvm_runtime")
    return tvm_ffi.load_module(path)


def open_x86_module(path: Path) -> Any:
    """A library whose parallel loops run on our pool. The first one supplies the pool's code."""
    from tunecli.runtime.pool import ENTRY, pool

    if not pool.call:
        module = open_module(path)
        if not module.implements_function(ENTRY):  # another version exported it
            from tunecli.targets.x86_pool import pool_module

            module = pool_module()
        pool.install(module, load_tvm_library("tvm_runtime"))
    return open_module(path)
