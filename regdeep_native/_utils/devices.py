"""Full float32 arithmetic whatever the user's settings, and transfers that do not wait."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# For each type of device: torch's switches that trade float32's digits for speed, and the values at
# which they do. torch 2.9 replaced the flags by names, and refuses a mixture of the two.
_SWITCHES: dict[str, list[Any]] = {"cuda": [torch.backends.cuda.matmul, torch.backends.cudnn]}
_SETTING, _LOSSY, _EXACT = "allow_tf32", list[Any]([True]), list[Any]([False])[0]
if torch.__version__ >= "2.9":
    _backends: Any = torch.backends
    _SWITCHES = {
        "cuda": [_backends.cuda.matmul, _backends.cudnn.conv],
        "cpu": [_backends.mkldnn.matmul, _backends.mkldnn.conv],
    }
    _SETTING, _LOSSY, _EXACT = "fp32_precision", ["tf32", "bf16"], "ieee"

# The switches are global, so the last thread to leave puts them back.
_lock = threading.Lock()
_inside = 0
_changed: list[tuple[Any, Any]] = []


@contextlib.contextmanager
def _no_tf32(device_type: str) -> Iterator[None]:
    global _inside
    try:
        with _lock:
            _inside += 1
            for switch in _SWITCHES.get(device_type, ()):
                if (value := getattr(switch, _SETTING)) in _LOSSY:
                    _changed.append((switch, value))
                    setattr(switch, _SETTING, _EXACT)
        yield
    finally:
        with _lock:
            _inside -= 1
            while _changed and not _inside:
                switch, value = _changed.pop()
                setattr(switch, _SETTING, value)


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


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without the wait of a copy from the host to a GPU."""
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    # A buffer of our own, since the caller may write to a pinned `tensor` before it is read.
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)
