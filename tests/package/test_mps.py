"""A tensor on Apple's GPU is served by torch's own operators, or is told to go to the CPU."""

import pytest
import torch
from torch.utils.data import DataLoader

from regdeep_native import dictionary, rbm

from ..emulator.device import emulated_mps
from .cuda_cases import STEPS, WHOLE, Data

CASES = STEPS | WHOLE
# Those that need neither a kernel nor float64, or that work on the CPU whatever they are given.
SERVED = {"multiscale.cnn", "multiscale.fuse_decisions", "multiscale.fit_svm", "crf.rloss_factor"}
SERVED |= {"stagewise.soften_labels", "stagewise.agreement", "reference.SGD"}
SERVED |= {"reference.bilateral_filter", "reference.bilateral_scale_space", "reference.draw_units"}
SERVED |= {"reference.gibbs_sample", "reference.contrastive_divergence"}
SERVED |= {name for name in CASES if name.startswith(("estimators.", "plot."))}
SERVED -= {"estimators.DeepDictionaryClassifier", "plot.atoms", "plot.history"}  # fitted on mps


def outcome(call):
    """Any error but ours fails the test."""
    with emulated_mps():
        try:
            call()
        except ValueError as error:
            assert "Apple's GPU" in str(error) and ".cpu()" in str(error)
            return "refused"
    return "served"


@pytest.mark.parametrize("name", CASES)
def test_every_public_call(name):
    def call():
        result = CASES[name](Data("mps", dtype=torch.float32))
        return result() if name in STEPS else result

    assert outcome(call) == ("served" if name in SERVED else "refused")


RBM_CALLS = {
    "forward": lambda model, v: model(v),
    "free_energy": lambda model, v: model.free_energy(v),
    "init_bias": lambda model, v: model.init_bias(v, sample_weight=[1] * len(v)),
    "fit": lambda model, v: model.fit(v, 1, progress=False),
    "fit, from a loader": lambda model, v: model.fit(DataLoader(v.cpu(), 4), 1, progress=False),
    "fit, on float64": lambda model, v: model.fit(v.cpu().double().numpy(), 1, progress=False),
    "fill_grad": lambda model, v: model.fill_grad(v),
    "sample": lambda model, v: model.sample(2, 2),
    "inpaint": lambda model, v: model.inpaint(v, v > 0, 2),
    "pseudo_likelihood": lambda model, v: model.pseudo_likelihood(v),
    "log_partition": lambda model, v: model.log_partition(progress=False),
    "log_partition, by AIS": lambda model, v: model.log_partition("ais", data=v, progress=False),
    "log_likelihood": lambda model, v: model.log_likelihood(v),
}


@pytest.mark.parametrize("name", RBM_CALLS)
def test_each_method_of_an_rbm_that_was_fitted_on_the_cpu(name):
    bits = Data("cpu", dtype=torch.float32).bits
    model = rbm.RBM(6, 4).fit(bits, 1, progress=False)
    expected = "served" if name in ("forward", "free_energy", "pseudo_likelihood") else "refused"
    assert outcome(lambda: RBM_CALLS[name](model.to("mps"), bits.to("mps"))) == expected


@pytest.mark.parametrize("layer", [lambda: dictionary.KSVD(4, 2), lambda: dictionary.NMF(2)])
def test_a_dictionary_that_was_fitted_on_the_cpu(layer):
    bits = Data("cpu", dtype=torch.float32).bits
    model = layer().fit(bits, progress=False)
    assert outcome(lambda: torch.nn.Sequential(model).to("mps")) == "refused"
    assert all(buffer.is_cpu for buffer in model.buffers())
