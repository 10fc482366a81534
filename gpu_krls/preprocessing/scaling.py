"""Each segment's scaling, with and without the squashing of heavy tails."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_krls.data.outliers import FAR
from gpu_krls.engines.arrays import move_like
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.preprocessing.segments import Block, Columns, Segments, sort_block, take_ranks
from gpu_krls.training.arrays import on_host
from gpu_krls.training.scaling import SAMPLE_ROWS, Scaling

_HEAVY_REACH = 6  # A column that reaches so many standard deviations has a heavy tail.
_KNEE = 2  # standard deviations, from which squashing bends
_MIN_STD_FRACTION = 1 / 3000  # of a column's range
_CLIPPING_FRACTIONS = np.array([0.02, 0.98])
_TAIL_FRACTIONS = np.array([0.01, 0.1, 0.5, 0.9, 0.99])
_DECILE_RANGE = 2.56  # of a standard normal distribution


class Options(NamedTuple):
    """The settings that preprocessing reads, with a value for each segment."""

    is_adaptive: NDArray[np.bool_]
    drops_outliers: NDArray[np.bool_]  # only if it is adaptive
    scales: NDArray[np.bool_]
    may_squash: NDArray[np.bool_]
    has_open_width: NDArray[np.bool_]
    max_rows: Integers  # that calibrate


class Statistics(NamedTuple):
    """Arrays of shape (..., segments, columns)."""

    mean: Floats
    std: Floats
    ends: Floats  # the lowest and the highest value
    has_two_values: NDArray[np.bool_]
    tails: Floats  # the quantiles at _TAIL_FRACTIONS


def compute_statistics(
    X: Columns, segments: Segments, weights: Floats, options: Options
) -> Statistics:
    """`weights` are by position. Quantiles come from each segment's first rows."""
    shape = len(segments), len(X)
    tails = np.zeros((len(_TAIL_FRACTIONS), *shape))
    limits = np.array([-np.inf, np.inf])[:, None, None] * np.ones(shape)
    sample_counts = SAMPLE_ROWS * (options.drops_outliers | options.may_squash)
    for block, columns, values in X.iterate(segments.truncate(sample_counts)):
        ordered = sort_block(values, block)
        tails[:, block.indices, columns] = _interpolate_quantiles(ordered, block).T
        ranks = np.rint(_CLIPPING_FRACTIONS * (block.counts[:, None] - 1)).astype(np.int64)
        low, high = on_host(take_ranks(ordered, ranks)).T
        # A few far values would set a column's scale, and squeeze all the others together.
        is_clipped = (high > low) & options.drops_outliers[block.indices, None]
        reach = np.where(is_clipped, FAR * (high - low), np.inf)
        limits[:, block.indices, columns] = low - reach, high + reach
    mean, std = np.zeros((2, *shape))
    ends = np.zeros((2, *shape))
    has_two_values = np.zeros(shape, bool)
    for block, columns, values in X.iterate(segments):
        index = block.indices, columns
        low = values.min(axis=-1, keepdims=True)
        high = values.max(axis=-1, keepdims=True)
        has_two_values[index] = on_host(((values == low) | (values == high)).all(axis=-1)).T
        ends[:, *index] = on_host(np.concatenate([low, high], axis=-1)).T
        if (ends[0][index] < limits[0][index]).any() or (ends[1][index] > limits[1][index]).any():
            lower, upper = move_like(limits[:, *index].swapaxes(1, 2)[..., None], values)
            values, low, high = (
                np.minimum(np.maximum(v, lower), upper) for v in (values, low, high)
            )
        if columns.start == 0:
            fractions = move_like(_normalize_weights(block, weights), values)
        mean[index], std[index] = _compute_moments(values, low, high, fractions)
    return Statistics(mean, std, ends, has_two_values, tails)


def compute_ends(table: Columns, segments: Segments) -> Floats:
    """Return (2, segments, columns): the lowest and the highest value. NaN for an empty segment."""
    ends = np.full((2, len(segments), len(table)), np.nan)
    for block, columns, values in table.iterate(segments):
        is_missing = np.isnan(values)
        ends[0, block.indices, columns] = on_host(np.where(is_missing, np.inf, values).min(-1)).T
        ends[1, block.indices, columns] = on_host(np.where(is_missing, -np.inf, values).max(-1)).T
    return ends


def compute_target_means(Y: Columns, segments: Segments, weights: Floats) -> Floats:
    """Return (segments, outputs). Missing targets are left out, and constant ones are exact."""
    means = np.zeros((len(segments), len(Y)))
    for block, columns, values in Y.iterate(segments):
        block_weights = block.gather(weights) * block.is_valid
        origins = values[..., :1]
        if (is_missing := np.isnan(values)).any():
            block_weights = block_weights * ~is_missing
            origins = np.nan_to_num(
                np.take_along_axis(values, is_missing.argmin(-1)[..., None], -1)
            )
            values = np.where(is_missing, origins, values)
        totals = np.einsum("...i,...i", values - origins, block_weights)
        shifts = totals / np.maximum(block_weights.sum(axis=-1), np.finfo(float).tiny)
        means[block.indices, columns] = (origins[..., 0] + shifts).T
    return means


