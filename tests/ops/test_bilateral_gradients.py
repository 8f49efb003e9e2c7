"""The backward pass against autograd through the float64 reference, and finite differences."""

import itertools
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from regdeep_native import ops, reference
from regdeep_native._kernels import _bilateral

from ..helpers import FLOAT_DTYPES, close, picture, same, seeded
from .test_bilateral import BORDERS, DISTANCES, WINDOWS


def gradients(module, x, guide, scales, radius, unit=1.0, **options):
    """Of x, the sigmas for each sample, and the guide."""
    count, axes = len(x), x.dim() - 2
    sigma_range = torch.linspace(0.15, 0.4, count, dtype=torch.float64) * unit
    sigma_space = torch.linspace(1, 3, count * axes, dtype=torch.float64).view(count, axes)
    inputs = [
        t.to(x.device).detach().requires_grad_()
        for t in (x, sigma_range, sigma_space, guide)
        if t is not None
    ]
    y = module.bilateral_scale_space(
        inputs[0],
        scales,
        radius,
        *inputs[1:3],
        guide=None if guide is None else inputs[3],
        **options,
    )
    upstream = torch.randn(y.shape, generator=seeded(5)).bfloat16().to(y)
    return torch.autograd.grad(y, inputs, upstream, materialize_grads=True)


def check(device, x, guide=None, scales=(1,), radius=2, **options):
    ours = gradients(ops, x.to(device), guide, scales, radius, **options)
    expected = gradients(
        reference, x.double(), None if guide is None else guide.double(), scales, radius, **options
    )
    tolerance = {torch.float64: 1e-11, torch.float32: 1e-4}.get(x.dtype, torch.finfo(x.dtype).eps)
    assert ours[0].dtype == x.dtype
    for a, b in zip(ours, expected, strict=True):
        close(a, b, tolerance * max(float(b.abs().max()), 1.0))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("distance", DISTANCES)
def test_every_mode(device, dtype, distance):
    x = picture(2, 3, 9, 34).to(dtype)
    for window, border in zip(itertools.cycle(WINDOWS), BORDERS):
        check(device, x, window=window, distance=distance, border=border)


@pytest.mark.parametrize(
    ("distance", "guides"), [("channel", 1), ("channel", 2), ("l1", 3), ("l2", 3)]
)
@pytest.mark.small
def test_guide(device, distance, guides):
    check(
        device,
        picture(2, 2, 7, 9).double(),
        picture(2, guides, 7, 9, seed=1).double(),
        (1, 2),
        distance=distance,
    )


@pytest.mark.parametrize("scales", [4, (3,), (2, 0, 2)])
def test_through_the_scale_space(device, scales):
    check(device, picture(2, 2, 8, 9).double(), scales=scales)


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.small
def test_volume_smaller_than_the_window(device, border):
    check(device, picture(1, 2, 2, 3, 4).double(), radius=(2, 4, 5), border=border, window="disc")


