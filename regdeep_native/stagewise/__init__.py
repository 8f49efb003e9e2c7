"""Stage-wise training (chapter 6 of the thesis) around your own model, data and loop."""

from ._analysis import agreement, hsic, hsic_by_layer
from ._stage import Stage
from ._stages import Stages
from ._targets import soften_labels

__all__ = ["Stage", "Stages", "agreement", "hsic", "hsic_by_layer", "soften_labels"]
