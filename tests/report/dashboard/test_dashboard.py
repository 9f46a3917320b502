"""Steps, states and `tunecli dashboard`."""

import numpy as np
import pytest
from click.testing import CliRunner
from synthetic_runs import MACHINE, result, write_run

from tunecli.cli import main
from tunecli.report.dashboard.history import read_history
from tunecli.report.dashboard.steps import find_levels


def starts(times):
    return [level.start for level in find_levels(np.array(times), 0.1)[0]][1:]


def dashboard(folder, *options):
    arguments = ["dashboard", str(folder / "history"), "--out", str(folder / "site"), *options]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.2])
def test_noise_and_busy_spells_make_no_step(noise):
    rng, stepped = np.random.default_rng(0), 0
    for _ in range(100):
        times = rng.lognormal(0, noise, 200)
        times[[20, 70, 71, 150]] *= 1.8
        stepped += bool(starts(times))
    assert stepped <= 1


def test_a_step_is_placed_at_its_run():
    rng, exact = np.random.default_rng(0), 0
    for _ in range(50):
        times = rng.lognormal(0, 0.03, 200)
        times[60:68] *= 1.3  # a regression that was soon mended
        times[150:] *= 1.15
        exact += starts(times) == [60, 68, 150]
    assert exact >= 45


def test_a_small_step_is_not_marked_however_clear():
    assert starts([1.0] * 100 + [1.07] * 100) == []
    assert starts([1.0]) == []
    assert starts([1.0, 2.0]) == [1]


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
    trends = read_history(tmp_path, 0.1).trends
    assert [trend.name for trend in trends] == list(series)
    states = "failing slower slower suspect missing steady faster retired"
    assert [trend.state for trend in trends] == states.split()
    assert trends[2].change == pytest.approx(1.5)


def test_a_step_names_its_commits_and_causes(tmp_path):
    for run in range(8):
        late = run >= 5
        write_run(
            tmp_path / f"{7 - run}.json",
            [result("conv", 1 + late, template="t", config={"rows": 4 + late, "same": 1})],
            machine=vars(MACHINE) | {"tvm": f"0.2{7 + late}"},
            time=f"2026-01-0{run + 1}T00:00:00Z",
            commit=f"c{run}",
        )
    history = read_history(tmp_path, 0.1)
    ((step,),) = (trend.steps for trend in history.trends)
    assert [history.runs[run].commit for run in (step.last_before, step.run)] == ["c4", "c5"]
    assert step.causes == ["tvm 0.27 → 0.28", "rows 4 → 5"]


def test_a_step_that_the_calibration_shares_is_the_machines(tmp_path):
    for run in range(10):
        drift, own = (1.3, 1.5) if run >= 5 else (1, 1)
        times = {"drifted": drift, "regressed": drift * own}
        results = [result(name, ms, calibration_ms=[drift]) for name, ms in times.items()]
        write_run(tmp_path / f"{run}.json", results)
    trends = read_history(tmp_path, 0.1).trends
    found = [(trend.name, trend.state, trend.steps[0].drift) for trend in trends]
    assert found == [("regressed", "slower", False), ("drifted", "steady", True)]


def test_machines_cache_modes_and_definitions_have_their_own_trends(tmp_path):
    write_run(tmp_path / "1.json", [result("conv", 1, key="a")])
    write_run(tmp_path / "2.json", [result("conv", 2, key="b")])
    write_run(tmp_path / "3.json", [result("conv", 4, key="b")], cache="cold")
    write_run(tmp_path / "other/4.json", [result("conv", 8, key="b")], machine={"cpu": "other"})
    assert [len(trend.points) for trend in read_history(tmp_path, 0.1).trends] == [1] * 4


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
