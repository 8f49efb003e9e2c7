"""The fully connected RBM."""

import torch

from .._args.gibbs import FAMILIES, MAX_UNITS
from .._utils.checks import choice, integer
from ._base import Trainable
from ._parameters import Network
from ._units import Units

Device = torch.device | str | None


def visible_units(visible: str, categories: int | None) -> Units:
    choice("visible", visible, FAMILIES)
    if visible == "categorical":
        return Units(visible, integer("categories", 2 if categories is None else categories, 2))
    if categories is not None:
        raise ValueError(f"categories needs visible='categorical', got visible={visible!r}.")
    return Units(visible)


class RBM(Trainable):
    """A restricted Boltzmann machine with binary hidden units.

    The energy is  −bᵀv − cᵀh − hᵀWv,  with  ½‖v − b‖²  in place of  −bᵀv  for Gaussian units.
    Calling the model gives the features p(h | v). Rows may be images: they are flattened.

    Args:
        n_visible: The number of visible variables.
        n_hidden: The number of hidden units.
        visible: "bernoulli" takes data in [0, 1]. "gaussian" takes real data, with unit noise.
            "categorical" takes category numbers, or one-hot rows (n_visible, categories).
        categories: The values that a categorical variable takes; by default 2. Each has a visible
            unit, so W has n_visible · categories columns.
        device, dtype: Those of the parameters, as in `nn.Linear`.

    Attributes:
        weight: W, (n_hidden, n_visible).
        visible_bias: b, (n_visible,).
        hidden_bias: c, (n_hidden,).

    Example:
        >>> data = torch.rand(200, 16).round()
        >>> model = RBM(16, 8).fit(data, epochs=2, progress=False)
        >>> model(data).shape, model.log_likelihood(data).shape
        (torch.Size([200, 8]), torch.Size([200]))
    """

    weight: torch.nn.Parameter
    _class_name = "RBM"

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        visible: str = "bernoulli",
        *,
        categories: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._units, self.visible = visible_units(visible, categories), visible
        self.n_visible = integer("n_visible", n_visible, 1, MAX_UNITS // self._units.categories)
        self.n_hidden = integer("n_hidden", n_hidden, 1, MAX_UNITS)
        width = self.n_visible * self._units.categories
        self._shape = (width,)
        self._allocate("weight", (self.n_hidden, width), width, device=device, dtype=dtype)

    def extra_repr(self) -> str:
        return f"n_visible={self.n_visible}, n_hidden={self.n_hidden}, visible={self.visible!r}"

    def _network(self) -> Network:
        return Network(self._units, *self._own(), None)
