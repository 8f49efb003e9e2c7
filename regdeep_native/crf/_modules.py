"""`ops.dense_crf` and `ops.crf_loss` as modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._args import crf, sigmas
from .._args.images import Mask
from .._data.arrays import as_tensor
from .._state.stored import Stored, Versioned
from .._utils.checks import choice, integer, number
from .._utils.devices import refuse_mps

Widths = float | Sequence[float]


def _widths(name: str, value: Any) -> Widths:
    several = sigmas.is_sequence(value)
    values = tuple(number(name, each, -torch.inf) for each in (value if several else [value]))
    if not values or min(values) <= 0:
        raise ValueError(f"{name} must be positive, got {value}.")
    return values if several else values[0]


def _axis(channel_axis: Any) -> int | None:
    return None if channel_axis is None else integer("channel_axis", channel_axis, -4, 4)


def _costs(compatibility: Any) -> tuple[tuple[float, ...], ...]:
    costs = as_tensor("compatibility", compatibility)
    if costs.dim() != 2 or costs.shape[0] != costs.shape[1] or not costs.isfinite().all():
        raise ValueError(
            f"compatibility must be a square, finite matrix, got shape {tuple(costs.shape)}."
        )
    return tuple(map(tuple, costs.double().tolist()))


class DenseCRF(Stored):
    """`ops.dense_crf` as a network's last layer, or as a step after it.

    The defaults are those of pydensecrf's example, whose `sxy`, `srgb` and `compat` are
    `sigma_space`, 255 · `sigma_range` and `weight`, or `smooth_sigma` and `smooth_weight`.

    Args:
        iterations, sigma_space, sigma_range, weight, smooth_sigma, smooth_weight: As in
            `ops.dense_crf`, as numbers or tuples of them.
        channel_axis, compatibility: As in `ops.dense_crf`.
        learnable: Whether the sigmas, the weights and any `compatibility` are trained. `settings`
            has their present values, and the attributes of their names keep those that they
            started from.

    Examples:
        >>> layer = DenseCRF(learnable=True)
        >>> layer(torch.randn(2, 5, 32, 32), torch.rand(2, 3, 32, 32)).logsumexp(1).sum().backward()
    """

    def __init__(
        self,
        iterations: int = 5,
        *,
        sigma_space: Widths = 80.0,
        sigma_range: Widths | None = None,
        weight: float = 10.0,
        smooth_sigma: Widths = 3.0,
        smooth_weight: float = 3.0,
        channel_axis: int | None = None,
        compatibility: Tensor | None = None,
        learnable: bool = False,
    ) -> None:
        super().__init__()
        self.iterations = integer("iterations", iterations, 0, crf.MAX_ITERATIONS)
        self.sigma_space = _widths("sigma_space", sigma_space)
        self.sigma_range = None if sigma_range is None else _widths("sigma_range", sigma_range)
        self.smooth_sigma = _widths("smooth_sigma", smooth_sigma)
        self.weight = number("weight", weight, -torch.inf)
        self.smooth_weight = number("smooth_weight", smooth_weight, -torch.inf)
        self.channel_axis = _axis(channel_axis)
        self.compatibility = None if compatibility is None else _costs(compatibility)
        self.learnable = bool(learnable)
        self.register_buffer("format", self.format, persistent=self.learnable)
        if learnable:
            # Logarithms, so that no optimizer step can make a sigma negative.
            for name, sigma in self._first_sigmas().items():
                setattr(self, f"log_{name}", nn.Parameter(torch.tensor(sigma).log()))
            self.weights = nn.Parameter(torch.tensor([self.weight, self.smooth_weight]))
        if self.compatibility is not None and learnable:
            self.costs = nn.Parameter(torch.tensor(self.compatibility))
        elif self.compatibility is not None:
            self.register_buffer("costs", torch.tensor(self.compatibility), persistent=False)

    def _first_sigmas(self) -> dict[str, Any]:
        return {
            "sigma_space": self.sigma_space,
            "sigma_range": crf.FIELD_SIGMA_RANGE if self.sigma_range is None else self.sigma_range,
            "smooth_sigma": self.smooth_sigma,
        }

    @property
    def settings(self) -> dict[str, Any]:
        """The present sigmas, weights and compatibility, as keywords of `ops.dense_crf`."""
        found, weights = self._first_sigmas(), (self.weight, self.smooth_weight)
        if self.learnable:
            refuse_mps(self.weights.device)
            for name in list(found):
                sigma = getattr(self, f"log_{name}").double().exp()
                found[name] = sigma[None] if sigma.dim() else sigma
        found["weight"], found["smooth_weight"] = (
            self.weights.unbind() if self.learnable else weights
        )
        if self.compatibility is not None:
            found["compatibility"] = self.costs
        return found

    def extra_repr(self) -> str:
        return f"iterations={self.iterations}, learnable={self.learnable}"

    def forward(self, logits: Tensor, image: Tensor, mask: Mask = None) -> Tensor:
        """The refined logits, with the classes and dtype of `logits` and the size of `image`.

        Args:
            logits, image, mask: As in `ops.dense_crf`.
        """
        settings, start = self.settings, self.sigma_range
        settings["sigma_range"] = (
            sigmas.Learned(settings["sigma_range"], start) if self.learnable else start
        )
        return ops.dense_crf(
            logits, image, self.iterations, mask=mask, channel_axis=self.channel_axis, **settings
        )


class CRFLoss(Versioned, nn.Module):
    """`ops.crf_loss` as a criterion, to add to a loss on scribbles or other partial labels.

    Args:
        sigma_range, sigma_space, reduction, scale_factor, channel_axis: As in `ops.crf_loss`. The
            sigmas are numbers, or tuples of them.

    Examples:
        >>> logits = torch.randn(2, 5, 32, 32, requires_grad=True)
        >>> CRFLoss()(logits.softmax(1), torch.rand(2, 3, 32, 32)).backward()
    """

    def __init__(
        self,
        *,
        sigma_range: Widths | None = None,
        sigma_space: Widths = 100.0,
        reduction: str = "mean",
        scale_factor: float = 1.0,
        channel_axis: int | None = None,
    ) -> None:
        super().__init__()
        choice("reduction", reduction, crf.REDUCTIONS)
        self.scale_factor = crf.parse_scale_factor(scale_factor)
        self.sigma_range = None if sigma_range is None else _widths("sigma_range", sigma_range)
        self.sigma_space = _widths("sigma_space", sigma_space)
        self.reduction, self.channel_axis = reduction, _axis(channel_axis)

    def extra_repr(self) -> str:
        return f"sigma_range={self.sigma_range}, sigma_space={self.sigma_space}"

    def forward(self, probabilities: Tensor, image: Tensor, mask: Mask = None) -> Tensor:
        """The loss: a scalar, unless `reduction` is "none".

        Args:
            probabilities, image, mask: As in `ops.crf_loss`.
        """
        return ops.crf_loss(
            probabilities, image, mask, sigma_range=self.sigma_range, sigma_space=self.sigma_space,
            reduction=self.reduction, scale_factor=self.scale_factor,
            channel_axis=self.channel_axis,
        )  # fmt: skip
