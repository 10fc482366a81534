"""What the calendar, and inputs that are known in advance, add to each value."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from gpu_krls.data.calendar import DAY, Calendar
from gpu_krls.data.gaps import last_known
from gpu_krls.data.outliers import outside, usual_range
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.auto.cases import row_means, window_means
from gpu_krls.models.auto.learners import Examples, KernelSetting
from gpu_krls.models.auto.seasons import profiles
from gpu_krls.models.series.windows import Mask
from gpu_krls.training.runner import Runner

_SURE = 4  # standard errors
_LEVEL_SPAN = 14  # steps to either side
_ROUNDS = 2
_BEYOND = 0.5  # times the range of an input
_CURVE = KernelSetting(width=1, penalty=1, max_dictionary=150)


def is_daily(calendar: Calendar) -> bool:
    return calendar.kind != "integer" and 0.9 * DAY < calendar.mean_step < 1.5 * DAY


def _around_level(values: Floats, span: int = _LEVEL_SPAN) -> Floats:
    return values - window_means(values, -span, span + 1)


def _find_significant_means(rest: Floats, keys: Integers) -> tuple[Integers, Floats]:
    """Return the rows that have a significant mean of `rest` for some key, and their means.

    The means are (rows, keys), with 0 where one is not significant.
    """
    shape = len(rest), keys.max() + 1
    cells = keys[:, : rest.shape[1]] + shape[1] * np.arange(len(rest))[:, None]
    is_observed = ~np.isnan(rest)
    if not is_observed.all():
        cells = cells[is_observed]
    values = rest[is_observed] if cells.ndim == 1 else rest.ravel()
    counts = np.bincount(cells.ravel(), None, shape[0] * shape[1]).reshape(shape)
    sums = np.bincount(cells.ravel(), values, counts.size).reshape(shape)
    squares = np.bincount(cells.ravel(), values**2, counts.size).reshape(shape)
    means = sums / np.maximum(counts, 1)
    explained = sums * means
    key_variance = (squares - explained) / np.maximum(counts - 1, 1)
    mean_square = squares.sum(axis=1) / np.maximum(counts.sum(axis=1), 1)
    variance = np.maximum(mean_square[:, None], key_variance / 2)
    is_significant = (counts > 1) & (explained > _SURE**2 * variance)
    rows = np.flatnonzero(is_significant.any(axis=1))
    return rows, np.where(is_significant[rows], means[rows], 0)


def calendar_effects(z: Floats, known: Mask, calendar: Calendar, ticks: Integers) -> Floats:
    """Of days such as the 1st, a month's last, and 25 December. `ticks` go on over the horizon."""
    days: pd.DatetimeIndex = calendar.local(np.arange(ticks.min() - 1, ticks.max() + 2))
    turns = np.diff(days.month) != 0
    # Where some days are closed, a month's first and last are not always the same dates.
    edge, days = turns[:-1] + 2 * turns[1:], days[1:-1]
    total = np.zeros(ticks.shape)
    rest = np.where(known, _around_level(z, 7), np.nan)
    day_indices = ticks - ticks.min()
    for key in edge, days.day, 31 * days.month + days.day:
        keys = np.asarray(key, np.int64).take(day_indices)
        rows = np.arange(len(z))
        row_rest = rest
        for _ in range(_ROUNDS):
            changed, means = _find_significant_means(row_rest, keys)
            if not len(changed):
                break
            # Another round would give the other rows the same result.
            rows = rows[changed]
            keys = keys[changed]
            total[rows] += np.take_along_axis(means, keys, axis=1)
            residuals = _around_level(z[rows] - total[rows, : z.shape[1]], 7)
            row_rest = np.where(known[rows], residuals, np.nan)
            rest[rows] = row_rest
    return total


def _within_reach(x: Floats, n_times: int) -> tuple[Floats, Mask]:
    """A value for the horizon is held near the past ones."""
    past = x[:, :n_times]
    low, high = (extreme.reduce(past, axis=1, keepdims=True) for extreme in (np.fmin, np.fmax))
    ahead = np.clip(x[:, n_times:], low - _BEYOND * (high - low), high + _BEYOND * (high - low))
    is_held = ~np.isclose(ahead, x[:, n_times:], 1e-9, 0) & ~np.isnan(x[:, n_times:])
    return np.hstack([past, ahead]), is_held.any(axis=(1, 2))


