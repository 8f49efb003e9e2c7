"""The same programs run on pydensecrf and on its stand-in."""

import numpy as np
import pytest
import torch

from regdeep_native.pydensecrf import densecrf, eigen, utils

from ..helpers import linux, run_python

peer = pytest.importorskip("pydensecrf.densecrf")
peer_utils = pytest.importorskip("pydensecrf.utils")
datasets = pytest.importorskip("sklearn.datasets")

HEIGHT, WIDTH, LABELS = 54, 80, 5
RANDOM = np.random.default_rng(0)
IMAGE = datasets.load_sample_image("china.jpg")[::8, ::8].copy()
_COLOURS = IMAGE.reshape(-1, 3)[RANDOM.integers(HEIGHT * WIDTH, size=LABELS)].astype(np.float32)
UNARY = np.linalg.norm(IMAGE.reshape(-1, 3) - _COLOURS[:, None], axis=2) / 50
UNARY += RANDOM.standard_normal(UNARY.shape, np.float32)
COMPAT = {
    "number": 3,
    "vector": -RANDOM.uniform(2, 4, LABELS).astype(np.float32),
    "matrix": (RANDOM.uniform(2, 4, (LABELS, LABELS)) * (1 - np.eye(LABELS))).astype(np.float32),
}


def model(module, compat=3, normalization="NORMALIZE_SYMMETRIC", kernel="DIAG_KERNEL"):
    options = {"kernel": getattr(module, kernel), "normalization": getattr(module, normalization)}
    if normalization == "NO_NORMALIZATION":
        compat = compat / 200
    found = module.DenseCRF2D(WIDTH, HEIGHT, LABELS)
    found.setUnaryEnergy(UNARY)
    found.addPairwiseGaussian(sxy=(2, 4), compat=compat, **options)
    found.addPairwiseBilateral((30, 20), (13, 10, 16), IMAGE, 2 * compat, **options)
    return found


def assert_alike(ours, theirs):
    theirs = np.asarray(theirs)
    assert ours.dtype == theirs.dtype and ours.shape == theirs.shape
    assert (ours.argmax(0) == theirs.argmax(0)).mean() >= 0.995
    assert np.abs(ours - theirs).mean() < 1e-3


@pytest.mark.parametrize("compat", COMPAT)
@pytest.mark.parametrize("normalization", densecrf.NormalizationType.__members__)
def test_every_compatibility_and_normalization(compat, normalization):
    ours, theirs = (model(m, COMPAT[compat], normalization) for m in (densecrf, peer))
    assert_alike(found := ours.inference(5), expected := theirs.inference(5))
    assert (found.argmax(0) != UNARY.argmin(0)).mean() > 0.1
    divergence = ours.klDivergence(np.asarray(expected))
    assert divergence == pytest.approx(theirs.klDivergence(expected), rel=2e-3)


@pytest.mark.parametrize("kernel", densecrf.KernelType.__members__)
def test_step_by_step(kernel):
    ours, theirs = (model(m, kernel=kernel) for m in (densecrf, peer))
    mine, other = ours.startInference(), theirs.startInference()
    for _ in range(3):
        assert ours.klDivergence(mine[0]) == pytest.approx(theirs.klDivergence(other[0]), rel=2e-3)
        ours.stepInference(*mine), theirs.stepInference(*other)
        assert_alike(mine[0], other[0])
    np.testing.assert_allclose(mine[0], ours.inference(3), atol=1e-4)


@pytest.mark.parametrize("unary", ["none", "const", "logistic", "product", "probabilities"])
def test_any_features_and_unaries(unary):
    results, mixture = [], -np.eye(LABELS, dtype=np.float32)[::-1].copy()
    for module, helpers in [(densecrf, utils), (peer, peer_utils)]:
        found, volume = module.DenseCRF(HEIGHT * WIDTH, LABELS), IMAGE.reshape(2, -1, WIDTH, 3)
        if unary == "const":
            found.setUnary(module.ConstUnary(UNARY))
        elif unary == "logistic" or (unary == "product" and module is peer):  # which refuses it
            found.setUnary(module.LogisticUnary(mixture, -UNARY))
        elif unary == "product":
            found.setUnaryEnergy(mixture, -UNARY)
        elif unary == "probabilities":
            found.setUnaryEnergy(-torch.from_numpy(-UNARY).softmax(0).numpy())
        near = helpers.create_pairwise_gaussian((1, 3, 3), volume.shape[:3])
        alike = helpers.create_pairwise_bilateral((2, 20, 20), 15, volume, 3)
        found.addPairwiseEnergy(near, COMPAT["vector"] / 3)
        found.addPairwiseEnergy(features=alike, compat=2)
        found.addPairwiseEnergy(alike[3:], 1, module.FULL_KERNEL, module.NORMALIZE_AFTER)
        results.append(found.inference(3))
    assert_alike(*results)


def test_it_has_every_name():
    for ours, theirs in [(densecrf, peer), (densecrf.DenseCRF2D, peer.DenseCRF2D)]:
        names = {name for name in dir(theirs) if name[0] != "_"} - {"Number", "eigen"}
        assert names <= set(dir(ours))
    assert all(getattr(densecrf, n) == getattr(peer, n) for n in dir(peer) if n.isupper())


