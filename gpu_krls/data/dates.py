"""Read a table's times, from one column or from several."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gpu_krls.data import days
from gpu_krls.data.cells import is_missing, names_a_time
from gpu_krls.data.date_parts import PERIODS_OF_A_DAY, days_from_parts, find_parts, part_numbers
from gpu_krls.data.numbers import holds_numbers, read_numbers
from gpu_krls.data.table import Column, Table
from gpu_krls.data.times import Times
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.text import option

NUMBER = "number"
"""The date format of times that merely count."""
SERIAL = "spreadsheet"

_STAMP = (
    r"(?i)^(?P<day>.*?)(?:[T ,_]+(?P<hour>[01]?\d|2[0-4])"
    r"(?:[:.h](?P<minute>[0-5]\d)(?:[:.](?P<second>[0-6]\d(?:[.,]\d+)?))? ?(?P<half>[ap]\.?m\.?)?"
    r"| ?(?P<bare_half>[ap]m))"
    r" ?(?P<zone>Z|UTC|GMT|[A-Z]{2,3}T)?"
    r" ?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?(?P<year> \d{4})?$"
)
_RANGE = r"^(.{7,}\d) (?:-|–|to) \d.{7,}$"  # It counts for its start.
_SECONDS = {"hour": 3600, "minute": 60, "second": 1}


def _not_a_date(table: Table, row: int, position: int) -> ValueError:
    cell = table.text(position)[row].as_py()
    if is_missing(cell):
        return ValueError(f"{table.place(row, position)}: it has no time")
    return ValueError(
        f"{table.place(row, position)}: {cell[:40]!r} is not a date like the others. Mend it, or "
        f"say how it is spelled, as in {option('date_format', '%d.%m.%Y')}."
    )


def _split_stamps(cells: pa.Array) -> tuple[pa.Array, Floats, Floats]:
    """The days' text, the seconds since midnight, and those ahead of UTC or NaN."""
    found = pc.extract_regex(pc.replace_substring(cells, "\n", " "), _STAMP)

    def number(name: str) -> Floats:
        text = pc.replace_substring(found.field(name), ",", ".")
        return pc.binary_join_element_wise("0", text, "").cast(pa.float64()).to_numpy()

    def has(name: str, pattern: str) -> np.ndarray:
        matches = pc.match_substring_regex(found.field(name), pattern, ignore_case=True)
        return matches.to_numpy(zero_copy_only=False)

    morning, afternoon = (has("half", half) | has("bare_half", half) for half in "ap")
    hours = np.where(morning | afternoon, number("hour") % 12 + 12 * afternoon, number("hour"))
    ahead = (3600 * number("hours") + 60 * number("minutes")) * np.where(has("sign", "-"), -1, 1)
    ahead = np.where(has("sign", ".") | has("zone", "^(Z|UTC|GMT)$"), ahead, np.nan)
    day = pc.binary_join_element_wise(found.field("day"), found.field("year"), "")
    return day, 3600 * hours + 60 * number("minute") + number("second"), ahead


def _duration(seconds: Floats) -> np.ndarray:
    return np.round(seconds * 1e6).astype("m8[us]")


def _choose_days(
    table: Table,
    position: int,
    cells: list[str],
    codes: Integers,
    given: str | None,
    hint: str | None,
) -> tuple[pd.DatetimeIndex, str]:
    """The different cells as days, and their format. `codes` gives each row's cell."""
    spaced = list(map(days.spaced, cells))
    found = {}
    if preferred := days.spaced_format(given or hint or ""):
        found[preferred] = days.parse_days(spaced, preferred)
    if not given and (not found or found[preferred].hasnans):
        found |= days.readings(spaced)
    whole = {name: dates for name, dates in found.items() if not dates.hasnans}
    if not whole:
        unread = min((dates.isna() for dates in found.values()), key=sum, default=codes >= 0)
        raise _not_a_date(table, int(unread[codes].argmax()), position)
    best, *others = sorted(whole, key=lambda name: days.disorder(whole[name]))
    for other in others:
        differs = (whole[other] != whole[best])[codes]
        if days.disorder(whole[other]) == days.disorder(whole[best]) and differs.any():
            cell = codes[row := int(differs.argmax())]
            first, second = (option("date_format", f.replace(" ", "/")) for f in (best, other))
            raise ValueError(
                f"{table.place(row, position)}: {cells[cell]!r} may be {whole[best][cell].date()} "
                f"or {whole[other][cell].date()}. Say which: {first} or {second}."
            )
    if not re.search("%[YyG]", best) and days.disorder(whole[best])[0]:
        raise ValueError(f"{table.place(0, position)}: the dates need their years to be in order")
    return whole[best], best


