"""The namespace `torch.ops.regdeep_native`, and the one way to register an operator in it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import has_torch_function_unary

from .._utils.checks import same_device

Function = TypeVar("Function", bound=Callable[..., Any])
Keeping = Callable[..., Sequence[Tensor]] | None

LIBRARY = torch.library.Library("regdeep_native", "DEF")
# The Python behind each operator, which a dispatch mode cannot otherwise step into.
IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}


class Operator:
    """An operator for every device. Call it with all of its arguments, by position.

    Args:
        schema: As `torch.library` reads it.
        tags: Such as `torch.Tag.cudagraph_unsafe`, for a kernel that waits for the GPU.
        public_name: The function of `ops` that errors name, if the operator has another name.
    """

    def __init__(
        self, schema: str, *, tags: Sequence[torch.Tag] = (), public_name: str | None = None
    ) -> None:
        self.name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        self.overload = getattr(torch.ops.regdeep_native, self.name).default
        self._tags, self._public_name = tags, public_name or self.name
        # An operator has no public way to list its arguments.
        self._types = [str(argument.type) for argument in self.overload._schema.arguments]
        self._tensors = [place for place, kind in enumerate(self._types) if "Tensor" in kind]
        self._transformable: Callable[..., Any] = self.overload

    def __call__(self, *args: Any) -> Any:
        tensors = [args[place] for place in self._tensors]
        if not can_bypass(*tensors):
            return self.dispatch(*args)
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return self._with_autograd(*args)
        return self._kernel(*args)

    def dispatch(self, *args: Any) -> Any:
        """Calls the operator through torch's dispatcher, as a backward pass must.

        A gradient can be batched, or be zeros without storage, in ways that only it resolves.
        """
        if not torch.compiler.is_compiling() and is_transformed():
            return self._transformable(*args)
        return self.overload(*args)

    def register_fake(self, fake: Function) -> Function:
        """`fake` checks all that needs no values, and returns empty results."""
        self._fake = fake
        torch.library.register_fake(self.overload, fake, lib=LIBRARY)
        return fake

    def register_kernel(self, kernel: Function) -> Function:
        """`kernel` checks its arguments, since `torch.ops` reaches it directly, and computes."""
        self._kernel = IMPLEMENTATIONS[self.name] = kernel
        self._with_autograd: Callable[..., Any] = torch.no_grad()(kernel)
        LIBRARY.impl(self.name, self._with_autograd, "CompositeExplicitAutograd")
        return kernel

    def register_vmap(self, rule: Function) -> Function:
        """`rule` is as in `torch.library.register_vmap`."""
        torch.library.register_vmap(self.overload, rule, lib=LIBRARY)
        return rule

    def register_autograd(
        self,
        backward: Callable[..., Any],
        setup_context: Callable[..., None],
        keeping: Keeping = None,
    ) -> None:
        """As `torch.library.register_autograd`, and for `torch.func` too. It follows the kernel.

        `keeping` stands in for the kernel in a plain eager call. It returns the result and then any
        tensors that spare the backward pass work, which `setup_context` gets after the result.
        """
        kernel, overload, name = self._kernel, self.overload, self._public_name
        torch.library.register_autograd(
            overload, backward, setup_context=setup_context, lib=LIBRARY
        )

        def forward(ctx: Any, *args: Any) -> Any:
            # Checkpointing matches saved tensors by their order, and one of its two runs may go
            # through the dispatcher, which keeps none.
            results = keeping(*args) if keeping and not _has_saved_hooks() else (kernel(*args),)
            setup_context(ctx, args, *results)
            return results[0]

        def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
            raise RuntimeError(
                f"{name} has no forward-mode derivative. Use reverse mode, or "
                f"regdeep_native.reference.{name}."
            )

        def function(**methods: Callable[..., Any]) -> Callable[..., Any]:
            members = {key: staticmethod(method) for key, method in methods.items()}
            base = (torch.autograd.Function,)
            kind: Any = type(self.name, base, {"generate_vmap_rule": True, **members})
            return kind.apply

        self._with_autograd = function(forward=forward, backward=backward)
        # torch.func cannot use a registered formula. It needs a separate `setup_context`, which
        # makes `apply` several times slower, so the plain call above does without one.
        self._transformable = function(
            forward=lambda *args: overload(*args),
            setup_context=setup_context,
            backward=backward,
            jvp=jvp,
        )

    def refuse_second_derivative(self) -> None:
        """Makes it an error to differentiate this operator, which computes a gradient."""
        name = self._public_name

        def refuse(ctx: Any, *grads: Tensor) -> NoReturn:
            raise RuntimeError(
                f"{name} has no second derivative. regdeep_native.reference.{name} has "
                "derivatives of every order."
            )

        self.register_autograd(refuse, lambda ctx, inputs, output: None)

    def register_backward(
        self,
        schema: str,
        kernel: Callable[..., Sequence[Tensor | None]],
        sample_dim: int = 0,
        keeping: Keeping = None,
    ) -> None:
        """Adds autograd and vmap, by a second operator that needs only this one's inputs.

        This operator must have one result, and take its tensors first, each with the samples in
        dimension 0.

        Args:
            schema: Takes `Tensor grad`, this operator's arguments and `bool[] wanted`, and returns
                a gradient for each tensor. An empty `wanted` asks for all of them.
            kernel: Returns at least the wanted gradients, in any shape, dtype and layout.
            sample_dim: Where this operator's result has the samples.
            keeping: As in `register_autograd`. The schema and `kernel` then end in optional
                arguments for what it keeps.
        """
        count, total = len(self._tensors), len(self._types)
        backward = Operator(schema, tags=self._tags, public_name=self._public_name)

        def wanted_in(args: Sequence[Any]) -> list[bool]:
            asked = args[total] if len(args) > total and args[total] else [True] * count
            return [a and tensor is not None for a, tensor in zip(asked, args[:count], strict=True)]

        @backward.register_fake
        def empty_gradients(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
            return tuple(
                tensor.new_empty(tensor.shape) if wanted else grad.new_empty(0)
                for tensor, wanted in zip(args, wanted_in(args), strict=False)
            )

        @backward.register_kernel
        def gradients(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
            shape, wanted = self._fake(*args[:total]).shape, wanted_in(args)
            same_device("grad", grad, "the input", args[0])
            if grad.shape != shape or not grad.is_floating_point():
                raise ValueError(f"grad must be floating point, of shape {tuple(shape)}.")
            if grad.numel() == 0:
                return tuple(empty.zero_() for empty in empty_gradients(grad, *args))
            with torch.autocast(grad.device.type, enabled=False):
                found: Any = kernel(grad, *args[:total], wanted, *args[total + 1 :])
            return tuple(
                _like(gradient, tensor) if asked else grad.new_empty(0)
                for gradient, tensor, asked in zip(found, args, wanted, strict=False)
            )

        def keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor, *spared: Tensor) -> None:
            ctx.save_for_backward(*inputs[:count], *spared)
            ctx.settings = inputs[count:]

        def differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            wanted = list(ctx.needs_input_grad[:count])
            saved = ctx.saved_tensors
            found = backward.dispatch(grad, *saved[:count], *ctx.settings, wanted, *saved[count:])
            kept = (g if asked else None for g, asked in zip(found, wanted, strict=True))
            return *kept, *[None] * len(ctx.settings)

        self.register_autograd(differentiate, keep_inputs, keeping)
        backward.refuse_second_derivative()

        @self.register_vmap
        def batched(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
            size = info.batch_size
            folded = [fold_batch(args[i], dims[i], size) for i in range(count)]
            result = self.overload(*folded, *args[count:])
            return result.unflatten(sample_dim, (size, -1)), sample_dim

        @backward.register_vmap
        def batched_gradients(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
            size = info.batch_size
            grad = fold_batch(args[0], dims[0], size, sample_dim)
            folded = [fold_batch(args[i], dims[i], size) for i in range(1, count + 1)]
            found = backward.overload(grad, *folded, *args[count + 1 : total + 2])
            return tuple(g.unflatten(0, (size, len(g) // size)) for g in found), (0,) * count


def _has_saved_hooks() -> bool:
    """Whether saved tensors go through hooks. torch tells only by refusing to turn them off."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


def _like(gradient: Tensor, tensor: Tensor) -> Tensor:
    gradient = gradient.to(tensor.device, tensor.dtype).reshape(tensor.shape)
    # Dimensions of size 1 too must have the strides that the fake kernel gives.
    return gradient.contiguous().view(-1).view(tensor.shape)


def fold_batch(tensor: Tensor | None, dim: int | None, size: int, at: int = 0) -> Tensor | None:
    """Merges vmap's dimension into the sample dimension, which is number `at`."""
    if tensor is None:
        return None
    if dim is None:
        tensor, dim = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(dim, at).flatten(at, at + 1)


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
        if type(value) is Tensor or type(value) is nn.Parameter:
            if value.is_meta or value.is_neg() or has_torch_function_unary(value):
                return False
        elif value is not None and type(value) not in (int, str):
            return False
    return True
