"""The real commands, from `tune` to `tunecli.load`."""

import json
import subprocess
import sys

import pytest

from tunecli.core.errors import InputError
from tunecli.measure.cluster import agent
from tunecli.targets.backend import describe

SPEC = """
workloads:
  - {name: conv, op: conv2d, layout: NHWC, input: [1, 6, 7, 16], out_channels: 8, kernel: 3,
     bias: true, templates: [gemm, winograd]}
"""

USER = """
import numpy as np, pytest, tunecli
from tunecli.runtime.cuda import DeviceArray

rng = np.random.default_rng(0)
x, w, b = (rng.standard_normal(s, np.float32) for s in [(1, 6, 7, 16), (3, 3, 16, 8), 8])
windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
wanted = np.einsum("nhwcij,ijco->nhwo", windows, w) + b
conv = tunecli.load("kernels")["conv"].bind(weight=w, bias=b)
np.testing.assert_allclose(conv(x), wanted, atol=1e-3)
strided = np.zeros((1, 4, 5, 16), np.float32)[..., ::2]
assert conv(np.asfortranarray(x), out=strided) is strided
np.testing.assert_allclose(strided, wanted, atol=1e-3)
out = DeviceArray(wanted.shape, "float32")
assert conv(DeviceArray.of(x), out=out) is out
np.testing.assert_array_equal(out.numpy(), conv(DeviceArray.of(x)).numpy())
np.testing.assert_array_equal(out.numpy(), conv(x))
with pytest.raises(ValueError, match="input has shape"):
    conv(out)
with pytest.raises(TypeError, match="input has dtype float64"):
    conv(x.astype(np.float64))
assert "libtvm_compiler" not in open("/proc/self/maps").read()
"""

# The emulator has two GPUs here. The kernel is on the first, while the program works on the second.
BESIDE_ANOTHER_GPU = """
import ctypes, gc, os
os.environ["EMULATOR_GPUS"] = "2"
cudart, device = ctypes.CDLL("libcudart.so.13"), ctypes.c_int()
cudart.cudaSetDevice(1)
{}
del conv, out
gc.collect()
cudart.cudaGetDevice(ctypes.byref(device))
assert device.value == 1
"""

FAULTY = """
from tunecli.core.space import Space
from tunecli.templates.cuda.product.gemm import Gemm

class Faulty(Gemm):
    name = "cuda.faulty"

    def layer_space(self, task, tolerance):
        space = Space()
        space.knob("misalign", [4, 1, 8])
        return space

    def emit_layer(self, frame, task, config):
        with frame.each("stray", [1]) as (k, _):
            k.copy(k.memory("output") + config["misalign"], k.memory("input"), 4)
        super().emit_layer(frame, task, super().layer_space(task, 1).default)
"""


def lines_of(log, kind):
    return [line for line in map(json.loads, log.read_text().splitlines()) if line["kind"] == kind]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "conv.yaml").write_text(SPEC)
    (tmp_path / "one.yaml").write_text("workers: 1")
    return tmp_path


def test_tune_bench_export_and_load(device, folder):
    on_gpu = "conv.yaml", "--target", "cuda"
    for command in (
        ["tune", *on_gpu, "--trials", 4, "--config", "one.yaml"],
        ["bench", *on_gpu, "--cache", "cold", "--processes", 1, "--json", "bench.json"],
        ["export", *on_gpu, "--out", "kernels"],
    ):
        done = device.tunecli(*command, cwd=folder)
        assert done.returncode == 0, done.stderr
    trials = lines_of(folder / "tuning.jsonl", "trial")
    assert len(trials) == 4
    assert all(line["machine"]["target"] == "cuda" for line in trials)
    assert lines_of(folder / "tuning.jsonl", "best")[0]["median_ms"] > 0
    assert json.loads((folder / "bench.json").read_text())["results"][0]["status"] == "ok"
    program = BESIDE_ANOTHER_GPU.format(USER) if device.emulated else USER
    used = device.python("-c", "import sys; sys.modules['torch'] = None" + program, cwd=folder)
    assert used.returncode == 0, used.stderr


ANY_SIZE = """
import sys; sys.modules['torch'] = None
import numpy as np, pytest, tunecli
weight = np.ones((3, 3, 16, 8), np.float32)
conv = tunecli.load("kernels")["conv"].bind(weight=weight, bias=np.ones(8, np.float32))
weight[...] = 0
for width in 7, 4, 4:
    y = conv(np.ones((1, 6, width, 16), np.float32))
    np.testing.assert_array_equal(y, np.full((1, 4, width - 2, 8), 145))
with pytest.raises(ValueError, match="along W"):
    conv(np.ones((1, 6, 2, 16), np.float32))
"""


