"""For series that follow a rule closely: one sharp model, whose forecasts are fed back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpu_krls.data.ragged import RaggedArray
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.auto.cases import Cases, space_evenly
from gpu_krls.models.auto.learners import Examples, KernelSetting, model_means
from gpu_krls.models.auto.preparation import Setup
from gpu_krls.models.auto.recipe import Outcome, forecast
from gpu_krls.models.series.windows import Windows, run_lengths
from gpu_krls.training.jobs import Wanted, ranges
from gpu_krls.training.runner import Runner

NONE = -1

_SHAPES = np.array([(8, 1), (24, 1), (40, 0.5)])  # lags, and the width in radii
_MOST_LAGS = 40
_FEWEST_VALUES = 300
_PILOTS, _MODELS_AT_ONCE, _ORIGINS = 4, 48, 6
_PROMISING, _BETTER = 0.5, 0.8  # times the recipe's error, one step ahead and over the horizon


@dataclass(frozen=True)
class _Effort:
    n_values: int
    max_dictionary: int


_GLANCE, _FULL = _Effort(600, 100), _Effort(2000, 600)


def _windows(z: Floats, origins: Integers) -> tuple[Floats, Floats]:
    X, Y, _ = Windows(z[:, None], z[:, None], 1, ()).at(origins, _MOST_LAGS)
    return X, Y


class _Batch:
    """A model for each series, which has yet to learn it. A window with a gap is not learned."""

    def __init__(
        self, series: Sequence[Floats], shapes: Integers, effort: _Effort, n_seen: int | None
    ) -> None:
        lags = _SHAPES[shapes, 0].astype(np.int64)
        packed = RaggedArray.from_list([z[:, None] for z in series]).pack(1)
        self.z = packed.rows[:, 0]
        ends = packed.ends
        lengths = packed.counts
        self.starts, self.lags, self.known = ends - lengths, lags, run_lengths(~np.isnan(self.z))
        counts = np.maximum(np.minimum(lengths, effort.n_values) - _MOST_LAGS, 0)
        targets = ranges(ends - counts, counts)
        self.targets = targets[self.known[targets] > lags.repeat(counts)]
        X, Y = map(np.nan_to_num, _windows(self.z, self.targets - 1))
        edges = np.searchsorted(self.targets, np.append(0, ends))
        self.data = Examples(X, Y, np.ones(len(Y)), edges)
        widths = _SHAPES[shapes, 1]
        setting = KernelSetting(widths, 1e-5, effort.max_dictionary, 0, 1e-4, n_inputs=lags)
        seen = self.data
        if n_seen is not None:
            count = np.searchsorted(self.targets, self.starts[0] + n_seen)
            seen = Examples(X[:count], Y[:count], seen.weights[:count], np.array([0, count]))
        self.specs = replace(setting.specs(seen), offset=model_means(seen.Y, seen.edges))

    def one_step_errors(self, runner: Runner) -> Floats:
        """Their mean size over the last third."""
        edges, n_rows = self.data.edges, len(self.targets)
        first = edges[1:] + -np.diff(edges) // 3
        tested = first - n_rows, edges[1:] - n_rows
        jobs = self.data.jobs(self.specs, edges[1:], self.data.X[:0], *tested)
        found = runner.run(replace(jobs, is_online=~jobs.is_online), Wanted("errors"))
        return np.where(np.diff(edges), found.absolute[:, 0], np.inf)

    def forecasts(self, counts: Integers, horizon: int, runner: Runner) -> Floats:
        """(models, origins, horizon), after each of these numbers of values."""
        origins = (self.starts + counts.T) - 1
        asked = np.nan_to_num(_windows(self.z, origins.ravel())[0])
        rows = np.arange(origins.size).reshape(origins.shape)
        stops = np.searchsorted(self.targets, origins, "right")
        jobs = self.data.jobs(self.specs, stops, asked, rows, rows + 1)
        found = runner.run(jobs, Wanted("fed back", horizon)).predictions.reshape(*rows.shape, -1)
        return np.where((self.known[origins] < self.lags)[:, :, None], np.nan, found).swapaxes(0, 1)


@dataclass(frozen=True)
class SharpModels:
    cases: Cases  # each series as it stands now
    usual: Outcome  # of the recipe, for those
    runner: Runner
    n_seen: int | None = None  # If there is one series, only so many values may set its scaling.

    def choose(self, setup: Setup) -> Integers:
        """Per series, the shape that clearly beat the recipe at earlier origins, or NONE."""
        horizon, choices = self.usual.forecasts.shape[1], np.full(len(self.cases), NONE)
        if self.cases.future.size:
            return choices
        counts = self.cases.values.count_observed()
        long = np.flatnonzero(counts >= max(_FEWEST_VALUES, 4 * horizon))
        promising = self._promising(long[:: max(1, len(long) // _PILOTS)][:_PILOTS])
        if len(promising) and len(long) > _PILOTS:
            promising = self._promising(long)
        if not len(promising):
            return choices
        lengths = np.minimum(self.cases.lengths[promising], _FULL.n_values)
        steps = space_evenly(np.maximum(horizon, lengths // 3), horizon, _ORIGINS).astype(np.int64)
        repeated = self.cases.take(promising.repeat(_ORIGINS))
        cuts = repeated.rewind(steps.ravel(), np.tile(np.arange(_ORIGINS), len(promising)))
        truth = repeated.read_targets(cuts.ends, horizon)
        rival = forecast([(cuts, setup)], self.runner)[0].forecasts
        found = [self.applied(rival, cuts, np.full(len(choices), n)) for n in range(len(_SHAPES))]
        errors = np.nansum(np.abs(np.array([*found, rival]) - truth), axis=2)
        *own, usual = errors.reshape(len(errors), len(promising), -1).sum(axis=2)
        choices[promising] = np.where(np.min(own, 0) < _BETTER * usual, np.argmin(own, 0), NONE)
        return choices

    def applied(self, forecasts: Floats, cuts: Cases, choices: Integers) -> Floats:
        """The forecasts for these cuts, with those of the series that have a choice replaced."""
        rows_of: dict[int, list[int]] = {}
        order = np.argsort(cuts.lengths, kind="stable")
        is_replaced = (choices[cuts.series] != NONE) & (cuts.lengths > _MOST_LAGS)
        for row in order[is_replaced[order]].tolist():
            rows_of.setdefault(cuts.series.item(row), []).append(row)
        series, forecasts = np.array(list(rows_of), np.int64), forecasts.copy()
        for chosen, batch, sizes in self._batches(series, choices[series], _FULL):
            lists = [rows_of[number] for number in chosen]
            rows = np.array([own + own[-1:] * (max(map(len, lists)) - len(own)) for own in lists])
            counts = cuts.lengths[rows]
            found = batch.forecasts(counts, forecasts.shape[1], self.runner) * sizes[:, None, None]
            found = np.maximum(found, self.usual.transform.floor[chosen, None])
            forecasts[rows] = np.where(np.isnan(found), forecasts[rows], found)
        return forecasts

    def _promising(self, series: Integers) -> Integers:
        if not len(series):
            return series
        shapes = np.tile(np.arange(len(_SHAPES)), len(series))
        batches = self._batches(series.repeat(len(_SHAPES)), shapes, _GLANCE)
        errors = np.hstack([one.one_step_errors(self.runner) * sizes for _, one, sizes in batches])
        transform = self.usual.transform.take(series)
        means = np.array([[np.nanmean(self.cases.values[number])] for number in series.tolist()])
        usual = transform.back(transform.forward(means) + self.usual.spread[series, :1]) - means
        return series[np.fmin.reduce(errors.reshape(len(series), -1), 1) < _PROMISING * usual[:, 0]]

    def _batches(
        self, series: Integers, shapes: Integers, effort: _Effort
    ) -> Iterator[tuple[Integers, _Batch, Floats]]:
        """With the series of each, and the sizes that were taken out of them."""
        for start in range(0, len(series), _MODELS_AT_ONCE):
            part = slice(start, start + _MODELS_AT_ONCE)
            plain, sizes = zip(*map(self._plain, series[part].tolist()), strict=True)
            yield series[part], _Batch(plain, shapes[part], effort, self.n_seen), np.array(sizes)

    def _plain(self, series: int) -> tuple[Floats, float]:
        """Wild values become gaps."""
        size = self.usual.transform.size[series, 0]
        z = self.cases.values[series][:, 0] / size
        wild = self.usual.wild
        z[wild[wild[:, 0] == series, 1] - self.cases.ends[series]] = np.nan
        spread = np.nanstd(z) or 1
        return z / spread, size * spread
