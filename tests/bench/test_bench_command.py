import json
import statistics
import subprocess
import sys
from xml.etree import ElementTree

import peer_checks
import pytest

from tunecli.core.machine import c_compiler

SPEC = """
defaults: {layout: NHWC, input: [1, 12, 12, 16], out_channels: 16, kernel: 1}
workloads:
  - {name: small.a, op: Conv2D}
  - {name: small.b, op: conv2d, bias: true}
"""
# In our workers: a's kernel is called ten times for each call, and b's is wrong or crashes.
FAULTS = """
import os
from types import SimpleNamespace
from tunecli.bench import contenders

enter = contenders._enter

def with_faults(role, job, kernel, shared):
    def bind(**constants):
        call = kernel.bind(**constants)
        if job.op.bias:
            return lambda *args, out: {b}
        return lambda *args, out: [call(*args, out=out) for _ in range(10)]

    faulty = SimpleNamespace(signature=kernel.signature, bind=bind)
    return enter(role, job, faulty if role == contenders.OURS else kernel, shared)

contenders._enter = with_faults
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    (folder / "w.yaml").write_text(SPEC)

    def run(line):
        command = [sys.executable, "-m", "tunecli", *line.split()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    run.folder, run.json = folder, lambda name: json.loads((folder / name).read_text())
    return run


@pytest.fixture(scope="module")
def baseline(run):
    if not c_compiler():
        pytest.skip("export needs a C compiler")
    assert run("export w.yaml --out base").returncode == 0


@pytest.mark.skipif(not peer_checks.installed(), reason="needs the peers extra")
def test_peers_json_and_the_log(run):
    assert run("tune w.yaml --only small.a --trials 1 --cache cold --log t.jsonl").returncode == 0
    flags = "--against torch,onnxruntime,openvino --cache cold --processes 2 --log t.jsonl"
    done = run(f"bench w.yaml {flags} --json out.json")
    assert done.returncode == 0 and "geometric mean" in done.stdout
    assert done.stdout.count("untuned") == 1
    out = run.json("out.json")
    assert out["cache"] == "cold" and {"torch", "apache-tvm"} <= out["libraries"].keys()
    assert out["roofline"]["gflops"] > 0 < out["roofline"]["gbytes_per_s"]
    assert [(r["op"], r["tuned"]) for r in out["results"]] == [("Conv2D", True), ("conv2d", False)]
    for result in out["results"]:
        assert result["median_ms"] == statistics.median(result["samples_ms"])
        assert result["processes"] == 2 and result["calibration_ms"]
        times = [peer["median_ms"] for peer in result["peers"].values()]
        assert len(times) == 3 and result["ratio"] == min(times) / result["median_ms"]
    lines = map(json.loads, (run.folder / "t.jsonl").read_text().splitlines())
    assert [x["result"]["name"] for x in lines if x["kind"] == "bench"] == ["small.a", "small.b"]
    assert run("compare out.json out.json").returncode == 0


def test_a_baseline_catches_a_slowdown_and_a_wrong_kernel(run, baseline):
    (run.folder / "faults.py").write_text(FAULTS.format(b="None"))
    flags = "--plugin faults.py --processes 1 --markdown s.md --junit j.xml --json gate.json"
    done = run(f"bench w.yaml --baseline base {flags}")
    assert done.returncode == 1
    verdicts = [result["verdict"] for result in run.json("gate.json")["results"]]
    assert verdicts == ["regressed", "newly failing"]
    assert "1 regressed, 1 newly failing" in (run.folder / "s.md").read_text()
    assert ElementTree.parse(run.folder / "j.xml").getroot().get("failures") == "2"


def test_a_baseline_of_the_same_build_passes_unless_a_workload_is_missing(run, baseline):
    flags = "--baseline base --processes 1 --threshold 300%"
    assert run(f"bench w.yaml --only small.a {flags} --json part.json").returncode == 0
    assert run.json("part.json")["only"] == ["small.a"]
    (run.folder / "one.yaml").write_text(SPEC.rpartition("  - ")[0])
    done = run(f"bench one.yaml {flags}")
    assert done.returncode == 1 and "1 missing" in done.stdout


def test_a_crash_costs_one_workload(run):
    (run.folder / "crash.py").write_text(FAULTS.format(b="os.abort()"))
    head, a, b = SPEC.split("  - ")
    (run.folder / "turned.yaml").write_text("  - ".join([head, b, a]))
    done = run("bench turned.yaml --plugin crash.py --processes 1 --json crash.json")
    assert done.returncode == 1
    assert [result["status"] for result in run.json("crash.json")["results"]] == ["crash", "ok"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bench", "no log"),
        ("bench w.yaml --against tensorflow", "unknown peer"),
        ("bench w.yaml --baseline nowhere", "tunecli export"),
        ("bench w.yaml --junit j.xml", "--baseline"),
        ("bench w.yaml --json w.yaml", "choose another"),
    ],
)
def test_mistakes(run, line, words):
    done = run(line)
    assert done.returncode == 2 and words in done.stderr
