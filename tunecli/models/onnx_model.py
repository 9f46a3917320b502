"""An ONNX model as a SPEC: read, given example inputs, and divided into turns."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tunecli.core.errors import InputError
from tunecli.core.machine import usable_cores
from tunecli.models.agreement import distance
from tunecli.models.cache import digest
from tunecli.ops.workload import Workload
from tunecli.runtime.host import HostTurn, has_host, host_reason
from tunecli.runtime.model import Port
from tunecli.spec.importers.onnx import examples, files
from tunecli.spec.importers.onnx.division import Division
from tunecli.spec.importers.onnx.graph import Graph
from tunecli.spec.importers.onnx.protos import (
    attributes,
    declared_shape,
    fixed_shape,
    is_random,
    label,
)
from tunecli.spec.importers.onnx.translation import Piece
from tunecli.spec.workloads import MAX_NAME
from tunecli.spec.writing import merged, one_line

_NAMES_SHOWN = 3

_warn = logging.getLogger(__name__).warning


class OnnxModel:
    """`shapes` are as --shape gives them, and `feeds_file` is that of --inputs."""

    def __init__(self, path: Path, shapes: Sequence[str] = (), feeds_file: Path | None = None):
        self.path, self.name = path, one_line(path.stem)
        self.proto = proto = files.load(path)
        files.load_weights(proto, path)
        with files.undamaged(path):
            files.check_whole(proto)
            self.declared = files.declared_inputs(proto)
            given = examples.read_feeds(feeds_file, self.declared) if feeds_file else {}
            asked = files.shaped_inputs(proto, shapes)
            asked |= {name: _type_of(array) for name, array in given.items()}
            self._check_sizes(asked)
            self.is_dynamic = any(fixed_shape(kind) is None for kind in self.declared.values())
            self.guessed = any(fixed_shape(kind) is None for kind in asked.values())
            self.inputs = examples.with_example_sizes(asked)
            self.feeds = examples.made_up_feeds(self.inputs) | given
            self.graph = Graph(proto, self.inputs)
            if seen := self._observed():
                self.graph = Graph(proto, self.inputs, seen)
            self.division = Division(self.graph)

    def _check_sizes(self, asked: dict[str, Any]) -> None:
        for name, kind in asked.items():
            own, shape = declared_shape(self.declared[name]), declared_shape(kind)
            if own is None and shape is None and examples.dtype_of(kind):
                raise InputError(
                    f"{self.path} does not say how many axes {name!r} has: give an example, "
                    f"as in --shape {one_line(name)}=1x3x224x224"
                )
            if own is not None and not _port(name, self.declared[name]).fits(shape or ()):
                raise InputError(f"{self.path}: {name} has the shape {own}, and cannot be {shape}")

    def _observed(self) -> dict[str, Any]:
        """The types that only a run can tell, such as those of a length that the graph computes."""
        unknown = [name for name in self.graph.failures if self._is_in_file(name)]
        if not unknown or not has_host():
            return {}
        outputs, count = self.proto.graph.output, len(self.proto.graph.output)
        for name in unknown:
            if name not in self.graph.outputs:
                outputs.add(name=name)
        try:
            runs = self._run_original(unknown, 1)
        finally:
            del outputs[count:]
        types = {name: _type_of(x) for run in runs for name, x in zip(unknown, run, strict=True)}
        return {name: kind for name, kind in types.items() if kind}

    def _is_in_file(self, name: str) -> bool:
        return name in self.graph.origin(self.graph.producers[name]).output

    def _run_original(self, outputs: Sequence[str], times: int) -> list[Sequence[Any]]:
        """No runs, with a warning, if ONNX Runtime lacks an operator that we have."""
        try:
            turn = HostTurn(serialised(self.proto), list(self.feeds), outputs, usable_cores())
        except InputError as error:
            if not hasattr(self, "division") or self.division.left:
                raise InputError(f"{self.path}: {error}") from None
            _warn("%s is not compared with the original. %s", self.path, error)
            return []
        try:
            return [turn(list(self.feeds.values())) for _ in range(times)]
        except Exception as error:  # ONNX Runtime's share no base
            raise InputError(
                f"{self.path} does not run on {self.example()}: {host_reason(error)}\n"
                "Give sizes that suit it with --shape, or real inputs with --inputs FILE.npz"
            ) from None

    @cached_property
    def _runs(self) -> list[Sequence[Any]]:
        names = [value.name for value in self.proto.graph.output]
        times = 2 if any(map(is_random, self.graph.nodes)) else 1
        return self._run_original(names, times) if has_host() else []

    @property
    def expected(self) -> Sequence[Any] | None:
        """ONNX Runtime's outputs for the feeds, if it is installed and has the operators."""
        return self._runs[0] if self._runs else None

    @property
    def is_random(self) -> bool:
        """With these feeds, which may turn its noise off."""
        return bool(self._runs[1:] and distance(*self._runs))

    def example(self) -> str:
        shapes = (f"{one_line(name)} {list(x.shape)}" for name, x in self.feeds.items())
        return ", ".join(shapes) or "no inputs"

    @cached_property
    def key(self) -> str:
        """Of what it computes, whatever its weights; then, after a _, of the example's sizes."""
        graph = self.graph
        nodes = [
            (
                node.op_type,
                [graph.static_shape(x) for x in node.input if x in graph.initializers],
                {
                    k: repr(v)
                    for k, v in attributes(node).items()
                    if isinstance(v, int | str | list)
                },
            )
            for node in graph.nodes
        ]
        ports = [vars(port) for port in self.ports(self.proto.graph.input)]
        sizes = [list(x.shape) for x in self.feeds.values()]
        return f"{digest(nodes, ports)[:16]}_{digest(sizes)[:8]}"

    def ports(self, values: Sequence[Any]) -> list[Port]:
        weights = set() if values is self.proto.graph.output else self.graph.initializers
        return [_port(v.name, v.type) for v in values if v.name not in weights]

    def about(self) -> dict[str, Any]:
        """As ONNX Runtime's get_modelmeta gives it."""
        proto = self.proto
        return {
            "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
            "description": proto.doc_string,
            "domain": proto.domain,
            "graph_description": proto.graph.doc_string,
            "graph_name": proto.graph.name,
            "producer_name": proto.producer_name,
            "version": proto.model_version,
        }

    @property
    def pieces(self) -> list[Piece]:
        return [share.piece for share in self.division.shares if share.piece]

    def workloads(self) -> list[Workload]:
        """Those of its nodes. Equal ones are one, with a count."""
        found = [workload for piece in self.pieces for workload in piece.graph.workloads()]
        return merged(replace(w, name=one_line(f"{self.name}.{w.name}")[:MAX_NAME]) for w in found)

    def reasons(self, places: Sequence[int] | None = None) -> list[str]:
        """Why the host has these nodes, or all of its own: a line each, the most work first."""
        division, groups = self.division, defaultdict(list)
        for at in division.left if places is None else places:
            groups[f"{division.nodes[at].op_type}: {division.left[at]}"].append(at)
        lines = []
        for why in sorted(groups, key=lambda why: -sum(map(division.work, groups[why]))):
            names = [label(division.nodes[at])[:80] for at in sorted(groups[why])]
            more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
            lines.append(one_line(f"{why} ({', '.join(names[:_NAMES_SHOWN])}{more})"))
        return lines

    def heaviest(self, places: Sequence[int]) -> tuple[str, str, str | None]:
        """A turn of the host by its main node: a name, the operator, and why it is there."""
        if not places:
            return "constants", "Constant", None
        division = self.division
        node = division.nodes[at := max(places, key=division.work)]
        more = f" and {len(places) - 1} more" if places[1:] else ""
        return label(node) + more, node.op_type, division.left.get(at)

    @property
    def host_share(self) -> float:
        """Of the work, roughly."""
        division = self.division
        whole = sum(division.work(at) for share in division.shares for at in share.places)
        return sum(map(division.work, division.left)) / max(whole, 1)

    def warn_if_mostly_left(self) -> None:
        if self.host_share > 0.5:
            _warn(
                "%s: most of its work is left to ONNX Runtime, above all %s. "
                "`tunecli show` lists all that is left",
                *(self.path, self.reasons()[0]),
            )


