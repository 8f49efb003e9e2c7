"""What a release stored still opens, and gives what it gave then.

A file in tests/formats is never rewritten. For a new kind or format, add an entry here and run
`python -m tests.package.test_formats`, which writes the missing files.
"""

import copy
import functools
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from regdeep_native import dictionary, multiscale, optim, rbm, stagewise

from ..helpers import close, same

pytest.importorskip("sklearn")

from sklearn import datasets

from regdeep_native import estimators

FOLDER = Path(__file__).parents[1] / "formats"
IMAGES = (torch.arange(24 * 36).double() * 0.7).square().sin().abs().view(24, 1, 6, 6)
ROWS, LABELS = IMAGES.flatten(1), torch.arange(24) % 2


def optimizer(make, dtype=torch.float64):
    weight = ROWS[:2].to(dtype, copy=True).requires_grad_()

    def steps(o):
        weight.data.copy_(ROWS[:2])
        for row in range(4):
            weight.grad = ROWS[row : row + 2].to(dtype)
            o.step()
        return weight.detach().clone()

    return make([weight]), steps, steps


def rbm_case(model, x=ROWS):
    def fit(m):
        options = {"persistent": True, "momentum": 0.5, "center": True, "progress": False}
        return m.fit(x, 1, 8, 0.05, average=False, **options)(x[:2])

    return model.double(), fit, fit


def network(*layers, x=ROWS):
    net = dictionary.DeepDictionary(*layers)
    return net, lambda n: n.fit(x, LABELS, progress=False), lambda n: n(x[:4])


def module(model, train=lambda m: nn.init.uniform_(next(m.parameters()), 0.1, 0.5), x=IMAGES):
    return model.double(), train, lambda m: m(x[:1])


def stages():
    run = stagewise.Stages(multiscale.cnn("2C-2F", 1, 6).double(), IMAGES, sizes=(4, 6))
    optimizer = functools.cache(lambda: optim.SGD(run.model.parameters(), 0.1, 0.9))

    def epoch(run):
        stage, sgd = next(iter(run)), optimizer()
        next(stage.epochs(3, sgd))
        sgd.zero_grad()
        run.model(stage.inputs(IMAGES)).square().mean().backward()
        sgd.step()
        return run.model(stage.inputs(IMAGES[:4]))

    return run, epoch, epoch


# Each gives a new object, a function that trains it, and one that uses it or trains it further.
KINDS = {
    "sgd-1": lambda: optimizer(lambda p: optim.SGD(p, 0.1, 0.9, pwd_beta=0.5, pwd_period=3)),
    "adamw-1": lambda: optimizer(lambda p: optim.AdamW(p, pwd_beta=0.5, pwd_period=3)),
    "adamw-bfloat16-1": lambda: optimizer(lambda p: optim.AdamW(p, 0.1), torch.bfloat16),
    "decay-1": lambda: optimizer(lambda p: optim.PeriodicDecay(torch.optim.Adam(p), 0.5, 3)),
    "anchor-1": lambda: optimizer(lambda p: optim.AnchoredDecay(optim.SGD(p, 0.1), 0.5, 3)),
    "max-norm-1": lambda: optimizer(lambda p: optim.PeriodicMaxNorm(optim.SGD(p, 0.1), 1.0, 3)),
    "stages-1": stages,
    "rbm-1": lambda: rbm_case(rbm.RBM(36, 3)),
    "eigen-rbm-1": lambda: rbm_case(rbm.EigenRBM(ROWS[:4] / 4, 3)),
    "conv-rbm-1": lambda: rbm_case(rbm.ConvRBM((1, 6, 6), 2, 3), IMAGES),
    "rbm-2": lambda: rbm_case(rbm.RBM(36, 3)),
    "dbn-1": lambda: rbm_case(
        rbm.DBN(rbm.ConvEigenRBM((1, 6, 6), 2, IMAGES[:2] / 4), rbm.RBM(2, 2))
    ),
    "filter-1": lambda: module(multiscale.BilateralFilter(1, learnable=True)),
    "scales-1": lambda: module(multiscale.MultiScaleFeatures(nn.Conv2d(1, 1, 3), "uniform", 2)),
    "k-means-1": lambda: module(multiscale.KMeansFeatures(2, 1, 3), lambda m: m.fit(IMAGES, 200)),
    "ddnn1-1": lambda: network(*dictionary.preset("ddnn1", 8).layers),
    "ddnn2-1": lambda: network(*dictionary.preset("ddnn2", 8).layers),
    "ddnn2-2": lambda: network(*dictionary.preset("ddnn2", 8).layers),
    "ddnn3-1": lambda: network(*dictionary.preset("ddnn3", 8).layers),
    "layers-1": lambda: network(
        dictionary.Convolutional(3, 3, 2, patches=200),
        dictionary.Multiplicative(6, iterations=5),
        dictionary.KSVD(5, 2),
        dictionary.ClassShared(5),
        dictionary.Logistic(4),
        dictionary.Ridge(),
        x=IMAGES,
    ),
}
ESTIMATORS = {
    "bernoulli-rbm-1": (estimators.BernoulliRBM(3, n_iter=1), "transform"),
    "eigen-rbm-1": (estimators.EigenRBM(3, n_filters=2, n_iter=1), "transform"),
    "classifier-1": (estimators.DeepDictionaryClassifier(), "decision_function"),
}


