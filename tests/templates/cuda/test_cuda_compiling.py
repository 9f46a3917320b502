"""Real cubins, for GPUs that this machine need not have."""

import re
import shutil
from dataclasses import replace

import pytest
from cuda_checks import spaces
from random_ops import job_for, make_op

from tunecli.core.errors import InputError
from tunecli.core.records import Candidate
from tunecli.measure import trial
from tunecli.targets.backend import Rejected, describe
from tunecli.targets.cuda import compiler
from tunecli.targets.cuda.backend import backend
from tunecli.templates.cuda.emit.frame import Frame

LAYER = {"op": "conv3d", "layout": "NDHWC", "input": [1, 8, 28, 28, 128], "out_channels": 128}
LAYER |= {"kernel": 3, "padding": 1, "bias": True}
WAN = {"input": [1, 6, 480, 832, 96], "out_channels": 96, "padding": [0, 1, 1]}


def compiled(arch, template, knobs=None, **keys):
    op, gpu = make_op(**LAYER | keys), describe(f"cuda:{arch}", None)
    config = spaces(op, gpu, [template])[template].default | (knobs or {})
    return trial.compiled(job_for(op, gpu), Candidate(template, config))


@pytest.mark.parametrize(
    ("arch", "template", "keys", "instructions"),
    [
        ("sm_80", "cuda.gemm", {}, [r"LDGSTS\.E\S*\.128", r"LDS\.128", r"STG\.E\.128", "FFMA"]),
        ("sm_90", "cuda.winograd", {}, [r"LDG\.E\.128", r"LDGSTS\.E\S*\.128", r"STG\.E\.128"]),
        ("sm_86", "cuda.winograd", {"kernel": 5}, [r"LDG\.E\.128"]),
        ("sm_90", "cuda.halves", {}, [r"HGMMA\S*TF32", r"HGMMA\S*BF16", "UBLKCP"]),
        ("sm_80", "cuda.halves", {}, [r"HMMA\S*TF32", r"HMMA\S*BF16", "LDSM"]),
        ("sm_90", "cuda.winograd_halves", {}, [r"HGMMA\.64x\d+x16\.F32 ", r"STG\.E\.128"]),
        ("sm_90", "cuda.winograd_fused", WAN, [r"HGMMA\.64x96x16\.F32 ", "UBLKCP", r"LDS\.128"]),
        ("sm_80", "cuda.winograd_fused", {}, [r"HMMA\.16816\.F32 ", r"LDGSTS\.E\S*\.128"]),
        ("sm_80", "cuda.mma", {"dtype": "float16"}, [r"HMMA\.16816\.F32 ", "LDSM"]),
        ("sm_120", "cuda.mma", {"dtype": "bfloat16"}, [r"HMMA\.16816\.F32\.BF16"]),
        ("sm_90", "cuda.wgmma", {"dtype": "float16"}, [r"HGMMA\.64x\d+x16\.F32 ", r"STG\.E\.128"]),
    ],
)
def test_default_configs_use_the_fast_instructions(arch, template, keys, instructions):
    kernel = compiled(arch, template, **keys)
    assembly = backend.listing(kernel, "asm")
    assert [wanted for wanted in instructions if not re.search(wanted, assembly)] == []
    assert not re.search(r"\b(STL|LDL)\b", assembly)
    assert ("MMA" in assembly.replace("HFMA2.MMA", "")) == any("MMA" in i for i in instructions)
    assert kernel.resources["registers"] > 0 == kernel.resources["spill_bytes"]


def test_the_rounded_default_leaves_registers_for_its_columns_factors():
    op = make_op(**LAYER | WAN | {"input": [1, 6, 240, 416, 192], "out_channels": 192})
    space = spaces(op, describe("cuda:sm_90", None), ["rounded"], 1e-3)["cuda.rounded"]
    spilling = {"columns": 192, "groups": 3, "group_rows": 64, "relay": False, "slide": False}
    assert "fit the GPU" in space.violated(space.default | spilling | {"stages": 3})


