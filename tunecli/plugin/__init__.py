"""All that a plugin needs. The built-in operators and templates are made of the same classes."""

from tunecli.core.machine import Cpu, Gpu
from tunecli.core.space import Config, Space
from tunecli.core.tensors import Signature, Tensor
from tunecli.ops.base import KeyProblem, Op
from tunecli.ops.fields import Dtype, Layout, Size, Sizes
from tunecli.templates.base import Program, Template
from tunecli.templates.generic import Scheduled

__all__ = [
    "Config",
    "Cpu",
    "Dtype",
    "Gpu",
    "KeyProblem",
    "Layout",
    "Op",
    "Program",
    "Scheduled",
    "Signature",
    "Size",
    "Sizes",
    "Space",
    "Template",
    "Tensor",
]
