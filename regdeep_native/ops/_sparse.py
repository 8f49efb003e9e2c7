"""Sparse coding: the operators `omp`, `lasso` and `group_lasso`. Codes carry no gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._args import sparse as args
from .._kernels import Coder, Solver, define
from .._utils.checks import as_tensor, integer, math_dtype, number
from .._utils.rows import Rows


def omp(
    x: Tensor,
    dictionary: Tensor,
    sparsity: int | None = None,
    *,
    tol: float | None = None,
    relative: bool = False,
) -> Tensor:
    """Code each row by orthogonal matching pursuit.

    Each step adds the atom at the smallest angle to the residual, and fits all chosen atoms again.
    A code stops early when no atom can lower its residual by more than rounding.

    Args:
        x: (n_samples, n_features), dense or sparse.
        dictionary: (n_atoms, n_features). Atoms may have any length, and need not be independent.
        sparsity: The most atoms in a code.
        tol: Stop once ‖x − zD‖² is at most this, as in scikit-learn.
        relative: Read `tol` as a bound on ‖x − zD‖ / ‖x‖.

    Returns:
        Dense codes, (n_samples, n_atoms).

    Example:
        >>> omp(torch.tensor([[3.0, 0.1, -2.0]]), torch.eye(3), 2)
        tensor([[ 3.,  0., -2.]])
    """
    dictionary = _dictionary(dictionary)
    sparsity, tol = args.omp_limits(dictionary, sparsity, tol)
    return _by_chunks(_OPS.omp.default, x, dictionary, sparsity, tol, bool(relative))


def lasso(x: Tensor, dictionary: Tensor, alpha: float, *, positive: bool = False) -> Tensor:
    """The codes z that minimise  ½‖x − zD‖² + alpha‖z‖₁,  with z ≥ 0 if `positive`.

    An active-set method solves each row until its optimality conditions hold to rounding.

    Args:
        x, dictionary: As in `omp`.
        alpha: The penalty, 0 or more. A larger one gives fewer atoms.
        positive: Whether the codes are non-negative.

    Returns:
        Dense codes, (n_samples, n_atoms).

    Example:
        >>> lasso(torch.tensor([[3.0, 0.1, -2.0]]), torch.eye(3), 0.5)
        tensor([[ 2.5000,  0.0000, -1.5000]])
    """
    alpha = number("alpha", alpha)
    return _by_chunks(_OPS.lasso.default, x, _dictionary(dictionary), alpha, bool(positive))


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
    """The codes z that minimise  ½‖x − zD‖² + alpha Σ_g ‖z_g‖₂ + l1‖z‖₁,  which use few groups.

    Args:
        x, dictionary: As in `omp`.
        groups: A label for each atom, or the size of consecutive groups.
        alpha: The penalty on the length of each group's part of a code.
        l1: A further penalty on single atoms.
        positive: Whether the codes are non-negative.
        tol: A row stops when the objective has a subgradient of this length, relative to ‖x‖ and
            the longest atom. By default 1e-5, or 1e-9 in float64.
        max_iter: The most proximal gradient steps for a row. Reaching it gives a warning.

    Returns:
        Dense codes, (n_samples, n_atoms).

    Example:
        >>> z = group_lasso(torch.tensor([[3.0, 4.0, 0.3, 0.4]]), torch.eye(4), 2, 1.0)
        >>> z.round(decimals=3)
        tensor([[2.4000, 3.2000, 0.0000, 0.0000]])
    """
    dictionary = _dictionary(dictionary)
    return _by_chunks(
        _OPS.group_lasso.default, x, dictionary, args.group_numbers(groups, len(dictionary)),
        number("alpha", alpha), number("l1", l1), bool(positive),
        None if tol is None else number("tol", tol), integer("max_iter", max_iter, 1),
    )  # fmt: skip


def _dictionary(dictionary: Any) -> Tensor:
    dictionary = as_tensor("dictionary", dictionary).detach()
    args.check_dictionary(dictionary)
    return dictionary


def _by_chunks(op: Callable[..., Tensor], x: Any, dictionary: Tensor, *rest: Any) -> Tensor:
    if isinstance(x, Tensor) and x.layout == torch.strided:
        return op(x.detach(), dictionary, *rest)
    rows = Rows("x", x)
    if (whole := rows.whole()) is not None:
        return op(whole, dictionary, *rest)
    empty = op(rows.take(torch.arange(0)), dictionary, *rest)
    codes, size = empty.new_empty((rows.count, len(dictionary))), 4 * rows.at_once
    for chunk, part in zip(rows.chunks(size), codes.split(size), strict=True):
        part.copy_(op(chunk, dictionary, *rest))
    return codes


def _omp(dictionary: Tensor, sparsity: int, tol: float, relative: bool) -> Coder:
    sparsity, tol = args.omp_limits(dictionary, sparsity, tol)
    return Coder(dictionary, Solver.omp, sparsity=sparsity, tol=tol, relative=relative)


def _lasso(dictionary: Tensor, alpha: float, positive: bool) -> Coder:
    return Coder(dictionary, Solver.lasso, alpha=number("alpha", alpha), positive=positive)


def _group_lasso(
    dictionary: Tensor,
    groups: list[int],
    alpha: float,
    l1: float,
    positive: bool,
    tol: float | None,
    max_iter: int,
) -> Coder:
    return Coder(
        dictionary,
        Solver.group_lasso,
        alpha=number("l1", l1),
        positive=positive,
        groups=args.group_numbers(groups, len(dictionary)),
        group_alpha=number("alpha", alpha),
        tol=args.group_tolerance(tol, dictionary.dtype),
        max_iter=integer("max_iter", max_iter, 1),
    )


def _empty_codes(x: Tensor, dictionary: Tensor, *_: Any) -> Tensor:
    dtype = args.code_dtype(x, dictionary)
    return x.new_empty((x.shape[0], dictionary.shape[0]), dtype=dtype)


@torch.no_grad()
def _run(make: Callable[..., Coder], x: Tensor, dictionary: Tensor, *rest: Any) -> Tensor:
    codes = _empty_codes(x, dictionary)
    return make(dictionary.to(math_dtype(codes.dtype)), *rest)(x, out=codes)


_OPS = torch.ops.regdeep_native
_MAKERS: dict[str, Callable[..., Coder]] = {
    "int sparsity, float tol, bool relative": _omp,
    "float alpha, bool positive": _lasso,
    "int[] groups, float alpha, float l1, bool positive, float? tol, int max_iter": _group_lasso,
}
for _rest, _make in _MAKERS.items():
    _schema = f"{_make.__name__[1:]}(Tensor x, Tensor dictionary, {_rest}) -> Tensor"
    define(_schema, functools.partial(_run, _make), _empty_codes)
