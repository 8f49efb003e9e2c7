"""Finds, exchanges and watches the layers of a user's network, and resizes its images."""

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ADAPTIVE_POOLS = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)
POOLS = (nn.AvgPool2d, nn.MaxPool2d, *ADAPTIVE_POOLS)


def check_module(name: str, value: object) -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, got {type(value).__name__}.")


def submodule(argument: str, model: nn.Module, name: str) -> nn.Module:
    """The layer called `name`, or an error that lists the names."""
    layers = dict(model.named_modules(remove_duplicate=False))
    if name not in layers:
        known = ", ".join(repr(n) for n in layers if n)
        raise ValueError(f"{argument} names {name!r}, but the model's layers are {known}.")
    return layers[name]


def last_layer(model: nn.Module, kinds: tuple[type, ...]) -> str | None:
    """The name of the last of these kinds that `model` registers."""
    layers = model.named_modules(remove_duplicate=False)
    return next((name for name, layer in reversed(list(layers)) if isinstance(layer, kinds)), None)


def with_layer(model: nn.Module, name: str, layer: nn.Module) -> nn.Module:
    """A view of `model` with one layer exchanged. `model` itself is not changed."""
    if not name:
        return layer
    child, _, rest = name.partition(".")
    view = copy.copy(model)
    view._modules = {**model._modules, child: with_layer(model.get_submodule(child), rest, layer)}
    return view


def subsample(images: Tensor, size: tuple[int, int]) -> Tensor:
    """(N, C, H, W) images at another size, with antialiasing, in their own dtype."""
    if images.shape[-2:] == size:
        return images
    exact = images if images.dtype == torch.float64 else images.float()
    result = F.interpolate(exact, size, mode="bilinear", antialias=True)
    return (result if images.is_floating_point() else result.round()).to(images.dtype)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[contextlib.ExitStack]:
    """Evaluation mode without gradients. Hooks entered on the stack are removed at the end."""
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for layer in model.modules():
            stack.callback(setattr, layer, "training", layer.training)
        model.eval()
        yield stack
