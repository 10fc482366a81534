"""From series as they are to plain ones: no wild values, seasons, known effects or shifts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from gpu_krls.data import gaps
from gpu_krls.data.calendar import Calendar
from gpu_krls.engines.interface import Floats
from gpu_krls.models.auto import cleaning, effects
from gpu_krls.models.auto.cases import Cases, count_true, row_means, row_quantiles
from gpu_krls.models.auto.seasons import profiles
from gpu_krls.models.series.windows import Mask
from gpu_krls.training.runner import Runner

_POWERS = (0.5, 1.0, 0.1)  # The first is taken unless another is clearly likelier.
_CLEAR_GAIN, _CLEAR_GAIN_PER_VALUE = 3, 0.05  # in log-likelihood
_FEWEST_FOR_GROWTH = 48  # The last power takes a trend to be exponential, which seldom lasts.
_MANY_ZEROS, _MOST_NOISE = 0.1, 0.25
_ALIKE = 5  # A spike recurs if it is at most so many times the third largest.
_MONTH_AND_YEAR = (28, 29, 30, 31, 364, 365, 366)


@dataclass(frozen=True)
class Setup:
    """What all cases of a table share."""

    horizon: int
    seasons: tuple[int, ...]
    lags: int
    calendar: Calendar
    drop_outliers: bool
    point: str


def _raise_rows(values: Floats, exponents: Floats) -> Floats:
    """Return `values ** exponents` for a column of few distinct exponents.

    NumPy has fast paths for the exponents 0, 0.5, 1 and 2 only if they are scalars.
    """
    distinct = set(exponents[:, 0].tolist())
    if len(distinct) == 1:
        return values ** distinct.pop()
    result = np.empty(values.shape)
    for exponent in distinct:
        rows = exponents[:, 0] == exponent
        result[rows] = values[rows] ** exponent
    return result


@dataclass(frozen=True)
class Transform:
    """To the scale on which a series' changes are of one size. Each field is a column."""

    size: Floats
    power: Floats
    floor: Floats  # 0, or −∞ for a series with negative values

    def take(self, rows: ArrayLike) -> Self:
        return type(self)(
            *(column[np.asarray(rows)] for column in (self.size, self.power, self.floor))
        )

    def forward(self, y: Floats) -> Floats:
        return np.copysign(_raise_rows(np.abs(y / self.size), self.power), y)

    def back(self, z: Floats) -> Floats:
        return _raise_rows(np.maximum(z, self.floor), 1 / self.power) * self.size

    def slope(self, y: Floats) -> Floats:
        """Of `back`, where it gives y, but for a constant factor."""
        return _raise_rows(np.abs(y / self.size), 1 - self.power) * self.size


@dataclass(frozen=True)
class Prepared:
    """The arrays have a row per case, and NaN before it starts."""

    y: Floats  # with gaps filled, and wild values replaced
    is_wild: Mask  # The others that were replaced recur, and are data.
    spikes: Floats  # what was taken from those
    known: Mask
    is_sparse: Mask  # per case, whether many values are 0
    has_new_inputs: Mask  # per case, whether one for the horizon is far beyond its past
    transform: Transform
    plain: Floats  # in units of `step`
    step: Floats  # the mean size of a change
    behind: Floats  # what the seasons and the effects add to each value
    ahead: Floats  # and over the horizon


def _replace_wild(
    y: Floats, x: Floats, rough: Transform, setup: Setup
) -> tuple[Mask, Floats, Floats]:
    """Replace the spikes in `y`, in place.

    Returns the mask of mistakes, the sizes of the recurring spikes, and the sizes of the isolated
    peaks that are expected again a season later.
    """
    z, echoes = rough.forward(y), _MONTH_AND_YEAR * effects.is_daily(setup.calendar)
    errors, is_wild, may_be_seasonal = cleaning.find_wild(z, setup.seasons, echoes)
    is_wild &= ~cleaning.unusual_inputs(x[:, : y.shape[1]])
    rows, spikes = np.flatnonzero(is_wild.any(axis=1)), np.zeros(y.shape)
    usual = rough.take(rows).back(z[rows] - errors[rows])
    sizes = y[rows] - usual
    limits = [sign * _ALIKE * row_quantiles(sign * sizes, 1, 2) for sign in (-1, 1)]
    recurs = is_wild[rows] & (limits[0] <= sizes) & (sizes <= limits[1])
    # Peaks that resemble other values stay in the series, and shape the seasonal profile.
    is_seasonal = may_be_seasonal[rows]
    is_replaced = is_wild[rows] & ~(is_seasonal & recurs)
    peaks = np.zeros(y.shape)
    peaks[rows] = np.where(is_replaced & is_seasonal, sizes, 0)
    spikes[rows] = np.where(is_replaced & recurs, sizes, 0)
    y[rows] = np.where(is_replaced, usual, y[rows])
    is_wild[rows] &= ~recurs & ~is_seasonal
    return is_wild, spikes, peaks


