"""Target encoding by a mixed model: a kernel ridge regression plus a random offset for each level.

Arrays have the shape (segments, rows), after a leading axis for the categorical columns if they
have one. A level's values are repeated in each of its rows. Padding rows have the weight 0.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import scipy
from numpy.typing import NDArray

from gpu_krls.engines.interface import Floats, Integers

MAX_CENTER_COUNT = 256
_ROWS_PER_CENTER = 4
_MAX_ADDITIVE_INPUTS = 16
_ADDITIVE_DEGREES = np.arange(1, 11)
_ADDITIVE_LENGTH_SCALE = 2.0  # In standard deviations.
_MAX_RIDGE_ROWS = 20_000
_RIDGE_PENALTIES = np.logspace(-6, 4, 21)
_JITTER = 1e-6  # On the diagonal of the centres' kernel matrix, since centres may coincide.
_LINEAR_STD = 10.0  # Of the slopes and the intercept, relative to the nonlinear terms.
_ROUND_COUNT = 4  # Of alternation between the regression and the variance components.
_VARIANCE_STEP_COUNT = 5  # Per round.
_VARIANCE_RATIO_RANGE = 1e-6, 1e6
_MIN_REPEATED_ROWS = 8  # With fewer, a column's variance cannot be told from the noise variance.
_BACKFITTING_SWEEP_COUNT = 20
_TINY = 1e-100


@dataclass(frozen=True)
class LevelRows:
    """The levels and the weights of a block of segments."""

    first_ranks: Integers  # (columns, segments, rows): the rank of the level's first row
    is_encoded: NDArray[np.bool_]  # (columns, segments)
    weights: Floats
    copy_counts: Floats  # of independent observations that a row stands for

    def truncate(self, row_count: int) -> Self:
        rows = np.s_[..., :row_count]
        return type(self)(
            self.first_ranks[rows], self.is_encoded, self.weights[rows], self.copy_counts[rows]
        )

    def compute_level_indices(self) -> Integers:
        """Return `first_ranks` as flat indices, which differ between segments."""
        segment_count, row_count = self.weights.shape
        return self.first_ranks + row_count * np.arange(segment_count)[:, None]


class _Regression(NamedTuple):
    """The sum of a Matérn 3/2 expansion, an additive model and a linear function."""

    scales: Floats  # (segments, 1, inputs): the inverse length scales
    centers: Floats  # (segments, centers, inputs), after `_warp_inputs`
    whitening: Floats  # (segments, centers, centers): from kernel values to Nyström features
    coefficients: Floats  # (segments, columns of the design, 1)

    def predict(self, inputs: Floats) -> Floats:
        kernel = _evaluate_kernel(_warp_inputs(inputs, self.scales), self.centers)[0]
        design = _create_design(inputs, self.scales, kernel @ self.whitening)
        return (design @ self.coefficients)[..., 0]


def fit_level_effects(inputs: Floats, targets: Floats, rows: LevelRows) -> Floats:
    """Return (2, columns, segments, rows): the levels' offsets, from all rows and cross-fitted.

    `inputs` has the shape (segments, rows, inputs). It and `targets` must be standardised.
    """
    # Backfitting converges slowly on nested columns, unless the one with fewer levels comes first.
    level_counts = _sum_rows(rows.first_ranks == np.arange(targets.shape[1]))
    order = np.argsort(level_counts, axis=0, kind="stable")
    rows = replace(
        rows,
        first_ranks=np.take_along_axis(rows.first_ranks, order, 0),
        is_encoded=np.take_along_axis(rows.is_encoded, order[..., 0], 0),
    )
    offsets = _cross_fit_offsets(rows, *_fit_mixed_model(inputs, targets, rows))
    return np.take_along_axis(offsets, np.argsort(order, axis=0)[None], 1)


def _fit_mixed_model(inputs: Floats, targets: Floats, rows: LevelRows) -> tuple[Floats, Floats]:
    """Return the regression's residuals, which include the offsets, and the variance ratios."""
    sample = rows.truncate(_MAX_RIDGE_ROWS)
    sample_inputs = inputs[:, :_MAX_RIDGE_ROWS]
    sample_targets = targets[:, :_MAX_RIDGE_ROWS]
    ratios = _create_variance_ratios(sample)
    offsets = np.zeros(sample.first_ranks.shape)
    relevances = np.where(sample_inputs.any(axis=1, keepdims=True), 1.0, 0.0)
    for _ in range(_ROUND_COUNT):
        regression, y_pred, relevances, ridge_dof = _fit_regression(
            sample_inputs, sample_targets, sample, ratios, offsets, relevances
        )
        residuals = sample_targets - y_pred
        ratios = _fit_variance_ratios(residuals, sample, ratios, offsets, ridge_dof)
    if targets.shape[1] > _MAX_RIDGE_ROWS:
        boundaries = range(_MAX_RIDGE_ROWS, targets.shape[1], _MAX_RIDGE_ROWS)
        chunks = np.split(inputs, boundaries, axis=1)
        residuals = targets - np.hstack([y_pred, *map(regression.predict, chunks[1:])])
        long_ratios = np.where(ratios > 0, ratios, _create_variance_ratios(rows))
        offsets = np.zeros(rows.first_ranks.shape)
        long_ratios = _fit_variance_ratios(residuals, rows, long_ratios, offsets, ridge_dof)
        is_long = rows.weights[:, _MAX_RIDGE_ROWS:].any(axis=1, keepdims=True)
        ratios = np.where(is_long, long_ratios, ratios)
    return residuals, ratios


