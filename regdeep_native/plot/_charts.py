"""Charts of training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from .._data.arrays import as_tensor, values_and_known


def _numbers(name: str, values: Any) -> np.ndarray:
    """In float64, with NaN for missing values, which a chart leaves out."""
    if isinstance(values, (list, tuple)):  # they may mix numbers with tensors of any device
        return np.array([_numbers(name, value) for value in values])
    if values is None or isinstance(values, (int, float)):
        return np.array(values, float)
    tensor, known = values_and_known(name, values)
    tensor = tensor.detach().cpu().double()
    return (tensor if known is None else tensor.where(known.cpu(), np.nan)).numpy()


def learning_curves(
    stages: Any, labels: Sequence[object] | None = None, ylabel: str = "Error"
) -> Figure:
    """Draw the curves of a stage-wise run, one after the other.

    Args:
        stages: For each stage, a value for each of its epochs. The keys of a dict are labels.
        labels: A name for each stage. By default "stage 1", "stage 2", ...
        ylabel: The name of the values.

    Returns:
        A matplotlib `Figure`.
    """
    if isinstance(stages, Mapping):
        stages, labels = list(stages.values()), list(stages) if labels is None else labels
    each = _numbers("stages", stages) if hasattr(stages, "shape") else stages
    curves = [_numbers("stages", stage) for stage in each]
    labels = [f"stage {s + 1}" for s in range(len(curves))] if labels is None else labels
    if not curves or any(curve.ndim != 1 for curve in curves) or len(labels) != len(curves):
        raise ValueError("stages must be one or more lists of numbers, with one label for each.")
    figure, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
    done = 0
    for curve, label in zip(curves, labels, strict=True):
        axes.plot(done + 1 + np.arange(len(curve)), curve, marker=".")
        axes.axvline(done + 0.5, color="0.85", zorder=0)
        where: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "ha": "center"}
        axes.text(done + 0.5 + len(curve) / 2, 1.02, str(label), parse_math=False, **where)
        done += len(curve)
    axes.set_xlabel("Epoch")
    axes.set_ylabel(ylabel, parse_math=False)
    return figure


def history(model: Any) -> Figure:
    """Draw an RBM's errors and free energies after each epoch, and mark the best on validation.

    Args:
        model: A trained RBM, or its `history`; or a `DBN`, which gets a row for each layer.

    Returns:
        A matplotlib `Figure`.
    """
    records = [getattr(layer, "history", layer) for layer in getattr(model, "layers", [model])]
    if not all(isinstance(record, Mapping) and "free_energy" in record for record in records):
        raise TypeError(f"model must be an RBM, its history or a DBN, got {type(model).__name__}.")
    if not any(len(record["free_energy"]) for record in records):
        raise ValueError("the history is empty. Call fit first.")
    size = (9, 3.2 * len(records))
    figure, grid = plt.subplots(len(records), 2, figsize=size, layout="constrained", squeeze=False)
    panels = {
        "Mean squared error": ("reconstruction_error", "validation_error"),
        "Free energy": ("free_energy", "validation_free_energy"),
    }
    for number, (record, row) in enumerate(zip(records, grid, strict=True)):
        held = _numbers("history", record.get("validation_error", []))
        for axes, (title, names) in zip(row, panels.items(), strict=True):
            for name in (name for name in names if name in record):
                values = _numbers("history", record[name])
                axes.plot(1 + np.arange(len(values)), values, ".-", label=name.replace("_", " "))
            if np.isfinite(held).any():
                axes.axvline(1 + np.nanargmin(held), color="0.7", zorder=0, label="best epoch")
            axes.set(xlabel="Epoch", ylabel=title)
            if len(records) > 1:
                axes.set_title(f"Layer {number}")
            axes.locator_params("x", integer=True)
            axes.legend()
    return figure


def activity_histogram(features: Any) -> Figure:
    """Count the hidden units by the share of rows for which they are on, as in figure 3.6.

    Args:
        features: (rows, units) probabilities, of which those above ½ are on; or a dict of several
            models' features by name.

    Returns:
        A matplotlib `Figure`.
    """
    named = features if isinstance(features, Mapping) else {"": features}
    tables = [as_tensor("features", values).detach().cpu().double() for values in named.values()]
    if not tables or any(table.ndim < 2 or table.numel() == 0 for table in tables):
        raise ValueError("features must be (rows, units), with one or more of each.")
    if any(table.isnan().any() for table in tables):
        raise ValueError("features must hold no NaN.")
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    shares = [(table.numpy() > 0.5).mean(0).ravel() for table in tables]
    _, _, bars = axes.hist(shares, 10, range=(0, 1))
    if isinstance(features, Mapping):
        handles: Any = bars if len(tables) > 1 else [bars]
        for text in axes.legend(handles, [str(name) for name in named]).get_texts():
            text.set_parse_math(False)
    axes.set(xlabel="Share of rows for which a unit is on", ylabel="Hidden units")
    return figure


def decay_heat_map(
    values: Any, betas: Sequence[float], frequencies: Sequence[float], label: str = "Error"
) -> Figure:
    """Draw a result for each β and frequency of periodic decay, as in figure 5.3.

    Args:
        values: (betas, frequencies). NaN or a missing value marks a run that diverged.
        betas: The decay factor of each row of `values`.
        frequencies: The decays in an epoch, for each column.
        label: The name of the values.

    Returns:
        A matplotlib `Figure`.
    """
    grid = _numbers("values", values)
    if grid.shape != (len(betas), len(frequencies)) or grid.size == 0:
        raise ValueError(
            f"values must have shape ({len(betas)}, {len(frequencies)}), a row for each beta and a "
            f"column for each frequency, got {grid.shape}."
        )
    size = (2.5 + 0.7 * grid.shape[1], 1.2 + 0.5 * grid.shape[0])
    figure, axes = plt.subplots(figsize=size, layout="constrained")
    image = axes.imshow(grid, aspect="auto", cmap="Blues")
    for (row, column), value in np.ndenumerate(grid):
        colour = "white" if np.isfinite(value) and np.asarray(image.norm(value)) > 0.6 else "black"
        axes.text(column, row, f"{value:#.3g}", ha="center", va="center", color=colour)
    axes.set_xticks(
        range(len(frequencies)), [f"{f:g}" for f in _numbers("frequencies", list(frequencies))]
    )
    axes.set_yticks(range(len(betas)), [f"{beta:g}" for beta in _numbers("betas", list(betas))])
    axes.set(xlabel="Decays in an epoch", ylabel="β")
    figure.colorbar(image).set_label(label, parse_math=False)
    return figure
