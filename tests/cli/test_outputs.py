"""No output replaces a file of another kind, and a path that cannot be used is one message."""

import os
import platform
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from command_line import RELEASE

from tunecli import InputError, load
from tunecli.cli import main
from tunecli.core.outputs import write_whole

(LIBRARY, _) = sorted(path.name for path in RELEASE.glob("kernels/*.so"))
WRITERS = {
    "tune layers.yaml --log new.jsonl --json": "results",
    "check layers.yaml --log new.jsonl --json": "results",
    "export layers.yaml --log new.jsonl --out new --json": "results",
    "bench layers.yaml --log new.jsonl --baseline kernels --json": "results",
    "bench layers.yaml --log new.jsonl --baseline kernels --markdown": None,
    "bench layers.yaml --log new.jsonl --baseline kernels --junit": None,
    "compare copy.json copy.json --markdown": None,
    "compare copy.json copy.json --junit": None,
    "report copy.json --format json --out": None,
    "import problems.txt --out": "workloads",
}
FILES = {
    "tuning.jsonl": "log",
    "link": "log",
    "night.txt": "log",
    "kernels/manifest.json": "export",
    f"kernels/{LIBRARY}": "export",
    "bench.json": "results",
    "other.yml": "workloads",
    "net.onnx": "model",
    "plugin.py": "program",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    shutil.copy("bench.json", "copy.json")
    shutil.copy("tuning.jsonl", "night.txt")
    Path("link").symlink_to("tuning.jsonl")
    Path("loop").symlink_to("loop")
    for name in "problems.txt", "other.yml", "net.onnx", "plugin.py":
        Path(name).write_text("ic1oc1iw1kw1\n")


def invoke(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


@pytest.mark.parametrize("writer", WRITERS)
def test_no_output_destroys_a_file_of_another_kind(writer):
    for name in (name for name, kind in FILES.items() if kind != WRITERS[writer]):
        before = Path(name).read_bytes()
        ran = invoke(f"{writer} {name}")
        assert ran.exit_code == 2 and name in ran.stderr
        assert Path(name).read_bytes() == before


@pytest.mark.parametrize(
    "line",
    [
        "report --out again.json",
        "compare copy.json copy.json --markdown again.md",
        "import problems.txt --out again.yaml",
        f"report --out {'n' * 250}.csv",
    ],
)
def test_an_output_replaces_its_own_kind(line):
    assert [invoke(line).exit_code for _ in range(2)] == [0, 0]
    assert Path(line.split()[-1]).stat().st_size


def test_the_rule_holds_for_a_writer_that_did_not_ask_first():
    with pytest.raises(InputError, match="is a tuning log"):
        write_whole(Path("night.txt"), "a page")


@pytest.mark.parametrize("path", ["loop", "loop/inside", "n" * 300, f"{'n' * 300}/inside"])
def test_a_path_that_cannot_be_used(path):
    Path("settings.yaml").write_text(f"log: {path}")
    lines = [f"{writer} {path}" for writer in WRITERS] + [
        f"show {path}",
        f"show layers.yaml --log {path}",
        f"show layers.yaml --config {path}",
        f"show layers.yaml --plugin {path}",
        "bench --config settings.yaml",
        f"bench layers.yaml --baseline {path}",
        f"export layers.yaml --out {path}",
        f"report {path}",
        f"dashboard {path} --out site",
        f"init {path}",
    ]
    for line in lines:
        ran = invoke(line)
        assert ran.exit_code == 2 and path in ran.stderr, line
    with pytest.raises(InputError, match=path):
        load(path)


@pytest.mark.parametrize("line", ["tune layers.yaml", "bench", "show layers.yaml", "doctor"])
def test_another_system_is_told_what_is_needed(line, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr(os, "sched_getaffinity")
    ran = invoke(line)
    assert ran.exit_code == 2 and "x86-64 Linux" in ran.stderr
    with pytest.raises(InputError, match="x86-64 Linux"):
        load("kernels")


def test_another_processor_is_told_what_is_needed(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    ran = invoke("tune layers.yaml")
    assert ran.exit_code == 2 and "x86-64 Linux, and this is aarch64" in ran.stderr
    with pytest.raises(InputError, match="aarch64"):
        load("kernels")["conv"]
