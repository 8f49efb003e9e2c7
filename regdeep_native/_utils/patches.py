"""Patches of images, normalised for brightness and contrast, and whitened."""

import torch
from torch import Tensor

from .devices import refuse_mps


def windows(images: Tensor, side: int) -> Tensor:
    """Every patch of (N, C, H, W) images, as a view (N, rows, columns, C, side, side)."""
    return images.unfold(2, side, 1).unfold(3, side, 1).movedim(1, 3)


def contrasts(patches: Tensor, floor: float | Tensor) -> Tensor:
    """Flat patches without their means, divided by the root of their variance plus `floor`."""
    centred = patches - patches.mean(1, keepdim=True)
    return centred * (centred.square().mean(1, keepdim=True) + floor).rsqrt()


def whitening_matrix(patches: Tensor, floor: float | None = None) -> Tensor:
    """ZCA whitening, with `floor` added to each eigenvalue: by default their mean."""
    refuse_mps(patches.device)
    values, vectors = torch.linalg.eigh((patches.T @ patches).double() / len(patches))
    values = values + (values.mean() if floor is None else floor)
    return ((vectors * values.rsqrt()) @ vectors.T).to(patches)
