"""The arguments of the bilateral filter, checked and put in one form for the op and its twin."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.checks import choice, integer, number, same_device
from . import images
from .images import Images, Sigmas

Radius = int | Sequence[int]
Scales = int | Sequence[int]

WINDOWS = ("square", "disc")
DISTANCES = ("channel", "l1", "l2")
BORDERS = ("reflect", "replicate", "circular", "constant")
MAX_RADIUS = 255
MAX_TAPS = 2**18
MAX_SCALE = 1000
ONCE = (1,)  # the scales of a plain filter


class Call(NamedTuple):
    """The arguments of the operator `regdeep_native::bilateral`."""

    x: Tensor  # (N, C, H, W) or (N, C, D, H, W)
    guide: Tensor | None
    sigmas: Tensor | None  # (N, 1 + axes) float64: range, then each axis. Overrides `fixed`.
    scales: list[int]
    radius: list[int]
    fixed: list[float]
    window: str
    distance: str
    border: str


def parse(
    x: Any,
    scales: Scales,
    radius: Radius,
    sigma_range: Sigmas,
    sigma_space: Sigmas,
    guide: Any,
    window: str,
    distance: str,
    border: str,
    mask: Any = None,
    channel_axis: Any = None,
) -> tuple[Call, Images, Tensor | None]:
    """The call, its images, and `feature_sigmas` if there is a mask or a sigma for each channel.

    With that table, the call's own sigmas stand for nothing.
    """
    given = images.parse(x, guide, mask, channel_axis)
    x, guide, axes = given.x, given.guide, given.x.dim() - 2
    choice("window", window, WINDOWS)
    choice("distance", distance, DISTANCES)
    choice("border", border, BORDERS)
    sigmas = table = None
    if mask is None and type(sigma_range) is float and type(sigma_space) is float:
        fixed = [sigma_range] + [sigma_space] * axes
    elif mask is None and not images.is_for_each(sigma_range):
        values = images.sigma_list("sigma_range", sigma_range, 1, "channels", x)
        values += images.sigma_list("sigma_space", sigma_space, axes, "axes", x)
        fixed = [1.0 if isinstance(value, Tensor) else value for value in values]
        if any(isinstance(value, Tensor) for value in values):
            sigmas = images.sigma_table(values, x)
    else:
        shared = guide is not None and guide.shape[1] == 1 and not images.is_for_each(sigma_range)
        leader = x if guide is None or (distance == "channel" and not shared) else guide
        table = images.feature_sigmas(sigma_space, sigma_range, leader.shape[1], x)
        fixed = [1.0] * (1 + axes)
    images.suspect_grey_levels(sigma_range, x if guide is None else guide)
    kept = [1] if scales is ONCE else scale_list(scales)
    call = Call(x, guide, sigmas, kept, _radii(radius, axes), fixed, window, distance, border)
    if table is not None:
        check_shapes(call)
    return call, given, table


def parse_upsampling(
    x: Any,
    guide: Any,
    sigma_range: Any,
    mask: Any,
    radius: Any,
    sigma_space: Any,
    channel_axis: Any,
) -> tuple[Images, list[int], Tensor]:
    """The images, a radius for each axis, and `feature_sigmas`."""
    if guide is None:
        raise TypeError("guide must be a tensor or a NumPy array, got None.")
    given = images.parse(x, guide, mask, channel_axis)
    x, guide = given.x, given.guide
    images.check_pair(x, guide, sized=False)
    if any(not 0 < n <= fine for n, fine in zip(x.shape[2:], guide.shape[2:], strict=True)):
        raise ValueError(
            f"guide must be at least as large as x, and x not empty, got a size of "
            f"{tuple(guide.shape[2:])} for {tuple(x.shape[2:])}."
        )
    radii = _radii(radius, x.dim() - 2)
    check_window(len(radii), radii, "square")
    if isinstance(sigma_space, Tensor):
        raise TypeError("sigma_space must be a number in joint_upsample, got a tensor.")
    space = number("sigma_space", sigma_space)
    table = images.feature_sigmas(space, sigma_range, guide.shape[1], x)
    images.suspect_grey_levels(sigma_range, guide)
    return given, radii, table


def _radii(radius: Any, axes: int) -> list[int]:
    if type(radius) is int and 0 <= radius <= MAX_RADIUS:
        return [radius] * axes
    return [integer("radius", r, 0, MAX_RADIUS) for r in images.for_each("radius", radius, axes)]


def scale_list(scales: Any) -> list[int]:
    if not images.is_sequence(scales):
        return list(range(integer("scales", scales, 1, MAX_SCALE + 1)))
    if not 0 < len(scales) <= MAX_SCALE + 1:
        raise ValueError(f"scales must name 1 to {MAX_SCALE + 1} iterations, got {len(scales)}.")
    return [integer("each of scales", scale, 0, MAX_SCALE) for scale in scales]


def check_tensors(call: Call) -> None:
    """Their shapes, dtypes and devices."""
    x, sigmas, axes = call.x, call.sigmas, call.x.dim() - 2
    images.check_pair(x, call.guide)
    if call.distance == "channel":
        images.check_channel_guide(x, call.guide)
    if sigmas is not None:
        same_device("sigmas", sigmas, "x", x)
        if sigmas.dtype != torch.float64 or sigmas.shape != (x.shape[0], 1 + axes):
            raise ValueError(f"sigmas must be float64 of shape ({x.shape[0]}, {1 + axes}).")


def check_window(axes: int, radius: Sequence[int], window: str) -> None:
    if len(radius) != axes or not all(0 <= r <= MAX_RADIUS for r in radius):
        raise ValueError(f"radius must be {axes} integers in [0, {MAX_RADIUS}], got {[*radius]}.")
    if math.prod([2 * r + 1 for r in radius]) > MAX_TAPS:
        raise ValueError(f"radius {[*radius]} gives a window of more than {MAX_TAPS:,} pixels.")
    choice("window", window, WINDOWS)


def check_settings(
    axes: int,
    scales: Sequence[int],
    radius: Sequence[int],
    fixed: Sequence[float],
    window: str,
    distance: str,
    border: str,
) -> None:
    check_window(axes, radius, window)
    if len(fixed) != 1 + axes:
        raise ValueError(f"fixed must be {1 + axes} sigmas, got {[*fixed]}.")
    if not scales or not 0 <= min(scales) <= max(scales) <= MAX_SCALE:
        raise ValueError(f"scales must be iterations in [0, {MAX_SCALE}], got {[*scales]}.")
    choice("distance", distance, DISTANCES)
    choice("border", border, BORDERS)


def check_sigmas(least: Sequence[float]) -> None:
    """`least` has the smallest range sigma, and then that of each axis."""
    for index, sigma in enumerate(least):
        if not sigma > 0:
            raise ValueError(
                f"sigma_{'space' if index else 'range'} must be positive, got {sigma}."
            )


def check_shapes(call: Call) -> None:
    """Everything that can be checked without reading a tensor."""
    check_tensors(call)
    names = call.window, call.distance, call.border
    check_settings(call.x.dim() - 2, call.scales, call.radius, call.fixed, *names)


def check(call: Call) -> None:
    """All checks. With sigmas in a GPU's memory, this waits for it."""
    check_shapes(call)
    least = call.fixed
    if call.sigmas is not None and call.sigmas.numel() and not call.sigmas.is_meta:
        least = call.sigmas.amin(0).tolist()
    check_sigmas(least)


def offsets(radius: Sequence[int], window: str) -> list[tuple[int, ...]]:
    """The places in a window, in raster order."""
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


def border_source(index: Tensor, size: int, border: str) -> Tensor:
    """The pixel that each place on an axis reads, however far outside."""
    if border == "replicate" or size == 1:
        return index.clamp(0, size - 1)
    if border == "circular":
        return index % size
    return torch.minimum(index % (2 * size - 2), -index % (2 * size - 2))


def nearest(count: int, among: int, device: torch.device) -> Tensor:
    """For each of `count` pixels on an axis, the one of `among` that holds its centre."""
    return (2 * torch.arange(count, device=device) + 1) * among // (2 * count)
