"""The backend's options."""

import json
from unittest import mock

import numpy as np
import pytest
from torch_checks import X, assert_same, compiled, nn

from tunecli.core.errors import InputError
from tunecli.models import choice
from tunecli.torch.options import read_options


def test_mistakes_are_named(tmp_path):
    for options, cause in [
        ({"tmie": "2m"}, "did you mean .?time"),
        ({"time": "soon"}, "a duration such as"),
        ({"log": tmp_path / "none.jsonl"}, "there is no log"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_options(options)


def test_it_tunes_once_and_keeps_only_what_wins_in_the_model(tmp_path):
    model, log = nn.Conv2d(8, 8, 1).eval(), tmp_path / "model.jsonl"
    options = {"trials": 2, "log": log, "search": "random", "workers": 1}
    kept, contest = [], choice._contest

    def first_node_gains(*profiles):
        return [np.array([2.0, 2.0, 2.0]), np.array([1.0, 2.5, 2.0])]

    with (
        mock.patch.object(choice, "_in_turns", first_node_gains),
        mock.patch.object(choice, "_contest", lambda *a: kept.extend(contest(*a)) or kept),
    ):
        assert_same(model, compiled(model, **options))
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    trials = {line["key"]: line["workload"] for line in lines if line["kind"] == "trial"}
    assert {each["cache"] for each in trials.values()} == {"cold"}
    assert [trials[key]["op"] for key in kept] == ["transpose"]
    assert_same(model, compiled(model, **options), X)
    assert len(log.read_text().splitlines()) == len(lines)
