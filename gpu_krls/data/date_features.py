"""Dates among a regression's features. Each cell is read alone, in the format of the fit."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpu_krls.data import days
from gpu_krls.data.cells import is_missing
from gpu_krls.data.dates import is_spreadsheet_date, parse_stamps, read_times
from gpu_krls.data.numbers import numbers_if_any
from gpu_krls.data.table import Table
from gpu_krls.engines.interface import Integers
from gpu_krls.text import option

# A format is chosen by its spacing if another's is this many times as uneven, plus the margin.
_UNEVENNESS_RATIO = 10
_UNEVENNESS_MARGIN = 5
_DECADE = pd.Timedelta(days=3653)
_DAY_FIRST = "%d %m "
_MONTH_FIRST = "%m %d "


class AmbiguousDateError(ValueError):
    """A cell spells two dates, and nothing shows which is meant."""


class DateFormat(NamedTuple):
    spelling: str | None = None  # None for ISO dates, and for a column that was not text
    first_year: int | None = None  # of the hundred in which years of two digits lie


def infer_date_format(
    table: Table, position: int, missing: Sequence[str], spelling: str | None
) -> DateFormat:
    """`spelling` is the user's, if any. Raises ValueError unless every cell is a date."""
    if spelling is None and table.kind(position) == "text":
        present = table.take(_find_present(table, position, missing))
        infer_days = partial(_infer_days, present, position)
        spelling = parse_stamps(present, position, None, infer_days).date_format
    dates, is_invalid = read_dates(table, position, missing, DateFormat(spelling))
    if is_invalid.any():
        raise create_date_error(table, int(is_invalid.argmax()), position)
    years = pd.DatetimeIndex(dates).dropna().year
    return DateFormat(spelling, int(years.min() + years.max() - 98) // 2 if len(years) else None)


def read_dates(
    table: Table, position: int, missing: Sequence[str], date_format: DateFormat
) -> tuple[np.ndarray, NDArray[np.bool_]]:
    """Return the dates, in UTC if they have an offset, and whether each cell is no date."""
    dates = np.full(len(table), np.datetime64("NaT", "us"))
    is_present = _find_present(table, position, missing)
    if not is_present.any():
        return dates, is_present
    present = table.take(is_present)
    if table.kind(position) == "times":
        index = present.columns[position]
    elif _holds_serial_dates(present, position):
        index = read_times(present, [position]).index
    else:
        parse_days = partial(_parse_days, present, position, date_format)
        index = parse_stamps(present, position, date_format.spelling, parse_days).index
    index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    dates[is_present] = index if index.tz is None else index.tz_convert(None)
    return dates, is_present & np.isnat(dates)


def create_date_error(table: Table, row: int, position: int) -> ValueError:
    cell = table.text(position)[row].as_py()
    remedy = "Correct it, or convert the column with pandas.to_datetime."
    if table.is_file:
        remedy = f"Correct it, or give its format, as in {option('date_format', '%d.%m.%Y')}."
    return ValueError(
        f"{table.place(row, position)}: {cell[:40]!r} is not a date like the others. {remedy}"
    )


def _find_present(table: Table, position: int, missing: Sequence[str]) -> NDArray[np.bool_]:
    if table.kind(position) == "times":
        return ~table.columns[position].isna()
    codes, cells = table.distinct(position)
    return ~np.array([is_missing(cell) or cell in missing for cell in cells], bool)[codes]


def _holds_serial_dates(table: Table, position: int) -> bool:
    values = numbers_if_any(table, position)
    return values is not None and is_spreadsheet_date(table.names[position], values)


def _describe_remedy(table: Table, spellings: Sequence[str]) -> str:
    formats = [spelling.replace(" ", "/") for spelling in spellings]
    if table.is_file:
        return f"Give {' or '.join(option('date_format', one) for one in formats)}."
    choices = " or ".join(f"format={one!r}" for one in formats)
    return f"Convert the column with pandas.to_datetime, with {choices}."


def _check_agreement(
    table: Table, position: int, cells: list[str], codes: Integers, readings: dict[str, pd.Index]
) -> None:
    """Raise AmbiguousDateError if two formats read a cell as different days."""
    by_format = pd.DataFrame(readings)
    is_ambiguous = (by_format.max(axis=1) > by_format.min(axis=1)).to_numpy()[codes]
    if is_ambiguous.any():
        row = int(is_ambiguous.argmax())
        choices = by_format.iloc[codes[row]].dropna().drop_duplicates()
        raise AmbiguousDateError(
            f"{table.place(row, position)}: {cells[codes[row]]!r} may be "
            f"{' or '.join(str(day.date()) for day in choices)}. "
            f"{_describe_remedy(table, choices.index)}"
        )


def _is_more_even(first: pd.DatetimeIndex, second: pd.DatetimeIndex) -> bool:
    """As the first days of months are, beside the first twelve days of each January."""
    limit = _UNEVENNESS_RATIO * days.measure_unevenness(first) + _UNEVENNESS_MARGIN
    return days.measure_unevenness(second) >= limit


def _is_more_plausible(first: pd.DatetimeIndex, second: pd.DatetimeIndex) -> bool:
    """Days of the month that are read as years of two digits spread over decades."""
    first_span, second_span = (dates.max() - dates.min() for dates in (first, second))
    is_compact = second_span > max(_DECADE, 2 * first_span)
    return _is_more_even(first, second) or (is_compact and not _is_more_even(second, first))


def _infer_days(
    table: Table, position: int, cells: list[str], codes: Integers
) -> tuple[pd.DatetimeIndex, str]:
    """Choose the format from the set of the cells, so that the rows' order does not count."""
    readings = days.readings([*map(days.spaced, cells)])
    complete = {spelling: dates for spelling, dates in readings.items() if not dates.hasnans}
    if not complete:
        is_invalid = min((dates.isna() for dates in readings.values()), key=sum, default=codes >= 0)
        raise create_date_error(table, int(is_invalid[codes].argmax()), position)
    plausible = {
        spelling: dates
        for spelling, dates in complete.items()
        if not any(_is_more_plausible(other, dates) for other in complete.values())
    } or complete
    _check_agreement(table, position, cells, codes, plausible)
    if len(plausible) > 1:  # They agree on these cells, as on 01/01/2024, but not on later ones.
        return next(iter(plausible.values())), days.ISO
    ((spelling, dates),) = plausible.items()
    return dates, spelling


def _parse_days(
    table: Table, position: int, date_format: DateFormat, cells: list[str], codes: Integers
) -> tuple[pd.DatetimeIndex, str]:
    """A cell in another format is read if it has only one reading, and is NaT if it has none."""
    spelling = days.spaced_format(date_format.spelling or "") or days.ISO
    texts = [*map(days.spaced, cells)]
    parse = partial(days.parse_days, first_year=date_format.first_year)
    dates = parse(texts, spelling)
    if dates.hasnans and spelling.startswith((_DAY_FIRST, _MONTH_FIRST)):
        other_year = spelling[:-1] + spelling[-1].swapcase()
        with contextlib.suppress(ValueError):
            dates = dates.where(dates.notna(), parse(texts, other_year))
    if not dates.hasnans:
        return dates, spelling
    texts = np.where(dates.isna(), texts, "").tolist()
    readings = {other: parse(texts, other) for other in days.USUAL_FORMATS}
    for other, other_dates in readings.items():
        is_swapped = {spelling[:6], other[:6]} == {_DAY_FIRST, _MONTH_FIRST}
        if is_swapped and (is_read := other_dates.notna()[codes]).any():
            row = int(is_read.argmax())
            raise ValueError(
                f"{table.place(row, position)}: {cells[codes[row]]!r} has day and month in another "
                f"order than the fit's {spelling.replace(' ', '/')}. "
                f"{_describe_remedy(table, [other])}"
            )
    _check_agreement(table, position, cells, codes, readings)
    return dates.where(dates.notna(), pd.DataFrame(readings).max(axis=1).to_numpy()), spelling
