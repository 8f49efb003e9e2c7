"""The bilateral filter and its scale space."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _kernels, reference
from .._args import sigmas, values
from .._args.bilateral import ONCE, Call, Radius, Scales, check_shapes, parse
from .._args.images import Images, Mask, usual_image
from .._args.sigmas import Sigmas
from .._data.pixels import read_pixels
from .._utils.checks import math_dtype
from ._joint import is_finite_rule, joint_mean, one_mean
from ._values import checked

_PLAIN = frozenset((int, float, str, type(None)))

# `check_scale` refuses an image that does not suit the default range sigma. As an argument, it
# lets a GPU do so in the filter's own launch.
_scales = _kernels.Operator(
    "bilateral(Tensor x, Tensor? guide, Tensor? sigmas, int[] scales, int[] radius, "
    "float[] fixed, str window, str distance, str border, bool check_scale) -> Tensor",
    public_name="bilateral_filter",
)


@_scales.register_fake
def _(*args: Any) -> Tensor:
    check_shapes(call := Call(*args[:-1]))
    return _kernels.empty_scales(call.x, len(call.scales))


@_scales.register_kernel
def _(*args: Any) -> Tensor:
    return _kernels.bilateral_forward(Call._make(args[:-1]), args[-1], True)


_scales.register_backward(
    "bilateral_backward(Tensor grad, Tensor x, Tensor? guide, Tensor? sigmas, int[] scales, "
    "int[] radius, float[] fixed, str window, str distance, str border, bool check_scale, "
    "bool[] wanted=[]) -> (Tensor, Tensor, Tensor)",
    lambda grad, *args: _kernels.bilateral_backward(grad, Call._make(args[:-2]), args[-1]),
    sample_dim=1,
)

# One scale, without that dimension. Inductor fails on a dynamic view before a convolution.
_one_scale = _kernels.Operator(
    "bilateral_once(Tensor x, Tensor? guide, Tensor? sigmas, int[] scales, int[] radius, "
    "float[] fixed, str window, str distance, str border, bool check_scale) -> Tensor",
    public_name="bilateral_filter",
)


@_one_scale.register_fake
def _(*args: Any) -> Tensor:
    check_shapes(call := Call(*args[:-1]))
    return _kernels.empty_image(call.x)


@_one_scale.register_kernel
def _(*args: Any) -> Tensor:
    return _kernels.bilateral_forward(Call._make(args[:-1]), args[-1], False)


_one_scale.register_backward(
    "bilateral_once_backward(Tensor grad, Tensor x, Tensor? guide, Tensor? sigmas, int[] scales, "
    "int[] radius, float[] fixed, str window, str distance, str border, bool check_scale, "
    "bool[] wanted=[], Tensor? shift=None, Tensor? normaliser=None) -> (Tensor, Tensor, Tensor)",
    lambda grad, *args: _kernels.bilateral_backward(grad[None], Call._make(args[:9]), *args[10:]),
    keeping=lambda *args: _kernels.bilateral_keeping(Call._make(args[:-1]), args[-1]),
)


def _run(
    call: Call, given: Images, parsed: sigmas.Parsed, stacked: bool, finite: bool = False
) -> Tensor:
    x, guide, table = call.x, call.guide, call.sigmas
    columns, checks, unrounded = parsed
    operator, leading = (_scales, 1) if stacked else (_one_scale, 0)
    finite = finite and (x.is_floating_point() or (guide is not None and guide.is_floating_point()))
    is_masked = finite or given.mask is not None
    is_plain = not is_masked and (table is None or len(columns) == x.dim() - 1)
    check_scale = bool(checks) and checks[0].expect != values.UNIT_SIGMA  # then the only check
    if is_plain and (check_scale or not checks) and not unrounded:
        return given.restore(operator(*call, check_scale), leading)

    check_shapes(call, any_columns=True)
    table = checked(sigmas.table(columns, x) if table is None else table, checks)
    settings = call.radius, call.window, call.distance, call.border, finite, finite
    if is_masked and not stacked:
        return one_mean(given, table, unrounded, *settings)
    dtype = math_dtype(x.dtype)
    x, guide = read_pixels(x, dtype), None if guide is None else read_pixels(guide, dtype)
    if is_plain:
        return given.write(operator(x, guide, table, *tuple(call)[3:], False), unrounded, leading)
    scales = [x]
    for _ in range(max(call.scales)):
        if is_masked:
            scales.append(joint_mean(scales[-1], guide, given.mask, table, *settings))
        else:
            scales.append(_pass_by_channel(scales[-1], guide, table, call) if x.numel() else x)
    result = _stack([scales[scale] for scale in call.scales]) if stacked else scales[-1]
    return given.write(result, unrounded, leading)


@functools.lru_cache(256, typed=True)
def _host_pass(dtype: torch.dtype, dims: int, *settings: Any) -> Callable[[Tensor, Tensor], None]:
    probe = torch.zeros([1] * dims, dtype=dtype, device="cpu")
    radius, sigma_range, sigma_space, window, distance, border = settings
    options = None, window, distance, border, None, 1
    call, _, parsed = parse(probe, ONCE, radius, sigma_range, sigma_space, *options)
    return _kernels.host_pass(call, bool(parsed.checks))


def _filter_on_host(x: Any, channel_axis: Any, *settings: Any) -> Tensor | None:
    """A data loader's call, with its settings checked once for all images. None for any other.

    On a small picture, the general path's checks and views take longer than the kernel.
    """
    if not (_kernels.can_bypass() and _PLAIN.issuperset(map(type, settings))):
        return None
    if type(x) is Tensor:
        is_plain = x.is_cpu and not x.requires_grad and x.layout == torch.strided
        if not (is_plain and x.is_contiguous() and _kernels.can_bypass(x)):
            return None
    given = usual_image(x, channel_axis)
    if given is None or (image := given.x).numel() == 0 or image.is_quantized:
        return None
    run = _host_pass(image.dtype, image.dim(), *settings)
    result = image.new_empty(x.shape)
    run(image, result.as_strided(image.shape, image.stride()))
    return result


def _stack(images: list[Tensor]) -> Tensor:
    """Images that have their channels last keep that layout."""
    if images[0].stride(1) == 1 and not images[0].is_contiguous():
        return torch.stack([image.movedim(1, -1) for image in images]).movedim(-1, 2)
    return torch.stack(images)


def _pass_by_channel(x: Tensor, guide: Tensor | None, table: Tensor, call: Call) -> Tensor:
    """One pass with a range sigma for each channel. The guide is shrunk to suit the smallest."""
    axes, table = x.dim() - 2, _kernels.constant(table, x.device)
    ranges = table[:, axes:].clamp(max=1e300)
    least = ranges.detach().amin(1, keepdim=True)
    factors = (least / ranges).to(x.dtype).view(*ranges.shape, *[1] * axes)
    shrunk, table = (x if guide is None else guide) * factors, table[:, :axes]
    return _one_scale(x, shrunk, torch.cat([table, least], 1), [1], *tuple(call)[4:], False)


def bilateral_filter(
    x: Tensor,
    radius: Radius = 4,
    sigma_range: Sigmas | None = None,
    sigma_space: Sigmas = 3.0,
    *,
    guide: Tensor | None = None,
    window: str = "square",
    distance: str = "channel",
    border: str = "reflect",
    mask: Mask = None,
    channel_axis: int | None = None,
) -> Tensor:
    """Smooth `x` and keep its edges: a pixel becomes the mean of its near and similar neighbours.

    Differentiable once, with respect to `x`, `guide`, `mask` and both sigmas.

    Args:
        x: (H, W), (C, H, W), (N, C, H, W) or (N, C, D, H, W), or the same with its colours last:
            a tensor, an array or a Pillow image, in floating point, uint8 or uint16. Integers are
            read as value / 255 or value / 65535, and come back as they were.
        radius: Half the window's side, or one for each axis. At most 255.
        sigma_range: The width of the Gaussian over differences in value: a number, or a tensor of
            one value or of one for each sample. To give each channel of the guide its own, pass a
            tuple of those, or a tensor of shape (1 or N, channels). The default is 0.1, which suits
            an image in [0, 1]. With the default, an image on a far larger scale is refused.
        sigma_space: The width of the Gaussian over distance in pixels. It takes the same forms,
            and a tuple has a sigma for each axis.
        guide: An image of the size of `x` whose values decide the weights in its place.
        window: "square", or "disc" for the ellipse inside it.
        distance: "channel" filters each channel alone. "l1" and "l2" give all channels one weight,
            from that norm of their differences, and are what a colour guide for a depth map needs.
        border: "reflect", "replicate", "circular" or "constant" (zeros), as in `F.pad`.
        mask: Bools, or weights of at least 0, in the shape of `x` with one channel or without that
            axis, or "finite" to leave out NaN and infinity. A masked array's own mask counts too.
            A pixel of weight 0 is ignored, whatever it holds, and gets no gradient. It is filled
            from its window: by the guide, or by distance alone if it has no finite guide. With
            distance="channel", each channel may have its own mask.
        channel_axis: Where `x`, `guide`, `mask` and the result have their channels. By default
            that is told from the shape: (H, W, 3) and (N, H, W, 3) have them last.

    Returns:
        A tensor with the shape and dtype of `x`, channels-last if `x` is. A pixel whose whole
        window is masked is NaN, or 0 in an integer dtype. If `x` holds integers and another
        argument needs a gradient, the result is float32 in the same units, unrounded.

    Examples:
        >>> bilateral_filter(torch.rand(8, 3, 32, 32), radius=2).shape
        torch.Size([8, 3, 32, 32])
    """
    if guide is None and mask is None:
        settings = radius, sigma_range, sigma_space, window, distance, border
        if (result := _filter_on_host(x, channel_axis, *settings)) is not None:
            return result
    if _kernels.is_onnx_export():
        return reference.bilateral_filter(
            x, radius, sigma_range, sigma_space, guide=guide, window=window, distance=distance,
            border=border, mask=mask, channel_axis=channel_axis,
        )  # fmt: skip
    finite = mask is not None and is_finite_rule(mask)
    options = guide, window, distance, border, None if finite else mask, channel_axis
    return _run(*parse(x, ONCE, radius, sigma_range, sigma_space, *options), False, finite)


def bilateral_scale_space(
    x: Tensor,
    scales: Scales = 5,
    radius: Radius = 4,
    sigma_range: Sigmas | None = None,
    sigma_space: Sigmas = 3.0,
    *,
    guide: Tensor | None = None,
    window: str = "square",
    distance: str = "channel",
    border: str = "reflect",
    mask: Mask = None,
    channel_axis: int | None = None,
) -> Tensor:
    """Apply `bilateral_filter` again and again, and stack the results from fine to coarse.

    Scale 0 is `x`. Iterations run in float32 or float64, and only the results are rounded to the
    dtype of `x`. A guide and a mask stay the same in all of them.

    Args:
        x, radius, sigma_range, sigma_space, guide, window, distance, border, mask, channel_axis:
            As in `bilateral_filter`.
        scales: A count S for scales 0 to S - 1, or the iterations to keep, each at most 1,000.

    Returns:
        A tensor of shape (S, *x.shape).

    Examples:
        >>> bilateral_scale_space(torch.rand(3, 32, 32), scales=(0, 7, 13)).shape
        torch.Size([3, 3, 32, 32])
    """
    if _kernels.is_onnx_export():
        return reference.bilateral_scale_space(
            x, scales, radius, sigma_range, sigma_space, guide=guide, window=window,
            distance=distance, border=border, mask=mask, channel_axis=channel_axis,
        )  # fmt: skip
    options = guide, window, distance, border, mask, channel_axis
    return _run(*parse(x, scales, radius, sigma_range, sigma_space, *options), True)
