"""The example in docs/c.md, run as it stands."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "c.md"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_documented_program_runs_an_exported_kernel(tmp_path):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL))
    (tmp_path / "conv.yaml").write_text(blocks["yaml"])
    (tmp_path / "conv.c").write_text(blocks["c"])
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["bash", "-ec", blocks["sh"]]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("corner 64.0, inside 144.0\n")
