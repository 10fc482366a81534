"""Dates whose year, month and other parts have a column each."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from gpu_krls.data import days
from gpu_krls.data.cells import is_clock, part_named
from gpu_krls.data.numbers import whole_numbers
from gpu_krls.data.table import Table
from gpu_krls.engines.interface import Floats
from gpu_krls.text import quoted_list

RANGES = {
    "year": (0, 2999),
    "quarter": (1, 4),
    "month": (1, 12),
    "week": (0, 53),
    "dayofyear": (1, 366),
    "day": (1, 31),
    "hour": (0, 24),
    "hhmm": (0, 2400),
    "halfhour": (1, 50),
    "quarterhour": (1, 100),
    "minute": (0, 59),
    "second": (0, 60),
}
PERIODS_OF_A_DAY = {"halfhour": 1800, "quarterhour": 900}  # numbered from 1, as energy markets do
_LETTERS = {"q": "quarter", "m": "month", "w": "week"}
_NEXT = {"month": "day", "day": "hour", "dayofyear": "hour", "date": "hour", "hour": "minute"}


def _number(cell: str) -> float:
    if (word := days.spaced(cell)) in days.MONTHS:
        return days.MONTHS.index(word) + 1
    found = re.fullmatch(r"[^\W\d]*[ -]?(\d+)(\.0*)?", cell)
    return int(found[1]) if found else np.nan


def loose_numbers(table: Table, position: int) -> Floats:
    """Also of March, Q2 and W05. NaN for any other cell."""
    if table.kind(position) == "times":
        return np.full(len(table), np.nan)
    if table.kind(position) == "numbers":
        values = np.asarray(table.columns[position], float)
        return np.where(values % 1 == 0, values, np.nan)
    codes, cells = table.distinct(position)
    return np.array(list(map(_number, cells)), float)[codes]


def fits(values: Floats, part: str) -> np.ndarray:
    return (RANGES[part][0] <= values) & (values <= RANGES[part][1])


def part_numbers(table: Table, position: int, part: str) -> Floats:
    values = loose_numbers(table, position)
    if not (good := fits(values, part)).all():
        cell = table.text(position)[row := int(good.argmin())].as_py()
        raise ValueError(f"{table.place(row, position)}: {cell!r} is no {part}")
    return values


def part_shown(table: Table, position: int) -> str | None:
    """The part that its cells spell out, as 9:30, March and Q2 do."""
    sample = table.sample(position) if table.kind(position) == "text" else []
    if not sample:
        return None
    if all(is_clock(cell) and not re.fullmatch(r"\d+\.\d+", cell) for cell in sample):
        return "clock"
    if all(days.spaced(cell) in days.MONTHS for cell in sample):
        return "month"
    letters = {found and found[1] for found in (re.fullmatch(r"(\D)\d\d?", c) for c in sample)}
    return _LETTERS.get((letters.pop() or "").casefold()) if len(letters) == 1 else None


def _part_after(previous: str | None, table: Table, position: int) -> str | None:
    part = part_shown(table, position) or part_named(table.names[position])
    values = whole_numbers(table, position)
    largest = np.inf if values is None else values.max()
    if previous is None and part in (None, "day"):
        return "year" if largest <= RANGES["year"][1] else "date"
    if part is None and previous == "year":
        return next(
            (p for p in ("quarter", "month", "week") if largest <= RANGES[p][1]), "dayofyear"
        )
    part = "minute" if part == "month" and previous == "hour" else part  # Both are written mm.
    part = part or _NEXT.get(previous or "") or ("second" if previous == "minute" else None)
    if part == "day" and previous == "year":
        return "dayofyear"
    if part == "hour" and largest > RANGES["hour"][1]:
        periods = (p for p in PERIODS_OF_A_DAY if largest <= RANGES[p][1])
        return "clock" if values is None else next(periods, "hhmm")
    return part


def find_parts(table: Table, positions: Sequence[int]) -> list[str]:
    """What each of these columns holds: by its cells, its name, or the column before it."""
    parts: list[str] = []
    for position in positions:
        is_day = len(positions) > 2 and not parts and part_named(table.names[position]) == "day"
        part = "day" if is_day else _part_after(parts[-1] if parts else None, table, position)
        parts.append(part or "")
    if "" in parts or len(set(parts)) < len(parts) or not {"year", "date"} & set(parts):
        names = quoted_list(table.names[position] for position in positions)
        raise ValueError(
            f"{table.source}: columns {names} do not make a date. Name the year or the date "
            "first, and then its smaller parts."
        )
    return parts


def days_from_parts(table: Table, columns: Mapping[str, int]) -> pd.DatetimeIndex:
    def part(name: str) -> np.ndarray:
        given = part_numbers(table, columns[name], name) if name in columns else 1
        return np.broadcast_to(given, len(table)).astype(np.int64)

    years = part("year")
    years = days.full_years(years) if years.max() < 100 else years
    if "week" in columns and "day" not in columns:
        return pd.DatetimeIndex(days.mondays(years, part("week")).astype("M8[us]"))
    month = part("month") if "month" in columns else 3 * part("quarter") - 2
    start = (12 * (years - 1970) + month - 1).astype("M8[M]")
    within = "dayofyear" if "dayofyear" in columns else "day"
    dates = start.astype("M8[D]") + part(within) - 1
    unit = "M8[Y]" if within == "dayofyear" else "M8[M]"
    if (wrong := dates.astype(unit) != start.astype(unit)).any():
        raise ValueError(
            f"{table.place(int(wrong.argmax()), columns[within])}: there is no such day"
        )
    return pd.DatetimeIndex(dates.astype("M8[us]"))
