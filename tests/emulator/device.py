"""The test device. Its tensors report `cuda`, live in host memory, and go to the emulated kernels.

It shows the Python that only a GPU reaches: branches on the device, transfers, waits and TF32.
There are two GPUs, `torch.set_default_device("cuda")` works, and `capturing` refuses what a
CUDA graph would. It has no streams or cuBLAS, and `torch.compile` changes nothing.
"""

import contextlib
import functools
import os
import sys
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import Tensor

import regdeep_native
from regdeep_native import _C
from regdeep_native._kernels import _backend, _faults

from . import library as emulator
from .graphs import Graph, refuse_in_capture, unseen
from .modes import (
    COUNTS,
    GPUS,
    HOST,
    Arguments,
    Operators,
    Place,
    gpu_named,
    gpu_of,
    mark,
    transfer,
    wait,
)

# A rehearsal of the GPU check has no sources beside it, and names a build of them.
AVAILABLE = sys.platform == "linux" and (
    (emulator.ROOT / "csrc").exists() or "REGDEEP_EMULATOR" in os.environ
)
_Base, _Generator = torch._C.TensorBase, torch.Generator
_Lazy = torch.nn.parameter.UninitializedTensorMixin
_KERNELS = [
    *("bilateral_forward", "bilateral_backward", "gibbs_chain", "gibbs_draw", "split_weights"),
    *("train_rbm", "divergence", "conv_up", "conv_down", "sparse_code", "correlate"),
    *("check_range", "write_constant"),
    *("update_by_gram", "update_by_entries", "multiply_entries"),
    *("joint_forward", "joint_backward", "lattice_build", "lattice_link", "mesh_splat"),
    *("mesh_blur", "mesh_slice", "mesh_backward", "refuses_sample", "field_step"),
    *("scale_rows", "subtract_codes", "sum_codes", "descend_atoms", "sweep_atoms"),
]


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(tensor, gpu, blocking):
        if gpu != HOST and tensor.dtype == torch.float64 and not Place.has_float64:
            raise TypeError("MPS has no float64.")
        with unseen():
            if tensor.numel():
                COUNTS["launches"] += 1
                if HOST in (gpu, gpu_of(tensor)):
                    transfer(blocking)
            copy = mark(tensor.clone(), gpu)
            if Graph.capturing:
                Graph.capturing.add(torch.clone, [tensor], {}, copy)
        return copy

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.source = gpu_of(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        return _Transfer.apply(grad, ctx.source, True), None, None


def _parse_to(*args, plain=torch._C._nn._parse_to, **kwargs):
    with torch._C.DisableTorchFunction():
        device, *rest = plain(*args, **kwargs)
    return args[0].device if args and isinstance(args[0], Tensor) else device, *rest


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = _parse_to(*args, **kwargs)
    if device is not None and device.type != "meta":
        if gpu_named(device) != gpu_of(tensor):
            if dtype is not None and not Place.has_float64 and gpu_of(tensor) == HOST:
                tensor = _Base.to(tensor, dtype)
            tensor = _Transfer.apply(tensor, gpu_named(device), not non_blocking)
        device = None if not tensor.is_meta else device
    return _Base.to(tensor, device, dtype, copy=copy, memory_format=layout)


def _cuda(tensor, device=None, non_blocking=False):
    return tensor.to(torch.device("cuda", _index(device)), None, non_blocking)


def _index(device):
    return Place.current if device is None else gpu_named(device)


def _numpy(tensor, force=False):
    if gpu_of(tensor) != HOST and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy.")
    return _Base.numpy(tensor.cpu(), force=force)


def _pin_memory(tensor):
    refuse_in_capture("A new pinned buffer")
    return tensor.clone()


def _deepcopy(tensor, memo, plain=Tensor.__deepcopy__):
    with unseen():
        return mark(plain(tensor, memo), gpu_of(tensor))


def _property(name, on_each_gpu):
    plain = getattr(_Base, name).__get__

    def get(tensor):
        with torch._C.DisableTorchFunction():
            return plain(tensor) if (gpu := gpu_of(tensor)) == HOST else on_each_gpu[gpu]

    return property(get)


_TENSOR = {
    "device": _property("device", [torch.device("cuda", gpu) for gpu in range(GPUS)]),
    "is_cuda": _property("is_cuda", [True] * GPUS),
    "is_cpu": _property("is_cpu", [False] * GPUS),
    "get_device": gpu_of,
    "to": _to,
    "cpu": lambda tensor: tensor.to("cpu"),
    "cuda": _cuda,
    "numpy": _numpy,
    "tolist": lambda tensor: _Base.tolist(tensor.detach().cpu()),
    "pin_memory": _pin_memory,
    "__deepcopy__": _deepcopy,
}


class _AnyGenerator(type(_Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _Generator)


class _CudaGenerator(_Generator):
    device = None


class Generator(_Generator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        if gpu_named(device) == HOST:
            return _Generator()
        generator = _CudaGenerator()
        generator.device = torch.device("cuda", gpu_named(device))
        return generator


class Event:
    def __init__(self, enable_timing=False):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def synchronize(self):
        wait("Event.synchronize")

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)


def _saved_location(storage):
    return f"cuda:{storage.gpu}" if hasattr(storage, "gpu") else None


def _restored(storage, location):
    if not location.startswith("cuda"):
        return None
    storage.gpu = gpu_named(location)
    return storage


def _group_by_device(lists, with_indices, plain=torch._C._group_tensors_by_device_and_dtype):
    """torch's optimizers sort their tensors with this, in C++, where the marks are not seen."""
    groups = {}
    for (device, dtype), (_, indices) in plain(lists, True).items():
        for index in indices:
            place = device if gpu_of(lists[0][index]) == HOST else lists[0][index].device
            groups.setdefault((place, dtype), []).append(index)
    return {
        key: ([[each[i] for i in own if each] for each in lists], own if with_indices else [])
        for key, own in groups.items()
    }


def _guarded(kernel):
    """A GPU would fault on a pointer to another device, and so would the CPU."""

    def call(backend, **fields):
        nested = fields["mesh"]._asdict() if "mesh" in fields else {}
        for name, value in (fields | nested).items():
            assert not isinstance(value, Tensor) or gpu_of(value) == backend.device, name
        if Graph.capturing:
            Graph.capturing.kept.append(fields)
        with Place.set(backend.device, False):
            return kernel(backend, **fields)

    return call


@contextlib.contextmanager
def emulated_gpu(schedule="in order", library=None, multiprocessors=132, major=9, driver=12080):
    """Yields a function that gives the launches and the waits so far."""
    if not AVAILABLE:
        pytest.skip("the emulator needs Linux and the kernels' sources")
    library = emulator.load(library)
    library.emulator_schedule(emulator.SCHEDULES.index(schedule))
    library.emulator_driver(driver)
    properties = SimpleNamespace(multi_processor_count=multiprocessors, major=major)
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: GPUS,
        "current_device": lambda: Place.current,
        "set_device": lambda device: setattr(Place, "current", _index(device)),
        "device": lambda device: mock.patch.object(Place, "current", _index(device)),
        # Draws without a generator come from the CPU's.
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "get_device_name": lambda device=None: "the CUDA emulator",
        "get_device_capability": lambda device=None: (major, 0),
        "get_device_properties": lambda device=None: properties,
        "is_current_stream_capturing": lambda: bool(Graph.capturing),
        "synchronize": lambda device=None: wait("synchronize"),
        "Event": Event,
    }
    kernels = {name: _guarded(getattr(_C, name)) for name in _KERNELS}
    kernels["optimizer_step"] = functools.partial(_C.optimizer_step, device_of=gpu_of)
    kernels["cuda_table"] = library.emulator_table()
    kernels |= {"cuda_runtime": 12080, "cuda_note": "the host"}
    locations = [(0, _saved_location, _restored), *torch.serialization._package_registry]
    with contextlib.ExitStack() as stack:
        for target, values in [
            (Graph, {"library": library}),
            (Place, {"current": 0}),
            (Tensor, _TENSOR),
            (_Lazy, {"_allowed_methods": [*_Lazy._allowed_methods, _to]}),
            (torch, {"Generator": Generator, "compile": lambda function, **_: function}),
            # F.interpolate would otherwise take a GPU's tensors through Python that no mode sees.
            (torch, {"are_deterministic_algorithms_enabled": lambda: False}),
            (torch.cuda, cuda),
            # A torch that was built for CUDA would ask the real driver.
            (torch.accelerator, {"current_accelerator": lambda check_available=False: None}),
            (torch._C._nn, {"_parse_to": _parse_to}),
            (torch._C, {"_cuda_getCurrentRawStream": lambda index: 0}),
            (torch._C, {"_group_tensors_by_device_and_dtype": _group_by_device}),
            (torch.serialization, {"_package_registry": locations}),
            (_C, kernels),
            (_faults, {"_words": np.zeros(1, np.int32), "_faults": {}, "_devices": set()}),
        ]:
            stack.enter_context(mock.patch.multiple(target, create=True, **values))
        _backend.gpu.cache_clear()
        stack.callback(_backend.gpu.cache_clear)
        with Arguments(), Operators():
            yield lambda: (COUNTS["launches"] + library.emulator_launches(), COUNTS["waits"])
            regdeep_native.synchronize()


@contextlib.contextmanager
def emulated_mps():
    """The test device as Apple's GPU, which runs none of our kernels and has no float64."""
    mps = {
        "device": _property("device", [torch.device("mps", 0)]),
        "is_cuda": _property("is_cuda", [False]),
        "is_mps": _property("is_mps", [True]),
    }
    with (
        emulated_gpu(),
        mock.patch.multiple(Tensor, create=True, **mps),
        mock.patch.object(torch.cuda, "is_available", lambda: False),
        mock.patch.object(Place, "has_float64", False),
    ):
        yield


def capturing(*generators):
    """Yields a graph to replay, and raises at what a CUDA graph cannot capture.

    `generators` count as registered with the graph. As on a GPU, make the call once beforehand.
    Unlike a GPU, the capture also does the work. Only the latest graph can be replayed.
    """
    return Graph(generators)
