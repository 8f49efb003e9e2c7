"""Masks, signs, penalties, sparse output, gradients, and the limits of float32."""

import signal
import threading
import time
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import regdeep_native
from regdeep_native import _C, ops, reference

from ..emulator.device import emulated_gpu
from ..helpers import FLOAT_DTYPES, close, same, seeded
from .test_sparse import problem

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


def ramp(count, low, high, like):
    return torch.linspace(low, high, count, dtype=torch.float64).to(like.device)


CODERS = {
    "omp": lambda k, x, d, **more: k.omp(x, d, 4, **more),
    "positive omp": lambda k, x, d, **more: k.omp(x, d, 5, positive=True, **more),
    "tols": lambda k, x, d, **more: k.omp(x, d, tol=ramp(len(x), 0.5, 3, x), **more),
    "weighted": lambda k, x, d, **more: k.lasso(x, d, ramp(len(d), 0.5, 2, x), **more),
    "elastic": lambda k, x, d, **more: k.lasso(x, d, 0.3, l2=2.0, positive=True, **more),
}
TWINS = {}
each_coder = pytest.mark.parametrize("coder", CODERS.values(), ids=CODERS)


def known(x):
    return torch.rand(x.shape, generator=seeded(5)) < 0.7


@each_coder
@pytest.mark.small
@pytest.mark.parametrize("masked", [False, True])
def test_codes_and_gradients_match_the_twin(device, coder, masked):
    x, d = problem(3, 37, 21)
    mask, slopes = known(x) if masked else None, torch.randn(3, 37, generator=seeded(1)).double()
    x = x.where(mask, torch.nan) if masked else x

    def run(kernels, place, dtype):
        inputs = [part.to(place, dtype, copy=True).requires_grad_() for part in (x, d)]
        z = coder(kernels, *inputs, mask=mask.to(place) if masked else None, differentiable=True)
        return z, *torch.autograd.grad(z, inputs, slopes.to(place, dtype))

    if (coder, masked) not in TWINS:  # they are slow, and the same for every backend
        TWINS[coder, masked] = run(reference, "cpu", torch.float64)
    expected = TWINS[coder, masked]
    assert all(part.any() for part in expected)
    for dtype, atol in ((torch.float64, 1e-6), (torch.float32, 1e-4)):
        for ours, twin in zip(run(ops, device, dtype), expected, strict=True):
            close(ours, twin, atol)


@pytest.mark.parametrize("alpha", [torch.tensor(0.4), torch.linspace(0.2, 0.6, 7)])
def test_the_gradient_is_that_of_finite_differences(alpha):
    x, d = (part.requires_grad_() for part in problem(1, 7, 9))
    options = {"mask": known(x), "differentiable": True}
    inputs = x, d, alpha.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda *a: ops.lasso(*a, l2=0.1, **options), inputs)
    assert torch.autograd.gradcheck(lambda *a: ops.omp(*a, 2, **options), inputs[:2])
    assert not ops.lasso(*inputs).requires_grad and not ops.omp(x, d, 2).requires_grad


@pytest.mark.once
def test_the_gradient_of_alpha_alone(device):
    x, d = problem(3, 20, 9)
    found = []
    for kernels, place in ((ops, device), (reference, "cpu")):
        alpha = ramp(20, 0.3, 1, x).to(place).requires_grad_()
        kernels.lasso(
            x.to(place), d.to(place), alpha, differentiable=True
        ).square().sum().backward()
        found.append(alpha.grad)
    close(*found, 1e-6)


@each_coder
def test_a_mask_is_as_if_the_columns_were_left_out(coder):
    x, d = problem(1, 40, 24)
    mask = known(x)
    close(coder(ops, x, d, mask=mask), coder(ops, x[:, mask[0]], d[:, mask[0]]), 1e-10)
    assert not coder(ops, x / 0, d, mask=torch.zeros_like(mask)).any()
    with pytest.raises(ValueError, match="x must be finite"):
        coder(ops, x / 0, d, mask=mask)


@pytest.mark.small
@pytest.mark.once
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 45), st.integers(1, 20), st.integers(0, 99)),
    st.sampled_from([0.0, 1e-3, 0.3]),
    st.sampled_from([0.0, 0.5]),
    st.booleans(),
    st.booleans(),
)
def test_the_masked_elastic_net_is_optimal(device, shape, alpha, l2, positive, ties):
    x, d = (part.round() if ties else part for part in problem(*shape))
    mask, alphas = known(x), alpha * ramp(len(d), 0, 1, x)
    options = {"l2": l2, "positive": positive, "mask": mask.to(device)}
    z = ops.lasso(x.to(device), d.to(device), alphas, **options).cpu()
    pull = (x - z @ d) * mask @ d.T - l2 * z
    off = ((pull if positive else pull.abs()) - alphas).relu()
    assert torch.where(z == 0, off, (pull - alphas * z.sign()).abs()).max() < 1e-8


