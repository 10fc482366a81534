"""Which of a table's columns tell the time."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpu_krls.data import days
from gpu_krls.data.cells import TIME_NAMES, is_date, names_a_time, names_an_id, part_named, words
from gpu_krls.data.date_parts import fits, loose_numbers, part_shown
from gpu_krls.data.dates import (
    are_dotted_periods,
    clock_seconds,
    compact_format,
    is_spreadsheet_date,
    numbered_labels,
    read_times,
)
from gpu_krls.data.numbers import holds_numbers, numbers_if_any, whole_numbers
from gpu_krls.data.row_order import days_of_a_year, label_ranks
from gpu_krls.data.table import Table
from gpu_krls.engines.interface import Floats
from gpu_krls.text import option, warn

_COUNTER_NAMES = ("t", "step", "timestep")
_FEWEST_YEARS = 10


def _spells_a_date(cell: str) -> bool:
    if is_date(cell):
        return True
    found = days.spaced(cell).split() if re.search(r"(19|20)\d\d", cell) else []
    is_week = len(found) == 3 and re.match(r"(?i)[kc]?w", cell) and "".join(found).isdecimal()
    return bool(is_week) or (len(found) <= 6 and not set(found).isdisjoint(days.MONTHS))


def holds_dates(table: Table, position: int) -> bool:
    """By its cells alone."""
    if table.kind(position) == "times" or are_dotted_periods(table, position):
        return True
    if table.kind(position) == "text" and not holds_numbers(table, position):
        n_dates = sum(map(_spells_a_date, table.sample(position)))
        return 2 * n_dates > len(table.sample(position)) and days_of_a_year(table, position) is None
    name, values = table.names[position], _large_numbers(table, position, 20_000)
    if values is None or names_an_id(name):
        return False
    is_named = names_a_time(name)
    is_enough = is_named or len(np.unique(values[:10_000])) >= _FEWEST_YEARS
    found = compact_format(values, is_named) if is_enough else None
    # Six digits are as often a count, unless they run in order.
    is_telling = found and (is_named or len(f"{values[0]:.0f}") > 6 or _runs_one_way(values))
    return bool(is_telling) or is_spreadsheet_date(name, values)


def _large_numbers(table: Table, position: int, least: int) -> Floats | None:
    """Whole numbers. The first cell rules out most columns, which matters where they are many."""
    first = table.columns[position][0] if table.kind(position) == "numbers" else None
    if table.kind(position) == "text":
        cell = table.columns[position][0].as_py().removesuffix(".0")
        first = int(cell) if cell.isdecimal() else None
    return whole_numbers(table, position) if first is not None and first >= least else None


def _runs_one_way(values: Floats) -> bool:
    """Apart from where a series starts."""
    steps = np.sign(np.diff(values))
    return bool(steps.any()) and abs(steps.sum()) >= 0.8 * np.abs(steps).sum()


def _counts_time(values: Floats) -> bool:
    """Durations, which may have the same name, are neither in order nor evenly spread."""
    values = values[~np.isnan(values)]
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 3 or _runs_one_way(values):
        return len(values) < 3 or len(distinct) > 1
    distances = np.diff(distinct)
    is_even = np.isclose(distances, np.median(distances), rtol=0.05).mean() > 0.7
    return bool(is_even and np.median(counts) >= counts.max() / 2)


def _holds_years(table: Table, position: int) -> bool:
    values = _large_numbers(table, position, 1600)
    if values is None or values.max() > 2200 or len(distinct := np.unique(values)) < _FEWEST_YEARS:
        return False
    return (np.diff(distinct) == 1).mean() > 0.9 and _runs_one_way(values)


def _by_preference(table: Table, free: Sequence[int]) -> list[int]:
    def rank(position: int) -> tuple[float, bool]:
        name = "".join(words(table.names[position]))
        known = TIME_NAMES.index(name) if name in TIME_NAMES else len(TIME_NAMES)
        is_index = position < table.n_levels and table.kind(position) == "times"
        return (0.5 if is_index else known), not names_a_time(table.names[position])

    return sorted(free, key=rank)


def _named_parts(table: Table, free: Sequence[int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for position in free:
        name = table.names[position]
        part = part_named(name)
        if part or names_a_time(name) or not holds_numbers(table, position):
            part = part_shown(table, position) or part
        is_day = part == "day" and fits(loose_numbers(table, position), "dayofyear").mean() > 0.9
        if part == "month" and "month" in found and "hour" in found:
            part = "minute"
        if (
            part in ("clock", "hour")
            or is_day
            or (part and fits(loose_numbers(table, position), part).mean() > 0.9)
        ):
            found.setdefault(part or "", position)
    return found


def _n_distinct(table: Table, positions: Sequence[int]) -> int:
    codes = {position: table.distinct(position)[0] for position in positions}
    return len(table) - int(pd.DataFrame(codes).duplicated().sum())


def _with_time_of_day(table: Table, columns: list[int], free: Sequence[int]) -> list[int]:
    """A column of hours is part of the time only if it tells rows apart."""
    parts = _named_parts(table, [position for position in free if position not in columns])
    named = [p for p in free if words(table.names[p]) == ("time",) and p not in columns]
    hours = [p for p in named if whole_numbers(table, p) is not None or is_clock_column(table, p)]
    first = parts.get("clock", parts.get("hour", hours[0] if hours else None))
    if first is None or any(
        re.search(r"\d:\d\d(?<! 00:00)(?<!:00:00)", c) for c in table.sample(columns[0])
    ):
        return columns
    if "clock" in parts and first in named:
        return [*columns, first]
    later = [] if "clock" in parts else [parts.get("minute"), parts.get("second")]
    for position in [first, *later]:
        if position is None or _n_distinct(table, [*columns, position]) == _n_distinct(
            table, columns
        ):
            break
        columns = [*columns, position]
    return columns


def is_clock_column(table: Table, position: int) -> bool:
    """Also 9.30, which in a column of another name is a number."""
    return all(re.fullmatch(r"\d\d?[.:][0-5]\d", cell) for cell in table.sample(position))


def _year_and_parts(table: Table, free: Sequence[int]) -> list[int]:
    parts = _named_parts(table, free)
    if "year" not in parts:
        return _unnamed_parts(table, free)
    period = [p for p in free if words(table.names[p]) == ("period",) and p not in parts.values()]
    choices = [
        [parts[name] for name in ("year", *names)]
        for names in (
            (),
            ["month"],
            ["quarter"],
            ["week"],
            ("month", "day"),
            ["dayofyear"],
            ["day"],
        )
        if parts.keys() >= set(names) and (names != ["day"] or "month" not in parts)
    ]
    choices += [[parts["year"], position] for position in period]
    # With one row nothing is told apart, and the most parts are the best guess.
    best = max(
        choices, key=lambda columns: (_n_distinct(table, columns), len(columns) * (len(table) < 3))
    )
    if best[-1] in (parts.get("day"), parts.get("dayofyear")):
        return _with_time_of_day(table, best, free)
    return best if len(best) > 1 else []


def _unnamed_parts(table: Table, free: Sequence[int]) -> list[int]:
    def holds(position: int, low: int, high: int) -> bool:
        values = whole_numbers(table, position) if position in free else None
        return values is not None and low <= values.min() and values.max() <= high

    if not (holds(0, 1600, 2200) and holds(1, 1, 12)):
        return []
    if table.has_header and (len(table.names) < 3 or _n_distinct(table, [1]) < 12):
        return []
    return [0, 1, 2] if holds(2, 1, 31) and _n_distinct(table, [0, 1]) < len(table) else [0, 1]


def _cycle(table: Table, position: int) -> Floats | None:
    """The values of a column that tells part of the time and starts again, as months do."""
    shown, named = part_shown(table, position), part_named(table.names[position])
    if shown == "clock":
        return clock_seconds(table, position)
    if (values := days_of_a_year(table, position)) is not None:
        return values
    if named in (None, "year", "minute", "second") and shown != "month":
        return None
    values = loose_numbers(table, position)
    steps = np.sign(np.diff(values))
    is_part = fits(values, shown or named or "").all() and np.abs(steps).sum() > 2
    return (
        values
        if is_part and (shown or not _runs_one_way(values) or len(set(steps) - {0}) > 1)
        else None
    )


def _counter(table: Table, position: int) -> bool:
    name = table.names[position]
    if not names_a_time(name) and name.casefold() not in _COUNTER_NAMES:
        return False
    values = numbers_if_any(table, position)
    if values is None:
        # Text with digits under such a name is a date that we cannot read, and must be refused.
        sample = table.sample(position)
        has_digits = 2 * sum(bool(re.search(r"\d", cell)) for cell in sample) > len(sample)
        is_counted = numbered_labels(table, position) is not None
        is_time = "".join(words(name)) in (*TIME_NAMES, "year", "month", "week", "day", "quarter")
        return has_digits and (is_counted or is_time)
    is_strong = "".join(words(name)) in (*TIME_NAMES, "year")
    if is_strong:
        return _counts_time(values)
    return _runs_one_way(values) and (not (values % 1 > 0).any() or _counts_time(values))


def gives_only_order(table: Table, position: int) -> bool:
    """As labels do that run one way, but are neither dates nor one count."""
    if label_ranks(table, position) is None:
        return False
    if len(re.findall(r"\d+", table.sample(position)[0])) > 2:
        return False  # It is a date in a spelling that must be given.
    try:
        read_times(table, [position])
    except ValueError:
        return True
    return False


def _refuse_backwards(table: Table, position: int, values: Floats) -> None:
    name, steps = table.names[position], np.sign(np.diff(values))
    if steps.sum() < -np.abs(steps).sum() / 4:
        raise ValueError(
            f"{table.source}: column {name!r} runs backwards, but does not tell the whole date. "
            f"Put the oldest row first, or add the year or the date and name both with "
            f"{option('time_col')}."
        )
    warn(f"Column {name!r} does not tell the whole date, so the rows count in their own order.")


def find_time_columns(
    table: Table, taken: Sequence[int], has_ids: bool, only_dates: bool = False
) -> list[int]:
    """Dates, with a time of day; or a year and its parts; or a count. None if there are none."""
    free = _by_preference(table, [p for p in range(len(table.names)) if p not in taken])
    for position in free:
        is_ds = table.names[position] == "ds"
        if is_ds or holds_dates(table, position):
            columns = _with_time_of_day(table, [position], free)
            # One date throughout, such as that of the export, tells nothing.
            is_one = len(table) > 2 and len(columns) == 1 and len(set(table.sample(position))) == 1
            if is_ds or has_ids or not is_one or position < table.n_levels:
                return columns
    free = [p for p in free if not holds_dates(table, p)]
    if parts := _year_and_parts(table, sorted(free)):
        return parts
    if only_dates:
        return []
    cycles = {p: values for p in free if (values := _cycle(table, p)) is not None}
    if has_ids:  # Each series starts again.
        cycles = {p: values for p, values in cycles.items() if part_shown(table, p)}
    numeric = sum(holds_numbers(table, p) for p in free) + len(taken) - has_ids
    for position in free:
        is_spare = numeric > holds_numbers(table, position)
        if (
            position not in cycles
            and is_spare
            and (_counter(table, position) or _holds_years(table, position))
        ):
            return [position]
    levels = [p for p in free if p < table.n_levels and table.kind(p) == "numbers"]
    if levels and not (has_ids and table.n_levels == 1 and not table.has_name(0)):
        return [max(levels)]
    for position in list(cycles)[:1]:
        _refuse_backwards(table, position, cycles[position])
    return []
