"""Sparse coding. Signals, atoms and codes are rows, so that x ≈ zD."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._args import sparse as args
from .._utils.checks import check_finite, integer, math_dtype
from .._utils.devices import refuse_mps

_MOST_STEPS = 20_000


def _checked(
    x: Any, dictionary: Any, mask: Any = None, takes_mask: bool = True
) -> tuple[Tensor, Tensor, Tensor | None, torch.dtype]:
    """The signals with zeros where they are unknown, the atoms, the mask, and the codes' dtype."""
    dictionary = args.as_dictionary(dictionary, x)
    signals = args.Signals(x, dictionary, mask, takes_mask)
    x, mask = signals.whole()
    x, dictionary = x.to(math_dtype(signals.dtype)), dictionary.to(math_dtype(signals.dtype))
    if mask is not None:
        x = x.where(mask, 0)
    check_finite("x", x)
    check_finite("dictionary", dictionary)
    return x, dictionary, mask, signals.dtype


def _each(name: str, value: Any, like: Tensor, count: int = 1, what: str = "") -> Tensor:
    refuse_mps(like.device)
    values = args.as_amounts(name, value, like).to(like.device)
    args.check_amounts(name, values := args.one_for_each(name, values, count, what))
    return values.to(like.dtype)


def _by_rows(code: Callable[..., Tensor], x: Tensor, d: Tensor, mask: Tensor | None) -> Tensor:
    """code(rows, atoms, the rows' numbers). With a mask, each row has atoms of its own."""
    with torch.no_grad():
        if mask is None or len(x) == 0:
            return code(x, d, slice(None))
        return torch.cat([code(x[n, None], d * mask[n], slice(n, n + 1)) for n in range(len(x))])


