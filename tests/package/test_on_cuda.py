"""The methods and models give on the CUDA path what they give on the CPU, with TF32 on or off."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from regdeep_native import dictionary, multiscale, ops, optim, rbm, stagewise
from regdeep_native._kernels import _sampler

from ..helpers import close, picture, same, seeded, stored
from ..rbm.models import KINDS, data_for, make

pytestmark = pytest.mark.cuda
QUIET = {"progress": False}
IMAGES, LABELS = picture(12, 1, 6, 6).double(), torch.arange(12) % 2


def agree(device, run, *inputs, atol=1e-8):
    """`run` takes copies of `inputs` on a device, and returns tensors on that device."""
    results = []
    for place in ("cpu", device):
        torch.manual_seed(0)
        results.append(run(*(copy.deepcopy(value).to(place) for value in inputs)))
    assert all(result.is_cuda for result in results[1])
    torch.testing.assert_close(*results, atol=atol, rtol=atol, check_device=False)


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("kind", KINDS)
def test_an_rbm(device, kind):
    def run(model, v):
        g, known = {"generator": seeded()}, torch.arange(v.shape[1], device=v.device) < 3
        known = known if model.visible != "categorical" else known[::3]
        model.init_bias(v).fit(v, 2, 4, sample_weight=v[:, 0] + 1, **g, **QUIET)
        model.fit(v.cpu().numpy(), 1, 4, momentum=0.5, center=True, persistent=True, **g, **QUIET)
        model.fit(DataLoader(v.cpu(), 5), 1, temperatures=2, **g, **QUIET)
        model.fill_grad(v, 2, sparsity_target=0.1, **g)
        log_z = model.log_partition("reverse", data=v.cpu(), chains=2, steps=3, **g, **QUIET)
        results = [model(v.cpu().numpy()), model.log_likelihood(v), v.new_tensor(log_z)]
        results += [model.sample(3, 2, **g), model.inpaint(v, known, 2, mean=True, **g)]
        if model.visible != "gaussian":
            results.append(model.pseudo_likelihood(v, 2, **g))
        resumed = KINDS[kind]().to(v)
        resumed.load_state_dict(stored(model.state_dict()))
        return [*results, resumed.state.history, *(p.grad for p in model.parameters())]

    agree(device, run, make(kind), data_for(make(kind), 9))


def test_a_stack_and_the_choice_of_filters(device):
    def run(stack, x, labels):
        stack.fit(x, 1, 4, generator=seeded(), **QUIET)
        chosen = rbm.select_filters(x, labels, x, labels, [2], 3, epochs=0, **QUIET)
        samples = stack.sample(2, 2, generator=seeded())
        return [stack.to_sequential()(x), samples, chosen.model.filters]

    agree(device, run, rbm.DBN(36, 4, 3).double(), IMAGES, LABELS, atol=1e-6)


LAYERS = {
    "MOD": lambda: dictionary.MOD(4, alpha=0.05, iterations=3),
    "KSVD": lambda: dictionary.KSVD(4, 2, iterations=3),
    "Multiplicative": lambda: dictionary.Multiplicative(3, iterations=2),
    "FDDL": lambda: dictionary.FDDL(4, iterations=3),
    "ClassShared": lambda: dictionary.ClassShared(5, shared=1, iterations=1),
    "LowRankShared": lambda: dictionary.LowRankShared(5, shared=1, iterations=1),
    "Logistic": lambda: dictionary.Logistic(4, iterations=2),
    "LCKSVD": lambda: dictionary.LCKSVD(4, 2, iterations=1),
    "Convolutional": lambda: dictionary.Convolutional(3, 3, 2, patches=24, iterations=1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_dictionary_layer(device, name):
    def run(x, labels):
        net = dictionary.DeepDictionary(LAYERS[name]()).fit(x, labels, generator=seeded(), **QUIET)
        return [net(x), net.encode(x.cpu().numpy(), 1)]

    # The group lasso of that layer stops at a tolerance, by another path on a GPU.
    agree(device, run, IMAGES, LABELS, atol=1e-2 if name == "LowRankShared" else 1e-6)


NETWORKS = {
    "scale space": lambda: multiscale.ScaleSpace(3, 1, learnable=True, distance="l2"),
    "wrapped": lambda: multiscale.wrap(multiscale.cnn("2C-2F", 1, 6), scales=2),
    "features": lambda: multiscale.FeatureFusion(
        multiscale.MultiScaleFeatures(nn.Conv2d(1, 2, 3), "pooling", 2), 2
    ),
    "decisions": lambda: multiscale.DecisionFusion(
        multiscale.MultiScaleFeatures(nn.Conv2d(1, 2, 3), "uniform", 2), 2
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_trains_under_each_regularizer(device, name):
    def run(model, x):
        optimizer = optim.AdamW(model.parameters(), 0.01, pwd_beta=0.9, pwd_period=2)
        optimizer = optim.PeriodicMaxNorm(optim.AnchoredDecay(optimizer, 0.5, 2), 0.5, 2)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.load_state_dict(stored(optimizer.state_dict()))
        return [model(x), *model.parameters()]

    model = NETWORKS[name]().double()
    model(IMAGES[:2])
    agree(device, run, model, IMAGES[:2], atol=1e-6)


def test_an_optimizer_follows_its_model_between_devices(device):
    models = [nn.Linear(3, 2).double()]
    models.append(copy.deepcopy(models[0]))
    optimizers = [optim.SGD(m.parameters(), 0.1, 0.9, pwd_beta=0.5, pwd_period=2) for m in models]
    for places in [(device, device), (device, "cpu"), ("cpu", "cpu")]:
        for param, place in zip(models[0].parameters(), places, strict=True):
            param.data = param.data.to(place)
        for model, optimizer in zip(models, optimizers, strict=True):
            for param in model.parameters():
                param.grad = param.detach().cos()
            optimizer.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_stages_and_their_analyses(device):
    pytest.importorskip("sklearn")
    x, labels = IMAGES.to(device), LABELS.to(device)
    model, logits = multiscale.cnn("2C-2F", 1, 6).to(x), []
    for stage in stagewise.Stages(model, x, (4, 6), scales=(1, 0), softness=(0.2, 0)):
        optimizer = stage.anchor(optim.SGD(model.parameters(), 0.1), 0.5)
        logits.append(model(stage.inputs(stage.subset(x))))
        close(stage.targets(labels, logits[-1]), stage.targets(LABELS, logits[-1].cpu()), 1e-6)
        nn.functional.cross_entropy(logits[-1], stage.targets(labels)).backward()
        optimizer.step()
    on_host = stagewise.hsic_by_layer(copy.deepcopy(model).cpu(), IMAGES, LABELS)
    assert stagewise.hsic_by_layer(model, IMAGES, labels) == pytest.approx(on_host)
    assert stagewise.agreement(logits, labels, 0).shape == (2, 2)
    close(
        multiscale.fit_svm(x, labels, [1])(x.flatten(1)),
        multiscale.fit_svm(IMAGES, LABELS, [1])(IMAGES.flatten(1)),
        1e-9,
    )


def test_pictures_of_tensors_on_a_gpu(device):
    pytest.importorskip("matplotlib")
    from regdeep_native import plot

    figures = [plot.filters(x).axes[0].images[0].get_array() for x in (IMAGES, IMAGES.to(device))]
    same(*map(torch.as_tensor, figures))


def wide_chain(x):
    weight = x[:, None].repeat(1, 100, 1).flatten(1) - 0.5
    assert not _sampler._C.chain_fits(weight.shape[1], len(weight), 4)
    model = weight / 9, weight[0], weight[:, 0]
    clamp = torch.arange(weight.shape[1], device=x.device) % 2 == 0
    return list(ops.gibbs_sample(weight + 0.5, *model, 3, clamp=clamp, generator=seeded()))


def k_means(x):
    images = x.view(-1, 1, 6, 6)
    return [multiscale.KMeansFeatures(3, 1, 3, 2).to(x).fit(images, 300, 2, seeded())(images)]


def conv_training(x):
    model = make("conv-gaussian").to(x)
    return list(model.fit(x[:, :6] * 3, 1, 4, 0.2, generator=seeded(), **QUIET).parameters())


SENSITIVE = {
    "k-means": k_means,
    "lasso": lambda x: [ops.lasso(x[:4] - 0.5, x[4:] - 0.5, 0.01)],
    "eigen filters": lambda x: [rbm.eigen_filters(x, 3)],
    "hsic": lambda x: [x.new_tensor(100 * stagewise.hsic(x, LABELS))],
    "conv RBM": conv_training,
    "tensor cores": wide_chain,
    "ridge": lambda x: [dictionary.Ridge().fit(x, LABELS, **QUIET)(x)],
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_tf32_changes_nothing(device, tf32, name):
    agree(device, SENSITIVE[name], IMAGES.flatten(1).float(), atol=3e-5)


def test_three_bfloat16_terms_are_the_weight(device):
    weight = (torch.randn(5, 11) * 10.0 ** torch.randint(-20, 20, (5, 11))).to(device)
    up, down = _sampler._terms(5, weight), _sampler._terms(11, weight.T)
    _sampler._C.split_weights(_sampler._backend.select(device), weight=weight, up=up, down=down)
    for terms, matrix in [(up, weight), (down, weight.T)]:
        sums = terms.double().unflatten(1, (3, -1)).sum(1)
        same(sums, nn.functional.pad(matrix.double(), (0, -matrix.shape[1] % 8)))