def create_scaling(
    statistics: Statistics, offset: Floats, feature: Integers, is_input: NDArray, options: Options
) -> Scaling:
    """`is_input` is False for the columns beyond a segment's own inputs."""
    is_adaptive = options.is_adaptive[:, None]
    scales = options.scales[:, None]
    value_range = statistics.ends[1] - statistics.ends[0]
    std = statistics.std * is_input
    # The floor bounds the linear kernel, whose rounding would otherwise pass the threshold.
    floor = _MIN_STD_FRACTION * value_range * (std > 0)
    std = np.where(is_adaptive & scales, np.maximum(std, floor), std)
    # Standardised, each one-hot column would count for as much as a whole feature.
    spread = np.where(is_adaptive & statistics.has_two_values, value_range, std)
    spread = np.where(scales & (std > 0), spread, 1)
    # With a given width and no scaling nothing depends on the rows, so more splits share a pass.
    needs_variance = scales | is_adaptive | options.has_open_width[:, None]
    return Scaling(
        center=np.where(scales & is_input, statistics.mean, 0),
        spread=spread,
        variance=np.where(needs_variance, std / spread, 0) ** 2,
        offset=np.where(scales, offset, 0),
        squash=np.zeros(spread.shape),
        feature=feature,
        learned=np.tile(Scaling._field_defaults["learned"], (len(spread), 1)),
    )


def create_squashed_scaling(
    X: Columns,
    segments: Segments,
    statistics: Statistics,
    ends: Floats,
    plain: Scaling,
    may_squash: NDArray[np.bool_],
) -> Scaling:
    """`ends` include the outliers. `may_squash` is by segment and column."""
    lowest, low, median, high, highest = statistics.tails
    std = np.where(high > low, (high - low) / _DECILE_RANGE, np.inf)
    is_heavy = may_squash & (np.abs(ends - median).max(axis=0) > _HEAVY_REACH * std)
    if not is_heavy.any():
        return plain
    squash = is_heavy / (_KNEE * np.maximum(std, _MIN_STD_FRACTION * (highest - lowest)))
    spread = plain.spread.copy()
    for block, columns, values in X.iterate(segments.truncate(SAMPLE_ROWS * is_heavy.any(axis=1))):
        index = block.indices, columns
        center, factor = (move_like(part[index].T[..., None], values) for part in (median, squash))
        squashed = np.arcsinh((values - center) * factor)
        low, high = squashed.min(axis=-1, keepdims=True), squashed.max(axis=-1, keepdims=True)
        fractions = move_like(block.is_valid / block.counts[:, None], values)
        squashed_std = _compute_moments(squashed, low, high, fractions)[1]
        spread[index] = np.divide(squashed_std, squash[index], spread[index], where=is_heavy[index])
    center = np.where(is_heavy, median, plain.center)
    return plain._replace(center=center, spread=spread, squash=squash)


def _normalize_weights(block: Block, weights: Floats) -> Floats:
    """Return (segments, length): fractions that sum to 1, with 0 for the padding."""
    fractions = block.gather(weights) * block.is_valid
    fractions /= fractions.sum(axis=1, keepdims=True)
    return fractions


def _compute_moments(values: Array, low: Array, high: Array, fractions: Array) -> Floats:
    """From (columns, segments, length) to the mean and the std, of (segments, columns) each.

    `low` and `high` are the ends of `values`. A std that is mere rounding becomes 0.
    """
    # Scaled first, since squares of huge or tiny values leave the range of float64.
    reach = np.maximum(high - low, np.finfo(float).tiny)
    scaled = values - low
    scaled *= 1 / reach
    mean = scaled[:, :, None] @ fractions[:, :, None]
    scaled -= mean[..., 0]
    scaled *= scaled
    std = np.sqrt(scaled[:, :, None] @ fractions[:, :, None])[..., 0] * reach
    std = np.where(std > 4 * np.finfo(float).eps * np.abs(low), std, 0.0)
    return on_host(np.concatenate([low + mean[..., 0] * reach, std], axis=-1)).T


def _interpolate_quantiles(ordered: Array, block: Block) -> Floats:
    exact_ranks = _TAIL_FRACTIONS * (block.counts[:, None] - 1)
    ranks = np.hstack([np.floor(exact_ranks), np.ceil(exact_ranks)]).astype(np.int64)
    below, above = np.split(on_host(take_ranks(ordered, ranks)), 2, axis=-1)
    return below + exact_ranks % 1 * (above - below)
