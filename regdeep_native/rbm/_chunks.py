"""Applies a model to data a chunk at a time, in the backward pass too."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._parameters import Network
from ._source import Batch, Source

Function = Callable[[Network, Batch], Tensor]


def in_chunks(function: Function, net: Network, source: Source) -> Tensor:
    """`function`'s result for every row. Autograd keeps no chunk, and reads the data again."""
    return _InChunks.apply(function, net, source, *net.parameters)


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, net: Network, source: Source, *own: Tensor) -> Tensor:
        ctx.call = function, net, source
        ctx.save_for_backward(*own)
        # One array for all results: small ones between the chunks would fragment the heap.
        result, done = None, 0
        for index in source.indices():
            part = function(net, source.take(index, "checked"))
            if result is None:
                result = part.new_empty((source.count, *part.shape[1:]))
            result[done : (done := done + len(index))] = part
        assert result is not None
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (function, net, source), higher = ctx.call, torch.is_grad_enabled()
        own, needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        net = dataclasses.replace(net, weight=own[0], visible_bias=own[1], hidden_bias=own[2])
        wanted = [tensor for tensor, needed in zip(own, needs, strict=True) if needed]
        sums = [torch.zeros_like(tensor) for tensor in wanted]
        for index, part in zip(source.indices(), gradient.split(source.at_once), strict=True):
            with torch.enable_grad():
                # Views end the graph here, so that no hook of a parameter sees a chunk's share.
                views = [tensor.view_as(tensor) for tensor in own]
                net.weight, net.visible_bias, net.hidden_bias = views
                result = function(net, source.take(index))
            inputs = [view for view, needed in zip(views, needs, strict=True) if needed]
            if result.requires_grad:
                terms = torch.autograd.grad(
                    result, inputs, part, create_graph=higher, materialize_grads=True
                )
                sums = [total + term for total, term in zip(sums, terms, strict=True)]
        return None, None, None, *(sums.pop(0) if needed else None for needed in needs)
