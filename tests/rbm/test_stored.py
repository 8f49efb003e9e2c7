"""Gaussian models of format 2, whose units had no mean and no variance, give what they gave."""

import pytest
import torch

import regdeep_native
from regdeep_native import rbm

from ..helpers import ROOT, close
from .test_training import PLAIN_CD

FOLDER = ROOT / "tests" / "formats"
X = (torch.arange(24 * 12).double() * 0.7).square().sin().view(24, 1, 3, 4)


def used_stack():
    """A stack whose mean and variance a load has to replace."""
    layers = rbm.ConvRBM((1, 3, 4), 2, 2, "gaussian"), rbm.RBM(12, 5, "gaussian")
    stack = rbm.DBN(*layers, rbm.EigenRBM(torch.randn(2, 5), 3, "gaussian"))
    return stack.double().fit(5 * X, 1, progress=False)


@pytest.mark.parametrize("form", ["whole", "state_dict", "saved"])
def test_a_stack_of_gaussian_layers(form, released_centring):
    stored = torch.load(FOLDER / "gaussian-dbn-2.pt", weights_only=False)
    stack, expected = stored["whole"], stored["expected"]
    if form == "state_dict":
        (stack := used_stack()).load_state_dict(stored["state_dict"])
    elif form == "saved":
        stack = regdeep_native.load(FOLDER / "gaussian-dbn-2-saved.pt")
    close(stack(X), expected["features"], 1e-12)
    close(stack.layers[1].log_likelihood(X), expected["likelihood"], 1e-12)
    close(stack.layers[1].predict(X, X > -0.5), expected["prediction"], 1e-12)
    options = PLAIN_CD | {"persistent": True, "center": True, "momentum": 0.5, "progress": False}
    close(stack.fit(X, 1, 8, 0.01, **options)(X), expected["trained"], 1e-10)


def test_its_feed_forward_form(tmp_path):
    stored = torch.load(FOLDER / "gaussian-dbn-2.pt", weights_only=False)
    old, new = stored["sequential"], used_stack().to_sequential()
    regdeep_native.save(new, tmp_path / "new.pt")
    close(regdeep_native.load(tmp_path / "new.pt")(X), new(X), 0)
    new.load_state_dict(old.state_dict())
    regdeep_native.save(old, tmp_path / "old.pt")
    for network in (old, new, regdeep_native.load(tmp_path / "old.pt")):
        close(network(X), stored["expected"]["features"], 1e-12)
