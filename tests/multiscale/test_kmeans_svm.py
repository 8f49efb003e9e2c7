"""The unsupervised pipeline of section 4.4."""

import signal
import threading

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from regdeep_native import multiscale

from ..helpers import close, same, seeded, stored


def stripes(count):
    """Noisy uint8 stripes, upright in class 0 and level in class 1."""
    labels, phases = torch.arange(count) % 2, torch.rand(count, 1, 1, 1) * 7
    images = (torch.arange(16) + phases).sin().expand(-1, 1, 16, 16)
    images = torch.where(labels.view(-1, 1, 1, 1) == 1, images.mT, images)
    return (128 + 60 * images + 30 * torch.rand(images.shape)).byte(), labels


def fitted(images):
    return multiscale.KMeansFeatures(6, 1, patch=4, pool=2).fit(images, 2000, generator=seeded())


def test_the_layer_is_whitened_patches_times_centroids():
    images = stripes(8)[0].double() / 255
    layer, seen = multiscale.KMeansFeatures(5, 1, patch=4, pool=1).double(), {}
    draw = layer._draw
    layer._draw = lambda *args: seen.setdefault("patches", draw(*args))
    layer.fit(images, 3000)

    def normalised(rows):
        return (rows - rows.mean(-1, keepdim=True)) / (
            rows.var(-1, correction=0, keepdim=True) + 10 / 255**2
        ).sqrt()

    patches = normalised(seen["patches"])
    u, s, _ = torch.linalg.svd(patches.T.cov(correction=0))
    white = (normalised(F.unfold(images, 4).mT) - patches.mean(0)) @ (u / (s + 0.1).sqrt()) @ u.T
    close(layer(images).flatten(2), (white @ layer.centroids.flatten(1).T).relu().mT, 1e-9)


def test_iterations_bring_the_centroids_closer():
    images = stripes(20)[0]
    fits = [
        multiscale.KMeansFeatures(6, 1, 4, 1).fit(images, 2000, n, seeded())(images).amax(1).mean()
        for n in (1, 20)
    ]
    assert fits[1] > fits[0]


def test_the_pipeline_classifies_and_loads():
    pytest.importorskip("sklearn")
    (images, labels), (unseen, truth) = stripes(40), stripes(40)
    layer, fresh = fitted(images), multiscale.KMeansFeatures(6, 1, patch=4, pool=2)
    fresh.load_state_dict(stored(layer.state_dict()))
    same(fresh(unseen), fitted(images.numpy() / 255)(unseen / 255))
    features = multiscale.MultiScaleFeatures(layer, "input", 3)
    svm = multiscale.fit_svm(features(images), labels)
    assert (svm(features(unseen)).argmax(1) == truth).all()


@pytest.mark.parametrize("width", [5, 200])
def test_the_svm_is_scikit_learns(width):
    svm = pytest.importorskip("sklearn.svm")
    y = torch.arange(60) % 3
    x = 5 + torch.randn(60, width).double() + torch.randn(3, width)[y]
    z = (x - x.mean(0)) / ((x.var(0) + 0.01 * x.var(0).mean()) * width).sqrt()
    expected = svm.LinearSVC(C=2, tol=1e-8).fit(z.numpy(), y.numpy()).decision_function(z.numpy())
    close(multiscale.fit_svm(x.numpy(), y.numpy(), [2])(x), torch.from_numpy(expected), 0.02)


def test_c_is_cross_validated():
    pytest.importorskip("sklearn")
    x = torch.randn(200, 4)
    assert multiscale.fit_svm(x, x[:, 0] > 1, [1e-6, 10]).C == 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: multiscale.KMeansFeatures()(torch.rand(1, 3, 9, 9)), "no filters yet"),
        (lambda: fitted(torch.rand(4, 3, 9, 9)), r"images must be \(N, 1, H, W\)"),
        (lambda: fitted(torch.full((4, 1, 9, 9), torch.nan)), "must be finite"),
        (lambda: fitted(torch.rand(4, 1, 1, 1).expand(4, 1, 9, 9)), "every patch .* is flat"),
        (lambda: fitted(torch.rand(4, 1, 9, 9) * 1e-6), "span only"),
        (lambda: fitted(torch.randint(4096, (4, 1, 9, 9)).to(torch.uint16)), "4095 for 12"),
        (lambda: fitted(stripes(4)[0].float()), "such as 255"),
        (lambda: fitted(stripes(4)[0])(stripes(4)[0].long()), "such as 255"),
        (lambda: fitted(np.ma.masked_less(stripes(4)[0].numpy(), 90)), "missing values"),
        (lambda: multiscale.fit_svm(torch.ones(6, 2), torch.arange(6) % 2), "rows are equal"),
        (
            lambda: multiscale.fit_svm(torch.rand(6, 2), torch.arange(6) % 2 + 1),
            "labels must be 0, 1",
        ),
        (lambda: multiscale.fit_svm(torch.rand(4, 2), torch.arange(4) % 2), "too few for folds=3"),
        (lambda: multiscale.fit_svm(torch.rand(4, 2), torch.arange(5)), "got shapes"),
    ],
)
def test_bad_input(call, message):
    pytest.importorskip("sklearn")
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()


