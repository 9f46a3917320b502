import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tunecli
from tunecli.core.errors import InputError
from tunecli.core.machine import c_compiler
from tunecli.runtime.kernel import Kernel
from tunecli.spec.workloads import load_workloads

torch = pytest.importorskip("torch")
pytest.importorskip("tunecli.torch")
nn, F = torch.nn, torch.nn.functional
X = torch.randn(2, 8, 6, 6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)

    def forward(self, x, scale=None):
        y = self.norm(self.conv(x))
        y += x
        return F.relu(y, inplace=True) if scale is None else y * scale


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        up = nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1, groups=2)
        self.up = nn.Sequential(up, nn.BatchNorm2d(4), nn.LeakyReLU(0.2))
        self.edge = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
        self.head, self.gain = nn.Linear(4 * 12 * 12, 5), 1.0

    def forward(self, x):
        y = self.up(self.blocks(x))
        return y, self.head(self.edge(y).view(x.shape[0], -1)) * self.gain


class Branching(nn.Module):
    """torch.fx cannot trace this one."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for part in self.parts:
            x = part(x if x.sum() > 0 else -x)
        return x.view(-1) * self.parts[0].conv.out_channels


def made(kind=Net):
    torch.manual_seed(0)
    model = kind().eval()
    for norm in (part for part in model.modules() if isinstance(part, nn.BatchNorm2d)):
        for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
            tensor.data.uniform_(0.5, 1.5)
    return model


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    if not c_compiler():
        pytest.skip("export needs a C compiler")
    folder = tmp_path_factory.mktemp("bridge")
    tunecli.torch.workloads(made(), X, folder / "model.yaml")
    command = [sys.executable, "-m", "tunecli", "export", "model.yaml", "--out", "kernels"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "kernels"


@pytest.fixture
def launches(monkeypatch):
    """The kernels' calls, packing included, since the list was last cleared."""
    seen, launch = [], Kernel.launch
    monkeypatch.setattr(Kernel, "launch", lambda *args: (seen.append(1), launch(*args)))
    return seen


@pytest.fixture
def pair(kernels):
    model = made()
    return model, tunecli.torch.accelerate(model, X, kernels)


@torch.no_grad()
def assert_same(model, fast, x=X):
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4, check_stride=True)


def keys(module, x=X):
    found = tunecli.torch.workloads(module.eval(), x)
    return [(w.op.bias, w.op.residual, w.op.activation, w.count) for w in found]


def test_workloads_are_fused_merged_and_cold(kernels):
    assert keys(made()) == [(True, True, "relu", 2), (True, False, "leaky_relu", 1)]
    file = kernels.parent / "model.yaml"
    assert [(w.name, w.cache) for w in load_workloads([file])] == [
        ("blocks.0.conv", "cold"),
        ("up.0", "cold"),
    ]
    assert "Left out: edge: padding_mode is 'reflect'" in file.read_text()


@pytest.mark.parametrize(
    ("after", "residual", "activation"),
    [
        (lambda x, y: torch.add(x, y).sigmoid(), True, "sigmoid"),
        (lambda x, y: F.silu(y.add_(x)), True, "silu"),
        (lambda x, y: F.gelu(y, approximate="tanh"), False, "none"),
        (lambda x, y: y + x[:, :1], False, "none"),
        (lambda x, y: torch.add(y, x, alpha=2), False, "none"),
        (lambda x, y: F.relu(y + 1), False, "none"),
        (lambda x, y: F.relu(y) + y, False, "none"),
        (lambda x, y: y + y, False, "none"),
        (lambda x, y: x.add_(y), False, "none"),
    ],
)
def test_only_what_keeps_its_meaning_is_fused(after, residual, activation):
    class Tail(nn.Sequential):
        def forward(self, x):
            return after(x, self[0](x))

    assert keys(Tail(nn.Conv2d(8, 8, 1))) == [(True, residual, activation, 1)]


def test_a_bare_convolution_and_refusals():
    assert keys(nn.Conv1d(6, 4, 2, padding="same", bias=False), X[0]) == [(False, False, "none", 1)]
    with pytest.raises(InputError, match=r"eval\(\)"):
        tunecli.torch.workloads(Net(), X)
    with pytest.raises(InputError, match="no convolution"):
        tunecli.torch.workloads(nn.ReLU().eval(), X)
    with pytest.raises(InputError, match="not its shape"):
        tunecli.torch.workloads(Net().eval(), X.shape)


