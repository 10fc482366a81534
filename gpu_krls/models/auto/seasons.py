"""The shape that a season has in each series."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_krls.data.season import get_min_length
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.auto.cases import count_true, row_quantiles, sum_windows
from gpu_krls.models.series.windows import Mask

_DECAY = 0.75  # of a cycle's weight, for each later one
_NESTED = 14  # as many cycles of one season in another, at most
_ODD = 2  # times the distance from the usual shape that four values in five stay within
_BAND = 0.5  # Harmonics within this much of each other, in logarithms, are judged together.
_MAX_DFT_MATRIX_SIZE = 32  # Up to this season, a matrix product is faster than an FFT per cycle.


def _estimate_trend(z: Floats, starts: Integers, season: int) -> Floats:
    """Return the centered moving average over one season, extrapolated linearly to both ends.

    Row i of `z` is NaN before column `starts[i]`, where the result is unspecified.
    """
    half = season // 2
    if starts.any():
        z = np.where(np.isnan(z), 0, z)
    trend = sum_windows(z, -half, season - half)
    trend /= season
    means = trend[:, half:-half]  # of the windows that lie within the array
    if season % 2 == 0:
        means[:] = (means + trend[:, half + 1 :][:, : means.shape[1]]) / 2
    rows = np.arange(len(z))[:, None]
    last = means.shape[1] - 1
    first = np.minimum(starts, last)[:, None]
    span = np.minimum(season, last - first)
    first_slope = (means[rows, first + span] - means[rows, first]) / np.maximum(span, 1)
    last_slope = (means[:, -1:] - means[rows, last - span]) / np.maximum(span, 1)
    offsets = np.arange(1, half + 1)
    trend[:, -half:] = means[:, -1:] + offsets * last_slope
    trend[rows, first + half - offsets] = means[rows, first] - offsets * first_slope
    return trend


def _split_cycles(block: NDArray, season: int) -> NDArray:
    """Copy (series, times) to (cycles, season, series), with zeros before the first time.

    With the series innermost, sums over cycles run on contiguous memory for any season.
    """
    padding = -block.shape[1] % season
    cycles = np.empty((padding + block.shape[1], len(block)), block.dtype)
    cycles[:padding] = 0
    cycles[padding:] = block.T
    return cycles.reshape(-1, season, len(block))


@functools.cache
def _get_dft_matrix(season: int) -> Floats:
    """Return (2 * frequencies, season): the real parts of the real DFT, then the imaginary."""
    matrix = np.fft.rfft(np.eye(season), axis=0)
    return np.vstack([matrix.real, matrix.imag])


def _sum_power_spectra(cycles: Floats) -> Floats:
    """Return (series, frequencies): the sum of the cycles' power spectra."""
    _, season, series_count = cycles.shape
    if season > _MAX_DFT_MATRIX_SIZE:
        spectra = np.fft.rfft(cycles, axis=1)
        return (spectra.real**2 + spectra.imag**2).sum(axis=0).T
    parts = _get_dft_matrix(season) @ cycles
    return np.einsum("cfn,cfn->fn", parts, parts).reshape(2, -1, series_count).sum(axis=0).T


def _clip_deviations(cycles: Floats, is_observed: Mask) -> Floats:
    """Limit each value's deviation from the mean cycle, so that a holiday does not distort it."""
    counts = is_observed.sum(axis=0)
    deviations = cycles - cycles.sum(axis=0) / np.maximum(counts, 1)
    # A phase that is observed once has a deviation of 0, which says nothing about the noise.
    is_repeated = is_observed & (counts > 1)
    sizes = np.where(is_repeated, np.abs(deviations), np.nan).reshape(-1, cycles.shape[2])
    limits = _ODD * row_quantiles(np.ascontiguousarray(sizes.T), 0.8)[:, 0]
    return cycles - (deviations - np.minimum(np.maximum(deviations, -limits), limits))


def profile(
    z: Floats,
    known: Mask,
    season: int,
    min_length: int,
    horizon: int,
    caution: float = 1,
    memory: float = 1,
    robust: bool = False,
) -> Floats:
    """What the season adds at each time and over the horizon. It is 0 for a short series.

    Each harmonic is shrunk by the share of it that the differences between cycles would explain,
    times `caution`. `memory` stretches the time over which old cycles fade. `min_length`, the
    length from which a series is not short, must exceed `season`.
    """
    n_rows, n_times = z.shape
    if n_times < min_length:
        return np.zeros((n_rows, n_times + horizon))
    starts = np.isnan(z).argmin(axis=1)
    detrended = z - _estimate_trend(z, starts, season)
    if known.all():
        known = known[:1]  # All series have the same weights.
    else:
        detrended[~known] = 0
    cycles = _split_cycles(detrended, season)
    is_observed = _split_cycles(known, season)
    if robust:
        cycles = _clip_deviations(cycles, is_observed)
    ages = np.arange(len(cycles) * season, 0, -1).reshape(-1, season, 1) / (season * memory)
    weights = _DECAY ** np.minimum(ages, 200) * is_observed
    totals = weights.sum(axis=0)
    totals[totals == 0] = 1
    shape = np.einsum("csn,csn->sn", cycles, weights) / totals
    squared_weights = (np.einsum("csn,csn->sn", weights, weights) / totals**2).sum(axis=0)

    cycles -= shape
    cycles *= is_observed
    degrees = np.maximum(count_true(known) - season, 1)
    noise = _sum_power_spectra(cycles) * (squared_weights[:, None] / degrees)
    harmonics = np.fft.rfft(shape.T)
    logs = np.log(np.arange(1, season // 2 + 1)) / _BAND
    # Its product with its transpose is a bell, and is never formed: a season may be long.
    bands = np.exp(-((logs[:, None] - np.arange(-4, logs[-1] + 4, 0.5)) ** 2))
    counts = n_times - starts[:, None]
    doubt = caution * np.where(counts < 2 * season, 2, 1) * (noise[:, 1:] @ bands @ bands.T)
    power = np.abs(harmonics[:, 1:]) ** 2 @ bands @ bands.T
    harmonics[:, 0] = 0
    harmonics[:, 1:] *= np.maximum(1 - doubt / (power + 1e-100), 0) * (counts >= min_length)
    return np.fft.irfft(harmonics, season).take(np.arange(-n_times, horizon) % season, axis=1)


def is_nested(seasons: Sequence[int]) -> bool:
    """Whether the second season is a few of the first, as a week is of days."""
    return len(seasons) > 1 and seasons[1] <= _NESTED * seasons[0]


def profiles(
    z: Floats,
    known: Mask,
    seasons: Sequence[int],
    horizon: int,
    memory: float = 1,
    robust: bool = False,
) -> Floats:
    """Of all seasons together. The longer ones have fewer cycles, and need more evidence."""
    steps = [(season, 2 if number else 1, memory) for number, season in enumerate(seasons)]
    if is_nested(seasons):
        # A day's shape is taken over whole weeks first, or the last weekdays would bend it.
        steps = [(seasons[0], 1, memory * seasons[1] / seasons[0]), *steps[1:], steps[0]]
    if not steps:
        return np.zeros((len(z), z.shape[1] + horizon))
    season, caution, step_memory = steps[0]
    min_length = get_min_length(season, seasons)
    total = profile(z, known, season, min_length, horizon, caution, step_memory, robust)
    for season, caution, step_memory in steps[1:]:
        residuals = z - total[:, : z.shape[1]]
        min_length = get_min_length(season, seasons)
        total += profile(
            residuals, known, season, min_length, horizon, caution, step_memory, robust
        )
    return total
