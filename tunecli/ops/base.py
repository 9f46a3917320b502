"""What every operator gives: parameters, tensors, work, a reference and a TE definition."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from tunecli.core.sizes import Symbol
from tunecli.core.tensors import Tensor, is_integer, numpy_dtype

if TYPE_CHECKING:  # the search imports this file, and must not reach TVM
    from tunecli.ops.formula import Formula

Arrays = dict[str, np.ndarray]
Picks = Sequence[np.ndarray]  # for each axis of the output, the indices to compute

REGISTRY: dict[str, type["Op"]] = {}

# A little above what rounding the exact result to each type already costs.
_TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
# A huge test input repeats, as copying is faster than drawing. No stride shares a prime's period.
_PERIOD = 8_388_593


class KeyProblem(ValueError):
    """Raised by a validator, so that the message can point at one key of the workload."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Op(BaseModel):
    """An operator with its parameters. The fields are its keys in a workload file.

    Validation leaves each field in one canonical spelling, since the fields are the identity.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,
        defer_build=True,
        serialize_by_alias=True,
    )
    names: ClassVar[tuple[str, ...]] = ()  # the values of `op` that this class computes

    op: str

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        REGISTRY.update(dict.fromkeys(cls.__dict__.get("names", ()), cls))

    @classmethod
    def fields_by_key(cls) -> dict[str, Any]:
        """pydantic's fields, by their names in a workload file."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    def _settle(self, **fields: Any) -> None:
        """Replace fields by their canonical spellings, during validation."""
        self.__dict__.update(fields)

    @abstractmethod
    def inputs(self) -> Sequence[Tensor]: ...

    @abstractmethod
    def outputs(self) -> Sequence[Tensor]: ...

    @abstractmethod
    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        """The outputs in NumPy, unrounded. Floating-point inputs arrive as float64."""

    @abstractmethod
    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        """The outputs as TVM tensor expressions of these placeholders."""

    def flops(self) -> int:
        """Arithmetic of the plain algorithm, with a multiply-add as two."""
        return sum(tensor.size for tensor in self.outputs())

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        """The freed axes, if it has the key `variable`."""
        return ()

    def freed(self) -> Self:
        """The same with symbolic sizes along those axes: for its shapes, and for templates."""
        return self

    def formulas(self) -> list["Formula"]:
        """Those that it computes, such as its epilogue."""
        return []

    def default_tolerance(self) -> float:
        return max(_TOLERANCES.get(tensor.dtype, 0.0) for tensor in self.outputs())

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        """Inputs to check with: of either sign, or with the first as after a ReLU."""
        return {
            tensor.name: random_array(rng, tensor, signed or index > 0)
            for index, tensor in enumerate(self.inputs())
        }

    def sample_reference(
        self, arrays: Arrays, rng: np.random.Generator, flops: float
    ) -> tuple[Picks, np.ndarray] | None:
        """Part of the only output, borders included, for about `flops` of work.

        `arrays` come in their own types. None, as here, means that it is all or nothing.
        """
        return None

    def moved_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.inputs(), *self.outputs()))

    def spelled_out(self) -> dict[str, Any]:
        """The operator as a workload file would hold it."""
        return self.model_dump(mode="json", exclude_none=True)

    @cached_property
    def key(self) -> str:
        """Identifies the computation. Keys at their defaults are left out, so more can be added."""
        given = self.model_dump(mode="json", exclude_defaults=True)
        return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]


def random_array(
    rng: np.random.Generator, tensor: Tensor, signed: bool = True, scale: float = 1.0
) -> np.ndarray:
    dtype = numpy_dtype(tensor.dtype)
    if tensor.size > 2 * _PERIOD:
        period = random_array(rng, replace(tensor, shape=(_PERIOD,)), signed, scale)
        return np.resize(period, tensor.shape)
    if is_integer(tensor.dtype):
        low, high = max(np.iinfo(dtype).min, -1000), min(np.iinfo(dtype).max, 1000)
        return rng.integers(low if signed else 0, high, tensor.shape, dtype, endpoint=True)
    # Uniform, because normal values take five times as long to draw.
    values: Any = np.asarray(
        rng.random(tensor.shape, "float64" if dtype == "float64" else "float32")
    )
    values -= 0.5 * signed
    values *= scale * 12**0.5
    return values.astype(dtype, copy=False)


def widened(arrays: Arrays) -> Arrays:
    """As `Op.reference` takes them."""
    return {k: a if a.dtype.kind in "iu" else a.astype(np.float64) for k, a in arrays.items()}
