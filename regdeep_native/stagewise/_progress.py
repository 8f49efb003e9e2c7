"""The place that a run has reached in its schedule, which `Stages` and each `Stage` share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ._head import Head


@dataclass(eq=False)
class Progress:
    model: nn.Module
    head: Head
    index: int = -1  # the stage that the classifier was made for
    epoch: int = 0  # its epochs so far
    ended: bool = True
    stateful: Sequence[Any] = ()  # its optimizer, scheduler and the like
    saved: list[Any] | None = None  # their state dicts from a checkpoint, until they exist

    def begin_next(self) -> None:
        self.head.renew(self.index + 1)
        self.index, self.epoch, self.ended = self.index + 1, 0, False
        self.stateful, self.saved = (), None

    def classifier(self) -> set[Tensor]:
        return {param for layer in self.head.layers for param in layer.parameters()}

    def epochs(self, index: int, count: int, stateful: Sequence[Any]) -> Iterator[int]:
        if index != self.index:
            raise ValueError(f"stage {index} is not the one that the loop over the stages is at.")
        own = set(self.model.parameters())
        new = {p for p in self.classifier() if p.requires_grad}
        held = [
            p
            for o in stateful
            if isinstance(o, Optimizer)
            for g in o.param_groups
            for p in g["params"]
        ]
        if new.difference(held) and not own.issuperset(held):
            raise ValueError(
                "the optimizer holds an earlier classifier. Build it inside the loop over the "
                "stages."
            )
        if self.saved is not None:
            if len(self.saved) != len(stateful):
                raise ValueError(
                    f"the checkpoint holds {len(self.saved)} stateful objects, got {len(stateful)}."
                )
            for item, state in zip(stateful, self.saved, strict=True):
                item.load_state_dict(state)
        self.stateful, self.saved = stateful, None
        while self.epoch < count:
            self.epoch += 1
            yield self.epoch - 1
