"""The file that `--json` writes, and that `compare` and `dashboard` read."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from tunecli.core.errors import InputError
from tunecli.core.outputs import write_whole
from tunecli.core.records import RESULTS_VERSION

Milliseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Open(BaseModel):
    """Keys that a later release or another command added are kept."""

    model_config = ConfigDict(extra="allow")


class Timing(_Open):
    status: str
    median_ms: Milliseconds | None = None
    samples_ms: list[Milliseconds] | None = None
    error: float | None = None  # against the float64 reference
    message: str | None = None  # why it failed
    # The samples stand in order, as equal runs of so many processes, and of so many turns.
    processes: int | None = Field(None, ge=1)
    turns: int | None = Field(None, ge=1)
    way: str | None = None  # of a peer: the fastest of those tried


class Part(_Open):
    """One node of a whole model."""

    name: str
    op: str
    ms: float = Field(ge=0, allow_inf_nan=False)
    template: str | None = None
    host: bool = False  # left to ONNX Runtime or PyTorch
    why: str | None = None  # it was left to them


class Result(Timing):
    name: str
    op: str
    key: str | None = None  # the workload's identity
    count: int = 1
    cache: str | None = None  # how it was timed, which a workload may say for itself
    flops: int | None = None
    bytes: int | None = None
    tuned: bool | None = None  # false: this is the default config
    template: str | None = None
    config: dict[str, Any] | None = None
    source: str | None = None  # as in the log's records
    code: str | None = None  # a hash of the generated code
    effective: bool | None = None  # does less arithmetic than `flops`
    packed_bytes: int | None = None
    default_ms: Milliseconds | None = None
    parts: list[Part] | None = None  # of a whole model, in running order
    peers: dict[str, Timing] | None = None
    ratio: float | None = None  # the fastest peer's time over ours
    baseline: Timing | None = None  # timed in turn with this kernel
    verdict: str | None = None  # against the baseline
    # Two fixed kernels, timed between this one's turns: multiply-adds, and a sweep of memory.
    calibration_ms: list[Milliseconds] | Milliseconds | None = None
    memory_calibration_ms: list[Milliseconds] | Milliseconds | None = None


class Results(_Open):
    version: int = RESULTS_VERSION
    machine: dict[str, Any]  # the fields of `Machine`
    cache: str = "warm"
    time: str | None = None  # ISO 8601, in UTC
    commit: str | None = None  # of the git checkout in which the command ran
    only: list[str] | None = None  # the patterns of --only, with which a run is partial
    libraries: dict[str, str] | None = None  # versions by name
    roofline: dict[str, float] | None = None  # gflops and gbytes_per_s
    caveats: dict[str, str] | None = None  # by peer: where its setting differs from ours
    results: list[Result]


def write_results(path: Path, results: Results) -> None:
    write_whole(path, results.model_dump_json(indent=1, exclude_none=True) + "\n", "results")


def read_results(path: Path) -> Results:
    try:
        parsed = from_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is empty, cut off or not JSON: {error}") from error
    version = parsed.get("version") if isinstance(parsed, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by `tunecli bench --json`: it has no version")
    if version > RESULTS_VERSION:
        raise InputError(
            f"{path}: results format version {version} is newer than version "
            f"{RESULTS_VERSION}, which this tunecli reads: upgrade tunecli"
        )
    try:
        return Results.model_validate(parsed)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is not a tunecli result: {where}: {first['msg']}") from None


def seconds_of(results: Results, path: Path) -> float | None:
    """When a run took place, in seconds since 1970."""
    if not results.time:
        return None
    try:
        moment = datetime.fromisoformat(results.time)
    except ValueError:
        raise InputError(f"{path}: the time {results.time!r} is not in ISO 8601") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
