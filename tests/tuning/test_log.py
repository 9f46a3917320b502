import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_ops import cpu

from tunecli.core import log, machine
from tunecli.core.errors import InputError
from tunecli.core.records import Outcome, Record, Standing
from tunecli.core.settings import Settings
from tunecli.spec.workloads import workload_from
from tunecli.tuning.plan import Plan, warn_of_unused_records

KEYS = {"op": "conv2d", "layout": "NHWC", "input": [1, 8, 8, 16], "out_channels": 16, "kernel": 3}
WORKLOAD = workload_from(KEYS)


def plan_with(records=()):
    return Plan(WORKLOAD, cpu(), Settings(), records)


PLAN = plan_with()


def record(index=0, time_ms=1.0, kind="trial", **changes):
    plan = PLAN
    candidate = plan.defaults[index]
    source = plan.history.sources[candidate.template]
    outcome = Outcome("ok", (time_ms,), 1e-7)
    head = kind, WORKLOAD.key, WORKLOAD.to_json(), 1, 1, cpu().machine, "warm"
    return replace(Record(*head, candidate, source, outcome, 0.0, 0.0, generator=source), **changes)


def test_a_record_reads_back(tmp_path):
    log.append(tmp_path / "log", record().to_json())
    assert log.read_records(tmp_path / "log") == {WORKLOAD.key: [record()]}
    assert log.read_records(tmp_path / "log", {"another"}) == {}


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.floats(0, 0.999), min_size=1, max_size=4))
def test_torn_lines_damage_no_other(tmp_path_factory, cuts):
    path, line = tmp_path_factory.mktemp("log") / "log", record().to_json()
    text = json.dumps(line, separators=(",", ":")).encode()
    for cut in cuts:
        with path.open("ab") as file:
            file.write(text[: int(cut * len(text))])
        log.append(path, line)
    assert len(log.read_records(path, {WORKLOAD.key})[WORKLOAD.key]) == len(cuts)


_JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data())
def test_a_damaged_field_is_skipped_or_refused_but_never_crashes(tmp_path_factory, data):
    path, line = tmp_path_factory.mktemp("log") / "log", record().to_json()
    log.append(path, line, line | {data.draw(st.sampled_from(sorted(line))): data.draw(_JSON)})
    try:
        records = log.read_records(path)[WORKLOAD.key]
    except InputError as error:
        assert "newer" in str(error)
    else:
        assert records[0] == record()
        assert plan_with(records).choices()


def test_a_log_that_an_editor_saved(tmp_path):
    text = json.dumps(record().to_json())
    (tmp_path / "log").write_bytes(f"\ufeff{text}\r\n\r\n{text}".encode())
    assert len(log.read_records(tmp_path / "log", {WORKLOAD.key})[WORKLOAD.key]) == 2


def test_a_newer_format_is_refused_by_name(tmp_path):
    log.append(tmp_path / "log", record().to_json() | {"version": 2, "key": "another"})
    with pytest.raises(InputError, match="log format version 2"):
        log.read_records(tmp_path / "log", {WORKLOAD.key})


@pytest.mark.parametrize("change", [{"arch": "haswell"}, {"model": "another"}, {"threads": 64}])
def test_another_machines_records_are_reported_and_not_used(change, caplog):
    plan = plan_with([record(machine=replace(cpu().machine, **change))])
    warn_of_unused_records([plan])
    assert plan.best is None and next(iter(change)) in caplog.text


def test_a_config_with_a_knob_missing_is_completed_and_awaits_its_trial(caplog):
    whole = record(1).candidate
    most = dict(list(whole.config.items())[:-1])
    logged = [record(0, 2.0), record(1, 1.0, candidate=replace(whole, config=most))]
    plan = plan_with(logged)
    warn_of_unused_records([plan])
    chosen = plan.choices()[0]
    assert chosen.template == whole.template and most.items() < chosen.config.items()
    assert plan.history.records == logged[:1] and "anew" in caplog.text
    assert plan_with([*logged, record(1, 3.0, candidate=chosen)]).best == logged[0]


@pytest.mark.parametrize(
    "change", [{"generator": "other"}, {"machine": replace(cpu().machine, tvm="0")}]
)
def test_outdated_records_give_a_config_but_no_time(change, caplog):
    plan = plan_with([record(1, **change)])
    warn_of_unused_records([plan])
    assert plan.history.records == [] and plan.choices()[0] == plan.defaults[1]
    assert "anew" in caplog.text


def test_a_closing_round_beats_only_those_who_could_compete():
    first, second = record(0, 1.0), record(1, 2.0)
    names = first.candidate.template, second.candidate.template
    assert (
        Standing([first, second, record(1, 3.0, "best", rivals=names)]).fastest()[0].kind == "best"
    )
    assert Standing([first, second, record(1, 3.0, "best", rivals=names[1:])]).fastest()[0] == first


@pytest.mark.parametrize(
    "files",
    [
        {"self": "0::/job\n", "job/cpu.max": "max 100000\n", "cpu.max": "150000 100000\n"},
        {
            "self": "3:cpu,cpuacct:/\n",
            "cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_a_container_quota_limits_the_threads(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "self")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "physical_cores", lambda: [[0], [1], [2], [3]])
    assert machine.usable_cores() == 1


def test_a_winner_under_another_tolerance_beats_nobody():
    fast, strict = record(0, 1.0), WORKLOAD.to_json() | {"tolerance": 6e-7}
    won = record(1, 2.0, "best", rivals=tuple(PLAN.templates), workload=strict)
    assert plan_with([fast, won]).best == fast


def test_a_misspelt_template_in_a_workload_is_refused():
    with pytest.raises(InputError, match=r"did you mean 'x86\.winograd'"):
        Plan(workload_from(KEYS | {"templates": ["direct", "winogard"]}), cpu(), Settings())


def test_running_out_of_memory_is_final_only_beside_a_kernel_that_ran():
    starved = record(outcome=Outcome("out_of_memory"))
    assert plan_with([starved]).history.records == []
    assert plan_with([starved, record(1)]).history.records == [starved, record(1)]
