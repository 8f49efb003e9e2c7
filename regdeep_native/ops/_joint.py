"""The joint mean of weighted pixels: the masked filter, and guided upsampling."""

from typing import Any

import torch
from torch import Tensor

from .. import _kernels, reference
from .._args import bilateral, sigmas
from .._args.bilateral import JointCall, Radius
from .._args.images import Images, Mask
from .._args.sigmas import Sigmas
from .._data.pixels import read_pixels
from .._utils.checks import math_dtype
from ._values import checked

joint_mean = _kernels.Operator(
    "joint_mean(Tensor x, Tensor? guide, Tensor? mask, Tensor sigmas, int[] radius, str window, "
    "str distance, str border, bool finite_values, bool finite_guide) -> Tensor",
    public_name="bilateral_filter",
)


@joint_mean.register_fake
def _(*args: Any) -> Tensor:
    bilateral.check_joint(call := JointCall(*args))
    return _kernels.empty_mean(call)


@joint_mean.register_kernel
def _(*args: Any) -> Tensor:
    bilateral.check_joint(call := JointCall._make(args))
    return _kernels.joint_forward(call)


joint_mean.register_backward(
    "joint_mean_backward(Tensor grad, Tensor x, Tensor? guide, Tensor? mask, Tensor sigmas, "
    "int[] radius, str window, str distance, str border, bool finite_values, bool finite_guide, "
    "bool[] wanted=[]) -> (Tensor, Tensor, Tensor, Tensor)",
    _kernels.joint_backward,
)


def one_mean(given: Images, table: Tensor, unrounded: bool, *settings: Any) -> Tensor:
    """The result of one pass. `settings` are the fields of `JointCall` from `radius` on."""
    x, guide, dtype = given.x, given.guide, math_dtype(given.x.dtype)
    mask = given.mask
    if mask is not None and torch.compiler.is_compiling():
        # Inductor cannot save a view of dynamic size, and would drop a plain copy.
        mask = torch.where(mask == mask, mask, mask)
    if not unrounded:
        return given.restore(joint_mean(x, guide, mask, table, *settings))
    result = joint_mean(read_pixels(x, dtype), guide, mask, table, *settings)
    return given.write(result, unrounded)


def is_finite_rule(mask: Mask) -> bool:
    """Whether `mask` is "finite", which the kernel applies itself in a single pass."""
    return isinstance(mask, str) and mask == "finite"


def joint_upsample(
    x: Tensor,
    guide: Tensor,
    sigma_range: Sigmas | None = None,
    *,
    mask: Mask = None,
    radius: Radius = 2,
    sigma_space: Sigmas = 0.5,
    channel_axis: int | None = None,
) -> Tensor:
    """Enlarge `x` to the size of `guide`, with the guide's edges (Kopf et al., 2007).

    A pixel becomes the mean of the nearby pixels of `x` at which the guide is like its own, by
    the Euclidean distance. Both images cover the same area, as with `align_corners=False`.
    Differentiable once, with respect to `x`, `guide`, `mask` and both sigmas.

    Args:
        x: An image or a volume, as in `bilateral_filter`.
        guide: An image that is at least as large on every axis, by any factor, with any channels.
        sigma_range: The width of the Gaussian over differences in the guide, as in
            `bilateral_filter`. However small it is, the most alike pixel still counts.
        mask: Bools, or weights of at least 0, of the size of `x` with one channel, or "finite".
            A pixel of weight 0 is ignored, whatever it holds.
        radius: Half the window's side, or one for each axis, in pixels of `x`.
        sigma_space: The width of the Gaussian over distance, in pixels of `x`. It takes the forms
            that it has in `bilateral_filter`, and a tuple has a sigma for each axis.
        channel_axis: As in `bilateral_filter`.

    Returns:
        A tensor with the channels and dtype of `x`, and the size of `guide`. It is channels-last
        if `x` is. A pixel whose whole window is masked is NaN, or 0 in an integer dtype.

    Examples:
        >>> joint_upsample(torch.rand(2, 1, 8, 12), torch.rand(2, 3, 64, 96)).shape
        torch.Size([2, 1, 64, 96])
    """
    if _kernels.is_onnx_export():
        return reference.joint_upsample(
            x, guide, sigma_range, mask=mask, radius=radius, sigma_space=sigma_space,
            channel_axis=channel_axis,
        )  # fmt: skip
    finite = is_finite_rule(mask)
    given, radii, parsed = bilateral.parse_upsampling(
        x, guide, sigma_range, None if finite else mask, radius, sigma_space, channel_axis
    )
    table = checked(sigmas.table(parsed.columns, given.x), parsed.checks)
    settings = radii, "square", "l2", "none", finite, finite or given.guide_has_holes
    return one_mean(given, table, parsed.unrounded, *settings)
