"""What the rows of `tunecli dashboard` say, from files to the page's text."""

import html
import re
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from synthetic_runs import MACHINE, PARTS, START, result, timing, write_run

from tunecli.cli import main
from tunecli.report.dashboard.trends import read_overview

URL = "https://example.com/commit"
SUITE = ["a", "b", "c", "d"]


def dashboard(folder, *options):
    arguments = ["dashboard", str(folder / "history"), "--out", str(folder / "site"), *options]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def night(folder, day, results, name="", **fields):
    time = datetime.fromtimestamp(START + day * 86400, UTC).isoformat()
    write_run(folder / f"history/{name}{day}.json", results, time=time, commit=f"c{day}", **fields)


def rows(folder):
    """Each row's state, name and words, the worst first. A linked commit reads as [c4]."""
    assert dashboard(folder, "--commit-url", URL).exit_code == 0
    page = (folder / "site/index.html").read_text()
    page = re.sub(rf'<a href="{URL}/(\w+)"[^>]*>\1</a>', r"[\1]", page)
    found = re.findall(r'<details class="(\w+)" data-name="(.*?)".*?>(.*?)</details>', page, re.S)
    return [
        (state, name, " ".join(html.unescape(re.sub("<.*?>", " ", body)).split()))
        for state, name, body in found
    ]


def only_row(folder, times, **fields):
    for day, ms in enumerate(times):
        own = {name: values[day] for name, values in fields.items()}
        night(folder, day, [result("conv", ms, samples=16, **own)])
    ((state, _, words),) = rows(folder)
    return state, words


def test_the_worst_come_first(tmp_path):
    series = {
        "failing": [1] * 11 + [None],
        "much slower": [1] * 6 + [3] * 6,
        "half mended": [1] * 4 + [2] * 4 + [1.5] * 4,
        "suspect": [1] * 11 + [4],
        "missing": [1] * 11,
        "mended": [1] * 4 + [2] * 4 + [1] * 4,
        "faster": [2] * 6 + [1] * 6,
        "retired": [1] * 3,
    }
    for run in range(12):  # with no times, 9.json comes before 10.json
        results = [result(name, ms[run]) for name, ms in sorted(series.items()) if run < len(ms)]
        write_run(tmp_path / f"{run}.json", results)
    trends = read_overview(tmp_path, 0.1).trends
    assert [trend.track.name for trend in trends] == list(series)
    states = "failing slower slower suspect missing steady faster retired"
    assert [trend.state for trend in trends] == states.split()
    assert trends[2].ratio == pytest.approx(1.5)


def test_a_step_names_its_commits_and_causes(tmp_path):
    for day in range(8):
        late = day >= 5
        timed = result("conv", 1 + late, template="t", config={"rows": 4 + late, "same": 1})
        night(tmp_path, day, [timed], str(7 - day), machine=vars(MACHINE) | {"tvm": f"0.{late:d}"})
    ((_, _, words),) = rows(tmp_path)
    assert "slower +100% since [c5]" in words
    assert "0.980 → 1.96 ms, [c4] → [c5]" in words
    assert "tvm 0.0 → 0.1; config: rows 4 → 5." in words


def test_an_edit_that_generates_the_same_code_is_no_cause(tmp_path):
    _, words = only_row(tmp_path, [1] * 4 + [2] * 4, source="aaaabbbb", code="c" * 8)
    assert "Nothing that is recorded changed" in words


def test_a_row_shows_its_change_since_the_run_before(tmp_path):
    state, words = only_row(tmp_path, [1, 1.03, 0.98, 1, 1.04])
    assert state == "steady"
    assert "1.04 +4%" in words
    assert "compare" not in words


def test_a_busy_night_raises_the_median_and_no_alarm(tmp_path):
    for day in range(10):
        night(tmp_path, day, [result("conv", 1, samples_ms=[1] * 10)])
    night(tmp_path, 10, [result("conv", 4, samples_ms=[1, 4, 1, 5, 9, 1, 4, 6, 1, 4])])
    ((state, _, words),) = rows(tmp_path)
    assert state == "steady"
    assert "4.00 0% The last run was uneven" in words


@pytest.mark.parametrize(
    ("times", "state", "verdict", "why"),
    [
        ([1] * 10 + [1.5] * 5, "slower", "unchanged", "the change came before them"),
        ([1] * 10 + [0.7, 1], "steady", "regressed", "the run before was the odd one"),
        ([1] * 6 + [2] * 6 + [1], "steady", "faster", "back to its earlier level"),
        ([2] * 6 + [1] * 6 + [1.4], "suspect", None, None),
        ([0.8, 1.2, 1.1, 0.9] * 5 + [1, 1.2], "steady", "regressed", "more runs must tell"),
    ],
)
def test_compare_is_never_contradicted_without_a_reason(tmp_path, times, state, verdict, why):
    found, words = only_row(tmp_path, times)
    last_two = [str(tmp_path / f"history/{len(times) - back}.json") for back in (2, 1)]
    assert f"1 {verdict or 'regressed'}" in CliRunner().invoke(main, ["compare", *last_two]).stdout
    assert found == state
    if verdict:
        assert re.search(rf"compare says {verdict} \(\S+\): [^.]*{why}", words)
    else:
        assert "compare" not in words


