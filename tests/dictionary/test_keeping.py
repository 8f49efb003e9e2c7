"""Ctrl-C keeps the finished steps, what is frozen stays, and no global state changes."""

import copy
import signal
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from regdeep_native import dictionary as dl
from regdeep_native._utils.interrupts import interruptible

from ..helpers import close, same, seeded, stored
from .test_dictionary import fit
from .test_safety import LABELS, LAYERS, ONCE, X

IMAGES = X.view(-1, 6, 6)
# `Online` is tested below, and the factorisations in test_nmf.py.
STEPPED = {name: LAYERS[name] for name in LAYERS if name not in ("Online", "Multiplicative")} | {
    "Convolutional": lambda **more: dl.Convolutional(4, 3, 2, patches=100, **more)
}


def interrupted(layer, steps):
    """Makes the layer's next fit meet Ctrl-C after this many steps."""

    def learn(samples):
        del layer._learn
        found = layer._learn(samples)
        for _ in range(steps):
            yield next(found)
        raise KeyboardInterrupt

    layer._learn = learn
    return layer


@pytest.mark.parametrize("name", STEPPED)
def test_ctrl_c_keeps_a_layers_finished_rounds(name):
    make = STEPPED[name]
    with pytest.raises(KeyboardInterrupt):
        fit(layer := interrupted(make(iterations=2), 1), IMAGES, LABELS)
    assert len(layer.objective) == 1 and layer(IMAGES).any()
    if name != "LCKSVD":  # whose start depends on the number of rounds
        same(layer.atoms, fit(make(iterations=1), IMAGES, LABELS).atoms)
    if hasattr(layer, "scores"):
        assert (layer.scores(X).argmax(1) == LABELS).float().mean() > 0.8
    before = stored(layer.state_dict())
    with pytest.raises(KeyboardInterrupt):
        fit(interrupted(layer, 0), IMAGES.flip(1), LABELS)
    same(layer.state_dict(), before)


def test_ctrl_c_in_a_stream_keeps_its_batches_and_partial_fit_goes_on():
    def stream():
        yield from X[:40].split(20)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        fit(layer := dl.Online(6, 2), stream())
    assert int(layer.seen) == 40
    same(layer.partial_fit(X[40:]).atoms, fit(dl.Online(6, 2), X.split(20)).atoms)


def test_ctrl_c_keeps_a_networks_finished_layers_and_freezing_them_goes_on():
    def make():
        return dl.preset("ddnn1", 24, iterations=2)

    net, whole = fit(make(), X.flip(1), LABELS), fit(make(), X, LABELS)
    before = stored(net.state_dict())
    interrupted(net.layers[0], 0)
    with pytest.raises(KeyboardInterrupt):
        fit(net, X, LABELS)
    vars(net.layers[0]).pop("_learn")
    same(net.state_dict(), before)

    interrupted(net.layers[1], 1)
    with pytest.raises(KeyboardInterrupt):
        fit(net, X, LABELS)
    (loaded := make()).load_state_dict(stored(net.state_dict()))
    same(loaded.encode(X, 1), whole.encode(X, 1))
    assert loaded.encode(X, 2).any() and loaded.layers[2].atoms.numel() == 0
    with pytest.raises(RuntimeError, match="not fitted above layer 2"):
        loaded(X)
    loaded.layers[0].requires_grad_(False)
    loaded.fit(X, LABELS, progress=False)
    same(loaded.layers[0].atoms, whole.layers[0].atoms)
    assert (loaded.predict(X) == LABELS).float().mean() > 0.9


def test_ctrl_c_keeps_the_finished_steps_of_fine_tuning():
    net = fit(dl.DeepDictionary(LAYERS["MOD"]()), X, LABELS)

    def tuned(batches):
        model, calls = copy.deepcopy(net), iter(range(batches))

        def augment(batch):
            if next(calls, None) is None:
                signal.raise_signal(signal.SIGINT)
            return batch

        with pytest.raises(KeyboardInterrupt):
            model.fine_tune(X, LABELS, 9, augment=augment, generator=seeded(), progress=False)
        return model

    same(tuned(1).state_dict(), net.state_dict())  # the first batch only scales the scores
    early, late = (float((tuned(n).layers[0].atoms - net.layers[0].atoms).norm()) for n in (2, 5))
    assert 1e-3 < early < late


def test_ctrl_c_is_heard_during_a_long_call():
    release = threading.Event()

    def blocked():
        time.sleep(0.05)
        signal.raise_signal(signal.SIGINT)  # as on Windows, it wakes no other thread
        release.wait(30)

    with pytest.raises(KeyboardInterrupt):
        interruptible(2**40, blocked)
    release.set()
    same(interruptible(2**40, torch.mm, X, X.T), X @ X.T)


@pytest.mark.parametrize("frozen", [0, 1, 2])
def test_fine_tuning_leaves_a_frozen_layer(frozen):
    net = fit(dl.DeepDictionary(LAYERS["MOD"](), LAYERS["FDDL"](), dl.Ridge()), X, LABELS)
    before = copy.deepcopy(net)
    net.layers[frozen].requires_grad_(False)
    net.fine_tune(X, LABELS, 2, progress=False)
    same(net.layers[frozen].state_dict(), before.layers[frozen].state_dict())
    for place in {0, 1, 2} - {frozen}:
        assert (net.layers[place].atoms - before.layers[place].atoms).abs().max() > 1e-3


def test_a_frozen_layer_is_not_fitted_again():
    first = fit(LAYERS["Online"]().requires_grad_(False), X)  # there was nothing to keep
    before = stored(first.state_dict())
    net = fit(dl.DeepDictionary(first, LAYERS["LCKSVD"]()), X.flip(0), LABELS.flip(0))
    for call in (
        lambda: fit(first, X),
        lambda: fit(first, [X]),
        lambda: first.partial_fit(X),
        lambda: fit(dl.DeepDictionary(dl.MOD(36, 2), first), X, LABELS),
        lambda: fit(net.requires_grad_(False), X, LABELS),
        lambda: net.fine_tune(X, LABELS),
    ):
        with pytest.raises(ValueError, match="frozen"):
            call()
    same(first.state_dict(), before)
    assert not torch.equal(fit(net.requires_grad_(), X, LABELS).layers[0].atoms, before["atoms"])


def test_a_generator_decides_everything_and_the_global_one_is_left_alone():
    loader = DataLoader(TensorDataset(X, LABELS), 20, shuffle=True)

    def run():
        first = dl.Convolutional(4, 3, 2, patches=100, **ONCE)
        net = fit(dl.preset("ddnn2", 12, first=first, **ONCE), IMAGES, LABELS)
        net.fine_tune(IMAGES, LABELS, 1, dropout=0.1, generator=seeded(), progress=False)
        return [net(IMAGES), *(fit(dl.Online(6, 2), x).atoms for x in (loader, loader.dataset))]

    state, first = torch.get_rng_state(), run()
    same(torch.get_rng_state(), state)
    torch.manual_seed(5)
    same(run(), first)


def test_partial_fit_copies_no_buffer(monkeypatch):
    layer, sizes, clone = dl.Online(7, 2).partial_fit(X), [], torch.Tensor.clone
    monkeypatch.setattr(
        torch.Tensor, "clone", lambda t, **kw: sizes.append(t.shape) or clone(t, **kw)
    )
    gram = layer.gram
    before = clone(gram)
    layer.partial_fit(X)
    assert sizes and (7, 7) not in sizes
    close(gram, before, 0)
