"""Layers that end a network with a score for each class."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._kernels import Coder
from .._utils.checks import check_finite, integer, number
from ._classwise import allot
from ._layer import Learned, Sparsity
from ._samples import Samples
from ._unsupervised import k_svd
from ._updates import Statistics, ridge


class LCKSVD(Sparsity, Learned):
    """Label-consistent K-SVD (Jiang, Lin and Davis, 2011), which learns a classifier too.

        variant 1 (eq. 11):  ‖x − zD‖² + mu ‖t − zM‖²
        variant 2 (eq. 15):  ‖x − zD‖² + mu (‖t − zM‖² + ‖h − zW‖²)

    t is the one-hot label, and h is 1 at the atoms of the sample's class. Training is K-SVD on the
    joined rows, from a K-SVD of each class. A new row is coded on D alone, and its scores are zM.
    It has the attributes of `MOD` too.

    Args:
        n_atoms, sparsity, alpha, positive, iterations: As in `MOD`. Each class needs an atom.
        variant: 1 or 2, as above.
        mu: The weight of the labels.
        refit: Whether to fit M again at the end, on codes found without labels.

    Attributes:
        classifier: M, (n_atoms, classes).

    Example:
        >>> x, labels = torch.rand(60, 8), torch.arange(60) % 3
        >>> LCKSVD(9, 2).fit(x, labels, progress=False).scores(x).shape
        torch.Size([60, 3])
    """

    classifier: Tensor
    _supervised = _distributed = True

    def __init__(
        self,
        n_atoms: int,
        sparsity: int | None = None,
        *,
        alpha: float | None = None,
        positive: bool = False,
        variant: int = 2,
        mu: float = 0.3,
        refit: bool = True,
        iterations: int = 10,
    ) -> None:
        super().__init__(n_atoms, iterations, "classifier")
        self._choose(sparsity, alpha, positive)
        self.variant, self.mu = integer("variant", variant, 1, 2), number("mu", mu, 1e-12)
        self.refit = bool(refit)

    def scores(self, x: Any) -> Tensor:
        """(rows, classes). The highest score is the predicted class.

        Args:
            x: (rows, ...) samples, as `fit` takes them.
        """
        coder = self._coder(self._atoms())
        return self._map(x, lambda rows: coder(rows) @ self.classifier.to(rows))

    def _learn(self, samples: Samples) -> dict[str, Tensor]:
        owners, starts = allot(samples, self.n_atoms), []
        for c in range(samples.classes):
            part = samples.of_class(c)
            first = part.draw(int((owners == c).sum()))
            starts.append(k_svd(part, first, min(5, self.iterations), self._coder, self.alpha)[0])
        atoms = torch.cat(starts)

        joined = torch.eye(samples.classes).to(atoms)
        if self.variant == 2:
            joined = torch.cat([joined, joined[:, owners]], 1)
        joined *= self.mu**0.5
        stacked = samples.joined_with(joined)
        start = torch.cat([atoms, self._read_out(samples, self._coder(atoms)) @ joined], 1)
        rows, costs = k_svd(stacked, F.normalize(start), self.iterations, self._coder, self.alpha)

        atoms, scores = (
            rows[:, : samples.width],
            rows[:, samples.width : samples.width + samples.classes],
        )
        lengths = atoms.norm(dim=1, keepdim=True)
        lengths = torch.where(lengths > 1e-6, lengths, torch.inf)
        atoms, classifier = atoms / lengths, scores / lengths / self.mu**0.5
        if self.refit:
            classifier = self._read_out(samples, self._coder(atoms))
        return {"atoms": atoms, "classifier": classifier, "objective": costs}

    def _read_out(self, samples: Samples, coder: Coder) -> Tensor:
        sums = Statistics(samples, self.n_atoms, samples.classes)
        for index, x in samples.chunks(self.n_atoms):
            sums.add(coder(x), samples.targets(index))
        return ridge(*sums.means()[:2], 1e-2).to(samples.dtype)


class Ridge(Learned):
    """Linear least squares on one-hot labels: the baseline, and the read-out of any other layer.

    Args:
        strength: The L2 penalty, as a share of the features' mean variance.

    Attributes:
        atoms: (classes, values in a row), the weights.
        bias: (classes,).

    Example:
        >>> Ridge().fit(torch.eye(3), [0, 1, 2]).scores(torch.eye(3)).argmax(1)
        tensor([0, 1, 2])
    """

    bias: Tensor
    _supervised = _distributed = True

    def __init__(self, strength: float = 0.01) -> None:
        super().__init__(1, 1, "bias")
        self.strength = number("strength", strength, 1e-9)

    def extra_repr(self) -> str:
        return f"strength={self.strength}"

    def scores(self, x: Any) -> Tensor:
        """(rows, classes), as `encode` gives too.

        Args:
            x: (rows, ...) samples, as `fit` takes them.
        """
        return self.encode(x)

    def _coder(self, atoms: Tensor) -> Any:
        def scores(x: Tensor) -> Tensor:
            check_finite("x", x)
            return F.linear(x, atoms, self.bias.to(atoms))

        return scores

    def _learn(self, samples: Samples) -> dict[str, Tensor]:
        means = Statistics(samples, 1, samples.width + samples.classes)
        for index, x in samples.chunks():
            means.cross += torch.cat([x, samples.targets(index)], 1).sum(0, dtype=torch.float64)
        centre, shares = (
            means.means()[1][0].to(samples.dtype).split([samples.width, samples.classes])
        )
        sums = Statistics(samples, samples.width, samples.classes)
        for index, x in samples.chunks():
            sums.add(x - centre, samples.targets(index) - shares)
        weight = ridge(*sums.means()[:2], self.strength).to(samples.dtype)
        return {"atoms": weight.T, "bias": shares - centre @ weight}