def test_many_channels(device):
    check(device, picture(1, 20, 5, 6).double(), distance="l2", unit=5.0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_dtypes(device, dtype):
    check(
        device,
        picture(2, 3, 8, 9).to(dtype).contiguous(memory_format=torch.channels_last),
        scales=3,
    )


@pytest.mark.parametrize("unit", [1e-25, 1e35])
def test_extreme_values(device, unit):
    check(device, picture(1, 1, 8, 9) * unit, unit=unit)


@pytest.mark.small
@given(
    planes=st.sampled_from([1, 3, 40]),
    size=st.tuples(st.integers(6, 24), st.integers(6, 24)),
    radius=st.tuples(st.integers(2, 4), st.integers(2, 4)),
    scales=st.sampled_from([(1,), (0, 2)]),
    unit=st.sampled_from([1.0, 1.0, 1e-25, 1e35]),
)
def test_small_planes_under_fixed_sigmas(device, planes, size, radius, scales, unit):
    """There the CPU folds the border into the weights. Few planes are cut into tiles."""
    x, found = picture(planes if device.type == "cpu" else 1, 1, *size) * unit, []
    for module, image in [(ops, x.to(device)), (reference, x.double())]:
        image.requires_grad_()
        y = module.bilateral_scale_space(image, scales, radius, 0.2 * unit, (1.5, 3.0))
        found += torch.autograd.grad(y, image, torch.randn(y.shape, generator=seeded()).to(y))
    close(*found, 1e-4)


@pytest.mark.parametrize("distance", ["channel", "l2"])
def test_a_pass_that_keeps_its_sums_has_the_gradient_of_one_that_does_not(distance, monkeypatch):
    x, upstream = picture(2, 3, 9, 11).requires_grad_(), torch.randn(2, 2, 3, 9, 11)
    kept = ops.bilateral_filter(x, 2, distance=distance)
    monkeypatch.setattr(_bilateral, "KEPT_BYTES", 0)
    plain = ops.bilateral_filter(x, 2, distance=distance)
    assert [len(y.grad_fn.saved_tensors) for y in (kept, plain)] == [5, 3]

    def gradient(y, grad, **options):
        return torch.autograd.grad(y, x, grad, retain_graph=True, **options)[0]

    expected = torch.stack([gradient(plain, grad) for grad in upstream])
    same(torch.stack([gradient(kept, grad) for grad in upstream]), expected)
    same(gradient(kept, upstream, is_grads_batched=True), expected)
    same(torch.vmap(lambda grad: gradient(kept, grad))(upstream), expected)


def test_checkpointing_where_only_the_first_run_goes_through_the_dispatcher():
    class Subclass(torch.Tensor):
        pass

    def block(x):
        return ops.bilateral_filter(layer(x), 3).sin()

    layer, x = torch.nn.Conv2d(3, 3, 1), picture(2, 3, 9, 9)
    found = checkpoint(block, x.as_subclass(Subclass), use_reentrant=False)
    close(*(torch.autograd.grad(y.sum(), layer.weight)[0] for y in (found, block(x))), 1e-4)


def test_a_tiny_sigma_gives_the_identity(device):
    x = picture(1, 1, 8, 9).to(device).requires_grad_()
    ops.bilateral_filter(x, 2, 1e-300).sum().backward()
    close(x.grad, torch.ones_like(x), 1e-6)


def test_a_nan_reaches_only_nearby_gradients(device):
    x = picture(1, 1, 21, 21).to(device)
    x[0, 0, 10, 10] = torch.nan
    is_nan = gradients(ops, x, None, (1,), 2)[0].isnan()
    assert is_nan[0, 0, 6:15, 6:15].all() and is_nan.sum() == 81


def test_empty(device):
    found = gradients(ops, torch.empty(0, 3, 4, 4, device=device), None, 2, 1)
    assert [g.shape for g in found] == [(0, 3, 4, 4), (0,), (0, 2)]


def test_every_run_gives_the_same_bits(device):
    x = picture(2, 3, 20, 40).to(device)
    same(gradients(ops, x, None, 3, 2), gradients(ops, x, None, 3, 2))


@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 4), st.integers(1, 20), st.integers(1, 40)),
    radius=st.tuples(st.integers(0, 4), st.integers(0, 4)),
    window=st.sampled_from(WINDOWS),
    distance=st.sampled_from(DISTANCES),
    border=st.sampled_from(BORDERS),
    guided=st.booleans(),
)
@pytest.mark.small
def test_random_problems(device, shape, radius, window, distance, border, guided):
    guide = picture(*shape, seed=1).double() if guided else None
    check(
        device,
        picture(*shape).double(),
        guide,
        (1,),
        radius,
        window=window,
        distance=distance,
        border=border,
    )


@pytest.mark.hardware
def test_large_image(device, size):
    check(device, picture(1, 2, *size((150, 203), (9, 35))), radius=4)


@pytest.mark.hardware
@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("distance", DISTANCES)
def test_gradcheck(device, size, distance, guided):
    for window, border in size(itertools.product(WINDOWS, BORDERS), [("disc", "reflect")]):
        inputs = [
            picture(1, 2, 3, 4),
            torch.tensor(0.3),
            torch.tensor([[1.0, 2.0]]),
            picture(1, 2, 3, 4, seed=1),
        ]
        inputs = [t.to(device, torch.float64).requires_grad_() for t in inputs[: 3 + guided]]

        def run(x, sigma_range, sigma_space, guide=None, window=window, border=border):
            return ops.bilateral_scale_space(
                x,
                3,
                2,
                sigma_range,
                sigma_space,
                guide=guide,
                window=window,
                distance=distance,
                border=border,
            )

        assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


def test_a_second_derivative_is_refused():
    x = picture(1, 1, 5, 5).requires_grad_()
    (first,) = torch.autograd.grad(ops.bilateral_filter(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        first.sum().backward()


def test_only_the_input_is_kept_for_backward():
    x, kept = picture(2, 3, 16, 16).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.nbytes) or t, lambda t: t
    ):
        ops.bilateral_scale_space(x, 5, 8)
    assert sum(kept) == x.nbytes


@pytest.mark.once
@pytest.mark.parametrize("kept", [1, 3])
def test_checkpoints_change_no_bit(device, monkeypatch, kept):
    x, sigma = picture(1, 2, 5, 6).to(device), torch.tensor(0.3, device=device)
    inputs = x.requires_grad_(), sigma.requires_grad_()

    def gradients():
        scales = ops.bilateral_scale_space(x, (4, 13), 1, sigma, distance="l2")
        return torch.autograd.grad(scales.square().sum(), inputs)

    expected = gradients()
    monkeypatch.setattr(_bilateral, "KEPT_BYTES", kept * 3 * x.nbytes)
    same(gradients(), expected)


def test_a_long_backward_pass_holds_few_images(monkeypatch):
    x, alive, most = picture(1, 1, 4, 4).requires_grad_(), weakref.WeakSet(), []

    def empty(*args, plain=_bilateral._Problem.empty, **options):
        alive.add(image := plain(*args, **options))
        most.append(len(alive))
        return image

    monkeypatch.setattr(_bilateral, "KEPT_BYTES", 0)
    monkeypatch.setattr(_bilateral._Problem, "empty", empty)
    ops.bilateral_scale_space(x, (100,), 1).sum().backward()
    assert max(most) <= 42  # of 300
