"""ONNX Runtime, which runs what tunecli has no operator for."""

import importlib.util
import os
from collections.abc import Sequence
from typing import Any

from tunecli.core.errors import InputError

# How its threads wait for work. Spinning after a run takes the cores that our next turn needs.
# Within a short run it costs milliseconds whenever a thread wakes on the caller's core.
_WAITING: dict[str, dict[str, str]] = {
    "spin": {},
    "spin within a run": {"session.force_spinning_stop": "1"},
    "sleep": {"session.intra_op.allow_spinning": "0"},
}


def has_host() -> bool:
    try:
        return importlib.util.find_spec("onnxruntime") is not None
    except ImportError:
        return False


def host_reason(error: Exception) -> str:
    return " ".join(str(error).split())[-400:]


class HostTurn:
    """Takes the values of `inputs`, and gives those of `outputs`. Any thread may call it."""

    def __init__(
        self,
        model: bytes,
        inputs: Sequence[str],
        outputs: Sequence[str],
        threads: int,
        waiting: str = "spin within a run",
        seed: int = 0,
    ) -> None:
        if not has_host():
            raise InputError("part of this model runs in ONNX Runtime: pip install onnxruntime")
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        if seed:
            onnxruntime.set_seed(seed)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        for key, value in _WAITING[waiting].items():
            options.add_session_config_entry(key, value)
        try:
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:  # its exceptions share no base
            raise InputError(f"ONNX Runtime cannot run it: {host_reason(error)}") from None
        self._inputs, self._outputs = list(inputs), list(outputs)

    def __call__(self, values: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(self._inputs, values, strict=True)
        return self._session.run(self._outputs, {name: x for name, x in pairs if x is not None})
