"""The kinds of visible unit, and an RBM's energy as a function of plain tensors and flat rows."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from .. import _kernels
from .._args.gibbs import check_range, range_message
from .._data.rows import Entries
from .._kernels import Counter
from .._utils.checks import check_finite, finite_message, math_dtype

_Self = TypeVar("_Self", bound="Energy")
_ONE_HOT_SLACK = 0.02


def softplus(a: Tensor) -> Tensor:
    # torch's default threshold of 20 is exact only in float32.
    return F.softplus(a, threshold=40)


class Units(NamedTuple):
    """A kind of visible unit. A "site" is one variable: a unit, or a one-hot group of them."""

    family: str
    categories: int = 1

    def sites(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (rows.shape[-1] // self.categories, self.categories))

    def mean(self, a: Tensor) -> Tensor:
        if 1 < self.categories < 16:  # the CPU's softmax is slow along a short last axis
            return self.sites(a).mT.softmax(-2).mT.flatten(-2)
        if self.family == "categorical":
            return self.sites(a).softmax(-1).flatten(-2)
        return a.sigmoid() if self.family == "bernoulli" else a

    def activation(self, mean: Tensor, least: Any = 1e-3) -> Tensor:
        """The inverse of `mean`, with no state less likely than `least`."""
        if self.family == "categorical":
            return mean.clamp(min=least).log()
        return mean.clamp(least, 1 - least).logit() if self.family == "bernoulli" else mean

    def log_prior(self, v: Tensor, bias: Tensor) -> Tensor:
        """The part of −energy that has no hidden unit."""
        return -0.5 * (v - bias).square().sum(-1) if self.family == "gaussian" else v @ bias

    def log_sum(self, drive: Tensor, bias: Tensor) -> Tensor:
        """log Σ_v exp(log_prior(v) + driveᵀv)."""
        if self.family == "gaussian":
            constant = 0.5 * len(bias) * math.log(2 * math.pi)
            return (drive * (0.5 * drive + bias)).sum(-1) + constant
        if self.family == "categorical":
            return self.sites(drive + bias).logsumexp(-1).sum(-1)
        return softplus(drive + bias).sum(-1)

    def rows(self, name: str, values: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """(rows, width) from rows of any shape, such as images, or from category numbers."""
        if values.is_complex():
            raise TypeError(f"{name} must hold real numbers, got {values.dtype}.")
        self.check_shape(name, values.shape, width)
        if values.shape[1:].numel() != width:
            options = torch.arange(self.categories, device=values.device)
            values = values.flatten(1)[..., None].double() == options
        return values.flatten(1).to(dtype)

    def active(self, entries: Entries) -> tuple[Tensor, Tensor]:
        """The unit that each entry turns on, and how far."""
        _, sites, values = entries
        if self.categories == 1:
            return sites, values
        return sites * self.categories + values.long(), torch.ones_like(values)

    def check_shape(self, name: str, shape: torch.Size, width: int) -> None:
        if len(shape) < 2 or shape[1:].numel() not in (width, width // self.categories):
            sites = width // self.categories
            labels = f"{sites} category numbers or " if self.categories > 1 else ""
            raise ValueError(
                f"{name} must have {labels}{width} values in each row, got shape {tuple(shape)}."
            )

    def check_values(self, name: str, values: Tensor) -> None:
        """`check` for one value of each of some sites."""
        if self.family != "categorical":
            self.check(name, values)
        elif not (values.round().clamp(0, self.categories - 1) == values).all():
            raise self._bad_categories(name)

    def check(self, name: str, rows: Tensor) -> None:
        """Refuses values that the units cannot take. On a GPU this waits for it."""
        rows = rows.detach()
        if self.family == "bernoulli":
            check_range(name, rows)
        elif self.family == "gaussian":
            check_finite(name, rows)
        elif not (self._gaps(rows) < _ONE_HOT_SLACK).all():
            raise self._bad_categories(name)

    def _bad_categories(self, name: str) -> ValueError:
        return ValueError(
            f"{name} must hold whole numbers from 0 to {self.categories - 1}, or one-hot rows "
            f"of {self.categories}, with no NaN. For more categories, make the model with "
            "categories= that number."
        )

    def check_without_wait(self, name: str, rows: Tensor) -> None:
        """`check`, but a GPU reports its error later, as `regdeep_native.synchronize` says."""
        if rows.is_cuda:
            _kernels.check_range(*self._bounds(name, rows.detach()))
        else:
            self.check(name, rows)

    def checked(self, name: str, rows: Tensor) -> Tensor:
        """`rows`, checked without a wait: on a GPU, bad values become NaN. Graphs skip this."""
        if torch.compiler.is_compiling():
            return rows
        if rows.is_cuda and not torch.jit.is_tracing():
            nans = _kernels.nan_outside(*self._bounds(name, rows.detach())).to(rows.dtype)
            return (self.sites(rows) + nans[..., None]).flatten(1)
        if rows.is_cpu:
            self.check(name, rows)
        return rows

    def _bounds(self, name: str, rows: Tensor) -> tuple[Tensor, float, float, str]:
        """A value for each site, the range that it must lie in, and the error if it does not."""
        if self.family == "bernoulli":
            return rows, 0, 1, range_message(name)
        if self.family == "gaussian":
            most = _kernels.LARGEST[math_dtype(rows.dtype)]
            return rows, -most, most, finite_message(name)
        message = f"{name} must hold whole numbers below categories, or one-hot rows, with no NaN."
        return self._gaps(rows), 0, _ONE_HOT_SLACK, message

    def _gaps(self, rows: Tensor) -> Tensor:
        """How far each categorical site is from a distribution."""
        sites = self.sites(rows)
        return (sites.sum(-1) - 1).abs() + (sites < 0).any(-1)


BINARY = Units("bernoulli")


@dataclass
class Energy:
    """E(v, h) = −log_prior(v, b) − cᵀh − hᵀWv.

    W is `weight`, or `weight @ basis`. What `weight` acts on are the features. With Gaussian units,
    every v here is the data after `standardize`, whose noise has a variance of 1.
    """

    units: Units
    weight: Tensor
    visible_bias: Tensor
    hidden_bias: Tensor
    basis: Tensor | None = None
    mean: Tensor | None = None  # of Gaussian units, shaped as the visible bias
    std: Tensor | None = None

    def checked(self: _Self, biases: int, inputs: int) -> _Self:
        """Itself. A user may have replaced a parameter, and the kernels trust these sizes."""
        hidden, features = (
            self.weight.shape[0],
            inputs if self.basis is None else self.basis.shape[0],
        )
        found = self.weight.shape, self.visible_bias.shape, self.hidden_bias.shape
        if found != (needed := ((hidden, features), (biases,), (hidden,))):
            raise ValueError(
                f"The weights, visible_bias and hidden_bias must have the shapes {needed}, got "
                f"{tuple(map(tuple, found))}. Replace a parameter only by one of its own shape."
            )
        return self

    @property
    def parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.weight, self.visible_bias, self.hidden_bias

    @property
    def learned(self) -> list[Tensor]:
        """All that an update may change."""
        return [*self.parameters] if self.std is None else [*self.parameters, self.std]

    @property
    def tensors(self) -> list[Tensor]:
        """All that a fit may change."""
        return self.learned if self.mean is None else [*self.learned, self.mean]

    @property
    def b(self) -> Tensor:
        """The bias of each visible unit."""
        return self.per_unit(self.visible_bias)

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

    def copy(self, dtype: torch.dtype) -> "Energy":
        """A contiguous copy that may be trained. The basis is shared."""
        layout = torch.contiguous_format
        own = self._map(lambda tensor: tensor.detach().to(dtype, memory_format=layout, copy=True))
        own.basis = None if self.basis is None else self.basis.detach().to(dtype).contiguous()
        return own

    def detached(self) -> "Energy":
        return self._map(Tensor.detach)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Energy":
        names = ("weight", "visible_bias", "hidden_bias", "std", "mean")
        mapped: dict[str, Any] = dict(zip(names, map(function, self.tensors), strict=False))
        return dataclasses.replace(self, **mapped)

    def per_unit(self, values: Tensor) -> Tensor:
        """A value for each visible unit, from one for each visible bias."""
        return values

    def per_bias(self, values: Tensor) -> Tensor:
        """Sums (..., visible units) over the units that share a bias."""
        return values

    def standardize(self, v: Tensor, known: Tensor | None = None) -> Tensor:
        """The units' states for rows of data. Unknown ones stay 0."""
        if self.mean is None or self.std is None:
            return v
        v = (v - self.per_unit(self.mean)).div_(self.per_unit(self.std))
        return v if known is None else v.where(known, 0)

    def to_data(self, v: Tensor) -> Tensor:
        """The inverse of `standardize`."""
        if self.mean is None or self.std is None:
            return v
        return torch.addcmul(self.per_unit(self.mean), v, self.per_unit(self.std))

    def hidden_mean(self, v: Tensor) -> Tensor:
        """p(h | v) for each row."""
        return torch.sigmoid(self.up(v) + self.c)

    def visible_mean(self, h: Tensor) -> Tensor:
        """E[v | h] for each row."""
        return self.units.mean(self.down(h) + self.b)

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

    def feed(
        self, v: Tensor, shares: Tensor | None, counter: Counter | None
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Given a `counter`, a draw from p(h | v). Given the rows' `shares`, the weighted sums of
        the expected statistics of `weight` and of `hidden_bias`.
        """
        drive, c = self.up(v), self.c
        states = None if counter is None else _kernels.draw(drive, c, BINARY, *counter)
        if shares is None:
            return states, []
        h = drive.add_(c).sigmoid_().mul_(shares[:, None])
        return states, [self.statistics(v, h), h.sum(0).view(len(self.weight), -1).sum(1)]

    def draw_hidden(self, v: Tensor, key: Tensor, step: int, update: int = 0) -> Tensor:
        states = self.feed(v, None, (key, 2 * step, update))[0]
        assert states is not None
        return states

    def draw_visible(self, h: Tensor, key: Tensor, step: int, update: int = 0) -> Tensor:
        return _kernels.draw(self.down(h), self.b, self.units, key, 2 * step + 1, update)

    def subspace(self) -> tuple["Energy", Tensor | None]:
        """The same model on the coordinates v @ Q in the span of the basis, and Q.

        Only Gaussian units split so: outside the span they are noise about their bias. Any other
        model comes back as it is, with None.
        """
        if self.basis is None or self.units.family != "gaussian":
            return self, None
        q, r = torch.linalg.qr(self.basis.T)
        return Energy(self.units, self.weight, self.b @ q, self.hidden_bias, r.T.contiguous()), q


@dataclass
class ConvEnergy(Energy):
    """A channel's units share a bias, and a filter is slid over each place where it fits."""

    shape: tuple[int, ...] = ()  # of an image
    kernel: tuple[int, ...] = ()

    @property
    def map_size(self) -> tuple[int, int]:
        return self.shape[1] - self.kernel[0] + 1, self.shape[2] - self.kernel[1] + 1

    @property
    def places(self) -> int:
        return self.map_size[0] * self.map_size[1]

    @property
    def c(self) -> Tensor:
        return self.hidden_bias.repeat_interleave(self.places)

    def per_unit(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(self.shape[1] * self.shape[2])

    def per_bias(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (self.shape[0], -1)).sum(-1)

    def _filters(self) -> list[Tensor]:
        first = self.weight if self.basis is None else self.basis
        mixing = [] if self.basis is None else [self.weight[..., None, None]]
        return [first.unflatten(1, (self.shape[0], *self.kernel)), *mixing]

    def up(self, v: Tensor) -> Tensor:
        maps = v.unflatten(1, self.shape)
        for filters in self._filters():
            maps = F.conv2d(maps, filters)
        return maps.flatten(1)

    def _whole_filters(self) -> Tensor:
        whole = self.weight if self.basis is None else self.weight @ self.basis
        return whole.unflatten(1, (self.shape[0], *self.kernel))

    def feed(
        self, v: Tensor, shares: Tensor | None, counter: Counter | None
    ) -> tuple[Tensor | None, list[Tensor]]:
        if not _kernels.convolves_natively(v, *self.parameters, self.basis):
            return super().feed(v, shares, counter)
        images, filters = v.unflatten(1, self.shape), self._whole_filters()
        states, sums = _kernels.conv_up(images, filters, self.hidden_bias, shares, counter)
        if sums and self.basis is not None:
            sums[0] = F.linear(sums[0], self.basis)
        return states, sums

    def down(self, h: Tensor) -> Tensor:
        if _kernels.convolves_natively(h, self.weight, self.basis):
            return _kernels.conv_down(h, self._whole_filters(), self.shape).flatten(1)
        maps = h.unflatten(1, (len(self.weight), *self.map_size))
        for filters in reversed(self._filters()):
            maps = F.conv_transpose2d(maps, filters)
        return maps.flatten(1)

    @property
    def coverage(self) -> float:
        """The share of a channel's pixels that one tap of a filter meets."""
        return self.places / (self.shape[1] * self.shape[2])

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

    def subspace(self) -> tuple[Energy, None]:
        return self, None
