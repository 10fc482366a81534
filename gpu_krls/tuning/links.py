"""From a classifier's least-squares scores to calibrated log-probabilities.

A model regresses one-hot targets, so it has a score s for each class. Its link is a vector that
holds a, b, the classes' log-weights v, c and W of

    logits = a s + b log(softplus(s)) + v + c + s W.

The first term suits separable classes, and the second scores that are probabilities already. W is
a multiple of the linear discriminant of the scores, which recovers a class that two others mask.
"""

from collections.abc import Sequence

import numpy as np
import scipy
from numpy.typing import ArrayLike

from gpu_krls.engines.interface import Floats, Integers

_SOFTPLUS_WIDTH = 0.05
_MAX_SCORE = 1e6  # Far from the data a linear trend has no bound.
_SHRINKAGE = 0.01  # of the scores' covariance, towards its mean variance
# A left-out score falls by about 1/n as the row's own target rises. The discriminant must not read
# the target from that, so it takes the scores' std to be at least this many times as large.
_MIN_STD_IN_ROWS = 3
_MIN_STD = 0.01
_PRIOR_COEFFICIENTS = np.array([1.0, 1.0, 0.0])  # of the three terms, each with the std 1
_NEWTON_STEPS = 12
_STEP_FRACTIONS = 1, 0.3, 0.1, 0.01
_PRIOR_ROWS = 2  # and one for each class
_MIN_CLASS_WEIGHT = 1e-100


def apply_links(links: Floats, scores: Floats) -> Floats:
    """Return log-probabilities for `scores` of (..., rows, classes) and `links` of (..., size)."""
    class_count = scores.shape[-1]
    cuts = [1, 2, 2 + class_count, 2 + 2 * class_count]
    a, b, log_weights, bias, matrix = np.split(links[..., None, :], cuts, axis=-1)
    bias = bias + log_weights
    scores = scores.clip(-_MAX_SCORE, _MAX_SCORE)
    matrix = matrix.reshape(*links.shape[:-1], class_count, class_count)
    return _normalize(a * scores + b * _log_softplus(scores) + scores @ matrix + bias)


def count_link_values(class_count: int) -> int:
    return 2 + class_count * (class_count + 2)


def mix_with_pooled(
    scores: Floats, row_counts: Integers, link: Floats, pooled_scores: Floats
) -> Floats:
    """Return log-probabilities for ids whose few rows cannot calibrate a link.

    Their scores count as frequencies, beside a prior from the pooled model, which has `link`.
    """
    class_count = scores.shape[1]
    own = np.exp(_normalize(_log_softplus(scores) + link[2 : 2 + class_count]))
    fractions = row_counts[:, None] / (row_counts[:, None] + class_count + _PRIOR_ROWS)
    mixture = fractions * own + (1 - fractions) * np.exp(apply_links(link, pooled_scores))
    return np.log(mixture.clip(np.finfo(float).tiny))


def normalize_weights(weights: Floats, draw_counts: ArrayLike = 1) -> Floats:
    """Scale them to sum to the effective number of observations, as `fit_links` takes them."""
    weights = weights / weights.max()
    return weights * weights.sum() / (weights**2 / np.asarray(draw_counts)).sum()


