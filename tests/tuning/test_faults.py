"""Candidates, workers and whole runs that fail. None may lose or repeat a trial."""

import contextlib
import json
import os
import random
import re
import resource
import signal
import subprocess
import time
import uuid
from dataclasses import replace

import psutil
import pytest
import yaml
from command_line import FAULTY, SMALL, candidates, command, logged
from random_ops import cpu

from tunecli.cli.terminal import finish
from tunecli.core.records import Outcome
from tunecli.core.settings import Settings
from tunecli.measure import worker as worker_module
from tunecli.measure.pool import Measurer
from tunecli.spec.workloads import workload_from
from tunecli.tuning import run as tuning
from tunecli.tuning.plan import Plan


def faulty(tunecli, faults, *args, code=0):
    flags = "--plugin", FAULTY, "--template", "faulty"
    return tunecli(*args, "small.yaml", *flags, env=os.environ | {"FAULTS": faults}, code=code)


def statuses(folder):
    return {trial["config"]["fault"]: trial["status"] for trial in logged(folder)}


def test_each_fault_costs_one_trial(tunecli, tmp_path):
    expected = {
        "crash": "crash",
        "hang": "timeout",
        "stopped": "timeout",
        "slow_build": "timeout",
        "killed": "out_of_memory",
        "greedy": "out_of_memory",
        "dropped_tap": "wrong",
        "unwritten_tail": "wrong",
        "none": "ok",
    }
    # More trials than the space holds.
    faulty(tunecli, " ".join(expected), "tune", "--trials", 100, "--timeout", "3s")
    assert statuses(tmp_path) == expected and len(logged(tmp_path)) == len(expected)
    assert [line["config"] for line in logged(tmp_path, "best")] == [{"fault": "none"}]


def test_the_same_code_is_not_timed_twice(tunecli, tmp_path):
    faulty(tunecli, "none twin none_either", "tune")
    assert statuses(tmp_path) == {"none": "ok", "twin": "duplicate", "none_either": "ok"}


@pytest.mark.parametrize("fault", ["dropped_tap", "unwritten_tail"])
def test_check_fails_a_wrong_answer(tunecli, fault):
    assert "wrong" in faulty(tunecli, f"none {fault}", "check", "--trials", 9, code=1).stderr


def test_when_all_fail_the_cause_and_the_flag_are_shown(tunecli, tmp_path):
    flags = "--timeout", "1s", "--json", "out.json"
    assert "raise --timeout" in faulty(tunecli, "hang", "tune", *flags, code=1).stderr
    assert json.loads((tmp_path / "out.json").read_text())["results"][0]["status"] == "timeout"


class Scripted(Measurer):
    """The first so many candidates crash, and the others take a millisecond."""

    width = 2

    def __init__(self, failures):
        self.target, self.failures, self.batches = cpu(), failures, []

    def measure(self, job, batch, **_):
        self.batches.append([])
        for candidate in batch:
            failed = sum(map(len, self.batches)) < self.failures
            self.batches[-1].append(failed)
            yield candidate, Outcome("crash", message="SIGILL") if failed else Outcome("ok", (1.0,))

    def call(self, function, *args):
        return function(*args)

    def race(self, job, finalists):
        return {}, (finalists[0], Outcome("ok", (1.0,)))

    def close(self):
        pass


def tune_scripted(measurer, folder, monkeypatch, trials):
    monkeypatch.setattr(tuning, "open_pool", lambda settings: measurer)
    settings = Settings(log=folder / "tuning.jsonl", trials=trials)
    return tuning.tune([workload_from(yaml.safe_load(SMALL))], settings, lambda *_: None, 0.0)


def test_the_search_goes_on_after_a_first_batch_that_all_failed(tmp_path, monkeypatch):
    (result,) = tune_scripted(measurer := Scripted(9), tmp_path, monkeypatch, 20).results
    assert all(measurer.batches[0] + measurer.batches[1])
    assert (result.status, result.failures) == ("ok", {"crash": 9})
    assert len(set(candidates(tmp_path))) == len(candidates(tmp_path)) == 20


