"""Supervised layers in which each class has atoms of its own."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._kernels import Coder, Solver
from .._utils.checks import integer, number
from ._layer import Learned
from ._samples import Samples
from ._updates import Statistics, Worst, descend, squares

# Singular values are smoothed by this much in the nuclear norm.
_SMOOTHING = 0.01


def allot(samples: Samples, n_atoms: int, shared: int = 0) -> Tensor:
    """Each atom's class, in even runs. Shared atoms come last, and have the class −1."""
    own = n_atoms - shared
    if own < samples.classes:
        raise ValueError(
            f"n_atoms must be at least {samples.classes + shared}, for one atom in each of "
            f"{samples.classes} classes, got {n_atoms}."
        )
    owners = torch.cat([torch.arange(own) * samples.classes // own, torch.full((shared,), -1)])
    return owners.to(samples.device)


class _Classwise(Learned):
    owners: Tensor
    _supervised = True

    def __init__(self, n_atoms: int, alpha: float, positive: bool, iterations: int) -> None:
        super().__init__(n_atoms, iterations, "owners")
        self.alpha, self.positive = number("alpha", alpha), bool(positive)

    def _coder(self, atoms: Tensor) -> Coder:
        return Coder(atoms, Solver.lasso, alpha=self.alpha, positive=self.positive)

    def _start(self, samples: Samples, shared: int) -> tuple[Tensor, Tensor, list[Samples]]:
        owners, parts = (
            allot(samples, self.n_atoms, shared),
            list(map(samples.of_class, range(samples.classes))),
        )
        atoms = [part.draw(int((owners == c).sum())) for c, part in enumerate(parts)]
        return torch.cat([*atoms, samples.draw(shared)]), owners, parts

    def _mend(self, atoms: Tensor, owners: Tensor, gram: Tensor, worst: list[Worst]) -> None:
        for c, samples in enumerate(worst):
            atoms[owners == c] = samples.mend(atoms[owners == c], gram.diagonal()[owners == c] > 0)


class FDDL(_Classwise):
    """Fisher discrimination dictionary learning (Yang, Zhang, Feng and Zhang, 2011).

    For a sample of class c, all atoms should fit it, those of c alone should too, and each other
    class's should stay silent. Codes should scatter little within a class, and much between:

        ½‖x − zD‖² + ½‖x − z_c D_c‖² + ½ Σ_{j≠c} ‖z_j D_j‖² + alpha‖z‖₁
        + (fisher / 2) (within-class scatter − between-class scatter + ‖z‖²)

    The attributes are those of `MOD`, with `owners`, (n_atoms,): each atom's class.

    Args:
        n_atoms, positive, iterations: As in `MOD`.
        alpha: The penalty on the ℓ1 norm of a code.
        fisher: The weight of the Fisher criterion.

    Example:
        >>> x, labels = torch.rand(60, 8), torch.arange(60) % 3
        >>> FDDL(6).fit(x, labels, progress=False).owners
        tensor([0, 0, 1, 1, 2, 2])
    """

    def __init__(
        self,
        n_atoms: int,
        *,
        alpha: float = 0.05,
        fisher: float = 0.005,
        positive: bool = False,
        iterations: int = 10,
    ) -> None:
        super().__init__(n_atoms, alpha, positive, iterations)
        self.fisher = number("fisher", fisher)

    def _learn(self, samples: Samples) -> dict[str, Tensor]:
        atoms, owners, parts = self._start(samples, 0)
        blocks, costs = owners[:, None] == owners, []
        shares = atoms.new_tensor([part.count / samples.count for part in parts])
        means, codes = (
            atoms.new_zeros((samples.classes, len(atoms))),
            dict[tuple[int, int], Tensor](),
        )
        for done in samples.rounds(self.iterations):
            # The Fisher term ties the codes together. It is bounded above by its tangent at the
            # last codes plus a multiple of ‖z‖², which each sample can minimise alone.
            overlaps = atoms @ atoms.T * blocks
            extra = overlaps + 3 * self.fisher * torch.eye(len(atoms)).to(atoms)
            coder = Coder(
                atoms, Solver.lasso, alpha=self.alpha, positive=self.positive, extra=extra
            )
            drifts, means = 2 * means - shares @ means, torch.zeros_like(means)
            sums, worst = (
                Statistics(samples, len(atoms)),
                [Worst(samples, len(atoms) // len(parts)) for _ in parts],
            )
            for c, part in enumerate(parts):
                own = owners == c
                for place, (_, x) in enumerate(part.chunks(len(atoms))):
                    last = codes[c, place].to_dense() if done else 0
                    fit = x @ atoms.T * own
                    z = coder(x, fit + self.fisher * (drifts[c] + last))
                    codes[c, place] = z.to_sparse()
                    means[c] += z.sum(0) / max(part.count, 1)
                    errors = squares(x - z @ atoms)
                    worst[c].add(x, errors)
                    sums.add(z, x)
                    sums.cost += (errors + squares(x)).sum() / 2 - (z * fit).sum()
                    sums.cost += self.alpha * z.abs().sum()
                    sums.cross[own] += z[:, own].T @ x
            gram, cross, cost = sums.means()
            scatter = gram.trace() - shares @ squares(means) + (shares @ means).square().sum() / 2
            costs.append(cost + (gram * overlaps).sum() / 2 + self.fisher * scatter)
            atoms = descend(atoms, gram + gram * blocks, cross)
            if done + 2 < self.iterations:
                self._mend(atoms, owners, gram, worst)
        return {"atoms": atoms, "owners": owners, "objective": torch.stack(costs)}


class ClassShared(_Classwise):
    """Atoms for each class and shared ones, kept incoherent between classes (eq. 13 and 14).

    For a sample of class c, all atoms should fit it, and so should those of c with the shared ones:

        ½‖x − zD‖² + ½‖x − z_c D_c − z_s D_s‖² + alpha‖z‖₁

    Its mean over samples is joined by  (incoherence / 2K) Σ_{i≠j} ‖D_i D_jᵀ‖²  over pairs of
    classes, with K atoms in all. The attributes are those of `FDDL`.

    Args:
        n_atoms, positive, iterations: As in `MOD`.
        shared: How many of the atoms are shared; by default a tenth. Their owner is −1.
        alpha: The penalty on the ℓ1 norm of a code.
        incoherence: The weight of the overlap between the atoms of different classes.

    Example:
        >>> x, labels = torch.rand(60, 8), torch.arange(60) % 3
        >>> ClassShared(8, shared=2).fit(x, labels, progress=False).owners
        tensor([ 0,  0,  1,  1,  2,  2, -1, -1])
    """

    rank_penalty = 0.0

    def __init__(
        self,
        n_atoms: int,
        *,
        shared: int | None = None,
        alpha: float = 0.05,
        incoherence: float = 1e-4,
        positive: bool = True,
        iterations: int = 10,
    ) -> None:
        super().__init__(n_atoms, alpha, positive, iterations)
        most = self.n_atoms - 1
        self.shared = self.n_atoms // 10 if shared is None else integer("shared", shared, 0, most)
        self.incoherence = number("incoherence", incoherence)

    def _training_coder(self, atoms: Tensor, owners: Tensor, extra: Tensor) -> Coder:
        return Coder(atoms, Solver.lasso, alpha=self.alpha, positive=self.positive, extra=extra)

    def _penalty(self, z: Tensor, owners: Tensor) -> Tensor:
        return self.alpha * z.abs().sum()

    def _learn(self, samples: Samples) -> dict[str, Tensor]:
        (atoms, owners, parts), costs = self._start(samples, self.shared), []
        for done in samples.rounds(self.iterations):
            sums, overlaps = Statistics(samples, len(atoms)), atoms @ atoms.T
            worst = [Worst(samples, len(atoms) // len(parts)) for _ in parts]
            for c, part in enumerate(parts):
                allowed = (owners == c) | (owners < 0)
                coder = self._training_coder(atoms, owners, overlaps * allowed * allowed[:, None])
                for _, x in part.chunks(len(atoms)):
                    z = coder(x, x @ atoms.T * allowed)
                    errors = squares(x - z[:, allowed] @ atoms[allowed])
                    worst[c].add(x, errors)
                    sums.add(z, x)
                    sums.add(z[:, allowed], x, allowed.nonzero()[:, 0])
                    sums.cost += (errors + squares(x - z @ atoms)).sum() / 2
                    sums.cost += self._penalty(z, owners)
            gram, cross, cost = sums.means()
            costs.append(cost + sum(self._block_costs(atoms, owners)))
            for c in owners.unique().tolist():
                atoms[owners == c] = self._update(atoms, owners, c, gram, cross)
            if done + 2 < self.iterations:
                self._mend(atoms, owners, gram, worst)
        return {"atoms": atoms, "owners": owners, "objective": torch.stack(costs)}

    def _block_costs(self, atoms: Tensor, owners: Tensor) -> Iterator[Tensor]:
        for c in range(int(owners.max()) + 1):
            own, rivals = atoms[owners == c], atoms[(owners != c) & (owners >= 0)]
            yield self.incoherence / (2 * len(atoms)) * (own @ rivals.T).square().sum()
            yield self.rank_penalty / len(atoms) * _smoothed_spectrum(own)[0].sum()

    def _update(self, atoms: Tensor, owners: Tensor, c: int, gram: Tensor, cross: Tensor) -> Tensor:
        """Lowers a quadratic bound on the objective in the atoms of class c."""
        own, wide, stiffness = owners == c, atoms.double(), 0.0
        cross, gram = cross[own] - gram[own][:, ~own] @ wide[~own], gram[own][:, own]
        rivals = wide[~own & (owners >= 0)]
        if c >= 0 and len(rivals):
            weight = 2 * self.incoherence / len(atoms)
            cross -= weight * wide[own] @ rivals.T @ rivals
            stiffness = weight * float((rivals @ rivals.T).abs().sum(1).max())
        if c >= 0 and self.rank_penalty:
            values, vectors = _smoothed_spectrum(wide[own])
            gram += self.rank_penalty / len(atoms) * (vectors / values) @ vectors.T
        return descend(atoms[own], gram, cross, stiffness)


def _smoothed_spectrum(atoms: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(atoms @ atoms.T)
    return (values.relu() + _SMOOTHING**2).sqrt(), vectors


class LowRankShared(ClassShared):
    """`ClassShared` with codes that use few classes, and class dictionaries of low rank.

    A sample's cost gains  group_alpha Σ_j ‖z_j‖  over the classes and the shared atoms, and the
    whole gains  (rank_penalty / K) Σ_c ‖D_c‖_*. This is our reading of the paper's reference 19,
    which we could not obtain.

    Args:
        n_atoms, shared, alpha, incoherence, positive, iterations: As in `ClassShared`.
        group_alpha: The penalty on the length of each class's part of a code.
        rank_penalty: The weight of the nuclear norms ‖D_c‖_*.

    Example:
        >>> x, labels = torch.rand(60, 8), torch.arange(60) % 3
        >>> LowRankShared(9).fit(x, labels, progress=False).encode(x).shape
        torch.Size([60, 9])
    """

    _newest_format = 2

    def __init__(
        self,
        n_atoms: int,
        *,
        shared: int | None = None,
        alpha: float = 0.02,
        group_alpha: float = 0.05,
        incoherence: float = 1e-4,
        rank_penalty: float = 1e-3,
        positive: bool = True,
        iterations: int = 10,
    ) -> None:
        super().__init__(
            n_atoms,
            shared=shared,
            alpha=alpha,
            incoherence=incoherence,
            positive=positive,
            iterations=iterations,
        )
        self.group_alpha = number("group_alpha", group_alpha)
        self.rank_penalty = number("rank_penalty", rank_penalty)

    def _coder(self, atoms: Tensor) -> Coder:
        # At this tolerance the solver's path shows in the codes, and format 1 has no working set.
        return self._training_coder(atoms, self.owners, None, working_set=int(self.format) > 1)

    def _training_coder(
        self, atoms: Tensor, owners: Tensor, extra: Tensor | None, working_set: bool = True
    ) -> Coder:
        return Coder(
            atoms,
            Solver.group_lasso,
            alpha=self.alpha,
            positive=self.positive,
            extra=extra,
            groups=(owners + 1).tolist(),
            group_alpha=self.group_alpha,
            tol=1e-3,
            max_iter=20_000,
            working_set=working_set,
        )

    def _penalty(self, z: Tensor, owners: Tensor) -> Tensor:
        energy = z.new_zeros((len(z), int(owners.max()) + 2)).index_add_(1, owners + 1, z * z)
        return super()._penalty(z, owners) + self.group_alpha * energy.sqrt().sum()
