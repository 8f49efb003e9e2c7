"""Classifiers that fuse the scales' features (section 4.3) or their decisions (section 4.5)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._utils.checks import as_tensor, choice, integer
from .._utils.layers import POOLS, last_layer, with_layer
from ._features import MultiScaleFeatures
from ._filters import ScaleSpace

RULES = ("mean", "product")


def fuse_decisions(logits: Tensor, rule: str = "mean") -> Tensor:
    """One decision from those of several classifiers.

    Args:
        logits: (scales, N, classes).
        rule: "mean" averages the probabilities. "product" takes their geometric mean.

    Returns:
        (N, classes) log-probabilities, which `cross_entropy` takes as logits.
    """
    choice("rule", rule, RULES)
    logits = as_tensor("logits", logits)
    if logits.dim() != 3:
        raise ValueError(f"logits must be (scales, N, classes), got shape {tuple(logits.shape)}.")
    if rule == "product":
        return logits.mean(0).log_softmax(-1)
    return logits.log_softmax(-1).logsumexp(0) - math.log(logits.shape[0])


def _checked(features: MultiScaleFeatures) -> MultiScaleFeatures:
    if not isinstance(features, MultiScaleFeatures):
        raise TypeError(f"features must be MultiScaleFeatures, got {type(features).__name__}.")
    return features


class FeatureFusion(nn.Module):
    """One linear classifier on the joined features. Its first call sets its input size.

    Args:
        features: A `MultiScaleFeatures`.
        n_classes: The number of logits.

    Attributes:
        classifier: The linear layer. The result of `fit_svm` can take its place.

    Example:
        >>> model = FeatureFusion(MultiScaleFeatures(multiscale.cnn("8C-10F").features), 10)
        >>> model(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """

    def __init__(self, features: MultiScaleFeatures, n_classes: int) -> None:
        super().__init__()
        self.features = _checked(features)
        self.classifier: nn.Linear = nn.LazyLinear(integer("n_classes", n_classes, 1))

    def forward(self, x: Tensor) -> Tensor:
        """(N, classes) logits.

        Args:
            x: (N, C, H, W) images.
        """
        return self.classifier(self.features(x))


class DecisionFusion(nn.Module):
    """A linear classifier for each scale, joined by `fuse_decisions`. The first call sizes them.

    Args:
        features: A `MultiScaleFeatures`.
        n_classes: The number of classes.
        rule: As in `fuse_decisions`.

    Example:
        >>> model = DecisionFusion(MultiScaleFeatures(multiscale.cnn("8C-10F").features), 10)
        >>> model.per_scale(torch.rand(2, 3, 32, 32)).shape
        torch.Size([5, 2, 10])
    """

    def __init__(self, features: MultiScaleFeatures, n_classes: int, rule: str = "mean") -> None:
        super().__init__()
        choice("rule", rule, RULES)
        self.features, self.rule = _checked(features), rule
        n_classes = integer("n_classes", n_classes, 1)
        self.classifiers = nn.ModuleList(nn.LazyLinear(n_classes) for _ in range(features.n_scales))

    def per_scale(self, x: Tensor) -> Tensor:
        """Each scale's logits, (scales, N, classes), to train the classifiers apart.

        Args:
            x: (N, C, H, W) images.
        """
        pairs = zip(self.classifiers, self.features.per_scale(x), strict=True)
        return torch.stack([classify(features.flatten(1)) for classify, features in pairs])

    def forward(self, x: Tensor) -> Tensor:
        """(N, classes) log-probabilities.

        Args:
            x: (N, C, H, W) images.
        """
        return fuse_decisions(self.per_scale(x), self.rule)


class _KeepSize(nn.Module):
    """Resizes a layer's output to the size that it had in the first view to use `sizes`."""

    def __init__(self, layer: nn.Module, sizes: list[torch.Size]) -> None:
        super().__init__()
        self.layer, self.sizes, self.calls = layer, sizes, 0

    def forward(self, x: Tensor) -> Tensor:
        maps = self.layer(x)
        if self.calls == len(self.sizes):
            self.sizes.append(maps.shape[2:])
        size = self.sizes[self.calls]
        self.calls += 1
        if maps.shape[2:] == size:
            return maps
        return nn.functional.interpolate(maps, size, mode="bilinear")


class _Wrapped(nn.Module):
    def __init__(self, branches: MultiScaleFeatures, rule: str) -> None:
        super().__init__()
        self.branches, self.rule = branches, rule
        self._last = branches._pool or last_layer(branches.extractors[0], (*POOLS, nn.Conv2d))

    def forward(self, x: Tensor) -> Tensor:
        logits = []
        sizes: list[torch.Size] = []
        for index, image in enumerate(self.branches._images(x)):
            network = self.branches._network(index)
            if self._last is not None:
                layer = _KeepSize(network.get_submodule(self._last), sizes)
                network = with_layer(network, self._last, layer)
            logits.append(network(self.branches._resized(image, index)))
        return fuse_decisions(torch.stack(logits), self.rule)


def wrap(
    model: nn.Module,
    architecture: str = "input",
    scales: ScaleSpace | int | Sequence[int] = 5,
    *,
    ratios: Sequence[float] | None = None,
    rule: str = "mean",
) -> nn.Module:
    """Make a trained classifier vote with itself over the scales, with no new weights.

    Where a coarse scale gives smaller feature maps, the output of the last convolution or pooling
    layer is resized, so that a head that flattens it still fits.

    Args:
        model: A network from (N, C, H, W) images to (N, classes) logits. It is not changed.
        architecture, scales, ratios: As in `MultiScaleFeatures`.
        rule: As in `fuse_decisions`.

    Returns:
        A module from (N, C, H, W) images to (N, classes) log-probabilities.

    Example:
        >>> wrap(multiscale.cnn("8C-8C-10F"))(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """
    choice("rule", rule, RULES)
    branches = MultiScaleFeatures(model, architecture, scales, ratios=ratios)
    if architecture == "pooling" and branches._pool is None:
        raise ValueError("architecture='pooling' needs a model with a 2-D pooling layer.")
    if architecture != "uniform" and branches.ratios[0] != 1:
        raise ValueError(f"ratios must start at 1, the size that the head fits, got {ratios}.")
    wrapped = _Wrapped(branches, rule)
    wrapped.training = branches.training = model.training
    return wrapped
