"""The keys `activation` and `residual`, which are short ways to write the usual epilogues."""

from typing import Annotated, Any, Literal, get_args

from tunecli.ops.fields import choice
from tunecli.ops.formula import Formula, X

_Name = Literal["none", "relu", "relu6", "leaky_relu", "sigmoid", "silu", "gelu"]
Activation = Annotated[_Name, choice(_Name, swish="silu", leakyrelu="leaky_relu")]

DEFAULT_SLOPE = 0.01
RESIDUAL = Formula.name("residual")


def formula_of(activation: str, negative_slope: float, residual: bool) -> Formula:
    total = X + RESIDUAL if residual else X
    if activation == "leaky_relu":
        return Formula.call(activation, total, negative_slope)
    return total if activation == "none" else Formula.call(activation, total)


def after_sum(epilogue: Formula) -> Formula | None:
    """The rest of the epilogue, if it starts by adding the residual or has none."""
    if "residual" not in epilogue.names:
        return epilogue
    rest = epilogue.replaced(X + RESIDUAL, Formula.name("sum"))
    return rest.substitute({"sum": X}) if rest.names == ("sum",) else None


def keys_of(epilogue: Formula) -> dict[str, Any] | None:
    """The arguments of `formula_of` that give this epilogue, if any do."""
    slope = epilogue.args[1].value if epilogue.kind == "leaky_relu" else DEFAULT_SLOPE
    if slope is None or abs(slope) == float("inf"):
        return None
    keys: dict[str, Any] = {
        "activation": epilogue.kind if epilogue.kind in get_args(_Name) else "none",
        "negative_slope": slope,
        "residual": "residual" in epilogue.names,
    }
    return keys if formula_of(**keys) == epilogue else None
