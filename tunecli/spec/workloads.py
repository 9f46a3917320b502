"""Workloads from YAML files, from the log, and from plain mappings."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from tunecli.core.errors import InputError, suggest
from tunecli.core.files import shipped
from tunecli.core.log import read_lines
from tunecli.core.machine import usable_memory_bytes
from tunecli.core.records import Cache
from tunecli.core.settings import Settings
from tunecli.ops import operators
from tunecli.ops.base import Op
from tunecli.ops.fields import Size, choice
from tunecli.ops.workload import Workload
from tunecli.spec.document import Section, read_documents
from tunecli.spec.mistakes import (
    explain,
    mistake,
    refuse_booleans,
    refuse_unknown,
    shown,
    unknown_key,
)

MAX_NAME = 200
_MISTAKES_SHOWN = 10
_OTHER_FILES = {
    ".onnx": "a model; `tunecli import` writes its workloads",
    ".jsonl": "a log; give it with --log",
}


def comma_separated(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


class Around(BaseModel):
    """The keys that every workload has. None of them is part of its identity."""

    model_config = ConfigDict(allow_inf_nan=False)

    name: str | None = Field(
        None, max_length=MAX_NAME, description="a label; default: from the op and its shapes"
    )
    count: Size = Field(1, description="how often the model runs it; weights budgets and totals")
    tolerance: float | None = Field(
        None, ge=0, lt=1, description="largest relative error; default: by the output's type"
    )
    templates: Annotated[tuple[str, ...], BeforeValidator(comma_separated)] = Field(
        (), description="globs of the templates that may compete; default: all that apply"
    )
    cache: Annotated[Cache, choice(Cache)] | None = Field(
        None, description="cold times it as a model runs it, from memory; default: the setting"
    )

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name and any(ord(c) < 32 or 127 <= ord(c) < 160 for c in name.strip()):
            raise ValueError("use one line of text, without control characters")
        return name and name.strip()


def keys_of(kind: type[Op]) -> dict[str, Any]:
    """Every key that a workload of this operator may have, with its pydantic field."""
    return kind.fields_by_key() | Around.model_fields


def _operator(section: Section) -> tuple[str, type[Op]]:
    known = operators()
    if section.get("op") is None:
        refuse_unknown(section, _all_keys(), "a workload")
        raise mistake(section, "op", "missing; name an operator, as `tunecli ops` lists them")
    if (name := str(section["op"]).strip().lower()) not in known:
        raise mistake(section, "op", f"unknown operator; {suggest(name, known)}")
    return name, known[name]


def _all_keys() -> list[str]:
    return sorted({key for kind in operators().values() for key in keys_of(kind)})


def _refuse_settings(section: Section) -> None:
    for key in section:
        if key in Settings.model_fields and key not in _all_keys():
            raise mistake(
                section, key, "is a setting; settings go in a file of their own, for --config"
            )


def workload_from(mapping: dict[str, Any]) -> Workload:
    """Validate one workload's keys, as a file or a log line holds them."""
    section = Section.of(mapping)
    name, kind = _operator(section)
    fields = keys_of(kind)
    refuse_unknown(section, fields, name)
    if section.get("name") is not None:
        section["name"] = section.typed.get("name", section["name"])
    refuse_booleans(section, Around.model_fields)
    own = {key: value for key, value in section.items() if key in kind.fields_by_key()}
    try:
        around = Around.model_validate(section)
        op = kind.model_validate(own | {"op": name})
    except ValueError as error:
        raise explain(section, error, fields, name) from None
    shape = "x".join(map(str, [*op.inputs(), *op.outputs()][0].shape))
    return Workload(
        name=around.name or f"{name}.{shape}.{op.key[:6]}",
        op=op,
        spelling=str(section["op"]).strip(),
        tolerance=op.default_tolerance() if around.tolerance is None else around.tolerance,
        count=around.count,
        templates=around.templates,
        cache=around.cache,
    )


def _entries(place: str, document: Any) -> tuple[Section, list[Section]]:
    """A document's defaults and workloads."""
    if isinstance(document, list):
        document = Section.of({"workloads": document}, place)
    if not isinstance(document, Section):
        raise InputError(
            f"{place}: {shown(document)}: expected `workloads:` and a list; "
            "`tunecli init` writes an example"
        )
    # A block that is only there to be merged elsewhere may have any key.
    top = Section(place)
    top.fill(document, [k for k, v in document.items() if not getattr(v, "aliased", False)])
    top.fill(document, ("defaults", "workloads"))
    defaults = top.pop("defaults", None) or Section()
    if not isinstance(defaults, Section):
        raise mistake(document, "defaults", "expected keys and values, such as {layout: NHWC}")
    _refuse_settings(top)
    _refuse_settings(defaults)
    refuse_unknown(defaults, _all_keys(), "any operator")
    if "workloads" not in top:
        if "op" not in top:
            refuse_unknown(top, ["workloads", "defaults", *_all_keys()], "a workload file")
        return defaults, [top] if top else []
    for key in [key for key in top if key != "workloads"]:
        if key in _all_keys():
            raise mistake(top, key, "stands beside `workloads`; move it under `defaults`")
        raise unknown_key(top, key, ("defaults", "workloads"), "a workload file")
    entries = top["workloads"]
    if not isinstance(entries, list) or not entries:
        raise mistake(top, "workloads", "expected a list; start each workload with '- '")
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, Section):
            raise InputError(
                f"{top.place_of('workloads')}: workloads: entry {number} is {shown(entry)}; "
                "expected keys and values, such as op: conv2d"
            )
    return defaults, entries


