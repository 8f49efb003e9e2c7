"""Stands in for `pydensecrf.densecrf`.

Arrays have a row for each label or feature, and a column for each variable. They may have any real
dtype and memory order, and may be tensors. Results are NumPy arrays of float32.

Examples:
    >>> model = densecrf.DenseCRF2D(32, 24, 3)
    >>> model.setUnaryEnergy(torch.rand(3, 24 * 32).numpy())
    >>> model.addPairwiseGaussian(sxy=3, compat=3)
    >>> model.inference(5).argmax(0).reshape(24, 32).shape
    (24, 32)
"""

import enum
import math
import os
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import crf
from .._args import lattice
from .._data.arrays import as_tensor
from .._utils.checks import check_finite, integer
from .._utils.devices import full_precision
from ._features import grid_features, widths

__all__ = [
    "CONST_KERNEL",
    "DIAG_KERNEL",
    "FULL_KERNEL",
    "NORMALIZE_AFTER",
    "NORMALIZE_BEFORE",
    "NORMALIZE_SYMMETRIC",
    "NO_NORMALIZATION",
    "ConstUnary",
    "DenseCRF",
    "DenseCRF2D",
    "KernelType",
    "LogisticUnary",
    "NormalizationType",
    "Unary",
]


class KernelType(enum.IntEnum):
    """Which of a kernel's parameters could be learned. Inference is the same for all."""

    CONST_KERNEL = 0
    DIAG_KERNEL = 1
    FULL_KERNEL = 2


class NormalizationType(enum.IntEnum):
    """Where a message is divided by the total weight: at its sender, its receiver, or both."""

    NO_NORMALIZATION = 0
    NORMALIZE_BEFORE = 1
    NORMALIZE_AFTER = 2
    NORMALIZE_SYMMETRIC = 3


CONST_KERNEL, DIAG_KERNEL, FULL_KERNEL = KernelType
NO_NORMALIZATION, NORMALIZE_BEFORE, NORMALIZE_AFTER, NORMALIZE_SYMMETRIC = NormalizationType
_NORMALIZE = (False, "before", True, "symmetric")
# The methods for learning in Krähenbühl's C++ library, which some forks of pydensecrf expose.
_LEARNING = {"gradient"} | {
    name
    for part in ("Unary", "LabelCompatibility", "Kernel")
    for name in (f"{part[0].lower()}{part[1:]}Parameters", f"set{part}Parameters")
}

# Programs for pydensecrf, which has no threads, often fork a pool of workers. OpenMP's threads do
# not survive a fork, and a worker would wait for them for ever. A DataLoader does the same as this.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def _read(name: str, value: Any) -> Tensor:
    tensor = as_tensor(name, value)
    if tensor.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {tensor.dtype}.")
    return tensor.detach().to("cpu", torch.float32)


class Unary:
    """The base of the energies that `DenseCRF.setUnary` takes."""

    _energy: Tensor


class ConstUnary(Unary):
    """Fixed energies `u`, of shape (labels, variables)."""

    def __init__(self, u: Any) -> None:
        self._energy = _read("u", u).clone()


class LogisticUnary(Unary):
    """The energies `L @ f`, for `L` of shape (labels, features) and `f` (features, variables).

    `L` stays fixed. To learn it, compute logits with it in torch, and call `crf.mean_field`.
    """

    def __init__(self, L: Any, f: Any) -> None:
        weights, features = _read("L", L), _read("f", f)
        if not (weights.dim() == features.dim() == 2 and weights.shape[1] == len(features)):
            raise ValueError(
                "L must be (labels, features) and f must be (features, variables), got shapes "
                f"{tuple(weights.shape)} and {tuple(features.shape)}."
            )
        with full_precision(weights.device):
            self._energy = weights @ features


class DenseCRF:
    """A fully connected CRF on `nvar` variables, each of which takes one of `nlabels` labels."""

    def __init__(self, nvar: int, nlabels: int) -> None:
        self._size: tuple[int, ...] = (integer("nvar", nvar, 0),)
        self._labels = integer("nlabels", nlabels, 1)
        self._logits: Tensor | None = None
        self._terms: list[tuple[crf.Lattice, Tensor | float, bool | str]] = []

    def __getattr__(self, name: str) -> Any:
        message = f"{type(self).__name__!r} object has no attribute {name!r}."
        if name in _LEARNING:
            message += (
                " To learn a CRF's parameters, train regdeep_native.crf.DenseCRF(learnable=True), "
                "or any tensors that go into crf.Lattice and crf.mean_field, with torch."
            )
        raise AttributeError(message)

    def _per_variable(self, name: str, tensor: Tensor, rows: int | None) -> Tensor:
        """(rows, *size), from that or from (rows, variables)."""
        count = math.prod(self._size)
        if tensor.shape[1:] not in [(count,), self._size] or rows not in (None, len(tensor)):
            raise ValueError(
                f"{name} must have shape ({rows or 'features'}, {count}), with a column for each "
                f"variable, got {tuple(tensor.shape)}."
            )
        return tensor.reshape(len(tensor), *self._size)

    def setUnaryEnergy(self, u: Any, f: Any = None) -> None:
        """Sets the energies, or negative log-probabilities, to `u`, or with `f` to `u @ f`."""
        self._set_energy(_read("u", u) if f is None else LogisticUnary(u, f)._energy)

    def setUnary(self, u: Unary) -> None:
        """Sets the energies to those of `u`, a `ConstUnary` or a `LogisticUnary`."""
        if not isinstance(u, (ConstUnary, LogisticUnary)):
            raise TypeError(
                f"u must be a ConstUnary or a LogisticUnary, got {type(u).__name__}. For an array, "
                "call setUnaryEnergy."
            )
        self._set_energy(u._energy)

    def _set_energy(self, energy: Tensor) -> None:
        energy = self._per_variable("The unary energy", energy, self._labels)
        if energy.sum().isnan() and energy.isnan().any():
            raise ValueError(
                "The unary energy must have no NaN. To let its neighbours decide a variable, set "
                "its energies to 0."
            )
        # Some pass minus the probabilities as energies, which `mean_field` would refuse as logits.
        # A constant changes no result.
        self._logits = torch.sub(energy.new_tensor(-1), energy, out=energy.new_empty(energy.shape))

    def _unary_logits(self) -> Tensor:
        if self._logits is None:
            return torch.full((self._labels, *self._size), -1.0, dtype=torch.float32, device="cpu")
        return self._logits

    def addPairwiseEnergy(
        self,
        features: Any,
        compat: Any,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Adds a term with the weights exp(−‖f_i − f_j‖² / 2).

        Args:
            features: (features, variables), with up to 19 rows that are divided by their sigmas.
            compat: A number is the weight of the Potts model. A vector has the cost of each label
                beside itself, so negative entries smooth. A matrix has the cost of each pair of
                labels, and is averaged with its transpose.
            kernel: A `KernelType`.
            normalization: A `NormalizationType`.
        """
        points = self._per_variable("features", _read("features", features), None)
        if not 1 <= len(points) <= lattice.MAX_FEATURES:
            raise ValueError(
                f"A variable must have 1 to {lattice.MAX_FEATURES} features, got {len(points):,}. "
                "Project more onto fewer, for example onto their principal components."
            )
        KernelType(kernel)
        normalize, costs = _NORMALIZE[NormalizationType(normalization)], self._strength(compat)
        found = crf.Lattice(points, channel_axis=0)
        if normalize is False:
            dims = len(points)
            costs = costs * lattice.customary_gain(dims) / lattice.gain(lattice.lattice_basis(dims))
        self._terms.append((found, costs, normalize))

    def _strength(self, compat: Any) -> Tensor | float:
        """`compat` as `mean_field` takes it."""
        if isinstance(compat, (int, float, np.generic)):
            compat = np.asarray(compat)
        costs, labels = _read("compat", compat), self._labels
        check_finite("compat", costs)
        if costs.shape not in [(), (labels,), (labels, labels)]:
            raise ValueError(
                f"compat must be a number, or have shape ({labels},) or ({labels}, {labels}), got "
                f"{tuple(costs.shape)}."
            )
        if costs.dim() == 0:
            return float(costs)
        return -costs if costs.dim() == 1 else (costs + costs.T) / 2

    def _marginals(self, iterations: int, start: Tensor | None = None) -> np.ndarray:
        logits = self._unary_logits()
        if self._labels == 1:
            return np.ones((1, logits.numel()), np.float32)
        return (
            crf.mean_field(logits, self._terms, iterations, start=start)
            .flatten(1)
            .softmax(0)
            .numpy()
        )

    def inference(self, niter: int) -> np.ndarray:
        """The labels' probabilities, (labels, variables), after `niter` iterations."""
        return self._marginals(integer("niter", niter, 0))

    def startInference(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The probabilities before any iteration, and two empty arrays for `stepInference`."""
        return self._marginals(0), np.empty((0, 0), np.float32), np.empty((0, 0), np.float32)

    def stepInference(self, Q: np.ndarray, tmp1: Any = None, tmp2: Any = None) -> None:
        """Takes the probabilities `Q` one iteration further, in place. The others are not used."""
        if not isinstance(Q, np.ndarray) or Q.dtype.kind != "f" or not Q.flags.writeable:
            raise TypeError("Q must be a writable NumPy array of floats, as from startInference.")
        found = self._marginals(1, self._per_variable("Q", _read("Q", Q), self._labels))
        Q[...] = found.reshape(Q.shape)

    def klDivergence(self, Q: Any) -> float:
        """The KL divergence of `Q` from the model, up to a constant.

        As in pydensecrf, each pair of variables counts in both directions.
        """
        shares = self._per_variable("Q", _read("Q", Q), self._labels)
        scores = self._unary_logits() + 1
        if self._labels > 1:
            scores = crf.mean_field(
                scores.new_zeros(()).expand_as(scores), self._terms, 1, start=shares
            ).add_(scores)
        else:  # `mean_field` needs two labels
            for found, costs, normalize in self._terms:
                sign = -1 if isinstance(costs, Tensor) and costs.dim() == 2 else 1
                scores += sign * float(costs) * found(shares, normalize)
        # A label that is ruled out has an infinite energy, and no probability.
        terms = shares.clamp_min(1e-20).log_().sub_(scores).mul_(shares)
        total = terms.sum()
        return float(terms.masked_fill_(shares == 0, 0).sum() if total.isnan() else total)


class DenseCRF2D(DenseCRF):
    """A `DenseCRF` on the pixels of an image of width `w` and height `h`, row by row."""

    def __init__(self, w: int, h: int, nlabels: int) -> None:
        size = integer("h", h, 0), integer("w", w, 0)
        super().__init__(math.prod(size), nlabels)
        self._size = size

    def addPairwiseGaussian(
        self,
        sxy: Any,
        compat: Any,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Adds a term for nearby pixels, with a sigma `sxy` in pixels, or one each for (x, y).

        `compat`, `kernel` and `normalization` are as in `addPairwiseEnergy`.
        """
        features = grid_features(self._size, widths("sxy", sxy, 2), axes=(1, 0))
        self.addPairwiseEnergy(features, compat, kernel, normalization)

    def addPairwiseBilateral(
        self,
        sxy: Any,
        srgb: Any,
        rgbim: Any,
        compat: Any,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Adds a term for nearby pixels of similar colour.

        Args:
            sxy: As in `addPairwiseGaussian`.
            srgb: The sigma of the colours in grey levels, or one for each channel.
            rgbim: (h, w, channels) or (h, w), in grey levels from 0 to 255.
            compat, kernel, normalization: As in `addPairwiseEnergy`.
        """
        image = as_tensor("rgbim", rgbim).detach().cpu()
        if image.shape[:2] != self._size or image.dim() > 3:
            raise ValueError(
                f"rgbim must have shape ({self._size[0]}, {self._size[1]}, channels), got "
                f"{tuple(image.shape)}. DenseCRF2D takes the width first, and then the height."
            )
        channels = image[None] if image.dim() == 2 else image.movedim(2, 0)
        ranges = widths("srgb", srgb, len(channels))
        if image.is_floating_point() and image.numel() and 0 < image.abs().max() <= 1 < min(ranges):
            raise ValueError(
                f"rgbim lies in [0, 1], where srgb={srgb} keeps no edge. Multiply it by 255, or "
                "pass srgb in its units."
            )
        sigmas, levels = widths("sxy", sxy, 2) + ranges, _read("rgbim", channels).numpy()
        features = grid_features(self._size, sigmas, levels, axes=(1, 0))
        self.addPairwiseEnergy(features, compat, kernel, normalization)
