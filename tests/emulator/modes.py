"""What torch's operators do with the test device's tensors, which are CPU tensors with a mark.

The mark is the number of a GPU. It is on the storage, so views, `.data` and parameters keep it.
"""

import contextlib
import functools
from collections import Counter

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

from regdeep_native._kernels._library import IMPLEMENTATIONS
from regdeep_native._utils.devices import torch_at_least

from .graphs import Graph, refuse_in_capture

# "launches" and "waits" of torch's operators. An operator counts as one launch, which is its least.
COUNTS = Counter()
WAITING = set()  # those of our operators that have waited
HOST, GPUS = -1, 2
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "set_"}
_NO_LAUNCH |= {"new_empty_strided", "_unsafe_view", "_local_scalar_dense", "resize_"}
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}
_WAITS |= {"unique_dim", "repeat_interleave", "_linalg_eigh", "_linalg_svd", "_linalg_check_errors"}
_WAITS |= {"unique_consecutive", "linalg_eig", "linalg_lstsq", "linalg_pinv"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The arguments that TF32 rounds.
_FACTORS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "addmm_": (1, 2), "convolution": (0, 1)}


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if tensor.layout == torch.strided:
        return tensor.untyped_storage()
    with torch._C._DisableTorchDispatch():
        return (tensor._values() if tensor.is_sparse else tensor.values()).untyped_storage()


def gpu_of(tensor):
    """The number of the tensor's GPU, or HOST."""
    with torch._C.DisableTorchFunction():
        if tensor.layout is torch.strided and not _functorch.is_functorch_wrapped_tensor(tensor):
            return tensor.untyped_storage().__dict__.get("gpu", HOST)
        return _storage(tensor).__dict__.get("gpu", HOST)


def mark(tensor, gpu):
    with torch._C.DisableTorchFunction():
        if gpu != HOST and not tensor.is_meta:
            _storage(tensor).gpu = gpu
    return tensor


def gpu_named(device):
    """The number of the GPU that a `device` argument means, or HOST."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type not in ("cuda", "mps"):
        return HOST
    if device.index is not None and device.index >= GPUS:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return Place.current if device.index is None else device.index


def tensors_in(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(*value)


class Place:
    """Where the call in progress makes its tensors."""

    has_float64 = True
    current = 0  # the GPU that "cuda" means
    gpu = HOST  # for an operator without inputs
    named = False  # whether a `device` argument said so, which then overrides the inputs

    @classmethod
    @contextlib.contextmanager
    def set(cls, gpu, named):
        before, cls.gpu, cls.named = (cls.gpu, cls.named), gpu, named
        try:
            yield
        finally:
            cls.gpu, cls.named = before


def wait(cause):
    refuse_in_capture(f"A wait for the GPU, in {cause},")
    COUNTS["waits"] += 1


def transfer(blocking):
    """A copy between the host and a GPU. A graph would keep a pointer to the host's side."""
    refuse_in_capture("A copy between the host and a GPU")
    COUNTS["waits"] += blocking


class Arguments(TorchFunctionMode):
    """Takes `device="cuda"` and `pin_memory` out of a call, before a CPU build refuses them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.pop("pin_memory", False):
            refuse_in_capture("A new pinned buffer")
        device = kwargs.get("device")
        # torch's mode for the default device lies below this one, and would come too late.
        if device is None and _device.CURRENT_DEVICE and func in _device._device_constructors():
            device = kwargs["device"] = _device.CURRENT_DEVICE
        if device is None:
            gpu = max(map(gpu_of, tensors_in(*args, *kwargs.values())), default=HOST)
        elif func is torch.as_tensor or func is torch.asarray:
            return func(*args, **{**kwargs, "device": "cpu"}).to(device)
        elif (gpu := gpu_named(device)) != HOST:
            kwargs["device"] = "cpu"
        if gpu != HOST and _copies_from_python(func, args):
            transfer(blocking=True)
        if (generator := kwargs.get("generator")) is not None:
            _check_generator(generator, gpu)
        if gpu != HOST and func is torch.nn.functional.one_hot:
            func = _one_hot
        with Place.set(gpu, device is not None):
            return func(*args, **kwargs)


def _one_hot(labels, num_classes=-1):
    """A GPU does not wait to check the labels, as the CPU's code would."""
    classes = int(labels.max()) + 1 if num_classes == -1 else num_classes
    return labels.new_zeros(*labels.shape, classes).scatter_(-1, labels[..., None], 1)


def _copies_from_python(func, args):
    if func is torch.tensor or func is Tensor.new_tensor:
        data = args[func is not torch.tensor]
        return not isinstance(data, (list, tuple)) or len(data) > 0
    if getattr(func, "__name__", "") in ("__getitem__", "__setitem__"):
        index = args[1] if isinstance(args[1], tuple) else args[1:2]
        return any(isinstance(part, (list, range, np.ndarray)) for part in index)
    return False


