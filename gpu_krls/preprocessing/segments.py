"""Segments: the lists of rows from which the models of one fit learn.

A plain fit is one segment. Ids, folds and targets are more segments.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.arrays import move_like
from gpu_krls.engines.interface import Array, Integers
from gpu_krls.training.jobs import ranges

# Cells that a stage takes at once. The host's fit its cache, and a GPU's need few launches.
_HOST_CELLS = 2**17
_DEVICE_CELLS = 2**24
_MIN_TRANSPOSED_ROWS = 64
_MAX_LENGTH_RATIO = 1.3  # of the segments in one block


class Block(NamedTuple):
    """Segments of about the same length, padded with their first rows."""

    indices: Integers  # (segments,)
    counts: Integers  # (segments,)
    positions: Integers  # (segments, length): indices into `Segments.rows`
    is_valid: NDArray[np.bool_]  # (segments, length): False for the padding

    def gather(self, values: NDArray) -> NDArray:
        """Return `values[positions]`, which for one segment is a view."""
        if len(self.indices) > 1:
            return values.take(self.positions, axis=0)
        return values[None, self.positions[0, 0] : self.positions[0, -1] + 1]


@dataclass(frozen=True)
class Segments:
    rows: Integers  # of one segment after the other
    counts: Integers

    @classmethod
    def from_lists(cls, lists: Sequence[Integers]) -> Self:
        rows = np.concatenate([np.empty(0, np.int64), *lists])
        return cls(rows, np.array([*map(len, lists)], np.int64))

    @classmethod
    def from_owners(cls, owners: Integers, segment_count: int) -> Self:
        """Put each row in the segment `owners[row]`, keeping the rows' order."""
        return cls(np.argsort(owners, kind="stable"), np.bincount(owners, minlength=segment_count))

    @classmethod
    def create_empty(cls, segment_count: int) -> Self:
        return cls(np.empty(0, np.int64), np.zeros(segment_count, np.int64))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """All the segments of one part, and then those of the next."""
        rows = np.concatenate([part.rows for part in parts])
        return cls(rows, np.concatenate([part.counts for part in parts]))

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def starts(self) -> Integers:
        return self.counts.cumsum() - self.counts

    @cached_property
    def owners(self) -> Integers:
        """Each row's segment."""
        return np.repeat(np.arange(len(self)), self.counts)

    @cached_property
    def ranks(self) -> Integers:
        """Each row's index within its segment."""
        return np.arange(len(self.rows)) - np.repeat(self.starts, self.counts)

    def get_slice(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index] + self.counts[index])

    def get_rows(self, index: int) -> Integers:
        return self.rows[self.get_slice(index)]

    def get_positions(self, indices: Integers) -> Integers:
        """Return where these segments lie in `rows`."""
        return ranges(self.starts[indices], self.counts[indices])

    def with_rows(self, rows: Integers) -> Self:
        return type(self)(rows, self.counts)

    def take(self, indices: Integers) -> Self:
        return type(self)(self.rows[self.get_positions(indices)], self.counts[indices])

    def select(self, is_selected: NDArray[np.bool_]) -> Self:
        """With only the rows for which `is_selected` is True."""
        if is_selected.all():
            return self
        counts = np.bincount(self.owners[is_selected], minlength=len(self))
        return type(self)(self.rows[is_selected], counts)

    def truncate(self, max_counts: ArrayLike) -> Self:
        counts = np.minimum(self.counts, max_counts)
        return type(self)(self.rows[ranges(self.starts, counts)], counts)

    def reduce(self, function: np.ufunc, values: NDArray, empty: Any = 0) -> NDArray:
        """Reduce each segment's `values`, which have a row for each of `rows`."""
        result = np.full((len(self), *values.shape[1:]), empty, values.dtype)
        if len(present := np.flatnonzero(self.counts)):
            result[present] = function.reduceat(values, self.starts[present])
        return result

    def iterate_blocks(self, max_rows: float) -> Iterator[Block]:
        """Yield all segments that have rows. A block has up to `max_rows`, or one segment."""
        order = np.argsort(-self.counts, kind="stable")[: np.count_nonzero(self.counts)]
        negated_counts = -self.counts[order]
        first = 0
        while first < len(order):
            length = int(-negated_counts[first])
            stop = int(np.searchsorted(negated_counts, -length / _MAX_LENGTH_RATIO, "right"))
            stop = min(stop, first + max(int(max_rows // length), 1))
            indices = order[first:stop]
            counts = self.counts[indices]
            ranks = np.arange(length)
            is_valid = ranks < counts[:, None]
            offsets = ranks if counts[-1] == length else ranks * is_valid
            yield Block(indices, counts, self.starts[indices, None] + offsets, is_valid)
            first = stop


def concatenate_each(*parts: Segments) -> tuple[Segments, Integers]:
    """Append each part's rows to the same segment's earlier ones.

    Also returns the order that does the same to values concatenated part by part.
    """
    if not any(len(part.rows) for part in parts[1:]):
        return parts[0], np.arange(len(parts[0].rows))
    offsets = np.cumsum([0, *(len(part.rows) for part in parts[:-1])])
    starts = np.column_stack([part.starts for part in parts]) + offsets
    counts = np.column_stack([part.counts for part in parts])
    order = ranges(starts.ravel(), counts.ravel())
    rows = np.concatenate([part.rows for part in parts])[order]
    return Segments(rows, counts.sum(axis=1)), order


def get_max_cells(array: Array) -> int:
    return _HOST_CELLS if isinstance(array, np.ndarray) else _DEVICE_CELLS


@dataclass(frozen=True)
class Columns:
    """A table on the host or on a GPU, laid out so that reductions over its rows are contiguous."""

    values: Array  # (columns, rows)
    row_map: Integers | None = None  # from the rows that segments name to those of `values`

    @classmethod
    def from_table(cls, table: Array, row_map: Integers | None = None) -> Self:
        step = max(get_max_cells(table) // table.shape[1], _MIN_TRANSPOSED_ROWS)
        values = np.empty_like(table, shape=table.shape[::-1], order="C")
        for first in range(0, len(table), step):  # so that the rows stay in the cache
            values[:, first : first + step] = table[first : first + step].T
        return cls(values, row_map)

    def __len__(self) -> int:
        return len(self.values)

    def gather(self, rows: Integers, columns: slice = slice(None)) -> Array:
        """Return an array of shape (columns, *rows.shape)."""
        mapped = rows if self.row_map is None else self.row_map.take(rows)
        return self.values[columns].take(move_like(mapped, self.values), axis=1)

    def iterate(self, segments: Segments) -> Iterator[tuple[Block, slice, Array]]:
        """Yield blocks, some columns at a time, with values of (columns, segments, length)."""
        max_cells = get_max_cells(self.values)
        for block in segments.iterate_blocks(max_cells / len(self)):
            rows = block.gather(segments.rows)
            rows = rows if self.row_map is None else self.row_map.take(rows)
            is_range = len(rows) == 1 and _is_range(rows[0])
            index = slice(rows[0, 0], rows[0, -1] + 1) if is_range else move_like(rows, self.values)
            step = max(max_cells // rows.size, 1)
            for first in range(0, len(self), step):
                columns = slice(first, first + step)
                values = self.values[columns]
                yield block, columns, values[:, None, index] if is_range else values.take(index, 1)


def _is_range(rows: Integers) -> bool:
    return bool(rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all())


def take_ranks(ordered: Array, ranks: Integers) -> Array:
    """From (columns, segments, length), take `ranks` of shape (segments, k)."""
    flat_ranks = ranks + ordered.shape[2] * np.arange(len(ranks))[:, None]
    return ordered.reshape(len(ordered), -1).take(move_like(flat_ranks, ordered), axis=1)


def sort_block(values: Array, block: Block) -> Array:
    """Sort each segment's values. NaN and then the padding come last."""
    if not block.is_valid.all():
        values = np.where(move_like(block.is_valid, values), values, np.nan)
    return np.sort(values, axis=-1)
