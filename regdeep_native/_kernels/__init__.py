"""The only importer of `_C`: checked tensors in, the named fields of a kernel's struct out."""

from ._backend import Rule, Solver, dense
from ._bilateral import (
    bilateral_backward,
    bilateral_forward,
    bilateral_keeping,
    empty_image,
    empty_scales,
    host_pass,
)
from ._code_gradients import code_gradients
from ._code_solver import Chunk, CodeSolver
from ._codes import Codes, descend_atoms, sweep_atoms
from ._config import show_config
from ._constants import constant
from ._conv import Counter, conv_down, conv_up, convolves_natively
from ._faults import LARGEST, check_range, nan_outside, raise_faults, synchronize
from ._field import Gaussian, Term, TermGradient, mean_field, mean_field_backward
from ._group_solver import WideningSolver
from ._joint import empty_mean, joint_backward, joint_forward
from ._kept import keeping
from ._library import Operator, can_bypass, fold_batch, is_onnx_export, is_transformed
from ._mesh import Features, Mesh, fill_missing_guide, planes
from ._nmf_data import FactorData
from ._nmf_penalties import Penalties
from ._nmf_solver import Factorisation, Round, factor_codes, factor_loss
from ._nmf_start import even_codes, first_factors, svd_start
from ._noise import NoiseTable
from ._online_steps import OnlineRule, online_steps
from ._sample import check_sample
from ._sampler import Sampler, can_draw_directly, draw, draw_directly
from ._step import (
    Group,
    Member,
    Settings,
    State,
    check_decay,
    check_param,
    conform_state,
    local,
    new_clock,
    optimizer_step,
)
from ._training import MEMORY, VELOCITIES, train_rbm, trains_natively

__all__ = [
    "LARGEST",
    "MEMORY",
    "VELOCITIES",
    "Chunk",
    "CodeSolver",
    "Codes",
    "Counter",
    "FactorData",
    "Factorisation",
    "Features",
    "Gaussian",
    "Group",
    "Member",
    "Mesh",
    "NoiseTable",
    "OnlineRule",
    "Operator",
    "Penalties",
    "Round",
    "Rule",
    "Sampler",
    "Settings",
    "Solver",
    "State",
    "Term",
    "TermGradient",
    "WideningSolver",
    "bilateral_backward",
    "bilateral_forward",
    "bilateral_keeping",
    "can_bypass",
    "can_draw_directly",
    "check_decay",
    "check_param",
    "check_range",
    "check_sample",
    "code_gradients",
    "conform_state",
    "constant",
    "conv_down",
    "conv_up",
    "convolves_natively",
    "dense",
    "descend_atoms",
    "draw",
    "draw_directly",
    "empty_image",
    "empty_mean",
    "empty_scales",
    "even_codes",
    "factor_codes",
    "factor_loss",
    "fill_missing_guide",
    "first_factors",
    "fold_batch",
    "host_pass",
    "is_onnx_export",
    "is_transformed",
    "joint_backward",
    "joint_forward",
    "keeping",
    "local",
    "mean_field",
    "mean_field_backward",
    "nan_outside",
    "new_clock",
    "online_steps",
    "optimizer_step",
    "planes",
    "raise_faults",
    "show_config",
    "svd_start",
    "sweep_atoms",
    "synchronize",
    "train_rbm",
    "trains_natively",
]
