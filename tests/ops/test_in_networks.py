"""Every op inside a network that is compiled or exported, and under torch's transforms."""

import shutil
import sys

import pytest
import torch
from torch import nn

from regdeep_native import crf, multiscale, ops, reference

from ..helpers import close, picture, same

RAW = torch.ops.regdeep_native
GUIDED = {
    "fast": lambda k, x, guide: k.fast_bilateral_filter(x, 0.3, 3.0, guide=guide),
    "masked": lambda k, x, guide: k.bilateral_filter(x, 1, 0.3, mask=guide[:, 0] > 0.1),
    "upsampled": lambda k, x, guide: k.joint_upsample(x[..., ::2, ::2], guide, 0.3, radius=1),
    "crf": lambda k, x, guide: k.dense_crf(
        x, guide, 2, sigma_space=3.0, sigma_range=0.3, weight=1.0
    ),
    "loss": lambda k, x, guide: k.crf_loss(x.softmax(1), guide, sigma_range=0.3),
}


class Filters(nn.Module):
    """Each filter lies between two convolutions."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 2, 1)
        self.exact = multiscale.BilateralFilter(1, 0.5, learnable=True)
        self.scales, self.after_scales = (
            multiscale.ScaleSpace(2, 1, as_channels=True),
            nn.Conv2d(16, 2, 1),
        )
        self.field = crf.DenseCRF(
            1, sigma_space=3.0, weight=1.0, compatibility=torch.rand(8, 8), learnable=True
        )

    def forward(self, image):
        x = self.first(image)
        results = [
            self.exact(x),
            self.field(x, image),
            ops.fast_bilateral_filter(x, 0.5, 3.0, distance="channel"),
            *(GUIDED[name](ops, x, image) for name in ("fast", "masked", "upsampled")),
        ]
        total = sum(map(self.last, results)) + self.after_scales(self.scales(x))
        return total + ops.crf_loss(x.softmax(1), image)


def gradients(run, network, image):
    return torch.autograd.grad(run(image).mean(), list(network.parameters()))


inductor = pytest.mark.skipif(
    sys.platform == "win32" and not shutil.which("cl"), reason="Inductor needs MSVC on PATH"
)


@inductor
@pytest.mark.hardware
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_inductor_trains_a_network_at_dynamic_sizes(device, whole):
    layers = (
        nn.Conv2d(3, 8, 3),
        multiscale.BilateralFilter(1, 0.5, learnable=True),
        nn.Conv2d(8, 2, 1),
    )
    network = (Filters() if whole else nn.Sequential(*layers)).to(device)
    # Vector code would take twice as long to compile, and the operators' calls are the same.
    compiled = torch.compile(network, fullgraph=True, dynamic=True, options={"cpp.simdlen": 1})
    image = picture(2, 3, 10, 14).to(device)
    ours, expected = (gradients(run, network, image) for run in (compiled, network))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_no_filter_fixes_a_size():
    """Inductor's own backward pass of a convolution does, so it is left out."""
    network, image = Filters(), picture(5, 3, 18, 12)
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    gradients(compiled, network, picture(2, 3, 10, 14))
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = gradients(compiled, network, image)
    torch.testing.assert_close(ours, gradients(network, network, image))


@inductor
@pytest.mark.hardware
def test_samplers_and_coders_in_a_compiled_network(device):
    layer, atoms = nn.Linear(5, 6).to(device), torch.randn(8, 6, device=device)
    rbm = 1e4 * atoms, atoms[0], atoms[:, 0]  # so steep that chance plays no part

    def run(x):
        hidden = layer(x)
        on = (hidden > 0).float()
        drawn = ops.gibbs_sample(on, *rbm, 2)[0] + ops.draw_units(1e6 * hidden.detach())
        codes = ops.omp(hidden, atoms, 2) + ops.lasso(hidden, atoms, 0.1)
        codes = codes + ops.group_lasso(hidden, atoms, 2, 0.1)
        return (codes @ atoms + drawn) * hidden + ops.contrastive_divergence(on, *rbm)[1]

    compiled = torch.compile(run, fullgraph=True, dynamic=True, options={"cpp.simdlen": 1})
    for again, rows in enumerate([3, 7]):
        x = torch.randn(rows, 5, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if again else "default"):
            ours = torch.autograd.grad(compiled(x).sum(), layer.weight)[0]
        close(ours, torch.autograd.grad(run(x).sum(), layer.weight)[0], 1e-4)


@pytest.mark.hardware
def test_opcheck(device):
    def tracked(*shape, dtype=torch.float32):
        return (picture(*shape, seed=sum(shape)) + 0.2).to(device, dtype).requires_grad_()

    def table(columns):
        return tracked(2, columns, dtype=torch.float64)

    x, guide, mask = tracked(2, 3, 5, 6), tracked(2, 2, 5, 6), tracked(2, 1, 5, 6)
    last = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    for op, args in [
        (RAW.fast_bilateral, (last, guide, mask, table(4), True, "auto")),
        (RAW.dense_crf, (x, guide, mask > 0.3, table(4), table(2), table(2), tracked(2, 3, 3), 2)),
        (RAW._check_sample, (x.detach(), None, 0)),
        (RAW._potts_energy, (x, guide.detach(), None, table(4).detach(), True)),
        (
            RAW.joint_mean,
            (last, tracked(2, 2, 7, 8), mask, table(4), [1, 1], "disc", "l1", "none", True, True),
        ),
    ]:
        torch.library.opcheck(op.default, args)


@pytest.mark.hardware
@pytest.mark.parametrize("name", GUIDED)
def test_autocast_changes_nothing(device, name):
    x, guide = (picture(2, 3, 6, 8, seed=s).to(device) for s in (0, 1))
    plain = GUIDED[name](ops, x.requires_grad_(), guide)
    with torch.autocast(device.type, torch.bfloat16):
        under = GUIDED[name](ops, x, guide)
        same(
            torch.autograd.grad(under.square().sum(), x),
            torch.autograd.grad(plain.square().sum(), x),
        )
    same(under, plain)


@pytest.mark.parametrize("name", GUIDED)
def test_gradients_for_each_sample(name):
    def loss(x, guide, module=ops):
        return GUIDED[name](module, x, guide).square().sum()

    xs, guides = (picture(2, 1, 2, 4, 6, seed=s).double() for s in (0, 1))
    ours = torch.vmap(torch.func.grad(loss))(xs, guides)
    for x, guide, gradient in zip(xs, guides, ours, strict=True):
        close(gradient, torch.autograd.grad(loss(x.requires_grad_(), guide, reference), x)[0], 1e-9)


@pytest.mark.parametrize("name", GUIDED)
def test_a_second_derivative_is_refused(name):
    x = picture(1, 2, 4, 6).requires_grad_()
    loss = GUIDED[name](ops, x, picture(1, 3, 4, 6)).square().sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.slow
def test_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    network = nn.Sequential(
        nn.Conv2d(3, 2, 3, padding=1),
        multiscale.BilateralFilter(1, 0.3, learnable=True, window="disc", distance="l2"),
        multiscale.ScaleSpace(2, (0, 1), as_channels=True),
        nn.Conv2d(4, 1, 1),
    ).eval()
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    path, other = tmp_path / "network.onnx", picture(3, 3, 11, 7)
    torch.onnx.export(network, (picture(2, 3, 8, 9),), path, dynamo=True, dynamic_shapes=(sizes,))
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {session.get_inputs()[0].name: other.numpy()})
    close(torch.from_numpy(result), network(other), 1e-5)
