"""The bilateral filter's arguments, checked and put in one form for ops and reference."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.checks import choice, integer
from . import images, sigmas
from .images import Images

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
    sigmas: Tensor | None  # the table of `_args.sigmas`
    scales: list[int]
    radius: list[int]
    fixed: list[float]  # without a table: the row that all samples share
    window: str
    distance: str
    border: str


class JointCall(NamedTuple):
    """The arguments of the operator `regdeep_native::joint_mean`."""

    x: Tensor
    guide: Tensor | None
    mask: Tensor | None  # with one channel, or with those of x if each is filtered alone
    sigmas: Tensor  # with one range sigma, or with one for each channel
    radius: list[int]
    window: str
    distance: str
    border: str  # "none" enlarges x to the size of the guide, and finds no pixel outside it
    # Whether a pixel is ignored where x, or the guide, is not finite.
    finite_values: bool
    finite_guide: bool


def parse(
    x: Any,
    scales: Scales,
    radius: Radius,
    sigma_range: Any,
    sigma_space: Any,
    guide: Any,
    window: str,
    distance: str,
    border: str,
    mask: Any,
    channel_axis: Any,
) -> tuple[Call, Images, sigmas.Parsed]:
    given = images.parse(x, guide, mask, channel_axis, each_channel=distance == "channel")
    x, guide, mask, axes = given.x, given.guide, given.mask, given.x.dim() - 2
    table = None
    fixed: Any
    if type(sigma_space) is int:
        sigma_space = float(sigma_space)
    is_number = sigma_range is None or type(sigma_range) is float
    if mask is None and is_number and type(sigma_space) is float:
        parsed = sigmas.parse(given, sigma_space, sigma_range, 1)
        fixed = parsed.columns
    else:
        if border == "constant":  # whose zeros have a weight of 1
            given = given.with_unit_weights()
        channels = _range_sigmas(given, sigma_range, distance)
        parsed = sigmas.parse(given, sigma_space, sigma_range, channels)
        fixed = parsed.columns
        if mask is not None or channels != 1 or not sigmas.are_numbers(fixed):
            table, fixed = sigmas.table(fixed, x), []
    kept = [1] if scales is ONCE else scale_list(scales)
    if window not in WINDOWS or distance not in DISTANCES or border not in BORDERS:
        check_settings(axes, kept, [0] * axes, window, distance, border)  # names the wrong one
    call = Call(x, guide, table, kept, _radii(radius, axes), fixed, window, distance, border)
    return call, given, parsed


def _range_sigmas(given: Images, sigma_range: Any, distance: str) -> int:
    """How many a sample has."""
    if not sigmas.is_for_each(sigma_range):
        return 1
    return (given.x if distance == "channel" or given.guide is None else given.guide).shape[1]


def check_options(
    radius: Any, sigma_range: Any, sigma_space: Any, window: str, distance: str, border: str
) -> None:
    """Checks a module's settings, before there is an image."""
    volume = any(sigmas.is_sequence(each) and len(each) == 3 for each in (radius, sigma_space))
    channels = len(sigma_range) if sigmas.is_sequence(sigma_range) else 1
    probe = torch.empty([1, channels] + [1] * (3 if volume else 2), device="cpu")
    options = window, distance, border, None, 1
    call, _, _ = parse(probe, ONCE, radius, sigma_range, sigma_space, None, *options)
    check_shapes(call, any_columns=True)
    check_sigmas(call)


def parse_upsampling(
    x: Any,
    guide: Any,
    sigma_range: Any,
    mask: Any,
    radius: Any,
    sigma_space: Any,
    channel_axis: Any,
) -> tuple[Images, list[int], sigmas.Parsed]:
    """The images, a radius for each axis, and the sigmas."""
    if guide is None:
        raise TypeError("guide must be a tensor or a NumPy array, got None.")
    given = images.parse(x, guide, mask, channel_axis)
    x, guide = given.x, given.guide
    _check_enlargement(x, guide)
    radii = _radii(radius, x.dim() - 2)
    check_window(len(radii), radii, "square")
    channels = _range_sigmas(given, sigma_range, "l2")
    return given, radii, sigmas.parse(given, sigma_space, sigma_range, channels)


