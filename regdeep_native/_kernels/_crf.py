"""The dense CRF's mean field and the Potts energy, with their gradients, on lattices."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._args import images, lattice
from .._utils.checks import math_dtype
from .._utils.devices import send
from . import _backend
from ._fast import hide, planes, read_mask
from ._mesh import Features, Mesh, table_width


class _Kernel:
    """Q → weight · n K (n Q), where K is the filter and n = 1 / sqrt(K 1)."""

    def __init__(self, features: Features, weight: Tensor, classes: int, tilts: bool) -> None:
        self.mesh = mesh = Mesh(features, classes, tilts)
        self.nothing = features.guide[:, :0]
        self.density = mesh.blur(mesh.splat(self.nothing, counts=True))
        samples, _, pixels = features.guide.shape
        self.norm = mesh.slice(self.density, self.density.new_empty((samples, 1, pixels))).rsqrt_()
        self.weight = send(weight.to(self.norm.dtype), self.norm.device)[:, None, None]
        self.outer = self.norm * self.weight

    def spread(self, beliefs: Tensor) -> Tensor:
        return self.mesh.blur(self.mesh.splat(beliefs, self.norm))


class _Field:
    def __init__(
        self,
        logits: Tensor,
        image: Tensor,
        sigmas: Tensor,
        smooth: Tensor,
        weights: Tensor,
        tilts: Sequence[bool] = (False, False),
        keeps_idle: bool = False,
    ) -> None:
        sigmas, smooth, weights = sigmas.cpu(), smooth.cpu(), weights.cpu()
        lattice.check_crf_values(sigmas, smooth, weights)
        self.unary = planes(logits, math_dtype(logits.dtype))
        near_and_alike = Features.of(
            "image", planes(image, self.unary.dtype), logits.shape[2:], sigmas
        )
        both = near_and_alike, near_and_alike.position(smooth.numpy(force=True))
        self.kernels = {
            k: _Kernel(features, weights[:, k], logits.shape[1], tilts[k])
            for k, features in enumerate(both)
            if keeps_idle or weights[:, k].any()
        }

    def iterate(self, count: int, out: Tensor) -> Iterator[Tensor]:
        """Yields the beliefs that start each iteration, and leaves the last logits in `out`."""
        logits = self.unary
        for _ in range(count):
            beliefs, logits = logits.softmax(1), self.unary
            yield beliefs
            for kernel in self.kernels.values():
                logits = kernel.mesh.slice(kernel.spread(beliefs), out, kernel.outer, base=logits)
        if logits is not out:
            out.copy_(logits)

    def iterate_in_blocks(self, count: int, out: Tensor) -> None:
        """The same on the CPU, where the beliefs never leave the cache."""
        width, meshes = table_width(out.shape[1]), [kernel.mesh for kernel in self.kernels.values()]
        kernels: list[dict[str, Any]] = [
            {
                "mesh": kernel.mesh.arrays,
                "inner": kernel.norm,
                "outer": kernel.outer,
                "table": out.new_empty((kernel.mesh.arrays.vertices + 1, width)),
            }
            for kernel in self.kernels.values()
        ]
        step = functools.partial(
            _C.field_step, meshes[0].backend, kernels=kernels, logits=self.unary, width=width
        )
        for _ in range(count):
            step(result=None)
            for kernel, mesh in zip(kernels, meshes, strict=True):
                kernel["message"] = mesh.blur(kernel["table"])
        step(result=out)


def crf_forward(
    logits: Tensor, image: Tensor, sigmas: Tensor, smooth: Tensor, weights: Tensor, iterations: int
) -> Tensor:
    out = logits.new_empty(logits.shape, dtype=math_dtype(logits.dtype))
    if logits.numel() == 0:
        return out.to(logits.dtype)
    field = _Field(logits, image, sigmas, smooth, weights)
    if field.kernels and not _backend.select(logits.device).is_cuda:
        field.iterate_in_blocks(iterations, out.flatten(2))
    else:
        for _ in field.iterate(iterations, out.flatten(2)):
            pass
    return out.to(logits.dtype)


class _KernelGradient:
    """Collects the gradients of one kernel's weight and features over the iterations."""

    def __init__(self, kernel: _Kernel, of_weight: bool, tilts: bool) -> None:
        self.kernel, self.of_weight = kernel, of_weight
        self.slopes = kernel.mesh.new_slopes() if tilts else None
        # Without the weight: the gradients of the n that multiplies a message, and of the other.
        self.by_outer, self.by_inner = torch.zeros_like(kernel.norm), torch.zeros_like(kernel.norm)

    def add(self, grad: Tensor, beliefs: Tensor, by_beliefs: Tensor, is_first: bool) -> None:
        """Takes `grad`, of one iteration's message, back to `by_beliefs`."""
        kernel, mesh = self.kernel, self.kernel.mesh
        back = mesh.blur(mesh.splat(grad, kernel.norm), transposed=True)
        mesh.slice(back, by_beliefs, kernel.outer, base=None if is_first else by_beliefs)
        if not self.of_weight and self.slopes is None:
            return
        table, room = kernel.spread(beliefs), torch.empty_like(by_beliefs)
        self.by_outer += mesh.slice(table, room).mul_(grad).sum(1, keepdim=True)
        if self.slopes is not None:
            self.by_inner += mesh.slice(back, room).mul_(beliefs).sum(1, keepdim=True)
            mesh.tilt(self.slopes, table, grad, kernel.outer)
            mesh.tilt(self.slopes, back, beliefs, kernel.outer)

    def by_weight(self) -> Tensor:
        return (self.by_outer * self.kernel.norm).sum((1, 2), dtype=torch.float64)

    def by_features(self) -> Sequence[Tensor | None]:
        if self.slopes is None:
            return None, None
        kernel, mesh = self.kernel, self.kernel.mesh
        by_density = (self.by_outer + self.by_inner) * kernel.weight * kernel.norm**3 / -2
        mesh.tilt(self.slopes, kernel.density, by_density)
        back = mesh.blur(mesh.splat(by_density), transposed=True)
        mesh.tilt(self.slopes, back, kernel.nothing, counts=True)
        return mesh.feature_gradients(self.slopes)


