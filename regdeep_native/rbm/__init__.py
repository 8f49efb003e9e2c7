"""Restricted Boltzmann machines on the native sampler (chapter 3 of the thesis)."""

from ._conv import ConvEigenRBM, ConvRBM
from ._dbn import DBN
from ._dense import RBM
from ._eigen import EigenRBM
from ._filters import eigen_filters
from ._fit import persistent_epoch as _persistent_epoch  # noqa: F401  (for `estimators`)
from ._likelihood import Estimate
from ._selection import Selection, aic, nearest_neighbor_error, select_filters

__all__ = [
    "DBN",
    "RBM",
    "ConvEigenRBM",
    "ConvRBM",
    "EigenRBM",
    "Estimate",
    "Selection",
    "aic",
    "eigen_filters",
    "nearest_neighbor_error",
    "select_filters",
]
