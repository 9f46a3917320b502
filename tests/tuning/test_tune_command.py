import json
import os
import pty
import subprocess
import sys

import pytest
from command_line import SMALL, candidates, command, logged


def test_tune_logs_reports_and_resumes(tunecli, tmp_path):
    done = tunecli("tune", "small.yaml", "--trials", 5, "--json", "out.json")
    assert "small" in done.stdout and "GFLOP/s" in done.stdout and "x86." in done.stdout
    assert "\x1b" not in done.stderr and "trial 1" in done.stderr
    written = json.loads((tmp_path / "out.json").read_text())
    (result,) = written["results"]
    assert (written["version"], result["name"], result["status"]) == (1, "small", "ok")
    assert result["median_ms"] > 0 and result["samples_ms"] and result["error"] < 1e-5
    trials = logged(tmp_path)
    assert len(trials) == 5 and trials[0]["default"]
    assert {"build", "check", "time"} <= trials[0]["seconds"].keys()
    assert result["config"] == logged(tmp_path, "best")[-1]["config"]

    before = (tmp_path / "tuning.jsonl").read_bytes()
    tunecli("tune", "small.yaml", "--trials", 5)
    assert (tmp_path / "tuning.jsonl").read_bytes() == before
    tunecli("tune", "small.yaml", "--trials", 12)
    assert (tmp_path / "tuning.jsonl").read_bytes().startswith(before)
    assert len(set(candidates(tmp_path))) == len(candidates(tmp_path)) == 12
    assert "best" in tunecli("show", "small.yaml").stdout


@pytest.mark.parametrize("search", ["random", "grid"])
def test_other_searches(tunecli, tmp_path, search):
    tunecli("tune", "small.yaml", "--trials", 6, "--search", search)
    assert len(set(candidates(tmp_path))) == 6
    assert len({trial["template"] for trial in logged(tmp_path)}) > 1


def test_one_trial_is_the_default(tunecli, tmp_path):
    tunecli("tune", "small.yaml", "--trials", 1)
    assert [trial["default"] for trial in logged(tmp_path)] == [True]


def test_stops_when_gains_stop(tunecli, tmp_path):
    (tmp_path / "brief.yaml").write_text("patience: 2\n")
    tunecli("tune", "small.yaml", "--config", "brief.yaml")
    assert len(logged(tmp_path)) >= 3 and logged(tmp_path, "best")


def test_time_is_shared_and_names_for_one_computation_are_tuned_once(tunecli, tmp_path):
    base = "op: conv1d, layout: NWC, out_channels: 16, kernel: 3"
    (tmp_path / "three.yaml").write_text(
        f"workloads:\n- {{name: a, input: [1, 40, 8], {base}}}\n"
        f"- {{name: b, input: [1, 40, 8], padding: valid, {base}}}\n"
        f"- {{name: c, input: [1, 90, 8], {base}}}\n"
    )
    tunecli("tune", "three.yaml", "--time", "3m", "--trials", 4, "--json", "out.json")
    a, b, c = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [r["name"] for r in (a, b, c)] == ["a", "b", "c"]
    assert a["samples_ms"] == b["samples_ms"] and len(logged(tmp_path)) == 8
    assert {line["workload"]["name"] for line in logged(tmp_path, "best")} == {"a", "b", "c"}


def test_no_time_at_all_says_so(tunecli):
    assert "raise --time" in tunecli("tune", "small.yaml", "--time", "1ms", code=1).stderr


def test_a_terminal_gets_the_live_display(tmp_path):
    (tmp_path / "small.yaml").write_text(SMALL.replace("small", "'[bold]x'"))
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    arguments = command("tune", "small.yaml", "--trials", 2)
    with subprocess.Popen(
        arguments, cwd=tmp_path, stdout=theirs, stderr=theirs, env=env
    ) as process:
        os.close(theirs)
        seen = b""
        with pytest.raises(OSError):  # how a terminal ends
            while True:
                seen += os.read(ours, 4096)
    assert process.returncode == 0
    assert b"s left" in seen and b"failures" in seen and b"[bold]x" in seen


def test_fewer_cores_than_the_machine_has(tunecli, tmp_path):
    one = {max(os.sched_getaffinity(0))}
    tunecli("tune", "small.yaml", "--trials", 1, preexec_fn=lambda: os.sched_setaffinity(0, one))
    assert logged(tmp_path)[0]["machine"]["threads"] == 1


def test_tuning_needs_no_c_compiler_and_export_says_that_it_does(tunecli, tmp_path):
    bare = os.environ | {"PATH": str(tmp_path)}
    tunecli("tune", "small.yaml", "--trials", 1, env=bare)
    assert "C compiler" in tunecli("export", "small.yaml", "--out", "k", env=bare, code=2).stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--template", "winogard"], "x86.winograd"),
        (["--template", "depthwise"], "no template applies"),
        (["--target", "x86:haswel"], "did you mean 'haswell'"),
        (["--target", "arm"], "x86"),
        (["--log", "small.yaml"], "not a line of a tunecli log"),
        (["--json", "small.yaml"], "used for something else"),
        (["--json", "tuning.jsonl"], "used for something else"),
    ],
)
def test_mistakes_exit_2_and_damage_nothing(tunecli, tmp_path, flags, said):
    assert said in tunecli("tune", "small.yaml", *flags, code=2).stderr
    assert (tmp_path / "small.yaml").read_text() == SMALL
    assert not (tmp_path / "tuning.jsonl").exists()


def test_show_check_and_doctor(tunecli, tmp_path):
    shown = tunecli("show", "small.yaml").stdout
    assert "float32[1, 9, 10, 20]" in shown and "does not apply" in shown and "untuned" in shown
    assert "vfmadd" in tunecli("show", "small.yaml", "--asm", "--target", "x86:haswell").stdout
    assert "prim_func" in tunecli("show", "small.yaml", "--tir").stdout
    tunecli("check", "small.yaml", "--trials", 1, "--json", "out.json")
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["status"] == "ok" and "median_ms" not in result
    templates = {candidate["template"] for candidate in result["candidates"]}
    assert templates == {"x86.direct", "x86.winograd", "x86.generic"}
    assert "a test kernel ran and is right" in tunecli("doctor").stdout


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from tunecli.cli import main; main(['--help'], standalone_mode=False);"
        "sys.exit(any(name in sys.modules for name in ('numpy', 'tvm', 'pydantic', 'rich')))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_the_process_that_searches_imports_neither_tvm_nor_torch():
    script = "import sys, tunecli.tuning; sys.exit(bool({'tvm_ffi', 'torch'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_many_workloads_are_shown_in_order(tunecli, tmp_path):
    keys = "op: conv1d, layout: NWC, out_channels: 16, kernel: 1"
    lines = [f"- {{name: w{n}, input: [1, {n}, 8], {keys}}}" for n in range(1, 25)]
    (tmp_path / "many.yaml").write_text("\n".join(lines))
    blocks = tunecli("show", "many.yaml").stdout.strip().split("\n\n")
    assert [block.partition(":")[0] for block in blocks] == [f"w{n}" for n in range(1, 25)]
    assert blocks[0] == tunecli("show", "many.yaml", "--only", "w1").stdout.strip()
