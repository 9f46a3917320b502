"""The figures of a report, against ones worked out by hand."""

import json
import random
from dataclasses import replace

import pytest
from synthetic_runs import MACHINE, START, bench_line, record, result, search, timing, write_log

from tunecli import read_report
from tunecli.core.records import Standing
from tunecli.spec.workloads import load_workloads

BOTH = ("x86.direct", "x86.winograd")


@pytest.fixture
def read(tmp_path):
    return lambda *lines: read_report(write_log(tmp_path / "log.jsonl", *lines))


def test_a_workloads_figures(read):
    winner = {"template": "x86.winograd", "config": {"tile": 4}}
    peers = {"torch": timing(12), "openvino": timing(9), "onnxruntime": {"status": "wrong"}}
    report = read(
        record(9.0, default=True, config={"tile": 1}),
        record(1.5, effective=True, **winner),  # lucky: the closing round finds it slower
        record(0.1, status="wrong"),
        record(0.2, status="duplicate"),
        record(10.0, "retime", default=True, config={"tile": 1}),  # in a slow spell, as is the next
        record(2.5, "retime", **winner),
        record(2.0, "best", rivals=BOTH, effective=True, **winner),
        bench_line(result("conv", 3.0, peers=peers, **winner)),
        {"version": 1, "kind": "of a later release"},
    )
    (row,) = report.workloads.to_dict("records")
    expected = {
        "best_ms": 2.0, "default_ms": 8.0, "gain": 4.0, "gflops": 1000.0, "effective": True,
        "roofline_share": 2.0, "vs_torch": 4.0, "vs_openvino": 3.0, "ratio": 3.0, "error": 2e-6,
        "packed_bytes": 3 << 20, "trials": 4, "failures": {"wrong": 1}, **winner,
    }  # fmt: skip
    assert {name: row[name] for name in expected} == expected
    assert report.workloads.vs_onnxruntime.isna().all()
    assert report.trials.best_so_far_ms.tolist() == [9.0, 1.5, 1.5, 1.5]
    assert report.latest.median_ms.tolist() == [3.0]


def test_bandwidth_bounds_the_roofline_of_little_arithmetic(read):
    roofline = {"version": 1, "kind": "roofline", "machine": vars(MACHINE)}
    report = read(
        record(40.0, bytes=10**9),
        record(40.0, name="copy", flops=0, bytes=10**9, cache="cold"),
        roofline | {"gflops": 500, "gbytes_per_s": 50},
    )
    assert report.workloads.roofline_share.tolist() == [0.5, 0.5]


def test_totals_are_weighted_by_count(read):
    report = read(
        record(4.0, name="a", count=3, default=True),
        record(1.0, name="a", count=3),
        record(5.0, name="b", default=True),
        record(name="c", status="crash"),
    )
    (total,) = report.totals.to_dict("records")
    assert (total["workloads"], total["timed"], total["total_ms"]) == (3, 2, 8.0)
    assert (total["gain"], total["gflops"]) == pytest.approx((17 / 8, 1000))
    assert report.workloads.status.tolist() == ["ok", "ok", "crash"]


def test_times_are_never_mixed(read):
    report = read(
        record(0.1, source="old", template="x86.winograd"),
        record(0.2, source="old"),
        record(3.0),
        record(2.5, source="plugin's own", template="x86.mine"),
        record(1.0, machine=replace(MACHINE, threads=8)),
        record(2.0, machine=replace(MACHINE, tvm="0.28")),
        record(4.0, cache="cold"),
    )
    assert report.workloads.best_ms.tolist() == [2.5, 1.0, 2.0, 4.0]
    assert report.workloads.trials.tolist() == [2, 1, 1, 1]
    assert len(report.totals) == 4
    assert report.notes == ["2 records of an earlier template source are left out."]


def test_names_that_share_a_computation_share_its_trials(read):
    report = read(record(2.0, name="a", key="k", count=2), record(1.0, name="b", key="k"))
    assert report.workloads.best_ms.tolist() == [1.0, 1.0]
    assert report.totals[["total_ms", "trials"]].to_numpy().tolist() == [[3.0, 2]]


