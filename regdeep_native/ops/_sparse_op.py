"""The operators behind `omp`, `lasso` and `group_lasso`, and the gradient of their codes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._args import sparse as args
from .._kernels import LARGEST, Chunk, Coder, Solver, define, screen
from .._utils.checks import integer, math_dtype, number
from .._utils.devices import full_precision


def _amounts(name: str, values: Tensor) -> Tensor:
    """Penalties or tolerances in float64. A GPU reports a bad one later, and makes it NaN."""
    values, message = values.double().contiguous(), args.amounts_message(name)
    if values.is_cpu:
        args.check_amounts(name, values)
        return values
    screen(values, 0, LARGEST[torch.float64], message, screened := torch.empty_like(values))
    return screened


def _spoiled(coder: Coder, amounts: Tensor | None) -> Coder:
    if coder.poison is not None and amounts is not None:
        coder.poison = coder.poison + 0 * amounts.sum()
    return coder


def omp_job(
    shape: tuple[int, ...], dictionary: Tensor, sparsity: int, tol: float, relative: bool,
    tols: Tensor | None = None, positive: bool = False,
) -> tuple[Coder, Tensor | None]:  # fmt: skip
    """The coder, and each row's tolerance. A `sparsity` of 0 or a `tol` of −1 stands for none."""
    given = tols if tols is not None else None if tol == -1 else tol
    args.omp_limits(dictionary, sparsity or None, given)
    if tols is not None:
        tols = _amounts("tol", args.one_for_each("tol", tols, shape[0], "rows", dictionary))
    coder = Coder(
        dictionary, Solver.omp, sparsity=sparsity, tol=None if tol == -1 else tol,
        relative=relative, positive=positive,
    )  # fmt: skip
    return _spoiled(coder, tols), tols


def lasso_job(
    shape: tuple[int, ...], dictionary: Tensor, alpha: float, positive: bool,
    alphas: Tensor | None = None, l2: float = 0.0,
) -> tuple[Coder, None]:  # fmt: skip
    if alphas is not None:
        alphas = _amounts(
            "alpha", args.one_for_each("alpha", alphas, len(dictionary), "atoms", dictionary)
        )
    penalty = number("alpha", alpha) if alphas is None else alphas
    coder = Coder(dictionary, Solver.lasso, alpha=penalty, l2=number("l2", l2), positive=positive)
    return _spoiled(coder, alphas), None


def group_lasso_job(
    shape: tuple[int, ...], dictionary: Tensor, groups: list[int], alpha: float, l1: float,
    positive: bool, tol: float | None, max_iter: int,
) -> tuple[Coder, None]:  # fmt: skip
    coder = Coder(
        dictionary,
        Solver.group_lasso,
        alpha=number("l1", l1),
        positive=positive,
        groups=args.group_numbers(groups, len(dictionary)),
        group_alpha=number("alpha", alpha),
        tol=args.group_tolerance(tol, dictionary.dtype),
        max_iter=integer("max_iter", max_iter, 1),
    )
    return coder, None


def with_tols(chunks: Iterable[Chunk], tols: Tensor | None) -> Iterable[Chunk]:
    first = 0
    for chunk in chunks:
        rows = slice(first, first := first + len(chunk.x))
        yield chunk if tols is None else chunk._replace(tols=tols[rows])


def _empty_codes(x: Tensor, dictionary: Tensor, *_: Any, **__: Any) -> Tensor:
    dtype = args.code_dtype(x, dictionary)
    return x.new_empty((x.shape[0], dictionary.shape[0]), dtype=dtype)


def _define(schema: str, job: Any) -> Any:
    @torch.no_grad()
    def run(x: Tensor, dictionary: Tensor, *rest: Any, mask: Tensor | None = None) -> Tensor:
        codes = _empty_codes(x, dictionary)
        args.check_mask(mask, x)
        coder, tols = job(x.shape, dictionary.to(math_dtype(codes.dtype)), *rest)
        return coder.dense([Chunk(x, mask, tols)], codes)

    return define(schema.format("Tensor x, Tensor dictionary") + " -> Tensor", run, _empty_codes)


