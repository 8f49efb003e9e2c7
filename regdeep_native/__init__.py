"""Native bilateral filters, RBMs, periodic weight decay and sparse coding for PyTorch."""

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

if not importlib.util.find_spec(f"{__name__}._C"):
    raise ImportError(
        f"{__path__[0]} has no compiled kernels for this Python. If it is a checkout that hides "
        "the installed package, run from another folder, or install it with `pip install -e .`."
    )

from . import crf, dictionary, multiscale, ops, optim, rbm, reference, stagewise
from ._kernels import show_config, synchronize
from ._state.files import load, save
from ._state.migrations import keep_old_names as _keep_old_names

if TYPE_CHECKING:
    from . import estimators as estimators
    from . import plot as plot
    from . import pydensecrf as pydensecrf

__version__ = "0.2.0"
__all__ = [
    "crf",
    "dictionary",
    "load",
    "multiscale",
    "ops",
    "optim",
    "rbm",
    "reference",
    "save",
    "show_config",
    "stagewise",
    "synchronize",
]


def __getattr__(name: str) -> ModuleType:
    # They need optional extras or take another package's name, so they load on first use, and
    # `import *` leaves them out.
    if name in ("estimators", "plot", "pydensecrf"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_keep_old_names(__name__)
