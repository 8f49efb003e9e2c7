"""The L2-SVM that the thesis puts on its features (section 4.4)."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from .._data.arrays import as_tensor
from .._data.labels import IGNORED, as_labels, without_column
from .._utils.checks import integer, number
from .._utils.interrupts import interruptible


def fit_svm(
    features: Any, labels: Any, C: float | Sequence[float] = (0.1, 0.3, 1, 3, 10), folds: int = 3
) -> nn.Linear:
    """Train scikit-learn's `LinearSVC` with a cross-validated C. Needs the `sklearn` extra.

    Each feature is standardised, and all are divided by the root of their number, so that the same
    values of C suit any width.

    Args:
        features: (N, ...) features, which are flattened.
        labels: (N,) class numbers from 0, each of which occurs at least `folds` times. A sample
            with the label -100 is left out.
        C: One number, or the values to choose from. One value skips the cross-validation.
        folds: The number of stratified folds.

    Returns:
        A linear layer from the features as given to one score for each class, on their device.
        Its attribute `C` is the chosen value.

    Examples:
        >>> x = torch.randn(60, 5)
        >>> fit_svm(x, (x[:, 0] > 0).long())(x).shape
        torch.Size([60, 2])
    """
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import LinearSVC

    class InterruptibleSVC(LinearSVC):
        def fit(self, X: Any, y: Any) -> Any:
            return interruptible(math.inf, super().fit, X, y)

    features = as_tensor("features", features).detach()
    labels = without_column(as_labels("labels", labels)).cpu()
    if labels.shape == features.shape[:1] and not (labelled := labels != IGNORED).all():
        features, labels = features[labelled.to(features.device)], labels[labelled]
    given = C.tolist() if hasattr(C, "tolist") else C
    given = given if isinstance(given, Iterable) else [given]
    values = [number("each of C", value, 1e-300) for value in given]
    if not values:
        raise ValueError("C must hold at least one value.")
    _check(features, labels, integer("folds", folds, 2) if len(values) > 1 else 1)

    x = features.flatten(1).cpu().to(torch.float64, copy=True)
    spread, mean = torch.std_mean(x, 0)
    if not spread.any():
        raise ValueError("features must differ between samples, but all of their rows are equal.")
    # The floor keeps a feature that is almost always zero from being magnified. The median bounds
    # it, or one feature in larger units would drown all others.
    variance = spread.square()
    floor = torch.minimum(0.01 * variance.mean(), 0.1 * variance[spread > 0].median())
    scale = 1 / ((variance + floor) * x.shape[1]).sqrt()
    rows = x.sub_(mean).mul_(scale)
    wide = x.shape[1] > len(x)
    if wide:
        # The rows of the Gram matrix's Cholesky factor have the same dot products, and so the same
        # SVM, with far fewer numbers than the fused features of five scales.
        rows = interruptible(len(x) * x.numel(), _gram_factor, x)

    data = rows.contiguous().numpy(), labels.long().numpy()
    svm = InterruptibleSVC(C=values[0], dual=True, tol=1e-2, max_iter=10_000, random_state=0)
    if len(values) > 1:
        svm = GridSearchCV(svm, {"C": values}, cv=folds).fit(*data).best_estimator_
    else:
        svm.fit(*data)

    weight, bias = torch.from_numpy(svm.coef_), torch.from_numpy(svm.intercept_)
    if wide:
        weight = torch.linalg.solve_triangular(rows, weight, upper=False, left=False) @ x
    if len(weight) == 1:
        weight, bias = torch.cat([-weight, weight]), torch.cat([-bias, bias])
    weight = weight * scale
    dtype = features.dtype if features.is_floating_point() else torch.get_default_dtype()
    layer = nn.Linear(x.shape[1], len(weight), device="meta")
    layer.weight = nn.Parameter(weight.to(features.device, dtype))
    layer.bias = nn.Parameter((bias - weight @ mean).to(features.device, dtype))
    layer.C = svm.C
    return layer


def _gram_factor(x: torch.Tensor) -> torch.Tensor:
    gram = x @ x.T
    gram.diagonal().add_(1e-9)
    return torch.linalg.cholesky(gram)


def _check(features: torch.Tensor, labels: torch.Tensor, least: int) -> None:
    if features.dim() < 2 or features.numel() == 0 or labels.shape != features.shape[:1]:
        raise ValueError(
            f"features must be (N, ...) and labels (N,), got shapes {tuple(features.shape)} and "
            f"{tuple(labels.shape)}."
        )
    if not features.isfinite().all():
        raise ValueError("features must be finite, got NaN or infinity.")
    classes, counts = labels.unique(return_counts=True)
    if len(classes) < 2 or (classes != torch.arange(len(classes), device="cpu")).any():
        raise ValueError(
            f"labels must be 0, 1, ... with at least two classes and none missing, got {classes}."
        )
    if counts.min() < least:
        raise ValueError(
            f"class {int(counts.argmin())} has {int(counts.min())} samples, too few for "
            f"folds={least}. Pass fewer folds, or one value of C."
        )
