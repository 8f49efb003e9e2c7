"""The loaders of torchvision, on small files in the published formats."""

import hashlib
import pickle
import sys

import numpy as np
import pytest
import torch

from examples import datasets

from ..helpers import same

LABELS = np.array([0, 1, 9])


def pixels(side):
    return np.random.default_rng(0).integers(0, 256, (3, 3, side, side), dtype=np.uint8)


def write(path):
    if path.suffix == ".mat":
        from scipy.io import savemat

        savemat(path, {"X": pixels(32).transpose(2, 3, 1, 0), "y": [[10], [1], [9]]})
    elif path.name.endswith("X.bin"):
        path.write_bytes(pixels(96).swapaxes(2, 3).tobytes())
    elif path.name.endswith("y.bin"):
        path.write_bytes(bytes((LABELS + 1).tolist()))
    else:
        batch = {"data": pixels(32).reshape(3, -1), "labels": LABELS.tolist()}
        path.write_bytes(pickle.dumps({**batch, "label_names": [], "fine_label_names": []}))
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100", "SVHN", "STL10"])
def test_a_download_loads_and_a_truncated_file_is_named(tmp_path, monkeypatch, name):
    kind = getattr(pytest.importorskip("torchvision").datasets, name)
    folder = tmp_path / getattr(kind, "base_folder", "")
    folder.mkdir(exist_ok=True)
    for part in ("train", "test"):
        if name == "SVHN":
            path = folder / f"{part}_32x32.mat"
            monkeypatch.setitem(kind.split_list, part, ["", path.name, write(path)])
        else:
            files = [[file, write(folder / file)] for file, _ in getattr(kind, f"{part}_list")]
            monkeypatch.setattr(kind, f"{part}_list", files)
            path = folder / files[0][0]
    if hasattr(kind, "meta"):
        monkeypatch.setitem(kind.meta, "md5", write(folder / kind.meta["filename"]))

    for split in (*datasets.load(tmp_path), *datasets.load(folder)):
        same(split.images[:3], torch.from_numpy(pixels(96 if name == "STL10" else 32)))
        same(split.labels[:3], torch.from_numpy(LABELS))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(datasets.DataError, match=path.name):
        datasets.load(tmp_path)


def test_a_download_without_torchvision_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    (tmp_path / "stl10_binary").mkdir()
    with pytest.raises(datasets.DataError, match=r"holds STL10\. Install torchvision"):
        datasets.load(tmp_path)
