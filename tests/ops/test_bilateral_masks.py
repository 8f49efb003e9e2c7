"""The exact filter on data as people hold it, and guided upsampling."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import regdeep_native
from regdeep_native import multiscale, ops, reference

from ..helpers import FLOAT_DTYPES, agrees_with_reference, close, holes, picture, same, seeded


@pytest.mark.small
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(
    ("channels", "guides", "distance", "border"),
    [
        (2, 0, "channel", "reflect"),
        (3, 0, "l1", "constant"),
        (1, 3, "l2", "circular"),
        (9, 4, "l1", "replicate"),
        (2, 1, "channel", "reflect"),
    ],
)
def test_a_mask(device, dtype, channels, guides, distance, border):
    mask = holes(2, 1, 4, 7)
    images = {"x": picture(2, channels, 4, 7).where(mask > 0, torch.nan), "mask": mask}
    if guides:
        images["guide"] = picture(2, guides, 4, 7, seed=1)
        images["guide"][0, 0][mask[0, 0] == 0] = torch.nan
    images["sigma_range"] = 0.2 + torch.rand(2, guides or channels) / 5
    images["sigma_space"] = 1 + torch.rand(2, 2)
    options = {"radius": (1, 2), "distance": distance, "border": border}
    out, grad_x, *_ = agrees_with_reference(device, "bilateral_filter", images, dtype, **options)
    assert out.isfinite().all() and not grad_x.cpu().masked_select(mask == 0).any()


@pytest.mark.once
def test_scales_of_a_masked_volume(device):
    images = {"x": picture(1, 2, 3, 4, 5), "mask": holes(1, 1, 3, 4, 5) > 0}
    agrees_with_reference(
        device, "bilateral_scale_space", images, scales=(2, 0), radius=1, window="disc"
    )


@pytest.mark.once
@pytest.mark.parametrize("border", ["reflect", "constant", "circular"])
def test_a_mask_of_ones_changes_nothing(device, border):
    x = picture(1, 3, 3, 9).to(device)
    masked = ops.bilateral_filter(x, mask=torch.ones_like(x[:, 0]), border=border)
    close(masked, ops.bilateral_filter(x, border=border), 2e-6)


def test_only_a_window_that_is_all_masked_gives_nan(device):
    x, mask = torch.zeros(1, 1, 1, 9), torch.zeros(1, 1, 1, 9)
    x[..., :2], mask[..., :2] = torch.tensor([0.25, 0.75]), 1e-40
    guide = torch.tensor([0.0, 1, 0.4, 0.6, 0, 0, 0, 0, 0]).view(x.shape)
    images = {"x": x, "mask": mask > 0, "guide": guide}
    agrees_with_reference(device, "bilateral_filter", images, radius=3, sigma_range=0.002)
    for sigma in (0.002, 1e-12):
        out = ops.bilateral_filter(
            x.to(device), 3, sigma, guide=guide.to(device), mask=mask.to(device)
        )
        close(out.flatten()[:5], torch.tensor([0.25, 0.75, 0.25, 0.75, 0.75]), 2e-7)
        assert out.flatten()[5:].isnan().all()
    levels = ops.bilateral_filter((x * 255).byte().to(device), 3, mask=mask.to(device))
    assert levels.flatten()[4:6].tolist() == [191, 0]


@pytest.mark.once
@pytest.mark.parametrize(
    ("distance", "guides"), [("channel", 0), ("channel", 1), ("l1", 0), ("l2", 3)]
)
def test_a_range_sigma_for_each_channel(device, distance, guides):
    images = {"x": picture(2, 3, 4, 5), "sigma_range": 0.1 + torch.rand(2, 3) / 3}
    if guides:
        images["guide"] = picture(2, guides, 4, 5, seed=1)
    agrees_with_reference(
        device, "bilateral_scale_space", images, scales=3, radius=1, distance=distance
    )


def test_each_channel_takes_its_own_sigma():
    x, sigmas = picture(3, 9, 9), (0.05, 0.3, float("inf"))
    each = [ops.bilateral_filter(plane[None], 2, s) for plane, s in zip(x, sigmas, strict=True)]
    close(ops.bilateral_filter(x, 2, sigmas), torch.cat(each), 2e-6)
    layer = multiscale.BilateralFilter(2, (0.05, 0.3, 1.0), learnable=True)
    close(layer(x)[:2], torch.cat(each[:2]), 2e-6)
    assert torch.autograd.grad(layer(x).sum(), layer.log_sigma_range)[0].count_nonzero() == 3


@pytest.mark.once
def test_channels_last_and_uint16(device):
    x, mask = picture(2, 3, 6, 7).to(device), holes(2, 1, 6, 7).to(device)
    last = x.permute(0, 2, 3, 1).contiguous()
    out = ops.bilateral_filter(last, 1, channel_axis=-1)
    assert out.is_contiguous()
    same(out, ops.bilateral_filter(x, 1).permute(0, 2, 3, 1))
    layer = multiscale.ScaleSpace(2, 1, channel_axis=2, as_channels=True)
    expected = ops.bilateral_scale_space(x[0], 2, 1, mask=mask[0]).flatten(0, 1).permute(1, 2, 0)
    same(layer(last[0], mask=mask[0, 0]), expected)
    levels = (x * 65535).round()
    out = ops.bilateral_filter(levels.to(torch.uint16), 1, guide=levels.to(torch.uint16))
    assert out.dtype == torch.uint16
    close(out, reference.bilateral_filter(levels.cpu().double() / 65535, 1) * 65535, 0.55)
    out = ops.bilateral_filter(levels.to(torch.uint16), 2, mask=mask)
    expected = reference.bilateral_filter(levels.cpu().double() / 65535, 2, mask=mask.cpu())
    close(out, expected * 65535, 0.55)


def test_a_colour_guide_for_a_depth_map_names_the_distance():
    with pytest.raises(ValueError, match=r"needs distance='l1' or 'l2'.*must have 1 channel\."):
        ops.bilateral_filter(torch.rand(1, 8, 8), guide=torch.rand(3, 8, 8))


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": -torch.ones(4, 4)}, "mask must hold"),
        ({"mask": torch.full((4, 4), torch.nan)}, "mask must hold"),
        ({"mask": torch.ones(4, 5)}, "mask must have the shape"),
        ({"mask": torch.ones(4, 4), "sigma_range": torch.tensor(-1.0)}, "must be positive"),
        ({"sigma_range": (0.1, -0.1)}, "must be positive"),
        ({"sigma_range": (0.1,) * 3}, "one for each of 2 channels"),
    ],
)
@pytest.mark.parametrize("name", ["bilateral_filter", "joint_upsample"])
def test_bad_input(device, name, options, message):
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    x = torch.rand(2, 4, 4).to(device)
    for module in (ops, reference):
        with pytest.raises(ValueError, match=message):
            getattr(module, name)(x, guide=x, radius=1, **options)
            regdeep_native.synchronize()


@pytest.mark.small
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(("coarse", "fine"), [((3, 4), (6, 12)), ((2, 2, 3), (2, 5, 7))])
def test_upsampling(device, dtype, coarse, fine):
    images = {"x": picture(2, 2, *coarse), "guide": picture(2, 3, *fine, seed=1)}
    images |= {"mask": holes(2, 1, *coarse), "sigma_range": 0.2 + torch.rand(2, 3) / 5}
    agrees_with_reference(device, "joint_upsample", images, dtype, radius=1, sigma_space=0.8)


@pytest.mark.small
@pytest.mark.once
@settings(max_examples=settings().max_examples // 2)
@given(
    coarse=st.tuples(st.integers(1, 5), st.integers(1, 9)),
    more=st.tuples(st.integers(0, 5), st.integers(0, 14)),
    channels=st.tuples(st.integers(1, 5), st.integers(1, 4)),
    radius=st.integers(0, 2),
)
def test_upsampling_by_any_factor(device, coarse, more, channels, radius):
    fine = coarse[0] + more[0], coarse[1] + more[1]
    images = {
        "x": picture(1, channels[0], *coarse),
        "guide": picture(1, channels[1], *fine, seed=1),
    }
    agrees_with_reference(device, "joint_upsample", images, radius=radius)


@pytest.mark.parametrize("sigma", [0.02, 1e-4])
def test_upsampling_puts_an_edge_where_the_guide_has_it(sigma):
    edge = (torch.arange(64) > 29).float().expand(1, 24, 64)
    guide = edge + 0.2 * torch.rand(3, 24, 64, generator=seeded())
    close(ops.joint_upsample(edge[:, 4::8, 4::8], guide, sigma), edge, 1e-6)


def test_upsampling_refuses_a_smaller_guide():
    with pytest.raises(ValueError, match="guide must be at least as large as x"):
        ops.joint_upsample(torch.rand(1, 8, 8), torch.rand(3, 16, 7))
