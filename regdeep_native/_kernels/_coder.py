"""Scales a dictionary and its signals for the sparse solvers, and runs them a chunk at a time."""

import time
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import _C
from .._utils.checks import check_finite, finite_message
from .._utils.devices import full_precision, send
from . import _backend, _faults
from ._backend import Solver

_UNFINISHED = {
    False: "Some sparse codes did not converge, and are NaN.",
    True: "Some group lasso codes did not converge. Raise max_iter or tol.",
}


def _finite(name: str, values: Tensor) -> Tensor:
    """`values`, checked. On a GPU, those that are not finite become NaN."""
    if values.is_cpu:
        check_finite(name, values)
        return values
    most, screened = _faults.LARGEST[values.dtype], values.new_empty(values.shape)
    _faults.screen(values, -most, most, finite_message(name), screened)
    return screened


def _scales(rows: Tensor) -> Tensor:
    """The power of two at each row's largest size. Dividing by it is exact."""
    largest = torch.maximum(rows.amax(1), -rows.amin(1))
    return torch.where(largest == 0, 1, largest / (2 * torch.frexp(largest).mantissa))[:, None]


class Coder:
    """Minimises  ½‖x − zD‖² + ½ z·extra·zᵀ + alpha‖z‖₁ + group_alpha Σ_g ‖z_g‖,  or runs OMP.

    The dictionary is in float32 or float64, and all shapes have been checked. `tol` is OMP's
    squared residual, or the group lasso's relative subgradient.
    """

    def __init__(
        self,
        dictionary: Tensor,
        solver: Solver,
        *,
        sparsity: int = 0,
        alpha: float = 0.0,
        positive: bool = False,
        extra: Tensor | None = None,
        groups: Sequence[int] = (),
        group_alpha: float = 0.0,
        tol: float = 0.0,
        relative: bool = False,
        max_iter: int = 0,
        working_set: bool = True,
    ) -> None:
        self.backend, self.solver = _backend.select(dictionary.device), solver
        self.positive, self.tol, self.relative = bool(positive), tol, relative
        self.count = len(dictionary)
        self.capacity = sparsity or (min(dictionary.shape) if extra is None else self.count)
        self.max_iter = max_iter or 1000 + 100 * self.capacity
        dictionary = dictionary.contiguous()  # a norm's rounding depends on the layout
        scales = _finite("dictionary", _scales(dictionary))
        lengths = (dictionary / scales).norm(dim=1, keepdim=True).double() * scales
        self.order = self.starts = self.curvature = None
        if solver is Solver.group_lasso:  # its penalty allows only one scale for all atoms
            sizes = torch.tensor([0, *torch.tensor(groups).bincount().tolist()])
            self.starts = send(sizes.cumsum(0), dictionary.device)
            self.order = send(torch.tensor(groups).argsort(stable=True), dictionary.device)
            lengths = lengths.amax().expand_as(lengths)
        if self.backend.is_cuda:  # one NaN atom spoils every code, and not its column alone
            lengths = lengths + 0 * scales.amin()
        self.lengths = torch.where(lengths == 0, 1, lengths).T
        self.atoms = self._arranged((dictionary / self.lengths.T).to(dictionary.dtype).T).T
        self.atoms = self.atoms.contiguous()
        self.gram = self._correlate(self.atoms)
        if extra is not None:
            scaled = (extra / self.lengths / self.lengths.T).to(self.gram.dtype)
            self.gram += self._arranged(self._arranged(scaled).T)
        if solver is Solver.group_lasso:
            self.curvature = self.gram.abs().sum(1).amax().double().clamp_min(1)[None]
        # The penalties are shares of `self.alpha`, which each signal's scale then divides.
        whole, longest = max(alpha, group_alpha), self.lengths.amax()
        self.alpha, self.group_alpha = whole / longest, group_alpha / (whole or 1)
        shares = (alpha / (whole or 1) * longest / self.lengths).clamp(max=1e30)
        self.penalty = self._arranged(shares.to(self.gram.dtype))[0].contiguous()
        self.most_rows = max(256, 2 ** (21 if dictionary.is_cpu else 25) // max(self.atoms.shape))
        each = min(16, 1 + 2**29 // (self.capacity**2 * self.count))  # if every code is full
        self.rows = each * self.backend.threads if dictionary.is_cpu else self.most_rows
        if solver is Solver.group_lasso:  # of its working set, whose Gram matrix a warp keeps
            most = 128 if self.backend.is_cuda else 256
            self.capacity = min(self.count // 2, most) if working_set else 0

    def __call__(self, x: Tensor, pull: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Dense codes. `pull`, (rows, atoms), adds  −pull·z  to the objective."""
        out = self.gram.new_empty((len(x), self.count)) if out is None else out
        first, unfinished = 0, 0
        room = self.gram.new_empty((min(len(x), self.most_rows), x.shape[1]))
        while first < len(x):
            part, began = slice(first, first + self.rows), time.perf_counter()
            extra = None if pull is None else pull[part]
            unfinished += self._solve(x[part], extra, room, out[part])
            first += self.rows
            # A signal's cost is not known beforehand. Calls of a fifth of a second let Ctrl-C in.
            if x.is_cpu and first <= len(x):
                fitting = int(0.2 * self.rows / (time.perf_counter() - began))
                self.rows = max(self.backend.threads, min(fitting, 16 * self.rows, self.most_rows))
        if unfinished:
            warnings.warn(
                f"{unfinished} of {len(x)} codes did not converge in {self.max_iter:,} iterations."
                + " Raise max_iter or tol." * (self.solver is Solver.group_lasso),
                RuntimeWarning,
                stacklevel=2,
            )
        return out

    def _arranged(self, columns: Tensor) -> Tensor:
        """A column for each atom, in the kernel's order and with its padding."""
        columns = columns if self.order is None else columns[:, self.order]
        return F.pad(columns, (0, -self.count % 16))

    def _correlate(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """The products with the atoms, in the contiguous `out` if its shape and dtype suit."""
        shape = (len(x), len(self.atoms))
        if out is None or (out.shape, out.dtype) != (shape, x.dtype):
            out = x.new_empty(shape)
        if self.backend.is_cuda:
            with full_precision(x.device):
                return torch.mm(x, self.atoms.T, out=out)
        _C.correlate(self.backend, input=x.contiguous(), dictionary=self.atoms, result=out)
        return out

    def _solve(self, x: Tensor, pull: Tensor | None, room: Tensor, out: Tensor) -> int:
        x = x.to(self.gram.dtype)
        scales = _finite("x", _scales(x))
        x = torch.div(x, scales, out=room[: len(x)])
        codes, size, wide = self._correlate(x, out), x.norm(dim=1).double(), scales[:, 0].double()
        if pull is not None:
            pull = self._arranged(pull / scales / self.lengths.to(x.dtype))
            codes += pull
            size = torch.maximum(size, pull.abs().amax(1))
        if self.solver is Solver.group_lasso:
            goal = self.tol * size
        else:
            goal = (self.tol * size).square() if self.relative else self.tol / wide / wide
        terms = torch.stack([size.square(), (self.alpha / wide).clamp(max=1e30), goal], 1)

        unfinished = x.new_empty(len(x), dtype=torch.bool)
        _C.sparse_code(
            self.backend,
            gram=self.gram,
            codes=codes,
            starts=self.starts,
            solver=self.solver,
            capacity=self.capacity,
            positive=self.positive,
            penalty=self.penalty,
            terms=terms,
            group_penalty=self.group_alpha,
            curvature=self.curvature,
            most_iterations=self.max_iter,
            unfinished=unfinished,
        )
        codes = codes[:, : self.count]
        if self.order is not None:
            codes = torch.empty_like(codes).index_copy_(1, self.order, codes)
        torch.mul(codes.div_(self.lengths.to(x.dtype)), scales, out=out)
        if x.is_cpu:
            return int(unfinished.sum())
        # To count them would wait for the GPU.
        iterative = self.solver is Solver.group_lasso
        if not iterative:
            out.masked_fill_(unfinished[:, None], torch.nan)
        _faults.screen(unfinished, 0, 0, _UNFINISHED[iterative], warns=True)
        return 0
