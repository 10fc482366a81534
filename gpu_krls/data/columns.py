"""The columns that are left once the named ones have their parts, and which of them count."""

import itertools
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpu_krls.data.categories import has_repeats
from gpu_krls.data.cells import names_an_id, words
from gpu_krls.data.date_parts import RANGES, fits, loose_numbers
from gpu_krls.data.numbers import holds_numbers, whole_numbers
from gpu_krls.data.table import Name, Table
from gpu_krls.data.time_columns import holds_dates
from gpu_krls.engines.interface import Integers
from gpu_krls.text import quoted_list, warn

_ROW_NUMBER_NAMES = ("index", "rownames", "row", "#", "no.", "nr")
_MOST_ID_CANDIDATES = 12


def means(table: Table, wanted: Any, word: str) -> bool:
    """Whether the argument is a word such as "all", and no column has that name."""
    return isinstance(wanted, str) and wanted.casefold() == word and table.find(wanted) is None


def named_columns(table: Table, wanted: Any, taken: Sequence[int]) -> list[int]:
    positions, used = table.positions(wanted), set(taken)
    for position in positions:
        if position in used:
            raise ValueError(f"column {table.names[position]!r} is named twice")
        used.add(position)
    return positions


def numbers_rows(table: Table, position: int) -> bool:
    """As the index does that pandas and R write."""
    name = table.names[position].casefold()
    is_unnamed = table.has_header and not table.has_name(position)
    if not (is_unnamed or name in _ROW_NUMBER_NAMES or names_an_id(name)):
        return False
    values = whole_numbers(table, position)
    if values is None:
        return False
    # An unnamed first column is an index even where frames were joined, and its numbers repeat.
    return (is_unnamed and position == 0) or len(np.unique(values)) > 0.9 * len(values)


def is_label(table: Table, position: int) -> bool:
    """Whether its numbers name rows, series or times, and measure nothing."""
    name = table.names[position]
    if numbers_rows(table, position) or holds_dates(table, position):
        return True
    if names_an_id(name):
        return whole_numbers(table, position) is not None
    part = "".join(words(name))
    return part in RANGES and bool(fits(loose_numbers(table, position), part).all())


def is_identifier(table: Table, position: int) -> bool:
    """By its name or, with no header, as a first column of whole numbers that hardly repeat."""
    if table.has_header:
        return names_an_id(table.names[position])
    values = whole_numbers(table, position) if position == 0 else None
    return values is not None and len(np.unique(values)) > 0.9 * len(values)


def left_out(table: Table, positions: Sequence[int], why: str) -> None:
    if names := [table.names[position] for position in positions if position >= table.n_levels]:
        warn(f"Column {quoted_list(names)} {why} and is left out.")


def free_columns(table: Table, taken: Sequence[int]) -> list[int]:
    """Those of a file must also hold something."""
    used = set(taken)
    free = [
        p for p in range(0 if table.is_file else table.n_levels, len(table.names)) if p not in used
    ]
    return [p for p in free if table.kind(p) != "text" or table.sample(p)]


def series_columns(table: Table, taken: Sequence[int], is_told: bool = True) -> list[int]:
    """All that can be forecast."""
    free = free_columns(table, taken)
    numeric = [position for position in free if holds_numbers(table, position)]
    found = [position for position in numeric if not is_label(table, position)]
    if len(numeric) == 1 and not numbers_rows(table, numeric[0]):
        found = numeric
    if is_told:
        left_out(table, sorted(set(free) - set(numeric)), "holds no numbers")
        left_out(table, sorted(set(numeric) - set(found)), "numbers rows, series or times")
    if not found:
        raise ValueError(f"{table.source} has no other column of numbers")
    return found


def feature_columns(
    table: Table, taken: Sequence[int], with_categories: bool, may_be_none: bool = False
) -> list[int]:
    """All that a model can learn from."""
    free = free_columns(table, taken)
    indexes = [position for position in free if numbers_rows(table, position)]
    free = [position for position in free if position not in indexes]

    def is_feature(position: int) -> bool:
        """A date that is the same in all rows is that of the file."""
        is_date = holds_dates(table, position) and len(table.distinct(position)[1]) > 1
        return is_date or has_repeats(table, position)

    found = [
        position
        for position in free
        if holds_numbers(table, position) or (with_categories and is_feature(position))
    ]
    content = "no numbers, dates or categories" if with_categories else "no numbers"
    left_out(table, [position for position in free if position not in found], f"holds {content}")
    left_out(table, indexes, "looks like an identifier")
    if not (found or may_be_none):
        raise ValueError(f"{table.source} has no other column of numbers")
    return found


def read_ids(table: Table, positions: Sequence[int]) -> tuple[Integers, list[Name]]:
    """Each row's series, and their names. Those from several columns are joined by slashes."""
    series, names = np.zeros(len(table), np.int64), list[Name]()
    for position in positions:
        codes, cells = table.distinct(position)
        if "" in cells:
            row = int(np.argmax(codes == cells.index("")))
            raise ValueError(f"{table.place(row, position)}: it is empty, and must name a series")
        # An accent may be stored in two ways. The first spelling names the series.
        same = pd.factorize(np.array([unicodedata.normalize("NFC", c) for c in cells], object))[0]
        codes, cells = same[codes], [cells[n] for n in np.unique(same, return_index=True)[1]]
        is_whole = table.kind(position) == "numbers" and table.columns[position].dtype.kind == "i"
        own: list[Any] = list(map(int, cells)) if is_whole and not table.is_file else cells
        if not names:
            series, names = codes.astype(np.int64), own
            continue
        series, pairs = pd.factorize(series * len(own) + codes)
        names = [f"{names[pair // len(own)]}/{own[pair % len(own)]}" for pair in pairs]
    return series, names


def columns_that_tell_apart(
    table: Table, taken: Sequence[int], rows: Integers, keys: Integers
) -> list[str]:
    """One or two columns with which no key of these rows would repeat, if there are such."""
    codes: dict[int, Integers] = {}
    for position in sorted(free_columns(table, taken), key=lambda p: holds_numbers(table, p)):
        if len(codes) < _MOST_ID_CANDIDATES and table.kind(position) != "times":
            own, cells = table.distinct(position)
            is_whole = (
                not holds_numbers(table, position) or whole_numbers(table, position) is not None
            )
            # A series has many rows, and starts no more often than a time repeats.
            if is_whole and 1 < len(cells) <= min(len(table) / 3, 3 * np.bincount(keys).max()):
                codes[position] = own[rows]
    for size in 1, 2:
        for chosen in itertools.combinations(codes, size):
            repeats = pd.DataFrame({p: codes[p] for p in chosen} | {-1: keys}).duplicated()
            if repeats.mean() < 0.02:
                return [table.key(position) for position in chosen]
    return []
