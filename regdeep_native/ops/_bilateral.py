"""The bilateral filter and its scale space."""

from torch import Tensor

from .._args.bilateral import ONCE, Radius, Scales, Sigma, SpaceSigma, parse
from . import _bilateral_op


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
    """Smooth `x` and keep its edges: a pixel becomes the mean of its near and similar neighbours.

    Differentiable once, with respect to `x`, `guide` and both sigmas.

    Args:
        x: (C, H, W), (N, C, H, W) or (N, C, D, H, W), floating point or uint8. uint8 is read as
            value / 255 and comes back as uint8.
        radius: Half the window's side, or one for each axis. At most 255.
        sigma_range: The width of the Gaussian over differences in value: a number, or a tensor of
            one value or of one for each sample.
        sigma_space: The width of the Gaussian over distance in pixels: the same, a tuple of them
            with one for each axis, or a tensor of shape (1 or N, axes).
        guide: An image of the size of `x` whose values decide the weights in its place.
        window: "square", or "disc" for the ellipse inside it.
        distance: "channel" filters each channel alone. "l1" and "l2" give all channels one weight,
            from that norm of their differences.
        border: "reflect", "replicate", "circular" or "constant" (zeros), as in `F.pad`.

    Returns:
        A tensor with the shape and dtype of `x`, channels-last if `x` is.

    Example:
        >>> bilateral_filter(torch.rand(8, 3, 32, 32), radius=2).shape
        torch.Size([8, 3, 32, 32])
    """
    call, batched = parse(
        x, ONCE, radius, sigma_range, sigma_space, guide, window, distance, border
    )
    return _bilateral_op.run(call).squeeze(0 if batched else (0, 1))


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
    """Apply `bilateral_filter` again and again, and stack the results from fine to coarse.

    Scale 0 is `x`. Iterations run in float32 or float64, and only the results are rounded to the
    dtype of `x`. A guide stays the same in all of them.

    Args:
        x, radius, sigma_range, sigma_space, guide, window, distance, border: As in
            `bilateral_filter`.
        scales: A count S for scales 0 to S - 1, or the iterations to keep, each at most 1,000.

    Returns:
        A tensor of shape (S, *x.shape).

    Example:
        >>> bilateral_scale_space(torch.rand(3, 32, 32), scales=(0, 7, 13)).shape
        torch.Size([3, 3, 32, 32])
    """
    call, batched = parse(
        x, scales, radius, sigma_range, sigma_space, guide, window, distance, border
    )
    result = _bilateral_op.run(call)
    return result if batched else result.squeeze(1)
