"""The samples of one fit, with their labels and weights, read a chunk at a time on each rank."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import trange

from .._args.gibbs import fork
from .._data.labels import as_weights
from .._data.masks import Mask
from .._data.rows import Rows
from .._data.stored import StoredRows
from .._utils import ranks
from .._utils.checks import finite_message, math_dtype
from .._utils.devices import refuse_mps, send
from ._labels import class_numbers

_Rows = TypeVar("_Rows", Tensor, StoredRows)


class Samples:
    """Checked rows, labels and weights on this rank, with the counts over all ranks.

    Attributes:
        index: The numbers of this rank's rows that have a weight above zero, on the CPU.
        weights: One for each row, with a mean of 1 over `index`, or None if all count alike.
        count, total_weight: The number of samples on all ranks, and the sum of their weights.
        largest: The largest size of a value on any rank.
        known: The mask, if any. Rows then come with NaN for each unknown value.
        stored: All rows, if they are few entries of a sparse matrix and only those are known.
    """

    def __init__(
        self, x: Any, labels: Any, generator: Any, group: Any, progress: bool, name: str,
        sample_weight: Any = None, known: Mask | None = None,
    ) -> None:  # fmt: skip
        ranks.check_group(group)
        self._given = rows = Rows("x", x)
        first = rows.head(0)
        refuse_mps(first.device)
        self.device, self.shape, self.group, self.name = first.device, rows.shape, group, name
        self.compute_in(math_dtype(first.dtype))
        self.index, self.width = torch.arange(rows.count, device="cpu"), self.rows.shape[0]
        self.labels = self.index[:0] if labels is None else class_numbers(labels, rows.count)
        self.progress = progress and ranks.rank(group) == 0
        self.known, self.stored = known, StoredRows.of(rows, known)
        self._joined: Tensor | None = None
        self.weights: Tensor | None = None

        weights = None if sample_weight is None else as_weights(sample_weight, rows.count).cpu()
        if weights is not None:
            if not (weights.isfinite() & (weights >= 0)).all():
                raise ValueError("sample_weight must be finite, and not negative.")
            self.index = self.index[weights > 0]
        own = [
            len(self.index),
            len(self.index) if weights is None else float(weights.sum()),
            int(F.pad(self.labels + 1, (0, 1)).max()),
            max(map(_largest, self._known_values())),
            known is not None,
        ]
        if group is not None:
            every = ranks.gather(group, self.zeros().new_tensor([own]))
            own = [*every[:, :2].sum(0).tolist(), *every[:, 2:].amax(0).tolist()]
        self.count, self.classes, self.largest = int(own[0]), int(own[2]), own[3]
        self._any_rank_has_mask = bool(own[4])
        if self.count == 0:
            more = "" if weights is None else " whose sample_weight is not zero"
            raise ValueError(f"x must have at least one row{more}.")
        self.total_weight = float(self.count)
        if weights is not None:
            self.weights = send(weights * (self.count / own[1]), self.device)
        self.generator = fork(generator)

    def _known_values(self) -> Iterator[Tensor]:
        if self.stored is not None:
            parts = self.index.split(self.stored.at_once)
            return (self.stored[index].entries.values.to(self.dtype) for index in parts)
        if len(self.index) == self.rows.count:
            return (self.take(rows, 0) for rows in self.rows.slices())
        return (self.take(index, 0) for index in self.index.split(self.rows.at_once))

    def compute_in(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.rows = self._given.through(lambda chunk: chunk.flatten(1).to(dtype))

    def divide_by(self, scale: float) -> None:
        self.rows = self.rows.through(lambda chunk: chunk / scale)
        self.largest /= scale

    def zeros(self, *shape: int) -> Tensor:
        """A float64 accumulator on the samples' device."""
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    @property
    def hides_bar(self) -> bool | None:
        """tqdm's `disable`. With None, it shows a bar only on a terminal."""
        return None if self.progress else True

    def rounds(self, count: int) -> Iterable[int]:
        return trange(count, desc=self.name, disable=self.hides_bar)

    def weights_of(self, index: Tensor) -> Tensor:
        """(rows,) in float64."""
        if self.weights is None:
            return self.zeros(len(index)) + 1
        return self.weights[send(index, self.device)]

    def weighted(self, index: Tensor, rows: _Rows) -> _Rows:
        """Each row times the root of its sample's weight, so that products of two have it whole."""
        if self.weights is None:
            return rows
        roots = self.weights_of(index).sqrt()
        if isinstance(rows, StoredRows):
            return rows.times(roots.to(self.dtype))
        return rows * roots.to(rows.dtype)[:, None]

    def sum(self, index: Tensor, values: Tensor) -> Tensor:
        """The weighted sum of a value or a row for each of these samples, in float64."""
        if self.weights is None:
            return values.sum(0, dtype=torch.float64)
        return self.weights_of(index) @ values.double()

    def class_sizes(self) -> list[list[float]]:
        """Each class's number of samples on all ranks, and each one's total weight."""
        labels, weights = self.labels[self.index], self.weights_of(self.index).cpu()
        own = [labels.bincount(w, self.classes).double() for w in (None, weights)]
        return ranks.total(self.group, torch.stack(own).to(self.device))[0].tolist()

    def check_two_classes(self) -> None:
        counts = self.labels[self.index].bincount(minlength=self.classes).to(self.device)
        if ranks.total(self.group, counts)[0].count_nonzero() < 2:
            raise ValueError("labels has only one class, and a classifier needs two or more.")

    def by_class(self) -> dict[int, "Samples"]:
        """The samples of each class that has any on some rank."""
        labels, (counts, weights) = self.labels[self.index], self.class_sizes()
        sizes, parts = labels.bincount(minlength=self.classes).tolist(), {}
        for label, index in enumerate(self.index[labels.argsort(stable=True)].split(sizes)):
            if counts[label]:
                parts[label] = part = copy.copy(self)
                part.index, part.progress = index, False
                part.count, part.total_weight = int(counts[label]), weights[label]
        return parts

    def joined_with(self, columns: Tensor) -> "Samples":
        """The same samples, each ending in the row of `columns` for its class."""
        wider = copy.copy(self)
        wider._joined, wider.width = columns, self.width + columns.shape[1]
        return wider

    def take(self, index: Tensor | slice, unknown: Tensor | float = math.nan) -> Tensor:
        """These flat rows, with `unknown` in place of each value that is not known."""
        x = self.rows.take(index)
        return x if self.known is None else x.where(self.known.take(index, x), unknown)

    def _column_means(self) -> Tensor:
        """Those of the known values, on all ranks."""
        sums = self.zeros(2, self.width)
        for index, x in self.parts():
            if isinstance(x, StoredRows):
                weights, ones = self.weights_of(index), torch.ones_like(x.entries.values)
                sums[0] += x.left_product(weights)
                sums[1] += x.with_values(ones).left_product(weights)
            else:
                sums[0] += self.sum(index, x.nan_to_num())
                sums[1] += self.sum(index, ~x.isnan())
        totals, weights = ranks.total(self.group, sums)[0]
        return (totals / weights).nan_to_num().to(self.dtype)

    def chunks(self, atoms: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs of row numbers and rows."""
        for index in self.index.split(max(64, min(self.rows.at_once, 2**22 // atoms))):
            x = self.take(index)
            if self._joined is not None:
                x = torch.cat([x, self._joined[self.labels[index]]], 1)
            yield index, x

    def part(self, index: Tensor) -> Tensor | StoredRows:
        """As `take`, but `stored` rows stay sparse."""
        return self.take(index) if self.stored is None else self.stored[index].to(self.dtype)

    def parts(self, atoms: int = 1) -> Iterator[tuple[Tensor, Tensor | StoredRows]]:
        """As `chunks`, but `stored` rows stay sparse."""
        if self.stored is None:
            return self.chunks(atoms)
        size = max(64, min(self.stored.at_once, 2**22 // atoms))
        return ((index, self.part(index)) for index in self.index.split(size))

    def shuffled(self) -> Tensor:
        """`index` in a random order."""
        order = torch.randperm(len(self.index), generator=self.generator, device="cpu")
        return order if len(self.index) == self.rows.count else self.index[order]

    def spaced_index(self, count: int) -> Tensor:
        """Up to `count` of this rank's rows, from all parts of the data."""
        return self.index[:: len(self.index) // count + 1]

    def spaced(self, count: int) -> Tensor:
        return self.take(self.spaced_index(count))

    def targets(self, index: Tensor) -> Tensor:
        return F.one_hot(self.labels[index], self.classes).to(self.device, self.dtype)

    def draw(self, count: int, live: int) -> Tensor:
        """`count` atoms, the same on every rank: up to `live` random rows, and then zeros.

        The rows are at unit length. If there are too few, they repeat, with noise. An unknown value
        is its column's mean.
        """
        count, spare = min(count, live), max(count - live, 0)
        random: dict[str, Any] = {"generator": self.generator, "device": "cpu"}
        means = self._column_means() if self._any_rank_has_mask else 0
        rows = ranks.gather(self.group, self.take(self.shuffled()[:count], means))
        rows = unit_rows(rows[rows.any(1)])
        rows = rows[torch.randperm(len(rows), **random)[:count]]
        noise = torch.randn((count - len(rows), self.width), **random).to(rows)
        again = rows[torch.arange(len(noise), device="cpu") % len(rows)] if len(rows) else 0
        atoms = torch.cat([rows, unit_rows(again + 0.1 * unit_rows(noise))])
        ranks.follow_first(self.group, atoms)
        return F.pad(atoms, (0, 0, 0, spare))


def _largest(chunk: Tensor) -> float:
    size = float(torch.stack(torch.aminmax(chunk)).abs().max()) if len(chunk) else 0.0
    if not math.isfinite(size):
        raise ValueError(finite_message("x"))
    return size


def unit_rows(rows: Tensor) -> Tensor:
    """Rows of length 1, at any scale. A zero row stays zero."""
    largest = rows.detach().abs().amax(1, keepdim=True)
    return F.normalize(rows / torch.where(largest == 0, 1, largest))
