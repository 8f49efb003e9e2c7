"""A small use of every public name, on any device, for test_training_stacks.py.

A case takes `Data`. One in `STEPS` returns a function that a CUDA graph must be able to capture.
One in `WHOLE` does its work at once, and may wait. Both give tensors, arrays or numbers.
"""

import copy
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import regdeep_native
from regdeep_native import crf, dictionary, multiscale, ops, optim, rbm, reference, stagewise

from ..helpers import holes, picture, seeded, stored

QUIET = {"progress": False}
STEPS, WHOLE = {}, {}


class Data:
    def __init__(self, device, draws_on_host=True, dtype=torch.float64):
        self.dtype = dtype
        self.device, self._draws_on_host = torch.device(device), draws_on_host
        with torch.device("cpu"):
            generator = seeded(1)
            tensors = {
                "images": picture(2, 3, 6, 6),
                "mask": holes(2, 1, 6, 6) + torch.arange(6) % 2,
                "logits": torch.randn(2, 2, 6, 6, generator=generator),
                "grey": picture(12, 1, 4, 4),
                "bits": torch.rand(8, 6, generator=generator).round(),
                "weight": torch.randn(4, 6, generator=generator),
                "signals": torch.randn(8, 6, generator=generator),
            }
            tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
            tensors["known"] = torch.arange(48).view(8, 6) % 5 > 0
            tensors["labels"] = torch.arange(12) % 2
        self.rows = tensors["grey"].flatten(1).numpy()
        self.classes = tensors["labels"].numpy()
        vars(self).update({name: tensor.to(device) for name, tensor in tensors.items()})

    @property
    def draws(self):
        """The keyword that gives every device the same random numbers, outside a capture."""
        return {"generator": seeded() if self._draws_on_host else None}

    def put(self, module):
        return module.to(self.device, self.dtype)


def case(table, *names):
    """Registers a function of the data and a name, as the case of each of `names`."""

    def register(function):
        table.update({name: lambda d, name=name: function(d, name) for name in names})
        return function

    return register


def public(name):
    package, _, name = name.split(":")[0].partition(".")
    return getattr(pytest.importorskip(f"regdeep_native.{package}"), name)


