"""The tuning log: JSON lines, only ever appended to."""

import contextlib
import gc
import json
import logging
import os
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from tunecli.core.errors import InputError
from tunecli.core.machine import Machine
from tunecli.core.records import LOG_VERSION, Record

_OPENING = b'{"version":'  # of every line that we write
_KEY = b'"key":"'
_MANY = 20_000  # records, beyond which each later collection would take a noticeable time
_warn = logging.getLogger(__name__).warning


def append(path: Path, *lines: dict[str, Any]) -> None:
    """Add whole lines, safely beside other writers. With none, check that the log is writable."""
    import fcntl  # only here, since logs can be read on any system

    text = "".join(
        json.dumps(line, separators=(",", ":"), allow_nan=False) + "\n" for line in lines
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            size = os.fstat(log.fileno()).st_size
            torn = bool(text and size) and os.pread(log.fileno(), 1, size - 1) != b"\n"
            log.write(b"\n" * torn + text.encode())
    except OSError as error:
        raise InputError(
            f"cannot write the log {path}: {error.strerror}. What it holds is intact; "
            "mend the cause or choose another with --log, and run the command again"
        ) from error


def read_lines(path: Path, keys: Collection[str] | None = None) -> Iterator[dict[str, Any]]:
    """The log's lines as parsed JSON, of every workload or of those with these `keys`.

    A line that a killed run left unfinished is passed over.
    """
    wanted = None if keys is None else {key.encode() for key in keys}
    ours = b'%s%d,"kind":' % (_OPENING, LOG_VERSION)
    known = False
    try:
        with path.open("rb") as log:
            for number, raw in enumerate(log, 1):
                if wanted is not None and raw.startswith(ours) and (at := raw.find(_KEY)) > 0:
                    known, at = True, at + len(_KEY)
                    if raw[at : raw.find(b'"', at)] not in wanted:
                        continue  # parsing is most of the cost of a long log
                raw = raw.removeprefix(b"\xef\xbb\xbf").strip(b" \r\n\0")
                line = _parse(raw)
                if line is None:
                    if raw[: len(_OPENING)] == _OPENING[: len(raw)]:
                        continue
                    if not known:
                        raise InputError(f"{path}:{number}: not a line of a tunecli log")
                    _warn("%s:%d: skipped a damaged line", path, number)
                    continue
                known = True
                if line["version"] > LOG_VERSION:
                    raise InputError(
                        f"{path}:{number}: log format version {line['version']} is newer than "
                        f"version {LOG_VERSION}, which this tunecli reads: upgrade tunecli"
                    )
                if keys is None or line.get("key") in keys:
                    yield line
    except OSError as error:
        raise InputError(f"cannot read the log {path}: {error.strerror}") from error


def _parse(raw: bytes) -> dict[str, Any] | None:
    try:
        line = from_json(raw)
    except ValueError:
        return None
    valid = isinstance(line, dict) and isinstance(line.get("version"), int) and "kind" in line
    return line if valid else None


def _is_there(path: Path) -> bool:
    """A log that cannot be reached is not taken for an empty one."""
    try:
        path.stat()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return True


def read_records(path: Path, keys: Collection[str] | None = None) -> dict[str, list[Record]]:
    """Each workload's measurements in order, by its key. A log that does not exist is empty."""
    records: dict[str, list[Record]] = {}
    record = None
    # The collector would walk the growing heap again and again, and find nothing.
    collecting = gc.isenabled()
    gc.disable()
    try:
        for line in read_lines(path, keys) if _is_there(path) else ():
            if line["kind"] in ("trial", "retime", "best"):
                try:
                    record = Record.from_json(line, record)
                    records.setdefault(record.key, []).append(record)
                except (KeyError, TypeError, ValueError) as error:
                    _warn("%s: skipped a damaged record: %r", path, error)
    finally:
        if sum(map(len, records.values())) > _MANY:
            gc.freeze()
        if collecting:
            gc.enable()
    return records


def read_trials(path: Path, machine: Machine, most: int) -> list[Record]:
    """The latest trials on this kind of machine. A log's faults are for `read_records` to tell."""
    lines: deque[dict[str, Any]] = deque(maxlen=most)
    with contextlib.suppress(OSError), path.open("rb") as log:
        for raw in log:
            line = _parse(raw)
            if line and line["kind"] == "trial" and line.get("machine") == vars(machine):
                lines.append(line)
    records = []
    for line in lines:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            records.append(Record.from_json(line))
    return records
