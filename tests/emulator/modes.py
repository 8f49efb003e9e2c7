"""What torch's operators do with the test device's tensors, which are CPU tensors with a mark.

The mark is on the storage, so views, `.data` and parameters all keep it.
"""

import contextlib
import functools
from collections import Counter

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from regdeep_native._kernels._library import IMPLEMENTATIONS

# "launches" and "waits" of torch's operators. An operator counts as one launch, which is its least.
COUNTS = Counter()
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "set_"}
_NO_LAUNCH |= {"new_empty_strided", "_unsafe_view", "_local_scalar_dense", "resize_"}
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}
_WAITS |= {"unique_dim", "repeat_interleave", "_linalg_eigh", "_linalg_svd", "_linalg_check_errors"}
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


def is_marked(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.layout is torch.strided and not _functorch.is_functorch_wrapped_tensor(tensor):
            return "on_gpu" in tensor.untyped_storage().__dict__
        return "on_gpu" in _storage(tensor).__dict__


def mark(tensor):
    with torch._C.DisableTorchFunction():
        if not tensor.is_meta:
            _storage(tensor).on_gpu = True
    return tensor


def tensors_in(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(*value)


class Place:
    """Where the call in progress makes its tensors."""

    on_gpu = False  # for an operator without inputs
    named = False  # whether a `device` argument said so, which then overrides the inputs

    @classmethod
    @contextlib.contextmanager
    def set(cls, on_gpu, named):
        before, cls.on_gpu, cls.named = (cls.on_gpu, cls.named), on_gpu, named
        try:
            yield
        finally:
            cls.on_gpu, cls.named = before


class Arguments(TorchFunctionMode):
    """Takes `device="cuda"` and `pin_memory` out of a call, before a CPU build refuses them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        device = kwargs.get("device")
        if device is None:
            on_gpu = any(map(is_marked, tensors_in(*args, *kwargs.values())))
        elif func is torch.as_tensor:
            return func(*args, **{**kwargs, "device": None}).to(device)
        elif on_gpu := torch.device(device).type == "cuda":
            kwargs["device"] = "cpu"
            COUNTS["waits"] += func is torch.tensor
        generator = kwargs.get("generator")
        if generator is not None and (generator.device.type == "cuda") != on_gpu:
            raise RuntimeError(f"Expected another device for a generator on {generator.device}")
        with Place.set(on_gpu, device is not None):
            return func(*args, **kwargs)


class Operators(TorchDispatchMode):
    """Marks results, refuses a mixture of devices, counts, and rounds as TF32 does."""

    @classmethod
    def _should_skip_dynamo(cls):  # nothing is compiled here, and importing it takes seconds
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "regdeep_native":  # its Python runs on the test device too
            with torch._C._EnableTorchFunction(), Arguments(), self:
                return IMPLEMENTATIONS[func.overloadpacket.__name__](*args, **kwargs)
        if _is_composite(func):  # it comes whole from below autograd
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        name, inputs = _name(func), list(tensors_in(*args, *kwargs.values()))
        marked = [is_marked(tensor) for tensor in inputs]
        fresh = not inputs or name == "lift_fresh"
        on_gpu = Place.on_gpu if fresh or Place.named else any(marked)
        if any(marked) and not all(marked):
            _check_mixture(func, name, args, inputs, marked)
        if not on_gpu:
            return func(*args, **kwargs)

        masks = name in _INDEXING and any(t.dtype == torch.bool for t in tensors_in(args[1]))
        COUNTS["waits"] += name in _WAITS or masks
        if name in _FACTORS and _uses_tf32(name):
            args = [_tf32(a) if i in _FACTORS[name] else a for i, a in enumerate(args)]
        if name == "mm" and len(args) == 3:
            assert args[0].dtype == args[1].dtype == torch.bfloat16 and args[2] == torch.float32
            result = torch.mm(args[0].float(), args[1].float(), **kwargs)
        else:
            result = func(*args, **kwargs)
        outputs = list(tensors_in(result))
        if not func.is_view and name not in _NO_LAUNCH:
            COUNTS["launches"] += not outputs or any(output.numel() for output in outputs)
        for output in outputs:
            if fresh or not any(output is tensor for tensor in inputs):
                mark(output)
        return result


@functools.cache
def _name(func):
    return func.overloadpacket.__name__


@functools.cache
def _is_composite(func):
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return func.namespace == "aten" and has(_COMPOSITE) and not has("CPU")


def _check_mixture(func, name, args, inputs, marked):
    if name == "copy_":
        COUNTS["waits"] += not args[2:3] or not args[2]
        return
    # A scalar on the host may be read, and so may indices, which are copied with a wait.
    indices = list(tensors_in(args[1])) if name in _INDEXING and marked[0] else []
    COUNTS["waits"] += not all(map(is_marked, indices))
    for place, (tensor, on_gpu) in enumerate(zip(inputs, marked, strict=True)):
        scalar = tensor.dim() == 0 and not (place == 0 and name.endswith("_"))
        if not (on_gpu or scalar or name == "set_" or any(tensor is i for i in indices)):
            raise RuntimeError(
                f"Expected all tensors to be on the same device in {func}, but found at least two "
                "devices, cuda:0 and cpu!"
            )


def _uses_tf32(name):
    backends = torch.backends
    if torch.__version__ < "2.9":
        return (backends.cudnn if name == "convolution" else backends.cuda.matmul).allow_tf32
    switch = backends.cudnn.conv if name == "convolution" else backends.cuda.matmul
    return switch.fp32_precision == "tf32"


def _tf32(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.resolve_neg().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