def _repeat_peaks(
    y: Floats, peaks: Floats, transform: Transform, season: int, horizon: int
) -> Floats:
    """Return what `peaks`, which were subtracted from `y`, add to each step of the horizon."""
    rows, times = np.nonzero(peaks)
    baselines = y[rows, times, None]
    transform = transform.take(rows)
    heights = transform.forward(baselines + peaks[rows, times, None]) - transform.forward(baselines)
    by_phase = np.zeros((len(y), season))
    by_phase[rows, (times - y.shape[1]) % season] = heights[:, 0]
    return by_phase[:, np.arange(horizon) % season]


def _compute_mean_log(y: Floats, known: Mask) -> Floats:
    """Return the mean logarithm of the observed values, without each series' first."""
    is_counted = known[:, 1:] & ~np.isnan(y[:, :-1])
    return row_means(np.where(is_counted, np.log(np.maximum(y[:, 1:], 1e-6)), np.nan))


def _likelihood(z: Floats, mean_log: Floats, power: float, known: Mask) -> Floats:
    """Per value and in logarithms, if `z` is what is unexplained of y to this power."""
    changes = np.diff(z)
    changes[~known[:, 1:]] = np.nan
    changes -= row_means(changes)
    spread = row_means(np.abs(changes, out=changes)) / power
    return (power - 1) * mean_log - np.log(spread + 1e-9)


def _likeliest_power(y: Floats, known: Mask, seasons: Sequence[int]) -> Floats:
    """For positive series of at most 1: the power under which the changes are most alike."""
    mean_log = _compute_mean_log(y, known)
    y = np.maximum(y, 1e-6)
    scores = []
    for power in _POWERS:
        z = y**power
        z -= profiles(z, known, seasons[:1], 0)
        scores.append(_likelihood(z, mean_log, power, known))
    counts = count_true(known)
    scores[0] += _CLEAR_GAIN_PER_VALUE + _CLEAR_GAIN / counts
    scores[-1][counts < _FEWEST_FOR_GROWTH] = -np.inf
    return np.array(_POWERS)[np.argmax(scores, axis=0)]


def _level_shifts(z: Floats, known: Mask, seasons: Sequence[int]) -> tuple[Floats, Floats]:
    """What to add to each value, and what is then left beside the seasons.

    A shift bends the seasons' shapes, so these are taken over many cycles.
    """
    # The shape of a longer season that has come only once has steps of its own.
    sure = [*seasons[:1], *(season for season in seasons[1:] if 2 * season <= z.shape[1])]
    rest = z - profiles(z, known, sure, 0, memory=10)
    shifts = cleaning.level_shifts(rest, z, seasons)
    return shifts, rest + shifts


def _at_last_level(z: Floats, known: Mask, seasons: Sequence[int]) -> Floats:
    """A shift adds to a series or, if that fits better, multiplies it and its seasons."""
    shifts, rest = _level_shifts(z, known, seasons)
    if not seasons or not len(rows := np.flatnonzero(~(z <= 0).any(axis=1))):
        return z + shifts
    logs = np.log(z[rows])
    factors, log_rest = _level_shifts(logs, known[rows], seasons)
    result = z + shifts
    has_factors = factors.any(axis=1)
    if not has_factors.any():
        return result
    rows = rows[has_factors]
    known = known[rows]
    log_rest = log_rest[has_factors]
    mean_log = _compute_mean_log(z[rows], known)
    as_sum = _likelihood(rest[rows], mean_log, 1, known)
    as_product = _likelihood(log_rest * 1e-3, mean_log, 1e-3, known)
    # Where noise comes near 0, its logarithms would show huge shifts.
    is_product = (as_product > as_sum) & (row_means(np.abs(np.diff(log_rest))) < _MOST_NOISE)
    products = np.exp(logs[has_factors] + factors[has_factors])
    result[rows] = np.where(is_product, products, result[rows])
    return result


