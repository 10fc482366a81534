"""Series of different lengths in one array, so that an operation takes all of them at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.interface import Floats, Integers

# A slice copy costs as much as indexing about 50 rows, and building the indices as 10 slice copies.
_ROWS_PER_SLICE_COPY = 50
_MAX_SMALL_SERIES_COUNT = 10
_VARIATION_SAMPLE_SIZE = 8


@dataclass(slots=True)
class RaggedArray:
    """Series i is `rows[starts[i] : starts[i] + counts[i]]`. Instances may share their arrays."""

    rows: Floats  # (rows, columns)
    starts: Integers
    counts: Integers

    @classmethod
    def from_counts(cls, rows: Floats, counts: Integers) -> Self:
        """Split `rows` into consecutive series."""
        return cls(rows, counts.cumsum() - counts, counts)

    @classmethod
    def from_list(cls, parts: Sequence[NDArray]) -> Self:
        return cls.from_counts(np.concatenate(parts), np.array(list(map(len, parts)), np.int64))

    @classmethod
    def allocate(cls, counts: Integers, column_count: int, gap: int = 0) -> Self:
        """Return series of NaN, with `gap` further rows of NaN before each."""
        ends = (counts + gap).cumsum()
        rows = np.empty((ends[-1] if len(ends) else 0, column_count))
        rows.fill(np.nan)
        return cls(rows, ends - counts, counts)

    @property
    def ends(self) -> Integers:
        return self.starts + self.counts

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: int) -> Floats:
        start = self.starts.item(index)
        return self.rows[start : start + self.counts.item(index)]

    def to_list(self) -> list[Floats]:
        bounds = zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [self.rows[start:end] for start, end in bounds]

    def take(self, indices: NDArray | slice) -> Self:
        return type(self)(self.rows, self.starts[indices], self.counts[indices])

    def take_columns(self, columns: slice) -> Self:
        return type(self)(self.rows[:, columns], self.starts, self.counts)

    def take_first(self, max_counts: ArrayLike) -> Self:
        return type(self)(self.rows, self.starts, np.minimum(self.counts, max_counts))

    def take_last(self, max_counts: ArrayLike) -> Self:
        counts = np.minimum(self.counts, max_counts)
        return type(self)(self.rows, self.starts + self.counts - counts, counts)

    def drop_first(self, max_counts: Integers) -> Self:
        return self.take_last(np.maximum(self.counts - max_counts, 0))

    def copy_to(self, target: Floats, target_starts: Integers) -> None:
        """Write series i to the rows of `target` from `target_starts[i]` on."""
        counts = self.counts
        if len(counts) <= _MAX_SMALL_SERIES_COUNT or counts.mean() > _ROWS_PER_SLICE_COPY:
            spans = zip(self.starts.tolist(), target_starts.tolist(), counts.tolist(), strict=True)
            for start, target_start, count in spans:
                target[target_start : target_start + count] = self.rows[start : start + count]
            return
        indices = (self.ends - counts.cumsum()).repeat(counts) + np.arange(counts.sum())
        target[indices + (target_starts - self.starts).repeat(counts)] = self.rows[indices]

    def is_packed(self) -> bool:
        """Return whether the series are consecutive and cover all of `rows`."""
        ends = self.counts.cumsum()
        return ends[-1] == len(self.rows) and bool((ends == self.ends).all())

    def pack(self, gap: int = 0) -> Self:
        """Return a copy whose series are consecutive, with `gap` rows of NaN before each."""
        packed = self.allocate(self.counts, self.rows.shape[1], gap)
        self.copy_to(packed.rows, packed.starts)
        return packed

    def align_right(self) -> Floats:
        """Return (series, rows, columns), with NaN before the shorter series."""
        width = self.counts.max(initial=1)
        block = np.full((len(self) * width, self.rows.shape[1]), np.nan)
        self.copy_to(block, np.arange(1, len(self) + 1) * width - self.counts)
        return block.reshape(len(self), width, self.rows.shape[1])

    def append_rows(self, other: Self) -> Self:
        """Return each series followed by the corresponding series of `other`."""
        if not np.count_nonzero(self.counts):
            return other
        result = self.allocate(self.counts + other.counts, self.rows.shape[1])
        self.copy_to(result.rows, result.starts)
        other.copy_to(result.rows, result.starts + self.counts)
        return result

    def replace_series(self, indices: Integers, other: Self) -> Self:
        """Return a copy with the series of `other` at `indices`."""
        counts = self.counts.copy()
        counts[indices] = other.counts
        result = self.allocate(counts, self.rows.shape[1])
        self.take_first(counts).copy_to(result.rows, result.starts)
        other.copy_to(result.rows, result.starts[indices])
        return result

    def count_observed(self) -> Integers:
        """Count each series' values in the first column that are not NaN."""
        y, offsets = self._pack_first_column()
        return np.add.reduceat(y == y, offsets, dtype=np.int64)

    def is_varying(self) -> NDArray[np.bool_]:
        """Return whether each series has two different values in the first column."""
        # The last few values decide for most series, without a copy of the others.
        result = self.take_last(_VARIATION_SAMPLE_SIZE)._has_distinct_values()
        undecided = (~result & (self.counts > _VARIATION_SAMPLE_SIZE)).nonzero()[0]
        if len(undecided):
            result[undecided] = self.take(undecided)._has_distinct_values()
        return result

    def _has_distinct_values(self) -> NDArray[np.bool_]:
        y, offsets = self._pack_first_column()
        return np.fmin.reduceat(y, offsets) < np.fmax.reduceat(y, offsets)

    def _pack_first_column(self) -> tuple[Floats, Integers]:
        """Return the arguments of `reduceat`, with a NaN before each series so none is empty."""
        packed = self.take_columns(slice(1)).pack(1)
        return packed.rows[:, 0], packed.starts - 1


def group_by_length(lengths: Integers, max_rows: int) -> Iterator[Integers]:
    """Yield the indices of series of similar length, which pad to at most about `max_rows` rows."""
    order = np.argsort(-lengths, kind="stable")
    start = 0
    while start < len(order):
        max_length = lengths[order[start]]
        indices = order[start : start + max(1, max_rows // max(max_length, 1))]
        indices = indices[lengths[indices] >= min(max_length // 2, max_length - 30)]
        yield indices
        start += len(indices)
