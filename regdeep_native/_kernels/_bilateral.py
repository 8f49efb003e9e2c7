"""Allocates for the bilateral kernels, and takes them through the iterations."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .. import _C
from .._args.bilateral import Call, check_settings, check_tensors
from .._args.sigmas import SIGMA_MESSAGE, check_positive
from .._args.values import FULL_RANGE, MESSAGES, UNIT_RANGE
from .._data.pixels import LEVELS, read_pixels
from .._utils.checks import FLOATS, math_dtype
from . import _backend, _faults
from ._constants import constant
from ._sample import check_sample

# Backward keeps three images of every iteration while they fit in this, and beyond it only those
# of about the square root of their number, which costs one more forward pass.
KEPT_BYTES = 2**27
_CPU = torch.device("cpu")
_DTYPES = frozenset((*FLOATS, *LEVELS))


def empty_image(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An image like `x`, channels-last if it is."""
    if x.shape[1] > 1 and x.stride(1) == 1:
        order = (0, *range(2, x.dim()), 1)
        return torch.empty_permuted(x.shape, order, dtype=dtype or x.dtype, device=x.device)
    return x.new_empty(x.shape, dtype=dtype)


def empty_scales(x: Tensor, count: int) -> Tensor:
    """`count` images like `x`, each channels-last if `x` is."""
    shape = (count, *x.shape)
    if shape[2] > 1 and x.stride(1) == 1:
        order = (0, 1, *range(3, len(shape)), 2)
        return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)
    return x.new_empty(shape)


@functools.lru_cache(256)
def _window(
    axes: int,
    scales: tuple[int, ...],
    radius: tuple[int, ...],
    fixed: tuple[float, ...],
    window: str,
    distance: str,
    border: str,
) -> _C.Window:
    """Checks and converts a call's settings, which takes as long as the kernel of a small batch."""
    check_settings(axes, scales, radius, window, distance, border)
    check_positive(fixed, axes)
    return _C.Window(
        radius=radius,
        sigmas=fixed or (1.0,) * (axes + 1),  # unused beside a table
        disc=window == "disc",
        l1=distance == "l1",
        border=getattr(_C.Border, border),
        coupled=distance != "channel",
    )


class _Problem:
    """A call, checked and as the kernels take it."""

    def __init__(self, call: Call, check_scale: bool = False) -> None:
        x, guide, sigmas, scales, radius, fixed, window, distance, border = call
        axes = x.dim() - 2
        # An image with numbers for its sigmas is the usual call, and is soon checked.
        is_usual = guide is None and sigmas is None and len(fixed) == axes + 1
        if not (is_usual and 2 <= axes <= 3 and x.dtype in _DTYPES):
            check_tensors(call)
            fixed = fixed if sigmas is None else []
        self.window = _window(
            axes, tuple(scales), tuple(radius), tuple(fixed), window, distance, border
        )
        self.backend, self.dtype = _backend.select(x.device), math_dtype(x.dtype)
        if self.backend.is_cuda:
            _faults.raise_faults()
        if sigmas is not None:
            if sigmas.is_cpu:
                check_positive(sigmas, axes)
            else:  # the kernels turn such a sigma into NaN
                _faults.check_range(sigmas, math.ulp(0), math.inf, SIGMA_MESSAGE)
            sigmas = constant(sigmas, x.device).contiguous()
        if check_scale and (leader := x if guide is None else guide).dtype == torch.uint16:
            check_sample(leader, None, FULL_RANGE)
            check_scale = False
        self.check_scale, self.scale_fault = check_scale, None  # the first launch does it
        if check_scale and self.backend.is_cuda:
            self.scale_fault = _faults.fault(self.backend, MESSAGES[UNIT_RANGE])
        if guide is not None:
            guide = _backend.aligned(guide)
            if math_dtype(guide.dtype) != self.dtype:
                guide = read_pixels(guide, self.dtype)
        self.x, self.guide, self.sigmas, self.radius = _backend.aligned(x), guide, sigmas, radius
        self.is_empty = x.numel() == 0

    def plan(self) -> None:
        """Asks the backend what it needs for several iterations, or for their gradient."""
        plan = _C.bilateral_plan(self.backend, window=self.window, x=self.x, guide=self.guide)
        self.iterations, self.needs_shift, self.partials, self.groups = plan

    def empty(self, channels: int | None = None, border: bool = False) -> Tensor:
        """An image in the computing dtype, by default with the channels of x."""
        samples, own, *sizes = self.x.shape
        if border:
            sizes = [size + 2 * r for size, r in zip(sizes, self.radius, strict=True)]
        return self.x.new_empty((samples, channels or own, *sizes), dtype=self.dtype)

    def iterate(self, source: Tensor, count: int, keep: int, **results: Tensor | None) -> None:
        refused = _C.bilateral_forward(
            self.backend,
            window=self.window,
            x=source,
            guide=self.guide,
            sigmas=self.sigmas,
            iterations=count,
            keep=keep,
            check_scale=self.check_scale,
            scale_fault=self.scale_fault,
            **results,
        )
        if refused:
            raise ValueError(MESSAGES[UNIT_RANGE])
        self.check_scale = False


