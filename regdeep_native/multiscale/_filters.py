"""The bilateral filters, the scale space and guided upsampling as modules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._args.bilateral import Radius, Scales, check_options, scale_list
from .._args.images import Mask, channel_axis_of
from .._args.lattice import METHODS
from .._args.sigmas import SIGMA_RANGE, Learned
from .._state.stored import Stored
from .._utils.checks import choice, integer
from .._utils.devices import refuse_mps


def _sigmas(logarithms: Tensor) -> Any:
    refuse_mps(logarithms.device)
    sigma = logarithms.double().exp()
    return sigma.unbind() if sigma.dim() else sigma


class _Filter(Stored):
    """Holds the two sigmas, as they were given or as parameters."""

    channel_axis: int | None = None  # for modules that were pickled without it
    _shown: tuple[str, ...]

    def __init__(
        self,
        sigma_range: float | Sequence[float] | None,
        sigma_space: float | Sequence[float],
        learnable: bool,
        channel_axis: int | None,
    ) -> None:
        super().__init__()
        self.learnable = bool(learnable)
        if channel_axis is not None:
            channel_axis = integer("channel_axis", channel_axis, -4, 4)
        self.channel_axis = channel_axis
        self._fixed = sigma_range, sigma_space  # as given, and so the start of learnable ones
        self.register_buffer("format", self.format, persistent=self.learnable)
        if learnable:
            # Logarithms, so that no optimizer step can make a sigma negative.
            self.log_sigma_range, self.log_sigma_space = (
                nn.Parameter(torch.tensor(sigma, dtype=torch.get_default_dtype()).log())
                for sigma in (SIGMA_RANGE if sigma_range is None else sigma_range, sigma_space)
            )

    @property
    def sigma_range(self) -> Any:
        """The present value, or a tuple of one for each channel: tensors if it is learnable."""
        if self.learnable:
            return _sigmas(self.log_sigma_range)
        return SIGMA_RANGE if self._has_default_range else self._fixed[0]

    @property
    def sigma_space(self) -> Any:
        """The present value, or a tuple of one for each axis."""
        return _sigmas(self.log_sigma_space) if self.learnable else self._fixed[1]

    @property
    def _has_default_range(self) -> bool:
        return self._fixed[0] is None

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)

    def _apply_op(self, op: Callable[..., Tensor], *first: Any, **options: Any) -> Tensor:
        sigma_range: Any = self._fixed[0]
        if self.learnable:
            sigma_range = Learned(self.sigma_range, sigma_range)
        return op(
            *first, sigma_range=sigma_range, sigma_space=self.sigma_space,
            channel_axis=self.channel_axis, **options,
        )  # fmt: skip


class _Bilateral(_Filter):
    _shown = ("radius", "learnable", "window", "distance", "border")

    def __init__(
        self,
        radius: Radius = 4,
        sigma_range: float | Sequence[float] | None = None,
        sigma_space: float | Sequence[float] = 3.0,
        *,
        learnable: bool = False,
        window: str = "square",
        distance: str = "channel",
        border: str = "reflect",
        channel_axis: int | None = None,
    ) -> None:
        check_options(radius, sigma_range, sigma_space, window, distance, border)
        super().__init__(sigma_range, sigma_space, learnable, channel_axis)
        self.radius, self.window, self.distance, self.border = radius, window, distance, border

    def _apply_op(self, op: Callable[..., Tensor], *first: Any, **options: Any) -> Tensor:
        return super()._apply_op(
            op, *first, self.radius, window=self.window, distance=self.distance,
            border=self.border, **options,
        )  # fmt: skip


class BilateralFilter(_Bilateral):
    """`ops.bilateral_filter` as a layer or a data transform.

    Args:
        radius, sigma_range, sigma_space, window, distance, border, channel_axis: As in
            `ops.bilateral_filter`.
        learnable: Whether the sigmas are trained, as the parameters `log_sigma_range` and
            `log_sigma_space`. Integer images then come back as float32 in their own units, such as
            0 to 255, since an integer has no gradient.

    Examples:
        >>> layer = BilateralFilter(radius=2, learnable=True)
        >>> layer(torch.rand(8, 3, 32, 32)).sum().backward()
    """

    def forward(self, x: Tensor, guide: Tensor | None = None, mask: Mask = None) -> Tensor:
        """The filtered `x`, with its shape, and with its dtype unless that would cut a gradient.

        Args:
            x, guide, mask: As in `ops.bilateral_filter`.
        """
        return self._apply_op(ops.bilateral_filter, x, guide=guide, mask=mask)


class ScaleSpace(_Bilateral):
    """`ops.bilateral_scale_space` as a layer or a data transform.

    Args:
        scales: A count S for scales 0 to S - 1, or the iterations to keep.
        radius, sigma_range, sigma_space: As in `BilateralFilter`.
        as_channels: Whether to join the scales along the channels, (N, S·C, H, W), for a
            convolution to take. Otherwise they are stacked in front, (S, N, C, H, W).
        options: Its `learnable`, `window`, `distance`, `border` and `channel_axis`.

    Examples:
        >>> ScaleSpace(3, as_channels=True)(torch.rand(8, 3, 32, 32)).shape
        torch.Size([8, 9, 32, 32])
    """

    def __init__(
        self,
        scales: Scales = 5,
        radius: Radius = 4,
        sigma_range: float | Sequence[float] | None = None,
        sigma_space: float | Sequence[float] = 3.0,
        *,
        as_channels: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(radius, sigma_range, sigma_space, **options)
        self.scales, self.as_channels = tuple(scale_list(scales)), bool(as_channels)

    def extra_repr(self) -> str:
        return f"scales={self.scales}, {super().extra_repr()}"

    def forward(self, x: Tensor, guide: Tensor | None = None, mask: Mask = None) -> Tensor:
        """The scales of `x`.

        Args:
            x, guide, mask: As in `ops.bilateral_scale_space`.

        Returns:
            (S, *x.shape), or with `as_channels` S times the channels of `x`.
        """
        scales = self._apply_op(ops.bilateral_scale_space, x, self.scales, guide=guide, mask=mask)
        if not self.as_channels:
            return scales
        axis = channel_axis_of(x, self.channel_axis, guide)
        return scales if axis is None else torch.cat(scales.unbind(), dim=axis)


class FastBilateralFilter(_Filter):
    """`ops.fast_bilateral_filter` as a layer or a data transform.

    Args:
        sigma_range, sigma_space, distance, normalize, channel_axis, method: As in
            `ops.fast_bilateral_filter`.
        learnable: As in `BilateralFilter`.

    Examples:
        >>> layer = FastBilateralFilter(0.1, 8.0, learnable=True)
        >>> layer(torch.rand(2, 3, 32, 32)).square().sum().backward()
    """

    _shown = ("learnable", "distance", "normalize", "method")

    def __init__(
        self,
        sigma_range: float | Sequence[float] | None = None,
        sigma_space: float | Sequence[float] = 16.0,
        *,
        learnable: bool = False,
        distance: str = "l2",
        normalize: bool = True,
        channel_axis: int | None = None,
        method: str = "auto",
    ) -> None:
        choice("method", method, METHODS)
        check_options(0, sigma_range, sigma_space, "square", distance, "reflect")
        super().__init__(sigma_range, sigma_space, learnable, channel_axis)
        self.distance, self.normalize, self.method = distance, bool(normalize), method

    def forward(self, x: Tensor, guide: Tensor | None = None, mask: Mask = None) -> Tensor:
        """The filtered `x`.

        Args:
            x, guide, mask: As in `ops.fast_bilateral_filter`.
        """
        return self._apply_op(
            ops.fast_bilateral_filter, x, guide=guide, mask=mask, distance=self.distance,
            normalize=self.normalize, method=self.method,
        )  # fmt: skip


class JointUpsample(_Filter):
    """`ops.joint_upsample` as a layer.

    Args:
        sigma_range, radius, sigma_space, channel_axis: As in `ops.joint_upsample`.
        learnable: As in `BilateralFilter`. A tuple as `sigma_space` trains one for each axis.

    Examples:
        >>> layer = JointUpsample(sigma_space=(0.5, 0.5), learnable=True)
        >>> layer(torch.rand(2, 8, 4, 6), torch.rand(2, 3, 32, 48)).shape
        torch.Size([2, 8, 32, 48])
    """

    _shown = ("radius", "learnable")

    def __init__(
        self,
        sigma_range: float | Sequence[float] | None = None,
        *,
        radius: Radius = 2,
        sigma_space: float | Sequence[float] = 0.5,
        learnable: bool = False,
        channel_axis: int | None = None,
    ) -> None:
        check_options(radius, sigma_range, sigma_space, "square", "l2", "reflect")
        super().__init__(sigma_range, sigma_space, learnable, channel_axis)
        self.radius = radius

    def forward(self, x: Tensor, guide: Tensor, mask: Mask = None) -> Tensor:
        """`x` at the size of `guide`.

        Args:
            x, guide, mask: As in `ops.joint_upsample`.
        """
        return self._apply_op(ops.joint_upsample, x, guide, mask=mask, radius=self.radius)
