"""The interface of a layer, and what the built-in ones have in common."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._args.sparse import MAX_ATOMS
from .._kernels import Coder, Solver
from .._utils.checks import integer, math_dtype, number, same_device
from .._utils.devices import full_precision
from .._utils.rows import Rows
from .._utils.stored import Stored
from ._samples import Samples

_Self = TypeVar("_Self", bound="Learned")


class Layer(nn.Module):
    """What `DeepDictionary` needs of a layer. Implement `fit` and `encode` to add your own.

    A layer that can end a network also has `scores(x)`, which gives (rows, classes). One that
    should get its input as it is, and not as flat rows of unit length, sets `raw_input`.

    Example:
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
            options: `generator` and `progress`, and `group` if the network's `fit` was given one.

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
    """The base of the built-in layers. `_learn` returns the value of each buffer by its name."""

    atoms: Tensor
    objective: Tensor
    _supervised = False
    _distributed = False

    def __init__(self, n_atoms: int, iterations: int, *more: str) -> None:
        super().__init__("atoms", "objective", *more)
        self.n_atoms = integer("n_atoms", n_atoms, 1, MAX_ATOMS)
        self.iterations = integer("iterations", iterations, 1)

    def extra_repr(self) -> str:
        public = {k: v for k, v in vars(self).items() if k[0] != "_" and k != "training"}
        return ", ".join(f"{name}={value!r}" for name, value in public.items())

    def fit(  # type: ignore[override]
        self: _Self,
        x: Any,
        labels: Any = None,
        *,
        generator: torch.Generator | None = None,
        group: Any = None,
        progress: bool = True,
    ) -> _Self:
        """Learn new atoms on the device of `x`.

        Args:
            x: Rows of any shape: a tensor or an array, dense or sparse.
            labels: Class numbers from 0, which a supervised layer needs.
            generator: The source of the random draws. By default torch's global one.
            group: For `MOD`, `KSVD`, `LCKSVD` and `Ridge`: a `torch.distributed` group whose ranks
                each pass a shard. All end with the same layer.
            progress: Whether to show a progress bar.

        Returns:
            The layer itself.
        """
        name = type(self).__name__
        if self._supervised and labels is None:
            raise ValueError(f"{name} is supervised, so fit needs labels.")
        if group is not None and not self._distributed:
            raise ValueError(f"{name} takes no group. MOD, KSVD, LCKSVD and Ridge do.")
        samples = Samples(x, labels if self._supervised else None, generator, group, progress, name)
        with torch.no_grad(), full_precision(samples.device):
            learned = self._learn(samples)
        if not all(value.isfinite().all() for value in learned.values()):
            raise FloatingPointError(
                f"{name} overflowed. Scale the rows of x to about unit length."
            )
        for buffer, value in learned.items():
            setattr(self, buffer, value.contiguous())
        self.format = torch.tensor(self._newest_format)
        return self.to(samples.device)

    def encode(self, x: Any) -> Tensor:
        """The dense codes, (rows, n_atoms), found without labels.

        Args:
            x: (rows, ...) samples, as `fit` takes them.
        """
        return self._map(x, self._coder(self._atoms()))

    def _learn(self, samples: Samples) -> dict[str, Tensor]:
        raise NotImplementedError

    def _coder(self, atoms: Tensor) -> Callable[[Tensor], Tensor]:
        raise NotImplementedError

    def _atoms(self) -> Tensor:
        if self.atoms.numel() == 0:
            raise RuntimeError(
                f"{type(self).__name__} is not fitted. Call fit, or load a state dict."
            )
        return self.atoms.to(math_dtype(self.atoms.dtype))

    def _map(self, x: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of each chunk of flat rows."""
        atoms, rows = self._atoms(), Rows("x", x)
        if isinstance(x, Tensor):
            same_device("x", x, "the layer", atoms)
        if torch.Size(rows.shape).numel() != atoms.shape[1]:
            raise ValueError(f"x must have {atoms.shape[1]} values in each row, got {rows.shape}.")
        size = max(64, min(rows.at_once, 2**22 // len(atoms)))
        return by_chunks(
            rows, size, lambda chunk: function(chunk.flatten(1).to(atoms)), atoms.device
        )


def by_chunks(
    rows: Rows, size: int, function: Callable[[Tensor], Tensor], device: torch.device
) -> Tensor:
    """The results of `function`, which works on `device`, joined without a second copy of them."""
    result, done = None, 0
    for chunk in rows.chunks(size):
        with torch.no_grad(), full_precision(device):
            part = function(chunk)
        if result is None:
            result = part.new_empty((rows.count, *part.shape[1:]))
        result[done : (done := done + len(part))] = part
    assert result is not None
    return result


class Sparsity:
    """A mixin for layers that code by OMP if given `sparsity`, or by the lasso if given `alpha`."""

    sparsity: int | None
    alpha: float
    positive: bool

    def _choose(self, sparsity: int | None, alpha: float | None, positive: bool) -> None:
        if (sparsity is None) == (alpha is None):
            raise ValueError("pass either sparsity, for OMP, or alpha, for the lasso.")
        if positive and alpha is None:
            raise ValueError("positive needs alpha: OMP's codes have either sign.")
        most = getattr(self, "n_atoms")  # noqa: B009
        self.sparsity = None if sparsity is None else integer("sparsity", sparsity, 1, most)
        self.alpha, self.positive = number("alpha", alpha or 0.0), bool(positive)

    def _coder(self, atoms: Tensor) -> Coder:
        if self.sparsity is None:
            return Coder(atoms, Solver.lasso, alpha=self.alpha, positive=self.positive)
        return Coder(atoms, Solver.omp, sparsity=min(self.sparsity, *atoms.shape))
