"""Inputs on which to try a model: the user's, or ones that are made up."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tunecli.core.errors import InputError, suggest
from tunecli.spec.importers.onnx.protos import attributes, declared_shape, fixed_shape

# Sizes to try for an axis that nobody has given one, by the rank of its tensor: a second of sound,
# frames, an image, a volume. The second set suits models that need longer or rounder sizes.
_GUESSES = ({2: 16_000, 3: 256, 4: 224, 5: 64}, {2: 256, 3: 16_384, 4: 256, 5: 128})
_TOKENS, _OTHER_SIZE = 128, 64
_STEP = 64  # keeps a size a multiple of any usual network's strides


def read_feeds(path: Path, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """From a file that numpy.savez wrote."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            feeds = {name: stored[name] for name in stored.files}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"{path} is no .npz file: write it with numpy.savez(file, **feeds)"
        ) from None
    for name, array in feeds.items():
        if name not in inputs:
            raise InputError(f"{path}: the model has no input {name!r}: {suggest(name, inputs)}")
        if array.dtype != (wanted := dtype_of(inputs[name])):
            raise InputError(
                f"{path}: {name} has dtype {array.dtype}, and the model takes {wanted}"
            )
    return feeds


def dtype_of(kind: Any) -> str | None:
    """NumPy's name, if it is a tensor of numbers."""
    code = kind.tensor_type.elem_type
    if code == onnx.TensorProto.STRING or code not in helper.get_all_tensor_dtypes():
        return None
    return str(helper.tensor_dtype_to_np_dtype(code))


def pin_channels(model: Any, inputs: Mapping[str, Any]) -> None:
    """Exporters may call the channels dynamic, though the first convolution fixes them."""
    weights = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Conv" and node.input[0] in inputs and node.input[1] in weights:
            dims = inputs[node.input[0]].tensor_type.shape.dim
            if len(dims) > 2 and dims[1].dim_value < 1:
                dims[1].dim_value = weights[node.input[1]][1] * attributes(node).get("group", 1)


def first_examples(inputs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Types to try, in which every open size is 1 for a batch, and something usual otherwise."""
    for guesses in _GUESSES:
        named: dict[Any, int] = {}
        found = dict(inputs)
        for name, kind in inputs.items():
            if (shape := declared_shape(kind)) is None:
                continue
            is_float = "float" in (dtype_of(kind) or "")
            usual = guesses.get(len(shape), _OTHER_SIZE) if is_float else _TOKENS
            for axis, size in enumerate(shape):
                if not isinstance(size, int):
                    guess = 1 if axis == 0 or "batch" in str(size).lower() else usual
                    guess = 3 if len(shape) == 4 and "channel" in str(size).lower() else guess
                    shape[axis] = named.setdefault(size, guess) if size else guess
            found[name] = helper.make_tensor_type_proto(kind.tensor_type.elem_type, shape)
        yield found


def other_examples(
    declared: Mapping[str, Any], first: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Types to try, with other sizes along the dynamic axes than `first` has.

    Not every model takes all that it declares, so each asks less of it than the one before.
    """
    tried: list[dict[str, Any]] = []
    for by_name, batch, others in [
        (True, "grow", "grow"),
        (False, "grow", "grow"),  # axes of one size may have to stay equal
        (False, "grow", "halve"),
        (False, "stay", "grow"),
        (False, "grow", "stay"),
    ]:
        sizes: dict[Any, int] = {}
        found = dict(first)
        for name, kind in first.items():
            if (shape := fixed_shape(kind)) is None:
                continue
            own = declared_shape(declared[name]) or [None] * len(shape)
            for axis, (size, label) in enumerate(zip(shape, own, strict=True)):
                if not isinstance(label, int):
                    grown = size + (_STEP * (len(sizes) + 1) if axis and size > 1 else 1)
                    changes = {"grow": grown, "halve": -(-size // 2), "stay": size}
                    group = (label or (name, axis)) if by_name else (size, not axis)
                    shape[axis] = sizes.setdefault(group, changes[others if axis else batch])
            found[name] = helper.make_tensor_type_proto(kind.tensor_type.elem_type, shape)
        if found not in tried:
            tried.append(found)
            yield found


def made_up_feeds(inputs: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Noise, but 1 for an index, a mask or a setting, and the tokens' number for a length."""
    rng, feeds = np.random.default_rng(seed), {}
    shapes = {name: fixed_shape(kind) for name, kind in inputs.items() if dtype_of(kind)}
    length = next((shape[-1] for shape in shapes.values() if shape and shape[1:]), 1)
    for name, shape in shapes.items():
        dtype = str(dtype_of(inputs[name]))
        if shape is None:
            continue
        if "float" in dtype and (shape[1:] or np.prod(shape) > 8):
            feeds[name] = rng.standard_normal(shape, np.float32).astype(dtype)
        else:
            counts = "int" in dtype and "len" in name.lower() and not shape[1:]
            feeds[name] = np.full(shape, length if counts else 1).astype(dtype)
    return feeds


def type_of(value: Any) -> Any:
    """None unless it is a tensor or a sequence of them."""
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        code = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, None))
    if not isinstance(value, np.ndarray):
        return None
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
