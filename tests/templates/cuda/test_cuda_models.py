"""A whole graph as one CUDA kernel. With a GPU, also through `torch.compile`."""

import json
from unittest import mock

import cuda_checks
import numpy as np
import pytest
from torch_checks import F, assert_close, compiled, made, nn, torch

from tunecli.core.errors import InputError
from tunecli.peers import choose_peers
from tunecli.targets.backend import describe
from tunecli.torch.gpu import without_tf32
from tunecli.torch.watching import Watch, as_array

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.norm, self.shift = nn.GroupNorm(2, 8), nn.Parameter(torch.randn(6, 1))

    def forward(self, x):
        skip = self.first(x)
        deep = self.second(self.second(F.silu(self.norm(skip))).relu())
        return torch.cat([deep + self.shift, skip], 1)


def test_a_graph_gives_its_operators_results(device):
    got, wanted = device.call(cuda_checks.of_a_graph, device.plugins)
    np.testing.assert_allclose(got, wanted, atol=1e-5)


ONNX_USER = """
import numpy as np, onnxruntime, tunecli

x = np.random.default_rng(0).standard_normal((1, 4, 5, 6), np.float32)
ours, theirs = tunecli.load("fast")["net"], onnxruntime.InferenceSession("net.onnx")
np.testing.assert_allclose(ours.run(None, {"x": x}), theirs.run(None, {"x": x}), atol=1e-5)
"""


def test_an_onnx_model_is_exported_and_runs(device, tmp_path):
    from onnx_models import model, onnx

    body = "a = Conv<pads = [1, 1, 1, 1]>(x, w)  y = Relu(a)"
    made = model("float[1,4,5,width] x", "float[1,4,5,width] y", body, w=(4, 4, 3, 3))
    onnx.save(made, tmp_path / "net.onnx")
    options = "net.onnx", "--target", "cuda", "--shape", "width=6"
    done = device.tunecli("export", *options, "--out", "fast", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    used = device.python("-c", "import sys; sys.modules['torch'] = None" + ONNX_USER, cwd=tmp_path)
    assert used.returncode == 0, used.stderr
    timed = device.tunecli("bench", *options, "--processes", 1, "--json", "b.json", cwd=tmp_path)
    assert timed.returncode == 0, timed.stderr
    (result,) = json.loads((tmp_path / "b.json").read_text())["results"]
    assert result["median_ms"] > 0
    assert [part.get("host", False) for part in result["parts"]] == [False]


def test_onnx_runtime_is_never_timed_on_the_cpu_as_if_on_the_gpu(monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    gpu = describe("cuda:sm_90", None)
    strict, shipped = choose_peers(["onnxruntime"], "cuda", models=True)
    assert (strict.counted, shipped.counted, strict.runs_on("cuda")) == (True, False, False)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(InputError, match="install onnxruntime-gpu"):
        strict.library().set_up(strict, gpu)
    session = mock.Mock(get_providers=lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", opened := mock.Mock(return_value=session))
    with pytest.raises(RuntimeError, match="could not load CUDA"):
        strict.library().open_model("net.onnx", {}, gpu, own_precision=False)
    assert opened.call_args.kwargs["providers"][0][1]["use_tf32"] == 0


TORCH_USER = """
import gc, pytest, torch
from cuda_emulator import PLUGIN, torch_gpu
from tunecli.core.settings import Settings
from tunecli.runtime.cuda import DeviceArray
from tunecli.torch.backend import compile_traced
from tunecli.torch.options import Options

torch_gpu.install()
torch.set_grad_enabled(False)
torch.manual_seed(0)
options = Options(Settings(target="cuda", plugins=[PLUGIN], workers=1))
model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.SiLU()).half()
fast = torch.compile(model, backend=lambda *traced: compile_traced(*traced, options))
x = torch.randn(1, 8, 6, 7).half()

def assert_close(y, wanted):
    torch.testing.assert_close(y, wanted, atol=5e-3, rtol=5e-3)

def assert_left_to_pytorch():
    with pytest.warns(UserWarning, match="right before the capture"), torch_gpu.graph():
        assert torch.equal(fast(x), model(x))

assert_left_to_pytorch()  # nothing is compiled yet
assert_close(fast(x), model(x))
garbage = [DeviceArray([1], "uint8")]
garbage.append(garbage)
with torch_gpu.graph() as replay:
    del garbage
    gc.collect(1)
    y = fast(x)
wanted = model(x.neg_())
model[0].weight.mul_(2)
assert_left_to_pytorch()  # the new weights are not packed yet
assert_close(fast(x), model(x))
replay()  # on the old ones, which that call must not have freed
assert_close(y, wanted)
"""


def test_a_float16_model_is_captured_in_an_emulated_graph(emulator, tmp_path):
    used = emulator.python("-c", TORCH_USER, cwd=tmp_path)
    assert used.returncode == 0, used.stderr


def test_a_step_that_a_cuda_graph_replays_is_noticed(monkeypatch):
    """Such a step writes to the weights' memory without torch's knowing."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    weights = list(nn.Conv2d(2, 2, 3).parameters())
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    watch = Watch(weights, lambda: None)
    assert watch.holds(weights)
    for weight in weights:
        as_array(weight)[...] += 1
    assert not watch.holds(weights)


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="before PyTorch 2.9")
def test_the_first_calls_check_leaves_tf32_as_it_was():
    def settings():
        """Now, and once the user has asked for float32 everywhere."""
        kinds = torch.backends.cudnn.conv, torch.backends.cuda.matmul
        now = [kind.fp32_precision for kind in kinds]
        with torch.backends.flags(fp32_precision="ieee"):
            return now, [kind.fp32_precision for kind in kinds]

    before = settings()
    with without_tf32():
        assert settings()[0] == ["ieee", "ieee"]
    assert settings() == before


@needs_gpu
@torch.no_grad()
def test_a_model_on_the_gpu_follows_its_weights_and_can_be_captured():
    model, x = made(Net).cuda(), torch.randn(2, 4, 6, 6, device="cuda")

    def wanted():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return model(x)

    fast = compiled(model)
    assert_close(fast(x), wanted())
    model.first.weight.data.mul_(2)
    assert_close(fast(x), wanted())
    fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    x.neg_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    assert any(event.name.startswith("node_") for event in profile.events())
    assert_close(y, wanted())
