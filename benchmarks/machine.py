"""The machine that a run is on, its measured rates, and the data that the rows use."""

import functools
import importlib.util
import itertools
import math
import platform
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from examples import datasets

from .harness import best_seconds

_CPU = Path("/proc/cpuinfo")


class Sizes(NamedTuple):
    rows: int  # of digits
    side: int  # of a digit
    hidden: int
    signals: int
    atoms: int
    sparsity: int
    shrink: int  # divides the other sizes


FULL = Sizes(60_000, 28, 500, 10_000, 1024, 30, 1)
# Enough for the contenders to agree, and little enough for the emulator.
SMALL = Sizes(700, 7, 32, 32, 32, 4, 16)
# So little that a call is all host time.
TINY = Sizes(60_000, 2, 4, 8, 8, 2, 64)


class Machine:
    def __init__(
        self, device: torch.device, data: Path | None, sizes: Sizes = FULL, gpu_rows: bool = False
    ) -> None:
        self.device, self.data, self.sizes = device, data, sizes
        self.on_gpu = gpu_rows or device.type == "cuda"  # which decides the rows and their targets

    def shrunk(self, size: int, least: int = 1) -> int:
        return max(min(size, least), size // self.sizes.shrink)

    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        names = re.findall(r"model name\s*: (.*)", _CPU.read_text()) if _CPU.exists() else []
        return names[0] if names else platform.processor() or platform.machine()

    @functools.cached_property
    def flops(self) -> float:
        """Float32 operations a second, in the fastest of a large matrix product and convolution."""
        n = self.shrunk(8192 if self.device.type == "cuda" else 1536)
        a = torch.rand(n, n, device=self.device)
        product = 2 * n**3 / best_seconds(lambda: a @ a, self.device)
        if self.device.type == "cuda":  # cuDNN would use TF32
            return product
        x, w = (
            torch.rand(16, 256, 18, 18).to(memory_format=torch.channels_last),
            torch.rand(256, 256, 3, 3),
        )
        return max(
            product, 2 * 16**3 * w.numel() / best_seconds(lambda: torch.conv2d(x, w), self.device)
        )

    def streaming_seconds(self, working_set: int, moved: int) -> float:
        """The time for `moved` bytes at the best rate of `a += b` or a copy over a working set."""
        a, b = torch.rand(2, max(working_set // 8, self.shrunk(2**19)), device=self.device)
        rate = max(
            3 * a.nbytes / best_seconds(lambda: a.add_(b), self.device),
            2 * a.nbytes / best_seconds(lambda: a.copy_(b), self.device),
        )
        return moved / rate

    @functools.cached_property
    def _digits(self) -> Tensor:
        """(N, 1, 28, 28) on the CPU. scikit-learn's few stand in for MNIST's many, shifted."""
        images = datasets.load(self.data, side=28)[0].images.float().mean(1, keepdim=True) / 255
        if self.data is None:
            shifts = sorted(itertools.product(range(-3, 4), repeat=2), key=lambda s: math.hypot(*s))
            images = torch.cat([images.roll(shift, (2, 3)) for shift in shifts])[: FULL.rows]
            images = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]
        return images

    @functools.cached_property
    def host_digits(self) -> Tensor:
        """(N, side²) handwritten digits in [0, 1], on the CPU."""
        return F.adaptive_avg_pool2d(self._digits[: self.sizes.rows], self.sizes.side).flatten(1)

    @functools.cached_property
    def all_digits(self) -> Tensor:
        return self.host_digits.to(self.device)

    @property
    def digits(self) -> Tensor:
        return self.all_digits[:10_000]

    @functools.cached_property
    def _photograph(self) -> Tensor:
        if importlib.util.find_spec("sklearn"):
            return torch.cat(list(datasets.photographs()), dim=2).to(self.device)
        sheet = self._digits[torch.arange(3 * 16 * 48) % len(self._digits)].view(3, 16, 48, 28, 28)
        return sheet.transpose(2, 3).reshape(3, 16 * 28, 48 * 28).to(self.device)

    def images(self, count: int, height: int, width: int) -> Tensor:
        """(count, 3, height, width) crops of a photograph, repeated where it is too small."""
        photo, seeded = self._photograph, torch.Generator().manual_seed(0)
        photo = photo.repeat(1, height // photo.shape[1] + 1, width // photo.shape[2] + 1)
        tops = torch.randint(photo.shape[1] - height + 1, (count,), generator=seeded).tolist()
        lefts = torch.randint(photo.shape[2] - width + 1, (count,), generator=seeded).tolist()
        return torch.stack(
            [photo[:, y : y + height, x : x + width] for y, x in zip(tops, lefts, strict=True)]
        ).contiguous()
