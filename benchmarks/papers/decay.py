"""Tables 5.1–5.3 of the thesis: periodic weight decay beside plain weight decay."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn

from regdeep_native import optim, plot

from . import training
from .study import Study, spread

LR = 0.02
SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"train": 40, "validation": 20, "epochs": 1, "extra": 1, "batch": 20, "width": 2},
    "small": {
        "train": 2500,
        "validation": 5000,
        "epochs": 30,
        "extra": 8,
        "batch": 50,
        "width": 64,
    },
    "paper": {
        "train": 45_000,
        "validation": 5000,
        "epochs": 100,
        "extra": 50,
        "batch": 128,
        "width": 64,
    },
}
# The βs, the frequencies, and as many values of λ as there are pairs of those.
GRIDS: dict[str, tuple[Sequence[float], Sequence[float], Sequence[float]]] = {
    "tiny": ([0.1, 0.9], [1], [0.01, 0.1]),
    "small": ([0.1, 0.5, 0.9], [0.25, 1, 4], [0.003, 0.01, 0.02, 0.04, 0.06, 0.1, 0.2, 0.4, 0.8]),
    "paper": (
        [0.001, 0.01, 0.1, 0.5, 0.7, 0.9, 0.95, 0.99, 0.994, 0.998, 0.999],
        [0.25, 0.5, 1, 2, 4, 12, 32, 90, 391],
        [round(10 ** (-4 + i / 24.5), 7) for i in range(99)],
    ),
}
# The test errors of tables 5.2 (two and three convolutions) and 5.3.
THESIS = {
    "none": ("", "", ""),
    "plain": ("21.21", "20.99", "20.49"),
    "periodic": ("20.26", "20.00", "19.19"),
}


def optimizer_for(model: nn.Module, steps: int, decay: dict[str, float]) -> optim.SGD:
    """As in the thesis, either decay is on the fully connected layers alone."""
    groups: list[dict[str, Any]]
    if "beta" in decay:
        period = optim.pwd_period(steps, decay["frequency"])
        groups = optim.pwd_groups(model, {"classifier": decay["beta"]}, period)
    else:
        weights = [p for p in model.get_submodule("classifier").parameters() if p.dim() > 1]
        groups = [
            {"params": weights, "weight_decay": decay.get("lambda", 0.0)},
            {"params": [p for p in model.parameters() if p not in set(weights)]},
        ]
    return optim.SGD(groups, LR, training.MOMENTUM)


def fit(
    study: Study, seed: int, size: dict[str, Any], depth: int, decay: dict[str, float], tuning: bool
) -> dict[str, float]:
    train, held = study.split(size["train"], size["validation"])
    held = held if tuning else study.test
    x, unseen = (part.images.to(study.device) / 255 for part in (train, held))
    model = training.network(study, "-".join([f"{size['width']}C"] * depth))
    optimizer = optimizer_for(model, -(-len(x) // size["batch"]), decay)
    training.train(
        model, optimizer, x, train.labels, training.falling(LR, size["epochs"]), size["batch"]
    )
    result = {
        "train": training.error(training.outputs(model, x), train.labels),
        "held": training.error(training.outputs(model, unseen), held.labels),
    }
    if not tuning and depth == 2:
        for group in optimizer.param_groups:
            group.update(pwd_beta=1.0, weight_decay=0.0)
        training.train(model, optimizer, x, train.labels, [LR / 100] * size["extra"], size["batch"])
        result["extra"] = training.error(training.outputs(model, unseen), held.labels)
    return result


def tune(study: Study, decays: list[dict[str, float]]) -> tuple[list[Any], dict[str, float]]:
    """The results on validation images, and the best of `decays`."""
    common = {"seed": 100, "size": SIZES[study.size], "depth": 2, "tuning": True}
    results = study.map(fit, [{**common, "decay": decay} for decay in decays])
    return results, decays[min(range(len(decays)), key=lambda i: results[i]["held"])]


def periodic_grid(study: Study) -> list[dict[str, float]]:
    return [{"beta": b, "frequency": f} for b, f in itertools.product(*GRIDS[study.size][:2])]


def run(study: Study) -> None:
    size, (betas, frequencies, lambdas) = SIZES[study.size], GRIDS[study.size]
    study.announce(size["train"], size["validation"])

    def cell(result: dict[str, float]) -> str:
        return f"{result['held']:.1f} ({result['train']:.1f})"

    results, periodic = tune(study, periodic_grid(study))
    grid = [results[i : i + len(frequencies)] for i in range(0, len(results), len(frequencies))]
    rows = [[beta, *map(cell, row)] for beta, row in zip(betas, grid, strict=True)]
    study.table(
        "Table 5.1: validation (training) error, %",
        ["β, by decays in an epoch", *frequencies],
        rows,
    )
    errors = [[result["held"] for result in row] for row in grid]
    study.figure(
        "figure-5.3", plot.decay_heat_map(errors, betas, frequencies, "Validation error, %")
    )
    results, plain = tune(study, [{"lambda": value} for value in lambdas])
    study.table(
        "Plain weight decay: validation (training) error, %",
        ["λ", *lambdas],
        [["", *map(cell, results)]],
    )
    study.say(f"Chosen: {periodic} and {plain}.")

    decays = {"none": {}, "plain": plain, "periodic": periodic}
    keys = list(itertools.product(decays, (2, 3), study.seeds))
    settings = [
        {"seed": s, "size": size, "depth": d, "decay": decays[n], "tuning": False}
        for n, d, s in keys
    ]
    final = dict(zip(keys, study.map(fit, settings), strict=True))

    def over_seeds(name: str, depth: int, key: str) -> str:
        return spread(final[name, depth, seed][key] for seed in study.seeds)

    rows = [
        [
            name,
            depth,
            over_seeds(name, depth, "held"),
            over_seeds(name, depth, "train"),
            THESIS[name][depth - 2],
        ]
        for depth in (2, 3)
        for name in decays
    ]
    study.table(
        "Table 5.2: error, %", ["Decay", "Convolutions", "Test", "Training", "Thesis, test"], rows
    )
    rows = [[name, over_seeds(name, 2, "extra"), THESIS[name][2]] for name in decays]
    study.table(
        "Table 5.3: test error after more epochs without decay, %",
        ["Decay", "Ours", "Thesis"],
        rows,
    )
