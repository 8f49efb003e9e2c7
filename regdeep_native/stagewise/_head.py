"""Finds a network's classifier, and makes it anew for another image size."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._utils.layers import evaluating, submodule


class _Trace(NamedTuple):
    calls: list[tuple[nn.Module, bool]]  # layers with parameters, and whether they took flat rows
    widths: dict[nn.Linear, int]  # the inputs of linear layers that had another width
    classes: int


def _trace(model: nn.Module, images: Tensor) -> _Trace:
    """One pass that changes nothing. A linear layer whose input does not fit is given zeros."""
    calls: list[tuple[nn.Module, bool]] = []
    widths: dict[nn.Linear, int] = {}

    def watch(layer: nn.Module, args: tuple[Any, ...]) -> Tensor | None:
        flat = bool(args) and isinstance(args[0], Tensor) and args[0].dim() == 2
        calls.append((layer, flat))
        if not flat or not isinstance(layer, nn.Linear) or args[0].shape[1] == layer.in_features:
            return None
        widths[layer] = args[0].shape[1]
        return args[0].new_zeros((len(args[0]), layer.in_features))

    advice = "Flatten its features with x.flatten(1) and no fixed size, or use larger sizes."
    with evaluating(model) as hooks:
        for layer in model.modules():
            if next(layer.parameters(recurse=False), None) is not None:
                hooks.enter_context(layer.register_forward_pre_hook(watch))
        try:
            scores = model(images)
        except RuntimeError as error:
            raise ValueError(
                f"the model fails on images of shape {tuple(images.shape)}: {error}. {advice}"
            ) from error
    if not isinstance(scores, Tensor) or scores.dim() < 2 or len(scores) != len(images):
        raise ValueError(
            f"the model must give a row of scores for each of {len(images)} images of shape "
            f"{tuple(images.shape[1:])}. {advice}"
        )
    return _Trace(calls, widths, scores.shape[1])


def _last_flat_layers(calls: list[tuple[nn.Module, bool]]) -> list[nn.Module]:
    """From the first linear layer after the last feature map. In a flat network, the last one."""
    maps = [index for index, (_, flat) in enumerate(calls) if not flat]
    tail = [layer for layer, _ in calls[maps[-1] + 1 if maps else 0 :]]
    linear = [index for index, layer in enumerate(tail) if isinstance(layer, nn.Linear)]
    return tail[linear[0 if maps else -1] :] if linear else []


class Head:
    """A network's classifier, with the width of its input at each stage."""

    def __init__(
        self, model: nn.Module, names: str | Sequence[str] | None, examples: Sequence[Tensor]
    ) -> None:
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError("the model has lazy layers. Call it once first.")
        roots = [
            submodule("head", model, n)
            for n in ([names] if isinstance(names, str) else names or [])
        ]
        traces = list(map(functools.partial(_trace, model), examples))
        inside = [layer for root in roots for layer in root.modules()]
        found = _last_flat_layers(traces[-1].calls) if names is None else inside
        self.layers: list[Any] = [m for m in dict.fromkeys(found) if hasattr(m, "reset_parameters")]
        if not self.layers:
            raise ValueError("the model's classifier was not found. Pass its layer's name as head.")
        self.classes = traces[-1].classes
        self._widths = [
            {m: trace.widths.get(m, m.in_features) for m in self.layers if isinstance(m, nn.Linear)}
            for trace in traces
        ]
        for name, layer in model.named_modules():
            if layer not in self.layers and any(layer in trace.widths for trace in traces):
                raise ValueError(
                    f"the input of {name!r} changes with the image size, so it cannot be carried "
                    "over. Name it in head."
                )

    def shapes(self, stage: int) -> dict[Tensor, tuple[int, int]]:
        """The shape that each linear weight has at `stage`."""
        return {m.weight: (m.out_features, width) for m, width in self._widths[stage].items()}

    def renew(self, stage: int) -> None:
        """Gives the layers new parameters, so that no old optimizer or gradient refers to them."""
        shapes = self.shapes(stage)
        for layer in self.layers:
            for name, old in list(layer.named_parameters(recurse=False)):
                values = old.new_empty(shapes[old]) if old in shapes else torch.clone(old.detach())
                setattr(layer, name, nn.Parameter(values, old.requires_grad))
        for layer, width in self._widths[stage].items():
            layer.in_features = width
        for layer in self.layers:
            layer.reset_parameters()
