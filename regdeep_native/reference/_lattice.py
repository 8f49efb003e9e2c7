"""The permutohedral lattice, the bilateral grid, and the dense CRF, one sample at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._args import crf, images, lattice, points
from .._args import sigmas as tables
from .._args.images import Mask
from .._args.sigmas import Sigma, Sigmas
from .._data.pixels import LEVELS, read_pixels
from .._utils.checks import check_finite, math_dtype
from .._utils.devices import refuse_mps
from ._values import check_samples

# From values (P, C) to about  Σ_q exp(−‖f_p − f_q‖² / 2) values_q,  for the features f (P, d).
Filter = Callable[[Tensor], Tensor]


def _on_mesh(corners: Tensor, weights: Tensor, count: int, blur: Filter, gain: float) -> Filter:
    """`corners` and `weights` are (P, corners of a pixel), among `count` vertices."""

    def run(values: Tensor) -> Tensor:
        shares = weights.to(values.dtype)[..., None]
        table = values.new_zeros((count, values.shape[1]))
        table = table.index_add(0, corners.flatten(), (shares * values[:, None]).flatten(0, 1))
        return gain * (shares * blur(table)[corners]).sum(1)

    return run


def _coordinates(features: Tensor, basis: np.ndarray) -> Tensor:
    return features @ features.new_tensor(basis).T + features.new_tensor(
        lattice.SHIFT[: len(basis)]
    )


def _lattice(features: Tensor) -> Filter:
    dims = features.shape[1]
    basis = lattice.lattice_basis(dims)
    y = _coordinates(features, basis)
    # The corners start at the floor, and step along the axes from the largest fraction down.
    fractions, axes = (y - y.detach().floor()).sort(1, descending=True)
    bounds = torch.cat([torch.ones_like(y[:, :1]), fractions, torch.zeros_like(y[:, :1])], 1)
    unit = torch.eye(dims, dtype=torch.int64, device=y.device)
    keys = torch.cat([y.detach().floor().long()[:, None], unit[axes]], 1).cumsum(1)
    vertices, corners = np.unique(keys.flatten(0, 1).cpu().numpy(), axis=0, return_inverse=True)

    number = {key: index for index, key in enumerate(map(tuple, vertices.tolist()))}
    steps = [*np.eye(dims, dtype=int), np.ones(dims, int)]
    found = [
        [[number.get(tuple(key), -1) for key in (vertices + s * step).tolist()] for s in (1, -1)]
        for step in steps
    ]
    neighbours = torch.tensor(found, device=y.device)

    def blur(table: Tensor) -> Tensor:
        for pair in neighbours:  # a missing neighbour reads a last row of zeros
            table = table / 2 + torch.cat([table, torch.zeros_like(table[:1])])[pair].sum(0) / 4
        return table

    index = torch.from_numpy(corners).to(y.device).view(len(y), -1)
    return _on_mesh(index, -bounds.diff(dim=1), len(vertices), blur, lattice.gain(basis))


def _grid(features: Tensor) -> Filter:
    basis = lattice.GRID_SLOPE * np.eye(3)
    y = _coordinates(features, basis)
    floor = y.detach().floor()
    cube = y.new_tensor(list(itertools.product((0, 1), repeat=3)))
    weights = torch.where(cube == 1, (y - floor)[:, None], 1 - (y - floor)[:, None]).prod(2)
    cells = (floor - floor.amin(0))[:, None].long() + cube.long()
    size = (cells.amax((0, 1)) + 1).tolist()
    corners = (cells[..., 0] * size[1] + cells[..., 1]) * size[2] + cells[..., 2]

    def blur(table: Tensor) -> Tensor:
        table = table.T.reshape(-1, *size)
        for _ in range(3):
            padded, n = torch.nn.functional.pad(table, (2, 2)), table.shape[3]
            taps = [w / 16 * padded[..., i : i + n] for i, w in enumerate((1, 4, 6, 4, 1))]
            table = torch.stack(taps).sum(0).movedim(3, 1)
        return table.flatten(1).T

    return _on_mesh(corners, weights, size[0] * size[1] * size[2], blur, lattice.gain(basis))


def _features(size: torch.Size, guide: Tensor, sigmas: Tensor) -> Tensor:
    """(P, d) in float64: x, y, any z, and then the guide (P, G), each in its sigmas."""
    places = torch.cartesian_prod(*(torch.arange(n, device=guide.device) for n in size))
    sigmas = sigmas.to(guide.device)
    return torch.cat([(places / sigmas[: len(size)]).flip(1), guide / sigmas[len(size) :]], 1)


def _samples(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each sample's images as (P, C), and its rows of the tables."""
    return zip(*(t.flatten(2).mT if t.dim() > 2 else t for t in tensors), strict=True)


def _filled_guide(name: str, guide: Tensor, has_guide: Tensor) -> Tensor:
    """The guide, with its least values at the pixels that have none."""
    check_finite(name, guide[has_guide[:, 0]])
    least = guide.detach()[has_guide[:, 0]].amin(0) if has_guide.any() else 0
    return torch.where(has_guide, guide, least)


