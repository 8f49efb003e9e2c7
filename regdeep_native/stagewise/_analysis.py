"""The analyses of section 6.4.1."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .._data.arrays import as_tensor, is_array
from .._data.labels import IGNORED, as_labels, without_column
from .._data.rows import Rows
from .._data.scores import as_logits, as_scores
from .._utils.checks import integer, math_dtype, number
from .._utils.devices import full_precision, refuse_mps
from .._utils.layers import (
    MAPS,
    POOLS,
    check_module,
    device_of,
    evaluating,
    in_dtype_of,
    keyword_rows,
    output_tensor,
    submodule,
)

_TILE = 1024
_KEPT = 2**28  # the values of layers' outputs that are held at once


def hsic(features: Any, labels: Any, *, differentiable: bool = True) -> float | Tensor:
    """The dependence of features on labels, from 0 to 1: equation 6.5 with linear kernels.

    It is normalised by the norms of the centred kernel matrices, which are never formed. Features
    or labels that do not vary give 0.

    Args:
        features: (N, ...) values, which are flattened.
        labels: (N,) classes as numbers or names, or (N, columns) soft labels or measurements. A
            sample with the label -100, or with the row of zeros that `soften_labels` gives it, is
            left out.
        differentiable: False gives a float whatever the inputs need.

    Returns:
        A float, or a tensor with no dimensions if an input needs a gradient, as in a loss.

    Examples:
        >>> round(hsic(torch.eye(3).repeat(2, 1), torch.arange(6) % 3), 6)
        1.0
    """
    z, y = as_tensor("features", features), _classes(labels)
    if not differentiable:
        z, y = z.detach(), y.detach()
    if z.dim() == 0 or y.dim() not in (1, 2) or len(z) != len(y) or len(z) < 2:
        raise ValueError(
            f"features and labels must have the same two or more rows, got shapes {tuple(z.shape)} "
            f"and {tuple(y.shape)}."
        )
    if not (labelled := _labelled(y)).all():
        z, y = z[labelled.to(z.device)], y[labelled]
    if y.dim() == 1:
        y = nn.functional.one_hot(y.unique(return_inverse=True)[1])
    refuse_mps(z.device)
    dtype = math_dtype(z.dtype)
    z, y = _centred("features", z.to(dtype)), _centred("labels", y.to(z.device, dtype))
    with full_precision(z.device):
        norms = _squared_kernel_norm(z) * _squared_kernel_norm(y)
        # If either norm is zero, so is the numerator.
        value = (y.T @ z).double().square().sum() * norms.where(norms > 0, 1).rsqrt()
    return value.to(dtype) if value.requires_grad else float(value)


def _classes(labels: Any) -> Tensor:
    """The labels as a tensor. Names of classes become numbers."""
    is_flat = isinstance(labels, Collection) and len(getattr(labels, "shape", [0])) == 1
    if is_flat and all(isinstance(label, str) for label in labels):
        labels = np.unique(np.asarray(labels, str), return_inverse=True)[1]
    labels = as_labels("labels", labels)
    if not (labels.is_floating_point() and labels.frac().nan_to_num().any()):
        return without_column(labels)
    if labels.dim() == 1:
        raise ValueError(
            "labels has fractions, which may be measurements or classes. Pass measurements as a "
            "column, labels[:, None], and classes as whole numbers or names."
        )
    return labels


def _labelled(labels: Tensor) -> Tensor:
    """Which samples have a label."""
    if not labels.isfinite().all():
        raise ValueError("labels must be finite, got NaN or infinity.")
    labelled = labels != IGNORED if labels.dim() == 1 else labels.any(1)
    if labels.dim() == 2:
        # Among rows that are no distributions, such as several labels each, zeros are a value too.
        totals = labels[labelled].sum(1)
        if labels.shape[1] == 1 or not len(totals) or totals.max() > 1.05 * totals.min():
            return torch.ones_like(labelled)
    if labelled.sum() < 2:
        raise ValueError(f"labels must have two or more samples whose label is not {IGNORED}.")
    return labelled


def _centred(name: str, values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ValueError(f"{name} must be finite, got NaN or infinity.")
    # From the first row, so that a constant becomes exactly zero.
    values = (values - values[0]).reshape(len(values), -1)
    values -= values.mean(0)
    largest = torch.linalg.vector_norm(values.detach(), torch.inf)
    return values.div_(largest.clamp_min(torch.finfo(values.dtype).tiny))


def _squared_kernel_norm(z: Tensor) -> Tensor:
    """‖Z Zᵀ‖² = ‖Zᵀ Z‖², summed in tiles of the smaller of the two."""
    tiles = (z if len(z) < z.shape[1] else z.T).split(_TILE)
    terms = [
        (1 if i == j else 2) * (a @ b.T).double().square().sum()
        for i, a in enumerate(tiles)
        for j, b in enumerate(tiles[: i + 1])
    ]
    return torch.stack(terms).sum()


def hsic_by_layer(
    model: nn.Module,
    inputs: Any,
    labels: Any = None,
    layers: Sequence[str] | None = None,
    batch_size: int = 256,
    **kwargs: Any,
) -> dict[str, float]:
    """`hsic` of the outputs of some layers, in evaluation mode, as in figure 6.3a.

    It keeps about 1 GB of outputs at a time, or one layer's if that is more, and goes through the
    inputs again for the other layers.

    Args:
        model: The network.
        inputs: (N, ...) inputs as the model takes them, on any device. Or a dataset or a DataLoader
            of (input, label) pairs, which is read into memory once.
        labels: As in `hsic`, unless `inputs` holds them.
        layers: Names of `model.named_modules()`. By default the pooling and linear layers that give
            a row for each input. Of a tuple or a dict, the logits or the hidden state count.
        batch_size: The inputs in one forward pass.
        kwargs: Passed on to the model. A tensor with N rows is split along with the inputs.

    Returns:
        A dict from each layer's name to its value.
    """
    check_module("model", model)
    batch_size = integer("batch_size", batch_size, 1)
    samples, labels = _samples_and_labels(inputs, labels, batch_size)
    count = samples.count
    if labels.dim() == 0 or not 2 <= count == len(labels):
        raise ValueError(
            f"inputs and labels must have the same two or more rows, got shapes "
            f"{(count, *samples.shape)} and {tuple(labels.shape)}."
        )
    if layers is None:
        chosen = {n: m for n, m in model.named_modules() if _is_shown_by_default(m)}
    else:
        names = [layers] if isinstance(layers, str) else layers
        chosen = {name: submodule("layers", model, name) for name in names}

    def run(names: Iterable[str], rows: slice) -> dict[str, Tensor]:
        batch = in_dtype_of(model, samples.take(torch.arange(*rows.indices(count), device="cpu")))
        device, last = device_of(model, batch), {}

        def keep(name: str, layer: nn.Module, args: Any, output: Any) -> None:
            # A copy, since a later ReLU may work in place.
            last[name] = output_tensor(f"the layer {name!r}", output, MAPS).clone()

        with evaluating(model) as hooks:
            for name in names:
                hooks.enter_context(
                    chosen[name].register_forward_hook(functools.partial(keep, name))
                )
            model(batch.to(device), **keyword_rows(kwargs, count, rows, device))
        return last

    # Two sizes of batch tell a layer with a row for each input from one that has two by chance.
    pair, more = (
        {name: output.shape for name, output in run(chosen, slice(first)).items()}
        for first in (2, 3)
    )
    passes: list[list[str]] = []
    left = 0  # of the values that the last pass may keep
    for name in chosen:
        if (
            name in pair
            and name in more
            and (pair[name][:1], more[name][:1]) == ((2,), (min(3, count),))
        ):
            size = count * pair[name][1:].numel()
            if not passes or size > left:
                passes.append([])
                left = _KEPT
            passes[-1].append(name)
            left -= size
        elif layers is not None:
            fault = "gives no row for each input" if name in pair else "the model does not call"
            raise ValueError(f"layers names {name!r}, which {fault}.")

    result: dict[str, float] = {}
    for names in passes:
        starts = range(0, count, batch_size)
        parts = [run(names, slice(start, start + batch_size)) for start in starts]
        for name in names:
            outputs = torch.cat([part.pop(name) for part in parts])
            result[name] = float(hsic(outputs, labels, differentiable=False))
    return result


def _samples_and_labels(inputs: Any, labels: Any, batch_size: int) -> tuple[Rows, Tensor]:
    if not isinstance(inputs, (Dataset, DataLoader)):
        if labels is None:
            raise TypeError("labels must be given, unless inputs is a dataset or a DataLoader.")
        return Rows("inputs", inputs), _classes(labels)
    if labels is not None:  # a loader may shuffle, and then they would not match
        raise ValueError("labels must not be given with a dataset or a DataLoader, which has them.")
    if isinstance(inputs, Dataset):
        # A loader without a generator draws from the global one.
        inputs = DataLoader(
            inputs, batch_size, generator=torch.Generator(torch.get_default_device())
        )
    batches = list(inputs)
    if not batches or not all(isinstance(b, (tuple, list)) and len(b) > 1 for b in batches):
        raise ValueError("a dataset or a DataLoader as inputs must give (input, label) pairs.")
    x, y = (torch.cat([as_tensor("inputs", batch[i]) for batch in batches]) for i in (0, 1))
    return Rows("inputs", x), _classes(y)


def _is_shown_by_default(layer: nn.Module) -> bool:
    # Conv1D is the linear layer of GPT-2.
    return isinstance(layer, (*POOLS, nn.Linear)) or type(layer).__name__ == "Conv1D"


def agreement(logits: Any, labels: Any, confidence: float = 0.9) -> Tensor:
    """Table 6.1: of the samples that stage i gets confidently right, the share that stage j does.

    Args:
        logits: (stages, N, classes) logits or probabilities, or a list with each stage's output.
        labels: (N,) class numbers. A sample with the label -100 is left out.
        confidence: The least softmax probability of a confident decision.

    Returns:
        (stages, stages). The row of a stage that gets nothing confidently right is NaN.
    """
    each = as_tensor("logits", logits) if is_array(logits) else logits
    stages = [as_scores("each of logits", stage).detach().cpu() for stage in each]
    labels = without_column(as_labels("labels", labels)).cpu()
    confidence = number("confidence", confidence, 0, 1)
    if not stages or any(stage.dim() != 2 or stage.shape[:1] != labels.shape for stage in stages):
        raise ValueError(
            f"logits must be (stages, N, classes) for labels of shape {tuple(labels.shape)}."
        )
    classes = torch.arange(stages[0].shape[1], device="cpu")
    if not (torch.isin(labels, classes) | (labels == IGNORED)).all():
        raise ValueError(
            f"labels must be class numbers from 0 to {len(classes) - 1}, or {IGNORED}."
        )
    if any(stage.isnan().any() for stage in stages):
        raise ValueError("logits must hold no NaN.")
    best = [as_logits(stage, 1).double().softmax(1).max(1) for stage in stages]
    right = torch.stack([(b.indices == labels) & (b.values >= confidence) for b in best]).double()
    return right @ right.T / right.sum(1, keepdim=True)
