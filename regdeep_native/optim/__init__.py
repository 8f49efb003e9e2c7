"""Optimizers with periodic weight decay (chapter 5 of the thesis)."""

from ._adamw import AdamW
from ._groups import DecayGroups, pwd_groups, pwd_period
from ._periodic import AnchoredDecay, PeriodicDecay, PeriodicMaxNorm
from ._sgd import SGD

__all__ = [
    "SGD",
    "AdamW",
    "AnchoredDecay",
    "DecayGroups",
    "PeriodicDecay",
    "PeriodicMaxNorm",
    "pwd_groups",
    "pwd_period",
]
