"""Where in time each series stands, and so which rows of more data are new, late or wrong."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpu_krls.data.alignment import refuse_far_dates
from gpu_krls.data.calendar import Calendar
from gpu_krls.data.codes import CODES
from gpu_krls.data.gaps import LONGEST_TRUSTED_GAP
from gpu_krls.data.ids import plain_name
from gpu_krls.data.observations import Form
from gpu_krls.data.panel import Panel, on_grid
from gpu_krls.data.ragged import RaggedArray
from gpu_krls.data.schema import Reading
from gpu_krls.data.seen_rows import Hashes, UnsureError, row_hashes, rows_back, unsure
from gpu_krls.data.table import Name
from gpu_krls.data.times import describe
from gpu_krls.data.totals import with_zeros
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.text import option, quoted_list, warn

FEW_ROWS = 8
_FEWEST_TO_RECOGNISE = 20  # of the values of an array, for which nothing else speaks
_FARTHEST_INPUTS = 10_000  # steps after the last value
_NOTES = {
    "skipping": "Times are missing from {}. They count as gaps.",
    "too old": "Rows of {} are older than the values that the model keeps, and are passed over.",
    "repeated": "The first values of {} are those already learned, and are passed over. If they "
    "are new, give {all_new}.",
}

_log = logging.getLogger("gpu_krls")


class KeptRows(Protocol):
    """What a model keeps of a series."""

    @property
    def values(self) -> Floats:
        """The latest rows."""

    @property
    def length(self) -> int:
        """How many rows there have been."""

    @property
    def earlier(self) -> Hashes:
        """Of some rows before `values`."""


class KeptSeries(Protocol):
    @property
    def lengths(self) -> Integers: ...

    def __getitem__(self, series: int) -> KeptRows:
        """It is asked for only where rows are in doubt."""


@dataclass(frozen=True)
class Arrivals:
    """The new rows of some series."""

    series: Integers  # their indices, in any order
    new: RaggedArray  # for each of those, its rows from its end on
    # Those that go on with the same few rows, with no gap: (series,) and (series, rows, columns).
    following: tuple[Integers, Floats]
    revised: dict[int, Floats] = field(default_factory=dict)  # by index, to replace the kept rows
    ahead: RaggedArray | None = None  # the inputs for the steps after the new rows

    @property
    def n_following(self) -> int:
        return self.following[1].shape[1]


@dataclass(frozen=True)
class Timeline:
    layout: Form
    calendar: Calendar
    other_columns: list[str]
    names: list[Name]
    end: Integers  # per series, the tick after its last known value
    clock: Integers  # the tick after its last row, known or missing
    strays: Floats | None = None  # the latest rows at closed times, as a panel has them

    @classmethod
    def starting(cls, panel: Panel) -> "Timeline":
        none = np.empty(0, np.int64)
        return cls(panel.layout, panel.calendar, panel.schema.others, [], none, none)

    def after(
        self,
        panel: Panel,
        histories: KeptSeries,
        reading: Reading = Reading(),
        all_new: bool = True,
    ) -> tuple["Timeline", Arrivals]:
        """The timeline with this data. Raises ValueError, before any change, if it looks wrong."""
        panel, names = self.conformed(panel), self.names
        if panel.names == names:
            models = np.arange(len(names))
        else:
            places = {name: place for place, name in enumerate(names)}
            models = np.array([places.setdefault(name, len(places)) for name in panel.names])
            names = list(places)
        more = np.zeros(len(names) - len(self.names), np.int64)
        end, clock, lengths = (
            np.concatenate([one, more]) for one in (self.end, self.clock, histories.lengths)
        )
        is_known = lengths[models] > 0

        def history_of(number: int) -> KeptRows | None:
            return histories[models[number]] if is_known[number] else None

        if self.names:
            panel.refuse_codes(lambda number: getattr(history_of(number), "values", None))
            latest = int(end[lengths > 0].max()) - 1 if lengths.any() else None
            refuse_far_dates(panel, latest, reading.max_gap)
        if self.names and reading.absent == "zero":
            numbers = np.flatnonzero(is_known).tolist()
            panel = with_zeros(panel, dict(zip(numbers, end[models[numbers]], strict=True)))
        notes: dict[str, list[Name]] = {kind: [] for kind in _NOTES}
        first_ticks = clock[models]
        if panel.ticks is None and not all_new:
            is_many = np.diff(panel.edges) >= np.minimum(_FEWEST_TO_RECOGNISE, lengths[models])
            doubtful = np.flatnonzero(is_known & (is_many | (panel.lines is not None))).tolist()
            known = {number: histories[models[number]] for number in doubtful}
            back = _rows_back(panel, known, (clock - end)[models])
            first_ticks = first_ticks - back
            if panel.lines is None and not panel.is_numbered:
                notes["repeated"] = [panel.names[number] for number in np.flatnonzero(back)]

        all_ticks, corrected = panel.counted_ticks(first_ticks), dict[Name, Integers]()
        follows, rows = _following(panel, all_ticks, end[models], is_known)
        following = models[follows], rows
        if follows.all():
            new_rows = RaggedArray.from_counts(panel.values, np.full(len(models), rows.shape[1]))
            arrivals = Arrivals(models, new_rows, following)
            end[models] += arrivals.n_following
            clock[models] = np.maximum(clock, end)[models]
        else:
            has_rows = panel.edges[1:] > panel.edges[:-1]
            is_late = is_known & has_rows
            is_late[is_late] = all_ticks[panel.edges[:-1][is_late]] < end[models[is_late]]
            revisions = {}
            for index in np.flatnonzero(is_late).tolist():
                model = models.item(index)
                name = panel.names[index]
                span = slice(*panel.edges[index : index + 2].tolist())
                revised, changed, is_old = _revised(
                    histories[model], end[model], all_ticks[span], panel.values[span], reading, name
                )
                if is_old:
                    notes["too old"].append(name)
                if len(changed):
                    corrected[name] = changed
                if revised is not None:
                    revisions[model] = revised
            starts, counts = _find_new_spans(panel, first_ticks, end[models], is_known)
            new_rows, placed_counts = panel.place_on_grids(all_ticks, starts, counts)
            skips = placed_counts < counts - (clock - end)[models] * is_known
            notes["skipping"] = [panel.names[index] for index in np.flatnonzero(skips).tolist()]
            end[models] = starts + counts
            ahead = None
            if self.other_columns:
                ahead = _find_future_inputs(panel, all_ticks, end[models], is_known | (counts > 0))
            arrivals = Arrivals(models, new_rows, following, revisions, ahead)
            stops = all_ticks[panel.edges[1:][has_rows] - 1] + 1
            latest_stops = np.maximum(clock[models[has_rows]], stops)
            clock[models[has_rows]] = np.where(is_known[has_rows], latest_stops, stops)
        if corrected:
            times = describe(self.calendar.times(np.unique(np.hstack([*corrected.values()]))))
            warn(
                f"Times that were already learned have other values in {quoted_list(corrected)}: "
                f"{quoted_list(times, 3)}. They replace the old."
            )
        if self.names and (joining := names[len(self.names) :]):
            _log.info("New series: %s.", quoted_list(joining))
        for kind, named in notes.items():
            if named:
                warn(_NOTES[kind].format(quoted_list(named), all_new=option("all_new", True)))
        strays = self.strays
        if panel.strays is not None:
            new = np.c_[models[panel.strays[:, 0].astype(np.int64)], panel.strays[:, 1:]]
            strays = new if strays is None else np.vstack([strays, new])
        return replace(self, names=names, end=end, clock=clock, strays=strays), arrivals

    def next_values(self, y: Any) -> Floats | None:
        """As (rows, 1), if y is plainly the next few values of the only series.

        A stream's usual call is then spared the reading, which takes longer than its learning.
        """
        if self.layout == "table" or self.other_columns or self.clock.item() != self.end.item():
            return None
        if isinstance(y, pd.Series):
            if len(y) > FEW_ROWS or not self.calendar.are_ticks(y.index, self.end.item()):
                return None
            y = y.values
        if type(y) is np.ndarray and y.ndim == 1 and len(y) <= FEW_ROWS and y.dtype.kind in "fi":
            y = y.tolist()
        values = y if type(y) is list else [y]
        if not 0 < len(values) <= FEW_ROWS:
            return None
        for value in values:
            if not (isinstance(value, float | int) and abs(value) < 1e300) or float(value) in CODES:
                return None
        return np.array(values, float)[:, None]

    def moved_on(self, n_rows: int) -> "Timeline":
        end = self.end + n_rows
        return Timeline(
            self.layout, self.calendar, self.other_columns, self.names, end, end, self.strays
        )

    def next_times(self, horizon: int) -> pd.Index:
        """For all series, one after the other."""
        return self.calendar.times((self.end[:, None] + np.arange(horizon)).ravel())

    def conformed(self, panel: Panel) -> Panel:
        """With the series' names as the model has them."""
        others, numbered = panel.schema.others, list(map(str, range(len(self.other_columns))))
        is_unnamed = len(others) == len(numbered) and numbered in (others, self.other_columns)
        if others != self.other_columns and not is_unnamed:
            if sorted(map(str.casefold, others)) != sorted(map(str.casefold, self.other_columns)):
                raise ValueError(f"the other inputs are {others}, but were {self.other_columns}")
            folded = list(map(str.casefold, others))
            order = [1 + folded.index(name.casefold()) for name in self.other_columns]
            strays = None if panel.strays is None else panel.strays[:, [0, 1, 2, *np.add(order, 2)]]
            panel = replace(panel, values=panel.values[:, [0, *order]], strays=strays)
        if not self.names:
            return panel
        is_one = len(panel.names) == 1 and not panel.schema.id
        if self.layout != "table" or (panel.layout != "table" and len(self.names) == 1):
            if not is_one:
                raise ValueError("this model takes one series")
            return panel if panel.names == self.names else replace(panel, names=self.names)
        if panel.layout != "table" and panel.lines is None:
            raise ValueError("this model takes a table of series")
        return (
            panel
            if panel.names == self.names or set(panel.names) <= set(self.names)
            else replace(panel, names=self._own_names(panel))
        )

    def _own_names(self, panel: Panel) -> list[Name]:
        # A file's names are text, where a model made in Python may have had numbers.
        own = {str(name): name for name in self.names}
        if panel.lines is not None and not panel.schema.id:
            own = {str(name).casefold(): name for name in self.names} | own
            names = [
                own.get(str(name), own.get(str(name).casefold(), name)) for name in panel.names
            ]
        else:
            names = [own.get(str(name), name) for name in panel.names]
        absent = {plain_name(name): name for name in set(self.names) - set(names)}
        for number, name in enumerate(names):
            if str(name) not in own and plain_name(name) in absent:
                raise ValueError(
                    f"{panel.place(panel.edges[number])}: the model has no such series, but has "
                    f"{absent[plain_name(name)]!r}. Spell it so or, if it is a new one, give a "
                    "row of each together."
                )
        return names


