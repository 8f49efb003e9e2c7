"""The only importer of `_C`: checked tensors in, the named fields of a kernel's struct out."""

from ._backend import Rule, Solver, dense
from ._bilateral import bilateral_backward, bilateral_forward, empty_gradients, empty_scales
from ._coder import Coder
from ._config import show_config
from ._faults import LARGEST, raise_faults, screen, synchronize, taint
from ._library import LIBRARY, can_bypass, define, is_transformed
from ._sampler import Sampler, draw
from ._step import (
    Group,
    Settings,
    State,
    check_param,
    conform_state,
    general_step,
    is_active,
    new_clock,
    try_step,
)
from ._training import MEMORY, VELOCITIES, batches_at_once, train_rbm, trains_natively

__all__ = [
    "LARGEST",
    "LIBRARY",
    "MEMORY",
    "VELOCITIES",
    "Coder",
    "Group",
    "Rule",
    "Sampler",
    "Settings",
    "Solver",
    "State",
    "batches_at_once",
    "bilateral_backward",
    "bilateral_forward",
    "can_bypass",
    "check_param",
    "conform_state",
    "define",
    "dense",
    "draw",
    "empty_gradients",
    "empty_scales",
    "general_step",
    "is_active",
    "is_transformed",
    "new_clock",
    "raise_faults",
    "screen",
    "show_config",
    "synchronize",
    "taint",
    "train_rbm",
    "trains_natively",
    "try_step",
]