def test_a_renamed_workload_is_in_the_total_once(read, tmp_path):
    def best_lines(file, *names):
        entries = [{"name": name, "op": "matmul", "m": 1, "n": 1, "k": 1} for name in names]
        (tmp_path / file).write_text(json.dumps(entries))
        return [
            replace(record(2.0, "best"), workload=workload.to_json(), origin=workload.origin)
            for workload in load_workloads([tmp_path / file])
        ]

    lines = best_lines("a.yaml", "old", "twin") + best_lines("b.yaml", "elsewhere")
    report = read(*lines, best_lines("a.yaml", "new", "twin")[0])
    assert sorted(report.workloads.workload) == ["elsewhere", "new", "twin"]


def test_each_name_keeps_its_own_bench_timing(read):
    report = read(*(bench_line(result(name, ms, key="k")) for name, ms in [("a", 1), ("b", 2)]))
    assert report.latest.median_ms.tolist() == [1, 2]


def test_peers_timed_beside_an_earlier_config_are_not_reported(read):
    timed = result("conv", 2.0, template="x86.direct", config={"tile": 2.0}, peers={"p": timing(4)})
    report = read(record(2.0), bench_line(timed, START + 1), record(1.0, time=START + 2))
    assert report.workloads.ratio.isna().all()
    assert "new best config" in report.notes[0]
    assert report.latest.median_ms.tolist() == [1.0]


def test_the_best_line_is_the_one_that_tuning_would_choose(read):
    rng, records = random.Random(0), {}
    for name in map(str, range(150)):
        records[name] = [
            record(
                rng.uniform(1, 2), rng.choice(["trial"] * 4 + ["retime", "best"]), name,
                rng.choice(BOTH), {"tile": rng.randrange(3)},
                status=rng.choice(["ok", "ok", "wrong"]),
                rivals=tuple(rng.sample(BOTH, rng.randint(0, 2))),
            )
            for _ in range(rng.randint(1, 12))
        ]  # fmt: skip
    report = read(*(line for lines in records.values() for line in lines))
    found = report.workloads.set_index("workload").best_ms.dropna().to_dict()
    chosen = {name: Standing(lines).fastest() for name, lines in records.items()}
    assert found == {name: best[0].outcome.median_ms for name, best in chosen.items() if best}


def test_the_knobs_that_matter_rank_first(read):
    knobs = read(*search("conv", 300, random.Random(0))).knobs
    for _, ranked in knobs.groupby("template"):
        assert ranked.knob.tolist()[:2] == ["rows", "tile_w"]
        assert ranked.importance.iloc[2] < 0.1 < 0.5 < ranked.importance.iloc[0]


def test_several_logs_merge_in_time_and_one_named_twice_counts_once(tmp_path):
    late = write_log(tmp_path / "late", record(3.0, source="new", time=START + 9, elapsed_s=1))
    early = write_log(tmp_path / "early", record(1.0), record(4.0, source="new", elapsed_s=5))
    (row,) = read_report(late, early, str(late)).workloads.to_dict("records")
    assert (row["best_ms"], row["trials"], row["tuning_s"]) == (3.0, 2, 6.0)


def test_no_damaged_field_breaks_a_report(tmp_path):
    from tunecli.report import trackers
    from tunecli.report.run import formats, page

    lines = [
        line if isinstance(line, dict) else line.to_json()
        for line in search("conv", 12, random.Random(0))
    ]
    damaged, rng = [], random.Random(0)
    for number, line in enumerate(lines[-4:]):
        for name in sorted(line.keys() - {"version"}):
            for value in (None, "x", -1, 1e300, [], ["x", [1]], {"x": {}}, True):
                own = {"key": f"{number}{name}{value}", "time": START + rng.random()}
                own["workload"] = {"name": own["key"], "op": "conv3d"}
                damaged.append(line | own | {name: value})
            damaged.append({key: value for key, value in line.items() if key != name})
    report = read_report(write_log(tmp_path / "log", *lines, *damaged))
    assert report.workloads.workload[0] == "conv"
    assert json.loads(formats.to_json(report, ["workloads", "trials", "knobs", "latest"]))
    assert json.loads(trackers.to_bencher(report))
    assert "conv" in formats.to_csv(report, "trials")
    assert "conv" in page.to_html(report)
