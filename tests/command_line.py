"""Running `tunecli` as a user does, and reading what it leaves."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tunecli.core.machine import c_compiler

FAULTY = Path(__file__).with_name("faulty_templates.py")
# What release 0.1.0 wrote for its layers.yaml, with --target x86:x86-64-v2 --threads 1.
RELEASE = Path(__file__).with_name("release_0_1")
SMALL = """
name: small
op: conv2d
layout: NHWC
input: [1, 9, 10, 16]
out_channels: 20
kernel: 3
padding: 1
bias: true
activation: relu
"""


def command(*args):
    return [sys.executable, "-m", "tunecli", *map(str, args)]


def run(folder, *args, code=0, prefix=(), **options):
    if args[0] == "export" and code == 0 and not c_compiler():
        pytest.skip("export needs a C compiler")
    (folder / "small.yaml").write_text(SMALL)
    done = subprocess.run(
        [*prefix, *command(*args)],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=240,
        **options,
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


def logged(folder, kind="trial"):
    """The whole lines of this kind in the folder's log."""
    found = []
    for line in (folder / "tuning.jsonl").read_text().splitlines():
        try:
            found.append(json.loads(line))
        except ValueError:
            continue
    return [line for line in found if line["kind"] == kind]


def candidates(folder):
    return [
        json.dumps([t["key"], t["template"], t["config"]], sort_keys=True) for t in logged(folder)
    ]