def test_a_large_space_in_which_all_fail_is_given_up(tmp_path, monkeypatch, capsys):
    results = tune_scripted(Scripted(10_000), tmp_path, monkeypatch, 10_000)
    assert 16 <= len(logged(tmp_path)) < 32
    with pytest.raises(SystemExit, match="1"):
        finish(results, None)
    assert re.search(r"small: crash: SIGILL: .*--template", capsys.readouterr().err)


def test_a_longer_timeout_tries_again_what_timed_out(tunecli, tmp_path):
    tunecli("tune", "small.yaml", "--trials", 1, "--timeout", "1ms", code=1)
    tunecli("tune", "small.yaml", "--trials", 1)
    assert [trial["status"] for trial in logged(tmp_path)] == ["timeout", "ok"]


def test_an_inaccurate_candidate_never_wins(tunecli, tmp_path):
    (tmp_path / "strict.yaml").write_text(SMALL + "tolerance: 1e-12\n")
    done = tunecli("tune", "strict.yaml", "--trials", 2, "--template", "direct", code=1)
    assert "inaccurate" in done.stderr and "tolerance" in done.stderr
    assert not logged(tmp_path, "best")
    tunecli("export", "strict.yaml", "--out", "kernels", "--template", "direct", code=1)
    assert not (tmp_path / "kernels").exists()


def start(folder, *flags):
    (folder / "small.yaml").write_text(SMALL)
    mark = uuid.uuid4().hex
    process = subprocess.Popen(
        command("tune", "small.yaml", "--search", "random", *flags),
        cwd=folder,
        env=os.environ | {"MARK": mark},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    return process, mark


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def survivors(mark):
    found = psutil.process_iter(["environ", "status"])
    return [p for p in found if (p.info["environ"] or {}).get("MARK") == mark]


def log_bytes(folder):
    path = folder / "tuning.jsonl"
    return path.read_bytes() if path.exists() else b""


def test_kill_9_at_random_moments(tmp_path):
    rng = random.Random(0)
    for attempt in range(12):
        before = log_bytes(tmp_path)
        process, mark = start(tmp_path, "--trials", 10_000)
        if attempt % 3 == 0:  # the others die while starting up
            wait_until(lambda: log_bytes(tmp_path).count(b'"trial"') > before.count(b'"trial"'))  # noqa: B023
        time.sleep(rng.uniform(0, 0.9))
        process.kill()
        process.wait()
        wait_until(lambda: not survivors(mark))  # noqa: B023
        assert log_bytes(tmp_path).startswith(before)
    wanted = len(candidates(tmp_path)) + 2
    assert start(tmp_path, "--trials", wanted)[0].wait() == 0
    assert len(set(candidates(tmp_path))) == len(candidates(tmp_path)) == wanted


def test_ctrl_c(tmp_path):
    process, mark = start(tmp_path, "--trials", 10_000)
    wait_until(lambda: b'"trial"' in log_bytes(tmp_path))
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert not survivors(mark) and log_bytes(tmp_path).endswith(b"\n")


def test_a_worker_that_dies_while_starting_is_one_message(tmp_path):
    (tmp_path / "small.yaml").write_text(SMALL)
    with psutil.Popen(command("show", "small.yaml"), cwd=tmp_path, stderr=subprocess.PIPE) as run:
        wait_until(lambda: any("serve" in " ".join(c.cmdline()) for c in run.children()))
        (worker,) = run.children()
        wait_until(lambda: any("libtvm" in part.path for part in worker.memory_maps()))
        worker.kill()
        said = run.stderr.read().decode()
        assert run.wait() == 1 and said.startswith("error: lost a worker")


@pytest.mark.parametrize("words", [["tune", "--trials", 1], ["bench"]])
def test_a_worker_that_is_stopped_while_starting_is_woken(tmp_path, words):
    (tmp_path / "small.yaml").write_text(SMALL)
    with psutil.Popen(command(*words, "small.yaml"), cwd=tmp_path) as run:
        wait_until(lambda: any("serve" in " ".join(c.cmdline()) for c in run.children()))
        worker = run.children()[0]
        wait_until(lambda: any("libtvm" in part.path for part in worker.memory_maps()))
        worker.suspend()
        wait_until(lambda: worker.status() != psutil.STATUS_STOPPED)
        assert run.wait() == 0


def test_a_worker_that_hangs_while_starting_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_module, "_LEAST_START_S", 0)
    once = f"cd {tmp_path}; test -e started || (touch started; sleep 1000)"
    worker = worker_module.Worker(set_up=[(os.system, once)], start_timeout_s=3)
    first = worker.process.pid
    with contextlib.closing(worker):
        assert worker.call(os.getpid) == worker.process.pid != first


