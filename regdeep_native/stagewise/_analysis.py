"""The analyses of section 6.4.1."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.checks import as_tensor, integer, math_dtype, number
from .._utils.devices import full_precision
from .._utils.layers import POOLS, evaluating, submodule

_TILE = 1024


def hsic(features: Any, labels: Any) -> float:
    """The dependence of features on labels, from 0 to 1: equation 6.5 with linear kernels.

    It is normalised by the norms of the centred kernel matrices, which are never formed. Features
    or labels that do not vary give 0.

    Args:
        features: (N, ...) values, which are flattened.
        labels: (N,) classes, or (N, classes) soft labels.

    Example:
        >>> round(hsic(torch.eye(3).repeat(2, 1), torch.arange(6) % 3), 6)
        1.0
    """
    z, y = as_tensor("features", features).detach(), as_tensor("labels", labels).detach()
    if z.dim() == 0 or y.dim() not in (1, 2) or len(z) != len(y) or len(z) < 2:
        raise ValueError(
            f"features and labels must have the same two or more rows, got shapes {tuple(z.shape)} "
            f"and {tuple(y.shape)}."
        )
    if y.dim() == 1:
        y = nn.functional.one_hot(y.unique(return_inverse=True)[1])
    dtype = math_dtype(z.dtype)
    z, y = _centred("features", z.to(dtype)), _centred("labels", y.to(z.device, dtype))
    with full_precision(z.device):
        norms = _kernel_norm(z) * _kernel_norm(y)
        return float((y.T @ z).double().square().sum()) / norms if norms else 0.0


def _centred(name: str, values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ValueError(f"{name} must be finite, got NaN or infinity.")
    # From the first row, so that a constant becomes exactly zero.
    values = (values - values[0]).reshape(len(values), -1)
    values -= values.mean(0)
    return values.div_(torch.linalg.vector_norm(values, torch.inf).clamp_min(1e-30))


def _kernel_norm(z: Tensor) -> float:
    """‖Z Zᵀ‖ = ‖Zᵀ Z‖, summed in tiles of the smaller of the two."""
    tiles = (z if len(z) < z.shape[1] else z.T).split(_TILE)
    total = sum(
        (1 if i == j else 2) * (a @ b.T).double().square().sum()
        for i, a in enumerate(tiles)
        for j, b in enumerate(tiles[: i + 1])
    )
    return float(total) ** 0.5


def hsic_by_layer(
    model: nn.Module,
    inputs: Any,
    labels: Any,
    layers: Sequence[str] | None = None,
    batch_size: int = 256,
) -> dict[str, float]:
    """`hsic` of the outputs of some layers, in evaluation mode, as in figure 6.3a.

    Args:
        model: The network.
        inputs: (N, ...) inputs as the model takes them, on any device.
        labels: As in `hsic`.
        layers: Names of `model.named_modules()`. By default the pooling and linear layers.
        batch_size: The inputs in one forward pass.

    Returns:
        A dict from each layer's name to its value.
    """
    inputs, batch_size = as_tensor("inputs", inputs), integer("batch_size", batch_size, 1)
    if layers is None:
        layers = [n for n, m in model.named_modules() if isinstance(m, (*POOLS, nn.Linear))]
    chosen = {
        name: submodule("layers", model, name)
        for name in ([layers] if isinstance(layers, str) else layers)
    }
    outputs: dict[str, list[Tensor]] = {name: [] for name in chosen}
    last: dict[str, Tensor] = {}

    def keep(name: str, layer: nn.Module, args: Any, output: Tensor) -> None:
        last[name] = output.clone()  # a later ReLU may work in place

    with evaluating(model) as hooks:
        for name, layer in chosen.items():
            hooks.enter_context(layer.register_forward_hook(functools.partial(keep, name)))
        for batch in inputs.split(batch_size):
            model(batch.to(next(model.parameters(), batch).device))
            for name, parts in outputs.items():
                if name not in last:
                    raise ValueError(f"layers names {name!r}, which the model does not call.")
                parts.append(last.pop(name))
    return {name: hsic(torch.cat(outputs.pop(name)), labels) for name in chosen}


def agreement(logits: Any, labels: Any, confidence: float = 0.9) -> Tensor:
    """Table 6.1: of the samples that stage i gets confidently right, the share that stage j does.

    Args:
        logits: (stages, N, classes), or a list with each stage's (N, classes).
        labels: (N,) class numbers.
        confidence: The least softmax probability of a confident decision.

    Returns:
        (stages, stages). The row of a stage that gets nothing confidently right is NaN.
    """
    stages = [as_tensor("logits", stage).detach().cpu() for stage in logits]
    labels, confidence = as_tensor("labels", labels).cpu(), number("confidence", confidence, 0, 1)
    if not stages or any(stage.dim() != 2 or stage.shape[:1] != labels.shape for stage in stages):
        raise ValueError(
            f"logits must be (stages, N, classes) for labels of shape {tuple(labels.shape)}."
        )
    best = [stage.double().softmax(1).max(1) for stage in stages]
    right = torch.stack([(b.indices == labels) & (b.values >= confidence) for b in best]).double()
    return right @ right.T / right.sum(1, keepdim=True)
