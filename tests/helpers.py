import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from regdeep_native import ops, reference

ROOT = Path(__file__).parents[1]
FLOAT_DTYPES = [torch.float32, torch.float64]
posix = pytest.mark.skipif(os.name != "posix", reason="needs what Windows does not have")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
# A wheel's tests have no sources beside them.
checkout = pytest.mark.skipif(not (ROOT / "csrc").exists(), reason="needs a checkout")


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def picture(*shape, seed=0):
    """Noise on a step edge, in float32: range weights then run from 1 down to 0."""
    noise = torch.rand(shape, generator=seeded(seed))
    return 0.3 * noise + 0.7 * (torch.arange(shape[-1]) >= shape[-1] // 2)


def holes(*shape):
    """A mask of weights, three in ten of them 0."""
    weights = torch.rand(shape, generator=seeded(3))
    return weights * (weights > 0.3)


def agrees_with_reference(device, name, tensors, dtype=torch.float64, tolerance=None, **options):
    """Compares an op's result and gradients with the float64 reference's, relative to their size.

    `tensors` are keyword arguments. Those in floating point get a gradient.
    """
    found = []
    for module, place, precision in [(ops, device, dtype), (reference, "cpu", torch.float64)]:
        given = {
            key: t.to(dtype).to(place, precision).detach().requires_grad_()
            if t.is_floating_point()
            else t.to(place)
            for key, t in tensors.items()
        }
        out = getattr(module, name)(**given, **options)
        assert out.dtype == precision
        upstream = torch.randn(out.shape, generator=seeded(7)).to(place, precision)
        leaves = [t for t in given.values() if t.requires_grad]
        found.append([out, *torch.autograd.grad(out, leaves, upstream, materialize_grads=True)])
    forward, backward = tolerance or ((1e-11, 1e-9) if dtype == torch.float64 else (1e-5, 2e-4))
    for index, (ours, expected) in enumerate(zip(*found, strict=True)):
        size = max(expected.nan_to_num(0).abs().max().item(), 1)
        torch.testing.assert_close(
            ours.detach().cpu().double(), expected.detach(), rtol=0, equal_nan=index == 0,
            atol=(backward if index else forward) * size,
        )  # fmt: skip
    return found[0]


def close(actual, expected, atol, rtol=0.0):
    """Compares in float64 on the CPU. NaN fails."""
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected.detach().cpu().double(), atol=atol, rtol=rtol
    )


def same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def stored(value):
    """`value` after a trip through a file."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def run_python(*args, **env):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, cwd=ROOT, env={**os.environ, **env}, capture_output=True, text=True, timeout=800
    )


def run_on_two_ranks(*args):
    if sys.platform != "linux":
        pytest.skip("the ranks meet on Linux's loopback interface")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = run_python(*launch, "--nproc-per-node=2", *args, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
