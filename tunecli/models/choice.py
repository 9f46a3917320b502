"""Which of the log's configs a model keeps: those that make the whole faster."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from tunecli.core.records import GAIN, Candidate
from tunecli.core.sizes import usual
from tunecli.graph.graph import Graph, Sources
from tunecli.models.cache import digest
from tunecli.models.compiler import Built, Compiler
from tunecli.ops.base import random_array
from tunecli.ops.workload import Workload
from tunecli.runtime.profile import Profile
from tunecli.tuning.plan import make_plans, untuned_in_workers

_LEAST_TURNS, _MOST_TURNS, _CONTEST_S = 5, 200, 2.0


def best_build(compiler: Compiler, graph: Graph, sources: Sources) -> Built:
    return compiler.build(graph, best_choice(compiler, graph, sources))


def best_choice(compiler: Compiler, graph: Graph, sources: Sources) -> dict[str, Candidate]:
    """A config that won alone may lose among other layers, so each must win there too."""
    logged = logged_candidates(compiler, graph)
    # Only on the CPU does a model read a clock between its nodes.
    if not logged or not compiler.pool.target.runnable or compiler.pool.target.kind != "x86":
        return logged
    key = "choice_" + digest(graph.outline(), {k: asdict(c) for k, c in logged.items()})
    if not (verdict := compiler.cache.read(key)):
        verdict = compiler.cache.write(key, {"kept": _contest(compiler, graph, sources, logged)})
    return {k: logged[k] for k in verdict["kept"]}


def logged_candidates(compiler: Compiler, graph: Graph) -> dict[str, Candidate]:
    """By key: the log's best for the graph's workloads, or what its other workloads teach."""
    if not compiler.settings.log.is_file():
        return {}
    workloads = list({workload.key: workload for workload in graph.workloads()}.values())
    plans = make_plans(workloads, compiler.pool.target, compiler.settings)
    tuned = {plan.workload.key: plan.best.candidate for plan in plans if plan.best}
    return tuned | _learned(compiler, [w for w in workloads if w.key not in tuned])


def _learned(compiler: Compiler, workloads: Sequence[Workload]) -> dict[str, Candidate]:
    """Only those that differ from the defaults. They are kept until the log changes."""
    log = compiler.settings.log
    stamp = str(log.absolute()), log.stat().st_size, log.stat().st_mtime_ns
    key = "learned_" + digest(stamp, [workload.key for workload in workloads])
    if (entry := compiler.cache.read(key)) is None:
        choices = untuned_in_workers(compiler.pool, compiler.settings, workloads)
        pairs = zip(workloads, choices, strict=True)
        entry = compiler.cache.write(key, {w.key: asdict(c) for w, (c, taught) in pairs if taught})
    return {workload_key: Candidate(**fields) for workload_key, fields in entry.items()}


def _contest(
    compiler: Compiler, graph: Graph, sources: Sources, logged: Mapping[str, Candidate]
) -> list[str]:
    """The keys of the candidates to keep."""
    constants, rng = graph.constant_arrays(sources), np.random.default_rng(0)
    tuned_for = (replace(t, shape=tuple(map(usual, t.shape))) for t in graph.inputs)
    inputs = [random_array(rng, tensor) for tensor in tuned_for]

    def profile(keys: Sequence[str]) -> Profile:
        built = compiler.build(graph, {key: logged[key] for key in keys})
        return Profile(built.open().bind(**constants), built.entry, inputs)

    untuned, keys = profile([]), np.array([node.op.key for node in graph.nodes])
    before, after = _in_turns(untuned, profile(list(logged)))
    kept = [key for key in logged if after[keys == key].sum() < GAIN * before[keys == key].sum()]
    if 0 < len(kept) < len(logged):
        before, after = _in_turns(untuned, profile(kept))
    return kept if after.sum() < before.sum() else []


def _in_turns(*profiles: Profile) -> list[np.ndarray]:
    """The median time of each one's nodes. Each timed call follows one of the same model."""
    times: list[list[np.ndarray]] = [[] for _ in profiles]
    end = time.monotonic() + _CONTEST_S
    for turn in range(_MOST_TURNS):
        if turn >= _LEAST_TURNS and time.monotonic() > end:
            break
        for profile, own in zip(profiles, times, strict=True):
            profile.node_ms()
            own.append(profile.node_ms())
    return [np.median(own, axis=0) for own in times]