def fit_links(scores: Floats, Y: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return each model's link, and its summed log loss, from left-out scores.

    `scores` and the one-hot `Y` are (models, rows, classes), and `weights` is (models, rows).
    A model's weights sum to its number of observations, and padding has the weight 0. A score that
    is not finite counts as its class's frequency.
    """
    class_count = Y.shape[2]
    weights = weights[..., None]
    row_counts = weights.sum(axis=1, keepdims=True)
    class_sizes = (weights * Y).sum(axis=1, keepdims=True)
    scores = np.where(np.isfinite(scores), scores, class_sizes / row_counts)
    scores = scores.clip(-_MAX_SCORE, _MAX_SCORE)
    matrix, bias, left_out = _fit_discriminants(scores, Y, weights, class_sizes)
    terms = np.stack([scores, _log_softplus(scores), left_out], axis=1)
    # Smoothed as in Platt's method, so that separable classes give finite coefficients.
    targets = (Y * row_counts + 1) / (row_counts + class_count)
    coefficients, losses = _minimize_log_loss(terms, targets, weights)
    discriminant = np.c_[np.zeros_like(bias[:, 0]), bias[:, 0], matrix.reshape(len(Y), -1)]
    return np.c_[coefficients[:, :2], coefficients[:, 2:] * discriminant], losses


def weigh_classes(
    link: Floats, class_weight: Sequence[float] | str | None, sizes: Floats
) -> Floats:
    """Return the link of a model whose classes had been weighted so. `sizes` are their weights."""
    if class_weight is None:
        return link
    if isinstance(class_weight, str):  # "balanced"
        factors = 1 / np.where(sizes > 0, sizes, sizes.sum())
    else:
        factors = np.maximum(class_weight, _MIN_CLASS_WEIGHT)
    result = link.copy()
    result[2 : 2 + len(sizes)] += np.log(factors)
    return result


def _normalize(logits: Floats) -> Floats:
    return scipy.special.log_softmax(logits, axis=-1)


def _log_softplus(scores: Floats) -> Floats:
    scaled = scores / _SOFTPLUS_WIDTH
    with np.errstate(invalid="ignore"):  # A failed model's scores are NaN.
        return np.where(scaled < -30, scaled, np.log(np.logaddexp(0, scaled.clip(-30))))


def _fit_discriminants(
    scores: Floats, Y: Floats, weights: Floats, class_sizes: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return matrices of (models, classes, classes) and biases of (models, 1, classes).

    Also returns the discriminant of each row, without that row in its class's mean.
    """
    identity = np.eye(Y.shape[2])
    row_counts = class_sizes.sum(axis=2, keepdims=True)
    # Each class has one more row, whose scores are its own target.
    means = ((weights * Y).swapaxes(1, 2) @ scores + identity) / (class_sizes.swapaxes(1, 2) + 1)
    residuals = scores - Y @ means
    covariance = (weights * residuals).swapaxes(1, 2) @ residuals / row_counts
    floor = _SHRINKAGE * np.trace(covariance, axis1=1, axis2=2)[:, None, None] / len(identity)
    floor += (_MIN_STD + _MIN_STD_IN_ROWS / row_counts) ** 2
    precision = np.linalg.inv(covariance + floor * identity)
    matrix = precision @ means.swapaxes(1, 2)
    bias = np.log(class_sizes + 0.5) - (means.swapaxes(1, 2) * matrix).sum(axis=1)[:, None] / 2
    distances = (residuals @ precision * residuals).sum(axis=2, keepdims=True)
    sizes = Y @ class_sizes.swapaxes(1, 2) + 1
    growth = (sizes / (sizes - np.minimum(weights, 1))) ** 2 - 1
    left_out = scores @ matrix + bias - Y * distances * growth / 2
    # Scores that are lower for their own class than for others are noise, and are never inverted.
    is_informative = np.trace(means, axis1=1, axis2=2) > means.mean(axis=1).sum(axis=1)
    return matrix, bias, left_out * is_informative[:, None, None]


def _minimize_log_loss(terms: Floats, targets: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Newton steps on coefficients of at least 0. `terms` is (models, 3, rows, classes)."""
    model_count, term_count = terms.shape[:2]
    flat_terms = terms.reshape(model_count, term_count, -1)

    def evaluate(models: Integers, values: Floats) -> tuple[Floats, Floats]:
        logs = _normalize((values[:, None] @ flat_terms[models]).reshape(targets[models].shape))
        loss = -(weights[models] * targets[models] * logs).sum(axis=(1, 2))
        return loss + ((values - _PRIOR_COEFFICIENTS) ** 2).sum(axis=1) / 2, np.exp(logs)

    active = np.arange(model_count)
    coefficients = np.tile(_PRIOR_COEFFICIENTS, (model_count, 1))
    losses, probabilities = evaluate(active, coefficients)
    for _ in range(_NEWTON_STEPS):
        own_terms = terms[active]
        centred = own_terms - (own_terms * probabilities[active, None]).sum(axis=3, keepdims=True)
        centred = centred.reshape(len(active), term_count, -1)
        masses = (weights[active] * probabilities[active]).reshape(len(active), 1, -1)
        observed = (weights[active] * targets[active]).reshape(len(active), 1, -1)
        start = coefficients[active]
        gradient = start - _PRIOR_COEFFICIENTS - (centred * observed).sum(axis=2)
        is_free = (start > 0) | (gradient < 0)
        hessian = (centred * masses) @ centred.swapaxes(1, 2)
        hessian = hessian * is_free[:, None] * is_free[..., None] + np.eye(term_count)
        steps = np.linalg.solve(hessian, (gradient * is_free)[..., None])[..., 0]
        gains = np.zeros(len(active))
        for fraction in _STEP_FRACTIONS:
            if not len(pending := np.flatnonzero(gains == 0)):
                break
            values = (start[pending] - fraction * steps[pending]).clip(0)
            new_losses, new_probabilities = evaluate(active[pending], values)
            is_better = new_losses < losses[active[pending]]
            models = active[pending[is_better]]
            gains[pending[is_better]] = losses[models] - new_losses[is_better]
            coefficients[models] = values[is_better]
            losses[models] = new_losses[is_better]
            probabilities[models] = new_probabilities[is_better]
        if not len(active := active[gains > 1e-6]):
            break
    return coefficients, losses
