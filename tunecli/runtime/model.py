"""A whole model, called as ONNX Runtime's InferenceSession is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from tunecli.core.errors import suggest
from tunecli.runtime.arrays import is_torch

Call = Callable[[Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Port:
    """An input or an output. `name`, `type` and `shape` are as ONNX Runtime gives them."""

    name: str
    type: str  # such as tensor(float)
    shape: list[int | str | None]  # for each axis its size, its name, or nothing
    dtype: str | None  # NumPy's, of a tensor of numbers
    ranked: bool  # false: any shape will do

    def checked(self, value: Any) -> Any:
        if not self.dtype:
            return value
        if type(value) is not np.ndarray:
            value = self._as_array(value)
        if value.dtype != self.dtype:
            raise TypeError(
                f"{self.name} has dtype {value.dtype}, but the model takes {self.dtype}"
            )
        if self.ranked and list(value.shape) != self.shape and not self.fits(value.shape):
            raise ValueError(
                f"{self.name} has shape {list(value.shape)}, but the model takes {self.shape}"
            )
        return value

    def _as_array(self, value: Any) -> np.ndarray:
        if isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
            return np.array(value, self.dtype)
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        if is_torch(value):
            return value.detach().numpy()
        if type(value).__name__ == "OrtValue":
            return value.numpy()
        raise TypeError(f"{self.name} must be a NumPy array, not {type(value).__name__}")

    def fits(self, shape: Sequence[Any]) -> bool:
        return len(shape) == len(self.shape) and all(
            size == wanted or not isinstance(wanted, int)
            for size, wanted in zip(shape, self.shape, strict=True)
        )


@dataclass(frozen=True)
class Turn:
    """One native call, or one of the host."""

    inputs: list[str]
    outputs: list[str]
    call: Call


class Model:
    """Any number of threads may run it at once."""

    def __init__(
        self,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        turns: Sequence[Turn],
        about: Mapping[str, Any],
    ) -> None:
        self._inputs, self._outputs = {port.name: port for port in inputs}, list(outputs)
        self._names = [port.name for port in outputs]
        self.turns, self._about = list(turns), about
        last = {name: at for at, turn in enumerate(turns) for name in turn.inputs}
        self._spent = [  # after each turn
            [name for name in turn.inputs if last[name] == at and name not in self._names]
            for at, turn in enumerate(turns)
        ]

    def get_inputs(self) -> list[Port]:
        return list(self._inputs.values())

    def get_outputs(self) -> list[Port]:
        return list(self._outputs)

    def get_modelmeta(self) -> SimpleNamespace:
        return SimpleNamespace(**self._about)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{p.name}: {p.type}{p.shape}" for p in self._inputs.values())
        return f"<tunecli model ({inputs})>"

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The outputs that are named, or all of them. `run_options` mean nothing here."""
        if isinstance(output_names, str | Mapping):
            raise TypeError("call it as run(None, feeds), or with a list of the outputs' names")
        for name in output_names or ():
            if name not in self._names:
                raise ValueError(f"the model has no output {name!r}: {suggest(name, self._names)}")
        values = self.checked(input_feed)
        for turn, spent in zip(self.turns, self._spent, strict=True):
            results = turn.call([values[name] for name in turn.inputs])
            values.update(zip(turn.outputs, results, strict=True))
            for name in spent:
                del values[name]
        return [
            values[name].copy() if name in self._inputs else values[name]
            for name in output_names or self._names
        ]

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feeds, Mapping):
            raise TypeError(f"the feeds are a dict of arrays by name: {', '.join(self._inputs)}")
        if feeds.keys() != self._inputs.keys():
            for name in feeds.keys() - self._inputs.keys():
                remedy = suggest(str(name), self._inputs)
                raise ValueError(f"the model has no input {name!r}: {remedy}")
            absent = [port for name, port in self._inputs.items() if name not in feeds]
            if missing := [port.name for port in absent if not port.type.startswith("optional")]:
                raise ValueError(f"the feeds are missing {', '.join(missing)}")
        return {name: port.checked(feeds.get(name)) for name, port in self._inputs.items()}
