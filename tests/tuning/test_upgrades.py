"""Tuning outlives a change to the templates, and a logged time lasts as long as its code."""

import json
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from command_line import RELEASE, logged, run
from random_ops import cpu

import tunecli
from tunecli.core.log import read_records
from tunecli.core.machine import cpu_info
from tunecli.core.settings import Settings
from tunecli.core.space import Space
from tunecli.spec.workloads import load_workloads, workload_from
from tunecli.tuning.plan import Plan

AS_RELEASED = "layers.yaml", "--target", "x86:x86-64-v2", "--threads", "1"


def tiles():
    space = Space()
    space.knob("rows", [1, 2, 4, 8, 12], default=2)
    space.knob("vectors", [1, 2, 3, 4])
    space.knob("order", ["rows", "columns", "blocks"], default="columns")
    space.require("the tile fits", lambda c: c["rows"] * c["vectors"] <= 24)
    return space


@pytest.mark.parametrize(
    ("logged", "nearest"),
    [
        ({"rows": 8, "vectors": 3, "order": "blocks"}, (8, 3, "blocks")),
        ({"rows": 8, "vectors": 3, "order": "rows", "gone": True}, (8, 3, "rows")),
        ({"rows": 8, "vectors": 3}, (8, 3, "columns")),
        ({"rows": 7, "vectors": 3, "order": "gone"}, (8, 3, "columns")),
        ({"rows": 30, "vectors": 1, "order": "rows"}, (12, 1, "rows")),
        ({"rows": 8, "vectors": 4, "order": "blocks"}, (8, 3, "blocks")),
        ({"rows": [1], "vectors": None, "order": 3}, (2, 1, "columns")),
    ],
)
def test_a_logged_config_changes_as_little_as_it_must(logged, nearest):
    assert tuple(tiles().nearest(logged).values()) == nearest


def test_the_estimate_chooses_only_what_the_log_does_not_say():
    space = tiles()
    space.model(lambda c: {"estimate_ms": 1 / c["rows"] / c["vectors"]})
    assert space.nearest({"rows": 4, "order": "rows"}) == {"rows": 4, "vectors": 4, "order": "rows"}


def test_a_renamed_knob_of_a_part_keeps_its_value():
    part, space = tiles(), Space()
    part.translate(lambda c: {"rows": c.get("height")} | c)
    space.include("first.", part)
    assert space.nearest({"first.height": 12, "first.vectors": 2})["first.rows"] == 12


def test_every_template_takes_up_a_config_of_another_shape():
    keys = {"op": "conv2d", "layout": "NHWC", "kernel": 3, "padding": 1}
    shapes = ([1, 28, 28, 128], 96), ([1, 5, 7, 24], 8)
    there, here = (
        Plan(workload_from(keys | {"input": i, "out_channels": o}), cpu(), Settings()).spaces
        for i, o in shapes
    )
    for name in there.keys() & here.keys():
        assert here[name].holds(here[name].nearest(there[name].sample(random.Random(0)))), name


def test_a_released_log_gives_its_winners_and_no_time():
    records = read_records(RELEASE / "tuning.jsonl")
    for workload in load_workloads([RELEASE / "layers.yaml"]):
        winner = records[workload.key][-1]
        target = replace(cpu(), machine=winner.machine, features=frozenset({"sse4.2"}))
        plan = Plan(workload, target, Settings(), records[workload.key])
        chosen, knobs = plan.choices()[0], plan.spaces[winner.candidate.template].knobs
        kept = {k: v for k, v in winner.candidate.config.items() if v in knobs.get(k, ())}
        assert chosen.template == winner.candidate.template and plan.history.records == []
        assert len(kept) >= 4 and kept.items() <= chosen.config.items()


def test_every_command_runs_the_winner_of_a_log_whose_knobs_have_changed(tmp_path):
    shutil.copy(RELEASE / "layers.yaml", tmp_path)
    text = (RELEASE / "tuning.jsonl").read_text()
    text = text.replace('"AMD EPYC"', json.dumps(cpu_info("model name")))
    text = text.replace('"order":', '"renamed":').replace('"rows":6', '"rows":7')
    (tmp_path / "tuning.jsonl").write_text(text)
    before, flags = len(logged(tmp_path)), (*AS_RELEASED, "--only", "plain")
    assert "not timed with today's code" in run(tmp_path, "show", *flags).stdout
    chosen = []
    for command in ["export", "--out", "kernels"], ["bench"], ["tune", "--trials", "1"]:
        assert "timed anew" in run(tmp_path, *command, *flags, "--json", "r.json").stderr
        (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
        assert result["tuned"] and result["status"] == "ok"
        chosen.append(result["config"])
    (trial,) = logged(tmp_path)[before:]
    assert chosen == [trial["config"]] * 3 and trial["config"]["width"] == 4


def test_a_released_export_still_runs():
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in [(1, 6, 6, 8), (3, 3, 8, 8)])
    conv = tunecli.load(RELEASE / "kernels")["conv"].bind(weight=weight, bias=np.ones(8, "f"))
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = np.einsum("nhwcij,ijco->nhwo", windows, weight) + 1
    np.testing.assert_allclose(conv(x), expected, atol=1e-3)


def test_times_outlive_an_edited_comment_but_not_other_compiler_flags(tmp_path):
    copy = tmp_path / "copy" / "tunecli"
    shutil.copytree(Path(tunecli.__file__).parent, copy)
    env = os.environ | {"PYTHONPATH": str(copy.parent)}

    def new_trials(edited, old, new):
        text = (copy / edited).read_text()
        assert old in text
        (copy / edited).write_text(text.replace(old, new, 1))
        before = len(logged(tmp_path)) if (tmp_path / "tuning.jsonl").exists() else 0
        flags = "--template", "direct", "--trials", "1", "--search", "grid"
        warned = "timed anew" in run(tmp_path, "tune", "small.yaml", *flags, env=env).stderr
        return len(logged(tmp_path)) - before, warned

    assert new_trials("templates/base.py", "\nimport", "\n# One comment.\nimport") == (1, False)
    assert new_trials("templates/base.py", "One comment", "Another") == (0, False)
    assert new_trials("targets/x86.py", '"opt-level": 1', '"opt-level": 2') == (1, True)


def test_a_change_in_what_a_plugin_imports_is_seen_in_its_code(tmp_path):
    examples = Path(tunecli.__file__).parents[1] / "examples"
    plugin = (examples / "tiled_matmul.py").read_text()
    plugin = plugin.replace("sch.unroll(row)", "__import__('helper').finish(sch, row)")
    (tmp_path / "plugin.py").write_text(plugin)
    flags = "--plugin", "plugin.py", "--template", "tiles", "--trials", "1", "--search", "grid"
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    counts = []
    for body in "sch.unroll(row)", "sch.unroll(row)  # the same code", "pass":
        (tmp_path / "helper.py").write_text(f"def finish(sch, row): {body}")
        env = os.environ | {"PYTHONPATH": path}
        run(tmp_path, "tune", examples / "tiled_matmul.yaml", *flags, env=env)
        counts.append(len(logged(tmp_path)))
    assert counts == [1, 1, 2]
