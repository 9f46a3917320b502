"""How often the guard fires in pretrained networks, on real pictures and speech.

    python benchmarks/guard.py --pictures *.png --sounds *.wav

It needs timm, transformers and Pillow, and downloads the networks. Sounds are 16 kHz mono WAV.
Each convolution runs on the inputs that it gets in its network, in the default config of the
better of x86.winograd and x86.paired. The shares are weighted by the layers' arithmetic.
"""

import argparse
import math
import wave
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch

from tunecli.core.records import HEADROOM
from tunecli.core.tensors import Tensor
from tunecli.ops.conv.forward import Conv
from tunecli.targets.backend import backend_for, describe
from tunecli.templates import guard
from tunecli.templates.tir import Expr, Memory
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.winograd.paired import Paired
from tunecli.templates.x86.winograd.pairing import Pairing
from tunecli.templates.x86.winograd.tiles import Winograd

IMAGE_NETWORKS = ["resnet18.a1_in1k", "resnet50.a1_in1k", "mobilenetv3_small_100.lamb_in1k"]
SPEECH_NETWORK = "facebook/wav2vec2-base-960h"
SAMPLES = 40_000  # of each sound
COUNTS = ("trusted", "empty", "doubted", "unpaired", "paired")  # the first three are verdicts


def _count(f: Function, kind: Expr) -> None:
    counts, at = f.memory("counts"), f.let(f.cast(kind, "int64"))
    f.write(counts, at, f.read(counts, at) + f.const(1, "int32"))


class _CountingPairing(Pairing):
    def branches(self, f: Function, notes: Memory) -> Iterator[bool]:
        yield from super().branches(f, notes)
        _count(f, f.read(notes) + COUNTS.index("unpaired"))


class _CountingWinograd(Winograd):
    def run(self, f: Function) -> None:
        super().run(f)
        if self.guard:
            with f.loop(math.prod(self.guard.grid)) as at:
                _count(f, f.read(f.memory(self.region("verdicts")), at))


class _CountingPaired(_CountingWinograd, Paired):
    @property
    def pairing(self) -> Pairing:
        return _CountingPairing(**vars(super().pairing))


@cache
def _counting_kernel(op: Conv):
    """With the counts as a second output. None if neither algorithm applies."""
    cpu, (layer,), plans = describe("x86", 1), op.lowered(), []
    for algorithm in _CountingWinograd, _CountingPaired:
        if not algorithm.declines(own := algorithm.prepared(layer), cpu):
            config = algorithm.space(own, cpu, HEADROOM * op.default_tolerance()).default
            plans.append(algorithm(own, cpu, config))
    if not plans:
        return None
    plan = min(plans, key=lambda plan: plan.model()["estimate_ms"])
    frame = Frame(cpu, op.inputs(), [*op.outputs(), Tensor("counts", (len(COUNTS),), "int32")])
    return backend_for("x86").kernel(backend_for("x86").compile(frame.program([plan]), cpu), cpu)


def _as_op(conv: torch.nn.Module, x: np.ndarray) -> Conv:
    letters = "HW"[4 - x.ndim :]
    keys = {key: getattr(conv, key) for key in ("stride", "padding", "dilation", "groups")}
    keys |= {"layout": f"N{letters}C", "weight_layout": f"OI{letters}", "input": x.shape}
    return Conv(
        op=f"conv{x.ndim - 2}d", out_channels=conv.out_channels, kernel=conv.kernel_size, **keys
    )


def survey(
    network: torch.nn.Module, inputs: list[torch.Tensor]
) -> dict[str, tuple[Conv, np.ndarray]]:
    """For each layer that has a kernel, its operator and its COUNTS over all the inputs."""
    names = {module: name for name, module in network.named_modules()}
    found: dict[str, tuple[Conv, np.ndarray]] = {}

    def observe(conv: torch.nn.Module, given: tuple[torch.Tensor]) -> None:
        x = given[0].movedim(1, -1).contiguous().numpy()
        if kernel := _counting_kernel(op := _as_op(conv, x)):
            _, counts = found.setdefault(names[conv], (op, np.zeros(len(COUNTS), "int32")))
            y = np.empty(op.out_shape, "float32")
            kernel.bind(weight=conv.weight.detach().numpy())(x, out=[y, counts])

    for module in names:
        if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d):
            module.register_forward_pre_hook(observe)
    with torch.no_grad():
        for x in inputs:
            network.eval()(x)
    return found


def report(title: str, layers: dict[str, tuple[Conv, np.ndarray]], each_layer: bool) -> None:
    print(title)
    for label, wanted, among in [
        ("outputs in doubt", guard.DOUBTED, slice(3)),
        ("outputs with empty windows", guard.EMPTY, slice(3)),
        ("register tiles left unpaired", COUNTS.index("unpaired"), slice(3, 5)),
    ]:
        shares = {
            name: n[wanted] / n[among].sum() for name, (_, n) in layers.items() if n[among].any()
        }
        if not shares:
            continue
        mean = np.average(list(shares.values()), weights=[layers[n][0].flops() for n in shares])
        worst = max(shares, key=shares.__getitem__)
        print(
            f"  {label}: {mean:.3%} of {len(shares)} layers; up to {shares[worst]:.2%}, in {worst}"
        )
        for name in filter(shares.get, shares) if each_layer else ():
            print(f"    {name}: {shares[name]:.2%}")


def _pictures(paths: list[Path], network: torch.nn.Module) -> list[torch.Tensor]:
    from PIL import Image

    mean, std = (np.float32(network.pretrained_cfg[key]) for key in ("mean", "std"))
    pictures = [np.float32(Image.open(path).convert("RGB").resize((224, 224))) for path in paths]
    return [torch.from_numpy((p / 255 - mean) / std).movedim(-1, 0)[None] for p in pictures]


def _sound(path: Path) -> torch.Tensor:
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(SAMPLES), "int16").astype("float32")
    samples = np.pad(samples, (0, SAMPLES - len(samples)))
    return torch.from_numpy((samples - samples.mean()) / samples.std())[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pictures", nargs="+", type=Path, default=[])
    parser.add_argument("--sounds", nargs="+", type=Path, default=[])
    parser.add_argument("--networks", nargs="+", default=IMAGE_NETWORKS, help="timm's names")
    parser.add_argument("--layers", action="store_true", help="list every layer where it fires")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.pictures:
        import timm

        for name in options.networks:
            network = timm.create_model(name, pretrained=True)
            report(name, survey(network, _pictures(options.pictures, network)), options.layers)
    if options.sounds:
        from transformers import Wav2Vec2Model

        network = Wav2Vec2Model.from_pretrained(SPEECH_NETWORK).feature_extractor
        report(SPEECH_NETWORK, survey(network, list(map(_sound, options.sounds))), options.layers)


if __name__ == "__main__":
    main()
