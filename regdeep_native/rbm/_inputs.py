"""Turns the rows and masks of `_data` into a model's flat rows or entries, and into batches."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import _kernels
from .._data.labels import as_weights
from .._data.masks import read_masked, suits_any_rows
from .._data.rows import CHUNK, Entries
from .._data.streams import check_repeatable, epoch_of, is_stream
from .._utils import ranks
from .._utils.devices import refuse_mps, send
from ._energy import Units

# Up to this share of known values, training on their list is faster than on dense rows.
_LISTED_SHARE = {"bernoulli": 0.2, "gaussian": 0.3, "categorical": 1.0}
_WATCHED_ROWS = 200
_FEWEST_WATCHED = 16  # of rows so wide that a chunk holds fewer
_MOST_ENTRIES = 2**22  # in a group, on average
# A new model takes its start from so much of a stream.
_SAMPLE_ROWS, _SAMPLE_VALUES = 5000, 8 * CHUNK
_BAD_WEIGHTS = "sample_weight must be finite and not negative, and not all zero."

# On the CPU either check raises at once. A GPU reports later, and "nan" also marks the bad values.
Check = Literal["report", "nan"] | None


class Batch(NamedTuple):
    v: Tensor  # (rows, units), with zeros where nothing is known
    known: Tensor | None = None  # bools of the same shape, or None for all


class InputSpec(NamedTuple):
    """What a model takes. In a stack it is the lowest layer's, and `below` leads up from there."""

    units: Units
    width: int
    dtype: torch.dtype
    device: torch.device
    below: Callable[[Batch], Tensor] | None = None

    @property
    def sites(self) -> int:
        return self.width // self.units.categories

    def per_unit(self, sites: Tensor, count: int) -> Tensor:
        """(count, units) from (count or 1, sites)."""
        return sites[..., None].expand(count, -1, self.units.categories).flatten(1)

    def flatten(self, name: str, raw: Tensor, known: Tensor | None, check: Check) -> Batch:
        """`known` has an element for each site. The result stays on the device of `raw`."""
        v = self.units.rows(name, raw, self.width, self.dtype)
        if known is not None:
            known = self.per_unit(known, len(v))
            v = v.where(known, 1 / self.units.categories)  # which any unit can take
        if check == "report":
            self.units.check_without_wait(name, v)
        elif check == "nan":
            v = self.units.checked(name, v)
        return Batch(v if known is None else v.where(known, 0), known)

    def convert(self, name: str, raw: Tensor, known: Tensor | None, check: Check) -> Batch:
        """Rows for the model. They are checked on the device that they come on."""
        v, known = self.flatten(name, raw, known, check)
        if check and raw.is_cuda and self.device.type != "cuda":
            _kernels.synchronize()
        batch = Batch(send(v, self.device), None if known is None else send(known, self.device))
        return batch if self.below is None else Batch(self.below(batch))


