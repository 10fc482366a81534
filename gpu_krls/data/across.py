"""A table with its times across the top and a series in each row, or a stretch of one series."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gpu_krls.data import days
from gpu_krls.data.cells import is_date
from gpu_krls.data.numbers import holds_numbers, read_numbers
from gpu_krls.data.table import Table
from gpu_krls.text import option

_YEAR = re.compile(r"[XYF]?((?:1[6-9]|2[01])\d\d)(?: \[YR\d{4}\])?")


def times_across(table: Table) -> dict[int, str]:
    """The columns whose names are times, and those times."""
    found = {}
    for position, name in enumerate(table.names if table.has_header else []):
        if year := _YEAR.fullmatch(name):
            found[position] = year[1]
        elif is_date(name):
            found[position] = name
    return found


def lies_across(table: Table) -> bool:
    """Numbers such as 2001 may also name series, so they count only beside the rows' own names."""
    times = times_across(table)
    rest = [position for position in range(len(table.names)) if position not in times]
    has_names = len(table) == 1 or not all(holds_numbers(table, position) for position in rest)
    return len(times) >= 3 and (has_names or not any(map(str.isdecimal, times.values())))


def _parts_across(table: Table) -> list[int]:
    names = table.names if table.has_header else []
    return [p for p, n in enumerate(names) if days.spaced(n) in days.MONTHS or ":" in n[1:3]]


def is_folded(table: Table) -> bool:
    """Whether it is one series, with a year to a row and months across, or a day and its hours."""
    parts = _parts_across(table)
    is_grid = table.is_file and len(parts) >= 12 and parts[0] == 1
    return is_grid and len(table.distinct(0)[1]) == len(table)


def unfolded(table: Table, missing: Sequence[str]) -> Table:
    """With the columns `ds` and `y`."""
    parts = _parts_across(table)
    values = np.column_stack([read_numbers(table, position, missing) for position in parts])
    times = [f"{row} {table.names[p]}" for row in table.text(0).to_pylist() for p in parts]
    columns, lines = [pa.array(times), values.ravel()], table.lines.repeat(len(parts))
    return replace(
        table, labels=["ds", "y"], columns=columns, lines=lines, n_levels=0, other_names={}
    )


def row_names(table: Table) -> list[int]:
    """The first column, or the first few, in which no two rows are alike."""
    times = times_across(table)
    rest = [position for position in range(len(table.names)) if position not in times]
    for chosen in [
        *([position] for position in rest),
        *(rest[:n] for n in range(2, len(rest) + 1)),
    ]:
        cells = list(zip(*(table.text(position).to_pylist() for position in chosen), strict=True))
        if len(set(cells)) == len(table) and all(map(all, cells)):
            return chosen
    if rest:
        raise ValueError(
            f"{table.source} has times across the top, but no column names each row. Name one "
            f"with {option('id_col')}."
        )
    return []


def as_long(table: Table, ids: Sequence[int], missing: Sequence[str]) -> Table:
    """With the id columns, and then `ds` and `y`."""
    times = times_across(table)
    if not times:
        raise ValueError(f"{table.source} has no times across the top, as the model's own data had")
    values = np.column_stack([read_numbers(table, position, missing) for position in times])
    rows, steps = np.divmod(np.arange(values.size), len(times))
    columns = [table.columns[position].take(rows) for position in ids] or [rows + 1]
    labels = [table.labels[position] for position in ids] or ["unique_id"]
    return replace(
        table,
        labels=[*labels, "ds", "y"],
        columns=[*columns, pa.array(list(times.values())).take(steps), values.ravel()],
        lines=table.lines[rows],
        n_levels=0,
        other_names={},
    )
