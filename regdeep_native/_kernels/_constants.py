"""Puts values that the host has computed on a GPU, in a way that a CUDA graph can replay.

A graph records a copy from the host as a pointer, to a buffer that is gone by the replay. It
records a kernel's parameters by value, so constants travel as parameters. Nothing is cached: a
constant belongs to the stream and the memory pool of its call, and may differ in every call.
"""

import numpy as np
import torch
from torch import Tensor

from .. import _C
from .._utils.devices import is_capturing, refuse_mps, send
from . import _backend
from ._library import Operator, is_transformed

_CONSTANT = Operator("_constant(Tensor values, Device device) -> Tensor")


def constant(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """`values` on `device`, with no wait. Use it for whatever follows from a call's settings.

    A graph that captures the call replays these very values. A user's data goes through `send`,
    which refuses to be captured. On the CPU the result shares its memory with `values`.
    """
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values)
    if not (values.is_cpu and device.type == "cuda"):
        refuse_mps(device)
        return values.to(device)
    if values.requires_grad or torch.compiler.is_compiling() or is_transformed():
        return send(values, device)
    return _CONSTANT(values, device)


@_CONSTANT.register_fake
def _empty(values: Tensor, device: torch.device) -> Tensor:
    return torch.empty(values.shape, dtype=values.dtype, device=device)


@_CONSTANT.register_kernel
def _write(values: Tensor, device: torch.device) -> Tensor:
    if values.nbytes > _C.constant_bytes and not is_capturing():
        return send(values, device)  # one copy, in place of several launches
    values, result = values.resolve_conj().resolve_neg().contiguous(), _empty(values, device)
    _C.write_constant(
        _backend.select(device),
        input=values.data_ptr(),
        output=result.data_ptr(),
        bytes=values.nbytes,
    )
    return result
