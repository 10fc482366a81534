"""The times at which a series can have a value, counted in ticks."""

import functools
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from gpu_krls.data.offsets import offset_from, offset_record
from gpu_krls.data.times import Times
from gpu_krls.engines.interface import Integers
from gpu_krls.text import counted

DAY = pd.Timedelta("1D")
_MOST_SLACK = 4 * DAY  # Monthly dates often move to the nearest working day.
_PAGE = 256  # ticks
LONGEST_SEASON = 10_080  # a week of minutes
_MOST_STEPS = 1_000_000  # of an offset, each of which pandas works out by itself
# Each of these names a stretch of time by its last day.
_ENDS = (pd.offsets.Week, pd.offsets.LastWeekOfMonth)


class Placing(NamedTuple):
    ticks: Integers
    closed: NDArray[np.bool_]
    uneven: NDArray[np.bool_]  # It lies between this tick and the next.


@dataclass(frozen=True)
class Calendar:
    """Step s is `anchor` + s · `step`, or `anchor` + s · `offset`. Ticks count the open steps."""

    kind: Literal["integer", "period", "date"] = "integer"
    anchor: int = 0  # a whole number, a period's ordinal, or `unit`s since 1970
    step: int = 1
    offset: Any = None  # a pandas offset, for steps of uneven length, such as months
    cycle: int = 1  # steps, after which the open ones repeat
    open: tuple[tuple[int, int], ...] = ((0, 1),)  # ranges of steps within the cycle
    unit: str = "us"
    zone: str | None = None
    wall_clock: bool = True  # whether steps follow the local clock through its changes
    has_offsets: bool = False  # The times told their distance from UTC, but not their zone.
    period: str | None = None  # the frequency of pandas periods
    bins: bool = False  # A time between two steps counts for the one whose stretch holds it.
    margins: tuple[float, ...] = ()  # of a step, that summed rows leave at its start and its end
    is_loose: bool = False  # Times may fall in the day or the month next to their step's.

    def record(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {"offset": self.offset and offset_record(self.offset)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        offset = record.get("offset") and offset_from(record["offset"])
        ranges = tuple((start, stop) for start, stop in record.get("open", cls.open))
        margins = tuple(record.get("margins", ()))
        return replace(cls(**record), offset=offset, open=ranges, margins=margins)

    @property
    def flavour(self) -> str:
        if self.kind == "date":
            return "dates with a time zone" if self.zone or self.has_offsets else "dates"
        return "whole numbers" if self.kind == "integer" else f"periods of {self.period}"

    @functools.cached_property
    def season(self) -> int | None:
        """The ticks in the cycle that such data usually has: a day, a week or a year."""
        if self.kind == "integer":
            return None
        is_plain = self.kind == "date" and self.offset is None
        per_day = min(self._length(DAY) // self.step, LONGEST_SEASON) if is_plain else 0
        times = self.local(np.arange(2 * max(per_day, 288) if is_plain else 60))
        step = pd.Series(times).diff().median()
        if step < DAY:
            # The first day may be cut short, and the last.
            counts = times.normalize().value_counts()
            count = counts.max() if len(counts) > 2 else DAY / step
            return int(count) if count % 1 == 0 and 1 < count <= LONGEST_SEASON else None
        if step < 7 * DAY:
            weeks = times[7:] - times[:-7] if step == DAY else times[:0]
            per_week = pd.Series(times.to_period("W")).value_counts().mode().max()
            return int(per_week) if len(weeks) or self.cycle > 1 else None
        if step in (7 * DAY, 14 * DAY) and (times[1:] - times[:-1] == step).all():
            return 364 * DAY // step
        per_year = int(pd.Series(times.year).value_counts().median())
        return per_year if per_year > 1 and not is_plain else None

    @functools.cached_property
    def mean_step(self) -> pd.Timedelta:
        """Of dates or periods, with closed times shared out."""
        count = int(self._opened[-1]) * (1 if self.cycle > 1 else 20)
        first, last = self.local(np.array([0, count]))
        return (last - first) / count

    @functools.cached_property
    def seasons(self) -> tuple[int, ...]:
        """The season, and the longer one that goes with it: a day's week, or a week's year."""
        if (season := self.season) is None:
            return ()
        length = season * self.mean_step
        if length > 10 * DAY:
            return (season,)
        longer = round((7 if length < 5 * DAY else 365.25) * DAY / self.mean_step)
        return (season, longer) if season < longer <= LONGEST_SEASON else (season,)

    def freq(self) -> str:
        """As a user would give it, with no step closed."""
        if self.offset is not None:
            months = self._months()
            return (
                self.offset.freqstr
                if months is None
                else f"{months}M".removeprefix("1" * (months == 1))
            )
        length = pd.Timedelta(self.step, self.unit)
        if length % DAY:
            return pd.tseries.frequencies.to_offset(length).freqstr
        return {1: "D", 7: "W"}.get(length.days, f"{length.days}D")

    def _months(self) -> int | None:
        if type(self.offset) not in (pd.DateOffset, pd.offsets.MonthBegin, pd.offsets.MonthEnd):
            return None
        is_months = self.offset.kwds.keys() <= {"months", "day"}
        return self.offset.n * self.offset.kwds.get("months", 1) if is_months else None

    def describe(self) -> str:
        """Such as "1 day, 5 open in 7"."""
        if self.kind != "date":
            text = str(self.step) + (f" {self.period}" if self.period else "")
        elif self.offset is None:
            length = pd.Timedelta(self.step, self.unit)
            units = (("week", "7D"), ("day", "1D"), ("hour", "1h"), ("minute", "1min"))
            whole = [
                (length // pd.Timedelta(u), n) for n, u in units if not length % pd.Timedelta(u)
            ]
            text = counted(*whole[0]) if whole else f"{length.total_seconds():g} s"
        elif months := self._months():
            text = counted(months, "month") if months % 12 else counted(months // 12, "year")
        else:
            text = self.offset.freqstr
        return text + (f", {self._opened[-1]} open in {self.cycle}" if self.cycle > 1 else "")

    def place(self, times: Times) -> Placing:
        """Raises ValueError for times of another kind."""
        if times.flavour != self.flavour:
            raise ValueError(f"the times are {times.flavour}, but were {self.flavour}")
        counts = self.counts(times)
        steps, uneven = self._even_steps(counts) if self.offset is None else self._steps(counts)
        closed = np.zeros(len(steps), bool)
        if self.offset is not None and self._offset_length < 2 * self._length(DAY):
            closed, uneven = uneven, closed  # Such offsets are made of working days or hours.
        ticks, is_closed = self.ticks_of(steps)
        return Placing(ticks, closed | is_closed, uneven & ~is_closed)

    @property
    def always_open(self) -> Self:
        """Its ticks are this one's steps."""
        return replace(self, cycle=1, open=((0, 1),))

    def ticks_of(self, steps: Integers) -> tuple[Integers, NDArray[np.bool_]]:
        """Also whether each is closed."""
        if self.cycle == 1:
            return steps, np.zeros(len(steps), bool)
        starts, stops = np.transpose(self.open)
        cycles, slots = np.divmod(steps, self.cycle)
        run = np.searchsorted(starts, slots, "right") - 1
        within = np.minimum(slots, stops[run] - 1) - starts[run]
        ticks = cycles * self._opened[-1] + np.where(run < 0, -1, self._opened[run] + within)
        return ticks, (run < 0) | (slots >= stops[run])

    def steps_of(self, ticks: Integers) -> Integers:
        if self.cycle == 1:
            return ticks
        cycles, ranks = np.divmod(ticks, self._opened[-1])
        run = np.searchsorted(self._opened, ranks, "right") - 1
        return cycles * self.cycle + np.array(self.open)[run, 0] + ranks - self._opened[run]

    def spills(self, times: Times, ticks: Integers) -> NDArray[np.bool_]:
        """Whether a time lies in another day than its daily step, or month than its monthly one."""
        is_daily = self.offset is None and self.step == self._length(DAY)
        if self.kind != "date" or self.bins or not (is_daily or self._months()):
            return np.zeros(len(ticks), bool)
        given, placed = self.counts(times), self.counts_at(ticks)
        if np.array_equal(given, placed):
            return np.zeros(len(ticks), bool)
        own, unit = f"M8[{self.unit}]", "M8[D]" if is_daily else "M8[M]"
        return given.view(own).astype(unit) != placed.view(own).astype(unit)

    def times(self, ticks: ArrayLike) -> pd.Index:
        if self.kind == "period":
            return pd.PeriodIndex.from_ordinals(self.counts_at(ticks), freq=self.period)
        if self.kind == "integer":
            return pd.Index(self.counts_at(ticks))
        index = self._dates(self.counts_at(ticks))
        if self.zone is None:
            return index
        if not self.wall_clock:
            return index.tz_localize("UTC").tz_convert(self.zone)
        return index.tz_localize(self.zone, np.ones(len(index), bool), nonexistent="shift_forward")

    def are_ticks(self, index: pd.Index, first: int) -> bool:
        """Whether these are the very times of the ticks from `first` on. False if in any doubt."""
        if type(index) not in (pd.DatetimeIndex, pd.PeriodIndex):
            return False
        page, place = divmod(first, _PAGE)
        dtype, known = index.dtype, self._page.get("last")
        if known is None or known[0] != page or not (known[1] is dtype or known[1] == dtype):
            known = self._page["last"] = page, dtype, self._sure_counts(page * _PAGE, index)
        return index.asi8.tolist() == known[2][place : place + len(index)]

    @functools.cached_property
    def _page(self) -> dict[str, Any]:
        return {}

    def _sure_counts(self, first: int, like: pd.Index) -> list[int]:
        """Of a page of ticks and a few more, as such an index holds them. Empty if in doubt."""
        ticks = np.arange(first, first + _PAGE + _PAGE // 8)
        try:
            times = self.times(ticks)
            times = times.as_unit(like.unit) if self.kind == "date" else times
            placed = self.place(Times(times))
        except (ValueError, OverflowError, AttributeError):
            return []
        is_sure = np.array_equal(placed.ticks, ticks) and not (placed.closed | placed.uneven).any()
        return (
            times.asi8.tolist() if is_sure and times.dtype == like.dtype and not self.bins else []
        )

    def counts(self, times: Times) -> Integers:
        """The times in the terms of `anchor`."""
        if self.kind != "date":
            return times.counts
        if not self.wall_clock or self.zone:
            zone = self.zone if self.wall_clock else "UTC"
            times = Times(times.index if times.index.tz is None else times.index.tz_convert(zone))
        return times.local().as_unit(self.unit).asi8

    def _dates(self, counts: Integers) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(counts.view(f"M8[{self.unit}]"))

    def _length(self, duration: pd.Timedelta) -> int:
        return duration // pd.Timedelta(1, self.unit)

    def local(self, ticks: Integers) -> pd.DatetimeIndex:
        """What the clock shows at these ticks, for dates or periods."""
        times = self.times(ticks)
        return times.to_timestamp() if self.kind == "period" else times.tz_localize(None)

    @functools.cached_property
    def _opened(self) -> Integers:
        """How many steps of the cycle are open before each range, and in all."""
        return np.cumsum([0, *(stop - start for start, stop in self.open)])

    def counts_at(self, ticks: ArrayLike) -> Integers:
        steps = self.steps_of(np.asarray(ticks, np.int64))
        if self.offset is None or not len(steps):
            return self.anchor + self.step * steps
        return self._grid(int(steps.min()), int(steps.max()) + 1)[steps - steps.min()]

    def _grid(self, start: int, stop: int) -> Integers:
        """The offset's steps in this range."""
        if stop - start > _MOST_STEPS:
            raise ValueError(f"the times span over {_MOST_STEPS:,} steps: is one mistyped?")
        anchor = self._dates(np.array([self.anchor]))[0].as_unit("us")
        if (
            type(self.offset) is pd.DateOffset
        ):  # Repeated, it would stay on the 28th after February.
            grid = pd.DatetimeIndex([anchor + step * self.offset for step in range(start, stop)])
        else:
            first = anchor + start * self.offset if start else anchor
            grid = pd.date_range(first, periods=stop - start, freq=self.offset, unit="us")
        return grid.as_unit(self.unit).asi8

    @functools.cached_property
    def _offset_length(self) -> float:
        return float(np.diff(self._grid(0, 25)).mean())

    def _even_steps(self, counts: Integers) -> tuple[Integers, NDArray[np.bool_]]:
        if self.step == 1:
            return counts - self.anchor, np.zeros(len(counts), bool)
        # Jitter is small beside the step. Whole numbers have none, unless the step is long.
        slack = self.step // 4 if self.kind == "date" or self.step >= 20 else 0
        if self.kind == "date":
            slack = min(slack, self._length(_MOST_SLACK))
        remainders = counts - (self.anchor - (0 if self.bins else slack))
        steps = remainders // self.step  # NumPy vectorizes this, but not divmod.
        remainders -= steps * self.step
        return steps, (remainders > 2 * slack) & (not self.bins)

    def _steps(self, counts: Integers) -> tuple[Integers, NDArray[np.bool_]]:
        low, high = (
            (end - self.anchor) / self._offset_length for end in (counts.min(), counts.max())
        )
        margin = 2
        while True:
            start = int(low) - margin
            grid = self._grid(start, int(high) + margin + 1)
            if grid[0] < counts.min() and counts.max() < grid[-1]:
                break
            margin *= 4
        before = np.searchsorted(grid, counts, "right") - 1
        if self.bins and self._offset_length > 2 * self._length(DAY):
            is_end = isinstance(self.offset, _ENDS) or type(self.offset).__name__.endswith("End")
            steps = np.searchsorted(grid + self._length(DAY), counts, "right") if is_end else before
            return start + steps, np.zeros(len(counts), bool)
        distances = np.array([counts - grid[before], grid[before + 1] - counts])
        slack = min(np.diff(grid).min() // 4, self._length(_MOST_SLACK))
        uneven = distances.min(axis=0) > slack
        return start + before + distances.argmin(axis=0) * ~uneven, uneven
