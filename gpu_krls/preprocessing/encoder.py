"""Learn each segment's encoding from its own rows: medians, marks of gaps, and levels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpu_krls.engines.arrays import has_nan
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.preprocessing.duplicates import count_copies
from gpu_krls.preprocessing.encoding import Encoding
from gpu_krls.preprocessing.level_effects import MAX_CENTER_COUNT, LevelRows, fit_level_effects
from gpu_krls.preprocessing.ordering import classify_rows
from gpu_krls.preprocessing.segments import Columns, Segments, concatenate_each, sort_block
from gpu_krls.training.arrays import on_host
from gpu_krls.training.scaling import SAMPLE_ROWS, mean_and_deviation

_FEW_LEVELS = 16  # always get an input each
_MIN_ROWS_PER_LEVEL = 5
_MAX_FURTHER_INPUTS = 256  # for the columns of more than _FEW_LEVELS
_MAX_CELLS = 2**25
_MAX_OUTPUTS = 8
_MAX_BLOCK_CELLS = 2**20


class CrossedMeans(NamedTuple):
    """What training rows have in place of their level's mean, which holds their own target."""

    rows: Integers
    inputs: Integers
    values: Floats


class _Levels(NamedTuple):
    """One column's pairs of a segment and a level, in ascending order."""

    feature: int
    owners: Integers
    codes: Floats
    pair_of_row: Integers
    first_positions: Integers


def fit_encoding(
    X: Columns,
    Y: Columns,
    segments: Segments,
    weights: Floats,
    merged_counts: Integers,
    categories: Sequence[int],
) -> tuple[Encoding, CrossedMeans]:
    """The rows of each segment must be in random order, if it is longer than a sample.

    `weights` and `merged_counts`, the number of equal rows that were merged, are by position.
    """
    parts = _fit_numbers(X, segments, categories)
    levels = [_find_levels(X, segments, feature) for feature in categories]
    level_counts = np.zeros((len(segments), len(levels)), np.int64)
    for index, column in enumerate(levels):
        level_counts[:, index] = np.bincount(column.owners, minlength=len(segments))
    has_too_many = _find_too_many(level_counts, segments.counts)
    for index, column in enumerate(levels):
        # In order of first appearance, which does not depend on the levels' codes.
        pairs = np.argsort(column.first_positions)
        pairs = pairs[~has_too_many[column.owners[pairs], index]]
        counts = level_counts[:, index] * ~has_too_many[:, index]
        ones = np.ones(counts.sum(), np.int64)
        parts.append(_create_inputs(column, counts, ones, pairs, ones.astype(float)))
    encoding = _concatenate_inputs(parts)
    no_rows = np.empty(0, np.int64)
    crossed = [CrossedMeans(no_rows, no_rows, np.empty(0))]
    if not has_too_many.any():
        return encoding, crossed[0]
    parts = [encoding]
    input_counts = encoding.input_counts.copy()
    columns = np.flatnonzero(has_too_many.any(axis=0))
    copy_counts = _count_independent_copies(X, Y, segments, weights, merged_counts, categories)
    encoded_levels = [levels[index] for index in columns]
    effects = _compute_level_effects(
        X, Y, segments, weights, copy_counts, encoding, encoded_levels, has_too_many[:, columns]
    )
    for output_effects in effects:
        for index, means, crossed_means in zip(columns, *output_effects, strict=True):
            column = levels[index]
            is_used = has_too_many[:, index]
            pairs = np.flatnonzero(is_used[column.owners])
            counts = level_counts[is_used, index]
            values = means[column.first_positions[pairs]]
            parts.append(_create_inputs(column, 1 * is_used, counts, pairs, values))
            positions = np.flatnonzero(is_used[segments.owners])
            inputs = input_counts[segments.owners[positions]]
            crossed.append(CrossedMeans(segments.rows[positions], inputs, crossed_means[positions]))
            input_counts += is_used
    return _concatenate_inputs(parts), CrossedMeans(
        *map(np.concatenate, zip(*crossed, strict=True))
    )


