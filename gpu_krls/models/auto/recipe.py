"""A forecast for each case: a first guess, corrected by a model that its group shares."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, fields, replace
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpu_krls.data.ragged import group_by_length
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.auto.cases import Cases, count_true
from gpu_krls.models.auto.learners import Examples, KernelSetting, model_means
from gpu_krls.models.auto.preparation import Prepared, Setup, Transform, prepare
from gpu_krls.models.auto.smoothing import Smoothed
from gpu_krls.models.series.windows import Mask
from gpu_krls.training.jobs import Jobs
from gpu_krls.training.runner import Runner
from gpu_krls.training.scaling import GOLDEN

_NUMBERS_AT_ONCE, _BYTES_PER_BATCH = 2**22, 2**23
_OWN_ROWS = 400
_FEWEST_SHARED_ROWS, _MOST_SHARED_ROWS = 12_000, 100_000
_LEAST_ERROR = 0.3  # of the usual one, for the weights that make the loss nearly absolute
_WIDTH, _PENALTY, _MOST_LINEAR = 0.85, 4, 3
_N_SUMMARIES = 4


@dataclass(frozen=True)
class Outcome:
    """The arrays have a row per case."""

    forecasts: Floats  # about the medians
    uplift: Floats  # from those to the point that is asked for
    transform: Transform
    spread: Floats  # per step, the usual size of an error on the transform's scale
    wild: Integers  # a case and a tick in each row, in rising order
    replacements: Floats  # of those values
    failed: Integers  # the cases whose models broke down, and that have only the first guess
    strained: Integers  # those with an input for the horizon that is far beyond its past


@dataclass(frozen=True)
class _Rows:
    X: Floats
    Y: Floats  # the first guess's errors. An unknown one is NaN, and is learned as 0.
    weights: Floats
    models: Integers
    draws: Floats  # They fall evenly between 0 and 1.

    def take(self, rows: Mask | Integers) -> Self:
        if rows.dtype == bool and rows.all():
            return self
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        names = (field.name for field in fields(cls))
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))


def _features(
    data: Prepared, smoothed: Smoothed, rows: Integers, times: Integers, setup: Setup
) -> Floats:
    """The window around its level, and what it cannot show of the series' longer past."""
    first = data.plain[np.arange(len(data.plain)), data.known.argmax(axis=1), None]
    padded = np.hstack(
        [first.repeat(setup.lags, axis=1), np.where(np.isnan(data.plain), first, data.plain)]
    )
    X = np.empty((len(rows), setup.lags + 1 + _N_SUMMARIES))
    window = sliding_window_view(padded, setup.lags + 1, axis=1)[rows, times]
    np.subtract(window, smoothed.level[rows, times, None], out=X[:, _N_SUMMARIES:])
    X[:, 0] = smoothed.slope[rows, times] * min(setup.horizon, 24) / 2
    X[:, 1] = 4 * smoothed.rate[rows, times]
    X[:, 2] = 2 * np.abs(np.diff(window)).mean(axis=1)
    X[:, 3] = np.log(np.maximum(data.step / data.transform.power, 1e-3))[rows, 0]
    X[:, :_N_SUMMARIES] *= np.sqrt(setup.lags + 1)
    return X


def _compute_errors(data: Prepared, guesses: Floats) -> Floats:
    """Return (cases, horizon, origins): the errors of `guesses` from the latest origins.

    An error is NaN if its value is missing, or if its origin cannot be learned from.
    """
    _, horizon, origin_count = guesses.shape
    times = np.arange(data.known.shape[1])[-origin_count:]
    y_true = np.full((len(guesses), origin_count + horizon - 1), np.nan)
    np.copyto(
        y_true[:, : origin_count - 1],
        data.plain[:, times[0] + 1 :],
        where=data.known[:, times[0] + 1 :],
    )
    is_usable = data.known[:, -origin_count:] & ~np.isnan(y_true[:, :origin_count])
    is_usable &= (times >= data.known.argmax(axis=1)[:, None] + 2) & (data.step > 1e-9)
    errors = sliding_window_view(y_true, origin_count, axis=1) - guesses
    errors.swapaxes(1, 2)[~is_usable] = np.nan
    return errors


