"""Libraries from release 0.1, which have no seal to check their manifest against.

TVM has written each function's parameters into them, for its own error messages:

    main(input: Tensor([T.int64(1), T.int64(8)], float32), packed: Tensor([packed_bytes], uint8), …
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tunecli.core.tensors import Signature, Tensor

_ALIGNMENT = 64  # of every size of an x86 kernel's memory
_SPARE_FACTOR, _MOST_SPARE_BYTES = 32, 1 << 30
_FIXED_TENSOR = re.compile(r"(?:^|, )([^\s:,]+): Tensor\(\[([\d, ]*)\], (\w+)\)")


class Disagreement(Exception):
    """An entry does not describe its library."""


def unsealed_signature(library: bytes, entry: dict[str, Any]) -> Signature:
    try:
        signature = Signature.from_json(entry["signature"])
    except (TypeError, KeyError) as error:
        raise Disagreement(f"signature: {error}") from None
    if not entry["file"].startswith(f"{entry['key']}-"):
        raise Disagreement(f"its key is not that of {entry['file']}")
    if signature.freed or not _takes(library, signature, str(entry.get("template"))):
        raise Disagreement(f"its signature is not that of {entry['file']}")
    if entry["machine"]["target"] != "x86" or not signature.managed:
        return signature
    return _with_memory_to_spare(signature)


def _takes(library: bytes, signature: Signature, template: str) -> bool:
    main = _parameters(library, "main")
    if main.endswith("threads: int64") != signature.managed:
        return False
    if not signature.managed:
        tensors = [*signature.inputs, *signature.outputs]
        if signature.shared_bytes:
            tensors.append(Tensor("scratch", (signature.shared_bytes,), "uint8"))
        if template.endswith(".generic"):
            return _lists(main, tensors, signature.inputs)
        # A plugin's own TIR may call its parameters anything, and leave their shapes open.
        all_fixed = main and len(_FIXED_TENSOR.findall(main)) == main.count("Tensor(")
        return not all_fixed or _lists(main, tensors, ())
    variables, constants = signature.variables, signature.constants
    packs = _lists(_parameters(library, "pack"), constants, constants)
    return packs and _lists(main, variables + signature.outputs, variables)


def _parameters(library: bytes, function: str) -> str:
    found = re.search(rb"\0%b\(([^\0]*: Tensor\([^\0]*)\)\0" % function.encode(), library)
    return re.sub(r"T\.int\d+\((\d+)\)", r"\1", found[1].decode(errors="replace")) if found else ""


def _lists(parameters: str, tensors: Sequence[Tensor], named: Sequence[Tensor]) -> bool:
    """Whether those of a fixed shape are these tensors. The first ones have `named`'s names."""
    found = _FIXED_TENSOR.findall(parameters)
    kinds = [(", ".join(map(str, tensor.shape)), tensor.dtype) for tensor in tensors]
    if [(shape, dtype) for _, shape, dtype in found] != kinds:
        return False
    return all(tensor.name == name for tensor, (name, _, _) in zip(named, found, strict=False))


def _with_memory_to_spare(signature: Signature) -> Signature:
    """Nothing says how much a library needs, so it gets enough to survive a lost digit.

    Its offsets are compiled in, so more does no harm. Pages that are never touched cost nothing.
    """
    tensor_bytes = sum(tensor.nbytes for tensor in signature.inputs + signature.outputs)
    sizes = {}
    for key in "packed_bytes", "shared_bytes", "thread_bytes":
        if (size := getattr(signature, key)) % _ALIGNMENT:
            raise Disagreement(f"signature.{key} is not a multiple of {_ALIGNMENT}")
        sizes[key] = size + min(_SPARE_FACTOR * (size + tensor_bytes), _MOST_SPARE_BYTES)
    return replace(signature, **sizes)