def group_rows_by_level(
    inputs: Floats, encoding: Encoding, sample: Segments, segment_indices: Integers
) -> Segments:
    """Sort each list of `sample` by its largest one-hot feature, if that has many levels.

    A random chunk has too few rows of each such level to show how the target varies within one.
    `inputs` is the encoded table, and `segment_indices` has each list's segment of `encoding`.
    """
    if np.count_nonzero(encoding.n_levels == 1) <= _FEW_LEVELS:
        return sample
    is_one_hot = encoding.pad(encoding.n_levels == 1)[segment_indices]
    features = encoding.pad(encoding.feature)[segment_indices]
    level_counts = np.zeros((len(sample), encoding.feature_count), np.int64)
    np.add.at(level_counts, (np.arange(len(sample))[:, None], features), is_one_hot)
    is_key = is_one_hot & (features == level_counts.argmax(axis=1, keepdims=True))
    is_key &= level_counts.max(axis=1, keepdims=True) > _FEW_LEVELS
    levels = (inputs[sample.rows] * is_key[sample.owners]).argmax(axis=1)
    return sample.with_rows(sample.rows[np.lexsort((levels, sample.owners))])


def _concatenate_inputs(parts: list[Encoding]) -> Encoding:
    """Give each segment its inputs from all the parts."""
    if len(parts) == 1:
        return parts[0]
    inputs, order = concatenate_each(*(part.inputs_by_segment for part in parts))
    return Encoding.join(parts).take_inputs(inputs.with_rows(order))


