"""The fully connected conditional random field, as a layer and as a loss."""

from ._modules import CRFLoss, DenseCRF

__all__ = ["CRFLoss", "DenseCRF"]
