"""The backend of `torch.compile(model, backend="tunecli")`.

Dynamo brings guards, graph breaks and side effects, and AOT Autograd a graph without aliases or
writes in place. That graph is translated and compiled when it is first called with a shape.
"""

import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import FakeTensorMode

from tunecli.graph.graph import Unsupported
from tunecli.models.choice import best_build
from tunecli.models.compiler import Compiler
from tunecli.models.tuning import tune_once
from tunecli.runtime.admission import Admission, refusal
from tunecli.runtime.arrays import is_capturing
from tunecli.torch import gpu
from tunecli.torch.assembly import assembled, untouched
from tunecli.torch.dynamic import Dynamic
from tunecli.torch.leftovers import explanation, host_share, warn_if_mostly_left
from tunecli.torch.options import Options, read_options
from tunecli.torch.runner import Runner
from tunecli.torch.translation import Translation
from tunecli.torch.whole import keep_whole

_SHARE_FOR_ANY_SIZE = 0.25  # of the work, that is worth giving up so as never to compile again


def backend(
    traced: fx.GraphModule, example_inputs: Sequence[Any], options: Any = None, mode: Any = None
) -> Callable[..., Any]:
    """Inductor's `mode` means nothing here."""
    return compile_traced(traced, example_inputs, read_options(options or {}))


