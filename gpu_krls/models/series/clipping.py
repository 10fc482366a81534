"""Series with their outliers clipped, from which a Forecaster can take robust settings."""

import numpy as np

from gpu_krls.data.ragged import RaggedArray, group_by_length
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.training.jobs import ranges

_TAIL_FRACTION = 0.05
_MIN_STD_RATIO = 2  # Before clipping over after it. Smaller outliers barely move the settings.
_ROWS_PER_BLOCK = 2**16


def _compute_excess(values: Floats) -> Floats:
    """Return how far each value lies outside its row's limits, or 0 if it is NaN.

    The limits are one range beyond the 5% and 95% quantiles. A row whose range is only rounding
    error has no limits.
    """
    sorted_values = np.sort(values, axis=1)
    last_columns = np.count_nonzero(~np.isnan(values), axis=1, keepdims=True) - 1
    tail_counts = np.ceil(_TAIL_FRACTION * last_columns).astype(np.int64)
    low = np.take_along_axis(sorted_values, tail_counts, axis=1)
    high = np.take_along_axis(sorted_values, last_columns - tail_counts, axis=1)
    magnitudes = np.fmax.reduce(np.abs(values), axis=1, keepdims=True)
    margins = np.where(high - low > 1e-9 * magnitudes, high - low, np.inf)
    return np.nan_to_num(values - np.clip(values, low - margins, high + margins))


def clip_outliers(series: RaggedArray, clip_changes: bool) -> tuple[Integers, RaggedArray]:
    """Return the indices of the series that have outliers, and clipped copies of those series.

    A series has outliers if clipping more than halves its standard deviation. `series` has no
    missing values. With `clip_changes`, the first differences are clipped and summed again, so
    that a level shift is an outlier too. Only the first column is clipped.
    """
    clipped = series.pack()
    has_outliers = np.zeros(len(series), bool)
    for indices in group_by_length(series.counts, _ROWS_PER_BLOCK):
        y = series.take(indices).take_columns(slice(1)).align_right()[:, :, 0]
        values = np.diff(y, prepend=np.nan) if clip_changes else y
        excess = _compute_excess(values)
        rows = np.flatnonzero(excess.any(axis=1))
        if not len(rows):
            continue
        # Relative to the largest excess, so that no square overflows.
        pairs = np.array([values[rows], values[rows] - excess[rows]])
        std, clipped_std = np.nanstd(
            pairs / np.abs(excess[rows]).max(axis=1, keepdims=True), axis=2
        )
        has_outliers[indices[rows]] = std > _MIN_STD_RATIO * clipped_std
        if clip_changes:
            excess = excess.cumsum(axis=1)
        positions = ranges(clipped.starts[indices], clipped.counts[indices])
        clipped.rows[positions, 0] -= excess[~np.isnan(y)]
    outlier_indices = np.flatnonzero(has_outliers)
    return outlier_indices, clipped.take(outlier_indices)
