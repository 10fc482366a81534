"""From series as they were given to a panel: sorted, on a calendar, one row to a step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpu_krls.data import repeats, totals
from gpu_krls.data.calendar import DAY, Calendar, Placing
from gpu_krls.data.columns import columns_that_tell_apart
from gpu_krls.data.observations import Observations, observe
from gpu_krls.data.panel import Panel
from gpu_krls.data.schema import Reading, Schema
from gpu_krls.data.spacing import EncodedTimes, find_calendar
from gpu_krls.data.times import Times, describe
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.text import counted, option, quoted_list, warn

# A wrong digit moves a date by a month or by a year.
_MONTH, _YEAR = 27 * DAY, 330 * DAY
_FAR_STEPS, _FAR_COUNT = 14, 50
_CONFIRMING_TIMES = 5


def _sorted_rows(series: Integers, times: Times | None) -> Integers | slice:
    """Rows of the same time stay in their order, or the reverse if the newest come first.

    Rows that are already sorted give a slice, so that indexing with it copies nothing.
    """
    if times is None:
        return np.argsort(series, kind="stable")
    counts = times.counts
    falls = counts[1:] < counts[:-1]
    if ((series[1:] > series[:-1]) | ((series[1:] == series[:-1]) & ~falls)).all():
        return slice(None)
    rows = np.arange(len(series))
    rows = rows[::-1] if falls.sum() > 2 * np.count_nonzero(counts[1:] > counts[:-1]) else rows
    ranks, distinct = pd.factorize(counts, sort=True)
    return rows[np.argsort((series * len(distinct) + ranks)[rows], kind="stable")]


def _place(found: Observations, row: int) -> str:
    table = found.table
    return "" if table is None else f"{table.source}, {table.row_name(row)}: "


def _own_freq(found: Observations) -> Any:
    if found.freq is None or not isinstance(found.times and found.times.index, pd.DatetimeIndex):
        return None
    return found.freq if found.freq.n > 0 else -found.freq


def _uneven(
    found: Observations, calendar: Calendar, row: int, tick: int, count: int, is_fixed: bool
) -> ValueError:
    assert found.times is not None
    before, after = describe(calendar.times([tick, tick + 1]))
    freq = calendar.freq() if calendar.kind == "date" else calendar.step
    advice = (
        "Mend it: the model's step is fixed."
        if is_fixed
        else f"Mend it, or name a step, as in {option('freq', freq)}: each time then counts for "
        "the step that holds it."
    )
    return ValueError(
        f"{_place(found, row)}the times are not evenly spaced: {found.times.text(row)} is out of "
        f"step with {before} and {after} ({count:,} such in all). {advice}"
    )


def _repeated(
    found: Observations, rows: Integers, starts: Integers, clashes: Integers, which: str
) -> ValueError:
    assert found.times is not None
    row, table, schema = rows[starts[clashes[0]] + 1], found.table, found.schema
    where = "" if found.series is None else f" in series {found.names[found.series[row]]!r}"
    ids: list[str] = []
    if table is not None and not schema.across:
        taken = (
            table.positions(schema.targets + schema.time + schema.id)
            if found.n_targets == 1
            else table.positions(schema.time)
        )
        keys = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
        ids = columns_that_tell_apart(table, taken, rows, keys)
    if ids:
        ids = schema.id + ids
        advice = f"If these are several series, add {option('id_col', ids if ids[1:] else ids[0])}."
    else:
        advice = f"Mend that, or combine them: {option('repeats', 'sum')}, mean or last."
    return ValueError(
        f"{_place(found, row)}the time {found.times.text(row)} is repeated{where} with {which} "
        f"value ({len(clashes):,} such in all). {advice}"
    )


def _merged(
    found: Observations,
    calendar: Calendar,
    rows: Integers,
    ticks: Integers,
    starts: Integers,
    way: str | None,
) -> Floats:
    values, n_extra = found.values[rows], len(rows) - len(starts)
    if way is None and len(clashes := np.flatnonzero(repeats.disagree(values, starts))):
        sizes = np.diff(starts, append=len(rows))[clashes]
        if not repeats.are_clock_changes(calendar, ticks[starts[clashes]], sizes):
            raise _repeated(found, rows, starts, clashes, "another")
        first = describe(calendar.times(ticks[starts[clashes[:1]]]))[0]
        warn(f"The clocks went back at {first}. The hour that comes twice is averaged.")
        way = "mean"
    elif way is None:
        if repeats.may_be_sales(
            values, starts, 0 * rows if found.series is None else found.series[rows]
        ):
            repeated = np.flatnonzero(np.diff(starts, append=len(rows)) > 1)
            raise _repeated(found, rows, starts, repeated, "the same")
        warn(f"Rows that repeat an earlier one count once ({n_extra:,} in all).")
    return repeats.merged(values, starts, way or "last", found.n_targets)


def _strays(
    found: Observations,
    series: Integers,
    rows: Integers,
    reading: Reading,
    calendar: Calendar,
    is_fixed: bool,
) -> Floats | None:
    """Of these rows at closed times, those that may yet open them, as a panel keeps them."""
    assert found.times is not None
    if not len(rows):
        return None
    steps, *faults = calendar.always_open.place(found.times.take(rows))
    is_kept = ~np.logical_or(*faults) & (reading.freq is None)
    if not (is_fixed and is_kept.all()):  # Otherwise the model knows whether they open.
        warn_of_closed(calendar, [*map(found.times.text, rows[:3])], len(rows))
    keys, rows = np.c_[series[rows], steps][is_kept], rows[is_kept]
    if not len(starts := np.unique(keys, return_index=True, axis=0)[1]):
        return None
    values = repeats.merged(found.values[rows], starts, reading.repeats or "last", found.n_targets)
    if found.n_targets == 1:
        return np.c_[keys[starts], values]
    rows, columns = np.nonzero(~np.isnan(values))
    return np.c_[columns, keys[starts[rows], 1], values[rows, columns]]


def warn_of_closed(calendar: Calendar, times: Sequence[str], count: int) -> None:
    warn(
        f"Rows at closed times are left out: {quoted_list(times[:3])} ({count:,} in all). If such "
        f"times are open, make the model with {option('freq', calendar.freq())}."
    )


def _fit_calendar(
    times: Times, series: Integers, has_value: NDArray[np.bool_], freq: Any
) -> tuple[Calendar, Placing]:
    """Find the calendar of sorted rows, and place the rows on it."""
    encoded = EncodedTimes.from_times(times)
    calendar = find_calendar(encoded, series, has_value, freq)
    # With UTC offsets, rows at the same instant may have different local times.
    codes, distinct = encoded if times.offsets is None else (np.arange(len(times)), times)
    placing = calendar.place(distinct)
    is_loose = (calendar.spills(distinct, placing.ticks) & ~placing.closed).any()
    placing = Placing._make(field.take(codes) for field in placing)
    return replace(calendar, is_loose=bool(is_loose)), placing


def _on_calendar(
    found: Observations,
    series: Integers,
    row_order: Integers | slice,
    reading: Reading,
    calendar: Calendar | None,
) -> tuple[Calendar, Integers, Integers, Floats, Floats | None]:
    """The calendar, the rows that remain with their ticks and values, and the strays.

    A new calendar also notes how closely these times keep to it.
    """
    assert found.times is not None
    times = found.times.take(row_order)
    is_fixed = calendar is not None
    has_value = np.logical_or.reduce(np.isfinite(found.values[:, : found.n_targets]), axis=1)
    has_value = has_value[row_order]
    if calendar is None:
        freq = _own_freq(found) if reading.freq is None else reading.freq
        calendar, (ticks, closed, uneven) = _fit_calendar(times, series[row_order], has_value, freq)
    else:
        ticks, closed, uneven = calendar.place(times)
        if not calendar.is_loose:
            spilled = calendar.spills(times, ticks) & ~closed
            is_early = calendar.counts(times) < calendar.counts_at(ticks)
            ticks = ticks - (spilled & ~uneven & is_early)
            uneven = uneven | spilled
    rows = np.arange(len(series))[row_order]
    if (uneven := uneven & has_value).any():
        first = int(uneven.argmax())
        raise _uneven(found, calendar, rows[first], ticks[first], int(uneven.sum()), is_fixed)
    strays = _strays(found, series, rows[closed & has_value], reading, calendar, is_fixed)
    if closed.any():
        rows, ticks = rows[~closed], ticks[~closed]
    cut_off: list[int] = []
    if reading.repeats == "sum" and calendar.bins and len(rows):
        counts = calendar.counts(found.times.take(rows))
        cut_off, margins = totals.cut_off_steps(calendar, counts, ticks, list(calendar.margins))
        calendar = replace(calendar, margins=tuple(margins))
    if calendar.wall_clock and times.flavour == "dates with a time zone":
        # Within the hour that comes twice, the local clock runs back.
        order = np.lexsort((ticks, series[rows]))
        rows, ticks = rows[order], ticks[order]
    is_first = np.ones(len(rows), bool)
    is_first[1:] = ticks[1:] != ticks[:-1]
    repeated = np.flatnonzero(~is_first)
    is_first[repeated] = series[rows[repeated]] != series[rows[repeated - 1]]
    if is_first.all():
        values = found.values.take(rows, axis=0)
    else:
        starts = np.flatnonzero(is_first)
        values = _merged(found, calendar, rows, ticks, starts, reading.repeats)
        rows, ticks = rows[starts], ticks[starts]
    if cut_off:
        values[np.isin(ticks, cut_off)] = np.nan
    return calendar, rows, ticks, values, strays


def read_panel(
    y: Any,
    X: Any = None,
    reading: Reading = Reading(),
    schema: Schema | None = None,
    calendar: Calendar | None = None,
) -> Panel:
    """Raises ValueError for anything that is not one or more series of numbers and gaps.

    More of a model's data is read with the model's schema and calendar. A panel stays as it is.
    """
    if isinstance(y, Panel):
        return y
    found = observe(y, X, reading, schema)
    n_rows, is_new = len(found.values), calendar is None
    series = np.zeros(n_rows, np.int64) if found.series is None else found.series
    rows = _sorted_rows(series, found.times)
    ticks = strays = None
    if found.times is None:
        calendar = calendar or Calendar()
        values = found.values[rows]
    else:
        calendar, rows, ticks, values, strays = _on_calendar(found, series, rows, reading, calendar)
    table = found.table
    lines = table.lines[rows] if table is not None and table.is_file else None
    series = series[rows]
    if (count := found.n_targets) > 1:
        series, values = np.repeat(np.arange(count), len(values)), values.T.reshape(-1, 1)
        ticks, lines = (None if part is None else np.tile(part, count) for part in (ticks, lines))
    panel = Panel(
        found.layout,
        found.names,
        series,
        ticks,
        values,
        calendar,
        found.schema,
        n_rows=len(np.unique(lines)) if found.schema.across and lines is not None else n_rows,
        n_incomplete=int(np.isnan(found.values).any(axis=1).sum()),
        source="y" if table is None else table.source,
        lines=lines,
        is_numbered=found.is_numbered,
        strays=strays,
    )
    if is_new:
        panel.refuse_codes(lambda _: None)
        refuse_far_dates(panel, None, reading.max_gap)
        if reading.absent is None and ticks is not None:
            totals.refuse_absent_steps(panel, reading.repeats == "sum")
    return totals.with_zeros(panel) if is_new and reading.absent == "zero" else panel


def refuse_far_dates(panel: Panel, latest: int | None, max_gap: int | None) -> None:
    """A mistyped date would move the forecast there. `latest` is the last tick that was learned."""
    if panel.ticks is None:
        return
    is_observed = ~np.isnan(panel.values[:, 0])
    ticks = np.sort(pd.unique(panel.ticks if is_observed.all() else panel.ticks[is_observed]))
    if latest is not None:
        ticks = np.r_[latest, ticks[ticks > latest]]
    elif len(ticks) < 2 * _CONFIRMING_TIMES:
        return
    gaps, calendar = np.diff(ticks) - 1, panel.calendar
    for place in np.flatnonzero(gaps > (1 if max_gap is None else max_gap)).tolist():
        gap, is_confirmed = int(gaps[place]), len(ticks) - place > _CONFIRMING_TIMES
        if max_gap is None and is_confirmed and latest is None:
            continue
        before, after = times = calendar.times(ticks[place : place + 2])
        if calendar.kind == "integer":
            is_far = gap > _FAR_COUNT and not is_confirmed
        else:
            jump = (
                after.start_time - before.start_time
                if calendar.kind == "period"
                else after - before
            )
            is_far = jump >= _YEAR or (jump >= _MONTH and gap > _FAR_STEPS and not is_confirmed)
        # Data that has always had such gaps may have one more.
        is_far = is_far and gap > 2 * gaps[:place].max(initial=0)
        if is_far or max_gap is not None:
            row = int(np.argmax(panel.ticks == ticks[place + 1]))
            raise ValueError(
                f"{panel.place(row)}: {describe(times)[1]} lies far ahead, {counted(gap, 'step')} "
                f"after {describe(times)[0]}. Mend it or, if it is right, add "
                f"{option('max_gap', gap)}."
            )
