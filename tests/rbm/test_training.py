import copy
import sys
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from regdeep_native import rbm
from regdeep_native._kernels import _backend
from regdeep_native.rbm._update import Update

from ..helpers import close, same, seeded, stored
from .models import KINDS, data_for, make, truth

each_kind = pytest.mark.parametrize("kind", KINDS)
EVERYTHING = {"momentum": 0.5, "weight_decay": 0.01, "center": True, "sparsity_target": 0.2}

PLAIN_CD = dict.fromkeys(("persistent", "center", "average", "initialize", "learn_variance"), False)


def fit(model, data, *args, **options):
    return model.fit(data, *args, **{"generator": seeded(), "progress": False, **options})


@each_kind
@pytest.mark.hardware
@pytest.mark.parametrize("options", [{}, {"temperatures": 3}])
def test_long_chains_give_the_exact_gradient(device, size, kind, options):
    model = make(kind).to(device)
    v, weights = data_for(model, 20), torch.rand(20).double()
    loss = -(truth(model)[2](v) * weights).sum() / weights.sum()
    expected = torch.autograd.grad(loss, list(model.parameters()))
    copies, noise = size(500, 20), size(1, 5)  # the noise is as 1/√copies
    many = v.repeat(copies, 1).to(device)
    model.fill_grad(many, size(15, 4), sample_weight=weights.repeat(copies), **options)
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        close(parameter.grad, gradient, noise * (0.15 if "gaussian" in kind else 0.05))


@pytest.mark.small
@given(st.data())
def test_the_fused_trainer_takes_the_steps_of_the_plain_one(device, data):
    draw, visible = data.draw, data.draw(st.sampled_from(["bernoulli", "gaussian", "categorical"]))
    width, hidden, rows = (
        draw(st.integers(1, 70)),
        draw(st.integers(1, 150)),
        draw(st.integers(1, 60)),
    )
    kind = {"categories": 3} if visible == "categorical" else {}
    torch.manual_seed(0)
    if rank := draw(st.sampled_from([0, 1, 19])):
        bank = torch.randn(rank, width * kind.get("categories", 1)) / 9
        model = rbm.EigenRBM(bank, hidden, visible, **kind)
    else:
        model = rbm.RBM(width, hidden, visible, **kind)
    v = (
        torch.randint(3, (rows, width))
        if kind
        else torch.rand(rows, width).double().sub(0.4).relu()
    )
    options = {name: value for name, value in EVERYTHING.items() if draw(st.booleans())}
    options["sample_weight"] = torch.rand(rows) if draw(st.booleans()) else None
    args = (2, draw(st.integers(7, 50)), 0.02, draw(st.integers(1, 3)), draw(st.booleans()))
    ours = fit(copy.deepcopy(model).to(device, torch.float64), v, *args, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Update, "_is_native", lambda *_: False)
        patch.setattr(_backend, "cpu_isa", "baseline")
        plain = fit(model.double(), v, *args, **options)
    torch.testing.assert_close(
        ours.state_dict(), plain.state_dict(), atol=1e-9, rtol=1e-9, check_device=False
    )


@pytest.mark.parametrize("persistent", [False, True])
def test_float32_follows_float64_and_threads_change_no_bit(device, threads, persistent):
    v, start = torch.rand(150, 100).round(), rbm.RBM(100, 300)
    runs = []
    for count, dtype in [(1, torch.float32), (2, torch.float32), (2, torch.float64)]:
        threads(count)
        model = copy.deepcopy(start).to(device, dtype)
        runs.append(fit(model, v, 1, 120, persistent=persistent, **EVERYTHING).weight)
    close(runs[0], runs[2], 1e-6)
    same(runs[0], runs[1])