def _without_masked(features: Tensor, known: Tensor) -> Tensor:
    """Puts the masked points on one that is known, where they add no vertices."""
    return features.where(known, features[known[:, 0].int().argmax()].detach())


def _weights(mask: Tensor | None, x: Tensor) -> Tensor:
    weights = x.new_ones((len(x), 1, *x.shape[2:])) if mask is None else mask.to(x.dtype)
    images.check_weights(weights)
    return torch.where(weights != 0, weights, 0)  # which gives those pixels no gradient


def fast_bilateral_filter(
    x: Tensor,
    sigma_range: Sigmas | None = None,
    sigma_space: Sigmas = 16.0,
    *,
    guide: Tensor | None = None,
    mask: Mask = None,
    distance: str = "l2",
    normalize: bool = True,
    channel_axis: int | None = None,
    method: str = "auto",
) -> Tensor:
    """The reference implementation of `ops.fast_bilateral_filter`."""
    given, parsed, alone = lattice.parse(
        x, sigma_range, sigma_space, guide, mask, distance, normalize, channel_axis, method
    )
    table = tables.table(parsed.columns, given.x)
    own, table = tables.each_channel_alone(given, table) if alone else (given, table)
    lattice.check(own.x, own.guide, own.mask, table, method)
    dtype, size = math_dtype(own.x.dtype), own.x.shape[2:]
    tables.check_positive(table, len(size))
    check_samples(parsed.checks)
    x = read_pixels(own.x, dtype)
    leader = x if own.guide is None else read_pixels(own.guide, dtype)

    def sample(values: Tensor, guide: Tensor, weights: Tensor, sigmas: Tensor) -> Tensor:
        has_guide = weights > 0
        if own.guide is not None:
            has_guide = has_guide | guide.isfinite().all(1, keepdim=True)
        guide = _filled_guide("x" if own.guide is None else "guide", guide, has_guide)
        grid = method == "grid"
        if method == "auto" and len(size) == 2 and guide.shape[1] == 1:
            span = (guide.max().double() - guide.min()).numpy(force=True)[None]
            grid = lattice.grid_is_faster(size[0], size[1], sigmas.numpy(force=True)[None], span)[0]
        if normalize and weights.any():
            weights = weights / weights.detach().max()
        rows = weights * torch.cat(
            [torch.where(weights > 0, values, 0), torch.ones_like(weights)], 1
        )

        result = torch.full_like(values, torch.nan if normalize else 0)
        left, spatial = torch.ones_like(has_guide), sigmas[: len(size)]
        run = (_grid if grid else _lattice)(_features(size, guide, sigmas))
        while True:
            sums = run(rows)
            chosen = left & has_guide & (sums[:, -1:] > lattice.FAINT if normalize else True)
            means = sums[:, :-1] / (torch.where(chosen, sums[:, -1:], 1) if normalize else 1)
            result, left = torch.where(chosen, means, result), left & ~chosen
            if not left.any() or not weights.any():
                return result
            # The rest are filled by distance alone, from ever farther.
            run, has_guide = _lattice(_features(size, guide[:, :0], spatial)), left
            spatial = spatial * lattice.WIDENING

    result = x
    if x.numel():
        each = _samples(x, leader, _weights(own.mask, x), table)
        result = torch.stack([sample(*args).T for args in each])
    result = result.reshape(given.x.shape)
    if not normalize and (own.x.dtype in LEVELS or own.x.dtype == torch.float16):
        return given.restore(result)
    return given.write(result, parsed.unrounded)


def dense_crf(
    logits: Tensor,
    image: Tensor,
    iterations: int = 5,
    *,
    sigma_space: Sigmas = 80.0,
    sigma_range: Sigmas | None = None,
    weight: Sigma = 10.0,
    smooth_sigma: Sigmas = 3.0,
    smooth_weight: Sigma = 3.0,
    mask: Mask = None,
    channel_axis: int | None = None,
    compatibility: Tensor | None = None,
) -> Tensor:
    """The reference implementation of `ops.dense_crf`."""
    field, given, checks = crf.parse_field(
        logits, image, iterations, sigma_space, sigma_range, weight, smooth_sigma, smooth_weight,
        mask, channel_axis, compatibility,
    )  # fmt: skip
    crf.check_field(field)
    crf.check_settings(field.sigmas, field.smooth, field.weights)
    check_samples(checks)
    if field.logits.numel() == 0:
        return given.restore(field.logits)
    x, size = field.logits.to(field.image.dtype), field.logits.shape[2:]
    known = _weights(field.mask, x) > 0
    if x.where(known, 0).isnan().any():
        raise ValueError(crf.NAN_MESSAGE)
    affinity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    if field.affinity is not None:
        check_finite("compatibility", affinity := field.affinity[0])

    def sample(
        unary: Tensor, guide: Tensor, mask: Tensor, sigmas: Tensor, smooth: Tensor, weights: Tensor
    ) -> Tensor:
        guide = _filled_guide("image", guide, mask)
        kernels = [
            _lattice(_without_masked(_features(size, *args), mask))
            for args in [(guide, sigmas), (guide[:, :0], smooth)]
        ]
        norms = [mask * kernel(mask.to(x.dtype)).where(mask, 1).rsqrt() for kernel in kernels]
        scores = unary
        for _ in range(iterations):
            messages, scores = scores.softmax(1) @ affinity.T, unary
            for kernel, norm, strength in zip(kernels, norms, weights.to(x.dtype), strict=True):
                scores = scores + strength * norm * kernel(norm * messages)
        return scores

    unary, _ = crf.usable_logits(x.where(known, 0))
    each = _samples(unary, field.image, known, field.sigmas, field.smooth, field.weights)
    result = torch.stack([sample(*args).T for args in each]).reshape(x.shape)
    return given.restore(result.where(known, x).to(field.logits.dtype))


