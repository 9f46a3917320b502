"""What each of ONNX's operators is in a graph. Importing a file of rules registers them."""

from tunecli.spec.importers.onnx.rules import computing, formulas, moving  # noqa: F401
from tunecli.spec.importers.onnx.rules.base import RULES

__all__ = ["RULES"]