def test_a_hopeless_candidate_is_cut_short_for_good(tunecli, tmp_path):
    for _ in range(2):
        faulty(tunecli, "none hang none_either", "tune", "--search", "grid", "--timeout", "1h")
    assert statuses(tmp_path) == {"none": "ok", "hang": "timeout", "none_either": "ok"}
    (hung,) = (trial for trial in logged(tmp_path) if trial["status"] == "timeout")
    assert "far behind the leader" in hung["message"]


def test_no_candidate_gets_most_of_a_bounded_run():
    job = Plan(workload_from(yaml.safe_load(SMALL)), cpu(), Settings()).job
    assert job.timeout_s(Settings(time=45)) == 15
    assert job.timeout_s(Settings(time=45, timeout=40)) == 40
    assert job.timeout_s(Settings(time="1h")) == job.timeout_s(Settings()) == 60


def test_export_says_when_the_best_config_no_longer_works(tunecli, tmp_path):
    faulty(tunecli, "none", "tune")
    log = tmp_path / "tuning.jsonl"
    log.write_text(log.read_text().replace('"fault":"none"', '"fault":"dropped_tap"'))
    done = faulty(tunecli, "none dropped_tap", "export", "--out", "kernels")
    assert "best logged config failed (wrong" in done.stderr and "untuned" in done.stdout


def test_a_full_disk_tears_one_line_and_the_next_run_goes_on(tunecli, tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    flags = "tune", "small.yaml", "--trials", 6
    assert "cannot write the log" in tunecli(*flags, preexec_fn=small_disk, code=2).stderr
    kept = candidates(tmp_path)
    assert kept and not log_bytes(tmp_path).endswith(b"\n")
    tunecli(*flags)
    assert candidates(tmp_path)[: len(kept)] == kept and len(set(candidates(tmp_path))) == 6


def test_two_runs_append_to_one_log(tmp_path):
    runs = [
        start(tmp_path, "--trials", 4, "--template", name)[0] for name in ("direct", "winograd")
    ]
    assert [process.wait() for process in runs] == [0, 0]
    assert all(json.loads(line) for line in log_bytes(tmp_path).splitlines())
    assert len(set(candidates(tmp_path))) == 8


STRICT = """
defaults: {op: conv2d, layout: NHWC, input: [1, 4, 4, 64], out_channels: 64, kernel: 1}
workloads:
  - {name: strict, tolerance: 1.0e-9}
  - {name: usual, bias: true}
"""


@pytest.mark.parametrize("words", [["tune", "--trials", 1], ["bench"]])
def test_an_impossible_tolerance_fails_only_its_workload(tunecli, tmp_path, words):
    (tmp_path / "strict.yaml").write_text(STRICT)
    tunecli(*words, "strict.yaml", "--json", "r.json", code=1)
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [result["status"] for result in results] == ["inaccurate", "ok"]


def test_a_template_without_a_valid_config_is_declined_or_left_to_the_check():
    zen = replace(cpu(), machine=replace(cpu().machine, arch="znver4"))
    layer = {"op": "conv2d", "out_channels": 64, "kernel": 1}
    keys = {"layout": "NHWC", "input": [1, 4, 4, 64], "tolerance": 1e-9}

    def plan(**own):
        return Plan(workload_from(keys | own), zen, Settings())

    single = plan(**layer)
    assert single.choices() and "no config meets" in single.declined["x86.paired"]
    assert [c.template for c in plan(**layer, templates=["paired"]).choices()] == ["x86.paired"]
    assert plan(op="conv_chain", layers=[layer, layer], templates=["chain"]).choices()