def _with_gradients(
    z: Tensor, x: Tensor, d: Tensor, mask: Tensor | None, l1: Tensor | None = None,
    l2: Tensor | None = None, groups: Tensor | None = None, alpha: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The same codes, with the graph of Newton's steps on the support S toward

        (D_S D_Sᵀ + l2·I) z_S + l1·sign(z_S) + alpha·z_g / ‖z_g‖ = D_S x.

    Without groups one step solves that. With them, three are exact to the seventh derivative.
    """
    inputs = (x, d, l1, l2, alpha)
    if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)):
        return z
    rows = [0 * (x @ d.T)[:0]]
    for n, code in enumerate(z):
        support = code.nonzero()[:, 0]
        atoms = d[support] if mask is None else d[support] * mask[n]
        identity = torch.eye(len(support), dtype=d.dtype, device=d.device)
        gram = atoms @ atoms.T if l2 is None else atoms @ atoms.T + l2 * identity
        target = atoms @ x[n] if l1 is None else atoms @ x[n] - (l1 * code.sign())[support]
        if groups is None or alpha is None:
            values = torch.linalg.solve(gram, target)
        else:
            values, together = code[support], groups[support, None] == groups[support]
            for _ in range(3):
                lengths = (together * values.square()).sum(1).sqrt()
                u = values / lengths
                hessian = gram + alpha * (identity - together * u.outer(u)) / lengths
                values = values - torch.linalg.solve(hessian, gram @ values + alpha * u - target)
        rows.append(code.index_add(0, support, values - values.detach())[None])
    return torch.cat(rows)


def omp(
    x: Tensor,
    dictionary: Tensor,
    sparsity: int | None = None,
    *,
    tol: float | Tensor | None = None,
    relative: bool = False,
    mask: Tensor | str | None = None,
    positive: bool = False,
    layout: torch.layout = torch.strided,
    differentiable: bool = True,
) -> Tensor:
    """The reference implementation of `ops.omp`."""
    (x, d, mask, dtype), sparse = _checked(x, dictionary, mask), args.is_sparse(layout)
    most = args.most_atoms(d, sparsity, tol) or min(d.shape)
    bound = _each("tol", 0.0 if tol is None else tol, d, len(x), "rows").detach()
    goal = bound * x.detach().norm(dim=1) if relative else bound.sqrt()
    pursue = _pursue_positive if positive else _pursue
    z = _by_rows(lambda rows, atoms, which: pursue(rows, atoms, most, goal[which]), x, d, mask)
    if sparsity is None:
        residual = x - z @ d if mask is None else (x - z @ d) * mask
        rounding = 64 * torch.finfo(x.dtype).eps * (x.norm(dim=1) + (z * d.norm(dim=1)).norm(dim=1))
        if (residual.norm(dim=1) > goal + rounding).any():
            raise ValueError("OMP cannot meet tol. Raise it, or pass sparsity too.")
    z = (_with_gradients(z, x, d, mask) if differentiable else z).to(dtype)
    return z.to_sparse_csr() if sparse else z


def _pursue(x: Tensor, d: Tensor, sparsity: int, goal: Tensor) -> Tensor:
    size, directions = x.norm(dim=1), F.normalize(d, eps=torch.finfo(d.dtype).tiny)
    z, chosen = x.new_zeros((len(x), len(d))), x.new_zeros((len(x), sparsity), dtype=torch.int64)
    going = torch.ones_like(size, dtype=torch.bool)
    for count in range(1, sparsity + 1):
        residual = x - z @ d
        best, chosen[:, count - 1] = (residual @ directions.T).abs().max(1)
        going &= (residual.norm(dim=1) > goal) & (best > 64 * torch.finfo(x.dtype).eps * size)
        support = chosen[going, :count]
        fit = torch.linalg.lstsq(d[support].mT, x[going, :, None], driver="gels").solution
        z[going] = z[going].scatter(1, support, fit[..., 0])
    return z


def _pursue_positive(x: Tensor, d: Tensor, sparsity: int, goal: Tensor) -> Tensor:
    """Lawson and Hanson's non-negative least squares, stopped early."""
    codes, directions = x.new_zeros((len(x), len(d))), F.normalize(d, eps=torch.finfo(d.dtype).tiny)
    for row, z, enough in zip(x, codes, goal, strict=True):
        while (z > 0).sum() < sparsity and (residual := row - z @ d).norm() > enough:
            best, atom = (directions @ residual).max(0)
            if best <= 64 * torch.finfo(x.dtype).eps * row.norm():
                break
            support = (z > 0).index_fill(0, atom, True)
            while True:
                fit = torch.linalg.lstsq(d[support].T, row[:, None], driver="gels").solution[:, 0]
                if (fit > 0).all():
                    break
                # Move toward the fit until a weight reaches zero, and drop its atom.
                share, first = (z[support] / (z[support] - fit)).where(fit <= 0, 2).min(0)
                z[support] = z[support].lerp(fit, share).index_fill(0, first, 0)
                support = z > 0
            z[support] = fit
    return codes


def lasso(
    x: Tensor,
    dictionary: Tensor,
    alpha: float | Tensor,
    *,
    positive: bool = False,
    l2: float | Tensor = 0.0,
    mask: Tensor | str | None = None,
    layout: torch.layout = torch.strided,
    differentiable: bool = True,
) -> Tensor:
    """The reference implementation of `ops.lasso`: a group lasso with no group penalty."""
    (x, d, mask, dtype), sparse = _checked(x, dictionary, mask), args.is_sparse(layout)
    l1, ridge = _each("alpha", alpha, d, len(d), "atoms"), _each("l2", l2, d)
    alone, tol = torch.arange(len(d), device=d.device), args.group_tolerance(None, x.dtype)

    def code(rows: Tensor, atoms: Tensor, _: slice) -> Tensor:
        return _fista(rows, atoms, alone, 0.0, l1, ridge, positive, tol, _MOST_STEPS)

    z = _by_rows(code, x, d, mask)
    z = (_with_gradients(z, x, d, mask, l1, ridge) if differentiable else z).to(dtype)
    return z.to_sparse_csr() if sparse else z


def group_lasso(
    x: Tensor,
    dictionary: Tensor,
    groups: int | Sequence[Any] | Tensor,
    alpha: float | Tensor,
    *,
    l1: float | Tensor = 0.0,
    positive: bool = False,
    tol: float | None = None,
    max_iter: int = _MOST_STEPS,
    differentiable: bool = True,
) -> Tensor:
    """The reference implementation of `ops.group_lasso`."""
    x, d, _, dtype = _checked(x, dictionary, takes_mask=False)
    labels = args.group_labels(groups, d).to(d.device).unique(return_inverse=True)[1]
    alpha, l1 = _each("alpha", alpha, d), _each("l1", l1, d)
    tolerance, max_iter = args.group_tolerance(tol, x.dtype), integer("max_iter", max_iter, 1)
    with torch.no_grad():
        z = _fista(x, d, labels, alpha, l1, 0.0, positive, tolerance, max_iter)
    return (_with_gradients(z, x, d, None, l1, None, labels, alpha) if differentiable else z).to(
        dtype
    )


def _fista(
    x: Tensor, d: Tensor, group: Tensor, alpha: float | Tensor, l1: Tensor, l2: float | Tensor,
    positive: bool, tolerance: tuple[float, float], max_iter: int,
) -> Tensor:  # fmt: skip
    """Accelerated proximal gradient steps of a fixed size, with restarts."""
    gram, target = d @ d.T, x @ d.T
    gram.diagonal().add_(l2)
    step = 1 / torch.linalg.eigvalsh(gram)[-1].clamp_min(1e-30)
    tol, slack = tolerance
    goal = tol * x.norm(dim=1) * d.norm(dim=1).max()

    def proximal(z: Tensor) -> Tensor:
        z = (z - step * l1).relu() if positive else z.sign() * (z.abs() - step * l1).relu()
        lengths = torch.zeros_like(z).index_add_(1, group, z * z).sqrt()[:, group]
        return z * (1 - step * alpha / lengths.clamp_min(1e-30)).relu()

    codes = torch.zeros_like(target)
    rows, z, y, age = torch.arange(len(x), device=x.device), codes, codes, x.new_zeros((len(x), 1))
    for steps in range(1, max_iter + 1):
        new = proximal(y + step * (target[rows] - y @ gram))
        age = torch.where(((new - y) * (new - z)).sum(1, keepdim=True) < 0, 0, age + 1)
        going = (new - y).norm(dim=1) / step > goal[rows] * (slack if steps == max_iter else 1)
        y = new + age / (age + 3) * (new - z)
        codes[rows] = new
        rows, z, y, age = rows[going], new[going], y[going], age[going]
        if len(rows) == 0:
            return codes
    raise ValueError(f"The reference solver did not converge in {max_iter:,} steps.")
