"""Sparse coding. Signals, atoms and codes are rows, so that x ≈ zD."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._args import sparse as args
from .._utils.checks import as_tensor, check_finite, integer, math_dtype, number


def _checked(x: Any, dictionary: Any) -> tuple[Tensor, Tensor, torch.dtype]:
    x, dictionary = as_tensor("x", x).detach(), as_tensor("dictionary", dictionary).detach()
    dtype = args.code_dtype(x, dictionary)
    x, dictionary = x.to(math_dtype(dtype)), dictionary.to(math_dtype(dtype))
    check_finite("x", x)
    check_finite("dictionary", dictionary)
    return x, dictionary, dtype


def omp(
    x: Tensor,
    dictionary: Tensor,
    sparsity: int | None = None,
    *,
    tol: float | None = None,
    relative: bool = False,
) -> Tensor:
    """The twin of `ops.omp`."""
    x, d, dtype = _checked(x, dictionary)
    sparsity, tol = args.omp_limits(d, sparsity, tol)
    size, directions = x.norm(dim=1), F.normalize(d, eps=torch.finfo(d.dtype).tiny)
    goal = tol * size if relative else torch.full_like(size, tol**0.5)
    z, chosen = x.new_zeros((len(x), len(d))), x.new_zeros((len(x), sparsity), dtype=torch.int64)
    going = torch.ones_like(size, dtype=torch.bool)
    for count in range(1, sparsity + 1):
        residual = x - z @ d
        best, chosen[:, count - 1] = (residual @ directions.T).abs().max(1)
        going &= (residual.norm(dim=1) > goal) & (best > 64 * torch.finfo(x.dtype).eps * size)
        support = chosen[going, :count]
        fit = torch.linalg.lstsq(d[support].mT, x[going, :, None], driver="gels").solution
        z[going] = z[going].scatter(1, support, fit[..., 0])
    return z.to(dtype)


def lasso(x: Tensor, dictionary: Tensor, alpha: float, *, positive: bool = False) -> Tensor:
    """The twin of `ops.lasso`: a group lasso with no group penalty."""
    return group_lasso(x, dictionary, 1, 0.0, l1=number("alpha", alpha), positive=positive)


def group_lasso(
    x: Tensor,
    dictionary: Tensor,
    groups: int | Sequence[Any] | Tensor,
    alpha: float,
    *,
    l1: float = 0.0,
    positive: bool = False,
    tol: float | None = None,
    max_iter: int = 20_000,
) -> Tensor:
    """The twin of `ops.group_lasso`: FISTA with a fixed step and restarts."""
    x, d, dtype = _checked(x, dictionary)
    alpha, l1 = number("alpha", alpha), number("l1", l1)
    group = torch.tensor(args.group_numbers(groups, len(d)), device=x.device)
    gram, target = d @ d.T, x @ d.T
    step = 1 / torch.linalg.eigvalsh(gram)[-1].clamp_min(1e-30)
    goal = args.group_tolerance(tol, x.dtype) * x.norm(dim=1) * d.norm(dim=1).max()

    def proximal(z: Tensor) -> Tensor:
        z = (z - step * l1).relu() if positive else z.sign() * (z.abs() - step * l1).relu()
        lengths = torch.zeros_like(z).index_add_(1, group, z * z).sqrt()[:, group]
        return z * (1 - step * alpha / lengths.clamp_min(1e-30)).relu()

    codes = torch.zeros_like(target)
    rows, z, y, age = torch.arange(len(x), device=x.device), codes, codes, x.new_zeros((len(x), 1))
    for _ in range(integer("max_iter", max_iter, 1)):
        new = proximal(y + step * (target[rows] - y @ gram))
        age = torch.where(((new - y) * (new - z)).sum(1, keepdim=True) < 0, 0, age + 1)
        going = (new - y).norm(dim=1) / step > goal[rows]
        y = new + age / (age + 3) * (new - z)
        codes[rows] = new
        rows, z, y, age = rows[going], new[going], y[going], age[going]
        if len(rows) == 0:
            break
    return codes.to(dtype)
