"""The exact filter, the masked one, upsampling and the fast filter."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regdeep_native import ops, reference

from ..harness import Peer, Run
from ..joint import features
from ..lattice import _torch_grid, _within
from ..machine import Machine
from ._run import Draw, Point, between

LEVELS = {torch.uint8: 255, torch.uint16: 65535}
FLOATS = [torch.float32] * 3 + [torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.uint8, torch.uint8, torch.uint16]
BORDERS = {
    "reflect": "BORDER_REFLECT_101",
    "replicate": "BORDER_REPLICATE",
    "circular": "BORDER_WRAP",
    "constant": "BORDER_CONSTANT",
}
# Values times places in the window that a peer gets through in a few hundredths of a second.
TORCH_WORK, OPENCV_WORK = 4e6, 1e8


def _size(rng: random.Random, m: Machine, least: int, pixels: float) -> tuple[int, int, int]:
    """A batch size and an image's sides, with up to about that many pixels in all."""
    count = rng.choice([1, 1, between(rng, 1, min(32, pixels / least**2))])
    side = between(rng, least, min(1400, math.sqrt(pixels / count)))
    height, width = (max(least, round(side * rng.uniform(0.7, 1.4))) for _ in range(2))
    return m.shrunk(count), m.shrunk(height, 8), m.shrunk(width, 8)


def _held(image: Tensor, channels: int, dtype: torch.dtype, last: bool) -> Tensor:
    """A photograph with that many channels, in that dtype, and with its channels last or not."""
    image = image.clamp_min(0.05)  # a black crop would pass for a result of no work
    x = image[:, :channels] if channels <= 3 else features(image, channels)
    x = (x * LEVELS[dtype]).round() if dtype in LEVELS else x
    order = (0, *range(2, x.dim()), 1) if last else tuple(range(x.dim()))
    return torch.empty_permuted(x.shape, order, dtype=dtype, device=x.device).copy_(x)


def _unit(x: Tensor) -> Tensor:
    """In [0, 1], and in a dtype that torch's own operators are quick and accurate in."""
    if x.dtype in LEVELS:
        return x.float() / LEVELS[x.dtype]
    return x if x.dtype == torch.float64 else x.float()


def _like(result: Tensor, x: Tensor) -> Tensor:
    return ((result * LEVELS[x.dtype]).round() if x.dtype in LEVELS else result).to(x.dtype)


def _agree(ours: Any, theirs: Any) -> None:
    """To a step of the dtype, or to the rounding of a gradient in float32."""
    ours, theirs = torch.as_tensor(ours), torch.as_tensor(theirs).to(ours.device)
    step = 1 if ours.dtype in LEVELS else 2 * torch.finfo(ours.dtype).eps
    ours, theirs = ours.double(), theirs.double().reshape(ours.shape)
    size = theirs.nan_to_num(0).abs().max().item()
    tolerance = max(2e-4 * size, step if step == 1 else step * size)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)


def _timed(function: Callable[[Tensor], Tensor], x: Tensor, backward: bool) -> Run:
    if not backward:
        return lambda: function(x)
    leaf, upstream = x.detach().requires_grad_(), function(x).nan_to_num(0)
    return lambda: torch.autograd.grad(function(leaf), leaf, upstream)[0]


def _point(
    name: str,
    x: Tensor,
    options: dict[str, Any],
    backward: bool,
    peers: dict[str, Callable[[], Callable[[Tensor], Tensor]]],
) -> Point:
    """The op `name` beside its reference implementation and other functions of x."""
    about = {"shape": tuple(x.shape), "dtype": x.dtype, "last": not x.is_contiguous()}
    about |= {k: tuple(v.shape) if isinstance(v, Tensor) else v for k, v in options.items()}
    ours, plain = (
        functools.partial(getattr(k, name), **options, channel_axis=1) for k in (ops, reference)
    )

    def prepare(make: Callable[[], Callable[[Tensor], Tensor]]) -> Run:
        return _timed(make(), x, backward)

    makers: dict[str, Any] = {"reference": lambda: plain, **peers}
    return Point(
        about | {"backward": backward},
        _timed(ours, x, backward),
        [Peer(key, functools.partial(prepare, make), None, _agree) for key, make in makers.items()],
    )