class Lattice:
    """The reference implementation of `crf.Lattice`."""

    def __init__(
        self,
        features: Tensor,
        mask: Mask = None,
        *,
        channel_axis: int | None = None,
        batched: bool | None = None,
    ) -> None:
        self._layout, features, known = points.parse_features(features, mask, channel_axis, batched)
        self._features = self._layout.read("features", features)
        self._known = _weights(known, self._features) > 0
        check_finite("features", self._features.where(self._known, 0))

    def _run(self, values: Tensor, powers: points.Powers) -> Tensor:
        """D^−after · W · D^−before · values for values (N, C, P), where D holds W's row sums."""
        refuse_mps(values.device)

        def sample(values: Tensor, features: Tensor, known: Tensor) -> Tensor:
            run = _lattice(_without_masked(features.double().where(known, 0), known))
            sums = run(known.to(values.dtype)).where(known, 1)
            sent = values.where(known, 0) * sums**-powers.before
            return known * sums**-powers.after * run(sent)

        if values.numel() == 0:
            return values
        each = zip(values.mT, self._features.mT, self._known.mT, strict=True)
        return torch.stack([sample(*args).T for args in each])

    def filter(self, values: Tensor, normalize: bool | str = True) -> Tensor:
        """The reference implementation of `crf.Lattice.filter`."""
        values = points.parse_values("values", values, self._features)
        planes = self._layout.read("values", values).to(math_dtype(values.dtype))
        result = self._run(planes, powers := points.parse_normalize(normalize))
        return self._layout.restore(result, values).to(points.result_dtype(values, powers))

    __call__ = filter


def mean_field(
    logits: Tensor, terms: Sequence[Any], iterations: int = 5, *, start: Tensor | None = None
) -> Tensor:
    """The reference implementation of `crf.mean_field`."""
    field = points.parse_field(logits, terms, iterations, start, Lattice)
    if field.unary.numel() == 0 or not field.terms:
        return field.logits.clone()
    for name, tensor in field.finite:
        check_finite(name, tensor)
    check_samples(field.checks)
    if field.unary.isnan().any():
        raise ValueError(points.NAN_MESSAGE)
    scores = unary = crf.usable_logits(field.unary)[0]
    for step in range(field.iterations):
        beliefs = field.start if step == 0 and field.start is not None else scores.softmax(1)
        scores = unary
        for kernel, weight, affinity, powers in field.terms:
            messages = beliefs if affinity is None else affinity @ beliefs
            scores = scores + weight * kernel._run(messages, powers)
    return field.restore(scores)


def crf_loss(
    probabilities: Tensor,
    image: Tensor,
    mask: Mask = None,
    *,
    sigma_range: Sigmas | None = None,
    sigma_space: Sigmas = 100.0,
    reduction: str = "mean",
    scale_factor: float = 1.0,
    channel_axis: int | None = None,
) -> Tensor:
    """The reference implementation of `ops.crf_loss`."""
    loss = crf.parse_loss(
        probabilities, image, mask, sigma_range, sigma_space, reduction, scale_factor, channel_axis
    )
    lattice.check(loss.shares, loss.image, loss.mask, loss.sigmas, names=crf.LOSS_NAMES)
    x, size = loss.shares.to(math_dtype(loss.shares.dtype)), loss.shares.shape[2:]
    tables.check_positive(loss.sigmas, len(size))
    check_samples(loss.checks)

    def sample(shares: Tensor, guide: Tensor, weights: Tensor, sigmas: Tensor) -> Tensor:
        run = _lattice(_features(size, _filled_guide("image", guide, weights > 0), sigmas))
        shares = torch.where(weights > 0, shares, 0)
        return (weights * shares * run(weights * (1 - shares))).sum(1)

    energies = x.sum(1, keepdim=True)
    if x.numel():
        each = _samples(x, loss.image, _weights(loss.mask, x), loss.sigmas)
        energies = torch.stack([sample(*args) for args in each]).view(energies.shape)
    return loss.reduce(energies if reduction == "none" else energies.sum())