def test_results_strides_and_state_are_the_originals(pair, launches, kernels):
    model, fast = pair
    assert_same(model, fast)
    assert len(launches) == 3 and list(fast.untuned) == ["edge"]
    assert fast.state_dict().keys() == model.state_dict().keys() and fast.gain == 1
    with torch.inference_mode():
        assert_same(model, fast)
    assert_same(model, copy.deepcopy(fast))
    with pytest.raises(InputError, match="no x86 kernel"):
        tunecli.torch.accelerate(model, X[:1], kernels)


def test_other_shapes_gradients_and_training_go_to_the_original(pair, launches):
    model, fast = pair
    assert_same(model, fast, X[:1])
    x = X.clone().requires_grad_()
    ours, theirs = (torch.autograd.grad(m(x)[1].sum(), x) for m in (fast, model))
    torch.testing.assert_close(ours, theirs)
    with pytest.warns(UserWarning, match="inference_mode"):
        assert fast(X)[1].requires_grad
    with torch.autocast("cpu"):
        assert_same(model, fast)
    assert_same(model, fast.train())
    assert not launches
    assert_same(model, fast.eval())  # with the running statistics that training changed
    assert launches


def _through_numpy(model):
    model.blocks[0].conv.weight.detach().numpy()[0, 0, 1, 1] = 5


def _swap_weights(model):
    a, b = (block.conv.weight for block in model.blocks)
    a.data, b.data = b.data, a.data


CHANGES = [
    lambda m: m.blocks[0].conv.weight.mul_(2),
    lambda m: m.blocks[0].conv.weight.data[3, 2, 1, 1].add_(5),
    lambda m: m.up[1].running_var.mul_(4),
    lambda m: m.up[0].bias.data.add_(1),
    lambda m: m.load_state_dict(Net().state_dict()),
    lambda m: m.load_state_dict(Net().state_dict(), assign=True),
    lambda m: setattr(m.up[0].weight, "data", -m.up[0].weight.data),
    lambda m: setattr(m.up[0], "weight", nn.Parameter(-m.up[0].weight)),
    lambda m: setattr(m.blocks[1], "norm", nn.BatchNorm2d(8).eval()),
    lambda m: setattr(m.up[1], "eps", 1.0),
    lambda m: setattr(m, "gain", 3.0),
    lambda m: m.blocks[0].norm.register_forward_hook(lambda _, args, y: y * 2),
    lambda m: m.blocks[0].register_forward_pre_hook(lambda _, args: args[0] * 2),
    _through_numpy,
    _swap_weights,
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_never_gives_stale_results(pair, kernels, launches, change):
    model, fast = pair
    other = tunecli.torch.accelerate(model, X, kernels)
    with torch.no_grad():
        before = model(X)[1]
        change(model)
        assert not torch.allclose(model(X)[1], before, atol=1e-3)
    assert_same(model, fast)
    assert_same(model, other)
    launches.clear()
    assert_same(model, fast)
    assert len(launches) in (2, 3)  # and nothing is packed again


def test_writes_that_torch_cannot_see_are_noticed(kernels):
    model = made()
    view = model.blocks[0].conv.weight.detach().numpy()
    fast = tunecli.torch.accelerate(model, X, kernels)
    view[0, 0, 1, 1] = 5
    assert_same(model, fast)


def test_a_change_of_type_is_harmless(pair):
    model, fast = pair
    assert_same(model.double(), fast, X.double())
    assert_same(model.float(), fast)


def test_the_parts_of_an_untraceable_module_are_rewritten(kernels, launches):
    model = made(Branching)
    fast = tunecli.torch.accelerate(model, X, kernels)
    launches.clear()
    assert_same(model, fast)
    assert_same(model, fast, -X)
    assert len(launches) == 4 and "forward" not in vars(model.parts[0])


def test_kept_results_are_not_overwritten(kernels):
    model = made(Block)
    inputs = [(X + n).contiguous(memory_format=torch.channels_last) for n in range(12)]
    fast = torch.no_grad()(tunecli.torch.accelerate(model, inputs[0], kernels).__call__)
    with ThreadPoolExecutor(2) as threads:
        results = [fast(x)[0] for x in inputs] + [y[0] for y in threads.map(fast, inputs)]
    torch.testing.assert_close(results, [model(x)[0] for x in inputs] * 2, rtol=1e-4, atol=1e-4)
