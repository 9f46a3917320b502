"""What runs in a benchmark's processes for a whole model."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tunecli.bench import contenders
from tunecli.core.machine import Cpu, Target
from tunecli.core.results import Timing
from tunecli.models.agreement import AGREEMENT, distance
from tunecli.peers import Peer
from tunecli.runtime.host import host_reason
from tunecli.runtime.library import load
from tunecli.runtime.model import Model
from tunecli.runtime.profile import Profile
from tunecli.runtime.turns import NativeTurn, SizedTurn

Feeds = dict[str, Any]

_LEAST_PROFILES, _MOST_PROFILES, _PROFILING_S = 3, 50, 1.0

_opened: dict[str, Model] = {}


def release() -> None:
    _opened.clear()


def enter_export(role: str, folder: Path, name: str, feeds: Feeds, target: Target) -> Timing:
    """It was checked when it was exported."""
    model: Any = load(folder, target.threads if isinstance(target, Cpu) else None)[name]
    model.run(None, feeds)
    _opened[role] = model
    contenders.enter_call(role, partial(model.run, None, feeds))
    return Timing(status="ok")


def enter_peer(
    peer: Peer, path: Path, feeds: Feeds, expected: Sequence[Any] | None, target: Target
) -> Timing:
    """Check each way in which the peer can run the model, in float32 unless it is not counted."""
    failure, entered = Timing(status="unsupported", message="it does not run ONNX models"), False
    for way, opener in getattr(peer.library(), "MODEL_WAYS", {}).items():
        try:
            call = opener(path, feeds, target, own_precision=not peer.counted)
            error = None if expected is None else distance(call(), expected)
            call()
        except Exception as refusal:  # each library refuses with exceptions of its own
            failure = Timing(status="unsupported", message=host_reason(refusal) or None)
            continue
        if error is None or error <= AGREEMENT or not peer.counted:
            contenders.offer_way(way, call, error if error != np.inf else None)
            entered = True
        else:
            failure = Timing(status="wrong", message=f"it is {error:.1e} from ONNX Runtime")
    return Timing(status="ok") if entered else failure


def turn_times(role: str, feeds: Feeds) -> list[list[float]]:
    """For each turn, the milliseconds of each node of ours on the CPU, or else of the whole."""
    model, clocks = _opened[role], []
    values = model.checked(feeds)
    for turn in model.turns:
        given = [values[name] for name in turn.inputs]
        clocks.append(_clock(turn.call, given))
        values |= zip(turn.outputs, turn.call(given), strict=True)
    runs: list[list[Sequence[float]]] = []
    end = time.monotonic() + _PROFILING_S
    while len(runs) < _LEAST_PROFILES or (len(runs) < _MOST_PROFILES and time.monotonic() < end):
        runs.append([clock() for clock in clocks])
    return [
        [statistics.median(node) for node in zip(*turn, strict=True)]
        for turn in zip(*runs, strict=True)
    ]


def _clock(call: Any, given: Sequence[Any]) -> Callable[[], Sequence[float]]:
    call = call.call_for(given) if isinstance(call, SizedTurn) else call
    if isinstance(call, NativeTurn) and call.entry.get("clock") is not None:
        dense = [np.array(x, order="C") for x in call.arguments(given)]
        profile = Profile(call.bound, call.entry, dense)
        return lambda: profile.node_ms().tolist()

    def turn_ms() -> list[float]:
        started = time.perf_counter()
        call(given)
        return [(time.perf_counter() - started) * 1e3]

    return turn_ms