def _check_enlargement(x: Tensor, guide: Tensor) -> None:
    images.check_pair(x, guide, sized=False)
    if any(not 0 < n <= fine for n, fine in zip(x.shape[2:], guide.shape[2:], strict=True)):
        raise ValueError(
            f"guide must be at least as large as x, and x not empty, got a size of "
            f"{tuple(guide.shape[2:])} for {tuple(x.shape[2:])}."
        )


def check_joint(call: JointCall) -> None:
    """Everything that can be checked without reading a tensor."""
    x, guide, mask, table, axes = call.x, call.guide, call.mask, call.sigmas, call.x.dim() - 2
    if call.border == "none" and guide is not None:
        _check_enlargement(x, guide)
    else:
        images.check_pair(x, guide)
        choice("border", call.border, BORDERS)
    check_window(axes, call.radius, call.window)
    choice("distance", call.distance, DISTANCES)
    leader, is_alone = x if guide is None else guide, call.distance == "channel"
    if is_alone:
        images.check_channel_guide(x, guide)
    if mask is not None:
        images.check_mask(mask[:, :1] if is_alone and mask.shape == x.shape else mask, x)
    has_one_range = table.dim() == 2 and table.shape[1] == axes + 1
    ranges = 1 if has_one_range else (x if is_alone else leader).shape[1]
    sigmas.check_table("sigmas", table, x, axes + ranges)


def _radii(radius: Any, axes: int) -> list[int]:
    if type(radius) is int and 0 <= radius <= MAX_RADIUS:
        return [radius] * axes
    return [integer("radius", r, 0, MAX_RADIUS) for r in sigmas.for_each("radius", radius, axes)]


def scale_list(scales: Any) -> list[int]:
    if not sigmas.is_sequence(scales):
        return list(range(integer("scales", scales, 1, MAX_SCALE + 1)))
    if not 0 < len(scales) <= MAX_SCALE + 1:
        raise ValueError(f"scales must name 1 to {MAX_SCALE + 1} iterations, got {len(scales)}.")
    return [integer("each of scales", scale, 0, MAX_SCALE) for scale in scales]


def check_tensors(call: Call, any_columns: bool = False) -> None:
    """Their shapes, dtypes and devices. The operator's table has one range sigma."""
    x, axes = call.x, call.x.dim() - 2
    images.check_pair(x, call.guide)
    if call.distance == "channel":
        images.check_channel_guide(x, call.guide)
    if call.sigmas is None:
        if len(call.fixed) != axes + 1:
            raise ValueError(f"fixed must be {axes + 1} sigmas, got {[*call.fixed]}.")
    elif not any_columns:
        sigmas.check_table("sigmas", call.sigmas, x, axes + 1)


def check_window(axes: int, radius: Sequence[int], window: str) -> None:
    if len(radius) != axes or not all(0 <= r <= MAX_RADIUS for r in radius):
        raise ValueError(f"radius must be {axes} integers in [0, {MAX_RADIUS}], got {[*radius]}.")
    if math.prod([2 * r + 1 for r in radius]) > MAX_TAPS:
        raise ValueError(f"radius {[*radius]} gives a window of more than {MAX_TAPS:,} pixels.")
    choice("window", window, WINDOWS)


def check_settings(
    axes: int, scales: Sequence[int], radius: Sequence[int], window: str, distance: str, border: str
) -> None:
    check_window(axes, radius, window)
    if not scales or not 0 <= min(scales) <= max(scales) <= MAX_SCALE:
        raise ValueError(f"scales must be iterations in [0, {MAX_SCALE}], got {[*scales]}.")
    choice("distance", distance, DISTANCES)
    choice("border", border, BORDERS)


def check_shapes(call: Call, any_columns: bool = False) -> None:
    """Everything that can be checked without reading a tensor."""
    check_tensors(call, any_columns)
    names = call.window, call.distance, call.border
    check_settings(call.x.dim() - 2, call.scales, call.radius, *names)


def check_sigmas(call: Call) -> None:
    """With a table in a GPU's memory, this waits for it."""
    sigmas.check_positive(call.fixed if call.sigmas is None else call.sigmas, call.x.dim() - 2)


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
