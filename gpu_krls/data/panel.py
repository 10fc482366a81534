"""Series on one calendar: the form in which every model and sweep takes them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from gpu_krls.data.calendar import Calendar
from gpu_krls.data.codes import CODES, code_error, codes_are_real, suspected_code
from gpu_krls.data.observations import Form
from gpu_krls.data.ragged import RaggedArray
from gpu_krls.data.schema import Schema
from gpu_krls.data.season import find_season, seasons_of
from gpu_krls.data.table import Name
from gpu_krls.data.times import describe
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.text import counted, quoted_list

LARGEST_GAPS = 10_000_000


@dataclass(frozen=True)
class Panel:
    """Rows sorted by series and then by time, with at most one to a tick. NaN is no value."""

    layout: Form
    names: list[Name]
    series: Integers  # per row, a position in `names`
    ticks: Integers | None  # None if the rows simply follow one another
    values: Floats  # the target, then the other inputs
    calendar: Calendar
    schema: Schema
    n_rows: int  # as they were given
    n_incomplete: int
    source: str = "y"
    lines: Integers | None = None  # per row, if they came from a file
    is_numbered: bool = False  # by pandas' default index
    strays: Floats | None = None  # rows at closed times: the series, the step and the values

    @functools.cached_property
    def edges(self) -> Integers:
        """The row at which each series starts, and then the number of rows."""
        return np.searchsorted(self.series, np.arange(len(self.names) + 1))

    def split(self, rows: Any) -> list[Any]:
        """Something with an element per row, cut up by series."""
        return [rows[start:stop] for start, stop in pairwise(self.edges.tolist())]

    def counted_ticks(self, first_ticks: Any = 0) -> Integers:
        """Without times, each series counts on from its element of `first_ticks`."""
        if self.ticks is not None:
            return self.ticks
        return np.arange(len(self.series)) + (first_ticks - self.edges[:-1])[self.series]

    @functools.cached_property
    def spans(self) -> tuple[Integers, Integers]:
        """Per series, the tick of its first value and the one after its last. 0 if it has none."""
        known = np.flatnonzero(~np.isnan(self.values[:, 0]))
        edges = np.searchsorted(known, self.edges)
        has_values = edges[1:] > edges[:-1]
        ticks = self.counted_ticks()
        first_ticks, stop_ticks = np.zeros((2, len(self.names)), np.int64)
        first_ticks[has_values] = ticks[known[edges[:-1][has_values]]]
        stop_ticks[has_values] = ticks[known[edges[1:][has_values] - 1]] + 1
        return first_ticks, stop_ticks

    @property
    def lengths(self) -> Integers:
        return self.spans[1] - self.spans[0]

    @property
    def has_gaps(self) -> bool:
        return bool(np.count_nonzero(~np.isnan(self.values).any(axis=1)) < self.lengths.sum())

    @functools.cached_property
    def grids(self) -> list[Floats]:
        """Each series from its first value to its last, with a row per tick."""
        return self.place_on_grids(self.counted_ticks(), self.spans[0], self.lengths)[0].to_list()

    def place_on_grids(
        self, ticks: Integers, first_ticks: Integers, lengths: Integers
    ) -> tuple[RaggedArray, Integers]:
        """Return `lengths[i]` rows of series i from `first_ticks[i]` on, with NaN for absent ticks.

        `ticks` has an element per row of the panel. Also returns how many rows each series placed.
        """
        counts = self.edges[1:] - self.edges[:-1]
        _check_gap_length((lengths - counts).max())
        offsets = ticks - first_ticks.repeat(counts)
        is_inside = (offsets >= 0) & (offsets < lengths.repeat(counts))
        values = self.values
        if not is_inside.all():
            offsets = offsets[is_inside]
            values = values.compress(is_inside, axis=0)
            counts = np.bincount(self.series[is_inside], minlength=len(counts))
        if (counts == lengths).all():
            return RaggedArray.from_counts(values, counts), counts
        grids = RaggedArray.allocate(lengths, values.shape[1])
        grids.rows[offsets + grids.starts.repeat(counts)] = values
        return grids, counts

    @functools.cached_property
    def season(self) -> int | None:
        """That of the dates, or else the strongest cycle of the longest series."""
        longest = self.take([int(self.lengths.argmax())])
        return self.calendar.season or find_season(longest.grids[0][:, 0])

    @functools.cached_property
    def seasons(self) -> tuple[int, ...]:
        """Of all series together, such as a day and a week."""
        return seasons_of(self.calendar, [values[:, 0] for values in self.grids])

    def take(self, chosen: Any) -> Self:
        """Some of the series, given by their positions in rising order."""
        rows = np.concatenate([np.arange(*self.edges[number : number + 2]) for number in chosen])
        return replace(
            self,
            names=[self.names[number] for number in chosen],
            series=np.searchsorted(chosen, self.series[rows]),
            ticks=None if self.ticks is None else self.ticks[rows],
            values=self.values[rows],
            lines=None if self.lines is None else self.lines[rows],
            strays=None,
        )

    def place(self, row: int) -> str:
        name = f"series {self.names[self.series[row]]!r}"
        return name if self.lines is None else f"{self.source}, line {self.lines[row]}, {name}"

    def describe(self) -> str:
        """What was understood."""
        text = f"{counted(self.n_rows, 'row')}, {counted(len(self.names), 'series')}"
        if self.ticks is None:
            return f"{text}, no time column"
        if not len(self.ticks):
            return f"{text}, all at closed times"
        columns = (
            "across the top"
            if self.schema.across or self.schema.folded
            else f"in {quoted_list(self.schema.time)}"
        )
        first, last = describe(self.calendar.times([self.ticks.min(), self.ticks.max()]))
        return f"{text}, times {columns}, step {self.calendar.describe()}, from {first} to {last}"

    def refuse_codes(self, known: Callable[[int], Floats | None]) -> None:
        """`known` gives the earlier values of a series, if it has any."""
        if codes_are_real(self.schema.missing):
            return
        filled = np.flatnonzero(np.diff(self.edges))
        for extreme in np.fmin, np.fmax:
            found = extreme.reduceat(self.values, self.edges[filled]).ravel().tolist()
            for cell in (cell for cell, value in enumerate(found) if value in CODES):
                number, column = divmod(cell, self.values.shape[1])
                start, stop = self.edges[filled[number] : filled[number] + 2]
                values, earlier = self.values[start:stop, column], known(int(filled[number]))
                if code := suspected_code(values, None if earlier is None else earlier[:, column]):
                    rows = start + np.flatnonzero(values == code)
                    within = f", input {self.schema.others[column - 1]!r}" if column else ""
                    raise code_error(self.place(rows[0]) + within, code, len(rows))


def _check_gap_length(step_count: int) -> None:
    if step_count > LARGEST_GAPS:
        raise ValueError(f"the times leave gaps of over {LARGEST_GAPS:,} steps: is one mistyped?")


def on_grid(
    ticks: Integers, values: Floats, first: int | None = None, keep_end: bool = False
) -> tuple[int, Floats]:
    """A row per tick, from `first` (by default the first known target) to the last known target.

    Returns the tick of the first row too. Ticks with no row become gaps.
    """
    known = ticks if keep_end else ticks[~np.isnan(values[:, 0])]
    if first is None:
        first = int(known[0]) if len(known) else 0
    length = max(int(known[-1]) + 1 - first, 0) if len(known) else 0
    if length == len(ticks) > 0 and (ticks[0], ticks[-1]) == (first, first + length - 1):
        return first, values
    _check_gap_length(length - len(ticks))
    grid = np.full((length, values.shape[1]), np.nan)
    inside = (first <= ticks) & (ticks < first + length)
    grid[ticks[inside] - first] = values[inside]
    return first, grid
