"""The PyTorch bridge: a module's workloads, and a module that runs their tuned kernels.

tunecli.torch.workloads(model, example, "model.yaml")
# tunecli tune model.yaml --time 3m && tunecli export model.yaml --out kernels
fast = tunecli.torch.accelerate(model, example, "kernels")
"""

import importlib.util
import os
from pathlib import Path
from typing import Any

if not importlib.util.find_spec("torch"):
    raise ImportError("tunecli.torch needs PyTorch: pip install torch")

from tunecli.core.errors import InputError
from tunecli.core.outputs import write_whole
from tunecli.ops.workload import Workload
from tunecli.spec.writing import merged, workloads_yaml
from tunecli.torch.accelerated import Accelerated
from tunecli.torch.rewriting import Rewrite

__all__ = ["Accelerated", "accelerate", "workloads"]


def _arguments(example: Any) -> tuple[Any, ...]:
    if isinstance(example, tuple) and all(isinstance(size, int) for size in example):
        raise InputError(
            f"the example is an input, not its shape: give torch.randn{tuple(example)}"
        )
    return example if isinstance(example, tuple) else (example,)


def workloads(
    module: Any, example: Any, out: str | os.PathLike[str] | None = None
) -> list[Workload]:
    """The module's convolutions, each with what folds into it; equal ones are one, with a count.

    `example` is an input, or a tuple of arguments. `out` names a workload file to write.
    """
    rewrite = Rewrite(module, _arguments(example))
    left_out = [f"Left out: {name}: {why}" for name, why in rewrite.left_out.items()]
    if not rewrite.layers:
        raise InputError("\n".join(["the module has no convolution to tune", *left_out]))
    found = merged(layer.workload for layer in rewrite.layers)
    if out is not None:
        header = [f"The convolutions of a {type(module).__name__}.", *left_out]
        write_whole(Path(out), workloads_yaml((w.to_json() for w in found), header), "workloads")
    return found


def accelerate(module: Any, example: Any, kernels: str | os.PathLike[str]) -> Accelerated:
    """A module that shares this one's weights, and runs the kernels exported to that folder."""
    return Accelerated(module, _arguments(example), Path(kernels).absolute())
