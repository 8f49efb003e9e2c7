"""Supervised dictionary learning with a logistic loss on the codes (eq. 12)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._kernels import Coder, Solver
from .._utils.checks import number
from ._layer import Learned
from ._samples import Samples
from ._updates import Statistics, Worst, descend, squares


class Logistic(Learned):
    """Atoms, and a linear classifier on their codes (Mairal, Bach, Ponce, Sapiro and Zisserman).

        ½‖x − zD‖² + alpha‖z‖₁ + supervision · (cross-entropy(zθ + b, label) + ½ decay ‖θ‖²)

    With two classes the cross-entropy is the paper's logistic loss. It has the attributes of `MOD`
    too.

    Args:
        n_atoms, positive, iterations, init: As in `MOD`.
        alpha: The penalty on the ℓ1 norm of a code.
        supervision: The weight of the classifier's loss.
        decay: The L2 penalty on θ within that loss.

    Attributes:
        classifier: (n_atoms + 1, classes): θ, and b in the last row.

    Example:
        >>> x, labels = torch.rand(60, 8), torch.arange(60) % 2
        >>> Logistic(6).fit(x, labels, progress=False).scores(x).shape
        torch.Size([60, 2])
    """

    classifier: Tensor
    _supervised = True

    def __init__(
        self,
        n_atoms: int,
        *,
        alpha: float = 0.05,
        supervision: float = 0.02,
        decay: float = 1e-4,
        positive: bool = True,
        iterations: int = 10,
        init: Any = None,
    ) -> None:
        super().__init__(n_atoms, iterations, "classifier", init=init)
        self.alpha, self.positive = number("alpha", alpha), bool(positive)
        self.supervision = number("supervision", supervision)
        self.decay = number("decay", decay, 1e-12)

    def scores(self, x: Any) -> Tensor:
        """Minus the cost of coding each row under each label, (rows, classes).

        Args:
            x: (rows, ...) samples, as `fit` takes them.
        """
        atoms = self._atoms()
        return self._map(x, self._scorer(atoms, self.classifier.to(atoms)))

    def _traced_scores(self, x: Tensor, atoms: Tensor, classifier: Tensor) -> Tensor:
        # Each cost is a minimum over its code, so the code's own gradient adds nothing.
        return self._scorer(atoms, classifier)(x)

    def _scorer(self, atoms: Tensor, theta: Tensor) -> Callable[[Tensor], Tensor]:
        free, coder = (
            self._coder(atoms.detach()),
            self._bounded_coder(atoms.detach(), theta.detach()),
        )

        def scores(rows: Tensor) -> Tensor:
            start, columns = free(rows.detach()), []
            for label in torch.eye(theta.shape[1]).to(rows):
                z, targets = start, label.expand(len(rows), -1)
                for _ in range(3):
                    z = self._improve(coder, theta.detach(), rows.detach(), targets, z)
                columns.append(squares(rows - z @ atoms) / 2 + self._penalty(z, theta, targets))
            return -torch.stack(columns, 1)

        return scores

    def _leading_sizes(self, atoms: Tensor) -> dict[str, int]:
        return {"atoms": self.n_atoms, "classifier": self.n_atoms + 1}

    # The cross-entropy's curvature in the logits is at most ½ (Böhning, 1992). With that in its
    # place, a better code is the solution of a lasso whose Gram matrix all samples share.
    def _bounded_coder(self, atoms: Tensor, theta: Tensor) -> Coder:
        extra = self.supervision / 2 * theta[:-1] @ theta[:-1].T
        return Coder(atoms, Solver.lasso, alpha=self.alpha, positive=self.positive, extra=extra)

    def _improve(
        self, coder: Coder, theta: Tensor, x: Tensor, targets: Tensor, z: Tensor
    ) -> Tensor:
        logits = z @ theta[:-1]
        wish = logits / 2 + targets - (logits + theta[-1]).softmax(1)
        return coder(x, self.supervision * wish @ theta[:-1].T)

    def _penalty(self, z: Tensor, theta: Tensor, targets: Tensor) -> Tensor:
        loss = F.cross_entropy(z @ theta[:-1] + theta[-1], targets, reduction="none")
        return self.alpha * z.abs().sum(1) + self.supervision * loss

    def _learn(self, samples: Samples) -> dict[str, Tensor]:
        atoms, codes, costs = self._start(samples), dict[int, Tensor](), []
        theta = atoms.new_zeros((len(atoms) + 1, samples.classes))
        for done in samples.rounds(self.iterations):
            coder, worst = self._bounded_coder(atoms, theta), Worst(samples, len(atoms))
            sums = Statistics(samples, len(atoms))
            for place, (index, x) in enumerate(samples.chunks(len(atoms))):
                z = codes[place].to_dense() if done else x.new_zeros((len(x), len(atoms)))
                z = self._improve(coder, theta, x, samples.targets(index), z)
                codes[place], errors = z.to_sparse(), squares(x - z @ atoms)
                worst.add(x, errors)
                sums.add(z, x)
                sums.cost += (errors / 2 + self._penalty(z, theta, samples.targets(index))).sum()
            gram, cross, cost = sums.means()
            costs.append(cost + self.supervision * self.decay / 2 * theta[:-1].square().sum())
            atoms = descend(atoms, gram, cross)
            if done + 2 < self.iterations:
                atoms = worst.mend(atoms, gram.diagonal() > 0)
            theta = self._classify(
                torch.cat(list(codes.values())), samples.targets(samples.index), theta
            )
        return {"atoms": atoms, "classifier": theta, "objective": torch.stack(costs)}

    def _classify(self, z: Tensor, targets: Tensor, theta: Tensor) -> Tensor:
        theta, transposed = theta.clone(), z.t().coalesce()
        optimizer = torch.optim.LBFGS([theta], max_iter=20, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            logits = z @ theta[:-1] + theta[-1]
            miss = (logits.softmax(1) - targets) / len(z)
            theta.grad = torch.cat([transposed @ miss + self.decay * theta[:-1], miss.sum(0)[None]])
            return F.cross_entropy(logits, targets) + self.decay / 2 * theta[:-1].square().sum()

        optimizer.step(loss)
        return theta.detach()
