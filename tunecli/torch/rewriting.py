"""A twin of a module, with the same weights, in which convolutions have become `Layer`s.

The largest parts that torch.fx traces faithfully are rewritten. Around them the module's own
Python runs as it is.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import fx, nn
from torch.utils._pytree import tree_leaves

from tunecli.core.errors import InputError
from tunecli.torch.fusion import fuse, hooked
from tunecli.torch.layer import Layer
from tunecli.torch.watching import Structure

_AGREEMENT = 1e-3  # of a traced part with its module: a wrong trace is further off than rounding


def _twin(module: Any, made: dict[Any, Any]) -> Any:
    """New module objects over the same parameters and buffers."""
    if module not in made:
        twin = made[module] = object.__new__(type(module))
        vars(twin).update(vars(module))
        for hooks in "_forward_hooks", "_forward_pre_hooks":
            vars(twin)[hooks] = copy.copy(vars(module)[hooks])
        parts = module._modules.items()
        vars(twin)["_modules"] = {name: m if m is None else _twin(m, made) for name, m in parts}
    return made[module]


def _kinds(args: Sequence[Any]) -> tuple[Any, ...] | None:
    """What a trace is valid for. None unless all the arguments are plain tensors."""
    if all(type(x) is torch.Tensor and x.layout == torch.strided for x in args):
        return tuple((x.shape, x.dtype, x.device) for x in args)
    return None


class _Root(nn.Module):
    """Passes exactly the example's arguments, so that the others keep their defaults."""

    def __init__(self, part: Any, count: int) -> None:
        super().__init__()
        self.part, self.count = part, count

    def forward(self, args: Any) -> Any:
        return self.part(*(args[index] for index in range(self.count)))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True  # or sums over a buffer would be frozen into the trace

    def is_leaf_module(self, module: Any, name: str) -> bool:
        return hooked(module) or super().is_leaf_module(module, name)


class _Switch:
    """A part's `forward`: a rewritten graph where one fits the call, or else the part's own."""

    def __init__(self, part: Any, graphs: dict[Any, Callable[[Any], Any]]) -> None:
        self._own, self._graphs = part.forward, graphs
        self._weights = [*part.parameters(), *part.buffers()]

    def __call__(self, *args: Any, **named: Any) -> Any:
        graph = None if named else self._graphs.get(_kinds(args))
        if graph is None or transformed() or needs_gradients(chain(args, self._weights)):
            return self._own(*args, **named)
        return graph(args)


def needs_gradients(tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def transformed() -> bool:
    """Whether torch must see every operator: to cast, trace, differentiate or observe it."""
    return bool(
        torch.is_autocast_enabled("cpu")
        or torch.jit.is_tracing()
        or torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or nn.modules.module._global_forward_hooks
        or nn.modules.module._global_forward_pre_hooks
    )


def _agree(ours: Any, theirs: Any) -> bool:
    if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
        return type(ours) is type(theirs) and ours == theirs
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    rounding = 16 * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
    difference = (ours.double() - theirs.double()).norm()
    return bool(difference <= max(_AGREEMENT, rounding) * theirs.double().norm())


class Rewrite:
    """`module` is the twin, and `layers` has an entry for each call of a rewritten convolution."""

    def __init__(self, module: Any, example: tuple[Any, ...]) -> None:
        if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise InputError(f"expected an ordinary torch.nn.Module, not {type(module).__name__}")
        if any(part.training for part in module.modules()):
            raise InputError("the module is in training mode: call .eval() on it first")
        self.module = _twin(module, {})
        self.layers: list[Layer] = []
        self._names = {part: name for name, part in self.module.named_modules()}
        self._reasons: dict[str, str] = {}
        self._visited: set[Any] = set()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self._calls = self._record(example)
            self._rewrite(self.module)
        tuned = {layer.workload.name for layer in self.layers}
        self.left_out = {
            name: self._reasons.get(name, "it is not a plain convolution of one tensor")
            for part, name in self._names.items()
            if isinstance(part, nn.modules.conv._ConvNd) and part in self._calls
            if name and name not in tuned
        } | self._reasons
        del self._calls

    def _record(self, example: tuple[Any, ...]) -> dict[Any, list[tuple[Any, ...]]]:
        """The arguments of each call of each part. None stands for a call with keywords."""
        calls: dict[Any, list[Any]] = defaultdict(list)

        def note(part: Any, args: tuple[Any, ...], named: dict[str, Any]) -> None:
            calls[part].append((None,) if named else args)

        parts = list(self.module.modules())
        hooks = [part.register_forward_pre_hook(note, with_kwargs=True) for part in parts]
        try:
            self.module(*(x.clone() if torch.is_tensor(x) else x for x in example))
        finally:
            for hook in hooks:
                hook.remove()
        return dict(calls)

    def _rewrite(self, part: Any) -> None:
        convolves = any(isinstance(m, nn.modules.conv._ConvNd) for m in part.modules())
        if part in self._visited or not convolves:
            return
        self._visited.add(part)
        calls = self._calls.get(part, [])
        examples = {_kinds(args): args for args in calls}
        found: dict[Any, Any] = {
            kinds: self._traced(part, args) for kinds, args in examples.items() if kinds
        }
        if not found or None in examples or None in found.values():
            for child in part.children():
                self._rewrite(child)
            return
        for args in calls:
            self.layers += found[_kinds(args)][1]
        for _, _, leaves in found.values():
            for name in leaves:
                self._rewrite(part.get_submodule(name))
        if any(layers for _, layers, _ in found.values()):
            part.forward = _Switch(part, {kinds: f[0].forward for kinds, f in found.items()})

    def _traced(self, part: Any, args: tuple[Any, ...]) -> Any:
        """The rewritten graph, its layers and its hooked modules. None if it is not faithful."""
        made: dict[Any, Any] = {}
        trial = _twin(part, made)  # tracing leaves proxies wherever the module keeps a value
        trial._forward_hooks.clear()  # they run around `forward`, and so around the graph
        trial._forward_pre_hooks.clear()
        vars(trial).update(_forward_hooks_with_kwargs={}, _forward_pre_hooks_with_kwargs={})
        for original, twin in made.items():
            if twin is not trial and hooked(twin):
                for parent in made.values():
                    parent._modules.update(
                        {k: original for k, m in parent._modules.items() if m is twin}
                    )

        def name_of(target: str) -> str:
            inner = target.partition(".")[2]
            return ".".join(filter(None, [self._names[part], inner])) or "conv"

        try:
            root, before = _Root(trial, len(args)), Structure(trial)
            traced = fx.GraphModule(root, _Tracer().trace(root))
            if not before.holds() or "forward" in vars(part):
                return None
            interpreter = fx.Interpreter(traced, garbage_collect_values=False)
            interpreter.run(_copies(args))
            layers, left_out = fuse(traced, interpreter.env, name_of)
            ours, theirs = _copies(args), _copies(args)
            results = [traced(ours), ours], [trial(*theirs), theirs]
            if not all(_agree(*pair) for pair in zip(*map(tree_leaves, results), strict=True)):
                return None
        except Exception:  # a module's own code may fail in any way on proxies
            return None
        self._reasons |= left_out
        called = (node.target for node in traced.graph.nodes if node.op == "call_module")
        leaves = [t.partition(".")[2] for t in called if hooked(traced.get_submodule(t))]
        return traced, layers, leaves


def _copies(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(x.clone() for x in args)
