"""A sweep of a KRLS, or of an estimator that ends in one."""

import copy
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import _safe_indexing

from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.engines.kinds import METHODS
from gpu_krls.errors import NoSplitError
from gpu_krls.models.classifier import create_table_params
from gpu_krls.models.estimators import KRLS
from gpu_krls.models.table_model import warn_of_outliers
from gpu_krls.models.tables import targets
from gpu_krls.models.tables.blending import MIN_ROWS_ALONE
from gpu_krls.models.tables.dataset import align_targets, check_targets, get_target_names
from gpu_krls.models.tables.defaults import table_settings
from gpu_krls.models.tables.learning import warn_of_dominant_rows
from gpu_krls.models.tables.local_fit import may_have_local_models
from gpu_krls.preprocessing.calibration import Calibrations, get_calibration_key
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.selection import defaults, search
from gpu_krls.selection.fold_estimator import FoldModel, NoFittedModelError
from gpu_krls.selection.fold_table import FoldTable
from gpu_krls.selection.grids import Swept
from gpu_krls.selection.problem import Cells, Problem, Split, families
from gpu_krls.selection.routing import RoutedParams, select_param_rows
from gpu_krls.selection.scoring import ScoredRows, Scoring
from gpu_krls.selection.splits import untested
from gpu_krls.selection.table_baselines import BASELINE_NAMES, predict_baselines
from gpu_krls.selection.table_folds import (
    FoldBatch,
    FoldOptions,
    calibrate_folds,
    substitute_settings,
)
from gpu_krls.selection.table_views import Views, make_indexable, steps_key
from gpu_krls.text import quoted_list, warn
from gpu_krls.training.arrays import on_host
from gpu_krls.training.jobs import Wanted
from gpu_krls.training.runner import BYTES_PER_BATCH, Runner
from gpu_krls.training.settings import Params, Settings, is_tuned
from gpu_krls.tuning.pipeline import plan_training, tune_settings

_ENOUGH_TO_TUNE_ON = 1500  # rows
_TUNING_SHARE = 0.6  # of the progress
# With fewer, a row that is left out can be recovered from the others' centred inputs.
_MIN_ROWS_PER_INPUT = 5


def _get_family_key(settings: Settings) -> Hashable:
    return steps_key(settings), get_calibration_key(settings)


