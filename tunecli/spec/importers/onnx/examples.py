"""Inputs on which to try a model: the user's, or ones that are made up."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tunecli.core.errors import InputError, suggest
from tunecli.spec.importers.onnx.protos import declared_shape, fixed_shape

_TOKENS = 128
_SIZES_BY_RANK = {2: 16_000, 3: 256, 4: 224}  # of floats: a second of sound, frames, an image
_OTHER_SIZE = 64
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


def with_example_sizes(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Every size that is still open becomes 1 for a batch, and something usual otherwise."""
    named: dict[Any, int] = {}
    found = dict(inputs)
    for name, kind in inputs.items():
        if fixed_shape(kind) is not None or (shape := declared_shape(kind)) is None:
            continue
        usual = _SIZES_BY_RANK.get(len(shape), _OTHER_SIZE)
        usual = usual if "float" in (dtype_of(kind) or "") else _TOKENS
        sizes = []
        for axis, size in enumerate(shape):
            if not isinstance(size, int):
                channels = len(shape) == 4 and "channel" in str(size).lower()
                guess = 1 if axis == 0 or "batch" in str(size).lower() else 3 if channels else usual
                size = named.setdefault(size, guess) if size else guess
            sizes.append(size)
        found[name] = helper.make_tensor_type_proto(kind.tensor_type.elem_type, sizes)
    return found


def other_examples(
    declared: Mapping[str, Any], first: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Types with other sizes along the dynamic axes. Each suits more models than the one before:
    the axes differ unless they have one name; unless they had one size; and those of 1 stay."""
    for by_name, with_batch in (True, True), (False, True), (False, False):
        sizes: dict[Any, int] = {}
        found = dict(first)
        for name, kind in first.items():
            if (shape := fixed_shape(kind)) is None:
                continue
            own = declared_shape(declared[name]) or [None] * len(shape)
            for axis, (size, label) in enumerate(zip(shape, own, strict=True)):
                if not isinstance(label, int) and (size > 1 or with_batch):
                    is_batch = not axis and len(shape) > 1
                    step = 1 if is_batch or size < 8 else _STEP * (len(sizes) + 1)
                    group = (label or (name, axis)) if by_name else size
                    shape[axis] = sizes.setdefault(group, size + step)
            found[name] = helper.make_tensor_type_proto(kind.tensor_type.elem_type, shape)
        yield found


def made_up_feeds(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Noise, but 1 for an index, a mask or a setting, and the tokens' number for a length."""
    rng, feeds = np.random.default_rng(0), {}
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
