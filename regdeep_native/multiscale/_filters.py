"""The bilateral filter and its scale space as modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._args.bilateral import Radius, Scales, check, parse, scale_list
from .._utils.stored import Stored


class _Bilateral(Stored):
    def __init__(
        self,
        radius: Radius = 4,
        sigma_range: float = 0.1,
        sigma_space: float | Sequence[float] = 3.0,
        *,
        learnable: bool = False,
        window: str = "square",
        distance: str = "channel",
        border: str = "reflect",
    ) -> None:
        super().__init__()
        self.radius, self.learnable = radius, bool(learnable)
        self.window, self.distance, self.border = window, distance, border
        volume = any(isinstance(v, Sequence) and len(v) == 3 for v in (radius, sigma_space))
        probe = torch.empty([1] * (5 if volume else 4), device="cpu")
        check(parse(probe, 1, radius, sigma_range, sigma_space, None, window, distance, border)[0])
        self._fixed = sigma_range, sigma_space
        self.register_buffer("format", self.format, persistent=self.learnable)
        if learnable:
            # Logarithms, so that no optimizer step can make a sigma negative.
            self.log_sigma_range = nn.Parameter(torch.tensor(float(sigma_range)).log())
            self.log_sigma_space = nn.Parameter(torch.tensor(sigma_space).log())

    @property
    def sigma_range(self) -> Any:
        """The present value: a number, or a tensor if it is learnable."""
        return self.log_sigma_range.double().exp() if self.learnable else self._fixed[0]

    @property
    def sigma_space(self) -> Any:
        """The present value, or a tuple of one for each axis."""
        if not self.learnable:
            return self._fixed[1]
        sigma = self.log_sigma_space.double().exp()
        return sigma.unbind() if sigma.dim() else sigma

    def extra_repr(self) -> str:
        names = ("radius", "learnable", "window", "distance", "border")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _filter(self, x: Tensor, scales: Scales, guide: Tensor | None) -> Tensor:
        return ops.bilateral_scale_space(
            x, scales, self.radius, self.sigma_range, self.sigma_space,
            guide=guide, window=self.window, distance=self.distance, border=self.border,
        )  # fmt: skip


class BilateralFilter(_Bilateral):
    """`ops.bilateral_filter` as a layer or a data transform.

    Args:
        radius, sigma_range, sigma_space, window, distance, border: As in `ops.bilateral_filter`.
        learnable: Whether the sigmas are trained, as the parameters `log_sigma_range` and
            `log_sigma_space`.

    Example:
        >>> layer = BilateralFilter(radius=2, learnable=True)
        >>> layer(torch.rand(8, 3, 32, 32)).sum().backward()
    """

    def forward(self, x: Tensor, guide: Tensor | None = None) -> Tensor:
        """The filtered `x`, with its shape and dtype.

        Args:
            x, guide: As in `ops.bilateral_filter`.
        """
        return self._filter(x, (1,), guide).squeeze(0)


class ScaleSpace(_Bilateral):
    """`ops.bilateral_scale_space` as a layer or a data transform.

    Args:
        scales: A count S for scales 0 to S - 1, or the iterations to keep.
        radius, sigma_range, sigma_space: As in `BilateralFilter`.
        as_channels: Whether to join the scales along the channels, (N, S·C, H, W), for a
            convolution to take. Otherwise they are stacked in front, (S, N, C, H, W).
        options: Its `learnable`, `window`, `distance` and `border`.

    Example:
        >>> ScaleSpace(3, as_channels=True)(torch.rand(8, 3, 32, 32)).shape
        torch.Size([8, 9, 32, 32])
    """

    def __init__(
        self,
        scales: Scales = 5,
        radius: Radius = 4,
        sigma_range: float = 0.1,
        sigma_space: float | Sequence[float] = 3.0,
        *,
        as_channels: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(radius, sigma_range, sigma_space, **options)
        self.scales, self.as_channels = tuple(scale_list(scales)), bool(as_channels)

    def extra_repr(self) -> str:
        return f"scales={self.scales}, {super().extra_repr()}"

    def forward(self, x: Tensor, guide: Tensor | None = None) -> Tensor:
        """The scales of `x`.

        Args:
            x, guide: As in `ops.bilateral_scale_space`.

        Returns:
            (S, *x.shape), or with `as_channels` S times the channels of `x`.
        """
        scales = self._filter(x, self.scales, guide)
        if not self.as_channels:
            return scales
        return torch.cat(scales.unbind(), dim=int(scales.dim() > 4))
