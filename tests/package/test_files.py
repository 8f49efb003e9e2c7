"""`save` and `load` do with files, and with torch's layers, what `torch.save` would."""

import contextlib
import errno
import inspect
import io
import os
import stat
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from regdeep_native import load, rbm, save
from regdeep_native._state.classes import CONTAINERS, is_ours, known_classes

from ..helpers import posix, same


def again(model):
    save(model, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


def test_an_open_file_is_read_from_where_it_stands():
    model, file = rbm.RBM(4, 3), io.BytesIO()
    file.write(b"a header")
    save(model, file)
    file.seek(8)
    same(load(file).weight, model.weight)
    for call in (lambda: save(model, io.StringIO()), lambda: load(io.StringIO()), lambda: load(3)):
        with pytest.raises(TypeError, match="binary mode"):
            call()


@posix
def test_a_pipe_carries_a_model_and_stays_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    model = rbm.RBM(300, 100)
    writer = threading.Thread(target=save, args=(model, path), daemon=True)
    writer.start()
    same(load(path).weight, model.weight)
    writer.join()
    assert stat.S_ISFIFO(path.stat().st_mode)


def test_a_write_protected_file_stays(tmp_path, monkeypatch):
    (path := tmp_path / "model.pt").write_text("old")
    path.chmod(0o444)
    # root may write to anything, under Wine too, so stand in for the system's refusal.
    with contextlib.suppress(PermissionError), path.open("ab"):

        def refuse(self, mode="r", *args, plain=Path.open, **kwargs):
            if "r" not in mode and not self.stat().st_mode & 0o200:
                raise PermissionError(errno.EACCES, "Permission denied")
            return plain(self, mode, *args, **kwargs)

        monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(PermissionError):
        save(rbm.RBM(4, 3), path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("space", [0, 500, 100_000])
def test_a_full_disk_is_an_os_error(space):
    class Disk(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > space:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    with pytest.raises(OSError, match="No space left"):
        save(rbm.RBM(300, 300), Disk())


@pytest.mark.parametrize("bits", [[4], pytest.param(range(8), marks=pytest.mark.slow)])
def test_no_flipped_bit_of_the_directory_changes_the_model(bits):
    model = nn.Linear(30, 20, bias=False)
    save(model, file := io.BytesIO())
    data = file.getvalue()
    for place in range(data.index(b"PK\x01\x02"), len(data)):
        for bit in bits:
            damaged = bytearray(data)
            damaged[place] ^= 1 << bit
            try:
                loaded = load(io.BytesIO(damaged))
            except ValueError:
                continue
            same(loaded.weight, model.weight)


def test_the_global_generator_is_neither_drawn_from_nor_set(monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4), rbm.RBM(4, 3), nn.Embedding(5, 2), nn.Conv1d(1, 1, 1))
    before = torch.get_rng_state()
    monkeypatch.delattr(torch, "set_rng_state")  # which would rewind another thread's draws
    same(again(model).state_dict(), model.state_dict())
    same(torch.get_rng_state(), before)


def test_many_tied_layers_fill_no_memory_of_their_own():
    layers = [nn.Linear(500, 500, bias=False, device="meta") for _ in range(100)]
    weight = nn.Parameter(torch.randn(500, 500))
    for layer in layers:
        layer.weight = weight
    called = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            called.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with Watcher():
        loaded = again(nn.Sequential(*layers))
    assert all(layer.weight is loaded[0].weight for layer in loaded)
    same(loaded[0].weight, weight)
    assert "empty" in called and not [name for name in called if "uniform" in name]


TORCH_LAYERS = {
    name: kind
    for name, kind in known_classes().items()
    if not is_ours(kind) and kind not in CONTAINERS and "Lazy" not in name
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TORCH_LAYERS)
def test_each_of_torchs_layers(name):
    parameters = inspect.signature(TORCH_LAYERS[name]).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    given = {key: (1, 2) if key == "unflattened_size" else 2 for key in needed}
    layer = TORCH_LAYERS[name](**given, **({"output_size": 1} if "Fractional" in name else {}))
    loaded = again(layer)
    assert repr(loaded) == repr(layer)
    same(loaded.state_dict(), layer.state_dict())
