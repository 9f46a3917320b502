"""Finding out what a module computes, without changing it."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from tunecli.core.errors import InputError
from tunecli.torch.backend import compile_traced
from tunecli.torch.options import Options
from tunecli.torch.translation import Translation


def compiled(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """With fixed sizes, as the exported kernels have, whichever sizes Dynamo has seen before."""

    def call(*args: Any, **named: Any) -> Any:
        return function(*args, **named)

    # Dynamo counts its recompilations for each code object, and gives up after a few.
    call.__code__ = call.__code__.replace()
    return torch.compile(call, backend=partial(compile_traced, options=options), dynamic=False)


def survey(module: Any, example: Any) -> list[Translation]:
    """The graphs of one call, which is made on a copy of the module."""
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise InputError(f"expected an ordinary torch.nn.Module, not {type(module).__name__}")
    if any(part.training for part in module.modules()):
        raise InputError("the module is in training mode: call .eval() on it first")
    if isinstance(example, tuple) and all(isinstance(size, int) for size in example):
        raise InputError(
            f"the example is an input, not its shape: give torch.randn{tuple(example)}"
        )
    arguments = example if isinstance(example, tuple) else (example,)
    copies = [x.clone() if torch.is_tensor(x) else x for x in arguments]
    found: list[Translation] = []
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        compiled(_twin(module), Options(observer=found.append))(*copies)
    return found


def _twin(module: Any) -> Any:
    """A deep copy, which shares only what cannot be copied."""
    memo: dict[int, Any] = {}
    for part in module.modules():
        for name, value in vars(part).items():
            if torch.is_tensor(value):  # deepcopy refuses one that was computed from parameters
                memo[id(value)] = value.detach().clone()
            elif name not in vars(_EMPTY) and not _can_be_copied(value, module):
                memo[id(value)] = value
    return copy.deepcopy(module, memo)


_EMPTY = nn.Module()


def _can_be_copied(value: Any, module: Any) -> bool:
    if value is None or isinstance(value, int | float | str):
        return True
    try:
        copy.deepcopy(value, {id(part): part for part in module.modules()})
    except Exception:  # such as a lock or an open file; each kind refuses in its own way
        return False
    return True
