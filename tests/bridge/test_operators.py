"""Every rule of the translation gives PyTorch's result, and leaves nothing to it."""

import pytest
from torch_checks import F, assert_close, assert_same, compiled, launches, nn, torch

import tunecli.torch
from tunecli.torch import slabs


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 8, 1))
        self.edge = nn.Conv2d(8, 8, 2, padding=1, padding_mode="reflect")
        self.up, self.norm = nn.Conv2d(8, 4, 3, padding=1), nn.GroupNorm(2, 8)
        self.layer_norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)
        self.gamma, self.prelu = nn.Parameter(torch.rand(8)), nn.PReLU(8)

    def forward(self, x):
        x = self.first(x)
        a, b = self.prelu(self.norm(x)).add(x).chunk(2, 1)
        mixed = F.gelu(self.linear(self.layer_norm(x.permute(0, 2, 3, 1)))) * self.gamma
        excited = x * F.hardsigmoid(x.mean((2, 3), keepdim=True))
        return (
            torch.cat([a.tanh() * b.sigmoid(), F.max_pool2d(x, 3, 1, 1)], 1).flip(1),
            mixed.permute(0, 3, 1, 2) + x,
            F.pixel_shuffle(excited, 2).log_softmax(1),
            self.up(F.interpolate(x, scale_factor=2.0)),
            F.interpolate(F.avg_pool2d(x, 2, ceil_mode=True), size=5, mode="bilinear"),
            self.edge(x).flatten(1)[:, 3::2],
            F.normalize(x.relu(), eps=0.5) + F.normalize(x.relu() * 1e-14),
        )


class Volumes(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv3d(2, 16, 2, 2), nn.ConvTranspose3d(16, 16, 2, 2)
        self.first, self.last = nn.Conv3d(2, 16, 1), nn.Conv3d(32, 3, 1)
        self.norms = nn.ModuleList(nn.InstanceNorm3d(16, affine=True) for _ in range(2))

    def forward(self, x):
        skip = F.leaky_relu(self.norms[0](self.first(x)))
        deep = F.leaky_relu(self.norms[1](self.down(F.pad(x, [1, 0] * 3))))
        return self.last(torch.cat([self.up(deep), skip], 1)), F.adaptive_avg_pool3d(skip, 2)


@pytest.mark.parametrize(("kind", "shape"), [(Images, (2, 3, 5, 7)), (Volumes, (2, 2, 4, 6, 8))])
def test_a_model_of_known_operators_is_one_native_call(kind, shape):
    torch.manual_seed(0)
    model, x = kind().eval(), torch.randn(shape)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    assert tunecli.torch.explain(model, x).endswith("keeps about 0% of the work")
    assert_same(model, fast := compiled(model), x)
    background = torch.full(shape, -3.0)
    background[..., 1:3, 1:3] = x[..., 1:3, 1:3]
    assert_same(model, fast, background)


class Widening(nn.Conv2d):
    """As the decoder of Wan does in 16 bits."""

    def forward(self, x):
        y = F.normalize(super().forward(x).float(), dim=1).to(x.dtype)
        return F.interpolate(y.float(), scale_factor=2.0).type_as(x)


@torch.no_grad()
def test_a_norm_or_a_resize_between_two_casts_stays_in_the_native_call():
    torch.manual_seed(0)
    model, x = Widening(4, 8, 1, bias=False).half().eval(), torch.randn(1, 4, 3, 5).half()
    x *= torch.tensor([0, 1e-3, 1e3]).view(3, 1)  # float16 has no room for these squares
    assert tunecli.torch.explain(model, x).endswith("keeps about 0% of the work")
    (fast := compiled(model))(x)
    with launches() as launch:
        torch.testing.assert_close(fast(x), model(x), atol=3e-3, rtol=0)
    assert launch.call_count == 1


@pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, 1, 1), (2, 0, 1), (3, 7, 2)])
def test_the_check_convolves_in_slabs_to_the_same_result(monkeypatch, stride, padding, dilation):
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 300)
    x, weight = torch.randn(2, 4, 17, 5), torch.randn(6, 2, 3, 2)
    window = [stride] * 2, [padding] * 2, [dilation] * 2
    expected = F.conv2d(x, weight, None, *window, 2)
    assert_close(slabs.convolution(x, weight, None, *window, False, [0, 0], 2), expected)
