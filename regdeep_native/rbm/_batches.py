"""Turns an array, or a stream of batches, into checked pieces on the model's device."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .. import _kernels
from .._utils import ranks
from .._utils.checks import as_tensor
from .._utils.devices import send
from .._utils.rows import Rows
from ._units import Units

Convert = Callable[[Tensor], Tensor]
_WATCHED_ROWS = 200
_BAD_WEIGHTS = "sample_weight must be finite and not negative, and not all zero."


class Piece(NamedTuple):
    """Consecutive batches of `size` rows. The last may be shorter."""

    data: Tensor
    picked: Tensor | None  # the rows of `data` to use, or None for all
    weights: Tensor | None  # one for each row that is used
    size: int

    @property
    def rows(self) -> int:
        return len(self.data if self.picked is None else self.picked)

    def batches(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        """The rows and weights of each batch. No rows give one empty batch."""
        for first in range(0, max(self.rows, 1), self.size):
            part = slice(first, first + self.size)
            v = self.data[part] if self.picked is None else self.data[self.picked[part]]
            yield v, None if self.weights is None else self.weights[part]


def row_weights(
    sample_weight: Any, count: int, device: torch.device, dtype: torch.dtype, group: Any
) -> Tensor | None:
    """The checked weights, with a mean of 1 over all ranks. On a GPU, bad ones become NaN."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, (list, tuple)):
        sample_weight = torch.tensor(sample_weight, dtype=torch.float64)
    weights = send(as_tensor("sample_weight", sample_weight).detach(), device).double()
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have shape ({count},), got {tuple(weights.shape)}.")
    total, rows = ranks.total(group, weights.sum(), weights.new_full((), count))
    good = (weights >= 0).all() & (total > 0) & (total < torch.inf)
    if good.is_cuda:
        total = total + _kernels.taint(good, 1, 1, _BAD_WEIGHTS)
    elif not good:
        raise ValueError(_BAD_WEIGHTS)
    return (weights * (rows / total)).to(dtype)


class ArrayBatches:
    """Rows at hand. `convert` makes a chunk of them flat rows in the computing dtype."""

    def __init__(
        self, source: Rows, size: int, shuffle: bool, convert: Convert, device: torch.device
    ) -> None:
        self._source, self._shuffle, self._device = source, shuffle, device
        self._rows = source.through(lambda chunk: convert(send(chunk, device)))
        self.size, self.count = size, source.count
        self.weights: Tensor | None = None

    @property
    def rows_at_once(self) -> int:
        return self._rows.at_once

    @functools.cached_property
    def watched(self) -> Tensor:
        """The rows that each epoch is measured on."""
        step = max(1, -(-self.count // _WATCHED_ROWS))
        return self._rows.take(torch.arange(0, self.count, step))

    def epoch(self, generator: torch.Generator, most: int) -> Iterator[Piece]:
        """Pieces of up to `most` batches. Data that needs no conversion is not copied."""
        order = torch.arange(self.count)
        if self._shuffle:
            order = torch.randperm(self.count, generator=generator)
        whole, like = self._source.whole(), self._rows.take(order[:0])
        if whole is not None:
            form = whole.dtype, whole.device, whole.shape[1:].numel()
            whole = whole.flatten(1) if form == (like.dtype, like.device, like.shape[1]) else None
        if whole is None:
            most = max(1, min(most, self.rows_at_once // self.size))
        for first in range(0, self.count, self.size * most):
            index = order[first : first + self.size * most]
            weights = None if self.weights is None else self.weights[send(index, self._device)]
            if whole is None:
                yield Piece(self._rows.take(index), None, weights, self.size)
            else:
                yield Piece(whole, send(index, self._device), weights, self.size)


class StreamBatches:
    """A DataLoader, a Dataset or another iterable. `admit` checks and converts each batch."""

    def __init__(self, data: Any, size: int, shuffle: bool, admit: Convert) -> None:
        self._data, self._size, self._shuffle, self._admit = data, size, shuffle, admit
        self.size, self.count = getattr(data, "batch_size", None) or size, None
        self.watched = torch.empty(0)

    def epoch(self, generator: torch.Generator, most: int) -> Iterator[Piece]:
        """A piece for each batch."""
        batches = self._data
        if isinstance(batches, Dataset):
            shuffle = self._shuffle and not isinstance(batches, IterableDataset)
            batches = DataLoader(batches, self._size, shuffle, generator=generator)
        for number, item in enumerate(batches):
            batch = as_tensor("a batch", item[0] if isinstance(item, (tuple, list)) else item)
            batch = self._admit(batch)
            if number == 0:
                self.watched = batch[:_WATCHED_ROWS].clone()
            if len(batch):
                yield Piece(batch, None, None, len(batch))


Batches = ArrayBatches | StreamBatches


def batches_of(
    data: Any,
    size: int,
    shuffle: bool,
    before: Convert | None,
    units: Units,
    width: int,
    device: torch.device,
    dtype: torch.dtype,
    *,
    epochs: int,
    sample_weight: Any,
    group: Any,
) -> Batches:
    """The arguments of `fit` as batches. `before` maps the data to the model's input.

    An array is checked whole before any of it is used, and a stream batch by batch. Either is
    checked on the device that it comes on.
    """

    def convert(chunk: Tensor) -> Tensor:
        return units.rows("data", chunk, width, dtype)

    def checked(chunk: Tensor) -> Tensor:
        units.screen("data", rows := convert(chunk))
        return rows

    def admit(batch: Tensor) -> Tensor:
        rows = checked(before(batch) if before else batch)
        if rows.is_cuda and device.type != "cuda":
            _kernels.synchronize()
        return send(rows, device)

    is_array = hasattr(data, "__array__") or hasattr(data, "tocsr") or isinstance(data, str)
    if not is_array and isinstance(data, (Iterable, Dataset)):
        if sample_weight is not None:
            raise ValueError("sample_weight needs data that is a tensor or an array.")
        if isinstance(data, Iterator) and epochs > 1:
            raise ValueError("data is an iterator, which lasts one epoch. Pass epochs=1.")
        return StreamBatches(data, size, shuffle, admit)

    source = Rows("data", data).through(before) if before else Rows("data", data)
    size = max(1, min(size, source.count)) if group is None else size
    batches = ArrayBatches(source, size, shuffle, convert, device)
    batches.weights = row_weights(sample_weight, source.count, device, dtype, group)
    on_gpu = [checked(chunk).is_cuda for chunk in source.chunks(batches.rows_at_once)]
    if any(on_gpu) or device.type == "cuda":
        _kernels.synchronize()
    return batches
