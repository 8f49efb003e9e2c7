"""An RBM's parameters as plain tensors, and the linear maps between its layers, on flat rows."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from .._kernels import draw
from ._units import BINARY, Units, softplus


@dataclass
class Network:
    """W is `weight`, or `weight @ basis`. What `weight` acts on are the features."""

    units: Units
    weight: Tensor
    visible_bias: Tensor
    hidden_bias: Tensor
    basis: Tensor | None

    @property
    def parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.weight, self.visible_bias, self.hidden_bias

    @property
    def b(self) -> Tensor:
        """The bias of each visible unit."""
        return self.visible_bias

    @property
    def c(self) -> Tensor:
        return self.hidden_bias

    @property
    def places(self) -> int:
        """The number of hidden units that share each weight and bias."""
        return 1

    @property
    def row_work(self) -> int:
        """The multiply-adds of a row's way up or down, with those that its draws are worth."""
        products = self.weight.numel() + (0 if self.basis is None else self.basis.numel())
        return products * self.places + 100 * (len(self.b) + len(self.c))

    def copy(self, dtype: torch.dtype) -> "Network":
        own = [
            p.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
            for p in self.parameters
        ]
        basis = None if self.basis is None else self.basis.detach().to(dtype).contiguous()
        return dataclasses.replace(
            self, weight=own[0], visible_bias=own[1], hidden_bias=own[2], basis=basis
        )

    def up(self, v: Tensor) -> Tensor:
        """Wv for each row."""
        return F.linear(self.lift(v), self.weight)

    def down(self, h: Tensor) -> Tensor:
        """Wᵀh for each row."""
        return self.lower(h @ self.weight)

    def lift(self, visible: Tensor) -> Tensor:
        """The features of a vector shaped as the visible bias."""
        return visible if self.basis is None else F.linear(visible, self.basis)

    def lower(self, features: Tensor) -> Tensor:
        """The transpose of `lift`."""
        return features if self.basis is None else features @ self.basis

    def statistics(self, v: Tensor, h: Tensor) -> Tensor:
        """The derivative of Σ hᵀWv by `weight`."""
        return h.T @ self.lift(v)

    def free_energy(self, v: Tensor, known: Tensor | None = None) -> Tensor:
        """With `known`, that of each row's RBM of its known units. `v` is 0 at the others."""
        own = v.where(known, self.b) if known is not None and self.units.family == "gaussian" else v
        return -self.units.log_prior(own, self.b) - softplus(self.up(v) + self.c).sum(1)

    def draw_hidden(self, v: Tensor, key: Tensor, step: int) -> Tensor:
        return draw(self.up(v), self.c, BINARY, key, 2 * step)

    def draw_visible(self, h: Tensor, key: Tensor, step: int) -> Tensor:
        return draw(self.down(h), self.b, self.units, key, 2 * step + 1)

    def subspace(self) -> tuple["Network", Tensor | None]:
        """The same model on the coordinates v @ Q in the span of the basis, and Q.

        Only Gaussian units split so: outside the span they are noise about their bias. Any other
        model comes back as it is, with None.
        """
        if self.basis is None or self.units.family != "gaussian":
            return self, None
        q, r = torch.linalg.qr(self.basis.T)
        inner = dataclasses.replace(self, visible_bias=self.b @ q, basis=r.T.contiguous())
        return inner, q


@dataclass
class ConvNetwork(Network):
    """A channel's units share a bias, and a filter is slid over each place where it fits."""

    shape: tuple[int, ...]  # of an image
    kernel: tuple[int, ...]

    @property
    def map_size(self) -> tuple[int, int]:
        return self.shape[1] - self.kernel[0] + 1, self.shape[2] - self.kernel[1] + 1

    @property
    def places(self) -> int:
        return self.map_size[0] * self.map_size[1]

    @property
    def b(self) -> Tensor:
        return self.visible_bias.repeat_interleave(self.shape[1] * self.shape[2])

    @property
    def c(self) -> Tensor:
        return self.hidden_bias.repeat_interleave(self.places)

    def _filters(self) -> list[Tensor]:
        first = self.weight if self.basis is None else self.basis
        mixing = [] if self.basis is None else [self.weight[..., None, None]]
        return [first.unflatten(1, (self.shape[0], *self.kernel)), *mixing]

    def up(self, v: Tensor) -> Tensor:
        maps = v.unflatten(1, self.shape)
        for filters in self._filters():
            maps = F.conv2d(maps, filters)
        return maps.flatten(1)

    def down(self, h: Tensor) -> Tensor:
        maps = h.unflatten(1, (len(self.weight), *self.map_size))
        for filters in reversed(self._filters()):
            maps = F.conv_transpose2d(maps, filters)
        return maps.flatten(1)

    def lift(self, visible: Tensor) -> Tensor:
        return super().lift(visible.repeat_interleave(self.kernel[0] * self.kernel[1]))

    def lower(self, features: Tensor) -> Tensor:
        return super().lower(features).view(self.shape[0], -1).sum(1)

    def statistics(self, v: Tensor, h: Tensor) -> Tensor:
        *fixed, learned = self._filters()
        maps = v.unflatten(1, self.shape)
        maps = F.conv2d(maps, fixed[0]) if fixed else maps
        hidden = h.unflatten(1, (len(self.weight), *self.map_size))
        return conv2d_weight(maps, learned.shape, hidden).flatten(1)

    def subspace(self) -> tuple[Network, None]:
        return self, None
