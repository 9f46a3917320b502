"""What only a real GPU can show: torch's tensors, streams and graphs, and the stopwatch."""

import time

import pytest
from cuda_checks import spaces
from random_ops import job_for, make_op

from tunecli.core.records import Candidate
from tunecli.measure import trial
from tunecli.runtime.cuda_driver import NoGpu, device_facts
from tunecli.targets.backend import describe

try:
    device_facts()
except NoGpu as error:
    pytest.skip(str(error), allow_module_level=True)
torch = pytest.importorskip("torch")

KEYS = {"op": "conv2d", "layout": "NCHW", "input": [2, 32, 20, 20], "out_channels": 48, "kernel": 3}


@pytest.fixture(
    scope="module",
    params=[("cuda.winograd", "float32"), ("cuda.mma", "bfloat16"), ("cuda.generic", "float16")],
)
def bound(request):
    """A kernel, an input, and a function that asserts that an output is that of an input."""
    (template, dtype), gpu = request.param, describe("cuda", None)
    op = make_op(**KEYS, dtype=dtype)
    job, config = job_for(op, gpu), spaces(op, gpu, [template])[template].default
    kernel = job.backend.kernel(trial.compiled(job, Candidate(template, config)), gpu)
    x, w = (torch.randn(t.shape, device="cuda", dtype=getattr(torch, dtype)) for t in op.inputs())

    def assert_of(y, x):
        wanted = torch.nn.functional.conv2d(x.double(), w.double())
        assert (y.double() - wanted).norm() / wanted.norm() < op.default_tolerance()

    return kernel.bind(weight=w), x, assert_of


def test_torch_tensors_are_used_in_place(bound):
    conv, x, assert_of = bound
    assert_of(y := conv(x), x)
    assert y.is_cuda and y.dtype == x.dtype
    address = y.data_ptr()
    assert conv(x * 2, out=y) is y and y.data_ptr() == address
    assert_of(y, x * 2)


def test_unaligned_and_strided_tensors_work(bound):
    conv, x, assert_of = bound
    unaligned = x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    out = x.new_empty(2 * 48 * 18 * 18 + 1)[1:].view(2, 48, 18, 18)
    assert conv(unaligned, out=out) is out
    assert_of(out, x)
    assert_of(conv(x.transpose(2, 3)), x.transpose(2, 3))


def test_a_tensor_on_the_cpu_is_refused(bound):
    conv, x, _ = bound
    with pytest.raises(ValueError, match="input is on cpu"):
        conv(x.cpu())


def test_calls_follow_the_current_stream(bound):
    conv, x, assert_of = bound
    results = []
    inputs = [torch.zeros_like(x) for _ in range(2)]
    torch.cuda.synchronize()
    for scale, late in enumerate(inputs, 1):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # on any other stream the kernel would read zeros
            results.append(conv(late.copy_(x * scale)))
    torch.cuda.synchronize()
    for y, late in zip(results, inputs, strict=True):
        assert_of(y, late)


def test_calls_can_be_captured_in_a_graph(bound):
    conv, x, assert_of = bound
    conv(static := x.clone())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = conv(static)
    static.neg_()
    graph.replay()
    assert_of(y, -x)


def test_the_stopwatch_leaves_out_the_hosts_time():
    gpu, counter = describe("cuda", None), torch.zeros(1, device="cuda")

    def slow_to_launch():
        time.sleep(3e-4)
        counter.add_(1)

    slow_to_launch()
    clock = job_for(make_op(**KEYS), gpu).backend.time_ms
    assert min(clock(slow_to_launch, 20, "warm", gpu) for _ in range(5)) < 0.3


def test_the_generic_kernel_indexes_past_two_to_the_32():
    gpu, size = describe("cuda", None), 66_001
    if torch.cuda.mem_get_info()[0] < 4 * size**2:
        pytest.skip("needs 18 GB of the GPU's memory")
    op = make_op(op="pad", input=[size, size], padding=[1, 0], mode="edge", dtype="uint8")
    job, config = job_for(op, gpu), spaces(op, gpu)["cuda.generic"].default
    kernel = job.backend.kernel(trial.compiled(job, Candidate("cuda.generic", config)), gpu)
    y = kernel(x := torch.randint(256, op.input, dtype=torch.uint8, device="cuda"))
    assert y[1:-1].equal(x) and y[0].equal(x[0]) and y[-1].equal(x[-1])
