"""One stage: what it shows of the inputs, the labels and the training set (section 6.3.3)."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import Subset

from .. import _kernels, ops, optim
from .._utils.checks import as_tensor, integer, number
from .._utils.layers import subsample
from ._progress import Progress


def soften_labels(labels: Any, n_classes: int, softness: float, teacher: Any = None) -> Tensor:
    """Soft targets for `cross_entropy`, between the true labels and a smoother labelling.

    The share `softness` of each label is spread over all classes. With a teacher, the result is
    the geometric mean of that and the teacher's probabilities, which weigh `softness` (section
    7.2.2). A geometric mean with unsmoothed labels would be one-hot again.

    Args:
        labels: (N,) class numbers.
        n_classes: The number of classes.
        softness: From 0, the true labels, to 1, uniform labels or the teacher's.
        teacher: (N, n_classes) logits. Divide them by a temperature to soften them more.

    Returns:
        (N, n_classes) probabilities.

    Example:
        >>> soften_labels(torch.tensor([1]), 2, 0.2)
        tensor([[0.1000, 0.9000]])
    """
    labels, n_classes = as_tensor("labels", labels), integer("n_classes", n_classes, 1)
    softness = number("softness", softness, 0.0, 1.0)
    message = f"labels must be one class number from 0 to {n_classes - 1} for each row."
    if labels.dim() != 1:
        raise ValueError(message)
    matches = labels[:, None] == torch.arange(n_classes, device=labels.device)
    targets, known = matches * (1 - softness) + softness / n_classes, matches.any(1, keepdim=True)
    if labels.is_cuda:
        message = "labels must be one class number from 0 to n_classes - 1 for each row."
        targets += _kernels.taint(known, 1, 1, message)
    elif labels.is_cpu and not known.all():
        raise ValueError(message)
    if teacher is None:
        return targets
    teacher = as_tensor("teacher", teacher).detach().to(targets)
    if teacher.shape != targets.shape:
        raise ValueError(
            f"teacher must have shape {tuple(targets.shape)}, got {tuple(teacher.shape)}."
        )
    return ((1 - softness) * targets.log() + softness * teacher).softmax(1) if softness else targets


class Stage:
    """One stage of `Stages`. It can be pickled, and so used in a DataLoader's workers.

    Args:
        index, size, scale, softness, fraction: The attributes below. `Stages` makes each stage.
        bilateral, seed: As in `Stages`.

    Attributes:
        index: Its place in the schedule, from 0.
        size: The (height, width) of its images, or None if they keep their own.
        scale: The iterations of the bilateral filter on its images.
        softness: That of its labels, as in `soften_labels`.
        fraction: Its share of the training set.
    """

    _progress: Progress  # given by Stages, and left out of a pickle

    def __init__(
        self,
        index: int,
        size: tuple[int, int] | None,
        scale: int,
        softness: float,
        fraction: float,
        bilateral: dict[str, Any],
        seed: int,
    ) -> None:
        self.index, self.size, self.scale = index, size, scale
        self.softness, self.fraction = softness, fraction
        self._bilateral, self._seed, self._classes = bilateral, seed, 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_progress"}

    def __repr__(self) -> str:
        names = ("index", "size", "scale", "softness", "fraction")
        return f"Stage({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def inputs(self, images: Any) -> Tensor:
        """The images, filtered to this stage's scale and then sub-sampled to its size.

        Args:
            images: (C, H, W) or (N, C, H, W), at full size.
        """
        images = as_tensor("images", images)
        if images.dim() not in (3, 4):
            raise ValueError(
                f"images must be (C, H, W) or (N, C, H, W), got {tuple(images.shape)}."
            )
        if self.scale:
            images = ops.bilateral_scale_space(images, (self.scale,), **self._bilateral)[0]
        if self.size is None:
            return images
        return (
            subsample(images, self.size)
            if images.dim() == 4
            else subsample(images[None], self.size)[0]
        )

    def targets(self, labels: Any, teacher: Any = None) -> Tensor:
        """`soften_labels` at this stage's softness, (N, classes).

        Args:
            labels, teacher: As in `soften_labels`.
        """
        return soften_labels(labels, self._classes, self.softness, teacher)

    def subset(self, data: Any, order: Any = None) -> Any:
        """This stage's share of a tensor, an array or a dataset. It holds every smaller share.

        Args:
            data: The whole training set.
            order: The samples' indices in the order in which they join, easy ones first for
                example. By default a random order, the same in every call, stage and process.

        Returns:
            Rows of a tensor or an array, a `Subset` of a dataset, or at a share of 1 `data` itself.
        """
        count = len(data)
        if order is None:
            order = torch.randperm(count, generator=torch.Generator().manual_seed(self._seed))
        order = as_tensor("order", order).cpu()
        if order.shape != (count,) or (order.sort().values != torch.arange(count)).any():
            raise ValueError(f"order must hold each index from 0 to {count - 1} once.")
        if self.fraction == 1:
            return data
        index = order[: math.ceil(round(self.fraction * count, 6))].long().sort().values
        return (
            data[index.numpy()]
            if isinstance(data, (Tensor, np.ndarray))
            else Subset(data, index.tolist())
        )

    def anchor(self, optimizer: Optimizer, anchor_beta: float, anchor_period: int = 1) -> Optimizer:
        """`optim.AnchoredDecay` toward the features of the previous stage. Call it before training.

        The new classifier has no anchor, and the first stage returns `optimizer` as it is.

        Args:
            optimizer: This stage's optimizer.
            anchor_beta, anchor_period: As in `optim.AnchoredDecay`.

        Returns:
            The optimizer to use in its place.
        """
        if self.index == 0:
            return optimizer
        new = self._progress.classifier()
        carried = [p for group in optimizer.param_groups for p in group["params"] if p not in new]
        return optim.AnchoredDecay(optimizer, anchor_beta, anchor_period, carried)

    def epochs(self, count: int, *stateful: Any) -> Iterator[int]:
        """The numbers of the epochs that this stage has yet to run, out of `count`.

        Args:
            count: The stage's epochs in all.
            stateful: This stage's optimizer, scheduler and the like. `Stages.state_dict` saves
                them, and a resumed run restores them here.
        """
        return self._progress.epochs(self.index, integer("count", count, 0), stateful)