OMP = _define(
    "omp({}, int sparsity, float tol, bool relative, Tensor? tols=None, bool positive=False, *, "
    "Tensor? mask=None)",
    omp_job,
)
LASSO = _define(
    "lasso({}, float alpha, bool positive, Tensor? alphas=None, float l2=0.0, *, "
    "Tensor? mask=None)",
    lasso_job,
)
GROUP_LASSO = _define(
    "group_lasso({}, int[] groups, float alpha, float l1, bool positive, float? tol, int max_iter)",
    group_lasso_job,
)


def _empty_gradients(
    grad: Tensor,
    x: Tensor,
    dictionary: Tensor,
    z: Tensor,
    l2: float,
    mask: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = math_dtype(args.code_dtype(x, dictionary))
    args.check_mask(mask, x)
    shape = (x.shape[0], dictionary.shape[0])
    if z.shape != shape or grad.shape != shape or not z.device == grad.device == x.device:
        raise ValueError(f"z and grad must have shape {shape}, and be on the device of x.")
    shapes = zip((x.shape, dictionary.shape, dictionary.shape[:1]), wanted, strict=True)
    dx, dd, dalpha = (x.new_empty(shape if want else 0, dtype=dtype) for shape, want in shapes)
    return dx, dd, dalpha


@torch.no_grad()
def _gradients(
    grad: Tensor,
    x: Tensor,
    dictionary: Tensor,
    z: Tensor,
    l2: float,
    mask: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """With b of `Coder.on_support`:  dx = bD,  dD = bᵀ(x − zD) − zᵀ(bD),  dalpha = −b·sign(z)."""
    dx, dd, dalpha = _empty_gradients(grad, x, dictionary, z, l2, mask, wanted)
    atoms = dictionary.to(dx.dtype).contiguous()
    coder = Coder(atoms, Solver.support, l2=number("l2", l2))
    dd.zero_(), dalpha.zero_()
    with full_precision(x.device):
        for first in range(0, len(x), coder.most_rows):
            rows = slice(first, first + coder.most_rows)
            known = None if mask is None else mask[rows]
            codes, b = coder.on_support(z[rows], grad[rows], known)
            back = b.subtract_from(None, atoms)  # −bD
            if known is not None:
                back.masked_fill_(~known, 0)
            if wanted[0]:
                torch.neg(back, out=dx[rows])
            if wanted[1]:
                residual = codes.subtract_from(x[rows].to(atoms.dtype), atoms)
                b.add_products(residual if known is None else residual.masked_fill_(~known, 0), dd)
                codes.add_products(back, dd)
            if wanted[2]:
                (signed := b.trimmed()).values.mul_(codes.filled().sign())
                signed.add_products(atoms.new_full((len(back), 1), -1), dalpha[:, None])
    return dx, dd, dalpha


_GRADIENTS = define(
    "_code_gradients(Tensor grad, Tensor x, Tensor dictionary, Tensor z, float l2, Tensor? mask, "
    "bool[] wanted) -> (Tensor, Tensor, Tensor)",
    _gradients,
    _empty_gradients,
)


class WithGradients(torch.autograd.Function):
    """Gives codes the gradient that their optimality conditions imply, on a fixed support."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dictionary: Tensor,
        alphas: Tensor | None,
        z: Tensor,
        l2: float,
        mask: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(x, dictionary, alphas, z, mask)
        ctx.l2 = l2
        return z.clone()  # which the caller may change in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, dictionary, alphas, z, mask = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[:3])
        found = _GRADIENTS(grad, x, dictionary, z, ctx.l2, mask, wanted)
        pairs = zip(found, (x, dictionary, alphas), wanted, strict=True)
        return (
            *(g.sum_to_size(t.shape).to(t.dtype) if want else None for g, t, want in pairs),
            None,
            None,
            None,
        )
