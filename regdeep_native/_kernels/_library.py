"""The namespace `torch.ops.regdeep_native`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function_unary

LIBRARY = torch.library.Library("regdeep_native", "DEF")
# The Python behind each operator, which a dispatch mode cannot otherwise step into.
IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator for every device, with the fake kernel that gives its shapes."""
    name = LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
    IMPLEMENTATIONS[name] = real
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"regdeep_native::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.regdeep_native, name).default


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward mode is active. No public call tells."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_onnx_export() -> bool:
    """Whether `torch.onnx.export` is tracing, which needs a graph of torch's own operators."""
    return (
        torch.compiler.is_exporting() or torch.jit.is_tracing()
    ) and torch.onnx.is_in_onnx_export()


def can_bypass(*values: Any) -> bool:
    """Whether the dispatcher would only hand `values` to our Python, with nothing watching.

    Its way to C++ and back takes as long as a small kernel on a GPU, so such a call skips it.
    """
    # No public call tells of a dispatch mode or a profiler.
    if (
        torch.compiler.is_compiling()
        or is_transformed()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd._profiler_enabled()
        or torch.jit.is_tracing()
    ):
        return False
    for value in values:
        if type(value) is Tensor:
            if value.is_meta or value.is_neg() or has_torch_function_unary(value):
                return False
        elif value is not None and type(value) not in (int, str):
            return False
    return True