def _sections(path: Path) -> Iterator[Section]:
    """Each workload's keys, with the defaults of its document filled in."""
    if other := _OTHER_FILES.get(path.suffix.lower()):
        raise InputError(f"{path}: not a workload file, but {other}")
    for place, document in read_documents(path):
        defaults, entries = _entries(place, document)
        usable: set[str] = set()
        for entry in entries:
            section = Section.of(entry)
            section.fill(defaults, ["op"])
            kind = operators().get(str(section.get("op")).strip().lower())
            keys = keys_of(kind) if kind else defaults
            section.fill(defaults, keys)
            usable.update(keys)
            yield section
        for key in [key for key in defaults if key not in usable]:
            unused = mistake(defaults, key, "no workload of this document has such a key")
            logging.getLogger(__name__).warning("%s", unused)


def _located(path: Path) -> Path:
    """`workloads/conv3d.yaml` is the shipped example, unless there is such a file here."""
    if path.parts[:1] != ("workloads",) or path.exists():
        return path
    example = shipped("workloads").joinpath(*path.parts[1:])
    return example if example.is_file() else path


def _check_size(section: Section, op: Op, memory_bytes: int) -> None:
    # A chain's intermediates count, since the reference holds them.
    needed = max(part.moved_bytes() for part in (op, *getattr(op, "convs", ())))
    if needed > memory_bytes:
        largest = max((*op.inputs(), *op.outputs()), key=lambda tensor: tensor.nbytes)
        raise mistake(
            section,
            "input" if "input" in section else "op",
            f"the tensors need {needed / 2**30:,.1f} GiB ({largest.name} is "
            f"{list(largest.shape)}), beyond the {memory_bytes / 2**30:,.1f} GiB of memory here; "
            "use a smaller batch or size",
        )


def load_workloads(paths: Iterable[Path | str]) -> list[Workload]:
    """The files' workloads in order. An entry that repeats another adds to its count."""
    found: dict[str, tuple[Workload, str]] = {}
    origins: dict[str, dict[str, list[str]]] = defaultdict(dict)  # by computation
    mistakes: list[str] = []
    memory_bytes = usable_memory_bytes()
    for path in {path.resolve(): path for path in map(_located, map(Path, paths))}.values():
        if not (sections := list(_sections(path))):
            raise InputError(f"{path}: holds no workloads; `tunecli init` writes an example")
        file = hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]
        for section in sections:
            try:
                workload = workload_from(section)
                _check_size(section, workload.op, memory_bytes)
                _add(found, workload, section)
                origins[workload.key].setdefault(file, []).append(workload.name)
            except InputError as error:
                mistakes.append(str(error))
    if mistakes := list(dict.fromkeys(mistakes)):
        more = len(mistakes) - _MISTAKES_SHOWN
        if more > 0:
            mistakes = [*mistakes[:_MISTAKES_SHOWN], f"and {more} more"]
        raise InputError("\n".join(mistakes))
    return [replace(workload, origin=origins[workload.key]) for workload, _ in found.values()]


def _add(found: dict[str, tuple[Workload, str]], new: Workload, section: Section) -> None:
    if new.name not in found:
        found[new.name] = new, section.place
        return
    old, place = found[new.name]
    if replace(old, count=new.count).to_json() != new.to_json():
        raise mistake(section, "name", f"a different workload at {place} has it; rename one")
    found[new.name] = replace(old, count=old.count + new.count), place


def logged_workloads(log_path: Path) -> list[Workload]:
    """Every workload in the log. Where a name was reused, earlier holders get their key added."""
    if not log_path.exists():
        raise InputError(f"there is no log {log_path}; give a workload file, or choose with --log")
    latest: dict[tuple[str, str], dict[str, Any]] = {}
    holders: dict[str, str] = {}
    for line in read_lines(log_path):
        if isinstance(mapping := line.get("workload"), dict):
            name, key = str(mapping.get("name")), str(line.get("key"))
            latest[name, key], holders[name] = mapping, key
    if not latest:
        raise InputError(f"the log {log_path} holds no workloads; run `tunecli tune SPEC` first")
    workloads = []
    for (name, key), mapping in latest.items():
        if str(mapping.get("op")).lower() not in operators():
            raise InputError(
                f"{log_path}: {shown(name)} uses the unknown operator {shown(mapping.get('op'))}; "
                "give its file with --plugin, or choose workloads with a SPEC"
            )
        workload = workload_from(Section.of(mapping, str(log_path)))
        superseded = holders[name] != key
        workloads.append(replace(workload, name=f"{name}.{key[:6]}") if superseded else workload)
    return workloads


def named_by(name: str, glob: str) -> bool:
    """A name such as `dec[0]` may be given as it is."""
    return name == glob or fnmatchcase(name, glob)


def select(workloads: Sequence[Any], globs: Sequence[str]) -> list[Any]:
    """Those whose names match a glob, or all if there is none. Every glob must match."""
    names = [workload.name for workload in workloads]
    chosen: set[str] = set()
    for glob in globs:
        if not (matched := [name for name in names if named_by(name, glob)]):
            remedy = suggest(glob, names)
            if len(names) > _MISTAKES_SHOWN and remedy.startswith("choose"):
                remedy = f"the names include {', '.join(names[:_MISTAKES_SHOWN])}"
            raise InputError(f"--only {glob!r} matches no workload; {remedy}")
        chosen.update(matched)
    return [workload for workload in workloads if not globs or workload.name in chosen]
