"""The operators behind `omp`, `lasso` and `group_lasso`, with their gradients."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._args import sparse as args
from .._kernels import (
    LARGEST,
    Chunk,
    CodeSolver,
    Operator,
    Solver,
    WideningSolver,
    check_range,
    code_gradients,
    constant,
)
from .._utils.checks import integer, math_dtype, number
from .._utils.devices import refuse_mps

# The results of BACKWARD, as `code_gradients` names them.
GRADIENTS = ("x", "dictionary", "l1", "l2", "group_alpha")


class Coding:
    """An operator that gives codes, with its solver, autograd and vmap.

    Args:
        schema: It takes `x` and `dictionary`, its other tensors, and then its settings.
        terms: The part that each of those other tensors plays, as BACKWARD's schema names it.
        solver: From the count of rows, the atoms, and the arguments after `dictionary` (but for
            the mask), this checks them and builds the solver.
    """

    def __init__(
        self, schema: str, terms: Sequence[str], solver: Callable[..., CodeSolver]
    ) -> None:
        self.names, self.solver = ("x", "dictionary", *terms), solver
        self.operator = Operator(schema)
        self.operator.register_fake(_empty_codes)
        self.operator.register_kernel(self._kernel)
        self.operator.register_autograd(self._backward, self._setup_context)
        self.operator.register_vmap(self._vmap)

    def _kernel(self, x: Tensor, dictionary: Tensor, *rest: Any) -> Tensor:
        codes, mask = _empty_codes(x, dictionary), None
        if "mask" in self.names:
            mask, rest = rest[0], rest[1:]
            args.check_mask(mask, x)
        solver = self.solver(len(x), dictionary.to(math_dtype(codes.dtype)), *rest)
        return solver.dense([Chunk(x, mask)], codes)

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        # The copy lets the caller change the codes in place.
        ctx.save_for_backward(output.detach().clone(), *inputs[: len(self.names)])
        ctx.count = len(inputs)

    def _backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        z, *tensors = ctx.saved_tensors
        given = dict(zip(self.names, tensors, strict=True))
        wanted = [name for name, needs in zip(given, ctx.needs_input_grad, strict=False) if needs]
        inputs = map(given.get, ("x", "dictionary", "mask", "l2", "groups", "group_alpha"))
        found = BACKWARD.dispatch(grad, z, *inputs, [name in wanted for name in GRADIENTS])
        kept = {name: g for name, g in zip(GRADIENTS, found, strict=True) if name in wanted}
        return *shaped_like(kept, given), *[None] * (ctx.count - len(given))

    def _vmap(self, info: Any, dims: tuple[Any, ...], x: Tensor, *rest: Any) -> tuple[Tensor, int]:
        given = dict(zip(self.names[1:], rest, strict=False))
        per_row = [t for t in (given.get("mask"), given.get("tol")) if t is not None and t.dim()]
        if per_row or any(isinstance(dim, int) for dim in dims[1:]):
            return torch.stack(_one_by_one(self.operator, info, dims, x, *rest)), 0
        x = x.movedim(dims[0], 0)
        return self.operator.overload(x.flatten(0, 1), *rest).unflatten(0, x.shape[:2]), 0


def shaped_like(found: dict[str, Tensor], given: dict[str, Any]) -> list[Tensor | None]:
    """For each of the `given` tensors, its gradient in its own shape, dtype and device, or None."""
    gradients: dict[str, Tensor | None] = dict.fromkeys(given)
    for name, gradient in found.items():
        like = given[name]
        if like.numel() == 1:
            gradient = gradient.sum().reshape(like.shape)
        gradients[name] = gradient.to(like.device, like.dtype)
    return list(gradients.values())


def _one_by_one(operator: Operator, info: Any, dims: tuple[Any, ...], *inputs: Any) -> list[Any]:
    pairs = list(zip(inputs, dims, strict=True))
    return [
        operator.overload(*(t.select(dim, i) if isinstance(dim, int) else t for t, dim in pairs))
        for i in range(info.batch_size)
    ]


def _empty_codes(x: Tensor, dictionary: Tensor, *_: Any) -> Tensor:
    dtype = args.code_dtype(x, dictionary)
    return x.new_empty((x.shape[0], dictionary.shape[0]), dtype=dtype)


def _amount(name: str, values: Tensor, like: Tensor, count: int = 1, what: str = "") -> Any:
    """A penalty or a tolerance, as a number or as `count` values in float64.

    A GPU reports a bad value later, and makes it NaN.
    """
    if values.is_cpu and values.dim() == 0:
        return number(name, values.item())
    refuse_mps(values.device)
    values = args.one_for_each(name, values.detach(), count, what).double().contiguous()
    if values.is_cpu:
        args.check_amounts(name, values)
        return constant(values, like.device)
    checked = like.new_empty(count, dtype=torch.float64)
    values, message = values.to(like.device), args.amounts_message(name)
    check_range(values, 0, LARGEST[torch.float64], message, checked)
    return checked


def _labels(groups: Tensor, atoms: Tensor) -> Tensor:
    args.check_labels(groups, atoms)
    return constant(groups, atoms.device)


def _omp_solver(
    rows: int, atoms: Tensor, tol: Tensor | None, sparsity: int | None, relative: bool,
    positive: bool,
) -> CodeSolver:  # fmt: skip
    return CodeSolver(
        atoms,
        Solver.omp,
        sparsity=args.most_atoms(atoms, sparsity, tol) or 0,
        tol=None if tol is None else _amount("tol", tol, atoms, rows, "rows"),
        relative=relative,
        positive=positive,
    )


def _lasso_solver(
    rows: int, atoms: Tensor, alpha: Tensor, l2: Tensor | None, positive: bool
) -> CodeSolver:
    return CodeSolver(
        atoms,
        Solver.lasso,
        alpha=_amount("alpha", alpha, atoms, len(atoms), "atoms"),
        l2=0.0 if l2 is None else _amount("l2", l2, atoms),
        positive=positive,
    )


def _group_lasso_solver(
    rows: int, atoms: Tensor, groups: Tensor, alpha: Tensor, l1: Tensor, positive: bool,
    tol: float | None, max_iter: int,
) -> CodeSolver:  # fmt: skip
    def widen() -> CodeSolver:
        return _group_lasso_solver(
            rows, atoms.double(), groups, alpha, l1, positive, None, max_iter
        )

    widens = tol is None and atoms.dtype == torch.float32
    make: Any = functools.partial(WideningSolver, widen) if widens else CodeSolver
    tol, slack = args.group_tolerance(tol, atoms.dtype)
    return make(
        atoms,
        Solver.group_lasso,
        alpha=_amount("l1", l1, atoms),
        positive=positive,
        groups=_labels(groups, atoms),
        group_alpha=_amount("alpha", alpha, atoms),
        tol=tol,
        slack=slack,
        max_iter=integer("max_iter", max_iter, 1),
    )


OMP = Coding(
    "omp(Tensor x, Tensor dictionary, Tensor? mask, Tensor? tol, int? sparsity, bool relative, "
    "bool positive) -> Tensor",
    ("mask", "tol"),
    _omp_solver,
)
LASSO = Coding(
    "lasso(Tensor x, Tensor dictionary, Tensor? mask, Tensor alpha, Tensor? l2, bool positive) -> "
    "Tensor",
    ("mask", "l1", "l2"),
    _lasso_solver,
)
GROUP_LASSO = Coding(
    "group_lasso(Tensor x, Tensor dictionary, Tensor groups, Tensor alpha, Tensor l1, "
    "bool positive, float? tol, int max_iter) -> Tensor",
    ("groups", "group_alpha", "l1"),
    _group_lasso_solver,
)

BACKWARD = Operator(
    "sparse_code_backward(Tensor grad, Tensor z, Tensor x, Tensor dictionary, Tensor? mask, "
    "Tensor? l2, Tensor? groups, Tensor? group_alpha, bool[] wanted) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    public_name="lasso",
)


@BACKWARD.register_fake
def _empty_gradients(
    grad: Tensor, z: Tensor, x: Tensor, dictionary: Tensor, mask: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    dtype, wanted = math_dtype(args.code_dtype(x, dictionary)), rest[-1]
    args.check_mask(mask, x)
    shape = (x.shape[0], dictionary.shape[0])
    if z.shape != shape or grad.shape != shape or not z.device == grad.device == x.device:
        raise ValueError(f"z and grad must have shape {shape}, and be on the device of x.")
    shapes = (x.shape, dictionary.shape, dictionary.shape[:1], (), ())
    dtypes = (dtype, dtype, torch.float64, torch.float64, torch.float64)
    return tuple(
        x.new_empty(shape if want else 0, dtype=dtype)
        for shape, dtype, want in zip(shapes, dtypes, wanted, strict=True)
    )


@BACKWARD.register_kernel
def _gradients(
    grad: Tensor, z: Tensor, x: Tensor, dictionary: Tensor, mask: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    def read(size: int) -> Iterable[tuple[Chunk, Tensor, Tensor]]:
        return zip(Chunk(x, mask).split(size), z.split(size), grad.split(size), strict=True)

    *terms, wanted = rest
    empty = _empty_gradients(grad, z, x, dictionary, mask, [False] * len(GRADIENTS))
    names = [name for name, want in zip(GRADIENTS, wanted, strict=True) if want]
    found = gradients_in_chunks(read, len(x), dictionary.to(empty[0].dtype), names, *terms)
    return tuple(found.get(name, none) for name, none in zip(GRADIENTS, empty, strict=True))


BACKWARD.refuse_second_derivative()


@BACKWARD.register_vmap
def _batched_gradients(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, Any]:
    found = zip(*_one_by_one(BACKWARD, info, dims, *inputs), strict=True)
    return tuple(map(torch.stack, found)), (0,) * len(GRADIENTS)


def gradients_in_chunks(
    read: Callable[[int], Iterable[tuple[Chunk, Tensor, Tensor]]], rows: int, atoms: Tensor,
    wanted: Sequence[str], l2: Tensor | None, groups: Tensor | None, group_alpha: Tensor | None,
) -> dict[str, Tensor]:  # fmt: skip
    """`code_gradients`, for terms that are still to be checked."""
    labels = None if groups is None else _labels(groups, atoms)
    ridge = 0.0 if l2 is None else _amount("l2", l2, atoms)
    alpha = 0.0 if group_alpha is None else _amount("alpha", group_alpha, atoms)
    return code_gradients(read, rows, atoms, wanted, ridge, labels, alpha)