def test_centring_takes_the_centred_models_step():
    plain, v = make("binary"), torch.rand(50, 6).double()
    centred = copy.deepcopy(plain)
    plain.fill_grad(v, generator=seeded())
    centred.fill_grad(v, center=True, generator=seeded())
    mu, lam = v.mean(0), plain(v).mean(0).detach()

    def uncentred(w, b, c):
        return w, b - lam @ w, c - w @ mu

    point = tuple(p.detach() for p in plain.parameters())
    pulled = torch.autograd.functional.vjp(
        uncentred, point, tuple(p.grad for p in plain.parameters())
    )
    for parameter, expected in zip(centred.parameters(), uncentred(*pulled[1]), strict=True):
        close(parameter.grad, expected, 1e-12)


@pytest.mark.parametrize("kernel", [2, 5, 6])
def test_centring_leaves_a_change_of_brightness_to_the_bias_for_filters_of_any_size(kernel):
    model = rbm.ConvRBM((2, 6, 6), 3, kernel).double()
    with torch.no_grad():
        model.weight.zero_(), model.hidden_bias.zero_(), model.visible_bias.fill_(-50)
    model.fill_grad(torch.ones(4, 2, 6, 6), center=True, generator=seeded())
    close(model.weight.grad, torch.zeros_like(model.weight), 1e-12)
    assert (model.visible_bias.grad < 0).all()


@each_kind
@pytest.mark.parametrize("options", [{}, {"temperatures": 3}, {"persistent": True, "center": True}])
def test_training_raises_the_likelihood(kind, options):
    model = make(kind, 0.05)
    v = data_for(model, 200)
    before = model.log_likelihood(v).mean()
    fit(model, v, 15, 50, 0.1, **options)
    assert model.log_likelihood(v).mean() > before + 0.3
    assert len(model.history["reconstruction_error"]) == 15
    assert model.history["free_energy"][-1] == pytest.approx(model.free_energy(v).mean().item())


@each_kind
@pytest.mark.hardware
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("temperatures", [1, 2])
def test_resume_is_exact(device, size, kind, dtype, temperatures):
    options = {"persistent": True, "temperatures": temperatures, **EVERYTHING}
    v = data_for(make(kind), size(45, 15))
    whole = fit(make(kind).to(device, dtype), v, 3, 10, **options)
    part = fit(make(kind).to(device, dtype), v, 1, 10, **options)
    resumed = KINDS[kind]().to(device, dtype)
    resumed.load_state_dict(stored(part.state_dict()))
    same(fit(resumed, v, 2, 10, generator=None, **options).state_dict(), whole.state_dict())


def test_weights_alone_load_and_a_newer_format_is_refused():
    model = fit(make("binary"), torch.rand(9, 6), persistent=True)
    state = model.state_dict()
    with pytest.raises(ValueError, match="Upgrade regdeep_native"):
        model.load_state_dict({**state, "state.format": torch.tensor(4)})
    model.load_state_dict(dict(make("binary").named_parameters()))
    assert model.history["free_energy"] == []


def test_a_short_last_batch_is_weighted_as_a_mean():
    model = rbm.RBM(500, 2).requires_grad_(False)
    model.visible_bias.requires_grad_()
    fit(model, torch.full((101, 500), 0.5), 1, 100, 1.0, average=False)
    assert abs(model.visible_bias.mean()) < 0.02


def test_sample_weights_and_sparsity_take_effect():
    v = torch.eye(2).repeat(100, 1)
    model = fit(rbm.RBM(2, 3), v, 100, 50, 0.2, 5, sample_weight=[9, 1] * 100)
    close(model.sample(5000, 20).mean(0), torch.tensor([0.9, 0.1]), 0.05)
    v = torch.rand(400, 20).round()
    close(fit(rbm.RBM(20, 30), v, 40, 20, sparsity_target=0.1)(v).mean(), torch.tensor(0.1), 0.02)


def test_tempering_moves_between_modes():
    model = rbm.RBM(12, 1).requires_grad_(False)
    model.weight.fill_(6)
    model.visible_bias.fill_(-3).requires_grad_()
    model.hidden_bias.fill_(-36)
    shares = []
    for temperatures in (1, 8):
        model.state.clear()
        model.fill_grad(torch.zeros(400, 12), 300, True, temperatures=temperatures)
        shares.append(float(model.state.chains[:400].mean()))
    assert shares[0] < 0.1 and abs(shares[1] - 0.5) < 0.1