def bilateral_forward(call: Call, check_scale: bool, stacked: bool) -> Tensor:
    """Checks `call`, and returns its scales or, unless they are `stacked`, its one pass."""
    problem = _Problem(call, check_scale)
    if not stacked:
        if list(call.scales) != [1]:
            raise ValueError(f"scales must be [1] for one pass, got {[*call.scales]}.")
        result = empty_image(call.x)
        if not problem.is_empty:
            shift = None
            if problem.backend.is_cuda:  # the CPU needs no buffer for one pass
                problem.plan()
                shift = problem.empty() if problem.needs_shift else None
            problem.iterate(problem.x, 1, 1, output=result, shift=shift)
        return result
    scales = sorted(set(call.scales))
    result = empty_scales(call.x, len(scales))
    if not problem.is_empty:
        problem.plan()
        _fill_scales(problem, scales, result)
    if scales == call.scales:
        return result
    in_order = empty_scales(call.x, len(call.scales))
    for slot, scale in zip(in_order, call.scales, strict=True):
        slot.copy_(result[scales.index(scale)])
    return in_order


def bilateral_keeping(call: Call, check_scale: bool) -> Sequence[Tensor]:
    """One pass, with the shift and the normaliser that its backward would compute again.

    They are left out where memory is dearer than time: on a GPU, for a large batch, and under a
    guide, as each iteration with a range sigma for each channel is.
    """
    x = call.x
    fits = 0 < 2 * x.numel() * math_dtype(x.dtype).itemsize <= KEPT_BYTES // 4
    if not (x.is_cpu and fits and call.guide is None and list(call.scales) == [1]):
        return (bilateral_forward(call, check_scale, False),)
    p = _Problem(call, check_scale)
    p.plan()
    result, shift, normaliser = empty_image(x), p.empty(), p.empty(p.groups)
    p.iterate(p.x, 1, 1, output=result, shift=shift, normaliser=normaliser)
    return result, shift, normaliser


def host_pass(call: Call, check_scale: bool) -> Callable[[Tensor, Tensor], None]:
    """The one pass of `call`, from any CPU image of its dtype and axes into another."""
    window = _Problem(call).window
    check_levels = check_scale and call.x.dtype == torch.uint16
    check_scale = check_scale and not check_levels

    def run(x: Tensor, output: Tensor) -> None:
        if check_levels:
            check_sample(x, None, FULL_RANGE)
        if _C.bilateral_forward(
            _backend.select(_CPU),
            window=window,
            x=_backend.aligned(x),
            iterations=1,
            keep=1,
            output=output,
            check_scale=check_scale,
        ):
            raise ValueError(MESSAGES[UNIT_RANGE])

    return run


def _fill_scales(p: _Problem, scales: list[int], slots: Tensor) -> None:
    source, done, last = p.x, 0, scales[-1]
    if scales[0] == 0:
        slots[0].copy_(source)
        slots = slots[1:]
    shift = p.empty() if p.needs_shift else None
    while done < last:
        count = min(p.iterations, last - done)
        kept = [1 << (scale - done - 1) for scale in scales if done < scale <= done + count]
        done += count
        # The next call starts from a kept result, unless that was rounded.
        needless = done == last or (done in scales and slots.dtype == p.dtype)
        carry = None if needless else p.empty()
        p.iterate(source, count, sum(kept), output=slots, carry=carry, shift=shift)
        if done < last:
            source = slots[len(kept) - 1] if carry is None else carry
            slots = slots[len(kept) :]


