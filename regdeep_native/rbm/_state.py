"""What an RBM keeps between calls of `fit` or `fill_grad`, beside its parameters."""

from typing import Any

import torch
from torch import Tensor

from .._args.gibbs import draw_key
from .._kernels import MEMORY
from .._utils.stored import Stored


class TrainingState(Stored):
    """All that a run needs to continue: chains, momentum, offsets and the random generator."""

    history: Tensor
    random_state: Tensor

    def __init__(self) -> None:
        super().__init__(*MEMORY, "history", "random_state")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kw: Any) -> None:
        if any(key.startswith(prefix) for key in state_dict):
            super()._load_from_state_dict(state_dict, prefix, *args, **kw)
        else:  # weights alone
            self.clear()

    def clear(self) -> None:
        for name in self._learned:
            setattr(self, name, torch.empty(0, device=self.format.device))

    def memory(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in MEMORY}

    def keep(self, memory: dict[str, Tensor]) -> None:
        for name, value in memory.items():
            setattr(self, name, value.clone())

    def generator(self, given: torch.Generator | None) -> torch.Generator:
        """The CPU generator that a run draws from."""
        if isinstance(given, torch.Generator) and given.device.type == "cpu":
            return given
        own = torch.Generator()
        if given is None and len(self.random_state):
            own.set_state(self.random_state.cpu().clone())
        else:
            own.manual_seed(int(draw_key(given, getattr(given, "device", torch.device("cpu")))))
        return own
