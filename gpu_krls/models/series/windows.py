"""From series to the rows that a model learns. NaN marks whatever touches a gap.

Many series are taken end to end, with gaps between them. An origin is the row of the last value
that is known.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.interface import Floats, Integers

Difference: TypeAlias = tuple[int, ...]
"""The distances at which a series is differenced, in turn: () for none, (1, 12) for two."""
Mask: TypeAlias = NDArray[np.bool_]

_MIN_STRIDED_WINDOW_COUNT = 200  # Fewer windows are gathered faster by element.

steps = functools.lru_cache(64)(np.arange)


def as_difference(setting: Any) -> Difference:
    given = setting if isinstance(setting, tuple | list) else [setting]
    return tuple(sorted(int(step) for step in given if step))


def shifted(values: Floats, count: int, axis: int = 0) -> Floats:
    """Along the axis, place t holds place t − count."""
    result, n = np.full(values.shape, np.nan), values.shape[axis]
    if abs(count) < n:
        source = values.swapaxes(0, axis)[max(-count, 0) : n - max(count, 0)]
        result.swapaxes(0, axis)[max(count, 0) : n + min(count, 0)] = source
    return result


def differenced(values: Floats, difference: Difference, axis: int = 0) -> Floats:
    for step in difference:
        values = values - shifted(values, step, axis)
    return values


def _take_windows(values: Floats, origins: Integers, offsets: range) -> Floats:
    """Return a flattened row of `values[origin + offsets]` for each origin.

    `offsets` has a step of 1 or -1. Indices beyond the ends are clipped, as in `take`.
    """
    length = len(offsets)
    starts = origins + (offsets.start + length)
    if offsets.step < 0:
        values = values[::-1]
        starts = len(values) + 2 * length - 1 - starts
    padded = np.empty((len(values) + 2 * length, *values.shape[1:]))
    padded[:length] = values[0]
    padded[length:-length] = values
    padded[-length:] = values[-1]
    # With one opaque item per window, NumPy copies a window with one memcpy.
    item = np.dtype((np.void, padded[:length].nbytes))
    windows = np.ndarray(len(values) + length + 1, item, padded, strides=padded.strides[:1])
    return windows[starts.clip(0, len(windows) - 1)].view(float).reshape(len(origins), -1)


@functools.cache
def _recurrence(difference: Difference) -> list[tuple[int, float]]:
    """Pairs (j, c) such that y[t] = its differenced value + Σ c · y[t − j]."""
    polynomial = np.ones(1)
    for step in difference:
        polynomial = np.r_[polynomial, np.zeros(step)] - np.r_[np.zeros(step), polynomial]
    return [(j, -c) for j, c in enumerate(polynomial.tolist()) if j and c]


@functools.cache
def _same_in_last_cycle(horizon: int, step: int) -> Integers:
    return np.arange(horizon) % step + 1 - step


def continued(y: Floats, origins: Integers, horizon: int, difference: Difference) -> Floats:
    """(origins, horizon): the next values if all further differences were zero."""
    if len(difference) == 1:
        return y.take(origins[:, None] + _same_in_last_cycle(horizon, difference[0]), mode="clip")
    future = np.zeros((len(origins), horizon))
    for h in range(horizon):
        for j, factor in _recurrence(difference):
            earlier = future[:, h - j] if j <= h else y.take(origins + (1 + h - j), mode="clip")
            future[:, h] += factor * earlier
    return future


def summed(changes: Floats, difference: Difference) -> Floats:
    """What these differenced values, a row for each origin, add at each step ahead."""
    total = changes.copy()
    for h in range(total.shape[1]):
        total[:, h] += sum(c * total[:, h - j] for j, c in _recurrence(difference) if j <= h)
    return total


def future_values(y: Floats, horizon: int) -> Floats:
    return np.column_stack([shifted(y, -step) for step in range(1, horizon + 1)])


def run_lengths(good: ArrayLike) -> Integers:
    """How many elements in a row are True, up to and including each."""
    position = np.arange(np.size(good))
    last_false = np.where(good, -1, position)
    position -= np.maximum.accumulate(last_false, out=last_false)
    return position


def all_ahead(good: Mask, horizon: int) -> Mask:
    """Per origin, whether its next `horizon` elements are all True."""
    return run_lengths(np.concatenate([good, np.zeros(horizon, bool)]))[horizon:] >= horizon


def latest_of_each(origins: Integers, ends: Integers, most: int) -> tuple[Integers, Mask]:
    """(series, places): up to so many of each series' origins, and which places hold one. The
    others repeat its first.
    """
    stops = np.searchsorted(origins, ends)
    counts = np.minimum(np.diff(stops, prepend=0), most)[:, None]
    back = np.arange(counts.max(), 0, -1)
    return origins.take(stops[:, None] - np.minimum(back, counts), mode="clip"), back <= counts


class Windows(NamedTuple):
    """Of series that start with a gap, or whose first rows are never asked for."""

    values: Floats  # (rows, columns). Targets come from their first column alone.
    inputs: Floats  # the same with gaps filled
    horizon: int
    difference: Difference

    def at(self, origins: Integers, lags: int) -> tuple[Floats, Floats, Floats]:
        """X, Y and the base, which is what Y leaves out so that errors are in the series' units.

        X has the differenced columns at the origin, then one row before, and so on.
        """
        X, Y, base = self.gather(origins, lags)
        return X, Y, base.repeat(self.horizon // base.shape[1], axis=1)

    def gather(self, origins: Integers, lags: int) -> tuple[Floats, Floats, Floats]:
        """As `at`, but a base that is the same for all steps may have a single column."""
        z = self.inputs
        for step in self.difference:
            z = z[step:] - z[:-step]
        span = sum(self.difference)
        y = self.values[:, 0]
        if len(origins) < _MIN_STRIDED_WINDOW_COUNT:
            column = origins[:, None]
            X = z.take(column - steps(span, span + lags), 0, mode="clip")
            X = X.reshape(len(X), lags * z.shape[1])
            Y = y.take(column + steps(1, self.horizon + 1), mode="clip")
            step_count = self.horizon
        else:
            X = _take_windows(z, origins, range(-span, -span - lags, -1))
            Y = _take_windows(y, origins, range(1, self.horizon + 1))
            step_count = self.horizon if span > 1 else 1
        base = continued(self.inputs[:, 0], origins, step_count, self.difference)
        Y -= base
        return X, Y, base

    def by_series(self, origins: Integers, lags: int) -> tuple[Floats, Floats]:
        """X and Y for origins of (series, places)."""
        X, Y, _ = self.gather(origins.ravel(), lags)
        return X.reshape(*origins.shape, -1), Y.reshape(*origins.shape, -1)

    def known_lags(self) -> Integers:
        """Per origin, how many lags have values. 0 if it has no base."""
        span = sum(self.difference)
        y = np.concatenate([[np.nan], self.inputs[:, 0]])
        base = continued(y, np.arange(1, len(y)), min(self.horizon, span), self.difference)
        # A gap is filled from the value after it, which an origin within the gap has not seen.
        has_base = ~np.isnan(base.sum(axis=1) + self.values[:, 0])
        is_whole = ~np.isnan(differenced(self.inputs, self.difference)).any(axis=1)
        return run_lengths(is_whole) * has_base

    def learnable_lags(self) -> Integers:
        """The same, but 0 where a target is missing."""
        return self.known_lags() * all_ahead(~np.isnan(self.values[:, 0]), self.horizon)
