"""An ONNX model as a SPEC: read, given example inputs, and divided into turns."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from onnx import helper
from pydantic import PositiveInt, TypeAdapter, ValidationError

from tunecli.core.errors import InputError
from tunecli.core.log import read_lines
from tunecli.core.records import LOG_VERSION
from tunecli.models.cache import digest
from tunecli.models.example import Example
from tunecli.ops.workload import Workload
from tunecli.runtime.host import has_host
from tunecli.runtime.model import Port
from tunecli.spec.importers.onnx import examples, files
from tunecli.spec.importers.onnx.division import Division
from tunecli.spec.importers.onnx.protos import declared_shape, fixed_shape, label
from tunecli.spec.importers.onnx.sizes import Samples
from tunecli.spec.importers.onnx.translation import Piece
from tunecli.spec.workloads import MAX_NAME
from tunecli.spec.writing import merged, one_line

_NAMES_SHOWN = 3
_SHARE_FOR_ANY_SIZE = 0.15  # of the work, that is worth giving up so as never to compile again
_LARGE_EXAMPLE = 1 << 20  # elements of its inputs

_warn = logging.getLogger(__name__).warning


class OnnxModel:
    """`shapes` are as --shape gives them, and `feeds_file` is that of --inputs.

    With neither, the sizes are those for which it was last tuned into the `log`. Without
    `any_size`, as on a GPU, its turns are compiled for each size that comes.
    """

    def __init__(
        self,
        path: Path,
        shapes: Sequence[str] = (),
        feeds_file: Path | None = None,
        log: Path | None = None,
        any_size: bool = True,
    ) -> None:
        self.path, self.name = path, one_line(path.stem)
        self.proto = proto = files.load(path)
        files.load_weights(proto, path)
        with files.undamaged(path):
            files.check_whole(proto)
            self.declared = files.declared_inputs(proto)
            self.is_dynamic = any(fixed_shape(kind) is None for kind in self.declared.values())
            given = examples.read_feeds(feeds_file, self.declared) if feeds_file else {}
            self._tuned = {} if shapes or given else self._logged_shapes(log)
            asked = files.shaped_inputs(proto, shapes)
            asked |= {name: examples.type_of(array) for name, array in given.items()}
            for name in asked.keys() & self._tuned.keys():
                code = asked[name].tensor_type.elem_type
                asked[name] = helper.make_tensor_type_proto(code, self._tuned[name])
            self._check_sizes(asked)
            examples.pin_channels(proto, asked)
            self.guessed = any(fixed_shape(kind) is None for kind in asked.values())
            self.example = self._first_example(asked, given)
            self.graph, self.feeds = self.example.graph, self.example.feeds
            self._second = self._second_example() if any_size else None
            self.division = self._divided()

    def _first_example(self, asked: dict[str, Any], given: dict[str, Any]) -> Example:
        usual, *others = examples.first_examples(asked)
        for inputs in [usual, *others] if self.guessed else ():
            with contextlib.suppress(InputError):
                example = Example(self.path, self.proto, inputs, given)
                if example.suits_the_layers:
                    return example
        return Example(self.path, self.proto, usual, given)

    def _second_example(self) -> Example | None:
        """One in which the sizes that may vary are others, if the model runs on any such."""
        if not (self.is_dynamic or self.graph.uninferred):
            return None
        declared = files.declared_inputs(self.proto)
        examples.pin_channels(self.proto, declared)
        for inputs in examples.other_examples(declared, self.example.inputs):
            with contextlib.suppress(InputError):
                second = Example(self.path, self.proto, inputs, {}, seed=1)
                known = second.graph.failures.keys() <= self.graph.failures.keys()
                if known and second.suits_the_layers:
                    return second
        return None

    def _divided(self) -> Division:
        """Into turns that take every size, unless that would leave much more to the host."""
        if not self._second:
            return Division(self.graph)
        free = Division(self.graph, Samples(self._second.graph, self._tuned))
        if not free.left:
            return free
        fixed = Division(self.graph)
        as_good = free.host_share <= fixed.host_share + _SHARE_FOR_ANY_SIZE
        return free if as_good and (has_host() or fixed.left) else fixed

    def examples_to_check(self) -> list[Example]:
        """The second too, if no turn must be compiled for it and it is not large."""
        if (second := self._second) and self.takes_any_size:
            shapes = [second.graph.static_shape(name) or () for name in second.inputs]
            with contextlib.suppress(InputError):  # ONNX Runtime refuses these made-up inputs
                if sum(map(math.prod, shapes)) <= _LARGE_EXAMPLE and second.expected:
                    return [self.example, second]
        return [self.example]

    @property
    def takes_any_size(self) -> bool:
        return any(piece.graph.symbols for piece in self.pieces)

    def log_line(self) -> dict[str, Any]:
        """The shapes that it is tuned for, so that later commands need not be told them."""
        names = [*self.feeds, *(name for piece in self.pieces for name in piece.shapes)]
        shapes = {name: self._tuned.get(name) or self.graph.shape(name) for name in names}
        return {"version": LOG_VERSION, "kind": "sizes", "key": self._structure, "shapes": shapes}

    def _logged_shapes(self, log: Path | None) -> dict[str, list[int]]:
        lines = read_lines(log, [self._structure]) if log and log.is_file() else ()
        found = [line.get("shapes") for line in lines if line.get("kind") == "sizes"]
        with contextlib.suppress(ValidationError, IndexError):
            return TypeAdapter(dict[str, list[PositiveInt]]).validate_python(found[-1])
        return {}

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

    @cached_property
    def _structure(self) -> str:
        """A hash of what it computes, whatever its weights."""
        graph = self.proto.graph
        weights = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
        nodes = [
            (
                node.op_type,
                [weights.get(name) for name in node.input],
                [(a.name, a.i, list(a.ints), a.s.hex()) for a in node.attribute],
            )
            for node in graph.node
        ]
        return digest(nodes, [vars(port) for port in self.input_ports])[:16]

    @property
    def key(self) -> str:
        sizes = [list(x.shape) for x in self.feeds.values()]
        return f"{self._structure}_{digest(sizes)[:8]}"

    @property
    def input_ports(self) -> list[Port]:
        return [_port(name, kind) for name, kind in self.declared.items()]

    @property
    def output_ports(self) -> list[Port]:
        return [_port(value.name, value.type) for value in self.proto.graph.output]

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

    def warn_if_mostly_left(self) -> None:
        if self.division.host_share > 0.5:
            _warn(
                "%s: most of its work is left to ONNX Runtime, above all %s. "
                "`tunecli show` lists all that is left",
                *(self.path, self.reasons()[0]),
            )


def open_models(
    paths: Sequence[Path], shapes: Sequence[str], feeds_file: Path | None, log: Path, any_size: bool
) -> list[OnnxModel]:
    models: dict[str, OnnxModel] = {}
    for path in {path.resolve(): path for path in paths}.values():
        model = OnnxModel(path, shapes, feeds_file, log, any_size)
        if other := models.get(model.name):
            raise InputError(f"{other.path} and {path} would both be {model.name!r}: rename one")
        models[model.name] = model
    return list(models.values())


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
