"""A first layer for images: a dictionary of patches, and pooling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._kernels import Coder, Solver
from .._utils.checks import check_finite, choice, integer, number, same_device
from .._utils.patches import contrasts, whitening_matrix, windows
from .._utils.rows import Rows
from ._layer import Learned, by_chunks
from ._samples import Samples
from ._unsupervised import MOD


class Convolutional(Learned):
    """Codes every patch of an image on one dictionary, and pools the codes on a grid.

    A patch loses its mean, is divided by its contrast, and is whitened. `MOD` learns the atoms from
    random patches. A feature is the root of an atom's mean code around the centre of a cell, with
    weights that fall to zero at the next centres. Images are (N, C, H, W) or (N, H, W), on any one
    scale.

    Args:
        n_atoms, iterations: As in `MOD`.
        patch: The side of a patch.
        grid: The number of cells along each side.
        alpha: The lasso's penalty. Whitened patches have a mean square length of 1.
        encoder: "lasso" solves the non-negative lasso for each patch. "threshold" takes its first
            proximal step, max(0, xDᵀ − alpha), which is several times faster.
        patches: How many patches to learn from.

    Attributes:
        atoms: (n_atoms, C, patch, patch), in the whitened space.

    Example:
        >>> images = torch.rand(20, 3, 12, 12)
        >>> Convolutional(8, grid=2, patches=500).fit(images, progress=False)(images).shape
        torch.Size([20, 32])
    """

    whitening: Tensor
    floor: Tensor
    raw_input = True

    def __init__(
        self,
        n_atoms: int = 128,
        patch: int = 6,
        grid: int = 4,
        *,
        alpha: float = 0.2,
        encoder: str = "threshold",
        patches: int = 100_000,
        iterations: int = 15,
    ) -> None:
        super().__init__(n_atoms, iterations, "whitening", "floor")
        choice("encoder", encoder, ("lasso", "threshold"))
        self.patch, self.grid = integer("patch", patch, 2), integer("grid", grid, 1)
        self.alpha, self.encoder = number("alpha", alpha), encoder
        self.patches = integer("patches", patches, 1)

    def encode(self, x: Any) -> Tensor:
        """The features, (N, grid² · n_atoms).

        Args:
            x: (N, C, H, W) or (N, H, W) images, which may have another size than in training.
        """
        atoms, rows = self._atoms(), Rows("x", x)
        if isinstance(x, Tensor):
            same_device("x", x, "the layer", atoms)
        shape = self._image_shape(rows.shape, atoms.shape[1])
        code, whitening = self._coder(atoms.flatten(1)), self.whitening.to(atoms)
        down, across = (_tents(side - self.patch + 1, self.grid).to(atoms) for side in shape[1:])

        def features(chunk: Tensor) -> Tensor:
            check_finite("x", images := chunk.to(atoms).reshape(len(chunk), *shape))
            places = windows(images, self.patch)
            z = code(contrasts(places.flatten(0, 2).flatten(1), self.floor) @ whitening)
            bands = down @ z.unflatten(0, places.shape[:3]).flatten(2)
            return (across @ bands.unflatten(2, (-1, len(atoms)))).sqrt().flatten(1)

        per_image = shape[1] * shape[2] * max(len(atoms), len(whitening))
        return by_chunks(rows, max(1, 2**21 // per_image), features, atoms.device)

    def _coder(self, atoms: Tensor) -> Callable[[Tensor], Tensor]:
        if self.encoder == "lasso":
            return Coder(atoms, Solver.lasso, alpha=self.alpha, positive=True)
        return lambda x: (x @ atoms.T).sub_(self.alpha).relu_()

    def _image_shape(self, shape: tuple[int, ...], channels: int | None = None) -> tuple[int, ...]:
        full = (1, *shape) if len(shape) == 2 else shape
        side = self.patch + self.grid - 1
        if len(full) != 3 or min(full[1:]) < side or channels not in (None, full[0]):
            raise ValueError(
                f"x must be images (N, {channels or 'C'}, H, W) with H and W at least {side}, got "
                f"rows of shape {shape}."
            )
        return full

    def _learn(self, samples: Samples) -> dict[str, Tensor]:
        shape, drawn = self._image_shape(samples.shape), []
        for index, x in samples.chunks():
            places = windows(x.unflatten(1, shape), self.patch)
            count = -(-self.patches * len(index) // samples.count)
            at = (torch.randint(n, (count,), generator=samples.generator) for n in places.shape[:3])
            drawn.append(places[tuple(at)].flatten(1))
        patches = torch.cat(drawn)
        variance = patches.var(1)
        if not variance.any():
            raise ValueError("x must have some contrast, but every patch drawn from it is flat.")
        # Contrast far below the typical one is mostly noise, and is not raised to full size.
        floor = 0.1 * variance.mean()
        patches = contrasts(patches[variance > 0], floor)
        # Whitening is partial: a full one raises noise, which costs accuracy.
        whitening = whitening_matrix(patches)
        whitening /= (patches @ whitening).square().sum(1).mean().sqrt()
        layer = MOD(self.n_atoms, alpha=self.alpha, positive=True, iterations=self.iterations)
        layer.fit(patches @ whitening, generator=samples.generator, progress=samples.progress)
        atoms = layer.atoms.view(-1, shape[0], self.patch, self.patch)
        return {
            "atoms": atoms,
            "whitening": whitening,
            "floor": floor,
            "objective": layer.objective,
        }


def _tents(places: int, cells: int) -> Tensor:
    """(cells, places) pooling weights. Unlike those of boxes, they change little with a shift."""
    at, centres = ((torch.arange(n, dtype=torch.float64) + 0.5) / n for n in (places, cells))
    weights = (1 - cells * (at - centres[:, None]).abs()).relu()
    return weights / weights.sum(1, keepdim=True)
