"""`tunecli report`: its formats, users' text, and bad input."""

import csv
import io
import json
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from synthetic_runs import (
    MACHINE,
    PARTS,
    bench_line,
    record,
    result,
    search,
    write_history,
    write_log,
    write_run,
)

from tunecli.cli import main
from tunecli.core.results import read_results
from tunecli.report.run.bench_table import print_results

LOG = Path("tuning.jsonl")
NAMES = ["<script>alert(1)</script>", "=1+1", "@x", "a|b\\|c", "[red]x[/]", "*a* _b_ `c`", "größe"]
FORMATS = ["table", "csv", "markdown", "json", "html"]


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(*arguments, code=0):
    ran = CliRunner().invoke(main, ["report", *arguments], catch_exceptions=False)
    assert ran.exit_code == code, ran.output
    return ran


def words(text):
    return " ".join(text.split())


def test_the_largest_share_comes_first_with_its_winning_config():
    write_log(
        LOG,
        record(1.0, name="small"),
        record(0.9, name="large", config={"rows": 2}, count=3),  # lucky
        record(1.2, name="large", config={"rows": 6}, count=3),
        record(1.0, "best", "large", config={"rows": 6}, count=3, rivals=("x86.direct",)),
    )
    text = words(report().stdout)
    assert "Most time: large 75.0%, small 25.0%." in text
    assert text.index("large 75.0% 3.00 3 1.00") < text.index("small 25.0% 1.00 1 1.00")
    assert "large x86.direct rows=6" in text


def test_it_says_whether_more_tuning_would_help():
    falling = [10 * 0.99**trial for trial in range(300)]
    searches = {"few": [3.0, 2.0], "falling": falling, "flat": [1.0] + [2.0] * 299}
    lines = [record(ms, name=name) for name, times in searches.items() for ms in times]
    whole = record(1.0, "best", "whole", exhausted=True)
    write_log(LOG, *lines, record(1.0, name="whole"), whole)
    rows = json.loads(report("--format", "json").stdout)["workloads"]
    assert [row["more_tuning"] for row in rows] == ["likely", "likely", "unlikely", "unlikely"]
    text = words(report().stdout)
    assert "More tuning is likely to help few, falling:" in text
    assert "no gain in the last 299 trials" in text
    assert "every config was tried" in text


def test_each_failed_workload_has_its_own_cause_and_remedy():
    write_log(LOG, record(name="a", status="timeout"), record(name="b", status="inaccurate"))
    failed = [result(name, None, message=f"{name} is off") for name in "cd"]
    text = words(report(str(LOG), str(write_run(Path("bench.json"), failed))).stdout)
    assert "a timeout why it was timeout raise --timeout" in text
    assert "b inaccurate why it was inaccurate raise the workload's tolerance" in text
    assert all(f"{name} wrong {name} is off `tunecli check`" in text for name in "cd")


def test_a_model_shows_where_its_time_goes(capsys):
    model = result("net", 10.5, op="model", parts=PARTS)
    print_results(read_results(write_run(Path("bench.json"), [model])))
    of_bench = capsys.readouterr().out
    write_log(LOG, record(3.0, name="stem"), bench_line(model))
    for text in map(words, [of_bench, report("bench.json").stdout, report().stdout]):
        assert "conv2d 80.0% 8.00 2 tunecli TopK 20.0% 2.00 1 the host no such operator" in text
        assert "body 50.0% 5.00 2 conv2d x86.winograd stem 30.0%" in text
    assert "net spends 80.0% of its time in conv2d, and 20.0% in 1 node on the host" in text
    frames = json.loads(report("--format", "json").stdout)
    assert [part["name"] for part in frames["parts"]] == ["stem", "body", "pick"]
    assert frames["totals"][0]["total_ms"] == 3.0  # the model would count its nodes twice


def test_names_stay_text():
    write_log(LOG, *(record(name=name) for name in [*NAMES, "\x1b[2J\nx"]))
    shown = [*NAMES, "\\x1b[2J\\nx"]
    terminal = report().stdout
    assert all(name in terminal for name in shown)
    rows = list(csv.DictReader(io.StringIO(report("--format", "csv").stdout)))
    assert [row["workload"] for row in rows[:7]] == [NAMES[0], "'=1+1", "'@x", *NAMES[3:]]
    tokens = MarkdownIt().enable("table").parse(report("--format", "markdown").stdout)
    cells = [[(part.type, part.content) for part in token.children or ()] for token in tokens]
    assert all([("text", name)] in cells for name in shown)
    assert NAMES[0] not in report("--format", "html").stdout


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("r.csv", "workload,"),
        ("r.MD", "## "),
        ("r.json", "{"),
        ("a/r.html", "<!doc"),
        ("r.txt", "Ex"),
    ],
)
def test_the_suffix_chooses_the_format(name, opening):
    write_log(LOG, record())
    assert report("--out", name).stdout == ""
    assert Path(name).read_text().startswith(opening)


