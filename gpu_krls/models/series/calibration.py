"""What series' values decide: their scaling, lags, differences, widths and penalty."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from gpu_krls.data.ragged import RaggedArray, group_by_length
from gpu_krls.data.season import find_seasons
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.series.clipping import clip_outliers
from gpu_krls.models.series.defaults import lags_for, limit_lags
from gpu_krls.models.series.tuning import validate_penalties, with_learned
from gpu_krls.models.series.windows import (
    Difference,
    Mask,
    as_difference,
    differenced,
    summed,
)
from gpu_krls.training.runner import Runner
from gpu_krls.training.scaling import Scaling, mean_and_deviation
from gpu_krls.training.setting_table import is_auto
from gpu_krls.training.settings import Settings, is_tuned

RECENT_CHANGES = 9
_GROWTH = 4  # of the changes, that a calibration no longer serves
_ROWS_AT_ONCE = 2**16
# An outlier's own error makes up most of both candidates' errors, so a near tie is noise.
_MAX_UNCLIPPED_ERROR_RATIO = 0.95


class SeriesCalibration(NamedTuple):
    lags: int
    difference: Difference
    scaling: Scaling
    settled: bool  # whether later values can no longer change it
    change_limit: float  # Changes that stay above this call for a new calibration.
    n_unused: int = 0  # the last rows, on which it does not depend


class CalibrationBatch(NamedTuple):
    """The fields of `SeriesCalibration`, with an element per series."""

    lags: Integers
    difference_indices: Integers  # into `list_differences(settings)`
    scalings: Scaling
    settled: Mask
    change_limits: Floats
    unused_counts: Integers


class _Statistics(NamedTuple):
    """Of each series' calibration rows."""

    difference_indices: Integers
    mean: Floats  # (series, columns), of the differenced rows
    std: Floats
    offset: Floats  # (series, outputs)
    settled: Mask
    change_limits: Floats
    unused_counts: Integers


def list_differences(settings: Settings) -> list[Difference]:
    """Return the differences among which calibration selects."""
    if is_auto(settings["difference"]):
        return [(), (1,)]
    return [as_difference(settings["difference"])]


def has_outgrown(y: Floats, limit: ArrayLike) -> Mask:
    """Whether most of the last RECENT_CHANGES changes along the last axis exceed `limit`."""
    y = y[..., -RECENT_CHANGES - 1 :]
    return np.add.reduce(np.abs(y[..., 1:] - y[..., :-1]) > limit, axis=-1) > RECENT_CHANGES // 2


def find_outgrown(values: RaggedArray, limits: Floats, change_counts: Integers) -> Mask:
    """As `has_outgrown`, for the last `change_counts[i]` changes of series i."""
    tails = values.take_columns(slice(1)).take_last(change_counts + 1).pack(2)
    y = tails.rows[:, 0]
    is_large = np.abs(y[1:] - y[:-1]) > limits.repeat(tails.counts + 2)[1:]
    return np.add.reduceat(is_large, tails.starts - 2, dtype=np.int64) > change_counts // 2


def _start_of_changes(y: Floats) -> tuple[Integers, Mask]:
    """Per row, the last known value before the first change, or 0. Also whether there is one."""
    known = ~np.isnan(y)
    changed = known & (y != y[np.arange(len(y)), known.argmax(axis=1), None])
    first_change = changed.argmax(axis=1)
    times = np.arange(first_change.max() + 1)
    is_before = known[:, : len(times)] & (times < first_change[:, None])
    return (times * is_before).max(axis=1), changed.any(axis=1)


def _end_of_quiet(y: Floats, start: Integers) -> Integers:
    """Per row, where the changes reach a good part of their latest size, if they were far less."""
    if y.shape[1] <= 3 * RECENT_CHANGES:
        return start
    sizes = np.abs(np.diff(y))
    sizes[np.isnan(sizes) | (np.arange(y.shape[1] - 1) < start[:, None])] = 0
    latest = np.median(sizes[:, -RECENT_CHANGES:], axis=1)
    end = np.argmax(sizes > latest[:, None] / 2, axis=1)
    before = (sizes[:, : end.max()] * (np.arange(end.max()) < end[:, None])).sum(axis=1)
    is_long = (end - start >= 2 * RECENT_CHANGES) & (sizes.shape[1] - start >= 3 * RECENT_CHANGES)
    return np.where(is_long & (_GROWTH * before < latest * (end - start)), end, start)


