"""Plugins through the real command line, starting with the tutorial."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tunecli.core.machine import c_compiler

ROOT = Path(__file__).parents[2]
EXAMPLE = (ROOT / "examples" / "tiled_matmul.py").read_text()
SPEC = str(ROOT / "examples" / "tiled_matmul.yaml")
OPERATOR = EXAMPLE.partition("class Tiles")[0]


def python(folder, *arguments, **env):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)


def tunecli(folder, *arguments, plugin=None, **env):
    if plugin:
        (folder / "my op.py").write_text(plugin)
        arguments += "--plugin", "my op.py"
    return python(folder, "-m", "tunecli", *arguments, **env)


@pytest.mark.skipif(not c_compiler(), reason="export needs a C compiler")
def test_the_tutorial_runs_as_written(tmp_path):
    page = (ROOT / "docs" / "plugins.md").read_text().partition("## Reference")[0]
    *plugin, use = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert "\n\n".join(plugin) == EXAMPLE
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for line in re.findall(r"^tunecli (.*)", page, re.MULTILINE):
        done = tunecli(tmp_path, *shlex.split(line))
        assert done.returncode == 0, done.stderr
    trials = map(json.loads, (tmp_path / "tuning.jsonl").read_text().splitlines())
    assert {t["template"] for t in trials if t.get("status") == "ok"} == {
        "x86.tiles",
        "x86.generic",
    }
    done = python(tmp_path, "-c", use)
    assert done.returncode == 0, done.stderr


def test_an_installed_operator_without_a_template_builds_on_both_targets(tmp_path):
    pytest.importorskip("cuda.bindings")
    (tmp_path / "my_ops.py").write_text(OPERATOR)
    (info := tmp_path / "my_ops-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-ops\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tunecli.plugins]\nmine = my_ops\n")
    for target in "x86", "cuda:sm_90":
        arguments = "check", SPEC, "--trials", "1", "--target", target
        done = tunecli(tmp_path, *arguments, PYTHONPATH=str(tmp_path))
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("good", "bad", "error"),
    [
        ("    m: Size\n", "    m: Siz\n", "NameError"),
        ('c["rows"] * c', 'c["row"] * c', "KeyError"),
        ('arrays["a"] @', 'arrays["a"].T @', "ValueError"),
        ("a[i, k] * b", "a[i] * b", "ValueError"),
        ("sch.unroll(row)", "sch.unroll(rows)", "NameError"),
    ],
    ids=["import", "space", "reference", "define", "schedule"],
)
def test_a_bug_shows_the_plugins_own_traceback_once(tmp_path, good, bad, error):
    done = tunecli(tmp_path, "tune", SPEC, "--trials", "3", plugin=EXAMPLE.replace(good, bad))
    assert done.returncode == 2
    assert done.stderr.count("Traceback") == 1 and f"\n{error}" in done.stderr
    assert bad.strip() in done.stderr
    assert {Path(name).name for name in re.findall(r'File "(.*?)"', done.stderr)} == {"my op.py"}


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ('("tiled_matmul",)', '("tiled_matmul", "matmul")', "'matmul' exists"),
        ('("tiled_matmul",)', '("tiled_matmul")', "must be a tuple"),
        ('"x86.tiles"', '"x86.direct"', "two templates are named 'x86.direct'"),
        ("def reference", "def referee", "must define reference"),
        ("def flops(self):", "def flops(self)", "SyntaxError"),
    ],
)
def test_a_mistake_in_a_plugin_is_named(tmp_path, good, bad, message):
    done = tunecli(tmp_path, "show", SPEC, plugin=EXAMPLE.replace(good, bad))
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_a_workload_file_cannot_load_a_plugin(tmp_path):
    (tmp_path / "side_effect.py").write_text("open('loaded', 'w')")
    (tmp_path / "w.yaml").write_text(
        "plugins: [side_effect.py]\nworkloads: [{op: round, input: 4}]"
    )
    assert tunecli(tmp_path, "show", "w.yaml").returncode == 2
    assert not (tmp_path / "loaded").exists()