@pytest.mark.small
@pytest.mark.once
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 45), st.integers(1, 20), st.integers(0, 99)),
    st.sampled_from(FLOAT_DTYPES),
    st.booleans(),
    st.booleans(),
)
def test_omp_without_a_limit_leaves_nothing_that_an_atom_could_fit(
    device, shape, dtype, positive, masked
):
    x, d = (part.round() for part in problem(*shape))  # with copies, zero atoms and ties
    mask = known(x) | (not masked)
    options = {"positive": positive, "mask": mask.to(device) if masked else None}
    z = ops.omp(x.to(device, dtype), d.to(device, dtype), min(d.shape), **options).cpu().double()
    pull = (x - z @ d) * mask @ d.T
    assert (pull if positive else pull.abs()).max() < 1e4 * torch.finfo(dtype).eps
    assert not (positive and (z < 0).any())


@each_coder
@pytest.mark.once
def test_sparse_output(device, coder):
    x, d = (part.to(device, torch.float32) for part in problem(4, 37, 21))
    x[1] = 0
    z = coder(ops, x, d, layout=torch.sparse_csr)
    parts = (part.cpu() for part in (z.crow_indices(), z.col_indices(), z.values()))
    checked = torch.sparse_csr_tensor(*parts, z.shape, check_invariants=True)
    same(checked.to_dense(), coder(ops, x, d).cpu())
    assert checked.values().all()
    assert coder(ops, x[:0], d, layout=torch.sparse_csr).shape == (0, 37)


def test_chunks_of_other_data_share_one_gram_matrix():
    x, d = (part.float() for part in problem(2500, 2048, 3))
    tols, mask, frozen = torch.rand(2500), known(x), x.numpy().copy()
    frozen.flags.writeable = False
    expected = ops.omp(x, d, 2, tol=tols)
    with mock.patch.object(_C, "correlate", wraps=_C.correlate) as product:
        same(ops.omp(frozen, d, 2, tol=tols.numpy(), layout=torch.sparse_csr).to_dense(), expected)
    assert [len(call.kwargs["input"]) for call in product.call_args_list] == [1024, 2048, 1024, 452]
    same(ops.omp(frozen, d, 2, mask=mask.numpy()), ops.omp(x, d, 2, mask=mask.T.contiguous().T))


def smooth(rows, atoms, features):
    """Atoms that span their space, but barely: its last directions are a ten-thousandth as long."""
    scales = torch.logspace(0, -4, features)
    x, d = (part.float() for part in problem(rows, atoms, features))
    return F.normalize(x * scales**0.25), F.normalize(d * scales)


@pytest.mark.once
@pytest.mark.parametrize("masked", [False, True])
def test_float32_meets_tol_on_nearly_dependent_atoms(device, masked):
    x, d = smooth(3, 40, 24)
    mask = known(x) | (not masked)
    for tol in (0.2, 0.02, 0.002):
        options = {"tol": tol, "relative": True, "mask": mask.to(device) if masked else None}
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            z = ops.omp(x.to(device), d.to(device), **options).cpu().double()
            regdeep_native.synchronize()
        assert (
            ((x - z @ d.double()) * mask).norm(dim=1) <= 1.01 * tol * (x * mask).norm(dim=1)
        ).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("alpha", [0.0, 1e-6, 1e-4])
def test_the_float32_lasso_on_nearly_dependent_atoms(alpha):
    x, d = smooth(5, 40, 24)
    found = [ops.lasso(x.to(t), d.to(t), alpha).double() for t in FLOAT_DTYPES]
    costs = [(x - z @ d.double()).square().sum(1) / 2 + alpha * z.abs().sum(1) for z in found]
    # Codes of ten thousand are rounded to float32, which leaves its own residual.
    rounding = (torch.finfo(torch.float32).eps * found[0].norm(dim=1)).square()
    assert (costs[0] - costs[1] < 1e-7 + rounding).all() and rounding.max() < 1e-4


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_atoms_beyond_any_precision_never_give_a_code_worse_than_none(dtype):
    for seed in range(20):
        x, d = problem(4, 60, 50, seed)
        d, mask = d.cumsum(1).cumsum(1).cumsum(1), known(x) | bool(seed % 2)
        options = {"mask": None if seed % 2 else mask}
        for z in (
            ops.lasso(x.to(dtype), d.to(dtype), 1e-4, **options),
            ops.omp(x.to(dtype), d.to(dtype), 50, positive=True, **options),
        ):
            assert (((x - z.double() @ d) * mask).norm(dim=1) < (x * mask).norm(dim=1)).all()


@pytest.mark.once
def test_atoms_of_very_unequal_length(device):
    x, d = problem(2, 12, 16)
    lengths = torch.logspace(-1, 5, 12, dtype=torch.float64)[torch.randperm(12, generator=seeded())]
    narrow = x.to(device, torch.float32), (d * lengths[:, None]).to(device, torch.float32)
    close(ops.omp(*narrow, 6).cpu() * lengths, reference.omp(x, d, 6), 1e-5)
    close(ops.lasso(*narrow, 0.1).cpu() * lengths, reference.lasso(x, d, 0.1 / lengths), 1e-5)

    z, d = ops.group_lasso(*narrow, 3, 0.1).cpu().double(), d * lengths[:, None]
    assert z.all()
    pull = (x - z @ d) @ d.T - 0.1 * F.normalize(z.view(2, 4, 3), dim=2, eps=1e-30).flatten(1)
    assert (pull / d.norm(dim=1)).abs().max() < 1e-3


