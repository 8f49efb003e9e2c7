"""Dictionary learning, and deep networks made of it (Singhal, Singh and Majumdar)."""

from ._classifiers import LCKSVD, Ridge
from ._classwise import FDDL, ClassShared, LowRankShared
from ._conv import Convolutional
from ._layer import Layer
from ._logistic import Logistic
from ._network import DeepDictionary
from ._presets import preset
from ._unsupervised import KSVD, MOD, Multiplicative

__all__ = [
    "FDDL",
    "KSVD",
    "LCKSVD",
    "MOD",
    "ClassShared",
    "Convolutional",
    "DeepDictionary",
    "Layer",
    "Logistic",
    "LowRankShared",
    "Multiplicative",
    "Ridge",
    "preset",
]