def _following(
    panel: Panel, ticks: Integers, ends: Integers, is_known: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], Floats]:
    """Which of its series go on with the most usual few rows and no gap, and their rows."""
    counts = np.diff(panel.edges)
    count = max(int(np.bincount(np.minimum(counts, FEW_ROWS + 1))[: FEW_ROWS + 1].argmax()), 1)
    follows = is_known & (counts == count)
    rows = panel.edges[:-1][follows, None] + np.arange(count)
    values = panel.values[rows]
    is_next = (ticks[rows] == ends[follows, None] + np.arange(count)).all(axis=1)
    is_next &= ~np.isnan(values).any(axis=(1, 2))
    follows[follows] = is_next
    return follows, values[is_next]


def _find_new_spans(
    panel: Panel, first_ticks: Integers, ends: Integers, is_known: NDArray[np.bool_]
) -> tuple[Integers, Integers]:
    """Return each series' first new tick, and the number of ticks up to its last value.

    A known series continues from `ends`. Rows without times count from `first_ticks`.
    """
    starts, stops = panel.spans
    has_values = stops > starts
    offsets = first_ticks * has_values if panel.ticks is None else 0
    starts = np.where(is_known, ends, starts + offsets)
    return starts, np.maximum(stops + offsets - starts, 0) * has_values