class TableProblem(Problem):
    """With no grid, the candidates are the finalists of a search."""

    unit_in_words = "Each id's errors are divided by the deviation of its target."

    def __init__(self, sweep: Any, swept: Swept, X: Any, y: Any, params: RoutedParams) -> None:
        model = swept.model
        self._has_ids = model.id_col is not None
        if sweep.per_series and not self._has_ids:
            raise ValueError("per_series needs a Forecaster, or a KRLS with an id_col")
        if model.series_settings or getattr(model, "target_settings", None):
            raise ValueError("a sweep chooses such settings itself: see per_series and per_target")
        if swept.is_classifier and (sweep.per_target or sweep.scored_outputs is not None):
            raise ValueError("per_target and scored_outputs are for a regression")
        X, y = copy.copy(X), copy.copy(y)  # They are read again long after `fit`.
        views = self._views = Views(swept, X, y, params)
        self.estimator = clone(sweep.estimator)
        self.data = X, y
        self.prequential = sweep.prequential
        self.names = views.names
        self.Y = views.Y
        self.classes = views.classes
        self.feature_names = views.feature_names
        self.n_outputs = views.Y.shape[1]
        self.has_missing_targets = bool(np.isnan(self.Y).any())
        self._fit_params = params.estimator
        self._scores_train = sweep.return_train_score
        self.units = np.ones((1, 1))
        if self._has_ids and not swept.is_classifier:
            stds = pd.DataFrame(views.Y).groupby(views.series_by_row).std(ddof=0).to_numpy()
            largest = np.nan_to_num(stds).max(axis=0)
            self.units = np.where(stds > 0, stds, np.where(largest > 0, largest, 1))

        grid, cv, self._fixed = sweep.param_grid, sweep.cv, dict[str, Any]()
        if (lists := grid if isinstance(grid, defaults.Lists) else None) is not None:
            grid, self._fixed = lists.for_table(views.X, model.scale)
            swept = replace(swept, model=clone(model).set_params(**self._fixed))
        if cv is None and (lists or grid is None):
            n_splits = lists.n_splits if lists else None
            cv = defaults.table_splits(
                n_splits, grid, self.prequential, sweep.random_state, swept.is_classifier
            )
        self.swept, self.grid, self.settings = swept, [], []
        self._searches, self._tests_training = self.is_search(grid, model), False
        self._add([] if self._searches else swept.points(grid or {}, sweep))
        self._usual = self.settings[0] if self.grid else table_settings(swept.model.get_params())
        self._is_leave_one_out = isinstance(cv, str)
        if self._is_leave_one_out:
            _check_leave_one_out(cv, params)
        self._choose_kind_of_jobs(self._is_leave_one_out)
        self._learned: dict[int, Mapping[int, Settings]] = {}  # by candidate and fold
        self._search_params: dict[int, Mapping[int, Params]] = {}
        chosen = defaults.ids_to_tune_on(sweep, views.rows.counts, grid is None)
        self._create_splits(chosen, cv, bool(lists) or grid is None)
        self._has_parts = self._is_leave_one_out and self._learns_settings()
        self._calibrate_folds(sweep.random_state)
        if self._is_leave_one_out and not self._has_parts and self._calibration_leaks():
            self._has_parts = True
            self._calibrate_folds(sweep.random_state)
        self._has_fitted_models = not (self._is_leave_one_out or self.prequential)
        max_row_count = self._folds.train.counts.max()
        is_local = [may_have_local_models(one, max_row_count) for one in self.settings]
        if not self._has_fitted_models and any(
            may_have_local_models(one, 0) for one in self.settings
        ):
            raise ValueError("cv='loo' and prequential=True cannot score local_models above 0")
        self.needs_predictions = swept.outer is not None or self._has_parts or any(is_local)
        self.needs_predictions |= swept.is_classifier
        if not sweep.refit:  # A refitted model names them itself.
            warn_of_outliers(self.wild, "are neither learned nor scored")

    @staticmethod
    def is_search(param_grid: Any, model: Any) -> bool:
        is_open = (
            grid.are_single if isinstance(grid := param_grid, defaults.Lists) else grid is None
        )
        return is_open and model.id_col is None and isinstance(model, KRLS)

    def explore(self, runner: Runner) -> float:
        if not self._searches:
            return 1
        settings, params = self._usual, self.swept.model.get_params()
        if not METHODS[settings["method"]].takes_blocks:
            raise ValueError(f"method {settings['method']!r} needs a param_grid")
        problems = [
            batch.create_problems([settings], np.zeros(1, np.int64), np.zeros(1, np.int64))
            for batch in self._batches
        ]
        fold_indices = [batch.fold for batch in self._batches]
        arguments = problems, fold_indices, self._folds.output, runner, _TUNING_SHARE
        last_folds = {output: fold for fold, output in enumerate(self._folds.output.tolist())}
        candidates, ranks = search.create_candidates(*arguments)
        dominated = ranks.keys() & last_folds.values()
        warn_of_dominant_rows([self._folds.train.get_rows(fold)[ranks[fold]] for fold in dominated])
        for by_fold in candidates:
            self._search_params[len(self.grid)] = by_fold
            learned = {fold: table_settings(params | own) for fold, own in by_fold.items()}
            self._learned[len(self.grid)] = learned
            by_output = [by_fold[last_folds[output]] for output in sorted(last_folds)]
            apart = {"target_settings": by_output} if self.is_apart else {}
            self._add([self.swept.prefixed(by_output[0] | apart)])
        return 1 - _TUNING_SHARE

    def for_the_winner(self, winner: int, runner: Runner | None, output: int = 0) -> dict[str, Any]:
        own, left_open = dict(self._fixed), self._usual["open"] if self._searches else ()
        settings, output = self.settings[winner], output * self.is_apart
        if each := settings["target_settings"]:
            settings = {**settings, **each[output]}
        if "focus" in left_open and settings["adaptive"]:
            own["focus"] = True
        if "max_dictionary" in left_open and runner is not None:
            has_choice = "local_models" in left_open and self.n_outputs <= targets.FEW_TARGETS
            own |= search.choose_capacity(self._whole, output, settings, runner, has_choice)
        is_scored_alone = not (self._searches or self._has_fitted_models)
        if is_scored_alone and may_have_local_models(settings, len(self.Y)):
            own["local_models"] = 0
        if "penalty" in left_open and self.n_outputs > targets.FEW_TARGETS:  # Each picks its own.
            own |= {name: "auto" for name in ("penalty", "threshold", "ridge") if name in left_open}
        return own

    def relevance(self, candidate: int) -> Floats | None:
        if not (self._searches and "width" in self._usual["open"]):
            return None
        each, found = self.settings[candidate]["target_settings"] or [self.settings[candidate]], []
        for output, own in enumerate(each):
            scaling = self._whole.scaling.take(output)
            found.append(np.sqrt(np.bincount(scaling.feature, scaling.variance)) / own["width"])
        return np.max([one / (one.max() or 1) for one in found], axis=0)

    def on_training_rows(self) -> Problem:
        if self.prequential:
            raise ValueError("return_train_score does not go with prequential scores")
        other = copy.copy(self)  # It shares the candidates that a search adds later.
        other._tests_training, other.wanted = True, self.wanted._replace(leaves_out=False)
        if not self._is_leave_one_out:
            other.test_rows = {key: train for key, (train, _) in self.splits.items()}
        return other

    def cells(
        self, chosen: Integers, runner: Runner, share: float = 0, series: int | None = None
    ) -> Iterator[Cells]:
        share *= 1 - _TUNING_SHARE * self._tune(chosen, runner, share * _TUNING_SHARE)
        folds = self._folds
        is_selected = folds.test.counts > 0
        if series is not None:
            is_selected &= folds.series == series
        column_count = max(batch.calibrations.X.shape[1] for batch in self._batches)
        max_folds = BYTES_PER_BATCH // (64 * (column_count + 8) * len(chosen))
        job_count = len(chosen) * is_selected.sum()
        for wave, is_in_wave in enumerate(folds.iterate_waves(is_selected, max_folds)):
            for batch in self._batches:
                for cells in self._create_cells(batch, chosen, is_in_wave, runner):
                    jobs = replace(cells.jobs, share=share * len(cells.split) / job_count)
                    yield cells._replace(jobs=jobs, wave=wave)

    def truth(self, series: int, split: int) -> Floats:
        return self.Y[self.test_rows[series, split]]

    def targets_of(self, series: int) -> Floats:
        return self.Y[self._views.rows.get_rows(series)]

    def restore_targets(self, series: int, split: int, predictions: Floats) -> Floats:
        if self.swept.outer is None:
            return predictions
        is_finite = np.isfinite(predictions).all(axis=-1, keepdims=True)
        result = np.where(is_finite, predictions, 0)
        folds = self._folds
        in_split = np.flatnonzero(folds.split == split)
        for fold in in_split[np.unique(folds.part[in_split], return_index=True)[1]].tolist():
            rows = folds.test_indices.get_rows(fold) if self._has_parts else slice(None)
            values = result[..., rows, :]
            if values.size:
                transformer = self._views.get_transformer(folds, fold)
                restored = transformer.inverse_transform(values.reshape(-1, self.n_outputs))
                result[..., rows, :] = np.asarray(restored).reshape(values.shape)
        return np.where(is_finite, result, np.nan)

    def is_fitted_singly(self, candidate: int, series: int, split: int) -> bool:
        if self._searches or not self._has_fitted_models:  # A search ranks global models.
            return False
        return may_have_local_models(self.settings[candidate], len(self.splits[series, split][0]))

    def create_scored_rows(self, series: int, split: int) -> ScoredRows:
        rows = self.test_rows[series, split]
        views = self._views
        return ScoredRows(views.caller_X, views.y, len(self.Y), rows, self.Y[rows], self.classes)

    def fit_split(self, candidate: int, series: int, split: int, device: str) -> Any:
        if self._is_leave_one_out:
            raise NoFittedModelError("cv='loo'", "Give cv=LeaveOneOut(), or a number of folds.")
        if self.prequential:
            raise NoFittedModelError("prequential=True")
        settings = self._fixed | {"device": device}
        if self._searches:  # Each split has learned its own.
            by_output: list[Params] = [{} for _ in range(self._model_count)]
            for fold in np.flatnonzero(self._folds.split == split).tolist():
                by_output[self._folds.output[fold]] = self._search_params[candidate][fold]
            settings |= {"target_settings": by_output} if self.is_apart else by_output[0]
            settings["local_models"] = 0
        params = clone(self.grid[candidate], safe=False) | self.swept.prefixed(settings)
        rows = self.splits[series, split][0]
        X, y = (_safe_indexing(data, rows) for data in (self._views.caller_X, self._views.y))
        fit_params = select_param_rows(self._fit_params, rows, len(self.Y))
        return clone(self.estimator).set_params(**params).fit(X, y, **fit_params)

    def baselines(self, candidate: int, season: int | None) -> dict[str, Floats]:
        """The mean, and a linear model on the candidate's inputs."""
        folds = self._folds
        y_pred = {
            key: np.full((len(BASELINE_NAMES), len(rows), self.n_outputs), np.nan)
            for key, rows in self.test_rows.items()
        }
        for batch in self._batches:
            is_selected = batch.family == self._family_by_candidate[candidate]
            for segment in np.flatnonzero(is_selected & (batch.test.counts > 0)).tolist():
                fold = batch.fold[segment]
                key = folds.series[fold], folds.split[fold]
                index = slice(None), self._get_test_indices(fold), self._get_columns(fold)
                test = batch.test.get_rows(segment)
                y_pred[key][index] = predict_baselines(
                    batch.calibrations, segment, test, self._is_leave_one_out
                )
        squared = np.array([self._blank() for _ in BASELINE_NAMES])
        for key, values in y_pred.items():
            errors = self.truth(*key) - self.restore_targets(*key, values)
            squared[:, *key] = np.ma.masked_invalid(errors**2).mean(axis=1).filled(np.nan)
        return dict(zip(BASELINE_NAMES, squared, strict=True))

    def score_later(
        self, model: Any, scoring: Scoring, outputs: Integers, X: Any, y: Any, params: Params
    ) -> float:
        X, y = on_host(X), on_host(y)
        if self.classes is not None:
            score = scoring.scorers[scoring.deciding_metric](model, X, y, **params)
            return float(score[scoring.deciding] if isinstance(score, Mapping) else score)
        y = align_targets(y, get_target_names(self.data[1]))
        y_pred = model.predict(X)
        y_true = check_targets(y, len(y_pred)).reshape(len(y_pred), -1)
        if y_true.shape[1] != self.n_outputs:
            raise ValueError(f"y has {y_true.shape[1]} outputs, but the model has {self.n_outputs}")
        rows = np.arange(len(y_true))
        data = ScoredRows(make_indexable(X), make_indexable(y), len(rows), rows, y_true)
        fold = FoldModel(model, y_pred.reshape(y_true.shape), lambda: model)
        is_missing = np.isnan(y_true[:, outputs])
        groups = outputs[~is_missing.all(axis=0), None] if is_missing.any() else [outputs]
        scores = [scoring.compute_deciding_score(fold, data, group, params) for group in groups]
        return float(np.mean(scores))

    def _add(self, points: list[dict[str, Any]]) -> None:
        is_weighted = bool((self._views.weights != 1).any())
        for params in self.swept.candidates(points):
            if self.classes is not None:
                params = create_table_params(params, self.classes)
            self.settings.append(table_settings(params, is_weighted))
        self.grid += points

    def _choose_kind_of_jobs(self, leaves_out: bool) -> None:
        """Targets get jobs of their own where `fit` would give them models of their own."""
        each = self.settings or [self._usual]
        has_gaps = self.has_missing_targets
        may_part = self.n_outputs > 1 and targets.has_own_models(self.n_outputs, self._usual)
        self.is_apart = may_part and self.classes is None and (has_gaps or any(map(is_tuned, each)))
        self._model_count = self.n_outputs if self.is_apart else 1
        self.wanted = Wanted(leaves_out=leaves_out, has_gaps=has_gaps and not self.is_apart)
        if self.wanted.has_gaps or leaves_out:
            name = "cv='loo'" if leaves_out else f"a gap among over {targets.FEW_TARGETS} targets"
            is_able = (METHODS[one["method"]].takes_blocks for one in each)
            if self.prequential or not all(is_able):
                raise ValueError(f"{name} needs the method 'ald', and no prequential scores")
        if leaves_out and any(one["penalty"] == 0 for one in each):
            raise ValueError("cv='loo' needs a penalty above 0. LeaveOneOut() takes any model")

    def _learns_settings(self) -> bool:
        """Whether the targets decide more than a model's coefficients, which "loo" leaves out."""
        is_tuning = any(is_tuned(one) or one["focus"] for one in self.settings or [self._usual])
        return is_tuning or self.classes is not None or not self._views.is_plain

    def _calibration_leaks(self) -> bool:
        """Whether a row that a single pass leaves out would still shape its own prediction."""
        (batch,) = self._batches
        calibrations = batch.calibrations
        min_rows = _MIN_ROWS_PER_INPUT * calibrations.encoding.input_counts
        is_centred = calibrations.scaling.center.any(axis=1)
        return bool(
            (calibrations.encoding.n_levels > 1).any()
            or (is_centred & (calibrations.rows.counts < min_rows)).any()
            or not calibrations.outliers.has_far_target.all()
        )

    def _create_splits(self, chosen: Integers, cv: Any, drops_outliers: bool) -> None:
        views = self._views
        by_series: dict[int, list[Split]] = {}
        reason = "no id has rows on both sides of one"
        # A few rows give a score that is mostly chance, for a model that a fit would blend.
        is_large = views.rows.counts[chosen] >= MIN_ROWS_ALONE
        for series in chosen[is_large if is_large.any() else slice(None)].tolist():
            try:
                by_series[series] = views.create_splits(series, cv)
            except ValueError as error:
                if not self._has_ids:
                    raise
                reason = f"each id is split on its own, and: {error}"
        if drops_outliers and by_series:  # One would decide every score.
            rows = self._find_outliers(np.array([*by_series]))
            for series in np.unique(views.series_by_row[rows]).tolist():
                by_series[series] = untested(by_series[series], rows)
        self.splits = {
            (series, split): (train, test)
            for series, splits in by_series.items()
            for split, (train, test) in enumerate(splits)
            if len(test)
            and (not self._has_ids or (views.weights[train].any() and views.weights[test].any()))
        }
        if not self.splits:
            raise NoSplitError(f"no split can be scored: {reason}")
        self.test_rows = {key: test for key, (_, test) in self.splits.items()}
        self.scored = sorted({series for series, _ in self.splits})
        self.n_splits = 1 + max(split for _, split in self.splits)
        if left_out := [self.names[n] for n in np.setdiff1d(chosen, self.scored)]:
            warn(f"These ids have too few rows to be scored: {quoted_list(left_out)}.")

    def _find_outliers(self, all_series: Integers) -> Integers:
        """Calibrate each series on all its rows, and return those with a far input or target."""
        folds = self._expand_outputs(FoldTable.from_series(self._views.rows, all_series))
        if not len(folds):
            return np.empty(0, np.int64)
        (batch,) = calibrate_folds(self._views, folds, [self._usual], FoldOptions(self.is_apart))
        if self._searches:
            self._whole: Calibrations = batch.calibrations  # with a segment for each output
        outliers = batch.calibrations.outliers
        rows = folds.train.rows[folds.train.starts[outliers.rows.owners] + outliers.ranks]
        self.wild = np.unique(rows[outliers.has_far_target.any(axis=1)])
        return rows

    def _expand_outputs(self, folds: FoldTable) -> FoldTable:
        """Give each output folds of its own if it needs them, and drop those that lack targets."""
        is_observed: Any = ~np.isnan(self.Y)
        if not self.is_apart:
            is_observed = is_observed.any(axis=1, keepdims=True)
        is_weighted = (self._views.weights > 0) | (not self._has_ids)
        return folds.expand_outputs(is_observed & is_weighted[:, None])

    def _calibrate_folds(self, random_state: Any) -> None:
        views = self._views
        folds = FoldTable.from_splits(self.splits)
        if self._has_parts:
            folds = folds.divide_parts(views.assign_parts(self.scored, random_state))
        # The whole table has no more to teach a search than a large fold with the same features.
        is_enough = folds.train.counts[-1] >= _ENOUGH_TO_TUNE_ON and self.swept.steps is None
        if self._searches and not is_enough:
            folds = folds.append(FoldTable.from_series(views.rows, np.zeros(1, np.int64)))
        self._folds = self._expand_outputs(folds)
        if not len(self._folds):
            raise NoSplitError("no split can be scored: none has targets on both sides")
        settings = self.settings or [self._usual]
        members = Segments.from_lists(families(settings, _get_family_key, np.arange(len(settings))))
        self._families = members.owners[np.argsort(members.rows)]
        options = FoldOptions(
            has_own_models=self.is_apart,
            learns_test=self.prequential or self._has_parts,
            is_single_pass=self._is_leave_one_out and not self._has_parts,
            scores_train=self._scores_train and not self._is_leave_one_out,
        )
        family_settings = [settings[candidate] for candidate in members.rows[members.starts]]
        self._batches = calibrate_folds(views, self._folds, family_settings, options)

    @property
    def _family_by_candidate(self) -> Integers:
        return np.zeros(len(self.grid), np.int64) if self._searches else self._families

    def _get_columns(self, fold: int) -> slice:
        output = int(self._folds.output[fold])
        return slice(output, output + 1) if self.is_apart else slice(None)

    def _get_test_indices(self, fold: int) -> Integers:
        """Return the indices of the split's test rows that this fold's jobs predict."""
        folds = self._folds
        rows = self.test_rows[folds.series[fold], folds.split[fold]]
        indices = folds.test_indices.get_rows(fold) if self._has_parts else np.arange(len(rows))
        if not self.is_apart:
            return indices
        return indices[~np.isnan(self.Y[rows[indices], folds.output[fold]])]

    def _tune(self, chosen: Integers, runner: Runner, share: float) -> bool:
        """Returns whether any candidate had to tune itself."""
        is_due = [n not in self._learned and is_tuned(self.settings[n]) for n in chosen.tolist()]
        if not any(is_due):
            return False
        folds = self._folds
        learned: dict[int, dict[int, Settings]] = {n: {} for n in chosen[is_due].tolist()}
        for batch in self._batches:
            arguments = self.settings, self._family_by_candidate, chosen[is_due]
            problems = batch.create_problems(*arguments)
            candidates = problems.settings_index
            fold = batch.fold[problems.segments]
            if self._has_ids:  # As in a fit, the ids of one model are a pool.
                keys = np.c_[candidates, folds.split[fold], folds.output[fold], folds.part[fold]]
                pools = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
                problems = replace(problems, pools=pools, shares_start=np.ones(len(pools), bool))
            problems = tune_settings(problems, runner, share / len(self._batches))
            for index, key in enumerate(zip(candidates.tolist(), fold.tolist(), strict=True)):
                learned[key[0]][key[1]] = problems.get_settings(index)
        self._learned |= learned
        return True

    def _create_cells(
        self, batch: FoldBatch, chosen: Integers, is_selected: Any, runner: Runner
    ) -> Iterator[Cells]:
        """For these candidates on the selected folds, one output at a time."""
        folds = self._folds
        arguments = self.settings, self._family_by_candidate, chosen, is_selected
        if not len(problems := batch.create_problems(*arguments)):
            return
        problem_folds = batch.fold[problems.segments]
        problems, candidates = substitute_settings(problems, problem_folds, self._learned)
        plan = plan_training(problems, runner)
        test = batch.scored_train if self._tests_training else batch.test
        outputs = folds.output[problem_folds]
        for output in np.unique(outputs):
            indices = np.flatnonzero(outputs == output)
            jobs, settings_index, segments = batch.create_jobs(
                plan, indices, test, self.prequential
            )
            fold = batch.fold[segments]
            test_indices = None
            if self._has_parts or self.is_apart:
                distinct, index = np.unique(fold, return_inverse=True)
                lists = map(self._get_test_indices, distinct.tolist())
                test_indices = np.fromiter(lists, object, len(distinct))[index]
            links = None
            if plan.links is not None:
                keys = problems.settings_index * len(batch.fold) + problems.segments
                job_keys = settings_index * len(batch.fold) + segments
                links = plan.links[pd.Index(keys).get_indexer(job_keys)]
            yield Cells(
                jobs=jobs,
                candidate=candidates[settings_index],
                split=folds.split[fold],
                series=folds.series[fold],
                outputs=self._get_columns(fold[0]),
                test_indices=test_indices,
                links=links,
            )


def _check_leave_one_out(cv: str, params: RoutedParams) -> None:
    if cv != "loo":
        raise ValueError(f"cv is a number, a splitter, some splits or 'loo', not {cv!r}")
    if params.splitter.get("groups") is not None:
        raise ValueError(
            "cv='loo' leaves out single rows, and ignores groups. Give cv=LeaveOneGroupOut()"
        )