def _fit_numbers(X: Columns, segments: Segments, categories: Sequence[int]) -> list[Encoding]:
    """Return the numeric inputs, and the marks of those that are missing in some rows."""
    has_missing = has_nan(X.values)
    sample = segments if has_missing else segments.truncate(SAMPLE_ROWS)
    medians = np.zeros((len(segments), len(X)))
    is_marked = np.zeros(medians.shape, bool)
    for block, columns, values in X.iterate(sample):
        ordered = sort_block(values, block)
        counts = (~np.isnan(ordered)).sum(axis=-1, keepdims=True)
        middle = np.concatenate([np.maximum(counts - 1, 0) // 2, counts // 2], axis=-1)
        halves = on_host(np.take_along_axis(ordered, middle, -1)) / 2
        medians[block.indices, columns] = np.nan_to_num(halves.sum(axis=-1)).T
        if has_missing:
            counts = on_host(counts)[..., 0]
            is_marked[block.indices, columns] = ((counts > 0) & (counts < block.counts)).T
    numeric = np.delete(np.arange(len(X)), categories)
    input_counts = np.full(len(segments), len(numeric))
    features = np.tile(numeric, len(segments))
    parts = [Encoding.from_numbers(features, medians[:, numeric].ravel(), input_counts)]
    if len(marked := np.nonzero(is_marked)[1]):
        counts = is_marked.sum(axis=1)
        parts.append(Encoding.from_numbers(marked, np.zeros(len(marked)), counts, is_mark=True))
    return parts


def _find_levels(X: Columns, segments: Segments, feature: int) -> _Levels:
    cells = X.gather(segments.rows, slice(feature, feature + 1))[0]
    codes, code_of_row = np.unique(cells, return_inverse=True)
    keys = segments.owners * len(codes) + code_of_row
    pairs, first_positions, pair_of_row = np.unique(keys, return_index=True, return_inverse=True)
    owners, code_indices = np.divmod(pairs, len(codes))
    return _Levels(feature, owners, codes[code_indices], pair_of_row, first_positions)


def _find_too_many(level_counts: Integers, row_counts: Integers) -> np.ndarray:
    """By segment and column: whether its levels are too rare, or too many, to get an input each.

    Only an input of its own lets a level have its own slopes and shape.
    """
    order = np.argsort(level_counts, axis=1, kind="stable")
    sizes = np.take_along_axis(level_counts, order, 1)
    sizes = sizes * (sizes > _FEW_LEVELS)
    max_inputs = np.minimum(_MAX_FURTHER_INPUTS, _MAX_CELLS / row_counts[:, None])
    fits = (_MIN_ROWS_PER_LEVEL * sizes <= row_counts[:, None]) & (sizes.cumsum(1) <= max_inputs)
    has_too_many = np.zeros(level_counts.shape, bool)
    np.put_along_axis(has_too_many, order, ~fits & (sizes > 0), 1)
    return has_too_many


def _create_inputs(
    column: _Levels,
    input_counts: Integers,
    level_counts: Integers,
    pairs: Integers,
    values: Floats,
) -> Encoding:
    """Inputs that have `values` for the levels of `pairs`, and 0 for any other."""
    count = len(level_counts)
    return Encoding(
        feature=np.full(count, column.feature),
        fill=np.zeros(count),
        is_mark=np.zeros(count, bool),
        n_levels=level_counts,
        levels=column.codes[pairs],
        values=values,
        input_counts=input_counts,
    )


def _standardize(values: Floats, is_valid: np.ndarray) -> Floats:
    """For (segments, rows, columns). The padding, and a constant column, become 0."""
    mean, std = mean_and_deviation(values, weights=is_valid.astype(float))
    return (values - mean[:, None]) / np.where(std > 0, std, np.inf)[:, None] * is_valid[..., None]


def _gather_inputs(X: Columns, encoding: Encoding, rows: Integers, owners: Integers) -> Floats:
    """Return (segments, rows, inputs), with 0 beyond a segment's own inputs."""
    input_counts = encoding.input_counts[owners]
    if not (max_inputs := input_counts.max()):
        return np.zeros((*rows.shape, 0))
    cells = X.gather(rows.ravel()).T
    inputs = encoding.encode(cells, owners.repeat(rows.shape[1]))
    if inputs is cells:  # `encode` returned all the features, including the categorical ones.
        inputs = cells[:, encoding.feature[:max_inputs]]
    is_own = np.arange(max_inputs) < input_counts[:, None, None]
    return np.where(is_own, inputs[:, :max_inputs].reshape(*rows.shape, -1), 0)


def _compute_level_effects(
    X: Columns,
    Y: Columns,
    segments: Segments,
    weights: Floats,
    copy_counts: Integers,
    encoding: Encoding,
    levels: list[_Levels],
    is_encoded: np.ndarray,
) -> Floats:
    """Return (outputs, 2, columns, positions): the results of `fit_level_effects`.

    `encoding` has the other inputs. `is_encoded` is by segment and by column of `levels`.
    """
    outputs = slice(None, None, -(-len(Y) // _MAX_OUTPUTS))
    effects = np.zeros((len(range(len(Y))[outputs]), 2, len(levels), len(segments.rows)))
    first_positions = np.array([column.first_positions[column.pair_of_row] for column in levels])
    first_ranks = segments.ranks[first_positions]
    indices = np.flatnonzero(is_encoded.any(axis=1))
    positions = segments.with_rows(np.arange(len(segments.rows))).take(indices)
    cells_per_row = encoding.input_counts.max() + len(X) + MAX_CENTER_COUNT
    for block in positions.iterate_blocks(_MAX_BLOCK_CELLS / cells_per_row):
        block_positions = positions.rows[block.positions]
        rows = segments.rows[block_positions]
        owners = indices[block.indices]
        inputs = _standardize(_gather_inputs(X, encoding, rows, owners), block.is_valid)
        for output, targets in enumerate(Y.gather(rows, outputs)):
            is_observed = block.is_valid & ~np.isnan(targets)
            targets = _standardize(np.nan_to_num(targets)[..., None], is_observed)[..., 0]
            counts = np.where(is_observed, copy_counts[block_positions], 0.0)
            row_weights = weights[block_positions] * is_observed
            totals = row_weights.sum(axis=1, keepdims=True)
            row_weights /= np.where(totals > 0, totals, 1)
            row_weights *= counts.sum(axis=1, keepdims=True)
            level_rows = LevelRows(
                first_ranks[:, block_positions], is_encoded[owners].T, row_weights, counts
            )
            result = fit_level_effects(inputs, targets, level_rows)
            effects[output][..., block_positions[block.is_valid]] = result[..., block.is_valid]
    return effects


def _count_independent_copies(
    X: Columns,
    Y: Columns,
    segments: Segments,
    weights: Floats,
    merged_counts: Integers,
    categories: Sequence[int],
) -> Integers:
    """Return how many independent observations each merged row stands for.

    Duplicates count as one, so that their target cannot leak. But if another row has the same
    numeric features and targets, those are discrete, and rows are equal by chance. Holding out all
    of a level's rows with one target value would then reveal that value.
    """
    copy_counts = count_copies(segments, weights, merged_counts)
    copy_counts //= segments.reduce(np.gcd, copy_counts)[segments.owners]
    if (copy_counts == 1).all():
        return copy_counts
    classes = classify_rows(X, Y, segments, categories)
    return np.where(np.bincount(classes)[classes] > 1, copy_counts, 1)
