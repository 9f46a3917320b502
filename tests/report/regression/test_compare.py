import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

from tunecli.cli import main
from tunecli.core.results import Result, Results
from tunecli.report.regression.verdicts import compare, judge

MACHINE = {"target": "x86", "arch": "znver5", "model": "EPYC", "threads": 2, "tvm": "0.27"}


def entry(name, ms=1.0, noise=0.01, seed=0, **keys):
    samples = ms * np.exp(np.random.default_rng(seed).normal(0, noise, 40))
    timed = {"median_ms": float(np.median(samples)), "samples_ms": samples.tolist()}
    return {"name": name, "op": "conv2d", "status": "ok"} | timed | keys


def failed(name, status="wrong"):
    return {"name": name, "op": "conv2d", "status": status, "message": "an output is not finite"}


def verdict(base, new, count=1, paired=False):
    return judge(Result(**base), Result(**new), 0.1, count, paired).verdict


@pytest.fixture
def gate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(base, new, *flags, **changed):
        for name, results, keys in ("base", base, {}), ("new", new, changed):
            whole = {"version": 1, "machine": MACHINE, "results": results} | keys
            (tmp_path / f"{name}.json").write_text(json.dumps(whole))
        done = CliRunner().invoke(main, ["compare", "base.json", "new.json", *flags])
        assert isinstance(done.exception, SystemExit | None), done.exception
        return done

    return run


@pytest.mark.parametrize(
    ("base", "new", "word", "code"),
    [
        ([entry("a")], [entry("a", 1.3, seed=1)], "1 regressed", 1),
        ([entry("a")], [entry("a", 1.04, seed=1)], "1 unchanged", 0),
        ([entry("a")], [entry("a", 0.7, seed=1)], "1 faster", 0),
        ([entry("a", noise=0.5)], [entry("a", 1.2, 0.5)], "1 inconclusive", 0),
        ([entry("a", noise=0.5)], [entry("a", noise=0.5)], "1 unchanged", 0),
        ([entry("a")], [failed("a")], "1 newly failing", 1),
        ([entry("a")], [failed("a", "built")], "1 newly failing", 1),
        ([entry("a"), entry("b")], [entry("a")], "1 missing", 1),
        ([entry("a")], [], "1 missing", 1),
        ([entry("a")], [entry("a"), entry("b")], "1 new", 0),
        ([entry("a"), failed("b")], [entry("a"), entry("b")], "1 new", 0),
        ([entry("a"), entry("b", key="1")], [entry("a"), entry("b", 2, key="2")], "1 new", 0),
    ],
)
def test_verdicts_and_exit_codes(gate, base, new, word, code):
    done = gate(base, new)
    assert done.exit_code == code and word in done.stdout.splitlines()[-1]


def test_only_the_samples_count(gate):
    assert gate([entry("a")], [entry("a", median_ms=5.0)]).exit_code == 0
    assert gate([entry("a")], [entry("a", 2, median_ms=1.0)]).exit_code == 1


def test_a_slowdown_of_every_workload_is_not_taken_for_drift(gate):
    done = gate(*([entry(str(n), ms, seed=n + int(ms * 99)) for n in range(50)] for ms in (1, 1.2)))
    assert done.exit_code == 1 and "50 regressed" in done.stdout


def test_the_calibration_kernels_excuse_only_what_the_machine_did():
    base = entry("a", calibration_ms=[1.0], memory_calibration_ms=[1.0])
    assert verdict(base, entry("a", 1.25, seed=1, calibration_ms=[1.25])) == "inconclusive"
    assert verdict(base, entry("a", 1.25, seed=1, memory_calibration_ms=[1.25])) == "inconclusive"
    assert verdict(base, entry("a", 1.6, seed=1, calibration_ms=[1.25])) == "regressed"
    assert verdict(base, entry("a", 1.25, seed=1, calibration_ms=[1.0])) == "regressed"


def test_a_process_counts_once_however_many_samples_it_gave():
    def run(*levels):
        return entry("a", samples_ms=np.repeat(levels, 200).tolist(), processes=len(levels))

    assert verdict(run(1, 1.01, 1, 0.99, 1), run(1, 1.5, 1, 1.5, 1)) == "inconclusive"


def test_more_workloads_need_more_evidence():
    base, new = entry("a", noise=0.1), entry("a", 1.16, noise=0.1)
    assert verdict(base, new) == "regressed"
    assert verdict(base, new, count=10_000) == "inconclusive"