def _sum_by_level(values: NDArray, level_indices: Integers) -> NDArray:
    """Return the sum over each row's level, for one column."""
    return np.bincount(level_indices.ravel(), values.ravel()).take(level_indices)


def _sum_rows(values: NDArray) -> NDArray:
    return values.sum(axis=-1, keepdims=True)


def _compute_level_weights(weights: Floats, level_indices: Integers) -> Floats:
    return np.array([_sum_by_level(weights, column) for column in level_indices])


def _create_variance_ratios(rows: LevelRows) -> Floats:
    """Return (columns, segments, 1): 1, or 0 for a column that is to have no offsets.

    A variance ratio is the variance of a column's offsets over that of the noise.
    """
    counts = _compute_level_weights(rows.copy_counts, rows.compute_level_indices())
    repeated_row_counts = _sum_rows(rows.copy_counts * (counts > 1))
    return (rows.is_encoded[..., None] & (repeated_row_counts >= _MIN_REPEATED_ROWS)).astype(float)


def _select_main_column(rows: LevelRows, ratios: Floats) -> Integers:
    """Return (1, segments, 1): the column whose offsets have the most degrees of freedom."""
    level_weights = _compute_level_weights(rows.weights, rows.compute_level_indices())
    dof = _sum_rows(rows.weights * ratios / (1 + ratios * level_weights))
    # In single precision, so that rounding does not break a tie.
    return dof.astype(np.float32).argmax(axis=0, keepdims=True)


def _update_offsets(
    residuals: Floats, weights: Floats, level_indices: Integers, gains: Floats, offsets: Floats
) -> Floats:
    """Do one sweep of backfitting on `offsets`, in place. Return the errors that remain."""
    errors = residuals - offsets.sum(axis=0)
    for column, column_indices in enumerate(level_indices):
        errors += offsets[column]
        offsets[column] = gains[column] * _sum_by_level(weights * errors, column_indices)
        errors -= offsets[column]
    return errors


def _fit_variance_ratios(
    residuals: Floats, rows: LevelRows, ratios: Floats, offsets: Floats, ridge_dof: Floats
) -> Floats:
    """Return the ratios after MacKay's evidence updates. `offsets` is updated in place."""
    weights = rows.weights
    level_indices = rows.compute_level_indices()
    level_weights = _compute_level_weights(weights, level_indices)
    level_fractions = weights / level_weights.clip(_TINY)
    copy_weights = weights / rows.copy_counts.clip(1)
    residual_fraction = 1 - ridge_dof / (_sum_rows(rows.copy_counts) + 1)
    for _ in range(_VARIANCE_STEP_COUNT):
        gains = ratios / (1 + ratios * level_weights)
        errors = _update_offsets(residuals, weights, level_indices, gains, offsets)
        noise_dof = _sum_rows(rows.copy_counts * (1 - copy_weights * gains).prod(axis=0))
        noise_precision = noise_dof * residual_fraction / _sum_rows(weights * errors**2).clip(_TINY)
        variances = _sum_rows(level_fractions * offsets**2) / _sum_rows(weights * gains).clip(_TINY)
        ratios = (ratios > 0) * np.clip(variances * noise_precision, *_VARIANCE_RATIO_RANGE)
    return ratios


def _cross_fit_offsets(rows: LevelRows, residuals: Floats, ratios: Floats) -> Floats:
    """All columns are refitted for each fold, so no target leaks through another column."""
    level_indices = rows.compute_level_indices()
    has_several_columns = np.count_nonzero(ratios, axis=0).max() > 1

    def fit_offsets(weights: Floats) -> Floats:
        gains = ratios / (1 + ratios * _compute_level_weights(weights, level_indices))
        offsets = np.zeros(level_indices.shape)
        for _ in range(_BACKFITTING_SWEEP_COUNT if has_several_columns else 1):
            _update_offsets(residuals, weights, level_indices, gains, offsets)
        return offsets

    is_in_first, first_fractions = _split_into_folds(rows, ratios)
    first_offsets = fit_offsets(rows.weights * first_fractions)
    second_offsets = fit_offsets(rows.weights * (1 - first_fractions))
    crossed = np.where(is_in_first, second_offsets, first_offsets)
    return np.array([fit_offsets(rows.weights), crossed])


