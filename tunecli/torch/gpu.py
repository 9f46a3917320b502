"""What the backend does only for a model on a GPU: its target, TF32, and CUDA graphs."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tunecli.runtime.kernel import BoundKernel

# By what a graph also needs, and so outlives it.
_in_graphs: weakref.WeakKeyDictionary[Any, set[BoundKernel]] = weakref.WeakKeyDictionary()


def target_for(device: Any) -> str:
    """`cuda` alone means the first GPU, and this one may be of another kind."""
    major, minor = torch.cuda.get_device_capability(device)
    same = (major, minor) == torch.cuda.get_device_capability(0)
    return "cuda" if same else f"cuda:sm_{major}{minor}"


def keep_for_graph(bound: BoundKernel, weights: Sequence[Any]) -> None:
    """A graph holds only the address of the packed weights, which a later call may replace."""
    owner = weights[0].untyped_storage() if weights else torch
    _in_graphs.setdefault(owner, set()).add(bound)


def warn_of_capturing_too_early() -> None:
    warnings.warn(
        "tunecli cannot compile or pack weights while a CUDA graph is captured, so this graph "
        "gets PyTorch's kernels: call the model once, right before the capture",
        stacklevel=3,
    )


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Over a whole model, its rounding could hide a mistake, or pass for one."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as undo:

        def change(owner: Any, name: str, value: Any) -> None:
            if (before := getattr(owner, name)) != value:
                setattr(owner, name, value)
                undo.callback(setattr, owner, name, before)

        if hasattr(backends.cudnn, "conv"):
            # From the top down: a setting that has once been written stops following those above.
            for owner in backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul:
                change(owner, "fp32_precision", "ieee")
        else:  # before PyTorch 2.9
            for owner in backends.cudnn, backends.cuda.matmul:
                change(owner, "allow_tf32", False)
        yield
