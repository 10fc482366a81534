"""Rows that sum up others. A label only raises the question, and the numbers answer it."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from gpu_krls.data.cells import is_date, is_value, names_a_time
from gpu_krls.data.files.layout import RowShape
from gpu_krls.data.numbers import numbers_if_any
from gpu_krls.data.table import Table, folded
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.text import quoted_list, warn

LABEL = re.compile(
    r"((grand|overall|year) |sub-? ?)?(totals?|totale|sum|summe|gesamt|insgesamt|"
    r"average|mean|median|max(imum)?|min(imum)?)( \d+| général)?:?|\w+ total",
    re.IGNORECASE,
)
_STATISTICS = {"average": "mean", "mean": "mean", "median": "median", "max": "max", "min": "min"}
_LABEL_COLUMNS, _SUMMED_COLUMNS, _MOST_GROUPS = 3, 20, 50


def _labelled(table: Table, shape: RowShape) -> dict[str, list[int]]:
    """A row with its neighbour's time is data, of a series that may well be called Total."""
    timed = [c for c in shape.typed if c in shape.dated or names_a_time(table.names[c])]
    found, times = dict[str, list[int]](), table.columns[timed[0] if timed else 0]
    for column in table.columns[: min(shape.typed[-1], _LABEL_COLUMNS)]:
        cells = column.unique()
        for label in cells.filter(pc.match_substring_regex(cells, f"(?i)^({LABEL.pattern})$")):
            for row in pc.indices_nonzero(pc.equal(column, label)).to_pylist():
                near = times[max(row - 1, 0) : row + 2].to_pylist() if timed else []
                if not (near and is_value(time := times[row].as_py()) and near.count(time) > 1):
                    found.setdefault(folded(label.as_py()), []).append(row)
    return found


def _groups(row: int, data: Integers) -> Iterator[Integers]:
    """The rows that it may sum up: those just above it, all, those just below, or more above."""
    place, breaks = np.searchsorted(data, row), np.r_[0, np.flatnonzero(np.diff(data) > 1) + 1]
    starts, stop = breaks[breaks < place][::-1], breaks[breaks > place].min(initial=len(data))
    yield from (data[start:place] for start in starts[:1])
    yield from (data, data[place:stop])
    yield from (data[start:place] for start in starts[1:_MOST_GROUPS])


def _sums_up(total: Floats, rows: Floats, label: str) -> bool:
    is_filled = ~np.isnan(total) & ~np.isnan(rows).all(axis=0)
    if not is_filled.any():
        return False
    total, rows = total[is_filled], rows[:, is_filled]
    how = next((how for word, how in _STATISTICS.items() if label.startswith(word)), "sum")
    how = "sum" if label.endswith("total") else how
    # Half a unit of the last digit shown, and the rounding of its terms.
    slack = 0.5 / 10 ** sum(total.round(digits) != total for digits in range(9))
    slack *= np.sqrt(len(rows)) if how == "sum" else 1.25
    agrees = np.abs(getattr(np, f"nan{how}")(rows, axis=0) - total) <= slack + 1e-9 * np.abs(total)
    # Beside a true sum, prices and shares may be anything.
    is_telling = agrees & (np.abs(total) > np.nanmax(np.abs(rows), axis=0) + slack)
    return bool(agrees.mean() > 0.5 or is_telling.any())


def _labelled_totals(table: Table, shape: RowShape) -> list[int]:
    """A label marks totals only if every row that has it is one."""
    found, totals = _labelled(table, shape), list[int]()
    found = {
        label: rows for label, rows in found.items() if label not in (table.options.names or ())
    }
    columns = [numbers_if_any(table, c) for c in shape.typed[-_SUMMED_COLUMNS:] if found]
    if not (numeric := [column for column in columns if column is not None]):
        return []
    values, suspects = np.column_stack(numeric), [row for rows in found.values() for row in rows]
    # The second time, the rows that are no totals count among those that are summed.
    for others in suspects, totals:
        for label, rows in [*found.items()]:
            data = np.delete(np.arange(len(table)), others + rows)
            if all(
                any(_sums_up(values[row], values[group], label) for group in _groups(row, data))
                for row in rows
            ):
                totals += found.pop(label)
    return sorted(set(totals))


def _ends_in_a_sum(table: Table, shape: RowShape) -> bool:
    """Whatever its label, or with none."""
    if len(table) < 8 or any(is_date(table.columns[c][-1].as_py()) for c in shape.dated):
        return False
    last = table.take(slice(-50, None))
    for c in shape.typed[-_SUMMED_COLUMNS:]:
        for part in last, table:  # The last rows are enough to rule most out.
            values = numbers_if_any(part, c)
            if values is None or not abs(values[-1]) > 4 * np.fmax.reduce(np.abs(values[:-1])):
                break
        else:
            assert values is not None
            if np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-4, atol=0):
                return True
    return False


def without_totals(table: Table, shape: RowShape) -> Table:
    totals = _labelled_totals(table, shape) or [len(table) - 1] * _ends_in_a_sum(table, shape)
    if not totals:
        return table
    lines = quoted_list(table.lines[totals].tolist())
    warn(f"Totals are left out of {table.source}: line {lines}.")
    return table.take(np.delete(np.arange(len(table)), totals))
