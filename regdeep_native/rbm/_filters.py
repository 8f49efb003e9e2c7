"""The filter bank of an Eigen-RBM, and the choice of its size."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._args.gibbs import check_generator
from .._data.arrays import as_tensor
from .._data.labels import label_array
from .._data.rows import CHUNK, Rows
from .._utils.checks import check_finite, integer, math_dtype
from .._utils.devices import full_precision, refuse_mps
from .._utils.patches import windows
from ._base import TrainingState
from ._models import EigenRBM

# Up to this many values in a row, the covariance matrix is formed.
_DIRECT_WIDTH = 2048
_MOST_PASSES = 50


def eigen_filters(data: Any, n_filters: int, *, patch: int | None = None) -> Tensor:
    """The leading eigenvectors of the data's covariance, as orthonormal rows.

    The data is read a chunk at a time. Rows of more than 2,048 values take subspace iteration,
    until no eigenvalue moves by a part in 10⁵ or for 50 passes, and form no covariance matrix.

    Args:
        data: Rows of any shape: a tensor or an array, dense or sparse.
        n_filters: ρ, at most the number of rows and of values in a row.
        patch: A side k, to take the rows from every k × k patch of (N, C, H, W) images.

    Returns:
        (n_filters, values in a row), or (n_filters, C, k, k) with `patch`.

    Examples:
        >>> eigen_filters(torch.rand(100, 3, 8, 8), 5).shape
        torch.Size([5, 192])
    """
    rows = Rows("data", data).filled()
    shape: tuple[int, ...] = (math.prod(rows.shape),)
    count = rows.count
    if patch is not None:
        if len(rows.shape) != 3:
            raise ValueError(f"with patch, data must be (N, C, H, W), got rows of {rows.shape}.")
        patch = integer("patch", patch, 1, min(rows.shape[1:]))
        shape = (rows.shape[0], patch, patch)
        count *= (rows.shape[1] - patch + 1) * (rows.shape[2] - patch + 1)
    width, first = math.prod(shape), rows.head(1)
    n_filters = integer("n_filters", n_filters, 1, min(count, width))
    dtype = math_dtype(first.dtype)

    def chunks() -> Iterator[Tensor]:
        for chunk in rows.chunks(max(1, 4 * CHUNK // (width * (count // rows.count)))):
            if patch is not None:
                chunk = windows(chunk, patch)
            yield chunk.reshape(-1, width).to(dtype)

    refuse_mps(first.device)
    mean = first.new_zeros(width, dtype=torch.float64)
    for chunk in chunks():
        mean += chunk.sum(0, dtype=torch.float64) / count
    check_finite("data", mean)

    def scatter(vectors: Tensor | None) -> Tensor:
        """The scatter matrix, or its product with `vectors`."""
        total = mean.new_zeros((width, width if vectors is None else vectors.shape[1]))
        for chunk in chunks():
            centred = chunk - mean.to(dtype)
            total += centred.T @ (centred if vectors is None else centred @ vectors.to(dtype))
        return total

    with full_precision(mean.device):
        if width <= _DIRECT_WIDTH:
            vectors = torch.linalg.eigh(scatter(None))[1]
        else:
            vectors = _iterate(scatter, mean, n_filters)
    filters = vectors[:, -n_filters:].flip(1).T
    signs = filters.gather(1, filters.abs().argmax(1, keepdim=True)).sign()
    return (filters * signs).to(dtype).contiguous().view(n_filters, *shape)


def _iterate(scatter: Callable[[Tensor], Tensor], mean: Tensor, count: int) -> Tensor:
    """Ritz vectors in rising order, from a subspace about twice as large as `count`."""
    size = (len(mean), min(len(mean), 2 * count + 10))
    image = torch.randn(size, generator=torch.Generator().manual_seed(0), device="cpu").to(mean)
    last = mean.new_zeros(count)
    for _ in range(_MOST_PASSES):
        basis = torch.linalg.qr(image)[0]
        image = scatter(basis)
        values, vectors = torch.linalg.eigh(basis.T @ image)
        if ((values[-count:] - last).abs() <= 1e-5 * last + 1e-7 * last[-1]).all():
            break
        last = values[-count:]
    return basis @ vectors


def nearest_neighbor_error(
    train: Tensor, train_labels: Tensor, test: Tensor, test_labels: Tensor
) -> float:
    """The share of `test` rows whose nearest `train` row has another label.

    Args:
        train, test: (rows, ...) features, which are flattened.
        train_labels, test_labels: (rows,), a label for each.
    """
    train = as_tensor("train", train).detach().flatten(1)
    refuse_mps(train.device)
    train = train.double()
    test = as_tensor("test", test).detach().flatten(1).to(train)
    if not (len(train) and len(test)):
        raise ValueError("train and test must each have one or more rows.")
    known = label_array("train_labels", train_labels, len(train))
    wanted = label_array("test_labels", test_labels, len(test))
    if (known.dtype.kind == "U") != (wanted.dtype.kind == "U"):
        raise TypeError("train_labels and test_labels must both be numbers, or both be text.")
    if train.shape[1] != test.shape[1]:
        raise ValueError(f"train has rows of {train.shape[1]} values, and test of {test.shape[1]}.")
    check_finite("train", train)
    check_finite("test", test)
    centre = train.mean(0)  # or the distances of values far from 0 would cancel
    train, test = train - centre, test - centre
    norms = train.square().sum(1)
    parts = test.split(max(1, 4 * CHUNK // len(train)))
    nearest = torch.cat([norms.addmm(part, train.T, alpha=-2).argmin(1) for part in parts])
    return float((known[nearest.cpu().numpy()] != wanted).mean())


def aic(n_filters: int, error: float, n: int) -> float:
    """Akaike's criterion as in eq. 3.8,  2ρ + n ln(error).  Lower is better.

    Args:
        n_filters: ρ, the size of the filter bank.
        error: The error rate, from 0 to 1. No errors count as half of one.
        n: The number of rows that it was measured on.
    """
    return 2 * n_filters + n * math.log(max(error, 0.5 / n))


class Selection(NamedTuple):
    """What `select_filters` found.

    Attributes:
        n_filters: The candidate with the lowest AIC.
        model: Its trained `EigenRBM`.
        aic: A dict from each candidate to its AIC.
        error: A dict from each candidate to its validation error rate.
    """

    n_filters: int
    model: EigenRBM
    aic: dict[int, float]
    error: dict[int, float]


def _new_model(bank: Tensor, n_hidden: int, visible: str, generator: Any) -> EigenRBM:
    """An `EigenRBM` on the bank's device, whose first weights come from `generator` if given."""
    check_generator(generator)
    model = EigenRBM(bank, n_hidden, visible, device="meta").to_empty(device=bank.device)
    model.filters.copy_(bank)
    model.state = TrainingState().to(bank.device)
    model.reset_parameters(generator)
    return model