def _first_complete(block: Floats, most: int | None) -> tuple[Floats, Mask]:
    """Each series' first rows that lack nothing, and which places hold one. The rest repeat."""
    is_complete = np.logical_and.reduce(block == block, axis=2)
    if is_complete.all():
        return block[:, :most], is_complete[:, :most]
    is_real = np.arange(block.shape[1]) < is_complete.sum(axis=1, dtype=np.int32)[:, None]
    first_rows = block[np.arange(len(block)), is_complete.argmax(axis=1), None]
    rows = np.where(is_real[:, :1, None], first_rows, 0).repeat(block.shape[1], axis=1)
    for column in range(block.shape[2]):
        rows[:, :, column][is_real] = block[:, :, column][is_complete]
    return rows[:, :most], is_real[:, :most]


def _are_persistent(y: Floats, is_real: Mask) -> Mask:
    """Whether each trends or wanders, and so will leave the range that it has shown."""
    y = (y - y[:, :1]) / np.maximum(np.ptp(y, axis=1, keepdims=True), np.finfo(float).tiny)
    times, counts = np.broadcast_to(np.arange(y.shape[1]), y.shape), is_real.sum(axis=1)
    mean, spread = mean_and_deviation(np.dstack([y, times]), weights=is_real)
    changes = np.diff(y, prepend=0)[:, :, None]
    wanders = mean_and_deviation(changes, weights=is_real & (times > 0))[1][:, 0] < spread[:, 0]
    product = ((y - mean[:, :1]) * (times - mean[:, 1:]) * is_real).sum(axis=1)
    return (counts >= 4) & (wanders | (np.abs(product) > 0.3 * counts * spread.prod(axis=1)))


def _are_wandering(y: Floats, counts: Integers) -> Mask:
    """Return whether each row's quarters have distant means, or its last values a new level.

    Row i has `counts[i]` values, and is padded with its first value.
    """
    extent = np.ptp(y, axis=1, keepdims=True)
    y = (y - y[:, :1]) / np.where(extent > 0, extent, 1)
    means = sliding_window_view(y, 5, axis=1) @ np.full(5, 1 / 5)
    is_early = np.arange(means.shape[1]) < counts[:, None] - 24
    low = means.min(axis=1, where=is_early, initial=np.inf)
    high = means.max(axis=1, where=is_early, initial=-np.inf)
    last_mean = means[np.arange(len(y)), counts - 5]
    has_left = np.abs(last_mean - (low + high) / 2) > 0.6 * (high - low)

    sizes = (counts[:, None] + np.arange(3, -1, -1)) // 4
    values = y[np.arange(y.shape[1]) < counts[:, None]]
    starts = sizes.cumsum() - sizes.ravel()
    quarter_means = np.add.reduceat(values, starts).reshape(-1, 4) / sizes
    squares = (values - quarter_means.repeat(sizes.ravel())) ** 2
    quarter_stds = np.sqrt(np.add.reduceat(squares, starts).reshape(-1, 4) / sizes)
    return has_left | (quarter_means.std(axis=1) > quarter_stds.mean(axis=1) / 2)


def _select_differences(levels: Floats, is_real: Mask, settings: Settings) -> Integers:
    """Return each series' index into `list_differences(settings)`."""
    if not is_auto(settings["difference"]):
        return np.zeros(len(levels), np.int64)
    moves = _are_persistent(levels[:, :, 0], is_real)
    counts = is_real.sum(axis=1)
    is_long = (counts > 100) & settings["adaptive"]
    if is_long.any():
        moves[is_long] = _are_wandering(levels[is_long, :, 0], counts[is_long])
    return moves.astype(np.int64)


