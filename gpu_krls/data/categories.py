"""The levels of a column of categories, however they are spelled."""

import contextlib
from collections.abc import Collection, Sequence
from decimal import Decimal, InvalidOperation

import numpy as np
import pandas as pd
import scipy

from gpu_krls.data.cells import SPREADSHEET_ERRORS
from gpu_krls.data.table import Table, folded
from gpu_krls.engines.interface import Floats

# pandas reads all these as gaps, so a file and its frame agree only if they are one level.
_EMPTY = SPREADSHEET_ERRORS | {"", "na", "n/a", "nan", "null", "none", "<na>"}
_SIGNIFICANCE = 1e-3  # at which the targets of a level's spellings clearly differ
_MAX_TESTED_OUTPUTS = 16


def _parse_level(level: str) -> str | Decimal:
    """Return what a frame keeps of it: 1 for 01, 1.0 and true, and the day for its midnight."""
    with contextlib.suppress(InvalidOperation):
        if (number := Decimal({"true": "1", "false": "0"}.get(level.lower(), level))).is_finite():
            return number
    return level.removesuffix(" 00:00:00")


def _match_levels(
    cells: list[str], missing: Sequence[str], known: Sequence[str], is_declared: bool
) -> list[str]:
    """Return each cell's level. One that is `known` by another spelling gets that spelling."""
    if not (new_cells := set(cells).difference(known)):
        return cells
    normalize = str if is_declared else folded
    empty = _EMPTY | {*map(folded, missing)}
    by_text = {normalize(level): level for level in known}
    by_value = {_parse_level(text): level for text, level in by_text.items()}
    levels = {}
    for cell in new_cells:
        text = normalize(cell)
        if text in by_text:
            levels[cell] = by_text[text]
        else:
            levels[cell] = "" if folded(cell) in empty else by_value.get(_parse_level(text), text)
    return [levels.get(cell, cell) for cell in cells]


def read_levels(
    table: Table,
    position: int,
    missing: Sequence[str],
    known: Sequence[str] = (),
    is_declared: bool = False,
) -> pd.Categorical:
    """An empty cell has the level "". Letter case and spacing count only if `is_declared`."""
    codes, cells = table.distinct(position)
    return pd.Categorical(_match_levels(cells, missing, known, is_declared))[codes]


def find_distinct_spellings(
    table: Table, position: int, missing: Sequence[str], Y: Floats
) -> list[str]:
    """Return the cells that would share a level although their targets clearly differ.

    Each level's spellings are compared by the Kruskal-Wallis test, for each column of `Y`.
    """
    codes, cells = table.distinct(position)
    level_of_cell = pd.factorize(np.array(_match_levels(cells, missing, (), False), object))[0]
    spelling_counts = np.bincount(level_of_cell)
    rows = np.flatnonzero(spelling_counts[level_of_cell][codes] > 1)
    if not len(rows):
        return []
    level_of_row = level_of_cell[codes[rows]]
    ranks = pd.DataFrame(Y[rows, :_MAX_TESTED_OUTPUTS]).groupby(level_of_row).rank()
    ranks -= ranks.groupby(level_of_row).transform("mean")
    between = (ranks.groupby(codes[rows]).transform("mean") * ranks).groupby(level_of_row).sum()
    statistics = between / ranks.groupby(level_of_row).var()
    levels = statistics.index.to_numpy()
    p_values = scipy.stats.chi2.sf(statistics, spelling_counts[levels, None] - 1)
    distinct_levels = levels[(p_values < _SIGNIFICANCE / ranks.shape[1]).any(axis=1)]
    return [cells[index] for index in np.flatnonzero(np.isin(level_of_cell, distinct_levels))]


def find_respellings(levels: Sequence[str]) -> list[str]:
    """Return the levels that differ from an earlier one only in letter case or spacing."""
    is_repeated = pd.Index([*map(folded, levels)]).duplicated()
    return [levels[index] for index in np.flatnonzero(is_repeated).tolist()]


def has_repeats(table: Table, position: int) -> bool:
    """Whether it has several levels, with two rows each on average, as names and remarks do not."""
    counts = read_levels(table, position, ()).value_counts().drop("", errors="ignore")
    spelling_count = len(set(table.distinct(position)[1]) - {""})
    return spelling_count > 1 and 0 < len(counts) <= counts.sum() / 2


def hash_texts(texts: Sequence[str]) -> Floats:
    """A number for each, which is the same in any table and on any machine."""
    return (pd.util.hash_array(np.array(texts, object)) >> np.uint64(12)).astype(float)


def level_codes(levels: Sequence[str], respellings: Collection[str]) -> Floats:
    """Only `respellings` hash their exact text, so a model does not depend on the letter case."""
    exact = set(respellings)
    return hash_texts([f"\n{level}" if level in exact else folded(level) for level in levels])
