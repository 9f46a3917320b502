"""An operator with what a workload file says around it."""

from dataclasses import dataclass, field
from typing import Any

from tunecli.core.records import Cache
from tunecli.ops.base import Op


@dataclass(frozen=True)
class Workload:
    name: str
    op: Op
    spelling: str  # of `op`, in the file
    tolerance: float
    count: int = 1
    templates: tuple[str, ...] = ()  # globs; none means all that apply
    cache: Cache | None = None  # how to time it, unless the settings say
    # By a hash of each file's path, the names that it gives this computation. It shows a renaming.
    origin: dict[str, list[str]] = field(default_factory=dict, compare=False)

    @property
    def key(self) -> str:
        return self.op.key

    def to_json(self) -> dict[str, Any]:
        """A mapping that reads back as this workload."""
        around = {"count": self.count, "tolerance": self.tolerance}
        templates = {"templates": list(self.templates)} if self.templates else {}
        cache = {"cache": self.cache} if self.cache else {}
        return {"name": self.name, **self.op.spelled_out(), **around, **templates, **cache}
