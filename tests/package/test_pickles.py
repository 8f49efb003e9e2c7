"""What a release pickled whole still opens, wherever its classes have moved.

tests/formats/whole-RELEASE.pt is never rewritten. To write one, run
`python -m tests.package.test_pickles RELEASE`, which works with the package that it imports.
"""

import copy
import functools
import sys

import pytest
import torch
from torch import nn

from regdeep_native import dictionary, multiscale, ops, rbm, reference, stagewise

from .test_formats import FOLDER, IMAGES, KINDS, LABELS, ROWS


def trained(name):
    thing, train, _ = KINDS[name]()
    train(thing)
    return thing


def stepped(optimizer):
    weight = optimizer.param_groups[0]["params"][0]
    for row in range(4):
        weight.grad = ROWS[row : row + 2].to(weight.dtype)
        optimizer.step()
    return weight.detach()


def called(model):
    return model(IMAGES[:3])


def features(architecture="input"):
    return multiscale.MultiScaleFeatures(nn.Conv2d(1, 2, 3), architecture, 2).double()


def sized(model):
    called(model.double())
    return model


def weight():
    return [ROWS[:2].clone().requires_grad_()]


def stages():
    return stagewise.Stages(multiscale.cnn("2C-2F", 1, 6).double(), IMAGES, (4, 6), scales=(1, 0))


# Each makes an object, and uses it.
OPTIMIZERS = ["sgd-1", "adamw-1", "adamw-bfloat16-1", "decay-1", "anchor-1", "max-norm-1"]
WHOLE = {
    name: (functools.partial(trained, name), stepped if name in OPTIMIZERS else KINDS[name]()[2])
    for name in KINDS
    if name not in ("stages-1", "ddnn2-1")
} | {
    "twin-sgd": (lambda: reference.SGD(weight(), 0.1, pwd_beta=0.5), stepped),
    "twin-adamw": (lambda: reference.AdamW(weight(), pwd_beta=0.5), stepped),
    "categorical": (lambda: rbm.RBM(18, 2, "categorical").double(), lambda m: m(LABELS[None, :18])),
    "sequential": (lambda: trained("dbn-1").to_sequential(2), called),
    "estimate": (lambda: trained("rbm-1").log_partition(), lambda e: (e.value, e.error)),
    "selection": (
        lambda: rbm.select_filters(ROWS, LABELS, ROWS, LABELS, [2], 3, progress=False),
        lambda s: (s.n_filters, s.aic, called(s.model)),
    ),
    "gradients": (
        lambda: ops.contrastive_divergence(ROWS[:2], ROWS[:3], ROWS[0], ROWS[0, :3]),
        lambda g: g._asdict(),
    ),
    "scale-space": (lambda: multiscale.ScaleSpace(2, 1), called),
    "feature-fusion": (lambda: sized(multiscale.FeatureFusion(features("pooling"), 2)), called),
    "decision-fusion": (lambda: sized(multiscale.DecisionFusion(features(), 2)), called),
    "wrapped": (lambda: multiscale.wrap(multiscale.cnn("2C-2F", 1, 6).double(), scales=2), called),
    "stages": (stages, lambda run: [run.model(s.inputs(IMAGES[:2])).shape for s in run]),
    "stage": (lambda: stages()[0], lambda s: (s.inputs(IMAGES[:2]), s.targets(LABELS))),
    "layer": (dictionary.Layer, lambda layer: layer.raw_input),
}


@pytest.mark.parametrize("file", sorted(FOLDER.glob("whole-*.pt")), ids=lambda path: path.stem)
def test_a_release_s_objects_give_what_they_gave(file, released_centring):
    objects = torch.load(file, weights_only=False)
    assert len(objects) >= 31
    for name, (thing, expected) in objects.items():
        torch.testing.assert_close(WHOLE[name][1](thing), expected, atol=1e-5, rtol=1e-5, msg=name)


if __name__ == "__main__":
    torch.manual_seed(0)
    made = {name: make() for name, (make, _) in WHOLE.items()}
    pairs = {name: (thing, WHOLE[name][1](copy.deepcopy(thing))) for name, thing in made.items()}
    with open(FOLDER / f"whole-{sys.argv[1]}.pt", "xb") as file:
        torch.save(pairs, file)
