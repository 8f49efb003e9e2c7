"""Small windows on wide images, which the CPU filters along their rows."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from regdeep_native import ops, reference

from ..helpers import close, picture, same
from . import test_bilateral_gradients as backward
from .test_bilateral import BORDERS, DISTANCES, WINDOWS, check


@pytest.fixture
def cpu(device):
    if device.type != "cpu":
        pytest.skip("a GPU has one kernel for every radius")
    return device


def laid_out(x, last):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x.contiguous()


@pytest.mark.small
@given(
    shape=st.tuples(
        st.integers(1, 2),
        st.sampled_from([1, 2, 3, 3, 4, 19]),
        st.integers(1, 7),
        st.integers(48, 80) | st.integers(250, 290),
    ),
    radius=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    options=st.fixed_dictionaries(
        {
            "window": st.sampled_from(WINDOWS),
            "distance": st.sampled_from(DISTANCES),
            "border": st.sampled_from(BORDERS),
        }
    ),
    dtype=st.sampled_from(
        [torch.float32, torch.uint8, torch.uint16, torch.float16, torch.bfloat16]
    ),
)
def test_random_problems_in_both_layouts(cpu, shape, radius, options, dtype):
    level = {torch.uint8: 255, torch.uint16: 65535}.get(dtype, 1)
    half_step = 0.5 if level > 1 else torch.finfo(dtype).eps / 4
    x, settings = (picture(*shape) * level).to(dtype), ((1, 2), radius, 0.2, (1.0, 2.0))
    first, last = (ops.bilateral_scale_space(laid_out(x, k), *settings, **options) for k in (0, 1))
    expected = reference.bilateral_scale_space(x.double() / level, *settings, **options)
    close(first, expected * level, half_step + 1e-5 * level)
    same(last, first)


def test_bands_threads_and_batch_mates_change_no_bit(cpu, threads):
    x, sigmas = picture(2, 3, 140, 50), torch.tensor([0.1, 0.3])
    check(cpu, x, (1,), 2, sigmas, distance="l1")
    threads(1)
    whole = ops.bilateral_filter(x, 1, sigmas)
    threads(3)
    same(ops.bilateral_filter(x[1], 1, sigmas[1]), whole[1])


@pytest.mark.small
def test_slices_of_a_volume_and_strided_views(cpu):
    check(cpu, picture(1, 3, 2, 5, 100)[..., ::2], (1,), (0, 1, 2), distance="l2")


@pytest.mark.small
@pytest.mark.parametrize("distance", ["channel", "l1"])
def test_gradients(cpu, distance):
    backward.check(cpu, laid_out(picture(2, 3, 4, 50), True), None, (2,), 1, distance=distance)


@pytest.mark.small
@pytest.mark.parametrize("scale", [1e-36, 3e38])
def test_extreme_values(cpu, scale):
    x = (2 * picture(1, 3, 4, 50) - 1) * scale
    expected = reference.bilateral_filter(x.double(), 2, 0.7 * scale, distance="l1")
    close(ops.bilateral_filter(x, 2, 0.7 * scale, distance="l1"), expected, 1e-5 * scale)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_pixel_reaches_only_its_own_windows(cpu, bad):
    x = picture(2, 2, 9, 60)
    x[0, 1, 4, 47] = bad
    assert ops.bilateral_filter(x, 2, window="disc").isnan().sum() == 13


@pytest.mark.parametrize("shape", [(20, 50), (20, 50, 3), (3, 20, 50), (2, 20, 50, 3)])
def test_an_array_gives_the_same_whether_or_not_it_is_copied(shape):
    array = (255 * picture(*shape)).byte().numpy()
    result = ops.bilateral_filter(array, 1, 0.2, 2)
    assert result.shape == shape and result.is_contiguous()
    same(result, ops.bilateral_filter(np.flip(array[::-1].copy(), 0), 1, 0.2, 2.0))


def test_an_array_that_is_flipped_along_an_axis_of_size_one():
    grey = (255 * picture(20, 50, 1)).byte().numpy()
    same(ops.bilateral_filter(grey[..., ::-1], 1), ops.bilateral_filter(grey, 1))


@given(
    shape=st.sampled_from(
        [(7, 9), (1, 9), (7, 9, 3), (3, 7, 9), (7, 9, 1), (2, 7, 9, 3), (0, 7, 9)]
    ),
    dtype=st.sampled_from([torch.uint8, torch.uint16, torch.float16, torch.float64]),
    sigma_range=st.sampled_from([None, 0.2, 1]),
    channel_axis=st.sampled_from([None, -1]),
    distance=st.sampled_from(DISTANCES),
    as_array=st.booleans(),
)
def test_a_loaders_call_gives_what_the_general_one_gives(
    shape, dtype, sigma_range, channel_axis, distance, as_array
):
    x = (picture(*shape) * {torch.uint8: 255, torch.uint16: 65535}.get(dtype, 1)).to(dtype)
    options = {"distance": distance, "channel_axis": channel_axis}
    x = x.numpy() if as_array else x
    expected = ops.bilateral_scale_space(x, (1,), 2, sigma_range, **options)[0]
    same(ops.bilateral_filter(x, 2, sigma_range, **options), expected)


def test_a_loaders_call_checks_each_image_and_each_setting():
    x = picture(9, 9).numpy()
    for good, bad in [(x, 255 * x), ((65535 * x).astype("uint16"), (4095 * x).astype("uint16"))]:
        ops.bilateral_filter(good, 1)
        with pytest.raises(ValueError, match="default sigma_range"):
            ops.bilateral_filter(bad, 1)
    with pytest.raises(TypeError, match="radius must be an integer"):
        ops.bilateral_filter(x, 1.0)
    with pytest.raises(TypeError, match="must be floating point or uint8"):
        ops.bilateral_filter(torch.ones(9, 9, dtype=torch.int32), 1)


@pytest.mark.small
def test_every_level_of_uint16_comes_back(device):
    x = torch.arange(65536).view(256, 256).to(torch.uint16)
    same(ops.bilateral_filter(x.to(device), 0).cpu(), x)
    if device.type == "cpu":
        same(ops.bilateral_filter(x, 1, 1e-9), x)
