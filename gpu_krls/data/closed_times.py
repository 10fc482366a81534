"""Steps that almost never occur, such as Sundays and nights."""

from dataclasses import replace

import numpy as np
import pandas as pd
import scipy
from numpy.typing import NDArray

from gpu_krls.data.calendar import DAY, Calendar
from gpu_krls.engines.interface import Integers

_RARE = 0.25  # of the rate at which the usual steps occur
_CHANCE = 0.02  # that a cycle with random gaps would show so empty a stretch
LAST_CYCLES, _REOPENED = 6, 3  # A step that has occurred in so many of the last cycles is open.
_SHORTEST_STEP = pd.Timedelta("1s")
_MOST_STEPS = 50_000_000

Mask = NDArray[np.bool_]


def _runs(mask: Mask) -> Integers:
    """The start and the stop of each run of True."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _closed(seen: Mask, possible: Mask, fewest_cycles: int = 2) -> Mask:
    """Both are (cycles, slots). `possible` is where a value could have been seen."""
    hits, chances = (seen & possible).sum(axis=0), possible.sum(axis=0)
    rates = hits / np.maximum(chances, 1)
    usual = np.quantile(rates[hits > 0], 0.75) if hits.any() else 0
    rare = (rates <= _RARE * usual) & (chances >= fewest_cycles)
    rare &= seen[-LAST_CYCLES:].sum(axis=0) < _REOPENED
    rate = (hits[~rare].sum() + 1) / (chances[~rare].sum() + 2)
    for start, stop in _runs(rare):
        n_strays = hits[start:stop].sum()
        chance = scipy.special.bdtr(n_strays, chances[start:stop].sum(), rate) * len(rare)
        # To leave rows out takes more evidence.
        rare[start:stop] = chance < (_CHANCE / 20 if n_strays else _CHANCE)
    return rare


def _by_cycle(steps: Integers, cycle: int) -> tuple[Mask, Mask]:
    first = steps.min() // cycle * cycle
    seen = np.zeros((steps.max() // cycle + 1) * cycle - first, bool)
    seen[steps - first] = True
    possible = np.zeros_like(seen)
    possible[steps.min() - first : steps.max() - first + 1] = True
    return seen.reshape(-1, cycle), possible.reshape(-1, cycle)


def _closed_in_a_week(steps: Integers, per_day: int) -> Mask:
    """Steps count from a Monday's first. Whole days go first, then times of day, then the rest."""
    seen, possible = (mask.reshape(-1, 7, per_day) for mask in _by_cycle(steps, 7 * per_day))
    day_seen, day_possible = seen.sum(axis=2) > 0, possible.sum(axis=2) > 0
    days = _closed(day_seen, day_possible)
    if not day_seen[:, 5:].any() and day_possible[:, 5:].any() and day_seen.sum() > 7:
        days[5:] = True  # One weekend is enough.
    possible = possible & (day_seen & ~days)[:, :, None]
    is_open_day = possible.any(axis=2)
    closed = days[:, None] | _closed(seen[is_open_day], possible[is_open_day])
    weeks = len(seen), -1
    return closed.ravel() | _closed(seen.reshape(weeks), (possible & ~closed).reshape(weeks), 3)


def with_open_steps(calendar: Calendar, is_open: Mask) -> Calendar:
    """`is_open` covers a cycle, from the anchor on."""
    if is_open.all() or not is_open.any():
        return calendar
    return replace(calendar, cycle=len(is_open), open=tuple(map(tuple, _runs(is_open).tolist())))


def reopened(calendar: Calendar, steps: Integers) -> Calendar:
    """`steps` are the closed ones of the last cycles that have had rows."""
    counts = np.bincount(np.unique(steps) % calendar.cycle, minlength=calendar.cycle)
    is_open = ~calendar.ticks_of(np.arange(calendar.cycle))[1] | (counts >= _REOPENED)
    return with_open_steps(calendar.always_open, is_open)


def with_closed_times(calendar: Calendar, steps: Integers) -> Calendar:
    """`steps` are those at which any series has a value, on a calendar with none closed."""
    if calendar.kind != "date" or not len(steps) or np.ptp(steps) > _MOST_STEPS:
        return calendar
    if calendar.offset is not None:
        if calendar.season != 12:
            return calendar
        return with_open_steps(calendar, ~_closed(*_by_cycle(steps, 12), fewest_cycles=3))
    step = pd.Timedelta(calendar.step, calendar.unit)
    if DAY % step or step < _SHORTEST_STEP or np.ptp(steps) < DAY // step:
        return calendar
    anchor = pd.Timestamp(calendar.anchor, unit=calendar.unit)
    shift = (anchor - anchor.normalize() + anchor.day_of_week * DAY) // step
    closed = _closed_in_a_week(steps + shift, DAY // step)
    return with_open_steps(calendar, ~np.roll(closed, -shift))
