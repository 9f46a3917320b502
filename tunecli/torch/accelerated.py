"""The module that `accelerate` returns."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from tunecli.core.records import Candidate
from tunecli.torch.options import Options
from tunecli.torch.survey import compiled

# Dynamo would otherwise miss a hook that is added after the first call.
_GUARDING_HOOKS = {"skip_nnmodule_hook_guards": False}


class Accelerated(nn.Module):
    """Has the original's parts, parameters, attributes and `state_dict`, and follows changes.

    `tuned` names the convolutions that run the folder's kernels. `untuned` says why each other one
    does not.
    """

    def __init__(
        self,
        module: Any,
        chosen: Mapping[str, Candidate],
        tuned: list[str],
        untuned: dict[str, str],
    ) -> None:
        super().__init__()
        own = self.__dict__  # as a part, the original would rename every parameter
        own.update(original=module, tuned=tuned, untuned=untuned, _chosen=chosen, _compiled={})
        for table in "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set":
            own[table] = vars(module)[table]
        del own["training"]

    def forward(self, *args: Any, **named: Any) -> Any:
        return self._call("__call__", *args, **named)

    def _call(self, method: str, /, *args: Any, **named: Any) -> Any:
        own: Callable[..., Any] = (
            self.original if method == "__call__" else getattr(self.original, method)
        )
        computes = method == "__call__" or any(map(torch.is_tensor, (*args, *named.values())))
        if not computes or self.original.training or _transformed():
            return own(*args, **named)
        if method not in self._compiled:
            self._compiled[method] = compiled(own, Options(chosen=self._chosen))
        with torch._dynamo.config.patch(_GUARDING_HOOKS):
            return self._compiled[method](*args, **named)

    def train(self, mode: bool = True) -> "Accelerated":
        self.original.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self).get("original"), name)
        return partial(self._call, name) if inspect.ismethod(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "_compiled" not in vars(self):
            self.__dict__[name] = value
        else:
            setattr(self.original, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles need no folder: they hold its configs."""
        return type(self), (self.original, self._chosen, self.tuned, self.untuned)


def _transformed() -> bool:
    """Whether torch must see every operator: to cast, trace or differentiate it."""
    return bool(
        torch.is_autocast_enabled("cpu")
        or torch.jit.is_tracing()
        or torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )
