"""The arguments of sparse coding, checked and put in one form for the ops and their twins."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils.checks import integer, number, same_device

# The Gram matrix of this many atoms takes 4 GiB in float32.
MAX_ATOMS = 2**15


def check_dictionary(dictionary: Tensor) -> None:
    if (
        dictionary.dim() != 2
        or not 1 <= dictionary.shape[0] <= MAX_ATOMS
        or not dictionary.shape[1]
    ):
        raise ValueError(
            f"dictionary must be (n_atoms, n_features), with 1 to {MAX_ATOMS:,} atoms as rows, got "
            f"shape {tuple(dictionary.shape)}."
        )


def code_dtype(x: Tensor, dictionary: Tensor) -> torch.dtype:
    """Checks the signals against the dictionary, and returns the dtype of the codes."""
    check_dictionary(dictionary)
    for name, value in (("x", x), ("dictionary", dictionary)):
        if value.is_complex():
            raise TypeError(f"{name} must hold real numbers, got {value.dtype}.")
    if x.dim() != 2 or x.shape[1] != dictionary.shape[1]:
        raise ValueError(
            f"x must have shape (n_samples, {dictionary.shape[1]}) for a dictionary of shape "
            f"{tuple(dictionary.shape)}, whose rows are atoms, got {tuple(x.shape)}."
        )
    same_device("x", x, "dictionary", dictionary)
    dtype = torch.promote_types(x.dtype, dictionary.dtype)
    return dtype if dtype.is_floating_point else torch.float32


def omp_limits(dictionary: Tensor, sparsity: Any, tol: Any) -> tuple[int, float]:
    most = min(dictionary.shape)
    if sparsity is None and tol is None:
        raise ValueError("omp needs sparsity, tol or both.")
    if sparsity is not None and integer("sparsity", sparsity, 1) > most:
        raise ValueError(
            f"sparsity must be at most {most}, as no more atoms of a dictionary of shape "
            f"{tuple(dictionary.shape)} can be independent, got {sparsity}."
        )
    return most if sparsity is None else int(sparsity), 0.0 if tol is None else number("tol", tol)


def group_numbers(groups: Any, atoms: int) -> list[int]:
    """Each atom's group, numbered from 0."""
    if isinstance(groups, (int, np.integer)):
        size = integer("groups", groups, 1)
        return [atom // size for atom in range(atoms)]
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if labels.shape != (atoms,):
        raise ValueError(
            f"groups must be a size, or a label for each of {atoms} atoms, got {labels.shape}."
        )
    return np.unique(labels, return_inverse=True)[1].tolist()


def group_tolerance(tol: Any, dtype: torch.dtype) -> float:
    return (1e-9 if dtype == torch.float64 else 1e-5) if tol is None else number("tol", tol)
