"""Exported kernels, through `tunecli.load`."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from command_line import run

import tunecli
from tunecli.ops.base import widened
from tunecli.runtime import library
from tunecli.spec.workloads import load_workloads

ODD_NAME = "../é <b>=1"
SPEC = f"""
defaults:
  {{op: conv2d, layout: NHWC, input: [1, 12, 11, 16], out_channels: 16, kernel: 3, padding: 1}}
workloads:
  - {{name: plain, bias: true}}
  - {{name: "{ODD_NAME}", residual: true, templates: [generic]}}
  - {{name: varying, constant_weights: false}}
  - {{name: brain, dtype: bfloat16}}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("a folder")
    (home / "spec.yaml").write_text(SPEC)
    assert "untuned" in run(home, "export", "spec.yaml", "--out", "kernels").stdout
    return home / "kernels"


def case(folder, name="plain"):
    (op,) = (w.op for w in load_workloads([folder.parent / "spec.yaml"]) if w.name == name)
    inputs = op.test_inputs(np.random.default_rng(0), True)
    return inputs, op.reference(widened(inputs))[0]


@pytest.fixture
def plain(folder):
    inputs, expected = case(folder)
    x = inputs.pop("input")
    return tunecli.load(folder)["plain"].bind(**inputs), x, expected


def assert_close(got, expected, tolerance=2e-4):
    np.testing.assert_allclose(np.asarray(got, np.float64), expected, atol=tolerance)


def test_any_numpy_array(plain):
    conv, x, expected = plain
    odd = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    odd[...] = x
    frozen = x.copy()
    frozen.flags.writeable = False
    for array in x, odd, frozen, np.asfortranarray(x), x[:, ::-1].copy()[:, ::-1]:
        assert_close(conv(array), expected)


def test_out_may_be_strided_or_the_input_itself(plain):
    conv, x, expected = plain
    for out in np.empty_like(x), np.empty((*x.shape, 2), np.float32)[..., 0], x:
        assert conv(x, out=out) is out
        assert_close(out, expected)


def test_torch_in_gives_torch_out(folder, plain):
    torch = pytest.importorskip("torch")
    conv, x, expected = plain
    tensor, out = torch.from_numpy(x), torch.empty(x.shape)
    assert isinstance(conv(tensor), torch.Tensor)
    for array in tensor, tensor, tensor.mT.contiguous().mT, torch.nn.Parameter(tensor):
        assert conv(array, out=out.zero_()) is out
        assert_close(out, expected)
    assert_close(conv(tensor, out=tensor), expected)
    with pytest.raises(ValueError, match="input is on meta"):
        conv(tensor.to("meta"))


def test_mistakes_are_named(folder, plain):
    conv, x, _ = plain
    kernel = tunecli.load(folder)["plain"]
    with pytest.raises(ValueError, match=r"input has shape \(12, 11, 16\)"):
        conv(x[0])
    with pytest.raises(TypeError, match="input has dtype float64"):
        conv(x.astype(np.float64))
    with pytest.raises(TypeError, match="output has dtype int32"):
        conv(x, out=x.astype(np.int32))
    with pytest.raises(TypeError, match="missing bias"):
        kernel.bind(weight=x)
    with pytest.raises(TypeError, match="did you mean 'weight'"):
        kernel.bind(weights=x)
    with pytest.raises(KeyError, match="did you mean 'plain'"):
        tunecli.load(folder)["plane"]


def test_constants_are_copied_and_other_inputs_are_not(folder):
    kernels = tunecli.load(folder)
    for name, factor in (ODD_NAME, 1), ("varying", 2):
        inputs, expected = case(folder, name)
        weight = inputs.pop("weight")
        conv = kernels[name].bind(weight=weight)
        weight *= 2
        assert_close(conv(*inputs.values()), expected * factor)
    assert_close(kernels["varying"](inputs["input"], weight), expected * 2)
    assert {path.suffix for path in folder.iterdir()} == {".so", ".json"}


def test_numpy_bfloat16(folder):
    inputs, expected = case(folder, "brain")
    got = tunecli.load(folder)["brain"].bind(weight=inputs["weight"])(inputs["input"])
    assert got.dtype == inputs["input"].dtype
    assert_close(got, expected, 0.03)


def test_python_threads_and_forks(plain):
    conv, x, expected = plain
    affinity = os.sched_getaffinity(0)
    with ThreadPoolExecutor(4) as threads:
        for scale, got in enumerate(threads.map(lambda s: conv(x * s) - conv(x * 0), range(12))):
            assert_close(got, scale * (expected - conv(x * 0)), 1e-2)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_close(conv(x), expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0 and os.sched_getaffinity(0) == affinity


def test_loading_imports_no_compiler_and_threads_can_be_chosen(folder):
    script = (
        "import sys; sys.modules['torch'] = None; import numpy as np, tunecli\n"
        "kernel = tunecli.load(sys.argv[1], threads=5)['varying']\n"
        "y = kernel(*(np.ones(t.shape, 'float32') for t in kernel.signature.inputs))\n"
        "compiler = 'libtvm_compiler' in open('/proc/self/maps').read()\n"
        "print(kernel.threads, round(float(y.max())), compiler)"
    )
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
    assert done.stdout.split() == ["5", "144", "False"], done.stderr


def test_a_kernel_for_another_cpu_is_refused(folder, monkeypatch):
    monkeypatch.setattr(library, "host_features", frozenset)
    with pytest.raises(tunecli.InputError, match=r"this CPU lacks.*sse"):
        tunecli.load(folder)["plain"]


def test_damaged_and_newer_folders_are_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    for path in copy.glob("*.so"):
        path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(tunecli.InputError, match="damaged"):
        tunecli.load(copy)["plain"]
    (copy / "manifest.json").write_text(json.dumps({"version": 9}))
    with pytest.raises(tunecli.InputError, match="version 9"):
        tunecli.load(copy)
    with pytest.raises(tunecli.InputError, match="not a folder"):
        tunecli.load(tmp_path)


def test_a_second_export_keeps_the_other_kernels(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "kernels")
    run(tmp_path, "export", "small.yaml", "--out", "kernels")
    assert set(tunecli.load(tmp_path / "kernels")) == {*tunecli.load(folder), "small"}


def test_a_torch_tensor_that_is_negated_lazily(plain):
    torch = pytest.importorskip("torch")
    conv, x, expected = plain
    conv(torch.from_numpy(x))
    out = torch._neg_view(torch.empty(expected.shape))
    conv(torch._neg_view(torch.from_numpy(-x)), out=out)
    assert_close(out.resolve_neg(), expected)


def test_autograd_learns_that_out_was_overwritten(plain):
    torch = pytest.importorskip("torch")
    conv, x, expected = plain
    x, scale = torch.from_numpy(x), torch.ones(1, requires_grad=True)
    for out in torch.ones(x.shape), torch.ones(2, *x.shape)[1], torch.ones(*x.shape, 2)[..., 0]:
        loss = (out * scale).sum()
        conv(x, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with pytest.raises(ValueError, match="out requires a gradient"):
        conv(x, out=x * scale)
    with torch.no_grad():
        assert_close(conv(x, out=torch.nn.Parameter(x.clone())).detach(), expected)
    with torch.inference_mode():
        assert_close(conv(x, out=x.clone()), expected)
