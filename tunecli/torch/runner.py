"""Calling one compiled piece of a PyTorch model, with whatever weights it has at the time."""

import contextlib
import ctypes
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import fx

from tunecli.models.agreement import AGREEMENT
from tunecli.models.cache import Cache
from tunecli.models.compiler import Built
from tunecli.runtime.arrays import is_capturing
from tunecli.runtime.kernel import BoundKernel
from tunecli.torch import assembly, gpu
from tunecli.torch.dynamic import value_at
from tunecli.torch.translation import Piece, Translation, memory_order
from tunecli.torch.watching import Watch, address, as_array

Tensors = Sequence[Any]

_MOST_DISAGREEMENTS = 3  # an input such as all zeros can make a model amplify its own rounding
_SLICE = 1 << 17  # elements


class Runner:
    """Dynamo gives one graph to all models of a kind, so it binds each set of weights apart."""

    def __init__(self, module: fx.GraphModule, translation: Translation, piece: Piece) -> None:
        self.piece, self._module, self._translation = piece, module, translation
        self.weights = assembly.weights_of(piece, translation)
        values, self.device = translation.values, translation.device
        self._input_orders = [memory_order(values[node]) for node in piece.inputs]
        self._outputs = [(values[n].dtype, memory_order(values[n])) for n in piece.outputs]
        self._at_sizes = lru_cache(256)(self._for_sizes)
        self._bindings: dict[tuple[int, ...], tuple[Watch, BoundKernel]] = {}  # by the addresses
        self._binding = threading.RLock()
        self._disagreements = 0

    def use(self, built: Built, cache: Cache) -> None:
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            self.built, self._cache, self._kernel = built, cache, built.open()
        self._on_gpu = built.entry["machine"]["target"] == "cuda"
        self._checked = bool(cache.read(f"{built.key}_checked"))

    def sources(self, weights: Sequence[Any]) -> dict[str, Any]:
        """The arrays from which the graph's constants are made."""
        with torch.no_grad():
            found = zip(self.piece.sources, self._compute_sources(*weights), strict=True)
            return {node.name: as_array(tensor) for node, tensor in found}

    @cached_property
    def _compute_sources(self) -> Callable[..., Any]:
        return assembly.part(self._module, self._translation, self.weights, self.piece.sources)

    @cached_property
    def _original(self) -> Callable[..., Any]:
        given = [*self.weights, *self.piece.inputs, *self._translation.size_nodes.values()]
        return assembly.part(self._module, self._translation, given, self.piece.outputs)

    def _for_sizes(self, sizes: Sequence[int]) -> tuple[list[Any], list[Any]]:
        """The outputs' layouts, and the inputs that only tell a size."""
        named = dict(zip(self._translation.size_nodes, sizes, strict=True))
        layouts = [
            [[value_at(n, named) for n in part] for part in pair] for pair in self.piece.layouts
        ]
        telling = self.piece.graph.inputs[len(self.piece.inputs) :]
        counts = [value_at(tensor.size, named) for tensor in telling]
        return layouts, [torch.empty(n, dtype=torch.uint8, device="cpu") for n in counts]

    def __call__(self, weights: Tensors, inputs: Tensors, sizes: Sequence[int]) -> Tensors:
        if self._on_gpu and is_capturing():
            return self._capture(weights, inputs, sizes)
        if not self._checked:
            return self._call_and_check(weights, inputs, sizes)
        return self._run(weights, inputs, sizes)

    def _run(self, weights: Tensors, inputs: Tensors, sizes: Sequence[int]) -> Tensors:
        watch, bound = self._bindings.get(tuple(map(address, weights)), (None, None))
        if not (watch and bound and watch.holds(weights)):
            del watch, bound  # the old packed weights are freed before new ones are made
            bound = self._bind(weights)
        return self._launch(bound, inputs, sizes)

    def _capture(self, weights: Tensors, inputs: Tensors, sizes: Sequence[int]) -> Tensors:
        """Into a CUDA graph. Nothing may wait for the GPU meanwhile, as checking and packing do."""
        watch, bound = self._bindings.get(tuple(map(address, weights)), (None, None))
        if self._checked and watch and bound and watch.is_untouched(weights):
            gpu.keep_for_graph(bound, weights)
            return self._launch(bound, inputs, sizes)
        if self._disagreements < _MOST_DISAGREEMENTS:
            gpu.warn_of_capturing_too_early()
        return self._original(*weights, *inputs, *sizes)

    def _launch(self, bound: BoundKernel, inputs: Tensors, sizes: Sequence[int]) -> Tensors:
        dense = [x.permute(order) for x, order in zip(inputs, self._input_orders, strict=True)]
        layouts, telling = self._at_sizes(sizes)
        outputs, written = [], []
        for (shape, strides), (dtype, order) in zip(layouts, self._outputs, strict=True):
            outputs.append(torch.empty_strided(shape, strides, dtype=dtype, device=self.device))
            written.append(outputs[-1].permute(order))
        bound(*dense, *telling, out=written if len(written) > 1 else written[0])
        return outputs

    def _bind(self, weights: Sequence[Any]) -> BoundKernel:
        with self._binding:
            key = tuple(map(address, weights))
            self._bindings.pop(key, None)
            # The watch comes first, so that it sees a write that happens during the packing.
            watch = Watch(weights, lambda: self._bindings.pop(key, None) and None)
            bound = self._kernel.bind(**self.piece.graph.constant_arrays(self.sources(weights)))
            key = tuple(map(address, weights))  # the watch may have moved them
            self._bindings[key] = watch, bound
            return bound

    def _call_and_check(self, weights: Tensors, inputs: Tensors, sizes: Sequence[int]) -> Tensors:
        """New code must first give PyTorch's own result, on real weights and inputs."""
        with gpu.without_tf32() if self._on_gpu else contextlib.nullcontext():
            theirs = self._original(*weights, *inputs, *sizes)
        if self._disagreements >= _MOST_DISAGREEMENTS:
            return theirs
        ctypes.CDLL(None).malloc_trim(0)  # or PyTorch's freed tensors would add to our peak
        ours = self._run(weights, inputs, sizes)
        if all(map(_agree, ours, theirs)):
            self._checked = bool(self._cache.write(f"{self.built.key}_checked", {"agreed": True}))
            return ours
        self._disagreements += 1
        if self._disagreements == _MOST_DISAGREEMENTS:
            self._bindings.clear()
            warnings.warn(
                f"tunecli's result for the layers from {self.piece.graph.nodes[0].name!r} on "
                f"differs from PyTorch's by more than {AGREEMENT:g}, so PyTorch runs them",
                stacklevel=2,
            )
        return theirs


def _agree(ours: Any, theirs: Any) -> bool:
    """In slices, since copies of a large output would raise the process's peak memory."""
    order = memory_order(ours)  # in any other, `reshape` would copy them whole
    slices = (each.permute(order).reshape(-1).split(_SLICE) for each in (ours, theirs))
    error = size = 0.0
    for own, other in zip(*slices, strict=True):
        finite = other.isfinite()
        if not torch.equal(finite, own.isfinite()):
            return False
        own, other = (each.double().where(finite, 0) for each in (own, other))
        error = math.hypot(error, torch.linalg.vector_norm(own - other))
        size = math.hypot(size, torch.linalg.vector_norm(other))
    return error <= max(AGREEMENT, 16 * torch.finfo(ours.dtype).eps) * size
