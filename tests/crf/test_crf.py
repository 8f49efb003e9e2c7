"""The dense CRF and its loss, against their twins and their definitions."""

import numpy as np
import pytest
import torch

from regdeep_native import crf, ops, reference

from ..helpers import FLOAT_DTYPES, agrees_with_twin, close, picture, same, seeded, stored


def scene(classes=3, size=(24, 32)):
    """An image of two regions, its labels, and logits that are right at seven pixels in ten."""
    image = picture(1, 3, *size) / 3
    labels = (torch.arange(size[1]) >= size[1] // 2).long().expand(1, *size)
    logits = torch.randn(1, classes, *size, generator=seeded())
    return image, labels, logits + 1.2 * torch.eye(classes)[labels].permute(0, 3, 1, 2)


@pytest.mark.small
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("shape", [(2, 9, 3, 11), (1, 2, 2, 3, 4)])
def test_the_field_and_all_its_gradients(device, dtype, shape):
    tensors = {
        "logits": torch.randn(shape),
        "image": picture(shape[0], 2, *shape[2:]),
        "sigma_space": 3 + torch.rand(shape[0]),
        "sigma_range": torch.tensor([[0.2, 0.3]]),
        "weight": torch.tensor(2.0),
        "smooth_sigma": 1 + torch.rand(1, len(shape) - 2),
        "smooth_weight": torch.tensor(float(shape[0] - 1)),  # also 0
    }
    agrees_with_twin(device, "dense_crf", tensors, dtype, iterations=2)


@pytest.mark.once
@pytest.mark.parametrize("options", [{"iterations": 0}, {"iterations": 1, "weight": 0}])
def test_the_field_with_parts_left_out(device, options):
    image, _, logits = scene(size=(3, 4))
    agrees_with_twin(
        device, "dense_crf", {"logits": logits, "image": (image * 255).byte()}, **options
    )


def test_gradcheck():
    image, _, logits = scene(size=(3, 4))
    inputs = logits, image, *map(torch.tensor, (4.0, 0.1, 2.0, 1.5, 1.0))
    inputs = [t.double().requires_grad_() for t in inputs]
    assert torch.autograd.gradcheck(
        lambda u, i, *rest: ops.dense_crf(u, i, 2, *rest), inputs, fast_mode=True
    )
    assert torch.autograd.gradcheck(lambda s: ops.crf_loss(s, image), inputs[:1])


def test_it_mends_noisy_labels_and_keeps_forbidden_classes_out():
    image, labels, logits = scene()
    assert (logits.argmax(1) == labels).float().mean() < 0.75
    logits[:, 2] = -torch.inf
    out = crf.DenseCRF()(logits.requires_grad_(), image)
    assert (out.argmax(1) == labels).all() and (out[:, 2] == -torch.inf).all()
    assert torch.autograd.grad(out.softmax(1)[:, 0].sum(), logits)[0].isfinite().all()
    same(crf.DenseCRF()(logits[0].detach().numpy(), image[0].numpy()), out[0].detach())


def test_the_marginals_are_pydensecrfs():
    peer = pytest.importorskip("pydensecrf.densecrf")
    image, _, logits = scene(5)
    image, field = (image * 255).byte(), peer.DenseCRF2D(32, 24, 5)
    field.setUnaryEnergy(-logits[0].flatten(1).numpy())
    field.addPairwiseGaussian(3, 1)
    field.addPairwiseBilateral(20, 13, image[0].permute(1, 2, 0).contiguous().numpy(), 2)
    ours = crf.DenseCRF(5, 20.0, weight=2.0, smooth_weight=1.0)(logits, image).softmax(1)
    close(ours[0].flatten(1), torch.from_numpy(np.asarray(field.inference(5))), 0.01)


def test_training_learns_every_setting():
    image, labels, logits = scene()
    layer = crf.DenseCRF(2, 5.0, (0.5, 0.5, 0.5), 0.3, 1.0, 0.3, learnable=True)
    close(layer(logits, image), crf.DenseCRF(2, 5.0, 0.5, 0.3, 1.0, 0.3)(logits, image), 1e-5)
    before, losses = stored(layer.state_dict()), []
    optimizer = torch.optim.Adam(layer.parameters(), 0.3)
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(layer(logits, image), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3
    assert all((p != before[name]).all() for name, p in layer.named_parameters())
    again = crf.DenseCRF(2, sigma_range=(1, 1, 1), learnable=True)
    again.load_state_dict(stored(layer.state_dict()))
    same(again(logits, image), layer(logits, image))


@pytest.mark.small
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("all_gradients", [False, True])
def test_the_loss_and_its_gradients(device, dtype, all_gradients):
    mask, image = torch.rand(2, 1, 4, 9).clamp(min=0.3) - 0.3, picture(2, 3, 4, 9)
    shares = torch.randn(2, 4, 4, 9).softmax(1).where(mask > 0, torch.nan)
    tensors = {"probabilities": shares, "image": (image * 255).byte(), "mask": mask > 0}
    if all_gradients:
        image = image.where(mask > 0, torch.nan)
        tensors |= {"image": image, "mask": mask, "sigma_space": torch.tensor(5.0)}
    agrees_with_twin(device, "crf_loss", tensors, dtype, sigma_range=0.3)


def test_the_loss_is_the_relaxed_potts_energy():
    image, labels, logits = scene()
    places = torch.cartesian_prod(torch.arange(24), torch.arange(32))
    features = torch.cat([places / 8, image[0].flatten(1).T / 0.06], 1)
    weights, shares = torch.exp(-(torch.cdist(features, features) ** 2) / 2), logits.softmax(1)
    energy = (shares[0].flatten(1) @ weights * (1 - shares[0].flatten(1))).sum()
    total = crf.CRFLoss(0.06, 8.0, reduction="sum")(shares, image)
    assert 0.6 < total / energy < 1.05
    close(crf.CRFLoss(0.06, 8.0)(shares, image), total / (24 * 32), 1e-4)
    assert crf.CRFLoss()(torch.eye(3)[labels].permute(0, 3, 1, 2), image) < 1e-3
    assert crf.CRFLoss()(shares, image, torch.zeros(1, 24, 32)) == 0


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": torch.rand(1, 4, 5, 3)}, "image must match logits"),
        ({"image": torch.full((1, 3, 4, 5), torch.nan)}, "image must be finite"),
        ({"logits": torch.rand(1, 1, 4, 5)}, "a channel for each class, got one"),
        ({"logits": torch.ones(1, 2, 4, 5, dtype=torch.uint8)}, "logits must be floating point"),
        ({"iterations": -1}, "iterations must be at least 0"),
        ({"iterations": 1001}, "iterations must be at most 1,000"),
        ({"smooth_sigma": 0}, "smooth_sigma must be positive"),
        ({"weight": torch.inf}, "weight and smooth_weight must be finite"),
    ],
)
def test_bad_input(device, options, message):
    options = {"logits": torch.rand(1, 2, 4, 5), "image": torch.rand(1, 3, 4, 5), **options}
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    for module in (ops, reference):
        with pytest.raises((ValueError, TypeError), match=message):
            module.dense_crf(**options)


def test_bad_settings_are_refused_at_once():
    with pytest.raises(ValueError, match="sigma_space must be positive"):
        crf.DenseCRF(sigma_space=(3, 0))
    with pytest.raises(ValueError, match="reduction must be one of"):
        crf.CRFLoss(reduction="none")
    with pytest.warns(UserWarning, match="13 / 255"):
        crf.DenseCRF(sigma_range=13)(torch.rand(2, 4, 4), torch.zeros(3, 4, 4, dtype=torch.uint8))