def test_depthwise_vectors_are_loaded_whole_and_without_branches():
    kernel = compiled("sm_90", "cuda.depthwise", {"vector": 4, "height": 2, "run": 2}, groups=128)
    assembly = backend.listing(kernel, "asm")
    assert len(re.findall(r"@!?P\d+ +LDG\.E\.128", assembly)) >= 16
    assert "STG.E.128" in assembly


@pytest.mark.parametrize("template", ["cuda.gemm", "cuda.generic"])
def test_nothing_is_flushed_to_zero_as_fast_maths_would(template):
    assembly = backend.listing(compiled("sm_90", template, activation="silu"), "asm")
    assert "FFMA" in assembly
    assert "FFMA.FTZ" not in assembly


def test_a_generic_tile_loads_each_vector_of_its_windows_once():
    op, gpu = (
        make_op(op="box_blur", layout="NHWC", input=[1, 64, 64, 8], kernel=3),
        describe("cuda:sm_90", None),
    )
    config = spaces(op, gpu)["cuda.generic"].default | {"run": 4, "axis": -3, "rows": 4}
    kernel = trial.compiled(job_for(op, gpu), Candidate("cuda.generic", config))
    moves = re.findall(r"(?:LDG|STG)\S*", backend.listing(kernel, "asm"))
    assert sorted(moves) == ["LDG.E.128"] * 6 * 3 + ["STG.E.128"] * 4


def test_a_scheduled_kernel_finds_the_headers_for_16_bit_types():
    source = '#include <cuda_bf16.h>\nextern "C" __global__ void f(nv_bfloat16* x) { *x = 1; }'
    assert compiler.compile_cubin(source, "sm_90")[1]["f"]["registers"] > 0


def test_spaces_follow_the_gpus_limits():
    op, large = make_op(**LAYER), describe("cuda:sm_90", None)
    on_large, on_small = (
        spaces(op, gpu, ["gemm"])["cuda.gemm"]
        for gpu in (large, replace(large, shared_bytes=99 << 10))
    )
    config = on_large.default | {
        "thread_rows": 8,
        "thread_columns": 8,
        "slice_depth": 32,
        "stages": 4,
    }
    config |= {"threads_down": 16, "threads_across": 16, "slices": 1, "split": 1}
    assert on_large.holds(config)
    assert "fit the GPU" in on_small.violated(config)
    assert "fit the GPU" in on_large.violated(config | {"threads_down": 64, "threads_across": 32})


def test_a_kernel_that_spills_is_rejected():
    op, gpu = make_op(op="matmul", m=300, n=1024, k=1), describe("cuda:sm_90", None)
    frame = Frame(gpu, [replace(op.outputs()[0], name="input")], op.outputs())
    with frame.each("reverse", [1024], threads=1024) as (k, (thread,)):
        held = k.floats(300)
        with k.unrolled(300) as i:
            k.write(held, i, k.read(k.memory("input"), i * 1024 + thread))
        with k.unrolled(300) as i:
            k.write(k.memory("output"), i * 1024 + thread, k.read(held, 299 - i))
    with pytest.raises(Rejected, match="bytes spill"):
        backend.compile(frame.program(), gpu)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_nvcc_serves_where_nvrtc_is_missing(monkeypatch):
    monkeypatch.setattr(compiler, "compiler", lambda: "nvcc")
    kernel = compiled("sm_90", "cuda.wgmma", dtype="bfloat16")
    assert kernel.resources["registers"] > 0
    assert "HGMMA" in backend.listing(kernel, "asm")


def test_with_neither_compiler_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(compiler.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=r"the cuda extra"):
        describe("cuda:sm_90", None)


def test_an_unknown_gpu_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'sm_90'"):
        describe("cuda:sm90", None)