def _drop_time_before_launch(y: Floats) -> None:
    """The zeros before a series that has hardly any since."""
    is_zero = y == 0
    if not is_zero.any():
        return
    is_early = ~np.logical_or.accumulate(np.abs(y) > 0, axis=1)
    later = np.where(is_early | np.isnan(y), np.nan, is_zero)
    is_launched = (row_means(later) < _MANY_ZEROS) & (count_true(~np.isnan(later)) > 4)
    y[is_early & is_launched & (count_true(is_early & is_zero) > 4)] = np.nan


def _fill_rows(y: Floats, season: int) -> Floats:
    """Fill every gap after each row's first value."""
    edges = np.arange(len(y) + 1) * y.shape[1]
    return gaps.filled(y.reshape(-1, 1), season, np.inf, edges).reshape(y.shape)


def _interpolate_around_season(z: Floats, known: Mask, seasons: Sequence[int]) -> Floats:
    """Refill the gaps with the first season's profile plus a linear interpolation of the rest."""
    shape = profiles(z, known, seasons[:1], 0)
    # Each row's last value is observed, so only its leading NaNs are interpolated across rows.
    rest = np.interp(np.arange(z.size), np.flatnonzero(known), (z - shape)[known])
    return np.where(np.isnan(z), np.nan, shape + rest.reshape(z.shape))


def _size(y: Floats) -> Floats:
    largest = np.fmax.reduce(np.abs(y), axis=1, keepdims=True)
    return np.where(largest > 0, largest, 1)


def prepare(cases: Cases, setup: Setup, runner: Runner) -> Prepared:
    horizon, seasons = setup.horizon, setup.seasons
    y = cases.values.take_columns(slice(1)).align_right()[:, :, 0]
    _drop_time_before_launch(y)
    n_times, known = y.shape[1], ~np.isnan(y)
    x, is_new = np.empty((len(y), n_times + horizon, 0)), np.zeros(len(y), bool)
    if cases.future.size:
        x, is_new = effects.standardised(cases.align_inputs(), n_times)

    floor = np.where((y < 0).any(axis=1, keepdims=True), -np.inf, 0)
    rough = Transform(_size(y), np.where(floor == 0, 0.5, 1), floor)
    is_wild = np.zeros(y.shape, bool)
    spikes = peaks = np.zeros(y.shape)
    if setup.drop_outliers:
        is_wild, spikes, peaks = _replace_wild(y, x, rough, setup)
    observed_counts = count_true(known)
    gappy = np.flatnonzero(observed_counts[:, 0] < n_times - known.argmax(axis=1))
    if len(gappy):
        y[gappy] = _fill_rows(y[gappy], next(iter(seasons), 1))

    size = _size(y)
    zeros = count_true(known & (y == 0)) / observed_counts
    power = _likeliest_power(y / size, known, seasons)
    power = np.where(zeros > 0, np.maximum(power, 0.5), power)
    transform = Transform(size, np.where((floor < 0) | (zeros > _MANY_ZEROS), 1, power), floor)
    z = transform.forward(y)
    if seasons and len(gappy):  # Later cycles may show the shape of a gap that earlier ones do not.
        z[gappy] = _interpolate_around_season(z[gappy], known[gappy], seasons)

    added = np.zeros((len(y), n_times + horizon))
    if x.size:
        added += effects.input_effects(z, known, x, seasons, runner)
    if effects.is_daily(setup.calendar):
        ticks = cases.ends[:, None] + np.arange(-n_times, horizon)
        rest = z - added[:, :n_times]
        rest -= profiles(rest, known, seasons[:1], 0)
        added += effects.calendar_effects(rest, known, setup.calendar, ticks)
    z = _at_last_level(z - added[:, :n_times], known, seasons)
    seasonal = profiles(z, known, seasons, horizon, robust=True)
    plain, added = z - seasonal[:, :n_times], added + seasonal
    if peaks.any():
        added[:, n_times:] += _repeat_peaks(y, peaks, transform, seasons[-1], horizon)

    step = row_means(np.where(known[:, 1:], np.abs(np.diff(plain)), np.nan))
    step = np.maximum(step, 1e-9)
    return Prepared(
        y,
        is_wild,
        spikes,
        known,
        zeros[:, 0] > _MANY_ZEROS,
        is_new,
        transform,
        plain / step,
        step,
        added[:, :n_times],
        added[:, n_times:],
    )
