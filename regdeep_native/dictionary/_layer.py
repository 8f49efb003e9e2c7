"""The interface of a layer, and what the built-in ones have in common."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import ops
from .._args.sparse import MAX_ATOMS
from .._data.arrays import as_tensor
from .._data.masks import read_masked
from .._data.stored import StoredRows
from .._data.streams import is_stream
from .._kernels import CodeSolver, Solver, keeping
from .._state.rollback import rollback
from .._state.stored import Stored
from .._utils import ranks
from .._utils.checks import check_finite, integer, math_dtype, number, same_device
from .._utils.devices import full_precision, refuse_mps
from ._calls import Call
from ._samples import Samples, unit_rows
from ._updates import code_and_fill

_Self = TypeVar("_Self", bound="Learned")
# The value of each buffer by its name. A list of numbers stands for a tensor of them.
Buffers = dict[str, Any]
Function = Callable[[Tensor], Tensor]
# Data whose largest value is outside this range is fitted in float64, or its squares would be lost.
_SAFE_IN_FLOAT32 = (2.0**-24, 2.0**40)
_SMALLEST = 1e-46


class Layer(nn.Module):
    """What `DeepDictionary` needs of a layer. Implement `fit` and `encode` to add your own.

    A layer that can end a network also has `scores(x)`, which gives (rows, classes). One that
    should get its input as it is, and not as flat rows of unit length, sets `raw_input`.

    Examples:
        >>> class Squares(Layer):
        ...     def fit(self, x, labels=None, **options):
        ...         return self
        ...
        ...     def encode(self, x):
        ...         return x * x
        >>> x, labels = torch.rand(40, 5), torch.arange(40) % 2
        >>> DeepDictionary(Squares(), LCKSVD(4, 2)).fit(x, labels, progress=False)(x).shape
        torch.Size([40, 2])
    """

    raw_input = False

    def fit(self, x: Any, labels: Any = None, **options: Any) -> "Layer":
        """Learn from samples.

        Args:
            x: (rows, ...) samples.
            labels: (rows,) class numbers.
            options: `generator` and `progress`, and also `group` and `sample_weight` if the
                network's `fit` was given them.

        Returns:
            The layer itself.
        """
        raise NotImplementedError

    def encode(self, x: Any) -> Tensor:
        """The dense codes, (rows, ...), found without labels.

        Args:
            x: (rows, ...) samples, as `fit` takes them.
        """
        raise NotImplementedError

    def forward(self, x: Any) -> Tensor:
        return self.encode(x)


class Learned(Stored, Layer):
    """The base of the built-in layers. `_learn` yields the buffers after each step of a fit.

    A layer codes by OMP if it has `sparsity` or `tol`, and otherwise by the lasso. One that ends a
    network has `scores` and `_scorer`.
    """

    atoms: Tensor
    objective: Tensor
    _supervised = False
    _distributed = False
    _atom_dims = 2
    _requires_grad = True
    _most_live = MAX_ATOMS  # atoms beyond these stay zero
    # For layers without these arguments.
    sparsity: int | None = None
    tol: float | None = None
    init: Tensor | None = None
    alpha = l2 = 0.0
    positive = positive_atoms = False

    def __init__(self, n_atoms: int, iterations: int, *more: str, init: Any = None) -> None:
        super().__init__("atoms", "objective", *more)
        self.n_atoms = integer("n_atoms", n_atoms, 1, MAX_ATOMS)
        self.iterations = integer("iterations", iterations, 1)
        if init is not None:
            self.init = as_tensor("init", init).detach().clone()
            if self.init.dim() < 2 or len(self.init) != self.n_atoms:
                raise ValueError(
                    f"init must have a row for each of {self.n_atoms} atoms, got shape "
                    f"{tuple(self.init.shape)}."
                )
            if self.init.is_complex():
                raise TypeError(f"init must hold real numbers, got {self.init.dtype}.")
            check_finite("init", self.init)

    def _kind(self) -> str:
        return class_name(self)

    def extra_repr(self) -> str:
        hidden = ("training", "init")
        public = {k: v for k, v in vars(self).items() if k[0] != "_" and k not in hidden}
        return ", ".join(f"{name}={value!r}" for name, value in public.items())

    def fit(  # type: ignore[override]
        self: _Self,
        x: Any,
        labels: Any = None,
        *,
        generator: torch.Generator | None = None,
        group: Any = None,
        progress: bool = True,
        sample_weight: Any = None,
    ) -> _Self:
        """Learn new atoms on the device of `x`.

        A call that fails changes nothing. After Ctrl-C, the layer has its last finished round.

        Args:
            x: Rows of any shape: a tensor, an array or a data frame, dense or sparse.
            labels: Class numbers from 0, which a supervised layer needs.
            generator: The source of the random draws. By default torch's global one.
            group: For `Multiplicative`, `LCKSVD` and `Ridge`, as for `MOD`: a `torch.distributed`
                group whose ranks each pass a shard. All end with the same layer.
            progress: Whether to show a progress bar.
            sample_weight: (rows,) weights in the objective. A weight of 0 leaves a sample out.

        Returns:
            The layer itself.
        """
        return self._fit(x, labels, generator, group, progress, sample_weight)

    def _refuse_stream(self, x: Any) -> None:
        if is_stream(x) and not isinstance(x, (list, tuple)):
            raise TypeError(
                f"{type(self).__name__} reads its samples many times, so x must be an array, and "
                f"not a {type(x).__name__}. Join the batches, or use Online, which learns from a "
                "stream."
            )

    def _fit(
        self: _Self, x: Any, labels: Any, generator: Any, group: Any, progress: bool,
        sample_weight: Any, **masking: Any,
    ) -> _Self:  # fmt: skip
        """`masking` has the `mask` of a layer that takes one. Others refuse missing values."""
        name = type(self).__name__
        if self._supervised and labels is None:
            raise ValueError(f"{name} is supervised, so fit needs labels.")
        if group is not None and not self._distributed:
            raise ValueError(
                f"{name} takes no group. MOD, KSVD, NMF, Multiplicative, LCKSVD and Ridge do."
            )
        self._refuse_stream(x)
        self._refuse_if_frozen()
        labels = labels if self._supervised else None
        x, known = read_masked("x", x, **masking) if masking else (x, None)
        samples = Samples(x, labels, generator, group, progress, name, sample_weight, known)
        if self._supervised and hasattr(self, "scores") and getattr(self, "final", True):
            samples.check_two_classes()
        if samples.largest < _SMALLEST:
            raise ValueError(
                f"{name} can learn nothing from x, whose largest value is {samples.largest:g}. "
                "Its rows should have about unit length."
            )
        dtype = samples.dtype
        if self._needs_float64(samples):
            samples.compute_in(torch.float64)
        with torch.no_grad(), full_precision(samples.device):
            return self._take_steps(self._steps(samples), dtype, samples)

    def _steps(self, samples: Samples) -> Iterator[Buffers]:
        return self._learn(samples)

    def _needs_float64(self, samples: Samples) -> bool:
        low, high = _SAFE_IN_FLOAT32
        return samples.largest > 0 and not low < samples.largest < high

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # No public hook sees a parent's `.to`, which would fail on our float64 buffers.
        refuse_mps(fn(torch.empty(0, device="cpu")).device)
        return super()._apply(fn, recurse)

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        """Freeze a fitted layer, or thaw it. A network's `fit` and `fine_tune` skip a frozen one.

        Args:
            requires_grad: False to freeze the layer.

        Returns:
            The layer itself.
        """
        self._requires_grad = bool(requires_grad)
        return self

    @property
    def _frozen(self) -> bool:
        return not self._requires_grad and self.atoms.numel() > 0

    def _refuse_if_frozen(self) -> None:
        if self._frozen:
            raise ValueError(
                f"This {type(self).__name__} is frozen. To fit it, call its requires_grad_(True)."
            )

    def _take_steps(
        self: _Self, steps: Iterable[Buffers], dtype: torch.dtype | None, samples: Samples | None
    ) -> _Self:
        """Keeps the last step, also after Ctrl-C. The `samples` must then have codes."""
        learned: Buffers = {}
        try:
            for learned in steps:  # noqa: B007
                pass
            with rollback(self, in_place=()):
                self._commit(learned, dtype)
                if samples is not None:
                    self._check_codes(samples)
        except KeyboardInterrupt:
            if learned:
                with contextlib.suppress(FloatingPointError):
                    self._commit(learned, dtype)
            raise
        return self

    def _commit(self, learned: Buffers, dtype: torch.dtype | None) -> None:
        """Replaces the buffers. Atoms that do not depend on the data's scale return to `dtype`."""
        atoms = learned["atoms"]
        if not (self._supervised or self.raw_input):
            atoms = atoms.to(dtype)
        buffers = {}
        for name, value in (learned | {"atoms": atoms}).items():
            value = torch.stack(value) if isinstance(value, list) else value
            buffers[name] = torch.as_tensor(value, device=atoms.device).contiguous()
        # A sum shows any NaN or infinity, and needs no mask of the size of a Gram matrix.
        sums = [value.sum(dtype=torch.float64) for value in buffers.values()]
        if not torch.stack(sums).isfinite().all():
            raise FloatingPointError(
                f"{type(self).__name__} overflowed. Scale the rows of x to about unit length."
            )
        self._buffers.update(buffers)
        if self.format.device != atoms.device:
            self.to(atoms.device)

    def _forget(self) -> None:
        """Makes the layer unfitted."""
        for name in self._learned:
            setattr(self, name, torch.empty(0, device=self.format.device))

    def _check_codes(self, samples: Samples) -> None:
        """Refuses a penalty or a tolerance that leaves too few samples with a code."""
        if not self._penalties():
            return
        coder = self._coder(atoms := self._atoms())

        def count_in(x: Tensor | StoredRows) -> Tensor:
            z = code_and_fill(samples, coder, x.to(atoms.dtype), atoms)[0]
            if isinstance(x, StoredRows):
                x = x.with_values(x.entries.values != 0).product(atoms.new_ones(x.width))[:, None]
            return torch.stack([x.nan_to_num().any(1).sum(), z.filled().any(1).sum()])

        def count(chunks: Iterable[Tensor | StoredRows]) -> list[int]:
            """The rows that are not zero, and those of them that have a code."""
            own = torch.stack([count_in(x) for x in chunks]).sum(0)
            return ranks.total(samples.group, own)[0].tolist()

        rows, coded = count([samples.part(samples.spaced_index(256))])
        # Many patches of an image are flat, so only a classifier needs a code for most rows.
        if coded >= rows * (0.5 if self._supervised else 0.1):
            return
        rows, coded = count(x for _, x in samples.parts(self.n_atoms))
        message = self._few_codes_message(samples.name, 1 - coded / rows, samples.spaced(256))
        if coded < rows / 2 if self._supervised else coded <= min(self.n_atoms, rows / 10):
            raise ValueError(message)
        if coded < rows / 10:
            warnings.warn(message, stacklevel=5)

    def _penalties(self) -> dict[str, float]:
        """The settings that can leave a sample without a code."""
        names = ("alpha", "group_alpha", "tol")
        return {name: value for name in names if (value := getattr(self, name, None))}

    def _few_codes_message(self, name: str, share: float, some: Tensor) -> str:
        penalties, lengths = self._penalties(), some.double().nan_to_num().norm(dim=1)
        settings = " and ".join(f"{key} is {value:g}" for key, value in penalties.items())
        return (
            f"{name} gives no code to {share:.0%} of the samples: {settings}, and their median "
            f"length is {float(lengths[lengths > 0].median()):.3g}. Lower "
            f"{' and '.join(penalties)}, or scale the rows of x to about unit length."
        )

    def encode(self, x: Any) -> Tensor:
        """The dense codes, (rows, n_atoms), found without labels.

        They pass a gradient to `x` if it needs one.

        Args:
            x: (rows, ...) samples, as `fit` takes them.
        """
        return self._map(x, self._encoder)

    def _learn(self, samples: Samples) -> Iterator[Buffers]:
        raise NotImplementedError

    def _start(self, samples: Samples) -> Tensor:
        """`init` at unit length, or random samples."""
        if self.init is None:
            drawn = samples.draw(self.n_atoms, self._most_live)
            return drawn.abs() if self.positive_atoms else drawn
        if self.init[0].numel() != samples.width:
            raise ValueError(
                f"init must have shape {(self.n_atoms, samples.width)}, got "
                f"{tuple(self.init.shape)}."
            )
        return unit_rows(self.init.flatten(1).to(samples.device, samples.dtype))

    def _coder(self, atoms: Tensor, strict: bool = False) -> CodeSolver:
        """A fit goes on from a code that has not converged. With `strict`, that is an error."""
        if self.sparsity is None and self.tol is None:
            return CodeSolver(
                atoms,
                Solver.lasso,
                alpha=self.alpha,
                l2=self.l2,
                positive=self.positive,
                strict=strict,
            )
        return CodeSolver(
            atoms, Solver.omp, sparsity=self._most_atoms(atoms), tol=self.tol,
            positive=self.positive, strict=False,
        )  # fmt: skip

    def _most_atoms(self, atoms: Tensor) -> int:
        return min(self.sparsity or len(atoms), *atoms.shape)

    def _encoder(self, atoms: Tensor, tracked: bool) -> Function:
        """The function from rows to their codes on `atoms`. If `tracked`, it passes gradients."""
        if tracked:
            return functools.partial(self._tracked_codes, atoms=atoms)
        return self._coder(atoms, strict=True)

    def _tracked_codes(self, x: Tensor, atoms: Tensor, **masking: Any) -> Tensor:
        options: dict[str, Any] = {"positive": self.positive, **masking}
        if self.sparsity is None and self.tol is None:
            return ops.lasso(x, atoms, self.alpha, l2=self.l2, **options)
        return ops.omp(x, atoms, self._most_atoms(atoms), tol=self.tol, **options)

    def _mismatch(self, state: dict[str, Tensor]) -> str | None:
        if "kind" not in state and self._older_kind(state) not in (None, self._kind()):
            return f"it is of {self._older_kind(state)}"
        atoms = state.get("atoms")
        if atoms is None or atoms.numel() == 0:
            return None
        if atoms.dim() != self._atom_dims or not atoms.is_floating_point():
            return f"its atoms are {atoms.dtype} of shape {tuple(atoms.shape)}"
        for name, size in self._leading_sizes(atoms).items():
            if name in state and state[name].shape[:1] != (size,):
                return f"its {name} has shape {tuple(state[name].shape)}, and not {size} rows"
        return None

    def _leading_sizes(self, atoms: Tensor) -> dict[str, int]:
        """The first size of each buffer."""
        own = dict.fromkeys(("atoms", "owners", "classifier"), self.n_atoms)
        return own | {"whitening": atoms[0].numel()}

    def _older_kind(self, state: dict[str, Tensor]) -> str | None:
        """The kind of a state dict that names none, where its contents tell."""
        if int(state.get("format", 1)) == 2 and "owners" in state:
            return "LowRankShared"
        known = ("owners", "classifier", "whitening", "bias")
        others = [name for name in known if name in state and name not in self._learned]
        if others:
            return f"a layer with {others[0]}"
        lacks = "owners" in self._learned and "atoms" in state and "owners" not in state
        return "a layer without owners" if lacks else None

    def _choose(
        self,
        sparsity: int | None,
        alpha: float | None,
        positive: bool,
        tol: Any = None,
        l2: float = 0.0,
    ) -> None:
        pursuit = sparsity is not None or tol is not None
        if pursuit and alpha == 0:  # as the layer's own attribute has it
            alpha = None
        if pursuit == (alpha is not None):
            raise ValueError("pass either sparsity or tol, for OMP, or alpha, for the lasso.")
        self.sparsity = None if sparsity is None else integer("sparsity", sparsity, 1, self.n_atoms)
        self.alpha, self.positive = number("alpha", alpha or 0.0), bool(positive)
        self.tol, self.l2 = None if tol is None else number("tol", tol), number("l2", l2)
        if self.l2 and alpha is None:
            raise ValueError("l2 needs alpha: it is a penalty of the lasso, and not of OMP.")

    def _atoms(self) -> Tensor:
        if self.atoms.numel() == 0:
            raise RuntimeError(
                f"{type(self).__name__} is not fitted. Call fit, or load a state dict."
            )
        return self.atoms.to(math_dtype(self.atoms.dtype))

    def _map(self, x: Any, make: Callable[[Tensor, bool], Function]) -> Tensor:
        """Applies the function `make(atoms, tracked)` to each chunk of flat rows."""
        atoms, call = self._call(x)
        if torch.Size(shape := call.rows.shape).numel() != atoms.shape[1]:
            raise ValueError(f"x must have {atoms.shape[1]} values in each row, got {shape}.")
        size = max(64, min(call.rows.at_once, 2**22 // len(atoms)))
        with keeping(self.atoms):
            function = make(atoms, call.tracked)
            return call.map(lambda chunk: function(chunk.flatten(1).to(atoms)), size, atoms.device)

    def _call(self, x: Any) -> tuple[Tensor, Call]:
        atoms, call = self._atoms(), Call(self, x)
        if call.tensor is not None:
            same_device("x", call.tensor, "the layer", atoms)
        return atoms, call


def class_name(module: nn.Module) -> str:
    """That of the nearest of our own classes, so that a user's subclass loads its state dicts."""
    return next(c.__name__ for c in type(module).__mro__ if c.__module__.startswith(__package__))
