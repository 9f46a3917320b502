"""A small network, and what the tests of the PyTorch backend do with it."""

import contextlib
from unittest import mock

import pytest

from tunecli.core.machine import c_compiler
from tunecli.runtime.kernel import Kernel

torch = pytest.importorskip("torch")
if not c_compiler():
    pytest.skip("whole models are linked by a C compiler", allow_module_level=True)
nn, F = torch.nn, torch.nn.functional
X = torch.randn(2, 8, 6, 6, generator=torch.Generator().manual_seed(0))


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
        self.head, self.gain = nn.Linear(4 * 12 * 12, 5), 1.0

    def forward(self, x):
        y = self.up(self.blocks(x))
        return y, self.head(y.reshape(x.shape[0], -1)) * self.gain


def made(kind=Net, seed=0):
    torch.manual_seed(seed)
    model = kind().eval()
    for norm in (part for part in model.modules() if isinstance(part, nn.BatchNorm2d)):
        for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
            tensor.data.uniform_(0.5, 1.5)
    return model


def compiled(model, **options):
    torch.compiler.reset()
    return torch.compile(model, backend="tunecli", options=options)


@contextlib.contextmanager
def launches():
    """Counts the native calls, packing included."""
    with mock.patch.object(Kernel, "launch", autospec=True, side_effect=Kernel.launch) as launch:
        yield launch


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, check_stride=True)


@torch.no_grad()
def assert_same(model, fast, *args, calls=1, **named):
    """A call that is still being checked could give PyTorch's own result, so none may be."""
    args = args or (X,)
    fast(*args, **named)
    with launches() as launch, mock.patch("tunecli.torch.runner._agree") as check:
        ours = fast(*args, **named)
    assert_close(ours, model(*args, **named))
    assert (launch.call_count, check.call_count) == (calls, 0)