def _find_future_inputs(
    panel: Panel, ticks: Integers, ends: Integers, has_started: NDArray[np.bool_]
) -> RaggedArray:
    """Return the inputs of each started series from tick `ends` on, with a row per tick."""
    steps = ticks - ends[panel.series]
    rows = np.flatnonzero((steps >= 0) & (steps < _FARTHEST_INPUTS))
    lengths = np.zeros(len(ends), np.int64)
    np.maximum.at(lengths, panel.series[rows], steps[rows] + 1)
    return panel.place_on_grids(ticks, ends, lengths * has_started)[0].take_columns(slice(1, None))


def _revised(
    history: KeptRows, end: int, ticks: Integers, values: Floats, reading: Reading, name: Name
) -> tuple[Floats | None, Integers, bool]:
    """The kept rows with the late and corrected values, if there are any.

    Also the ticks of the corrected ones, and whether rows are too old to be taken in.
    """
    kept = history.values
    has_value = ticks[~np.isnan(values[:, 0])]
    first = int(has_value[0]) if len(has_value) else end
    earlier = has_value[has_value < end - len(kept)]
    # With all of its rows at hand, a series can start earlier. A lone row far back is a slip.
    is_start = len(earlier) > 1 or (earlier >= end - len(kept) - LONGEST_TRUSTED_GAP).any()
    if len(kept) == history.length and is_start:
        kept = on_grid(np.arange(end - len(kept), end), kept, first)[1]
    inside = (end - len(kept) <= ticks) & (ticks < end)
    old, given = kept[ticks[inside] - end], values[inside]
    differs = ~np.isnan(given) & (old != given)
    # Old rows that lead up to the kept ones are the same history again.
    is_only_old = first < end - len(kept) and int(inside.sum()) <= len(kept) // 2
    if not differs.any():
        return None, ticks[:0], is_only_old
    corrected = (differs & ~np.isnan(old))[:, 0]
    if reading.repeats == "sum" and old[corrected, 0].any() and not (old == given)[:, 0].any():
        raise ValueError(
            f"series {name!r} has another sum for a time that was learned, and its rows may add to "
            "the old ones or replace them. Give all the rows of that time and the one before, or "
            f"its total with {option('repeats', 'last')}."
        )
    revised = kept.copy()
    revised[ticks[inside] - end] = np.where(differs, given, old)
    return revised, ticks[inside][(differs & ~np.isnan(old)).any(axis=1)], is_only_old


