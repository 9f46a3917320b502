"""Activations, in NumPy for the reference and as scalar TVM expressions."""

import math
from typing import Annotated, Any, Literal

import numpy as np

from tunecli.ops.fields import choice

_Name = Literal["none", "relu", "relu6", "leaky_relu", "sigmoid", "silu", "gelu"]
Activation = Annotated[_Name, choice(_Name, swish="silu", leakyrelu="leaky_relu")]


def activate_array(name: str, slope: float, x: np.ndarray) -> np.ndarray:
    if name in ("relu", "relu6"):
        return np.clip(x, 0, 6 if name == "relu6" else None)
    if name == "leaky_relu":
        return np.where(x < 0, x * slope, x)
    if name == "none":
        return x
    from scipy.special import expit, ndtr

    return expit(x) if name == "sigmoid" else x * (expit(x) if name == "silu" else ndtr(x))


def activate_scalar(name: str, slope: float, x: Any, dtype: str) -> Any:
    """Compares rather than taking a maximum, so that a NaN stays one."""
    from tvm import tirx

    def number(value: float) -> Any:
        return tirx.const(value, dtype)

    match name:
        case "relu":
            return tirx.Select(x < number(0), number(0), x)
        case "relu6":
            return tirx.Select(x < number(0), number(0), tirx.Select(x > number(6), number(6), x))
        case "leaky_relu":
            return tirx.Select(x < number(0), x * number(slope), x)
        case "sigmoid" | "silu":
            return (x if name == "silu" else number(1)) / (number(1) + tirx.exp(-x))
        case "gelu":
            erfc = "erfc" if dtype == "float64" else "erfcf"
            return x * number(0.5) * tirx.call_pure_extern(dtype, erfc, x * number(-math.sqrt(0.5)))
    return x
