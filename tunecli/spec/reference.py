"""The operators' keys for people and for editors, all generated from the pydantic models."""

import inspect
import json
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from tunecli.core.errors import InputError, suggest
from tunecli.ops import operators
from tunecli.ops.base import Op
from tunecli.spec.mistakes import meaning
from tunecli.spec.workloads import Around


@dataclass(frozen=True)
class Key:
    name: str
    default: str  # "required" where there is none
    meaning: str


def families() -> dict[type[Op], list[str]]:
    """Each class of operator with its names, the convolutions first."""
    found: dict[type[Op], list[str]] = {}
    for name, kind in sorted(operators().items(), key=lambda item: not item[0].startswith("conv")):
        found.setdefault(kind, []).append(name)
    return found


def family_of(name: str) -> type[Op]:
    known = operators()
    if name.lower() not in known:
        raise InputError(f"unknown operator {name!r}; {suggest(name, known)}")
    return known[name.lower()]


def paragraphs(kind: type[Op]) -> list[str]:
    """Of the class's docstring. The first is its summary."""
    return [" ".join(part.split()) for part in (inspect.getdoc(kind) or "").split("\n\n")]


def _value_schema(field: FieldInfo) -> dict[str, Any]:
    schema = TypeAdapter(field.rebuild_annotation()).json_schema()
    options = [option for option in schema.get("anyOf", [schema]) if option.get("type") != "null"]
    return options[0] if len(options) == 1 else {"anyOf": options}


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    while isinstance(value, tuple) and len(value) == 1:
        (value,) = value
    return "" if value in (None, ()) else json.dumps(value, default=str).replace('"', "")


def keys(model: type[BaseModel]) -> list[Key]:
    """The required keys first, and the element types last."""
    found = [
        Key(f.alias or name, _default(f), meaning(f)) for name, f in model.model_fields.items()
    ]
    found.sort(key=lambda key: (key.default != "required", key.name.endswith("dtype")))
    return [key for key in found if key.name != "op"]


def markdown_table(model: type[BaseModel]) -> str:
    rows = [
        f"| `{k.name}` | {k.default} | {k.meaning.replace('|', '&#124;')} |" for k in keys(model)
    ]
    return "\n".join(["| Key | Default | Meaning |", "| --- | --- | --- |", *rows])


def markdown() -> str:
    parts = [
        "# Operators",
        "The values of `op` and their keys. `tunecli ops --format markdown` generates this page; "
        "[Workload files](workloads.md) describes the file around them.",
        "## Every workload",
        markdown_table(Around),
    ]
    for kind, names in families().items():
        parts += [f"## {', '.join(names)}", *paragraphs(kind), markdown_table(kind)]
    return "\n\n".join(parts) + "\n"


def _lenient(schema: dict[str, Any]) -> dict[str, Any]:
    """Admit the other spellings that the reader does: 3 or "3x3" for a list, any letter case."""
    if "enum" in schema and schema.get("type") == "string":
        spellings = [{"enum": schema["enum"]}, {"pattern": _any_case(schema["enum"])}]
        return {"type": "string", "anyOf": spellings}
    if schema.get("type") == "array" and schema.get("items", {}).get("type") != "object":
        items = _lenient(schema.get("items", {}))
        return schema | {"type": ["array", "number", "string"], "items": items}
    return schema


def _any_case(words: list[str]) -> str:
    spelt = ("".join(f"[{c.upper()}{c.lower()}]" if c.isalpha() else c for c in w) for w in words)
    return f"^({'|'.join(spelt)})$"


def json_schema() -> str:
    """For an editor's completion and checks. No key is required, since `defaults` may give it."""
    shared: dict[str, dict[str, Any]] = {}

    def properties(model: type[BaseModel]) -> dict[str, Any]:
        """References, so that a key which many operators share is written once."""
        found = {}
        for attribute, field in model.model_fields.items():
            name = field.alias or attribute
            schema = _lenient(_value_schema(field)) | {"description": field.description or name}
            labels = (f"{name}{number or ''}" for number in range(len(shared) + 1))
            label = next(label for label in labels if shared.setdefault(label, schema) == schema)
            found[name] = {"$ref": f"#/definitions/{label}"}
        return found

    def only(allowed: dict[str, Any]) -> dict[str, Any]:
        return {"properties": allowed, "additionalProperties": False}

    around = properties(Around)
    by_family = {kind: properties(kind) | around for kind in families()}
    workload = {
        "type": "object",
        "properties": {"op": _lenient({"type": "string", "enum": list(operators())})},
        "allOf": [
            {
                "if": {"properties": {"op": {"pattern": _any_case(names)}}, "required": ["op"]},
                "then": only(by_family[kind]),
            }
            for kind, names in families().items()
        ],
    }
    one = {"$ref": "#/definitions/workload"}
    every_key = sorted({name for found in by_family.values() for name in found})
    top = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "tunecli workload file",
        "type": ["object", "array"],
        "items": one,
        "properties": {
            "defaults": {"type": "object", **only({name: {} for name in every_key})},
            "workloads": {"type": "array", "minItems": 1, "items": one},
        },
        "if": {"type": "object", "required": ["op"], "not": {"required": ["defaults"]}},
        "then": one,
        "definitions": {"workload": workload, **shared},
    }
    return json.dumps(top, indent=1, ensure_ascii=False) + "\n"