def _exactly(cells: pa.Array, date_format: str | None) -> pd.DatetimeIndex | None:
    """For a format that has its time of day where no usual spelling has it."""
    if not date_format or not re.search("%[HI]", date_format) or "%z" in date_format:
        return None
    with contextlib.suppress(ValueError, re.error):
        return pd.DatetimeIndex(pd.to_datetime(cells.to_pylist(), format=date_format))
    return None


def _from_text(table: Table, position: int, given: str | None, hint: str | None) -> Times:
    choose_days = partial(_choose_days, table, position, given=given, hint=hint)
    return parse_stamps(table, position, given or hint, choose_days, allows_iso=given is None)


def parse_stamps(
    table: Table,
    position: int,
    date_format: str | None,
    parse_days: Callable[[list[str], Integers], tuple[pd.DatetimeIndex, str]],
    allows_iso: bool = True,
) -> Times:
    """Read text with an optional time of day and offset.

    `parse_days` gets the distinct days' text and each row's index among them. It returns those
    days and their format.
    """
    encoded = table.text(position).dictionary_encode()
    codes, cells = encoded.indices.to_numpy(), encoded.dictionary
    cells = pc.replace_substring_regex(cells, _RANGE, r"\1")
    if (exact := _exactly(cells, date_format)) is not None and not exact.hasnans:
        return Times(exact[codes], date_format=date_format)
    if allows_iso and days.spaced_format(date_format or "") != "%Y %d %m":
        with contextlib.suppress(pa.ArrowInvalid):
            return Times(pd.DatetimeIndex(cells.cast(pa.timestamp("us")).to_numpy()[codes]))

    day_cells, seconds, ahead = _split_stamps(cells)
    by_day = day_cells.dictionary_encode()
    day_codes = by_day.indices.to_numpy()[codes]
    dates, found = parse_days(by_day.dictionary.to_pylist(), day_codes)
    local, ahead = dates[day_codes] + _duration(seconds)[codes], ahead[codes]
    found_format = None if found == days.ISO else found
    if np.isnan(ahead).all():
        return Times(local, date_format=found_format)
    if np.isnan(ahead).any():
        place = table.place(int(np.isnan(ahead).argmax()), position)
        raise ValueError(f"{place}: it has no offset from UTC, and other times have one")
    return Times(
        (local - _duration(ahead)).tz_localize("UTC"), ahead.astype(np.int64), found_format
    )


