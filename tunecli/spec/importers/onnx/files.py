"""Reading a model's file and its weights, and the sizes that --shape gives its inputs."""

import graphlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import numpy_helper

from tunecli.core.errors import InputError, suggest
from tunecli.ops.fields import MAX_EXTENT, listed
from tunecli.spec.importers.onnx.protos import reads, subgraphs


def load(path: Path) -> Any:
    """Without its external weights. Local functions are inlined, and the nodes are in order."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        _sort(model.graph)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # protobuf's and ONNX's own, which share no base
        raise InputError(f"{path} is not an ONNX model: {error}") from None
    return model


@contextmanager
def undamaged(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is a damaged ONNX model ({error}); export it again") from None


def check_whole(model: Any) -> None:
    """Raises ValueError unless all that is read is there."""
    graph = model.graph
    if not graph.output:
        raise ValueError("it has no outputs")
    known = {value.name for value in (*graph.input, *graph.initializer)}
    known.update(tensor.values.name for tensor in graph.sparse_initializer)
    for name in (name for node in graph.node for name in node.output if name):
        if name in known:
            raise ValueError(f"two things make {name!r}")
        known.add(name)
    wanted = [name for node in graph.node for name in node.input if name]
    for name in {*wanted, *(value.name for value in graph.output)} - known:
        raise ValueError(f"nothing makes {name!r}")
    for tensor in graph.initializer:
        try:
            numpy_helper.to_array(tensor)
        except ValueError:
            raise ValueError(f"the data of {tensor.name!r} does not fit its shape") from None


def _sort(graph: Any) -> None:
    """The standard asks for this order, but ONNX Runtime does not, so some files lack it."""
    makers = {name: at for at, node in enumerate(graph.node) for name in node.output}
    sources = {
        at: [makers[name] for name in reads(node) if name in makers]
        for at, node in enumerate(graph.node)
    }
    if any(source > at for at in sources for source in sources[at]):
        nodes = [graph.node[at] for at in graphlib.TopologicalSorter(sources).static_order()]
        graph.ClearField("node")
        graph.node.extend(nodes)


def _tensors(graph: Any) -> Iterator[Any]:
    sparse = list(graph.sparse_initializer)
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors)
            sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
        for inner in subgraphs(node):
            yield from _tensors(inner)
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def load_weights(model: Any, path: Path) -> None:
    """Into the model, so that nothing which is given the model reads a file."""
    model.ClearField("functions")  # they were inlined
    for tensor in _tensors(model.graph):
        load_tensor(tensor, path)


def load_tensor(tensor: Any, path: Path) -> None:
    """Its data, if that is in a file beside the model at `path`."""
    if tensor.data_location != tensor.EXTERNAL:
        return
    where = {entry.key: entry.value for entry in tensor.external_data}
    location = where.get("location", "")
    place = f"{path}: the weights of {tensor.name!r} are in {location!r}"
    try:
        file = (path.parent / location).resolve()
        # A model hub's cache links both the model and its weights into another folder.
        if not any(map(file.is_relative_to, (path.parent.resolve(), path.resolve().parent))):
            raise InputError(f"{place}, which is outside the model's folder")
        if not file.is_file():
            raise InputError(f"{place}, which is missing: put that file beside the model")
        size, offset = file.stat().st_size, int(where.get("offset", 0))
        length = int(where.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise InputError(f"{place}, which is cut short: it has only {size:,} bytes")
        with file.open("rb") as stream:
            stream.seek(offset)
            tensor.raw_data = stream.read(length)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{place}, which cannot be read: {error}") from None
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def declared_inputs(model: Any) -> dict[str, Any]:
    """Copies of the types of what a caller must give."""
    weights = {tensor.name for tensor in model.graph.initializer}
    weights |= {tensor.values.name for tensor in model.graph.sparse_initializer}
    return {
        value.name: onnx.TypeProto.FromString(value.type.SerializeToString())
        for value in model.graph.input
        if value.name not in weights
    }


def shaped_inputs(model: Any, shapes: Sequence[str]) -> dict[str, Any]:
    """With each --shape applied: INPUT=1x3x224x224, DIMENSION=8, or the only input's sizes."""
    inputs = declared_inputs(model)
    dims = [dim for kind in inputs.values() for dim in kind.tensor_type.shape.dim]
    symbols = {d.dim_param: [e for e in dims if e.dim_param == d.dim_param] for d in dims}
    symbols.pop("", None)
    for shape in shapes:
        name, _, text = shape.rpartition("=")
        words = listed(text)
        if not all(re.fullmatch("[0-9]+", str(w)) and 0 < float(w) <= MAX_EXTENT for w in words):
            raise InputError(f"--shape {shape!r}: write INPUT=1x3x224x224 or DIMENSION=8")
        name = name or (next(iter(inputs)) if len(inputs) == 1 else "")
        if name in inputs:
            declared = inputs[name].tensor_type.shape.dim
            chosen = list(declared) or [declared.add() for _ in words]
            if len(chosen) != len(words):
                raise InputError(f"--shape {shape!r}: {name} has {len(chosen)} dimensions")
        elif name in symbols and len(words) == 1:
            chosen, words = symbols[name], words * len(symbols[name])
        else:
            remedy = "give it one size" if name in symbols else suggest(name, [*inputs, *symbols])
            raise InputError(f"--shape {shape!r} names no input of the model; {remedy}")
        for dim, word in zip(chosen, words, strict=True):
            dim.dim_value = int(word)
    return inputs