def _kornia(options: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    from kornia.filters import joint_bilateral_blur

    def blur(x: Tensor) -> Tensor:
        values, is_alone = _unit(x), options["distance"] == "channel"
        guide = values if options["guide"] is None else _unit(options["guide"])
        if is_alone and guide.shape[1] > 1:
            values, guide = (t.reshape(-1, 1, *x.shape[2:]) for t in (values, guide))
        result = joint_bilateral_blur(
            values, guide, 2 * options["radius"] + 1, options["sigma_range"], (3.0, 3.0),
            options["border"], "l2" if is_alone else options["distance"],
        )  # fmt: skip
        return _like(result.reshape(x.shape), x)

    return blur


def opencv_point(m: Machine, rng: random.Random) -> Point:
    """What OpenCV offers, from 96 × 96 up. It gets each image as an array with its colours last."""
    radius, channels = m.shrunk(between(rng, 1, 15), 2), rng.choice([1, 3, 3])
    size = _size(rng, m, 96, OPENCV_WORK / channels / (2 * radius + 1) ** 2)
    dtype = rng.choice([torch.uint8] * 3 + [torch.float32] * 2 + [torch.uint16, torch.float16])
    last, distance, border = (
        rng.random() < 0.7,
        rng.choice(["l1", "l1", "channel"]),
        rng.choice([*BORDERS]),
    )
    x = _held(m.images(*size), channels, dtype, last).cpu()
    arrays = x.permute(0, 2, 3, 1).numpy()
    options: dict[str, Any] = {"window": "disc", "distance": distance, "border": border}
    is_array = size[0] == 1 and last and m.device.type == "cpu"
    given: Any = (arrays[0] if channels == 3 else arrays[0, ..., 0]) if is_array else x.to(m.device)

    def opencv() -> Run:
        import cv2

        cv2.setNumThreads(torch.get_num_threads())
        settings = (
            2 * radius + 1,
            0.1 * LEVELS.get(dtype, 1),
            3.0,
            None,
            getattr(cv2, BORDERS[border]),
        )

        def blur(image: np.ndarray) -> np.ndarray:
            if distance == "channel" and image.shape[2:] == (3,):
                return cv2.merge([blur(plane) for plane in cv2.split(image)])
            return cv2.bilateralFilter(image, *settings)

        def any_dtype(image: np.ndarray) -> np.ndarray:
            result = blur(image.astype(np.float32))
            return (result.round() if dtype in LEVELS else result).astype(image.dtype)

        each = blur if dtype in (torch.uint8, torch.float32) else any_dtype
        return (lambda: each(given)) if is_array else lambda: np.stack([*map(each, arrays)])

    def agree(ours: Tensor, theirs: np.ndarray) -> None:
        _agree(ours if is_array else ours.permute(0, 2, 3, 1), theirs)

    about = {"shape": tuple(given.shape), "dtype": dtype, "last": last, "radius": radius, **options}
    ours = functools.partial(ops.bilateral_filter, given, radius, 0.1, **options)
    return Point(about, ours, [Peer("OpenCV", opencv, None, agree)])


def exact(m: Machine, rng: random.Random, is_masked: bool = False) -> Point:
    radius, channels = m.shrunk(between(rng, 1, 7), 1), rng.choice([1, 1, 3, 3, 4, 8, 21, 96])
    channels, is_volume = m.shrunk(channels, 4), radius <= 2 and rng.random() < 0.2
    taps = (2 * radius + 1) ** 2 * (8 * (2 * radius + 1) if is_volume else 1)
    image = m.images(*_size(rng, m, 8, TORCH_WORK / channels / taps))
    if is_volume:
        image = torch.stack([image.roll(frame, 3) for frame in range(m.shrunk(8, 2))], 2)
    dtype, last, distance = (
        rng.choice(DTYPES),
        rng.random() < 0.4,
        rng.choice(["channel", "l1", "l2"]),
    )
    guides = rng.choice([0, 0, 1 if distance == "channel" else 3])
    x = _held(image, channels, dtype, last)
    options: dict[str, Any] = {
        "radius": radius,
        "sigma_range": 0.1 if guides or distance == "channel" else min(0.1 * channels**0.5, 1.0),
        "guide": _held(image.flip(1), guides, dtype, last) if guides else None,
        "window": rng.choice(["square", "square", "disc"]),
        "distance": distance,
        "border": rng.choice([*BORDERS]),
    }
    peers: dict[str, Any] = {}
    if is_masked:
        weights = torch.rand_like(image[:, :1]).sub(0.1).relu()
        options["mask"] = rng.choice(
            [weights > 0, weights > 0, weights.to(_unit(x).dtype), "finite"]
        )
        if isinstance(options["mask"], str) and dtype not in LEVELS:
            x.masked_fill_(weights == 0, math.nan)
    elif options["window"] == "square" and not is_volume:
        peers["kornia"] = functools.partial(_kornia, options)
    return _point("bilateral_filter", x, options, dtype not in LEVELS and rng.random() < 0.4, peers)


def upsampling(m: Machine, rng: random.Random) -> Point:
    radius, channels = rng.choice([1, 2, 2, 3]), m.shrunk(rng.choice([1, 1, 2, 3, 21, 96, 384]), 3)
    image = m.images(*_size(rng, m, 16, TORCH_WORK / (channels + 4) / (2 * radius + 1) ** 2))
    factor = rng.choice([2, 4, 8, 16, rng.uniform(1, 10)])
    size = [max(1, round(side / factor)) for side in image.shape[2:]]
    coarse, dtype, last = (
        torch.nn.functional.interpolate(image, size),
        rng.choice(DTYPES),
        rng.random() < 0.4,
    )
    options = {
        "guide": _held(image, rng.choice([1, 3, 3]), rng.choice([dtype, torch.uint8]), last),
        "sigma_range": 0.1,
        "radius": radius,
        "mask": rng.choice([None, torch.rand_like(coarse[:, :1]) > 0.1]),
    }
    x, backward = _held(coarse, channels, dtype, last), dtype not in LEVELS and rng.random() < 0.5
    return _point("joint_upsample", x, options, backward, {})


def fast(m: Machine, rng: random.Random) -> Point:
    """Where they apply, a grid in plain PyTorch and OpenCV's window of two sigmas are peers too."""
    channels, guides = rng.choice([(1, 0), (1, 0), (3, 0), (3, 0), (1, 3), (3, 1), (21, 3)])
    image, sigma = m.images(*_size(rng, m, 32, 1.2e5 / (channels + 3))), float(between(rng, 3, 64))
    dtype, last = rng.choice(DTYPES), rng.random() < 0.4
    x = _held(image, m.shrunk(channels, 3), dtype, last)
    options = {
        "sigma_range": 0.1,
        "sigma_space": sigma,
        "guide": _held(image, guides, dtype, last) if guides else None,
        "mask": rng.choice([None, None, torch.rand_like(image[:, :1]) > 0.1]),
        "distance": "channel" if guides < 3 and rng.random() < 0.3 else "l2",
    }
    backward = dtype not in LEVELS and rng.random() < 0.3
    point = _point("fast_bilateral_filter", x, options, backward, {})
    if backward or guides or options["mask"] is not None or m.sizes.shrink > 1:
        return point

    def agree(ours: Tensor, theirs: Tensor) -> None:
        _within(27)(_unit(ours), _unit(theirs))
        assert 0.5 < _unit(ours).mean() / _unit(theirs).mean() < 2  # for a dark picture

    def grid() -> Tensor:
        planes = _unit(x).float().reshape(-1, 1, 1, *x.shape[2:])
        return _like(torch.cat([_torch_grid(p, 0.1, sigma) for p in planes]).view(x.shape), x)

    def opencv() -> Run:
        import cv2

        cv2.setNumThreads(torch.get_num_threads())
        # Its distance is "l1", which is about √3 times "l2" on a photograph.
        settings = 4 * int(sigma) + 1, 25.5 * math.sqrt(channels), sigma

        def run() -> Tensor:
            blurred = [cv2.bilateralFilter(a, *settings) for a in x.permute(0, 2, 3, 1).numpy()]
            return torch.from_numpy(np.stack([*map(np.atleast_3d, blurred)])).permute(0, 3, 1, 2)

        return run

    is_alone = channels == 1 or options["distance"] == "channel"
    if is_alone:
        point.peers.append(Peer("torch grid", lambda: grid, None, agree))
    if dtype == torch.uint8 and sigma <= 12 and (channels == 1 or not is_alone):
        point.peers.append(Peer("OpenCV", opencv, None, agree))
    return point


def sweeps(machine: Machine) -> dict[str, Draw]:
    return {
        "bilateral-opencv": functools.partial(opencv_point, machine),
        "bilateral": functools.partial(exact, machine),
        "bilateral-masked": functools.partial(exact, machine, is_masked=True),
        "upsample": functools.partial(upsampling, machine),
        "fast-bilateral": functools.partial(fast, machine),
    }