def select_filters(
    train: Any,
    train_labels: Any,
    validation: Any,
    validation_labels: Any,
    candidates: Sequence[int],
    n_hidden: int,
    visible: str = "bernoulli",
    **fit: Any,
) -> Selection:
    """Choose the number of filters ρ of an `EigenRBM` on validation data.

    The criterion is `aic`, from the error of the nearest neighbour on the model's features.

    Args:
        train, validation: (rows, ...) data, as `EigenRBM.fit` takes an array.
        train_labels, validation_labels: (rows,), a label for each.
        candidates: The values of ρ to try.
        n_hidden, visible: As in `EigenRBM`.
        fit: Arguments of `EigenRBM.fit`.

    Returns:
        A `Selection`.
    """
    sizes = sorted({integer("candidates", size, 1) for size in candidates})
    if not sizes:
        raise ValueError("candidates must hold at least one number of filters.")
    validation = Rows("validation", validation)
    bank, models, errors = eigen_filters(train, sizes[-1]), {}, {}
    for size in sizes:
        model = _new_model(bank[:size], n_hidden, visible, fit.get("generator"))
        models[size] = model.fit(train, **fit)
        with torch.no_grad():
            errors[size] = nearest_neighbor_error(
                model(train), train_labels, model(validation), validation_labels
            )
    scores = {size: aic(size, error, len(validation_labels)) for size, error in errors.items()}
    best = min(sizes, key=scores.__getitem__)
    return Selection(best, models[best], scores, errors)
