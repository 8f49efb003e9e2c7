"""The thesis's convolutional network, and a small residual one."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from regdeep_native import multiscale

from .jobs import Data

SCALES = (0, 1, 3, 7, 13)  # iterations of the bilateral filter


class Standardise(nn.Module):
    """Takes pixels in [0, 1] to about zero mean and unit variance."""

    def forward(self, x: Tensor) -> Tensor:
        return ((x - 0.47) * 4).contiguous(memory_format=torch.channels_last)


class Branch(nn.Module):
    """One scale's branch of an architecture, for images that are already at that scale."""

    def __init__(self, extractor: nn.Module, architecture: str, index: int) -> None:
        super().__init__()
        self.net, self.index = multiscale.MultiScaleFeatures(extractor, architecture, SCALES), index

    def forward(self, x: Tensor) -> Tensor:
        return self.net.branch(x, self.index)


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.path = nn.Sequential(
            *_normalised(before, after, 3, stride), nn.ReLU(True), *_normalised(after, after, 3, 1)
        )
        self.skip = nn.Sequential(*_normalised(before, after, 1, stride) if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.path(x) + self.skip(x))


def _normalised(before: int, after: int, side: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(before, after, side, stride, side // 2, bias=False), nn.BatchNorm2d(after)


def _residual(channels: int, classes: int, width: int, blocks: int, stride: int) -> nn.Sequential:
    """He et al.'s network for CIFAR-10, with `blocks` at each of three widths."""
    widths = [width] + [width << level for level in range(3) for _ in range(blocks)]
    features = nn.Sequential(
        Standardise(),
        *_normalised(channels, width, 3, stride),
        nn.ReLU(True),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
    )
    classifier = nn.Sequential(nn.Flatten(), nn.Linear(widths[-1], classes))
    return nn.Sequential(OrderedDict(features=features, classifier=classifier))


def build(data: Data, name: str | dict[str, int]) -> nn.Sequential:
    """Convolutions such as "64C-64C" under a linear layer, or a residual network of these sizes."""
    channels, height, width = data.train.images.shape[1:]
    if isinstance(name, dict):
        model = _residual(channels, data.classes, **name)
    else:
        model = multiscale.cnn(f"{name}-{data.classes}F", channels, (height, width))
        # A ReLU commutes with max pooling, and has a quarter of the work after it.
        conv, relu, pool, *rest = model[0].named_children()
        model[0] = nn.Sequential(OrderedDict([("scale", Standardise()), conv, pool, relu, *rest]))
    return model.to(data.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