def compact_format(values: Floats, is_named: bool) -> str | None:
    """That of numbers such as 20240131, if nearly all are dates."""
    low, high = values.min(), values.max()
    digits = len(f"{low:.0f}")
    if low < 1e5 or digits != len(f"{high:.0f}"):
        return None
    # A count would not jump from the 31st to the next hundred.
    has_months = len(np.unique(values[:10_000])) > 40
    formats = {
        6: ["%Y%m", days.WEEK_NUMBERS, *["%y%m%d"] * (is_named or has_months)],
        7: ["%Y%j"] * is_named,
        8: ["%Y%m%d"],
        10: ["%Y%m%d%H"],
        12: ["%Y%m%d%H%M"],
        14: ["%Y%m%d%H%M%S"],
    }.get(digits, [])
    distinct = np.unique(values[:: max(1, len(values) // 1999) | 1])
    for one in formats:
        dates = days.parse_days([f"{value:.0f}" for value in distinct], one)
        if ((dates.year >= 1600) & (dates.year < 2200)).mean() > 0.9:
            return one
    return None


def _year_last(values: Floats) -> pa.Array | None:
    """Numbers such as 31012024 and 012024, with spaces between their parts."""
    rest, years = np.divmod(values.astype(np.int64), 10_000)
    if not ((years >= 1900) & (years <= 2100) & (rest > 0) & (rest <= 3112)).all():
        return None
    parts = [rest, years] if rest.max() <= 53 else [rest // 100, rest % 100, years]
    return pc.binary_join_element_wise(*(pa.array(part).cast(pa.string()) for part in parts), " ")


def are_dotted_periods(table: Table, position: int) -> bool:
    """Months or weeks such as 01.2015 and 2015.01, which would pass for numbers."""
    cells = table.sample(position) if table.kind(position) == "text" else []
    pattern = r"(0?[1-9]|[1-4]\d|5[0-3])\.(19|20)\d\d|(19|20)\d\d\.(0[1-9]|1[0-2])"
    is_enough = len(set(cells)) > 5 or names_a_time(table.names[position])
    return bool(cells) and all(re.fullmatch(pattern, cell) for cell in cells) and is_enough


def _with_column(table: Table, position: int, column: Column) -> Table:
    return replace(
        table, columns=[*table.columns[:position], column, *table.columns[position + 1 :]]
    )


def is_spreadsheet_date(name: str, values: Floats) -> bool:
    """A date that has lost its format shows as the days since the end of 1899."""
    is_named = name.casefold() in ("date", "month", "week", "day", "datetime")
    return is_named and 20_000 <= values.min() <= values.max() <= 70_000


def _from_numbers(table: Table, position: int, given: str | None, hint: str | None) -> Times:
    values, name = read_numbers(table, position), table.names[position]
    if np.isnan(values).any():
        raise _not_a_date(table, int(np.isnan(values).argmax()), position)
    found = given or hint
    if not given and (hint is None or " " in hint):
        found = compact_format(values, names_a_time(name))
        found = SERIAL if is_spreadsheet_date(name, values) else found
        if not found and names_a_time(name) and (cells := _year_last(values)) is not None:
            return _from_text(_with_column(table, position, cells), position, None, hint)
    if found == SERIAL:
        dates = np.datetime64("1899-12-30") + _duration(np.round(values * 86400))
        return Times(pd.DatetimeIndex(dates), date_format=SERIAL)
    if found not in (None, NUMBER):
        is_text = table.kind(position) == "text" and not all(
            ".0" in c for c in table.sample(position)
        )
        digits = table.columns[position] if is_text else values.astype(np.int64)
        return _from_text(_with_column(table, position, digits), position, found, None)
    if (wrong := values % 1 != 0).any():
        raise ValueError(f"{table.place(int(wrong.argmax()), position)}: it is not a time")
    exact = table.columns[position] if table.kind(position) == "numbers" else values
    return Times(pd.Index(exact.astype(np.int64)), date_format=NUMBER)


def numbered_labels(table: Table, position: int) -> Integers | None:
    """The numbers in cells such as "Week 12", if they differ in nothing else."""
    if table.kind(position) != "text" or not re.fullmatch(
        r"\D+\d+", "".join(table.sample(position)[:1])
    ):
        return None
    codes, cells = table.distinct(position)
    found = [re.fullmatch(r"(\D+)(\d{1,9})", cell) for cell in cells]
    if not all(found) or len(words := {one[1] for one in found if one}) > 1:
        return None
    is_month = days.spaced(words.pop()) in days.MONTHS
    return None if is_month else np.array([int(one[2]) for one in found if one])[codes]


def _one_column(table: Table, position: int, given: str | None, hint: str | None) -> Times:
    if table.kind(position) == "times":
        if (index := table.columns[position]).hasnans:
            raise _not_a_date(table, int(index.isna().argmax()), position)
        return Times(index)
    is_number = holds_numbers(table, position) and not are_dotted_periods(table, position)
    if is_number and not re.search("[^%A-Za-z]", given or ""):
        return _from_numbers(table, position, given, hint)
    if given in (None, NUMBER) and (counts := numbered_labels(table, position)) is not None:
        return Times(pd.Index(counts), date_format=NUMBER)
    return _from_text(table, position, given, None if hint in (NUMBER, SERIAL) else hint)


def clock_seconds(table: Table, position: int) -> Floats:
    """Since midnight, from cells such as 9:30 PM."""
    codes, cells = table.distinct(position)
    # A workbook gives a time of day after a day of its own.
    stamps = pa.array([f"x {re.sub(r'^1(899|900)[-0-9]+ ', '', cell)}" for cell in cells])
    day, seconds, _ = _split_stamps(stamps)
    if (wrong := pc.not_equal(day, "x").to_numpy(zero_copy_only=False)[codes]).any():
        row = int(wrong.argmax())
        raise ValueError(f"{table.place(row, position)}: {cells[codes[row]]!r} is no time of day")
    return seconds[codes]


def _time_of_day(table: Table, position: int, part: str) -> Floats:
    if part == "clock":
        return clock_seconds(table, position)
    values = part_numbers(table, position, part)
    if part in PERIODS_OF_A_DAY:
        return (values - 1) * PERIODS_OF_A_DAY[part]
    return values // 100 * 3600 + values % 100 * 60 if part == "hhmm" else values * _SECONDS[part]


def read_times(
    table: Table,
    positions: Sequence[int],
    date_format: str | None = None,
    hint: str | None = None,
    parts: Sequence[str] = (),
) -> Times:
    """Dates, or whole numbers. `hint` and `parts` are those that an earlier table had."""
    if len(positions) == 1:
        return _one_column(table, positions[0], date_format, hint)
    parts = parts if len(parts) == len(positions) else find_parts(table, positions)
    by_part = dict(zip(parts, positions, strict=True))
    if "date" in by_part:
        day_format = date_format and re.split("[ T]*%[HI]", date_format)[0]
        times = _one_column(table, by_part["date"], day_format, hint)
        if times.flavour != "dates":
            raise ValueError(f"{table.place(0, by_part['date'])}: it is not a plain date")
        times = replace(times, index=times.index.normalize())
    else:
        times = Times(days_from_parts(table, by_part))
    within = [part for part in parts if part in ("clock", "hhmm", *_SECONDS, *PERIODS_OF_A_DAY)]
    seconds = sum((_time_of_day(table, by_part[p], p) for p in within), np.zeros(len(table)))
    return replace(times, index=times.index + _duration(seconds), parts=tuple(parts))
