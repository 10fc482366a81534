"""The first guess, which the kernel models correct: a smoothed level and part of the trend.

It is the Theta method (Assimakopoulos and Nikolopoulos, 2000), averaged over smoothing rates by
their likelihood. A damped trend or a slow level takes over where it has forecast the whole horizon
clearly better, as after a change of slope. Each column uses only the values up to its own.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy
from numpy.lib.stride_tricks import sliding_window_view

from gpu_krls.engines.interface import Floats, Integers

_RATES = (0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0)
# Of the level and of the slope. The first two are levels that a series comes back to.
_DAMPED_RATES = ((0.03, 0), (0.1, 0), (0.15, 0.01), (0.5, 0.04), (1.0, 0.08), (1.0, 0.5))
_DAMPING = 0.97
_THETAS_LEAD = 6  # in log-likelihood
_LEAST_SHARE = 0.5  # of the trend that is taken to go on
_SHORTEST_SPAN, _DOUBT = 24, 4  # The latter is about one standard error, for a random walk.
_STEADY = 2  # A mean change of this many deviations is half believed beyond that share.
_STRAIGHT = 0.15  # So is a scatter around the line of this many times a random walk's.


def _damped_trend(z: Floats, rate: float, slope_rate: float) -> tuple[Floats, Floats]:
    """Holt's level and slope, as filters of a series that starts at 0."""
    feedback = [1, rate - 1 - _DAMPING * (1 - slope_rate), _DAMPING * (1 - rate)]
    # Both filters have these poles, so the recursion runs once.
    state = scipy.signal.lfilter([1], feedback, z)
    level = rate * state
    level[..., 1:] += _DAMPING * (slope_rate - rate) * state[..., :-1]
    return level, slope_rate * np.diff(state, prepend=0)


def _compute_log_likelihoods(z: Floats, forecasts: Floats, steps: int) -> Floats:
    """Score (methods, series, ages) of forecasts `steps` ahead by their errors up to each age.

    Forecasts of several steps overlap, and so count for less.
    """
    scores = np.empty(forecasts.shape)
    scores[..., :steps] = 0
    np.subtract(z[:, steps:], forecasts[..., :-steps], out=scores[..., steps:])
    scores *= scores
    np.cumsum(scores, axis=2, out=scores)
    scores += 1e-9
    np.log(scores, out=scores)
    scores *= -np.maximum(np.arange(z.shape[1]) - steps + 1, 0) / (2 * steps)
    return scores


def _apply_softmax(scores: Floats) -> Floats:
    """Normalize log-likelihoods to weights along axis 0, in place."""
    scores -= scores.max(axis=0)
    np.maximum(scores, -30, out=scores)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=0)
    return scores


def _roll_rows(block: Floats, shifts: Integers) -> Floats:
    """Rotate row i to the right by `shifts[i]` columns, for shifts smaller than the row length."""
    if not shifts.any():
        return block
    windows = sliding_window_view(np.hstack([block, block]), block.shape[1], axis=1)
    return windows[np.arange(len(block)), -shifts % block.shape[1]]


def _faded_steps(horizon: int) -> Floats:
    return np.cumsum(_DAMPING ** np.arange(1, horizon + 1))


def _line(z: Floats, ages: Floats, span: int | None = None) -> tuple[Floats, Floats]:
    """The slope of the line through the last `span` values or all, and their variance around it."""

    def sums(values: Floats) -> Floats:
        total = np.cumsum(values, axis=1)
        if span is not None:
            total[:, span:] -= total[:, :-span].copy()
        return total

    counts, total = np.minimum(ages + 1.0, span or np.inf), sums(z)
    product = sums(z * ages) - (ages - (counts - 1) / 2) * total
    slope = product / np.maximum(counts * (counts**2 - 1) / 12, 0.5)
    return slope, (sums(z**2) - total**2 / counts - slope * product).clip(0) / counts


def _still_borne_out(rise: Floats, z: Floats, ages: Floats, span: int) -> Floats:
    """As much of the rise as the last `span` values leave room for."""
    slope, scatter = _line(z, ages, span)
    steepest = np.sign(rise) * slope + _DOUBT * np.sqrt(scatter) / span
    return np.where(ages >= 2 * span, np.sign(rise) * np.clip(steepest, 0, np.abs(rise)), rise)


