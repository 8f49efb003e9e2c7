"""Singhal's deep dictionary networks, at each depth, beside their baselines, and fine-tuned."""

import statistics
import sys
import time
from typing import Any

import psutil
import torch
from torch import Tensor

from regdeep_native import dictionary, plot

from . import paired, training
from .jobs import Data
from .study import Study, column, spread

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
    "ddnn3": "DDNN3",
    "convolutional": "Convolutional layer, ridge",
}
# The paper's test errors on MNIST and on CIFAR-10.
CLAIMS = {"ddnn1": "0.40; 8.23", "ddnn2": "0.31; 6.92", "ddnn3": ""}
# The strength of the ridge classifiers in every study.
_STRENGTH = 0.01
# The images, and the first layer's atoms, of the paired runs.
PAIRED = {"tiny": (40, 40), "small": (10_000, 400), "paper": (60_000, 1200)}
# Beyond the paper. Each was chosen on the last 5,000 training images, shuffled for photographs.
FINE_TUNED: dict[str, dict[str, Any]] = {
    "Dense, 400 atoms": {"epochs": 5, "batch_size": 256, "lr": 0.25},
    "Convolutional, 32 and 64 atoms": {"epochs": 4, "batch_size": 64, "lr": 0.05},
    "Convolutional, 48 and 160 atoms": {"epochs": 4, "batch_size": 64, "lr": 0.15},
}


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _network(data: Data, name: str, size: dict[str, int]) -> dictionary.DeepDictionary:
    atoms, rounds = max(size["atoms"], 4 * data.classes), size["iterations"]
    if name == "pixels":
        return dictionary.DeepDictionary(dictionary.Ridge(_STRENGTH), normalize=False)
    if name == "convolutional":
        layer = dictionary.Convolutional(size["filters"], patches=size["patches"])
        return dictionary.DeepDictionary(layer, dictionary.Ridge(3e-4))
    if name == "lcksvd":
        return dictionary.preset("ddnn2", atoms, depth=1, iterations=rounds)
    return dictionary.preset(name, atoms, iterations=rounds, shared=size.get("shared"))


def _pixels(images: Tensor) -> Tensor:
    """Photographs are mostly their mean, which would make all atoms alike."""
    x = images / 255
    return x - x.mean((1, 2, 3), keepdim=True) if x.shape[1] > 1 else x


