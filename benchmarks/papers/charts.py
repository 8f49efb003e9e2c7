"""The studies' charts that `regdeep_native.plot` does not have."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

Series = Mapping[str, Mapping[Any, Any]]  # series[label][x][seed]


def training_curves(runs: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    """The test error and the training loss of each arm of `training.fit`, as means over seeds."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    for label, seeds in runs.items():
        epochs, errors, losses = np.mean([run["curve"] for run in seeds], 0).T
        left.plot(epochs, errors, ".-", label=label)
        right.plot(epochs, losses, ".-")
    left.set(xlabel="Epoch", ylabel="Test error, %")
    right.set(xlabel="Epoch", ylabel="Training loss")
    left.legend(fontsize=8)
    return figure


def lines(title: str, xlabel: str, series: Series) -> Figure:
    """The means and the standard deviations over seeds."""
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for label, points in series.items():
        deviations = [np.std(seeds, ddof=len(seeds) > 1) for seeds in points.values()]
        means = [np.mean(seeds) for seeds in points.values()]
        axes.errorbar(list(points), means, deviations, label=label, marker="o", capsize=3)
    axes.set(xlabel=xlabel)
    axes.set_title(title, fontsize=10)
    axes.legend(fontsize=8)
    return figure