def test_a_variable_kernel_is_compiled_for_each_size(device, folder):
    (folder / "conv.yaml").write_text(SPEC.replace("[gemm, winograd]", "gemm, variable: W"))
    done = device.tunecli("export", "conv.yaml", "--target", "cuda", "--out", "kernels", cwd=folder)
    assert done.returncode == 0, done.stderr
    compiler = "import cuda_emulator.plugin" if device.emulated else ""
    used = device.python("-c", compiler + ANY_SIZE, cwd=folder)
    assert used.returncode == 0, used.stderr


def test_a_fault_costs_one_trial(device, folder):
    (folder / "faulty.py").write_text(FAULTY)
    (folder / "conv.yaml").write_text(SPEC.replace("gemm, winograd", "faulty"))
    options = (
        "--target",
        "cuda",
        "--plugin",
        "faulty.py",
        "--search",
        "grid",
        "--config",
        "one.yaml",
    )
    done = device.tunecli("tune", "conv.yaml", *options, cwd=folder)
    assert done.returncode == 0, done.stderr
    trials = lines_of(folder / "tuning.jsonl", "trial")
    assert [line["config"]["misalign"] for line in trials] == [4, 1, 8]
    before, fault, after = (line["status"] for line in trials)
    assert before == after == "ok"
    assert fault in ("run_error", "crash")  # TVM aborts if it frees memory after a fault


def test_without_a_gpu_check_builds_and_times_nothing(no_gpu, folder):
    options = "--target", "cuda:sm_90", "--trials", 1, "--json", "check.json"
    done = no_gpu.tunecli("check", "conv.yaml", *options, cwd=folder)
    assert done.returncode == 0, done.stderr
    (result,) = json.loads((folder / "check.json").read_text())["results"]
    assert result["status"] == "built"
    assert "median_ms" not in result
    assert "registers" in done.stdout


@pytest.mark.parametrize("target", ["cuda", "cuda:sm_90"])
def test_without_a_gpu_tune_says_so_in_one_line(no_gpu, folder, target):
    done = no_gpu.tunecli(
        "tune", "conv.yaml", "--target", target, "--config", "one.yaml", cwd=folder
    )
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert "GPU" in line
    assert not (folder / "tuning.jsonl").exists()


def test_an_export_holds_its_cubin_and_is_refused_on_another_gpu(no_gpu, emulator, folder):
    done = no_gpu.tunecli("export", "conv.yaml", "--target", "cuda:sm_80", "--out", "k", cwd=folder)
    assert done.returncode == 0, done.stderr
    library = next((folder / "k").glob("*.so")).read_bytes()
    assert library.count(b"\x7fELF") == 2
    assert b"__global__" not in library
    load = "import sys; sys.modules['torch'] = None; import tunecli; tunecli.load('k')['conv']"
    assert "runs on an NVIDIA GPU" in no_gpu.python("-c", load, cwd=folder).stderr
    assert "was built for sm_80" in emulator.python("-c", load, cwd=folder).stderr


def test_every_gpu_that_the_compiler_knows_can_be_named(no_gpu, folder):
    for arch in "sm_87", "sm_103", "sm_110", "sm_121":
        assert no_gpu.call(describe, f"cuda:{arch}", None).machine.arch == arch
    for arch in "sm_75", "sm_91":
        with pytest.raises(InputError, match="unknown GPU"):
            no_gpu.call(describe, f"cuda:{arch}", None)
    options = "--target", "cuda:sm_121", "--trials", 0, "--template", "gemm", "--config", "one.yaml"
    done = no_gpu.tunecli("check", "conv.yaml", *options, cwd=folder)
    assert done.returncode == 0 and "built" in done.stdout, done.stderr


def test_cuda_13s_runtime_is_found_where_torch_has_loaded_cuda_12s(tmp_path):
    older = tmp_path / "libcudart.so.12"
    build = ["gcc", "-shared", "-xc", "/dev/null", f"-Wl,-soname,{older.name}", "-o", older]
    subprocess.run(build, check=True)
    script = f"import ctypes; ctypes.CDLL({str(older)!r}, ctypes.RTLD_GLOBAL)\n"
    script += "from tunecli.runtime.cuda_driver import load_cudart; load_cudart()\n"
    script += "print(open('/proc/self/maps').read())"
    assert b"libcudart.so.13" in subprocess.check_output([sys.executable, "-c", script])


def test_containers_with_a_gpu_each_are_told_apart(emulator, monkeypatch):
    pytest.importorskip("dask")

    def name_in_container(uuid, visible):
        for key, value in (emulator.env | {"EMULATOR_UUID": uuid}).items():
            monkeypatch.setenv(key, value)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return agent.device_name.__wrapped__("cuda")

    first = name_in_container("first", "0")
    assert name_in_container("second", "0") != first == name_in_container("first", "3")
