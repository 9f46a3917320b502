"""Tuning the workloads of graphs from within a program, once."""

import sys
import time
from collections.abc import Sequence

from tunecli.core.settings import Settings
from tunecli.graph.graph import Graph
from tunecli.models.cache import digest, open_cache
from tunecli.spec.writing import merged
from tunecli.tuning.run import tune


def tune_once(graphs: Sequence[Graph], settings: Settings) -> Settings:
    """Gives the settings with the log that was used: the cache's, unless they name one.

    A program that starts again with the same settings finds the work done.
    """
    cache = open_cache(settings)
    if "log" not in settings.model_fields_set:
        settings = settings.model_copy(update={"log": cache.folder.parent / "tuning.jsonl"})
    workloads = merged(workload for graph in graphs for workload in graph.workloads())
    key = "tuned_" + digest([each.key for each in workloads], settings.model_dump(mode="json"))
    with cache.locked(key):
        if not (cache.read(key) and settings.log.is_file()):
            bound = f" for {settings.time:g} s" if settings.time else ""
            print(f"tunecli: tuning {len(workloads)} workloads{bound}", file=sys.stderr, flush=True)
            tune(workloads, settings, lambda *_: None, time.monotonic())
            cache.write(key, {"done": True})
    return settings