def test_a_loader_and_a_dataset_train_as_their_rows_do():
    v = data_for(make("binary"), 45)
    dataset, options = TensorDataset(v, torch.zeros(45)), {"persistent": True, "shuffle": False}
    expected = fit(make("binary"), v, 1, 10, **options).weight
    for data in (DataLoader(dataset, 10), dataset, list(v.split(10)), iter(v.split(10))):
        same(fit(make("binary"), data, 1, 10, **options).weight, expected)


def test_a_gaussian_eigen_rbm_learns_the_mean_outside_its_subspace():
    v = torch.randn(300, 6) + torch.arange(6)
    model = fit(rbm.EigenRBM(torch.eye(6)[:2], 3, "gaussian"), v, 1)
    close(model.sample(1, 1, mean=True)[0, 2:], v.mean(0)[2:], 1e-5)
    model = fit(rbm.EigenRBM(torch.eye(6)[:2], 3, "gaussian"), v, 1, **PLAIN_CD)
    close(model.visible_bias[2:], v.mean(0)[2:], 1e-5)
    close(rbm.RBM(6, 2).init_bias(v.sigmoid()).visible_bias.sigmoid(), v.sigmoid().mean(0), 1e-5)


def test_sparse_data_is_never_dense_whole():
    sparse = pytest.importorskip("scipy.sparse")
    data, model = sparse.eye(8000, format="csr"), rbm.RBM(8000, 2)
    tracemalloc.start()
    fit(model, data, 1).free_energy(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000**2


@pytest.mark.parametrize("kind", ["binary", "gaussian", "eigen"])
def test_sparse_rows_train_as_dense_ones_do_bit_for_bit(kind):
    v = data_for(make(kind), 45) * (torch.rand(45, 6) < 0.5)
    runs = [fit(make(kind), data, 2, 10, **EVERYTHING) for data in (v, v.to_sparse())]
    same(*(model.state_dict() for model in runs))


@pytest.mark.parametrize("hidden", [190, 330, 700])
def test_any_number_of_threads_adds_the_panels_alike(threads, hidden):
    v, start, runs = torch.rand(60, 1100).round(), rbm.RBM(1100, hidden), []
    fit(start, v, 1, 30)  # the first offsets come from torch's product, which follows the threads
    average = sys.platform != "win32"  # there, torch's lerp follows the threads too
    for count in (1, 2, 3):
        threads(count)
        runs.append(fit(copy.deepcopy(start), v, 1, 30, average=average).weight)
    same(runs[1:], runs[:1] * 2)


@each_kind
def test_a_stack_becomes_a_network_with_the_same_features(kind):
    stack = rbm.DBN(make(kind), rbm.RBM(4, 3).double())
    v = data_for(stack.layers[0], 30)
    alone = fit(copy.deepcopy(stack.layers[0]), v, 2, 10, generator=(generator := seeded()))
    above = fit(copy.deepcopy(stack.layers[1]), alone(v), 2, 10, generator=generator)
    close(fit(stack, v, 2, 10)(v), above(alone(v)), 1e-12)
    close(stack.to_sequential()(v), stack(v), 1e-12)
    freed = stack.to_sequential(free=True)
    close(freed(v), stack(v), 1e-12)
    assert next(freed.parameters()).numel() == stack.layers[0].weight.numel()
    network = stack.to_sequential(5)
    learned = sum(p.numel() for name, p in stack.named_parameters() if "visible" not in name)
    assert sum(p.numel() for p in network.parameters()) == learned + 4 * 5
    assert stack.sample(7, 2).shape == alone.sample(7, 1).shape


def test_a_stack_checks_its_sizes():
    assert rbm.DBN(6, 5, 4)(torch.rand(2, 6), depth=1).shape == (2, 5)
    with pytest.raises(ValueError, match="layer 1 must have 5"):
        rbm.DBN(rbm.RBM(6, 5), rbm.RBM(4, 3))