def test_a_step_that_the_calibration_shares_is_the_machines(tmp_path):
    for day in range(10):
        drift, own = (1.3, 1.5) if day >= 5 else (1, 1)
        times = {"drifted": drift, "regressed": drift * own}
        night(tmp_path, day, [result(n, ms, calibration_ms=[drift]) for n, ms in times.items()])
    regressed, drifted = rows(tmp_path)
    assert regressed[:2] == ("slower", "regressed")
    assert "slower +50%" in regressed[2]
    assert drifted[0] == "steady"
    assert "The machine: a calibration kernel moved alike" in drifted[2]


def test_a_failing_row_says_since_which_commit(tmp_path):
    state, words = only_row(tmp_path, [1, None, 1, 1, None, None])
    assert state == "failing"
    assert "failing: wrong since [c4]" in words
    assert "last worked at [c3]" in words
    assert "tunecli check" in words


def test_an_old_machine_retires_with_its_failure_and_a_weekly_one_does_not(tmp_path):
    for day in range(27):
        night(tmp_path, day, [result("new", 1)])
        if day < 6:
            night(tmp_path, day, [result("old", None if day == 5 else 1)], "o", machine={"cpu": 1})
        if day % 7 == 0:
            night(tmp_path, day, [result("weekly", None)], "w", machine={"cpu": 2})
    found = rows(tmp_path)
    assert [row[:2] for row in found] == [
        ("failing", "weekly"),
        ("steady", "new"),
        ("retired", "old"),
    ]
    assert "its machine no longer runs. Its last run failed" in found[-1][2]


@pytest.mark.parametrize("recorded", [{"only": ["b", "c", "d"]}, {}])
def test_partial_runs_change_no_state(tmp_path, recorded):
    for day in range(12):
        night(tmp_path, day, [result(n, 1.5 if n == "a" and day > 5 else 1) for n in SUITE])
    for day in 12, 13:
        night(tmp_path, day, [result(n, 1) for n in recorded.get("only", "b")], **recorded)
    found = rows(tmp_path)
    assert [state for state, _, _ in found] == ["slower", "steady", "steady", "steady"]
    assert "Not in the last 2 runs (partial), so this is as of [c11]" in found[0][2]


@pytest.mark.parametrize(
    ("last_peers", "said"),
    [
        ({"fast": {"status": "crash"}, "slow": timing(4)}, "fast failed in the last run: crash"),
        ({"slow": timing(4)}, "fast was not in the last run"),
        (None, "The last run had no peers"),
    ],
)
def test_a_lost_peer_keeps_its_last_known_ratio(tmp_path, last_peers, said):
    peers = [{"fast": timing(2), "slow": timing(4)}] * 4 + [last_peers]
    _, words = only_row(tmp_path, [1] * 5, peers=peers)
    assert "2.00×" in words
    assert said in words
    assert "the last known, to fast at [c3]" in words


def test_a_model_shows_where_its_time_goes(tmp_path):
    night(tmp_path, 0, [result("net", 10, op="model", parts=PARTS)])
    ((_, _, words),) = rows(tmp_path)
    assert "conv2d 80.0% 8.00 2 tunecli" in words
    assert "TopK 20.0% 2.00 1 the host no such operator" in words


def test_machines_cache_modes_and_definitions_have_their_own_trends(tmp_path):
    write_run(tmp_path / "1.json", [result("conv", 1, key="a")])
    write_run(tmp_path / "2.json", [result("conv", 2, key="b")])
    write_run(tmp_path / "3.json", [result("conv", 4, key="b")], cache="cold")
    write_run(tmp_path / "other/4.json", [result("conv", 8, key="b")], machine={"cpu": "other"})
    assert [len(trend.track.points) for trend in read_overview(tmp_path, 0.1).trends] == [1] * 4


@pytest.mark.parametrize(
    "content",
    [
        "",
        '{"version": 1, "machine": {}, "resu',
        "[1, 2]",
        '{"version": 1}',
        '{"version": 1, "machine": {}, "results": [], "time": "yesterday"}',
    ],
)
def test_a_bad_file_is_named_and_the_site_kept(tmp_path, content):
    write_run(tmp_path / "history/good.json", [result("conv", 1)])
    assert dashboard(tmp_path).exit_code == 0
    before = (tmp_path / "site/index.html").read_text()
    (tmp_path / "history/bad.json").write_text(content)
    ran = dashboard(tmp_path)
    assert (ran.exit_code, "bad.json" in ran.stderr) == (2, True)
    assert (tmp_path / "site/index.html").read_text() == before
    assert dashboard(tmp_path, "--skip-bad").exit_code == 0


def test_bad_arguments(tmp_path):
    assert "not a folder" in dashboard(tmp_path).stderr
    (tmp_path / "history").mkdir()
    assert "holds no results" in dashboard(tmp_path).stderr
    assert "https://" in dashboard(tmp_path, "--commit-url", "javascript:x").stderr
    assert not (tmp_path / "site").exists()