def crf_backward(
    grad: Tensor,
    logits: Tensor,
    image: Tensor,
    sigmas: Tensor,
    smooth: Tensor,
    weights: Tensor,
    iterations: int,
    wanted: Sequence[bool],
) -> Sequence[Tensor | None]:
    tilts = wanted[1] or wanted[2], wanted[3]
    field = _Field(logits, image, sigmas, smooth, weights, tilts, keeps_idle=True)
    grad = planes(grad, field.unary.dtype)
    room, by_unary = grad.new_empty(grad.shape), grad.clone(memory_format=torch.contiguous_format)
    history = list(field.iterate(iterations, room))
    both = [_KernelGradient(kernel, wanted[4], tilts[k]) for k, kernel in field.kernels.items()]
    while history:
        beliefs = history.pop()
        for each in both:
            each.add(grad, beliefs, room, each is both[0])
        grad = room * beliefs
        grad.addcmul_(beliefs, grad.sum(1, keepdim=True), value=-1)
        by_unary += grad
    by_weights = torch.stack([each.by_weight() for each in both], 1)
    return by_unary, *both[0].by_features(), both[1].by_features()[1], by_weights


def potts_energy(
    probabilities: Tensor, image: Tensor, mask: Tensor | None, sigmas: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Σ_k S_kᵀ W (1 − S_k) over all samples, and its gradient, from one splat and one slice.

    W is splatᵀ · blur · splat, so the energy is a product of two tables.
    """
    dtype, classes = math_dtype(probabilities.dtype), probabilities.shape[1]
    gradient = probabilities.new_empty(probabilities.shape if with_gradient else 0, dtype=dtype)
    if probabilities.numel() == 0:
        return gradient.new_zeros(()), gradient
    sigmas, guide, scale = sigmas.cpu(), planes(image, dtype), None
    images.check_positive(sigmas, images.feature_names(image.dim() - 2, sigmas.shape[1]))
    if mask is not None:
        scale = read_mask(mask, dtype)
        guide = hide(guide, scale > 0)
    mesh = Mesh(Features.of("image", guide, image.shape[2:], sigmas), classes + 1, False)
    table = mesh.splat(planes(probabilities, dtype), scale, counts=True)
    others = mesh.blur(table[:, classes, None] - table)
    energy = (table[:, :classes] * others[:, :classes]).sum() * mesh.gain
    if with_gradient:
        others -= mesh.blur(table, transposed=True)
        mesh.slice(others, gradient.flatten(2), scale, gain=mesh.gain)
    return energy, gradient
