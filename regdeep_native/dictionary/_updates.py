"""What the layers share: statistics of codes, and updates of atoms from them."""

import torch
from torch import Tensor

from .._kernels import Codes, descend_atoms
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

    def add(self, z: Tensor | Codes, x: Tensor) -> None:
        """Adds a chunk of codes and rows."""
        if isinstance(z, Codes):
            z.add_products(x, self.cross, self.gram)
        elif z.is_cpu and 8 * int(z.count_nonzero()) < z.numel():
            self.add(Codes.of(z), x)
        else:
            self.add_dense(z, x)

    def add_dense(self, z: Tensor, x: Tensor, atoms: Tensor | None = None) -> None:
        """If z covers some atoms only, `atoms` numbers them."""
        if atoms is None:
            self.gram += z.T @ z
            self.cross += z.T @ x
        else:
            self.gram[atoms[:, None], atoms] += z.T @ z
            self.cross[atoms] += z.T @ x

    def means(self) -> tuple[Tensor, Tensor, Tensor]:
        """ZᵀZ, ZᵀX and the objective, as means over the samples of all ranks. Call it once."""
        sums = ranks.total(self.samples.group, self.gram, self.cross, self.cost)
        gram, cross, cost = (part.div_(max(self.samples.count, 1)) for part in sums)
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
        # The cosines with earlier atoms, a block at a time.
        blocks = (
            (directions[first : first + 256] @ directions[: first + 256].T).tril_(first - 1)
            for first in range(0, len(atoms), 256)
        )
        copies = torch.cat([block.abs_().amax(1) for block in blocks]) > _DUPLICATE
        places = (copies | ~used).nonzero()[: len(self.kept), 0]
        return atoms.index_copy(0, places, unit_rows(self.kept[: len(places), 1:]).to(atoms))


def ridge(gram: Tensor, cross: Tensor, strength: float, prior: Tensor | None = None) -> Tensor:
    """Least squares from ZᵀZ and ZᵀX, pulled toward `prior` by a share of the mean diagonal."""
    pull = (strength * gram.diagonal().mean()).clamp_min(1e-200)
    system, wanted = gram.clone(), cross if prior is None else cross + pull * prior
    system.diagonal().add_(pull)
    factor, failed = torch.linalg.cholesky_ex(system.T)
    if failed:  # the rounding of sums in float32 outweighed the pull
        return torch.linalg.solve(system, wanted)
    halfway = torch.linalg.solve_triangular(factor, wanted, upper=False)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=True)


def into_ball(atoms: Tensor) -> Tensor:
    return atoms / atoms.norm(dim=-1, keepdim=True).clamp_min(1)


def descend(atoms: Tensor, gram: Tensor, cross: Tensor, stiffness: float = 0.0) -> Tensor:
    """Lowers  ½ tr(DᵀAD) − tr(BᵀD)  one atom at a time, each within the unit ball.

    `stiffness` adds half that much of ‖D − atoms‖².
    """
    if stiffness:
        gram, cross = gram.clone(), cross + stiffness * atoms.double()
        gram.diagonal().add_(stiffness)
    return descend_atoms(atoms, gram, cross, 2)


def squares(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).square()