def _measure_errors(errors: Floats, is_sparse: Mask, memory: int) -> tuple[Floats, Floats]:
    """Return the recent mean absolute error of (cases, horizon), and weights of (cases, origins).

    The weights make the loss nearly absolute, unless the median of a case would be 0.
    """
    _, horizon, origin_count = errors.shape
    is_missing = np.isnan(errors)
    sizes = np.abs(errors)
    sizes[is_missing] = 0
    decay = np.exp(-np.minimum(np.arange(origin_count - 1, -1, -1) / memory, 30))
    sums = sizes @ decay
    totals = np.einsum("cho,o->ch", ~is_missing, decay)
    # Far steps have few errors, and these overlap, so they lean on those of a random walk.
    steps = np.arange(1, horizon + 1)
    walk = (sums[:, :1] + 2) / (totals[:, :1] + 2) * steps**0.4
    spread = (sums + (2 + steps / 2) * walk) / (totals + 2 + steps / 2)

    counts = np.maximum(horizon - count_true(is_missing), 1)
    relative_sizes = ((1 / spread)[:, None] @ sizes / counts)[:, 0]
    relative_sizes[is_sparse] = 1
    return spread, ~is_missing[:, 0] / np.maximum(relative_sizes, _LEAST_ERROR)


def _shortfall(data: Prepared, errors: Floats, weights: Floats) -> Floats:
    """Per case, how far such forecasts have fallen short of the values in total.

    It is in units of the transform's slope, and so carries over to other levels. `errors` and
    `weights` are (cases, origins), for one step ahead, without the last column's origin.
    """
    is_usable = ~np.isnan(errors)
    targets = slice(data.y.shape[1] - errors.shape[1], None)

    def divide_sums(numerators: Floats, denominators: Floats) -> Floats:
        numerator = np.where(is_usable, numerators, 0).sum(axis=1, keepdims=True)
        denominator = np.where(is_usable, denominators, 0).sum(axis=1, keepdims=True)
        return numerator / np.maximum(denominator, 1e-9)

    # The models take out the errors' weighted mean.
    errors = errors - divide_sums(weights * errors, weights)
    z = data.plain[:, targets] * data.step + data.behind[:, targets]
    unit = replace(data.transform, size=np.ones(1))
    fitted = unit.back(z - errors * data.step)
    # The first guesses were rough.
    ages = np.arange(data.y.shape[1], dtype=float)[targets] - data.known.argmax(axis=1)[:, None]
    shortfall = divide_sums(ages * (unit.back(z) - fitted), ages * unit.slope(fitted))
    if data.spikes.any():
        y = data.y[:, targets] / data.transform.size
        shortfall += divide_sums(data.spikes[:, targets] / data.transform.size, unit.slope(y))
    return shortfall


