"""The `options` of `torch.compile(model, backend="tunecli", options=…)`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunecli.core.errors import InputError, suggest
from tunecli.core.records import Candidate
from tunecli.core.settings import Settings
from tunecli.spec.settings import load_settings
from tunecli.torch.translation import Translation

_SETTINGS = ("time", "trials", "log", "threads", "search", "seed", "workers", "templates")


@dataclass(frozen=True)
class Options:
    settings: Settings = field(default_factory=Settings)
    verbose: bool = False
    chosen: Mapping[str, Candidate] = field(default_factory=dict)  # by the workloads' keys
    # If given, it is shown each translated graph, and PyTorch runs the graph.
    observer: Callable[[Translation], None] | None = None

    @property
    def tunes(self) -> bool:
        return bool(self.settings.time or self.settings.trials)

    @property
    def names_log(self) -> bool:
        return "log" in self.settings.model_fields_set


def read_options(given: Mapping[str, Any]) -> Options:
    for key in given.keys() - {*_SETTINGS, "verbose"}:
        raise InputError(f"tunecli has no option {key!r}: {suggest(key, [*_SETTINGS, 'verbose'])}")
    flags = {key: value for key, value in given.items() if key in _SETTINGS}
    if isinstance(flags.get("log"), str | os.PathLike):
        flags["log"] = Path(flags["log"]).absolute()
    options = Options(load_settings(None, flags), bool(given.get("verbose")))
    if options.names_log and not options.tunes and not options.settings.log.is_file():
        raise InputError(f"there is no log {options.settings.log}; the option `time` makes one")
    return options
