"""Equations 4.1–4.4 of the thesis."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from .._args.bilateral import Call, Radius, Scales, Sigma, SpaceSigma, check, parse
from .._utils.checks import math_dtype


def bilateral_filter(
    x: Tensor,
    radius: Radius = 4,
    sigma_range: Sigma = 0.1,
    sigma_space: SpaceSigma = 3.0,
    *,
    guide: Tensor | None = None,
    window: str = "square",
    distance: str = "channel",
    border: str = "reflect",
) -> Tensor:
    """The twin of `ops.bilateral_filter`."""
    options = (guide, window, distance, border)
    return _scale_space(*parse(x, (1,), radius, sigma_range, sigma_space, *options))[0]


def bilateral_scale_space(
    x: Tensor,
    scales: Scales = 5,
    radius: Radius = 4,
    sigma_range: Sigma = 0.1,
    sigma_space: SpaceSigma = 3.0,
    *,
    guide: Tensor | None = None,
    window: str = "square",
    distance: str = "channel",
    border: str = "reflect",
) -> Tensor:
    """The twin of `ops.bilateral_scale_space`."""
    options = (guide, window, distance, border)
    return _scale_space(*parse(x, scales, radius, sigma_range, sigma_space, *options))


def _scale_space(call: Call, batched: bool) -> Tensor:
    check(call)
    dtype = math_dtype(call.x.dtype)
    guide = None if call.guide is None else _read(call.guide, dtype)
    images = [_read(call.x, dtype)]
    for _ in range(max(call.scales)):
        image = images[-1]
        images.append(
            _filter(image, image if guide is None else guide, call) if image.numel() else image
        )
    result = torch.stack([images[scale] for scale in call.scales])
    if call.x.dtype == torch.uint8:
        result = (result * 255).round()
    return result.to(call.x.dtype) if batched else result.to(call.x.dtype).squeeze(1)


def _read(image: Tensor, dtype: torch.dtype) -> Tensor:
    return image.to(dtype) / 255 if image.dtype == torch.uint8 else image.to(dtype)


def _filter(x: Tensor, guide: Tensor, call: Call) -> Tensor:
    sigmas: list[Sigma] = list(call.fixed)
    if call.sigmas is not None:
        sigmas = [column.view(-1, *[1] * (x.dim() - 1)) for column in call.sigmas.to(x.dtype).T]
    sigma_range, *sigma_space = sigmas
    padded_x = _pad(x, call.radius, call.border)
    padded_guide = padded_x if guide is x else _pad(guide, call.radius, call.border)

    numerator, denominator = torch.zeros_like(x), torch.zeros_like(x)
    for offset in _offsets(call.radius, call.window):
        corner = [r + o for r, o in zip(call.radius, offset, strict=True)]
        there: Any = (..., *(slice(i, i + n) for i, n in zip(corner, x.shape[2:], strict=True)))
        difference = (padded_guide[there] - guide) / sigma_range
        if call.distance == "channel":
            photometric = difference.square()
        elif call.distance == "l1":
            photometric = difference.abs().sum(1, keepdim=True).square()
        else:
            photometric = difference.square().sum(1, keepdim=True)
        spatial = sum((o / sigma) ** 2 for o, sigma in zip(offset, sigma_space, strict=True))
        weight = torch.exp(-0.5 * (photometric + spatial))  # equations 4.3 and 4.4
        numerator = numerator + weight * padded_x[there]
        denominator = denominator + weight
    return numerator / denominator  # equation 4.2


def _offsets(radius: list[int], window: str) -> list[tuple[int, ...]]:
    square = list(itertools.product(*(range(-r, r + 1) for r in radius)))
    if window == "square":
        return square
    # The ellipse  sum (offset / radius)² <= 1,  in integers.
    whole = math.prod([max(r, 1) for r in radius])
    return [
        offset
        for offset in square
        if sum((o * whole // max(r, 1)) ** 2 for o, r in zip(offset, radius, strict=True))
        <= whole**2
    ]


def _pad(x: Tensor, radius: list[int], border: str) -> Tensor:
    """As `F.pad`, also where the border is wider than the image."""
    if border == "constant" or all(r < n for r, n in zip(radius, x.shape[2:], strict=True)):
        return torch.nn.functional.pad(x, [r for r in reversed(radius) for _ in range(2)], border)
    for dim, r in enumerate(radius, start=2):
        n = x.shape[dim]
        index = torch.arange(-r, n + r, device=x.device)
        if border == "replicate" or n == 1:
            index = index.clamp(0, n - 1)
        elif border == "circular":
            index = index % n
        else:
            index = torch.minimum(index % (2 * n - 2), -index % (2 * n - 2))
        x = x.index_select(dim, index)
    return x
