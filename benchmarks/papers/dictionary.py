"""Singhal's deep dictionary networks, at each depth, beside their baselines, and fine-tuned."""

import resource
import statistics
import time
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from regdeep_native import dictionary, plot

from . import training
from .study import Study, spread

SIZES: dict[str, dict[str, int]] = {
    "tiny": {"train": 100, "atoms": 0, "filters": 4, "patches": 500, "iterations": 1},
    "small": {"train": 60_000, "atoms": 1200, "filters": 192, "patches": 100_000, "iterations": 5},
    "paper": {"train": 10**6, "atoms": 2400, "filters": 512, "patches": 400_000, "iterations": 15},
}
# Where a setting did better on MNIST's last 10,000 training images than the size's own.
TUNED_FOR_DIGITS = {
    ("small", "ddnn1"): {"atoms": 2000},
    ("small", "ddnn2"): {"atoms": 1600, "shared": 10},
}
NAMES = {
    "pixels": "Ridge on pixels",
    "lcksvd": "One LC-KSVD2 layer",
    "ddnn1": "DDNN1",
    "ddnn2": "DDNN2",
    "convolutional": "Convolutional layer, ridge",
}
# The paper's test errors on MNIST and on CIFAR-10.
CLAIMS = {"ddnn1": "0.40; 8.23", "ddnn2": "0.31; 6.92"}
# Beyond the paper. Each was chosen on the last 5,000 training images, shuffled for photographs.
FINE_TUNED: dict[str, dict[str, Any]] = {
    "Dense, 400 atoms": {"epochs": 5, "batch_size": 256, "lr": 0.25},
    "Convolutional, 32 and 64 atoms": {"epochs": 4, "batch_size": 64, "lr": 0.05},
    "Convolutional, 48 and 160 atoms": {"epochs": 4, "batch_size": 64, "lr": 0.15},
}


def _network(study: Study, name: str, size: dict[str, int]) -> dictionary.DeepDictionary:
    atoms, rounds = max(size["atoms"], 4 * study.classes), size["iterations"]
    if name == "pixels":
        return dictionary.DeepDictionary(dictionary.Ridge(), normalize=False)
    if name == "convolutional":
        layer = dictionary.Convolutional(size["filters"], patches=size["patches"])
        return dictionary.DeepDictionary(layer, dictionary.Ridge(3e-4))
    if name == "lcksvd":
        return dictionary.preset("ddnn2", atoms, depth=1, iterations=rounds)
    return dictionary.preset(name, atoms, iterations=rounds, shared=size.get("shared"))


def fit(study: Study, seed: int, size: dict[str, int], name: str) -> dict[str, Any]:
    train = study.train.take(slice(size["train"]))
    x, test = (part.images.to(study.device) / 255 for part in (train, study.test))
    if x.shape[1] > 1:  # photographs are mostly their mean, which would make all atoms alike
        for images in (x, test):
            images -= images.mean((1, 2, 3), keepdim=True)

    def error(scores: Tensor) -> float:
        return training.error(scores, study.test.labels)

    net, began = _network(study, name, size), time.perf_counter()
    net.fit(x, train.labels, progress=False)
    result: dict[str, Any] = {
        "minutes": (time.perf_counter() - began) / 60,
        "gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "errors": [error(net(test))],
    }
    for depth in (2, 1) if name in CLAIMS else ():
        top = dictionary.DeepDictionary(dictionary.Ridge())
        top.fit(net.encode(x, depth), train.labels, progress=False)
        result["errors"].insert(0, error(top(net.encode(test, depth))))
    if name == "ddnn2" and seed == 0:
        torch.save(net.state_dict()["layers.0.atoms"].cpu(), study.folder / "atoms.pt")
    return result