SHARES = np.stack([IMAGE[..., 0] // 16 / 15, 1 - IMAGE[..., 0] // 16 / 15])
CLASSES = IMAGE[..., 0].astype(np.int32) // 64


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("unary_from_labels", (CLASSES, 3, 0.7)),
        ("unary_from_labels", (CLASSES, 4, 0.7, False)),
        ("compute_unary", (CLASSES, 3)),
        ("unary_from_softmax", (SHARES,)),
        ("unary_from_softmax", (SHARES.astype(np.float32), 0.6, None)),
        ("softmax_to_unary", (SHARES,)),
        ("create_pairwise_gaussian", ((1, 2, 3), (2, 3, 4))),
        ("create_pairwise_bilateral", ((3, 5), 7, IMAGE[..., 0])),
        ("create_pairwise_bilateral", ((3, 5), (7, 8, 9), IMAGE, 2)),
        ("create_pairwise_bilateral", ((3, 5), (0.1,), SHARES[:1], 0)),
        ("create_pairwise_bilateral", ((3, 5), (0.1,), IMAGE, 2)),
        ("create_pairwise_bilateral", ((3, 5), (7,), IMAGE[..., :1])),
        ("create_pairwise_bilateral", ((3, 4, 5), (7,), IMAGE.reshape(1, 6, 9, -1), -1)),
    ],
)
def test_the_helpers(name, args):
    found, before = getattr(utils, name)(*args), [np.copy(arg) for arg in args]
    np.testing.assert_allclose(found, getattr(peer_utils, name)(*args), 1e-6, 1e-7, strict=True)
    assert found.flags.c_contiguous and all(map(np.array_equal, args, before))


def test_data_that_pydensecrf_refuses():
    found = densecrf.DenseCRF2D(WIDTH, HEIGHT, LABELS)
    found.setUnaryEnergy(np.asfortranarray(UNARY.reshape(-1, HEIGHT, WIDTH), np.float64))
    found.addPairwiseGaussian([2, 4], torch.tensor(3.0))
    found.addPairwiseBilateral((30, 20), np.array([13, 10, 16]), torch.tensor(IMAGE).double(), 6)
    np.testing.assert_array_equal(found.inference(2), model(densecrf).inference(2))
    found.stepInference(shares := eigen.matrixXf(found.inference(0)))
    np.testing.assert_allclose(shares, found.inference(1), atol=1e-5)
    expected = utils.unary_from_labels(CLASSES, 3, 0.7)
    np.testing.assert_array_equal(utils.unary_from_labels(CLASSES.astype("u1"), 3, 0.7), expected)


@pytest.mark.parametrize("compat", [2, np.ones(1, np.float32), np.ones((1, 1), np.float32)])
def test_one_label(compat):
    results = []
    for module in (densecrf, peer):
        found = module.DenseCRF2D(WIDTH, HEIGHT, 1)
        found.setUnaryEnergy(UNARY[:1] + 9)
        found.addPairwiseGaussian(3, compat)
        shares = found.inference(2)
        assert (np.asarray(shares) == 1).all()
        results.append(found.klDivergence(shares))
    assert results[0] == pytest.approx(results[1], rel=1e-3)


def test_a_label_that_is_ruled_out():
    found, energy = model(densecrf), UNARY.copy()
    energy[0] = np.inf
    found.setUnaryEnergy(energy)
    assert not (shares := found.inference(2))[0].any() and np.isfinite(found.klDivergence(shares))


def test_bad_input_changes_nothing():
    found = model(densecrf)
    expected = found.inference(1)
    for call, message in [
        (lambda: found.setUnaryEnergy(UNARY.T), r"must have shape \(5, 4320\)"),
        (lambda: found.setUnaryEnergy(UNARY * np.nan), "no NaN"),
        (lambda: found.setUnary(UNARY), "call setUnaryEnergy"),
        (lambda: found.addPairwiseGaussian(0, 3), "sxy must be one positive number"),
        (lambda: found.addPairwiseGaussian(3, np.ones(4)), "compat must be a number"),
        (lambda: found.addPairwiseGaussian(3, np.nan), "compat must be finite"),
        (lambda: found.addPairwiseGaussian(3, 3, normalization=4), "NormalizationType"),
        (lambda: found.addPairwiseBilateral(3, 3, IMAGE.swapaxes(0, 1), 3), "the width first"),
        (lambda: found.addPairwiseBilateral(3, 13, IMAGE / 255, 3), "Multiply it by 255"),
        (lambda: found.addPairwiseEnergy(UNARY.repeat(4, 0), 3), "1 to 19 features"),
        (lambda: found.stepInference(expected.tolist()), "writable NumPy array"),
        (lambda: found.gradient, "learnable=True"),
        (lambda: utils.unary_from_labels(CLASSES, 3, 0.7, False), "from 0 to 2"),
        (lambda: utils.unary_from_labels(CLASSES, 3, 1), "gt_prob must be"),
        (lambda: utils.create_pairwise_bilateral((3, 3), 9, IMAGE), "pass chdim=2"),
    ]:
        with pytest.raises((ValueError, TypeError, AttributeError), match=message):
            call()
    np.testing.assert_array_equal(found.inference(1), expected)


FORKING = """
import multiprocessing, torch
from regdeep_native.pydensecrf import densecrf

def refine():
    model = densecrf.DenseCRF2D(200, 200, 2)
    model.addPairwiseGaussian(3, 3)
    return model.inference(1).mean()

torch.set_num_threads(2)
refine()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(f"{pool.apply_async(refine).get(30):.3f}", torch.get_num_threads())
"""


@linux
def test_a_forked_worker_does_not_wait_for_its_parents_threads():
    done = run_python("-c", FORKING)
    assert done.stdout.split() == ["0.500", "2"], done.stderr
