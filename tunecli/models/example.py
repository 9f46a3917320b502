"""An ONNX model on one set of inputs: its shapes there, and ONNX Runtime's outputs."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tunecli.core.errors import InputError
from tunecli.core.machine import usable_cores
from tunecli.models.agreement import distance
from tunecli.runtime.host import HostTurn, has_host, host_reason
from tunecli.spec.importers.onnx import examples
from tunecli.spec.importers.onnx.graph import ModelGraph
from tunecli.spec.importers.onnx.protos import is_random
from tunecli.spec.writing import one_line


class Example:
    """`inputs` has their types. Values that are not `given` are made up."""

    def __init__(
        self,
        path: Path,
        proto: Any,
        inputs: Mapping[str, Any],
        given: Mapping[str, Any],
        seed: int = 0,
    ) -> None:
        self._path, self._proto, self.inputs, self._given = path, proto, inputs, given
        self._seed, self.graph = seed, ModelGraph(proto, inputs)
        if seen := self._observed():
            self.graph = ModelGraph(proto, inputs, seen)

    @cached_property
    def feeds(self) -> dict[str, Any]:
        return examples.made_up_feeds(self.inputs, self._seed) | dict(self._given)

    def __str__(self) -> str:
        shapes = (f"{one_line(name)} {list(x.shape)}" for name, x in self.feeds.items())
        return ", ".join(shapes) or "no inputs"

    @property
    def suits_the_layers(self) -> bool:
        """False if it is too small to leave some convolution an output."""
        layers = (node for node in self.graph.nodes if "Conv" in node.op_type)
        shapes = (self.graph.static_shape(node.output[0]) for node in layers)
        return not any(0 in shape[2:] for shape in shapes if shape)

    def _observed(self) -> dict[str, Any]:
        """The types that only a run can tell, such as those of a length that the graph computes."""
        graph = self.graph
        unknown = [x for x in graph.failures if x in graph.origin(graph.producers[x]).output]
        if not unknown or not has_host():
            return {}
        outputs, count = self._proto.graph.output, len(self._proto.graph.output)
        for name in unknown:
            if name not in graph.outputs:
                outputs.add(name=name)
        try:
            values = self._run(self._original(unknown))
        finally:
            del outputs[count:]
        types = {name: examples.type_of(x) for name, x in zip(unknown, values, strict=True)}
        return {name: kind for name, kind in types.items() if kind}

    def _original(self, outputs: Sequence[str]) -> HostTurn:
        try:
            # With one seed, a length that chance decides is the same for every command.
            return HostTurn(serialised(self._proto), [*self.feeds], outputs, usable_cores(), seed=1)
        except InputError as error:
            raise InputError(f"{self._path}: {error}") from None

    def _run(self, original: HostTurn) -> Sequence[Any]:
        try:
            return original(list(self.feeds.values()))
        except Exception as error:  # ONNX Runtime's share no base
            raise InputError(
                f"{self._path} does not run on {self}: {host_reason(error)}\n"
                "Give sizes that suit it with --shape, or real inputs with --inputs FILE.npz"
            ) from None

    @cached_property
    def _runs(self) -> list[Sequence[Any]]:
        if not has_host():
            return []
        try:
            original = self._original([value.name for value in self._proto.graph.output])
        except InputError as error:  # it lacks some that we have, such as Conv in float64
            logging.getLogger(__name__).warning("only its nodes are checked: %s", error)
            return []
        times = 2 if any(map(is_random, self.graph.nodes)) else 1
        return [self._run(original) for _ in range(times)]

    @property
    def expected(self) -> Sequence[Any] | None:
        """ONNX Runtime's outputs, if it is installed and has the operators."""
        return self._runs[0] if self._runs else None

    @property
    def is_random(self) -> bool:
        """With these feeds, which may turn its noise off."""
        return bool(self._runs[1:] and distance(*self._runs))


def serialised(model: Any) -> bytes:
    try:
        return model.SerializeToString()
    except Exception:  # each of protobuf's implementations has its own
        raise InputError("ONNX Runtime cannot be given more than 2 GB of a model") from None
