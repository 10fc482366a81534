"""Isolated wild values, and sudden lasting changes of level."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.auto.cases import (
    count_true,
    lagged,
    row_means,
    row_quantiles,
    select_quantiles,
    window_means,
)
from gpu_krls.models.auto.seasons import is_nested
from gpu_krls.models.series.windows import Mask

_WILD = 4  # times the size that one change in ten reaches
_WILD_AT_AN_END = 10  # where it may also belong to another level
_NO_PEAK = 30**0.5  # times the values around it, in square roots
_FEWEST_VALUES = 10
_SHIFT = 5  # standard deviations of the difference between two stretches
_BRIEF_SHIFT = 7  # the same for the shortest ones
_STRETCH, _SHORTEST_STRETCH, _RECENT = 5, 3, 100


def _neighbours(z: Floats, step: int) -> list[Floats]:
    """Return views of `z` shifted by one and two steps each way, with NaN beyond the ends."""
    time_count = z.shape[1]
    padded = np.full((len(z), time_count + 4 * step), np.nan)
    padded[:, 2 * step : -2 * step] = z
    return [padded[:, count * step : count * step + time_count] for count in (0, 1, 3, 4)]


def _middle(a: Floats, b: Floats, c: Floats, d: Floats) -> tuple[Floats, Floats]:
    """The middle two of four, of which some may be NaN."""
    one, other = np.fmax(np.fmin(a, b), np.fmin(c, d)), np.fmin(np.fmax(a, b), np.fmax(c, d))
    return np.fmin(one, other), np.fmax(one, other)


def _excess(z: Floats) -> Floats:
    """How far each value sticks out from its neighbours. At a step or in a run of three it is 0."""
    return z - np.clip(z, *_middle(*_neighbours(z, 1)))


def _usual_change(changes: Floats, n_spoiled: int) -> Floats:
    """Changes of 0 do not count, or every sale of a slow item would be wild."""
    changes = np.sort(np.where(changes > 1e-12, changes, np.nan), axis=1)
    return np.maximum(select_quantiles(changes, 0.9, n_spoiled), select_quantiles(changes, 0.5, 2))


def _around(block: Floats, rows: Integers, times: Integers, offsets: ArrayLike) -> Floats:
    """A row for each of these cells, with NaN beyond the ends."""
    columns = times[:, None] + np.asarray(offsets, np.int64)
    is_inside = (columns >= 0) & (columns < block.shape[1])
    return np.where(is_inside, block[rows[:, None], columns * is_inside], np.nan)


def unusual_inputs(x: Floats) -> Mask:
    """The times at which any of these (series, times, inputs) is far from its neighbours."""
    found = np.zeros(x.shape[:2], bool)
    for column in np.moveaxis(x, 2, 0):
        excess = np.abs(_excess(column))
        found |= excess > _WILD * row_quantiles(excess, 0.9)
    return found


def find_wild(
    z: Floats, seasons: Sequence[int], echoes: Sequence[int]
) -> tuple[Floats, Mask, Mask]:
    """Return each value's residual, whether it is a spike, and whether that may be a seasonal peak.

    A value is no spike if a similar one comes a season, or any of `echoes` steps, before or after.
    A spike may be a seasonal peak if its phase of the longest season has been observed only once.
    """
    season = next(iter(seasons), 0)
    is_observed = ~np.isnan(z)
    counts = count_true(is_observed)
    is_long = counts >= 3 * season
    rest = z
    if season:
        rest = np.where(is_long, z - np.add(*_middle(*_neighbours(z, season))) / 2, z)
        echoes = [*echoes, *seasons]
    low, high = _middle(*_neighbours(rest, 1))
    errors = rest - (low + high) / 2
    excess = rest - np.minimum(np.maximum(rest, low), high)
    # A wild value makes two large changes, and more in the seasons next to it.
    usual_change = _usual_change(np.abs(rest - lagged(rest, 1)), 6 if season else 2)
    mask = (np.abs(excess) > np.maximum(_WILD * usual_change, 1e-9)) & (counts >= _FEWEST_VALUES)
    may_be_seasonal = np.zeros(z.shape, bool)
    if not mask.any():
        return errors, mask, may_be_seasonal

    # Few cells remain, so the other tests take one element per cell.
    rows, times = np.nonzero(mask)
    values = z[rows, times]
    excess = excess[rows, times]
    usual_change = usual_change[rows, 0]
    is_end = (times == is_observed.argmax(axis=1)[rows]) | (times == z.shape[1] - 1)
    limit = usual_change * np.where(is_end, _WILD_AT_AN_END, _WILD)
    is_wild = np.abs(excess) > limit
    is_wild &= (limit > 0) | (np.abs(values - excess) > 1e-9)  # A first sale is no mistake.
    if season:
        distances = values[:, None] - _around(z, rows, times, season * np.array([1, 2, -1, -2]))
        exceeds_cycles = np.fmin.reduce(distances * np.sign(excess)[:, None], 1) > abs(excess) / 2
        is_wild &= np.where(is_long[rows, 0], exceeds_cycles, True)
        # A peak may be the season's own, until that has come round again.
        is_tested = ~np.isnan(_around(z, rows, times, [seasons[-1], -seasons[-1]])).all(axis=1)
        is_plausible = np.abs(values) <= _NO_PEAK * np.abs(values - excess)
        may_be_seasonal[rows, times] = is_plausible & ~is_tested
    # The last values may be back where the series has mostly been.
    is_recent = times >= z.shape[1] - 2
    medians = np.full(len(rows), np.inf)
    medians[is_recent] = row_quantiles(z[rows[is_recent]], 0.5)[:, 0]
    is_wild &= np.abs(values - medians) >= 2 * usual_change

    unique_rows, inverse = np.unique(rows, return_inverse=True)
    near = _around(_excess(z[unique_rows]), inverse, times, [*echoes, *(-n for n in echoes)])
    mask[rows, times] = is_wild & ~(near / excess[:, None] > 0.5).any(axis=1)
    return errors, mask, may_be_seasonal


def level_shifts(z: Floats, whole: Floats, seasons: Sequence[int]) -> Floats:
    """What to add to each value so that it lies at the series' last level.

    `z` is `whole` less its seasons. A step that comes again a season away belongs to that.
    """
    changes = np.abs(np.diff(z))
    mean_change = row_means(changes)
    jumps = _jumps(z, whole, mean_change, seasons, _STRETCH, _SHIFT)
    # A brief shift starts with a large step.
    if len(own := np.flatnonzero((changes > _BRIEF_SHIFT / 2 * mean_change).any(axis=1))):
        arguments = mean_change[own], seasons, _SHORTEST_STRETCH, _BRIEF_SHIFT
        brief = _jumps(z[own], whole[own], *arguments)
        jumps[own] = np.where(jumps[own] != 0, jumps[own], brief)
    if is_nested(seasons):  # In the first fortnight of hours, an earlier step may be the weekend.
        jumps[count_true(~np.isnan(z))[:, 0] < 2 * seasons[1], : -seasons[0]] = 0
    rows = np.flatnonzero(jumps.any(axis=1))
    later = np.zeros((len(rows), z.shape[1]))
    later[:, :-1] = np.cumsum(jumps[rows, :0:-1], axis=1)[:, ::-1]
    if z.shape[1] > _STRETCH:
        # The last two values are too few to show a new level, but may be back at a recent one.
        steps = z[rows, -3, None] - z[rows, -2:]
        recent = later[:, -_RECENT:]
        back = np.take_along_axis(recent, np.abs(recent - steps[:, -1:]).argmin(1)[:, None], 1)
        later -= back * (steps[:, -1:] * back > back**2 / 2)
        later[:, -2:] *= steps * back <= back**2 / 2
    jumps[rows] = later
    return jumps


def _jumps(
    z: Floats,
    whole: Floats,
    mean_change: Floats,
    seasons: Sequence[int],
    stretch: int,
    least: float,
) -> Floats:
    """Where a stretch of values lies apart from the one before, their difference. Otherwise 0."""
    means = window_means(z, 0, stretch)
    # A jump needs `stretch` values before it, and _SHORTEST_STRETCH values from it on.
    count = max(z.shape[1] - stretch - _SHORTEST_STRETCH + 1, 0)
    result = np.zeros(z.shape)
    if not count:
        return result
    jumps = means[:, stretch : stretch + count] - means[:, :count]
    jumps[np.isnan(z[:, :count])] = np.nan
    jumps -= row_quantiles(jumps, 0.5)  # the trend's part
    sizes = np.abs(jumps)
    spread = np.maximum(1.48 * row_quantiles(sizes, 0.5), mean_change / 2)
    is_large = sizes > least * spread + 1e-9
    if not is_large.any():
        return result

    # Few cells remain, so the other tests take one element per cell.
    rows, columns = np.nonzero(is_large)
    times = columns + stretch
    heights = jumps[rows, columns]
    neighbour_sizes = _around(sizes, rows, columns, np.arange(stretch) - stretch // 2)
    is_shift = np.abs(heights) == np.fmax.reduce(neighbour_sizes, axis=1)
    is_shift &= (z[rows, times] - z[rows, times - 1]) * np.sign(heights) > 0.5 * np.abs(heights)
    # Every value of the two stretches must lie on its own side.
    offsets = np.arange(-stretch, stretch)
    near = z[rows[:, None], (times[:, None] + offsets).clip(max=z.shape[1] - 1)]
    middles = (means[rows, columns] + means[rows, times]) / 2
    sides = (near - middles[:, None]) * heights[:, None]
    distances = np.array([0, *seasons, *(-n for n in seasons)])
    changes = _around(whole, rows, times, distances) - _around(whole, rows, times, distances - 1)
    is_echoed = (np.abs(changes[:, 1:] - changes[:, :1]) < np.abs(heights[:, None]) / 2).any(axis=1)
    is_shift &= ((sides > 0) == (offsets >= 0)).all(axis=1) & ~is_echoed
    result[rows, times] = np.where(is_shift, heights, 0)
    return result
