"""A failed call changes nothing, another model's state is refused, and odd data is noticed."""

import copy
import inspect
import warnings

import pytest
import torch
from torch import nn

from regdeep_native import dictionary as dl

from ..helpers import close, same, stored
from .test_dictionary import classes, fit

X, LABELS = classes(60)
ONCE = {"iterations": 1}
LAYERS = {
    "MOD": lambda **more: dl.MOD(6, **{"alpha": 0.05} | ONCE | more),
    "KSVD": lambda **more: dl.KSVD(6, **{"alpha": 0.05} | ONCE | more),
    "Online": lambda **more: dl.Online(6, **{"alpha": 0.05} | more),
    "Multiplicative": lambda **more: dl.Multiplicative(6, **ONCE | more),
    "Logistic": lambda **more: dl.Logistic(6, **ONCE | more),
    "FDDL": lambda **more: dl.FDDL(6, final=True, **ONCE | more),
    "ClassShared": lambda **more: dl.ClassShared(6, **ONCE | more),
    "LowRankShared": lambda **more: dl.LowRankShared(6, **ONCE | more),
    "LCKSVD": lambda **more: dl.LCKSVD(6, **{"alpha": 0.05} | ONCE | more),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@each_layer
def test_init_is_where_a_layer_starts(make):
    first = torch.rand(6, 36)
    found = [
        make(init=given).fit(X, LABELS, progress=False).atoms
        for given in (first, 2 * first.numpy())
    ]
    close(*found, 1e-4)  # under different random draws
    with pytest.raises(ValueError, match=r"init must have shape \(6, 36\)"):
        fit(make(init=first[:, 1:]), X, LABELS)
    with pytest.raises(ValueError, match="init must be finite"):
        make(init=first / 0)


@each_layer
def test_a_layers_attributes_rebuild_it(make):
    for layer in (make(), dl.MOD(6, 2), dl.Convolutional(), dl.ConvSparseCoding(1, 2, 3, 0.1)):
        arguments = {
            name: getattr(layer, name) for name in inspect.signature(type(layer)).parameters
        }
        assert repr(type(layer)(**arguments)) == repr(layer)


@each_layer
def test_an_alpha_that_leaves_no_codes_gives_a_warning(make):
    with pytest.warns(UserWarning, match="gives no code to 100%.*Lower alpha"):
        fit(make(alpha=0.1), X / 255, LABELS)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit(make(alpha=0.1), X, LABELS)


def test_a_network_notices_a_layer_without_codes():
    first = dl.Convolutional(4, 3, 2, alpha=50, patches=100, **ONCE)
    with pytest.warns(UserWarning) as caught:
        fit(dl.DeepDictionary(first), X.view(-1, 6, 6), LABELS)
    assert any("Layer 1 gives no code to 60 of 60" in str(w.message) for w in caught)


@pytest.mark.parametrize("name", ["FDDL", "ClassShared", "LowRankShared", "LCKSVD"])
def test_classes_without_samples_get_no_atoms_and_are_never_predicted(name):
    sparse = torch.tensor([1, 5, 9])[LABELS]  # more class numbers than atoms
    layer = fit(LAYERS[name](), X, sparse)
    close(layer.atoms, fit(LAYERS[name](), X, LABELS).atoms, 1e-4)
    if name != "LCKSVD":
        assert layer.owners.tolist() == [1, 1, 5, 5, 9, 9]
    if hasattr(layer, "scores"):
        assert set(layer.scores(torch.cat([X, -X, 0 * X])).argmax(1).tolist()) == {1, 5, 9}


def test_the_residual_classifier_of_fddl():
    net = fit(dl.DeepDictionary(layer := dl.FDDL(9, final=True, mean_weight=0.3)), X, LABELS)
    z = layer.encode(X)
    for c in range(3):
        own, mean = layer.owners == c, z[c == LABELS].mean(0)
        cost = (X - z[:, own] @ layer.atoms[own]).square().sum(1) + 0.3 * (z - mean).square().sum(1)
        close(net(X)[:, c], -cost, 1e-5)
    assert (net.predict(X) == LABELS).float().mean() > 0.95
    assert len(net.layers) == 1 and len(dl.DeepDictionary(dl.FDDL(9)).layers) == 2


class Failing(dl.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("fits", torch.zeros(()))

    def fit(self, x, labels=None, **options):
        self.fits += 1
        self.width = x.shape[1] * int(self.fits)
        if self.fits > 1:
            raise KeyboardInterrupt
        return self

    def encode(self, x):
        return x


def test_a_refit_that_fails_keeps_the_network():
    net = fit(dl.DeepDictionary(first := LAYERS["MOD"](), Failing()), X, LABELS)
    before, scores = stored(net.state_dict()), net(X)
    with pytest.raises(KeyboardInterrupt):
        fit(net, X[:, 1:], LABELS)
    same(net.state_dict(), before)
    same(net(X), scores)
    assert net.layers[0] is first and net.layers[1].width == 6


OTHERS = {
    "size": (lambda: dl.preset("ddnn2", 48, **ONCE), r"atoms has shape \(48, 36\)"),
    "depth": (lambda: dl.preset("ddnn2", 24, depth=2, **ONCE), "has 2 layers"),
    "ddnn1": (lambda: dl.preset("ddnn1", 24, **ONCE), "it is of MOD|layer without owners"),
    "ddnn3": (lambda: dl.preset("ddnn3", 24, **ONCE), "it is of FDDL|0 shared atoms"),
    "shared": (lambda: dl.preset("ddnn2", 24, shared=3, **ONCE), "3 shared atoms"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_models_state_is_refused(name):
    net, (make, message) = fit(dl.preset("ddnn2", 24, **ONCE), X, LABELS), OTHERS[name]
    before, state = stored(net.state_dict()), fit(other := make(), X, LABELS).state_dict()
    older = {key: value for key, value in state.items() if not key.endswith("kind")}
    for saved in (state, older):
        with pytest.raises(RuntimeError, match=message):
            net.load_state_dict(saved)
        with pytest.raises(RuntimeError, match=message):
            nn.Sequential(net).load_state_dict({f"0.{key}": value for key, value in saved.items()})
        same(net.state_dict(), before)
    with pytest.raises(RuntimeError, match="arguments that it had when it was saved"):
        other.load_state_dict({key: value for key, value in before.items() if "kind" not in key})


def test_other_settings_and_a_damaged_state_are_refused():
    net = fit(dl.preset("ddnn1", 24, **ONCE), X, LABELS)
    before, state = (
        copy.deepcopy(net),
        fit(dl.preset("ddnn1", 24, **ONCE), X.flip(1), LABELS).state_dict(),
    )
    with pytest.raises(RuntimeError, match="activation='tanh'"):
        dl.preset("ddnn1", 24, activation="identity").load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"of LCKSVD\(variant=1\)"):
        dl.LCKSVD(6, alpha=0.1).load_state_dict(net.layers[2].state_dict())
    with pytest.raises(RuntimeError, match="classifier has shape"):
        net.load_state_dict(state | {"layers.2.classifier": torch.ones(5, 3)})
    del state["layers.2.classifier"]
    with pytest.raises(RuntimeError, match="Missing key"):
        net.load_state_dict(state)
    same(net.state_dict(), before.state_dict())
