"""The examples in docs/c.md, run as they stand."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

PAGE = Path(__file__).parents[2] / "docs" / "c.md"

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def output_of(section, folder):
    """A block that follows a file's name is that file."""
    page = PAGE.read_text()
    for name, text in re.findall(r"`(\w+\.\w+)`[^\n]*:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (folder / name).write_text(text)
    script = re.search(rf"## {section}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["bash", "-ec", script]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_documented_program_runs_an_exported_kernel(tmp_path):
    assert output_of("A kernel", tmp_path).endswith("corner 64.0, inside 144.0\n")


def test_the_documented_program_runs_an_exported_model(tmp_path):
    from onnx_models import classifier, onnx, original

    onnx.save(classifier(), tmp_path / "net.onnx")
    x = (np.arange(3 * 16 * 16, dtype="float32") % 7).reshape(1, 3, 16, 16)
    found = np.float32(output_of("A whole model", tmp_path).split())
    np.testing.assert_allclose(found, original(classifier(), {"x": x})[0][0], 1e-4, 1e-6)