def test_a_memory_map_is_not_copied(tmp_path):
    images = stripes(20)[0]
    np.save(tmp_path / "images.npy", images.numpy())
    mapped = np.load(tmp_path / "images.npy", mmap_mode="r")
    same(fitted(mapped).state_dict(), fitted(images).state_dict())
    # 256 TB, which no copy could hold.
    assert fitted(np.broadcast_to(mapped[0, :, ::-1], (2**40, 1, 16, 16))).fitted


@pytest.mark.parametrize("c", [2, np.float32(2), torch.tensor(2), np.array([2])])
def test_one_value_of_c(c):
    pytest.importorskip("sklearn")
    assert multiscale.fit_svm(torch.rand(4, 2), torch.arange(4) % 2, c).C == 2


def test_images_in_other_layouts():
    images = stripes(8)[0]
    layer = fitted(images)
    for held in (images[:, 0], images.permute(0, 2, 3, 1).numpy()):
        same(fitted(held).state_dict(), layer.state_dict())
        close(layer(held), layer(images), 1e-5)


@pytest.mark.parametrize("size", [None, 1, 7])
def test_each_image_of_a_stream_gives_the_same_share_of_the_patches(size):
    data = TensorDataset(torch.arange(10.0).view(10, 1, 1, 1).expand(10, 1, 5, 5), torch.zeros(10))
    stream, before = data if size is None else DataLoader(data, size), torch.get_rng_state()
    rows = multiscale.KMeansFeatures(2, 1, 4)._draw_from_stream(stream, 20_000, seeded())
    close(rows[:, 0].long().bincount() / 20_000, torch.full((10,), 0.1), 0.01)
    if size is None:
        same(torch.get_rng_state(), before)
        assert fitted(TensorDataset(*stripes(8))).fitted


@pytest.mark.parametrize("rounds", [0, 3])
def test_ctrl_c_keeps_the_finished_rounds(rounds, monkeypatch):
    images, layer, calls = stripes(8)[0], multiscale.KMeansFeatures(6, 1, 4), []
    expected = multiscale.KMeansFeatures(6, 1, 4)
    expected = expected.fit(images, 500, rounds, seeded()) if rounds else expected
    normalize = F.normalize

    def interrupted(rows):
        if len(calls) > rounds:
            signal.raise_signal(signal.SIGINT)
        calls.append(rows)
        return normalize(rows)

    monkeypatch.setattr(F, "normalize", interrupted)
    with pytest.raises(KeyboardInterrupt):
        layer.fit(images, 500, 20, seeded())
    same(layer.state_dict(), expected.state_dict())


def test_ctrl_c_does_not_wait_for_the_svm(monkeypatch):
    svm, released, ended = pytest.importorskip("sklearn.svm"), threading.Event(), []

    def deaf(*args):
        signal.raise_signal(signal.SIGINT)  # as on Windows, it wakes no other thread
        ended.append(released.wait(30))

    monkeypatch.setattr(svm.LinearSVC, "fit", deaf)
    with pytest.raises(KeyboardInterrupt):
        multiscale.fit_svm(torch.rand(9, 2), torch.arange(9) % 3)
    assert not ended
    released.set()


def test_labels_in_a_column_and_ignored_ones():
    pytest.importorskip("sklearn")
    x, y = torch.randn(20, 3), torch.arange(20) % 2
    found = multiscale.fit_svm(x, y.masked_fill(torch.arange(20) >= 16, -100)[:, None].tolist(), 1)
    same(found.state_dict(), multiscale.fit_svm(x[:16], y[:16], 1).state_dict())


def test_one_feature_in_large_units_does_not_drown_the_others():
    pytest.importorskip("sklearn")
    x = torch.randn(200, 5, generator=seeded()) * torch.tensor([1, 1, 1, 1, 1e5])
    labels = (x[:, 0] > 0).long()
    assert (multiscale.fit_svm(x, labels, 10)(x).argmax(1) == labels).float().mean() > 0.95


def test_pillow_images_are_read():
    image = pytest.importorskip("PIL.Image")
    images = stripes(6)[0]
    pictures = [image.fromarray(each[0].numpy()) for each in images]
    layer = fitted(pictures)
    same(layer.weight, fitted(list(images)).weight)
    same(layer(pictures), layer(images))