def with_gradients(function, *inputs, parameters=()):
    """The step that gives `function(*inputs)` and its gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def step():
        result = function(*leaves)
        wanted = [*leaves, *(p for p in parameters if p.requires_grad)]
        return result, torch.autograd.grad(result.square().sum(), wanted, materialize_grads=True)

    return step


def trained(d, module, *inputs):
    d.put(module)(*inputs)  # lazy layers take their shapes
    return with_gradients(module, *inputs, parameters=list(module.parameters()))


def _filter(k, **options):
    return lambda d: with_gradients(lambda x: k.bilateral_filter(x, 1, **options), d.images)


def _chain(d):
    return d.bits, d.weight, d.weight[0], d.weight[:, 0]


def _coder(function, *settings, **options):
    def make(d):
        mask = {"mask": d.known} if options.get("mask") else {}
        return with_gradients(
            lambda x, atoms: function(x, atoms, *settings, **options | mask, differentiable=True),
            d.signals,
            d.weight,
        )

    return make


def _op_cases(k):
    """Those that a graph can capture, and the others."""
    steps = {
        "bilateral_filter": _filter(k),
        "bilateral_filter: a sigma for each channel": _filter(k, sigma_range=(0.1, 0.2, 0.3)),
        "bilateral_filter: a mask": lambda d: with_gradients(
            lambda x, mask: k.bilateral_filter(x, 1, mask=mask), d.images, d.mask
        ),
        "bilateral_filter: learned sigmas": lambda d: with_gradients(
            lambda x, sigma: k.bilateral_filter(x, 1, sigma), d.images, d.mask.mean()
        ),
        "bilateral_scale_space": lambda d: with_gradients(
            lambda x, guide: k.bilateral_scale_space(x, (0, 2), 1, guide=guide), d.images, d.mask
        ),
        "joint_upsample": lambda d: with_gradients(
            lambda x, guide: k.joint_upsample(x, guide, radius=1), d.logits[..., :4, :3], d.images
        ),
        "draw_units": lambda d: lambda: k.draw_units(d.signals, "gaussian", **d.draws),
        "gibbs_sample": lambda d: lambda: k.gibbs_sample(*_chain(d), 2, clamp=d.known, **d.draws),
        "contrastive_divergence": lambda d: lambda: k.contrastive_divergence(*_chain(d), **d.draws),
        "omp": _coder(k.omp, 2),
        "omp: a mask": _coder(k.omp, 2, mask=True),
        "lasso": _coder(k.lasso, 0.3),
        "lasso: an alpha for each atom": _coder(k.lasso, [0.1, 0.2, 0.3, 0.4]),
        "group_lasso": lambda d: lambda: k.group_lasso(d.signals, d.weight, [0, 1, 0, 1], 0.3),
    }
    waiting = {
        "fast_bilateral_filter": lambda d: with_gradients(k.fast_bilateral_filter, d.images),
        "fast_bilateral_filter: grey, with a mask": lambda d: with_gradients(
            lambda x: k.fast_bilateral_filter(x, mask=d.mask), d.images[:, :1]
        ),
        "dense_crf": lambda d: with_gradients(lambda x: k.dense_crf(x, d.images, 1), d.logits),
        "crf_loss": lambda d: with_gradients(
            lambda x: k.crf_loss(x.softmax(1), d.images), d.logits
        ),
    }
    return steps, waiting


_steps, _waiting = _op_cases(ops)
STEPS |= {f"ops.{name}": make for name, make in _steps.items()}
WHOLE |= {f"ops.{name}": lambda d, make=make: make(d)() for name, make in _waiting.items()}
_steps, _waiting = _op_cases(reference)
WHOLE |= {
    f"reference.{n}": lambda d, make=make: make(d)() for n, make in (_steps | _waiting).items()
}
WHOLE["ops.lasso: sparse codes"] = lambda d: ops.lasso(
    d.signals, d.weight, 0.3, layout=torch.sparse_csr
).to_dense()

WHOLE["crf.DenseCRF"] = lambda d: trained(d, crf.DenseCRF(1, learnable=True), d.logits, d.images)()
WHOLE["crf.rloss_factor"] = lambda d: crf.rloss_factor(1e-9, 2)


@case(WHOLE, "crf.Lattice", "reference.Lattice")
def _lattice(d, name):
    return with_gradients(lambda f, v: public(name)(f).filter(v), d.signals[:, :2], d.bits)()


@case(WHOLE, "crf.mean_field", "reference.mean_field")
def _mean_field(d, name):
    terms = [(public(name.replace("mean_field", "Lattice"))(d.bits), 1.0)]
    terms.append((terms[0][0], d.signals[:6]))
    return with_gradients(lambda x: public(name)(x, terms, 2, start=d.bits / 6), d.signals)()


WHOLE["crf.CRFLoss"] = lambda d: crf.CRFLoss()(d.logits.softmax(1), d.images, d.mask > 0)


def _features():
    return multiscale.MultiScaleFeatures(nn.Conv2d(3, 2, 3), "pooling", 2)


NETWORKS = {
    "multiscale.BilateralFilter": lambda: multiscale.BilateralFilter(1, learnable=True),
    "multiscale.ScaleSpace": lambda: multiscale.ScaleSpace(2, 1),
    "multiscale.MultiScaleFeatures": _features,
    "multiscale.FeatureFusion": lambda: multiscale.FeatureFusion(_features(), 2),
    "multiscale.DecisionFusion": lambda: multiscale.DecisionFusion(_features(), 2),
    "multiscale.cnn": lambda: multiscale.cnn("2C-2F", 3, 6),
    "multiscale.wrap": lambda: multiscale.wrap(
        multiscale.cnn("2C-2F", 3, 6), scales=2, mean=[0.0] * 3, std=[1.0] * 3
    ),
    "dictionary.ConvSparseCoding": lambda: dictionary.ConvSparseCoding(3, 3, 3, 0.1, stride=3),
}
case(STEPS, *NETWORKS)(lambda d, name: trained(d, NETWORKS[name](), d.images))
STEPS["multiscale.JointUpsample"] = lambda d: trained(
    d, multiscale.JointUpsample(radius=1, learnable=True), d.logits[..., :4, :3], d.images
)
WHOLE["multiscale.FastBilateralFilter"] = lambda d: trained(
    d, multiscale.FastBilateralFilter(learnable=True), d.images
)()
STEPS["multiscale.fuse_decisions"] = lambda d: lambda: multiscale.fuse_decisions(d.logits[0])
STEPS["dictionary.SparseCoding"] = lambda d: trained(
    d, dictionary.SparseCoding(6, 4, 0.1, learn_alpha=True), d.signals
)


@case(WHOLE, "multiscale.MultiScaleFeatures: by scale")
def _by_scale(d, name):
    features = d.put(_features())
    return features.per_scale(d.images), features.branch(d.images, 1)


@case(STEPS, "multiscale.KMeansFeatures")
def _k_means(d, name):
    features = d.put(multiscale.KMeansFeatures(3, 3, 3, 2)).fit(d.images, 50, 2, **d.draws)
    return lambda: features(d.images)


@case(WHOLE, "multiscale.fit_svm")
def _svm(d, name):
    pytest.importorskip("sklearn")
    return multiscale.fit_svm(d.grey, d.labels, [1])(d.grey.flatten(1))


def network(d):
    return d.put(nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 2)))


DECAY = {"pwd_beta": 0.5, "pwd_period": 2}
OPTIMIZERS = {
    "optim.SGD": lambda m: optim.SGD(m.parameters(), 0.1, 0.9, **DECAY),
    "optim.AdamW": lambda m: optim.AdamW(m.parameters(), **DECAY, pwd_noise=0.1),
    "optim.PeriodicDecay": lambda m: optim.PeriodicDecay(torch.optim.SGD(m.parameters()), **DECAY),
    "optim.AnchoredDecay": lambda m: optim.AnchoredDecay(optim.SGD(m.parameters()), 0.5, 2),
    "optim.PeriodicMaxNorm": lambda m: optim.PeriodicMaxNorm(optim.SGD(m.parameters()), 0.1, 2),
    "optim.pwd_groups": lambda m: optim.SGD(optim.pwd_groups(m, {"2": 0.5}, 2)),
    "reference.SGD": lambda m: reference.SGD(m.parameters(), 0.1, 0.9, **DECAY),
    "reference.AdamW": lambda m: reference.AdamW(m.parameters(), **DECAY, pwd_noise=0.1),
}


@case(STEPS, *(name for name in OPTIMIZERS if name.startswith("optim")))
def _optimizer(d, name):
    model = network(d)
    optimizer = OPTIMIZERS[name](model)

    def step():
        optimizer.zero_grad()
        model(d.signals).square().mean().backward()
        optimizer.step()
        return list(model.parameters())

    step()
    optimizer.load_state_dict(stored(optimizer.state_dict()))
    return step


case(WHOLE, "reference.SGD", "reference.AdamW")(lambda d, name: _optimizer(d, name)())

RBMS = {
    "rbm.RBM": lambda d: rbm.RBM(6, 4),
    "rbm.RBM: Gaussian": lambda d: rbm.RBM(6, 4, "gaussian"),
    "rbm.EigenRBM": lambda d: rbm.EigenRBM(d.weight[:2] / 2, 4),
    "rbm.ConvRBM": lambda d: rbm.ConvRBM((1, 2, 3), 2, 2),
    "rbm.ConvEigenRBM": lambda d: rbm.ConvEigenRBM((1, 2, 3), 2, d.weight[:2, :4].view(2, 1, 2, 2)),
    "rbm.RBM: categorical": lambda d: rbm.RBM(3, 4, "categorical", categories=2),
}


def _rbm_and_rows(d, name):
    model = d.put(RBMS[name.removesuffix(", fitted")](d))
    if model.visible != "categorical":
        return model, d.bits, d.known
    return model, torch.stack([d.bits[:, :3], 1 - d.bits[:, :3]], 2).flatten(1), d.known[:, :3]


@case(STEPS, *RBMS)
def _rbm_steps(d, name):
    model, v, known = _rbm_and_rows(d, name)

    def step():
        model.zero_grad()
        model.fill_grad(v, 1, True, sample_weight=v[:, 0] + 1, **d.draws)
        results = [model(v), model.free_energy(v), model.gibbs(v, 2, **d.draws)]
        results += [model.sample(2, 2, **d.draws), model.inpaint(v, known, 2, **d.draws)]
        return results, [p.grad for p in model.parameters()]

    return step


@case(WHOLE, *(f"{name}, fitted" for name in RBMS))
def _rbm(d, name):
    model, v, known = _rbm_and_rows(d, name)
    model.reset_parameters()
    model.init_bias(v).fit(v, 1, 4, sample_weight=v[:, 0] + 1, validation=v, **d.draws, **QUIET)
    model.fit(v.cpu().numpy(), 1, 4, center=True, persistent=True, **d.draws, **QUIET)
    model.fit(DataLoader(v.cpu(), 4), 1, temperatures=2, **d.draws, **QUIET)
    log_z = model.log_partition("ais", chains=2, steps=2, **d.draws, **QUIET)
    results = [model(v.cpu().numpy()), model.log_likelihood(v), log_z[0]]
    if model.visible != "gaussian":
        results.append(model.pseudo_likelihood(v, 2, **d.draws))
    model.load_state_dict(stored(model.state_dict()))
    if "Conv" not in name:
        model.fit(v, 1, 4, mask=known, **d.draws, **QUIET)
        results += [model.predict(v, known), model(v, mask=known)]
    return results, list(model.parameters())


@case(WHOLE, "rbm.RBM: stored entries")
def _stored_entries(d, name):
    ratings = ((d.bits + 1) * d.known).cpu().to_sparse_csr()
    model = d.put(rbm.RBM(6, 4, "gaussian"))
    return list(model.fit(ratings, 1, 4, mask="stored", **d.draws, **QUIET).parameters())


@case(WHOLE, "rbm.DBN")
def _dbn(d, name):
    stack = d.put(rbm.DBN(6, 4, 3)).fit(d.bits, 1, 4, **d.draws, **QUIET)
    return stack(d.bits), stack.to_sequential(2)(d.bits), stack.sample(2, 2, **d.draws)


WHOLE["rbm.eigen_filters"] = lambda d: [rbm.eigen_filters(d.grey, 2, patch=p) for p in (None, 2)]
WHOLE["rbm.nearest_neighbor_error"] = lambda d: rbm.nearest_neighbor_error(
    d.grey[:8], d.labels[:8], d.grey[8:], d.labels[8:]
)
WHOLE["rbm.select_filters"] = lambda d: (
    rbm.select_filters(
        d.grey, d.labels, d.grey, d.labels, [2], 3, epochs=1, **d.draws, **QUIET
    ).model.filters
)


@case(STEPS, "dictionary.Coder")
def _kept_coder(d, name):
    coder = dictionary.Coder(d.weight)
    return lambda: (coder.omp(d.signals, 2), coder.lasso(d.signals, 0.3))


LAYERS = {
    "dictionary.MOD": lambda: dictionary.MOD(4, alpha=0.05, iterations=1),
    "dictionary.KSVD": lambda: dictionary.KSVD(4, 2, iterations=1),
    "dictionary.Online": lambda: dictionary.Online(4, alpha=0.05, batch_size=6),
    "dictionary.Multiplicative": lambda: dictionary.Multiplicative(3, iterations=2),
    "dictionary.NMF": lambda: dictionary.NMF(3, iterations=2),
    "dictionary.FDDL": lambda: dictionary.FDDL(4, iterations=1),
    "dictionary.ClassShared": lambda: dictionary.ClassShared(5, shared=1, iterations=1),
    "dictionary.LowRankShared": lambda: dictionary.LowRankShared(5, shared=1, iterations=1),
    "dictionary.Logistic": lambda: dictionary.Logistic(4, iterations=1),
    "dictionary.LCKSVD": lambda: dictionary.LCKSVD(4, 2, iterations=1),
    "dictionary.Convolutional": lambda: dictionary.Convolutional(3, 3, 2, patches=24, iterations=1),
    "dictionary.Ridge": lambda: dictionary.Ridge(),
}


@case(STEPS, *LAYERS)
def _layer(d, name):
    x = d.grey if "Convolutional" in name else d.grey.flatten(1)
    layer = LAYERS[name]().fit(x, d.labels, **d.draws, **QUIET)
    if hasattr(layer, "partial_fit"):
        layer.partial_fit(x, **d.draws)
    layer.load_state_dict(stored(layer.state_dict()))
    scores = layer.scores if hasattr(layer, "scores") else layer
    return lambda: (layer.encode(x), scores(x))


@case(WHOLE, "dictionary.NMF: the divergence")
def _divergence(d, name):
    x, layer = d.grey.flatten(1)[:3, :5], dictionary.NMF(2, loss="kl", l2=1.0, iterations=2)
    return layer.fit(x, **d.draws, **QUIET)(x)


@case(STEPS, "dictionary.DeepDictionary")
def _deep(d, name):
    net = dictionary.DeepDictionary(dictionary.MOD(4, alpha=0.05, iterations=1))
    net.fit(d.grey, d.labels, **d.draws, **QUIET)
    net.fine_tune(d.grey, d.labels, 1, dropout=0.1, **d.draws, **QUIET)
    return lambda: (net(d.grey), net.predict(d.grey), net.encode(d.grey, 1))


@case(WHOLE, "dictionary.preset")
def _preset(d, name):
    net = dictionary.preset("ddnn1", 6, depth=1, iterations=1)
    return net.fit(d.grey, d.labels, **d.draws, **QUIET)(d.grey)


ESTIMATORS = {
    "estimators.BernoulliRBM": lambda d: {"n_components": 3, "n_iter": 1},
    "estimators.EigenRBM": lambda d: {"n_components": 3, "n_filters": 2, "n_iter": 1},
    "estimators.DictionaryLearning": lambda d: {"n_components": 3, "alpha": 0.1, "max_iter": 2},
    "estimators.MiniBatchDictionaryLearning": lambda d: {"n_components": 3, "max_iter": 1},
    "estimators.NMF": lambda d: {"n_components": 3, "max_iter": 2, "tol": 0},
    "estimators.SparseCoder": lambda d: {"dictionary": d.rows[:3]},
    "estimators.DeepDictionaryClassifier": lambda d: {
        "variant": "ddnn1", "n_atoms": 6, "depth": 1, "max_iter": 1, "device": str(d.device),
    },
}  # fmt: skip


@case(WHOLE, *ESTIMATORS)
def _estimator(d, name):
    pytest.importorskip("sklearn")
    model = public(name)(**ESTIMATORS[name](d))
    if "random_state" in model.get_params():
        model.set_params(random_state=0)
    results = [
        model.fit_transform(d.rows, d.classes),
        model.fit(d.rows, d.classes).transform(d.rows),
    ]
    if hasattr(model, "partial_fit"):
        results.append(model.partial_fit(d.rows).transform(d.rows))
    if hasattr(model, "inverse_transform"):
        results.append(model.inverse_transform(results[0]))
    if hasattr(model, "score_samples"):
        results.append(model.score_samples(d.rows))
    if hasattr(model, "predict"):
        results += [model.predict(d.rows), model.predict_proba(d.rows)]
        results.append(model.decision_function(d.rows))
    return results


def _stages(d):
    model = d.put(multiscale.cnn("2C-2F", 3, 6))
    options = {"scales": (1, 0), "softness": (0.2, 0), "fractions": (0.5, 1)}
    return model, stagewise.Stages(model, d.images, (4, 6), **options)


@case(WHOLE, "stagewise.Stages")
def _training_in_stages(d, name):
    (model, stages), results = _stages(d), []
    for stage in stages:
        optimizer = stage.anchor(optim.SGD(model.parameters(), 0.1), 0.5)
        for _ in stage.epochs(1, optimizer):
            logits = model(stage.inputs(d.images))
            nn.functional.cross_entropy(logits, stage.targets(d.labels[:2])).backward()
            optimizer.step()
            state = stored(stages.state_dict())
        batch = stage.collate(list(zip(d.images, d.labels.tolist(), strict=False)))
        results += [logits, stage.subset(d.grey), batch[0]]
    _stages(d)[1].load_state_dict(state)
    return results


@case(STEPS, "stagewise.Stage")
def _stage(d, name):
    stage = next(iter(_stages(d)[1]))
    return lambda: (stage.inputs(d.images), stage.targets(d.labels[:2], d.logits[:, :, 0, 0]))


STEPS["stagewise.soften_labels"] = lambda d: lambda: stagewise.soften_labels(d.labels, 2, 0.1)
WHOLE["stagewise.hsic"] = lambda d: stagewise.hsic(d.grey, d.labels)
WHOLE["stagewise.hsic_by_layer"] = lambda d: stagewise.hsic_by_layer(
    network(d), d.signals, d.labels[:8]
)
WHOLE["stagewise.agreement"] = lambda d: stagewise.agreement(
    [d.signals[:, :2], d.signals[:, 2:4]], d.labels[:8], 0
).tolist()

PLOTS = {
    "plot.filters": lambda d: [d.grey],
    "plot.atoms": lambda d: [LAYERS["dictionary.MOD"]().fit(d.grey.flatten(1), **d.draws, **QUIET)],
    "plot.chain_samples": lambda d: [d.grey.view(3, 4, 16)],
    "plot.scale_ladder": lambda d: [d.images[None]],
    "plot.activity_histogram": lambda d: [d.bits],
    "plot.decay_heat_map": lambda d: [d.signals[:2, :2], [0.9, 0.5], [1, 2]],
    "plot.learning_curves": lambda d: [list(d.signals[:2])],
    "plot.history": lambda d: [d.put(rbm.RBM(6, 4)).fit(d.bits, 2, 4, **d.draws, **QUIET)],
}


@case(WHOLE, *PLOTS)
def _plot(d, name):
    pytest.importorskip("matplotlib")
    axes = public(name)(*PLOTS[name](d)).axes[0]
    pytest.importorskip("matplotlib.pyplot").close(axes.figure)
    drawn = [image.get_array() for image in axes.images] + [line.get_ydata() for line in axes.lines]
    return [np.asarray(part, float) for part in (*drawn, axes.dataLim.bounds)]


@case(WHOLE, "save", "load")
def _saving(d, name):
    model = d.put(rbm.RBM(6, 4)).fit(d.bits, 1, 4, persistent=True, **d.draws, **QUIET)
    with tempfile.TemporaryDirectory() as folder:
        regdeep_native.save(model, file := Path(folder, "model.pt"))
        loaded = regdeep_native.load(file)
    return loaded.to(d.device)(d.bits), copy.deepcopy(model)(d.bits)
