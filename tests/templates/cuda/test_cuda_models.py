"""A whole graph as one CUDA kernel. With a GPU, also through `torch.compile`."""

import cuda_checks
import numpy as np
import pytest
from torch_checks import F, assert_close, compiled, made, nn, torch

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
    refused = device.tunecli("bench", *options, cwd=tmp_path)
    assert refused.returncode == 2 and "on x86 only" in refused.stderr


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
