"""Rows of one series that fall on the same step."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpu_krls.data.calendar import Calendar
from gpu_krls.engines.interface import Floats, Integers


def disagree(values: Floats, starts: Integers) -> NDArray[np.bool_]:
    """Per group of rows, whether two of them have different values."""
    differ = np.fmin.reduceat(values, starts) < np.fmax.reduceat(values, starts)
    return differ.sum(axis=1) > 0


def may_be_sales(values: Floats, starts: Integers, series: Integers) -> bool:
    """Whether most equal rows have the value that most of their series has, as a till's 1 does."""
    steps = pd.DataFrame({"series": series[starts], "y": values[starts, 0]})
    shares = steps.groupby(["series", "y"])["y"].transform("size")
    shares /= steps.groupby("series")["y"].transform("size")
    is_repeated = (np.diff(starts, append=len(values)) > 1) & (steps["y"].abs() > 0)
    return bool((shares[is_repeated] > 0.5).mean() > 0.5)


def merged(values: Floats, starts: Integers, way: str, n_targets: int) -> Floats:
    """A row per group. Missing values do not count, and only targets are summed."""
    known = ~np.isnan(values)
    if way == "last":
        last = np.maximum.reduceat(np.where(known, np.arange(len(values))[:, None], -1), starts)
        return np.where(last < 0, np.nan, np.take_along_axis(values, last, axis=0))
    sums = np.add.reduceat(np.where(known, values, 0), starts)
    counts = np.add.reduceat(known, starts, dtype=float)
    if way == "sum":
        counts[:, :n_targets] = counts[:, :n_targets] > 0
    return sums / np.where(counts > 0, counts, np.nan)


def are_clock_changes(calendar: Calendar, ticks: Integers, sizes: Integers) -> bool:
    """Whether these steps all lie in an hour that comes twice, as summer time ends."""
    if calendar.kind != "date" or calendar.offset is not None or not calendar.wall_clock:
        return False
    times = calendar.times(ticks)
    is_short = pd.Timedelta(calendar.step, calendar.unit) <= pd.Timedelta("1h")
    # The southern hemisphere's summer ends in March or April.
    is_the_night = (
        (times.day_of_week == 6) & (times.hour <= 3) & times.month.isin([3, 4, 9, 10, 11])
    )
    return bool(is_short and (is_the_night & (sizes == 2)).all())
