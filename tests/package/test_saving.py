"""`save` and `load`: every public module, and files that are not what they should be."""

import doctest
import functools
import inspect
import json
import os
import pickle
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import regdeep_native
from regdeep_native import crf, dictionary, load, multiscale, rbm, save
from regdeep_native._state import classes as _classes
from regdeep_native._utils.devices import torch_at_least

from ..helpers import close, posix, same
from .test_formats import FOLDER, IMAGES, LABELS, ROWS

QUIET = {"progress": False}


def rbm_case(model, x=IMAGES):
    return model.double().fit(x, 1, 8, 0.01, persistent=True, momentum=0.5, **QUIET), x


def learned(layer, x=ROWS):
    return layer.fit(x, LABELS, **QUIET), x


def sized(model):
    model.double()(IMAGES[:2])
    return model, IMAGES


def features(**options):
    layers = nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.PReLU(), nn.MaxPool2d(2)
    scales = multiscale.ScaleSpace((0, 2), 1)
    return multiscale.MultiScaleFeatures(nn.Sequential(*layers), "pooling", scales, **options)


def with_another_classifier():
    model = multiscale.FeatureFusion(features(), 2)
    model.classifier = nn.Linear(16, 3, bias=False)
    return sized(model)


FEW = {"iterations": 1}
# Each gives a trained model with arguments that are not the defaults, and its input or inputs.
CASES = {
    "online": lambda: learned(dictionary.Online(5, tol=0.5, batch_size=8, forgetting=2.0)),
    "coding": lambda: (
        dictionary.SparseCoding(36, 5, 0.1, l2=0.1, learn_alpha=True).double(),
        ROWS,
    ),
    "conv-coding": lambda: sized(dictionary.ConvSparseCoding(1, 4, 3, 0.1, stride=2, padding=1)),
    "crf": lambda: (
        crf.DenseCRF(2, sigma_space=(3.0, 4.0), learnable=True).double(),
        IMAGES.expand(-1, 2, -1, -1),
        IMAGES,
    ),
    "crf-loss": lambda: (
        crf.CRFLoss(sigma_range=0.1, sigma_space=5.0, reduction="sum", scale_factor=0.5),
        IMAGES.expand(-1, 2, -1, -1) / 2,
        IMAGES,
    ),
    "rbm": lambda: rbm_case(rbm.RBM(36, 3, "gaussian")),
    "categorical": lambda: rbm_case(rbm.RBM(36, 2, "categorical", categories=3), (3 * ROWS).long()),
    "eigen": lambda: rbm_case(rbm.EigenRBM(ROWS[:4] / 4, 3)),
    "conv": lambda: rbm_case(rbm.ConvRBM((1, 6, 6), 2, (3, 2), "gaussian")),
    "dbn": lambda: rbm_case(rbm.DBN(rbm.ConvEigenRBM((1, 6, 6), 2, IMAGES[:2] / 4), rbm.RBM(2, 2))),
    "sequential": lambda: sized(rbm.DBN(rbm.EigenRBM(ROWS[:4], 3)).to_sequential(2)),
    "mod": lambda: learned(dictionary.MOD(5, alpha=0.1, positive=True, init=ROWS[:5], **FEW)),
    "ksvd": lambda: learned(dictionary.KSVD(5, 2, **FEW)),
    "nmf": lambda: learned(dictionary.NMF(3, loss="kl", l2=0.1, tol=0.01, shrinkage=2, **FEW)),
    "lcksvd": lambda: learned(dictionary.LCKSVD(4, 2, variant=1, mu=0.2, refit=False, **FEW)),
    "fddl": lambda: learned(dictionary.FDDL(4, fisher=0.01, **FEW)),
    "shared": lambda: learned(dictionary.ClassShared(5, shared=1, **FEW)),
    "low-rank": lambda: learned(dictionary.LowRankShared(5, group_alpha=0.1, **FEW)),
    "network": lambda: learned(
        dictionary.DeepDictionary(
            dictionary.Convolutional(3, 3, 2, patches=100, **FEW),
            dictionary.Multiplicative(6, **FEW),
            dictionary.Logistic(4, **FEW),
            dictionary.Ridge(0.1),
            noise=0.0,
        ),
        IMAGES,
    ),
    "filter": lambda: sized(multiscale.BilateralFilter((1, 2), 0.2, (1.0, 2.0), learnable=True)),
    "scales": lambda: sized(multiscale.ScaleSpace(2, 1, 0.3, as_channels=True, window="disc")),
    "fast-filter": lambda: sized(multiscale.FastBilateralFilter(0.2, 3.0, learnable=True)),
    "upsample": lambda: (
        multiscale.JointUpsample(0.3, radius=1, sigma_space=(0.5, 1.0), learnable=True).double(),
        IMAGES[..., ::2, ::2],
        IMAGES,
    ),
    "k-means": lambda: (multiscale.KMeansFeatures(2, 1, 3, 2).double().fit(IMAGES, 50), IMAGES),
    "feature-fusion": with_another_classifier,
    "decision-fusion": lambda: sized(
        multiscale.DecisionFusion(features(shared=False, ratios=(1, 2)), 2, "product")
    ),
    "wrapped": lambda: sized(multiscale.wrap(multiscale.cnn("2C-2F", 1, 6), scales=2)),
}