def fit(data: Data, seed: int, size: dict[str, int], name: str) -> dict[str, Any]:
    train = data.train.take(slice(size["train"]))
    x, test = _pixels(train.images), _pixels(data.test.images)

    def error(scores: Tensor) -> float:
        return paired.evaluate(scores, data.test.labels)["error"]

    net, began = _network(data, name, size), time.process_time()
    net.fit(x, train.labels, progress=False)
    result: dict[str, Any] = {
        "minutes": (time.process_time() - began) / 60,
        "gigabytes": _peak_bytes() / 2**30,
        "errors": [error(net(test))],
    }
    if name in CLAIMS:
        for depth in (2, 1):
            top = dictionary.DeepDictionary(dictionary.Ridge(_STRENGTH))
            top.fit(net.encode(x, depth), train.labels, progress=False)
            result["errors"].insert(0, error(top(net.encode(test, depth))))
    if name == "ddnn2" and seed == 0:
        atoms = net.state_dict()["layers.0.atoms"]
        result["atoms"] = atoms[:: -(-len(atoms) // 100)].tolist()
    return result


def stack(
    data: Data, seed: int, images: int, iterations: int, binary: bool = False, **preset: Any
) -> paired.Score:
    """A preset on images that the seed draws. `binary` asks whether the class number is odd."""
    train, test = data.split(images, seed, tuning=False)
    classes = 2 if binary else data.classes
    net = dictionary.preset(iterations=iterations, **preset)
    net.fit(_pixels(train.images), train.labels % classes, progress=False)
    return paired.evaluate(net(_pixels(test.images)), test.labels % classes)


def fine_tune(data: Data, seed: int, name: str, tiny: bool) -> dict[str, float]:
    train, held = (
        data.train.shuffled(seed).take(slice(64 if tiny else None)),
        data.test.take(slice(64 if tiny else None)),
    )
    x, test = train.images / 255, held.images / 255
    options: dict[str, Any] = FINE_TUNED[name] | ({"epochs": 1} if tiny else {})
    layers: list[dictionary.Layer]
    if name.startswith("Dense"):
        mean, first = x.mean(0), 20_000
        x, test = x - mean, test - mean
        layers = [dictionary.Online(16 if tiny else 400, alpha=0.05, l2=0.05, positive=True)]
    else:
        # Digits move by up to a pixel. Photographs move by up to two, and half are mirrored.
        colour, first = x.shape[1] > 1, 5000
        options |= {"augment": lambda images: training.jittered(images, 1 + colour, colour)}
        sizes = [(48, 5, 14), (160, 3, 4)] if colour else [(32, 5, 12), (64, 5, 4)]
        common: dict[str, Any] = {
            "alpha": 0.1 if colour else 0.2,
            "patches": 500 if tiny else 20_000,
            "iterations": 5,
        }
        layers = [dictionary.Convolutional(4 if tiny else n, *rest, **common) for n, *rest in sizes]

    net, began = (
        dictionary.DeepDictionary(
            *layers, dictionary.Ridge(_STRENGTH), activation="identity", noise=0
        ),
        time.process_time(),
    )
    net.fit(x[:first], train.labels[:first], progress=False)
    seconds = time.process_time() - began
    before, began = paired.evaluate(net(test), held.labels)["error"], time.process_time()
    net.fine_tune(x, train.labels, progress=False, **options)
    seconds += time.process_time() - began
    after = paired.evaluate(net(test), held.labels)["error"]
    return {"before": before, "after": after, "seconds": seconds}


def _stacks(study: Study, arms: dict[Any, tuple[str, int, int]], **more: Any) -> dict[Any, Any]:
    """Each arm is a variant, its depth, and how often its first layer's atoms are halved."""
    images, atoms = PAIRED[study.size]
    common = {"images": images, "iterations": SIZES[study.size]["iterations"], **more}
    atoms = max(atoms, 4 * study.data.classes)
    settings = {
        name: common | {"variant": variant, "depth": depth, "n_atoms": atoms >> halved}
        for name, (variant, depth, halved) in arms.items()
    }
    return study.paired(stack, settings, study.seeds(3, 5), gigabytes=6)


def depth(study: Study) -> None:
    """Three layers beside the last of them alone: at its own width, and at the first one's."""
    shapes = {"deep": (3, 0), "narrow": (1, 2), "wide": (1, 0)}
    # DDNN2 and DDNN3 end in the same layer.
    runs = _stacks(
        study,
        {
            (name, shape): ("ddnn2" if name == "ddnn3" and sizes[0] == 1 else name, *sizes)
            for name in CLAIMS
            for shape, sizes in shapes.items()
        },
    )
    for shape, width in ("narrow", "last"), ("wide", "first"):
        for name in CLAIMS:
            text = f"{NAMES[name]} beats one layer as wide as its {width}"
            study.claim(text, runs[name, "deep"], runs[name, shape])
    for name in ("ddnn2", "ddnn3"):
        study.claim(f"{NAMES[name]} beats DDNN1", runs[name, "deep"], runs["ddnn1", "deep"])


def binary(study: Study) -> None:
    """The paper uses DDNN3 for two classes only."""
    runs = _stacks(study, {name: (name, 3, 0) for name in ("ddnn1", "ddnn3")}, binary=True)
    text = "DDNN3 beats DDNN1 at telling odd classes from even ones"
    study.claim(text, runs["ddnn3"], runs["ddnn1"], "+0.8, for gender")


def _is_grey(study: Study) -> bool:
    return study.data.train.images.shape[1] == 1


def errors(study: Study) -> None:
    tuned = TUNED_FOR_DIGITS if _is_grey(study) else {}
    arms = {
        name: {"size": SIZES[study.size] | tuned.get((study.size, name), {}), "name": name}
        for name in NAMES
    }
    found, rows = study.paired(fit, arms, study.seeds(1, 3), gigabytes=10), []
    for name, runs in found.items():
        means = [spread(seeds, 2) for seeds in zip(*column(runs, "errors"), strict=True)]
        minutes = statistics.fmean(column(runs, "minutes"))
        cost = [f"{minutes:.1f}", f"{max(column(runs, 'gigabytes')):.1f}"]
        rows.append([NAMES[name], *["", "", *means][-3:], *cost, CLAIMS.get(name, "")])
    header = ["Network", "Ridge on layer 1", "Ridge on layer 2", "Whole"]
    header += ["Fit, core-minutes", "Process peak so far, GB", "Paper: MNIST; CIFAR-10"]
    study.table("Test error, %", header, rows)
    atoms = torch.tensor(found["ddnn2"][0]["atoms"])
    study.figure("atoms", plot.atoms(atoms, study.data.train.images.shape[1:]))


def fine_tuning(study: Study) -> None:
    names = list(FINE_TUNED)[:2] if _is_grey(study) else list(FINE_TUNED)[2:]
    arms = {name: {"name": name, "tiny": study.size == "tiny"} for name in names}
    rows = [
        [
            name,
            *(spread(column(runs, key), 2) for key in ("before", "after")),
            f"{statistics.fmean(column(runs, 'seconds')):.0f}",
        ]
        for name, runs in study.paired(fine_tune, arms, study.seeds(1, 3), gigabytes=6).items()
    ]
    header = ["Network", "Start", "Fine-tuned", "CPU seconds"]
    study.table("Fine-tuned end to end: test error, %", header, rows)


PARTS = (depth, binary, errors, fine_tuning)
