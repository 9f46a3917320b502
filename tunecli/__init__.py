"""tunecli: checked, tuned kernels for convolutions and their neighbours."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Imported at first use, so that `tunecli --help` loads neither NumPy nor TVM.
_PUBLIC = {
    "InputError": "tunecli.core.errors",
    "load": "tunecli.runtime.library",
    "read_report": "tunecli.report.run.frames",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'tunecli' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
