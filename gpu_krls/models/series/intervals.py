"""Prediction intervals from the errors of a model's own earlier forecasts.

Errors are compared in units of the recent errors at their origins, so that a series may grow. If
the forecasts are positive, errors are also taken to go with their square root.
"""

import math
from collections.abc import Iterator

import numpy as np
import scipy

from gpu_krls.engines.cpu.jit import entry_point
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.series.steady import ALL, OnlineSeries
from gpu_krls.models.series.store import LENGTH, N_EXTRA, N_VALUES, History

_NUMBERS_AT_ONCE, _POOLED_SERIES = 2**17, 1000
_MEMORY = 10  # origins
_FEWEST_OWN = 20  # errors, each divided among the steps that it overlaps


def _n_tested(n_forecasts: Integers, length: Integers) -> Integers:
    """A series' first third is left out: the model was still learning."""
    return np.minimum(n_forecasts, length * 2 // 3)


def tested_past(history: History) -> tuple[Floats, Floats]:
    """Its last values, and the forecasts made from each."""
    if not (count := _n_tested(len(history.extra), history.length)):  # type: ignore[arg-type]
        return np.full(1, np.nan), np.full((1, history.extra.shape[1]), np.nan)
    return history.values[-count:, 0], history.extra[-count:]


@entry_point
def _score(
    values: Floats, forecasts: Floats, spans: Integers, squares: Floats, sizes: Floats, work: Floats
) -> None:
    """Each error over its usual size, which comes from the one-step errors known at its origin.

    A series' row of `spans` has the ends of its values and forecasts, and their count. It gets the
    squares of those scores, (horizon, origins), and in `sizes` the usual ones at its last origins.
    """
    horizon, n_origins = squares.shape[1:]
    for series in range(len(spans)):
        count = spans[series, 2]
        past = forecasts[spans[series, 1] - count : spans[series, 1]]
        y, roots, scales, ahead = work[0], work[1], work[2], work[3]
        n_signed = latest = 0
        for forecast in past.flat:
            n_signed += 1 if forecast <= 0 else 0
        for t in range(count):
            y[t], ahead[t] = values[spans[series, 0] - count + t, 0], past[t, 0]
            latest = latest if math.isnan(ahead[t]) else t
        y[count : count + horizon] = np.nan

        # Roots keep a spike small.
        later = y[1:]
        for t in range(count):
            unit = 1.0 if n_signed else math.sqrt(ahead[t])
            roots[t] = math.sqrt(abs(later[t] - ahead[t]) / unit)
        recent = weight = total = n_known = 0.0
        for t in range(count):
            # After a quiet stretch, the whole past still counts a little.
            scales[t] = (recent * n_known + total) if n_known > 1 else np.nan
            ahead[t] = n_known * (weight + 1)
            root, is_known = (0.0, 0.0) if math.isnan(roots[t]) else (roots[t], 1.0)
            recent, total = root + (1 - 1 / _MEMORY) * recent, total + root
            weight, n_known = is_known + (1 - 1 / _MEMORY) * weight, n_known + is_known
        for t in range(count):
            scales[t] = (scales[t] / ahead[t]) ** 2
            roots[t] = 1 / scales[t]

        for h in range(horizon):
            out, later = squares[series, h, n_origins - count :], y[1 + h :]
            squares[series, h, : n_origins - count] = np.nan
            for t in range(count):
                ahead[t] = past[t, h]
            for t in range(count):
                error = later[t] - ahead[t]
                square = (error * roots[t]) ** 2 / (1.0 if n_signed else ahead[t])
                is_exact = error == 0 and scales[t] == 0
                out[t] = 0.0 if is_exact else square if scales[t] else np.nan
            for back in range(1, sizes.shape[1] + 1):
                t = count - back
                # After a correction or a long gap the last origin has no forecast.
                unit = 1.0 if n_signed or t < 0 else math.sqrt(ahead[latest if back == 1 else t])
                sizes[series, -back, h] = scales[t] * unit if t >= 0 else np.nan


def _scored(
    values: Floats, forecasts: Floats, spans: Integers, n_sizes: int
) -> tuple[Floats, Floats]:
    """Squared scores, of (series, horizon, origins), and sizes, of (series, n_sizes, horizon)."""
    n_origins, horizon = max(spans[:, 2].max(), 1), forecasts.shape[1]
    squares = np.empty((len(spans), horizon, n_origins))
    sizes = np.empty((len(spans), n_sizes, horizon))
    _score(values, forecasts, spans, squares, sizes, np.empty((4, n_origins + horizon)))
    return squares, sizes


def _quantiles(squares: Floats, level: float) -> tuple[Floats, Integers]:
    """Along the last axis, which gets sorted: what a new score stays within with probability
    `level`, and how many scores there are.
    """
    squares.sort()
    counts = squares.shape[-1] - np.isnan(squares).sum(axis=-1, dtype=np.int32)
    ranks = np.ceil((counts + 1) * level - 1e-9).astype(int)
    places = np.maximum(np.minimum(ranks, counts) - 1, 0)
    ranked = np.sqrt(np.take_along_axis(squares, places[..., None], axis=-1)[..., 0])
    if (few := ranks > counts).any():
        # Too few to rank: take them as normal, and never go below the largest that was seen.
        mean_square = np.nansum(squares[few], axis=1) / np.maximum(counts[few], 1)
        normal = scipy.special.stdtrit(counts[few], (1 + level) / 2) * np.sqrt(mean_square)
        ranked[few] = np.where(counts[few] >= 2, np.maximum(normal, ranked[few]), np.nan)
    return ranked, counts


def half_widths(store: OnlineSeries, level: float, series: slice = ALL) -> Floats:
    """(series, horizon): what a new error stays within with probability `level`. NaN if unknown."""
    horizon, pools, counts = store.horizon, (store.values.rows, store.extra.rows), store.counts
    n_forecasts = np.minimum(counts[:, N_EXTRA], store.n_forecasts)
    ends = store.values.start + counts[:, N_VALUES], store.extra.start + counts[:, N_EXTRA]
    spans = np.column_stack([*ends, _n_tested(n_forecasts, counts[:, LENGTH])])[series]
    step = max(1, _NUMBERS_AT_ONCE // max(1, horizon * n_forecasts.max()))

    def in_parts(spans: Integers) -> Iterator[tuple[Floats, Floats]]:
        for start in range(0, len(spans), step):
            yield _scored(*pools, spans[start : start + step].copy(), 1)

    parts = [(sizes[:, 0], *_quantiles(squares, level)) for squares, sizes in in_parts(spans)]
    sizes, own, n_scores = map(np.vstack, zip(*parts, strict=True))
    is_few = n_scores < _FEWEST_OWN * np.sqrt(np.arange(1, horizon + 1))
    if len(spans) > 1 and is_few.any():
        sample = in_parts(spans[:: max(1, len(spans) // _POOLED_SERIES)])
        pool = [np.hstack([*squares[..., -2 * _FEWEST_OWN :]]) for squares, _ in sample]
        own = np.where(is_few, _quantiles(np.hstack(pool), level)[0], own)
    return sizes * own


def past_half_widths(y: Floats, forecasts: Floats, level: float) -> Floats:
    """For the forecasts made from each of these values: at the last step, from earlier errors."""
    spans, origins = np.full((1, 3), len(y)), np.arange(len(y))
    squares, sizes = _scored(y[:, None].copy(), forecasts.copy(), spans, len(y))
    is_known = origins + forecasts.shape[1] <= origins[:, None]
    half = sizes[0, :, -1] * _quantiles(np.where(is_known, squares[0, -1], np.nan), level)[0]
    # Until a forecast was not positive, nobody knew that one could be.
    if first := int((forecasts <= 0).any(axis=1).argmax()):
        half[:first] = past_half_widths(y[:first], forecasts[:first], level)
    return half
