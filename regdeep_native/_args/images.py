"""What all the filters take: an image with its guide and its mask, in any layout and container."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._data.arrays import as_tensor
from .._data.images import as_array, guess_channels_last, read_image, unclear_layout
from .._data.pixels import LEVELS, read_pixels, write_pixels
from .._utils.checks import FLOATS, choice, integer, math_dtype, same_device

Mask = Tensor | str | None
MASK_MESSAGE = "mask must hold bools or finite weights of at least 0."
_ARRAY_DTYPES = frozenset(map(np.dtype, ("uint8", "uint16", "float16", "float32", "float64")))


class Images(NamedTuple):
    """Each is (N, C, H, W) or (N, C, D, H, W)."""

    x: Tensor
    guide: Tensor | None
    mask: Tensor | None
    dims: int = 4  # how many x came with
    channel_axis: int | None = None  # in the batched x, if the channels were elsewhere
    guide_is_activation: bool = False  # whether autograd computed the image that sets the weights
    guide_has_holes: bool = False  # whether its values that are not finite count as missing
    stored_guide: Tensor | None = None  # as given, if its missing values have since become NaN

    def restore(self, result: Tensor, leading: int = 0) -> Tensor:
        """A result, after `leading` dimensions of its own, with the axes that x came with."""
        if self.channel_axis is not None:
            result = result.movedim(leading + 1, leading + self.channel_axis)
        if self.dims > 3:
            return result
        return result.squeeze(leading if self.dims == 3 else (leading, leading + 1))

    def axis(self) -> int | None:
        """Where x came with its channels."""
        return None if self.dims == 2 else (self.channel_axis or 1) - int(self.dims == 3)

    def with_unit_weights(self) -> "Images":
        """For a result that depends on the mask's scale: a mask that is a picture gets to [0, 1].

        That is a uint8 mask with a value above 1, or any whose largest value is 255 (in uint16,
        65535).
        """
        mask = self.mask
        if mask is None or mask.dtype == torch.bool or mask.numel() == 0:
            return self
        weights, white = mask.to(math_dtype(self.x.dtype)), LEVELS.get(mask.dtype, 255)
        largest = weights.detach().amax()
        is_picture = largest > 1 if mask.dtype == torch.uint8 else largest.round() == white
        weights = weights / (1 + (white - 1) * is_picture)
        rest: Any = tuple(self)[3:]
        return Images(self.x, self.guide, weights, *rest)

    def write(self, result: Tensor, unrounded: bool, leading: int = 0) -> Tensor:
        """`restore`, in the units of x, and in its dtype unless the result is `unrounded`."""
        dtype = self.x.dtype
        result = result * LEVELS[dtype] if unrounded else write_pixels(result, dtype)
        return self.restore(result, leading)


def parse(
    x: Any,
    guide: Any,
    mask: Any,
    channel_axis: Any,
    names: tuple[str, str] = ("x", "guide"),
    *,
    each_channel: bool = False,
    check_size: Callable[[Any, Sequence[int], Sequence[int]], None] | None = None,
) -> Images:
    """Reads the images, puts their axes in order, and joins their missing values to the mask.

    Args:
        names: Those of the first two arguments. A CRF's scores are never taken for a photograph.
        each_channel: Whether each channel is filtered alone, and so may have its own mask.
        check_size: Gets x as given, and both shapes with their axes in order, before any copy.
    """
    is_plain = guide is None and mask is None and check_size is None
    if is_plain and (usual := usual_image(x, channel_axis)) is not None:
        return usual
    name, guide_name = names
    arrays = as_array(name, x), None if guide is None else as_array(guide_name, guide)
    axis, guide_axis = _channel_axes((x, guide), arrays, channel_axis, names)
    (x, guide), dims = arrays, arrays[0].ndim
    if check_size is not None:
        shape = _ordered_shape(x, axis)
        check_size(x, shape, shape if guide is None else _ordered_shape(guide, guide_axis))
    is_activation = _is_activation(x if guide is None else guide)

    x, known = _read(name, x, axis)
    if known is not None and x.is_floating_point():  # for a result that passes its input on
        x = x.where(known, torch.nan)
    guide, guide_known = (None, None) if guide is None else _read(guide_name, guide, guide_axis)
    stored = None
    if guide is not None and guide_known is not None:
        stored = guide
        check_pixels(guide_name, guide)
        guide = read_pixels(guide, math_dtype(guide.dtype)).where(guide_known, torch.nan)
    if isinstance(mask, str):
        choice("mask", mask, ("finite",))
        mask, known = None, both(known, _finite(x))
        guide_known = None if guide is None or guide.dtype in LEVELS else guide.isfinite()
    elif mask is not None:
        mask = read_mask(mask, x, dims, axis, name, each_channel)

    if guide is not None and guide_known is not None:
        check_pair(x, guide, names, sized=False)
        if guide.shape[2:] == x.shape[2:]:
            fits = guide.shape[1] == x.shape[1]
            known = both(known, guide_known if fits else guide_known.all(1, keepdim=True))
    if known is not None:
        known = known if each_channel else known.all(1, keepdim=True)
        mask = known if mask is None else mask.where(known, mask.new_zeros(()))
    moved = None if axis is None or axis == int(dims > 3) else axis + int(dims == 3)
    return Images(x, guide, mask, dims, moved, is_activation, guide_known is not None, stored)


def usual_image(x: Any, channel_axis: Any) -> Images | None:
    """`parse`, quickly, for a lone tensor or array that needs no conversion and has one reading."""
    if type(x) is Tensor:
        if x.layout != torch.strided:
            return None
        is_activation = x.requires_grad and _is_activation(x)
    elif type(x) is np.ndarray and x.flags.carray and x.dtype in _ARRAY_DTYPES:
        # The flags ignore an axis of size 1, but torch refuses a negative or fractional stride.
        if 1 in x.shape and any(step < 0 or step % x.itemsize for step in x.strides):
            return None
        is_activation = False
    else:
        return None
    dims, last = x.ndim, None
    if channel_axis is None:
        last = guess_channels_last(x, x)
    elif type(channel_axis) is int and channel_axis == -1:
        last = dims > 2
    if last is None or not 2 <= dims <= 5:
        return None
    image: Any = x if dims > 3 else x[None] if dims == 3 else x[None, None]
    axis = image.ndim - 1
    if type(x) is Tensor:
        image = image.movedim(axis, 1) if last else image
    else:  # NumPy makes a view in a tenth of torch's time
        image = torch.from_numpy(image.transpose(0, axis, *range(1, axis)) if last else image)
    return Images(image, None, None, dims, axis if last else None, is_activation)


def channel_axis_of(x: Any, channel_axis: Any, guide: Any = None) -> int | None:
    """The axis of `x` in which `parse` finds the channels, or None for (H, W)."""
    arrays = as_array("x", x), None if guide is None else as_array("guide", guide)
    return _channel_axes((x, guide), arrays, channel_axis, ("x", "guide"))[0]


def _channel_axes(
    originals: tuple[Any, Any], arrays: tuple[Any, Any], channel_axis: Any, names: tuple[str, str]
) -> tuple[int | None, int | None]:
    (x, guide), (name, guide_name) = arrays, names
    if not 2 <= x.ndim <= 5:
        raise ValueError(
            f"{name} must be (H, W), (C, H, W), (N, C, H, W) or (N, C, D, H, W), got shape "
            f"{tuple(x.shape)}."
        )
    if guide is not None and (guide.ndim < 2 or max(guide.ndim, 3) != max(x.ndim, 3)):
        raise ValueError(
            f"{guide_name} must have {x.ndim} dimensions as {name} has, got {guide.ndim}."
        )
    dims = max(x.ndim, 3)
    usual = int(dims > 3)
    if channel_axis is not None:
        axis = guide_axis = integer("channel_axis", channel_axis, -dims, dims - 1) % dims
        if usual and axis == 0:
            raise ValueError(f"channel_axis must not be the batch's axis, got {channel_axis}.")
    else:
        last, guide_last = _layouts(originals, arrays, names)
        axis, guide_axis = dims - 1 if last else usual, dims - 1 if guide_last else usual
    return axis if x.ndim > 2 else None, None if guide is None or guide.ndim == 2 else guide_axis


def _layouts(
    originals: tuple[Any, Any], arrays: tuple[Any, Any], names: tuple[str, str]
) -> tuple[bool, bool]:
    """Whether x, and whether the guide, has its channels last. Each helps to read the other."""
    (x, guide), is_image = arrays, names[0] == "x"
    last = guess_channels_last(x, originals[0]) if is_image else False
    guide_last = False if guide is None else guess_channels_last(guide, originals[1])
    if last is False and guide_last is False:
        return False, False
    if guide is not None:
        pairs = [(a, b) for a, size in _sizes(x) for b, other in _sizes(guide) if size == other]
        if len(pairs) == 1:
            return pairs[0]
        if guide_last and (True, True) in pairs:
            return True, True
        if guide_last and is_image and x.ndim > 2:
            last = last or x.shape[-1] < min(5, x.shape[int(x.ndim > 3)])
        if guide_last and not last and x.ndim > 2:
            last = _is_coarse_and_last(x, guide, names)
        if last and guide_last is None:
            guide_last = True
    if last is None:
        raise unclear_layout(names[0], x.shape)
    if guide_last is None:
        raise unclear_layout(names[1], guide.shape)
    return last, guide_last


def _is_coarse_and_last(x: Any, guide: Any, names: tuple[str, str]) -> bool:
    """Whether `x` has its channels last as `guide` has, by which reading has the guide's shape."""

    def stretch(height: int, width: int) -> float:
        down, across = guide.shape[-3] * width, guide.shape[-2] * height
        return max(down, across) / max(1, min(down, across))

    if_first, if_last = stretch(*x.shape[-2:]), stretch(*x.shape[-3:-1])
    if if_first <= if_last or if_last > 1.25:
        return False
    if if_first > 2:
        return True
    raise ValueError(
        f"{names[1]} has its channels last, and {names[0]} of shape {tuple(x.shape)} may have too. "
        f"If so, pass channel_axis=-1. Otherwise move the channels of {names[1]} first."
    )