def compile_traced(
    traced: fx.GraphModule, example_inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    layers = [
        node.meta.get("example_value")
        for node in traced.graph.nodes
        if getattr(node.target, "__name__", "").startswith(("conv", "linear"))
    ]
    if not layers and not any(map(_is_weight, example_inputs)):  # some lines between graph breaks
        return traced.forward
    if reason := _why_untouched(layers):
        _warn_of_leaving(reason)
        return traced.forward
    keep_whole(traced)
    trained = [_needs_gradients(x) for x in example_inputs]
    weights = [_is_weight(x) and not _needs_gradients(x) for x in example_inputs]

    def forward(module: fx.GraphModule, _: Any) -> Callable[..., Any]:
        return _ByShape(module, weights, trained, options)

    def backward(module: fx.GraphModule, _: Any) -> Callable[..., Any]:
        return make_boxed_func(module.forward)

    compiler = aot_autograd(
        fw_compiler=forward, bw_compiler=backward, keep_inference_input_mutations=True
    )
    return _on_plain_tensors(compiler(traced, example_inputs), example_inputs)


def _on_plain_tensors(function: Callable[..., Any], example_inputs: Sequence[Any]) -> Any:
    """Dynamo has traced what a subclass such as MONAI's MetaTensor adds to each operator."""
    plain = torch.Tensor, torch.nn.Parameter
    places = [
        place
        for place, x in enumerate(example_inputs)
        if torch.is_tensor(x) and type(x) not in plain and not hasattr(x, "__tensor_flatten__")
    ]

    def call(*args: Any) -> Any:
        return function(
            *(x.as_subclass(plain[0]) if at in places else x for at, x in enumerate(args))
        )

    return call if places else function


def _warn_of_leaving(reason: str) -> None:
    warnings.warn(f"tunecli leaves this model to PyTorch: {reason}", stacklevel=3)


def _needs_gradients(value: Any) -> bool:
    return torch.is_grad_enabled() and getattr(value, "requires_grad", False)


def _is_weight(value: Any) -> bool:
    """A parameter or a buffer. A wrong answer costs only time, as weights are watched."""
    marked = getattr(value, "_dynamo_static_input_type", None)
    return isinstance(value, torch.nn.Parameter) or bool(marked)


def _why_untouched(layers: Sequence[Any]) -> str | None:
    """`layers` are the fake results of the graph's convolutions and linear layers."""
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return "it runs under autocast"
    if layers and all(map(_needs_gradients, layers)):
        return (
            "its layers need gradients. For inference, call it inside torch.inference_mode() "
            "or torch.no_grad()"
        )
    return None


class _ByShape:
    """An ATen graph, compiled for all its sizes at once, or else for each that it meets."""

    _boxed_call = True  # AOT Autograd then passes one list

    def __init__(
        self,
        module: fx.GraphModule,
        weights: Sequence[bool],
        trained: Sequence[bool],
        options: Options,
    ) -> None:
        self._module, self._options = module, options
        self._placeholders = module.graph.find_nodes(op="placeholder")
        alike = len(self._placeholders) == len(weights)  # not so where inputs alias each other
        self._weights, self._trained = (
            [node for node, flag in zip(self._placeholders, flags, strict=False) if flag and alike]
            for flags in (weights, trained)
        )
        # Dynamo passes every size that may vary as a number of its own.
        examples = [node.meta.get("val") for node in self._placeholders]
        self._sizes = [at for at, value in enumerate(examples) if isinstance(value, torch.SymInt)]
        self._functions: dict[tuple[int, ...], Callable[..., Any]] = {}
        self._for_all_sizes: Callable[..., Any] | None = None
        self._admission = Admission()
        self._compiling, self._warned = threading.Lock(), False

    def __call__(self, args: list[Any]) -> Any:
        if self._for_all_sizes:
            return self._for_all_sizes(*args)
        sizes = tuple([args[place] for place in self._sizes])
        return (self._functions.get(sizes) or self._first_time(sizes, args))(*args)

    @cached_property
    def _in_pytorch(self) -> Callable[..., Any]:
        return untouched(self._module)

    def _first_time(self, sizes: tuple[int, ...], args: list[Any]) -> Callable[..., Any]:
        with self._compiling:
            if self._for_all_sizes:
                return self._for_all_sizes
            if sizes not in self._functions:
                if is_capturing():
                    gpu.warn_of_capturing_too_early()
                    return self._in_pytorch
                if not self._has_earned_kernels(sizes):
                    return self._in_pytorch
                self._functions[sizes] = self._compiled(args, self._options)
            return self._functions[sizes]

    def _has_earned_kernels(self, sizes: tuple[int, ...]) -> bool:
        if self._admission.admits(sizes):
            return True
        if not self._warned:
            self._warned = True
            warnings.warn(refusal("PyTorch"), stacklevel=2)
        return False

    def _values(self, args: list[Any]) -> dict[fx.Node, Any]:
        """Each node's result as a fake tensor, for these arguments' shapes."""
        nodes = self._module.graph.nodes
        if not self._sizes:
            return {node: node.meta.get("val") for node in nodes}
        interpreter = fx.Interpreter(self._module, garbage_collect_values=False)
        with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():
            interpreter.run(*(mode.from_tensor(x) if torch.is_tensor(x) else x for x in args))
        return interpreter.env

    def _compiled(self, args: list[Any], options: Options) -> Callable[..., Any]:
        module = self._module
        if any(_depends_on_data(node) for node in module.graph.nodes):
            _warn_of_leaving("some of its sizes depend on the data")
            return self._in_pytorch
        translation = Translation(module.graph, self._values(args), self._weights, self._trained)
        if self._sizes and not self._functions and translation.device.type == "cpu":
            translation = self._for_any_size(translation, args)
        if options.observer:
            options.observer(translation)
            return self._in_pytorch
        if options.verbose:
            print(explanation(translation), file=sys.stderr)
        self._warned = self._warned or warn_if_mostly_left(translation)
        function = None
        if runners := {id(p): Runner(module, translation, p) for p in translation.pieces}:
            _build([*runners.values()], dict(zip(self._placeholders, args, strict=True)), options)
            function = assembled(module, translation, lambda piece: runners[id(piece)])
        function = function or self._in_pytorch
        if translation.dynamic:
            self._for_all_sizes = function
        return function

    def _for_any_size(self, fixed: Translation, args: list[Any]) -> Translation:
        """With symbolic sizes, unless that would leave much more to PyTorch."""
        try:
            dynamic = Dynamic(self._placeholders, args)
            free = Translation(
                self._module.graph, fixed.values, self._weights, self._trained, dynamic
            )
        except (Unsupported, AttributeError):  # the latter, if PyTorch keeps its symbols otherwise
            return fixed
        as_good = host_share(free) <= host_share(fixed) + _SHARE_FOR_ANY_SIZE
        return free if as_good else fixed


def _depends_on_data(node: fx.Node) -> bool:
    """Whether it brings in a size that only the data can tell, as `nonzero` does."""
    return bool(node.meta.get("unbacked_bindings"))


def _build(runners: Sequence[Runner], arguments: dict[fx.Node, Any], options: Options) -> None:
    settings = options.settings
    if runners[0].device.type == "cuda":
        settings = settings.model_copy(update={"target": gpu.target_for(runners[0].device)})
    if options.tunes:
        settings = tune_once([runner.piece.graph for runner in runners], settings)
    with Compiler(settings) as compiler:
        for runner in runners:
            graph = runner.piece.graph
            if options.tunes or options.names_log:
                sources = runner.sources([arguments[node] for node in runner.weights])
                runner.use(best_build(compiler, graph, sources), compiler.cache)
            else:
                runner.use(compiler.build(graph, options.chosen), compiler.cache)
