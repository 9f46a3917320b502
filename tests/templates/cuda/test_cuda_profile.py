"""The constants of the estimates: fitting them to a log, and using the result."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from random_ops import make_op

from tunecli.core.errors import InputError
from tunecli.core.gpu_profiles import H100
from tunecli.measure.own_profile import describe_with_profile

LAYER = {"op": "conv2d", "layout": "NHWC", "input": [1, 56, 56, 64], "out_channels": 64}


def test_the_fit_finds_a_gpu_with_slower_tensor_cores(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    import gpu_fit

    op, rng = make_op(**LAYER, kernel=5, dtype="float16"), random.Random(0)
    trials = gpu_fit.Trials(op, describe_with_profile("cuda:sm_80", None), 1e-2, "cuda.mma")
    truth = trials.space(H100._replace(mma_per_cycle=200))
    configs = [truth.sample(rng) for _ in range(40)]
    fitted = gpu_fit.fit([replace(trials, timed=[(c, truth.estimate_ms(c)) for c in configs])])
    assert fitted.mma_per_cycle == pytest.approx(200, rel=0.2)
    assert fitted.transform_stage_cycles == H100.transform_stage_cycles


def test_a_users_own_profile_is_read(monkeypatch, tmp_path):
    monkeypatch.setenv("TUNECLI_GPU_PROFILE", str(path := tmp_path / "mine.json"))
    path.write_text(json.dumps({"launch_cycles": 123}))
    assert describe_with_profile("cuda:sm_80", None).profile == H100._replace(launch_cycles=123)
    path.write_text(json.dumps({"overlap": 0}))
    with pytest.raises(InputError, match=r"GPU_PROFILE=.*overlap is 0; expected a number above 0"):
        describe_with_profile("cuda:sm_80", None)
