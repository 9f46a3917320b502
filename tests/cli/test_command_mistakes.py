"""Slips on the command line are caught before any work, and cost no file."""

import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from command_line import SMALL
from synthetic_runs import record, write_log

from tunecli.cli import main, options
from tunecli.core.settings import Settings


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("tun a.yaml", "did you mean 'tune'"),
        ("bench --json a.yaml", "takes a file of its own"),
        ("tune --json a.yaml b.yaml", "takes a file of its own"),
        ("tune a.yaml --json a.yaml/out.json", "is not a folder"),
        ("export a.yaml --out b.yaml/kernels", "is not a folder"),
        ("export a.yaml --out k --json k/manifest.json", "used for something else"),
    ],
)
def test_refused_at_once(tmp_path, monkeypatch, line, said):
    monkeypatch.chdir(tmp_path)
    for name in "a.yaml", "b.yaml":
        Path(name).write_text(SMALL)
    ran = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert ran.exit_code == 2 and said in ran.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == [SMALL, SMALL]


def test_a_log_that_was_named_but_is_not_there(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    options.warn_of_missing_log(Settings())
    assert not caplog.text
    options.warn_of_missing_log(Settings(log="typo.jsonl"))
    assert "no log typo.jsonl" in caplog.text


def test_a_locale_that_is_not_utf_8(tunecli, tmp_path):
    write_log(tmp_path / "tuning.jsonl", record(name="größe"))
    done = tunecli("report", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "gr\\xf6\\xdfe" in done.stdout


def test_more_threads_than_cpus(caplog):
    cpus = len(os.sched_getaffinity(0))
    options.warn_of_too_many_threads(Settings(threads=cpus))
    options.warn_of_too_many_threads(Settings(threads=cpus + 1, cluster="tcp://scheduler:8786"))
    assert not caplog.text
    options.warn_of_too_many_threads(Settings(threads=cpus + 1))
    assert f"--threads {cpus + 1}" in caplog.text
