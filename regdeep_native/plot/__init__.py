"""Figures. Each function returns a matplotlib `Figure`. Needs the `plot` extra."""

from ._charts import activity_histogram, decay_heat_map, history, learning_curves
from ._images import atoms, chain_samples, filters, scale_ladder

__all__ = [
    "activity_histogram",
    "atoms",
    "chain_samples",
    "decay_heat_map",
    "filters",
    "history",
    "learning_curves",
    "scale_ladder",
]
