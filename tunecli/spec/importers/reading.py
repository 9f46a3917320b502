"""What every importer gives: the layers that it found, and what it left out."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunecli.core.errors import InputError
from tunecli.graph.graph import Unsupported
from tunecli.ops.fields import spatial_letters
from tunecli.ops.workload import Workload
from tunecli.spec.workloads import MAX_NAME, workload_from
from tunecli.spec.writing import one_line

_PLACES_SHOWN = 3


def text_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text; save it as such or, for an ONNX model, add --format onnx"
        ) from None


def layout_name(rank: int, channels_last: bool = False) -> str:
    if not 1 <= rank <= 3:
        raise Unsupported(f"{rank} spatial axes; 1 to 3 are supported")
    letters = spatial_letters(rank)
    return f"N{letters}C" if channels_last else f"NC{letters}"


def laid_out(keys: dict[str, Any], channels_last: bool | None) -> dict[str, Any]:
    """The same layer with its channels first or last. None leaves it as it is."""
    if channels_last is None or "layout" not in keys:
        return keys
    layout = layout_name(len(keys["layout"]) - 2, channels_last)
    sizes = dict(zip(keys["layout"], keys["input"], strict=True))
    return keys | {"layout": layout, "input": [sizes[letter] for letter in layout]}


@dataclass
class Reading:
    channels_last: bool | None  # None: as in the source
    workloads: list[Workload] = field(default_factory=list)  # not merged yet
    comments: dict[str, str] = field(default_factory=dict)  # by the workload's key
    # By reason, its places: each once, in order.
    omissions: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))

    def validated(self, keys: dict[str, Any], name: str = "") -> Workload:
        named = {"name": one_line(name)[:MAX_NAME]}
        return workload_from(laid_out(keys, self.channels_last) | named)

    def add(self, keys: dict[str, Any], name: str = "", comment: str = "") -> None:
        self.workloads.append(workload := self.validated(keys, name))
        if comment:
            self.comments[workload.key] = comment

    def leave_out(self, place: str, why: str) -> None:
        self.omissions[one_line(why)[:300]][one_line(place)[:80]] = None

    @contextmanager
    def entry(self, place: str, what: str = "") -> Iterator[None]:
        """An entry that turns out to be no workload is listed, and the reading goes on."""
        try:
            yield
        except (Unsupported, InputError) as error:
            self.leave_out(place, f"{what}: {error}" if what else str(error))

    def left_out(self) -> list[str]:
        """A line for each reason."""
        lines = []
        for why, places in self.omissions.items():
            more = len(places) - _PLACES_SHOWN
            where = ", ".join(list(places)[:_PLACES_SHOWN])
            if more > 0:
                where += f" and {more} more"
            lines.append(f"{why} ({where})")
        return lines