class Source:
    """An array of rows and its mask. `width` and `masked` describe the batches that it gives."""

    def __init__(
        self, name: str, data: Any, mask: Any, spec: InputSpec, mask_name: str = "mask"
    ) -> None:
        self.rows, self._mask = read_masked(name, data, mask, sites=spec.sites, mask_name=mask_name)
        self.name, self.spec, self.count = name, spec, self.rows.count
        spec.units.check_shape(name, torch.Size((self.count, *self.rows.shape)), spec.width)
        self.masked = self._mask is not None and spec.below is None
        self.width = spec.width
        if spec.below is not None:
            self.width = self.take(slice(0, 0)).v.shape[1]
        self.at_once = max(1, CHUNK // max(self.width, spec.width))

    def known(self, raw: Tensor, index: Tensor | slice | None = None) -> Tensor | None:
        """The known sites of `raw`, which is the rows `index`, or all rows: (rows or 1, sites)."""
        if self._mask is None:
            return None
        return self._mask.take(slice(0, self.count) if index is None else index, raw)

    def take(self, index: Tensor | slice, check: Check = None) -> Batch:
        raw = self.rows.take(index)
        if check is None:  # before the conversion, which may make it larger
            raw = send(raw, self.spec.device)
        return self.spec.convert(self.name, raw, self.known(raw, index), check)

    def take_all(self, check: Check) -> Batch:
        return self.take(slice(0, self.count), check)

    def chunks(self, check: Check = None) -> Iterator[tuple[slice, Batch]]:
        """The place and the rows of each chunk, which may be views. No rows give an empty one."""
        for part, raw in self._raw_chunks():
            yield part, self.spec.convert(self.name, raw, self.known(raw, part), check)

    def _raw_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        return ((part, self.rows.take(part)) for part in self.rows.slices(self.at_once))

    def whole(self) -> Tensor | None:
        """All the rows, if they are already as `take` gives them."""
        whole, spec = self.rows.whole(), self.spec
        if whole is None or self._mask is not None or spec.below is not None:
            return None
        found = whole.dtype, whole.device, math.prod(self.rows.shape)
        return whole.flatten(1) if found == (spec.dtype, spec.device, spec.width) else None

    def check(self) -> None:
        """Refuses known values that the units cannot take. On a GPU this waits once."""
        if self.stored is not None:
            return
        for index, raw in self._raw_chunks():
            self.spec.flatten(self.name, raw, self.known(raw, index), "report")
        if raw.is_cuda or self.spec.device.type == "cuda":
            _kernels.synchronize()

    def has_known_value(self) -> bool:
        if self._mask is None:
            return True
        if self.stored is not None:
            return len(self.stored.sites) > 0
        return any(self._mask.take(index, raw).any() for index, raw in self._raw_chunks())

    @functools.cached_property
    def stored(self) -> Entries | None:
        """The checked entries of sparse data, if they are its known sites, or all but its zeros."""
        if self._mask is None:
            usable = self.spec.units.categories == 1
        else:
            usable = self._mask.rule == "stored"
        return self._checked(self.rows.entries) if usable and self._can_list else None

    @functools.cached_property
    def listed(self) -> Entries | None:
        """`stored`, or a checked list of the known sites where that makes the CPU faster."""
        spec = self.spec
        if self.stored is not None or self._mask is None or not self._can_list:
            return self.stored
        if spec.device.type != "cpu" or not self.rows.head(0).is_cpu:
            return None
        left = _LISTED_SHARE[spec.units.family] * self.count * spec.sites
        counts, sites, values = [torch.zeros(1, dtype=torch.int64, device="cpu")], [], []
        for index, raw in self._raw_chunks():
            known = self._mask.take(index, raw).expand(len(raw), -1)
            counts.append(known.count_nonzero(1))
            if (left := left - int(counts[-1].sum())) < 0:
                return None
            places = known.flatten().nonzero()[:, 0]
            sites.append((places % spec.sites).int())
            values.append(raw.flatten().to(spec.dtype).index_select(0, places))
        starts = torch.cat(counts).cumsum(0)
        return self._checked(Entries(starts, torch.cat(sites), torch.cat(values)))

    @property
    def _can_list(self) -> bool:
        return self.spec.below is None and math.prod(self.rows.shape) == self.spec.sites

    def _checked(self, entries: Entries | None) -> Entries | None:
        if entries is not None:
            units = self.spec.units
            for part in entries.values.split(CHUNK // units.categories + 1):
                units.check_values(self.name, part.to(self.spec.dtype))
        return entries

    def part(self, entries: Entries, index: Tensor) -> Entries:
        """Rows `index` of `stored` or `listed`, as a kernel on the model's device reads them."""
        starts, sites, values = entries.take(index)
        parts = starts, sites.long(), values.to(self.spec.dtype)
        return Entries(*(send(part, self.spec.device) for part in parts))

    def parts(self, entries: Entries, per_row: int) -> Iterator[tuple[slice, Entries]]:
        """All rows in order, in parts of about CHUNK entries, or CHUNK results of `per_row`."""
        size = CHUNK // max(per_row, len(entries.sites) // max(self.count, 1)) + 1
        for part in self.rows.slices(size):
            yield part, self.part(entries, torch.arange(part.start, part.stop, device="cpu"))

    @functools.cached_property
    def known_counts(self) -> Tensor:
        """The number of rows in which each site is known."""
        if self._mask is None:
            return torch.full((self.spec.sites,), self.count, device=self.spec.device)
        if self.stored is not None:
            sites = self.stored.sites.long()
            counts = sites.new_zeros(self.spec.sites).index_add_(0, sites, torch.ones_like(sites))
        else:
            masks = ((self._mask.take(index, raw), raw) for index, raw in self._raw_chunks())
            counts = torch.stack([mask.expand(len(raw), -1).sum(0) for mask, raw in masks]).sum(0)
        return send(counts, self.spec.device)

    def moments(self, weights: Tensor | None, count: int) -> Tensor:
        """(count, units) in float64: the weighted sums of the known values to the power 0, 1..."""
        spec, device = self.spec, self.spec.device
        refuse_mps(device)
        sums = torch.zeros((count, self.width), dtype=torch.float64, device=device)
        weights = sums.new_ones(self.count) if weights is None else weights.double()
        if not self.masked:
            sums[0] = weights.sum()
        if self.stored is None:
            for part, batch in self.chunks():
                v = batch.v.double() if count > 2 else batch.v  # a variance is a difference
                shares = weights[part].to(v.dtype)
                if batch.known is not None:
                    sums[0] += shares @ batch.known.to(v.dtype)
                for power in range(1, count):
                    sums[power] += shares @ (v if power == 1 else v**power)
            return sums
        for part, entries in self.parts(self.stored, 1):
            shares = weights[part][entries.rows()]
            units, amounts = spec.units.active(entries)
            if self.masked:
                seen = shares.new_zeros(spec.sites).index_put_((entries.sites,), shares, True)
                sums[0] += spec.per_unit(seen[None], 1)[0]
            for power in range(1, count):
                sums[power].index_put_((units,), shares * amounts.double() ** power, True)
        return sums


class DenseBatches(NamedTuple):
    """Consecutive batches of `size` rows, for one native call. The last may be shorter."""

    data: Tensor
    picked: Tensor | None  # the rows of `data` to use, or None for all
    weights: Tensor | None  # one for each row that is used
    size: int
    known: Tensor | None = None  # as in `Batch`, and only without `picked`

    @property
    def rows(self) -> int:
        return len(self.data if self.picked is None else self.picked)

    def take(self, part: slice) -> Batch:
        v = self.data[part] if self.picked is None else self.data.index_select(0, self.picked[part])
        return Batch(v, None if self.known is None else self.known[part])


class ListedBatches(NamedTuple):
    """The same as entries: the known ones if the data is masked, or else all but its zeros."""

    entries: Entries
    weights: Tensor | None
    size: int
    source: Source
    picked: Tensor

    @property
    def rows(self) -> int:
        return len(self.picked)

    def take(self, part: slice) -> Batch:
        return self.source.take(self.picked[part])


Batches = DenseBatches | ListedBatches


def row_weights(
    sample_weight: Any, count: int, device: torch.device, dtype: torch.dtype, group: Any
) -> Tensor | None:
    """The checked weights, with a mean of 1 over all ranks. On a GPU, bad ones become NaN."""
    if sample_weight is None:
        return None
    refuse_mps(device)
    weights = send(as_weights(sample_weight, count), device)
    total, rows = ranks.total(group, weights.sum(), weights.new_full((), count))
    good = (weights >= 0).all() & (total > 0) & (total < torch.inf)
    if good.is_cuda:
        total = total + _kernels.nan_outside(good, 1, 1, _BAD_WEIGHTS)
    elif not good:
        raise ValueError(_BAD_WEIGHTS)
    return (weights * (rows / total)).to(dtype)


def _share(counts: Tensor, rows: int, group: Any) -> Tensor:
    counts, total = ranks.total(group, counts, counts.new_full((), rows))
    return counts.float() / total.clamp_min(1)


class ArrayData:
    """Rows at hand. `entries` is their list, if they have one."""

    def __init__(self, source: Source, size: int, shuffle: bool) -> None:
        self._source, self._shuffle, self.size, self.masked = source, shuffle, size, source.masked
        self.batch_count: int | None = -(-source.count // size)
        self.weights: Tensor | None = None
        self.entries: Entries | None = None

    @functools.cached_property
    def watched(self) -> Batch:
        """The rows that the model is measured on."""
        count = self._source.count
        most = min(_WATCHED_ROWS, max(_FEWEST_WATCHED, self._source.at_once))
        return self._source.take(torch.arange(0, count, max(1, -(-count // most)), device="cpu"))

    def sample(self, spec: InputSpec) -> Source:
        """The rows that a new model takes its start from."""
        return self._source

    def known_share(self, group: Any) -> Tensor:
        """The share of all ranks' rows in which each site is known."""
        return _share(self._source.known_counts, self._source.count, group)

    def epoch(self, generator: torch.Generator, most: int, listed: bool) -> Iterator[Batches]:
        """Groups of batches that end at every multiple of `most`, or sooner to save memory.

        Data that needs no conversion is not copied.
        """
        source, size, device = self._source, self.size, self._source.spec.device
        if source.count == 0:
            return
        if self._shuffle:
            order = torch.randperm(source.count, generator=generator, device="cpu")
        else:
            order = torch.arange(source.count, device="cpu")
        whole, entries, fitting = source.whole(), self.entries if listed else None, most
        if entries is not None:
            fitting = _MOST_ENTRIES * source.count // (size * len(entries.sites) + 1)
        elif whole is None or source.spec.units.family == "gaussian":  # which is standardised
            fitting = source.at_once // size
        if entries is None and whole is not None:
            order = send(order, device)
        for span in order.split(size * most):
            for index in span.split(size * max(1, fitting)):
                weights = None if self.weights is None else self.weights[send(index, device)]
                if entries is not None:
                    yield ListedBatches(source.part(entries, index), weights, size, source, index)
                elif whole is None:
                    v, known = source.take(index)
                    yield DenseBatches(v, None, weights, size, known)
                else:
                    yield DenseBatches(whole, index, weights, size)


class StreamData:
    """A DataLoader, a Dataset or another iterable, whose batches are checked as they come."""

    batch_count, entries, weights = None, None, None

    def __init__(self, data: Any, mask: Any, spec: InputSpec, size: int, shuffle: bool) -> None:
        self._data, self._mask, self._spec, self._shuffle = data, mask, spec, shuffle
        self.size = getattr(data, "batch_size", None) or size
        self.masked = mask is not None and spec.below is None
        self.watched = Batch(torch.empty(0, device=spec.device))
        self._items: Any = None
        self._batches: Iterator[Batch] = iter(())

    def sample(self, spec: InputSpec) -> Source:
        """The first rows of the epoch that `epoch` has begun, which it then still gives."""
        seen, rows = [], 0
        for v, known in self._batches:
            seen.append(Batch(v.clone(), known))  # a stream may write into its buffer again
            if (rows := rows + len(v)) >= min(_SAMPLE_ROWS, _SAMPLE_VALUES // spec.width):
                break
        self._batches = itertools.chain(seen, self._batches)
        v = torch.cat([torch.empty((0, spec.width), device=spec.device), *(b.v for b in seen)])
        masks = [b.known[:, :: spec.units.categories] for b in seen if b.known is not None]
        return Source("data", v, torch.cat(masks) if masks else None, spec)

    def known_share(self, group: Any) -> Tensor:
        """As that of an array, over the last epoch."""
        return _share(self._rows - self._unknown, self._rows, group)

    def begin(self, generator: torch.Generator) -> None:
        """Starts the next epoch."""
        self._items = epoch_of(self._data, self.size, self._shuffle, generator)
        self._batches = (batch for batch in map(self._admit, self._items) if len(batch.v))
        self._unknown = torch.zeros(self._spec.sites, dtype=torch.int64, device=self._spec.device)
        self._rows = 0

    def epoch(self, generator: torch.Generator, most: int, listed: bool) -> Iterator[Batches]:
        """One batch at a time."""
        for number, (v, known) in enumerate(self._batches):
            if number == 0:
                seen = None if known is None else known[:_WATCHED_ROWS]
                self.watched = Batch(v[:_WATCHED_ROWS].clone(), seen)
            if known is not None:
                self._unknown += (~known[:, :: self._spec.units.categories]).sum(0)
            self._rows += len(v)
            yield DenseBatches(v, None, None, len(v), known)

    def close(self) -> None:
        """Ends an epoch that was left early, so that a loader gets its own generator back."""
        if self._items is not None:
            self._items.close()

    def _admit(self, item: Any) -> Batch:
        if self._mask is None and type(item) is Tensor and item.layout == torch.strided:
            return self._spec.convert("data", item.detach(), None, "report")
        source = Source("data", item, self._mask, self._spec)
        if source.masked and not self.masked:
            raise ValueError(
                "a batch of data has missing values. To train on the known ones, pass "
                "mask='finite', since a stream cannot say in advance that it has any."
            )
        return source.take_all("report")


Data = ArrayData | StreamData


def training_data(
    data: Any,
    mask: Any,
    spec: InputSpec,
    size: int,
    shuffle: bool,
    *,
    epochs: int,
    sample_weight: Any,
    group: Any,
) -> Data:
    """The data of `fit`. An array is checked whole, and a stream batch by batch."""
    if is_stream(data):
        if sample_weight is not None:
            raise ValueError("sample_weight needs data that is a tensor or an array.")
        if not suits_any_rows(mask, spec.sites):
            raise ValueError(
                "a mask for each row needs data that is a tensor or an array. In a stream, mark "
                "the unknown values with NaN, and pass mask='finite'."
            )
        check_repeatable("data", data, epochs)
        return StreamData(data, mask, spec, size, shuffle)

    source = Source("data", data, mask, spec)
    if group is None:
        size = min(size, source.rows.filled().count)
        if not source.has_known_value():
            raise ValueError("data has no known value. A mask is True where a value is known.")
    array = ArrayData(source, size, shuffle)
    array.weights = row_weights(sample_weight, source.count, spec.device, spec.dtype, group)
    array.entries = source.listed
    if array.entries is None:
        source.check()
    elif array.weights is not None and array.weights.is_cuda:
        _kernels.synchronize()
    return array