def test_logs_come_as_arguments_and_options():
    for name in "abc":
        write_log(Path(name), record(name=name))
    rows = json.loads(report("a", "--log", "b", "--log", "c", "--format", "json").stdout)[
        "workloads"
    ]
    assert [(row["workload"], row["gain"]) for row in rows] == [(name, None) for name in "abc"]


def test_a_frame_can_be_chosen():
    write_log(LOG, *search("conv", 20, random.Random(0)))
    rows = list(csv.DictReader(io.StringIO(report("--format=csv", "--table=trials").stdout)))
    assert len(rows) == 20
    assert "rows" in json.loads(rows[0]["config"])
    assert len(json.loads(report("--format=json", "--table=trials").stdout)["trials"]) == 20


@pytest.mark.parametrize("form", FORMATS)
def test_nothing_timed_is_still_reported(form):
    write_log(LOG, record(status="crash"), record(name="other", status="built"))
    assert "crash" in report("--format", form).stdout
    write_run(Path("bench.json"), [result("bare", 2.0), result("broken", None)], machine={})
    assert "wrong" in report("bench.json", "--format", form).stdout


def test_tracker_formats_leave_a_failure_out_and_exit_1():
    timed = result("a", 2.0, samples_ms=[1.0, 1.5, 2.0, 3.0, 9.0])
    write_run(Path("bench.json"), [timed, result("b", None)])
    ran = report("bench.json", "--format", "github-action-benchmark", code=1)
    (entry,) = json.loads(ran.stdout)
    assert entry | {"extra": ""} == {
        "name": "a",
        "unit": "ms",
        "value": 2.0,
        "range": "± 0.750",
        "extra": "",
    }
    assert "b (wrong)" in ran.stderr
    report("bench.json", "--format", "bencher", "--out", "out.json", code=1)
    latency = {"value": 2e6, "lower_value": 1.5e6, "upper_value": 3e6}
    assert json.loads(Path("out.json").read_text()) == {"a": {"latency": latency}}
    ran = report("bench.json", "--format", "bencher-v1", code=1)
    assert json.loads(ran.stdout) == {"a": [{"parameters": {}, "measures": {"latency": latency}}]}


def test_tracker_names_are_unique():
    other = replace(MACHINE, threads=1)
    write_log(LOG, record(1.0), record(2.0, key="redefined"), record(3.0, machine=other))
    entries = json.loads(report("--format", "github-action-benchmark").stdout)
    assert [entry["value"] for entry in entries] == [2.0, 3.0]
    assert len({entry["name"] for entry in entries}) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read the log"),
        (b"", "empty or cut off"),
        (b'{"version":1,"kind":"tri', "empty or cut off"),
        (b"workloads:\n  - op: conv3d\n", "not a line of a tunecli log"),
        (b"\x89PNG\xff\xfe", "not a line of a tunecli log"),
        (b'{"version":1,"kind":"trial"}\n', "damaged"),
        (b'{"version":9,"kind":"trial"}\n', "upgrade tunecli"),
    ],
)
def test_a_bad_log_is_named_and_the_output_kept(content, cause):
    if content is not None:
        LOG.write_bytes(content)
    Path("r.html").write_text("earlier")
    message = report("--out", "r.html", code=2).stderr
    assert cause in message
    assert "tuning.jsonl" in message
    assert Path("r.html").read_text() == "earlier"


def test_a_torn_last_line_is_passed_over():
    write_log(LOG, record(2.0), record(1.0))
    LOG.write_bytes(LOG.read_bytes()[:-40])
    assert json.loads(report("--format", "json").stdout)["workloads"][0]["best_ms"] == 2.0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--out tuning.jsonl --format csv", "used for something else"),
        ("--out r.pdf", "give --format"),
        ("--table trials", "csv or json"),
        ("--out tuning.jsonl/r.csv", "cannot write"),
    ],
)
def test_bad_options(arguments, cause):
    before = write_log(LOG, record()).read_bytes()
    assert cause in report(*arguments.split(), code=2).stderr
    assert LOG.read_bytes() == before


def test_neither_report_nor_dashboard_imports_tvm():
    write_log(LOG, *search("conv", 12, random.Random(0)))
    write_history(Path("history"), 8, ["conv"])
    commands = [["report", "--format", form] for form in [*FORMATS, "bencher"]]
    commands.append(["dashboard", "history", "--out", "site"])
    script = f"""
import sys
from tunecli.cli import main
for command in {commands}:
    main(command, standalone_mode=False)
assert not [name for name in sys.modules if name.startswith("tvm")]
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
    assert Path("site/index.html").exists()
