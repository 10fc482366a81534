"""What a model's left-out errors show beyond its Gaussian process: uneven noise, and skew.

A profile is a vector for one model and output. All zeros stand for even, normal noise.
"""

import numpy as np
import scipy
from numpy.typing import NDArray

from gpu_krls.engines.arrays import move_like
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.preprocessing.segments import Segments

_REGION_COUNT = 5  # Each has as many of the rows, by their predictions.
_NORMAL_QUANTILES = np.array([-2.576, -1.96, -1.645, -1.282, -0.674, 0])
_NORMAL_QUANTILES = np.r_[_NORMAL_QUANTILES, -_NORMAL_QUANTILES[-2::-1]]

# With t = asinh((prediction − center) · inverse scale), clipped to the range of the training rows,
# the std is multiplied by exp(constant + linear · t + quadratic · t²).
_CENTER, _INVERSE_SCALE, _LOWEST, _HIGHEST, _CONSTANT, _LINEAR, _QUADRATIC = range(7)
_KNOTS = slice(7, 7 + _REGION_COUNT)  # each region's median prediction
# By region: how far the errors' quantiles, in that std, lie from _NORMAL_QUANTILES.
_SHIFTS = slice(_KNOTS.stop, _KNOTS.stop + _REGION_COUNT * len(_NORMAL_QUANTILES))
PROFILE_LENGTH = _SHIFTS.stop

_MIN_ROWS = 50
_MIN_VALID_FRACTION = 0.8
# Even noise exceeds these once in a thousand times. They have 2 and 8 degrees of freedom.
_MIN_SIZE_CHI_SQUARED = 13.8
_MIN_SHAPE_CHI_SQUARED = 26.1
_FIT_STEPS = 8
_PRIOR_ROWS = 30  # the weight of the normal quantiles, and in a region that of all rows'
_MIN_TAIL_ROWS = 3  # beyond a quantile that is measured
_OVERFIT_ROWS = 8  # measured on generated tables of 10 to 100 rows
_MAX_BLOCK_ROWS = 2**18
_TINY = np.finfo(float).tiny


def fit_profiles(
    y_pred: Floats, scores: Floats, rows: Segments, is_relative: NDArray[np.bool_]
) -> Floats:
    """Return (segments, outputs, PROFILE_LENGTH), from left-out predictions and errors in stds.

    Those have a row for each of `rows`. Where `is_relative`, the errors' mean size is ignored.
    """
    output_count = scores.shape[1]
    y_pred = y_pred.T.ravel()
    scores = scores.T.ravel()
    # Each output of each segment is a segment of the cells.
    cells = Segments(np.arange(len(scores)), np.tile(rows.counts, output_count))
    valid = cells.select(np.isfinite(scores + y_pred))
    is_enough = valid.counts >= np.maximum(_MIN_ROWS, _MIN_VALID_FRACTION * cells.counts)
    valid = valid.truncate(valid.counts * is_enough)
    valid = valid.with_rows(valid.rows[np.lexsort((y_pred[valid.rows], valid.owners))])
    is_relative = np.tile(is_relative, output_count)
    profiles = np.zeros((len(cells), PROFILE_LENGTH))
    for block in valid.iterate_blocks(_MAX_BLOCK_ROWS):
        index = block.gather(valid.rows)
        errors = np.where(block.is_valid, scores[index], np.nan)
        sizes = np.sqrt(np.nanmean(errors**2, axis=1, keepdims=True))
        errors /= np.where(is_relative[block.indices, None] & (sizes > 0), sizes, 1)
        predictions = np.where(block.is_valid, y_pred[index], np.nan)
        profiles[block.indices] = _fit_block(predictions, errors)
    return profiles.reshape(output_count, len(rows), -1).swapaxes(0, 1)


def fit_scaled_profile(y_pred: Floats, scores: Floats) -> Floats:
    """As `fit_profiles` for one model, whose std is known only up to a factor."""
    rows = Segments.from_lists([np.arange(len(scores))])
    profile = fit_profiles(y_pred, scores, rows, np.ones(1, bool))
    sizes = np.sqrt(np.ma.masked_invalid(scores**2).mean(axis=0)).filled(0)
    profile[..., _CONSTANT] += np.log(np.where(sizes > 0, sizes, 1))
    return profile


def widen_for_few_rows(profiles: Floats, row_counts: NDArray) -> None:
    """In place. A few rows say little of the noise, and settings learned from them overfit."""
    factors = 1 + _OVERFIT_ROWS / np.maximum(row_counts - 2, 1)
    profiles[..., _CONSTANT] += np.log(factors)[:, None]


def compute_std_factors(profiles: Floats, y_pred: Array) -> Array:
    """Return what multiplies each std. `profiles` has one for each row of `y_pred`, or for all."""
    parameters = move_like(profiles[..., : _KNOTS.start].transpose(2, 0, 1), y_pred)
    t = np.arcsinh((y_pred - parameters[_CENTER]) * parameters[_INVERSE_SCALE])
    t = np.minimum(np.maximum(t, parameters[_LOWEST]), parameters[_HIGHEST])
    return np.exp(parameters[_CONSTANT] + t * (parameters[_LINEAR] + t * parameters[_QUADRATIC]))


