"""Reads what comes with each sample: its label and its weight."""

from typing import Any

import numpy as np
from torch import Tensor

from .._utils.devices import refuse_mps
from .arrays import as_tensor, refuse_missing

# The label that `cross_entropy` and `transformers` leave out.
IGNORED = -100


def as_labels(name: str, labels: Any) -> Tensor:
    """Class numbers in int64, or floating-point values as they are. One number is one label."""
    labels = as_tensor(name, np.asarray(labels) if isinstance(labels, (int, float)) else labels)
    return labels if labels.is_floating_point() else labels.long()


def without_column(labels: Any) -> Any:
    """(N, 1) values, as a data frame of one column gives them, become (N,)."""
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def label_array(name: str, labels: Any, count: int) -> np.ndarray:
    """(count,) labels of one type, such as numbers, text or dates. A missing one is refused."""
    if isinstance(labels, Tensor):
        labels = as_tensor(name, labels).detach().cpu()
        labels = labels.double() if labels.is_floating_point() else labels
    if hasattr(labels, "isna"):
        refuse_missing(name, ~np.asarray(labels.isna()))
    if isinstance(labels, np.ma.MaskedArray):
        refuse_missing(name, ~np.ma.getmaskarray(labels))
    values = np.asarray(labels, object if isinstance(labels, (list, tuple)) else None)
    values = _one_for_each(name, values, count)
    if values.dtype.kind not in "OT":
        refuse_missing(name, values == values)
        return values
    items = values.tolist()
    refuse_missing(name, np.array([item is not None and item == item for item in items], bool))
    values = np.array(items)
    if values.dtype == object or len({isinstance(item, str) for item in items}) > 1:
        kinds = ", ".join(sorted({type(item).__name__ for item in items}))
        raise TypeError(f"{name} must be all numbers or all text, got {kinds}.")
    return values


def as_weights(sample_weight: Any, count: int) -> Tensor:
    """(count,) float64, on the device that they come on. Their values are not checked."""
    weights = as_tensor("sample_weight", sample_weight).detach()
    refuse_mps(weights.device)
    return _one_for_each("sample_weight", weights, count).double()


def _one_for_each(name: str, values: Any, count: int) -> Any:
    if (column := without_column(values)).shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), got {tuple(values.shape)}.")
    return column
