"""The pool of workers that suits a target."""

from tunecli.core.settings import Settings
from tunecli.measure.cuda_pool import CudaPool
from tunecli.measure.pool import LocalPool
from tunecli.targets.backend import split_target


def open_pool(settings: Settings, workers: int | None = None) -> LocalPool:
    """The workers for the settings' target, on this machine."""
    kind, _ = split_target(settings.target)
    return CudaPool(settings, workers) if kind == "cuda" else LocalPool(settings, workers)