def compute_quantiles(profiles: Floats, y_pred: Array, normal_quantile: float) -> Array:
    """Return the errors' quantile, in stds, that has this one's probability."""
    units = np.eye(len(_NORMAL_QUANTILES))
    weights = [np.interp(normal_quantile, _NORMAL_QUANTILES, unit) for unit in units]
    shifts = profiles[..., _SHIFTS].reshape(*profiles.shape[:2], _REGION_COUNT, -1) @ weights
    knots = profiles[..., _KNOTS]
    slopes = np.diff(shifts) / np.where(np.diff(knots) > _TINY, np.diff(knots), np.inf)
    result = move_like(normal_quantile + shifts[..., 0], y_pred)
    knots, slopes = (move_like(values.transpose(2, 0, 1), y_pred) for values in (knots, slopes))
    for index in range(_REGION_COUNT - 1):
        clipped = np.minimum(np.maximum(y_pred, knots[index]), knots[index + 1])
        result = result + slopes[index] * (clipped - knots[index])
    return result


def _fit_block(y_pred: Floats, errors: Floats) -> Floats:
    """The arrays are (profiles, rows), in the order of `y_pred` and padded with NaN."""
    low, center, high = _take_quantiles(y_pred, np.array([0.25, 0.5, 0.75])).T
    scale = np.where(high > low, high - low, np.nanmean(np.abs(y_pred - center[:, None]), axis=1))
    inverse_scale = 1 / np.where(scale > _TINY, scale, np.inf)
    t = np.arcsinh((y_pred - center[:, None]) * inverse_scale[:, None])
    ends = _take_quantiles(t, np.array([0.005, 0.995]))
    t = t.clip(ends[:, :1], ends[:, 1:])
    basis = np.nan_to_num(t[..., None] ** [0, 1, 2]) * ~np.isnan(t)[..., None]
    coefficients = _regress_sizes(basis, errors)
    errors = errors / np.exp((basis @ coefficients[..., None])[..., 0])
    knots = _take_quantiles(y_pred, (np.arange(_REGION_COUNT) + 0.5) / _REGION_COUNT)
    return np.c_[center, inverse_scale, ends, coefficients, knots, _fit_shifts(errors)]


def _regress_sizes(basis: Floats, errors: Floats) -> Floats:
    """A gamma regression of |error|, scaled to the std. It is 0 unless it beats even noise."""
    is_valid = ~np.isnan(errors)
    sizes = np.abs(np.nan_to_num(errors))
    counts = is_valid.sum(axis=1)
    mean = (sizes.sum(axis=1) / counts).clip(_TINY)
    inverse = np.linalg.pinv(basis.swapaxes(1, 2) @ basis, hermitian=True)
    coefficients = np.c_[np.log(mean), np.zeros((len(mean), 2))]
    for _ in range(_FIT_STEPS):
        logs = (basis @ coefficients[..., None])[..., 0]
        residuals = (sizes * np.exp(-logs) - 1) * is_valid
        step = inverse @ (basis.swapaxes(1, 2) @ residuals[..., None])
        coefficients += step[..., 0] / np.abs(basis @ step).max(axis=1).clip(1)
    logs = (basis @ coefficients[..., None])[..., 0]
    ratios = sizes * np.exp(-logs)
    gain = 2 * (counts * (np.log(mean) + 1) - (logs + ratios).sum(axis=1))
    dispersion = ((ratios - 1) ** 2 * is_valid).sum(axis=1) / counts
    coefficients[:, 0] += np.log(((ratios**2).sum(axis=1) / counts).clip(_TINY)) / 2
    return coefficients * (gain > _MIN_SIZE_CHI_SQUARED * dispersion)[:, None]


def _fit_shifts(errors: Floats) -> Floats:
    """The regions get quantiles of their own only if their tails clearly differ."""
    counts = (~np.isnan(errors)).sum(axis=1, keepdims=True)
    regions = np.arange(errors.shape[1]) * _REGION_COUNT // counts
    by_region = np.where(
        regions[:, None] == np.arange(_REGION_COUNT)[:, None], errors[:, None], np.nan
    )
    pooled = _shrink_shifts(errors, np.zeros(1))
    own = _shrink_shifts(by_region.reshape(-1, errors.shape[1]), pooled.repeat(_REGION_COUNT, 0))
    low, high = _take_quantiles(errors, np.array([0.1, 0.9])).T[..., None, None]
    classes = by_region < low, (by_region >= low) & (by_region <= high), by_region > high
    observed = np.stack(classes, axis=1).sum(axis=3)
    expected = observed.mean(axis=2, keepdims=True).clip(1)
    is_different = ((observed - expected) ** 2 / expected).sum(axis=(1, 2)) > _MIN_SHAPE_CHI_SQUARED
    own = own.reshape(len(errors), -1)
    return np.where(is_different[:, None], own, np.tile(pooled, _REGION_COUNT))


def _shrink_shifts(errors: Floats, prior: Floats) -> Floats:
    """Beyond the last quantile that the rows can show, the tail goes on as a normal one."""
    counts = (~np.isnan(errors)).sum(axis=1, keepdims=True)
    reach = -scipy.special.ndtri(_MIN_TAIL_ROWS / counts)
    measured = _NORMAL_QUANTILES.clip(-reach, reach)
    shifts = _take_quantiles(errors, scipy.special.ndtr(measured)) - measured
    return (counts * shifts + _PRIOR_ROWS * prior) / (counts + _PRIOR_ROWS)


def _take_quantiles(values: Floats, probabilities: Floats) -> Floats:
    """Of each row, without NaN. A new value falls below each with that probability."""
    counts: Integers = (~np.isnan(values)).sum(axis=1, keepdims=True)
    ranks = (probabilities * (counts + 1) - 1).clip(0, counts - 1)
    ordered = np.sort(values, axis=1)
    below = np.take_along_axis(ordered, np.floor(ranks).astype(np.int64), 1)
    above = np.take_along_axis(ordered, np.ceil(ranks).astype(np.int64), 1)
    return below + ranks % 1 * (above - below)
