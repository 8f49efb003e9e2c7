"""Stacks of dictionary layers, trained greedily through an invertible activation."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import ranks
from .._utils.checks import check_finite, choice, integer, math_dtype, number
from .._utils.rows import Rows
from .._utils.stored import Stored
from . import _classifiers
from ._layer import Learned, by_chunks
from ._samples import Samples, unit_rows

# The inverse of each activation. Codes are scaled and clamped to ±_REACH, and the noise to ±_SLACK.
_INVERSES = {"tanh": torch.atanh, "softsign": lambda z: z / (1 - z.abs()), "identity": torch.clone}
_REACH, _SLACK = 0.9, 0.05


class DeepDictionary(Stored):
    """A network of dictionaries (Singhal, Singh and Majumdar). Calling it gives class scores.

    Each layer learns from  φ⁻¹(z)  of the codes z below it, found without labels. The inverse of
    tanh needs |z| < 1, so codes are divided by a scale from the training set, and clamped. In
    training, noise is then added to those that are not zero.

    Args:
        layers: Any `Layer`s, from the bottom. If the last has no `scores`, a `Ridge` follows it.
        activation: φ: "tanh", "softsign" or "identity".
        noise: The standard deviation of the noise.
        normalize: Whether each layer gets its rows at unit length, as their defaults assume.

    Example:
        >>> x, labels = torch.rand(90, 16), torch.arange(90) % 3
        >>> net = DeepDictionary(MOD(12, alpha=0.05, positive=True), LCKSVD(6, 2))
        >>> net.fit(x, labels, progress=False).predict(x).shape
        torch.Size([90])
    """

    scales: Tensor

    def __init__(
        self,
        *layers: nn.Module,
        activation: str = "tanh",
        noise: float = 1e-3,
        normalize: bool = True,
    ) -> None:
        super().__init__("scales")
        choice("activation", activation, _INVERSES)
        usable = (
            isinstance(n, nn.Module) and hasattr(n, "fit") and hasattr(n, "encode") for n in layers
        )
        if not layers or not all(usable):
            raise TypeError("layers must be one or more modules with fit and encode. See Layer.")
        ending = () if hasattr(layers[-1], "scores") else (_classifiers.Ridge(),)
        self.layers = nn.ModuleList([*layers, *ending])
        self.activation, self.noise = activation, number("noise", noise)
        self.normalize = bool(normalize)

    def fit(
        self,
        x: Any,
        labels: Any,
        *,
        generator: torch.Generator | None = None,
        group: Any = None,
        progress: bool = True,
    ) -> "DeepDictionary":
        """Train each layer in turn.

        Args:
            x, generator, group, progress: As in `MOD.fit`.
            labels: (rows,) class numbers from 0.

        Returns:
            The network itself.
        """
        if labels is None:
            raise ValueError("labels must be given, since the last layer is supervised.")
        samples = Samples(x, labels, generator, group, progress, "")
        options = {"generator": samples.generator, "progress": progress}
        if group is not None:
            options["group"] = group
        layers, scales = self._stack(), []
        # A fit that stops half way must not leave a mixture of old and new layers in use.
        self.scales = self.scales.new_empty(0)
        x = Rows("x", x).through(lambda chunk: self._prepared(chunk, layers[0]))
        for layer, above in zip(layers, [*layers[1:], None], strict=True):
            layer.fit(_for_layer(layer, x, samples.device), samples.labels, **options)
            if above is not None:
                z = layer.encode(_for_layer(layer, x, samples.device)).detach()
                scales.append(_scale(z, group))
                for part in z.split(max(1, 2**21 // z.shape[1:].numel())):
                    part.copy_(self._input(part, scales[-1], samples.generator))
                x = Rows("x", z).through(functools.partial(self._prepared, layer=above))
        self.scales = torch.stack([*scales, samples.zeros().to(samples.dtype) + 1])
        return self.to(samples.device)

    def forward(self, x: Any) -> Tensor:
        """The scores, (rows, classes).

        Args:
            x: (rows, ...) samples, as `fit` takes them.
        """
        return self._run(x, len(self.layers), "scores")

    def predict(self, x: Any) -> Tensor:
        """The class number of each row, (rows,).

        Args:
            x: (rows, ...) samples, as `fit` takes them.
        """
        return self(x).argmax(1)

    def encode(self, x: Any, depth: int | None = None) -> Tensor:
        """The codes of one layer, (rows, its atoms).

        Args:
            x: (rows, ...) samples, as `fit` takes them.
            depth: The layer, counting from 1. By default the last.
        """
        count = len(self.layers)
        return self._run(x, count if depth is None else integer("depth", depth, 1, count), "encode")

    def _stack(self) -> list[Any]:
        return list(self.layers)

    def _prepared(self, x: Tensor, layer: nn.Module) -> Tensor:
        x = x.to(math_dtype(x.dtype))
        if getattr(layer, "raw_input", False):
            return x
        return unit_rows(x.flatten(1)) if self.normalize else x.flatten(1)

    def _input(self, z: Tensor, scale: Tensor, generator: torch.Generator | None = None) -> Tensor:
        z = (z * (_REACH / scale)).clamp_(-_REACH, _REACH)
        if generator is not None and self.noise:
            noise = self.noise * torch.randn(z.shape, generator=generator).to(z)
            # It keeps each sign, and each zero.
            z = z.sign() * (z.abs() + noise.clamp_(-_SLACK, _SLACK)).abs()
        return _INVERSES[self.activation](z)

    def _run(self, x: Any, depth: int, method: str) -> Tensor:
        if len(self.scales) == 0:
            raise RuntimeError("DeepDictionary is not fitted. Call fit, or load a state dict.")
        *below, top = self._stack()[:depth]
        device = x.device if isinstance(x, Tensor) else self.scales.device

        def run(chunk: Tensor) -> Tensor:
            check_finite("x", chunk := chunk.to(device))
            for layer, scale in zip(below, self.scales, strict=False):
                chunk = self._input(layer.encode(self._prepared(chunk, layer)), scale)
            return getattr(top, method)(self._prepared(chunk, top))

        rows = Rows("x", x)
        return by_chunks(rows, min(rows.at_once, 4096), run, device)


def _for_layer(layer: nn.Module, rows: Rows, device: torch.device) -> Rows | Tensor:
    """A built-in layer reads chunks. A user's gets a tensor of its own."""
    if isinstance(layer, Learned):
        return rows
    return by_chunks(rows, rows.at_once, lambda chunk: chunk, device)


def _scale(z: Tensor, group: Any) -> Tensor:
    """The largest size of a code on any rank."""
    ends = torch.stack(torch.aminmax(z)).abs() if z.numel() else z.new_zeros(2)
    largest = ranks.gather(group, ends).max()
    return torch.where(largest > 0, largest, 1)
