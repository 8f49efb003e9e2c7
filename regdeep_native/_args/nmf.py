"""Reads the matrix of a non-negative factorisation, and keeps sparse data sparse."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._data.masks import Mask
from .._data.rows import Entries, Rows
from .._utils import ranks
from .._utils.checks import finite_message, math_dtype
from .._utils.devices import refuse_mps, send

# The kernels hold the number of a row or a column in 32 bits.
MAX_SIDE = 2**31 - 1
# The exponent of each loss in the family of beta divergences.
LOSSES = {"frobenius": 2.0, "kl": 1.0}


class Table(NamedTuple):
    """A dense (rows, columns) matrix, or the entries of a sparse one, in float32 or float64."""

    rows: int
    columns: int
    values: Tensor
    entries: Entries | None = None  # whose values are `values`
    known: Tensor | None = None  # bools beside dense values, which are zero where it is False
    masked: bool = False  # whether any value is missing

    def take(self, index: Tensor) -> "Table":
        if len(index) == self.rows:
            return self
        if self.entries is not None:
            entries = self.entries.take(index)
            return _sparse_table(len(index), self.columns, entries, self.masked)
        index = send(index, self.values.device)
        return _dense_table(self.values[index], None if self.known is None else self.known[index])

    def largest(self, name: str, signed: bool = False, group: Any = None) -> float:
        """The largest size of a value on any rank. All ranks refuse a bad value together."""
        values = self.values if self.values.numel() else self.values.new_zeros(1)
        own = torch.stack(torch.aminmax(values)).double()
        extremes = ranks.gather(group, own).tolist()
        if not all(map(math.isfinite, extremes)):
            raise ValueError(finite_message(name))
        if min(extremes) < 0 and not signed:
            raise ValueError(
                f"{name} must not be negative for a non-negative factorisation, got "
                f"{min(extremes):g}. Shift or clip it, or use MOD or KSVD."
            )
        return max(map(abs, extremes))


def read_table(rows: Rows, known: Mask | None = None, device: torch.device | None = None) -> Table:
    """Flat rows, on `device` or else where they are."""
    first, columns = rows.head(0), math.prod(rows.shape)
    dtype, device = math_dtype(first.dtype), device or first.device
    refuse_mps(device)
    if max(rows.count, columns) > MAX_SIDE:
        raise ValueError(
            f"{rows.name} may have up to {MAX_SIDE:,} rows, and as many values in each, got "
            f"{rows.count:,} rows of {columns:,}."
        )
    rule, entries = None if known is None else known.rule, rows.entries
    if entries is not None and rule == "finite" and entries.values.isfinite().all():
        known = None
    if rows.is_sparse:
        if entries is None or (known is not None and rule != "stored"):
            entries = _entries_by_chunks(rows, known)
        parts = entries.starts.long(), entries.sites.int(), entries.values.to(dtype)
        entries = Entries(*(send(part, device).contiguous() for part in parts))
        return _sparse_table(rows.count, columns, entries, known is not None)
    if known is None and (whole := rows.whole()) is not None:
        return _dense_table(send(whole, device).flatten(1).to(dtype), None)
    values = torch.empty((rows.count, columns), dtype=dtype, device=device)
    bools = None if known is None else torch.empty_like(values, dtype=torch.bool)
    for span in rows.slices():
        chunk = rows.take(span)
        values[span] = send(chunk, device).flatten(1)
        if known is not None and bools is not None:
            bools[span] = send(known.take(span, chunk), device)
            values[span].masked_fill_(~bools[span], 0)
    return _dense_table(values, bools)


def _entries_by_chunks(rows: Rows, known: Mask | None) -> Entries:
    """The known values, or those that are not zero. A network's sparse rows come this way too."""
    parts = []
    for span in rows.slices():
        chunk = rows.take(span)
        values = chunk.flatten(1)
        kept = values != 0 if known is None else known.take(span, chunk).expand_as(values)
        row, site = kept.nonzero(as_tuple=True)
        parts.append((row.bincount(minlength=len(values)), site.int(), values[row, site]))
    return Entries.joined(parts)


def _sparse_table(rows: int, columns: int, entries: Entries, only_stored: bool) -> Table:
    masked = only_stored and len(entries.values) < rows * columns
    return Table(rows, columns, entries.values, entries, masked=masked)


def _dense_table(values: Tensor, known: Tensor | None) -> Table:
    if known is None or known.all():
        return Table(len(values), values.shape[1], values)
    return Table(len(values), values.shape[1], values, known=known, masked=True)
