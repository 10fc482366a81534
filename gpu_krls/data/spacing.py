"""Find the calendar that some times lie on."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta, timezone
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas import offsets

from gpu_krls.data.calendar import DAY, Calendar
from gpu_krls.data.closed_times import with_closed_times, with_open_steps
from gpu_krls.data.offsets import as_offset
from gpu_krls.data.times import Times
from gpu_krls.engines.interface import Integers
from gpu_krls.text import option

_ROUND_STEPS = pd.to_timedelta(
    [f"{n}ms" for n in (1, 2, 5, 10, 20, 25, 40, 50, 100, 200, 250, 500)]
    + [f"{n}{unit}" for unit in ("s", "min") for n in (1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30)]
    + [f"{n}h" for n in (1, 2, 3, 4, 6, 8, 12)]
    + [f"{n}D" for n in (1, 2, 3, 7, 14)]
)
_MONTH = 30.44 * DAY
_DISTANCES_TO_SEE = 200_000
_INITIAL_HASH_TABLE_SIZE = 4096


class EncodedTimes(NamedTuple):
    """Row i has the time `distinct[codes[i]]`. Series share most of their times."""

    codes: Integers
    distinct: Times  # in order of first appearance

    @classmethod
    def from_times(cls, times: Times) -> Self:
        # By default pandas sizes its hash table for all rows.
        codes, unique_counts = pd.factorize(times.counts, size_hint=_INITIAL_HASH_TABLE_SIZE)
        latest_codes = np.maximum.accumulate(codes, dtype=np.min_scalar_type(len(unique_counts)))
        unique_codes = np.arange(len(unique_counts), dtype=latest_codes.dtype)
        return cls(codes, times.take(np.searchsorted(latest_codes, unique_codes)))


def _commonest(values: NDArray) -> int:
    unique, counts = np.unique(values, return_counts=True)
    return int(unique[counts.argmax()])


def _distances(counts: Integers, codes: Integers, same_series: NDArray[np.bool_]) -> Integers:
    """Return a sorted sample of the positive steps of `counts[codes]` within each series."""
    ranks = np.unique(counts, return_inverse=True)[1].astype(np.min_scalar_type(len(counts)))
    row_ranks = ranks.take(codes)
    rows = np.flatnonzero(same_series & (row_ranks[1:] > row_ranks[:-1]))
    rows = rows[:: len(rows) // _DISTANCES_TO_SEE | 1]
    distances = counts[codes[1:][rows]]
    distances -= counts[codes[rows]]
    distances.sort()
    return distances


def _usual_distance(distances: Integers) -> tuple[int, bool]:
    """The shortest that is common, and whether it is exact. Longer ones are gaps."""
    if not len(distances):
        return 1, True
    values = distances[np.concatenate([[True], distances[1:] > distances[:-1]])]
    low, high = (np.searchsorted(distances, values * share) for share in (0.87, 1.15))
    shortest = values[np.argmax(high - low > (high - low).max() / 4)]
    near = distances[(distances >= shortest) & (distances <= 1.45 * shortest)]
    if (near == (exact := _commonest(near))).mean() > 0.9:
        return exact, True
    # Jitter cancels in the mean of the distances that are one step.
    middle = np.median(near)
    return round(distances[abs(distances - middle) < middle / 2].mean()), False


def _even(base: Calendar, counts: Integers, step: int) -> Calendar:
    """Anchored where most times lie within a step, or with jitter on a round time near that."""
    phases = counts % step
    phase = _commonest(phases)
    if (phases == phase).mean() < 0.6:
        turn = np.angle(np.exp(2j * np.pi * phases / step).mean()) / (2 * np.pi)
        phase = round(turn * step)
        spread = np.abs((phases - phase + step // 2) % step - step // 2)
        grains = [
            step,
            *(_ROUND_STEPS[::-1] // pd.Timedelta(1, base.unit) if base.kind == "date" else []),
        ]
        near = (round(phase / g) * g for g in grains if 0 < g <= step)
        reach = min(3 * spread.mean(), step / 8)
        phase = next((value for value in near if abs(value - phase) <= reach), phase)
    first = int(counts.min())
    return replace(base, anchor=first - (first - phase + step // 2) % step + step // 2, step=step)


def _on_offset(base: Calendar, local: pd.DatetimeIndex, offset: pd.DateOffset) -> Calendar:
    first = local.min()
    if not isinstance(offset, offsets.BusinessHour):
        clock = pd.Timedelta(_commonest((local - local.normalize()).asi8), local.unit)
        first = first.normalize() + (pd.Timedelta(0) if base.bins else clock)
    if type(offset) is pd.DateOffset:
        anchor = first + 0 * offset if "day" in offset.kwds else first
    else:
        # With several months to a step, the nearer of the two is the first time's own.
        anchor = min(
            offset.rollback(first), offset.rollforward(first), key=lambda t: abs(t - first)
        )
    return replace(
        base, anchor=int(pd.DatetimeIndex([anchor]).as_unit(base.unit).asi8[0]), offset=offset
    )


def _monthly_offsets(local: pd.DatetimeIndex, months: int) -> Iterator[pd.DateOffset]:
    yield from (offsets.MonthBegin(months), offsets.MonthEnd(months))
    yield pd.DateOffset(months=months, day=_commonest(local.day))
    yield from (offsets.BMonthEnd(months), offsets.BMonthBegin(months))
    if len(set(local.day_of_week)) == 1:
        weekday, week = int(local[0].day_of_week), _commonest((local.day - 1) // 7)
        yield offsets.WeekOfMonth(months, week=min(week, 3), weekday=weekday)
        yield offsets.LastWeekOfMonth(months, weekday=weekday)


def _date_candidates(base: Calendar, counts: Integers, distances: Integers) -> Iterator[Calendar]:
    """The likeliest first."""
    local, unit = pd.DatetimeIndex(counts.view(f"M8[{base.unit}]")), pd.Timedelta(1, base.unit)
    step, is_exact = _usual_distance(distances)
    length = step * unit
    if length >= 26 * DAY:
        # Two or three months are as long as each other by chance.
        if is_exact and not length % (7 * DAY) and len(set(local.day)) > 2:
            yield _even(base, counts, step)
        for offset in _monthly_offsets(local, max(1, round(length / _MONTH))):
            yield _on_offset(base, local, offset)
    elif 13 * DAY <= length <= 17 * DAY and not (distances % (14 * DAY // unit) == 0).all():
        for day in 15, 16:
            yield _on_offset(base, local, offsets.SemiMonthBegin(day_of_month=day))
        yield _on_offset(base, local, offsets.SemiMonthEnd())
    nearest = _ROUND_STEPS[abs(_ROUND_STEPS - length).argmin()]
    is_round = not is_exact and abs(nearest / length - 1) < 0.1 and nearest >= unit
    yield _even(base, counts, nearest // unit if is_round else step)
    if abs(length / DAY - 1) < 0.3 and not local.normalize().has_duplicates:
        yield replace(_even(base, local.normalize().asi8, DAY // unit), bins=True)
    # Mondays, Wednesdays and Fridays are days, of which four are closed.
    if (finer := int(np.gcd.reduce(distances))) < step <= 12 * finer and not DAY % (finer * unit):
        yield _even(base, counts, finer)


def _given(base: Calendar, counts: Integers, offset: pd.DateOffset) -> Calendar:
    """Where the times are not on its steps, each counts for the step whose stretch holds it."""
    local, unit = pd.DatetimeIndex(counts.view(f"M8[{base.unit}]")), pd.Timedelta(1, base.unit)
    is_workdays = isinstance(offset, offsets.BusinessDay) and offset.n == 1
    is_workdays = is_workdays and not offset.kwds.get("holidays")
    length = DAY * offset.n if is_workdays or isinstance(offset, offsets.Day) else None
    if isinstance(offset, offsets.Tick) or length:
        step = (length or pd.Timedelta(offset)) // unit
        if step < 1:
            raise ValueError(f"the frequency {offset.freqstr} is finer than the times")
        monday = local.min().normalize() - local.min().day_of_week * DAY
        start = monday if step * unit >= 7 * DAY else local.min().normalize()
        binned = replace(
            base, anchor=(start - pd.Timestamp(0).as_unit(base.unit)) // unit, step=step, bins=True
        )
        choices = [_even(base, counts, step), binned]
    elif type(offset) is pd.DateOffset and offset.kwds.keys() == {"months"}:
        months = offset.n * offset.kwds["months"]
        choices = [_on_offset(base, local, one) for one in _monthly_offsets(local, months)]
        year = local.min().normalize().replace(month=1, day=1)
        choices.append(
            _on_offset(
                replace(base, bins=True), pd.DatetimeIndex([year]), offsets.MonthBegin(months)
            )
        )
    else:
        choices = [_on_offset(replace(base, bins=bins), local, offset) for bins in (False, True)]
    # The calendars are tried on the bare counts, which are already on their clock.
    bare: dict[str, Any] = {"zone": None, "has_offsets": False, "wall_clock": True}
    misses = [_misses(replace(choice, **bare), Times(local)) for choice in choices[:-1]]
    calendar = choices[int(np.argmin(misses)) if min(misses) < np.inf else -1]
    if not is_workdays:
        return calendar
    week = pd.date_range(pd.Timestamp(calendar.anchor, unit=base.unit).normalize(), periods=7)
    return with_open_steps(calendar, np.array([offset.is_on_offset(day) for day in week]))


def _misses(calendar: Calendar, times: Times) -> float:
    """How many times are not exactly on a step. Infinite if the steps do not suit them."""
    ticks, _, uneven = calendar.place(times)
    missed = calendar.counts_at(ticks) != calendar.counts(times)
    is_shared = len(np.unique(ticks)) < 0.9 * len(ticks) and missed.mean() > 0.5
    return np.inf if uneven.any() or is_shared else missed.sum()


def _bases(times: Times) -> list[Calendar]:
    """Calendars that still lack their steps: on the local clock, and if there is a zone on UTC."""
    index = times.index
    base = Calendar("date", unit=index.unit)
    if index.tz is None:
        return [base]
    if times.offsets is not None and times.offsets.any():
        ahead = timezone(timedelta(seconds=int(times.offsets[index.argmax()])))
        return [replace(base, has_offsets=True), replace(base, zone=str(ahead), wall_clock=False)]
    zone = getattr(index.tz, "_filename", None)  # dateutil's zones know only their file.
    base = replace(base, zone=f"dateutil/{zone}" if zone else str(index.tz))
    return [base, replace(base, wall_clock=False)]


def find_calendar(
    times: EncodedTimes, series: Integers, has_value: NDArray[np.bool_], freq: Any = None
) -> Calendar:
    """For times sorted by series and then by time."""
    same = series[1:] == series[:-1]
    codes, distinct = times
    index = distinct.index
    if not isinstance(index, pd.DatetimeIndex):
        is_period = isinstance(index, pd.PeriodIndex)
        base = Calendar("period", period=index.freqstr) if is_period else Calendar()
        if freq is not None and not is_period and not str(freq).isdecimal():
            raise ValueError(f"the times are whole numbers, so {option('freq')} must be one too")
        step = (
            int(freq)
            if str(freq).isdecimal()
            else _usual_distance(_distances(distinct.counts, codes, same))[0]
        )
        return _even(base, distinct.counts, max(step, 1))

    valued = np.zeros(len(distinct), bool)
    valued[codes if has_value.all() else codes[has_value]] = True
    found = []
    for base in _bases(distinct):
        counts = base.counts(distinct)
        distances = _distances(counts, codes, same)
        if freq is not None:
            candidates = iter([_given(base, counts, as_offset(freq))])
        elif len(distances):
            candidates = _date_candidates(base, counts, distances)
        else:
            raise ValueError(f"one date does not show the spacing: give more, or {option('freq')}")
        found.append(_best(candidates, distinct, valued, may_close=freq is None))
    return _on_which_clock(found)


def _best(
    candidates: Iterator[Calendar], distinct: Times, has_value: NDArray[np.bool_], may_close: bool
) -> tuple[float, Calendar]:
    """The share of the times that it leaves between steps, and the calendar."""
    tried: list[tuple[float, int, Calendar]] = []
    for candidate in candidates:
        steps, _, uneven = candidate.place(distinct)
        calendar = (
            with_closed_times(candidate, steps[has_value & ~uneven]) if may_close else candidate
        )
        ticks, closed, uneven = calendar.place(distinct)
        if tried and calendar.offset is None and calendar.step < tried[-1][2].step:
            # A finer step that merely leaves room for a stray time is not the data's own.
            filled = np.unique(ticks[~closed])
            if len(filled) < 0.8 * (np.ptp(filled) + 1) or tried[-1][0] < 0.05:
                continue
        misses = int((calendar.counts_at(ticks) != calendar.counts(distinct)).sum())
        tried.append((uneven.mean(), misses, calendar))
        if not uneven.any() and (not misses or calendar.offset is None):
            break
    share, _, calendar = min(tried, key=lambda one: one[:2])
    return share, calendar


def _on_which_clock(found: list[tuple[float, Calendar]]) -> Calendar:
    """Days and opening hours follow the local clock through its changes. Other hours do not."""
    (local_share, local), (utc_share, utc) = found[0], found[-1]
    if local_share != utc_share:
        return local if local_share < utc_share else utc
    is_short = local.offset is None and pd.Timedelta(local.step, local.unit) <= pd.Timedelta("1h")
    return utc if is_short and local.cycle == 1 else local