def _jittered(images: Tensor) -> Tensor:
    """Digits move by up to a pixel. Photographs move by up to two, and half are mirrored."""
    reach, (count, channels, height, width) = 1 + (images.shape[1] > 1), images.shape
    crops = F.pad(images, (reach,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    down, across = torch.randint(2 * reach + 1, (2, count), device=images.device)
    images = crops[torch.arange(count, device=images.device), :, down, across]
    mirrored = torch.rand(count, 1, 1, 1, device=images.device) < (channels > 1) / 2
    return torch.where(mirrored, images.flip(3), images)


def fine_tune(study: Study, seed: int, name: str, tiny: bool) -> dict[str, float]:
    train = study.train.shuffled(seed).take(slice(64 if tiny else None))
    x, test = (
        part.images.to(study.device) / 255
        for part in (train, study.test.take(slice(64 if tiny else None)))
    )
    options: dict[str, Any] = FINE_TUNED[name] | ({"epochs": 1} if tiny else {})
    layers: list[dictionary.Layer]
    if name.startswith("Dense"):
        mean, first = x.mean(0), 20_000
        x, test = x - mean, test - mean
        layers = [dictionary.Online(16 if tiny else 400, alpha=0.05, l2=0.05, positive=True)]
    else:
        colour, first, options = x.shape[1] > 1, 5000, options | {"augment": _jittered}
        sizes = [(48, 5, 14), (160, 3, 4)] if colour else [(32, 5, 12), (64, 5, 4)]
        common: dict[str, Any] = {
            "alpha": 0.1 if colour else 0.2,
            "patches": 500 if tiny else 20_000,
            "iterations": 5,
        }
        layers = [dictionary.Convolutional(4 if tiny else n, *rest, **common) for n, *rest in sizes]

    net, began = (
        dictionary.DeepDictionary(*layers, activation="identity", noise=0),
        time.process_time(),
    )
    net.fit(x[:first], train.labels[:first], progress=False)
    seconds, labels = time.process_time() - began, study.test.labels[: len(test)]
    before, began = training.error(net(test), labels), time.process_time()
    net.fine_tune(x, train.labels, progress=False, **options)
    seconds += time.process_time() - began
    return {"before": before, "after": training.error(net(test), labels), "seconds": seconds}


def run(study: Study) -> None:
    tuned, rows = TUNED_FOR_DIGITS if study.train.images.shape[1] == 1 else {}, []
    for name, title in NAMES.items():
        size = SIZES[study.size] | tuned.get((study.size, name), {})
        runs = study.map(fit, [{"seed": s, "size": size, "name": name} for s in study.seeds])
        errors = [spread(seeds, 2) for seeds in zip(*(r["errors"] for r in runs), strict=True)]
        minutes = statistics.fmean(r["minutes"] for r in runs)
        cost = [f"{minutes:.1f}", f"{max(r['gigabytes'] for r in runs):.1f}"]
        rows.append([title, *["", "", *errors][-3:], *cost, CLAIMS.get(name, "")])
    header = ["Network", "Ridge on layer 1", "Ridge on layer 2", "Whole"]
    header += ["Fit, minutes", "Process peak so far, GB", "Paper: MNIST; CIFAR-10"]
    study.table("Test error, %", header, rows)
    if (path := study.folder / "atoms.pt").exists():
        study.figure("atoms", plot.atoms(torch.load(path), study.train.images.shape[1:]))

    rows, names = [], list(FINE_TUNED)
    for name in names[:2] if study.train.images.shape[1] == 1 else names[2:]:
        runs = study.map(
            fine_tune,
            [{"seed": s, "name": name, "tiny": study.size == "tiny"} for s in study.seeds],
        )
        errors = [spread((r[key] for r in runs), 2) for key in ("before", "after")]
        rows.append([name, *errors, f"{statistics.fmean(r['seconds'] for r in runs):.0f}"])
    study.table(
        "Fine-tuned end to end: test error, %",
        ["Network", "Start", "Fine-tuned", "CPU seconds"],
        rows,
    )