# These hold a `LowRankShared` of format 1, whose solver took another path to the same tolerance.
OTHER_SOLVER = {"ddnn2-1": 2e-3, "classifier-1": 2e-3}


@pytest.mark.parametrize("name", [name for name in KINDS if name != "adamw-bfloat16-1"])
def test_a_stored_state_dict(name, released_centring):
    state, expected = torch.load(FOLDER / f"{name}.pt", weights_only=True)
    thing, _, use = KINDS[name]()
    thing.load_state_dict(state)
    torch.testing.assert_close(use(thing), expected, atol=OTHER_SOLVER.get(name, 1e-5), rtol=1e-5)


def test_a_stored_optimizer_with_rounding_residuals():
    """`use` overwrites the weights. The release then added residuals that no longer fitted them."""
    state, released = torch.load(FOLDER / "adamw-bfloat16-1.pt", weights_only=True)
    moments, start = copy.deepcopy(state["state"][0]), ROWS[:2].bfloat16()
    residual = moments.pop("residual")
    fits = (start + residual).bfloat16() == start
    # Without those residuals, the steps are torch's own in float32.
    weight = (start + residual * fits).requires_grad_()
    plain = torch.optim.AdamW([weight], 0.1)
    plain.state[weight] = moments | {"step": moments["step"].float()}
    for row in range(4):
        weight.grad = ROWS[row : row + 2].bfloat16().float()
        plain.step()

    thing, _, use = KINDS["adamw-bfloat16-1"]()
    thing.load_state_dict(state)
    assert 48 < fits.sum() < fits.numel()
    same(result := use(thing), weight.detach().bfloat16())
    same(result[fits], released[fits])


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_pickled_estimator(name):
    model, expected = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    found = getattr(model, ESTIMATORS[name][1])(ROWS[:4].numpy())
    torch.testing.assert_close(found, expected, atol=OTHER_SOLVER.get(name, 1e-7), rtol=1e-7)


def test_format_1_of_the_group_lasso_keeps_its_predictions():
    """The file has a network for the digits, and the scores that format 1's own solver gave."""
    state, expected = torch.load(FOLDER / "ddnn2-digits-1.pt", weights_only=True)
    assert state["layers.0.format"] == state["layers.1.format"] == 1
    (net := dictionary.preset("ddnn2", 80)).load_state_dict(state)
    found = net(datasets.load_digits().data[1000:1500])
    same(found.argmax(1), expected.argmax(1))
    close(found, expected, 0.03)  # the release's own two solvers differed by 0.023
    assert net.state_dict()["layers.0.format"] == 2


@pytest.mark.parametrize("name", KINDS)
def test_a_later_format_is_refused(name):
    def raise_versions(value):
        found = 0
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if str(key).endswith("format"):
                value[key], found = value[key] + 100, found + 1
            elif isinstance(value[key], (dict, list)):
                found += raise_versions(value[key])
        return found

    state = torch.load(FOLDER / f"{name}.pt", weights_only=True)[0]
    assert raise_versions(state)
    with pytest.raises(ValueError, match="pgrade regdeep_native"):
        KINDS[name]()[0].load_state_dict(state)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, make in KINDS.items():
        if not (path := FOLDER / f"{name}.pt").exists():
            thing, train, use = make()
            train(thing)
            state = copy.deepcopy(thing.state_dict())
            torch.save((state, use(thing).detach()), path)
    for name, (model, method) in ESTIMATORS.items():
        if not (path := FOLDER / f"{name}.pickle").exists():
            model.fit(ROWS.numpy(), LABELS.numpy())
            path.write_bytes(pickle.dumps((model, getattr(model, method)(ROWS[:4].numpy())), 4))