def _passes_backward(p: _Problem, source: Tensor, count: int) -> Iterator[list[Tensor]]:
    """The input, shift and normaliser of `count` iterations from `source`, from the last one on."""
    fitting = KEPT_BYTES // (3 * source.numel() * p.dtype.itemsize)
    length, starts = max(fitting, math.isqrt(count // 3), 1), [source]
    shift = p.empty() if p.needs_shift and count > length else None
    for done in range(1, (count - 1) // length * length + 1):
        p.iterate(source, 1, 0, carry=(source := p.empty()), shift=shift)
        if done % length == 0:
            starts.append(source)
    while starts:
        source, passes = starts.pop(), []
        for left in range(min(length, count - len(starts) * length), 0, -1):
            carry, shift, normaliser = p.empty() if left > 1 else None, p.empty(), p.empty(p.groups)
            p.iterate(source, 1, 0, carry=carry, shift=shift, normaliser=normaliser)
            passes.append([source, shift, normaliser])
            source = source if carry is None else carry
        while passes:
            yield passes.pop()


def _kept_pass(p: _Problem, shift: Tensor, normaliser: Tensor) -> Iterator[list[Tensor]]:
    for tensor, channels in [(shift, p.x.shape[1]), (normaliser, p.groups)]:
        shape = (len(p.x), channels, *p.x.shape[2:])
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, p.dtype, p.x.device):
            raise ValueError("shift and normaliser must be those of the forward pass.")
    yield [p.x, shift, normaliser]


def bilateral_backward(
    grad: Tensor,
    call: Call,
    wanted: Sequence[bool],
    shift: Tensor | None = None,
    normaliser: Tensor | None = None,
) -> Sequence[Tensor | None]:
    """Checks `call`, and returns the gradients of its x, guide and sigmas."""
    p, last = _Problem(call), max(call.scales)
    p.plan()
    if shift is not None and normaliser is not None and list(call.scales) == [1]:
        passes, is_kept = _kept_pass(p, shift, normaliser), True
    else:
        passes, is_kept = _passes_backward(p, p.x, last), False

    def add_kept(total: Tensor, scale: int) -> None:
        for slot, kept in enumerate(call.scales):
            if kept == scale:
                total += grad[slot]

    grad_x, padded_x = p.empty() if is_kept else p.empty().zero_(), p.empty(border=True)
    grad_guide = step_guide = padded_guide = None
    if p.guide is not None:
        guides = p.guide.shape[1]
        grad_guide, step_guide = p.empty(guides).zero_(), p.empty(guides)
        padded_guide = p.empty(guides, border=True)
    sums = grad.new_empty((last, len(p.x), p.groups * p.partials, 4), dtype=torch.float64)
    for scale in range(last, 0, -1):
        image, shift, normaliser = next(passes)
        if is_kept:  # the graph may be used again, so its tensors stay as they are
            scaled = torch.div(grad[0], normaliser, out=p.empty())
            drift = shift * scaled
        else:
            add_kept(grad_x, scale)
            scaled = grad_x / normaliser
            drift = shift.mul_(scaled)
        if p.groups < drift.shape[1]:
            drift = drift.sum(1, keepdim=True)
        _C.bilateral_backward(
            p.backend,
            window=p.window,
            x=image,
            guide=p.guide,
            sigmas=p.sigmas,
            scaled=scaled,
            drift=drift,
            padded_input=padded_x,
            padded_guide=padded_guide,
            grad_input=grad_x,
            grad_guide=step_guide,
            sigma_sums=sums[scale - 1] if wanted[2] else None,
        )
        if grad_guide is not None and step_guide is not None:
            grad_guide += step_guide
    add_kept(grad_x, 0)
    if p.sigmas is None or not wanted[2]:
        return grad_x, grad_guide, None
    return grad_x, grad_guide, _sigma_gradient(sums.sum((0, 2)), p.sigmas)


def _sigma_gradient(sums: Tensor, sigmas: Tensor) -> Tensor:
    """d log w / d σ = distance² / σ³, and the kernels sum u² = log2(e) distance² / 2σ²."""
    of_range = sums[:, :1] * (2 * math.log(2))
    of_space = sums[:, 5 - sigmas.shape[1] :] / sigmas[:, :-1] / sigmas[:, :-1]
    return torch.cat([of_space, of_range], dim=1) / sigmas