def _share_of_trend(z: Floats, scatter: Floats, ages: Floats) -> Floats:
    """More goes on if the changes are all alike, or if the series keeps returning to its line."""
    drift = (z / ages.clip(1)) ** 2
    noise = (np.cumsum(np.diff(z, prepend=0) ** 2, axis=1) / ages.clip(1) - drift).clip(0)
    steadiness = drift / (drift + _STEADY**2 * noise + 1e-12)
    of_a_walk = scatter / (noise * ages / 15 + 1e-12)
    straightness = 1 / (1 + np.square((of_a_walk / _STRAIGHT) ** 2))
    return (_LEAST_SHARE + (1 - _LEAST_SHARE) * np.maximum(steadiness, straightness)) * (ages > 1)


def _delays(rate: float, n_times: int) -> Floats:
    """By the number of values so far, the mean age of those in a smoothed level."""
    weights = (1 - rate) ** np.arange(n_times)
    return np.r_[0, np.cumsum(weights * np.arange(n_times)) / np.cumsum(weights)]


def _average_levels(z: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the smoothed level, its rate and its delay, averaged over _RATES by likelihood."""
    rates = np.array(_RATES)
    counts = np.arange(1, z.shape[1] + 1)
    levels = np.empty((len(rates), *z.shape))
    for level, rate in zip(levels, _RATES, strict=True):
        total = scipy.signal.lfilter([rate], [1, rate - 1], z) if rate < 1 else z
        np.divide(total, 1 - (1 - rate) ** counts, out=level)
    weights = _apply_softmax(_compute_log_likelihoods(z, levels, 1))
    delays = np.array([_delays(rate, z.shape[1])[1:] for rate in _RATES])
    return (
        np.einsum("mst,mst->st", weights, levels),
        np.tensordot(rates, weights, 1),
        np.einsum("mst,mt->st", weights, delays),
    )


def _average_trends(
    z: Floats, start: Floats, rise: Floats, horizon: int
) -> tuple[Floats, Floats, Floats]:
    """Average Theta's forecast with the damped trends by likelihood.

    Returns the fields `start`, `rise` and `fading_rise` of `Smoothed`.
    """
    levels = np.empty((1 + len(_DAMPED_RATES), *z.shape))
    slopes = np.empty_like(levels)
    levels[0] = start
    slopes[0] = rise
    for method, rates in enumerate(_DAMPED_RATES, 1):
        levels[method], slopes[method] = _damped_trend(z, *rates)
    step_counts = np.full((len(levels), 1, 1), _faded_steps(horizon)[-1])
    step_counts[0] = horizon
    forecasts = step_counts * slopes
    forecasts += levels
    scores = _compute_log_likelihoods(z, forecasts, horizon)
    scores[0] += _THETAS_LEAD
    weights = _apply_softmax(scores)
    return (
        np.einsum("mst,mst->st", weights, levels),
        weights[0] * rise,
        np.einsum("mst,mst->st", weights[1:], slopes[1:]),
    )


@dataclass(frozen=True)
class Smoothed:
    """Each is (series, times), and is unspecified before a series starts."""

    level: Floats
    slope: Floats  # of the line through all values so far
    rate: Floats
    start: Floats  # the level, with the rise by which smoothing lags behind
    rise: Floats  # per step ahead
    fading_rise: Floats

    @classmethod
    def of(cls, z: Floats, horizon: int) -> Self:
        """`z` has NaN only before each series starts."""
        offsets = np.isnan(z).argmin(axis=1)
        # Left-aligned, all series have the same age in a column.
        z = _roll_rows(z, -offsets)
        first = z[:, :1]
        z = np.where(np.isnan(z), 0, z - first)
        ages = np.arange(z.shape[1], dtype=float)
        slope, scatter = _line(z, ages)
        rise = slope * _share_of_trend(z, scatter, ages)
        rise = _still_borne_out(rise, z, ages, max(horizon, _SHORTEST_SPAN))
        level, rate, delay = _average_levels(z)
        start, rise, fading_rise = _average_trends(z, level + rise * delay, rise, horizon)
        fields = first + level, slope, rate, first + start, rise, fading_rise
        return cls(*(_roll_rows(values, offsets) for values in fields))

    def forecast_from(self, first_time: int, horizon: int) -> Floats:
        """Return (series, horizon, origins): the forecasts from columns `first_time` onwards."""
        terms = [values[:, first_time:] for values in (self.start, self.rise, self.fading_rise)]
        factors = [np.ones(horizon), np.arange(1, horizon + 1), _faded_steps(horizon)]
        return np.column_stack(factors) @ np.stack(terms, axis=1)
