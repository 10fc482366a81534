"""Which rows a model has learned already, where only its latest rows can tell."""

from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpu_krls.data.numbers import numbers_if_any
from gpu_krls.data.table import Table
from gpu_krls.engines.interface import Floats

Hashes: TypeAlias = NDArray[np.uint64]
Doubt: TypeAlias = Literal["ask", "new"]
"""What rows count as if they may or may not have been seen. A file's are asked about."""

NO_HASHES = np.empty(0, np.uint64)
REMEMBERED_ROWS = 1000
_ROWS_AT_ONCE = 4096
_TELLING_CELLS = 2
_RUN, _SURE_ROWS = 8, 20
_PLACES_TO_TRY = 10_000


class UnsureError(ValueError):
    """It cannot be told which rows are new. The argument is the first that may not be."""

    def __str__(self) -> str:
        return f"row {self.args[0]} and on may have been learned, but not as they stand here"


def row_hashes(rows: Floats) -> Hashes:
    """Of ten digits or so, which a file keeps. A row whose first value is missing gets 0."""
    if len(rows) > _ROWS_AT_ONCE:  # The steps below hold several copies.
        starts = range(0, len(rows), _ROWS_AT_ONCE)
        return np.concatenate([row_hashes(rows[start : start + _ROWS_AT_ONCE]) for start in starts])
    bits = (np.ascontiguousarray(rows + 0.0).view(np.uint64) + np.uint64(2**19)) >> np.uint64(20)
    bits = np.where(np.isnan(rows), np.uint64(0), bits) + (
        np.arange(rows.shape[1], dtype=np.uint64) << np.uint64(44)
    )
    hashes = pd.util.hash_array(bits.ravel()).reshape(rows.shape).sum(axis=1)
    return (hashes | np.uint64(1)) * ~np.isnan(rows[:, 0])


def cell_hashes(table: Table) -> Hashes:
    """Of all of a row's cells, used or not, as saved models of format 1 have them."""
    total = np.zeros(len(table), np.uint64)
    for position in range(len(table.names)):
        cells = np.array(table.text(position).to_pylist(), object)
        values = numbers_if_any(table, position)
        present = cells != "" if values is None else ~np.isnan(values)
        total += pd.util.hash_array(cells if values is None else values) * present
    return total


def latest_hashes(earlier: Hashes, rows: Floats) -> Hashes:
    return np.r_[earlier, row_hashes(rows[-REMEMBERED_ROWS:])][-REMEMBERED_ROWS:]


def _overlap(seen: Hashes, given: Hashes, start: int) -> tuple[Hashes, Hashes]:
    """The rows that both have, if given[0] lies at seen[start], without the missing ones."""
    first, stop = max(start, 0), min(len(seen), start + len(given))
    ours, theirs = seen[first:stop], given[first - start : stop - start]
    both = (ours != 0) & (theirs != 0)
    return ours[both], theirs[both]


def _exact_starts(seen: Hashes, given: Hashes, n_forgotten: int) -> list[int]:
    """Up to two places where the given rows fit, or the one at which they are the whole history."""
    first, oldest = int(np.argmax(given != 0)), int(np.argmax(seen != 0))
    inside = np.flatnonzero(seen == given[first]) - first
    before = oldest - np.flatnonzero(given == seen[oldest])
    starts = np.unique(np.r_[before[before < 0][:_PLACES_TO_TRY], inside[:_PLACES_TO_TRY]])
    found: list[int] = []
    for start in starts[starts >= -n_forgotten].tolist():
        soon = _overlap(seen[: max(start, 0) + _SURE_ROWS], given, start)
        if np.array_equal(*soon) and np.array_equal(*_overlap(seen, given, start)):
            found.append(start)
            if (start == -n_forgotten and start + len(given) >= len(seen)) or len(found) > 1:
                break
    return found


def _revised_start(seen: Hashes, given: Hashes, n_forgotten: int) -> list[int]:
    """The place where nearly all of the rows fit, as when a few have been corrected."""
    _, ours, theirs = np.intersect1d(seen, given, return_indices=True)
    starts, votes = np.unique(ours - theirs, return_counts=True)
    if votes.max(initial=0) < _RUN or (start := int(starts[votes.argmax()])) < -n_forgotten:
        return []
    return [start] if np.equal(*_overlap(seen, given, start)).mean() > 0.8 else []


def _runs(hashes: Hashes, length: int) -> Hashes:
    if len(hashes) < length:
        return hashes[:0]
    factors = pd.util.hash_array(np.arange(length)) | np.uint64(1)
    return np.lib.stride_tricks.sliding_window_view(hashes, length) @ factors


def _repeats_itself(rows: Hashes, length: int = 2 * _RUN) -> bool:
    runs = _runs(rows, length)
    return len(np.unique(runs)) < 0.9 * len(runs)


def rows_back(
    seen: Hashes, given: Hashes, *, n_forgotten: int = 0, n_cells: int, doubt: Doubt = "ask"
) -> int:
    """How far before the end of the seen rows the given ones start: 0 if they are all new.

    `n_forgotten` rows came before the seen ones, and each row has `n_cells` values.
    """
    if not seen.any() or not given.any():
        return 0
    starts = _exact_starts(seen, given, n_forgotten) or _revised_start(seen, given, n_forgotten)
    matched = _overlap(seen, given, starts[0])[0] if starts else seen[:0]
    back, known = len(seen) - starts[0] if starts else 0, seen[seen != 0]
    is_whole = back == n_forgotten + len(seen) <= len(given)
    # Where the rows go round in a cycle, one more turn of it is no repeat.
    is_sure = len(starts) == 1 and (is_whole or not _repeats_itself(np.r_[known, given[back:]]))
    if doubt == "new":
        changes = matched[1:][matched[1:] != matched[:-1]]
        is_sure = is_sure and len(changes) + 1 >= _SURE_ROWS
        return back * (is_sure and not _repeats_itself(changes, len(changes) // 2))

    # A few values may match by chance, and more so where they often recur.
    if is_distinct := len(np.unique(known)) > 0.99 * len(known):
        is_telling = len(matched) * n_cells >= _TELLING_CELLS
    else:
        is_telling = len(np.unique(_runs(matched, _RUN // 2))) > _RUN // 2
    if is_whole or (is_sure and is_telling):
        return back
    if is_telling or _looks_familiar(seen, given, is_distinct):
        raise UnsureError(int(np.isin(given, known).argmax()))
    return 0


def _looks_familiar(seen: Hashes, given: Hashes, is_distinct: bool) -> bool:
    """Whether rows that fit no one place may still have been seen."""
    lengths = range(1, min(len(given), _RUN) + 1)
    if any(given[:n].any() and np.array_equal(seen[-n:], given[:n]) for n in lengths):
        return is_distinct or len(given) <= _RUN
    if is_distinct:
        n_repeated = np.isin(given[given != 0], seen).sum()
        return bool(n_repeated >= max(3, min(len(given) / 10, len(seen) / 2)))
    runs = np.unique(_runs(given, 2 * _RUN))
    return len(runs) >= _SURE_ROWS and bool(np.isin(runs, _runs(seen, 2 * _RUN)).mean() > 0.5)


def unsure(place: str, all_new: str) -> ValueError:
    return ValueError(
        f"{place} and on: the model has learned such rows before, and with no dates it cannot "
        "tell which are new. Give the whole history and the new rows after it, or only the new "
        f"rows with {all_new}."
    )