def _check_generator(generator, gpu):
    if (generator.device.type == "cuda") != (gpu != HOST):
        wanted = "cpu" if gpu == HOST else "cuda"
        raise RuntimeError(
            f"Expected a '{wanted}' device type for generator but found '{generator.device.type}'"
        )
    if gpu != HOST and Graph.capturing and generator not in Graph.capturing.generators:
        refuse_in_capture("A draw from a generator without register_generator_state")


class Operators(TorchDispatchMode):
    """Marks results, refuses a mixture of devices, counts, and rounds as TF32 does."""

    @classmethod
    def _should_skip_dynamo(cls):  # nothing is compiled here, and importing it takes seconds
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "regdeep_native":  # its Python runs on the test device too
            waits = COUNTS["waits"]
            with torch._C._EnableTorchFunction(), Arguments(), self:
                result = IMPLEMENTATIONS[func.overloadpacket.__name__](*args, **kwargs)
            if COUNTS["waits"] > waits:
                WAITING.add(func)
            return result
        if _is_composite(func):  # it comes whole from below autograd
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        name, inputs = _name(func), list(tensors_in(*args, *kwargs.values()))
        places = [gpu_of(tensor) for tensor in inputs]
        fresh = not inputs or name == "lift_fresh"
        gpu = Place.gpu if fresh or Place.named else max(places)
        if len(set(places)) > 1:
            _check_mixture(func, name, args, inputs, places)
        if gpu == HOST:
            if Graph.capturing and torch.Tag.nondeterministic_seeded in func.tags:
                refuse_in_capture("A draw on the host, which every replay would repeat,")
            return func(*args, **kwargs)

        masks = name in _INDEXING and any(t.dtype == torch.bool for t in tensors_in(args[1]))
        if masks or (name in _WAITS and kwargs.get("output_size") is None):
            wait(name)
        compute = func
        if name in _FACTORS:
            compute = functools.partial(_product, func, _uses_tf32(name))
        result = compute(*args, **kwargs)
        outputs = list(tensors_in(result))
        if not Place.has_float64 and any(output.dtype == torch.float64 for output in outputs):
            raise TypeError(f"{name}: MPS has no float64.")
        if launches := not func.is_view and name not in _NO_LAUNCH:
            COUNTS["launches"] += not outputs or any(output.numel() for output in outputs)
        # Each result of a foreach operator is on the device of its own input.
        each = name.startswith("_foreach")
        for number, output in enumerate(outputs):
            if fresh or not any(output is tensor for tensor in inputs):
                mark(output, places[number] if each else gpu)
        if graph := Graph.capturing:
            graph.kept += outputs
            if launches and torch.Tag.inplace_view not in func.tags:
                graph.add(compute, args, kwargs, result)
        return result


def _product(func, in_tf32, *args, **kwargs):
    name = _name(func)
    if in_tf32:
        args = [_tf32(a) if i in _FACTORS[name] else a for i, a in enumerate(args)]
    if name == "mm" and len(args) == 3:
        assert args[0].dtype == args[1].dtype == torch.bfloat16 and args[2] == torch.float32
        return torch.mm(args[0].float(), args[1].float(), **kwargs)
    return func(*args, **kwargs)


@functools.cache
def _name(func):
    return func.overloadpacket.__name__


@functools.cache
def _is_composite(func):
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return func.namespace == "aten" and has(_COMPOSITE) and not has("CPU")


def _check_mixture(func, name, args, inputs, places):
    if name == "copy_":
        if HOST in places:
            transfer(blocking=not args[2:3] or not args[2])
        return
    if name.startswith("_foreach"):  # it takes the lists' members one by one if it must
        lists = [arg for arg in args if isinstance(arg, (list, tuple))]
        shared = [arg for arg in args if isinstance(arg, Tensor)]
        for members in zip(*lists, strict=True):
            own = list(tensors_in(*members, *shared))
            if len(set(where := [gpu_of(tensor) for tensor in own])) > 1:
                _check_mixture(func, name.removeprefix("_foreach_"), own, own, where)
        return
    # A scalar on the host may be read, and so may indices, which are copied with a wait.
    indices = list(tensors_in(args[1])) if name in _INDEXING and places[0] != HOST else []
    if HOST in map(gpu_of, indices):
        transfer(blocking=True)
    for number, (tensor, place) in enumerate(zip(inputs, places, strict=True)):
        scalar = tensor.dim() == 0 and not (number == 0 and name.endswith("_"))
        readable = place == HOST and (scalar or any(tensor is index for index in indices))
        if not (place == max(places) or readable or name == "set_"):
            other = "cpu" if place == HOST else f"cuda:{place}"
            raise RuntimeError(
                f"Expected all tensors to be on the same device in {func}, but found at least two "
                f"devices, cuda:{max(places)} and {other}!"
            )


def _uses_tf32(name):
    backends = torch.backends
    if not torch_at_least(2, 9):
        return (backends.cudnn if name == "convolution" else backends.cuda.matmul).allow_tf32
    switch = backends.cudnn.conv if name == "convolution" else backends.cuda.matmul
    return switch.fp32_precision == "tf32"


def _tf32(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.resolve_neg().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
