"""Operators that keep only their inputs, and run their forward pass again in the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _kernels
from .._kernels import LIBRARY, define
from .._utils.checks import same_device


def recomputed(
    name: str,
    tensors: str,
    settings: str,
    *,
    twin: str,
    forward: Callable[..., Tensor],
    backward: Callable[..., Sequence[Tensor | None]],
    fake: Callable[..., Tensor],
    sample_dim: int = 0,
) -> Callable[..., Tensor]:
    """Registers `name` and `name_backward` with autograd and vmap, and returns a way to call it.

    Args:
        name, tensors, settings: The schema. Each tensor has the samples first.
        twin: The function of `reference` that errors point to.
        forward: Checks its arguments, and gives the result.
        backward: From the result's gradient, the arguments, and which tensors' gradients are
            wanted, gives at least those, in any shape, dtype and layout.
        fake: Checks all that needs no values, and gives an empty result.
        sample_dim: Where the result has the samples.
    """
    count, arguments = tensors.count("Tensor"), f"{tensors}, {settings}"
    total = arguments.count(",") + 1

    def empty_gradients(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
        return tuple(
            tensor.new_empty(tensor.shape) if wanted else grad.new_empty(0)
            for tensor, wanted in zip(args, which(args), strict=False)
        )

    def which(args: Sequence[Any]) -> list[bool]:
        asked = args[total] if len(args) > total and args[total] else [True] * count
        return [a and tensor is not None for a, tensor in zip(asked, args[:count], strict=True)]

    def gradients(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
        shape, wanted = fake(*args[:total]).shape, which(args)
        same_device("grad", grad, "the input", args[0])
        if grad.shape != shape or not grad.is_floating_point():
            raise ValueError(f"grad must be floating point, of shape {tuple(shape)}.")
        if grad.numel() == 0:
            return tuple(room.zero_() for room in empty_gradients(grad, *args))
        with torch.autocast(grad.device.type, enabled=False):
            found: Any = backward(grad, *args[:total], wanted)
        return tuple(
            _like(gradient, tensor) if asked else grad.new_empty(0)
            for gradient, tensor, asked in zip(found, args, wanted, strict=False)
        )

    forward_op = define(f"{name}({arguments}) -> Tensor", forward, fake)
    backward_op = define(
        f"{name}_backward(Tensor grad, {arguments}, bool[] wanted=[]) -> "
        f"({', '.join(['Tensor'] * count)})",
        gradients,
        empty_gradients,
    )

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.settings = inputs[count:]

    def differentiate(ctx: Any, grad: Tensor, op: Any = backward_op) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[:count]
        found = op(grad, *ctx.saved_tensors, *ctx.settings, list(wanted))
        kept = (g if asked else None for g, asked in zip(found, wanted, strict=True))
        return *kept, *[None] * len(ctx.settings)

    def refuse_second_derivative(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(
            f"{twin} has no second derivative. regdeep_native.reference.{twin} has derivatives "
            "of every order."
        )

    class TransformableBackward(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda *args: backward_op(*args))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(refuse_second_derivative)
        jvp = staticmethod(refuse_second_derivative)

    class Transformable(torch.autograd.Function):
        """For `torch.func`, which cannot use a registered formula, and for forward mode."""

        generate_vmap_rule = True
        forward = staticmethod(lambda *args: forward_op(*args))
        setup_context = staticmethod(remember)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            return differentiate(ctx, grads[0], TransformableBackward.apply)

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
            raise RuntimeError(
                f"{twin} has no forward-mode derivative. Use reverse mode, or "
                f"regdeep_native.reference.{twin}."
            )

    def direct(ctx: Any, *args: Any) -> Tensor:
        remember(ctx, args, None)
        return forward(*args)

    class Direct(torch.autograd.Function):
        """The registered formula, around a forward pass that does not cross the dispatcher."""

        forward = staticmethod(direct)
        backward = staticmethod(differentiate)

    def vmap_forward(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        size = info.batch_size
        folded = [_fold(args[i], dims[i], size) for i in range(count)]
        return forward_op(*folded, *args[count:]).unflatten(sample_dim, (size, -1)), sample_dim

    def vmap_backward(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        size = info.batch_size
        folded = [_fold(args[i], dims[i], size, 0 if i else sample_dim) for i in range(count + 1)]
        found = backward_op(*folded, *args[count + 1 :])
        return tuple(g.unflatten(0, (size, len(g) // size)) for g in found), (0,) * count

    torch.library.register_autograd(forward_op, differentiate, setup_context=remember, lib=LIBRARY)
    torch.library.register_autograd(backward_op, refuse_second_derivative, lib=LIBRARY)
    torch.library.register_vmap(forward_op, vmap_forward, lib=LIBRARY)
    torch.library.register_vmap(backward_op, vmap_backward, lib=LIBRARY)

    def run(*args: Any) -> Tensor:
        given = args[:count]
        if not _kernels.can_bypass(*given):
            transformed = not torch.compiler.is_compiling() and _kernels.is_transformed()
            return Transformable.apply(*args) if transformed else forward_op(*args)
        if torch.is_grad_enabled():
            for tensor in given:
                if tensor is not None and tensor.requires_grad:
                    return Direct.apply(*args)
        return forward(*args)

    return run


def _like(gradient: Tensor, tensor: Tensor) -> Tensor:
    gradient = gradient.to(tensor.device, tensor.dtype).reshape(tensor.shape)
    # Dimensions of size 1 too must have the strides that the fake kernel gives.
    return gradient.contiguous().view(-1).view(tensor.shape)


def _fold(tensor: Tensor | None, dim: int | None, size: int, at: int = 0) -> Tensor | None:
    """Merges vmap's dimension into the sample dimension, which is number `at`."""
    if tensor is None:
        return None
    if dim is None:
        tensor, dim = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(dim, at).flatten(at, at + 1)
