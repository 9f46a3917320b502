"""The libraries that `bench --against` times. Each runs in a process of its own."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunecli.core.errors import InputError, suggest
from tunecli.core.machine import Cpu, Target, host_features


@dataclass(frozen=True)
class Peer:
    """`module`, in this package, has `WAYS`, `VERSION`, `set_up` and `sweep`: see `base`."""

    name: str
    module: str
    needs: tuple[str, ...]  # packages to import
    devices: tuple[str, ...] = ("x86",)
    model_devices: tuple[str, ...] = ()  # others, on which it runs only whole models
    limitable: bool = True  # can be held to an older instruction set
    counted: bool = True  # in the ratio
    own_layout: bool = False  # its time leaves out converting from the workload's layout, and back

    @property
    def blocked(self) -> tuple[str, ...]:
        """Modules that its process must not import. OpenVINO reports its use if it can."""
        return ("openvino_telemetry", *(() if "torch" in self.needs else ("torch",)))

    def runs_on(self, kind: str, models: bool = False) -> bool:
        return kind in self.devices or (models and kind in self.model_devices)

    def library(self) -> Any:
        return importlib.import_module(f"{__name__}.{self.module}")

    def environment(self, target: Target) -> dict[str, str]:
        env = {
            "ORT_DISABLE_TELEMETRY": "1",
            # Freed memory stays mapped, so an output that cannot be preallocated costs no faults.
            "MALLOC_MMAP_MAX_": "0",
            "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
        }
        if isinstance(target, Cpu):
            env["OMP_NUM_THREADS"] = env["MKL_NUM_THREADS"] = str(target.threads)
            # Like ours. Unpinned, two threads may share one core for seconds.
            env |= {"OMP_PROC_BIND": "close", "OMP_PLACES": "cores"}
        if limit := _limit(target):
            names = "ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS"
            env |= dict(zip(names, limit, strict=True))
        return env

    def caveat(self, target: Target) -> str | None:
        notes = []
        if self.own_layout:
            notes.append("is timed on its own blocked layout, without converting to and from it")
        if _limit(target) and not self.limitable:
            arch = target.machine.arch
            notes.append(f"cannot be limited to {arch}, and uses all that this CPU has")
        return "; ".join(notes) or None


PEERS = {
    peer.name: peer
    for peer in (
        Peer("torch", "pytorch", ("torch",), ("x86", "cuda")),
        Peer(
            "onnxruntime",
            "onnx_runtime",
            ("onnx", "onnxruntime"),
            model_devices=("cuda",),
            limitable=False,
        ),
        Peer("openvino", "open_vino", ("onnx", "openvino")),
        Peer("ncnn", "ncnn_net", ("ncnn",), limitable=False, own_layout=True),
    )
}
TF32 = Peer("torch_tf32", "pytorch", ("torch",), ("cuda",), counted=False)
ONNX_TF32 = Peer(
    "onnxruntime_tf32", "onnx_runtime", ("onnx", "onnxruntime"), (), ("cuda",), counted=False
)
# For whole models. Left alone, OpenVINO computes in bfloat16 where the CPU has that.
OPENVINO_DEFAULT = Peer(
    "openvino_default", "open_vino", ("onnx", "openvino"), (), ("x86",), counted=False
)
# Each peer in the lower precision that it takes by itself, which is shown beside it.
AS_SHIPPED = {"torch": TF32, "onnxruntime": ONNX_TF32, "openvino": OPENVINO_DEFAULT}

# The first of these features that a target has, and oneDNN's, ATen's and MKL's names for it.
_LEVELS = {
    "avx512bf16": ("AVX512_CORE_BF16", "avx512", "AVX512_E3"),
    "avx512vnni": ("AVX512_CORE_VNNI", "avx512", "AVX512_E1"),
    "avx512f": ("AVX512_CORE", "avx512", "AVX512"),
    "avxvnni": ("AVX2_VNNI", "avx2", "AVX2_E1"),
    "avx2": ("AVX2", "avx2", "AVX2"),
    "avx": ("AVX", "default", "SSE4_2"),
}


def _level(features: frozenset[str]) -> tuple[str, str, str]:
    found = (names for feature, names in _LEVELS.items() if feature in features)
    return next(found, ("SSE41", "default", "SSE4_2"))


def _limit(target: Target) -> tuple[str, str, str] | None:
    if isinstance(target, Cpu) and _level(target.features) != _level(host_features()):
        return _level(target.features)
    return None


def choose_peers(lists: Sequence[str], kind: str, models: bool = False) -> list[Peer]:
    """The peers that `--against` names, for a target of this kind, and perhaps whole models."""
    names = [name for text in lists for name in text.lower().replace(",", " ").split()]
    peers = []
    for name in dict.fromkeys(names):
        if name not in PEERS:
            raise InputError(f"unknown peer {name!r} in --against: {suggest(name, PEERS)}")
        peer = PEERS[name]
        if not peer.runs_on(kind, models):
            raise InputError(
                f"{name} is timed only on the CPU here: with {kind}, use --against torch for "
                "layers, and --against onnxruntime for a whole model"
            )
        if missing := [need for need in peer.needs if not importlib.util.find_spec(need)]:
            raise InputError(
                f"--against {name} needs {' and '.join(missing)}: pip install 'tunecli[peers]'"
            )
        peers.append(peer)
    beside = (AS_SHIPPED[peer.name] for peer in peers if peer.name in AS_SHIPPED)
    return [*peers, *(peer for peer in beside if peer.runs_on(kind, models))]