def open_models(
    paths: Sequence[Path], shapes: Sequence[str], feeds_file: Path | None
) -> list[OnnxModel]:
    models: dict[str, OnnxModel] = {}
    for path in {path.resolve(): path for path in paths}.values():
        model = OnnxModel(path, shapes, feeds_file)
        if other := models.get(model.name):
            raise InputError(f"{other.path} and {path} would both be {model.name!r}: rename one")
        models[model.name] = model
    return list(models.values())


def serialised(model: Any) -> bytes:
    try:
        return model.SerializeToString()
    except Exception:  # each of protobuf's implementations has its own
        raise InputError("ONNX Runtime cannot be given more than 2 GB of a model") from None


def _type_of(value: Any) -> Any:
    """None unless it is a tensor or a sequence of them."""
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        code = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, None))
    if not isinstance(value, np.ndarray):
        return None
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _port(name: str, kind: Any) -> Port:
    shape = declared_shape(kind)
    return Port(name, _type_name(kind), shape or [], examples.dtype_of(kind), shape is not None)


def _type_name(kind: Any) -> str:
    """As ONNX Runtime writes it."""
    element = onnx.TensorProto.DataType.Name
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            key = element(kind.map_type.key_type).lower()
            return f"map({key},{_type_name(kind.map_type.value_type)})"
    return f"tensor({element(kind.tensor_type.elem_type).lower()})"
