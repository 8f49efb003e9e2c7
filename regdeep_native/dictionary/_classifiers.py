"""Label-consistent K-SVD, which ends a network with a score for each class."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._kernels import Coder
from .._utils.checks import integer, number
from ._classwise import allot
from ._layer import Learned
from ._samples import Samples
from ._unsupervised import k_svd
from ._updates import Statistics, ridge


class LCKSVD(Learned):
    """Label-consistent K-SVD (Jiang, Lin and Davis, 2011), which learns a classifier too.

        variant 1 (eq. 11):  ‖x − zD‖² + mu ‖t − zM‖²
        variant 2 (eq. 15):  ‖x − zD‖² + mu (‖t − zM‖² + ‖h − zW‖²)

    t is the one-hot label, and h is 1 at the atoms of the sample's class. Training is K-SVD on the
    joined rows, from a K-SVD of each class. A new row is coded on D alone, and its scores are zM.
    It has the attributes of `MOD` too.

    Args:
        n_atoms, sparsity, alpha, positive, iterations, tol, l2: As in `MOD`. Each class that has
            samples needs an atom.
        init: The first atoms, in even runs by class. They take the place of each class's K-SVD.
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
        init: Any = None,
        tol: float | None = None,
        l2: float = 0.0,
    ) -> None:
        super().__init__(n_atoms, iterations, "classifier", init=init)
        self._choose(sparsity, alpha, positive, tol, l2)
        self.variant, self.mu = integer("variant", variant, 1, 2), number("mu", mu, 1e-12)
        self.refit = bool(refit)

    def scores(self, x: Any) -> Tensor:
        """(rows, classes). The highest score is the predicted class.

        Args:
            x: (rows, ...) samples, as `fit` takes them.
        """
        coder = self._coder(self._atoms())
        scores = self._map(x, lambda rows: coder(rows) @ self.classifier.to(rows))
        # A class that had no samples scores zero, which would win where the others are no higher.
        absent = ~self.classifier.any(0) & self.classifier.any()
        return torch.where(absent, scores.amin(1, keepdim=True) - 1, scores)

    def _kind(self) -> str:
        return f"LCKSVD(variant={self.variant})"

    def _learn(self, samples: Samples) -> dict[str, Tensor]:
        parts = samples.by_class()
        owners, runs = allot(list(parts), self.n_atoms, 0, samples.device)
        if self.init is None:
            firsts = ((part, part.draw(runs[c].stop - runs[c].start)) for c, part in parts.items())
            atoms = torch.cat([k_svd(self, *first, min(5, self.iterations))[0] for first in firsts])
        else:
            atoms = self._start(samples)

        joined = torch.eye(samples.classes).to(atoms)
        if self.variant == 2:
            joined = torch.cat([joined, joined[:, owners]], 1)
        joined *= self.mu**0.5
        stacked = samples.joined_with(joined)
        start = torch.cat([atoms, self._read_out(samples, self._coder(atoms, False)) @ joined], 1)
        rows, costs = k_svd(self, stacked, F.normalize(start), self.iterations)

        atoms, scores = (
            rows[:, : samples.width],
            rows[:, samples.width : samples.width + samples.classes],
        )
        lengths = atoms.norm(dim=1, keepdim=True)
        lengths = torch.where(lengths > 1e-6, lengths, torch.inf)
        atoms, classifier = atoms / lengths, scores / lengths / self.mu**0.5
        if self.refit:
            classifier = self._read_out(samples, self._coder(atoms, False))
        return {"atoms": atoms, "classifier": classifier, "objective": costs}

    def _read_out(self, samples: Samples, coder: Coder) -> Tensor:
        sums = Statistics(samples, self.n_atoms, samples.classes)
        for index, x in samples.chunks(self.n_atoms):
            sums.add(coder.compact(x), samples.targets(index))
        return ridge(*sums.means()[:2], 1e-2).to(samples.dtype)
