"""`workloads` and `accelerate`."""

import copy
import pickle
import shutil
import subprocess
import sys

import pytest
from torch_checks import F, Net, X, assert_same, launches, made, nn, torch

import tunecli.torch
from tunecli.core.errors import InputError
from tunecli.spec.workloads import load_workloads


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bridge")
    tunecli.torch.workloads(made(), X, folder / "model.yaml")
    command = [sys.executable, "-m", "tunecli", "export", "model.yaml", "--out", "kernels"]
    subprocess.run([*command, "--only", "blocks*"], cwd=folder, check=True, capture_output=True)
    return folder / "kernels"


def tails(module, x=X):
    return [(w.op.bias, str(w.op.tail), w.count) for w in tunecli.torch.workloads(module.eval(), x)]


def test_workloads_are_fused_merged_and_cold(kernels):
    assert tails(made()) == [(True, "relu(x + residual)", 2), (True, "leaky_relu(x, 0.2)", 1)]
    found = load_workloads([kernels.parent / "model.yaml"])
    assert [(w.name, w.cache) for w in found] == [("blocks.0.conv", "cold"), ("up.0", "cold")]


@pytest.mark.parametrize(
    ("after", "tail"),
    [
        (lambda x, y: torch.add(x, y).sigmoid(), "sigmoid(x + residual)"),
        (lambda x, y: F.silu(y.add_(x)), "silu(x + residual)"),
        (lambda x, y: F.relu(y * 3 + 1), "relu(x)"),
        (lambda x, y: y * y.sigmoid(), "silu(x)"),
        (lambda x, y: y + x[:, :1], "x"),
        (lambda x, y: (y.relu(), y), "x"),
    ],
)
def test_only_what_keeps_its_meaning_is_fused(after, tail):
    class Tail(nn.Sequential):
        def forward(self, x):
            return after(x, self[0](x))

    assert tails(Tail(nn.Conv2d(8, 8, 1))) == [(True, tail, 1)]


def test_a_bare_convolution_and_refusals():
    assert tails(nn.Conv1d(6, 4, 2, padding="same", bias=False), X[0]) == [(False, "x", 1)]
    with pytest.raises(InputError, match=r"eval\(\)"):
        tunecli.torch.workloads(Net(), X)
    with pytest.raises(InputError, match="no convolution"):
        tunecli.torch.workloads(nn.ReLU().eval(), X)
    with pytest.raises(InputError, match="not its shape"):
        tunecli.torch.workloads(Net().eval(), X.shape)


def test_looking_at_a_module_does_not_change_it():
    class Counting(nn.Conv2d):
        def forward(self, x):
            self.calls += 1
            self.seen.append(x)
            return super().forward(x)

    model = Counting(8, 8, 1).eval()
    model.register_buffer("calls", torch.zeros(()))
    model.seen, model.output = [], sys.stdout
    assert len(tunecli.torch.workloads(model, X)) == 1
    assert model.calls == 0 and not model.seen


def test_the_accelerated_module_follows_the_original(kernels):
    model = made()
    fast = tunecli.torch.accelerate(model, X, kernels)
    assert fast.tuned == ["blocks.0.conv", "blocks.1.conv"] and list(fast.untuned) == ["up.0"]
    assert fast.state_dict().keys() == model.state_dict().keys() and fast.gain == 1
    assert_same(model, fast)
    fast.gain = 2.0
    assert model.gain == 2
    assert_same(model, fast)
    fast.gain = 1.0
    hook = model.head.register_forward_hook(lambda _, args, y: y.cumsum(1))
    assert_same(model, fast)
    hook.remove()
    with torch.autocast("cpu"):
        assert_same(model, fast, calls=0)
    with pytest.warns(UserWarning, match="inference_mode"), launches() as launch:
        assert fast(X)[1].requires_grad
    assert not launch.called
    with pytest.raises(InputError, match="no x86 kernel"):
        tunecli.torch.accelerate(model, X[:1], kernels)


def test_copies_and_pickles_need_neither_the_folder_nor_eval_mode(kernels, tmp_path):
    model = made()
    fast = tunecli.torch.accelerate(model, X, shutil.copytree(kernels, tmp_path / "own"))
    shutil.rmtree(tmp_path / "own")
    for twin in copy.deepcopy(fast.train()), pickle.loads(pickle.dumps(fast)):
        assert twin.training
        assert_same(model.eval(), twin.eval())