def _correcting_jobs(rows: _Rows, X: Floats, asking: Integers) -> Jobs:
    """Models that learn `rows`, and predict at X. `asking` is each row's model, in rising order."""
    # The dictionary fills from the first rows, which must come from all series and times.
    rows, numbers = rows.take(np.lexsort((rows.draws, rows.models))), np.arange(asking[-1] + 2)
    edges, asked = np.searchsorted(rows.models, numbers), np.searchsorted(asking, numbers)
    weights = rows.weights / model_means(rows.weights[:, None], edges)[rows.models, 0]
    data, counts = Examples(rows.X, np.nan_to_num(rows.Y), weights, edges), np.diff(edges)
    # More rows bear a larger dictionary, and a freer linear part.
    size, linear = 100 + np.minimum(counts // 100, 100), np.minimum(counts / 1000, _MOST_LINEAR)
    specs = replace(KernelSetting(_WIDTH, _PENALTY, 1, linear).specs(data), max_dictionary=size)
    return data.jobs(specs, edges[1:], X, asked[:-1], asked[1:])


def _sample_origins(
    errors: Floats, series: Integers, group_sizes: Integers
) -> tuple[Integers, Integers, Floats]:
    """Select each case's latest usable origins, subsampled if its group is large.

    Returns the case, the steps before its end, and a uniform draw for each selected origin.
    """
    _, horizon, origin_count = errors.shape
    depths = np.maximum(_FEWEST_SHARED_ROWS // group_sizes, 3 * max(horizon, 4)) + horizon
    is_recent = np.arange(origin_count - 1, -1, -1) < depths[:, None]
    rows, columns = np.nonzero(is_recent & ~np.isnan(errors[:, 0]))
    back = origin_count - 1 - columns
    draws = (back * GOLDEN + series[rows] * 2**0.5) % 1
    is_selected = draws * depths[rows] * group_sizes[rows] < _MOST_SHARED_ROWS
    return rows[is_selected], back[is_selected], draws[is_selected]


class _Draft:
    """One table's forecasts, as they are worked out. Its arrays have a row per case."""

    def __init__(self, cases: Cases, setup: Setup) -> None:
        self.cases, self.setup, n_cases = cases, setup, len(cases)
        self.groups = np.unique(cases.groups, return_inverse=True)[1]
        by_step = np.empty((4, n_cases, setup.horizon))
        self.guess, self.corrections, self.ahead, self.spread = by_step
        self.transform = np.empty((3, n_cases, 1))
        self.step, self.shortfall = np.zeros((2, n_cases, 1))
        self.X = np.empty((n_cases, setup.lags + 1 + _N_SUMMARIES))
        self.has_new_inputs = np.empty(n_cases, bool)
        self.wild_cells: list[Integers] = []  # a case and a tick in each row
        self.replacements: list[Floats] = []

    def jobs(self, runner: Runner) -> Iterator[tuple[tuple[Self, Integers], Jobs]]:
        """Prepares a block of cases at a time. A group learns once all its cases are prepared."""
        waiting: list[_Rows] = []
        max_cells = _NUMBERS_AT_ONCE // (self.setup.lags + self.setup.horizon + 20)
        peers, order = np.bincount(self.groups), np.argsort(self.groups, kind="stable")
        n_left = peers.copy()
        for chosen in group_by_length(self.cases.lengths, max_cells):
            waiting.append(self._prepare_block(chosen, peers[self.groups[chosen]], runner))
            n_left -= np.bincount(self.groups[chosen], minlength=len(peers))
            if (is_ready := n_left == 0).any():
                rows, n_left[is_ready] = _Rows.join(waiting), -1
                waiting = [rows.take(~is_ready[rows.models])]
                own, rows = order[is_ready[self.groups[order]]], rows.take(is_ready[rows.models])
                places = np.cumsum(is_ready) - 1
                rows = replace(rows, models=places[rows.models])
                yield (self, own), _correcting_jobs(rows, self.X[own], places[self.groups[own]])

    def _prepare_block(self, indices: Integers, group_sizes: Integers, runner: Runner) -> _Rows:
        """Fill in the arrays for the cases at `indices`, and return their training rows."""
        setup = self.setup
        cases = self.cases.take(indices)
        data = prepare(cases, setup, runner)
        self.transform[:, indices] = astuple(data.transform)
        self.step[indices] = data.step
        self.ahead[indices] = data.ahead
        self.has_new_inputs[indices] = data.has_new_inputs
        time_count = data.known.shape[1]
        wild_rows, wild_times = np.divmod(np.flatnonzero(data.is_wild), time_count)
        ticks = cases.ends[wild_rows] - time_count + wild_times
        self.wild_cells.append(np.column_stack([indices[wild_rows], ticks]))
        self.replacements.append(data.y[wild_rows, wild_times])

        smoothed = Smoothed.of(data.plain, setup.horizon)
        first_origin = max(time_count - _OWN_ROWS - setup.horizon, 0)
        guesses = smoothed.forecast_from(first_origin, setup.horizon)
        self.guess[indices] = guesses[:, :, -1]
        errors = _compute_errors(data, guesses)
        memory = 4 * max([setup.horizon, 6, *setup.seasons[:1]])
        self.spread[indices], weights = _measure_errors(errors, data.is_sparse, memory)
        if setup.point == "mean":
            self.shortfall[indices] = _shortfall(data, errors[:, 0, :-1], weights[:, :-1])

        rows, back, draws = _sample_origins(errors, cases.series, group_sizes)
        # The forecasts' own features come first.
        feature_rows = np.concatenate([np.arange(len(cases)), rows])
        feature_back = np.concatenate([np.zeros(len(cases), np.int64), back])
        X = _features(data, smoothed, feature_rows, time_count - 1 - feature_back, setup)
        self.X[indices] = X[: len(cases)]
        Y = errors[rows, :, -1 - back]
        models = self.groups[indices[rows]]
        return _Rows(X[len(cases) :], Y, weights[rows, -1 - back], models, draws)

    def outcome(self) -> Outcome:
        failed, step = np.flatnonzero(np.isnan(self.corrections).any(axis=1)), self.step
        self.corrections[failed], transform = 0, Transform(*self.transform)
        plain = self.guess + self.corrections * (step > 1e-9)
        forecasts, spread = transform.back(plain * step + self.ahead), self.spread * step
        uplift = np.maximum(
            self.shortfall * transform.slope(forecasts), transform.floor - forecasts
        )
        cells = np.concatenate(self.wild_cells)
        order = np.argsort(cells[:, 0], kind="stable")
        wild = cells[order]
        replacements = np.concatenate(self.replacements)[order]
        strained = np.flatnonzero(self.has_new_inputs)
        return Outcome(forecasts, uplift, transform, spread, wild, replacements, failed, strained)


def forecast(tables: Sequence[tuple[Cases, Setup]], runner: Runner) -> list[Outcome]:
    """For tables of one horizon. Each is forecast as if alone, but all learn together."""
    drafts = [_Draft(*table) for table in tables]
    parts = (part for draft in drafts for part in draft.jobs(runner))
    for (draft, cases), outcomes in runner.map(parts, n_bytes=_BYTES_PER_BATCH):
        draft.corrections[cases] = outcomes.predictions
    return [draft.outcome() for draft in drafts]
