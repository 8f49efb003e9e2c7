"""Full float32 arithmetic whatever the user's settings, and transfers that do not wait."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def torch_at_least(major: int, minor: int) -> bool:
    """Whether torch is this release or a later one. A release's nightly builds count as it."""
    return tuple(map(int, torch.__version__.split(".")[:2])) >= (major, minor)


# From 2.9 on, torch has a switch for each library's operators, beside its two older settings.
_SWITCHES: dict[str, list[Any]] = {}
if torch_at_least(2, 9):
    _backends: Any = torch.backends
    _SWITCHES["cuda"] = [_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn]
    _SWITCHES["cpu"] = [_backends.mkldnn.matmul, _backends.mkldnn.conv]
_LOSSY = ("tf32", "bf16")

# All of them are global, so the last thread to leave puts them back.
_lock = threading.Lock()
_inside = 0
_undo = contextlib.ExitStack()


def _turn_tf32_off(device_type: str) -> None:
    own = _SWITCHES.get(device_type, [])
    if own and not any(switch.fp32_precision in _LOSSY for switch in own):
        return
    for switch in itertools.chain(*_SWITCHES.values()):
        _undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    # An older setting raises if it is read while it disagrees with the switches, as torch.compile
    # would. So it changes with them, unless the user has already let the two part.
    with contextlib.suppress(RuntimeError):
        if (level := torch.get_float32_matmul_precision()) != "highest":
            _undo.callback(torch.set_float32_matmul_precision, level)
            torch.set_float32_matmul_precision("highest")
    with contextlib.suppress(RuntimeError):
        if device_type == "cuda" and torch.backends.cudnn.allow_tf32:
            _undo.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
            torch.backends.cudnn.allow_tf32 = False
    for switch in (switch for switch in own if switch.fp32_precision in _LOSSY):
        switch.fp32_precision = "ieee"


@contextlib.contextmanager
def _no_tf32(device_type: str) -> Iterator[None]:
    global _inside
    try:
        with _lock:
            _inside += 1
            _turn_tf32_off(device_type)
        yield
    finally:
        with _lock:
            _inside -= 1
            if not _inside:
                _undo.close()


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turns off autocast and TF32, which cuDNN uses by default and which keeps 11 bits of 24.

    A compiled graph runs after this context has ended, so it follows the user's TF32 setting.
    """
    if device.type == "meta":
        yield
    elif torch.compiler.is_compiling():
        with torch.autocast(device.type, enabled=False):
            yield
    else:
        with torch.autocast(device.type, enabled=False), _no_tf32(device.type):
            yield


def refuse_mps(device: torch.device) -> None:
    """Comes before a kernel, and before float64, for which torch would say to use float32."""
    if device.type == "mps":
        raise ValueError(
            "This call of regdeep_native does not run on Apple's GPU, and got a tensor on mps. Use "
            "the CPU: move the tensors and the model there with .cpu()."
        )


def is_capturing() -> bool:
    """Whether a CUDA graph is recording the current stream."""
    if torch.compiler.is_compiling():
        return False
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without the wait of a copy from the host to a GPU.

    It is for data. Constants go through `_kernels.constant`, which a CUDA graph can capture.
    """
    if not (tensor.is_cpu and device.type == "cuda" and tensor.numel()):
        if tensor.dtype == torch.float64:
            refuse_mps(device)
        return tensor.to(device)
    if torch.compiler.is_compiling():  # before torch 2.11, Inductor has no pinned buffers
        return tensor.to(device)
    if is_capturing():
        raise RuntimeError(
            f"A CUDA graph cannot capture the copy of a CPU tensor of shape {tuple(tensor.shape)} "
            f"to {device}. Move every tensor and array of this call to the GPU before the capture."
        )
    # A buffer of our own, since the caller may write to a pinned `tensor` before it is read.
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)