def _measure_block(block: Floats, settings: Settings) -> tuple[_Statistics, RaggedArray]:
    """Also returns each series' calibration values, with its gaps closed up."""
    adapts = settings["adaptive"]
    count = settings["calibration"]
    n_outputs = settings["n_outputs"]
    most = None if adapts and "calibration" in settings["open"] else count
    start, settled = _start_of_changes(block[:, :, 0])
    start = start if most else _end_of_quiet(block[:, :, 0], start)
    block[np.arange(block.shape[1]) < start[:, None]] = np.nan
    levels, is_real = _first_complete(block, most)
    difference_indices = _select_differences(levels, is_real, settings)

    mean, std = np.empty((2, len(block), block.shape[2]))
    unused_counts = np.zeros(len(block), np.int64)
    offset = np.empty((len(block), n_outputs))
    magnitude = 4 * np.abs(levels).max(axis=1)
    for index in set(difference_indices.tolist()):
        difference = list_differences(settings)[index]
        members = difference_indices == index
        changes = differenced(block[members], difference, axis=1)
        rows, weights = _first_complete(changes, most)
        if most:
            complete_counts = np.cumsum(~np.isnan(changes).any(axis=2), axis=1)
            unused_counts[members] = np.count_nonzero(complete_counts[:, :-1] >= most, axis=1)
        mean[members], std[members] = mean_and_deviation(rows, magnitude[members], weights)
        settled[members] &= weights.sum(axis=1) >= count
        # The mean of second differences is mostly noise, which would bend the forecast.
        drift = summed(np.ones((1, n_outputs)), difference) * (not adapts or len(difference) < 2)
        offset[members] = mean[members, :1] * drift

    limits = np.full(len(block), np.inf)
    if not most and settled.any():
        sizes = np.abs(np.diff(levels[settled, :, 0]))
        limits[settled] = _GROWTH * sizes.mean(axis=1, where=is_real[settled, 1:])
    starts = np.arange(len(levels)) * levels.shape[1]
    values = RaggedArray(levels.reshape(-1, levels.shape[2]), starts, is_real.sum(axis=1))
    return _Statistics(
        difference_indices, mean, std, offset, settled, limits, unused_counts
    ), values


def _measure_series(series: RaggedArray, settings: Settings) -> tuple[_Statistics, RaggedArray]:
    """Apply `_measure_block` to blocks of series with similar lengths."""
    blocks = list(group_by_length(series.counts, _ROWS_AT_ONCE))
    results = [_measure_block(series.take(indices).align_right(), settings) for indices in blocks]
    statistics, block_levels = zip(*results, strict=True)
    order = np.argsort(np.concatenate(blocks))
    levels = RaggedArray.allocate(
        np.concatenate([part.counts for part in block_levels])[order], series.rows.shape[1]
    )
    for indices, part in zip(blocks, block_levels, strict=True):
        part.copy_to(levels.rows, levels.starts[indices])
    fields = zip(*statistics, strict=True)
    return _Statistics(*(np.concatenate(parts)[order] for parts in fields)), levels


def _select_lags(levels: RaggedArray, settings: Settings, season: int | None) -> Integers:
    if not is_auto(settings["lags"]):
        return np.full(len(levels), settings["lags"])
    seasons, indices = np.unique([season] if season else find_seasons(levels), return_inverse=True)
    max_lags = np.array(list(map(lags_for, seasons.tolist())))[indices]
    return limit_lags(max_lags, levels.counts, settings["n_outputs"])


def _create_scalings(
    mean: Floats, std: Floats, offset: Floats, lag_count: int, settings: Settings
) -> Scaling:
    scalings = Scaling.of(np.tile(mean, lag_count), np.tile(std, lag_count), offset, settings)
    return scalings._replace(learned=np.tile(scalings.learned, (len(mean), 1)))


