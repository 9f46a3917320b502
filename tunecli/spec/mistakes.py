"""One message for a mistake in a file: where, which key, which value, and the remedy."""

import json
from collections.abc import Collection, Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from tunecli.core.errors import InputError, suggest
from tunecli.ops.base import REGISTRY, KeyProblem
from tunecli.ops.conv.chain import LayerProblem
from tunecli.spec.document import Section

# What other tools call our keys, where the spelling alone suggests nothing or the wrong one.
_SYNONYMS = {
    "out_channels": ("filters", "num_filters", "oc", "cout"),
    "input": ("shape", "data", "batch", "batch_size", "channels", "in_channels", "ic", "cin"),
    "kernel": ("filter", "filter_size", "ksize", "k"),
    "layout": ("data_format", "format"),
    "weight_layout": ("kernel_layout",),
    "padding": ("pad", "pads"),
    "activation": ("act", "relu"),
    "count": ("repeat", "repeats"),
    "tolerance": ("tol", "rtol", "atol"),
    "op": ("type", "operator", "kind"),
    "search": ("tuner", "strategy"),
}

_EXPECTED = {
    "int": "a whole number",
    "float": "a number, such as 0.5 or 1e-5",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "path": "a file name",
    "tuple": "a list",
    "dict": "keys and values",
}


def shown(value: Any) -> str:
    """A value on one short line, with control characters escaped."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:200])
    return text if len(text) <= 60 else text[:59] + "…"


def meaning(field: FieldInfo) -> str:
    """A key's description, with its values where they are few."""
    options = (field.annotation, *get_args(field.annotation))
    words = [str(w) for kind in options if get_origin(kind) is Literal for w in get_args(kind)]
    parts = [field.description] if field.description else []
    if not all(word in (field.description or "") for word in words):
        parts.append(f"one of {', '.join(words)}")
    return "; ".join(parts)


def mistake(section: Section, key: str, remedy: str) -> InputError:
    label = key if key.isidentifier() else shown(key)
    value = [shown(section[key])] if section.get(key) is not None else []
    place = section.place_of(key)
    label = "" if place.startswith("--") else label  # a flag is its own place
    return InputError(": ".join(filter(None, [place, label, *value, remedy])))


def unknown_key(section: Section, key: str, known: Collection[str], owner: str) -> InputError:
    meant = [ours for ours, theirs in _SYNONYMS.items() if key.lower() in theirs and ours in known]
    remedy = f"did you mean {meant[0]!r}?" if meant else suggest(key, known)
    if key == "variable":
        remedy = "its sizes are fixed, so tune each size as a workload of its own"
    if ":" in key or "=" in key:
        remedy = "write key: value, with a space after the colon"
    return mistake(section, key, f"unknown key for {owner}; {remedy}")


def refuse_unknown(section: Section, known: Collection[str], owner: str) -> None:
    for key in section:
        if key not in known:
            raise unknown_key(section, key, known, owner)


def refuse_booleans(section: Section, keys: Collection[str]) -> None:
    """For keys that take none: pydantic would read true as the number 1."""
    for key in keys:
        if isinstance(section.get(key), bool):
            raise mistake(section, key, "expected a value, and not true or false")


def explain(
    section: Section, error: ValueError, fields: Mapping[str, Any], owner: str
) -> InputError:
    """The first problem that validating `section` against pydantic's `fields` met."""
    if isinstance(error, LayerProblem):
        layer = Section.of(section["layers"][error.index], section.place_of("layers"))
        name = str(layer.get("op")).strip().lower()
        fields = REGISTRY[name].model_fields if name in REGISTRY else {}
        layer.fill(section, ("input", "layout") if error.index == 0 else ("layout",))
        return explain(layer, error.cause, fields, f"{name} in layer {error.index}")
    if not isinstance(error, ValidationError):
        return mistake(section, getattr(error, "key", "op"), str(error))
    # A misspelt key also leaves the right one missing: the spelling is the cause.
    first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    kind, cause = first["type"], first.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblem):
        return explain(section, cause, fields, owner)
    key = str(first["loc"][0]) if first["loc"] else "op"
    if kind == "extra_forbidden":
        return unknown_key(section, key, fields, owner)
    about = f" ({meaning(fields[key])})" if key in fields and meaning(fields[key]) else ""
    if kind == "missing" and key not in section:
        return mistake(section, key, f"missing; {owner} needs this key{about}")
    if key in section and section[key] is None:
        return mistake(section, key, f"has no value; give one{about}, or remove the key")
    expected = _EXPECTED.get(kind.partition("_")[0])
    remedy = f"expected {expected}" if expected else first["msg"].replace("Input should", "must")
    return mistake(section, key, str(cause) if cause else remedy)
