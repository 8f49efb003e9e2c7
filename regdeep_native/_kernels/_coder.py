"""Scales a dictionary and its signals for the sparse solvers, and runs them a chunk at a time."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import _C
from .._utils.checks import finite_message
from .._utils.devices import full_precision, send
from . import _backend, _faults
from ._backend import Solver
from ._codes import Codes

# The values of Outcome in csrc/sparse/args.h.
_UNFINISHED, _SHORT, _DOUBTFUL = 1, 2, 3
_UNFINISHED_ON_GPU = {
    False: "Some sparse codes did not converge, and are NaN.",
    True: "Some group lasso codes did not converge. Raise max_iter or tol.",
}
_SHORT_ADVICE = (
    "as no further atom lowers the residual by more than rounding. Raise tol, or use more varied "
    "atoms or float64."
)
# The most atoms in a code of the elastic net, which the rank of the dictionary does not bound.
MOST_IN_A_CODE = 8192


class Problem(NamedTuple):
    """What all signals share. The fields are those of SparseCode in csrc/sparse/args.h."""

    solver: Solver
    real_atoms: int
    features: int
    capacity: int
    most_iterations: int
    positive: bool
    tol: float
    relative: bool
    capped: bool
    lengths: Tensor
    penalty: Tensor
    ridge: Tensor | None
    favour: Tensor | None
    starts: Tensor | None
    group_penalty: Tensor | None


class Chunk(NamedTuple):
    """Rows, with what belongs to each."""

    x: Tensor
    mask: Tensor | None = None  # bools, True where a value is known
    tols: Tensor | None = None  # in float64
    pull: Tensor | None = None  # (rows, atoms): it adds  −pull·z  to the objective

    def split(self, size: int) -> Iterator["Chunk"]:
        if len(self.x) <= size:
            yield self
            return
        for first in range(0, len(self.x), size):
            rows = slice(first, first + size)
            yield Chunk(self.x[rows], *(t if t is None else t[rows] for t in self[1:]))


class Coder:
    """Runs OMP, or minimises

        ½‖x − zD‖² + ½ z·extra·zᵀ + alpha‖z‖₁ + ½ l2‖z‖² + group_alpha Σ_g ‖z_g‖

    The dictionary is in float32 or float64, and all shapes have been checked. `alpha` may be a
    float64 tensor. `tol` is OMP's squared residual, or the group lasso's relative subgradient.
    Without `by_angle`, OMP favours long atoms, and the group lasso does not even out their lengths.
    Without `warns`, nothing is said of codes that miss OMP's `tol`.
    """

    def __init__(
        self,
        dictionary: Tensor,
        solver: Solver,
        *,
        sparsity: int = 0,
        alpha: float | Tensor = 0.0,
        l2: float = 0.0,
        positive: bool = False,
        extra: Tensor | None = None,
        groups: Sequence[int] = (),
        group_alpha: float = 0.0,
        tol: float | None = None,
        relative: bool = False,
        max_iter: int = 0,
        working_set: bool = True,
        by_angle: bool = True,
        warns: bool = True,
    ) -> None:
        self.backend, self.solver = _backend.select(dictionary.device), solver
        self.count, self.positive, self.warns = len(dictionary), bool(positive), warns
        self.extra, self.order, self.curvature, starts = extra, None, None, None
        capacity = sparsity or min(dictionary.shape)
        if extra is not None or l2:
            capacity = min(self.count, MOST_IN_A_CODE) if l2 else self.count
        max_iter = max_iter or 1000 + 100 * capacity + self.count

        lengths, grouped = (
            dictionary.new_empty(self.count, dtype=torch.float64),
            solver is Solver.group_lasso,
        )
        atoms = self._scaled("dictionary", dictionary, lengths=lengths)[0]
        # On a GPU, one NaN atom spoils every code, and not its column alone.
        self.poison = 0 * lengths.sum() if self.backend.is_cuda else None
        if grouped:
            counts = torch.tensor([0, *torch.tensor(groups).bincount().tolist()])
            starts = send(counts.cumsum(0), dictionary.device)
            self.order = send(torch.tensor(groups).argsort(stable=True), dictionary.device)
            # One length for all atoms keeps the proximal step simple.
            own, longest = lengths, lengths.amax()
            longest = torch.where(longest == 0, 1, longest)
            uneven = ((4 * own < longest) & (own > 0)).any() & by_angle
            lengths = torch.where(uneven & (own > 0), own, longest)
            atoms *= (own / lengths).to(atoms.dtype)[:, None]
            most = (
                128 if self.backend.is_cuda else 256
            )  # a warp keeps its working set's Gram matrix
            capacity = min(self.count // 2, most) if working_set else 0
        elif extra is not None:  # which may give a zero atom a use
            lengths = torch.where(lengths == 0, 1, lengths)
        self.lengths = lengths
        self.atoms = self._arranged(atoms.T).T.contiguous() if grouped or self.count % 16 else atoms

        favour = None
        if solver is Solver.omp and not by_angle:
            favour = self._arranged(
                (lengths / lengths.amax()).nan_to_num(1).to(atoms.dtype).clamp_min(1e-20), 1
            )
        self.problem = Problem(
            solver=solver,
            real_atoms=self.count,
            features=dictionary.shape[1],
            capacity=capacity,
            most_iterations=max_iter,
            positive=self.positive,
            tol=-1.0 if tol is None else tol,
            relative=bool(relative) or grouped,
            capped=sparsity > 0,
            lengths=self._arranged(lengths, 1),
            penalty=self._arranged(torch.div(alpha, lengths), torch.inf),
            ridge=self._arranged((l2 / lengths / lengths).clamp(max=1e30)) if l2 else None,
            favour=favour,
            starts=starts,
            group_penalty=self._arranged(group_alpha / lengths) if grouped else None,
        )
        self.most_rows = max(64, 2 ** (21 if dictionary.is_cpu else 25) // max(self.atoms.shape))

    def __call__(self, x: Tensor, pull: Tensor | None = None) -> Tensor:
        """Dense codes."""
        return self.dense([Chunk(x, pull=pull)], self.atoms.new_empty((len(x), self.count)))

    def dense(self, chunks: Iterable[Chunk], out: Tensor) -> Tensor:
        """Fills the contiguous `out` with the codes of all chunks."""
        first, misses = 0, [0, 0]
        for chunk in self._split(chunks):
            part = out[first : (first := first + len(chunk.x))]
            if part.dtype == self.atoms.dtype:
                self._solve(chunk, part, misses)
            else:
                part.copy_(self._solve(chunk, self.atoms.new_empty(part.shape), misses))
        self._warn(misses, first)
        return out

    def compact(self, x: Tensor, pull: Tensor | None = None) -> Codes:
        """The codes of rows that are few enough to have `capacity` places each."""
        if self.solver is Solver.group_lasso:
            return Codes.of(self(x, pull))
        codes, first, misses = Codes.empty(self.atoms, len(x), self.problem.capacity), 0, [0, 0]
        for chunk in self._split([Chunk(x, pull=pull)]):
            rows = slice(first, first := first + len(chunk.x))
            self._solve(chunk, Codes(*(part[rows] for part in codes)), misses)
        self._warn(misses, first)
        return codes

    def csr(self, chunks: Iterable[Chunk], dtype: torch.dtype) -> Tensor:
        """The codes of all chunks, of which no more than one is ever dense."""
        misses, none = [0, 0], self.atoms.new_empty(0, dtype=torch.int32)
        counts, atoms, values = [none], [none], [none.to(dtype)]
        for chunk in self._split(chunks):
            codes = self._solve(
                chunk, Codes.empty(self.atoms, len(chunk.x), self.problem.capacity), misses
            )
            _, columns, entries = codes.entries()
            counts.append(codes.counts)
            atoms.append(columns)
            values.append(entries.to(dtype))
        starts = F.pad(torch.cat(counts).cumsum(0), (1, 0))
        self._warn(misses, len(starts) - 1)
        return torch.sparse_csr_tensor(
            starts, torch.cat(atoms).long(), torch.cat(values), (len(starts) - 1, self.count),
            device=starts.device, check_invariants=False,
        )  # fmt: skip

    def on_support(self, z: Tensor, slopes: Tensor, mask: Tensor | None) -> tuple[Codes, Codes]:
        """z, and the b that solves  (D_S D_Sᵀ + l2·I) b_S = slopes_S  on each row's support S."""
        b = Codes.empty(self.atoms, len(z), self.problem.capacity)
        values, dtype = torch.empty_like(b.values), self.atoms.dtype
        fields = {"support": _backend.dense(z, dtype), "slopes": _backend.dense(slopes, dtype)}
        self._run(len(z), mask, compact=b, companions=values, **fields)
        return b._replace(values=values), b

    @contextlib.contextmanager
    def doubled(self, members: Tensor) -> Iterator[None]:
        """Adds the overlaps among these atoms to `extra` for a while. The Gram matrix stays."""
        members = members if self.order is None else self._places[members]
        block = (members[:, None], members)
        before, curvature = self.gram[block], self.curvature  # which comes with the Gram matrix
        self.gram[block] = 2 * before
        if curvature is not None:
            self.curvature = torch.maximum(
                curvature, self.gram[members].abs().sum(1).amax().double()
            )
        try:
            yield
        finally:
            self.gram[block], self.curvature = before, curvature

    @functools.cached_property
    def gram(self) -> Tensor:
        gram = self.atoms.new_empty((len(self.atoms), len(self.atoms)))
        size = self._at_once
        for first in range(0, len(gram), size):
            self._correlate(self.atoms[first : first + size], gram[first : first + size])
        if self.extra is not None and self.extra.numel():
            scaled = (self.extra / self.lengths / self.lengths[:, None]).to(gram.dtype)
            gram += self._arranged(self._arranged(scaled).T)
        if self.solver is Solver.group_lasso:
            sums = torch.linalg.vector_norm(gram, 1, dim=1)
            self.curvature = sums.amax().double().clamp_min(1)[None]
        return gram

    @property
    def _at_once(self) -> int:
        """The rows in a product that is short enough to let Ctrl-C in."""
        return max(64, 2**32 // self.atoms.numel()) if self.atoms.is_cpu else len(self.atoms)

    @functools.cached_property
    def _places(self) -> Tensor:
        assert self.order is not None
        return self.order.argsort()

    @functools.cached_property
    def _columns(self) -> Tensor:
        return self.atoms.T.contiguous()

    @functools.cached_property
    def _squares(self) -> Tensor:
        return self._columns.square()

    def _split(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        size = min(self.most_rows, self._at_once) if self.atoms.is_cpu else self.most_rows
        return (part for chunk in chunks for part in chunk.split(size) if len(part.x))

    def _arranged(self, columns: Tensor, padding: float = 0) -> Tensor:
        """A column for each atom, in the kernel's order and with its padding."""
        columns = columns if self.order is None else columns[..., self.order]
        return F.pad(columns, (0, -self.count % 16), value=padding) if self.count % 16 else columns

    def _scaled(
        self, name: str, rows: Tensor, mask: Tensor | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The rows, padded and divided as ScaleRows in csrc/sparse/args.h says, and their sizes."""
        scaled = rows.new_empty((len(rows), rows.shape[1] + -rows.shape[1] % 16))
        sizes = rows.new_empty((len(rows), 2), dtype=torch.float64)
        _C.scale_rows(
            self.backend,
            input=_backend.dense(rows, rows.dtype),
            result=scaled,
            mask=mask,
            sizes=sizes,
            lengths=lengths,
        )
        if self.backend.is_cuda:
            _faults.screen(sizes, 0, _faults.LARGEST[sizes.dtype], finite_message(name))
        elif math.isnan(sizes.sum()):
            raise ValueError(finite_message(name))
        return scaled, sizes

    def _correlate(self, x: Tensor, out: Tensor) -> Tensor:
        if self.backend.is_cuda:
            with full_precision(x.device):
                return torch.mm(x, self.atoms.T, out=out)
        _C.correlate(self.backend, input=x, dictionary=self.atoms, result=out)
        return out

    def _solve(self, chunk: Chunk, out: Any, misses: list[int]) -> Any:
        """Fills `out`, a dense tensor or Codes, and counts the unfinished and the short codes."""
        mask = None if chunk.mask is None else chunk.mask.contiguous()
        x, sizes = self._scaled("x", chunk.x.to(self.atoms.dtype), mask)
        if self.poison is not None:
            sizes[:, 1] += self.poison
        targets = (
            None if mask is not None else self._correlate(x, x.new_empty((len(x), len(self.atoms))))
        )
        if chunk.pull is not None and targets is not None:
            pull = self._arranged(chunk.pull / sizes[:, :1].to(x.dtype) / self.lengths.to(x.dtype))
            targets += pull
            sizes[:, 1] = torch.maximum(sizes[:, 1], pull.abs().amax(1).double().square())
        grouped = self.solver is Solver.group_lasso
        fields = {} if grouped else {"compact" if isinstance(out, Codes) else "dense": out}
        outcomes, counts = self._run(
            len(x), mask, input=x, sizes=sizes, targets=targets, tols=chunk.tols, **fields
        )
        if grouped and targets is not None:
            codes = targets[:, self._places].div_(self.lengths.to(x.dtype))
            torch.mul(codes, sizes[:, :1].to(x.dtype), out=out)
        if counts is not None:
            misses[0] += counts[_UNFINISHED]
            misses[1] += counts[_SHORT]
            return out
        # To count them would wait for the GPU.
        _faults.screen(outcomes == _UNFINISHED, 0, 0, _UNFINISHED_ON_GPU[grouped], warns=True)
        if (
            self.warns
            and self.solver is Solver.omp
            and (self.problem.tol >= 0 or chunk.tols is not None)
        ):
            message = f"Some codes stop short of tol, {_SHORT_ADVICE}"
            _faults.screen(outcomes == _SHORT, 0, 0, message, warns=True)
        return out

    def _run(
        self, rows: int, mask: Tensor | None, **fields: Any
    ) -> tuple[Tensor, list[int] | None]:
        """Each row's outcome and, on the CPU, the count of each kind."""
        outcomes = self.atoms.new_empty(rows, dtype=torch.uint8)
        plain = self.extra is None and self.solver is not Solver.group_lasso
        run = functools.partial(
            _C.sparse_code, self.backend, problem=self.problem, outcomes=outcomes,
            dictionary=self.atoms if plain else None, **fields,
        )  # fmt: skip

        def tally() -> list[int] | None:
            return outcomes.bincount(minlength=4).tolist() if outcomes.is_cpu else None

        if mask is not None:
            run(columns=self._columns, squares=self._squares, mask=mask.contiguous())
            return outcomes, tally()
        run(gram=self.gram, curvature=self.curvature)
        counts = tally()
        if plain and (counts is None or counts[_DOUBTFUL]):
            run(columns=self._columns, only_doubtful=True)
            counts = tally()
        return outcomes, counts

    def _warn(self, misses: list[int], rows: int) -> None:
        unfinished, short = misses
        if unfinished:
            advice = ". Nearly dependent atoms can cause that: remove some, or raise alpha or l2."
            if self.solver is Solver.group_lasso:
                advice = f" in {self.problem.most_iterations:,} iterations. Raise max_iter or tol."
            elif self.problem.ridge is not None and self.count > MOST_IN_A_CODE:
                advice += f" A code holds at most {MOST_IN_A_CODE:,} atoms."
            message = f"{unfinished} of {rows} codes did not converge{advice}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        if short and self.warns:
            warnings.warn(
                f"{short} of {rows} codes stop short of tol, {_SHORT_ADVICE}", stacklevel=3
            )
