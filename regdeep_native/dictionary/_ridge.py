"""The linear classifier that ends a network, with its strength chosen by leave-one-out."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._utils import ranks
from .._utils.checks import check_finite, choice, number
from ._layer import Learned
from ._samples import Samples
from ._updates import Statistics, ridge

# From 1e-6 to 1,000, three to a decade.
_STRENGTHS = [10 ** (step / 3) for step in range(-18, 10)]
# Below this strength, the rounding of products in float32 would rival the penalty.
_WEAK = 1e-4


class Ridge(Learned):
    """Linear least squares on one-hot labels: the baseline, and the read-out of any other layer.

    It solves for the weights or for the samples' coefficients, whichever are fewer.

    Args:
        strength: The L2 penalty, as a share of the features' mean variance. "auto" takes the one
            with the least leave-one-out error, of 28 from 1e-6 to 1,000. Prefer that unless there
            are many more samples than features.

    Attributes:
        atoms: (classes, values in a row), the weights.
        bias: (classes,).
        objective: For "auto", (2,): the chosen strength, and its mean squared leave-one-out error.

    Example:
        >>> Ridge().fit(torch.eye(3), [0, 1, 2]).scores(torch.eye(3)).argmax(1)
        tensor([0, 1, 2])
    """

    bias: Tensor
    _supervised = _distributed = True

    def __init__(self, strength: float | str = 0.01) -> None:
        super().__init__(1, 1, "bias")
        if isinstance(strength, str):
            choice("strength", strength, ("auto",))
        self.strength = (
            strength if isinstance(strength, str) else number("strength", strength, 1e-9)
        )

    def extra_repr(self) -> str:
        return f"strength={self.strength!r}"

    def scores(self, x: Any) -> Tensor:
        """(rows, classes), as `encode` gives too.

        Args:
            x: (rows, ...) samples, as `fit` takes them.
        """
        return self.encode(x)

    def _leading_sizes(self, atoms: Tensor) -> dict[str, int]:
        return {"bias": len(atoms)}

    def _coder(self, atoms: Tensor, warns: bool = True) -> Any:
        def scores(x: Tensor) -> Tensor:
            check_finite("x", x)
            return F.linear(x, atoms, self.bias.to(atoms))

        return scores

    def _learn(self, samples: Samples) -> dict[str, Tensor]:
        weak = isinstance(self.strength, str) or self.strength < _WEAK
        data = _Centred(samples, torch.float64 if weak else samples.dtype)
        solve = _dual if samples.count < samples.width and samples.group is None else _primal
        weight, objective = solve(data, self.strength)
        bias = data.shares.double() - data.centre.double() @ weight
        return {
            "atoms": weight.T.to(samples.dtype),
            "bias": bias.to(samples.dtype),
            "objective": objective,
        }


class _Centred:
    """Chunks of rows and one-hot labels, without their means."""

    def __init__(self, samples: Samples, dtype: torch.dtype) -> None:
        sums = samples.zeros(samples.width + samples.classes)
        for index, x in samples.chunks():
            sums += torch.cat([x, samples.targets(index)], 1).sum(0, dtype=torch.float64)
        means = (ranks.total(samples.group, sums)[0] / samples.count).to(dtype)
        self.centre, self.shares = means.split([samples.width, samples.classes])
        self.samples = samples

    def __iter__(self) -> Any:
        for index, x in self.samples.chunks():
            yield index, x - self.centre, self.samples.targets(index) - self.shares


def _primal(data: _Centred, strength: float | str) -> tuple[Tensor, Tensor]:
    samples = data.samples
    sums = Statistics(samples, samples.width, samples.classes)
    for _, x, targets in data:
        sums.add_dense(x, targets)
    gram, cross, _ = sums.means()
    if not isinstance(strength, str):
        return ridge(gram, cross, strength), samples.zeros(0)
    values, vectors = torch.linalg.eigh(gram)
    inverses = 1 / (values.relu() + _pulls(gram.diagonal().mean())[:, None])
    cross, errors = vectors.T @ cross, samples.zeros(len(_STRENGTHS))
    for _, x, targets in data:
        along = x @ vectors
        # A sample's own share in its fit. Without the sample, its miss grows by 1 / (1 − share).
        shares = (1 + inverses @ along.square().T) / samples.count
        for place, (inverse, share) in enumerate(zip(inverses, shares, strict=True)):
            misses = targets - along @ (inverse[:, None] * cross)
            errors[place] += (misses / (1 - share).clamp_min(1e-12)[:, None]).square().sum()
    best, objective = _least(ranks.total(samples.group, errors)[0] / samples.count)
    return vectors @ (inverses[best, :, None] * cross), objective


def _dual(data: _Centred, strength: float | str) -> tuple[Tensor, Tensor]:
    samples, count = data.samples, data.samples.count
    kernel, targets = (
        samples.zeros(count, count),
        samples.targets(samples.index).double() - data.shares,
    )
    for rows, x, _ in data:
        for columns, other, _ in data:
            own, theirs = (slice(int(i[0]), int(i[-1]) + 1) for i in (rows, columns))
            kernel[own, theirs] = block = x @ other.T
            kernel[theirs, own] = block.T
            if own == theirs:
                break
    if not isinstance(strength, str):
        coefficients = ridge(kernel, targets, strength * count / samples.width)
        objective = samples.zeros(0)
    else:
        # The bias is not penalised, as if the constant direction had an infinite eigenvalue.
        pulls, trace = _pulls(kernel.trace() / samples.width), kernel.trace().clamp_min(1e-100)
        values, vectors = torch.linalg.eigh(kernel + 2 * trace / count)
        values, vectors = values[:-1].relu(), vectors[:, :-1]
        inverses, along = 1 / (values + pulls[:, None]), vectors.T @ targets
        diagonals = (inverses @ vectors.square().T).clamp_min(1e-300)
        tried = (vectors @ (inverse[:, None] * along) for inverse in inverses)
        errors = [(c / d[:, None]).square().sum() for c, d in zip(tried, diagonals, strict=True)]
        best, objective = _least(torch.stack(errors) / count)
        coefficients = vectors @ (inverses[best, :, None] * along)
    weight = samples.zeros(samples.width, samples.classes)
    for index, x, _ in data:
        weight += x.double().T @ coefficients[int(index[0]) : int(index[-1]) + 1]
    return weight, objective


def _pulls(variance: Tensor) -> Tensor:
    return variance.clamp_min(1e-100) * torch.tensor(
        _STRENGTHS, dtype=torch.float64, device=variance.device
    )


def _least(errors: Tensor) -> tuple[int, Tensor]:
    best = int(errors.argmin())
    return best, torch.stack([errors.new_full((), _STRENGTHS[best]), errors[best]])
