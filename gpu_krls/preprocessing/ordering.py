"""Put each segment's rows in a fixed random order, which does not depend on the given order.

Nor does it depend on the codes of categorical levels, which are hashes of the levels' names.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpu_krls.engines.arrays import move_like
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.preprocessing.segments import Columns, Segments, get_max_cells
from gpu_krls.training.arrays import on_host

_SORTING_OUTPUTS = 32
_MAX_REFINEMENT_STEPS = 16  # A chain of levels could need a step for each.


def shuffle_segments(segments: Segments) -> Integers:
    """Return an order for `segments.rows`. Segments of one length get the same permutation."""
    lengths, length_index = np.unique(segments.counts, return_inverse=True)
    permutations = [np.random.default_rng(0).permutation(length) for length in lengths.tolist()]
    if len(segments) == 1:
        return permutations[0]
    ranks = Segments.from_lists(permutations).take(length_index).rows
    return ranks + np.repeat(segments.starts, segments.counts)


def mix_rows(
    X: Columns, Y: Columns, segments: Segments, weights: Floats, categories: Sequence[int]
) -> tuple[Segments, Floats, Integers]:
    """Merge equal rows, and shuffle. `weights` are by row, and those returned by position.

    The first rows fill the dictionary, so they must come from all over the table. Also returns
    how many rows were merged at each position.
    """
    rows, is_first = _sort_rows(X, Y, segments)
    merged = segments.with_rows(rows).select(is_first)
    merged_weights = weights.take(rows)
    if len(merged.rows) < len(rows):
        merged_weights = np.add.reduceat(merged_weights, np.flatnonzero(is_first))
    order = shuffle_segments(merged)
    if len(categories) and len(order):
        order = _sort_without_codes(X, Y, merged, merged_weights, categories).take(order)
    merged_counts = np.ones(len(order), np.int64)
    if len(order) < len(rows):
        merged_counts = np.diff(np.flatnonzero(is_first), append=len(rows)).take(order)
    return merged.with_rows(merged.rows.take(order)), merged_weights.take(order), merged_counts


def classify_rows(
    X: Columns, Y: Columns, segments: Segments, categories: Sequence[int]
) -> Integers:
    """Return each position's dense rank by segment, numeric features and targets."""
    numeric = np.delete(np.arange(len(X)), categories).tolist()
    columns = [(X, index) for index in numeric]
    columns += [(Y, index) for index in range(min(len(Y), _SORTING_OUTPUTS))]
    classes = segments.owners
    for table, index in columns:
        if len(tied := _find_tied_positions(classes)):
            keys = np.zeros(len(classes))
            keys[tied] = _as_keys(table.gather(segments.rows[tied], slice(index, index + 1))[0])
            classes = _split_classes(classes, tied, keys)
    return classes


def _find_tied_positions(classes: Integers) -> Integers:
    return np.flatnonzero(np.bincount(classes)[classes] > 1)


def _split_classes(classes: Integers, tied: Integers, keys: np.ndarray) -> Integers:
    """Return the dense ranks by class and key. Only the positions in `tied` share a class."""
    order = tied[np.lexsort((keys[tied], classes[tied]))]
    is_same_class = classes[order[1:]] == classes[order[:-1]]
    is_split = np.r_[False, is_same_class & (keys[order[1:]] != keys[order[:-1]])]
    split_counts = np.bincount(classes[order[is_split]], minlength=classes.max() + 1)
    result = classes + (split_counts.cumsum() - split_counts)[classes]
    result[order] = classes[order] + is_split.cumsum()
    return result


def _sort_without_codes(
    X: Columns, Y: Columns, segments: Segments, weights: Floats, categories: Sequence[int]
) -> Integers:
    """Return an order for distinct rows: by numeric features, targets, weights and then levels.

    Levels are compared by colour refinement: a level's key is a hash of the classes of its rows.
    Rows that still tie have levels that the data does not distinguish, and keep their order.
    """
    classes = classify_rows(X, Y, segments, categories)
    if len(tied := _find_tied_positions(classes)):
        # In single precision, since a merged weight's rounding depends on the order of its terms.
        fractions = weights / segments.reduce(np.maximum, weights)[segments.owners]
        classes = _split_classes(classes, tied, fractions.astype(np.float32))
    if not len(tied := _find_tied_positions(classes)):
        return np.argsort(classes)
    levels = []
    for feature in categories:
        codes = pd.factorize(X.gather(segments.rows, slice(feature, feature + 1))[0])[0]
        levels.append(pd.factorize(codes * len(segments) + segments.owners)[0])
    for _ in range(_MAX_REFINEMENT_STEPS):
        first_classes = segments.reduce(np.minimum, classes)[segments.owners]
        row_hashes = pd.util.hash_array(classes - first_classes + 1)
        keys = np.zeros(len(classes), np.uint64)
        for level_of_row in levels:
            level_hashes = np.zeros(level_of_row.max() + 1, np.uint64)
            np.add.at(level_hashes, level_of_row, row_hashes)
            keys[tied] = pd.util.hash_array(keys[tied] + level_hashes[level_of_row[tied]])
        last_class = classes.max()
        classes = _split_classes(classes, tied, keys)
        tied = _find_tied_positions(classes)
        if classes.max() == last_class or not len(tied):
            break
    return np.argsort(classes, kind="stable")


def _as_keys(values: Array) -> Array:
    """A missing value sorts last, and equals another."""
    return np.where(np.isnan(values), np.inf, values)


def _sort_rows(X: Columns, Y: Columns, segments: Segments) -> tuple[Integers, np.ndarray]:
    """Sort each segment lexicographically. Also returns whether a row differs from the last.

    Only rows that tie in the first column are sorted by the others.
    """
    rows = np.empty_like(segments.rows)
    is_first = np.ones(len(rows), bool)
    for block in segments.iterate_blocks(get_max_cells(X.values)):
        block_rows = block.gather(segments.rows)
        keys = _as_keys(X.gather(block_rows, slice(1))[0])
        is_padded = not block.is_valid.all()
        if is_padded:
            keys = np.where(move_like(block.is_valid, keys), keys, np.nan)
        order = np.argsort(keys, axis=1)
        order += move_like(keys.shape[1] * np.arange(len(keys))[:, None], keys)
        keys = keys.take(order)
        valid: Any = block.is_valid if is_padded else slice(None)
        rows[block.positions[valid]] = block_rows.take(on_host(order))[valid]
        is_first[block.positions[:, 1:][on_host(keys[:, 1:] == keys[:, :-1])]] = False
    tied = np.flatnonzero(~is_first | np.r_[~is_first[1:], False])
    if not len(tied):
        return rows, is_first
    tied_rows = rows[tied]
    labels = _as_keys(Y.gather(tied_rows, slice(_SORTING_OUTPUTS)))
    features = _as_keys(X.gather(tied_rows, slice(1, None)))
    runs = move_like(is_first[tied].cumsum()[None].astype(float), features)
    keys = np.concatenate([runs, features, move_like(labels, features)])
    order = np.lexsort(keys[::-1])
    keys = keys.take(order, axis=1)
    rows[tied] = tied_rows[on_host(order)]
    is_first[tied[1:]] = on_host((keys[:, 1:] != keys[:, :-1]).any(axis=0))
    if len(Y) > _SORTING_OUTPUTS and len(equal := np.flatnonzero(~is_first)):
        is_first[equal] = (Y.gather(rows[equal]) != Y.gather(rows[equal - 1])).any(axis=0)
    return rows, is_first
