"""A sweep of a Forecaster."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import TimeSeriesSplit, check_cv

from gpu_krls.data import gaps
from gpu_krls.data.panel import on_grid
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.errors import NoSplitError
from gpu_krls.models.series.calibration import SeriesCalibration, calibrate_series
from gpu_krls.models.series.defaults import fitted_lags, series_settings
from gpu_krls.models.series.windows import Difference, Mask, Windows, all_ahead, as_difference
from gpu_krls.selection import defaults
from gpu_krls.selection.fold_estimator import FoldModel, NoFittedModelError
from gpu_krls.selection.grids import Swept
from gpu_krls.selection.problem import Cells, Problem, Split, families, make_splits, scaling_key
from gpu_krls.selection.routing import RoutedParams
from gpu_krls.selection.scoring import ScoredRows, Scoring
from gpu_krls.selection.simple_forecasts import Past, simple_forecasts
from gpu_krls.text import quoted_list, warn
from gpu_krls.training.jobs import Family, Fold, fold_jobs
from gpu_krls.training.runner import Runner
from gpu_krls.training.setting_table import SETTINGS, check_count, is_auto
from gpu_krls.training.settings import Params, Settings, check_width_count, is_tuned

_ROWS_AT_ONCE = 2**20  # that are calibrated together, counting each once for each split


class SeriesProblem(Problem):
    """Splits divide time. A window belongs to the side that holds all of its targets."""

    unit_in_words = "Each series' errors are divided by its typical change in one step."

    def __init__(self, sweep: Any, swept: Swept, y: Any, X: Any, params: RoutedParams) -> None:
        model = self.estimator = swept.model
        self.swept = swept
        self.prequential = sweep.prequential
        if model.series_settings:
            raise ValueError("a sweep chooses series_settings itself: see per_series")
        if params.estimator or sweep.per_target or isinstance(sweep.cv, str):
            raise ValueError(
                "sample_weight, per_target and cv='loo' are for a KRLS, and not for a Forecaster"
            )
        self.data = (clone(model).read(y, X), None)
        self.n_outputs = check_count("horizon", model.horizon)
        panel, grid, cv = defaults.for_series(sweep, self.data[0])
        self.grid = swept.points(grid, sweep)
        settings = list(map(series_settings, swept.candidates(self.grid)))
        if model.recursive:
            raise ValueError(
                "a sweep cannot feed forecasts back. Sweep Forecaster(horizon=1), and give the "
                "winner its horizon and recursive=True."
            )
        if self.prequential and self.n_outputs > 1:
            raise ValueError("prequential scores need horizon=1: later steps would see the future")
        # The earliest splits have about half of the values.
        n_values = int(np.quantile(panel.lengths[panel.lengths > 0].tolist() or [0], 0.1)) // 2
        season = panel.season if any(is_auto(one["lags"]) for one in settings) else None
        self.settings = [one | {"lags": fitted_lags(one, n_values, season)} for one in settings]
        self.names, self._panel, self._cycle = panel.names, panel, panel.calendar.season
        if panel.layout == "table":
            self.values = panel.grids
        else:
            # A splitter counts from the first row, so gaps at either end stay in place.
            ticks = panel.counted_ticks()
            self.values = [on_grid(ticks, panel.values, int(ticks[0]), keep_end=True)[1]]
        self.inputs = [gaps.filled(values, self._cycle) for values in self.values]
        self._most_lags: dict[Difference, int] = {}
        for one in self.settings:
            check_width_count(one["width"], one["lags"] * panel.values.shape[1])
            for steps in (
                [(), (1,)] if is_auto(one["difference"]) else [as_difference(one["difference"])]
            ):
                self._most_lags[steps] = max(self._most_lags.get(steps, 0), one["lags"])
        self._cv = int(cv) if isinstance(cv, int | np.integer) else check_cv(cv)
        self._splits_by_length: dict[int, list[Split]] = {}
        self._find_test_rows()

    def cells(
        self, chosen: Integers, runner: Runner, share: float = 0, series: int | None = None
    ) -> Iterator[Cells]:
        groups = families(self.settings, _calibration_key, chosen)
        n_lags = max(self._most_lags.values())
        wanted = np.array(self.scored if series is None else [series])
        batches = np.cumsum([len(self.values[n]) * self.n_splits for n in wanted]) // _ROWS_AT_ONCE
        for members in (wanted[batches == batch].tolist() for batch in np.unique(batches)):
            cuts = [cut for cut in product(members, range(self.n_splits)) if cut in self.test_rows]
            visible, by_family = [self._visible(*cut) for cut in cuts], []
            for family in groups:
                # A later cut has seen more, so only equal ones are pooled.
                own, pools = self.settings[family[0]], np.array(cuts)[:, 1]
                found = calibrate_series(visible, own, n_lags, None, runner, pools)
                by_family.append((family, dict(zip(cuts, found, strict=True))))
            for number in members:
                yield from self._cells_of(number, by_family, n_lags, share / len(wanted))

    def truth(self, series: int, split: int) -> Floats:
        origins = self.test_rows[series, split]
        return self.values[series][origins[:, None] + 1 + np.arange(self.n_outputs), 0]

    def baselines(self, candidate: int, season: int | None) -> dict[str, Floats]:
        panel, squared = self._panel, dict[str, Floats]()
        seasons = (season,) if season else panel.seasons or tuple(filter(None, [panel.season]))
        pasts = [
            Past(
                self.values[n],
                self.inputs[n],
                self._origins(n, self._series_splits(n)[split][0]),
                origins,
            )
            for (n, split), origins in self.test_rows.items()
        ]
        for name, each in simple_forecasts(pasts, self.n_outputs, seasons).items():
            squared[name] = self._blank()
            for cell, forecasts in zip(self.test_rows, each, strict=True):
                squared[name][cell] = np.mean((self.truth(*cell) - forecasts) ** 2, axis=0)
        return squared

    def create_scored_rows(self, series: int, split: int) -> ScoredRows:
        """A scorer's X holds the forecast origins."""
        return ScoredRows.from_targets(self.truth(series, split), self.test_rows[series, split])

    def fit_split(self, candidate: int, series: int, split: int, device: str) -> Any:
        raise NoFittedModelError("a Forecaster")

    def score_later(
        self, model: Any, scoring: Scoring, outputs: Integers, X: Any, y: Any, params: Params
    ) -> float:
        tested = model.tested_forecasts(X, y)
        units = dict(zip(self.names, self.units[:, 0], strict=True))
        get_model = partial(self.fit_split, 0, 0, 0, "cpu")
        scores = []
        for name, (y_true, y_pred) in tested.items():
            unit = units.get(name) or (typical_change(y_true[:, 0]) if len(tested) > 1 else 1)
            y_true = y_true[:, outputs]
            y_pred = y_pred[:, outputs]
            if (is_valid := ~np.isnan(y_true - y_pred)).any():
                rows = ScoredRows.from_targets(y_true[is_valid, None], np.nonzero(is_valid)[0])
                fold = FoldModel(model, y_pred[is_valid, None], get_model)
                score = scoring.compute_deciding_score(fold, rows, np.arange(1), params)
                scores.append(score / unit ** scoring.get_degree(scoring.deciding))
        if not scores:
            raise ValueError("none of these values had a forecast to be scored against")
        return float(np.mean(scores))

    def _windows(self, series: int, difference: Difference) -> Windows:
        return Windows(self.values[series], self.inputs[series], self.n_outputs, difference)

    def _series_splits(self, series: int) -> list[Split]:
        n = len(self.values[series])
        if n not in self._splits_by_length:
            cv = self._cv
            if isinstance(cv, int):
                cv = TimeSeriesSplit(cv, test_size=max(self.n_outputs, n // (2 * max(cv, 1))))
            self._splits_by_length[n] = make_splits(cv, n, np.arange(n))
        return self._splits_by_length[n]

    def _origins(self, series: int, times: Integers) -> Mask:
        """Whether all of each origin's targets are among these times."""
        is_among = np.zeros(len(self.values[series]), bool)
        is_among[times] = True
        return all_ahead(is_among, self.n_outputs)

    def _find_test_rows(self) -> None:
        """Keep the origins, and so the splits and series, that every candidate can use."""
        self.test_rows, self.units, self.n_splits = {}, np.ones((len(self.names), 1)), 0
        reason = (
            "too few rows: each split needs lags + difference + horizon values, with no gap in the "
            "horizon"
        )
        for series, values in enumerate(self.values):
            try:
                splits = self._series_splits(series)
            except ValueError as error:
                reason = str(error)
                continue
            usable, reach = np.ones(len(values), bool), 0
            for difference, lags in self._most_lags.items():
                usable &= self._windows(series, difference).learnable_lags() >= lags
                reach = max(reach, lags + sum(difference) - 1)
            for split, (train, test) in enumerate(splits):
                origins = np.flatnonzero(usable & self._origins(series, test))
                learned = usable & self._origins(series, train)
                if len(origins) and learned[train.min() + reach :].any():
                    self.test_rows[series, split] = origins
            self.n_splits = max(self.n_splits, len(splits))
            if len(self.names) > 1:
                self.units[series] = typical_change(values[:, 0])
        self.scored = sorted({series for series, _ in self.test_rows})
        if not self.scored:
            raise NoSplitError(f"no split can be scored: {reason}")
        if len(self.scored) < len(self.names):
            left_out = np.delete(np.array(self.names, object), self.scored)
            warn(f"Series {quoted_list(left_out)} has too few values in a row to tune on.")
        elif self._panel.layout != "table" and (lost := self.n_splits - len(self.test_rows)):
            warn(f"{lost} of the splits have too few values and are left out.")

    def _visible(self, series: int, split: int) -> Floats:
        """The inputs, as far as the training rows alone show them."""
        values, train = self.values[series], self._series_splits(series)[split][0]
        seen = np.full(values.shape, np.nan)
        seen[train] = values[train]
        return seen if self.inputs[series] is values else gaps.filled(seen, self._cycle)

    def _cells_of(
        self,
        series: int,
        calibrated: list[tuple[Integers, dict[tuple[int, int], SeriesCalibration]]],
        n_lags: int,
        share: float,
    ) -> Iterator[Cells]:
        """Those of each difference share their windows."""
        learnable = {one: self._windows(series, one).learnable_lags() for one in self._most_lags}
        splits = [
            (split, train.min(), self._origins(series, train), self.test_rows[series, split])
            for split, (train, _) in enumerate(self._series_splits(series))
            if (series, split) in self.test_rows
        ]
        by_difference: dict[Difference, list[Family]] = {}
        for family, calibrations in calibrated:
            for members in families(self.settings, lambda one: one["lags"], family):
                lags, folds = self.settings[members[0]]["lags"], dict[Difference, list[Fold]]()
                for split, first, is_inside, test in splits:
                    _, steps, scaling, *_ = calibrations[series, split]
                    rows = np.flatnonzero((learnable[steps] >= lags) & is_inside)
                    rows = rows[rows >= first + lags + sum(steps) - 1]
                    rows = np.r_[rows, test] if self.prequential else rows
                    folds.setdefault(steps, []).append(Fold(split, rows, test, scaling))
                for steps, own in folds.items():
                    n_inputs = lags * self.values[series].shape[1]
                    by_difference.setdefault(steps, []).append((members, n_inputs, own))
        for steps, groups in by_difference.items():
            origins = np.arange(len(self.values[series]))
            X, Y, base = self._windows(series, steps).at(origins, n_lags)
            jobs, candidates, numbers = fold_jobs(X, Y, self.settings, groups, self.prequential)
            jobs = replace(jobs, share=share / len(by_difference))
            yield Cells(jobs, candidates, numbers, np.full(len(numbers), series), series, base=base)


def _calibration_key(settings: Settings) -> Hashable:
    names = (
        [*sorted(SETTINGS.keys() - {"penalty"}), "open"] if is_tuned(settings) else ["difference"]
    )
    is_open = "calibration" in settings["open"]
    return scaling_key(settings), is_open, *(repr(settings[name]) for name in names)


def typical_change(y: Floats) -> float:
    """The unit in which a series' errors are pooled with those of others."""
    changes = np.diff(y[~np.isnan(y)])
    return float(np.sqrt(np.mean(changes**2))) if changes.any() else 1.0
