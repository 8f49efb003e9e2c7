"""The arguments of the filter at any sigma, and the geometry and the limits of its meshes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from .._utils.checks import choice
from . import images, sigmas
from .images import Images

METHODS = ("auto", "lattice", "grid")
MAX_GUIDES = 16
MAX_FEATURES = MAX_GUIDES + 3
MAX_ROWS = 2**31 - 2  # corners of pixels, or vertices
# A pixel whose weights sum to less, beside a mask whose largest is 1, is filled by distance alone.
FAINT = 1e-20
# Each further try to fill it widens the spatial sigmas by this much.
WIDENING = 4
# Splat, blur and slice on a grid have a variance of 1/6 + 1 + 1/6 cells.
GRID_SLOPE = math.sqrt(4 / 3)
# Added to a point's coordinates. Without it every black pixel would lie on a cell's wall, where
# there is no derivative, and where rounding decides which vertices exist.
SHIFT = 0.005 * (np.arange(1, MAX_FEATURES + 1) * (math.sqrt(5) - 1) / 2 % 1)


@functools.cache
def lattice_basis(dims: int) -> np.ndarray:
    """(dims, dims): from features in sigmas to coordinates along the lattice's axes.

    Adams, Baek and Davis turn the features into the plane where dims + 1 coordinates sum to zero.
    Axis j of the lattice is (dims + 1) e_j - 1 there, and the last one is minus the others' sum.
    """
    row, column = np.ogrid[: dims + 1, :dims]
    plane = np.where(row <= column, 1, -row * (row == column + 1))
    plane = plane / np.sqrt((column + 1) * (column + 2))
    return math.sqrt(2 / 3) * (plane[:-1] - plane[-1])


def gain(basis: np.ndarray) -> float:
    """The Gaussian's integral over the volume of a cell, which makes a mesh's sums its own."""
    return (2 * math.pi) ** (len(basis) / 2) * abs(float(np.linalg.det(basis)))


def customary_gain(dims: int) -> float:
    """What stands for `gain` in the lattice that pydensecrf and Tang et al.'s loss share."""
    return 2 ** (dims + 1) / (1 + 2.0**-dims)


def grid_is_faster(height: int, width: int, sigmas: np.ndarray, span: np.ndarray) -> np.ndarray:
    """For each sample. An image row costs the grid a line of cells, and the lattice its pixels."""
    with np.errstate(over="ignore"):
        extent = np.stack(np.broadcast_arrays(height - 1, width - 1, span), 1)
        down, across, deep = (extent * GRID_SLOPE / sigmas + 2).T
        return (across * deep <= 4 * width) & (down <= height / 2 + 2)


@functools.cache
def memory_limit() -> int:
    """The bytes that a mesh may take on the CPU, where running out would end the process."""
    return psutil.virtual_memory().total // 2


def too_large(what: str, of_image: bool = True) -> MemoryError:
    if not of_image:
        return MemoryError(
            f"The {what} is too large for memory. Split the batch, the points or the channels, or "
            "divide the features by larger sigmas."
        )
    return MemoryError(
        f"The {what} is too large for memory. Split the batch, the image or the channels, or raise "
        "sigma_range or sigma_space. For small sigmas, bilateral_filter takes less."
    )


def check_size(
    x: Any, shape: Sequence[int], guide: Sequence[int], alone: bool = False, grid: bool = False
) -> None:
    """Refuses, from the shapes alone, what no lattice can hold, nor a `grid` if one is allowed."""
    if torch.compiler.is_compiling() or (isinstance(x, Tensor) and x.is_meta):
        return
    pixels, guides = guide[0] * math.prod(guide[2:]), 1 if alone else min(guide[1], MAX_GUIDES)
    dims = len(guide) - 2 + guides
    corners = pixels * (shape[1] if alone else 1) * (dims + 1)
    if grid and guides == 1 and len(guide) == 4:
        corners = 0
    # A corner takes at least 17 bytes, and a value 4 in the result.
    needed = 17 * corners + 4 * pixels * shape[1]
    on_cpu = not isinstance(x, Tensor) or x.is_cpu
    if corners > MAX_ROWS or (on_cpu and needed > memory_limit()):
        raise too_large(f"lattice of {pixels:,} pixels in {dims} dimensions")


def parse(
    x: Any,
    sigma_range: Any,
    sigma_space: Any,
    guide: Any,
    mask: Any,
    distance: str,
    normalize: bool,
    channel_axis: Any,
    method: str,
) -> tuple[Images, sigmas.Parsed, bool]:
    """The images, their sigmas, and whether each channel is to be filtered alone."""
    choice("distance", distance, ("l2", "channel", "l1"))
    each = distance == "channel"

    def check_both(image: Any, shape: Sequence[int], leader: Sequence[int]) -> None:
        check_size(image, shape, leader, each and leader[1] > 1, method != "lattice")

    given = images.parse(x, guide, mask, channel_axis, each_channel=each, check_size=check_both)
    images.check_pair(given.x, given.guide)
    if not normalize:
        given = given.with_unit_weights()
    guides = (given.x if given.guide is None else given.guide).shape[1]
    if distance == "l1" and guides > 1:
        raise ValueError(
            "distance must be 'l2' or 'channel': a lattice has no 'l1' distance between "
            f"{guides} channels. bilateral_filter has it."
        )
    own_masks = given.mask is not None and given.mask.shape[1] > 1
    alone = each and (guides > 1 or own_masks or sigmas.is_for_each(sigma_range))
    if each:
        images.check_channel_guide(given.x, given.guide, "'l2'")
    channels = given.x.shape[1] if alone else guides
    return given, sigmas.parse(given, sigma_space, sigma_range, channels), alone


def check(
    x: Tensor,
    guide: Tensor | None,
    mask: Tensor | None,
    table: Tensor,
    method: str = "lattice",
    names: tuple[str, str] = ("x", "guide"),
) -> None:
    """Everything that can be checked without reading a tensor."""
    images.check_pair(x, guide, names)
    images.check_mask(mask, x, names[0])
    guides = (x if guide is None else guide).shape[1]
    if guides > MAX_GUIDES:
        message = f"{names[1]} must have at most {MAX_GUIDES} channels, got {guides}."
        if guide is None:
            message += " x guides itself: pass a guide, or distance='channel'."
        raise ValueError(message)
    sigmas.check_table("sigmas", table, x, x.dim() - 2 + guides)
    choice("method", method, METHODS)
    if method == "grid" and (guides != 1 or x.dim() != 4):
        raise ValueError(
            f"method='grid' needs images with a guide of one channel, got {x.dim() - 2} axes and "
            f"{guides} channels. Pass method='auto'."
        )
