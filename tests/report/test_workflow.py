"""The workflow in docs/ci.md stays in step with the command line."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import click
import pytest
import yaml

from tunecli.cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "ci.md").read_text()
WORKFLOW = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
JOBS = yaml.safe_load(WORKFLOW)["jobs"]
STEPS = [step for job in JOBS.values() for step in job["steps"]]


def test_its_commands_parse():
    script = "\n".join(step.get("run", "") for step in STEPS).replace("\\\n", "")
    calls = [shlex.split(call) for call in re.findall(r"tunecli ([^|\n]+)", script)]
    assert {name for name, *_ in calls} == {"tune", "export", "bench", "dashboard", "report"}
    for name, *arguments in calls:
        main.get_command(click.Context(main), name).make_context(name, arguments)


def test_the_history_loses_no_commit_and_no_log():
    history = JOBS["history"]
    assert history["concurrency"]["queue"] == "max"
    restore, save = (step for step in history["steps"] if "actions/cache" in step.get("uses", ""))
    assert "always()" in save["if"] and save["with"]["path"] == restore["with"]["path"]
    assert f"steps.{restore['id']}.outputs.cache-primary-key" in save["with"]["key"]


def test_no_action_needs_node_20():
    first_on_node_24 = {"checkout": 5, "setup-python": 6, "cache": 5, "upload-artifact": 6}
    first_on_node_24 |= {"upload-pages-artifact": 5, "deploy-pages": 5}
    for step in (step for step in STEPS if "uses" in step):
        name, version = re.fullmatch(r"actions/([^/@]+).*@v(\d+)", step["uses"]).groups()
        assert int(version) >= first_on_node_24[name], name


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_passes_it():
    command = ["actionlint", "-ignore", 'unexpected key "queue"', "-"]
    linted = subprocess.run(command, input=WORKFLOW, text=True, capture_output=True)
    assert linted.returncode == 0, linted.stdout
