"""The simple forecasts that any model should beat."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpu_krls.data.ragged import RaggedArray, group_by_length
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.series.defaults import lags_for
from gpu_krls.models.series.windows import Mask, Windows, latest_of_each

_PENALTIES = np.logspace(3, -8, 12)  # per row
_ROUNDING = 1e-13  # for series of at most 1
_REACH = 3  # times the largest change that was learned
_MOST_ROWS, _NUMBERS_AT_ONCE = 2000, 2**19


class Past(NamedTuple):
    values: Floats
    inputs: Floats  # the same with gaps filled
    may_learn: Mask  # by origin
    origins: Integers  # to forecast from


def _ridge(X: Floats, Y: Floats, is_real: Mask, at: Floats) -> Floats:
    """A model per series, with the penalty that generalised cross-validation prefers."""
    n_rows, real = is_real.sum(axis=1)[:, None, None].clip(1), is_real[:, :, None]
    center, level = (real.mT @ part / n_rows for part in (X, Y))
    X, Y = (X - center) * real, (Y - level) * real
    spread = np.sqrt(np.diagonal(gram := X.mT @ X, axis1=1, axis2=2)[:, None] / n_rows)
    spread = np.where(spread > _ROUNDING, spread, np.inf)
    sizes, axes = np.linalg.eigh(gram / spread / spread.mT)
    sizes, products = sizes.clip(0)[:, None], axes.mT @ (X.mT @ Y / spread.mT)
    inverses = 1 / (sizes + n_rows * _PENALTIES[:, None])  # (series, penalties, axes)
    explained = (inverses * (2 - sizes * inverses)) @ (products**2).sum(axis=2, keepdims=True)
    rest = (np.einsum("srh,srh->s", Y, Y)[:, None, None] - explained).clip(0)
    # Windows overlap, so each slope costs more than one row.
    free = n_rows - 1 - (1 + np.sqrt(Y.shape[2])) * (sizes * inverses).sum(axis=2, keepdims=True)
    best = np.where(free > 0, rest / free.clip(1e-9) ** 2, np.inf).argmin(axis=1, keepdims=True)
    slopes = axes @ (products * np.take_along_axis(inverses, best, 1).mT)
    # Slopes on changes that were nearly all alike would make much of any other.
    reach = _REACH * np.abs(Y).max(axis=(1, 2), keepdims=True)
    return level + ((at - center) / spread @ slopes).clip(-reach, reach)


def _forecasts(
    pasts: Sequence[Past], horizon: int, lags: int, naive: Sequence[int]
) -> list[Floats]:
    """For each of these seasons, and then the linear model: all origins' forecasts."""
    gap = max(naive) + 1
    packed = RaggedArray.from_list([past.values for past in pasts]).pack(gap)
    values = packed.rows
    starts = packed.starts
    ends = packed.ends
    lengths = packed.counts + gap
    inputs = RaggedArray.from_list([past.inputs for past in pasts]).pack(gap).rows
    may_learn = RaggedArray.from_list([past.may_learn[:, None] for past in pasts]).pack(gap).rows
    counts = np.array([len(past.origins) for past in pasts])
    origins = np.concatenate([past.origins for past in pasts]) + starts.repeat(counts)
    steps, y, found = 1 + np.arange(horizon), values[:, 0], []
    for season in naive:
        # The last value also stands in where a season back is a gap.
        earlier = y[origins[:, None] + steps + (-steps // season) * season]
        found.append(np.where(np.isnan(earlier), y[origins, None], earlier))

    size = np.fmax.reduceat(np.abs(inputs), ends - lengths).clip(1e-300).repeat(lengths, axis=0)
    windows = Windows(values / size, inputs / size, horizon, (1,))
    linear = inputs[origins, :1].repeat(horizon, axis=1)
    if len(rows := np.flatnonzero((windows.learnable_lags() >= lags) & (may_learn[:, 0] == 1))):
        (rows, is_real) = latest_of_each(rows, ends, _MOST_ROWS)
        (asked, is_asked) = latest_of_each(origins, ends, counts.max())
        changes = _ridge(*windows.by_series(rows, lags), is_real, windows.by_series(asked, lags)[0])
        has_rows = (is_real.sum(axis=1) >= 4).repeat(counts)[:, None]
        linear += np.nan_to_num(changes[is_asked] * size[origins, :1]) * has_rows
    return [*found, linear]


def simple_forecasts(
    pasts: Sequence[Past], horizon: int, seasons: Sequence[int]
) -> dict[str, list[Floats]]:
    """By method, each past's forecasts of (origins, horizon).

    "linear" is ridge regression on the latest changes. With too few it repeats the last value.
    """
    naive = {1: "last value"} | {n: f"seasonal naive ({n})" for n in seasons if n > 1}
    found: dict[str, list] = {name: [None] * len(pasts) for name in (*naive.values(), "linear")}
    lengths = np.array([len(past.values) for past in pasts])
    n_origins = np.array([np.count_nonzero(past.may_learn) for past in pasts])
    lags = np.clip(n_origins // 3, 1, lags_for(next(iter(seasons), None)))
    for count in np.unique(lags).tolist():
        members = np.flatnonzero(lags == count)
        for block in group_by_length(lengths[members], _NUMBERS_AT_ONCE // (count + horizon)):
            own = [pasts[number] for number in members[block]]
            edges = np.cumsum([0, *(len(past.origins) for past in own)]).tolist()
            for each, forecasts in zip(
                found.values(), _forecasts(own, horizon, count, [*naive]), strict=True
            ):
                for place, number in enumerate(members[block].tolist()):
                    each[number] = forecasts[edges[place] : edges[place + 1]]
    return found
