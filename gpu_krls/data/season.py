"""The lengths of series' cycles."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import scipy

from gpu_krls.data.calendar import Calendar
from gpu_krls.data.ragged import RaggedArray, group_by_length
from gpu_krls.engines.interface import Floats, Integers

Seasons = Sequence[int] | None
_LONGEST_SEASON = 400
_SERIES_TO_ASK = 60
_STEPS_IN_A_DAY = (24, 48, 96, 144, 288)
_MULTIPLES = np.arange(1, 4)  # of a cycle, at which the autocorrelation is compared
_MIN_CHANGES = 8
_ROWS_PER_BLOCK = 2**16


def _autocorrelate_changes(y: Floats) -> tuple[Floats, Integers]:
    """Return the autocorrelation of each row's changes by lag, and how many changes it has.

    It is 0 at every lag for a row whose changes are too few or all equal.
    """
    changes = y[:, 1:] - y[:, :-1]
    is_missing = np.isnan(changes)
    counts = changes.shape[1] - is_missing.sum(axis=1)
    extents = np.fmax.reduce(changes, axis=1) - np.fmin.reduce(changes, axis=1)
    changes[is_missing] = 0
    changes -= (changes.sum(axis=1) / np.maximum(counts, 1))[:, None]
    changes /= np.where(extents > 0, extents, 1)[:, None]
    changes[is_missing | ~((counts >= _MIN_CHANGES) & (extents > 0))[:, None]] = 0
    lag_count = min(changes.shape[1], _MULTIPLES[-1] * (_LONGEST_SEASON + 1) + 1)
    size = scipy.fft.next_fast_len(changes.shape[1] + lag_count, real=True)
    spectra = np.fft.rfft(changes, size)
    correlation = np.fft.irfft(spectra.real**2 + spectra.imag**2, size)[:, :lag_count]
    return correlation / np.where(correlation[:, :1] > 0, correlation[:, :1], 1), counts


def _find_block_seasons(y: Floats, lengths: Integers) -> Integers:
    """Return `find_seasons` for rows of `y` that have `lengths` values after their padding."""
    correlation, counts = _autocorrelate_changes(y)
    max_lags = np.minimum(_LONGEST_SEASON, (lengths - 1) // 3)[:, None]
    lags = np.arange(1, max_lags.max() + 1)
    heights = correlation[:, lags]
    is_peak = (heights > correlation[:, lags - 1]) & (heights >= correlation[:, lags + 1])
    min_heights = np.maximum(0.15, 4 / np.sqrt(np.maximum(counts, 1)))
    is_peak &= (lags <= max_lags) & (heights >= min_heights[:, None])
    # Noise on a slow wave makes a peak at 2, before the correlation has fallen.
    is_peak &= np.minimum.accumulate(heights, axis=1) < heights / 3
    heights *= is_peak
    # Multiples of a cycle peak about as high as it does, and show its length more sharply.
    first_peaks = lags[(heights > 0.8 * heights.max(axis=1, keepdims=True)).argmax(axis=1)]
    candidates = np.maximum(first_peaks[:, None] + np.arange(-1, 2), 2)
    multiples = np.minimum(candidates[:, :, None] * _MULTIPLES, lengths[:, None, None] - 2)
    rows = np.arange(len(y))
    best = correlation[rows[:, None, None], multiples].sum(axis=2).argmax(axis=1)
    return candidates[rows, best] * is_peak.any(axis=1)


def find_seasons(series: RaggedArray) -> Integers:
    """Return the first strong peak in the autocorrelation of each series' changes, or 0."""
    seasons = np.zeros(len(series), np.int64)
    usable = np.flatnonzero(series.counts > _MIN_CHANGES)
    for block in group_by_length(series.counts[usable], _ROWS_PER_BLOCK):
        targets = series.take(usable[block]).take_columns(slice(1))
        seasons[usable[block]] = _find_block_seasons(targets.align_right()[:, :, 0], targets.counts)
    return seasons


def find_season(y: Floats) -> int | None:
    """Return `find_seasons` for one series, with None for no season."""
    return find_seasons(RaggedArray.from_list([y[:, None]])).item() or None


def _common_seasons(series: Sequence[Floats]) -> tuple[int, ...]:
    """The cycle that most of these series show. One that may be a day comes with its week."""
    sample = [y[:, None] for y in series[:: max(1, len(series) // _SERIES_TO_ASK)]]
    votes = Counter(filter(None, find_seasons(RaggedArray.from_list(sample)).tolist()))
    season, count = max(votes.items(), key=lambda vote: vote[1], default=(0, 0))
    if count <= len(sample) / 10:
        return ()
    day = season // 7 if season in (7 * steps for steps in _STEPS_IN_A_DAY) else season
    return (day, 7 * day) if day in _STEPS_IN_A_DAY else (season,)


def get_min_length(season: int, seasons: Sequence[int]) -> int:
    """Return the series length from which `season`, one of the ascending `seasons`, is used.

    The shortest season needs just over a cycle. A longer one needs a cycle and a third.
    """
    return season + (1 if season == seasons[0] else max(4, season // 3))


def seasons_of(
    calendar: Calendar, series: Sequence[Floats], given: Seasons = None
) -> tuple[int, ...]:
    """Of the given ones, the dates' or else the values', those that the longest series can show."""
    seasons = (calendar.seasons or _common_seasons(series)) if given is None else given
    longest = max(map(len, series))
    return tuple(n for n in seasons if get_min_length(n, seasons) <= longest)