@pytest.mark.once
@pytest.mark.parametrize("options", [{}, {"positive": True}, {"mask": np.ones((5, 20), bool)}])
def test_a_code_that_misses_tol_gives_a_warning(device, options):
    x, d = (part.to(device, torch.float32) for part in problem(5, 3, 20))
    d = torch.cat([d, d])
    with pytest.warns(UserWarning if x.is_cpu else RuntimeWarning, match="stop short of tol"):
        ops.omp(x, d, tol=1e-6, **options)
        regdeep_native.synchronize()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ops.omp(x, d, 6, **options)
        ops.omp(d[:1].expand(5, 20), d, tol=0.0, **options)
        regdeep_native.synchronize()


@pytest.mark.cuda
@pytest.mark.parametrize("limits", [{"sparsity": 32}, {"tol": 0.2, "relative": True}])
def test_a_gpus_pursuit_at_the_limit_of_its_registers(device, limits):
    x, d = problem(2, 100, 70)  # under this tol, codes outgrow the registers
    z = ops.omp(x.to(device, torch.float32), d.to(device, torch.float32), **limits)
    close(z, reference.omp(x, d, **limits), 1e-5)
    assert (z != 0).sum(1).min() >= 32


@pytest.mark.cuda
def test_a_gpu_reports_a_bad_alpha_later(device):
    x, d = (part.to(device) for part in problem(2, 6, 5))
    with pytest.raises(ValueError, match="alpha must be finite and at least 0"):
        assert ops.lasso(x, d, -d[:, 0].abs()).isnan().all()
        regdeep_native.synchronize()


def test_a_gpu_does_not_wait_for_a_mask_or_a_gradient():
    with emulated_gpu() as counts:
        x, d = (part.cuda().requires_grad_() for part in problem(2, 6, 5))
        waits = counts()[1]
        ops.lasso(x, d, d[:, 0].abs(), mask=x > 0, differentiable=True).sum().backward()
        assert counts()[1] == waits


def test_the_operators_are_well_formed_and_compile():
    x, d = problem(4, 6, 5)
    operators, mask, z = torch.ops.regdeep_native, known(x), ops.lasso(x, d, 0.1)
    torch.library.opcheck(operators.lasso, (x, d, 0.0, True, d[:, 0].abs(), 0.1), {"mask": mask})
    torch.library.opcheck(operators._code_gradients, (z, x, d, z, 0.0, None, [True, False, True]))

    def loss(d):
        return ops.lasso(x, d, 0.1, differentiable=True).square().sum()

    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    same(*(torch.autograd.grad(f(d.requires_grad_()), d) for f in (compiled, loss)))


@pytest.mark.parametrize("kernels", [ops, reference])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, x, d: k.omp(x, d, 1, mask=x), "mask must hold bools"),
        (lambda k, x, d: k.omp(x.numpy(), d, 1, mask=x.numpy()), "mask must hold bools"),
        (lambda k, x, d: k.omp(x, d, 1, mask=x[0] > 0), "mask must have the shape of x"),
        (lambda k, x, d: k.lasso(x.numpy(), d, 1, mask=x[1:] > 0), "mask must have the shape"),
        (lambda k, x, d: k.omp(x, d, tol=[1, 2]), "one for each of 4 rows"),
        (lambda k, x, d: k.omp(x, d, tol=-x[:, 0].abs()), "tol must be finite and at least 0"),
        (lambda k, x, d: k.omp(x, d, tol=-1.0), "tol must be finite and at least 0"),
        (lambda k, x, d: k.lasso(x, d, x[0]), "one for each of 6 atoms"),
        (lambda k, x, d: k.lasso(x, d, d[:, 0] / 0), "alpha must be finite"),
        (lambda k, x, d: k.lasso(x, d, 1, l2=-1), "l2 must be"),
        (lambda k, x, d: k.lasso(x, d, 1, layout=torch.sparse_coo), "layout must be"),
    ],
)
def test_bad_input(kernels, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(kernels, *problem(4, 6, 5))


@pytest.mark.parametrize("count", [1, 2])
def test_ctrl_c_stops_one_long_signal(count, threads):
    """With two threads, the long signal may fall to the one that cannot see signals."""
    threads(count)
    (x, d), sent = problem(2, 300, 40), []
    x[0] = 0

    def press():
        sent.append(time.process_time())
        signal.raise_signal(signal.SIGINT)

    before, timer = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        threading.Timer(0.1, press),
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            ops.group_lasso(x, d.cumsum(0), 3, 1e-9, tol=0.0, max_iter=10**7)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)
    assert time.process_time() - sent[0] < 1