def _with_excesses(x: Floats, n_times: int) -> Floats:
    """What lies beyond the other values becomes an input of its own, if one or two are wild.

    A mistake then gets no effect, and a lone campaign its own.
    """
    past = np.moveaxis(x[:, :n_times], 1, 0).reshape(n_times, -1)
    ends = usual_range(past)
    has_wild = outside(past, ends).any(axis=0).reshape(len(x), 1, -1)
    near = np.where(has_wild, x.clip(*ends.reshape(2, len(x), 1, -1)), x)
    return np.dstack([near, (x - near)[:, :, has_wild.any(axis=(0, 1))]])


def standardised(x: Floats, n_times: int) -> tuple[Floats, Mask]:
    """Inputs of (series, times, inputs). A missing one keeps its last value, or is usual.

    Also the series with one for the horizon that had to be held back.
    """
    x, is_held = _within_reach(x, n_times)
    x = _with_excesses(x, n_times)
    x = np.take_along_axis(x, last_known(~np.isnan(x), axis=1).clip(0), axis=1)
    x = x / np.maximum(np.fmax.reduce(np.abs(x), axis=1, keepdims=True), 1e-300)
    x = x - row_means(x[:, :n_times])
    spread = np.sqrt(row_means(x[:, :n_times] ** 2))
    return np.nan_to_num(x / np.where(spread > 1e-12, spread, np.inf)), is_held


class _Regression:
    """A model per series on fixed rows of (series, times, inputs), for several targets in turn.

    Every fit passes the same X to the runner, which then uploads it once.
    """

    def __init__(self, X: Floats, known: Mask, test_X: Floats, setting: KernelSetting) -> None:
        self._known = known
        self._test_shape = test_X.shape[:2]
        edges = np.r_[0, np.cumsum(known.sum(axis=1))]
        data = Examples(X[known], np.zeros((edges[-1], 1)), np.ones(edges[-1]), edges)
        test_edges = np.arange(len(test_X) + 1) * test_X.shape[1]
        test_rows = test_X.reshape(-1, test_X.shape[2])
        self._jobs = data.online_jobs(setting.specs(data), test_rows, test_edges)

    def fit_predict(self, target: Floats, runner: Runner) -> tuple[Floats, Floats]:
        """Return the predictions for `test_X`, and each series' factor to shrink them by."""
        known = self._known
        row_count = np.count_nonzero(known)
        Y = np.zeros_like(self._jobs.data.Y)
        Y[:row_count, 0] = target[known]
        jobs = replace(self._jobs, data=self._jobs.data._replace(Y=Y))
        y_pred = np.full(target.shape, np.nan)
        y_pred[known], values = np.split(runner.run(jobs).predictions[:, 0], [row_count])
        # The first predictions came from few rows.
        weights = np.cumsum(known, axis=1, dtype=float) ** 2
        trust = row_means(y_pred * target, weights) / (row_means(y_pred**2, weights) + 1e-100)
        return np.nan_to_num(values.reshape(self._test_shape)), trust.clip(0, 1)


def input_effects(
    z: Floats, known: Mask, x: Floats, seasons: Sequence[int], runner: Runner
) -> Floats:
    """`x` goes on over the horizon. Only what moves with it around the level and season counts."""
    n_times = z.shape[1]

    def own_part(values: Floats) -> Floats:
        values = np.where(np.isnan(z), np.nan, values[:, :n_times])
        return np.where(known, _around_level(values - profiles(values, known, seasons, 0)), np.nan)

    moves = np.stack([own_part(column) for column in np.moveaxis(x, 2, 0)], axis=2)
    # A row of no effect for each input comes first. These make a dictionary that float32 can take.
    radius = np.sqrt(row_means(moves**2).sum(axis=2, keepdims=True))
    moves = np.hstack([np.eye(x.shape[2]) * np.maximum(radius, 0.05) / 2, moves])
    target = np.pad(own_part(z), [(0, 0), (x.shape[2], 0)])
    line = KernelSetting(1, 0.01, x.shape[2], kernel="linear")
    straight = _Regression(moves, ~np.isnan(target), x, line).fit_predict(target, runner)[0]

    turns = [2 * np.pi * np.arange(x.shape[1]) / season for season in seasons[:1]]
    phases = [np.broadcast_to(wave(t), x.shape[:2]) / 2 for t in turns for wave in (np.sin, np.cos)]
    X, bent = np.dstack([x, *phases]), np.zeros_like(straight)
    curve = _Regression(X[:, :n_times], known, X, _CURVE)
    for _ in range(_ROUNDS):
        target = own_part(z - (straight + bent)[:, :n_times]) + bent[:, :n_times]
        values, trust = curve.fit_predict(target, runner)
        bent = trust * values
    return straight + bent
