"""The modules on images of other scales and layouts, with a default device, and under capture."""

import sys

import pytest
import torch
from torch import nn

from regdeep_native import multiscale, ops, stagewise

from ..emulator.device import capturing
from ..helpers import ROOT, close, picture, same

X = picture(2, 3, 16, 16)
BYTES = (255 * X).round().byte()


def scales_of(scales=2, **options):
    return multiscale.MultiScaleFeatures(nn.Identity(), "input", scales, **options)


@pytest.mark.parametrize("kind", [multiscale.BilateralFilter, multiscale.ScaleSpace])
def test_a_learnable_filter_on_uint8_keeps_its_gradient(kind):
    layer = kind(learnable=True)
    found, expected = layer(BYTES), 255 * layer(BYTES / 255)
    close(found, expected, 1e-3)
    gradients = [
        torch.autograd.grad(y.square().mean(), layer.log_sigma_range) for y in (found, expected)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=0)
    with torch.no_grad():
        same(layer(BYTES), found.detach())


@pytest.mark.parametrize("learnable", [False, True])
def test_the_default_sigma_refuses_another_scale_and_a_given_one_is_obeyed(learnable):
    with pytest.raises(ValueError, match="sigma_range"):
        multiscale.BilateralFilter(learnable=learnable)(255 * X)
    for sigma in (0.1, 25.5):
        found = multiscale.BilateralFilter(4, sigma, learnable=learnable)(255 * X)
        close(found, ops.bilateral_filter(255 * X, 4, sigma), 1e-3)
    close(scales_of(multiscale.ScaleSpace(2, 4, 25.5))(255 * X), 255 * scales_of()(X), 1e-3)


@pytest.mark.parametrize("options", [{}, {"mean": 0.5, "std": 0.5}])
def test_integers_that_do_not_suit_the_sigma_are_refused(options):
    twelve_bits, net = (4095 * X).to(torch.uint16), multiscale.cnn("2C-2F", 3, 16)
    for call in (
        lambda: scales_of(**options)(twelve_bits),
        lambda: scales_of(multiscale.ScaleSpace(2, 4, 25), **options)(BYTES),
        lambda: stagewise.Stages(net, X, scales=[1], **options)[0].inputs(twelve_bits),
    ):
        with pytest.raises(ValueError, match="sigma_range"):
            call()


def test_a_scale_space_with_the_default_sigma_needs_the_mean_too():
    with pytest.raises(ValueError, match="mean and std"):
        scales_of(multiscale.ScaleSpace(2, radius=1))(4 * X - 2)


def test_activations_are_not_refused():
    wide, narrow = torch.randn(2, 8, 16, 16), nn.BatchNorm2d(3)(X)
    for x in (wide, narrow):
        same(scales_of()(x), scales_of(multiscale.ScaleSpace(2, 4, 0.1))(x))


def test_colours_last_and_grey_images():
    last = BYTES.permute(0, 2, 3, 1).numpy().copy()
    close(scales_of(mean=(0.4, 0.5, 0.6))(last), scales_of(mean=(0.4, 0.5, 0.6))(BYTES), 1e-6)
    joined = multiscale.ScaleSpace(2, as_channels=True)
    same(joined(last), joined(BYTES).permute(0, 2, 3, 1))
    same(joined(X[0, 0]), joined(X[0, :1]))


MODULES = {
    "filter": lambda: multiscale.BilateralFilter(1, (0.1, 0.2, 0.3), learnable=True),
    "scale space": lambda: multiscale.ScaleSpace(2, 1, as_channels=True),
    "k-means": lambda: multiscale.KMeansFeatures(2, patch=3).fit(X, 100, 1),
    "wrap": lambda: multiscale.wrap(multiscale.cnn("2C-2F", 3, 16), scales=2),
    "fusion": lambda: multiscale.DecisionFusion(
        multiscale.MultiScaleFeatures(nn.Conv2d(3, 1, 3), "pooling", 2, mean=(0.1, 0.2, 0.3)), 2
    ),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_built_on_the_default_device_and_captured(device, name):
    x = X.to(device)
    with device:
        module = MODULES[name]()
        expected = module(x)
    with capturing():
        found = module(x)
    assert found.is_cuda
    close(found, expected, 0)
    close(found, module.cpu()(X), 1e-3)


@pytest.mark.cuda
def test_stages_on_the_default_device_and_captured(device):
    pytest.importorskip("sklearn")
    labels = torch.tensor([1, 0])

    def run(model, x, labels):
        torch.manual_seed(0)
        options = {"scales": [1], "softness": [0.2], "fractions": [0.5], "std": (1, 2, 3)}
        stage = next(iter(stagewise.Stages(model, x, [8], **options)))
        logits = model(stage.inputs(x))
        return stage, [
            logits,
            stage.targets(labels, logits),
            stage.subset(x),
            stagewise.agreement([logits], labels, 0).nan_to_num(),
            logits.new_tensor([*stagewise.hsic_by_layer(model, stage.inputs(x), labels).values()]),
            multiscale.fit_svm(x, labels, 1).weight,
        ]

    model = multiscale.cnn("2C-2F", 3, 16)
    expected = run(model, X, labels)[1]
    model, x, labels = model.to(device), X.to(device), labels.to(device)
    with device:
        stage, found = run(model, x, labels)
    with capturing():
        logits = model(stage.inputs(x))
        captured = [logits, stage.targets(labels, logits)]
    for ours, theirs in zip(found + captured, expected + expected[:2], strict=True):
        close(ours, theirs, 1e-4)


def test_what_release_0_1_pickled_keeps_its_results():
    old = torch.load(ROOT / "tests/formats/stages-and-scales-0.1.pt", weights_only=False)
    x, run = 4 * old["x"] - 2, old["stages"]
    close(old["wrapped"](x), old["votes"], 1e-6)
    close(run[0].inputs(x.mT), old["inputs"], 1e-6)
    assert [stage.index for stage in run] == [0, 1]
    # It is drawn again, and each system's torch rounds a uniform draw in its own way.
    atol = 0 if sys.platform == "linux" else 1e-7
    torch.testing.assert_close(
        run.model.classifier.state_dict(), old["last head"], atol=atol, rtol=0
    )


def test_wrap_reads_a_softmax_as_probabilities():
    model = multiscale.cnn("4C-3F", image_size=16).eval()
    model.classifier.fc1.weight.data *= 30
    with_softmax = nn.Sequential(model, nn.Softmax(1))
    close(multiscale.wrap(with_softmax, scales=2)(X), multiscale.wrap(model, scales=2)(X), 1e-4)


def test_a_single_logit_is_not_voted_into_a_constant():
    with pytest.raises(ValueError, match="two or more classes"):
        multiscale.wrap(multiscale.cnn("4C-1F", image_size=16), scales=2)(X)
    with pytest.raises(ValueError, match="two or more classes"):
        multiscale.fuse_decisions(torch.randn(3, 5, 1))


def test_a_mean_in_grey_levels_suits_uint8():
    mean, std = torch.tensor([123.7, 116.3, 103.5]), torch.tensor([58.4, 57.1, 57.4])
    expected = scales_of(mean=mean / 255, std=std / 255)(BYTES)
    close(scales_of(mean=mean, std=std)(BYTES), expected, 1e-5)
    close(scales_of(1, mean=mean)(BYTES), (BYTES - mean[:, None, None]).flatten(1), 1e-4)