@functools.cache
def case(name):
    return CASES[name]()


def again(model, folder, **options):
    save(model, folder / "model.pt")
    return load(folder / "model.pt", **options)


def settings_of(model):
    """The public attributes of our modules."""
    return {
        name: (type(module), {k: repr(v) for k, v in vars(module).items() if k[0] != "_"})
        for name, module in model.named_modules()
        if _classes.is_ours(type(module))
    }


@pytest.mark.parametrize("name", CASES)
def test_a_model_comes_back_as_it_was(name, tmp_path):
    model, *inputs = case(name)
    random_state = torch.get_rng_state()
    loaded = again(model.eval(), tmp_path)
    same(torch.get_rng_state(), random_state)
    assert repr(loaded) == repr(model) and settings_of(loaded) == settings_of(model)
    same(loaded.state_dict(), model.state_dict())
    same(loaded(*(x[:3] for x in inputs)), model(*(x[:3] for x in inputs)))
    same(torch.load(tmp_path / "model.pt", weights_only=True)["state_dict"], model.state_dict())


def test_every_public_module_has_a_case():
    packages = (getattr(regdeep_native, name) for name in regdeep_native.__all__)
    values = [getattr(p, name) for p in packages for name in getattr(p, "__all__", ())]
    public = {v for v in values if inspect.isclass(v) and issubclass(v, nn.Module)}
    covered = {type(module) for name in CASES for module in case(name)[0].modules()}
    assert public - covered == {dictionary.Layer}  # an interface


@pytest.mark.skipif(not torch_at_least(2, 13), reason="its layers have arguments of torch 2.13")
def test_a_stored_file():
    """Its models are those of CASES. It is never rewritten."""
    models = load(FOLDER / "models-1.pt")
    expected = torch.load(FOLDER / "models-1-outputs.pt", weights_only=True)
    assert len(models) >= 19
    for name, model in models.items():
        x = (3 * ROWS).long() if name == "categorical" else IMAGES
        close(model(x[:2]), expected[name], 1e-5, 1e-5)


@pytest.mark.once
def test_training_goes_on_exactly_on_any_device(device, tmp_path):
    model = rbm.RBM(36, 3, dtype=torch.bfloat16).to(device)
    model.hidden_bias.requires_grad_(False)
    options = {"persistent": True, "momentum": 0.5, **QUIET}
    loaded = again(model.fit(ROWS, 1, 8, **options), tmp_path, device=device)
    assert loaded.weight.device == model.weight.device and load(tmp_path / "model.pt").weight.is_cpu
    assert [p.requires_grad for p in loaded.parameters()] == [True, True, False]
    same(*(m.fit(ROWS, 1, 8, **options).state_dict() for m in (loaded, model)))


def test_what_is_shared_stays_shared_and_an_unfitted_layer_loads(tmp_path):
    layer, tied = nn.Linear(3, 3), nn.Linear(3, 3).eval()
    tied.weight = layer.weight
    loaded = again(nn.ModuleList([layer, tied, layer, dictionary.KSVD(5, 2)]), tmp_path)
    assert loaded[0] is loaded[2] and loaded[0].weight is loaded[1].weight
    assert [module.training for module in loaded] == [True, False, True, True]
    assert loaded[3].fit(ROWS, **QUIET).atoms.shape == (5, 36)


class Mine(rbm.RBM):
    pass