def _tune_batch(
    batch: CalibrationBatch,
    levels: RaggedArray,
    settings: Settings,
    season: int | None,
    runner: Runner,
    pools: Integers,
) -> CalibrationBatch:
    """Return `batch` with tuned scalings.

    A series that has outliers is scaled and tuned twice, with and without clipping. Leave-one-out
    errors on its real values then select one of the two candidates, and its penalty.
    """
    count = len(levels)
    differences = list_differences(settings)
    outlier_indices, clipped = clip_outliers(levels, clip_changes=all(differences))
    # The candidates are all series after clipping, and then those with outliers before clipping.
    owners = np.r_[:count, outlier_indices]
    scalings = batch.scalings.take(owners)
    candidate_levels = levels.take(owners)
    lags = batch.lags.copy()
    if len(outlier_indices):
        candidate_levels = candidate_levels.replace_series(outlier_indices, clipped)
        max_lags = scalings.center.shape[1] // levels.rows.shape[1]
        # An outlier can hide a season, and clipping can hide a season of spikes.
        clipped_lags = np.minimum(_select_lags(clipped, settings, season), max_lags)
        lags[outlier_indices] = np.maximum(lags[outlier_indices], clipped_lags)
        for index in set(batch.difference_indices[outlier_indices].tolist()):
            members = np.flatnonzero(batch.difference_indices[outlier_indices] == index)
            fixed_settings = {**settings, "difference": differences[index]}
            statistics = _measure_series(clipped.take(members), fixed_settings)[0]
            clipped_scalings = _create_scalings(
                statistics.mean, statistics.std, statistics.offset, max_lags, settings
            )
            for field, clipped_field in zip(scalings, clipped_scalings, strict=True):
                field[outlier_indices[members]] = clipped_field
    shapes = [
        (lag_count, differences[index])
        for lag_count, index in zip(
            lags[owners].tolist(), batch.difference_indices[owners].tolist(), strict=True
        )
    ]
    scalings = with_learned(
        candidate_levels, shapes, scalings, pools[owners], settings, runner, count
    )
    selected = np.arange(count)
    if len(outlier_indices):
        pairs = np.array([outlier_indices, np.arange(count, len(owners))])
        candidates = pairs.ravel()
        factors, errors = validate_penalties(
            levels.take(owners[candidates]),
            2 * shapes[count:],
            scalings.take(candidates),
            settings,
            runner,
        )
        scalings.learned[candidates, 0] *= factors
        clipped_errors, unclipped_errors = errors.reshape(2, -1)
        is_unclipped = unclipped_errors < _MAX_UNCLIPPED_ERROR_RATIO * clipped_errors
        selected[outlier_indices] = np.where(is_unclipped, pairs[1], pairs[0])
    return batch._replace(lags=lags, scalings=scalings.take(selected))


def calibrate_batch(
    series: RaggedArray,
    settings: Settings,
    max_lags: int,
    season: int | None,
    runner: Runner,
    pools: Integers,
) -> CalibrationBatch:
    """For models of up to `max_lags`. With no season, one is looked for in each series. Only
    series with the same number in `pools` may learn from one another.

    A constant start says nothing of scale, and does not count.
    """
    count = len(series)
    if not (settings["scale"] or settings["in_radii"]):  # Nothing is taken from the values.
        zeros = np.zeros((count, series.rows.shape[1]))
        return CalibrationBatch(
            np.full(count, min(settings["lags"], max_lags)),
            np.zeros(count, np.int64),
            _create_scalings(
                zeros, zeros, np.zeros((count, settings["n_outputs"])), max_lags, settings
            ),
            np.ones(count, bool),
            np.full(count, np.inf),
            series.counts,
        )
    statistics, levels = _measure_series(series, settings)
    indices, mean, std, offset, settled, change_limits, unused_counts = statistics
    lags = np.minimum(_select_lags(levels, settings, season), max_lags)
    scalings = _create_scalings(mean, std, offset, max_lags, settings)
    batch = CalibrationBatch(lags, indices, scalings, settled, change_limits, unused_counts)
    if is_tuned(settings):
        return _tune_batch(batch, levels, settings, season, runner, pools)
    return batch


def calibrate_series(
    series: Sequence[Floats],
    settings: Settings,
    n_lags: int,
    season: int | None,
    runner: Runner,
    pools: Integers,
) -> list[SeriesCalibration]:
    """Return `calibrate_batch` as a record per series."""
    batch = calibrate_batch(RaggedArray.from_list(series), settings, n_lags, season, runner, pools)
    differences = list_differences(settings)
    columns = (
        batch.lags.tolist(),
        [differences[index] for index in batch.difference_indices.tolist()],
        map(Scaling, *batch.scalings),
        batch.settled.tolist(),
        batch.change_limits.tolist(),
        batch.unused_counts.tolist(),
    )
    return list(map(SeriesCalibration, *columns))
