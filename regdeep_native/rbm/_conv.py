"""Convolutional RBMs, with free filters or with mixtures of a bank (section 7.2.1)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._args.gibbs import MAX_UNITS
from .._utils.checks import choice, integer
from ._base import Trainable
from ._dense import Device
from ._eigen import filter_bank
from ._parameters import ConvNetwork
from ._units import Units


class _Convolutional(Trainable):
    def __init__(self, shape: Any, n_filters: int, kernel: Any, visible: str) -> None:
        super().__init__()
        choice("visible", visible, ("bernoulli", "gaussian"))
        kernel = kernel if isinstance(kernel, Sequence) else (kernel, kernel)
        if not isinstance(shape, Sequence) or len(shape) != 3 or len(kernel) != 2:
            raise ValueError(
                f"shape must be (channels, height, width) and kernel_size one or two numbers, got "
                f"{shape!r} and {kernel!r}."
            )
        self._units, self.visible = Units(visible), visible
        self._shape = tuple(integer("shape", size, 1) for size in shape)
        self.kernel_size = tuple(
            integer("kernel_size", size, 1, side)
            for size, side in zip(kernel, self._shape[1:], strict=True)
        )
        self.n_filters = integer("n_filters", n_filters, 1)
        units = max(self.n_filters, self._shape[0]) * self._shape[1] * self._shape[2]
        integer("the number of units in a layer", units, 1, MAX_UNITS)

    def forward(self, v: Tensor, *, mask: Any = None) -> Tensor:
        """The feature maps p(h | v), (rows, n_filters, height − k + 1, width − k + 1).

        Args:
            v: (rows, channels, height, width) images, or the same as flat rows.
            mask: As in `fit`.
        """
        return (
            super().forward(v, mask=mask).unflatten(1, (self.n_filters, *self._network().map_size))
        )

    def extra_repr(self) -> str:
        return (
            f"shape={self._shape}, n_filters={self.n_filters}, kernel_size={self.kernel_size}, "
            f"visible={self.visible!r}"
        )

    def _network(self) -> ConvNetwork:
        weight, *biases = self._own()
        bank = self._buffers.get("filters")
        basis = None if bank is None else bank.flatten(1)
        # A view, through which training writes. A channels_last weight has none, and is repacked.
        if not weight.is_contiguous():
            weight.data = weight.data.contiguous()
        flat = weight.flatten(1)
        return ConvNetwork(
            self._units, flat, biases[0], biases[1], basis, self._shape, self.kernel_size
        )


class ConvRBM(_Convolutional):
    """An RBM whose hidden units are feature maps, with a filter and a bias for each map.

    The methods are those of `RBM`. `fit` divides `lr` by the number of places in a map.

    Args:
        shape: (channels, height, width) of an image.
        n_filters: The number of maps.
        kernel_size: A filter's side, or its (height, width).
        visible: "bernoulli" or "gaussian".
        device, dtype: Those of the parameters, as in `nn.Linear`.

    Attributes:
        weight: (n_filters, channels, *kernel_size), as in `nn.Conv2d`.
        visible_bias: (channels,).
        hidden_bias: (n_filters,).

    Example:
        >>> images = torch.rand(50, 1, 12, 12)
        >>> ConvRBM((1, 12, 12), 4, 5).fit(images, 1, progress=False)(images).shape
        torch.Size([50, 4, 8, 8])
    """

    weight: torch.nn.Parameter
    _class_name = "ConvRBM"

    def __init__(
        self,
        shape: Sequence[int],
        n_filters: int,
        kernel_size: int | Sequence[int],
        visible: str = "bernoulli",
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(shape, n_filters, kernel_size, visible)
        size = (self.n_filters, self._shape[0], *self.kernel_size)
        self._allocate("weight", size, self._shape[0], device=device, dtype=dtype)


class ConvEigenRBM(_Convolutional):
    """A `ConvRBM` whose filters are mixtures of a fixed bank, so their size costs no parameters.

    Args:
        shape, n_filters, visible, device, dtype: As in `ConvRBM`.
        filters: (ρ, channels, k, k), such as `eigen_filters(images, ρ, patch=k)`.

    Attributes:
        coefficients: (n_filters, ρ), the learned weights.

    Example:
        >>> images = torch.rand(50, 1, 12, 12)
        >>> ConvEigenRBM((1, 12, 12), 4, eigen_filters(images, 6, patch=5))(images).shape
        torch.Size([50, 4, 8, 8])
    """

    coefficients: torch.nn.Parameter
    filters: Tensor
    _class_name = "ConvEigenRBM"

    def __init__(
        self,
        shape: Sequence[int],
        n_filters: int,
        filters: Any,
        visible: str = "bernoulli",
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        bank = filter_bank(filters, device, dtype)
        if bank.dim() != 4:
            raise ValueError(f"filters must be (ρ, channels, k, k), got {tuple(bank.shape)}.")
        super().__init__(shape, n_filters, bank.shape[2:], visible)
        if bank.shape[1] != shape[0]:
            raise ValueError(f"filters have {bank.shape[1]} channels, but shape has {shape[0]}.")
        self.register_buffer("filters", bank)
        size = (self.n_filters, len(bank))
        self._allocate("coefficients", size, shape[0], device=bank.device, dtype=bank.dtype)

    @property
    def weight(self) -> Tensor:
        """The filters, (n_filters, channels, k, k), computed on each use."""
        return torch.tensordot(self.coefficients, self.filters, 1)
