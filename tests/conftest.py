"""The `device` fixture runs a test on each device, and with --all on every backend."""

import contextlib
import os
import signal

import pytest
import torch
import torch._dynamo  # it notes Tensor's attributes once, and must not see the test device's
from hypothesis import HealthCheck, settings

import regdeep_native
from regdeep_native import _C
from regdeep_native._kernels import _backend

from .emulator.device import AVAILABLE, emulated_gpu

EMULATED = ["emulated", "emulated-shuffled"]
GPU = ["cuda"] if _C.cuda_table and torch.cuda.is_available() else []
BACKENDS = [*_backend.CPU_TABLES, *EMULATED, *GPU]

# A job that a script starts in the background ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("MPLBACKEND", "agg")
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=300, derandomize=False
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--backend", action="append", choices=BACKENDS, help="run only the tests of this backend"
    )
    parser.addoption("--all", action="store_true", help="every backend, and the slow tests too")
    parser.addoption("--emulator", help="a build of the emulator to use in place of the plain one")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "hardware: large, so the emulator runs it with --all, at the small `size`"
    )
    config.addinivalue_line("markers", "slow: runs only with --all")
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "cuda: about the CUDA path alone, emulated or real")
    config.addinivalue_line("markers", "once: too slow for every backend, so one of each device")
    config.addinivalue_line("markers", "small: quick enough to run under a sanitizer")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        every = metafunc.config.getoption("all") or metafunc.config.getoption("backend")
        names = BACKENDS if every else [BACKENDS[0], EMULATED[1], *GPU]
        if metafunc.definition.get_closest_marker("hardware"):
            names = [BACKENDS[0], pytest.param(EMULATED[1], marks=pytest.mark.slow), *GPU]
        if metafunc.definition.get_closest_marker("once"):
            names = [BACKENDS[0], EMULATED[1], *GPU]
        if metafunc.definition.get_closest_marker("cuda"):
            names = [EMULATED[1], *GPU]
        if metafunc.definition.get_closest_marker("gpu"):
            names = GPU or [pytest.param("cuda", marks=pytest.mark.skip(reason="no GPU"))]
        if not AVAILABLE:
            names = [name for name in names if name in (*_backend.CPU_TABLES, *GPU)]
        metafunc.parametrize("backend", names)


def pytest_collection_modifyitems(config, items):
    # The longest tests go first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: item.path.stem not in ("test_distributed", "test_emulator"))
    if not config.getoption("all"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if wanted := config.getoption("backend"):
        params = (getattr(getattr(item, "callspec", None), "params", {}) for item in items)
        items[:] = [
            item for item, p in zip(items, params, strict=True) if p.get("backend") in wanted
        ]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def device(backend, request, monkeypatch):
    place = contextlib.nullcontext()
    if backend in EMULATED:
        # With one multiprocessor, every product takes the large tiles.
        schedule, processors = ("shuffled", 132) if "shuffled" in backend else ("in order", 1)
        place = emulated_gpu(schedule, request.config.getoption("emulator"), processors)
        monkeypatch.setattr(
            torch.library,
            "opcheck",
            lambda *_, **__: pytest.skip("the emulator has no fake tensors"),
        )
    elif backend != "cuda":
        monkeypatch.setattr(_backend, "cpu_isa", backend)
    # In this mode torch fills `empty` tensors with NaN, so an element that a kernel skips shows.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    with place:
        yield torch.device("cpu" if backend in _backend.CPU_TABLES else "cuda")
        torch._C._set_deterministic_algorithms(False)
        regdeep_native.synchronize()  # no fault is left for the next test


@pytest.fixture
def size(backend):
    """`size(full, small)` is `small` on the emulator, and `full` on a real device."""
    return lambda full, small: small if backend in EMULATED else full


@pytest.fixture
def released_centring(monkeypatch):
    """Stored results of further training are from releases that centred on all of the pixels."""
    monkeypatch.setattr("regdeep_native.rbm._energy.ConvEnergy.coverage", 1.0)


@pytest.fixture
def threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
