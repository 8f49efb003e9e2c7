"""Programs for release 2bfe8eb. With that release on the path, this writes their checkpoints."""

import functools
import warnings
from pathlib import Path

import torch
from torch import nn

from regdeep_native import optim

FILE = Path(__file__).with_name("groups-2bfe8eb.pt")
STEPS, PERIOD = 4, 3


class Net(nn.Module):
    """All layers have one shape, so state that goes to the wrong one raises no error."""

    def __init__(self, kind, width=2):
        super().__init__()
        self.kind = kind
        self.a, self.norm = nn.Linear(width, width), nn.BatchNorm1d(width)
        self.b, self.c = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        if self.kind == "norm":
            return self.c(self.b(self.norm(self.a(x))))
        if self.kind == "skip":
            return self.c(x + self.b(self.a(x)))
        if self.kind == "sigmoid":
            return self.c(self.b(self.a(x).sigmoid()) * x.size(1))
        x = x if len(x) > 1 else -x  # torch.fx cannot trace this
        return self.a(self.b(self.c(x)))


BETAS = {
    "norm": {"a": 0.5, "b": 0.5, "c": 0.5},
    "skip": {"a": 0.5, "b": 0.25},
    "sigmoid": {"a": 0.5, "c": 0.25},
    "untraceable": {"c": 0.5},
    "same sizes": {"b": 0.5},
    "more groups": {"a": 0.5, "b": 0.5, "c": 0.25},
}
OPTIMIZERS = {
    "sgd": lambda groups: optim.SGD(groups, 0.1, momentum=0.9),
    "adamw": lambda groups: optim.AdamW(groups, 0.01),
    "wrapped": lambda groups: optim.PeriodicDecay(torch.optim.Adam(groups, 0.01)),
    "anchored": lambda groups: optim.AnchoredDecay(optim.SGD(groups, 0.1, momentum=0.9), 0.5, 2),
    "bare": lambda groups: torch.optim.SGD(groups, 0.1, momentum=0.9),
}
RUNS = [
    *[(kind, "sgd") for kind in BETAS],
    *[("norm", name) for name in ("adamw", "wrapped", "anchored", "bare")],
    ("edited", "sgd"),
]


def program(kind, name, width=2):
    """A model, its groups, an optimizer, and a scheduler like `Trainer`'s."""
    edited, kind = kind == "edited", kind.replace("edited", "norm")
    model = Net(kind, width).to(torch.bfloat16 if name in ("adamw", "wrapped") else torch.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        groups = optim.pwd_groups(model, BETAS[kind], PERIOD)
    if edited:
        for group in groups:
            group["params"] = [p for p in group["params"] if p is not model.b.weight]
        model.extra = nn.Parameter(torch.ones(width))
        groups.insert(0, {"params": [model.extra], "lr": 0.5})
    optimizer = OPTIMIZERS[name](groups)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, functools.partial(pow, 0.9))
    return model, groups, optimizer, schedule


def train(model, optimizer, schedule, steps):
    for _ in range(steps):
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        optimizer.step()
        schedule.step()


def by_name(model, optimizer):
    """Each parameter's state, learning rate and β, as numbers."""
    names, found = {param: name for name, param in model.named_parameters()}, {}
    for group in optimizer.param_groups:
        for at, param in enumerate(group["params"]):
            state = dict(optimizer.state[param])
            for key in group.keys() & {"pwd_state", "anchor_state"}:
                state.update(group[key][at])
            found[names[param]] = {key: value.tolist() for key, value in state.items()}
            found[names[param]].update(lr=group["lr"], beta=group.get("pwd_beta"))
    return found


if __name__ == "__main__":
    torch.manual_seed(0)
    saved = {}
    for run in RUNS:
        model, _, optimizer, schedule = program(*run)
        train(model, optimizer, schedule, STEPS)
        saved[run] = optimizer.state_dict(), schedule.state_dict(), by_name(model, optimizer)
    with FILE.open("xb") as file:
        torch.save(saved, file)