def _sizes(image: Any) -> list[tuple[bool, tuple[int, ...]]]:
    """The size of an image if its channels are not last, and if they are."""
    first = (False, _ordered_shape(image, int(image.ndim > 3))[2:])
    return [first] if image.ndim == 2 else [first, (True, _ordered_shape(image, -1)[2:])]


def _ordered_shape(image: Any, axis: int | None) -> tuple[int, ...]:
    shape = list(image.shape)
    channels = 1 if axis is None or len(shape) == 2 else shape.pop(axis)
    return (shape[0], channels, *shape[1:]) if image.ndim > 3 else (1, channels, *shape)


def _ordered(image: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return image[None, None]
    usual = int(image.dim() > 3)
    if axis != usual:
        image = image.movedim(axis, usual)
    return image if usual else image[None]


def _is_activation(image: Any) -> bool:
    if not (isinstance(image, Tensor) and image.requires_grad):
        return False
    return torch.compiler.is_compiling() or not image.is_leaf


def _read(name: str, image: Any, axis: int | None) -> tuple[Tensor, Tensor | None]:
    values, known = read_image(name, image)
    return _ordered(values, axis), None if known is None else _ordered(known, axis)


def _finite(image: Tensor) -> Tensor | None:
    return image.isfinite() if image.is_floating_point() else None


def both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """Where two sets of bools are true. None stands for all."""
    if a is None or b is None:
        return b if a is None else a
    return a & b


def read_mask(
    mask: Any, x: Tensor, dims: int, axis: int | None, name: str, each_channel: bool = False
) -> Tensor:
    """A mask for the ordered `x`, which came with `dims` axes and its channels in `axis`."""
    mask = as_tensor("mask", as_array("mask", mask, palette=False))
    if mask.dim() == x.dim() - 2:  # the axes of one image
        mask = mask[None, None]
    elif axis is not None and mask.dim() in (dims - 1, dims):
        mask = _ordered(mask if mask.dim() == dims else mask.unsqueeze(axis), axis)
    if mask.dim() == x.dim() and mask.shape[0] == 1:
        mask = mask.expand(x.shape[0], *mask.shape[1:])
    check_mask(mask[:, :1] if each_channel and mask.shape == x.shape else mask, x, name)
    return mask


def check_pixels(name: str, image: Tensor) -> None:
    if image.dtype not in FLOATS and image.dtype not in LEVELS:
        raise TypeError(
            f"{name} must be floating point or uint8 or uint16, got {image.dtype}. "
            "Convert it to float, in the units of sigma_range."
        )


def check_pair(
    x: Tensor, guide: Tensor | None, names: tuple[str, str] = ("x", "guide"), sized: bool = True
) -> None:
    """The shapes, dtypes and devices of an image and its guide, which is as large if `sized`."""
    name, guide_name = names
    if x.dim() not in (4, 5):
        raise ValueError(
            f"{name} must be (N, C, H, W) or (N, C, D, H, W), got shape {tuple(x.shape)}."
        )
    check_pixels(name, x)
    if guide is None:
        return
    check_pixels(guide_name, guide)
    same_device(guide_name, guide, name, x)
    differs = guide.dim() != x.dim() or guide.shape[0] != x.shape[0]
    if differs or (sized and guide.shape[2:] != x.shape[2:]):
        raise ValueError(
            f"{guide_name} must match {name} in "
            f"{'every dimension but the channels' if sized else 'its number of samples'}, got "
            f"shape {tuple(guide.shape)} for {name} of shape {tuple(x.shape)}."
        )
    if guide.shape[1] == 0:
        raise ValueError(f"{guide_name} must have at least one channel, got 0.")


def check_mask(mask: Tensor | None, x: Tensor, name: str = "x") -> None:
    if mask is None:
        return
    same_device("mask", mask, name, x)
    if mask.shape != (x.shape[0], 1, *x.shape[2:]):
        raise ValueError(
            f"mask must have the shape of {name} with one channel or without that axis, got "
            f"{tuple(mask.shape)} for {tuple(x.shape)}, both as (N, C, ...)."
        )
    if mask.is_complex():
        raise TypeError(f"mask must hold bools or real weights, got {mask.dtype}.")


def check_weights(mask: Tensor) -> None:
    """On a GPU this waits for it."""
    if mask.numel() and not mask.is_meta:
        least, most = torch.stack(torch.aminmax(mask)).tolist()
        if not 0 <= least <= most < float("inf"):
            raise ValueError(MASK_MESSAGE)


def check_channel_guide(x: Tensor, guide: Tensor | None, others: str = "'l1' or 'l2'") -> None:
    """For distance="channel"."""
    if guide is not None and guide.shape[1] != 1 and guide.shape[1] != x.shape[1]:
        allowed = "1 channel" if x.shape[1] == 1 else f"1 or {x.shape[1]} channels"
        raise ValueError(
            f"A guide of {guide.shape[1]} channels needs distance={others}, which makes one "
            f"weight from all of them. With distance='channel', guide must have {allowed}."
        )
