"""A compiled model means what the original means."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from torch_checks import (
    Block,
    F,
    Net,
    X,
    assert_close,
    assert_same,
    compiled,
    launches,
    made,
    nn,
    torch,
)

from tunecli.runtime.kernel import BoundKernel


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.previous, self.features = Block(), None, None
        self.settings, self.mean = SimpleNamespace(noise=0.0), torch.zeros(())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        h = self.block(x - self.mean)
        self.features = kept = [h]
        h += self.calls
        h.view(-1).clamp_(max=3)
        if self.previous is not None:
            h = h + self.previous
        self.previous = h
        return kept[0], h + self.settings.noise * torch.randn_like(h)


@torch.no_grad()
def test_state_aliases_attributes_and_random_numbers():
    original, model = made(Stateful), made(Stateful)
    fast = compiled(model)
    changes = [
        lambda m: None,
        lambda m: None,
        lambda m: m.mean.fill_(2),
        lambda m: setattr(m, "previous", None),
        lambda m: setattr(m.settings, "noise", 0.5),
    ]
    for change in changes:
        results = []
        for own, call in (original, original), (model, fast):
            change(own)
            torch.manual_seed(1)
            with launches() as launch:
                results.append((call(X), own.features, own.calls))
        assert_close(results[1], results[0])
        assert launch.called and results[1][0][0] is model.features[0]


def _through_numpy(model):
    model.blocks[0].conv.weight.detach().numpy()[0, 0, 1, 1] += 5


def _swap_weights(model):
    a, b = (block.conv.weight for block in model.blocks)
    a.data, b.data = b.data, a.data


CHANGES = [
    lambda m: m.blocks[0].conv.weight.mul_(2),
    lambda m: m.blocks[0].conv.weight.data[3, 2, 1, 1].add_(5),
    lambda m: m.up[1].running_var.mul_(4),
    lambda m: setattr(m.blocks[1], "norm", nn.BatchNorm2d(8).eval()),
    lambda m: m.up[0].bias.data.add_(1),
    lambda m: m.load_state_dict(Net().state_dict()),
    lambda m: m.load_state_dict(Net().state_dict(), assign=True),
    lambda m: setattr(m.up[0].weight, "data", -m.up[0].weight.data),
    lambda m: setattr(m.up[0], "weight", nn.Parameter(-m.up[0].weight)),
    _through_numpy,
    _swap_weights,
    lambda m: setattr(m, "gain", 3.0),
]


@torch.no_grad()
def test_a_change_never_gives_stale_results():
    model = made()
    fast, other = compiled(model), torch.compile(lambda x: model(x + 0), backend="tunecli")
    for change in CHANGES:
        before = fast(X)[1], other(X)
        change(model)
        assert not torch.allclose(model(X)[1], before[0], atol=1e-3)
        assert_close(fast(X), model(X))
        assert_close(other(X), model(X))
        assert_same(model, fast)


def test_writes_that_torch_cannot_see_are_noticed():
    model = made()
    view = model.blocks[0].conv.weight.detach().numpy()
    model.head.share_memory()
    assert_same(model, fast := compiled(model))
    view[0, 0, 1, 1] = 5
    assert_same(model, fast)


@torch.no_grad()
def test_reading_a_weight_packs_nothing_again():
    model = made()
    assert_same(model, fast := compiled(model))
    assert model.head.weight.data_ptr()
    with launches() as launch:
        fast(X)
    assert launch.call_count == 1


def test_weights_from_a_mapped_checkpoint_are_not_compared_at_each_call(tmp_path, monkeypatch):
    model, path = made(), tmp_path / "model.safetensors"
    weight = model.head.weight
    path.write_bytes(b"\x08" + bytes(7) + b"{}      " + weight.detach().numpy().tobytes())
    mapped = torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)[16:]
    model.head.weight = nn.Parameter(torch.empty(0).set_(mapped, 0, weight.shape))
    monkeypatch.setattr("tunecli.torch.watching._same_bits", None)
    assert_same(model, fast := compiled(model))
    model.head.weight.data.mul_(2)
    assert_same(model, fast)


@torch.no_grad()
def test_models_of_one_kind_keep_their_own_weights_and_are_freed():
    first, second = made(), made(seed=1)
    fast = compiled(first), torch.compile(second, backend="tunecli")
    known = {id(each) for each in gc.get_objects() if type(each) is BoundKernel}
    for _ in range(2):
        with launches() as launch:
            assert_close([each(X) for each in fast], [first(X), second(X)])
    assert launch.call_count == 2
    bound = [
        weakref.ref(b) for b in gc.get_objects() if type(b) is BoundKernel and id(b) not in known
    ]
    del second, fast, launch
    gc.collect()
    assert sorted(each() is None for each in bound) == [False, True]


class Tagged(torch.Tensor):
    pass


def test_keywords_subclasses_strides_and_other_shapes():
    model = made(Block)
    fast = compiled(model)
    assert_same(model, fast, X, scale=2)
    last = X.contiguous(memory_format=torch.channels_last)
    for x in last, X.as_subclass(Tagged), X[:1], X.repeat(2, 1, 1, 2)[..., ::2]:
        assert_same(model, fast, x)
    with torch.no_grad():
        assert type(fast(X.as_subclass(Tagged))) is Tagged


def test_training_is_pytorchs_and_a_frozen_backbone_is_ours():
    def gradients(model, call):
        call(X)[1].square().sum().backward()
        return [p.grad for p in model.parameters() if p.requires_grad], model.up[1].running_mean

    original = made().train()
    model = copy.deepcopy(original)
    with pytest.warns(UserWarning, match="inference_mode"):
        assert_close(gradients(model, compiled(model)), gradients(original, original))
    for each in original, model:
        each.blocks.eval().requires_grad_(False)
    fast = compiled(model)
    for _ in range(2):
        with launches() as launch:
            assert_close(gradients(model, fast), gradients(original, original))
    assert launch.call_count == 1


def test_results_are_not_overwritten_by_other_calls_or_threads():
    model = made(Block)
    inputs, fast = [X + n for n in range(12)], torch.no_grad()(compiled(model).__call__)
    results = [fast(x) for x in inputs]
    with ThreadPoolExecutor(3) as threads:
        results += threads.map(fast, inputs)
    with torch.no_grad():
        assert_close(results, [model(x) for x in inputs] * 2)


@torch.no_grad()
def test_a_piece_that_disagrees_goes_to_pytorch(monkeypatch, tmp_path):
    from tunecli.torch import aten

    monkeypatch.setitem(aten.RULES, "relu", aten.RULES["abs"])
    model = made(Block)
    fast = compiled(model)
    with pytest.warns(UserWarning, match="differs from PyTorch's"):
        for _ in range(4):
            assert torch.equal(fast(X), model(X))


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 3, 300, 300)])
def test_the_comparison_reads_every_element_in_any_layout(shape):
    from tunecli.torch.runner import _agree

    theirs = torch.ones(shape)
    ours = torch.ones(shape[::-1]).permute(list(range(len(shape)))[::-1])
    assert _agree(ours, theirs)
    for wrong in (1e4, torch.nan) if ours.numel() else ():
        ours[(-1,) * len(shape)] = wrong
        assert not _agree(ours, theirs)


def test_a_graph_break_and_an_unknown_operator_leave_the_rest_ours(capsys):
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Block(), Block()

        def forward(self, x):
            x = self.second(self.first(x).cumsum(1))
            return self.first(x) if x.sum() > 0 else x

    model = made(Broken)
    assert_same(model, compiled(model, verbose=True), calls=3)
    assert "cumsum: there is no such operator here" in capsys.readouterr().err


@torch.no_grad()
def test_the_user_is_told_once_when_most_work_is_left():
    class Mostly(Block):
        def forward(self, x):
            rows = F.unfold(super().forward(x), 3, padding=8)
            return rows.mT @ rows

    fast = compiled(made(Mostly))
    with pytest.warns(UserWarning, match="most of this model's work.*bmm") as caught:
        fast(X), fast(X)
    assert len(caught) == 1


def test_a_group_norm_after_attention_at_a_batch_of_one():
    """Its input has strides that PyTorch's own traced graph cannot run."""

    class Attending(nn.Conv2d):
        def forward(self, x):
            rows = x.flatten(2).transpose(1, 2).contiguous().cumsum(1)
            h = (rows.transpose(1, 2).reshape(x.shape) + x) / 1
            return super().forward(F.group_norm(h, 2)).contiguous()

    model = Attending(8, 8, 1).eval()
    assert_same(model, compiled(model), X[:1])
