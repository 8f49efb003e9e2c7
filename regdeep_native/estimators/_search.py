"""Chooses a classifier's scaling, depth and penalty by cross-validation on its training data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

SCALES = ("range", "common", "standard")
_ALPHAS = (0.05, 0.01, 0.15)
_DEEPEST = 3
# The search sees at most this many samples, and stops holding out folds once it has that many.
_MOST_SEEN, _ENOUGH_HELD, _FOLDS = 8000, 1500, 5


class Setting(NamedTuple):
    scale: str
    depth: int  # of dictionary layers. With none, the model is a ridge classifier.
    alpha: float | None = None


class Trial(NamedTuple):
    right: Tensor  # for each held-out sample
    loss: float  # the cross-entropy, at the best sharpness
    sharpness: float

    def rank(self) -> tuple[int, float]:
        return -int(self.right.sum()), self.loss

    def beats(self, other: "Trial") -> bool:
        """By more than twice the standard error of the paired difference."""
        wins, losses = (
            int((self.right & ~other.right).sum()),
            int((other.right & ~self.right).sum()),
        )
        return wins - losses > 2 * (wins + losses) ** 0.5


def calibrate(scores: Tensor, labels: Tensor) -> tuple[float, float]:
    """The factor on the scores whose softmax has the least cross-entropy, and that entropy.

    As in Platt's scaling, labels are smoothed by one sample's worth, so that the factor is finite.
    """
    scores = scores.double() - scores.double().mean(1, keepdim=True)
    unit = float(scores.square().mean().sqrt()) or 1.0
    smoothing = scores.shape[1] / (len(labels) + scores.shape[1])
    factors = torch.logspace(-2, 2, 41).tolist()
    losses = [
        float(F.cross_entropy(scores * (f / unit), labels, label_smoothing=smoothing))
        for f in factors
    ]
    return factors[int(np.argmin(losses))] / unit, min(losses)


def _folds(
    labels: np.ndarray, random: np.random.RandomState
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Training and held-out rows. Classes are dealt out evenly, and a lone sample is never held."""
    rows = random.permutation(len(labels))[:_MOST_SEEN]
    rows = rows[np.argsort(labels[rows], kind="stable")]
    places = np.where(
        np.bincount(labels[rows])[labels[rows]] > 1, np.arange(len(rows)) % _FOLDS, -1
    )
    folds, held = [], 0
    for fold in range(_FOLDS):
        if held < _ENOUGH_HELD and (chosen := places == fold).any():
            folds.append((np.sort(rows[~chosen]), np.sort(rows[chosen])))
            held += int(chosen.sum())
    return folds


def search(
    labels: np.ndarray,
    random: np.random.RandomState,
    scores: Callable[[Setting, np.ndarray, np.ndarray], Tensor],
    report: Callable[[dict[str, Any]], None],
) -> tuple[Setting, float | None]:
    """The best setting, and its sharpness. scores(setting, training rows, held-out rows) fits one.

    The ridge classifier is the one to beat. Each further layer must be clearly better to be kept.
    """
    folds, trials = _folds(labels, random), dict[Setting, Trial]()
    if not folds:
        return Setting(SCALES[0], 0), None
    truth = torch.from_numpy(np.concatenate([labels[held] for _, held in folds])).long()

    def best(*settings: Setting) -> Setting:
        for setting in (s for s in settings if s not in trials):
            found = torch.cat([scores(setting, *fold) for fold in folds])
            sharpness, loss = calibrate(found, truth)
            trials[setting] = trial = Trial(found.argmax(1) == truth, loss, sharpness)
            report(
                setting._asdict()
                | {"accuracy": float(trial.right.double().mean()), "log_loss": loss}
            )
        return min(settings, key=lambda setting: trials[setting].rank())

    chosen = best(*(Setting(scale, 0) for scale in SCALES))
    for depth in range(1, _DEEPEST + 1):
        if trials[chosen].right.all():
            break
        rival = chosen._replace(depth=depth)
        if depth == 1:
            rival = best(*(rival._replace(alpha=alpha) for alpha in _ALPHAS))
            rival = best(*(rival._replace(scale=scale) for scale in SCALES))
        if not trials[best(rival)].beats(trials[chosen]):
            break
        chosen = rival
    return chosen, trials[chosen].sharpness
