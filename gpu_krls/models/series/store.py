"""What a forecaster keeps of its series. In arrays, so that many can take a row in one step."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from gpu_krls.data.ragged import RaggedArray
from gpu_krls.data.seen_rows import NO_HASHES, Hashes, latest_hashes
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.engine_arrays import end_to_end, parted, require
from gpu_krls.models.series.windows import Mask
from gpu_krls.storage.migrations import Arrays

_LEAST_ROOM, _MOST_ROOM, _ROOM_FOR_ALL = 16, 1024, 2**15  # rows
_MOST_HASHED_SERIES = 20

N_VALUES, N_EXTRA, LENGTH, N_APPENDED = range(4)


class History(NamedTuple):
    values: Floats  # the latest rows
    extra: Floats  # the forecasts made from the last of those, or the inputs given for later steps
    length: int  # how many rows there have been
    earlier: Hashes = NO_HASHES  # of the last rows before `values`


class Histories(NamedTuple):
    """The fields of `History` for several series."""

    series: Integers  # in ascending order
    values: RaggedArray
    extra: RaggedArray
    lengths: Integers
    earlier: Mapping[int, Hashes]  # by series index, for every series of the store that has any


def _extend_with_zeros(array: np.ndarray, length: int) -> np.ndarray:
    result = np.zeros((length, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result


class _Slots:
    """A list of rows for each series, all in one array. Each fills its slot from the start."""

    def __init__(self, width: int) -> None:
        self.rows: Floats = np.empty((0, width))
        self.start = self.size = np.empty(0, np.int64)

    def reserve(self, series: Integers, counts: Integers, n_series: int) -> RaggedArray:
        """Return the first `counts` rows of these slots, which get capacity for some more.

        Series past the last are added.
        """
        size = _extend_with_zeros(self.size, n_series)
        if len(size) > len(self.size) or (counts + _LEAST_ROOM // 2 > size[series]).any():
            # Unequal, so that series which are fed together do not fill up together.
            room = int(np.clip(_ROOM_FOR_ALL // n_series, _LEAST_ROOM, _MOST_ROOM))
            size[series] = np.maximum(size[series], counts + room + series % (2 * room))
            start, rows = size.cumsum() - size, np.empty((size.sum(), self.rows.shape[1]))
            RaggedArray(self.rows, self.start, self.size).copy_to(rows, start[: len(self.size)])
            self.rows, self.start, self.size = rows, start, size
        return RaggedArray(self.rows, self.start[series], counts)

    def put(self, series: Integers, parts: RaggedArray, n_series: int) -> None:
        slots = self.reserve(series, parts.counts, n_series)
        parts.copy_to(slots.rows, slots.starts)

    def select(self, series: Integers, counts: Integers) -> RaggedArray:
        """`counts` may go on with zeros, for series that have no slot yet."""
        return RaggedArray(self.rows, _extend_with_zeros(self.start[series], len(counts)), counts)

    def of(self, series: int, count: int) -> Floats:
        start = self.start.item(series)
        return self.rows[start : start + count]


class SeriesStore(Sequence[History]):
    """`facts` has a record for each series, whose fields are the forecaster's own."""

    EXTRA: str  # its name in a saved file
    FACTS: DTypeLike

    def __init__(self, n_columns: int, extra_width: int) -> None:
        self.values, self.extra = _Slots(n_columns), _Slots(extra_width)
        self.counts, self.facts = np.empty((0, 4), np.int64), np.empty(0, self.FACTS)
        self._earlier: Mapping[int, Hashes] = {}

    @property
    def lengths(self) -> Integers:
        return self.counts[:, LENGTH]

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, series: int) -> History:  # type: ignore[override]
        n_values, n_extra, length, n_appended = self.counts[series].tolist()
        if n_appended:
            _, values, extra, _, earlier = self.select(np.array([series]))
            return History(values[0], extra[0], length, earlier.get(series, NO_HASHES))
        rows = self.values.of(series, n_values), self.extra.of(series, n_extra)
        return History(*rows, length, self._earlier.get(series, NO_HASHES))

    def select(self, series: Integers) -> Histories:
        """For ascending indices. A series past the last has an empty history."""
        stored = series[series < len(self)]
        counts = _extend_with_zeros(self.counts.take(stored, axis=0), len(series))
        values = self.values.select(stored, counts[:, N_VALUES])
        extra = self.extra.select(stored, counts[:, N_EXTRA])
        histories = Histories(series, values, extra, counts[:, LENGTH], self._earlier)
        return self.trim(histories, counts[:, N_APPENDED] > 0)

    def select_all(self) -> Histories:
        return self.select(np.arange(len(self)))

    def copy(self) -> Self:
        other = copy.copy(self)
        other.values, other.extra = copy.deepcopy((self.values, self.extra))
        other.counts = self.counts.copy()
        other.facts = self.facts.copy()
        return other

    def facts_for(self, n_series: int) -> np.ndarray:
        """A copy, with blank records for series that join."""
        return _extend_with_zeros(self.facts, max(n_series, len(self)))

    def put(self, histories: Histories) -> None:
        """`facts` must be set first, also for those that join."""
        series, values, extra, lengths, self._earlier = histories
        self.values.put(series, values, len(self.facts))
        self.extra.put(series, extra, len(self.facts))
        self.counts = _extend_with_zeros(self.counts, len(self.facts))
        self.counts[series] = np.array([values.counts, extra.counts, lengths, 0 * lengths]).T

    def trim(self, histories: Histories, is_selected: Mask) -> Histories:
        """Drop from the selected series the rows that they need not keep."""
        indices = is_selected.nonzero()[0]
        if not len(indices):
            return histories
        dropped_counts = np.zeros(len(is_selected), np.int64)
        dropped_counts[indices] = self.count_dropped_rows(
            histories.series[indices], histories.values.take(indices), histories.lengths[indices]
        )
        indices = dropped_counts.nonzero()[0]
        if not len(indices):
            return histories
        earlier = dict(histories.earlier)
        trimmed_series = histories.series[indices].tolist()
        if len(self.facts) <= _MOST_HASHED_SERIES:
            for index, series in zip(indices.tolist(), trimmed_series, strict=True):
                rows = histories.values[index][: dropped_counts[index]]
                earlier[series] = latest_hashes(earlier.get(series, NO_HASHES), rows)
        else:
            for series in earlier.keys() & trimmed_series:
                del earlier[series]
        values = histories.values.drop_first(dropped_counts)
        return histories._replace(values=values, earlier=earlier)

    def count_dropped_rows(
        self, series: Integers, values: RaggedArray, lengths: Integers
    ) -> Integers:
        """Return how many of its first rows each series can drop."""
        raise NotImplementedError

    def arrays(self) -> Arrays:
        series, values, extra, lengths, earlier = self.select_all()
        hashes = [earlier.get(index, NO_HASHES) for index in series.tolist()]
        lists = end_to_end(values=values.to_list(), **{self.EXTRA: extra.to_list()})
        return {"length": lengths.copy()} | lists | end_to_end(row_hashes=hashes)

    def restore(self, arrays: Arrays, facts: np.ndarray) -> None:
        widths = arrays["values"].shape[1:], arrays[self.EXTRA].shape[1:]
        wanted = self.values.rows.shape[1:], self.extra.rows.shape[1:]
        require(widths == wanted, "the number of columns")
        self.facts = facts
        values = RaggedArray.from_list(list(parted(arrays, "values")))
        extra = RaggedArray.from_list(list(parted(arrays, self.EXTRA)))
        hashes = list(parted(arrays, "row_hashes"))
        counts = {len(facts), len(values), len(extra), len(hashes), len(arrays["length"])}
        require(len(counts) == 1, "the number of series")
        earlier = {series: part for series, part in enumerate(hashes) if len(part)}
        self.put(Histories(np.arange(len(facts)), values, extra, arrays["length"], earlier))


def extend_histories(
    histories: Histories, new_rows: RaggedArray, revised: Mapping[int, Floats]
) -> Histories:
    """Replace the values of the series in `revised`, and append `new_rows` to all."""
    values = histories.values
    if revised:
        indices = np.searchsorted(histories.series, list(revised))
        values = values.replace_series(indices, RaggedArray.from_list(list(revised.values())))
    values = values.append_rows(new_rows)
    lengths = histories.lengths + values.counts - histories.values.counts
    return histories._replace(values=values, lengths=lengths)
