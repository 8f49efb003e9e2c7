"""The settings of an RBM's update."""

from dataclasses import dataclass
from typing import Any

from .._args.gibbs import MAX_CHAINS, MAX_STEPS
from .._utils import ranks
from .._utils.checks import integer, number

# The offsets of centring follow the batch means at this rate.
OFFSET_RATE = 0.01


@dataclass
class Options:
    steps: int = 1
    chains: int = 0  # none for plain CD
    temperatures: int = 1
    center: bool = False
    sparsity_target: float | None = None
    sparsity_cost: float = 0.0
    lr: float = 0.0
    momentum: float = 0.0
    weight_decay: float = 0.0
    group: Any = None
    # Whether each row has an RBM of its known units alone. Chain n then runs in that of row n.
    masked: bool = False

    def __post_init__(self) -> None:
        self.steps = integer("steps", self.steps, 1, MAX_STEPS)
        self.temperatures = integer("temperatures", self.temperatures, 1, 1000)
        self.chains = integer("chains", self.chains, 0, MAX_CHAINS // self.temperatures)
        self.lr = number("lr", self.lr)
        self.momentum = number("momentum", self.momentum, 0, 1)
        self.weight_decay = number("weight_decay", self.weight_decay)
        self.sparsity_cost = number("sparsity_cost", self.sparsity_cost)
        if self.sparsity_target is None:
            self.sparsity_cost = 0.0
        else:
            self.sparsity_target = number("sparsity_target", self.sparsity_target, 0, 1)
        ranks.check_group(self.group)