def _split_into_folds(rows: LevelRows, ratios: Floats) -> tuple[NDArray[np.bool_], Floats]:
    """Return whether each row is in the first of two folds, and the fraction of its copies there.

    With more folds, a cross-fitted offset nears the level's sum minus the row's own target. A model
    that can identify the level from other inputs would then recover that target.
    """
    # Stratified by the main column, so that each of its levels is in both folds if it can be.
    main_column = _select_main_column(rows, ratios)
    level_indices = np.take_along_axis(rows.compute_level_indices(), main_column, 0)[0]
    order = np.argsort(np.where(rows.weights > 0, level_indices, np.inf), axis=1, kind="stable")
    is_in_first = np.zeros(order.shape, bool)
    np.put_along_axis(is_in_first, order[:, ::2], True, 1)
    if rows.copy_counts.max() <= 1:
        return is_in_first, is_in_first.astype(float)
    # A level's merged rows differ in their targets, so alternating them would leak those. Its rows
    # and their further copies fall into the folds at random, by a normal approximation.
    fold_draws, copy_draws = np.random.default_rng(0).normal(size=(order.shape[1], 2)).T
    has_copies = _sum_by_level(rows.copy_counts > 1, level_indices) > 0
    is_in_first = np.where(has_copies, fold_draws > 0, is_in_first)
    further_counts = (rows.copy_counts - 1).clip(0)
    first_counts = np.rint((further_counts + np.sqrt(further_counts) * copy_draws) / 2)
    first_counts = is_in_first + first_counts.clip(0, further_counts)
    return is_in_first, first_counts / rows.copy_counts.clip(1)


def _warp_inputs(inputs: Floats, scales: Floats) -> Floats:
    """Compress the tails, in which there are few centres."""
    return np.arcsinh(inputs) * scales


def _evaluate_kernel(points: Floats, centers: Floats) -> tuple[Floats, Floats]:
    """Return (1 + r) exp(-r) and exp(-r), of shape (segments, points, centers)."""
    distances = points @ (-2 * centers.swapaxes(1, 2))
    distances += _sum_rows(points**2)
    distances += _sum_rows(centers**2).swapaxes(1, 2)
    np.sqrt(np.maximum(distances, 0, out=distances), out=distances)
    decays = np.exp(-distances)
    distances += 1
    distances *= decays
    return distances, decays


def _select_additive_inputs(scales: Floats) -> Integers:
    return np.argsort(-scales, axis=-1, kind="stable")[..., :_MAX_ADDITIVE_INPUTS]


def _compute_phases(inputs: Floats, selected: Integers) -> Floats:
    """Return (segments, rows, selected, degrees). The cosines are rational Chebyshev functions."""
    angles = np.arctan2(_ADDITIVE_LENGTH_SCALE, np.take_along_axis(inputs, selected, 2))
    return angles[..., None] * _ADDITIVE_DEGREES


def _create_design(inputs: Floats, scales: Floats, kernel_features: Floats) -> Floats:
    """The columns are the kernel's, the linear ones, the additive ones and the constant."""
    selected = _select_additive_inputs(scales)
    additive = np.cos(_compute_phases(inputs, selected))
    additive *= np.take_along_axis(scales, selected, 2)[..., None] / _ADDITIVE_DEGREES
    additive = additive.reshape(*inputs.shape[:2], -1)
    linear = inputs * (_LINEAR_STD * scales)
    constant = np.full((*inputs.shape[:2], 1), _LINEAR_STD)
    return np.concatenate([kernel_features, linear, additive, constant], axis=-1)


def _compute_gradients(inputs: Floats, regression: _Regression, decays: Floats) -> Floats:
    """Return the gradient by arcsinh(`inputs`). `decays` comes from `_evaluate_kernel`."""
    scales, centers, whitening, coefficients = regression
    boundaries = np.cumsum([centers.shape[1], inputs.shape[2]])
    kernel_terms, slopes, additive_terms = np.split(coefficients[:, :-1], boundaries, axis=1)
    selected = _select_additive_inputs(scales)
    additive_terms = additive_terms.reshape(*selected.shape, len(_ADDITIVE_DEGREES))
    gradients = np.zeros(inputs.shape)
    sines = np.sin(_compute_phases(inputs, selected))
    np.put_along_axis(gradients, selected, (sines * additive_terms).sum(axis=-1), 2)
    gradients *= _ADDITIVE_LENGTH_SCALE / (_ADDITIVE_LENGTH_SCALE**2 + inputs**2)
    gradients += _LINEAR_STD * slopes.swapaxes(1, 2)
    gradients *= np.hypot(1, inputs)
    center_terms = whitening @ kernel_terms
    gradients += decays @ (center_terms * centers)
    gradients -= _warp_inputs(inputs, scales) * (decays @ center_terms)
    return gradients * scales


