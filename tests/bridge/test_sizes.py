"""Dynamo's dynamic shapes need one compilation, whatever sizes follow."""

from unittest import mock

from torch_checks import Block, F, X, assert_same, compiled, made, nn, torch

from tunecli.models.compiler import Compiler


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(1, 16, 10, 5), nn.Conv1d(16, 16, 3, padding=1)
        self.last = nn.Linear(16, 4)

    def forward(self, x):
        h = F.gelu(self.first(x[:, None])).cumsum(1)  # which PyTorch computes
        h = F.relu(self.second(h) + h)
        return self.last(h.transpose(1, 2)), h.shape[-1] * 2


def test_new_lengths_and_batches_compile_nothing():
    torch.compiler.reset()
    model = Speech().eval()
    fast = torch.compile(model, backend="tunecli", dynamic=True)
    assert_same(model, fast, torch.randn(3, 200), calls=2)
    with mock.patch.object(Compiler, "build") as build:
        for shape in (2, 21), (5, 1009), (2, 64):
            assert_same(model, fast, torch.randn(shape), calls=2)
    assert not build.called


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8)
        self.last = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        fine = F.silu(self.norm(self.first(x)))
        coarse = F.interpolate(F.max_pool2d(fine, 2), size=fine.shape[2:], mode="bilinear")
        y = self.last(torch.cat([fine, coarse], 1))
        return F.interpolate(y, scale_factor=2.0).softmax(1), y.mean((2, 3))


def test_pictures_of_every_size():
    torch.compiler.reset()
    model = Pyramid().eval()
    fast = torch.compile(model, backend="tunecli", dynamic=True)
    assert_same(model, fast, torch.randn(2, 3, 12, 20), calls=2)
    with mock.patch.object(Compiler, "build") as build:
        for shape in (2, 3, 5, 7), (3, 3, 37, 9):
            assert_same(model, fast, torch.randn(shape), calls=2)
    assert not build.called


def test_a_counter_is_no_size():
    model = made(Block)
    fast = compiled(model)
    assert_same(model, fast, X, 2)
    assert_same(model, fast, X, 3)
    with mock.patch.object(Compiler, "build") as build:
        assert_same(model, fast, X, -7)
    assert not build.called
