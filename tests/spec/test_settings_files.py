from pathlib import Path

import pytest

from tunecli.core.errors import InputError
from tunecli.core.settings import Settings
from tunecli.spec.settings import load_settings, presets


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_presets():
    assert set(presets()) == {"quick", "default", "thorough", "ci", "cuda"}
    loaded = {name: load_settings(name, {}) for name in presets()}
    assert loaded["default"] == Settings() == load_settings(None, {"seed": None, "templates": ()})
    assert loaded["cuda"].target == "cuda"
    assert load_settings("configs/quick.yaml", {}) == loaded["quick"] != Settings()


def test_a_flag_beats_the_file_and_a_file_beats_a_preset():
    Path("quick").write_text("trials: '7'\nseed: 3\ntime: 1m 30s\nsearch: Grid\ntemplates: a, b*")
    found = load_settings("quick", {"seed": 0, "trials": None})
    assert (found.trials, found.seed, found.time, found.search) == (7, 0, 90, "grid")
    assert found.templates == ("a", "b*")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("seed: 1\ntrails: 5", {}, "s.yaml:2: trails: 5: unknown key .* did you mean 'trials'"),
        ("time: 1:30", {}, 's.yaml:1: time: "1:30": write a duration'),
        ("trials: true", {}, "s.yaml:1: trials: true: expected"),
        ("search: best", {}, "s.yaml:1: search: .* 'xgb', 'random' or 'grid'"),
        ("trials: 5", {"trials": -1}, "^--trials: -1: must be greater"),
        ("seed: 1\n---\nseed: 2", {}, "s.yaml:3: a second document"),
        ("- seed", {}, "s.yaml:1: .* expected settings"),
        ("workloads: []", {}, "give it as SPEC"),
    ],
)
def test_a_mistake_names_the_line_or_the_flag(text, flags, message):
    Path("s.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings("s.yaml", flags)


def test_an_unknown_preset():
    with pytest.raises(InputError, match="neither a file nor a preset; did you mean 'thorough'"):
        load_settings("thorogh", {})


def test_the_manual_lists_every_setting():
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    assert [key for key in Settings.model_fields if f"| `{key}` |" not in page] == []
