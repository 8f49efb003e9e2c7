"""The operators `bilateral` and `bilateral_backward`: shapes, autograd and vmap."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _kernels
from .._args.bilateral import Call, check_shapes
from .._kernels import LIBRARY, define
from .._utils.checks import same_device


def _forward(*args: Any) -> Tensor:
    return _kernels.bilateral_forward(Call._make(args))


def _fake_forward(*args: Any) -> Tensor:
    call = Call(*args)
    check_shapes(call)
    return _kernels.empty_scales(call.x, len(call.scales))


def _backward(grad: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Call(*args)
    same_device("grad", grad, "x", call.x)
    if grad.shape != (len(call.scales), *call.x.shape) or not grad.is_floating_point():
        raise ValueError(
            f"grad must be floating point, of shape {(len(call.scales), *call.x.shape)}."
        )
    return _kernels.bilateral_backward(grad, call)


def _fake_backward(grad: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _kernels.empty_gradients(Call(*args))


_ARGUMENTS = (
    "Tensor x, Tensor? guide, Tensor? sigmas, int[] scales, int[] radius, float[] fixed, "
    "str window, str distance, str border"
)
_FORWARD = define(f"bilateral({_ARGUMENTS}) -> Tensor", _forward, _fake_forward)
_BACKWARD = define(
    f"bilateral_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    # Only the inputs are kept. The backward pass runs the iterations again.
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _differentiate(ctx: Any, grad: Tensor, backward: Any = _BACKWARD) -> tuple[Tensor | None, ...]:
    gradients = backward(grad, *ctx.saved_tensors, *ctx.settings)
    wanted = (
        g if needed else None for g, needed in zip(gradients, ctx.needs_input_grad, strict=False)
    )
    return *wanted, *[None] * len(ctx.settings)


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> NoReturn:
    raise RuntimeError(
        "The bilateral filter has no second derivative. regdeep_native.reference.bilateral_filter "
        "has derivatives of every order."
    )


class _TransformableBackward(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda *args: _BACKWARD(*args))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(_refuse_second_derivative)
    jvp = staticmethod(_refuse_second_derivative)


class _Transformable(torch.autograd.Function):
    """For `torch.func`, which cannot use a registered formula, and forward mode, which skips it."""

    generate_vmap_rule = True
    forward = staticmethod(lambda *args: _FORWARD(*args))
    setup_context = staticmethod(_remember)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, grads[0], _TransformableBackward.apply)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise RuntimeError(
            "The bilateral filter has no forward-mode derivative. Use reverse mode, or "
            "regdeep_native.reference.bilateral_filter."
        )


class _Direct(torch.autograd.Function):
    """The registered formula, around a forward pass that does not cross the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        _remember(ctx, args, None)
        return _forward(*args)

    backward = staticmethod(_differentiate)


def run(call: Call) -> Tensor:
    x, guide, sigmas = call.x, call.guide, call.sigmas
    if not _kernels.can_bypass(x, guide, sigmas):
        transformed = not torch.compiler.is_compiling() and _kernels.is_transformed()
        return _Transformable.apply(*call) if transformed else _FORWARD(*call)
    if torch.is_grad_enabled() and (
        x.requires_grad
        or (guide is not None and guide.requires_grad)
        or (sigmas is not None and sigmas.requires_grad)
    ):
        return _Direct.apply(*call)
    return _kernels.bilateral_forward(call)


def _fold(tensor: Tensor | None, dim: int | None, size: int, at: int = 0) -> Tensor | None:
    """Merges vmap's dimension into the sample dimension, which is number `at`."""
    if tensor is None:
        return None
    if dim is None:
        tensor, dim = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(dim, at).flatten(at, at + 1)


def _vmap_forward(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
    size = info.batch_size
    folded = [_fold(args[i], dims[i], size) for i in range(3)]
    return _FORWARD(*folded, *args[3:]).unflatten(1, (size, -1)), 1


def _vmap_backward(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    size = info.batch_size
    folded = [_fold(args[i], dims[i], size, at=int(i == 0)) for i in range(4)]
    gradients = _BACKWARD(*folded, *args[4:])
    return tuple(g.unflatten(0, (size, len(g) // size)) for g in gradients), (0, 0, 0)


torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_remember, lib=LIBRARY)
torch.library.register_autograd(_BACKWARD, _refuse_second_derivative, lib=LIBRARY)
torch.library.register_vmap(_FORWARD, _vmap_forward, lib=LIBRARY)
torch.library.register_vmap(_BACKWARD, _vmap_backward, lib=LIBRARY)