def _repeats_history(history: KeptRows, values: Floats) -> bool:
    """Whether these are the series from its start, even if rounded."""
    if len(values) < history.length:
        return False
    kept = history.values[:, 0]
    given = values[history.length - len(kept) : history.length, 0]
    both = ~np.isnan(given - kept)
    spread = np.abs(kept[both] - kept[both].mean()).sum() if both.any() else -1
    return bool(np.abs(given - kept)[both].sum() <= 0.01 * spread)


def _rows_back(panel: Panel, known: dict[int, KeptRows], n_waiting: Integers) -> Integers:
    """Per series of undated rows, how far before the clock they start."""
    back, pieces = np.zeros(len(panel.names), np.int64), panel.split(panel.values) if known else []
    is_file = panel.lines is not None
    # Series that are as long as each other are judged together, as the columns of one table.
    groups: dict[tuple[int, int], list[int]] = {}
    for number, history in known.items():
        key = history.length + n_waiting[number], len(pieces[number])
        groups.setdefault(key, []).append(number)
    for (n_rows, _), numbers in groups.items():
        if (is_file or panel.is_numbered) and all(
            _repeats_history(known[n], pieces[n]) for n in numbers
        ):
            back[numbers] = n_rows
            continue
        logs = [np.r_[known[n].earlier, row_hashes(known[n].values)] for n in numbers]
        logs = [np.pad(log, (0, n_waiting[n])) for log, n in zip(logs, numbers, strict=True)]
        shortest = min(map(len, logs))
        factors = np.arange(1, 2 * len(numbers), 2, dtype=np.uint64)
        try:
            back[numbers] = rows_back(
                factors @ np.array([log[-shortest:] for log in logs]),
                factors @ np.array([row_hashes(pieces[number]) for number in numbers]),
                n_forgotten=n_rows - shortest,
                n_cells=len(numbers) * panel.values.shape[1],
                doubt="ask" if is_file else "new",
            )
        except UnsureError as error:
            place = panel.place(panel.edges[numbers[0]] + error.args[0])
            raise unsure(place, option("all_new", True)) from None
    return back
