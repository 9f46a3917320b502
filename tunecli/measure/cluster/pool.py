"""Measuring on a dask.distributed cluster: each host's local pool takes a share of a batch."""

import logging
import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from typing import Any

from tunecli.core.errors import InputError
from tunecli.core.records import Candidate, Outcome
from tunecli.core.settings import Settings
from tunecli.measure.cluster import agent
from tunecli.measure.cluster.hosts import Hosts, HostsLost
from tunecli.measure.pool import Measurer
from tunecli.measure.trial import Job
from tunecli.targets.backend import split_target

CONNECT_S = 4.0
_GRACE_S = 2.0  # after the deadline, for hosts to return what they finished before it


class Cluster(Measurer):
    def __init__(self, client: Any, run: agent.RunOrder) -> None:
        self._client, self._hosts = client, Hosts(client, run)
        try:
            self.target = next(self._completed([self._hosts.target])).result()
        except BaseException:
            self.close()
            raise

    @property
    def width(self) -> int:  # type: ignore[override]
        return max(1, sum(self._hosts.widths.copy().values()))

    def close(self) -> None:
        self._hosts.close()
        self._client.close(timeout=CONNECT_S)

    def _completed(
        self, futures: Iterable[Future[Any]], deadline: float | None = None
    ) -> Iterator[Future[Any]]:
        """Each as it completes. Those that the caller or the deadline leaves are withdrawn."""
        pending, failure = set(futures), self._hosts.failure
        try:
            while pending:
                left_s = deadline and max(0.0, deadline + _GRACE_S - time.monotonic())
                done, _ = wait([*pending, failure], left_s, FIRST_COMPLETED)
                if not done:
                    return
                pending -= done
                yield from done - {failure}
                if failure in done:
                    failure.result()
        finally:
            for future in pending:
                future.cancel()

    def measure(
        self,
        job: Job,
        candidates: Sequence[Candidate],
        *,
        timed: bool = True,
        leader_ms: float | None = None,
        known_code: set[str] | None = None,
        deadline: float | None = None,
    ) -> Iterator[tuple[Candidate, Outcome]]:
        known = set() if known_code is None else known_code

        def call(share: Sequence[Candidate]) -> tuple[Any, ...]:
            """Made as a host takes the share, so that it knows of the latest leader."""
            options = {"timed": timed, "leader_ms": leader_ms, "known_code": known.copy()}
            return agent.measure, job, share, options, deadline and deadline - time.monotonic()

        # A share is one round of builds, so that a slow host holds up little.
        widths = list(self._hosts.widths.copy().values()) or [1]
        size = max(1, min(max(widths), math.ceil(len(candidates) / len(widths))))
        shares = (candidates[start : start + size] for start in range(0, len(candidates), size))
        requests = {self._hosts.submit(partial(call, share)): share for share in shares}
        for future in self._completed(requests, deadline):
            try:
                results = future.result()
            except HostsLost as lost:
                results = [(c, Outcome("crash", message=str(lost))) for c in requests[future]]
            for candidate, outcome in results:
                if outcome.code in known:  # two hosts may have built the same code at once
                    outcome = replace(outcome, status="duplicate", samples_ms=(), error=None)
                elif outcome.code:
                    known.add(outcome.code)
                if outcome.median_ms:
                    leader_ms = min(outcome.median_ms, leader_ms or outcome.median_ms)
                yield candidate, outcome

    def race(
        self, job: Job, candidates: Sequence[Candidate]
    ) -> tuple[dict[Candidate, Outcome], tuple[Candidate, Outcome] | None]:
        """All on one host, since even machines of one kind differ by more than finalists do."""
        return self._on_one_host(agent.race, job, candidates)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._on_one_host(agent.call, function, *args)

    def roofline(self) -> dict[str, float] | None:
        return self._on_one_host(agent.roofline)

    def _on_one_host(self, *call: Any) -> Any:
        try:
            return next(self._completed([self._hosts.submit(lambda: call)])).result()
        except HostsLost as lost:
            raise InputError(f"{lost}. The log is intact; run the command again") from None


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--cluster needs Dask: pip install 'tunecli[cluster]'") from None
    # Dask logs a traceback for each lost connection, which is reported here in one line.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        return Client(address, timeout=CONNECT_S, set_as_default=False, name="tunecli")
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        remedy = "check the address, such as tcp://HOST:8786, and that `dask scheduler` runs there"
        if address.startswith("tls://"):
            remedy += ", and Dask's distributed.comm.tls settings"
        raise InputError(
            f"cannot reach a scheduler at {address!r}: {str(cause) or 'no answer'}; {remedy}"
        ) from None


def open_cluster(settings: Settings) -> Measurer:
    """The usable hosts of the cluster at `settings.cluster`, once they are ready."""
    run = agent.RunOrder(
        id=uuid.uuid4().hex,
        kind=split_target(settings.target)[0],
        settings=settings.model_dump_json(exclude={"cluster", "plugins", "log"}),
        plugins=tuple((file.name, file.read_bytes()) for file in settings.plugins),
    )
    return Cluster(_connect(str(settings.cluster)), run)