def resized():
    model = rbm.RBM(4, 3)
    model.weight = nn.Parameter(torch.ones(5, 4))
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rbm.DBN(Mine(4, 3)), "Mine cannot be saved"),
        (lambda: nn.LSTM(2, 2), "LSTM cannot be saved"),
        (lambda: multiscale.FeatureFusion(features(), 2), "Call it once"),
        (lambda: rbm.RBM(4, 3, device="meta"), "tensors with values"),
        (lambda: rbm.RBM(4, 3).state_dict(), "must be an nn.Module"),
        (resized, "no longer describe it"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(make, message, tmp_path):
    (path := tmp_path / "model.pt").write_text("old")
    with pytest.raises((TypeError, ValueError), match=message):
        save(make(), path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@posix
def test_a_write_is_atomic_and_keeps_links_and_permissions(tmp_path, monkeypatch):
    path, link = tmp_path / "model.pt", tmp_path / "latest.pt"
    save(rbm.RBM(4, 3), path)
    path.chmod(0o600)
    link.symlink_to(path)
    save(rbm.RBM(4, 5), str(link))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600

    def interrupted(_, file):
        file.write(b"PK")
        raise KeyboardInterrupt

    monkeypatch.setattr(torch, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(rbm.RBM(4, 7), path)
    assert load(path).n_hidden == 5 and len(list(tmp_path.iterdir())) == 2
    with pytest.raises(FileNotFoundError, match="folder that exists"):
        save(rbm.RBM(4, 3), tmp_path / "missing" / "model.pt")


@settings(max_examples=15)
@given(st.floats(0, 0.999), st.booleans())
def test_a_cut_or_damaged_file_is_refused(tmp_path, place, cuts):
    model = rbm.RBM(50, 40)
    save(model, path := tmp_path / "model.pt")
    data = bytearray(path.read_bytes())
    if cuts:
        del data[int(place * len(data)) :]
    else:
        weights = model.weight.detach().numpy().tobytes()
        data[data.index(weights) + int(place * len(weights))] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="cut short, is damaged"):
        load(path)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_foreign_file_is_refused_and_runs_no_code(tmp_path):
    path, model = tmp_path / "model.pt", rbm.RBM(4, 3)
    for write in (
        lambda: torch.save(model.state_dict(), path),
        lambda: torch.save(model, path),
        lambda: torch.save(MakesAFolder(tmp_path / "ran"), path),
        lambda: path.write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran"))),
        lambda: zipfile.ZipFile(path, "w").close(),
    ):
        write()
        with pytest.raises(ValueError, match=r"not a file of regdeep_native\.save"):
            load(path)
    assert not (tmp_path / "ran").exists()


def node(kind, children=None, **kwargs):
    return {"class": kind, "args": [], "kwargs": kwargs, "children": children or {}, "buffers": {}}


DOUBLING = [node("nn.ReLU"), *(node("nn.Sequential", {"a": i, "b": i}) for i in range(60))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"modules": [node("rbm.RBM", n_visible=10**6, n_hidden=10**6)]}, "claims sizes"),
        ({"modules": [node("multiscale.KMeansFeatures", patch=10**4)]}, "claims sizes"),
        ({"modules": [node("nn.Linear", in_features=2**16, out_features=2**16)]}, "claims sizes"),
        ({"modules": [node("rbm.RBM", n_visible=4, n_hidden=5)]}, "size mismatch"),
        (
            {"modules": [node("rbm.RBM", n_visible=4, n_hidden=3, visible="gaussian")]},
            "it is of bernoulli RBM",
        ),
        ({"modules": [node("builtins.print")]}, "which this release lacks"),
        ({"modules": DOUBLING}, "over 100,000 modules"),
        ({"modules": []}, "does not describe a valid model"),
        ({"state_dict": {"state.chains": torch.zeros(1).expand(2**20, 2**20)}}, "lacks the values"),
        ({"regdeep_model_format": 2}, "Upgrade regdeep_native"),
    ],
)
def test_a_file_that_claims_what_it_lacks(change, message, tmp_path):
    save(rbm.RBM(4, 3), path := tmp_path / "model.pt")
    contents = torch.load(path, weights_only=True)
    contents["recipe"] = json.dumps(
        json.loads(contents["recipe"]) | change
        if "modules" in change
        else json.loads(contents["recipe"])
    )
    torch.save(contents | change, path)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_an_archive_that_inflates_is_refused(tmp_path):
    save(rbm.RBM(10**4, 3).requires_grad_(False), path := tmp_path / "model.pt")
    with (
        zipfile.ZipFile(path) as plain,
        zipfile.ZipFile(packed := tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as other,
    ):
        for name in plain.namelist():
            other.writestr(name, plain.read(name))
    with pytest.raises(ValueError) as refusal:
        load(packed)
    assert "more bytes than it has" in str(refusal.value.__cause__)


def test_the_example_runs():
    names = {"regdeep_native": regdeep_native, "rbm": rbm}
    (example,) = doctest.DocTestFinder().find(save, globs=names)
    assert doctest.DocTestRunner().run(example) == (0, 2)


if __name__ == "__main__":  # writes the files of a new format
    torch.manual_seed(0)
    cases = {name: make() for name, make in CASES.items()}
    models = nn.ModuleDict({name: made[0] for name, made in cases.items()}).eval()
    outputs = {name: m(*(x[:2] for x in xs)).detach() for name, (m, *xs) in cases.items()}
    with open(FOLDER / "models-1-outputs.pt", "xb") as file:
        torch.save(outputs, file)
    save(models, FOLDER / "models-1.pt")