def test_noisy_runs_of_one_build_seldom_fail():
    rng = np.random.default_rng(0)

    def run():
        lucks = np.exp(rng.normal(0, 0.1, (10, 5, 1)) + rng.normal(0, 0.03, (10, 5, 4)))
        results = [
            entry(str(n), samples_ms=luck.ravel().tolist(), processes=5)
            for n, luck in enumerate(lucks)
        ]
        return Results(machine=MACHINE, results=results)

    assert sum(compare(run(), run(), 0.1).failed for _ in range(100)) <= 1


@pytest.mark.parametrize(("factor", "expected"), [(1, "unchanged"), (1.15, "regressed")])
def test_pairs_of_turns_cancel_drift_and_bursts(factor, expected):
    rng = np.random.default_rng(1)
    drift = np.exp(rng.normal(0, 0.3, (30, 1)))

    def side(ms):
        bursts = np.where(rng.random((30, 8)) < 0.3, 5, 1)
        samples = ms * drift * bursts * np.exp(rng.normal(0, 0.02, (30, 8)))
        return entry("a", samples_ms=samples.ravel().tolist(), turns=30)

    assert verdict(side(1), side(factor), 50, paired=True) == expected


def test_the_threshold_comes_from_a_flag_or_a_settings_file(gate, tmp_path):
    runs = [entry("a")], [entry("a", 1.3, seed=1)]
    (tmp_path / "loose.yaml").write_text("threshold: 50%")
    assert gate(*runs, "--config", "loose.yaml").exit_code == 0
    assert gate(*runs, "--config", "loose.yaml", "--threshold", "0.2").exit_code == 1
    assert gate(*runs, "--config", "ci").exit_code == 1
    for bad in "10", "-5%", "nan", "much":
        done = gate(*runs, "--threshold", bad)
        assert done.exit_code == 2 and "10%" in done.stderr


def test_it_says_what_changed(gate):
    base = [entry("a", template="x86.direct"), entry("b", source="1", config={"tile": 4})]
    new = [entry("a", template="x86.winograd"), entry("b", source="2", config={"tile": 6})]
    text = gate(base, new, machine=MACHINE | {"tvm": "0.28"}).stdout
    for change in "x86.direct → x86.winograd", "template's source", "tile 4 → 6", "0.27 → 0.28":
        assert change in text


@pytest.mark.parametrize(
    "changed", [{"machine": MACHINE | {"threads": 4}}, {"machine": {}}, {"cache": "cold"}]
)
def test_different_machines_are_refused(gate, changed):
    done = gate([entry("a")], [entry("a")], **changed)
    assert done.exit_code == 2 and "--baseline" in done.stderr


@pytest.mark.parametrize(
    ("base", "new"),
    [
        ([], []),
        ([], [entry("a")]),
        ([failed("a", "built")], [failed("a", "built")]),
        ([entry("a")], [entry("a", samples_ms=[])]),
        ([entry("a")], [entry("a", samples_ms=[0, -1])]),
    ],
)
def test_a_gate_never_passes_unchecked(gate, base, new):
    assert gate(base, new).exit_code == 2


@pytest.mark.parametrize("text", ["", '{"version": 1, "mach', "[1]", '{"version": 9}', "\x00\xff"])
def test_a_broken_file_is_named(tmp_path, text):
    (path := tmp_path / "odd.json").write_text(text)
    done = CliRunner().invoke(main, ["compare", str(path), str(path)])
    assert done.exit_code == 2 and "odd.json" in done.stderr


def test_markdown_and_junit_keep_names_as_text(gate, tmp_path):
    name = "<script>|[x](y) [bold]\x1b\uffff"
    base, new = [entry(name), entry("b"), entry("c")], [entry(name, 2), entry("b")]
    done = gate(base, new, "--markdown", "s.md", "--junit", "j.xml")
    assert "[bold]" in done.stdout and "\x1b" not in done.stdout
    summary = (tmp_path / "s.md").read_text()
    assert "<script>" not in summary and "&lt;script&gt;\\|" in summary and "+100.0%" in summary
    suite = ElementTree.parse(tmp_path / "j.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "2")
    assert [f.get("type") for f in suite.iter("failure")] == ["regressed", "missing"]


def test_an_input_is_not_overwritten(gate, tmp_path):
    assert gate([entry("a")], [entry("a")], "--junit", "new.json").exit_code == 2
    assert json.loads((tmp_path / "new.json").read_text())["results"]


def test_compare_runs_without_tvm(gate):
    gate([entry("a")], [entry("a")])
    code = "import sys; sys.modules.update(tvm=None, tvm_ffi=None); import tunecli.__main__"
    command = [sys.executable, "-c", code, "compare", "base.json", "new.json"]
    assert "1 unchanged" in subprocess.run(command, capture_output=True, text=True).stdout