def _select_centers(points: Floats, weights: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Return evenly spaced rows of each segment, and False for those that are padding."""
    row_counts = _sum_rows(weights > 0)
    center_counts = np.clip(row_counts // _ROWS_PER_CENTER, 1, MAX_CENTER_COUNT)
    indices = np.arange(center_counts.max())
    is_center = indices < center_counts
    ranks = is_center * indices * row_counts // center_counts
    return np.take_along_axis(points, ranks[..., None], 1), is_center


def _compute_gram(
    design: Floats, weights: Floats, level_indices: Integers, ratios: Floats
) -> Floats:
    """Return DᵀV⁻¹D, where V is the covariance of the noise and of one column's offsets."""
    levels, level_of_row = np.unique(level_indices.ravel(), return_inverse=True)
    level_weights = _sum_by_level(weights, level_indices)
    fractions = weights / level_weights.clip(_TINY)
    averaging = scipy.sparse.csc_array(
        (fractions.ravel(), level_of_row, np.arange(weights.size + 1)), (len(levels), weights.size)
    )
    level_means = averaging @ design.reshape(weights.size, -1)
    whitened = level_means.take(level_of_row, axis=0).reshape(design.shape)
    whitened *= (1 / np.sqrt(1 + ratios * level_weights) - 1)[..., None]
    whitened += design
    whitened *= np.sqrt(weights)[..., None]
    return whitened.swapaxes(1, 2) @ whitened


def _solve_ridge(gram: Floats, observation_counts: Floats) -> tuple[Floats, Floats]:
    """Return the coefficients and their degrees of freedom, at the penalty of highest evidence.

    The last row and column of `gram` belong to the target.
    """
    eigenvalues, vectors = np.linalg.eigh(gram[:, :-1, :-1])
    eigenvalues = eigenvalues.clip(0)[..., None]
    moments = vectors.swapaxes(1, 2) @ gram[:, :-1, -1:]
    gains = 1 / (eigenvalues + _RIDGE_PENALTIES)
    squared_errors = (gram[:, -1, -1:] - (gains * moments**2).sum(axis=1)).clip(_TINY)
    log_determinants = np.log1p(eigenvalues / _RIDGE_PENALTIES).sum(axis=1)
    losses = observation_counts * np.log(squared_errors) + log_determinants
    best_gains = np.take_along_axis(gains, losses.argmin(axis=1)[:, None, None], 2)
    return vectors @ (best_gains * moments), (best_gains * eigenvalues).sum(axis=1)


def _fit_regression(
    inputs: Floats,
    targets: Floats,
    rows: LevelRows,
    ratios: Floats,
    offsets: Floats,
    relevances: Floats,
) -> tuple[_Regression, Floats, Floats, Floats]:
    """Return a Nyström regression, its predictions, new relevances and its degrees of freedom.

    The main column's offsets are integrated out, and the other columns' `offsets` are subtracted.
    An input's relevance is its mean squared gradient, and sets its length scale in the next round.
    """
    scales = np.sqrt(relevances / _sum_rows(relevances).clip(_TINY))
    points = _warp_inputs(inputs, scales)
    centers, is_center = _select_centers(points, rows.weights)
    center_count = is_center.shape[1]
    center_kernel = (
        _evaluate_kernel(centers, centers)[0] * is_center[:, None] * is_center[..., None]
    )
    whitening = np.linalg.inv(np.linalg.cholesky(center_kernel + _JITTER * np.eye(center_count)))
    whitening = whitening.swapaxes(1, 2) * is_center[..., None]
    kernel, decays = _evaluate_kernel(points, centers)

    main_column = _select_main_column(rows, ratios)
    main_indices, main_ratios, main_offsets = (
        np.take_along_axis(values, main_column, 0)[0]
        for values in (rows.compute_level_indices(), ratios, offsets)
    )
    adjusted_targets = (targets - offsets.sum(axis=0) + main_offsets)[..., None]
    design = _create_design(inputs, scales, kernel @ whitening)
    augmented = np.concatenate([design, adjusted_targets], axis=-1)
    gram = _compute_gram(augmented, rows.weights, main_indices, main_ratios)
    coefficients, dof = _solve_ridge(gram, _sum_rows(rows.copy_counts))
    regression = _Regression(scales, centers, whitening, coefficients)
    relevances = rows.weights[:, None] @ _compute_gradients(inputs, regression, decays) ** 2
    return regression, (design @ coefficients)[..., 0], relevances, dof
