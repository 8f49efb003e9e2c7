"""What the layers share: statistics of codes, and updates of atoms from them."""

import torch
from torch import Tensor

from .._utils import ranks
from ._samples import Samples, unit_rows

# Atoms closer than this cosine are copies.
_DUPLICATE = 0.995


class Statistics:
    """Sums over samples: ZᵀZ, ZᵀX and the objective."""

    def __init__(self, samples: Samples, atoms: int, width: int | None = None) -> None:
        self.samples, self.cost = samples, samples.zeros()
        self.gram, self.cross = (
            samples.zeros(atoms, atoms),
            samples.zeros(atoms, width or samples.width),
        )

    def add(self, z: Tensor, x: Tensor, atoms: Tensor | None = None) -> None:
        """Adds a chunk of codes and rows. If z covers some atoms only, `atoms` numbers them."""
        if atoms is None:
            self.gram += z.T @ z
            self.cross += z.T @ x
        else:
            self.gram[atoms[:, None], atoms] += z.T @ z
            self.cross[atoms] += z.T @ x

    def means(self) -> tuple[Tensor, Tensor, Tensor]:
        """ZᵀZ, ZᵀX and the objective, as means over the samples of all ranks."""
        sums = ranks.total(self.samples.group, self.gram, self.cross, self.cost)
        gram, cross, cost = (part / max(self.samples.count, 1) for part in sums)
        return gram, cross, cost


class Worst:
    """The samples that are fitted worst, which take the place of unused and duplicate atoms."""

    def __init__(self, samples: Samples, atoms: int) -> None:
        self.group, self.most = samples.group, atoms // 8 + 1
        self.kept = samples.zeros(0, 1 + samples.width).to(samples.dtype)  # the error, then the row

    def add(self, x: Tensor, errors: Tensor) -> None:
        top = errors.topk(min(self.most, len(x))).indices
        self._keep(torch.cat([self.kept, torch.cat([errors[top, None], x[top]], 1)]))

    def _keep(self, rows: Tensor) -> None:
        rows = rows[rows[:, 0] > 0]
        self.kept = rows[rows[:, 0].topk(min(self.most, len(rows))).indices]

    def mend(self, atoms: Tensor, used: Tensor) -> Tensor:
        self._keep(ranks.gather(self.group, self.kept))
        directions = unit_rows(atoms)
        copies = ((directions @ directions.T).tril(-1).abs() > _DUPLICATE).any(1)
        places = (copies | ~used).nonzero()[: len(self.kept), 0]
        return atoms.index_copy(0, places, unit_rows(self.kept[: len(places), 1:]))


def ridge(gram: Tensor, cross: Tensor, strength: float, prior: Tensor | None = None) -> Tensor:
    """Least squares from ZᵀZ and ZᵀX, pulled toward `prior` by a share of the mean diagonal."""
    pull = (strength * gram.diagonal().mean()).clamp_min(1e-200)
    eye = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve(gram + pull * eye, cross if prior is None else cross + pull * prior)


def into_ball(atoms: Tensor) -> Tensor:
    return atoms / atoms.norm(dim=-1, keepdim=True).clamp_min(1)


def descend(atoms: Tensor, gram: Tensor, cross: Tensor, stiffness: float = 0.0) -> Tensor:
    """Lowers  ½ tr(DᵀAD) − tr(BᵀD)  one atom at a time, each within the unit ball.

    `stiffness` adds half that much of ‖D − atoms‖².
    """
    start, gram, cross = atoms.double(), gram.clone(), cross.clone()
    curvature = gram.diagonal().add_(stiffness).clamp_min(1e-200)[:, None]
    gram, cross, moved = gram / curvature, (cross + stiffness * start) / curvature, start.clone()
    for _ in range(2):
        for k in range(len(moved)):
            moved[k] = into_ball(moved[k] + cross[k] - gram[k] @ moved)
    return moved.to(atoms.dtype)


def squares(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).square()
