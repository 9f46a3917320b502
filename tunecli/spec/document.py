"""YAML as plain data that remembers its lines, read under limits on size and nesting.

Only decimal numbers, true, false and null are converted. YAML 1.1 would also read `010` as 8,
`1:30` as 90 and `no` as false, which nobody means by them here.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from tunecli.core.errors import InputError

MAX_BYTES = 16 << 20
MAX_DEPTH = 20
MAX_VALUES = 1_000_000  # with every alias counted as what it stands for

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")


class Section(dict[str, Any]):
    """A mapping that knows where it and each of its keys were written."""

    def __init__(self, place: str = "") -> None:
        super().__init__()
        self.place = place  # "file:line"
        self.places: dict[str, str] = {}
        self.typed: dict[str, str] = {}  # scalars before conversion: a name may be 1.10
        self.aliased = False  # an alias stands for it elsewhere

    def fill(self, other: "Section", keys: Any) -> None:
        """Take from `other` those of `keys` that are missing here."""
        for key in keys:
            if key in other and key not in self:
                self[key] = other[key]
                self.places[key] = other.place_of(key)
                if key in other.typed:
                    self.typed[key] = other.typed[key]

    def place_of(self, key: str) -> str:
        return self.places.get(key, self.place)

    @classmethod
    def of(cls, mapping: dict[str, Any], place: str = "") -> "Section":
        """A copy. A plain mapping has one place for all of its keys."""
        if not isinstance(mapping, Section):
            section = cls(place)
            section.update(mapping)
            return section
        section = cls(mapping.place)
        section.fill(mapping, mapping)
        return section


class _Builder:
    """Builds values from the parser's events, so that a limit stops the parser too."""

    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self.path, self.events = path, events
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # value, its size, its height
        self.count = self.deepest = 0

    def place(self, event: Any) -> str:
        return f"{self.path}:{event.start_mark.line + 1}"

    def build(self, event: Any, depth: int = 0) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        first, deepest, self.deepest = self.count, self.deepest, depth
        self._spend(event, 1, depth)
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(\w+|python/tuple)", event.tag):
            raise InputError(f"{self.place(event)}: the tag {event.tag} is not read; remove it")
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event.value) if event.implicit[0] else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.build(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._section(event, depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = value, self.count - first, self.deepest - depth
        self.deepest = max(deepest, self.deepest)
        return value

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self.events), end):
            yield event

    def _spend(self, event: Any, values: int, depth: int) -> None:
        self.count += values
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise InputError(f"{self.place(event)}: nested deeper than {MAX_DEPTH} levels")
        if self.count > MAX_VALUES:
            raise InputError(
                f"{self.place(event)}: more than {MAX_VALUES:,} values, with aliases expanded"
            )

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self.anchors:
            raise InputError(
                f"{self.place(event)}: the alias *{event.anchor} has no complete anchor "
                f"&{event.anchor} above it; quote a pattern that starts with *"
            )
        value, size, height = self.anchors[event.anchor]
        self._spend(event, size, depth + height)
        if isinstance(value, Section):
            value.aliased = True
        return value

    def _section(self, start: Any, depth: int) -> Section:
        section, merged = Section(self.place(start)), []
        for event in self._until(yaml.MappingEndEvent):
            place = self.place(event)
            if not isinstance(event, yaml.ScalarEvent):
                raise InputError(f"{place}: a key must be a word; write key: value")
            key, following = event.value.strip(), next(self.events)
            value = self.build(following, depth)
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(other, Section) for other in merged):
                    raise InputError(f"{place}: << takes a mapping or a list of them")
            elif key in section:
                raise InputError(
                    f"{place}: {key!r}: repeated key, first given at {section.places[key]}; "
                    "keep one, or start the next workload with '- '"
                )
            elif value is None and any(map(_is_cut_formula, section.typed.values())):
                raise InputError(
                    f"{place}: {key!r}: inside {{…}} a comma ends the value; quote the formula"
                )
            elif value is None and re.fullmatch(r"\d+\)*", key):
                raise InputError(
                    f"{place}: {key!r}: inside {{…}} a comma ends the value; write a list as [3, 3]"
                )
            else:
                section[key], section.places[key] = value, place
                if isinstance(following, yaml.ScalarEvent):
                    section.typed[key] = following.value
        for other in merged:
            section.fill(other, other)
        return section


def _is_cut_formula(text: str) -> bool:
    """As `clip(x` is. A tuple, such as `(3`, has no name before its parenthesis."""
    return text.count("(") > text.count(")") and bool(re.search(r"\w\(", text))


def _scalar(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text.lower(), text)


def read_documents(path: Path) -> list[tuple[str, Any]]:
    """The place and the value of each document in the file that is not empty."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES >> 20} MiB; split it into several files")
    events = yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    builder = _Builder(path, events)
    try:
        documents = [
            (builder.place(event), builder.build(event))
            for event in events
            if isinstance(event, yaml.NodeEvent)
        ]
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_message(path, data, error)) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise InputError(f"{path}:{line}: {error.reason}; save it as UTF-8 text") from None
    return [(place, value) for place, value in documents if value is not None]


def _syntax_message(path: Path, data: bytes, error: Any) -> str:
    number, lines = error.problem_mark.line + 1, data.splitlines()
    began = error.context_mark.line + 1 if error.context_mark else number
    if number <= len(lines) and re.match(rb"[ -]*\t", lines[number - 1]):
        return f"{path}:{number}: indented with a tab, which YAML forbids; indent with spaces"
    if "\xa0".encode() in b"".join(lines[max(began - 2, 0) : number]):  # as pasted from a web page
        return f"{path}:{number}: a no-break space is near here; replace each with a plain space"
    context = f" {error.context} from line {began}" if error.context else ""
    return (
        f"{path}:{number}: not valid YAML: {error.problem}{context}; "
        "check the indentation, brackets and quotes, and the space after each colon"
    )
