"""Intervals from forecasts made again at earlier origins, with errors in each series' own units."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy

from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.auto.cases import Cases, row_quantiles, space_evenly
from gpu_krls.models.auto.recipe import Outcome

_CUTS, _FEWEST_ORIGINS, _MOST_ORIGINS = 400, 2, 40
_MOST_SERIES = 1500
_HINDSIGHT = 0.95  # The models at earlier origins had fewer values to learn from.
_LATELY = 60  # steps
_USUAL_ORIGINS = 6  # as many as the usual size of a score is worth


class Earlier(NamedTuple):
    cuts: Cases  # Their groups number the origins, from the latest.
    outcome: Outcome
    forecasts: Floats

    @property
    def n_origins(self) -> int:
        return int(self.cuts.groups.max()) + 1


def origins_wanted(n_series: int, horizon: int) -> tuple[int, int, int]:
    """How many earlier origins are tested, how far back the nearest is, and their spacing."""
    count = int(np.clip(_CUTS // n_series, _FEWEST_ORIGINS, _MOST_ORIGINS))
    return count, -(-horizon // 3), horizon // 2 + 1


def earlier_cases(cases: Cases, horizon: int) -> Cases:
    """Within each series' later half."""
    count, min_steps, spacing = origins_wanted(len(cases), horizon)
    indices = np.arange(0, len(cases), -(-len(cases) // _MOST_SERIES))
    indices = indices[cases.lengths[indices] >= 4]
    max_steps = cases.lengths[indices] // 2
    nearest = np.minimum(min_steps, np.maximum(1, max_steps // 3))
    farthest = np.minimum(max_steps, nearest + (count - 1) * spacing)
    steps = space_evenly(nearest, farthest, count).round().astype(np.int64)
    is_distinct = np.diff(steps, prepend=0) > 0
    groups = is_distinct.cumsum(axis=1)[is_distinct] - 1
    return cases.take(indices.repeat(is_distinct.sum(axis=1))).rewind(steps[is_distinct], groups)


def scores_of(cases: Cases, earlier: Sequence[Earlier], horizon: int) -> Floats:
    """(series, origins, horizon): the errors over their usual size. NaN where there is none.

    `earlier` starts with the latest, and only as many origins as are wanted count.
    """
    parts = [np.empty((len(cases), 0, horizon))]
    for cuts, outcome, forecasts in earlier:
        truth = cases.take(cuts.series).read_targets(cuts.ends, horizon)
        errors = np.abs(outcome.transform.forward(truth) - outcome.transform.forward(forecasts))
        parts.append(np.full((len(cases), cuts.groups.max() + 1, horizon), np.nan))
        # A series that had not yet changed had no usual size.
        usual = np.where(outcome.spread > 1e-8, outcome.spread, np.nan)
        parts[-1][cuts.series, cuts.groups] = _HINDSIGHT * errors / usual
    return np.hstack(parts)[:, : origins_wanted(len(cases), horizon)[0]]


def _log_quantiles(scores: Floats, level: float) -> Floats:
    """Per step, from (origins, horizon). Steps within a factor of 2 are pooled."""
    horizon = scores.shape[1]
    edges = np.unique(np.minimum(2 ** np.arange(horizon.bit_length() + 1) - 1, horizon))
    parts = [scores, *(scores[:, start:stop] for start, stop in pairwise(edges))]
    overall, *own = np.log([row_quantiles(p.reshape(1, -1), level).item() + 1e-12 for p in parts])
    counts = np.count_nonzero(~np.isnan(scores[:, edges[:-1]]), axis=0)
    bands = overall + counts / (counts + 10) * (own - overall)
    return np.interp(
        np.log(np.arange(1, horizon + 1)), np.log((edges[:-1] + 1) * edges[1:]) / 2, bands
    )


def _kind(cases: Cases) -> Integers:
    """Return 0, 1 or 2 for a case that has lately changed at nearly every step, at some or none."""
    recent = cases.values.take_columns(slice(1)).take_last(_LATELY)
    y = recent.align_right()[:, :, 0]
    # NaN counts as a change, so the padding is subtracted.
    change_counts = np.count_nonzero(np.diff(y), axis=1) - (y.shape[1] - recent.counts)
    return (change_counts < 0.6 * (recent.counts - 1)).astype(np.int64) + (change_counts == 0)


def factors(cases: Cases, scores: Floats, level: float) -> Floats:
    """(series, horizon): how many usual sizes a new error stays within with probability `level`.

    A series that seldom changes has other scores than one that does, so the kinds are kept apart.
    """
    kinds = np.broadcast_to(_kind(cases), len(cases))
    found = np.empty((len(cases), scores.shape[2]))
    for kind in np.unique(kinds):
        found[kinds == kind] = _factors(scores[kinds == kind], level)
    return found


def _factors(scores: Floats, level: float) -> Floats:
    scores = scores.reshape(-1, horizon := scores.shape[2])
    usual = np.log(1.25 * scipy.special.stdtrit(5, (1 + level) / 2))
    if not (n_origins := np.count_nonzero(~np.isnan(scores).all(axis=1))):
        return np.exp(usual)
    pooled = _log_quantiles(scores, min(level + level / (2 * n_origins), 1))
    # Errors that overlap in time are much alike, so they are fewer than they seem.
    share = _USUAL_ORIGINS / (n_origins / min(horizon, 2) + _USUAL_ORIGINS)
    # Errors far below the usual size are no accident, so a few of them are believed.
    return np.exp(pooled + np.minimum(usual - pooled, 1) * share)
